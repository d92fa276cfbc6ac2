"""Reading the lengths, and cropping a model's arguments to one sequence."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rfpad.measure.dependence.batch import PaddedBatch, Side, read_mask
from rfpad.measure.frameworks.base import Array

Axes = int | Sequence[int] | None


def read_lengths(n: Any, side: Side | None) -> tuple[Array, Side | None, tuple[int, ...] | None]:
    """The lengths as `[batch, ragged axes]`. A mask also gives its side, and its padded sizes."""
    try:
        given = np.array(torch.as_tensor(n).tolist())
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"n is no tensor or list of whole numbers: {error}") from None
    if given.dtype == bool:
        return *read_mask(given, side), given.shape[1:]
    if given.ndim not in (1, 2) or not given.size:
        raise ValueError(
            f"n has the shape {list(given.shape)}. Give [batch] for one ragged axis, or "
            "[batch, k] for k of them."
        )
    if given.dtype.kind != "i":
        raise ValueError(
            "n does not hold whole numbers. Give each length in cells, or a boolean mask."
        )
    if given.min() < 0:
        raise ValueError(f"n holds the length {given.min()}. Use 0 or more.")
    return given.reshape(len(given), -1), side, None


def possible_batches(
    shape: tuple[int, ...], lengths: Array, axes: Axes, sizes: tuple[int, ...] | None
) -> list[PaddedBatch]:
    """Each choice of axes that the lengths fit: channels first, then channels last or none."""
    count, longest = lengths.shape[1], lengths.max(0).tolist()
    if len(shape) <= count or shape[0] != len(lengths):
        raise ValueError(
            f"n is for {len(lengths)} sequences with {count} ragged "
            f"{'axis' if count == 1 else 'axes'}, but the model's first input has the shape "
            f"{list(shape)}. Its first axis must be the batch. Pass a mask as booleans."
        )
    usual = [tuple(range(first, first + count)) for first in (2, 1) if first + count <= len(shape)]
    options = usual if axes is None else [_named_axes(axes, len(shape), count)]
    batches = [PaddedBatch(shape, lengths, each) for each in options]
    fitting = [
        each
        for each in batches
        if all(np.less_equal(longest, each.sizes)) and sizes in (None, tuple(each.sizes))
    ]
    if not fitting:
        raise ValueError(
            f"n reaches {list(sizes or longest)}, which does not fit the size of axes "
            f"{list(options[0])} of the model's first input, of shape {list(shape)}. Correct n, or "
            "name its axes with axes=."
        )
    return fitting


def _named_axes(axes: int | Sequence[int], rank: int, count: int) -> tuple[int, ...]:
    named = [operator.index(each) for each in (axes if isinstance(axes, Sequence) else [axes])]
    found = tuple(each % rank for each in named if -rank < each < rank and each)
    if not len(named) == len(set(found)) == count:
        raise ValueError(
            f"axes is {named}. Name one axis for each of the {count} columns of n, from 1 to "
            f"{rank - 1}: axis 0 is the batch."
        )
    return found


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """The value, with each tensor in its lists, tuples and mappings changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(each, change) for each in value]
        return getattr(type(value), "_make", type(value))(items)
    return value


def crop_argument(value: Any, batch: PaddedBatch, row: int) -> Any:
    """What the model gets for a further argument when this row runs alone."""
    if isinstance(value, list | tuple | np.ndarray) and _is_lengths(value, batch):
        return value[row : row + 1]
    return map_tensors(value, lambda tensor: _crop(tensor, batch, row))


def _is_lengths(value: Any, batch: PaddedBatch) -> bool:
    try:
        return np.array_equal(read_lengths(value, batch.side)[0], batch.lengths)
    except ValueError:
        return False


def _crop(tensor: Tensor, batch: PaddedBatch, row: int) -> Tensor:
    """Crop a tensor where it has the batch's size in front, or the size of a ragged axis."""
    sizes = batch.sizes
    shares = batch.lengths[:, 0] / sizes[0]
    is_vector = tensor.shape == shares.shape and tensor.is_floating_point()
    if is_vector and np.allclose(tensor.tolist(), shares):
        return tensor.new_ones(1)  # Relative lengths: alone, a sequence fills its batch.
    has_rows = tensor.shape[:1] == batch.shape[:1] and not _is_square_mask(tensor, batch)
    tensor = tensor[row : row + 1] if has_rows else tensor
    axes = [axis for axis in range(int(has_rows), tensor.dim()) if tensor.shape[axis] in sizes]
    if tensor.shape[1:] == batch.shape[1:] and tensor.is_floating_point():
        axes = list(batch.axes)
    elif len(sizes) > 1 and [tensor.shape[axis] for axis in axes[-len(sizes) :]] == sizes:
        axes = axes[-len(sizes) :]
    for turn, axis in enumerate(axes):
        column = turn if len(axes) == len(sizes) else sizes.index(tensor.shape[axis])
        tensor = tensor[(*[slice(None)] * axis, batch.span(row, column))]
    return tensor


def _is_square_mask(tensor: Tensor, batch: PaddedBatch) -> bool:
    """Tell a `[time, time]` mask, such as a causal one, from a `[batch, time]` one of its shape."""
    if tensor.shape != (*batch.sizes, *batch.sizes) or tensor.dim() != 2:
        return False
    cells, real = tensor.double().numpy(force=True), batch.mask()
    is_banded = np.array_equal(cells[1:, 1:], cells[:-1, :-1])
    return is_banded and len(np.unique(cells)) == 2 and len(np.unique(cells[real])) == 2
