"""Pool layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

import keras
import tensorflow as tf

from rfpad.keras.layers.base import Shape, Versioned, serializable
from rfpad.keras.masks import Tensor


class _Pooling(Versioned):
    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"kernel": self.pool_size, "stride": self.strides}


class _Max(_Pooling):
    _op = "max_pool"
    _more_arguments: ClassVar[Mapping[str, Any]] = {"ceil_mode": False}


class _Average(_Pooling):
    _op = "avg_pool"
    _more_arguments: ClassVar[Mapping[str, Any]] = {"ceil_mode": False, "count_include_pad": None}


class _Global(Versioned):
    _more_arguments: ClassVar[Mapping[str, Any]] = {"padding": 0}

    def _compute(self, inputs: Tensor, lengths: Tensor | None) -> Tensor:
        y = super()._compute(inputs, lengths)
        return y if self.keepdims else tf.squeeze(y, self._spatial(range(self._rank + 2)))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return tuple(super(Versioned, self).compute_output_shape(input_shape))

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> None:
        return None


class _GlobalMax(_Global):
    _op = "global_max_pool"


class _GlobalAverage(_Global):
    _op = "global_avg_pool"

    def _compute(self, inputs: Tensor, lengths: Tensor | None) -> Tensor:
        if not inputs.dtype.is_floating:  # as the stock layer does
            inputs = tf.cast(inputs, self.compute_dtype)
        return super()._compute(inputs, lengths)


@serializable
class MaxPooling1D(_Max, keras.layers.MaxPooling1D):  # type: ignore[misc]
    """`keras.layers.MaxPooling1D` with rfpad's paddings, `behavior=`, and masks."""


@serializable
class MaxPooling2D(_Max, keras.layers.MaxPooling2D):  # type: ignore[misc]
    """`keras.layers.MaxPooling2D` with rfpad's paddings, `behavior=`, and masks."""


@serializable
class MaxPooling3D(_Max, keras.layers.MaxPooling3D):  # type: ignore[misc]
    """`keras.layers.MaxPooling3D` with rfpad's paddings, `behavior=`, and masks."""


@serializable
class AveragePooling1D(_Average, keras.layers.AveragePooling1D):  # type: ignore[misc]
    """`keras.layers.AveragePooling1D` with rfpad's paddings, `behavior=`, and masks."""


@serializable
class AveragePooling2D(_Average, keras.layers.AveragePooling2D):  # type: ignore[misc]
    """`keras.layers.AveragePooling2D` with rfpad's paddings, `behavior=`, and masks."""


@serializable
class AveragePooling3D(_Average, keras.layers.AveragePooling3D):  # type: ignore[misc]
    """`keras.layers.AveragePooling3D` with rfpad's paddings, `behavior=`, and masks."""


@serializable
class GlobalMaxPooling1D(_GlobalMax, keras.layers.GlobalMaxPooling1D):  # type: ignore[misc]
    """`keras.layers.GlobalMaxPooling1D` with `behavior=`, and masks."""


@serializable
class GlobalMaxPooling2D(_GlobalMax, keras.layers.GlobalMaxPooling2D):  # type: ignore[misc]
    """`keras.layers.GlobalMaxPooling2D` with `behavior=`, and masks."""


@serializable
class GlobalMaxPooling3D(_GlobalMax, keras.layers.GlobalMaxPooling3D):  # type: ignore[misc]
    """`keras.layers.GlobalMaxPooling3D` with `behavior=`, and masks."""


@serializable
class GlobalAveragePooling1D(_GlobalAverage, keras.layers.GlobalAveragePooling1D):  # type: ignore[misc]
    """`keras.layers.GlobalAveragePooling1D` with `behavior=`, and masks."""


@serializable
class GlobalAveragePooling2D(_GlobalAverage, keras.layers.GlobalAveragePooling2D):  # type: ignore[misc]
    """`keras.layers.GlobalAveragePooling2D` with `behavior=`, and masks."""


@serializable
class GlobalAveragePooling3D(_GlobalAverage, keras.layers.GlobalAveragePooling3D):  # type: ignore[misc]
    """`keras.layers.GlobalAveragePooling3D` with `behavior=`, and masks."""
