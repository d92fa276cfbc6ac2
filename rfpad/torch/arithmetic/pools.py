"""Adaptive pools, and torch's pools with a fixed window, which run on rfpad's own engine."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

import rfpad_torch
from rfpad.core.axes import SlidingAxis, sliding_axis
from rfpad.core.layer import Window
from rfpad.core.plan import PastLength, Plan
from rfpad.engine import sliding
from rfpad.engine.backend import Backend
from rfpad.engine.batch import MaskedBatch
from rfpad.torch.arithmetic import reductions
from rfpad.torch.arithmetic.slicing import along, take

Geometry = Sequence[Sequence[int]]
"""The kernel, the stride, the dilation and the padding, each with a number for each axis."""


def sliding_axes(geometry: Geometry, ceil_mode: bool = False) -> tuple[SlidingAxis, ...]:
    """Where torch puts the windows."""
    axes = [
        sliding_axis(Window(kernel, stride, dilation), (padding, padding), ceil_mode=ceil_mode)
        for kernel, stride, dilation, padding in zip(*geometry, strict=True)
    ]
    return tuple(axes)


def _pads(axes: Sequence[SlidingAxis]) -> list[tuple[int, int]]:
    """Cells are added in place of `ceil_mode`, which would tie a graph to a remainder."""
    return [(axis.front(1), axis.back(1) + axis.overhang) for axis in axes]


def max_pool(x: Tensor, geometry: Geometry, ceil_mode: bool) -> Tensor:
    """A max pool of `[rows, planes, *spatial]`, whose padding must never win."""
    kernel, stride, dilation, _ = geometry
    pads = _pads(sliding_axes(geometry, ceil_mode))
    return rfpad_torch.max_pool(x, kernel, stride, dilation, pads)


def mean_pool(
    x: Tensor,
    lengths: Sequence[Tensor],
    geometry: Geometry,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    """A mean pool of `[rows, planes, *spatial]`, with the `lengths` of its first spatial axes."""
    axes = sliding_axes(geometry, ceil_mode)
    plan = Plan("avg_pool", axes, zero_padding=counts_padding, past_length=PastLength.PADDING)
    batch = MaskedBatch(cast(Backend, rfpad_torch), x, tuple(lengths))
    if x.is_floating_point() and not divisor:
        return cast(Tensor, sliding.avg_pool(plan, batch))
    kernel, stride, dilation, _ = geometry
    cells = batch.fill(reductions.widened(x), lengths, 0)
    sums = rfpad_torch.sum_pool(cells, kernel, stride, dilation, _pads(axes))
    divisors = divisor or sliding.divisors(plan, batch, sums)
    return sums.div(divisors, rounding_mode=None if x.is_floating_point() else "trunc").to(x.dtype)


def adaptive_windows(
    positions: Tensor, old: Tensor, new: Tensor, ratio: int
) -> tuple[Tensor, Tensor]:
    """The cells of each window `[rows or 1, taps, windows]`, and a mask of those that count.

    `positions` numbers the windows in the shape `[1, windows]`. The lengths have the shape
    `[rows or 1, 1]`, `new` is at least 1, and no row's `old // new` exceeds `ratio`.
    """
    first = positions * old // new
    end = torch.minimum(((positions + 1) * old + new - 1) // new, old)[:, None]
    cells = first[:, None] + torch.arange(ratio + 2, device=positions.device)[:, None]
    return torch.minimum(cells, end - 1).clamp(min=0), cells < end


def _gathered(x: Tensor, axis: int, cells: Tensor) -> Tensor:
    """`x` with an axis for the taps and one for the windows, in place of one of its own."""
    return torch.unflatten(take(x, axis, cells.flatten(1)), axis, cells.shape[1:])


def adaptive_mean(x: Tensor, axis: int, cells: Tensor, inside: Tensor) -> Tensor:
    """The mean of each of the `adaptive_windows` of an axis, in float32 or wider."""
    windows = _gathered(reductions.widened(x), axis, cells)
    return reductions.mean(windows, along(inside, axis, windows.dim()), [axis]).squeeze(axis)


def adaptive_max(x: Tensor, axis: int, cells: Tensor) -> Tensor:
    """The maximum of each window. Start with the last axis, so that a tie goes as in torch."""
    return _gathered(x, axis, cells).max(axis).values
