"""Turns a padded batch into one tensor for each sequence, and back."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.device import column, scalar_like
from rfpad.torch.ragged.values.journal import TensorMap
from rfpad.torch.ragged.values.roles import Role
from rfpad.torch.ragged.values.shapes import (
    STACKED,
    BatchAxis,
    Ragged,
    Shape,
    has_padding,
    ragged_axes,
    real_cells,
    size_of,
    sizes_of,
    take,
)
from rfpad.torch.ragged.values.storage import Padded
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad_torch.arrays import upload

Fill = float | Sequence[float] | Tensor


class Layout(NamedTuple):
    """Where each sequence's cells are in a tensor that a user or a hook gets."""

    extents: Shape
    batch_axis: BatchAxis | None
    sequences: int
    left: bool
    is_packed: bool = False
    """Whether the batch axis lists each sequence's real cells in turn, with no padding."""
    role: Role = Role.PLAIN

    def lengths(self) -> Tensor | None:
        columns = [extent.lengths for extent in self.extents if isinstance(extent, Ragged)]
        if not columns:
            return None
        return torch.tensor(columns[0] if len(columns) == 1 else list(zip(*columns, strict=True)))

    def mask(self, device: torch.device) -> Tensor:
        """The real cells. Axes that are not ragged have size 1."""
        if self.is_packed:
            return torch.ones([1] * len(self.extents), dtype=torch.bool, device=device)
        held = -1 if self.batch_axis is None else self.batch_axis.axis
        shape = tuple(
            extent if isinstance(extent, Ragged) or axis == held else 1
            for axis, extent in enumerate(self.extents)
        )
        real = real_cells(shape, device)
        real = torch.ones((), dtype=torch.bool, device=device) if real is None else real
        real = real.expand(self.sequences, *sizes_of(shape))
        real = real.flip([axis + 1 for axis in ragged_axes(shape)]) if self.left else real
        return real.any(0) if self.batch_axis is None else _merged(real, self.batch_axis).clone()


LAYOUTS: TensorMap[Layout] = TensorMap()
"""The layout of each tensor that a user or a hook has been given."""


def split(
    batch: SequenceBatch,
    tensor: Tensor,
    lengths: Mapping[int, tuple[int, ...]],
    batch_axis: int | None = 0,
    *,
    left: bool,
) -> Sequences:
    """Take a user's tensor apart. `lengths` has each sequence's length for each ragged axis."""
    extents: Shape = tuple(
        Ragged(lengths[axis], size) if axis in lengths else 1 if axis == batch_axis else size
        for axis, size in enumerate(tensor.shape)
    )
    where = None if batch_axis is None else BatchAxis(batch_axis)
    padded = from_user(tensor, Layout(extents, where, batch.count, left))
    real = real_cells(extents, tensor.device)
    if real is not None and (tensor.is_floating_point() or tensor.is_complex()):
        # NaN would spoil gradients. Old layers must see any other padding as it came.
        keep = real | padded.isfinite() if batch.keeps_padding else real
        padded = torch.where(keep, padded, scalar_like(padded, 0))
    return Sequences.make(batch, Padded(padded), extents, where)


def from_user(tensor: Tensor, layout: Layout) -> Tensor:
    """A user's tensor as `[sequences, *shape]`, with the padding last."""
    where = layout.batch_axis
    if where is None:
        padded = tensor[None]
    elif where == STACKED:
        padded = tensor
    else:
        size = size_of(layout.extents[where.axis])
        padded = tensor.unflatten(where.axis, (where.outer, layout.sequences, size // where.outer))
        padded = padded.movedim(where.axis + 1, 0).flatten(where.axis + 1, where.axis + 2)
    return _shifted(padded, layout.extents, 1) if layout.left else padded


def to_user(value: Sequences, fill: Fill | None = 0) -> tuple[Tensor, Layout]:
    """The padded batch. With `fill=None` its padding keeps what the ops left there."""
    batch, extents, where = value.batch, value.extents, value.batch_axis
    padded = value.padded(may_share=where is None)
    if where is None and padded.shape[0] == 1 and not (batch.left and has_padding(extents)):
        return padded[0], Layout(extents, None, batch.count, batch.left)
    real = real_cells(extents, padded.device)
    if real is not None and fill is not None:
        padded = torch.where(real, padded, _filler(fill, padded, extents))
    if batch.left:
        padded = _shifted(padded.expand(batch.count, *padded.shape[1:]), extents, -1)
        padded = padded.expand(batch.count, *padded.shape[1:])
    where = where or STACKED
    if where != STACKED and size_of(extents[where.axis]) % where.outer:
        where = BatchAxis(where.axis)
    return _merged(padded, where), Layout(extents, where, batch.count, batch.left)


def fits(fill: Fill, extents: Shape) -> bool:
    """Whether a tensor has a place for this fill. A vector needs an axis of its size."""
    return not np.ndim(fill) or len(fill) in extents  # type: ignore[arg-type]


def _filler(fill: Fill, padded: Tensor, extents: Shape) -> Any:
    if type(fill) is int and not fill:
        return scalar_like(padded, 0)
    value = torch.as_tensor(fill, dtype=torch.float64, device="cpu")
    is_whole = not padded.is_floating_point() and not padded.is_complex()
    is_unfit = padded.dtype == torch.bool or (is_whole and (value.frac() != 0).any())
    if is_unfit or not fits(fill, extents):
        return scalar_like(padded, 0)
    if not value.dim():
        return scalar_like(padded, value.to(padded.dtype).item())
    axis = max(axis for axis, extent in enumerate(extents) if extent == len(value))
    return upload(value.to(padded.dtype), padded.device).view(-1, *[1] * (len(extents) - axis - 1))


def _merged(padded: Tensor, where: BatchAxis) -> Tensor:
    if where == STACKED:
        return padded
    size = padded.shape[where.axis + 1]
    padded = padded.unflatten(where.axis + 1, (where.outer, size // where.outer))
    return padded.movedim(0, where.axis + 1).flatten(where.axis, where.axis + 2)


def _shifted(padded: Tensor, extents: Shape, direction: int) -> Tensor:
    """Move the padding from the front to the end, or with direction -1 to the front."""
    for axis, extent in enumerate(extents):
        if isinstance(extent, Ragged) and extent.is_padded:
            gaps = extent.size - np.array(extent.lengths)[:, None]
            padded = take(padded, axis, (np.arange(extent.size) + direction * gaps) % extent.size)
    return padded


def lift(batch: SequenceBatch, tensor: Tensor) -> Sequences:
    """A tensor that is the same for all sequences."""
    if type(tensor) is Sequences:
        return tensor
    if tensor.layout != torch.strided or tensor.is_nested:
        raise LengthsError("rfpad cannot split a sparse or nested tensor. Pass a dense one.")
    return Sequences.make(batch, Padded(tensor[None]), tuple(tensor.shape), None)


def scalars(size: Any, dtype: torch.dtype, device: torch.device) -> Sequences:
    """A `Size` as a tensor with no axes."""
    return Sequences.make(size.batch, Padded(column(size.values, 0, device, dtype)), (), None)
