"""The value of a loss or a score over the whole batch.

An op that reduces the batch axis has two results. Each sequence's own result goes on through the
model, as it would alone. The combined result is computed only if the model returns it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.errors import is_final
from rfpad.torch.ragged.following.op import Op
from rfpad.torch.ragged.values.padding import to_user
from rfpad.torch.ragged.values.shapes import STACKED, BatchAxis, ragged_axes, size_of
from rfpad.torch.ragged.values.sizes import SIZE_TYPES
from rfpad.torch.ragged.values.tensor import Sequences


class CannotCombineError(Exception):
    """A value has no known meaning for the whole batch."""


def refusal(what: str) -> Callable[[], Any]:
    def refuse() -> Any:
        raise CannotCombineError(f"rfpad does not know how {what} combines the sequences")

    return refuse


SCALED = refusal("a sum of cells that were scaled by a value of the whole batch")
"""Marks a ragged tensor such as `error / mask.sum()`. Its sum would grow with the batch size."""


def record(op: Op, results: list[Sequences], is_cellwise: bool) -> None:
    """Give the results a way to compute their combined value, if they have one."""
    inherited = [each.combine for each in op.followed if each.combine is not None]
    if not (inherited or op.mixes_rows or op.combine):
        return
    is_dense = not any(ragged_axes(each.extents) for each in op.followed)
    is_recorded = torch.is_grad_enabled()

    @functools.cache
    def evaluate() -> list[Any]:
        with torch.set_grad_enabled(is_recorded):
            whole = op.combine() if op.combine else _on_whole_batch(op)
        return trees.tensors_in(whole)

    for place, value in enumerate(results):
        if not ragged_axes(value.extents):
            if is_dense or op.combine:
                value.combine = lambda place=place: evaluate()[place]
        elif op.combine:
            value.combine = op.combine
        elif is_cellwise:
            marks = [each.combine for each in op.followed if ragged_axes(each.extents)]
            value.combine = next((each for each in marks if each not in (None, SCALED)), SCALED)


def _on_whole_batch(op: Op) -> Any:
    def whole(value: Any) -> Any:
        if type(value) is Sequences:
            return combined(value)
        return value.combined if type(value) in SIZE_TYPES else value

    args, kwargs = op.mapped(whole)
    return op.func(*args, **kwargs)


def combined(value: Sequences) -> Tensor:
    """What the model would have for the whole batch in place of a tensor with no ragged axis."""
    if value.combine is not None:
        whole: Tensor = value.combine()
        return whole
    if value.batch_axis is not None:
        return to_user(value)[0]
    rows = value.padded(may_share=True)
    if len(rows) == 1 or (rows == rows[:1]).all():
        return rows[0]
    if value.extents:
        raise CannotCombineError("it uses a tensor that is made from the lengths")
    # A length stands for the mean length, as it does in `Size.combined`.
    return rows.to(torch.promote_types(rows.dtype, torch.get_default_dtype())).mean()


def for_whole_batch(value: Sequences) -> Tensor | None:
    """The value of a loss or a score. `None` for a tensor that has a part for each sequence."""
    count = value.batch.count
    if value.combine is None or ragged_axes(value.extents) or count == 1:
        return None
    try:
        whole: Tensor = value.combine()
    except Exception as error:
        if is_final(error):
            raise
        if value.batch_axis not in (None, STACKED):
            return None
        raise CannotCombineError(str(error)) from error
    sizes = zip(value.extents, whole.shape, strict=False)
    grown = [axis for axis, (own, size) in enumerate(sizes) if size != own]
    if len(grown) != 1 or whole.shape[grown[0]] != count * size_of(value.extents[grown[0]]):
        return whole
    if value.batch_axis in (None, STACKED):
        value.batch_axis = BatchAxis(grown[0])
    return None


def whole_or_none(value: Sequences) -> Tensor | None:
    """`for_whole_batch`, for a caller who can do with each sequence's own value."""
    try:
        return for_whole_batch(value)
    except CannotCombineError:
        return None
