"""Pools, made of the 2-D kernels: the 3-D ones lack dtypes, and share a tie's gradient."""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from rfpad_tensorflow.arrays import (
    Counts,
    Pads,
    Tensor,
    cast,
    integers,
    is_unpadded,
    lowest,
    pad,
    reshape,
    shape,
    where,
)
from rfpad_tensorflow.modes import has_gpu, is_on_host, is_tracing, may_differentiate
from rfpad_tensorflow.windows import (
    SAME,
    VALID,
    Padding,
    explicit_padding,
    native_padding,
    reach_real_cells,
    spatial_sizes,
    with_nonempty_batch,
    with_unit_axis,
    without_unit_axis,
)

_Kernel = Callable[[Tensor, Counts, Counts, Padding], Tensor]

_FULL_FLOATS = (tf.float32, tf.float64)
_MOST_CELLS_FOR_NUMPY = 1 << 18
"""NumPy starts sooner and reads faster than an op does, but only on one thread."""
_LEAST_CELLS_TO_REDUCE = 1 << 20
"""From here on, a reduction is faster than the native pool and the check of its input."""


@with_nonempty_batch
def max_pool(x: Tensor, kernel: Counts, stride: Counts, dilation: Counts, pads: Pads) -> Tensor:
    if max(dilation) > 1 or x.dtype == tf.int64:
        return _fold_slices(_first_max, pad(x, pads, lowest(x)), kernel, stride, dilation)
    pool = functools.partial(_native_max_pool, kernel=kernel, stride=stride, pads=pads)
    if not x.dtype.is_floating:  # a GPU pools only floats, which hold these integers exactly
        y = pool(tf.cast(x, tf.float64 if x.dtype == tf.int32 else tf.float32))
        return tf.cast(tf.maximum(y, lowest(x)), x.dtype)

    if (reduced := _max_of_tiles(x, kernel, stride, pads)) is not None:
        return reduced

    # The native kernel drops NaN, and turns a window of -inf into the lowest finite number.
    y = pool(x)

    def corrected() -> Tensor:
        kinds = pool(tf.cast(x > -math.inf, x.dtype) + 2 * tf.cast(tf.math.is_nan(x), x.dtype))
        return where(kinds < 2, where(kinds > 0, y, -math.inf), math.nan)

    if has_gpu() if is_tracing() else not is_on_host(x):
        return corrected()  # a branch on the values would make the host wait for the device
    if not is_tracing() and reach_real_cells(spatial_sizes(x), kernel, pads) and _is_ordinary(x):
        return y
    return _corrected_if_needed(tf.stop_gradient(x), y, corrected)


def bind_max_pool(
    x: Tensor, kernel: Counts, stride: Counts, dilation: Counts, pads: Pads
) -> Callable[[Tensor], Tensor]:
    """Bind `max_pool` for eager host tensors like `x`. In a small call, choices take most time."""
    general = functools.partial(
        max_pool, kernel=kernel, stride=stride, dilation=dilation, pads=pads
    )
    sizes = spatial_sizes(x)
    if max(dilation) > 1 or not _suits_numpy(x) or not reach_real_cells(sizes, kernel, pads):
        return general
    named = native_padding(sizes, kernel, stride, pads)
    if (padding := named or explicit_padding(sizes, kernel, pads)) is None:
        return general

    def run(x: Tensor) -> Tensor:
        if (named or not may_differentiate()) and _is_above_minus_infinity(x):
            return _flat_pools(_max_pool2d, x, kernel, stride, padding)
        return general(x)

    return run


def _max_of_tiles(x: Tensor, kernel: Counts, stride: Counts, pads: Pads) -> Tensor | None:
    """Reduce windows that tile one axis of a large input, which then needs no check for NaN."""
    if not _may_reduce(x) or math.prod(sizes := x.shape.as_list()) < _LEAST_CELLS_TO_REDUCE:
        return None
    cells = math.prod(kernel)
    if cells != max(kernel) or list(kernel) != list(stride) or not is_unpadded(pads):
        return None
    axis = 1 + kernel.index(cells)
    sizes[axis], rest = divmod(sizes[axis], cells)
    if rest:
        return None
    tiles = reshape(x, [-1, cells, math.prod(sizes[axis + 1 :])])
    return reshape(tf.raw_ops.Max(input=tiles, axis=integers(1)), sizes)


