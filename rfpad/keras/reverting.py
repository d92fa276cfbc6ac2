"""`revert`: the way back from rfpad's layers to Keras's own."""

import inspect
import warnings
from typing import Any, TypeVar

import keras

from behavior_versions.errors import printable
from rfpad.advice import BehaviorWarning
from rfpad.histories.stock import LIKE_STOCK, same_results
from rfpad.keras import private
from rfpad.keras.conversion import OURS, describe_stock, stock_may_shift
from rfpad.keras.layers.base import OutputMask, Versioned, named_layers, stock_class
from rfpad.keras.layers.subclasses import ConvertedSubclass
from rfpad.keras.ragged import hooks, saving

M = TypeVar("M")

_STOCK_THAT_MASKS = (
    keras.layers.BatchNormalization,
    keras.layers.GlobalAveragePooling1D,
    keras.layers.GroupNormalization,
)


class _NoStockLayerError(Exception):
    """The text says why no stock layer can stand in for one of rfpad's."""


def revert(model: M) -> M:
    """Turn rfpad's layers in a model back into Keras's own, in place.

    Afterwards the model's `.keras` and `.weights.h5` files need no rfpad, and its results on
    inputs without padding are the same. Stock layers read a batch's padding, so a
    `BehaviorWarning` says so if the model makes a mask. Another one lists each padding that Keras
    has to be given under another name.

    Args:
        model: A Keras model or layer. To keep the converted model too, pass a `copy.deepcopy`.

    Returns:
        The model.

    Raises:
        ValueError: A stock layer would compute something else than one of the model's layers.
            The message names each such layer, and the model is left as it was.

    Example:
        >>> model = rfpad.keras.convert(keras.Sequential([keras.layers.Conv1D(1, 3)]))
        >>> type(revert(model).layers[0]) is keras.layers.Conv1D
        True
    """
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"revert takes a Keras model or layer, not {type(model).__name__}")
    changes, refused, respelt = [], [], []
    found = list(named_layers(model))
    for path, layer in found:
        place = "\n  " + printable(f"{path} ({type(layer).__name__})")
        try:
            if (graph := private.graph_model(layer)) is not None:
                _refuse_masks_as_values(graph)
            if _derives_from_ours(layer):
                changes.append((layer, _stock_class(layer), padding := _stock_padding(layer)))
                if padding is not None and layer.padding not in (padding, "same_upper"):
                    respelt.append(f'{place}: padding="{padding}"')
        except _NoStockLayerError as reason:
            refused.append(f"{place}: {reason}")
    if refused:
        raise ValueError(
            "rfpad.keras.revert changed nothing, because stock layers cannot stand in for these. "
            f"To share the model without rfpad, use model.export instead.{''.join(refused)}"
        )
    if respelt:
        _warn(f"Keras needs another padding to compute the same in these layers.{''.join(respelt)}")
    if any(_makes_mask(layer) for _, layer in found):
        _warn(
            "the reverted model reads a batch's padding, as any stock Keras model does. Only "
            "inputs without padding keep their results. model.export keeps all of them."
        )

    hooks.remove(model)
    for change in changes:
        _become_stock(*change)
    for _, layer in found:
        saving.unmark(layer)
        vars(layer).pop("_converted_to", None)
        private.forget_traces(layer)
        if (graph := private.graph_model(layer)) is not None:
            _drop_our_masks(graph)
    return model


def _warn(message: str) -> None:
    warnings.warn(message, BehaviorWarning, stacklevel=3)


def _derives_from_ours(layer: Any) -> bool:
    return isinstance(layer, tuple(OURS.values()))


def _makes_mask(layer: Any) -> bool:
    return isinstance(layer, keras.layers.Masking) or bool(getattr(layer, "mask_zero", False))


def _stock_class(layer: Any) -> type:
    if isinstance(layer, ConvertedSubclass):
        return layer._subclass
    if type(layer) not in OURS.values():
        raise _NoStockLayerError("its class derives from one of rfpad's layers.")
    cls: type = stock_class(type(layer))
    return cls


def _stock_padding(layer: Any) -> str | None:
    """Find the padding with which the stock layer computes the same. Some layers take none."""
    if not isinstance(layer, Versioned):
        return None
    ours, own = OURS[stock_class(type(layer))], layer._describe(layer.behavior)
    if own.windows and max(own.stride) > 1 and max(own.dilation) > 1:
        raise _NoStockLayerError("Keras does not take a stride together with a dilation.")
    names = ["valid", "same"] if own.windows else ["valid"]
    names += ["causal"] if isinstance(layer, keras.layers.Conv1D) else []
    own_name = "same" if layer.padding == "same_upper" else layer.padding
    for name in sorted(names, key=lambda name: name != own_name):
        stock = describe_stock(layer, ours, LIKE_STOCK, padding=name)
        if same_results(own, layer.behavior, stock) and not stock_may_shift(stock):
            return name if own.windows else None
    arguments = ", ".join(f"{key}={getattr(layer, key)!r}" for key in _our_arguments(layer))
    raise _NoStockLayerError(
        f'Keras has nothing like {arguments} under behavior "{layer.behavior}".'
    )


def _our_arguments(layer: Any) -> list[str]:
    return list(dict.fromkeys(["padding", *layer._more_arguments]))


def _become_stock(layer: Any, cls: type, padding: str | None) -> None:
    if isinstance(layer, Versioned):
        for name in (*_our_arguments(layer), "_behavior", "_unpinned_at"):
            layer.__dict__.pop(name, None)
    if padding is not None:
        vars(layer)["padding"] = padding
    object.__setattr__(layer, "__class__", cls)
    private.refresh_call_signature(layer)
    layer.supports_masking = isinstance(layer, _STOCK_THAT_MASKS)


# A functional model that was built from rfpad's layers computes their masks in `OutputMask` nodes,
# and Keras has added those masks to the arguments of the nodes behind them.


def _from_our_masks(model: Any) -> set[int]:
    """Return the `id` of each symbolic tensor whose value comes from an `OutputMask`."""
    found: set[int] = set()
    for layer, inputs, outputs in private.nodes(model, with_masks=False):
        carried = {id(private.attached_mask(x)) for x in inputs}
        if isinstance(layer, OutputMask) or found & (set(map(id, inputs)) - carried):
            found.update(map(id, outputs))
    return found


def _refuse_masks_as_values(model: Any) -> None:
    if _from_our_masks(model) & set(map(id, model.outputs)):
        raise _NoStockLayerError("it computes with a mask that one of rfpad's layers made.")


def _drop_our_masks(model: Any) -> None:
    ours = _from_our_masks(model)

    def edit(layer: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in kwargs.items() if key != "mask" or _takes_mask(layer)}
        return keras.tree.map_structure(lambda x: None if id(x) in ours else x, kept)  # type: ignore[no-any-return]

    private.edit_keyword_arguments(model, edit)


def _takes_mask(layer: Any) -> bool:
    parameters = inspect.signature(type(layer).call).parameters
    return "mask" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
