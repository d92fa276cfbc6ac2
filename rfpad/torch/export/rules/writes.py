"""Ops that work in place become ops that return a new tensor."""

from collections.abc import Sequence
from typing import cast

import torch

from rfpad.torch.export.graph import AtenOp, Builder, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules import shapes, slicing
from rfpad.torch.export.rules.registry import Table, aten, name_of
from rfpad.torch.export.sizes.formulas import Term
from rfpad_torch import internals

_IRREGULAR = {
    aten.normal_: aten.normal_functional,
    aten.__iand__: aten.__and__,
    aten.__ior__: aten.__or__,
}
_inverse = Table()
"""For an op that takes a view, gives the parent after that view has got new content."""


def out_of_place(op: AtenOp) -> AtenOp | None:
    """The op with the same arguments that returns its result. torch links the two by name only."""
    name, packet = name_of(op), op.overloadpacket
    if op.namespace != "aten" or not name.endswith("_"):
        return None
    pure = _IRREGULAR.get(packet) or getattr(aten, name.removesuffix("_"), None)
    if pure is None or (torch.Tag.inplace_view in op.tags and packet is not aten.detach_):
        return None

    def signature(overload: AtenOp) -> list[str]:
        return [str(argument.type) for argument in internals.schema(overload).arguments]

    overloads = [getattr(pure, kind) for kind in pure.overloads()]
    return next((overload for overload in overloads if signature(overload) == signature(op)), None)


def write_back(b: Builder, op: AtenOp, parent: Value, view: Value, args: Sequence[Term]) -> Value:
    """The parent after the view that `op(parent, *args)` took of it has got new content."""
    if (inverse := _inverse.find(op)) is None:
        raise CannotFollowError(f"it writes into a view that {op} made")
    return cast(Value, inverse(b, parent, view, *args))


@_inverse(aten.view, aten.reshape, aten.alias, aten.detach)
def _into_reshaped(b: Builder, parent: Value, view: Value, *args: object) -> Value:
    """Reshape it back."""
    return shapes.reshape(b, view, parent.shape)


@_inverse(aten.permute)
def _into_permuted(b: Builder, parent: Value, view: Value, order: Sequence[int]) -> Value:
    """Permute it back."""
    order = [parent.axis(place) for place in order]
    return shapes.permute(b, view, [order.index(place) for place in range(parent.rank)])


@_inverse(aten.select)
def _into_selected(b: Builder, parent: Value, view: Value, axis: int, index: Term) -> Value:
    """Write it as a slice of one cell."""
    axis = parent.axis(axis)
    start = slicing.checked_index(b, index, parent.shape[axis])
    return _written(b, parent, shapes.reshape(b, view, parent.resized(axis, 1)), axis, start, 1, 1)


@_inverse(aten.slice)
def _into_slice(
    b: Builder, parent: Value, view: Value, axis: int, start: Term, end: Term, step: int
) -> Value:
    """Write it between the slice's bounds."""
    axis = parent.axis(axis)
    start, count = slicing.bounds(b, parent.shape[axis], start, end, step)
    return _written(b, parent, view, axis, start, count, step)


def _written(
    b: Builder, parent: Value, view: Value, axis: int, start: Term, count: Term, step: int
) -> Value:
    size = parent.shape[axis]
    if count == size:
        return view
    if count == 0:
        return parent
    offset = b.positions(size) - b.per_row(start)
    is_written = (offset >= 0) & (offset < b.per_row(count * step))
    if step != 1:
        is_written, offset = is_written & (offset % step == 0), offset // step
    spread = b.take(view, axis, offset, size)
    rows = b.call(torch.where, b.along(is_written, axis, parent.rank), spread.rows, parent.rows)
    return Value(parent.shape, parent.dtype, rows=rows)
