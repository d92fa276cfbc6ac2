"""Stock layers that pad, crop or repeat cells, made to carry a mask. `convert` puts them in."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rfpad import masking
from rfpad.core.layer import Layer, describe
from rfpad.keras import masks
from rfpad.keras.layers.base import OVER_REAL_CELLS, MaskReader, output_mask, serializable
from rfpad.keras.masks import Tensor


class _Resizing(MaskReader):
    def _like(self) -> Layer:
        """A conv with this layer's output sizes."""
        raise NotImplementedError

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        channels_last = getattr(self, "data_format", None) != "channels_first"
        box = masks.read(self.name, inputs, mask, channels_last=channels_last)
        if box.lengths is not None:
            real = masking.unguarded_mask(box.lengths, like=inputs, channels_last=channels_last)
            inputs = tf.where(real, inputs, tf.zeros((), inputs.dtype))
        return box.guard(super().call(inputs))

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        return output_mask(self._like(), OVER_REAL_CELLS, masks.mask_of(inputs, mask))


class _ZeroPadding(_Resizing):
    def _like(self) -> Layer:
        return _pointwise("conv", self.padding)


class _Cropping(_Resizing):
    def _like(self) -> Layer:
        return _pointwise("conv_transpose", self.cropping)


class _UpSampling(_Resizing):
    def _like(self) -> Layer:
        factors = np.ravel(self.size).tolist()
        return describe("conv_transpose", len(factors), kernel=factors, stride=factors)


def _pointwise(op: str, cells: Any) -> Layer:
    pairs = np.reshape(cells, (-1, 2)).tolist()
    return describe(op, len(pairs), kernel=1, padding=pairs)


@serializable
class ZeroPadding1D(_ZeroPadding, keras.layers.ZeroPadding1D):  # type: ignore[misc]
    """`keras.layers.ZeroPadding1D`, for each sequence up to its own end."""


@serializable
class ZeroPadding2D(_ZeroPadding, keras.layers.ZeroPadding2D):  # type: ignore[misc]
    """`keras.layers.ZeroPadding2D`, for each sequence up to its own end."""


@serializable
class ZeroPadding3D(_ZeroPadding, keras.layers.ZeroPadding3D):  # type: ignore[misc]
    """`keras.layers.ZeroPadding3D`, for each sequence up to its own end."""


@serializable
class Cropping1D(_Cropping, keras.layers.Cropping1D):  # type: ignore[misc]
    """`keras.layers.Cropping1D`, for each sequence up to its own end."""


@serializable
class Cropping2D(_Cropping, keras.layers.Cropping2D):  # type: ignore[misc]
    """`keras.layers.Cropping2D`, for each sequence up to its own end."""


@serializable
class Cropping3D(_Cropping, keras.layers.Cropping3D):  # type: ignore[misc]
    """`keras.layers.Cropping3D`, for each sequence up to its own end."""


@serializable
class UpSampling1D(_UpSampling, keras.layers.UpSampling1D):  # type: ignore[misc]
    """`keras.layers.UpSampling1D`, for each sequence up to its own end."""


@serializable
class UpSampling2D(_UpSampling, keras.layers.UpSampling2D):  # type: ignore[misc]
    """`keras.layers.UpSampling2D`, for each sequence up to its own end."""


@serializable
class UpSampling3D(_UpSampling, keras.layers.UpSampling3D):  # type: ignore[misc]
    """`keras.layers.UpSampling3D`, for each sequence up to its own end."""
