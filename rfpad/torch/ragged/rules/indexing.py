"""Ops that pick cells by numbers and slices: `x[...]`, splits and assignments."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import combining, writes
from rfpad.torch.ragged.dispatch.op import (
    Count,
    Found,
    Op,
    Result,
    axis_in,
    decline,
    follow,
    number,
    numbers,
)
from rfpad.torch.ragged.dispatch.registry import rule
from rfpad.torch.ragged.rules import gathering
from rfpad.torch.ragged.rules.common import (
    along,
    extent_from,
    extents_of,
    holds_batch,
    moved,
    per_row,
    remapped,
    without,
)
from rfpad.torch.ragged.values.device import scalar_like
from rfpad.torch.ragged.values.shapes import (
    STACKED,
    BatchAxis,
    Extent,
    Shape,
    lengths_along,
    replaced,
    resized,
    size_of,
)
from rfpad.torch.ragged.values.sizes import SIZE_TYPES, derive, make_size
from rfpad.torch.ragged.values.storage import Apart, Packed, Padded
from rfpad.torch.ragged.values.tensor import Sequences

_ALL = slice(None)


def _spelt_out(index: Any, rank: int) -> list[Any]:
    """An entry for each axis, and `None` for each new one. A mask stands for several axes."""
    items = [_item(item) for item in (index if isinstance(index, tuple) else [index])]
    rest = rank - sum(map(gathering.width, items))
    dots = [place for place, item in enumerate(items) if item is ...]
    if rest < 0 or len(dots) > 1:
        decline()
    at = dots[0] if dots else len(items)
    return [*items[:at], *[_ALL] * rest, *items[at + 1 :]]


def _item(item: Any) -> Any:
    if item is None or item is ... or type(item) in (int, *SIZE_TYPES):
        return item
    if type(item) is slice:
        return slice(number(item.start), number(item.stop), number(item.step))
    if isinstance(item, list | range | np.ndarray):
        if isinstance(item, list) and not all(isinstance(cell, int) for cell in item):
            decline()
        item = follow(torch.as_tensor, item)
    if isinstance(item, Tensor) and item.dtype in (torch.int64, torch.int32, torch.bool):
        return item if extents_of(item) or item.dtype != torch.bool else decline()
    return int(item) if isinstance(item, np.integer) else decline()


def _is_whole(item: Any) -> bool:
    return type(item) is slice and item.start is None and item.stop is None and item.step is None


class _Cut:
    """What a number or a slice picks on one axis."""

    def __init__(self, x: Sequences, axis: int, item: Any) -> None:
        count, extent = x.batch.count, x.extents[axis]
        size = extent if type(extent) is int else make_size(x.batch, extent[0], extent[1])  # type: ignore[index]
        self.axis, self.is_number = axis, type(item) is not slice
        if self.is_number:
            first, self.step = derive(lambda n, i: i + n if i < 0 else i, size, item), 1
            self.extent: Extent = 1
            lengths = np.array(lengths_along(extent, count))[:, None]
            starts = per_row(first, count)
            if (((starts < 0) | (starts >= lengths)) & (lengths > 0)).any() or not lengths.any():
                decline()
        else:
            self.step = 1 if item.step is None else int(item.step)
            if self.step < 1:
                decline()

            def picked(n: int, start: Any, stop: Any) -> range:
                return range(n)[start : stop : self.step]

            bounds = size, item.start, item.stop
            first = derive(lambda *own: picked(*own).start, *bounds)
            self.extent = extent_from(derive(lambda *own: len(picked(*own)), *bounds))
            if _has_fixed_width(self.extent, item):
                self.extent = size_of(self.extent)
        self.starts = getattr(first, "values", (first,))
        self.is_shared = len(set(self.starts)) == 1

    def apply(self, op: Op, x: Sequences) -> Sequences:
        shape, size = replaced(x.extents, self.axis, self.extent), size_of(self.extent)
        if not self.is_shared or 0 in lengths_along(x.extents[self.axis], 1):
            starts = np.array(self.starts)[:, None]
            padded = remapped(x, self.axis, self.extent, lambda i, n: starts + i * self.step)
            return op.wrap(padded, shape, None)
        tensor, offset, kind = along(x, [self.axis] if type(self.extent) is int else [-1])
        picked = slice(self.starts[0], self.starts[0] + size * self.step, self.step)
        tensor = tensor[(*[_ALL] * (self.axis + offset), picked)]
        if kind is Padded:
            tensor = resized(tensor, self.axis, size)
        return op.wrap(kind(tensor), shape, None)


def _has_fixed_width(extent: Extent, item: slice) -> bool:
    """Whether a slice such as `[:3]` or `[-3:]` gives all sequences, and the batch, one size."""
    is_plain = not any(type(bound) in SIZE_TYPES for bound in (item.start, item.stop))
    if isinstance(extent, int) or set(extent.lengths) != {extent.size} or not is_plain:
        return False
    return ((item.start or 0) < 0) == (item.stop is None or item.stop < 0)


def _basic(op: Op, x: Sequences, items: Sequence[Any]) -> Found:
    """Index with numbers, slices and `None`."""
    axes = enumerate(item for item in items if item is not None)
    cuts = {axis: _Cut(x, axis, item) for axis, item in axes if not _is_whole(item)}
    dropped = [axis for axis, cut in cuts.items() if cut.is_number]
    has_no_whole = holds_batch(x, dropped) and not combining.has_whole(x)
    combine = combining.refusal("picking one row") if has_no_whole else None
    kept = iter(
        cuts[a].extent if a in cuts else e for a, e in enumerate(x.extents) if a not in dropped
    )
    result = [item for item in items if item is None or type(item) is slice]
    shape: Shape = tuple(1 if item is None else next(kept) for item in result)
    where = without(x.batch_axis, dropped)
    for place, item in enumerate(result):
        if item is None and where == STACKED and place == 0:
            where = BatchAxis(0)
        elif item is None and where is not None and where.axis >= place:
            where = moved(where, 1)

    def compute() -> Any:
        y = x
        for cut in cuts.values():
            y = cut.apply(op, y)
        if not dropped and len(shape) == len(x.extents):
            return y.held if type(y.held) is not Apart else y.padded()
        final = [0 if i is not None and type(i) is not slice else i and _ALL for i in items]
        return y.padded(may_share=True)[(_ALL, *final)]

    rows: list[Tensor] = []

    def alone(row: int) -> Tensor:
        def own(value: Any) -> Any:
            return value.values[row] if type(value) in SIZE_TYPES else value

        rows.extend(() if rows else x.rows())
        return rows[row][trees.map_arguments(own, tuple(items))]

    may_stay_packed = type(x.current()) is Packed and not dropped and len(shape) == len(x.extents)
    if may_stay_packed and all(along(x, [axis])[2] is not Padded for axis in cuts):
        return Found(op.wrap(compute(), shape, where), holds_batch(x, cuts), combine)
    return Found(op.give(shape, where, compute, alone=alone), holds_batch(x, cuts), combine)


@rule(Tensor.__getitem__, aliasing="always", cellwise=True)
def getitem(op: Op, x: Sequences, index: object) -> Found:
    """Negative numbers count from each sequence's own end."""
    items = _spelt_out(index, len(x.extents))
    items = [number(i) if isinstance(i, Tensor) and not extents_of(i) else i for i in items]
    if not any(isinstance(item, Tensor) for item in items):
        return _basic(op, x, items)
    # torch applies numbers and slices first, and then the tensors.
    simple = [
        part
        for item in items
        for part in ([_ALL] * gathering.width(item) if isinstance(item, Tensor) else [item])
    ]
    if not all(map(_is_whole, simple)):
        x = x[tuple(simple)]  # type: ignore[assignment]
    rest = [item for item in items if item is None or isinstance(item, slice | Tensor)]
    return gathering.by_tensors(op, x, [i if isinstance(i, Tensor) else None for i in rest])