def _may_reduce(x: Tensor) -> bool:
    """Whether `reduce_max` is right. It shares a tie's gradient, and drops NaN under XLA."""
    return not may_differentiate() and x.dtype in _FULL_FLOATS and is_on_host(x) and not has_gpu()


def _native_max_pool(x: Tensor, kernel: Counts, stride: Counts, pads: Pads) -> Tensor:
    sizes = spatial_sizes(x)
    padding = native_padding(sizes, kernel, stride, pads)
    # A pool with explicit padding has no second gradient.
    if padding is None and not may_differentiate():
        padding = explicit_padding(sizes, kernel, pads)
    if padding is None:
        x, padding = pad(x, pads, lowest(x)), VALID
    return _flat_pools(_max_pool2d, x, kernel, stride, padding)


def _max_pool2d(x: Tensor, kernel: Counts, stride: Counts, padding: Padding) -> Tensor:
    return tf.raw_ops.MaxPool(input=x, ksize=[1, *kernel, 1], strides=[1, *stride, 1], **padding)


def _mean_pool2d(x: Tensor, kernel: Counts, stride: Counts, padding: Padding) -> Tensor:
    return tf.raw_ops.AvgPool(value=x, ksize=[1, *kernel, 1], strides=[1, *stride, 1], **padding)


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
    return _flat_pools(_mean_pool2d, x, kernel, stride, VALID) * math.prod(kernel)


def native_mean_pool(
    x: Tensor, kernel: Counts, stride: Counts, pads: Pads, count_padding: bool
) -> Tensor | None:
    if count_padding:
        return _mean_pool(pad(x, pads, 0), kernel, stride, VALID)
    sizes = spatial_sizes(x)
    padding = native_padding(sizes, kernel, stride, pads)
    # The gradient is silently wrong for a window that sticks out on both sides.
    if padding is SAME and any((size or 0) < k for size, k in zip(sizes, kernel, strict=True)):
        return None
    return None if padding is None else _mean_pool(x, kernel, stride, padding)


def global_max(x: Tensor) -> Tensor:
    batch, *sizes, channels = shape(x)
    if _may_reduce(x):
        return tf.raw_ops.Max(input=x, axis=integers(range(1, 1 + len(sizes))), keep_dims=True)
    cells = tf.reshape(x, [batch, math.prod(sizes), channels])
    if x.dtype.is_floating:
        # Pick the first winner, for the reasons in `_may_reduce`.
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
def _mean_pool(x: Tensor, kernel: Counts, stride: Counts, padding: Padding) -> Tensor:
    return _flat_pools(_mean_pool2d, x, kernel, stride, padding)


def _is_ordinary(x: Tensor) -> bool:
    """Whether an eager tensor on the host certainly holds no NaN and no -inf. It is read once."""
    has_one_thread = tf.config.threading.get_intra_op_parallelism_threads() == 1
    if _suits_numpy(x) or (has_one_thread and x.dtype in _FULL_FLOATS):
        return _is_above_minus_infinity(x)
    return math.isfinite(tf.raw_ops.Sum(input=x, axis=integers(range(x.ndim))))


def _suits_numpy(x: Tensor) -> bool:
    return x.dtype in _FULL_FLOATS and 0 < math.prod(x.shape.as_list()) <= _MOST_CELLS_FOR_NUMPY


def _is_above_minus_infinity(x: Tensor) -> bool:
    return bool(np.minimum.reduce(np.asarray(x), None) > -math.inf)  # false for NaN


def _flat_pools(
    pool: _Kernel, x: Tensor, kernel: Counts, stride: Counts, padding: Padding
) -> Tensor:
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
