"""Basic tensor operations. rfpad's `Backend` protocol describes them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rfpad_tensorflow.modes import is_certain, is_tracing

Tensor = Any
Counts = Sequence[int]
Pads = Sequence[tuple[Any, Any]]

CHANNELS_LAST = True


def as_tensor(value: Any, like: Tensor) -> Tensor:
    if isinstance(value, tf.Tensor):
        return value
    return tf.convert_to_tensor(value, like.dtype if isinstance(value, list | tuple) else None)


def as_lengths(value: Any) -> Tensor:
    return tf.convert_to_tensor(value)


def as_index(value: Any, like: Tensor) -> Tensor:
    return tf.cast(value, tf.int32) if tf.is_tensor(value) else tf.constant(value, tf.int32)


def to_list(x: Tensor) -> Any:
    return None if is_tracing() else x.numpy().tolist()


def shape(x: Tensor) -> tuple[Any, ...]:
    """Return an integer for each size that is known, and a scalar tensor for each other one."""
    if (static := x.shape).rank is None:
        raise ValueError("a tensor has an unknown number of axes. Use tf.ensure_shape to say it.")
    known = tuple(static.as_list())
    if None not in known:
        return known
    running = tf.unstack(tf.shape(x), len(known))  # one op, where a slice takes four for each axis
    return tuple(running[axis] if size is None else size for axis, size in enumerate(known))


def dtype(x: Tensor) -> str:
    return _name(x.dtype)


@functools.cache
def _name(dtype: Any) -> str:
    return str(tf.as_dtype(dtype).name)


def lowest(x: Tensor) -> float:
    return -math.inf if x.dtype.is_floating else int(x.dtype.min)


def excess(n: Any) -> Any:
    return max(n, 0) if isinstance(n, int) else tf.maximum(n, 0)


def arange(n: Any, like: Tensor) -> Tensor:
    return tf.constant(np.arange(n, dtype=np.int32)) if isinstance(n, int) else tf.range(n)


def cast(x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype is dtype or x.dtype == dtype else tf.cast(x, dtype)


def clip(x: Tensor, low: Any, high: Any = None) -> Tensor:
    x = tf.maximum(x, tf.cast(low, x.dtype))
    return x if high is None else tf.minimum(x, tf.cast(high, x.dtype))


def integers(values: int | Sequence[Any]) -> Tensor:
    """Return a cached constant. An eager op takes several times as long to convert a list."""
    return _constant(values if isinstance(values, int) else tuple(values))


@functools.lru_cache(maxsize=1024)
def _constant(values: int | tuple[Any, ...]) -> Tensor:
    return tf.constant(values, tf.int32)


def reshape(x: Tensor, shape: Sequence[Any]) -> Tensor:
    if is_tracing():
        return tf.reshape(x, list(shape))
    return tf.raw_ops.Reshape(tensor=x, shape=integers(shape))


def permute(x: Tensor, order: Counts) -> Tensor:
    return tf.transpose(x, order)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return tf.concat(list(parts), axis)


def where(condition: Tensor, x: Tensor, other: Any) -> Tensor:
    return tf.where(condition, x, other if tf.is_tensor(other) else tf.constant(other, x.dtype))


def round(x: Tensor) -> Tensor:
    return tf.math.rint(x)


def total(x: Tensor, axes: Counts) -> Tensor:
    return tf.raw_ops.Sum(
        input=x, axis=list(axes) if is_tracing() else integers(axes), keep_dims=True
    )


def is_unpadded(pads: Pads) -> bool:
    return all(is_certain(before == 0) and is_certain(after == 0) for before, after in pads)


def pad(x: Tensor, pads: Pads, value: float) -> Tensor:
    return pad_all_axes(x, [(0, 0), *map(tuple, pads), (0, 0)], value)


def pad_all_axes(x: Tensor, widths: Pads, value: float) -> Tensor:
    if is_unpadded(widths):
        return x
    filler = tf.constant(value, x.dtype)
    if not is_tracing():
        return tf.pad(x, integers(widths), constant_values=filler)
    y = tf.pad(x, widths, constant_values=filler)
    if all(isinstance(cells, int) for pair in widths for cells in pair):
        return y
    sizes = zip(shape(x), widths, strict=True)
    return with_sizes(y, [n if is_unpadded([pair]) else n + pair[0] + pair[1] for n, pair in sizes])


def with_sizes(x: Tensor, sizes: Sequence[Any]) -> Tensor:
    """State the sizes that `x` has. LiteRT needs to know its channels, and has no `EnsureShape`."""
    return tf.reshape(x, list(sizes))


def crop(x: Tensor, axis: int, start: int, size: Any) -> Tensor:
    if start == 0 and isinstance(size, int) and size == x.shape[axis]:
        return x
    if start or not is_tracing():
        return x[(slice(None),) * axis + (slice(start, start + size),)]
    # Mostly nothing is cut off. Unlike a strided slice, this one then has a gradient with no copy.
    sizes = [size if each == axis else n for each, n in enumerate(shape(x))]
    return with_sizes(tf.slice(x, [0] * len(sizes), sizes), sizes)


def take(x: Tensor, index: Tensor, axis: int) -> Tensor:
    if len(index.shape) == 1:
        return tf.gather(x, index, axis=axis)
    # Gather rows of a flat tensor, since the gradient of a batched gather transposes twice.
    sizes, count = shape(x), shape(index)[1]
    outer, rest = sizes[:axis], sizes[axis + 1 :]
    starts = tf.reshape(
        tf.range(math.prod(outer)) * sizes[axis], [outer[0], math.prod(outer[1:]), 1]
    )
    rows = tf.reshape(x, [math.prod(sizes[: axis + 1]), math.prod(rest)])
    taken = tf.gather(rows, tf.reshape(starts + index[:, None], [-1]))
    return tf.reshape(taken, [*outer, count, *rest])
