"""Ops that move, merge, split and repeat axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rfpad.torch.ragged.dispatch.op import (
    Count,
    Found,
    Op,
    Result,
    axes_in,
    axis_in,
    constant,
    decline,
    follow,
    number,
    numbers,
)
from rfpad.torch.ragged.dispatch.registry import rule
from rfpad.torch.ragged.rules.common import (
    Positions,
    batch_axis_among,
    broadcast,
    extent_from,
    extents_of,
    filled,
    hashable,
    holds_batch,
    matched,
    moved,
    per_row,
    remapped,
    without,
)
from rfpad.torch.ragged.values.shapes import (
    STACKED,
    BatchAxis,
    Extent,
    Ragged,
    Shape,
    cell_counts,
    is_padded,
    lengths_along,
    padded_sizes,
    ragged,
    ragged_axes,
    replaced,
    resized,
    same_lengths,
    shape_alone,
    size_of,
    sizes_of,
)
from rfpad.torch.ragged.values.storage import Packed, Padded, split_for_packing
from rfpad.torch.ragged.values.tensor import Sequences


@rule(torch.transpose, torch.swapaxes, torch.swapdims, aliasing="always", cellwise=True)
@rule(torch.permute, torch.movedim, torch.moveaxis, aliasing="always", cellwise=True)
@rule(torch.t, Tensor.T, Tensor.mT, aliasing="always", cellwise=True)
def permute(op: Op, x: Sequences, *axes: object, **named_axes: object) -> Found:
    """Move the axes of the padded batch."""
    if named_axes or op.sizes or len(op.tensors) > 1:
        order = _order(len(x.extents), op.run_on)
    else:
        order = _known_order(len(x.extents), op.func, *hashable(axes))
    where = x.batch_axis
    if where is not None and where != STACKED:
        where = where._replace(axis=order.index(where.axis))
    shape, places = tuple(map(x.extents.__getitem__, order)), [axis + 1 for axis in order]
    return op.by_step(shape, where, lambda padded, *_, **__: padded.permute(0, *places))


def _order(rank: int, func: Any, *arguments: Any) -> list[int]:
    """Let torch say where the axes go, with a stand-in whose sizes name them."""
    stand_in = torch.empty((), device="cpu").expand([*range(1, rank + 1)])
    return [size - 1 for size in func(stand_in, *arguments).shape]


_known_order = functools.lru_cache(maxsize=1024, typed=True)(_order)


@rule(torch.unsqueeze, aliasing="always", cellwise=True)
def unsqueeze(op: Op, x: Sequences, dim: int) -> Found:
    """A new first axis brings back a batch axis that the model has dropped."""
    axis, where = axis_in(x, dim, extra=1), x.batch_axis
    if where == STACKED and axis == 0:
        where = BatchAxis(0)
    elif where is not None and where.axis >= axis:
        where = moved(where, 1)
    return _reshaped(op, x, (*x.extents[:axis], 1, *x.extents[axis:]), where)


@rule(torch.squeeze, aliasing="always", cellwise=True)
def squeeze(op: Op, x: Sequences, dim: int | Sequence[int] | None = None) -> Found:
    """Drop the axes that have size 1 in every sequence."""
    named = range(len(x.extents)) if dim is None or not x.extents else axes_in(x, dim)
    is_one = {axis: {n == 1 for n in lengths_along(x.extents[axis], op.count)} for axis in named}
    if {True, False} in is_one.values():
        decline()
    gone = [axis for axis in named if True in is_one[axis]]
    if dim is None and op.count > 1 and holds_batch(x, gone):
        op.batch.has_squeezed_rows = True
        gone = [axis for axis in gone if not (op.batch.keeps_rows and holds_batch(x, [axis]))]
    shape = tuple(extent for axis, extent in enumerate(x.extents) if axis not in gone)
    return _reshaped(op, x, shape, without(x.batch_axis, gone))


@rule(torch.flatten, torch.ravel, aliasing="maybe", cellwise=True)
def flatten(op: Op, x: Sequences, start_dim: int = 0, end_dim: int = -1) -> Found:
    """The merged axis is ragged if one of its parts was."""
    if not x.extents:
        return _reshaped(op, x, (1,), x.batch_axis and BatchAxis(0))
    first, last = axis_in(x, start_dim), axis_in(x, end_dim)
    merged = x.extents[first : last + 1]
    extent: Extent = math.prod(sizes_of(merged))
    if ragged_axes(merged):
        extent = ragged(cell_counts(merged, op.count), size_of(extent))
    return _reshaped_to(op, x, (*x.extents[:first], extent, *x.extents[last + 1 :]), None)


@rule(torch.unflatten, aliasing="maybe", cellwise=True)
def unflatten(op: Op, x: Sequences, dim: int, sizes: Sequence[Count]) -> Found:
    """A reshape of one axis."""
    axis, own = axis_in(x, dim), x.sizes()
    if not any(cell_counts(x.extents, op.count)):
        decline()  # with no cells, only this axis tells what -1 stands for
    return _reshape(op, x, [*own[:axis], *map(number, sizes), *own[axis + 1 :]])


@rule(Tensor.view, torch.reshape, aliasing="maybe", cellwise=True)
def reshape(
    op: Op, x: Sequences, *sizes: Count, shape: object = None, size: object = None
) -> Found:
    """Keep each sequence's cells in their order."""
    return _reshape(op, x, numbers(sizes, size if shape is None else shape))


