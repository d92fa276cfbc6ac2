"""Checks of values inside a graph.

XLA and LiteRT drop assertions, so a failed check must also show in the results.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from rfpad_tensorflow.internals import compiles_with_xla

Tensor = Any


def asserted(valid: Tensor, message: str) -> Tensor:
    """Return `valid`, of shape `[batch]`, after an assertion that it is true for each sequence."""
    data = [f"{message} Sequences at fault:", tf.where(~valid)[:, 0]]
    check = tf.raw_ops.Assert(condition=tf.reduce_all(valid), data=data, summarize=10)
    with tf.control_dependencies([check]):
        return tf.identity(valid)


def marked(y: Tensor, valid: Tensor) -> Tensor:
    """Make NaN of the rows that are not valid. Where the dtype has no NaN, make the graph raise."""
    if y.dtype.is_floating or y.dtype.is_complex:
        factor = tf.cast(tf.where(valid, 1.0, float("nan")), y.dtype)
        return y * tf.reshape(factor, [-1] + [1] * (len(y.shape) - 1) if y.shape.rank else [])
    if compiles_with_xla():
        raise ValueError(
            f"an output of type {y.dtype.name} depends on a mask or on lengths, which XLA cannot "
            "check. It drops assertions, and only a float can be marked as NaN. Pass "
            "jit_compile=False, or return floats and cast them or take their argmax afterwards."
        )
    # LiteRT refuses an index that is out of range.
    faults = tf.reduce_sum(tf.cast(~valid, tf.int32))
    checked = tf.reshape(y, tf.shape(y) + tf.gather([0], faults))
    checked.set_shape(y.shape)
    return checked


def marked_output(y: Tensor, valid: Tensor) -> Tensor:
    """Mark any result. One that has no row for each sequence is marked throughout."""
    all_valid = tf.reduce_all(valid)
    if not y.shape.rank:
        return marked(y, all_valid)
    rows, count = tf.shape(y)[0] if y.shape[0] is None else y.shape[0], tf.size(valid)
    own = tf.gather(tf.concat([valid, [True]], 0), tf.minimum(tf.range(rows), count))
    return marked(y, all_valid | (own & tf.equal(rows, count)))


def checked_lengths(lengths: Tensor, size: Any, message: str) -> Tensor:
    return lengths  # `guarded` checks them, and a Keras layer has checked its mask


def guarded(y: Tensor, lengths: Any, sizes: Sequence[Any], message: str) -> Tensor:
    if y.dtype == tf.bool and compiles_with_xla():
        return y  # a mask of the cells before each length is right for any length
    lengths = tf.convert_to_tensor(lengths)
    limits = sizes[: 1 if lengths.shape.rank == 1 else lengths.shape[1]]
    known = tf.get_static_value(lengths)
    is_static = known is not None and all(isinstance(limit, int) for limit in limits)
    if is_static and ((known >= 0) & (known <= limits)).all():
        return y
    lengths = tf.cast(lengths, tf.int64)
    fits = (lengths >= 0) & (lengths <= tf.cast(tf.stack(limits), tf.int64))
    valid = fits if lengths.shape.rank == 1 else tf.reduce_all(fits, axis=1)
    return marked_output(y, asserted(valid, message))
