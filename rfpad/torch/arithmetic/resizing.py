"""Interpolation along one axis, on a grid that stretches with each row's own length.

`positions` numbers the new cells in the shape `[1, cells]`. `old` and `new` are the lengths, in
the shape `[rows or 1, 1]`, and at least 1. `factor` is the scale factor, if the model gave one.
Each formula computes in `dtype`, as torch's kernels do. Some of those fuse a product with a sum, so
the weights may differ from theirs by one rounding step of the position.
"""

import torch
from torch import Tensor

from rfpad.torch.arithmetic.reductions import widened
from rfpad.torch.arithmetic.slicing import along, take

SMALL_IMAGE = 128
"""Up to this sum of the new height and width, torch takes its kernel for channels last."""

Taps = tuple[Tensor, Tensor]
"""The old cells that each new cell is made of, and their weights: `[rows or 1, taps, cells]`."""


def weighted_sum(x: Tensor, axis: int, cells: Tensor, weights: Tensor) -> Tensor:
    """Resize an axis with these taps. The result is float32 or wider."""
    x = widened(x)
    total = take(x, axis, cells[:, 0]) * along(weights[:, 0], axis, x.dim())
    for tap in range(1, cells.shape[1]):
        total = total.addcmul(take(x, axis, cells[:, tap]), along(weights[:, tap], axis, x.dim()))
    return total


def _step(old: Tensor, new: Tensor, factor: float | None, dtype: torch.dtype) -> Tensor:
    """The distance between two new cells, in old cells."""
    if factor is None:
        return old.to(dtype) / new.to(dtype)
    return old.new_full((1, 1), 1 / factor, dtype=dtype)


def nearest_cells(
    positions: Tensor,
    old: Tensor,
    new: Tensor,
    factor: float | None,
    dtype: torch.dtype,
    is_channels_last: Tensor | bool,
) -> Tensor:
    """The old cell for each new one. torch's two kernels round differently."""

    def rounded(dtype: torch.dtype) -> Tensor:
        return (positions.to(dtype) * _step(old, new, factor, dtype)).float().floor().long()

    cells = rounded(dtype)
    if is_channels_last is not False:
        other = torch.where(new == 2 * old, positions // 2, rounded(torch.float32))
        other = torch.where(new == old, positions, other)
        cells = other if is_channels_last is True else torch.where(is_channels_last, other, cells)
    return torch.minimum(cells, old - 1)


def _source(
    positions: Tensor,
    old: Tensor,
    new: Tensor,
    factor: float | None,
    dtype: torch.dtype,
    corners: bool,
) -> Tensor:
    """Where each new cell lies among the old ones."""
    positions = positions.to(dtype)
    if corners:
        return positions * _step(old - 1, (new - 1).clamp(min=1), None, dtype)
    return (positions + 0.5) * _step(old, new, factor, dtype) - 0.5


def _neighbours(source: Tensor, old: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    """The `reach` cells on each side of each source, and their distances from it."""
    first = torch.minimum(source.float().floor().long(), old - 1)  # torch rounds to float32 here
    share = (source - first).clamp(0, 1)[:, None]
    offsets = torch.arange(1 - reach, 1 + reach, device=source.device)[:, None]
    cells = torch.minimum(first[:, None] + offsets, old[:, None] - 1).clamp(min=0)
    return cells, (share - offsets).abs()


def linear_taps(
    positions: Tensor,
    old: Tensor,
    new: Tensor,
    factor: float | None,
    dtype: torch.dtype,
    corners: bool,
) -> Taps:
    """The two taps of a linear interpolation."""
    source = _source(positions, old, new, factor, dtype, corners).clamp(min=0)
    cells, distances = _neighbours(torch.where(old == new, positions.to(dtype), source), old, 1)
    return cells, distances.flip(1)


def cubic_taps(
    positions: Tensor,
    old: Tensor,
    new: Tensor,
    factor: float | None,
    dtype: torch.dtype,
    corners: bool,
) -> Taps:
    """The four taps of Keys' cubic kernel, with a = -0.75."""
    cells, d = _neighbours(_source(positions, old, new, factor, dtype, corners), old, 2)
    a = -0.75
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return cells, torch.where(d <= 1, near, far)
