"""Pools, made of the 2-D kernels: the 3-D ones lack dtypes, and share a tie's gradient."""

import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from rfpad_tensorflow.arrays import Counts, Pads, Tensor, cast, integers, lowest, pad, shape, where
from rfpad_tensorflow.modes import has_gpu, is_on_host, is_tracing, may_differentiate
from rfpad_tensorflow.windows import (
    explicit_padding,
    native_padding,
    padding_options,
    with_nonempty_batch,
    with_unit_axis,
    without_unit_axis,
)

_Kernel = Callable[[Tensor, Counts, Counts, str], Tensor]


@with_nonempty_batch
def max_pool(x: Tensor, kernel: Counts, stride: Counts, dilation: Counts, pads: Pads) -> Tensor:
    if max(dilation) > 1 or x.dtype == tf.int64:
        return _fold_slices(_first_max, pad(x, pads, lowest(x)), kernel, stride, dilation)
    pool = functools.partial(_native_max_pool, kernel=kernel, stride=stride, pads=pads)
    if not x.dtype.is_floating:  # a GPU pools only floats, which hold these integers exactly
        y = pool(tf.cast(x, tf.float64 if x.dtype == tf.int32 else tf.float32))
        return tf.cast(tf.maximum(y, lowest(x)), x.dtype)

    # The native kernel drops NaN, and turns a window of -inf into the lowest finite number.
    y = pool(x)

    def corrected() -> Tensor:
        kinds = pool(tf.cast(x > -math.inf, x.dtype) + 2 * tf.cast(tf.math.is_nan(x), x.dtype))
        return where(kinds < 2, where(kinds > 0, y, -math.inf), math.nan)

    if has_gpu() if is_tracing() else not is_on_host(x):
        return corrected()  # a branch on the values would make the host wait for the device
    if not is_tracing() and _reach_real_cells(x, kernel, pads) and _has_finite_sum(x):
        return y
    return _corrected_if_needed(tf.stop_gradient(x), y, corrected)


def _native_max_pool(x: Tensor, kernel: Counts, stride: Counts, pads: Pads) -> Tensor:
    padding: Any = native_padding(x, kernel, stride, pads)
    # A pool with explicit padding has no second gradient.
    is_explicit = padding is None and len(kernel) == 2 and not may_differentiate()
    if is_explicit and _reach_real_cells(x, kernel, pads):
        padding = explicit_padding(x, pads)
    if padding is None:
        x, padding = pad(x, pads, lowest(x)), "VALID"
    return _flat_pools(_max_pool2d, x, kernel, stride, padding)


def _max_pool2d(x: Tensor, kernel: Counts, stride: Counts, padding: Any) -> Tensor:
    options = padding_options(padding)
    return tf.raw_ops.MaxPool(input=x, ksize=[1, *kernel, 1], strides=[1, *stride, 1], **options)


def _corrected_if_needed(x: Tensor, y: Tensor, corrected: Callable[[], Tensor]) -> Tensor:
    """On the CPU, looking at the values costs much less than the second pool of `corrected`."""
    has_no_nan, least = ~tf.math.is_nan(tf.reduce_sum(x)), y.dtype.min

    def has_special_values() -> Tensor:
        # Masked padding is -inf, so this is the common case with lengths.
        is_unambiguous = has_no_nan & ~tf.reduce_any(tf.equal(x, least))
        return tf.cond(is_unambiguous, lambda: where(y > least, y, -math.inf), corrected)

    is_plain = has_no_nan & (tf.reduce_min(tf.stop_gradient(y)) > least)
    return tf.cond(is_plain, lambda: y, has_special_values)


@with_nonempty_batch
def sum_pool(x: Tensor, kernel: Counts, stride: Counts, dilation: Counts, pads: Pads) -> Tensor:
    x = pad(x, pads, 0)
    if max(dilation) > 1:
        return _fold_slices(tf.add, x, kernel, stride, dilation)
    return _flat_pools(tf.nn.avg_pool2d, x, kernel, stride, "VALID") * math.prod(kernel)


