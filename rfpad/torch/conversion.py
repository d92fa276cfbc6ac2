"""Turning the torch.nn layers of a model into rfpad's.

A module keeps its identity and only changes its class. So its weights, hooks, parametrizations and
mode stay, and so does every reference to it.
"""

import functools
import warnings
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from behavior_versions.errors import printable
from rfpad.core.advice import BehaviorWarning
from rfpad.core.layer import ArgumentError, Layer
from rfpad.core.plan import NotModelledError
from rfpad.core.settings import SETTING, BehaviorLike
from rfpad.histories import Behavior
from rfpad.torch.base import VersionedLayer, describe_module, frozen, prepare
from rfpad.torch.conv import Conv1d, Conv2d, Conv3d
from rfpad.torch.conv_transpose import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from rfpad.torch.pool import AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d

M = TypeVar("M", bound=nn.Module)

_TWINS: dict[type[nn.Module], type[VersionedLayer]] = {
    getattr(nn, ours.__name__): ours
    for family in (
        (Conv1d, Conv2d, Conv3d),
        (ConvTranspose1d, ConvTranspose2d, ConvTranspose3d),
        (MaxPool1d, MaxPool2d, MaxPool3d),
        (AvgPool1d, AvgPool2d, AvgPool3d),
    )
    for ours in family
}
_COMPUTING_METHODS = ("forward", "_conv_forward", "_output_padding", "__call__")
_LIKE_TORCH = SETTING.resolve(3)
"""On a batch without lengths, this version computes what torch.nn does."""


class _LeaveAloneError(Exception):
    """Why a module cannot become one of ours."""


class _Change(NamedTuple):
    module: nn.Module
    kind: type[nn.Module]
    attributes: dict[str, Any]
    behavior: Behavior


def convert(model: M, behavior: BehaviorLike = 5) -> M:
    """Make the conv and pool layers of a model rfpad's, in place, and return the model.

    Weights and their keys stay, and so do results without lengths, bit for bit. Layers that are
    rfpad's already move to `behavior`, which may change their results. A `BehaviorWarning` names
    the layers that had to be left alone.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    wanted = SETTING.resolve(behavior)
    changes, left_alone = [], []
    for name, module in model.named_modules():
        place = printable(f"{name or 'the model'} ({type(module).__name__})")
        try:
            if change := _plan_change(module, wanted):
                changes.append(change)
        except _LeaveAloneError as reason:
            left_alone.append(f"\n  {place}: {reason}")
        except NotModelledError as error:
            raise NotModelledError(f"{place}: {error}") from None

    # Nothing has changed so far, so an error leaves the model whole.
    for module, kind, attributes, chosen in changes:
        vars(module).update(attributes)
        module.__class__ = kind
        module.behavior = chosen  # type: ignore[assignment]
    if left_alone:
        warnings.warn(
            "rfpad.torch.convert left these layers as they are, so they follow no behavior. "
            f"Build them on rfpad.torch's layers instead.{''.join(left_alone)}",
            BehaviorWarning,
            stacklevel=2,
        )
    return model


def _plan_change(module: nn.Module, behavior: Behavior) -> _Change | None:
    if isinstance(module, VersionedLayer):
        if vars(module).get("_pinned") == (str(behavior), str(module.behavior)):
            return None  # the same conversion again must not take the pin away
        prepare(module._describe(), behavior)
        return _Change(module, type(module), {}, behavior)
    if isinstance(module, torch.jit.ScriptModule):
        if any(getattr(module, "original_name", "") == stock.__name__ for stock in _TWINS):
            raise _LeaveAloneError("it is compiled to TorchScript")
        return None
    stock = _stock_base(type(module))
    if stock is None:
        return None
    ours = _TWINS[stock]
    for method in _COMPUTING_METHODS:
        inherited = getattr(type(module), method, None) is getattr(stock, method, None)
        if method in vars(module) or not inherited:
            raise _LeaveAloneError(f"it has its own {method}")
    for name in sorted({*dir(ours), "behavior"} - {*dir(stock), "divisor_override"}):
        if hasattr(module, name) and not name.startswith("__"):
            raise _LeaveAloneError(f"its attribute {name} is in the way")
    for name in ours._arguments:
        if name not in vars(module):
            raise _LeaveAloneError(f"its {name} is no plain attribute")
    attributes, chosen = _spell_out(module, ours, behavior)
    if chosen != behavior:
        attributes["_pinned"] = str(behavior), str(chosen)
    return _Change(module, _class_for(module), attributes | {"_converted": True}, chosen)


def _spell_out(
    module: nn.Module, ours: type[VersionedLayer], behavior: Behavior
) -> tuple[dict[str, Any], Behavior]:
    """The arguments and the behavior under which our layer computes what the module does."""
    attributes = {name: frozen(getattr(module, name)) for name in ours._arguments}
    try:
        layer = describe_module(module, ours)
        if layer.padding_mode != "zeros":
            # In these modes torch.nn goes on with the padding that the layer was built with.
            cells: Any = module._reversed_padding_repeated_twice
            built = tuple(zip(cells[-2::-2], cells[::-2], strict=True))
            as_built = describe_module(module, ours, padding=built)
            if prepare(as_built, _LIKE_TORCH).native != prepare(layer, _LIKE_TORCH).native:
                layer, attributes["padding"] = as_built, built
    except ArgumentError as error:
        raise _LeaveAloneError(str(error)) from None

    candidates = [(layer, behavior)]
    if layer.op == "avg_pool":
        candidates.append((layer._replace(count_include_pad=None), behavior))
    elif layer.op == "max_pool" and "pool_ignore_pad" in behavior.flags:
        # A max has no argument that says what its padding is worth.
        candidates.append((layer, behavior.with_flags(pool_ignore_pad=True)))
    for spelt, chosen in candidates:
        if _computes_the_same(spelt, chosen, layer):
            if layer.op == "avg_pool":
                attributes["count_include_pad"] = spelt.count_include_pad
            return attributes, chosen
    raise _LeaveAloneError(f'behavior "{behavior}" cannot give its results')


def _computes_the_same(layer: Layer, behavior: Behavior, stock: Layer) -> bool:
    try:
        native = prepare(layer, behavior).native
    except NotModelledError:
        return False
    return native is not None and native == prepare(stock, _LIKE_TORCH).native


def _stock_base(kind: type[nn.Module]) -> type[nn.Module] | None:
    return next((base for base in kind.__mro__ if base in _TWINS), None)


def _class_for(module: nn.Module) -> type[nn.Module]:
    kind: Any = type(module)
    if not parametrize.is_parametrized(module):
        return _twin_class(kind)
    # torch keeps parametrized weights in a class of their own, which deep copies share.
    return type(kind.__name__, (_twin_class(kind.__bases__[0]),), dict(vars(kind)))


@functools.cache
def _twin_class(kind: Any) -> type[nn.Module]:
    """Our layer for a stock class; for a subclass, a class that is both."""
    stock = _stock_base(kind)
    if stock is None:
        return kind  # type: ignore[no-any-return]
    if kind is stock:
        return _TWINS[stock]

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # pickle cannot find this class by its name.
        return _blank_twin, (kind,), self.__getstate__()

    namespace: dict[str, Any] = {"__reduce_ex__": reduce}
    if (after_first_call := getattr(kind, "cls_to_become", None)) is not None:
        namespace["cls_to_become"] = _twin_class(after_first_call)
    return type(kind.__name__, (_TWINS[stock], kind), namespace)


def _blank_twin(kind: type) -> nn.Module:
    """Pickles name this function, so it must stay where it is."""
    return object.__new__(_twin_class(kind))
