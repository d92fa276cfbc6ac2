"""Sums, means, extremes, norms and softmax, over real cells."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch.arithmetic import reductions
from rfpad.torch.arithmetic.reductions import Reduction
from rfpad.torch.ragged.dispatch import combining
from rfpad.torch.ragged.dispatch.op import (
    Found,
    Op,
    Result,
    axes_in,
    axis_in,
    constant,
    decline,
    needs_gradient,
)
from rfpad.torch.ragged.dispatch.registry import family, name_of, rule
from rfpad.torch.ragged.rules.common import (
    along,
    cleaned,
    features,
    filled,
    holds_batch,
    without,
)
from rfpad.torch.ragged.rules.elementwise import extreme_of_two
from rfpad.torch.ragged.values.shapes import (
    STACKED,
    has_padding,
    ragged_axes,
    real_cells,
    replaced,
)
from rfpad.torch.ragged.values.storage import Packed, Padded
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad_torch import internals

Axes = int | Sequence[int] | None
DType = torch.dtype | None


def _axes(x: Sequences, dim: Axes) -> list[int]:
    is_all = dim is None or (isinstance(dim, Sequence) and not dim) or not x.extents
    return list(range(len(x.extents))) if is_all else sorted(axes_in(x, dim))


def _reduce(
    op: Op, reduce: Reduction, x: Sequences, dim: Axes, keep: bool, **options: object
) -> Found:
    """Reduce each sequence, and find out what the same call would mean for the whole batch."""
    axes = _axes(x, dim)
    shape = tuple(1 if a in axes else e for a, e in enumerate(x.extents) if keep or a not in axes)
    where = x.batch_axis if keep else without(x.batch_axis, axes)
    is_sum, mark = reduce is reductions.total, x.combine
    keeps_scale = isinstance(mark, combining.Scaled) and (is_sum or mark.by_size)
    mixes_rows = False
    combine: Callable[[], Any] | None = None
    if holds_batch(x, axes) or (x.batch_axis == STACKED and len(axes) == len(x.extents)):
        if not ragged_axes(shape):
            where, mixes_rows = None, True
            if keeps_scale and mark is not None:
                combine = functools.partial(_of_combined, op, mark)
            elif ragged_axes(x.extents):
                combine = functools.partial(_over_all_cells, op, x.frozen(), axes)
        elif reduce is not reductions.mean:
            combine = combining.refusal(f"{name_of(op.func)}() over the batch but not over time")

    def compute() -> Any:
        tensor, offset, kind = along(x, axes)
        places = [axis + offset for axis in axes]
        if not axes:
            tensor, places = tensor[..., None], [1]
        is_padded = kind is Padded
        real = real_cells(x.extents, x.device, axes) if is_padded else None
        if is_padded and needs_gradient(x) and has_padding(shape):
            everywhere = real_cells(x.extents, x.device)
            assert everywhere is not None
            tensor = torch.where(everywhere, tensor, tensor.detach())
        tensor = tensor if real is None else tensor.expand(op.count, *tensor.shape[1:])
        result = reduce(tensor, real, places, **options)

        def finished(y: Tensor) -> Any:
            y = y if keep and axes else y.squeeze(places)
            return kind(cleaned(op, y, shape) if is_padded and not is_sum else y)

        if isinstance(result, Tensor):
            return finished(result)
        return type(result)([finished(y) for y in result])

    return Found(op.give_any(shape, where, compute), mixes_rows, combine, keeps_scale=keeps_scale)


def _of_combined(op: Op, scaled: Callable[[], Any]) -> Any:
    return combining.combined(op.run_on(scaled()))


def _over_all_cells(op: Op, x: Sequences, axes: list[int]) -> Any:
    """The reduction of all sequences' real cells, laid end to end on the first of its axes."""
    if x.combine is not None and not isinstance(x.combine, combining.Scaled):
        x.combine()  # this raises if the model has mixed the sequences in an unknown way
    front = list(range(len(axes)))
    cells = torch.cat([row.movedim(axes, front).flatten(0, len(axes) - 1) for row in x.rows()])
    return op.run_on(cells[(slice(None), *[None] * (len(axes) - 1))].movedim(front, axes))


@family(
    {torch.sum: reductions.total, torch.nansum: reductions.nansum, torch.prod: reductions.product}
    | {torch.amax: reductions.maximum, torch.amin: reductions.minimum}
)
def with_neutral_padding(
    op: Op,
    reduce: Reduction,
    x: Sequences,
    dim: Axes = None,
    keepdim: bool = False,
    dtype: DType = None,
) -> Found:
    """Padding counts as a value without effect."""
    return _reduce(op, reduce, x, dim, keepdim, **({} if dtype is None else {"dtype": dtype}))


