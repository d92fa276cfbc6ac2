"""Batch, instance, group and layer normalization, over real cells."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch import masked
from rfpad.torch.ragged.dispatch.op import REQUIRED, Op, decline
from rfpad.torch.ragged.dispatch.registry import rule
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.rules.common import along, constants, features, note_layer
from rfpad.torch.ragged.values.shapes import (
    cell_counts,
    has_padding,
    real_cells,
    replaced,
    sizes_of,
)
from rfpad.torch.ragged.values.storage import Apart, Packed, Padded
from rfpad.torch.ragged.values.tensor import Sequences

BATCH_NORMS = (functional.batch_norm, torch.batch_norm)
INSTANCE_NORMS = (functional.instance_norm, torch.instance_norm)


class NormArguments(NamedTuple):
    """The arguments of a batch or instance norm after its input, in the order of `F.batch_norm`."""

    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    @classmethod
    def of(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "NormArguments":
        if func is functional.batch_norm and "input" not in kwargs:
            return cls(*args[1:], **kwargs)
        order = list(cls._fields)
        if func in (torch.batch_norm, torch.instance_norm):
            order[:4] = [*order[2:4], *order[:2]]
        given = dict(zip(order, args[1:], strict=False)) | kwargs
        given.setdefault("training", given.get("use_input_stats", func in INSTANCE_NORMS))
        return cls(**{name: given[name] for name in order if name in given})

    @property
    def statistics(self) -> list[Tensor]:
        return [each for each in (self.running_mean, self.running_var) if each is not None]

    def update(self, *values: Tensor) -> None:
        for running, value in zip(self.statistics, values, strict=False):
            # Through .data, as torch's kernel does: an earlier call may have saved the tensor.
            data = running.data
            data.copy_(torch.lerp(data.to(value.dtype), value.detach(), self.momentum))


def batch_norm_of_all(rows: Sequence[Tensor], given: NormArguments) -> list[Tensor]:
    """A batch norm in training whose statistics come from all of these tensors."""
    cells = [row.transpose(0, 1).flatten(1) for row in rows]
    joined = torch.cat(cells, 1)
    _require_two_cells(joined.shape[1])
    pieces = functional.batch_norm(joined[None], *given)[0].split([c.shape[1] for c in cells], 1)
    return [
        piece.reshape(row.transpose(0, 1).shape).transpose(0, 1).clone(memory_format=_PLAIN)
        for piece, row in zip(pieces, rows, strict=True)
    ]


_PLAIN = torch.contiguous_format


def _require_two_cells(count: int) -> None:
    if count < 2:
        raise LengthsError(
            f"a batch norm in training needs 2 real cells or more for each channel, not {count}."
        )


def _as_one_batch(x: Sequences) -> tuple[Tensor, Tensor | None]:
    """`[all rows, channels, *spatial]`, and the mask of its real cells."""
    padded, real = x.padded(), real_cells(x.extents, x.device)
    if real is not None:
        real = real.expand(*padded.shape[:2], *real.shape[2:]).flatten(0, 1)
    return padded.flatten(0, 1), real


def _by_channel(tensor: Tensor | None, rank: int) -> Tensor | None:
    return None if tensor is None else tensor.reshape(-1, *[1] * (rank - 2))


def _give(op: Op, x: Sequences, compute: Any) -> Any:
    shape = [op.count, *sizes_of(x.extents)]
    return op.give(x.extents, x.batch_axis, lambda: compute(*_as_one_batch(x)).reshape(shape))


@rule("F.batch_norm torch.batch_norm", composite=True)
def batch_norm(op: Op) -> Any:
    x, given = op.x, NormArguments.of(op.func, op.args, op.kwargs)
    features(op, x, 1)
    if Sequences in map(type, given):
        op.batch.diverge("it gives a batch norm weights that differ between the sequences")
    if not given.training:
        return op.give(x.extents, x.batch_axis, lambda: _with_stored_statistics(x, given))
    for each in given.statistics:
        op.batch.journal.save_tensor(each)
    count = sum(cell_counts(replaced(x.extents, 1), op.count))
    _require_two_cells(count)
    if type(x.current()) is not Padded:
        return op.wrap(Apart(batch_norm_of_all(x.rows(), given)), x.extents, x.batch_axis)
    whole, real = _as_one_batch(x)
    y = functional.batch_norm(whole, *given) if real is None else _masked(whole, real, count, given)
    return op.wrap(y.unflatten(0, (op.count, -1)), x.extents, x.batch_axis)


def _with_stored_statistics(x: Sequences, given: NormArguments) -> Tensor:
    padded = x.padded()
    return functional.batch_norm(padded.flatten(0, 1), *given).view(padded.shape)


def _masked(x: Tensor, real: Tensor, count: int, given: NormArguments) -> Tensor:
    # Padding that equals the mean leaves the mean alone, and shrinks the variance by a known
    # share. So torch's own kernel does the work, forward and backward.
    cells, wide = x.numel() // x.shape[1], masked.widened(x)
    share = count / cells
    filled = torch.where(real, wide, masked.mean(wide, real, [0, *range(2, x.dim())]))
    mean, variance = wide.new_zeros(x.shape[1]), wide.new_ones(x.shape[1])
    weight, bias = (None if t is None else t.to(wide.dtype) for t in (given.weight, given.bias))
    weight = (torch.ones_like(mean) if weight is None else weight) * math.sqrt(share)
    y = functional.batch_norm(filled, mean, variance, weight, bias, True, 1.0, given.eps * share)
    given.update(mean, variance * ((cells - 1) / (count - 1)))
    return y.to(x.dtype)


@rule("F.instance_norm torch.instance_norm")
def instance_norm(op: Op) -> Any:
    x, given = op.x, NormArguments.of(op.func, op.args, op.kwargs)
    note_layer(op, x, 1)
    op.require_constant(*given)
    rank = len(x.extents)
    if has_padding(x.extents[:2]):
        decline()

    def compute(whole: Tensor, real: Tensor | None) -> Tensor:
        if real is None or not given.training:
            return functional.instance_norm(whole, *given)
        axes = range(2, rank)
        if given.statistics:
            mean, unbiased = masked.spread(masked.widened(whole), real, axes, 1, root=False)
            cells = masked.count(whole, real, axes).expand_as(mean)
            means = masked.mean(mean, cells > 0, [0]), masked.mean(unbiased, cells > 1, [0])
            given.update(*(each.flatten() for each in means))
        affine = _by_channel(given.weight, rank), _by_channel(given.bias, rank)
        return masked.normalize(whole, real, axes, given.eps, *affine).to(x.dtype)

    if not (given.training and given.statistics):
        return _give(op, x, compute)
    for each in given.statistics:
        op.batch.journal.save_tensor(each)
    y = compute(*_as_one_batch(x))
    return op.wrap(y.unflatten(0, (op.count, -1)), x.extents, x.batch_axis)


@rule("F.group_norm")
def group_norm(op: Op) -> Any:
    x = op.x
    groups, weight, bias, eps = op.parse(num_groups=REQUIRED, weight=None, bias=None, eps=1e-5)
    features(op, x, 1)
    op.require_constant(groups, weight, bias)

    def compute(whole: Tensor, real: Tensor | None) -> Tensor:
        if real is None:
            return op.run_on(whole)  # type: ignore[no-any-return]
        grouped = whole.unflatten(1, (groups, -1))
        shape = [groups, -1, *[1] * (whole.dim() - 2)]
        affine = [None if each is None else each.reshape(shape) for each in (weight, bias)]
        y = masked.normalize(grouped, real.unsqueeze(1), range(2, grouped.dim()), eps, *affine)
        return y.to(_autocast_type(whole))

    return _give(op, x, compute)


@rule("F.layer_norm F.rms_norm")
def layer_norm(op: Op) -> Any:
    x, is_rms = op.x, op.name == "rms_norm"
    if is_rms:
        bias, (shape, weight, eps) = (
            None,
            op.parse(normalized_shape=REQUIRED, weight=None, eps=None),
        )
    else:
        shape, weight, bias, eps = op.parse(
            normalized_shape=REQUIRED, weight=None, bias=None, eps=1e-5
        )
    op.require_constant(weight, bias)
    axes = range(len(x.extents) - len(shape), len(x.extents))
    if not op.sizes:
        note_layer(op, x, -1)
    if not has_padding(x.extents[axes[0] :]):
        constants(shape if op.sizes else ())
        tensor, _, kind = along(x, axes) if type(x.current()) is Packed else (x, 0, Padded)
        if kind is Packed:
            return op.wrap(Packed(op.run_on(tensor)), x.extents, x.batch_axis)
        return op.give(x.extents, x.batch_axis, lambda: op.run_on(x.padded(may_share=True)))
    if weight is not None or bias is not None or tuple(shape) != tuple(x.sizes()[axes[0] :]):
        decline()

    def compute() -> Tensor:
        padded, real = x.padded(), real_cells(x.extents, x.device, axes)
        assert real is not None
        places = [axis + 1 for axis in axes]
        if not is_rms:
            return masked.normalize(padded, real, places, eps).to(_autocast_type(padded))
        wide = masked.widened(torch.where(real, padded, 0))
        least = torch.finfo(wide.dtype).eps if eps is None else eps
        y = wide * torch.rsqrt(masked.mean(wide.square(), real, places) + least)
        return y.to(_autocast_type(padded))

    return op.give(x.extents, x.batch_axis, compute)


def _autocast_type(x: Tensor) -> torch.dtype:
    """Except on the CPU, autocast runs group and layer norms in float32."""
    is_widened = not x.is_cpu and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.promote_types(x.dtype, torch.float32) if is_widened else x.dtype
