"""Routes the calls of a converted model's layers through `dispatch`.

The hooks are attributes of those layers alone. No class of Keras changes.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rfpad.engine.backend import unconverted
from rfpad.keras import masks, private
from rfpad.keras.layers.base import named_layers
from rfpad.keras.ragged import calls, dispatch, extents

_SAVED = "_rfpad_unhooked"
"""The attribute that holds what the hooks replaced."""

_finished = threading.local()
"""`layer` is the layer whose outputs have just been given their masks."""


class _Unhooked:
    """The state of a layer before it was hooked."""

    def __init__(self, layer: Any) -> None:
        self.methods = {name: vars(layer).get(name) for name in _forward_methods(layer)}
        self.supports_masking = getattr(layer, "supports_masking", False)


def install(model: Any) -> None:
    """Hook a model, and each layer and `keras.ops` node in it that is not hooked yet."""
    for layer in _parts(model):
        if _SAVED in vars(layer):
            continue
        saved = vars(layer)[_SAVED] = _Unhooked(layer)
        for name, own in saved.methods.items():
            vars(layer)[name] = _hook(layer, name, own)
        if isinstance(layer, keras.layers.Layer):
            layer.supports_masking = True
            vars(layer)[private.MASK_SETTER] = functools.partial(_set_masks, layer)
            private.keep_masks_in_casts(layer)


def remove(model: Any) -> None:
    """Undo `install`."""
    for layer in _parts(model):
        vars(layer).pop(dispatch.FINDINGS, None)
        if (saved := vars(layer).pop(_SAVED, None)) is None:
            continue
        for name, own in saved.methods.items():
            del vars(layer)[name]
            if own is not None:
                vars(layer)[name] = own
        if isinstance(layer, keras.layers.Layer):
            layer.supports_masking = saved.supports_masking
            del vars(layer)[private.MASK_SETTER]


def own_attributes(layer: Any) -> set[str]:
    """The names of a layer's instance attributes, without the hooks."""
    replaced = vars(layer)[_SAVED].methods if _SAVED in vars(layer) else {}
    return {name for name in vars(layer) if replaced.get(name, name) is not None}


def _forward_methods(layer: Any) -> list[str]:
    return [name for name in ("call", "quantized_call") if hasattr(layer, name)]


def _parts(model: Any) -> Iterator[Any]:
    for _, layer in named_layers(model):
        yield layer
        if isinstance(layer, private.FUNCTIONAL):
            yield from (op for op in layer.operations if not isinstance(op, keras.layers.Layer))


def _hook(layer: Any, name: str, own: Callable[..., Any] | None) -> Callable[..., Any]:
    def original() -> Any:
        return own or private.inlined(layer, getattr(type(layer), name))

    signature = inspect.signature(original() if name == "call" else layer.call)

    @unconverted
    def hooked(*args: Any, **kwargs: Any) -> Any:
        handler = calls.HANDLER.get()
        leaves = keras.tree.flatten((args, kwargs)) if handler is None else ()
        if (
            handler is calls.as_stock
            or private.infers_shapes()
            or any(map(keras.backend.is_keras_tensor, leaves))
        ):
            return original()(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        _convert_inputs(layer, bound)
        if handler is None:
            outputs = _run_outermost(layer, original(), bound)
        else:
            call = calls.bind(layer, original(), bound)
            outputs = handler(call)
            if call.ran_as_stock:
                return outputs
        _finished.layer = layer
        return outputs

    vars(hooked).update(__signature__=signature, replaced=own)
    hooked.__name__ = name
    return hooked


def _convert_inputs(layer: Any, bound: inspect.BoundArguments) -> None:
    """Make tensors of arrays, as a functional model would only after its masks have been read."""
    model = private.graph_model(layer)
    if model is None or "inputs" not in bound.arguments:
        return

    def convert(x: Any, dtype: str | None = None) -> Any:
        if not isinstance(x, np.ndarray | tf.Tensor) or private.attached_mask(x) is not None:
            return x
        return keras.ops.convert_to_tensor(x, dtype)

    inputs = bound.arguments["inputs"]
    given, declared = keras.tree.flatten(inputs), model.inputs
    in_order = len(given) == len(declared) and isinstance(inputs, dict) == isinstance(
        model.input, dict
    )
    dtypes = [parameter.dtype for parameter in declared] if in_order else [None] * len(given)
    bound.arguments["inputs"] = keras.tree.pack_sequence_as(
        inputs, list(map(convert, given, dtypes))
    )
    if "mask" in bound.arguments:
        bound.arguments["mask"] = keras.tree.map_structure(convert, bound.arguments["mask"])


def _run_outermost(layer: Any, function: Callable[..., Any], bound: inspect.BoundArguments) -> Any:
    install(layer)  # for the layers that were added or built since
    formats = (getattr(part, "data_format", None) for _, part in named_layers(layer))
    channels_first = next(filter(None, formats), None) == "channels_first"
    with calls.setting(calls.CHANNELS_FIRST, channels_first), masks.postponing_marks() as checks:
        outputs = dispatch.follow(calls.bind(layer, function, bound))
    if checks:
        results = calls.output_tensors(outputs)
        found = list(map(extents.attached, results))
        for valid in checks:
            results = [masks.mark_output(y, valid) for y in results]
        outputs = calls.with_output_extents(calls.replace_tensors(outputs, results), found)
    if not isinstance(layer, keras.Model):
        return outputs
    # Losses and metrics read the masks of a model's outputs, and know only the usual layouts.
    found = []
    for y in calls.output_tensors(outputs):
        extent, rank = extents.attached(y), len(y.shape)
        count = 0 if extent is None else len(extent.axes)
        usual = [extents.leading(count, first) for first in (1, 1 + channels_first)]
        is_usual = extent is not None and extent.axes in usual and count <= max(1, rank - 2)
        found.append(extent if is_usual else None)
    return calls.with_output_extents(outputs, found)


def _set_masks(layer: Any, inputs: Any, outputs: Any, previous: Any) -> None:
    """Stands in for the step in which Keras puts masks on a layer's outputs."""
    finished, _finished.layer = getattr(_finished, "layer", None), None
    if finished is layer:
        return
    if vars(layer)[_SAVED].supports_masking:
        getattr(type(layer), private.MASK_SETTER)(layer, inputs, outputs, previous)