@family({torch.any: reductions.any_true, torch.all: reductions.all_true})
def truth(
    op: Op, reduce: Reduction, x: Sequences, dim: Axes = None, keepdim: bool = False
) -> Found:
    """Only for these ops, an empty list does not mean all axes."""
    return decline() if dim in ((), []) else _reduce(op, reduce, x, dim, keepdim)


@family(
    {
        torch.max: (reductions.maximum, reductions.maximum_and_index),
        torch.min: (reductions.minimum, reductions.minimum_and_index),
    }
)
def extreme(
    op: Op,
    forms: tuple[Reduction, Reduction],
    x: Sequences,
    dim: int | Tensor | None = None,
    keepdim: bool = False,
    other: Tensor | None = None,
) -> Found | Sequences:
    """With an axis, it gives indices too. With a second tensor, it works cell by cell."""
    if isinstance(dim, Tensor) or other is not None:
        return extreme_of_two(op)
    return _reduce(op, forms[dim is not None], x, dim, keepdim)


@family({torch.argmax: reductions.argmax, torch.argmin: reductions.argmin})
def index_of_extreme(
    op: Op, reduce: Reduction, x: Sequences, dim: int | None = None, keepdim: bool = False
) -> Found:
    """An index into several flattened axes would count their padding."""
    if dim is None and len(x.extents) != 1:
        decline()
    return _reduce(op, reduce, x, dim, keepdim)


@rule(torch.count_nonzero)
def count_nonzero(op: Op, x: Sequences, dim: Axes = None) -> Found:
    """Sum a comparison."""
    return _reduce(op, lambda cells, *rest: reductions.total(cells != 0, *rest), x, dim, False)


@rule(torch.logsumexp)
def logsumexp(op: Op, x: Sequences, dim: Axes = None, keepdim: bool = False) -> Found:
    """Only floats have a value that adds nothing to the sum."""
    if not x.dtype.is_floating_point:
        decline()
    return _reduce(op, reductions.logsumexp, x, dim, keepdim)


@rule(torch.mean)
def mean(
    op: Op, x: Sequences, dim: Axes = None, keepdim: bool = False, dtype: DType = None
) -> Found:
    """Divide by each sequence's own number of cells."""
    result = dtype or x.dtype
    if not (result.is_floating_point or result.is_complex):
        decline()
    return _reduce(op, reductions.mean, x, dim, keepdim, dtype=dtype)


@family(
    {
        torch.var: reductions.var,
        torch.std: reductions.std,
        torch.var_mean: reductions.var_mean,
        torch.std_mean: reductions.std_mean,
    }
)
def spread(
    op: Op,
    reduce: Reduction,
    x: Sequences,
    dim: Axes = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    correction: float | None = None,
) -> Found:
    """Take the variance of the real cells. In an old form, `unbiased` stands in place of `dim`."""
    if x.dtype == torch.complex32:
        decline()  # torch cannot sum it
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = int(unbiased is None or unbiased) if correction is None else constant(correction)
    return _reduce(op, reduce, x, dim, keepdim, correction=correction)


@family({torch.linalg.vector_norm: False, torch.norm: False, torch.linalg.norm: True})
def norm(
    op: Op,
    knows_matrices: bool,
    x: Sequences,
    ord: float | str | None = None,
    dim: Axes = None,
    keepdim: bool = False,
    dtype: DType = None,
    p: float | str | None = None,
) -> Found:
    """Zeros add nothing to a vector norm whose order, `ord` or `p`, is not negative."""
    order = constant(p if ord is None else ord)
    if order in (None, "fro"):
        order = 2
    elif knows_matrices and len(_axes(x, dim)) != 1:
        decline()
    if isinstance(order, str) or (order < 0 and has_padding([x.extents[a] for a in _axes(x, dim)])):
        decline()
    return _reduce(op, reductions.vector_norm, x, dim, keepdim, order=order, dtype=dtype)


@family(
    {
        torch.median: reductions.for_many_axes(torch.median),
        torch.nanmedian: reductions.for_many_axes(torch.nanmedian),
        torch.nanmean: torch.nanmean,
    }
)
def without_neutral_value(
    op: Op, native: Callable[..., Any], x: Sequences, dim: Axes = None, keepdim: bool = False
) -> Found:
    """Reduce axes that have no padding."""

    def reduce(cells: Tensor, real: Tensor | None, axes: list[int]) -> Any:
        if real is not None or not cells.numel():
            decline()
        result = native(cells, axes, keepdim=True)
        if dim is not None or not isinstance(result, tuple):
            return result
        # Without an axis, ties share the gradient. This form would give it to one of them.
        return decline() if needs_gradient(cells) else result[0]

    return _reduce(op, reduce, x, dim, keepdim)