def native_mean_pool(
    x: Tensor, kernel: Counts, stride: Counts, pads: Pads, count_padding: bool
) -> Tensor | None:
    padding = native_padding(x, kernel, stride, pads)
    if count_padding:
        x, padding = pad(x, pads, 0), "VALID"
    # The gradient is silently wrong for a window that sticks out on both sides.
    may_stick_out = any((size or 0) < k for size, k in zip(x.shape[1:-1], kernel, strict=True))
    if padding == "SAME" and may_stick_out:
        return None
    return None if padding is None else _mean_pool(x, kernel, stride, padding)


def global_max(x: Tensor) -> Tensor:
    batch, *sizes, channels = shape(x)
    cells = tf.reshape(x, [batch, math.prod(sizes), channels])
    if x.dtype.is_floating:
        # reduce_max shares a tie's gradient, and drops NaN under XLA: pick the first winner.
        values = cast(tf.stop_gradient(cells), "float64" if x.dtype == tf.float64 else "float32")
        is_nan = tf.math.is_nan(values)
        wins = values >= tf.reduce_max(values, 1, keepdims=True)
        wins = tf.where(tf.reduce_any(is_nan, 1, keepdims=True), is_nan, wins)
        order = tf.range(math.prod(sizes))[:, None]
        first = tf.reduce_min(tf.where(wins, order, tf.int32.max), 1, keepdims=True)
        y = tf.reduce_sum(where(order == first, cells, 0), 1)
    else:
        y = tf.reduce_max(cells, 1)
    return tf.reshape(y, [batch, *[1] * len(sizes), channels])


@with_nonempty_batch
def _mean_pool(x: Tensor, kernel: Counts, stride: Counts, padding: str) -> Tensor:
    return _flat_pools(tf.nn.avg_pool2d, x, kernel, stride, padding)


def _reach_real_cells(x: Tensor, kernel: Counts, pads: Pads) -> bool:
    """Whether every window holds a cell of the input, in eager code."""
    return 0 not in x.shape.as_list() and all(max(p) < k for k, p in zip(kernel, pads, strict=True))


def _has_finite_sum(x: Tensor) -> bool:
    """Check an eager tensor in the host's memory with a single op."""
    return math.isfinite(tf.raw_ops.Sum(input=x, axis=integers(range(x.ndim))))


def _flat_pools(pool: _Kernel, x: Tensor, kernel: Counts, stride: Counts, padding: str) -> Tensor:
    if len(kernel) == 1:
        return without_unit_axis(pool(with_unit_axis(x, 1), [1, *kernel], [1, *stride], padding))
    if len(kernel) == 2:
        return pool(x, kernel, stride, padding)
    # The last axes go first, so that a tie's first cell wins.
    batch, depth, *rest = shape(x)
    y = pool(tf.reshape(x, [batch * depth, *rest]), kernel[1:], stride[1:], padding)
    _, height, width, channels = shape(y)
    y = tf.reshape(y, [batch, depth, height * width, channels])
    y = pool(y, [kernel[0], 1], [stride[0], 1], padding)
    return tf.reshape(y, [batch, shape(y)[1], height, width, channels])


def _fold_slices(
    combine: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    kernel: Counts,
    stride: Counts,
    dilation: Counts,
) -> Tensor:
    """Pool by strided slices, last axis first: the native dilated pool refuses a stride."""
    for axis in range(len(kernel), 0, -1):
        k, s, d = kernel[axis - 1], stride[axis - 1], dilation[axis - 1]
        slices = [slice(t * d, (t + 1 - k) * d or None, s) for t in range(k)]
        x = functools.reduce(combine, (x[(slice(None),) * axis + (each,)] for each in slices))
    return x


def _first_max(best: Tensor, other: Tensor) -> Tensor:
    wins = other > best
    return tf.where(wins | tf.math.is_nan(other) if other.dtype.is_floating else wins, other, best)
