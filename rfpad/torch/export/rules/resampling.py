"""Interpolation and adaptive pools, whose grids stretch with each input's own size."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch import masked
from rfpad.torch.export.graph import Builder, Node, Value
from rfpad.torch.export.rules.reductions import mean, require_cells
from rfpad.torch.export.rules.registry import name_of, rule
from rfpad.torch.export.rules.slicing import resized
from rfpad.torch.export.sizes.formulas import SizeExpression, Term, at_least, varies

_FEW_WINDOWS = 16
"""For more, a mean is a matrix product. That needs less memory, but spreads a NaN further."""


def _windows(b: Builder, length: Term, count: Term) -> Node:
    """Which cells each window of an adaptive pool covers: `[batch or 1, windows, cells]`."""
    b.domain.require(at_least(count, 1))
    window, cell = b.positions(count)[:, :, None], b.positions(length)[:, None]
    cells, windows = b.per_row(length, 2), b.per_row(count, 2)
    is_inside = ((cell + 1) * windows > window * cells) & (cell * windows < (window + 1) * cells)
    return is_inside & (cell < cells)


def _around_last(b: Builder, table: Node, rank: int) -> Node:
    """Shape `[batch, windows, cells]` to broadcast against rows with that many more axes."""
    return table[(slice(None), *[None] * rank)]


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def _adaptive_avg_pool(b: Builder, x: Value, sizes: Sequence[Term]) -> Value:
    axes = range(x.rank - len(sizes), x.rank)
    if all(size == 1 for size in sizes):
        return mean(b, x, axes, keep=True)
    require_cells(b, x, axes)
    for axis, size in zip(axes, sizes, strict=True):
        if size != x.shape[axis]:
            cells = b.call(masked.widened, b.filled(x, 0, [axis]).rows).movedim(axis + 1, -1)
            covers = _around_last(b, _windows(b, x.shape[axis], size), x.rank - 2)
            if varies(size) or size > _FEW_WINDOWS:
                total = cells @ covers.mT.to(cells.dtype)
            else:
                total = b.call(torch.where, covers.unsqueeze(-3), cells.unsqueeze(-2), 0).sum(-1)
            rows = total / covers.sum(-1).clamp(min=1).unsqueeze(-2)
            x = Value(resized(x, axis, size), x.dtype, rows=rows.movedim(-1, axis + 1).to(x.dtype))
    return x


@rule("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(b: Builder, x: Value, sizes: Sequence[Term]) -> list[Value]:
    axes = range(x.rank - len(sizes), x.rank)
    require_cells(b, x, axes)
    # From the last axis to the first, so that a tie's gradient goes where torch sends it.
    for axis, size in reversed(list(zip(axes, sizes, strict=True))):
        covers = _around_last(b, _windows(b, x.shape[axis], size), x.rank - 1)
        cells = x.rows.movedim(axis + 1, -1).unsqueeze(-2)
        rows = b.call(torch.where, covers, cells, -math.inf).max(-1)[0].movedim(-1, axis + 1)
        x = b.filled(Value(resized(x, axis, size), x.dtype, rows=rows), 0, [axis])
    return [x, b.unavailable(x.shape, torch.int64, "it uses the indices of a max pool")]


@rule(
    """upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec
    upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec upsample_bicubic2d.vec"""
)
def _interpolate(b: Builder, x: Value, sizes: Sequence[Term] | None, *options: Any) -> Value:
    name, factors = name_of(b.op), options[-1] or [None] * (x.rank - 2)
    if sizes is None:
        sizes = [_scaled(size, factor) for size, factor in zip(x.shape[2:], factors, strict=True)]
    for size in (*x.shape[2:], *sizes):
        b.domain.require(at_least(size, 1))
    if name.startswith("upsample_nearest") and all(each in (1, 2, 4, 8) for each in factors):
        return b.on_batch(
            x,
            (*x.shape[:2], *sizes),
            lambda batch: b.call(functional.interpolate, batch, scale_factor=factors),
        )
    for axis, size, factor in zip(range(2, x.rank), sizes, factors, strict=True):
        old, new = (
            b.per_row(each) if varies(each) else _constant(b, each)
            for each in (x.shape[axis], size)
        )
        cells = b.positions(size := b.domain.extent(size))
        dtype = torch.promote_types(x.dtype, torch.float32)
        if "nearest" in name:
            index = b.call(nearest, cells, old, new, factor, dtype, _is_vectorized(b, sizes))
            x = b.take(x, axis, index, size)
            continue
        taps = b.call(
            cubic if "cubic" in name else linear, cells, old, new, factor, options[0], dtype
        )
        parts = [
            b.take(x, axis, taps[i][0], size).rows * b.along(taps[i][1], axis, x.rank)
            for i in range(4 if "cubic" in name else 2)
        ]
        x = Value(resized(x, axis, size), dtype, rows=sum(parts[1:], parts[0]))
    return Value(x.shape, b.dtype, rows=x.rows.to(b.dtype))


def _is_vectorized(b: Builder, sizes: Sequence[Term]) -> Node:
    """Whether torch picks its kernel for channels last, which it also does for a small image."""
    if b.example.shape[1] > 3 and len(sizes) > 1 and not b.example.is_contiguous():
        return True
    return len(sizes) == 2 and b.per_row(at_least(128, sum(sizes)))


def _constant(b: Builder, size: int) -> Node:
    return b.call(torch.full, (1, 1), size, device=b.device)


def _scaled(size: Term, factor: float) -> Term:
    if factor == int(factor) or not varies(size):
        return size * int(factor) if varies(size) else int(size * factor)
    return SizeExpression("floor", (size * factor,), int)


def _step(old: Tensor, new: Tensor, factor: float | None, dtype: torch.dtype) -> Tensor:
    """The distance between two new cells, in old cells, rounded as torch's kernels do."""
    return (
        old.to(dtype) / new.to(dtype)
        if factor is None
        else old.new_full((1, 1), 1 / factor, dtype=dtype)
    )


