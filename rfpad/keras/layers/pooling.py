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
    """`keras.layers.MaxPooling1D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: Any padding of `rfpad.conv`. What Keras calls `"same"` is `"same_upper"`.
        ceil_mode: Whether to add a last window that hangs over the end.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = MaxPooling1D(3, 2, padding=1, behavior=5)
        >>> tuple(layer(np.ones((1, 4, 1))).shape)
        (1, 2, 1)
    """


@serializable
class MaxPooling2D(_Max, keras.layers.MaxPooling2D):  # type: ignore[misc]
    """`keras.layers.MaxPooling2D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: Any padding of `rfpad.conv`. What Keras calls `"same"` is `"same_upper"`.
        ceil_mode: Whether to add a last window that hangs over the end.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = MaxPooling2D(3, 2, padding=1, behavior=5)
        >>> tuple(layer(np.ones((1, 4, 4, 1))).shape)
        (1, 2, 2, 1)
    """


@serializable
class MaxPooling3D(_Max, keras.layers.MaxPooling3D):  # type: ignore[misc]
    """`keras.layers.MaxPooling3D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: Any padding of `rfpad.conv`. What Keras calls `"same"` is `"same_upper"`.
        ceil_mode: Whether to add a last window that hangs over the end.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = MaxPooling3D(3, 2, padding=1, behavior=5)
        >>> tuple(layer(np.ones((1, 4, 4, 4, 1))).shape)
        (1, 2, 2, 2, 1)
    """


@serializable
class AveragePooling1D(_Average, keras.layers.AveragePooling1D):  # type: ignore[misc]
    """`keras.layers.AveragePooling1D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: Any padding of `rfpad.conv`. What Keras calls `"same"` is `"same_upper"`.
        ceil_mode: Whether to add a last window that hangs over the end.
        count_include_pad: Whether padding counts in the mean. By default the behavior decides.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = AveragePooling1D(3, 2, padding=1, behavior=5)
        >>> tuple(layer(np.ones((1, 4, 1))).shape)
        (1, 2, 1)
    """


@serializable
class AveragePooling2D(_Average, keras.layers.AveragePooling2D):  # type: ignore[misc]
    """`keras.layers.AveragePooling2D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: Any padding of `rfpad.conv`. What Keras calls `"same"` is `"same_upper"`.
        ceil_mode: Whether to add a last window that hangs over the end.
        count_include_pad: Whether padding counts in the mean. By default the behavior decides.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = AveragePooling2D(3, 2, padding=1, behavior=5)
        >>> tuple(layer(np.ones((1, 4, 4, 1))).shape)
        (1, 2, 2, 1)
    """


@serializable
class AveragePooling3D(_Average, keras.layers.AveragePooling3D):  # type: ignore[misc]
    """`keras.layers.AveragePooling3D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: Any padding of `rfpad.conv`. What Keras calls `"same"` is `"same_upper"`.
        ceil_mode: Whether to add a last window that hangs over the end.
        count_include_pad: Whether padding counts in the mean. By default the behavior decides.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = AveragePooling3D(3, 2, padding=1, behavior=5)
        >>> tuple(layer(np.ones((1, 4, 4, 4, 1))).shape)
        (1, 2, 2, 2, 1)
    """


@serializable
class GlobalMaxPooling1D(_GlobalMax, keras.layers.GlobalMaxPooling1D):  # type: ignore[misc]
    """`keras.layers.GlobalMaxPooling1D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: A number of cells. Only version 1 uses it.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = GlobalMaxPooling1D(behavior=5)
        >>> tuple(layer(np.ones((1, 4, 1))).shape)
        (1, 1)
    """


@serializable
class GlobalMaxPooling2D(_GlobalMax, keras.layers.GlobalMaxPooling2D):  # type: ignore[misc]
    """`keras.layers.GlobalMaxPooling2D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: A number of cells. Only version 1 uses it.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = GlobalMaxPooling2D(behavior=5)
        >>> tuple(layer(np.ones((1, 4, 4, 1))).shape)
        (1, 1)
    """


@serializable
class GlobalMaxPooling3D(_GlobalMax, keras.layers.GlobalMaxPooling3D):  # type: ignore[misc]
    """`keras.layers.GlobalMaxPooling3D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: A number of cells. Only version 1 uses it.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = GlobalMaxPooling3D(behavior=5)
        >>> tuple(layer(np.ones((1, 4, 4, 4, 1))).shape)
        (1, 1)
    """


@serializable
class GlobalAveragePooling1D(_GlobalAverage, keras.layers.GlobalAveragePooling1D):  # type: ignore[misc]
    """`keras.layers.GlobalAveragePooling1D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: A number of cells. Only version 1 uses it.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = GlobalAveragePooling1D(behavior=5)
        >>> tuple(layer(np.ones((1, 4, 1))).shape)
        (1, 1)
    """


@serializable
class GlobalAveragePooling2D(_GlobalAverage, keras.layers.GlobalAveragePooling2D):  # type: ignore[misc]
    """`keras.layers.GlobalAveragePooling2D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: A number of cells. Only version 1 uses it.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = GlobalAveragePooling2D(behavior=5)
        >>> tuple(layer(np.ones((1, 4, 4, 1))).shape)
        (1, 1)
    """


@serializable
class GlobalAveragePooling3D(_GlobalAverage, keras.layers.GlobalAveragePooling3D):  # type: ignore[misc]
    """`keras.layers.GlobalAveragePooling3D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: A number of cells. Only version 1 uses it.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = GlobalAveragePooling3D(behavior=5)
        >>> tuple(layer(np.ones((1, 4, 4, 4, 1))).shape)
        (1, 1)
    """
