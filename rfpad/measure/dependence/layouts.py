"""Finding a sequence's cells in a layer's result for the whole batch.

A result alone says by its shape how many cells are real. Layers also move and merge axes, so each
layout that the shapes allow is tried.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from behavior_versions.distance import cell_errors, typical_size
from rfpad.measure.dependence.batch import Side
from rfpad.measure.frameworks.base import Array

_MOST_KNOWN_AXES = 6


class _Extent(NamedTuple):
    """The cells of one sequence on an axis of the batch."""

    size: int
    real: int
    start: int = 0


class Fit(NamedTuple):
    """How well a sequence's result alone fits the batch's, with one axis as the batch axis."""

    errors: Array
    """The relative error at each position of the first ragged axis."""
    is_plain: bool
    """Whether the batch axis holds just the rows, and no other axis is merged into it."""


Fits = dict[int | None, Fit]
"""By the batch axis. None stands for a result that all rows share, such as a table of positions."""


class SequenceLocator:
    """Compares one sequence's results alone with its cells in the batch's, layer after layer."""

    def __init__(
        self, row: int, batched: Sequence[int], alone: Sequence[int], side: Side = "right"
    ) -> None:
        """Take the sequence's row, and the shapes of the model's input."""
        self._row, self._side = _Extent(batched[0], 1, row), side
        self._ragged = self._extents(batched[1:], alone[1:])
        """The ragged axes of the most recent results. A later result may have merged them."""
        self._last = batched[-1]
        """The size of the most recent result's last axis, which a flatten merges with them."""

    def fits(self, batched: Array, alone: Array, tolerance: float) -> Fits:
        """The best fit for each axis that may be the batch axis. Empty if there is none."""
        if alone.ndim == batched.ndim - 1:  # `squeeze()` takes a batch axis of size 1 away.
            alone = alone[None]
        fits: Fits = {}
        typical = typical_size(alone) or 1.0  # Zeros have no size of their own.
        shapes = list(zip(batched.shape, alone.shape, strict=False))
        for batch_axis in self._batch_axes(batched, alone):
            ragged = (
                a for a, (size, real) in enumerate(shapes) if size != real and a != batch_axis
            )
            position_axis = next(ragged, None)
            is_plain = batch_axis is not None and shapes[batch_axis] == self._row[:2]
            for cells in self._candidates(batched, shapes, batch_axis):
                errors = _errors(cells, alone, position_axis, typical)
                if batch_axis not in fits or errors.max() < fits[batch_axis].errors.max():
                    fits[batch_axis] = Fit(errors, is_plain)
                if errors.max() <= tolerance:
                    break
        if fits:
            self._remember(shapes, min(fits, key=lambda axis: fits[axis].errors.max()))
        return fits

    def _remember(self, shapes: list[tuple[int, int]], batch_axis: int | None) -> None:
        others = [each for axis, each in enumerate(shapes) if axis != batch_axis]
        sizes, counts = [each[0] for each in others], [each[1] for each in others]
        known = dict.fromkeys(self._extents(sizes, counts) + self._ragged)
        self._ragged, self._last = list(known)[:_MOST_KNOWN_AXES], sizes[-1] if sizes else 1

    def _extents(self, sizes: Sequence[int], counts: Sequence[int]) -> list[_Extent]:
        return [
            self._extent(*each) for each in zip(sizes, counts, strict=True) if each[0] != each[1]
        ]

    def _extent(self, size: int, count: int) -> _Extent:
        return _Extent(size, count, size - count if self._side == "left" else 0)

    def _batch_axes(self, batched: Array, alone: Array) -> list[int | None]:
        if batched.ndim != alone.ndim or any(np.less(batched.shape, alone.shape)):
            return []
        if not batched.ndim and self._row.size > 1:
            return []  # A loss, say, is meant to depend on the batch.
        shapes = list(zip(batched.shape, alone.shape, strict=True))
        axes = [axis for axis, shape in enumerate(shapes) if self._merged(*shape, has_rows=True)]
        # An axis of the batch's size that is 1 alone holds the rows, unless time looks the same.
        rows = self._row[:2]
        has_rows = rows in shapes and all(each[:2] != rows for each in self._ragged)
        return [*axes] if has_rows else [*axes, None]

    def _candidates(
        self, batched: Array, shapes: list[tuple[int, int]], batch_axis: int | None
    ) -> Iterator[Array]:
        choices = [
            self._merged(*shape, has_rows=True)
            if axis == batch_axis
            else [*self._spans(*shape, batch_axis is None), *self._merged(*shape, has_rows=False)]
            for axis, shape in enumerate(shapes)
        ]
        for choice in itertools.product(*choices):
            cells = batched
            for axis, index in enumerate(choice):
                cells = cells[(*[slice(None)] * axis, index)]
            yield cells

    def _spans(self, size: int, count: int, is_shared: bool) -> list[slice]:
        """Where the real cells may lie on an axis that is not merged."""
        starts = [self._extent(size, count).start]
        if is_shared:  # A table of positions starts at 0, wherever the padding is.
            starts.append(0)
        if size % 2 and self._extent((size + 1) // 2, (count + 1) // 2) in self._ragged:
            starts.append((size - count) // 2)  # A table of relative positions has 0 in its middle.
        return [slice(start, start + count) for start in dict.fromkeys(starts)]

    def _merged(self, size: int, count: int, *, has_rows: bool) -> list[Any]:
        """Where the real cells may lie on an axis that merges ragged ones, or the batch axis."""
        if has_rows and (size, count) == self._row[:2]:
            return [slice(self._row.start, self._row.start + 1)]
        found: list[Any] = []
        known = [*self._ragged, _Extent(self._last, self._last)]
        picks = (itertools.combinations_with_replacement(known, n) for n in range(4))
        for ragged in itertools.chain(*picks) if size != count else ():
            parts = [self._row, *ragged] if has_rows else list(ragged)
            dense, rest = divmod(size, math.prod(part.size for part in parts) or 1)
            if rest or not count or count != dense * math.prod(part.real for part in parts):
                continue
            parts += [_Extent(dense, dense)] if dense > 1 else []
            for order in dict.fromkeys(itertools.permutations(parts)) if len(parts) > 1 else ():
                grid = np.arange(size).reshape([part.size for part in order])
                found.append(grid[tuple(slice(p.start, p.start + p.real) for p in order)].ravel())
        return found


def errors_by_row(fits: dict[int, Fits]) -> dict[int, Array]:
    """Choose one batch axis for all rows, since a wrong one can fit a single row by chance."""
    every = list(fits.values())
    common = [axis for axis in every[0] if all(axis in each for each in every)]
    if any(all(each[axis].is_plain for each in every) for axis in common):
        common = [axis for axis in common if axis is not None]

    def best(axes: Sequence[int | None], among: Sequence[Fits]) -> int | None:
        return min(axes, key=lambda axis: max(each[axis].errors.max() for each in among))

    return {
        row: own[best(common, every) if common else best(list(own), [own])].errors
        for row, own in fits.items()
    }


def _errors(batched: Array, alone: Array, axis: int | None, typical: float) -> Array:
    """The largest of the cells' errors at each position of an axis."""
    if not alone.size:
        return np.zeros(1)
    others = tuple(other for other in range(alone.ndim) if other != axis)
    return np.array(cell_errors(alone, batched, typical).max(axis=others), float, ndmin=1)
