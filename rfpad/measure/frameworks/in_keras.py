"""The layers of Keras 3, and the tensors of its backend."""

from typing import Any

import keras
import numpy as np
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from rfpad.measure.frameworks.base import Array
from rfpad.measure.frameworks.keras_layers import KerasLayers, eager_array


class Keras(KerasLayers):
    packages = ("keras",)

    def is_symbolic(self, arguments: object) -> bool:
        given = keras.tree.flatten(arguments)
        return in_symbolic_scope() or any(isinstance(value, keras.KerasTensor) for value in given)

    def is_in_graph(self, arguments: object) -> bool:
        if keras.backend.backend() == "tensorflow":
            return super().is_in_graph(arguments)
        given = keras.tree.flatten(arguments)
        return any(type(value).__name__.endswith("Tracer") for value in given)  # JAX

    def array_of(self, candidate: Any) -> Array | None:
        if isinstance(candidate, keras.Variable):
            candidate = candidate.value
        if not keras.ops.is_tensor(candidate):
            return None
        array = eager_array(candidate)
        return np.asarray(keras.ops.convert_to_numpy(candidate)) if array is None else array


FRAMEWORK = Keras(keras)
