"""`bind`: a model keeps a toolkit's behavior, as rfpad's own layers keep theirs."""

from typing import Any, TypeVar

import torch
from torch import nn

from behavior_versions import Setting
from rfpad.settings import SETTING
from rfpad.torch import distributed
from rfpad.torch.binding.kept import Kept
from rfpad.torch.binding.module import is_model, keep, kept_by, parts, show_record
from rfpad.torch.checkpoints import BehaviorMismatchError
from rfpad_torch import internals

M = TypeVar("M", bound=nn.Module)


def bind(model: M, setting: Setting[Any] = SETTING) -> M:
    """Make a model keep a toolkit's current behavior, whatever the process chooses later.

    The model's call, methods, properties and submodules all run under that behavior. Copies and
    pickles keep it. It is stored in the state dict, and the model adopts that of a checkpoint
    which it loads, with a `BehaviorWarning`. To move a model on purpose, bind it again.

    Args:
        model: Any module. It is changed in place. A part that was bound by itself keeps its own
            behavior.
        setting: The toolkit's setting. By default it is rfpad's, which the bare ops read.

    Returns:
        The model.

    Raises:
        ConfigError: A part belongs to another model, which is bound to another behavior.

    Example:
        >>> from behavior_versions import Behavior, Setting, flag
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     gain: float = flag(since=2, old=1.0, new=1.5, why="It is louder.")
        >>> setting = Setting(Demo, "DEMO_BEHAVIOR")
        >>> class Amplifier(nn.Module):
        ...     def forward(self, x):
        ...         return x * setting.current().gain
        >>> with setting.scope(2):
        ...     model = bind(Amplifier(), setting)
        >>> model(2.0), Amplifier()(2.0)
        (3.0, 2.0)
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"bind takes a torch.nn.Module in Python, not {type(model).__name__}.")
    if not isinstance(setting, Setting):
        raise TypeError(
            f"bind takes the toolkit's Setting, not {type(setting).__name__}. To choose a version, "
            "call bind inside `with SETTING.scope(version):`."
        )
    root = _unwrapped(model)
    kept = Kept(setting, setting.choice())
    members = list(parts(root, lambda _, part: part is not root and is_model(part, kept.key)))
    _refuse_shared_parts(root, members, kept)
    for part in (root, *members):
        keep(part, kept)
    vars(root)["_bound_as_model"] = tuple({*vars(root).get("_bound_as_model", ()), kept.key})
    show_record(kept.key)
    distributed.connect_layers()
    return model


def _unwrapped(model: nn.Module) -> nn.Module:
    """Find the model in a wrapper, so that the record is in the checkpoints of both."""
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return _unwrapped(model.module)
    compiled = internals.compiled_original(model)
    return model if compiled is None else _unwrapped(compiled)


def _refuse_shared_parts(root: nn.Module, members: list[nn.Module], kept: Kept) -> None:
    earlier = kept_by(root, kept.key)
    for part in members:
        other = kept_by(part, kept.key)
        if other is not None and other.text not in (kept.text, earlier and earlier.text):
            raise BehaviorMismatchError(
                f'this model is to run under "{kept.text}", but its {type(part).__name__} comes '
                f'from a model that is bound to "{other.text}". Bind that part by itself first, in '
                "a scope of the behavior that it is to keep."
            )
