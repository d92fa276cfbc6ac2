"""Keras layers that keep their behavior, read a mask and hand the right one on."""

import sys

import keras

from rfpad.keras.conversion import convert
from rfpad.keras.dependence import batch_dependence
from rfpad.keras.layers.adaptive import (
    AdaptiveAveragePooling1D,
    AdaptiveAveragePooling2D,
    AdaptiveAveragePooling3D,
    AdaptiveMaxPooling1D,
    AdaptiveMaxPooling2D,
    AdaptiveMaxPooling3D,
)
from rfpad.keras.layers.convolution import (
    Conv1D,
    Conv1DTranspose,
    Conv2D,
    Conv2DTranspose,
    Conv3D,
    Conv3DTranspose,
    DepthwiseConv1D,
    DepthwiseConv2D,
    SeparableConv1D,
    SeparableConv2D,
)
from rfpad.keras.layers.normalization import BatchNormalization, GroupNormalization
from rfpad.keras.layers.pooling import (
    AveragePooling1D,
    AveragePooling2D,
    AveragePooling3D,
    GlobalAveragePooling1D,
    GlobalAveragePooling2D,
    GlobalAveragePooling3D,
    GlobalMaxPooling1D,
    GlobalMaxPooling2D,
    GlobalMaxPooling3D,
    MaxPooling1D,
    MaxPooling2D,
    MaxPooling3D,
)
from rfpad.keras.reverting import revert

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f'rfpad.keras runs on TensorFlow, but the backend of Keras is "{keras.backend.backend()}". '
        "Set KERAS_BACKEND=tensorflow before Keras is imported, or use rfpad.torch."
    )

# A layer that release 0.1 pickled names its class by one of these modules.
for _name in ("adaptive", "convolution", "normalization", "pooling", "resizing"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[f"{__name__}.layers.{_name}"]

__all__ = [
    "AdaptiveAveragePooling1D",
    "AdaptiveAveragePooling2D",
    "AdaptiveAveragePooling3D",
    "AdaptiveMaxPooling1D",
    "AdaptiveMaxPooling2D",
    "AdaptiveMaxPooling3D",
    "AveragePooling1D",
    "AveragePooling2D",
    "AveragePooling3D",
    "BatchNormalization",
    "Conv1D",
    "Conv1DTranspose",
    "Conv2D",
    "Conv2DTranspose",
    "Conv3D",
    "Conv3DTranspose",
    "DepthwiseConv1D",
    "DepthwiseConv2D",
    "GlobalAveragePooling1D",
    "GlobalAveragePooling2D",
    "GlobalAveragePooling3D",
    "GlobalMaxPooling1D",
    "GlobalMaxPooling2D",
    "GlobalMaxPooling3D",
    "GroupNormalization",
    "MaxPooling1D",
    "MaxPooling2D",
    "MaxPooling3D",
    "SeparableConv1D",
    "SeparableConv2D",
    "batch_dependence",
    "convert",
    "revert",
]
