"""Where each sequence lies in a padded batch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from rfpad.given_lengths import RaggedAxes
from rfpad.measure.frameworks.base import Array

Side = Literal["left", "right"]

_MASKS = ("attention_mask", "pixel_mask")
"""The arguments that mark real cells in every library that has them."""


@dataclass(frozen=True, eq=False)
class PaddedBatch:
    """The shape of a model's first input, and the real cells of each of its rows."""

    shape: tuple[int, ...]
    lengths: Array
    """`[batch, len(axes)]`."""
    axes: tuple[int, ...]
    side: Side = "right"
    """Where the padding is."""

    def __post_init__(self) -> None:
        if not self.rows:
            raise ValueError(
                "every sequence in n is empty, so there is nothing to compare. Give at least one "
                "length above 0."
            )

    @property
    def sizes(self) -> list[int]:
        """The padded size of each ragged axis."""
        return [self.shape[axis] for axis in self.axes]

    @property
    def rows(self) -> list[int]:
        """The rows whose sequence is not empty."""
        return [int(row) for row in np.flatnonzero(self.lengths.all(1))]

    def span(self, row: int, column: int) -> slice:
        """A sequence's real cells on the ragged axis of one column of the lengths."""
        length = int(self.lengths[row, column])
        start = self.sizes[column] - length if self.side == "left" else 0
        return slice(start, start + length)

    def index(self, row: int) -> tuple[slice, ...]:
        """The index that crops the input to one sequence, as a batch of one."""
        spans = {axis: self.span(row, column) for column, axis in enumerate(self.axes)}
        inner = (spans.get(axis, slice(None)) for axis in range(1, max(self.axes) + 1))
        return slice(row, row + 1), *inner

    def shape_alone(self, row: int) -> tuple[int, ...]:
        lengths = dict(zip((0, *self.axes), (1, *self.lengths[row].tolist()), strict=True))
        return tuple(lengths.get(axis, size) for axis, size in enumerate(self.shape))

    def mask(self) -> Array:
        """`[batch, *sizes]`, true on real cells."""
        return RaggedAxes(self.axes, self.lengths).real_cells(self.sizes, left=self.side == "left")


def check_side(side: object) -> None:
    if side not in (None, "left", "right"):
        raise ValueError(f'side is {side!r}. Use "right", or "left" if the padding is in front.')


def with_side(
    batch: PaddedBatch, side: Side | None, x: Array, arguments: Mapping[str, Array]
) -> PaddedBatch:
    """Settle the padding's side. Cropping the wrong end would compare padding with padding."""
    right, left = replace(batch, side="right"), replace(batch, side="left")
    options = {None: [right, left], "right": [right], "left": [left]}[side]
    for name in _MASKS:
        given = arguments.get(name)
        if given is None or given.shape != (batch.shape[0], *batch.sizes) or given.min() < 0:
            continue
        # A mask of ones is how a model that is given no real mask is often called.
        fitting = [each for each in options if not (given.astype(bool) & ~each.mask()).any()]
        if fitting:
            return fitting[0]
        if not given.all():
            raise ValueError(
                f"{name} marks cells as real that are padding by n, with the padding on the "
                f"{' or '.join(each.side for each in options)}. Pass n={name}.bool(), and no side."
            )
    if side is None and _seems_padded_in_front(x, left, right):
        raise ValueError(
            "each short sequence starts with a constant and does not end with one, so the batch "
            'seems to be padded in front. Pass side="left", or side="right" if it is not.'
        )
    return options[0]


def _seems_padded_in_front(x: Array, left: PaddedBatch, right: PaddedBatch) -> bool:
    def cells(batch: PaddedBatch) -> tuple[Array, Array]:
        real = np.zeros(x.shape, bool)
        for row in range(len(x)):
            real[batch.index(row)] = True
        return x[real], x[~real]

    (_, front), (real, back) = cells(left), cells(right)
    # Real cells that are all equal, as in a test, say nothing about the side.
    return _is_constant(front) and not _is_constant(back) and not _is_constant(real)


def _is_constant(cells: Array) -> bool:
    return np.array_equal(cells, cells[:1].repeat(len(cells)), equal_nan=True)
