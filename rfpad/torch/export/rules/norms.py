"""Normalizations, with statistics from real cells."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch.arithmetic import norms
from rfpad.torch.export.graph import Builder, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules.reductions import in_rows, require_cells
from rfpad.torch.export.rules.registry import aten, example, family, rewrite, rule
from rfpad.torch.export.sizes.formulas import Term, at_least

Weight = Value | None


@rule(aten.layer_norm)
def _layer_norm(
    b: Builder,
    x: Value,
    sizes: Sequence[Term],
    weight: Weight,
    bias: Weight,
    eps: float,
    *rest: object,
) -> Value:
    """Use torch's kernel, unless a normalized axis is ragged."""
    axes = range(x.rank - len(sizes), x.rank)
    for axis, size in zip(axes, sizes, strict=True):
        b.domain.same(x.shape[axis], size)
    options = b.weight(weight), b.weight(bias), eps
    if not x.ragged(axes):
        return b.on_last_axes(
            x, axes[0], x.shape, lambda node: b.call(functional.layer_norm, node, sizes, *options)
        )
    require_cells(b, x, axes)
    return b.like(x, b.call(norms.layer_norm, x.rows, b.real(x, axes), in_rows(axes), *options))


@rewrite(aten.rms_norm)
def _rms_norm(x: Tensor, sizes: Sequence[int], weight: Tensor | None, eps: float | None) -> Tensor:
    """Leave the padding to the rule of the mean."""
    y = norms.rms_norm(x, None, list(range(-len(sizes), 0)), eps)
    return (y if weight is None else y * weight).to(x.dtype)


@example(aten.group_norm, aten.batch_norm, aten.instance_norm)
def _same_shape(x: Tensor, *args: object) -> Tensor:
    """Accept one cell for each channel, since other inputs may add more."""
    return torch.empty_like(x)


@rule(aten.group_norm)
def _group_norm(
    b: Builder, x: Value, groups: int, weight: Weight, bias: Weight, eps: float, *rest: object
) -> Value:
    """Use torch's kernel, unless a spatial axis is ragged."""
    _require_channels(b, x, weight, bias)
    axes, options = range(1, x.rank), (groups, b.weight(weight), b.weight(bias), eps)
    if not x.ragged(axes):
        return b.on_batch(x, x.shape, lambda batch: b.call(torch.group_norm, batch, *options))
    require_cells(b, x, axes)
    return b.like(x, b.call(norms.group_norm, x.rows, b.real(x, axes), *options))


def _require_channels(b: Builder, x: Value, *per_channel: Weight) -> None:
    for vector in filter(None, per_channel):
        b.domain.same(x.shape[1], vector.shape[0])
    if x.ragged([1]):
        raise CannotFollowError("it normalizes a tensor whose channels are its ragged axis")


@family({aten.batch_norm: True, aten.instance_norm: False})
def _channel_norm(
    b: Builder,
    across_rows: bool,
    x: Value,
    weight: Weight,
    bias: Weight,
    mean: Weight,
    variance: Weight,
    from_input: bool,
    momentum: float,
    eps: float,
    *rest: object,
) -> Value:
    """Normalize each channel by stored statistics, or by those of real cells."""
    _require_channels(b, x, weight, bias, mean, variance)
    tensors = [b.weight(tensor) for tensor in (mean, variance, weight, bias)]
    if not from_input:
        return b.on_batch(
            x, x.shape, lambda batch: b.call(functional.batch_norm, batch, *tensors, eps=eps)
        )
    if not across_rows:
        b.domain.require(at_least(math.prod(x.shape[2:]), 2))
        if x.ragged([0]) and mean is not None:
            raise CannotFollowError("it tracks instance statistics along a ragged first axis")
    rows = b.all_rows(x)
    real = b.real(x) if x.ragged() else rows.new_ones([1] * (x.rank + 1), dtype=torch.bool)
    norm = norms.batch_norm if across_rows else norms.instance_norm
    running = [] if mean is None or variance is None else tensors[:2]
    y = b.call(norm, rows, real, running, *tensors[2:], momentum, eps)
    return b.like(x, b.keep(y) if running else y)
