"""Eager operations on CPU tensors. rfpad's `HostOps` protocol describes them.

With its batch and time axes merged, a tensor splits into sequences that share its memory. So moving
sequences between batches takes only one copy.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from rfpad_tensorflow import convs, pools
from rfpad_tensorflow.arrays import Counts, Tensor, integers, reshape
from rfpad_tensorflow.modes import is_on_host, is_tracing, may_differentiate

Region = tuple[int, int, tuple[int, ...]]

CALL_COST = 450_000
WINDOW_CELL_COST = 0.2
ZERO_TAILS_COST = 0.6


def host_ops(x: Tensor) -> Any:
    return sys.modules[__name__] if is_on_host(x) else None


def signature(x: Tensor, weight: Any, bias: Any, lengths: Any) -> Hashable | None:
    if is_tracing() or not isinstance(x, tf.Tensor) or not is_on_host(x):
        return None
    found = []
    for tensor in (x, lengths, weight, bias):
        if tensor is not None and not isinstance(tensor, tf.Tensor):
            return None
        found.append(None if tensor is None else (tuple(tensor.shape.as_list()), tensor.dtype))
    return tuple(found)


from_numpy = tf.constant
bind_conv, bind_max_pool = convs.bind_conv, pools.bind_max_pool


def as_table(array: Any) -> Any:
    return array


def look_up(table: Any, index: Tensor) -> Tensor | None:
    values = index.numpy()
    return tf.constant(table[values]) if 0 <= values.min() <= values.max() < len(table) else None


def move_cost(regions: int, axes: int) -> float:
    return 250_000 + regions * (5_000 if axes == 1 else 150_000)


def copy_regions(
    x: Tensor,
    sources: Sequence[Region],
    targets: Sequence[Region],
    extent: Counts,
    value: float,
    through: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    parts = _cut(x, sources)
    if through is not None:
        parts = [_as_batch(through, part) for part in parts]
    return _paste(parts, targets, extent, value)


def zero_tails(y: Tensor, regions: Sequence[Region]) -> Tensor:
    return copy_regions(y, regions, regions, y.shape[: 1 + len(regions[0][2])], 0)


def masked_fill(x: Tensor, mask: Tensor, value: float) -> Tensor:
    return tf.raw_ops.SelectV2(condition=mask, t=tf.constant(value, x.dtype), e=x)


def masked_zero(y: Tensor, mask: Tensor) -> Tensor:
    return masked_fill(y, mask, 0)


def needs_gradient(x: Tensor) -> bool:
    return may_differentiate()


def _as_batch(function: Callable[[Tensor], Tensor], part: Tensor) -> Tensor:
    y = function(reshape(part, [1, *part.shape]))
    return reshape(y, tuple(y.shape)[1:])


def _gaps(regions: Sequence[Region], rows: int, size: int) -> list[int]:
    """The frames before each region, and after the last."""
    gaps, end = [], 0
    for row, start, lengths in regions:
        gaps.append(row * size + start - end)
        end += gaps[-1] + lengths[0]
    return [*gaps, rows * size - end]


def _interleave(gaps: Sequence[Any], parts: Sequence[Any]) -> list[Any]:
    return [*(each for pair in zip(gaps, parts, strict=False) for each in pair), gaps[-1]]


def _split(frames: Tensor, counts: Counts) -> Any:
    sizes, axis = integers(counts), integers(0)
    return tf.raw_ops.SplitV(value=frames, size_splits=sizes, axis=axis, num_split=len(counts))


def _cut(x: Tensor, regions: Sequence[Region]) -> list[Tensor]:
    rows, size, *frame = x.shape
    counts = _interleave(_gaps(regions, rows, size), [lengths[0] for _, _, lengths in regions])
    parts = _split(reshape(x, [rows * size, *frame]), counts)[1::2]
    return [_narrowed(part, region[2]) for part, region in zip(parts, regions, strict=True)]


def _narrowed(part: Tensor, lengths: Counts) -> Tensor:
    if len(lengths) == 1:
        return part
    sizes = [*lengths, *part.shape[len(lengths) :]]
    return tf.raw_ops.Slice(input=part, begin=integers([0] * len(sizes)), size=integers(sizes))


def _paste(
    parts: Sequence[Tensor], regions: Sequence[Region], extent: Counts, value: float
) -> Tensor:
    rows, size, *others = extent
    frame = [*others, *parts[0].shape[1 + len(others) :]]
    filler, gaps = tf.constant(value, parts[0].dtype), _gaps(regions, rows, size)
    if others:
        parts = [_widened(part, frame, filler) for part in parts]
    fillers = _split(tf.raw_ops.Fill(dims=integers([sum(gaps), *frame]), value=filler), gaps)
    frames = tf.raw_ops.ConcatV2(values=_interleave(fillers, parts), axis=integers(0))
    return reshape(frames, [rows, size, *frame])


def _widened(part: Tensor, frame: Counts, filler: Tensor) -> Tensor:
    widths = [(0, size - own) for size, own in zip(frame, part.shape[1:], strict=True)]
    return tf.raw_ops.PadV2(
        input=part, paddings=integers([(0, 0), *widths]), constant_values=filler
    )
