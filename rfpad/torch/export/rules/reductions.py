"""Ops that combine the cells along some axes."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rfpad.torch.arithmetic import reductions
from rfpad.torch.arithmetic.reductions import Reduction
from rfpad.torch.export.graph import Builder, Node, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules.elementwise import cast
from rfpad.torch.export.rules.registry import aten, family, rewrite, rule
from rfpad.torch.export.sizes.formulas import Term, at_least, varies

Axes = int | Sequence[int] | None
DType = torch.dtype | None


def _axes(x: Value, axes: Axes) -> list[int]:
    if not x.rank:
        raise CannotFollowError("it reduces a tensor that has no axes")
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return sorted(x.axis(number) for number in listed)


def in_rows(axes: Sequence[int]) -> list[int]:
    return [number + 1 for number in axes]


def _results(b: Builder, shape: Sequence[Term], node: Node) -> list[Value]:
    """The values of a node that has the running op's results, which share this shape."""
    if isinstance(b.example, Tensor):
        return [Value(shape, b.dtype, rows=node)]
    return [Value(shape, meta.dtype, rows=node[i]) for i, meta in enumerate(b.example)]


def _reduced(
    b: Builder, reduce: Reduction, x: Value, axes: list[int], keep: bool, **options: object
) -> list[Value]:
    node = b.call(reduce, x.rows, b.real(x, axes), in_rows(axes), **options)
    results = _results(b, [1 if a in axes else size for a, size in enumerate(x.shape)], node)
    if keep:
        return results
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return [Value(shape, y.dtype, rows=y.rows.squeeze(in_rows(axes))) for y in results]


def _cleared(b: Builder, x: Value, axes: list[int]) -> Value:
    """`x` with zeros in the padding of the other axes, where a result could overflow."""
    return b.filled(x, 0, [axis for axis in range(x.rank) if axis not in axes])


def require_cells(b: Builder, x: Value, axes: Sequence[int]) -> None:
    for axis in axes:
        b.domain.require(at_least(x.shape[axis], 1))


@family({aten.sum: reductions.total, aten.nansum: reductions.nansum, aten.prod: reductions.product})
def _sum_or_product(
    b: Builder, reduce: Reduction, x: Value, axes: Axes = None, keep: bool = False, **options: DType
) -> list[Value]:
    """Combine the real cells. A product of padding could overflow."""
    axes = _axes(x, axes)
    x = _cleared(b, x, axes) if reduce is reductions.product else x
    return _reduced(b, reduce, x, axes, keep, **options)


@family({aten.any: reductions.any_true, aten.all: reductions.all_true})
def _truth(
    b: Builder, reduce: Reduction, x: Value, axes: Axes = None, keep: bool = False
) -> list[Value]:
    """Test the real cells. Only for these ops, an empty list does not mean all axes."""
    if axes == []:
        raise CannotFollowError(f"rfpad has no rule for {b.op} over no axes")
    return _reduced(b, reduce, x, _axes(x, axes), keep)


@family(
    dict.fromkeys([aten.amax, aten.max.default], reductions.maximum)
    | dict.fromkeys([aten.amin, aten.min.default], reductions.minimum)
    | {aten.max.dim: reductions.maximum_and_index, aten.min.dim: reductions.minimum_and_index}
    | {aten.mean: reductions.mean}
)
def of_some_cells(
    b: Builder,
    reduce: Reduction,
    x: Value,
    axes: Axes = None,
    keep: bool = False,
    **options: object,
) -> list[Value]:
    """Take an extreme or a mean, which needs at least one real cell."""
    axes = _axes(x, axes)
    require_cells(b, x, x.ragged(axes))
    return _reduced(b, reduce, x, axes, keep, **options)


@family(
    {
        aten.var.correction: reductions.var,
        aten.std.correction: reductions.std,
        aten.var_mean.correction: reductions.var_mean,
        aten.std_mean.correction: reductions.std_mean,
    }
)
def _spread(
    b: Builder,
    reduce: Reduction,
    x: Value,
    axes: Axes,
    correction: float | None = None,
    keepdim: bool = False,
) -> list[Value]:
    """Take a variance, and clear its padding, where too few cells may have made it NaN."""
    x, correction = _cleared(b, x, _axes(x, axes)), 1 if correction is None else correction
    y, *mean = of_some_cells(b, reduce, x, axes, keepdim, correction=correction)
    return [b.filled(y), *mean]


@rewrite(aten.argmax)
def _argmax(x: Tensor, axis: int | None, keep: bool) -> Tensor:
    """Take the index of the maximum."""
    return _place_of(torch.max, x, axis, keep)


