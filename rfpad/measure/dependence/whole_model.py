"""What only `rfpad.torch.whole_model` still uses. It goes when that package does."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rfpad.measure.dependence.report import LayerError
from rfpad.measure.frameworks.base import Array


def first_difference(layers: Sequence[LayerError]) -> LayerError | None:
    return next((layer for layer in layers if layer.differs), None)


class _Extent(NamedTuple):
    """The cells of one sequence on an axis of the batch."""

    size: int
    real: int
    start: int = 0


class Comparison:
    """Compares one sequence's results alone with its cells in the batch's, layer after layer.

    A result alone says by its shape which cells are real. Layers also move and merge axes, so each
    layout that the shapes allow is tried: a wrong one does not agree by chance.
    """

    def __init__(self, sequence: int, batched: Sequence[int], alone: Sequence[int]) -> None:
        """Take the sequence's row, and the shapes of the model's input."""
        self._sequence = sequence
        self._row = _Extent(batched[0], 1, sequence)
        self._ragged = _ragged(batched[1:], alone[1:])
        self._last = batched[-1]
        """The latest result's last axis: a flatten puts it inside the ragged ones."""

    def compare(
        self, module: str, kind: str, batched: Array, alone: Array, tolerance: float
    ) -> LayerError | None:
        """The layer's error, or None where the two results cannot be lined up."""
        best: tuple[Array, int | None] | None = None
        for batch_axis, cells in self._layouts(batched, alone):
            sizes = enumerate(zip(batched.shape, alone.shape, strict=True))
            ragged = [axis for axis, (size, count) in sizes if size != count and axis != batch_axis]
            errors = _errors(cells, alone, ragged[0] if ragged else None)
            if best is None or errors.max() < best[0].max():
                best = errors, batch_axis
            if errors.max() <= tolerance:
                break
        if best is None:
            return None
        errors, batch_axis = best
        self._remember(batched, alone, batch_axis)
        error = float(errors.max())
        by_position = tuple(errors.tolist())
        return LayerError(module, kind, error, self._sequence, by_position, error > tolerance)

    def _remember(self, batched: Array, alone: Array, batch_axis: int | None) -> None:
        sizes = [size for axis, size in enumerate(batched.shape) if axis != batch_axis]
        counts = [count for axis, count in enumerate(alone.shape) if axis != batch_axis]
        self._ragged = list(dict.fromkeys(_ragged(sizes, counts) + self._ragged))[:6]
        self._last = sizes[-1] if sizes else 1

    def _layouts(self, batched: Array, alone: Array) -> Iterator[tuple[int | None, Array]]:
        if batched.ndim != alone.ndim or any(np.less(batched.shape, alone.shape)):
            return
        if not batched.ndim and self._row.size > 1:
            return  # a loss, say: it is meant to depend on the batch
        shapes = list(zip(batched.shape, alone.shape, strict=True))
        holders = [axis for axis, shape in enumerate(shapes) if self._merged(*shape, rows=True)]
        # A result with no batch axis, such as a table of positions, is shared by all sequences.
        for holder in [*holders, None]:
            choices = [
                self._merged(size, count, rows=True)
                if axis == holder
                else [*self._stretches(size, count), *self._merged(size, count, rows=False)]
                for axis, (size, count) in enumerate(shapes)
            ]
            if holder is None and any(shapes[axis][1] == 1 for axis in holders):
                return
            for choice in itertools.product(*choices):
                cells = batched
                for axis, index in enumerate(choice):
                    cells = cells[(*[slice(None)] * axis, index)]
                yield holder, cells

    def _stretches(self, size: int, count: int) -> list[slice]:
        """The front of an axis, and the middle if it may be a table of relative positions."""
        is_table = _Extent((size + 1) // 2, (count + 1) // 2) in self._ragged and size % 2
        starts = [0, (size - count) // 2] if is_table else [0]
        return [slice(start, start + count) for start in starts]

    def _merged(self, size: int, count: int, *, rows: bool) -> list[Any]:
        """Where the real cells may lie on an axis that merges ragged ones, and the batch's."""
        if rows and (size, count) == self._row[:2]:
            return [slice(self._sequence, self._sequence + 1)]
        found: list[Any] = []
        known = [*self._ragged, _Extent(self._last, self._last)]
        picks = (itertools.combinations_with_replacement(known, n) for n in range(4))
        for ragged in itertools.chain(*picks) if size != count else ():
            parts = [self._row, *ragged] if rows else list(ragged)
            dense, rest = divmod(size, math.prod(part.size for part in parts))
            if rest or not count or count != dense * math.prod(part.real for part in parts):
                continue
            parts += [_Extent(dense, dense)] if dense > 1 else []
            for order in dict.fromkeys(itertools.permutations(parts)) if len(parts) > 1 else ():
                grid = np.arange(size).reshape([part.size for part in order])
                found.append(grid[tuple(slice(p.start, p.start + p.real) for p in order)].ravel())
        return found


def worst(errors: Sequence[LayerError]) -> LayerError:
    """Of one layer's errors, in several sequences or results, the one to report."""
    return max(errors, key=lambda each: (each.differs, each.error))


def _ragged(sizes: Sequence[int], counts: Sequence[int]) -> list[_Extent]:
    return [_Extent(*each) for each in zip(sizes, counts, strict=True) if each[0] != each[1]]


def _errors(batched: Array, alone: Array, axis: int | None) -> Array:
    if not alone.size:
        return np.zeros(1)
    dtype = np.result_type(batched, alone, np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.abs(np.subtract(batched, alone, dtype=dtype))
    values = np.abs(alone.astype(dtype, copy=False))
    if not np.isfinite(gap.max()):
        same = (batched == alone) | (np.isnan(batched) & np.isnan(alone))
        gap = np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))
        values = np.where(np.isfinite(values), values, 0)
    others = tuple(each for each in range(gap.ndim) if each != axis)
    return np.array(gap.max(axis=others) / (float(values.max()) or 1.0), float, ndmin=1)
