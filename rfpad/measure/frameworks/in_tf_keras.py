"""The layers of Keras 2, which lives on as the package `tf_keras`."""

from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from rfpad.measure.frameworks.base import Array
from rfpad.measure.frameworks.keras_layers import KerasLayers, eager_array


class TfKeras(KerasLayers):
    packages = ("tf_keras",)

    def is_symbolic(self, arguments: object) -> bool:
        return any(
            type(value).__name__.endswith("KerasTensor") for value in tf.nest.flatten(arguments)
        )

    def array_of(self, candidate: Any) -> Array | None:
        if isinstance(candidate, tf.Variable):
            return np.asarray(candidate.numpy())
        if isinstance(candidate, tf.RaggedTensor):
            candidate = candidate.to_tensor()
        return eager_array(candidate)


FRAMEWORK = TfKeras(tf_keras)