def nearest(
    cells: Tensor,
    old: Tensor,
    new: Tensor,
    factor: float | None,
    dtype: torch.dtype,
    is_vectorized: Any,
) -> Tensor:
    """The old cell for each new one. torch's two kernels round differently."""

    def rounded(dtype: torch.dtype) -> Tensor:
        return (cells.to(dtype) * _step(old, new, factor, dtype)).float().floor().long()

    index = rounded(dtype)
    if is_vectorized is not False:
        other = torch.where(new == 2 * old, cells // 2, rounded(torch.float32))
        other = torch.where(new == old, cells, other)
        index = other if is_vectorized is True else torch.where(is_vectorized, other, index)
    return torch.minimum(index, old - 1)


def _source(
    cells: Tensor, old: Tensor, new: Tensor, factor: float | None, corners: bool, dtype: torch.dtype
) -> Tensor:
    if corners:
        return cells * _step(old - 1, (new - 1).clamp(min=1), None, dtype)
    return (cells.to(dtype) + 0.5) * _step(old, new, factor, dtype) - 0.5


def linear(cells: Tensor, old: Tensor, new: Tensor, *options: Any) -> list[tuple[Tensor, Tensor]]:
    """The index and the weight of each old cell that a new cell is made of."""
    source = _source(cells, old, new, *options).clamp(min=0)
    source = torch.where(old == new, cells, source)
    first = torch.minimum(source.floor().long(), old - 1)
    share = (source - first).clamp(0, 1)
    return [(first, 1 - share), (torch.minimum(first + 1, old - 1), share)]


def cubic(cells: Tensor, old: Tensor, new: Tensor, *options: Any) -> list[tuple[Tensor, Tensor]]:
    """As `linear`, with Keys' cubic kernel for a = -0.75."""
    source = _source(cells, old, new, *options)
    first = torch.minimum(source.floor().long(), old - 1)
    share, a, taps = (source - first).clamp(0, 1), -0.75, []
    for offset in (-1, 0, 1, 2):
        d = offset - share if offset > 0 else share - offset
        near = ((a + 2) * d - (a + 3)) * d * d + 1
        far = ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
        taps.append((torch.minimum(first + offset, old - 1), near if offset in (0, 1) else far))
    return taps
