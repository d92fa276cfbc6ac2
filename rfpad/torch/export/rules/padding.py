"""Pads, which start at each input's own end."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch.arithmetic import slicing
from rfpad.torch.export.graph import Builder, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules.registry import aten, rewrite, rule
from rfpad.torch.export.sizes.formulas import Term, at_least, varies


@rewrite(aten.constant_pad_nd)
def _constant_pad(x: Tensor, cells: Sequence[int], value: float) -> Tensor:
    """Spell it as the general pad."""
    return aten.pad.default(x, cells, "constant", float(value))  # type: ignore[no-any-return]


@rule(aten.pad)
def _pad(b: Builder, x: Value, cells: Sequence[Term], mode: str, value: Term) -> Value:
    """Pad one axis at a time."""
    if varies(value):
        raise CannotFollowError("it pads with a value that depends on the length")
    for place, (before, after) in enumerate(zip(cells[::2], cells[1::2], strict=True)):
        if (before, after) != (0, 0):
            axis = x.rank - 1 - place
            size = b.domain.extent(x.shape[axis] + before + after)
            if mode == "constant":
                x = _with_constant(b, x, axis, before, after, size, value or 0)
            else:
                x = _with_own_cells(b, x, axis, before, after, size, mode)
    return x


def _with_constant(
    b: Builder, x: Value, axis: int, before: Term, after: Term, size: Term, value: float
) -> Value:
    fill = (
        value if x.dtype.is_floating_point else bool(value) if x.dtype == torch.bool else int(value)
    )
    if varies(before):
        index = b.positions(size) - b.per_row(before)
        is_inside = b.along((index >= 0) & (index < b.per_row(x.shape[axis])), axis, x.rank)
        y = b.take(x, axis, index, size)
        y = Value(y.shape, x.dtype, rows=b.call(torch.where, is_inside, y.rows, fill))
    else:
        if varies(after) or after > 0:
            x = b.filled(x, fill, [axis])
        cells = [0, 0] * (x.rank - 1 - axis) + [before, b.capacity(after)]
        y = b.on_last_axes(
            x,
            axis,
            x.resized(axis, size),
            lambda node: b.call(functional.pad, node, cells, value=value),
        )
    return y if abs(value) < float("inf") else b.filled(y)


def _with_own_cells(
    b: Builder, x: Value, axis: int, before: Term, after: Term, size: Term, mode: str
) -> Value:
    length = x.shape[axis]
    for cells in (before, after):
        if mode != "replicate":
            b.domain.require(at_least(length - (mode == "reflect"), cells))
        if not b.domain.always(at_least(cells, 0)):
            raise CannotFollowError(f"it crops with a pad in mode {mode}")
    b.domain.require(at_least(length, 1))
    index = b.call(
        slicing.padded_cells, b.positions(size) - b.per_row(before), b.per_row(length), mode
    )
    return b.take(x, axis, index, size)
