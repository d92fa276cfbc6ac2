"""The shape that each sequence's tensor has alone, and the masks that follow from it."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rfpad.torch.arithmetic import slicing
from rfpad.torch.ragged.values.device import cells_before, column, once_per_call
from rfpad_torch import internals
from rfpad_torch.arrays import upload


class Ragged(NamedTuple):
    """An axis whose size differs between sequences, or could."""

    lengths: tuple[int, ...]
    size: int
    """Its size in the padded batch."""
    is_merged: bool = False
    """Whether a reshape has moved its cells from where the padded batch would have them."""
    is_selected: bool = False
    """Whether a mask has picked its cells, which a batch then lists with no padding between."""

    @property
    def is_padded(self) -> bool:
        return min(self.lengths) < self.size


Extent = int | Ragged
Shape = tuple[Extent, ...]
"""The shape of one sequence's tensor. It includes that sequence's batch axis of size 1."""


class BatchAxis(NamedTuple):
    """Where the padded batch has its sequences. It only says how to lay out results for users."""

    axis: int
    outer: int = 1
    """After a reshape, the number of times that the axis goes through the sequences."""


STACKED = BatchAxis(-1)
"""The model has dropped the batch axis, as in `x[0]`, so results are stacked along a new one."""


def ragged(lengths: Iterable[int], size: int = 0, *, is_merged: bool = False) -> Ragged:
    lengths = tuple(lengths)
    return Ragged(lengths, max(size, *lengths), is_merged)


def size_of(extent: Extent) -> int:
    return extent.size if isinstance(extent, Ragged) else extent


def sizes_of(shape: Sequence[Extent]) -> list[int]:
    return [extent if type(extent) is int else extent[1] for extent in shape]  # type: ignore[index]


padded_sizes = functools.lru_cache(maxsize=1024)(lambda shape: tuple(sizes_of(shape)))
"""The same as a tuple. It is quicker for a shape that many ops have."""


def lengths_along(extent: Extent, count: int) -> tuple[int, ...]:
    return extent.lengths if isinstance(extent, Ragged) else (extent,) * count


def shape_alone(shape: Shape, row: int) -> list[int]:
    return [extent.lengths[row] if isinstance(extent, Ragged) else extent for extent in shape]


def ragged_axes(shape: Sequence[Extent]) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if type(extent) is Ragged]


def is_padded(extent: Extent) -> bool:
    return type(extent) is Ragged and min(extent[0]) < extent[1]


def has_padding(shape: Sequence[Extent]) -> bool:
    for extent in shape:  # noqa: SIM110 (this runs several times for each op)
        if type(extent) is Ragged and min(extent[0]) < extent[1]:
            return True
    return False


def cell_counts(shape: Sequence[Extent], count: int) -> tuple[int, ...]:
    """How many cells each sequence has on these axes."""
    return _cell_counts(tuple(shape), count)


@functools.lru_cache(maxsize=256)
def _cell_counts(shape: Shape, count: int) -> tuple[int, ...]:
    dense = math.prod(extent for extent in shape if isinstance(extent, int))
    columns = [extent.lengths for extent in shape if isinstance(extent, Ragged)]
    return tuple(map(math.prod, zip((dense,) * count, *columns, strict=True)))


def same_lengths(one: Extent, other: Extent) -> bool:
    if isinstance(one, Ragged):
        return one.lengths == lengths_along(other, len(one.lengths))
    return same_lengths(other, one) if isinstance(other, Ragged) else one == other


def replaced(shape: Shape, axis: int, *extents: Extent) -> Shape:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def real_cells(
    shape: Shape, device: torch.device, axes: Iterable[int] | None = None
) -> Tensor | None:
    """A mask `[sequences, *shape]` of the cells that are real along these axes. `None` if all."""
    outline = _outline(tuple(shape), None if axes is None else tuple(axes))
    return None if outline is None else _mask(device, outline)


@functools.lru_cache(maxsize=256)
def _outline(shape: Shape, axes: tuple[int, ...] | None) -> Shape | None:
    shown = [is_padded(size) and (axes is None or axis in axes) for axis, size in enumerate(shape)]
    return tuple(shape[i] if own else 1 for i, own in enumerate(shown)) if any(shown) else None


@once_per_call
def _mask(device: torch.device, shape: Shape) -> Tensor:
    masks = [
        cells_before(device, extent.lengths, extent.size).view(
            -1, *[1] * axis, extent.size, *[1] * (len(shape) - axis - 1)
        )
        for axis, extent in enumerate(shape)
        if isinstance(extent, Ragged)
    ]
    return functools.reduce(torch.logical_and, masks)


@once_per_call
def real_positions(device: torch.device, shape: Shape, count: int) -> Tensor:
    """Where the real cells are in the flattened padded batch."""
    mask = np.ones((count, *sizes_of(shape)), bool)
    for axis, extent in enumerate(shape):
        if isinstance(extent, Ragged):
            cells = np.arange(extent.size).reshape(-1, *[1] * (len(shape) - axis - 1))
            mask &= cells < np.reshape(extent.lengths, (-1, *[1] * len(shape)))
    return upload(torch.from_numpy(np.flatnonzero(mask)), device)


def take(padded: Tensor, axis: int, positions: NDArray[np.int64]) -> Tensor:
    """Pick other cells of an axis for each sequence. Positions outside it pick an edge cell."""
    if padded.dtype == torch.complex32:  # torch cannot gather it
        return take(padded.to(torch.complex64), axis, positions).to(padded.dtype)
    shape = [len(positions), *padded.shape[1:]]
    shape[axis + 1] = positions.shape[1]
    if not padded.shape[axis + 1]:
        return padded.new_zeros(shape)
    index = _as_index(positions, padded.shape[axis + 1] - 1, padded.device)
    if (positions == positions[:1]).all():
        return padded.index_select(axis + 1, index[0])
    return slicing.take(padded.expand(shape[0], *padded.shape[1:]), axis + 1, index)


def _as_index(positions: NDArray[np.int64], last: int, device: torch.device) -> Tensor:
    """Evenly spaced positions, as those of a slice or a flip are, need no upload."""
    if count := positions.shape[1]:
        step = int(positions[0, 1] - positions[0, 0]) if count > 1 else 1
        if step and (np.diff(positions) == step).all():
            cells = torch.arange(0, count * step, step, device=device)
            return (column(positions[:, 0].tolist(), 1, device) + cells).clamp(0, last)
    return upload(torch.from_numpy(positions.clip(0, last)), device)


def resized(padded: Tensor, axis: int, size: int) -> Tensor:
    """Crop an axis, or add zeros at its end."""
    missing = size - padded.shape[axis + 1]
    if missing <= 0:
        return padded.narrow(axis + 1, 0, size) if missing else padded
    return torch.constant_pad_nd(padded, [0, 0] * (padded.dim() - axis - 2) + [0, missing])


def has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and not internals.is_fake(tensor)
