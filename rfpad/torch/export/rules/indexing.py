"""Ops that pick cells by a tensor of indices."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from rfpad.torch.arithmetic import slicing
from rfpad.torch.export.graph import Builder, Node, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules.elementwise import broadcast_shape, with_rank
from rfpad.torch.export.rules.registry import aten, example, rewrite, rule
from rfpad.torch.export.rules.shapes import permute
from rfpad.torch.export.sizes.formulas import Term, at_least, varies


def _within(b: Builder, index: Value, size: Term) -> Node:
    """The rows of an index into an axis of this size, with 0 for their own padding."""
    rows = b.filled(index).rows
    if not varies(size):
        return rows
    b.domain.require(at_least(size, 1))
    return b.call(slicing.own_index, rows, b.per_row(size, index.rank), b.capacity(size))


@rule(aten.embedding)
def _embedding(
    b: Builder, table: Value, index: Value, padding: int, by_count: bool, sparse: bool
) -> Value:
    """Look up a table that all inputs share."""
    if by_count:
        raise CannotFollowError("it scales an embedding's gradient by counts in the batch")
    rows = b.call(b.op, b.weight(table), b.filled(index).rows, padding, False, sparse)
    return Value((*index.shape, table.shape[1]), table.dtype, rows=rows)


@example(aten.index.Tensor)
def _index_example(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """Refuse a mask before torch fails on it."""
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        raise CannotFollowError("it indexes with a mask, so a size depends on the data")
    return cast(Tensor, aten.index.Tensor(x, indices))


@rule(aten.index.Tensor)
def _index(b: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    """Index each row by its own indices."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes, picked = list(given), broadcast_shape(b, [index.shape for index in given.values()])
    others = [axis for axis in range(x.rank) if axis not in given]
    rank = len(picked)
    nodes = [_within(b, with_rank(index, rank), x.shape[axis]) for axis, index in given.items()]
    if x.shared is None:
        nodes.insert(0, b.call(torch.arange, b.batch, device=b.device).reshape(-1, *[1] * rank))
        source = b.all_rows(permute(b, x, axes + others))
    else:
        source = x.shared.permute(axes + others)
    shape = (*picked, *(x.shape[axis] for axis in others))
    y = Value(shape, x.dtype, rows=b.call(aten.index.Tensor, source, nodes))
    # As in NumPy, indices that stand side by side leave their axes in that place.
    front = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return permute(b, y, [*range(rank, rank + front), *range(rank), *range(rank + front, y.rank)])


@rewrite(aten.index_select.default)
def _index_select(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Index one axis."""
    return cast(Tensor, aten.index.Tensor(x, [*[None] * (axis % x.dim()), index.reshape(-1)]))


@rule(aten.gather.default)
def _gather(b: Builder, x: Value, axis: int, index: Value, **kwargs: object) -> Value:
    """Gather within each row's real cells."""
    axis = x.axis(axis)
    for other in set(range(x.rank)) - {axis}:
        b.domain.require(at_least(x.shape[other], index.shape[other]))
    rows = _within(b, index, x.shape[axis]).expand(b.batch, *[-1] * x.rank)
    return Value(index.shape, x.dtype, rows=b.all_rows(x).gather(axis + 1, rows))


@rewrite(aten.one_hot)
def _one_hot(index: Tensor, classes: int) -> Tensor:
    """Look up rows of the identity."""
    if classes < 0:
        raise CannotFollowError("it takes the number of classes from the data")
    return torch.eye(classes, dtype=torch.int64, device=index.device)[index]


@rewrite(aten.index_put)
def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool
) -> Tensor:
    """Spell `x[mask] = value` as a choice."""
    mask = indices[-1]
    is_masked = (
        mask is not None and mask.dtype == torch.bool and all(i is None for i in indices[:-1])
    )
    if (
        mask is None
        or not is_masked
        or accumulate
        or value.dim() > x.dim() - mask.dim() - len(indices) + 1
    ):
        raise CannotFollowError("it assigns through indices. rfpad follows only x[mask] = value")
    behind = x.dim() - mask.dim() - len(indices) + 1
    return torch.where(mask[(..., *[None] * behind)], value.to(x.dtype), x)
