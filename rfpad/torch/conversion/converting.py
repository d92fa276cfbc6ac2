"""`convert`: turns torch.nn's conv and pool layers into rfpad's."""

import itertools
import warnings
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from rfpad.advice import BehaviorWarning
from rfpad.core.layer import ArgumentError
from rfpad.core.plan import NotModelledError
from rfpad.histories import Behavior
from rfpad.histories.stock import LIKE_STOCK, same_results, with_one_pin
from rfpad.settings import SETTING, BehaviorLike
from rfpad.torch.binding.module import swapped_class
from rfpad.torch.conversion import twins
from rfpad.torch.conversion.twins import TWINS
from rfpad.torch.layers.base import VersionedLayer, describe_module, frozen, prepare
from rfpad_torch import internals

M = TypeVar("M", bound=nn.Module)

_COMPUTING_METHODS = ("forward", *internals.CONV_METHODS, "__call__")


class LeaveAloneError(Exception):
    """The text says why a module cannot become one of rfpad's."""


class ModuleChange(NamedTuple):
    """What is to become of one module."""

    module: nn.Module
    kind: type[nn.Module]
    attributes: dict[str, Any]
    behavior: Behavior


def convert(model: M, behavior: BehaviorLike = 5) -> M:
    """Turn the conv and pool layers of a model into rfpad's, in place.

    The weights and their keys stay. So do the results without `lengths`, bit for bit. Layers that
    are already rfpad's move to `behavior`, which may change their results. A `BehaviorWarning`
    names the layers that had to be left alone, such as those with their own `forward`.

    Args:
        model: Any module.
        behavior: The version, or the behavior of any history, that the layers get.

    Returns:
        The model.

    Raises:
        ConfigError: `behavior` names no behavior.
        NotModelledError: The behavior cannot run one of the model's rfpad layers. The model is
            left as it was.

    Example:
        >>> model = convert(nn.Sequential(nn.MaxPool1d(2)), behavior=5)
        >>> y, out_lengths = model[0](torch.ones(2, 1, 6), [6, 3])
        >>> out_lengths.tolist()
        [3, 1]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    wanted = SETTING.resolve(behavior)
    changes, left_alone = [], []
    for name, module in model.named_modules():
        place = twins.label(name, module)
        try:
            if change := plan_change(module, wanted):
                changes.append(change)
        except LeaveAloneError as reason:
            left_alone.append(f"\n  {place}: {reason}")
        except NotModelledError as error:
            raise NotModelledError(f"{place}: {error}") from None

    # Nothing has changed so far, so an error leaves the model whole.
    for change in changes:
        apply(change)
    if left_alone:
        warnings.warn(
            "rfpad.torch.convert left these layers as they are, so they follow no behavior. "
            f"Build them on rfpad.torch's layers instead.{''.join(left_alone)}",
            BehaviorWarning,
            stacklevel=2,
        )
    return model


def apply(change: ModuleChange) -> None:
    """Carry out a change that has been planned. This cannot fail."""
    module, kind, attributes, behavior = change
    vars(module).update(attributes)
    module.__class__ = kind
    module.behavior = behavior  # type: ignore[assignment]


def plan_change(module: nn.Module, behavior: Behavior) -> ModuleChange | None:
    """Work out how to convert one module, or raise `LeaveAloneError`. None means no change."""
    if isinstance(module, VersionedLayer):
        if vars(module).get("_pinned") == (str(behavior), str(module.behavior)):
            return None  # the same conversion again must not take the pin away
        prepare(module._describe(), behavior)
        return ModuleChange(module, type(module), {}, behavior)
    if isinstance(module, torch.jit.ScriptModule):
        if any(getattr(module, "original_name", "") == stock.__name__ for stock in TWINS):
            raise LeaveAloneError("it is compiled to TorchScript")
        return None
    stock = twins.stock_base(type(module))
    if stock is None:
        return None
    ours = TWINS[stock]
    kind = getattr(module, "_unbound_class", type(module))
    for method in _COMPUTING_METHODS:
        inherited = getattr(kind, method, None) is getattr(stock, method, None)
        if method in vars(module) or not inherited:
            raise LeaveAloneError(f"it has its own {method}")
    for name in sorted({*dir(ours), "behavior"} - {*dir(stock), "divisor_override"}):
        if hasattr(module, name) and not name.startswith("__"):
            raise LeaveAloneError(f"its attribute {name} is in the way")
    for name in ours._arguments:
        if name not in vars(module):
            raise LeaveAloneError(f"its {name} is no plain attribute")
    attributes, chosen = _spell_out(module, ours, behavior)
    if chosen != behavior:
        attributes["_pinned"] = str(behavior), str(chosen)
    return ModuleChange(
        module,
        swapped_class(module, twins.twin_class),
        attributes | {"_converted": True},
        chosen,
    )


def _spell_out(
    module: nn.Module, ours: type[VersionedLayer], behavior: Behavior
) -> tuple[dict[str, Any], Behavior]:
    """Find the arguments and behavior under which rfpad's layer computes what the module does."""
    attributes = {name: frozen(getattr(module, name)) for name in ours._arguments}
    try:
        layer = describe_module(module, ours)
        if layer.padding_mode != "zeros":
            # In these modes torch.nn goes on with the padding that the layer was built with.
            built = internals.built_padding(module)
            as_built = describe_module(module, ours, padding=built)
            if not same_results(layer, LIKE_STOCK, as_built):
                layer, attributes["padding"] = as_built, built
    except ArgumentError as error:
        raise LeaveAloneError(str(error)) from None

    spellings = [layer]
    if layer.op == "avg_pool":
        spellings.append(layer._replace(count_include_pad=None))
    # A max pool may need a pin, because it has no argument that says what its padding is worth.
    for chosen, spelt in itertools.product(with_one_pin(behavior), spellings):
        if twins.computes_the_same(spelt, chosen, layer):
            if layer.op == "avg_pool":
                attributes["count_include_pad"] = spelt.count_include_pad
            return attributes, chosen
    raise LeaveAloneError(f'behavior "{behavior}" cannot give its results')
