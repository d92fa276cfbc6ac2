"""Normalizations, with statistics from real cells."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch import masked
from rfpad.torch.export.graph import Builder, Node, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules.reductions import in_rows, require_cells
from rfpad.torch.export.rules.registry import example, rewrite, rule
from rfpad.torch.export.sizes.formulas import Term, at_least

Weight = Value | None


def _by_channel(b: Builder, weight: Weight, *shape: int) -> Node:
    return None if weight is None else b.weight(weight).reshape(shape)


def _normalized(b: Builder, x: Value, axes: Sequence[int], eps: float, *affine: Node) -> Node:
    require_cells(b, x, axes)
    return b.call(masked.normalize, x.rows, b.real(x, axes), in_rows(axes), eps, *affine).to(
        b.dtype
    )


@rule("layer_norm")
def _layer_norm(
    b: Builder,
    x: Value,
    sizes: Sequence[Term],
    weight: Weight,
    bias: Weight,
    eps: float,
    *rest: Any,
) -> Value:
    axes = range(x.rank - len(sizes), x.rank)
    for axis, size in zip(axes, sizes, strict=True):
        b.domain.same(x.shape[axis], size)
    affine = b.weight(weight), b.weight(bias)
    if x.ragged(axes):
        return Value(x.shape, b.dtype, rows=_normalized(b, x, axes, eps, *affine))
    if x.is_folded and axes[0]:
        return Value(
            x.shape, b.dtype, folded=b.call(functional.layer_norm, x.folded, sizes, *affine, eps)
        )
    return Value(x.shape, b.dtype, rows=b.call(functional.layer_norm, x.rows, sizes, *affine, eps))


@rewrite("rms_norm")
def _rms_norm(x: Tensor, sizes: Sequence[Any], weight: Tensor | None, eps: float | None) -> Tensor:
    wide = masked.widened(x)
    power = wide.square().mean(list(range(-len(sizes), 0)), keepdim=True)
    y = wide * torch.rsqrt(power + (torch.finfo(wide.dtype).eps if eps is None else eps))
    return (y if weight is None else y * weight).to(x.dtype)


@example("group_norm batch_norm instance_norm")
def _same_shape(x: Tensor, *args: Any) -> Tensor:
    return torch.empty_like(x)


@rule("group_norm")
def _group_norm(
    b: Builder, x: Value, groups: int, weight: Weight, bias: Weight, eps: float, *rest: Any
) -> Value:
    _require_channels(b, x, weight, bias)
    if not x.ragged(range(1, x.rank)):
        options = groups, b.weight(weight), b.weight(bias), eps
        return b.on_batch(x, x.shape, lambda batch: b.call(torch.group_norm, batch, *options))
    shape = (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    grouped = Value(shape, x.dtype, rows=x.rows.unflatten(2, shape[1:3]))
    affine = (_by_channel(b, tensor, groups, -1, *[1] * (x.rank - 2)) for tensor in (weight, bias))
    rows = _normalized(b, grouped, range(2, x.rank + 1), eps, *affine).flatten(2, 3)
    return (
        Value(x.shape, b.dtype, folded=rows.squeeze(1))
        if x.is_folded
        else Value(x.shape, b.dtype, rows=rows)
    )


def _require_channels(b: Builder, x: Value, *per_channel: Weight) -> None:
    for vector in filter(None, per_channel):
        b.domain.same(x.shape[1], vector.shape[0])
    if x.ragged([1]):
        raise CannotFollowError("it normalizes a tensor whose channels are its ragged axis")


@rule("batch_norm instance_norm")
def _batch_norm(
    b: Builder,
    x: Value,
    weight: Weight,
    bias: Weight,
    mean: Weight,
    variance: Weight,
    from_input: bool,
    momentum: float,
    eps: float,
    *rest: Any,
) -> Value:
    _require_channels(b, x, weight, bias, mean, variance)
    tensors = [b.weight(tensor) for tensor in (mean, variance, weight, bias)]
    if not from_input:
        return b.on_batch(
            x, x.shape, lambda batch: b.call(functional.batch_norm, batch, *tensors, eps=eps)
        )
    across_rows = b.op is torch.ops.aten.batch_norm.default
    if not across_rows:
        b.domain.require(at_least(math.prod(x.shape[2:]), 2))
        if x.ragged([0]) and mean is not None:
            raise CannotFollowError("it tracks instance statistics along a ragged first axis")
    rows = b.all_rows(x)
    real = b.real(x) if x.ragged() else rows.new_ones([1] * (x.rank + 1), dtype=torch.bool)
    real = real.expand([b.batch, b.capacity(x.shape[0]), *[-1] * (x.rank - 1)]).flatten(0, 1)
    y = b.call(
        masked.track_and_normalize,
        rows.flatten(0, 1),
        real,
        *tensors,
        momentum,
        eps,
        across_rows=across_rows,
    )
    y = y if mean is None else b.keep(y)
    if x.shape[0] == 1:
        return Value(x.shape, b.dtype, folded=y)
    return Value(x.shape, b.dtype, rows=y.unflatten(0, (b.batch, -1)))
