"""The shape that each sequence's tensor has alone, and the masks that follow from it."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rfpad_torch import internals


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
    return [each if type(each) is int else each[1] for each in shape]  # type: ignore[index]


def lengths_along(extent: Extent, count: int) -> tuple[int, ...]:
    return extent.lengths if isinstance(extent, Ragged) else (extent,) * count


def shape_alone(shape: Shape, row: int) -> list[int]:
    return [each.lengths[row] if isinstance(each, Ragged) else each for each in shape]


def ragged_axes(shape: Sequence[Extent]) -> list[int]:
    return [axis for axis, each in enumerate(shape) if type(each) is Ragged]


def is_padded(extent: Extent) -> bool:
    return type(extent) is Ragged and min(extent[0]) < extent[1]


def has_padding(shape: Sequence[Extent]) -> bool:
    for each in shape:  # noqa: SIM110 (this runs several times for each op)
        if type(each) is Ragged and min(each[0]) < each[1]:
            return True
    return False


def cell_counts(shape: Sequence[Extent], count: int) -> tuple[int, ...]:
    """How many cells each sequence has on these axes."""
    return _cell_counts(tuple(shape), count)


@functools.lru_cache(maxsize=256)
def _cell_counts(shape: Shape, count: int) -> tuple[int, ...]:
    dense = math.prod(each for each in shape if isinstance(each, int))
    columns = [each.lengths for each in shape if isinstance(each, Ragged)]
    return tuple(map(math.prod, zip((dense,) * count, *columns, strict=True)))


def same_lengths(one: Extent, other: Extent) -> bool:
    if isinstance(one, Ragged):
        return one.lengths == lengths_along(other, len(one.lengths))
    return same_lengths(other, one) if isinstance(other, Ragged) else one == other


def replaced(shape: Shape, axis: int, *extents: Extent) -> Shape:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


_Function = TypeVar("_Function", bound=Callable[..., Tensor])


def _cached(make: _Function) -> _Function:
    """A cached tensor must be usable with gradients, and no fake tensor may stay in the cache."""

    @functools.lru_cache(maxsize=64)
    def remembered(*args: Any) -> Tensor:
        with torch.inference_mode(False):
            return make(*args)

    def lookup(*args: Any) -> Tensor:
        is_plain = not internals.count_dispatch_modes()
        is_plain = is_plain and not internals.has_func_transform()
        return remembered(*args) if is_plain else make(*args)

    return lookup  # type: ignore[return-value]


def real_cells(
    shape: Shape, device: torch.device, axes: Iterable[int] | None = None
) -> Tensor | None:
    """A mask `[sequences, *shape]` of the cells that are real along these axes. `None` if all."""
    shown = range(len(shape)) if axes is None else set(axes)
    outline = tuple(each if i in shown and is_padded(each) else 1 for i, each in enumerate(shape))
    return _mask(outline, device) if ragged_axes(outline) else None


@_cached
def _mask(shape: Shape, device: torch.device) -> Tensor:
    return torch.from_numpy(_mask_on_host(shape)).to(device)


def _mask_on_host(shape: Shape) -> NDArray[np.bool_]:
    mask = np.ones((1,) * (len(shape) + 1), bool)
    for axis, extent in enumerate(shape):
        if isinstance(extent, Ragged):
            cells = np.arange(extent.size).reshape(-1, *[1] * (len(shape) - axis - 1))
            mask = mask & (cells < np.reshape(extent.lengths, (-1, *[1] * len(shape))))
    return mask


@_cached
def real_positions(shape: Shape, count: int, device: torch.device) -> Tensor:
    """Where the real cells are in the flattened padded batch."""
    mask = np.broadcast_to(_mask_on_host(shape), (count, *sizes_of(shape)))
    return torch.from_numpy(np.flatnonzero(mask)).to(device)


def column(values: Sequence[Any], rank: int, device: torch.device, dtype: Any = None) -> Tensor:
    """One number for each sequence, to broadcast against a padded batch of this rank alone."""
    return torch.tensor(values, dtype=dtype, device=device).view(-1, *[1] * rank)


def take(padded: Tensor, axis: int, positions: NDArray[np.int64]) -> Tensor:
    """Pick other cells of an axis for each sequence. Positions outside it pick an edge cell."""
    if padded.dtype == torch.complex32:  # torch cannot gather it
        return take(padded.to(torch.complex64), axis, positions).to(padded.dtype)
    shape = [len(positions), *padded.shape[1:]]
    shape[axis + 1] = positions.shape[1]
    if not padded.shape[axis + 1]:
        return padded.new_zeros(shape)
    index = torch.from_numpy(positions.clip(0, padded.shape[axis + 1] - 1)).to(padded.device)
    if (positions == positions[:1]).all():
        return padded.index_select(axis + 1, index[0])
    index = index.view(len(positions), *[1] * axis, shape[axis + 1], *[1] * (len(shape) - axis - 2))
    return padded.expand(shape[0], *padded.shape[1:]).gather(axis + 1, index.expand(shape))


def resized(padded: Tensor, axis: int, size: int) -> Tensor:
    """Crop an axis, or add zeros at its end."""
    missing = size - padded.shape[axis + 1]
    if missing <= 0:
        return padded.narrow(axis + 1, 0, size) if missing else padded
    return torch.constant_pad_nd(padded, [0, 0] * (padded.dim() - axis - 2) + [0, missing])


def has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and not internals.is_fake(tensor)
