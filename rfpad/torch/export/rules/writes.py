"""Ops that work in place become ops that return a new tensor."""

from typing import Any

import torch

from rfpad.torch.export.graph import Builder, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules import shapes, slicing
from rfpad.torch.export.rules.registry import name_of, ops
from rfpad_torch import internals

_OTHER_NAMES = {"normal_": "normal_functional", "__iand__": "__and__", "__ior__": "__or__"}


def out_of_place(op: Any) -> Any:
    """The op with the same arguments that returns its result, or None."""
    name = _OTHER_NAMES.get(name_of(op), name_of(op).removesuffix("_"))
    if name == name_of(op) or op.namespace != "aten" or not (found := ops(name)):
        return None
    if torch.Tag.inplace_view in op.tags and name != "detach":
        return None

    def signature(overload: Any) -> list[str]:
        return [str(argument.type) for argument in internals.schema(overload).arguments]

    overloads = [getattr(found[0], kind) for kind in found[0].overloads()]
    return next((overload for overload in overloads if signature(overload) == signature(op)), None)


def write_back(b: Builder, op: Any, parent: Value, view: Value, args: Any) -> Value:
    """The parent after the view that `op(parent, *args)` took of it has got new content."""
    name = name_of(op)
    if name in ("view", "reshape", "alias", "detach"):
        return shapes.reshape(b, view, parent.shape)
    if name == "permute":
        order = [parent.axis(place) for place in args[0]]
        return shapes.permute(b, view, [order.index(place) for place in range(parent.rank)])
    if name not in ("slice", "select"):
        raise CannotFollowError(f"it writes into a view that {op} made")
    axis = parent.axis(args[0])
    size = parent.shape[axis]
    if name == "select":
        start, count, step = slicing.checked_index(b, args[1], size), 1, 1
        view = shapes.reshape(b, view, slicing.resized(parent, axis, 1))
    else:
        (start, count), step = slicing.bounds(b, size, *args[1:]), args[3]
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
