"""How far a batch moves each layer's result from that of each sequence alone.

This is the part of `batch_dependence` that knows no framework: it takes NumPy arrays.
"""

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from behavior_versions.errors import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Cause", "DependenceReport", "LayerError"]

Array = NDArray[Any]

_PLOT_COLUMNS = 400
_PLOT_LABELS = 40
_PLOT_RANGE = (1e-7, 1.0)


class Cause(enum.StrEnum):
    """Why a layer's result depends on its batch."""

    PADDING = "padding"
    """A conv or a pool reads cells past a sequence's end."""
    NORMALIZATION = "normalization"
    """Statistics are taken over cells past a sequence's end, or over other sequences."""
    OTHER = "other"
    """Something that rfpad does not handle, such as attention without a mask."""


class LayerError(NamedTuple):
    """One call of one layer, in the sequence that the batch moves most."""

    module: str
    kind: str
    """The layer's class."""
    error: float
    """The largest difference on a real cell, as a share of the largest value alone."""
    sequence: int
    by_position: tuple[float, ...]
    """The same, at each real position of the first ragged axis. One value if there is none."""
    differs: bool
    """Whether the error is more than rounding."""


@dataclass(frozen=True, repr=False)
class DependenceReport:
    """What `batch_dependence` found. Print it."""

    layers: tuple[LayerError, ...]
    """Every layer that was compared, in the order in which they finished."""
    cause: Cause | None = None
    reason: str | None = None
    """The likely cause, in a sentence."""
    fix: str | None = None
    skipped: tuple[str, ...] = ()
    """Layers whose result in the batch could not be lined up with their result alone."""

    @property
    def first(self) -> LayerError | None:
        """The first layer that differs."""
        return first_difference(self.layers)

    @property
    def module(self) -> str | None:
        """The name of the first module that differs on real cells, or None."""
        return self.first.module if self.first else None

    @property
    def error(self) -> float:
        """How much that module differs, or else the largest rounding error."""
        if self.first:
            return self.first.error
        return max((layer.error for layer in self.layers), default=0.0)

    def __str__(self) -> str:
        if first := self.first:
            last = self.layers[-1]
            lines = [
                f"{_title(first)} is the first to depend on the batch",
                f"  sequence {first.sequence} differs from its result alone by "
                f"{_share(first.error)}; at the end, {_title(last)} differs by "
                f"{_share(last.error)}",
                f"  Likely cause ({self.cause}): {self.reason}",
                f"  Fix: {self.fix}",
            ]
        else:
            lines = [
                f"No layer depends on this batch: {len(self.layers)} compared, "
                f"and the largest relative error is {self.error:.1e}"
            ]
        if self.skipped:
            names = ", ".join(printable(name) or "the model" for name in self.skipped)
            lines.append(f"  Not compared, as batched and alone do not line up: {names}")
        return "\n".join(lines)

    __repr__ = __str__

    def plot(self) -> "Figure":
        """Draw the error by layer and position. Keep the figure with its `savefig`."""
        try:
            from matplotlib import pyplot
            from matplotlib.colors import LogNorm
        except ImportError as error:
            raise ImportError('Plots need matplotlib: pip install "rfpad[plot]"') from error

        rows = np.array([_resampled(layer.by_position) for layer in self.layers])
        labels = range(0, len(rows), math.ceil(len(rows) / _PLOT_LABELS))
        figure, axes = pyplot.subplots(figsize=(10, 2 + 0.2 * len(labels)), layout="constrained")
        image = axes.imshow(
            rows.clip(*_PLOT_RANGE),
            norm=LogNorm(*_PLOT_RANGE),
            aspect="auto",
            interpolation="nearest",
            extent=(0, 100, len(rows) - 0.5, -0.5),
        )
        names = [self.layers[row].module or "the model" for row in labels]
        axes.set_yticks(labels, names, fontsize="small", parse_math=False)
        axes.set_xlabel("position in the sequence (% of its length)")
        axes.set_title(str(self).splitlines()[0], fontsize="medium", parse_math=False)
        figure.colorbar(image, label="relative error, batched against alone")
        return figure


def first_difference(layers: Sequence[LayerError]) -> LayerError | None:
    return next((layer for layer in layers if layer.differs), None)


def rounding(eps: float) -> float:
    """The relative error that rounding explains, in a float type with this machine epsilon."""
    return max(1e-9, 1e-4 if eps > 1e-10 else 0.0, 8 * eps)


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


def _resampled(errors: Sequence[float]) -> Array:
    # The largest of each stretch, so that one bad cell at the end stays in sight.
    starts = np.arange(_PLOT_COLUMNS) * len(errors) // _PLOT_COLUMNS
    return np.asarray(np.maximum.reduceat(np.array(errors), starts))


def _title(layer: LayerError) -> str:
    return printable(f"{layer.module or 'the model'} ({layer.kind})")


def _share(error: float) -> str:
    if math.isinf(error):
        return "a value that is not finite"
    return f"{error:.1%}" if error >= 1e-3 else f"{error:.1e}"
