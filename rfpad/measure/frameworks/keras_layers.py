"""What Keras 3 and `tf_keras`, which is Keras 2, have in common. This imports neither."""

import functools
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from rfpad.measure.frameworks.base import (
    Array,
    CapturedTensor,
    Framework,
    Interceptor,
    Weight,
    positional_names,
    wrap_method,
)

_TRACED = (
    "A Keras model ran inside a graph, where its values cannot be seen. Call it outside "
    "`Dataset.map`, and do not switch eager execution off."
)


class KerasLayers(Framework):
    has_masks = True
    is_channels_last = True
    separator = "/"

    def __init__(self, keras: Any) -> None:
        self._keras, layers = keras, keras.layers
        self._step_by_step = (layers.RNN, layers.Bidirectional, layers.TimeDistributed)
        """The layers inside these see single steps, or time in reverse, so they count as one."""

    def is_symbolic(self, arguments: object) -> bool:
        """Whether a call only builds the model."""
        raise NotImplementedError

    def is_in_graph(self, arguments: object) -> bool:
        return not sys.modules["tensorflow"].executing_eagerly()

    def array_of(self, candidate: Any) -> Array | None:
        """The cells of a tensor or a variable, or None for any other object."""
        raise NotImplementedError

    def is_aside(self) -> bool:
        return self.is_symbolic(()) or self.is_in_graph(())

    def install(self, interceptor: Interceptor, undo: ExitStack) -> None:
        def on_call(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(original, layer, *args, **kwargs)
            if self.is_symbolic((args, kwargs)):
                return run()
            if self.is_in_graph((args, kwargs)):
                if isinstance(layer, self._keras.Model):
                    interceptor.miss(_TRACED)
                return run()
            return interceptor.intercept(self, layer, run, args, kwargs)

        vars(on_call)["autograph_info__"] = None
        wrap_method(undo, self._keras.layers.Layer, "__call__", on_call)
        if self._keras.backend.backend() == "tensorflow" and "tensorflow" in sys.modules:
            config = sys.modules["tensorflow"].config
            undo.callback(config.run_functions_eagerly, config.functions_run_eagerly())
            config.run_functions_eagerly(True)  # `predict` and `fit` would hide every layer.
            warnings.filterwarnings("ignore", "Even though the .*run_functions_eagerly")

    def is_module(self, candidate: object) -> bool:
        return issubclass(type(candidate), self._keras.layers.Layer)

    def named_modules(self, model: Any) -> Iterator[tuple[str, Any]]:
        seen, pending = set(), [("", model)]
        while pending:
            path, layer = pending.pop()
            if id(layer) not in seen:
                seen.add(id(layer))
                yield path, layer
                inner = reversed(self._sublayers(layer))
                pending += [(self.path(path, sublayer.name), sublayer) for sublayer in inner]

    def weights(self, model: Any) -> Iterator[Weight]:
        for path, layer in self.named_modules(model):
            if not layer.built and "tf_keras" in self.packages:
                continue  # It would refuse to list them.
            inner = {id(w) for sublayer in self._sublayers(layer) for w in sublayer.weights}
            own = [weight for weight in layer.weights if id(weight) not in inner]
            for index, variable in enumerate(own):
                name = variable.name.rpartition("/")[2].removesuffix(":0")
                yield Weight(path, f"{index}:{name}", variable)

    def read(self, candidate: Any) -> CapturedTensor | None:
        if (array := self.array_of(candidate)) is None:
            return None
        dtype = array.dtype.name
        if "float" in dtype and dtype != "float64":
            array = array.astype(np.float32, copy=False)
        if (mask := self.array_of(getattr(candidate, "_keras_mask", None))) is not None:
            mask = mask.astype(bool)
            if mask.shape == array.shape[: mask.ndim]:
                return CapturedTensor(array, dtype, mask[(..., *[None] * (array.ndim - mask.ndim))])
            if mask.shape == array.shape[:1] + array.shape[2:]:  # channels first
                return CapturedTensor(array, dtype, mask[:, None])
        return CapturedTensor(array, dtype)

    def argument_names(self, module: Any) -> tuple[str, ...]:
        return positional_names(type(module).call)

    def options(self, module: Any) -> dict[str, str]:
        """Keras holds an activation as a function, and a recurrent layer's options in its cell."""
        holder = getattr(module, "forward_layer", module)
        holder = (
            getattr(holder, "cell", holder) if isinstance(module, self._step_by_step) else module
        )
        options = super().options(module)
        if holder is not module:
            options = super().options(holder) | options
        for name in ("activation", "recurrent_activation"):
            function = vars(holder).get(name)
            package = str(getattr(function, "__module__", "")).partition(".")[0]
            if package in self.packages and hasattr(function, "__name__"):
                options[name] = repr(function.__name__)
            elif function is not None and name not in options:
                options[name] = "<function>"
        for name in ("negative_slope", "alpha", "max_value", "threshold"):  # arrays in Keras 2
            if isinstance(value := vars(module).get(name), np.ndarray) and not value.ndim:
                options[name] = repr(float(str(value)))
        return options

    def _sublayers(self, layer: Any) -> list[Any]:
        if isinstance(layer, self._step_by_step):
            return []
        return list(layer._flatten_layers(include_self=False, recursive=False))


def eager_array(tensor: Any) -> Array | None:
    """The cells of one of TensorFlow's eager tensors. `numpy()` would copy them."""
    return np.asarray(tensor._numpy()) if type(tensor).__name__ == "EagerTensor" else None
