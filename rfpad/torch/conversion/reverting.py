"""`revert`: the way back from rfpad's layers to torch.nn's."""

import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from rfpad.advice import BehaviorWarning
from rfpad.histories.stock import LIKE_STOCK
from rfpad.torch.binding.module import swapped_class
from rfpad.torch.conversion import twins
from rfpad.torch.layers.base import VersionedLayer
from rfpad.torch.layers.native import NativeCall
from rfpad_torch import internals

M = TypeVar("M", bound=nn.Module)

_OUR_ATTRIBUTES = (
    "behavior",
    "_behavior_given",
    "_converted",
    "_pinned",
    "_recipe",
    "_unpinned_site",
)


class _NoStockLayerError(Exception):
    """The text says why no torch.nn layer can stand in for one of rfpad's."""


def revert(model: M) -> M:
    """Turn rfpad's layers in a model back into torch.nn's, in place.

    Afterwards the model's state dict and pickle need no rfpad, and its results without `lengths`
    are the same. A `BehaviorWarning` lists each argument that torch.nn has to be given in another
    form, such as `padding=(1,)` for `"same"`. Whoever builds the model again needs those.

    Args:
        model: Any module. To keep the converted model too, pass a `copy.deepcopy` of it.

    Returns:
        The model.

    Raises:
        ValueError: A torch.nn layer would compute something else than one of the model's layers.
            The message names each such layer, and the model is left as it was.

    Example:
        >>> import rfpad.torch
        >>> model = rfpad.torch.convert(nn.Sequential(nn.Conv1d(1, 1, 3)))
        >>> list(revert(model).state_dict())
        ['0.weight', '0.bias']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"revert takes a torch.nn.Module, not {type(model).__name__}")
    changes, refused, respelt = [], [], []
    for name, module in model.named_modules():
        if not isinstance(module, VersionedLayer):
            continue
        module._read_expected_record()
        try:
            kind, arguments = _stock_class(module), _stock_arguments(module)
        except _NoStockLayerError as reason:
            refused.append(f"\n  {twins.label(name, module)}: {reason}")
            continue
        changes.append((module, kind, arguments))
        if arguments and arguments != {"count_include_pad": True}:  # torch.nn's default
            spelt = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
            respelt.append(f"\n  {twins.label(name, module)}: {spelt}")
    if refused:
        raise ValueError(
            "rfpad.torch.revert changed nothing, because torch.nn cannot stand in for these "
            f"layers. To share the model without rfpad, export it instead.{''.join(refused)}"
        )
    if respelt:
        warnings.warn(
            "torch.nn needs other arguments to compute the same as these layers. Pass them on "
            f"with the weights.{''.join(respelt)}",
            BehaviorWarning,
            stacklevel=2,
        )
    for module, kind, arguments in changes:
        _become_stock(module, kind, arguments)
    return model


def _stock_class(module: VersionedLayer) -> type[nn.Module]:
    if twins.stock_base(type(module)) is None:
        raise _NoStockLayerError("torch.nn has no global pools. Use an adaptive pool of size 1.")
    try:
        return swapped_class(module, twins.original_class)
    except LookupError:
        raise _NoStockLayerError("its class derives from one of rfpad's layers.") from None


def _stock_arguments(module: VersionedLayer) -> dict[str, Any]:
    """Find the arguments that must change for a torch.nn layer to compute the same."""
    layer, native, _ = module._recipe
    for changes in _spellings(module, native) if native else ():
        if twins.computes_the_same(layer, module.behavior, module._describe(**changes)):
            return {key: value for key, value in changes.items() if getattr(module, key) != value}
    raise _NoStockLayerError(
        f'under behavior "{module.behavior}", padding {module.padding!r} is not torch.nn\'s.'
    )


def _spellings(module: Any, native: NativeCall) -> Iterator[dict[str, Any]]:
    """Yield arguments that torch.nn accepts, beginning with those that change the least."""
    op, own = module._op, module.padding
    fixed: dict[str, Any] = {}
    if op == "conv" and module.padding_mode != module.padding_mode.lower():
        fixed["padding_mode"] = module.padding_mode.lower()
    if op == "avg_pool" and module.count_include_pad is None:
        fixed["count_include_pad"] = native.count_include_pad or not any(native.padding)
    takes_same = op == "conv" and max(native.stride) == 1
    cells = own if isinstance(own, tuple) else (own,)
    is_stock_name = (op == "conv" and own == "valid") or (takes_same and own == "same")
    if is_stock_name or all(isinstance(count, int) for count in cells):
        yield fixed
    # A padding mode pads first, and those cells are listed from the last axis to the first.
    padding = native.pad_first[-2::-2] if native.pad_first else native.padding
    if op == "conv_transpose":
        fixed["output_padding"] = native.output_padding
    elif op != "conv":
        fixed["ceil_mode"] = native.ceil_mode
    if op == "avg_pool" and any(padding):
        fixed["count_include_pad"] = native.count_include_pad
    yield {"padding": padding} | fixed
    if takes_same:
        yield {"padding": "same"} | fixed


def _become_stock(module: VersionedLayer, kind: type[nn.Module], arguments: dict[str, Any]) -> None:
    if module._op == "conv":
        layer = module._describe(**arguments)
        axes: Any = LIKE_STOCK.plan(layer).axes
        internals.set_built_padding(module, tuple((axis.front(1), axis.back(1)) for axis in axes))
    vars(module).update(arguments)
    for name in _OUR_ATTRIBUTES:
        vars(module).pop(name, None)
    module.__class__ = kind  # type: ignore[assignment]
