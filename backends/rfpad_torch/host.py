"""Eager operations on CPU tensors. rfpad's `HostOps` protocol describes them.

Sequences move between batches through custom autograd functions. Plain slices would work too, but
the gradient of each slice is a tensor as large as the whole batch.
"""

import functools
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from rfpad_torch import convs, pools
from rfpad_torch.arrays import Counts, Pads
from rfpad_torch.modes import is_plain_cpu_tensor
from rfpad_torch.windows import native_padding

Region = tuple[int, int, tuple[int, ...]]
Index = tuple[slice, ...]

CALL_COST = 150_000
WINDOW_CELL_COST = 1.0
ZERO_TAILS_COST = 0.2

_ALL = slice(None)


def host_ops(x: Tensor) -> Any:
    return sys.modules[__name__] if is_plain_cpu_tensor(x) else None


def signature(x: Tensor, weight: Any, bias: Any, lengths: Any) -> Hashable | None:
    if not is_plain_cpu_tensor(x) or torch.is_autocast_enabled("cpu"):
        return None
    if lengths is not None and (type(lengths) is not Tensor or not lengths.is_cpu):
        return None
    try:
        of_weight = None if weight is None else (weight.shape, weight.dtype, weight.is_cpu)
        of_bias = None if bias is None else (bias.shape, bias.dtype, bias.is_cpu)
    except AttributeError:  # a list or an array
        return None
    of_lengths = None if lengths is None else (lengths.shape, lengths.dtype)
    return x.shape, x.dtype, of_lengths, of_weight, of_bias


from_numpy = as_table = torch.from_numpy


def look_up(table: Tensor, index: Tensor) -> Tensor | None:
    try:
        return table.index_select(0, index)
    except (IndexError, RuntimeError):  # which of them depends on the table's shape
        return None


def bind_conv(
    x: Tensor, weight: Tensor, stride: Counts, dilation: Counts, groups: int, pads: Pads
) -> Callable[..., Tensor]:
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    padding = native_padding(x, weight.shape[2:], stride, dilation, pads)
    if padding is None or x.dtype in (torch.float16, torch.bfloat16):
        return functools.partial(convs.conv, pads=pads, **options)  # type: ignore[arg-type]
    kernel = (torch.conv1d, torch.conv2d, torch.conv3d)[len(pads) - 1]
    return lambda x, weight, bias: kernel(x, weight, bias, stride, padding, dilation, groups)


def bind_max_pool(
    x: Tensor, kernel: Counts, stride: Counts, dilation: Counts, pads: Pads
) -> Callable[[Tensor], Tensor]:
    return lambda x: pools.max_pool(x, kernel, stride, dilation, pads)


def move_cost(regions: int, axes: int) -> float:
    return 20_000 + 15_000 * regions * axes


def copy_regions(
    x: Tensor,
    sources: Sequence[Region],
    targets: Sequence[Region],
    extent: Counts,
    value: float,
    through: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    return _paste(_cut(x, sources), targets, extent, value, through=through)


def zero_tails(y: Tensor, regions: Sequence[Region]) -> Tensor:
    return (
        _zero_tails_with_gradient(y, regions) if needs_gradient(y) else _fill_around(y, regions, 0)
    )


def masked_fill(x: Tensor, mask: Tensor, value: float) -> Tensor:
    return torch.where(mask, value, x)


def masked_zero(y: Tensor, mask: Tensor) -> Tensor:
    if y.requires_grad:  # the gradient of masked_fill_ loses the memory format
        return masked_fill(y, mask, 0)
    return y.masked_fill_(mask, 0)


def needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _index(region: Region) -> Index:
    row, start, (length, *others) = region
    return slice(row, row + 1), _ALL, slice(start, start + length), *map(slice, others)


def _cut(x: Tensor, regions: Sequence[Region]) -> tuple[Tensor, ...]:
    return (
        _cut_with_gradient(x, regions)
        if needs_gradient(x)
        else tuple(x[_index(region)] for region in regions)
    )


def _memory_format(x: Tensor) -> torch.memory_format:
    if x.ndim == 3 or x.stride(1) != 1 or math.prod(x.shape[2:]) <= 1:
        return torch.contiguous_format
    return torch.channels_last if x.ndim == 4 else torch.channels_last_3d


def _paste(
    parts: Sequence[Tensor],
    regions: Sequence[Region],
    extent: Counts,
    value: float,
    memory_format: torch.memory_format | None = None,
    through: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Copy each part as soon as it is made, while it is in the cache, and then let it go."""
    y = None
    # The largest part tells the memory format best, and the others fit into the memory it frees.
    for i in sorted(range(len(regions)), key=lambda i: -math.prod(regions[i][2])):
        part = parts[i] if through is None else through(parts[i])
        if y is None:
            shape = (extent[0], part.shape[1], *extent[1:], *part.shape[len(extent) + 1 :])
            y = _fill_around(_empty(part, shape, memory_format), regions, value)
        if needs_gradient(part):
            y = _put_with_gradient(y, part, _index(regions[i]))
        else:
            y[_index(regions[i])].copy_(part)
        del part
    assert y is not None
    return y


def _empty(like: Tensor, shape: Counts, memory_format: torch.memory_format | None) -> Tensor:
    memory_format = memory_format or _memory_format(like)
    strides = torch.empty(shape, device="meta", memory_format=memory_format).stride()
    return like.new_empty_strided(shape, strides)  # batched, if a gradient under vmap is


def _fill_around(y: Tensor, regions: Sequence[Region], value: float) -> Tensor:
    sizes, end = y.shape[2:], 0
    for i, region in enumerate(regions):
        row, start, lengths = region
        if end < start:
            y[row, :, end:start].fill_(value)
        end = start + lengths[0]
        if i + 1 == len(regions) or regions[i + 1][0] != row:
            if end < sizes[0]:
                y[row, :, end:].fill_(value)
            end = 0
        for axis in range(1, len(lengths)):
            if lengths[axis] < sizes[axis]:
                y[(*_index(region)[: 2 + axis], slice(lengths[axis], None))].fill_(value)
    return y


def _remember(ctx: Any, x: Tensor, regions: Sequence[Region]) -> None:
    extent = (x.shape[0], *x.shape[2 : 2 + len(regions[0][2])])
    ctx.regions, ctx.paste = regions, (regions, extent, 0, _memory_format(x))


class _Cut(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, regions: Sequence[Region]) -> tuple[Tensor, ...]:
        _remember(ctx, x, regions)
        return _cut(x, regions)  # autograd is off in here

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


class _ZeroTails(Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, regions: Sequence[Region]) -> Tensor:
        _remember(ctx, y, regions)
        ctx.mark_dirty(y)
        return _fill_around(y, regions, 0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _paste(_cut(gradients[0], ctx.regions), *ctx.paste), None


_cut_with_gradient: Callable[..., tuple[Tensor, ...]] = _Cut.apply
_put_with_gradient: Callable[..., Tensor] = _Put.apply
_zero_tails_with_gradient: Callable[..., Tensor] = _ZeroTails.apply
