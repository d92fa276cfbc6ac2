"""Adaptive pools, which divide each sequence's own length. They are the same at every version."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from rfpad import engine
from rfpad.core.layer import describe
from rfpad.keras import masks
from rfpad.keras.layers.base import OVER_REAL_CELLS, MaskReader, serializable
from rfpad.keras.masks import Tensor


class _Adaptive(MaskReader):
    _op: ClassVar[str]
    name: str
    data_format: str
    output_size: tuple[int, ...]

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        channels_last = self.data_format == "channels_last"
        box = masks.read(self.name, inputs, mask, channels_last=channels_last)
        lengths = [] if box.lengths is None else tf.unstack(box.lengths, axis=1)
        y = inputs
        for index, count in enumerate(self.output_size):
            axis = index + (1 if channels_last else 2)
            y = keras.ops.swapaxes(y, axis, 1)
            y = _pool_axis_1(self._op, y, count, lengths[index] if index < len(lengths) else None)
            y = keras.ops.swapaxes(y, axis, 1)
        return box.guard(y)

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> None:
        return None


def _pool_axis_1(op: str, x: Tensor, count: int, lengths: Tensor | None) -> Tensor:
    """Gather each window as a short sequence of its own, and pool those globally."""
    batch, size, *rest = keras.ops.shape(x)
    lengths = (tf.fill([batch], size) if lengths is None else lengths)[:, None]
    starts = tf.range(count) * lengths // count
    ends = (tf.range(1, count + 1) * lengths + count - 1) // count
    widest = (size + count - 1) // count + 1
    cells = tf.minimum(starts[..., None] + tf.range(widest), size - 1)
    windows = tf.gather(x, cells, batch_dims=1)
    y, _ = engine.compute(
        describe(op, 1),
        OVER_REAL_CELLS,
        tf.reshape(windows, [batch * count, widest, tf.reduce_prod(rest)]),
        lengths=tf.reshape(ends - starts, [-1]),
        channels_last=True,
    )
    return tf.reshape(y, [batch, count, *rest])


def _stock(name: str) -> Any:
    """The stock layer, or on a Keras without it, a class that says so when it is used."""

    def refuse(self: Any, *args: Any, **kwargs: Any) -> None:
        raise ImportError(
            f"rfpad.keras.{name} builds on keras.layers.{name}, which Keras {keras.__version__} "
            "does not have. Upgrade Keras."
        )

    return getattr(keras.layers, name, None) or type(
        name, (keras.layers.Layer,), {"__init__": refuse}
    )


class _Max(_Adaptive):
    _op = "global_max_pool"


class _Average(_Adaptive):
    _op = "global_avg_pool"


@serializable
class AdaptiveMaxPooling1D(_Max, _stock("AdaptiveMaxPooling1D")):  # type: ignore[misc]
    """`keras.layers.AdaptiveMaxPooling1D` whose windows divide each sequence's length.

    It takes the stock layer's arguments, and is the same at every version.

    Example:
        >>> layer = AdaptiveMaxPooling1D(2)
        >>> tuple(layer(np.ones((1, 4, 1))).shape)
        (1, 2, 1)
    """


@serializable
class AdaptiveMaxPooling2D(_Max, _stock("AdaptiveMaxPooling2D")):  # type: ignore[misc]
    """`keras.layers.AdaptiveMaxPooling2D` whose windows divide each sequence's length.

    It takes the stock layer's arguments, and is the same at every version.

    Example:
        >>> layer = AdaptiveMaxPooling2D(2)
        >>> tuple(layer(np.ones((1, 4, 4, 1))).shape)
        (1, 2, 2, 1)
    """


@serializable
class AdaptiveMaxPooling3D(_Max, _stock("AdaptiveMaxPooling3D")):  # type: ignore[misc]
    """`keras.layers.AdaptiveMaxPooling3D` whose windows divide each sequence's length.

    It takes the stock layer's arguments, and is the same at every version.

    Example:
        >>> layer = AdaptiveMaxPooling3D(2)
        >>> tuple(layer(np.ones((1, 4, 4, 4, 1))).shape)
        (1, 2, 2, 2, 1)
    """


@serializable
class AdaptiveAveragePooling1D(_Average, _stock("AdaptiveAveragePooling1D")):  # type: ignore[misc]
    """`keras.layers.AdaptiveAveragePooling1D` whose windows divide each sequence's length.

    It takes the stock layer's arguments, and is the same at every version.

    Example:
        >>> layer = AdaptiveAveragePooling1D(2)
        >>> tuple(layer(np.ones((1, 4, 1))).shape)
        (1, 2, 1)
    """


@serializable
class AdaptiveAveragePooling2D(_Average, _stock("AdaptiveAveragePooling2D")):  # type: ignore[misc]
    """`keras.layers.AdaptiveAveragePooling2D` whose windows divide each sequence's length.

    It takes the stock layer's arguments, and is the same at every version.

    Example:
        >>> layer = AdaptiveAveragePooling2D(2)
        >>> tuple(layer(np.ones((1, 4, 4, 1))).shape)
        (1, 2, 2, 1)
    """


@serializable
class AdaptiveAveragePooling3D(_Average, _stock("AdaptiveAveragePooling3D")):  # type: ignore[misc]
    """`keras.layers.AdaptiveAveragePooling3D` whose windows divide each sequence's length.

    It takes the stock layer's arguments, and is the same at every version.

    Example:
        >>> layer = AdaptiveAveragePooling3D(2)
        >>> tuple(layer(np.ones((1, 4, 4, 4, 1))).shape)
        (1, 2, 2, 2, 1)
    """