def _on_axis(x: Tensor, axis: int, item: Any) -> Tensor:
    return follow(Tensor.__getitem__, x, (*[_ALL] * axis, item))  # type: ignore[no-any-return]


@rule(torch.select, composite=True)
def select(op: Op, x: Tensor, dim: int, index: Count) -> Tensor:
    """Index one axis with a number."""
    return _on_axis(x, axis_in(op.lift(x), dim), number(index))


def _axis_and_size(op: Op, x: Tensor, dim: int) -> tuple[int, Any]:
    lifted = op.lift(x)
    axis = axis_in(lifted, dim)
    return axis, lifted.sizes()[axis]


@rule(torch.narrow, composite=True)
def narrow(op: Op, x: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    """A slice that must lie inside every sequence."""
    (axis, size), length = _axis_and_size(op, x, dim), number(length)
    start = derive(lambda n, i: i + n if i < 0 else i, size, number(start))
    if min(per_row(n, op.count).min() for n in (start, length, size - start - length)) < 0:
        decline()
    return _on_axis(x, axis, slice(start, start + length))


def _pieces(x: Tensor, axis: int, cuts: Iterable[Any]) -> Result:
    bounds = itertools.pairwise([0, *cuts, None])
    return tuple(_on_axis(x, axis, slice(*pair)) for pair in bounds)


@rule(torch.split, torch.split_with_sizes, composite=True)
def split(op: Op, x: Tensor, split_sizes: Count | Sequence[Count], dim: int = 0) -> Result:
    """Slices of given widths. All sequences must get the same number of them."""
    axis, size = _axis_and_size(op, x, dim)
    if isinstance(split_sizes, list | tuple):
        widths = numbers([split_sizes])
        if not widths or per_row(size - sum(widths), op.count).any():
            decline()
    else:
        width = number(split_sizes)
        counts = set((-(-per_row(size, op.count) // per_row(width, op.count).clip(1))).flat)
        widths = [width] * int(counts.pop() or decline()) if len(counts) == 1 else decline()
    return _pieces(x, axis, itertools.accumulate(widths[:-1]))


@rule(torch.chunk, composite=True)
def chunk(op: Op, x: Tensor, chunks: Count, dim: int = 0) -> Result:
    """A split whose width follows from each sequence's length."""
    return split(op, x, -(-_axis_and_size(op, x, dim)[1] // number(chunks)), dim)


@rule(torch.tensor_split, composite=True)
def split_at(op: Op, x: Tensor, indices: Count | Sequence[Count], dim: int = 0) -> Result:
    """Slices between given cells, or a given number of slices."""
    axis, size = _axis_and_size(op, x, dim)
    if isinstance(indices, list | tuple):
        return _pieces(x, axis, numbers([indices]))
    count = int(number(indices))
    width, rest = divmod(size, count)
    return _pieces(x, axis, [width * i + derive(min, rest, i) for i in range(1, count)])


@rule(torch.unbind, composite=True)
def unbind(op: Op, x: Sequences, dim: int = 0) -> Result:
    """All sequences must have the same size on that axis."""
    axis = axis_in(x, dim)
    return tuple(_on_axis(x, axis, cell) for cell in range(x.sizes()[axis]))


@rule(torch.diff, composite=True)
def difference(
    op: Op,
    x: Sequences,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """Subtract two slices, `n` times."""
    axis, parts = axis_in(x, dim), [part for part in (prepend, x, append) if part is not None]
    y: Tensor = follow(torch.cat, parts, axis) if len(parts) > 1 else x
    for _ in range(n if n > 0 and y.dtype != torch.bool else decline()):
        y = _on_axis(y, axis, slice(1, None)) - _on_axis(y, axis, slice(None, -1))
    return y


@rule(Tensor.unfold, aliasing="maybe")
def unfold(op: Op, x: Sequences, dimension: int, size: int, step: int) -> Sequences:
    """A sequence keeps the windows that lie inside its length."""
    op.require_constant(size, step)
    axis, size, step = axis_in(x, dimension), int(size), int(step)
    extent = extent_from(derive(lambda n: max((n - size) // step + 1, 0), x.sizes()[axis]))

    def compute() -> Tensor:
        return x.padded(may_share=True).unfold(axis + 1, size, step)

    return op.give((*replaced(x.extents, axis, extent), size), x.batch_axis, compute)


@rule(writes.assign, composite=True)
def assign(op: Op, x: Sequences, index: Any, value: Any) -> Tensor:
    """With one mask as the index this is `where`, and otherwise a scatter."""
    items = _spelt_out(index, len(x.extents))
    masks = [item for item in items if not _is_whole(item)]
    is_mask = len(masks) == 1 and isinstance(masks[0], Tensor) and masks[0].dtype == torch.bool
    if is_mask and not (isinstance(value, Tensor) and value.dim() > len(items) - 1):
        after = len(items) - 1 - next(i for i, item in enumerate(items) if item is masks[0])
        if not isinstance(value, Tensor) or value.dim() <= after:
            mask = gathering.mask_for(op, x, masks[0], len(items) - 1 - after)
            value = scalar_like(x, value) if type(value) in (bool, int, float) else value
            value = follow(torch.as_tensor, value, dtype=x.dtype, device=x.device)
            return torch.where(mask[(..., *[None] * after)], value, x)
    while isinstance(value, Tensor) and extents_of(value)[:1] == (1,):
        value = value.squeeze(0)  # torch drops leading axes of size 1
    return writes.scatter(x, lambda cells: cells[index], value)  # type: ignore[arg-type, return-value]
