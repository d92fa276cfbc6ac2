"""Padding, batch sizes and dtypes in the forms that the native kernels accept."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import tensorflow as tf

from rfpad_tensorflow.arrays import (
    Counts,
    Pads,
    Tensor,
    crop,
    dtype,
    excess,
    integers,
    is_unpadded,
    pad_all_axes,
    shape,
)
from rfpad_tensorflow.modes import has_gpu, is_certain, is_tracing

P = ParamSpec("P")
Sizes = tuple[int | None, ...]
Padding = dict[str, Any]
"""The keywords of a raw op. Those ops skip `tf.nn`'s slow checks in Python."""

VALID: Padding = {"padding": "VALID"}
SAME: Padding = {"padding": "SAME"}


def spatial_sizes(x: Tensor) -> Sizes:
    return tuple(x.shape.as_list()[1:-1])


def native_padding(sizes: Sizes, kernel: Counts, stride: Counts, pads: Pads) -> Padding | None:
    """Return the named padding that gives a 2-D kernel the same windows as `pads`, if any does."""
    if is_unpadded(pads):
        return VALID
    for size, k, s, (before, after) in zip(sizes, kernel, stride, pads, strict=True):
        if size is None and s == 1:
            size = k  # at stride 1, every size has the same padding
        if not size or not is_certain(before == max(0, k - 1 - (size - 1) % s) // 2):
            return None
        if not is_certain((size + before + after - k) // s == (size - 1) // s):
            return None
    return SAME


def explicit_padding(sizes: Sizes, kernel: Counts, pads: Pads) -> Padding | None:
    """Return `pads` as a 2-D kernel takes them, or `None` where that is not safe.

    XLA refuses them. With oneDNN, TensorFlow 2.18 can crash where a window holds only padding.
    """
    if is_tracing() or len(kernel) != 2 or not reach_real_cells(sizes, kernel, pads):
        return None
    return {"padding": "EXPLICIT", "explicit_paddings": [0, 0, *pads[0], *pads[1], 0, 0]}


def reach_real_cells(sizes: Sizes, kernel: Counts, pads: Pads) -> bool:
    """Whether every window holds a cell of the input, in eager code."""
    return 0 not in sizes and all(max(pair) < k for k, pair in zip(kernel, pads, strict=True))


def with_unit_axis(x: Tensor, axis: int) -> Tensor:
    """Add an axis of size 1, so that a 2-D kernel can run a 1-D op."""
    return tf.raw_ops.ExpandDims(input=x, axis=axis if is_tracing() else integers(axis))


def without_unit_axis(y: Tensor) -> Tensor:
    return tf.raw_ops.Squeeze(input=y, axis=[1])


def with_nonempty_batch(
    kernel: Callable[Concatenate[Tensor, P], Tensor],
) -> Callable[Concatenate[Tensor, P], Tensor]:
    """Give a kernel at least one row: on an empty batch, oneDNN returns a wrong shape."""

    @functools.wraps(kernel)
    def guarded(x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        if x.shape[0]:
            return kernel(x, *args, **kwargs)
        rows = shape(x)[0]
        padded = pad_all_axes(x, [(0, excess(1 - rows))] + [(0, 0)] * (len(x.shape) - 1), 0)
        return crop(kernel(padded, *args, **kwargs), 0, 0, rows)

    return guarded


def summing_dtype(x: Tensor) -> Tensor:
    """Return the dtype to sum in. The CPU's kernels would sum half floats in half precision."""
    return tf.float32 if dtype(x) in ("float16", "bfloat16") and not has_gpu() else x.dtype