@rule(Tensor.view_as, Tensor.reshape_as, aliasing="maybe", cellwise=True)
def reshape_as(op: Op, x: Sequences, other: Tensor) -> Found:
    """A reshape to another tensor's sizes."""
    return _reshape(op, x, list(op.lift(other).sizes()))


def _reshape(op: Op, x: Sequences, wanted: list[Any]) -> Found:
    if torch.dtype in map(type, wanted):
        decline()
    given = [None if getattr(n, "values", (n,))[0] == -1 else extent_from(n) for n in wanted]
    shape, spelt = _completed(x.extents, tuple(given), op.count), batch_axis_among(wanted)
    if None in given and type(shape[given.index(None)]) is int and ragged_axes(shape):
        is_short = math.prod(padded_sizes(shape)) < math.prod(padded_sizes(x.extents))
        op.batch.has_answered_unpadded |= is_short
    if None in given and not spelt:
        # In `view(1, -1)`, a stock batch goes into the -1, unless the 1 comes from `len(x)`.
        where = _batch_axis_after(x.extents, x.batch_axis, shape)
        op.batch.has_guessed_layout |= where is not None and where.axis != given.index(None)
    return _reshaped_to(op, x, shape, spelt)


@functools.lru_cache(maxsize=256)
def _completed(old: Shape, given: tuple[Extent | None, ...], count: int) -> Shape:
    """The new shape, in which `None` stands for -1."""
    shape = [1 if extent is None else extent for extent in given]
    total, known = cell_counts(old, count), cell_counts(shape, count)
    if None in given:
        shape[given.index(None)] = _remaining(old, shape, total, known)
    is_fit = given.count(None) < 2 and cell_counts(shape, count) == total
    return tuple(shape) if is_fit else decline()


