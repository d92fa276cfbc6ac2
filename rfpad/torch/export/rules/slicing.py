"""Ops that cut, join or reorder cells along one axis."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from rfpad.torch.arithmetic import slicing
from rfpad.torch.export.graph import Builder, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules.elementwise import cast
from rfpad.torch.export.rules.registry import aten, rewrite, rule
from rfpad.torch.export.sizes.formulas import Term, at_least, negation, varies
from rfpad_torch import internals


def _from_front(b: Builder, index: Term, size: Term) -> Term:
    """An index that may count from the end, as one that counts from the front."""
    if b.domain.always(at_least(index, 0)):
        return index
    if b.domain.always(negation(at_least(index, 0))):
        return index + size
    # The sign depends on the length, as in x[:-extra]. The factor is 1 if it is negative, else 0.
    return index + size * b.domain.minimum(b.domain.maximum(-index, 0), 1)


def bounds(b: Builder, size: Term, start: Term, end: Term, step: Term) -> tuple[Term, Term]:
    """The first cell of a slice, and its number of cells."""
    if varies(step):
        raise CannotFollowError(f"it slices with the step {step}")
    domain = b.domain
    start = domain.maximum(_from_front(b, 0 if start is None else start, size), 0)
    end = size if end is None else domain.minimum(_from_front(b, end, size), size)
    return start, domain.extent(domain.maximum((end - start + step - 1) // step, 0))


@rule(aten.slice.Tensor)
def _slice(b: Builder, x: Value, axis: int, start: Term, end: Term, step: Term) -> Value:
    """Cut the padded batch, or gather if the rows start at different cells."""
    axis = x.axis(axis)
    start, size = bounds(b, x.shape[axis], start, end, step)
    if varies(start):
        return b.take(x, axis, b.positions(size) * step + b.per_row(start), size)
    end = start if size == 0 else start + b.capacity((size - 1) * step + 1)
    cut = (..., slice(start, end, step), *[slice(None)] * (x.rank - 1 - axis))
    return b.on_last_axes(x, axis, x.resized(axis, size), lambda node: node[cut])


def checked_index(b: Builder, index: Term, size: Term) -> Term:
    index = _from_front(b, index, size)
    b.domain.require(at_least(index, 0))
    b.domain.require(at_least(size - 1, index))
    return index


@rule(aten.select.int)
def select(b: Builder, x: Value, axis: int, index: Term) -> Value:
    """Pick one cell, which may be another for each row."""
    axis = x.axis(axis)
    if varies(index := checked_index(b, index, x.shape[axis])):
        x, index = b.take(x, axis, b.per_row(index), 1), 0
    return Value(x.shape[:axis] + x.shape[axis + 1 :], x.dtype, rows=x.rows.select(axis + 1, index))


def _cut(x: Tensor, axis: int, start: int, end: int) -> Tensor:
    return aten.slice.Tensor(x, axis, start, end)  # type: ignore[no-any-return]


@rewrite(aten.narrow.default)
def _narrow(x: Tensor, axis: int, start: int, size: int) -> Tensor:
    """Slice, within bounds that must hold."""
    start = start + x.shape[axis] if start < 0 else start
    internals.assume(start + size <= x.shape[axis])
    return _cut(x, axis, start, start + size)


@rewrite(aten.split_with_sizes, aten.unsafe_split_with_sizes)
def _split_with_sizes(x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    """Take one slice for each size."""
    internals.assume(sum(sizes) == x.shape[axis])
    return [_cut(x, axis, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]


@rewrite(aten.split.Tensor, aten.unsafe_split.Tensor)
def _split(x: Tensor, size: int, axis: int) -> list[Tensor]:
    """Take slices of one size. Their number must not depend on the length."""
    count = int((x.shape[axis] + size - 1) // size)
    return [_cut(x, axis, i * size, (i + 1) * size) for i in range(max(count, 1))]


@rewrite(aten.chunk, aten.unsafe_chunk)
def _chunk(x: Tensor, count: int, axis: int) -> list[Tensor]:
    """Take that many slices, or fewer if the cells run out."""
    size = (x.shape[axis] + count - 1) // count
    starts = [i * size for i in range(count)]
    return [_cut(x, axis, start, start + size) for start in starts if start < x.shape[axis]]


@rewrite(aten.unbind.int)
def _unbind(x: Tensor, axis: int) -> list[Tensor]:
    """Select each cell of an axis."""
    return [x.select(axis, i) for i in range(x.shape[axis])]


@rewrite(aten.stack)
def _stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Join along a new axis."""
    return torch.cat([tensor.unsqueeze(axis) for tensor in tensors], axis)


@rule(aten.cat.default)
def cat(b: Builder, pieces: Sequence[Value], axis: int) -> Value:
    """Join the padded pieces, and close the gaps between their real cells."""
    pieces = [cast(b, piece, b.dtype) for piece in pieces if piece.shape != (0,)]
    axis = pieces[0].axis(axis)
    shape = [
        sum(sizes) if place == axis else functools.reduce(b.domain.same, sizes)
        for place, sizes in enumerate(zip(*(piece.shape for piece in pieces), strict=True))
    ]
    joined = Value(shape, b.dtype, rows=b.call(torch.cat, [*map(b.all_rows, pieces)], axis + 1))
    if not any(piece.ragged([axis]) for piece in pieces[:-1]):
        return joined
    sizes = [piece.shape[axis] for piece in pieces[:-1]]
    lengths = [b.per_row(size) for size in sizes]
    index = b.call(slicing.joined_cells, b.positions(shape[axis]), lengths, b.capacities(sizes))
    return b.take(joined, axis, index, shape[axis])


@rule(aten.flip)
def flip(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """Reverse each row within its own length."""
    for axis in map(x.axis, axes if x.rank else ()):
        if varies(size := x.shape[axis]):
            x = b.take(x, axis, b.per_row(size - 1) - b.positions(size), size)
        else:
            x = Value(x.shape, x.dtype, rows=x.rows.flip(axis + 1))
    return x


@rule(aten.roll)
def _roll(b: Builder, x: Value, shifts: Sequence[Term], axes: Sequence[int]) -> Value:
    """Wrap each row around its own end."""
    if not axes:
        raise CannotFollowError("it rolls a tensor without naming an axis")
    for shift, axis in zip(shifts, map(x.axis, axes), strict=True):
        size = x.shape[axis]
        b.domain.require(at_least(size, 1))
        index = b.positions(size) - b.per_row(shift % size)
        x = b.take(x, axis, index + (index < 0) * b.per_row(size), size)
    return x


@rule(aten.unfold)
def _unfold(b: Builder, x: Value, axis: int, size: Term, step: Term) -> Value:
    """Unfold the padded batch. A row's real windows lie within its real cells."""
    if varies(size) or varies(step):
        raise CannotFollowError("it unfolds windows whose size depends on the length")
    axis = x.axis(axis)
    b.domain.require(at_least(x.shape[axis], size))
    shape = (*x.resized(axis, (x.shape[axis] - size) // step + 1), size)
    return Value(shape, x.dtype, rows=x.rows.unfold(axis + 1, size, step))
