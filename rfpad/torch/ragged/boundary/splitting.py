"""Splits a call's arguments by sequence, and crops those that are padded like the input."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rfpad.given_lengths import RaggedAxes
from rfpad.torch.ragged.boundary.arguments import Arguments, Leaf
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.values.batch import THREAD, SequenceBatch
from rfpad.torch.ragged.values.padding import split
from rfpad.torch.ragged.values.roles import Role
from rfpad.torch.ragged.values.shapes import has_values
from rfpad.torch.ragged.values.sizes import make_size
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad_torch import internals
from rfpad_torch.arrays import upload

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
        self.longest = int(ragged.lengths.prod(1).argmax())
        """The row of the sequence with the most cells."""
        self._shown: dict[tuple[int, Crops], bool] = {}
        self.batch_axes = [self._batch_axes(leaf) for leaf in arguments.leaves]
        """For each leaf, the axes that may hold the batch. `None` stands for a shared leaf."""
        self.options: list[list[Reading]] = []
        """For each leaf, the ways to crop it that its shape allows."""
        self.chosen: list[Reading] = []
        self.use_batch_axes([axes[0] for axes in self.batch_axes])
        self.relative = {
            place
            for place, leaf in enumerate(arguments.leaves)
            if leaf.name == arguments.source and self._is_vector_of_floats(leaf.value)
        }
        """The leaves that hold relative lengths, `n / size`. They are 1 for a sequence alone."""

    @functools.cached_property
    def _real(self) -> Tensor:
        return torch.from_numpy(self.ragged.real_cells(self.sizes, left=self.left))

    def use_batch_axes(self, axes: Sequence[int | None]) -> None:
        self.options = list(map(self._readings, self.arguments.leaves, axes))
        self.chosen = [readings[0] for readings in self.options]

    def outline(self) -> tuple[Any, ...]:
        """What decides how the model uses its arguments, and stays the same between batches."""
        leaves = [
            (leaf.name, *(size == 1 for size in getattr(leaf.value, "shape", ())))
            for leaf in self.arguments.leaves
        ]
        named = self.arguments.named.items()
        switches = [(name, value) for name, value in named if isinstance(value, bool | str | None)]
        return self.arguments.method, self.ragged.axes, *leaves, *switches

    def _batch_axes(self, leaf: Leaf) -> list[int | None]:
        """The axes of a leaf that may hold the batch, the likeliest first. `None` shares it."""
        value, arguments = leaf.value, self.arguments
        if value is arguments.input:
            return [0]
        is_declared = arguments.is_per_row(leaf)
        if arguments.is_shared(leaf) or (isinstance(value, nn.Parameter) and not is_declared):
            return [None]
        if not isinstance(value, Tensor | np.ndarray):
            if is_declared or leaf.name == arguments.source or self._holds_lengths(value):
                return [0]
            return [None] if self.count == 1 else [None, 0] if type(value) is tuple else [0, None]
        places: list[int | None] = [axis for axis, n in enumerate(value.shape) if n == self.count]
        if is_declared and not places:
            raise LengthsError(
                f"{leaf.name} is in per_row, but its shape {list(value.shape)} has no axis for the "
                f"{self.count} sequences. Give it a row for each, or take it out of per_row."
            )
        if 0 in places and (self.count == 1 or self._describes_input(leaf)):
            return [0]
        if is_declared or self.count == 1:
            return places if is_declared else [None]
        return [0, None, *places[1:]] if 0 in places else [None, *places]

    def _describes_input(self, leaf: Leaf) -> bool:
        """Whether it is the input's lengths or its mask, which have a row for each sequence."""
        value = leaf.value
        if leaf.name == self.arguments.source or self._is_named_mask(leaf):
            return True
        if not isinstance(value, Tensor) or not has_values(value):
            return False
        if value.numel() == self.ragged.lengths.size and not value.is_floating_point():
            return self._holds_lengths(value.tolist())
        is_square = self.count in self.sizes  # a causal mask could then show the same padding
        return not is_square and self._readings(leaf, 0)[0].crops != ()

    def _readings(self, leaf: Leaf, batch_axis: int | None) -> list[Reading]:
        """The ways to crop a leaf, the cheapest first. One that shows the padding costs nothing."""
        value = leaf.value
        if value is self.arguments.input:
            return [Reading(0, _in_order(self.ragged.axes))]
        if not isinstance(value, Tensor | np.ndarray) or isinstance(value, nn.Parameter):
            return [Reading(batch_axis)]
        if self._is_named_mask(leaf) and batch_axis == 0:
            return [Reading(0, _in_order(range(1, value.ndim)))]
        found = [
            Reading(batch_axis, crops, len(crops)) for crops in self._crops(value.shape, batch_axis)
        ]
        shown = (way for way in found if batch_axis == 0 and self.shows_padding(leaf, way))
        if (own := next(shown, None)) is not None:
            others = [other._replace(cost=other.cost + 1) for other in found if other is not own]
            found = [own._replace(cost=0), *others]
        return sorted(found, key=lambda reading: reading.cost)

    def _is_named_mask(self, leaf: Leaf) -> bool:
        is_named = leaf.name in (*_MASK_NAMES, self.arguments.source)
        shape = (self.count, *self.sizes)
        return is_named and isinstance(leaf.value, Tensor) and leaf.value.shape == shape

    def check_masks(self, *, may_wait: bool) -> None:
        """Raise if a mask calls a padded cell real. Unless `may_wait`, a GPU checks by itself."""
        for name, mask, _ in filter(self._is_named_mask, self.arguments.leaves):
            if not self.has_padding or name == self.arguments.source or not has_values(mask):
                continue
            # A mask with negative numbers is added to scores, and has zeros on real cells.
            is_wrong = (mask >= 0).all() & (mask.bool() & ~upload(self._real, mask.device)).any()
            message = (
                f"{name} marks cells as real that are padding by n. Make the two agree; "
                'if the padding is in front, pass side="left".'
            )
            if not may_wait and mask.device.type in ("cuda", "meta"):
                internals.assert_in_graph(~is_wrong, message)
            elif is_wrong:
                raise LengthsError(message)

    def _holds_lengths(self, value: Any) -> bool:
        rows = [item if isinstance(item, list | tuple) else [item] for item in value]
        is_whole = all(isinstance(n, int | np.integer) for row in rows for n in row)
        return is_whole and list(map(list, rows)) == self.ragged.lengths.tolist()

    def _crops(self, shape: Sequence[int], batch_axis: int | None) -> Iterator[Crops]:
        """Each choice of axes that are as long as a ragged axis of the input."""
        choices = [
            [None, *((axis, column) for column, own in enumerate(self.sizes) if own == size)]
            for axis, size in enumerate(shape)
            if axis != batch_axis and self.has_padding
        ]
        for picks in itertools.islice(itertools.product(*choices), 81):
            yield tuple(pick for pick in picks if pick is not None)

    def shows_padding(self, leaf: Leaf, reading: Reading) -> bool:
        """Whether an argument holds one value on exactly the input's padding, as a mask does."""
        key = id(leaf.value), reading.crops
        if key not in self._shown:
            self._shown[key] = self._marks_padding(leaf, reading)
        return self._shown[key]

    def _marks_padding(self, leaf: Leaf, reading: Reading) -> bool:
        value, axes = leaf.value, [axis for axis, _ in reading.crops]
        is_alike = reading.crops == _in_order(axes) and len(axes) == len(self.sizes)
        if not is_alike or not isinstance(value, Tensor) or not has_values(value):
            return False
        cells = value.detach().movedim(axes, list(range(1, len(axes) + 1)))
        cells, real = cells.reshape(*self._real.shape, -1), upload(self._real, value.device)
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
        return not is_padding[(rows, *(cells[rows] for cells in last))].any()

    def _is_vector_of_floats(self, value: Any) -> bool:
        is_vector = isinstance(value, Tensor) and value.shape == (self.count,)
        return is_vector and value.is_floating_point() and has_values(value)

    def near_shares(self) -> dict[int, bool]:
        """The leaves that may hold relative lengths, and whether each is exactly `n / size`."""
        shares, found = self.ragged.lengths[:, 0] / max(self.sizes[0], 1), {}
        for place, leaf in enumerate(self.arguments.leaves if self.has_padding else ()):
            is_open = self.chosen[place].batch_axis == 0 and not self.arguments.is_per_row(leaf)
            if is_open and place not in self.relative and self._is_vector_of_floats(leaf.value):
                given = np.array(leaf.value.tolist())
                # Shares of a waveform's samples are only near those of its frames.
                tolerance = 2 / self.sizes[0] if given.max() == 1 > given.min() > 0 else 1e-6
                if np.allclose(given, shares, 0, tolerance) and (given != 1).any():
                    found[place] = bool(np.allclose(given, shares, 0, 1e-6))
        return found

    def _value(self, place: int) -> Any:
        value = self.arguments.leaves[place].value
        return torch.ones_like(value) if place in self.relative else value

    def alone(
        self,
        rows: int | Sequence[int],
        readings: Sequence[Reading] | None = None,
        lengths: Any = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Copies of the arguments of one sequence, or of several that get the same lengths."""
        rows = [rows] if isinstance(rows, int) else list(rows)
        lengths = self.ragged.lengths[rows[0]] if lengths is None else lengths
        pairs = enumerate(readings or self.chosen)
        return self.arguments.replaced(
            [self._own_part(self._value(place), reading, rows, lengths) for place, reading in pairs]
        )

    def values_of(
        self, rows: Sequence[int], readings: Sequence[Reading], *, is_finite: bool = False
    ) -> list[Any]:
        """Copies of the leaves as the stock model would get them for these rows, with padding."""
        values = []
        for leaf, reading in zip(self.arguments.leaves, readings, strict=True):
            value = self._own_part(leaf.value, Reading(reading.batch_axis), list(rows), ())
            if is_finite and isinstance(value, Tensor) and reading.batch_axis is not None:
                limits = (0, 0) if leaf.value is self.arguments.input else (np.inf, -np.inf)
                value = value.nan_to_num(0, *limits) if value.is_floating_point() else value
            is_copy = isinstance(value, Tensor) and reading.batch_axis is not None
            values.append(value.detach() if is_copy else value)
        return values

    def padded(self, rows: Sequence[int]) -> tuple[Any, dict[str, Any]]:
        """Copies of the arguments for these rows, with finite values in their padding."""
        return self.arguments.replaced(self.values_of(rows, self.chosen, is_finite=True))

    def whole(self) -> tuple[Any, dict[str, Any]]:
        """Copies of the arguments, as the caller gave them."""
        return self.arguments.replaced(self.values_of(range(self.count), self.chosen))

    def _own_part(self, value: Any, reading: Reading, rows: list[int], lengths: Any) -> Any:
        if reading.is_whole:
            return value
        if not isinstance(value, Tensor | np.ndarray):
            return type(value)(value[row] for row in rows)
        index = [slice(None)] * value.ndim
        for axis, column in reading.crops:
            start = value.shape[axis] - lengths[column] if self.left else 0
            index[axis] = slice(start, start + lengths[column])
        value = value[tuple(index)]
        if isinstance(value, np.ndarray):
            return (
                value.copy() if reading.batch_axis is None else value.take(rows, reading.batch_axis)
            )
        if reading.batch_axis is None:
            return value.clone()
        axis = reading.batch_axis
        return torch.cat([value.narrow(axis, row, 1) for row in rows], axis)

    def followed(self, batch: SequenceBatch) -> list[Any]:
        """The leaves as the model gets them. Some may be `PerSequence` objects."""
        values = []
        for place, (leaf, reading) in enumerate(
            zip(self.arguments.leaves, self.chosen, strict=True)
        ):
            value = self._value(place)
            if not reading.is_whole and isinstance(value, Tensor):
                value = self._split(batch, leaf, value, reading)
            elif not reading.is_whole:
                rows = enumerate(self.ragged.lengths)
                parts = [self._own_part(value, reading, [row], own) for row, own in rows]
                value = _as_sizes(batch, parts) or PerSequence(leaf.name, parts)
            values.append(value)
        return values

    def _split(
        self, batch: SequenceBatch, leaf: Leaf, tensor: Tensor, reading: Reading
    ) -> Sequences:
        columns = self.ragged.columns()
        lengths = {axis: columns[column] for axis, column in reading.crops}
        batch.has_uncropped_rows |= not lengths and bool({*tensor.shape[1:]} & {*self.sizes})
        # The caller's tensor is written at the end, which must not spoil what autograd has saved.
        is_copied = lengths and self.has_padding and tensor.is_floating_point() and not self.left
        tensor = tensor.clone() if torch.is_grad_enabled() and not is_copied else tensor
        value = split(batch, tensor, lengths, reading.batch_axis, left=self.left)
        value.is_cellwise = leaf.value is not self.arguments.input
        value.aliases.born = 0
        if tensor.dtype == torch.bool or (value.is_cellwise and self._is_mask(leaf, reading)):
            value.role = Role.MASK
        return value

    def _is_mask(self, leaf: Leaf, reading: Reading) -> bool:
        """Labels that are padded with -100 count too. Features that are padded with 0 do not."""
        if not reading.crops or not has_values(leaf.value):
            return False
        if self._is_named_mask(leaf) or not leaf.value.is_floating_point():
            return True
        low, high = leaf.value.aminmax()
        return bool(((leaf.value == low) | (leaf.value == high)).all())


def _in_order(axes: Sequence[int]) -> Crops:
    return tuple(zip(axes, itertools.count()))


def _as_sizes(batch: SequenceBatch, parts: list[Any]) -> Any:
    """A list with a number for each sequence is a list of one `Size`."""
    if type(parts[0]) in (list, tuple) and {type(part[0]) for part in parts} in ({int}, {float}):
        numbers = [part[0] for part in parts]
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
