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


def native_padding(x: Tensor, kernel: Counts, stride: Counts, pads: Pads) -> str | None:
    """Return the padding name that gives a 2-D kernel the same windows as `pads`, if any does."""
    if is_unpadded(pads):
        return "VALID"
    for size, k, s, (before, after) in zip(
        x.shape.as_list()[1:-1], kernel, stride, pads, strict=True
    ):
        if size is None and s == 1:
            size = k  # at stride 1, every size has the same padding
        if not size or not is_certain(before == max(0, k - 1 - (size - 1) % s) // 2):
            return None
        if not is_certain((size + before + after - k) // s == (size - 1) // s):
            return None
    return "SAME"


def explicit_padding(x: Tensor, pads: Pads) -> list[list[int]] | None:
    """Return `pads` as a 2-D kernel takes them, or `None` in a graph, since XLA refuses them."""
    if is_tracing() or 0 in x.shape.as_list():
        return None
    return [[0, 0], *map(list, pads), [0, 0]]


def padding_options(padding: Any) -> dict[str, Any]:
    """Return a padding as the raw ops take it. They skip `tf.nn`'s slow checks in Python."""
    if isinstance(padding, str):
        return {"padding": padding}
    return {"padding": "EXPLICIT", "explicit_paddings": [n for pair in padding for n in pair]}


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