def _remaining(
    old: Shape, new: Sequence[Extent], total: Sequence[int], known: Sequence[int]
) -> Extent:
    """The axis that -1 stands for."""
    lengths = [cells // part if part else 0 for cells, part in zip(total, known, strict=True)]
    found = {length for length, part in zip(lengths, known, strict=True) if part}
    if len(found) == 1 and len(ragged_axes(old)) <= len(ragged_axes(new)):
        return found.pop()
    return ragged(lengths, math.prod(sizes_of(old)) // max(math.prod(sizes_of(new)), 1))


def _reshaped_to(op: Op, x: Sequences, shape: Shape, spelt: BatchAxis | None) -> Found:
    where = _batch_axis_after(x.extents, x.batch_axis, shape)
    if spelt is not None and where is not None and spelt.axis != where.axis:
        where = spelt
    return _reshaped(op, x, shape, where or spelt)


@functools.lru_cache(maxsize=256)
def _batch_axis_after(old: Shape, where: BatchAxis | None, shape: Shape) -> BatchAxis | None:
    """Where the batch lands, from the number of cells in front of it."""
    if where is None or not shape:
        return where and STACKED
    before = where.outer * math.prod(sizes_of(old[: max(where.axis, 0)]))
    starts = [math.prod(sizes_of(shape[:axis])) for axis in range(len(shape))]
    for axis, start in enumerate(starts):
        if start == before and shape[axis] == 1:
            return BatchAxis(axis)
    if where == STACKED:
        return STACKED
    axis = max(axis for axis, start in enumerate(starts) if start <= max(before, 1))
    return BatchAxis(axis, max(before // max(starts[axis], 1), 1))


def _reshaped(op: Op, x: Sequences, shape: Shape, where: BatchAxis | None) -> Found:
    """The same cells in the same order, in another shape."""
    shape, keeps_places = _marked(x.extents, shape)
    is_packed, sizes = type(x.current()) is Packed, padded_sizes(shape)
    rows: list[Tensor] = []

    def alone(row: int) -> Tensor:
        rows.extend(() if rows else x.rows())
        return rows[row].reshape(shape_alone(shape, row))

    def step(padded: Tensor, *args: object, **kwargs: object) -> Tensor:
        return padded.reshape(padded.shape[0], *sizes)

    def repacked() -> Padded | Packed:
        outer, inner = split_for_packing(shape)
        cells = x.packed().reshape(sum(cell_counts(outer, op.count)), *inner)
        return Packed(cells) if outer else Padded(cells)

    if is_packed:
        return Found(op.wrap(repacked(), shape, where))
    if keeps_places:
        return op.by_step(shape, where, step, alone=alone)
    return Found(op.give(shape, where, repacked, alone=alone))


@functools.lru_cache(maxsize=256)
def _marked(old: Shape, shape: Shape) -> tuple[Shape, bool]:
    """The new shape with its merged axes marked, and whether the cells keep their places."""
    keeps_places = _outline(old) == _outline(shape)
    if not keeps_places or any(getattr(extent, "is_merged", False) for extent in old):
        shape = tuple(e._replace(is_merged=True) if isinstance(e, Ragged) else e for e in shape)
    return shape, keeps_places


def _outline(shape: Shape) -> list[Any]:
    """Two shapes with one outline have their real cells at the same places of the padded batch."""
    outline: list[Any] = [1]
    for extent in shape:
        if is_padded(extent):
            assert isinstance(extent, Ragged)
            outline.append((extent.lengths, extent.size))
        elif isinstance(outline[-1], int):
            outline[-1] *= size_of(extent)
        else:
            (lengths, size), times = outline[-1], size_of(extent)
            outline[-1] = tuple(length * times for length in lengths), size * times
    return outline


@rule(Tensor.expand_as, aliasing="maybe", cellwise=True)
def expand_as(op: Op, x: Sequences, other: Tensor) -> Sequences:
    """Expand to another tensor's sizes."""
    return expand(op, x, *op.lift(other).sizes())


@rule(Tensor.expand, torch.broadcast_to, aliasing="maybe", cellwise=True)
def expand(op: Op, x: Sequences, *sizes: Count, size: object = None) -> Sequences:
    """An axis of size 1 may become a ragged one."""
    wanted = numbers(sizes, size)
    new = len(wanted) - len(x.extents)
    own = (*[1] * new, *x.extents)
    shape = tuple(
        old if type(n) is int and n == -1 else extent_from(n)
        for old, n in zip(own, wanted, strict=True)
    )

    def compute() -> Tensor:
        padded = x.padded(may_share=True)[(slice(None), *[None] * new)]
        for axis, (old, extent) in enumerate(zip(own, shape, strict=True)):
            if same_lengths(old, extent) and old != 1:
                padded = resized(padded, axis, size_of(extent))
            elif old != 1:
                decline()
        return padded.expand(len(padded), *sizes_of(shape))

    where = batch_axis_among(wanted) or moved(x.batch_axis, new)
    return op.give(shape, where, compute)


@rule(torch.broadcast_tensors, composite=True)
def broadcast_tensors(op: Op, *tensors: Tensor) -> Result:
    """Expand each tensor to the shape that they share."""
    operands, shape, where, _ = broadcast(op, tensors)
    sizes = Sequences.make(op.batch, op.followed[0].held, shape, where).sizes()
    return tuple(follow(Tensor.expand, operand, sizes) for operand in operands)


@rule(torch.meshgrid, composite=True)
def meshgrid(op: Op, *tensors: object, indexing: str | None = None) -> Result:
    """Expand each vector along the others' axes."""
    vectors = op.tensors
    if indexing not in ("ij", None) or any(vector.dim() != 1 for vector in vectors):
        decline()
    sizes = [vector.shape[0] for vector in vectors]
    columns = [vector[(..., *[None] * (len(sizes) - i - 1))] for i, vector in enumerate(vectors)]
    return tuple(follow(Tensor.expand, column, sizes) for column in columns)


@rule(torch.tile, cellwise=True)
def tile(op: Op, x: Sequences, *counts: Count, dims: object = None) -> Sequences:
    """A `repeat` that may leave out the first axes."""
    times = numbers(counts, dims)
    return repeat(op, x, *[1] * (len(x.extents) - len(times)), *times)


@rule(Tensor.repeat, cellwise=True)
def repeat(op: Op, x: Sequences, *counts: Count, repeats: object = None) -> Sequences:
    """Along a ragged axis, each sequence starts again at its own end."""
    times = numbers(counts, repeats)
    new = len(times) - len(x.extents)
    x = x[(None,) * new] if new else x  # type: ignore[assignment]
    shape = tuple(extent_from(a * b) for a, b in zip(x.sizes(), times, strict=True))

    def compute() -> Tensor:
        y = x
        for axis, (old, extent) in enumerate(zip(x.extents, shape, strict=True)):
            if old == extent:
                continue
            if type(old) is int and type(times[axis]) is int:
                padded = y.padded(may_share=True).tile(times[axis], *[1] * (len(shape) - axis - 1))
            else:
                padded = remapped(y, axis, extent, lambda i, n: i % n.clip(1))
            y = op.wrap(padded, replaced(y.extents, axis, extent), None)
        return y.padded(may_share=True)

    where = x.batch_axis or batch_axis_among(times)
    if x.batch_axis is not None and x.batch_axis != STACKED:
        outer = getattr(times[x.batch_axis.axis], "values", [times[x.batch_axis.axis]])[0]
        where = x.batch_axis._replace(outer=x.batch_axis.outer * max(outer, 1))
    return op.give(shape, where, compute)


@rule(torch.repeat_interleave, cellwise=True)
def repeat_interleave(
    op: Op, x: Sequences, repeats: Tensor | Count, dim: int, output_size: Count | None = None
) -> Sequences:
    """Repeat all cells equally often, or each as often as a tensor says."""
    axis = axis_in(x, dim)
    if isinstance(repeats, Tensor) and extents_of(repeats) not in ((), (1,)):
        return _repeat_cells(op, x, axis, op.lift(matched(op, repeats, 0, x.extents[axis])))
    times = constant(number(repeats))
    extent = extent_from(x.sizes()[axis] * times)

    def compute() -> Tensor:
        return x.padded(may_share=True).repeat_interleave(times, axis + 1)

    return op.give(replaced(x.extents, axis, extent), x.batch_axis, compute)


def _repeat_cells(op: Op, x: Sequences, axis: int, repeats: Sequences) -> Sequences:
    """Each cell as often as the data says, as for the durations in speech synthesis."""
    counts = np.array(filled(repeats.padded(), repeats.extents, 0).tolist(), np.int64)
    extent = ragged(counts.sum(1).tolist(), is_merged=True)
    cells = np.zeros((op.count, extent.size), np.int64)
    for row, own in enumerate(counts):
        cells[row, : own.sum()] = np.repeat(np.arange(len(own)), own)
    shape = replaced(x.extents, axis, extent)
    return op.give(shape, x.batch_axis, lambda: remapped(x, axis, extent, lambda i, n: cells))


@rule(torch.flip)
def flip(op: Op, x: Sequences, *axes: int, dims: object = None) -> Found:
    """Reverse each sequence's real cells."""
    return _reordered(op, x, dict.fromkeys(axes_in(x, numbers(axes, dims)), lambda i, n: n - 1 - i))


@rule(torch.roll)
def roll(op: Op, x: Sequences, shifts: Count | Sequence[Count], dims: int | Sequence[int]) -> Found:
    """Wrap around at each sequence's own end."""

    def shifted(shift: Count) -> Positions:
        by = per_row(shift, op.count)
        return lambda i, n: (i - by) % n.clip(1)

    pairs = zip(axes_in(x, dims), numbers([shifts]), strict=True)
    return _reordered(op, x, {axis: shifted(shift) for axis, shift in pairs})


def _reordered(op: Op, x: Sequences, orders: dict[int, Positions]) -> Found:
    def compute() -> Tensor:
        y = x
        for axis, positions in orders.items() or decline():
            y = op.wrap(remapped(y, axis, y.extents[axis], positions), x.extents, None)
        return y.padded(may_share=True)

    return Found(op.give(x.extents, x.batch_axis, compute), mixes_rows=holds_batch(x, orders))


@rule(torch.view_as_real, aliasing="maybe", cellwise=True)
def view_as_real(op: Op, x: Sequences) -> Sequences:
    """The result has a new last axis of size 2."""
    return op.give((*x.extents, 2), x.batch_axis, lambda: op.call(x.padded(may_share=True)))


@rule(torch.view_as_complex, aliasing="maybe", cellwise=True)
def view_as_complex(op: Op, x: Sequences) -> Sequences:
    """The result loses the last axis."""
    return op.wrap(op.call(x.padded(may_share=True).contiguous()), x.extents[:-1], x.batch_axis)


@rule(torch.tril, torch.triu)
def triangle(op: Op, x: Sequences, diagonal: int = 0) -> Found:
    """The diagonal starts at the first cell, so padding does not move it."""
    if len(x.extents) < 2:
        decline()
    y = op.give(x.extents, x.batch_axis, lambda: op.run_on(x.padded(may_share=True)))
    return Found(y, mixes_rows=holds_batch(x, range(len(x.extents))[-2:]))
