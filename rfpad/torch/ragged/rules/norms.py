"""Batch, instance, group and layer normalization, over real cells."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch.arithmetic import norms
from rfpad.torch.ragged.dispatch.op import Count, Found, Op, constant, decline
from rfpad.torch.ragged.dispatch.registry import rule
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.rules.common import along, constants, features, note_layer
from rfpad.torch.ragged.values.shapes import (
    cell_counts,
    has_padding,
    real_cells,
    replaced,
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
        return [running for running in (self.running_mean, self.running_var) if running is not None]

    def on_padded(self) -> tuple[list[Tensor], Tensor | None, Tensor | None, float, float]:
        """The arguments after the mask, for the norms of the `arithmetic` package."""
        # Through .data, as torch's kernel does: an earlier call may have saved the tensor.
        running = [tensor.data for tensor in self.statistics]
        return running, self.weight, self.bias, self.momentum, self.eps


def batch_norm_of_all(rows: Sequence[Tensor], given: NormArguments) -> list[Tensor]:
    """A batch norm in training whose statistics come from all of these tensors. It gives views."""
    cells = [row.transpose(0, 1).flatten(1) for row in rows]
    joined = torch.cat(cells, 1)
    _require_two_cells(joined.shape[1])
    pieces = functional.batch_norm(joined[None], *given)[0].split([c.shape[1] for c in cells], 1)
    return [
        piece.reshape(row.transpose(0, 1).shape).transpose(0, 1)
        for piece, row in zip(pieces, rows, strict=True)
    ]


def _require_two_cells(count: int) -> None:
    if count < 2:
        raise LengthsError(
            f"a batch norm in training needs 2 real cells or more for each channel, not {count}."
        )


def _as_one_batch(
    norm: Callable[..., Tensor], padded: Tensor, *args: object, **kwargs: object
) -> Tensor:
    """torch's own norm of the padded batch, for which the sequences join the first axis."""
    return norm(padded.flatten(0, 1), *args, **kwargs).view(padded.shape)


@rule(*BATCH_NORMS, composite=True, fresh=True)
def batch_norm(op: Op, x: Sequences, *args: object, **kwargs: object) -> Found | Sequences:
    """In training, the statistics come from the real cells of all sequences together."""
    given = NormArguments.of(op.func, op.args, op.kwargs)
    features(op, x, 1)
    if Sequences in map(type, given):
        op.batch.diverge("it gives a batch norm weights that differ between the sequences")
    if not given.training:
        return op.by_step(x.extents, x.batch_axis, functools.partial(_as_one_batch, op.func))
    for running in given.statistics:
        op.batch.journal.save_tensor(running)
    count = sum(cell_counts(replaced(x.extents, 1), op.count))
    _require_two_cells(count)
    if type(x.current()) is not Padded:
        return op.wrap(Apart(batch_norm_of_all(x.rows(), given)), x.extents, x.batch_axis)
    if (real := real_cells(x.extents, x.device)) is None:
        return op.wrap(
            _as_one_batch(functional.batch_norm, x.padded(), *given), x.extents, x.batch_axis
        )
    y = norms.batch_norm(x.padded(), real, *given.on_padded(), real_count=count)
    return op.wrap(y, x.extents, x.batch_axis)


@rule(*INSTANCE_NORMS)
def instance_norm(op: Op, x: Sequences, *args: object, **kwargs: object) -> Sequences:
    """The running statistics get the mean over all sequences, so no loop may update them."""
    given = NormArguments.of(op.func, op.args, op.kwargs)
    note_layer(op, x, 1)
    op.require_constant(*given)
    if has_padding(x.extents[:2]):
        decline()

    def compute() -> Tensor:
        real = real_cells(x.extents, x.device)
        if real is None or not given.training:
            return _as_one_batch(functional.instance_norm, x.padded(), *given)
        return norms.instance_norm(x.padded(), real, *given.on_padded())

    if not (given.training and given.statistics):
        return op.give(x.extents, x.batch_axis, compute)
    for running in given.statistics:
        op.batch.journal.save_tensor(running)
    return op.wrap(compute(), x.extents, x.batch_axis)


@rule(functional.group_norm)
def group_norm(
    op: Op,
    x: Sequences,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Sequences:
    """Use torch's kernel, unless there is padding."""
    features(op, x, 1)
    op.require_constant(num_groups, weight, bias)

    def compute() -> Tensor:
        if (real := real_cells(x.extents, x.device)) is None:
            return _as_one_batch(op.run_on, x.padded())
        padded = x.padded()
        y = norms.group_norm(padded, real, constant(num_groups), weight, bias, eps)
        return y.to(_autocast_type(padded))

    def alone(row: int) -> Tensor:
        # With the channels last, as a conv may leave them, torch's variance is less precise.
        return op.run_on(x.row(row).contiguous())  # type: ignore[no-any-return]

    return op.give(x.extents, x.batch_axis, compute, alone=alone)


@rule(functional.layer_norm)
def layer_norm(
    op: Op,
    x: Sequences,
    normalized_shape: Sequence[Count],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Found | Sequences:
    """Normalize the last axes by their mean and variance."""
    norm = functools.partial(norms.layer_norm, weight=None, bias=None, eps=eps)
    return _over_last_axes(op, x, normalized_shape, [weight, bias], norm)


@rule(functional.rms_norm)
def rms_norm(
    op: Op,
    x: Sequences,
    normalized_shape: Sequence[Count],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Found | Sequences:
    """Normalize the last axes by their mean square."""
    norm = functools.partial(norms.rms_norm, eps=eps)
    return _over_last_axes(op, x, normalized_shape, [weight], norm)


def _over_last_axes(
    op: Op,
    x: Sequences,
    shape: Sequence[Count],
    weights: list[Tensor | None],
    masked: Callable[..., Tensor],
) -> Found | Sequences:
    """Use torch's kernel, unless these axes have padding. No weight would fit them then."""
    op.require_constant(weights)
    axes = range(len(x.extents) - len(shape), len(x.extents))
    if not op.sizes:
        note_layer(op, x, -1)
    if not has_padding(x.extents[axes[0] :]):
        constants(shape if op.sizes else ())
        tensor, _, kind = along(x, axes) if type(x.current()) is Packed else (x, 0, Padded)
        if kind is Packed:
            return op.wrap(Packed(op.run_on(tensor)), x.extents, x.batch_axis)
        if not op.sizes:
            return op.by_step(x.extents, x.batch_axis, op.func)
        return op.give(x.extents, x.batch_axis, lambda: op.run_on(x.padded(may_share=True)))
    if any(weight is not None for weight in weights) or tuple(shape) != tuple(x.sizes()[axes[0] :]):
        decline()

    def compute() -> Tensor:
        padded, real = x.padded(), real_cells(x.extents, x.device, axes)
        return masked(padded, real, [axis + 1 for axis in axes]).to(_autocast_type(padded))

    return op.give(x.extents, x.batch_axis, compute)


def _autocast_type(x: Tensor) -> torch.dtype:
    """Except on the CPU, autocast runs group and layer norms in float32."""
    is_widened = not x.is_cpu and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.promote_types(x.dtype, torch.float32) if is_widened else x.dtype