@family(
    dict.fromkeys([torch.softmax, functional.softmax, torch.special.softmax], False)
    | dict.fromkeys([torch.log_softmax, functional.log_softmax, torch.special.log_softmax], True)
)
def softmax(
    op: Op, log: bool, x: Sequences, dim: int, dtype: DType = None, _stacklevel: int = 3
) -> Found:
    """Padding gets no share. Elsewhere, an old layer must see it as the stock model leaves it."""
    axis, shape = axis_in(x, dim), x.extents
    is_masked = has_padding([shape[axis]]) or not op.batch.keeps_padding

    def step(padded: Tensor, *_: object, **__: object) -> Tensor:
        real = real_cells(shape, padded.device) if is_masked else None
        return reductions.softmax(padded, real, axis + 1, dtype, log)

    cells, offset, kind = along(x, [axis]) if type(x.current()) is Packed else (x, 1, Padded)
    if kind is Packed:
        y = Packed(reductions.softmax(cells, None, axis + offset, dtype, log))
        return Found(op.wrap(y, shape, x.batch_axis), mixes_rows=holds_batch(x, [axis]))
    return op.by_step(shape, x.batch_axis, step)._replace(mixes_rows=holds_batch(x, [axis]))


@rule(functional.softmin, composite=True)
def softmin(op: Op, x: Sequences, dim: int, dtype: DType = None, _stacklevel: int = 3) -> Tensor:
    """The softmax of the negated cells."""
    return (-x).softmax(axis_in(x, dim), dtype=dtype)


@family(
    {torch.cumsum: None}
    | dict.fromkeys([torch.cumprod, torch.cummax, torch.cummin, torch.logcumsumexp], 1)
)
def running(op: Op, fill: int | None, x: Sequences, dim: int, dtype: DType = None) -> Found:
    """Padding comes last, so it reaches no real cell. The fill keeps it finite."""
    axis, options = axis_in(x, dim), {} if dtype is None else {"dtype": dtype}

    def compute() -> Any:
        padded = x.padded(may_share=True)
        padded = padded if fill is None else filled(padded, x.extents, fill)
        return op.func(padded, axis + 1, **options)

    return Found(op.give_any(x.extents, x.batch_axis, compute), mixes_rows=holds_batch(x, [axis]))


@rule(torch.sort, torch.argsort)
def sort(
    op: Op, x: Sequences, dim: int = -1, descending: bool = False, stable: bool = False
) -> Found:
    """Sort along an axis that has no padding."""
    return _ranked(op, x, dim, descending=descending, stable=stable)


@rule(torch.topk)
def topk(
    op: Op, x: Sequences, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Found:
    """Rank along an axis that has no padding."""
    return _ranked(op, x, dim, k=constant(k), largest=largest, sorted=sorted)


def _ranked(op: Op, x: Sequences, dim: int, **options: int) -> Found:
    axis = axis_in(x, dim)
    if has_padding([x.extents[axis]]):
        decline()
    shape = replaced(x.extents, axis, options.get("k", x.extents[axis]))
    y = op.give_any(shape, x.batch_axis, lambda: op.func(x.padded(), dim=axis + 1, **options))
    return Found(y, mixes_rows=holds_batch(x, [axis]))


@rule(functional.glu)
def glu(op: Op, x: Sequences, dim: int = -1) -> Sequences:
    """Gate along an axis that has no padding."""
    axis = axis_in(x, dim)
    shape = replaced(x.extents, axis, features(op, x, axis) // 2)

    def compute() -> Any:
        tensor, offset, kind = along(x, [axis])
        return kind(op.func(tensor, axis + offset))

    return op.give(shape, x.batch_axis, compute)


@family({internals.IS_ALL_TRUE: Tensor.all, internals.IS_ANY_TRUE: Tensor.any}, composite=True)
def checked_truth(op: Op, reduce: Callable[[Tensor], Tensor], x: Sequences) -> Tensor:
    """torch's own Python code checks its arguments with these."""
    return reduce(x)


@rule(torch.aminmax, composite=True)
def both_extremes(op: Op, x: Sequences, dim: int | None = None, keepdim: bool = False) -> Result:
    """Take each extreme by itself."""
    axes = () if dim is None else dim
    return torch.return_types.aminmax((x.amin(axes, keepdim), x.amax(axes, keepdim)))
