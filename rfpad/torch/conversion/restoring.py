"""`restore_behavior`: gives a stock model the behaviors that its checkpoint was saved under."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from behavior_versions import ConfigError
from behavior_versions.errors import printable
from rfpad.core.plan import NotModelledError
from rfpad.histories import Behavior
from rfpad.histories.stock import LIKE_STOCK
from rfpad.torch.checkpoints import RECORD_KEY, BehaviorMismatchError, read_record
from rfpad.torch.conversion import twins
from rfpad.torch.conversion.converting import LeaveAloneError, ModuleChange, apply, plan_change
from rfpad.torch.layers.base import VersionedLayer, describe_module, prepare

M = TypeVar("M", bound=nn.Module)


def restore_behavior(model: M, checkpoint: str | os.PathLike[str] | Mapping[str, Any]) -> M:
    """Convert a model's layers, in place, to the behaviors that a checkpoint holds for them.

    Use it after `from_pretrained`, which builds stock layers and drops their stored behaviors.
    Only the behaviors are read, and no weights.

    Args:
        model: The model that the checkpoint's weights were loaded into.
        checkpoint: A folder that `save_pretrained` wrote, a `.safetensors` file, or a state dict.

    Returns:
        The model. Each layer has exactly its stored behavior. A layer that was a stock one when
        the checkpoint was saved stays as it is.

    Raises:
        ConfigError: The checkpoint cannot be read, holds no behavior, or does not fit the model.
            The model is left as it was.

    Example:
        >>> import rfpad.torch
        >>> saved = rfpad.torch.convert(nn.Sequential(nn.Conv1d(1, 1, 3)), 4).state_dict()
        >>> model = restore_behavior(nn.Sequential(nn.Conv1d(1, 1, 3)), saved)
        >>> str(model[0].behavior)
        'rfpad:4'
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"restore_behavior takes a torch.nn.Module, not {type(model).__name__}")
    records = checkpoint if isinstance(checkpoint, Mapping) else _read_records(Path(checkpoint))
    saved = {
        key.rpartition(".")[0]: read_record(record, key)
        for key, record in records.items()
        if _is_record(key)
    }
    if not saved:
        raise ConfigError(
            "the checkpoint holds no behavior, so it was saved from stock layers. "
            "Call rfpad.torch.convert(model) instead."
        )
    for change in [_plan(model, name, behavior) for name, behavior in _match(model, saved).items()]:
        apply(change)
    return model


def _is_record(key: str) -> bool:
    return key.rpartition(".")[2] == RECORD_KEY


def _read_records(path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError, safe_open

    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files or not path.exists():
        raise ConfigError(
            f"{printable(str(path))}: no .safetensors file is there. Give the folder that "
            "save_pretrained wrote, or a state dict. Download a model on a hub first."
        )
    records: dict[str, Any] = {}
    for file in files:
        try:
            with safe_open(file, "pt") as opened:
                found = {key: opened.get_tensor(key) for key in filter(_is_record, opened.keys())}
        except (OSError, SafetensorError) as error:
            problem = f"{file}: cannot be read as safetensors: {error}."
            raise ConfigError(
                f"{printable(problem)} Save it again, or give a state dict."
            ) from None
        if any(key in records and not records[key].equal(found[key]) for key in found):
            raise ConfigError(
                f"{printable(str(path))}: its files hold different behaviors for one layer. "
                "Name the file that the model was loaded from."
            )
        records |= found
    return records


def _match(model: nn.Module, saved: dict[str, Behavior]) -> dict[str, Behavior]:
    """Find the stored behavior of each conv and pool of the model that has one."""
    names = [
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, (*twins.TWINS, VersionedLayer))
    ]
    # transformers loads a model with a head into one without, and the other way round.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    keys = {
        name: key
        for name in names
        for key in (name.removeprefix(prefix), prefix + name, name)
        if key in saved
    }
    found = {name: saved[key] for name, key in keys.items()}
    unused = {behavior for key, behavior in saved.items() if key not in keys.values()}
    missing = [name for name in names if name not in found]
    if missing and unused:
        # A loader has renamed the layers. That does not matter where they all had one behavior.
        if len(unused) > 1 or len(missing) != len(saved.keys() - keys.values()):
            raise BehaviorMismatchError(
                f'the checkpoint has no behavior for the layer "{printable(missing[0])}", but has '
                "some for layers that the model lacks. Call rfpad.torch.convert with the behavior "
                f"that the model was trained under: {' or '.join(sorted(map(str, unused)))}."
            )
        found |= dict.fromkeys(missing, unused.pop())
    return found


def _plan(model: nn.Module, name: str, behavior: Behavior) -> ModuleChange:
    """Keep the layer's arguments and impose the behavior, even where that changes its results."""
    module = model.get_submodule(name)
    try:
        if isinstance(module, VersionedLayer):
            prepare(module._describe(), behavior)
            return ModuleChange(module, type(module), {}, behavior)
        try:
            change = plan_change(module, behavior)
        except LeaveAloneError:
            change = plan_change(module, LIKE_STOCK)
        assert change is not None
        kind: Any = change.kind
        prepare(describe_module(module, kind), behavior)
    except (LeaveAloneError, NotModelledError) as reason:
        raise BehaviorMismatchError(
            f'{twins.label(name, module)} cannot take its stored behavior "{behavior}": {reason}'
        ) from None
    change.attributes.pop("_pinned", None)
    return change._replace(behavior=behavior)
