"""Cutting sequences out of a batch, and putting them into another, with one copy each way.

Plain slices would do, but each one's gradient is a tensor as large as the whole batch.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from rfpad_torch.arrays import Counts
from rfpad_torch.modes import is_plain_cpu_tensor

Box = tuple[int, int, tuple[int, ...]]
Index = tuple[slice, ...]

CALL_COST = 150_000
TAP_COST = 1.0
BLANK_COST = 0.2

_ALL = slice(None)


def cutter(x: Tensor) -> Any:
    return sys.modules[__name__] if is_plain_cpu_tensor(x) else None


def move_cost(boxes: int, axes: int) -> float:
    return 20_000 + 15_000 * boxes * axes


def rearrange(
    x: Tensor,
    sources: Sequence[Box],
    targets: Sequence[Box],
    extent: Counts,
    value: float,
    through: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    return _paste(_cut(x, sources), targets, extent, value, through=through)


def blank(y: Tensor, boxes: Sequence[Box]) -> Tensor:
    return _recorded_blank(y, boxes) if is_recorded(y) else _fill_around(y, boxes, 0)


def replace(x: Tensor, mask: Any, value: float) -> Tensor:
    return torch.where(torch.from_numpy(mask), value, x)


def clear(y: Tensor, mask: Any) -> Tensor:
    if is_recorded(y):  # the gradient of masked_fill_ loses the memory format
        return replace(y, mask, 0)
    return y.masked_fill_(torch.from_numpy(mask), 0)


def is_recorded(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _index(box: Box) -> Index:
    row, start, (length, *others) = box
    return slice(row, row + 1), _ALL, slice(start, start + length), *map(slice, others)


def _cut(x: Tensor, boxes: Sequence[Box]) -> tuple[Tensor, ...]:
    return _recorded_cut(x, boxes) if is_recorded(x) else tuple(x[_index(box)] for box in boxes)


def _memory_format(x: Tensor) -> torch.memory_format:
    if x.ndim == 3 or x.stride(1) != 1 or math.prod(x.shape[2:]) <= 1:
        return torch.contiguous_format
    return torch.channels_last if x.ndim == 4 else torch.channels_last_3d


def _paste(
    parts: Sequence[Tensor],
    boxes: Sequence[Box],
    extent: Counts,
    value: float,
    memory_format: torch.memory_format | None = None,
    through: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Copy each part as soon as it is made, while it is in the cache, and then let it go."""
    y = None
    # The largest part tells the memory format best, and the others fit into the memory it frees.
    for i in sorted(range(len(boxes)), key=lambda i: -math.prod(boxes[i][2])):
        part = parts[i] if through is None else through(parts[i])
        if y is None:
            shape = (extent[0], part.shape[1], *extent[1:], *part.shape[len(extent) + 1 :])
            y = _fill_around(_empty(part, shape, memory_format), boxes, value)
        if is_recorded(part):
            y = _recorded_put(y, part, _index(boxes[i]))
        else:
            y[_index(boxes[i])].copy_(part)
        del part
    assert y is not None
    return y


def _empty(like: Tensor, shape: Counts, memory_format: torch.memory_format | None) -> Tensor:
    memory_format = memory_format or _memory_format(like)
    strides = torch.empty(shape, device="meta", memory_format=memory_format).stride()
    return like.new_empty_strided(shape, strides)  # batched, if a gradient under vmap is


def _fill_around(y: Tensor, boxes: Sequence[Box], value: float) -> Tensor:
    sizes, end = y.shape[2:], 0
    for i, box in enumerate(boxes):
        row, start, lengths = box
        if end < start:
            y[row, :, end:start].fill_(value)
        end = start + lengths[0]
        if i + 1 == len(boxes) or boxes[i + 1][0] != row:
            if end < sizes[0]:
                y[row, :, end:].fill_(value)
            end = 0
        for axis in range(1, len(lengths)):
            if lengths[axis] < sizes[axis]:
                y[(*_index(box)[: 2 + axis], slice(lengths[axis], None))].fill_(value)
    return y


def _remember(ctx: Any, x: Tensor, boxes: Sequence[Box]) -> None:
    extent = (x.shape[0], *x.shape[2 : 2 + len(boxes[0][2])])
    ctx.boxes, ctx.paste = boxes, (boxes, extent, 0, _memory_format(x))


class _Cut(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, boxes: Sequence[Box]) -> tuple[Tensor, ...]:
        _remember(ctx, x, boxes)
        return _cut(x, boxes)  # autograd is off in here

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _paste(gradients, *ctx.paste), None


class _Put(Function):
    """Write into cells that nothing has read or written, so no gradient needs clearing there."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, part: Tensor, index: Index) -> Tensor:
        ctx.index = index
        ctx.mark_dirty(y)
        y[index].copy_(part)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradients[0], gradients[0][ctx.index], None


class _Blank(Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, boxes: Sequence[Box]) -> Tensor:
        _remember(ctx, y, boxes)
        ctx.mark_dirty(y)
        return _fill_around(y, boxes, 0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _paste(_cut(gradients[0], ctx.boxes), *ctx.paste), None


_recorded_cut: Callable[..., tuple[Tensor, ...]] = _Cut.apply
_recorded_put: Callable[..., Tensor] = _Put.apply
_recorded_blank: Callable[..., Tensor] = _Blank.apply
