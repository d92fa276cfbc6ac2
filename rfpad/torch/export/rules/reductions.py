"""Ops that combine the cells along some axes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rfpad.torch import masked
from rfpad.torch.export.graph import Builder, Node, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules.elementwise import cast
from rfpad.torch.export.rules.registry import name_of, rewrite, rule
from rfpad.torch.export.rules.slicing import resized
from rfpad.torch.export.sizes.formulas import at_least, varies

Axes = int | Sequence[int] | None


def _axes(x: Value, axes: Axes) -> list[int]:
    if not x.rank:
        raise CannotFollowError("it reduces a tensor that has no axes")
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return sorted(x.axis(number) for number in listed)


def in_rows(axes: Sequence[int]) -> list[int]:
    return [number + 1 for number in axes]


def _reduced(x: Value, axes: list[int], keep: bool, node: Node, dtype: torch.dtype) -> Value:
    """The value of a node in which the reduced axes were kept."""
    if keep:
        return Value([1 if a in axes else size for a, size in enumerate(x.shape)], dtype, rows=node)
    for axis in reversed(axes):
        node = node.squeeze(axis + 1)
    return Value([size for a, size in enumerate(x.shape) if a not in axes], dtype, rows=node)


def require_cells(b: Builder, x: Value, axes: Sequence[int]) -> None:
    for axis in axes:
        b.domain.require(at_least(x.shape[axis], 1))


def losing(b: Builder, x: Value, axes: Sequence[int], *, lowest: bool) -> Value:
    """`x` with padding that never wins a maximum, or with `lowest=False` a minimum."""
    require_cells(b, x, axes)
    return b.filled(x, masked.extreme(torch.empty(0, dtype=x.dtype), lowest=lowest), axes)


@rule("sum nansum")
def _sum(b: Builder, x: Value, axes: Axes = None, keep: bool = False, dtype: Any = None) -> Value:
    axes = _axes(x, axes)
    total = b.call(
        getattr(torch, name_of(b.op)), b.filled(x, 0, axes).rows, in_rows(axes), True, dtype=dtype
    )
    return _reduced(x, axes, keep, total, b.dtype)


@rule("prod")
def _prod(b: Builder, x: Value, axes: Axes = None, keep: bool = False, dtype: Any = None) -> Value:
    axes = _axes(x, axes)
    node = b.filled(x, 1).rows
    for axis in axes:
        node = node.prod(axis + 1, True, dtype=dtype)
    return _reduced(x, axes, keep, node, b.dtype)


@rule("any all")
def _any_or_all(b: Builder, x: Value, axes: Axes = None, keep: bool = False) -> Value:
    if axes == []:
        raise CannotFollowError(f"rfpad has no rule for {b.op} over no axes")
    axes, name = _axes(x, axes), name_of(b.op)
    node = b.filled(x, int(name == "all"), axes).rows
    for axis in axes:
        node = getattr(node, name)(axis + 1, True)
    return _reduced(x, axes, keep, node, b.dtype)


@rule("mean")
def mean(b: Builder, x: Value, axes: Axes = None, keep: bool = False, dtype: Any = None) -> Value:
    axes, x = _axes(x, axes), cast(b, x, b.dtype)
    if not x.ragged(axes):
        return _reduced(x, axes, keep, x.rows.mean(in_rows(axes), True), x.dtype)
    require_cells(b, x, axes)
    average = b.call(masked.mean, x.rows, b.real(x, axes), in_rows(axes))
    return _reduced(x, axes, keep, average.to(x.dtype), x.dtype)


@rule("var.correction std.correction var_mean.correction std_mean.correction")
def _spread(b: Builder, x: Value, axes: Axes, correction: Any = None, keepdim: bool = False) -> Any:
    axes, name = _axes(x, axes), name_of(b.op)
    correction, root = 1 if correction is None else correction, name.startswith("std")
    if x.ragged(axes):
        require_cells(b, x, axes)
        pair = b.call(masked.spread, x.rows, b.real(x, axes), in_rows(axes), correction, root=root)
        spread, average = pair[1], pair[0]
    else:
        rows = b.filled(x).rows
        spread = b.call(
            torch.std if root else torch.var,
            rows,
            in_rows(axes),
            correction=correction,
            keepdim=True,
        )
        average = rows.mean(in_rows(axes), True)
    y = b.filled(_reduced(x, axes, keepdim, spread, b.dtype))
    return [y, _reduced(x, axes, keepdim, average, x.dtype)] if name.endswith("mean") else y


@rule("amax amin max.default min.default")
def _extreme(b: Builder, x: Value, axes: Axes = None, keep: bool = False) -> Value:
    axes, is_max = _axes(x, axes), "max" in name_of(b.op)
    rows = losing(b, x, axes, lowest=is_max).rows
    return _reduced(
        x,
        axes,
        keep,
        b.call(torch.amax if is_max else torch.amin, rows, in_rows(axes), True),
        x.dtype,
    )


@rule("max.dim min.dim")
def _extreme_and_place(b: Builder, x: Value, axis: int, keep: bool) -> list[Value]:
    axes = _axes(x, axis)
    pair = b.call(b.op, losing(b, x, axes, lowest=name_of(b.op) == "max").rows, axes[0] + 1, True)
    return [
        _reduced(x, axes, keep, pair[i], dtype) for i, dtype in enumerate((x.dtype, torch.int64))
    ]


@rewrite("argmax")
def _argmax(x: Tensor, axis: int | None, keep: bool) -> Any:
    return _place_of(torch.max, x, axis, keep)


@rewrite("argmin")
def _argmin(x: Tensor, axis: int | None, keep: bool) -> Any:
    return _place_of(torch.min, x, axis, keep)


def _place_of(extreme: Any, x: Tensor, axis: int | None, keep: bool) -> Any:
    if axis is None:
        return extreme(x.flatten(), 0)[1].reshape([1] * x.dim() * keep)
    return extreme(x, axis, keep)[1]


@rule("logsumexp")
def _logsumexp(b: Builder, x: Value, axes: Axes, keep: bool) -> Value:
    axes = _axes(x, axes)
    rows = losing(b, cast(b, b.filled(x), b.dtype), axes, lowest=True).rows
    return _reduced(x, axes, keep, rows.logsumexp(in_rows(axes), True), b.dtype)


@rule("linalg_vector_norm")
def _vector_norm(
    b: Builder, x: Value, order: Any, axes: Axes, keep: bool, dtype: Any = None
) -> Value:
    axes = _axes(x, axes)
    if varies(order) or (order < 1 and x.ragged()):
        raise CannotFollowError(f"it takes a norm of order {order}")
    node = b.call(
        torch.linalg.vector_norm, b.filled(x).rows, order, in_rows(axes), True, dtype=dtype
    )
    return _reduced(x, axes, keep, node, b.dtype)


@rewrite("norm.ScalarOpt_dim norm.Scalar")
def _norm(x: Tensor, order: Any, axes: Axes = None, keep: bool = False) -> Any:
    return torch.linalg.vector_norm(x, 2 if order is None else order, axes or None, keep)


@rewrite("mse_loss")
def _mse_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    squares = (x - target).square()
    return squares if reduction == 0 else squares.mean() if reduction == 1 else squares.sum()


@rule("softmax.int log_softmax.int")
def _softmax(b: Builder, x: Value, axis: int, dtype: Any) -> Value:
    [axis], log = _axes(x, axis), name_of(b.op) == "log_softmax"
    if not x.ragged():
        return Value(x.shape, b.dtype, rows=b.call(b.op, x.rows, axis + 1, dtype))
    # The mask covers all axes: a row of padding may hold nothing but -inf.
    rows = b.call(masked.softmax, x.rows, b.real(x), axis + 1, dtype, log=log)
    return Value(x.shape, b.dtype, rows=rows)


@rule("cumsum.default cumprod.default logcumsumexp.default cummax.default cummin.default")
def _cumulative(b: Builder, x: Value, axis: int, **kwargs: Any) -> list[Value]:
    [axis] = _axes(x, axis)
    y = b.call(b.op, b.filled(x, int(name_of(b.op) == "cumprod")).rows, axis + 1, **kwargs)
    if isinstance(b.example, Tensor):
        return [Value(x.shape, b.dtype, rows=y)]
    return [Value(x.shape, meta.dtype, rows=y[i]) for i, meta in enumerate(b.example)]


@rule("sort.default sort.stable")
def _sort(
    b: Builder, x: Value, dim: int = -1, descending: bool = False, **kwargs: Any
) -> list[Value]:
    [axis] = _axes(x, dim)
    # NaN sorts after all numbers, and a stable sort keeps the padding behind equal real cells.
    last = masked.extreme(torch.empty(0, dtype=x.dtype), lowest=descending)
    rows = b.filled(x, math.nan if last == math.inf else last, [axis]).rows
    pair = b.call(torch.sort, rows, dim=axis + 1, descending=descending, stable=True)
    return [b.filled(Value(x.shape, meta.dtype, rows=pair[i])) for i, meta in enumerate(b.example)]


@rule("topk")
def _topk(b: Builder, x: Value, k: Any, axis: int, largest: bool, is_sorted: bool) -> list[Value]:
    [axis] = _axes(x, axis)
    if varies(k) or x.ragged([axis]):
        raise CannotFollowError("it takes the top k along a ragged axis, where ties could differ")
    pair = x.rows.topk(k, axis + 1, largest, is_sorted)
    return [
        Value(resized(x, axis, k), meta.dtype, rows=pair[i]) for i, meta in enumerate(b.example)
    ]


@rule("fft_fft fft_ifft fft_rfft fft_irfft")
def _fft(b: Builder, x: Value, cells: Any, axis: int, norm: Any) -> Value:
    [axis] = _axes(x, axis)
    if varies(cells) or x.ragged([axis]):
        raise CannotFollowError("it takes a Fourier transform along a ragged axis")
    rows = b.call(b.op, x.rows, cells, axis + 1, norm)
    return Value(resized(x, axis, b.example.shape[axis]), b.dtype, rows=rows)
