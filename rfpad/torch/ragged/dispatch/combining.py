"""The value of a loss or a score over the whole batch.

An op that reduces the batch axis has two results. Each sequence's own result goes on through the
model, as it would alone. The combined result is computed only if the model returns it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch.op import Found, Op, follow
from rfpad.torch.ragged.errors import is_final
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


class Scaled:
    """Marks a ragged tensor such as `error / mask.sum()`, which uses a value of the whole batch.

    A call computes it again with the combined values, for a loss that sums its cells.
    """

    def __init__(self, op: Op, place: int, *, by_size: bool) -> None:
        self._op, self._place, self._has_gradients = _frozen(op), place, torch.is_grad_enabled()
        marks = [x.combine for x in op.followed if isinstance(x.combine, Scaled)]
        self.by_size: bool = by_size or any(mark.by_size for mark in marks)
        """Whether that value is the batch size. Any other may be meant for each sequence alone."""

    def __call__(self) -> Sequences:
        def together(value: Any) -> Any:
            if type(value) is Sequences and value.combine is not None:
                return value.combine()
            return _number(value) if type(value) in SIZE_TYPES and value.together else value

        with torch.set_grad_enabled(self._has_gradients):
            args, kwargs = self._op.mapped(together)
            result: Any = trees.tensors_in(follow(self._op.func, *args, **kwargs))[self._place]
            return self._op.lift(result)


def _frozen(op: Op) -> Op:
    """The op with its operands as they are now. An in-place op may replace them later."""
    args, kwargs = op.mapped(lambda value: value.frozen() if type(value) is Sequences else value)
    return Op(op.batch, op.func, args, kwargs, trees.tensors_in((args, kwargs)), op.sizes)


def has_whole(value: Sequences) -> bool:
    """Whether the whole batch has a tensor without padding for it, as it has for `x[mask]`."""
    axes = ragged_axes(value.extents)
    return not axes or (len(axes) == 1 and value.batch_axis == BatchAxis(axes[0]))


def record(op: Op, found: Found, results: list[Sequences], *, is_cellwise: bool = False) -> None:
    """Give the results a way to compute their combined value, if they have one."""
    marks = [x.combine for x in op.followed if x.combine is not None]
    if not (marks or found.mixes_rows or found.combine):
        return
    is_scaled = any(isinstance(mark, Scaled) for mark in marks)
    is_whole = all(map(has_whole, op.followed)) and not is_scaled
    dropped = [x for x in op.followed if x.batch_axis == STACKED and x.combine]
    has_gradients, kept, combine = torch.is_grad_enabled(), _frozen(op), found.combine

    @functools.cache
    def evaluate() -> list[Any]:
        with torch.set_grad_enabled(has_gradients):
            if combine is None or (is_whole and marks):
                return trees.tensors_in(_on_whole_batch(kept))
            return trees.tensors_in(combine())

    for place, value in enumerate(results):
        if dropped and value.batch_axis not in (None, STACKED):
            continue  # as in x[0][None], the model has put the batch axis back
        if combine or (is_whole and has_whole(value)):
            value.combine = functools.partial(lambda place: evaluate()[place], place)
        elif (is_cellwise and (marks or found.scales_by_batch)) or (
            is_scaled and found.keeps_scale
        ):
            value.combine = Scaled(op, place, by_size=found.scales_by_batch)


def _number(size: Any) -> Any:
    if math.isnan(size.combined):
        raise CannotCombineError("it uses a number that has no value for the whole batch")
    return size.combined


def _on_whole_batch(op: Op) -> Any:
    def whole(value: Any) -> Any:
        if type(value) is Sequences:
            return combined(value)
        return _number(value) if type(value) in SIZE_TYPES else value

    args, kwargs = op.mapped(whole)
    return op.func(*args, **kwargs)


def combined(value: Sequences) -> Tensor:
    """What the model would have for the whole batch in place of a tensor that `has_whole`."""
    if value.combine is not None:
        whole: Tensor = value.combine()
        return combined(whole) if type(whole) is Sequences else whole
    if value.batch_axis is not None:
        is_dense = not ragged_axes(value.extents)
        return to_user(value)[0] if is_dense else torch.cat([*value.rows()], value.batch_axis.axis)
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
    has_rows = value.batch_axis is not None and bool(value.extents)
    if has_rows and isinstance(value.combine, Scaled):
        return None
    try:
        whole = combined(value)
    except Exception as error:
        if is_final(error):
            raise
        if has_rows:
            return None
        raise CannotCombineError(str(error)) from error
    if value.batch_axis == STACKED and whole.shape in (value.extents, (count, *value.extents)):
        return None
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
