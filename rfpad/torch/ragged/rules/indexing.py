"""Ops that pick cells by numbers and slices: `x[...]`, splits and assignments."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import combining, writes
from rfpad.torch.ragged.dispatch.op import REQUIRED, Op, axis_in, decline, follow, number
from rfpad.torch.ragged.dispatch.registry import RULES, Rule, rule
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
    items = [_item(each) for each in (index if isinstance(index, tuple) else [index])]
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
        if isinstance(item, list) and not all(isinstance(each, int) for each in item):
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
    is_plain = not any(type(each) in SIZE_TYPES for each in (item.start, item.stop))
    if isinstance(extent, int) or set(extent.lengths) != {extent.size} or not is_plain:
        return False
    return ((item.start or 0) < 0) == (item.stop is None or item.stop < 0)


def _basic(op: Op, x: Sequences, items: Sequence[Any]) -> Any:
    """Index with numbers, slices and `None`."""
    axes = enumerate(each for each in items if each is not None)
    cuts = {axis: _Cut(x, axis, item) for axis, item in axes if not _is_whole(item)}
    op.mixes_rows = holds_batch(x, [axis for axis, cut in cuts.items() if not cut.is_number])
    dropped = [axis for axis, cut in cuts.items() if cut.is_number]
    if holds_batch(x, dropped):
        op.mixes_rows = True
        op.combine = None if combining.has_whole(x) else combining.refusal("picking one row")
    kept = iter(
        cuts[a].extent if a in cuts else e for a, e in enumerate(x.extents) if a not in dropped
    )
    result = [each for each in items if each is None or type(each) is slice]
    shape: Shape = tuple(1 if each is None else next(kept) for each in result)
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
        return op.wrap(compute(), shape, where)
    return op.give(shape, where, compute, alone=alone)


@rule("T.__getitem__", aliasing="always", cellwise=True)
def getitem(op: Op) -> Any:
    x, index = op.x, op.args[1]
    items = _spelt_out(index, len(x.extents))
    items = [number(i) if isinstance(i, Tensor) and not extents_of(i) else i for i in items]
    if not any(isinstance(each, Tensor) for each in items):
        return _basic(op, x, items)
    op.is_view = False
    # torch applies numbers and slices first, and then the tensors.
    simple = [
        each
        for item in items
        for each in ([_ALL] * gathering.width(item) if isinstance(item, Tensor) else [item])
    ]
    if not all(map(_is_whole, simple)):
        x = x[tuple(simple)]  # type: ignore[assignment]
    rest = [each for each in items if each is None or isinstance(each, slice | Tensor)]
    return gathering.by_tensors(op, x, [i if isinstance(i, Tensor) else None for i in rest])


def _on_axis(x: Tensor, axis: int, item: Any) -> Any:
    return follow(Tensor.__getitem__, x, (*[_ALL] * axis, item))


@rule("select", composite=True)
def select(op: Op) -> Any:
    dim, index = op.parse(dim=REQUIRED, index=REQUIRED)
    return _on_axis(op.args[0], axis_in(op.x, dim), number(index))


@rule("narrow", composite=True)
def narrow(op: Op) -> Any:
    dim, start, length = op.parse(dim=REQUIRED, start=REQUIRED, length=REQUIRED)
    axis, length = axis_in(op.x, dim), number(length)
    size = op.x.sizes()[axis]
    start = derive(lambda n, i: i + n if i < 0 else i, size, number(start))
    bounds = [per_row(each, op.count) for each in (start, length, size - start - length)]
    if min(each.min() for each in bounds) < 0:
        decline()
    return _on_axis(op.args[0], axis, slice(start, start + length))


@rule("split split_with_sizes chunk", composite=True)
def split(op: Op) -> Any:
    names = {"split": "split_size", "split_with_sizes": "split_sizes", "chunk": "chunks"}
    given, dim = op.parse(**{names[op.name]: REQUIRED, "dim": 0})
    axis = axis_in(op.x, dim)
    size = op.x.sizes()[axis]
    if isinstance(given, list | tuple):
        widths = [number(each) for each in given]
        if per_row(size - sum(widths), op.count).any():
            decline()
    else:
        width = -(-size // number(given)) if op.name == "chunk" else number(given)
        counts = set((-(-per_row(size, op.count) // per_row(width, op.count).clip(1))).flat)
        widths = [width] * int(counts.pop() or decline()) if len(counts) == 1 else decline()
    starts = [sum(widths[:piece]) for piece in range(len(widths) + 1)]
    ends = [*starts[1:-1], None]
    return tuple(
        _on_axis(op.args[0], axis, slice(*each)) for each in zip(starts, ends, strict=False)
    )


@rule("tensor_split", composite=True)
def split_at(op: Op) -> Any:
    given, dim = op.parse(indices=REQUIRED, dim=0)
    axis = axis_in(op.x, dim)
    if isinstance(given, list | tuple):
        cuts = [number(each) for each in given]
    else:
        count = int(number(given))
        width, rest = divmod(op.x.sizes()[axis], count)
        cuts = [width * piece + derive(min, rest, piece) for piece in range(1, count)]
    pairs = itertools.pairwise([None, *cuts, None])
    return tuple(_on_axis(op.args[0], axis, slice(*each)) for each in pairs)


@rule("unbind", composite=True)
def unbind(op: Op) -> Any:
    axis = axis_in(op.x, *op.parse(dim=0))
    return tuple(_on_axis(op.args[0], axis, cell) for cell in range(op.x.sizes()[axis]))


@rule("diff", composite=True)
def difference(op: Op) -> Any:
    x = op.x
    n, dim, first, last = op.parse(n=1, dim=-1, prepend=None, append=None)
    axis = axis_in(x, dim)
    if first is not None or last is not None:
        x = follow(torch.cat, [each for each in (first, x, last) if each is not None], axis)
    for _ in range(n if n > 0 and x.dtype != torch.bool else decline()):
        x = _on_axis(x, axis, slice(1, None)) - _on_axis(x, axis, slice(None, -1))
    return x


@rule("T.unfold", aliasing="maybe")
def unfold(op: Op) -> Any:
    x = op.x
    dim, size, step = op.parse(dimension=REQUIRED, size=REQUIRED, step=REQUIRED)
    op.require_constant(size, step)
    axis, size, step = axis_in(x, dim), int(size), int(step)
    extent = extent_from(derive(lambda n: max((n - size) // step + 1, 0), x.sizes()[axis]))

    def compute() -> Tensor:
        return x.padded(may_share=True).unfold(axis + 1, size, step)

    return op.give((*replaced(x.extents, axis, extent), size), x.batch_axis, compute)


def _assign(op: Op) -> Any:
    x, (_, index, value) = op.x, op.args
    items = _spelt_out(index, len(x.extents))
    masks = [each for each in items if not _is_whole(each)]
    is_mask = len(masks) == 1 and isinstance(masks[0], Tensor) and masks[0].dtype == torch.bool
    if is_mask and not (isinstance(value, Tensor) and value.dim() > len(items) - 1):
        after = len(items) - 1 - next(i for i, each in enumerate(items) if each is masks[0])
        if not isinstance(value, Tensor) or value.dim() <= after:
            mask = gathering.mask_for(op, x, masks[0], len(items) - 1 - after)
            value = scalar_like(x, value) if type(value) in (bool, int, float) else value
            value = follow(torch.as_tensor, value, dtype=x.dtype, device=x.device)
            return torch.where(mask[(..., *[None] * after)], value, x)
    while isinstance(value, Tensor) and extents_of(value)[:1] == (1,):
        value = value.squeeze(0)  # torch drops leading axes of size 1
    return writes.scatter(x, lambda cells: cells[index], value)  # type: ignore[arg-type, return-value]


RULES[writes.assign] = Rule(_assign, "__setitem__", "never", is_cellwise=False, is_composite=True)