@rewrite(aten.argmin)
def _argmin(x: Tensor, axis: int | None, keep: bool) -> Tensor:
    """Take the index of the minimum."""
    return _place_of(torch.min, x, axis, keep)


def _place_of(
    extreme: Callable[..., tuple[Tensor, Tensor]], x: Tensor, axis: int | None, keep: bool
) -> Tensor:
    if axis is None:
        return extreme(x.flatten(), 0)[1].reshape([1] * x.dim() * keep)
    return extreme(x, axis, keep)[1]


@rule(aten.logsumexp)
def _logsumexp(b: Builder, x: Value, axes: Axes, keep: bool) -> list[Value]:
    """Reduce as floats, since no whole number adds nothing to the sum."""
    x = _cleared(b, cast(b, x, b.dtype), _axes(x, axes))
    return of_some_cells(b, reductions.logsumexp, x, axes, keep)


@rule(aten.linalg_vector_norm)
def _vector_norm(
    b: Builder, x: Value, order: Term, axes: Axes, keep: bool, dtype: DType = None
) -> list[Value]:
    """Take a norm whose value and gradient ignore zeros."""
    axes = _axes(x, axes)
    if varies(order) or (order < 1 and x.ragged()):
        raise CannotFollowError(f"it takes a norm of order {order}")
    x = _cleared(b, x, axes)
    return _reduced(b, reductions.vector_norm, x, axes, keep, order=order, dtype=dtype)


@rewrite(aten.norm.ScalarOpt_dim, aten.norm.Scalar)
def _norm(x: Tensor, order: float | None, axes: Axes = None, keep: bool = False) -> Tensor:
    """Take a vector norm."""
    y: Tensor = torch.linalg.vector_norm(x, 2 if order is None else order, axes or None, keep)
    return y


@rewrite(aten.mse_loss)
def _mse_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    """Square the differences, and reduce them as torch's code for the reduction says."""
    squares = (x - target).square()
    return squares if reduction == 0 else squares.mean() if reduction == 1 else squares.sum()


@family({aten.softmax.int: False, aten.log_softmax.int: True})
def _softmax(b: Builder, log: bool, x: Value, axis: int, dtype: DType) -> Value:
    """Mask all axes, since a row of padding may hold nothing but -inf."""
    [axis] = _axes(x, axis)
    rows = b.call(reductions.softmax, x.rows, b.real(x), axis + 1, dtype, log)
    return Value(x.shape, b.dtype, rows=rows)


@family(
    dict.fromkeys([aten.cumsum.default, aten.logcumsumexp.default], 0)
    | dict.fromkeys([aten.cummax.default, aten.cummin.default], 0)
    | {aten.cumprod.default: 1}
)
def _cumulative(b: Builder, fill: int, x: Value, axis: int, **options: DType) -> list[Value]:
    """Padding comes last, so it reaches no real cell. The fill keeps it finite."""
    [axis] = _axes(x, axis)
    return _results(b, x.shape, b.call(b.op, b.filled(x, fill).rows, axis + 1, **options))


@rule(aten.sort.default, aten.sort.stable)
def _sort(
    b: Builder, x: Value, dim: int = -1, descending: bool = False, **kwargs: object
) -> list[Value]:
    """Sort the padding to the end."""
    [axis] = _axes(x, dim)
    # NaN sorts after all numbers, and a stable sort keeps the padding behind equal real cells.
    last = (reductions.lowest if descending else reductions.highest)(x.dtype)
    rows = b.filled(x, math.nan if last == math.inf else last, [axis]).rows
    pair = b.call(torch.sort, rows, dim=axis + 1, descending=descending, stable=True)
    return [b.filled(y) for y in _results(b, x.shape, pair)]


@rule(aten.topk)
def _topk(b: Builder, x: Value, k: Term, axis: int, largest: bool, is_sorted: bool) -> list[Value]:
    """Rank along an axis that has no padding."""
    [axis] = _axes(x, axis)
    if varies(k) or x.ragged([axis]):
        raise CannotFollowError("it takes the top k along a ragged axis, where ties could differ")
    return _results(b, x.resized(axis, k), x.rows.topk(k, axis + 1, largest, is_sorted))


@rule(aten.fft_fft, aten.fft_ifft, aten.fft_rfft, aten.fft_irfft)
def _fft(b: Builder, x: Value, cells: Term, axis: int, norm: str | None) -> Value:
    """Transform along an axis that has no padding."""
    [axis] = _axes(x, axis)
    if varies(cells) or x.ragged([axis]):
        raise CannotFollowError("it takes a Fourier transform along a ragged axis")
    rows = b.call(b.op, x.rows, cells, axis + 1, norm)
    return Value(x.resized(axis, b.example.shape[axis]), b.dtype, rows=rows)
