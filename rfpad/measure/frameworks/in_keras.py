"""Keras's layers, and TensorFlow's tensors."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from rfpad.measure.frameworks.base import (
    Array,
    CapturedTensor,
    Framework,
    Interceptor,
    Weight,
    positional_names,
    wrap_method,
)

_STEP_BY_STEP = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed)
"""The layers inside these see single steps, or time in reverse, so they count as one layer."""
_TRACED = (
    "A Keras model ran inside a graph, where its values cannot be seen. Call it outside "
    "`Dataset.map`, and do not switch eager execution off."
)


class Keras(Framework):
    has_masks = True
    packages = ("keras",)
    separator = "/"

    def is_aside(self) -> bool:
        return bool(in_symbolic_scope()) or _is_in_graph([])

    def install(self, interceptor: Interceptor, undo: ExitStack) -> None:
        def on_call(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            def run() -> Any:
                return original(layer, *args, **kwargs)

            given = keras.tree.flatten((args, kwargs))
            if in_symbolic_scope() or any(isinstance(each, keras.KerasTensor) for each in given):
                return run()  # The model is being built.
            if _is_in_graph(given):
                if isinstance(layer, keras.Model):
                    interceptor.miss(_TRACED)
                return run()
            return interceptor.intercept(self, layer, run, args, kwargs)

        vars(on_call)["autograph_info__"] = None
        wrap_method(undo, keras.layers.Layer, "__call__", on_call)
        if keras.backend.backend() == "tensorflow" and "tensorflow" in sys.modules:
            config = sys.modules["tensorflow"].config
            undo.callback(config.run_functions_eagerly, config.functions_run_eagerly())
            config.run_functions_eagerly(True)  # `predict` and `fit` would hide every layer.
            warnings.filterwarnings("ignore", "Even though the .*run_functions_eagerly")

    def is_module(self, candidate: object) -> bool:
        return issubclass(type(candidate), keras.layers.Layer)

    def named_modules(self, model: Any) -> Iterator[tuple[str, Any]]:
        seen, pending = set(), [("", model)]
        while pending:
            path, layer = pending.pop()
            if id(layer) not in seen:
                seen.add(id(layer))
                yield path, layer
                prefix = f"{path}/" if path else ""
                pending += [(prefix + each.name, each) for each in reversed(_sublayers(layer))]

    def weights(self, model: Any) -> Iterator[Weight]:
        for path, layer in self.named_modules(model):
            inner = {id(each) for sublayer in _sublayers(layer) for each in sublayer.weights}
            own = [each for each in layer.weights if id(each) not in inner]
            for index, variable in enumerate(own):
                yield Weight(path, f"{index}:{variable.name}", variable)

    def read(self, candidate: Any) -> CapturedTensor | None:
        if isinstance(candidate, keras.Variable):
            candidate = candidate.value
        if not keras.ops.is_tensor(candidate):
            return None
        array = _as_array(candidate)
        dtype = array.dtype.name
        if "float" in dtype and dtype != "float64":
            array = array.astype(np.float32, copy=False)
        mask = getattr(candidate, "_keras_mask", None)
        if mask is not None:
            mask = _as_array(mask).astype(bool)
            if mask.shape == array.shape[: mask.ndim]:
                return CapturedTensor(array, dtype, mask[(..., *[None] * (array.ndim - mask.ndim))])
            if mask.shape == array.shape[:1] + array.shape[2:]:  # channels first
                return CapturedTensor(array, dtype, mask[:, None])
        return CapturedTensor(array, dtype)

    def argument_names(self, module: Any) -> tuple[str, ...]:
        return positional_names(type(module).call)


def _as_array(tensor: Any) -> Array:
    if type(tensor).__name__ == "EagerTensor":
        return np.asarray(tensor._numpy())  # `numpy()` would copy it.
    return np.asarray(keras.ops.convert_to_numpy(tensor))


def _sublayers(layer: Any) -> list[Any]:
    if isinstance(layer, _STEP_BY_STEP):
        return []
    return list(layer._flatten_layers(include_self=False, recursive=False))


def _is_in_graph(arguments: list[Any]) -> bool:
    if keras.backend.backend() == "tensorflow":
        return not sys.modules["tensorflow"].executing_eagerly()
    return any(type(each).__name__.endswith("Tracer") for each in arguments)  # JAX


FRAMEWORK = Keras()
