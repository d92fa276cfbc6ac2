"""Normalization over real cells. Without a mask, it is the stock layers' own, at every version."""

from typing import Any

import keras
import tensorflow as tf

from rfpad import masking
from rfpad.keras import masks
from rfpad.keras.layers.base import MaskReader, serializable
from rfpad.keras.masks import Tensor


@serializable
class BatchNormalization(MaskReader, keras.layers.BatchNormalization):  # type: ignore[misc]
    """`keras.layers.BatchNormalization` for any mask that rfpad's layers hand on.

    Its statistics and gradients see real cells only, on any `axis`, and across replicas when
    `synchronized`. Outputs past the length are 0. It takes the stock layer's arguments.

    Example:
        >>> x, mask = np.float32([[[1], [3], [99]]]), np.array([[True, True, False]])
        >>> y = BatchNormalization()(x, mask=keras.ops.array(mask), training=True)
        >>> np.round(y, 2).ravel().tolist()
        [-1.0, 1.0, 0.0]
    """

    def call(
        self, inputs: Tensor, training: bool | None = None, mask: Tensor | None = None
    ) -> Tensor:
        if masks.mask_of(inputs, mask) is None:
            return super().call(inputs, training=training, mask=mask)
        x, box, real = _real_cells(self, inputs, mask)
        # The stock layer takes this mask's rank on trust, and hands it to `_moments`.
        cells = tf.broadcast_to(real[..., 0], masks.sizes_of(x)[:-1])
        y = super().call(_move(x, -1, self.axis), training=training, mask=cells)
        return box.guard(_zero_tails(y, _move(real, -1, self.axis)))

    def _moments(self, inputs: Tensor, mask: Tensor | None) -> Any:
        if mask is None or len(mask.shape) < 2:
            return super()._moments(inputs, mask)
        x = _move(inputs, self.axis, -1)
        axes = tuple(range(len(x.shape) - 1))
        moments = masking.unguarded_moments(x, masks.lengths_of(mask), axes, channels_last=True)
        mean, variance = (tf.reshape(moment, [-1]) for moment in moments)
        replica = tf.distribute.get_replica_context()
        if not self.synchronized or replica is None:
            return mean, variance
        count = tf.reduce_sum(tf.cast(mask, x.dtype))
        share = tf.math.divide_no_nan(count, replica.all_reduce("SUM", count))
        overall = replica.all_reduce("SUM", share * mean)
        return overall, replica.all_reduce("SUM", share * (variance + tf.square(mean - overall)))


@serializable
class GroupNormalization(MaskReader, keras.layers.GroupNormalization):  # type: ignore[misc]
    """`keras.layers.GroupNormalization` over real cells. Outputs past the length are 0.

    With `groups=-1` it is instance normalization. It takes the stock layer's arguments.

    Example:
        >>> x, mask = np.float32([[[1], [3], [99]]]), np.array([[True, True, False]])
        >>> y = GroupNormalization(groups=1)(x, mask=keras.ops.array(mask))
        >>> np.round(y, 2).ravel().tolist()
        [-1.0, 1.0, 0.0]
    """

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        if masks.mask_of(inputs, mask) is None:
            return super().call(inputs)
        x, box, real = _real_cells(self, inputs, mask)
        x = keras.ops.cast(x, keras.backend.result_type(x.dtype, "float32"))
        rank, channels = len(x.shape), x.shape[-1]
        moments = masking.unguarded_moments(
            x, box.lengths, tuple(range(1, rank - 1)), channels_last=True
        )
        # The channels of a group have equally many cells, so their moments weigh the same.
        means, variances = (
            tf.reshape(moment, [-1, self.groups, channels // self.groups]) for moment in moments
        )
        mean = tf.reduce_mean(means, axis=2, keepdims=True)
        variance = tf.reduce_mean(variances + tf.square(means - mean), axis=2, keepdims=True)
        mean, variance = (
            tf.reshape(moment + tf.zeros_like(means), [-1] + [1] * (rank - 2) + [channels])
            for moment in (mean, variance)
        )
        y = (x - mean) * tf.math.rsqrt(variance + self.epsilon)
        if self.scale:
            y *= keras.ops.cast(self.gamma, y.dtype)
        if self.center:
            y += keras.ops.cast(self.beta, y.dtype)
        y = _move(_zero_tails(y, real), -1, self.axis)
        return box.guard(tf.cast(y, self.compute_dtype))


def _real_cells(
    layer: Any, inputs: Tensor, mask: Tensor | None
) -> tuple[Tensor, masks.MaskLengths, Tensor]:
    """Return the inputs with channels last and finite padding, their lengths, and their mask."""
    x = _move(inputs, layer.axis, -1)
    box = masks.read(layer.name, x, masks.mask_of(inputs, mask), channels_last=True)
    real = masking.unguarded_mask(box.lengths, like=x, channels_last=True)
    if not masks.HINTS.get().input_is_finite:
        x = tf.where(real, x, tf.zeros((), x.dtype))
    return x, box, real


def _zero_tails(y: Tensor, real: Tensor) -> Tensor:
    return y if masks.HINTS.get().output_is_unused else tf.where(real, y, tf.zeros((), y.dtype))


def _move(x: Tensor, source: int, destination: int) -> Tensor:
    rank = len(x.shape)
    order = [axis for axis in range(rank) if axis != source % rank]
    order.insert(destination % rank, source % rank)
    return x if order == sorted(order) else tf.transpose(x, order)
