"""Splits a call's arguments by sequence, and crops those that are padded like the input."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rfpad.torch.ragged.boundary.arguments import Arguments, Leaf
from rfpad.torch.ragged.boundary.given_lengths import RaggedAxes
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.values.batch import THREAD, SequenceBatch
from rfpad.torch.ragged.values.padding import split
from rfpad.torch.ragged.values.shapes import has_values
from rfpad.torch.ragged.values.sizes import make_size

_MASK_NAMES = ("attention_mask", "pixel_mask")

Crops = tuple[tuple[int, int], ...]
"""Each cropped axis, with its column in the lengths."""


class Reading(NamedTuple):
    """One way to take an argument apart."""

    batch_axis: int | None = None
    crops: Crops = ()
    cost: int = 0
    """Readings are tried from the cheapest on."""

    @property
    def is_whole(self) -> bool:
        return self.batch_axis is None and not self.crops


class Splitter:
    """Takes the arguments apart, for one choice of the input's ragged axes."""

    def __init__(self, arguments: Arguments, ragged: RaggedAxes, *, left: bool) -> None:
        self.arguments, self.ragged, self.left = arguments, ragged, left
        self.count = arguments.count
        self.sizes = [arguments.input.shape[axis] for axis in ragged.axes]
        self.has_padding = bool((ragged.lengths != self.sizes).any())
        self.options = [self._readings(each) for each in arguments.leaves]
        """For each leaf, the readings that its shape allows."""
        self.chosen = [each[0] for each in self.options]

    @functools.cached_property
    def _real(self) -> Tensor:
        return torch.from_numpy(self.ragged.real_cells(self.sizes, left=self.left))

    def _readings(self, leaf: Leaf) -> list[Reading]:
        value = leaf.value
        if value is self.arguments.input:
            return [Reading(0, _in_order(self.ragged.axes))]
        if not isinstance(value, Tensor | np.ndarray):
            if self._holds_lengths(value):
                return [Reading(0)]
            is_shared = type(value) is tuple or self.count == 1
            return [Reading()] if is_shared else [Reading(0), Reading()]
        if isinstance(value, nn.Parameter):
            return [Reading()]
        if self._is_named_mask(leaf):
            return [Reading(0, _in_order(range(1, value.ndim)))]
        places = [axis for axis, size in enumerate(value.shape) if size == self.count]
        places = places[:1] if self.count == 1 else places
        usual: list[int | None] = [0, None] if 0 in places else [None]
        found = [
            Reading(where, crops, 4 * rank + len(crops))
            for rank, where in enumerate([*usual, *(each for each in places if each)])
            for crops in self._crops(value.shape, where)
        ]
        shown = (each for each in found if each.batch_axis == 0 and self._shows_padding(leaf, each))
        if (own := next(shown, None)) is not None:
            others = [each._replace(cost=each.cost + 1) for each in found if each is not own]
            found = [own._replace(cost=0), *others]
        return sorted(found, key=lambda each: each.cost)

    def _is_named_mask(self, leaf: Leaf) -> bool:
        is_named = leaf.name in (*_MASK_NAMES, self.arguments.source)
        shape = (self.count, *self.sizes)
        return is_named and isinstance(leaf.value, Tensor) and leaf.value.shape == shape

    def check_masks(self) -> None:
        for name, mask in filter(self._is_named_mask, self.arguments.leaves):
            if not self.has_padding or name == self.arguments.source or not has_values(mask):
                continue
            # A mask with negative numbers is added to scores, and has zeros on real cells.
            if (mask >= 0).all() & (mask.bool() & ~self._real.to(mask.device)).any():
                raise LengthsError(
                    f"{name} marks cells as real that are padding by n. Make the two agree; "
                    'if the padding is in front, pass side="left".'
                )

    def _holds_lengths(self, value: Any) -> bool:
        rows = [each if isinstance(each, list | tuple) else [each] for each in value]
        is_whole = all(isinstance(n, int | np.integer) for row in rows for n in row)
        return is_whole and list(map(list, rows)) == self.ragged.lengths.tolist()

    def _crops(self, shape: Sequence[int], batch_axis: int | None) -> Iterator[Crops]:
        each_axis = [
            [None, *((axis, column) for column, own in enumerate(self.sizes) if own == size)]
            for axis, size in enumerate(shape)
            if axis != batch_axis and self.has_padding
        ]
        for picks in itertools.islice(itertools.product(*each_axis), 81):
            yield tuple(each for each in picks if each is not None)

    def _shows_padding(self, leaf: Leaf, reading: Reading) -> bool:
        """Whether an argument holds one value on exactly the input's padding, as a mask does."""
        value, axes = leaf.value, [axis for axis, _ in reading.crops]
        is_alike = reading.crops == _in_order(axes) and len(axes) == len(self.sizes)
        if not is_alike or not isinstance(value, Tensor) or not has_values(value):
            return False
        cells = value.detach().movedim(axes, list(range(1, len(axes) + 1)))
        cells, real = cells.reshape(*self._real.shape, -1), self._real.to(value.device)
        outside = cells[~real].nan_to_num()
        if not outside.numel() or (outside != outside[0]).any():
            return False
        is_padding = (cells.nan_to_num() == outside[0]).all(-1)
        if is_padding.all():  # it marks nothing, so only its name can tell
            return leaf.name == "mask" or (leaf.name.startswith("argument") and bool(outside.all()))
        # The last real cell of each sequence must differ from the padding.
        ends = [torch.from_numpy(self.ragged.lengths[:, i]) for i in range(len(axes))]
        last = [size - n if self.left else n - 1 for size, n in zip(self.sizes, ends, strict=True)]
        rows = torch.stack(ends).all(0).nonzero()[:, 0]
        return not is_padding[(rows, *(each[rows] for each in last))].any()

    def _adjusted(self, value: Any) -> Any:
        """Relative lengths, `n / size`, are 1 for a sequence alone."""
        is_vector = isinstance(value, Tensor) and value.shape == (self.count,)
        if not (is_vector and self.has_padding and value.is_floating_point() and has_values(value)):
            return value
        shares = self.ragged.lengths[:, 0] / self.sizes[0]
        # Shares of a waveform's samples are only near those of its frames.
        given = np.array(value.tolist())
        tolerance = 2 / self.sizes[0] if given.max() == 1 > given.min() > 0 else 1e-6
        return torch.ones_like(value) if np.allclose(given, shares, 0, tolerance) else value

    def alone(
        self, row: int | slice, readings: Sequence[Reading] | None = None, lengths: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        """Copies of the arguments of one sequence."""
        rows = row if isinstance(row, slice) else slice(row, row + 1)
        lengths = self.ragged.lengths[rows][0] if lengths is None else lengths
        values = []
        for leaf, reading in zip(self.arguments.leaves, readings or self.chosen, strict=True):
            value = self._own_part(self._adjusted(leaf.value), reading, rows, lengths)
            is_copied = isinstance(value, Tensor) and not reading.is_whole
            values.append(value.clone() if is_copied else value)
        return self.arguments.replaced(values)

    def _own_part(self, value: Any, reading: Reading, rows: slice, lengths: Any) -> Any:
        if reading.is_whole or not isinstance(value, Tensor | np.ndarray):
            return value if reading.is_whole else value[rows]
        index = [slice(None)] * value.ndim
        if reading.batch_axis is not None:
            index[reading.batch_axis] = rows
        for axis, column in reading.crops:
            start = value.shape[axis] - lengths[column] if self.left else 0
            index[axis] = slice(start, start + lengths[column])
        return value[tuple(index)]

    def followed(self, batch: SequenceBatch) -> tuple[Any, dict[str, Any]]:
        """The arguments as the model gets them. Some may be `PerSequence` objects."""
        columns, values = self.ragged.columns(), []
        for leaf, reading in zip(self.arguments.leaves, self.chosen, strict=True):
            value = self._adjusted(leaf.value)
            if not reading.is_whole and isinstance(value, Tensor):
                lengths = {axis: columns[column] for axis, column in reading.crops}
                batch.has_uncropped_rows |= not lengths and bool({*value.shape[1:]} & {*self.sizes})
                value = split(batch, value, lengths, reading.batch_axis, left=self.left)
                value.is_cellwise = leaf.value is not self.arguments.input
                value.aliases.born = 0
            elif not reading.is_whole:
                rows = enumerate(self.ragged.lengths)
                parts = [self._own_part(value, reading, slice(i, i + 1), own) for i, own in rows]
                value = _as_sizes(batch, parts) or PerSequence(leaf.name, parts)
            values.append(value)
        return self.arguments.replaced(values)


def _in_order(axes: Sequence[int]) -> Crops:
    return tuple(zip(axes, itertools.count()))


def _as_sizes(batch: SequenceBatch, parts: list[Any]) -> Any:
    """A list with a number for each sequence is a list of one `Size`."""
    if type(parts[0]) in (list, tuple) and {type(each[0]) for each in parts} in ({int}, {float}):
        numbers = [each[0] for each in parts]
        return type(parts[0])([make_size(batch, numbers, max(numbers))])
    return None


class PerSequence:
    """An argument that only a sequence alone can use, such as a list of texts."""

    def __init__(self, name: str, parts: list[Any]) -> None:
        self.name, self._parts = name, parts

    def __call__(self) -> Any:
        """The part of the sequence that is running."""
        part, copies = self._parts[THREAD.run.row], THREAD.run.copies
        return np.concatenate([part] * copies) if isinstance(part, np.ndarray) else part * copies
