"""Interpolation and adaptive pools, whose grids stretch with each input's own size."""

from collections.abc import Callable, Sequence

import torch
from torch.nn import functional

from rfpad.torch.arithmetic import pools, reductions, resizing
from rfpad.torch.export.graph import Builder, Node, Value
from rfpad.torch.export.rules.reductions import of_some_cells, require_cells
from rfpad.torch.export.rules.registry import aten, family, rule
from rfpad.torch.export.sizes.formulas import SizeExpression, Term, at_least, varies

Sizes = Sequence[Term] | None
Factors = Sequence[float] | None


def _grid(b: Builder, old: Term, new: Term) -> list[Node]:
    """The positions of an axis's new cells, and its old and new lengths as tensors."""
    b.domain.require(at_least(old, 1))
    b.domain.require(at_least(new, 1))
    lengths = [
        b.per_row(size) if varies(size) else b.call(torch.full, (1, 1), size, device=b.device)
        for size in (old, new)
    ]
    return [b.positions(new), *lengths]


def _windows(b: Builder, old: Term, new: Term) -> Node:
    """The cells of an adaptive pool's windows, and the mask of those that count."""
    grid, domain = _grid(b, old, new), b.domain
    if not varies(new):
        return b.call(pools.adaptive_windows, *grid, b.capacity(old) // new)
    ratio = int((domain.samples(old)[domain.valid] // domain.samples(new)[domain.valid]).max())
    domain.require(at_least(new * (ratio + 1), old + 1))
    return b.call(pools.adaptive_windows, *grid, b.capacity(domain.minimum(old, ratio)))


@rule(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d)
def _adaptive_avg_pool(b: Builder, x: Value, sizes: Sequence[Term]) -> Value:
    """Pool one axis at a time, unless this is a plain mean."""
    axes = range(x.rank - len(sizes), x.rank)
    if all(size == 1 for size in sizes):
        return of_some_cells(b, reductions.mean, x, axes, keep=True)[0]
    require_cells(b, x, axes)
    for axis, size in zip(axes, sizes, strict=True):
        if size != x.shape[axis]:
            windows = _windows(b, x.shape[axis], size)
            rows = b.call(pools.adaptive_mean, b.all_rows(x), axis + 1, windows[0], windows[1])
            x = Value(x.resized(axis, size), x.dtype, rows=rows.to(x.dtype))
    return x


@rule(aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def _adaptive_max_pool(b: Builder, x: Value, sizes: Sequence[Term]) -> list[Value]:
    """Pool one axis at a time, from the last to the first."""
    for axis, size in reversed(list(enumerate(sizes, x.rank - len(sizes)))):
        rows = b.call(
            pools.adaptive_max, b.all_rows(x), axis + 1, _windows(b, x.shape[axis], size)[0]
        )
        x = Value(x.resized(axis, size), x.dtype, rows=rows)
    return [x, b.unavailable(x.shape, torch.int64, "it uses the indices of a max pool")]


def _new_sizes(b: Builder, x: Value, sizes: Sizes, factors: Factors) -> list[Term]:
    if sizes is None:
        sizes = [_scaled(*pair) for pair in zip(x.shape[2:], factors or (), strict=True)]
    for size in (*x.shape[2:], *sizes):
        b.domain.require(at_least(size, 1))
    return [b.domain.extent(size) for size in sizes]


def _scaled(size: Term, factor: float) -> Term:
    if factor == int(factor) or not varies(size):
        return size * int(factor) if varies(size) else int(size * factor)
    return SizeExpression("floor", (size * factor,), int)


@rule(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)
def _nearest(b: Builder, x: Value, sizes: Sizes, factors: Factors) -> Value:
    """Pick cells on one axis at a time, unless the factors are the same for all lengths."""
    sizes = _new_sizes(b, x, sizes, factors)
    if factors and all(factor in (1, 2, 4, 8) for factor in factors):
        return b.on_batch(
            x,
            (*x.shape[:2], *sizes),
            lambda batch: b.call(functional.interpolate, batch, scale_factor=factors),
        )
    is_channels_last = b.example.shape[1] > 3 and len(sizes) > 1 and not b.example.is_contiguous()
    if not is_channels_last and len(sizes) == 2:
        is_channels_last = b.per_row(at_least(resizing.SMALL_IMAGE, sum(sizes)))
    dtype = torch.promote_types(x.dtype, torch.float32)
    for axis, size in enumerate(sizes, 2):
        grid, factor = _grid(b, x.shape[axis], size), factors[axis - 2] if factors else None
        cells = b.call(resizing.nearest_cells, *grid, factor, dtype, is_channels_last)
        x = b.take(x, axis, cells, size)
    return x


@family(
    {
        aten.upsample_linear1d.vec: resizing.linear_taps,
        aten.upsample_bilinear2d.vec: resizing.linear_taps,
        aten.upsample_trilinear3d.vec: resizing.linear_taps,
        aten.upsample_bicubic2d.vec: resizing.cubic_taps,
    }
)
def _interpolate(
    b: Builder,
    find_taps: Callable[..., resizing.Taps],
    x: Value,
    sizes: Sizes,
    corners: bool,
    factors: Factors,
) -> Value:
    """Take weighted sums on one axis at a time."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    for axis, size in enumerate(_new_sizes(b, x, sizes, factors), 2):
        grid, factor = _grid(b, x.shape[axis], size), factors[axis - 2] if factors else None
        taps = b.call(find_taps, *grid, factor, dtype, corners)
        rows = b.call(resizing.weighted_sum, b.all_rows(x), axis + 1, taps[0], taps[1])
        x = Value(x.resized(axis, size), dtype, rows=rows)
    return b.like(x, x.rows)
