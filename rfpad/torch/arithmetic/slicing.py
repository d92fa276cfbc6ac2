"""Picks other cells of an axis for each row, as slices, pads and joins must on a padded batch.

The formulas for the cells take NumPy arrays too, so a caller that knows the lengths can evaluate
them on the host. Positions have the shape `[1, cells]`, and lengths the shape `[rows, 1]`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Integers = Any
"""A tensor or an array."""


def along(table: Tensor, axis: int, rank: int) -> Tensor:
    """Shape `[rows, *cells]` to broadcast against a tensor of this rank, with cells from `axis`."""
    behind = rank - axis - (table.dim() - 1)
    return table[(slice(None), *[None] * (axis - 1), ..., *[None] * behind)]


def take(x: Tensor, axis: int, cells: Tensor) -> Tensor:
    """Pick the cells `[rows or 1, count]` of an axis."""
    sizes = [-1 if other == axis else x.shape[other] for other in range(x.dim())]
    return x.gather(axis, along(cells, axis, x.dim()).expand(sizes))


def own_index(index: Tensor, length: Tensor, size: int) -> Tensor:
    """Count negative indices from each row's own end. An index into the padding must still fail."""
    index = torch.where(index < 0, index + length, index)
    return torch.where((index < 0) | (index >= length), size, index)


def padded_cells(positions: Integers, length: Integers, mode: str) -> Integers:
    """The cells that a pad repeats at positions before 0 and past a length, which is not 0."""
    if mode == "reflect":
        return length - 1 - abs(length - 1 - abs(positions))
    if mode == "circular":
        return (positions + length) % length
    return positions.clip(min=0).clip(max=length - 1)


def joined_cells(
    positions: Integers, lengths: Sequence[Integers], sizes: Sequence[int]
) -> Integers:
    """The cells that close the gaps between pieces, which were joined with their padded `sizes`."""
    cells, end = positions, 0
    for length, size in zip(lengths, sizes, strict=True):
        end = end + length
        cells = cells + (positions >= end) * (size - length)
    return cells
