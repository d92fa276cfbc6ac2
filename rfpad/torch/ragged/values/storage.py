"""The three ways to hold one tensor for each sequence. Each can be turned into the others."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rfpad.torch.ragged.values.shapes import (
    Shape,
    cell_counts,
    has_padding,
    ragged_axes,
    real_positions,
    shape_alone,
    sizes_of,
)


class Padded(NamedTuple):
    """One tensor `[sequences, *shape]`. Its padding may hold anything.

    The first axis has size 1 if all sequences read the same cells, as for `arange(length)`.
    """

    tensor: Tensor

    def map(self, change: Callable[[Tensor], Tensor]) -> "Padded":
        return Padded(change(self.tensor))

    def padded(self, shape: Shape, count: int) -> Tensor:
        return self.tensor

    def rows(self, shape: Shape, count: int) -> Sequence[Tensor]:
        rows = list(self.tensor.unbind(0)) * (count // len(self.tensor))
        for axis in ragged_axes(shape):
            lengths = shape[axis].lengths  # type: ignore[union-attr]
            rows = [row.narrow(axis, 0, n) for row, n in zip(rows, lengths, strict=True)]
        return rows

    def packed(self, shape: Shape, count: int) -> Tensor:
        outer, inner = split_for_packing(shape)
        cells = count * math.prod(sizes_of(outer))
        flat = self.tensor.expand(count, *self.tensor.shape[1:]).reshape(cells, *inner)
        if not has_padding(outer):
            return flat
        return flat.index_select(0, real_positions(flat.device, outer, count))


class Packed(NamedTuple):
    """The real cells of all sequences, end to end: `[cells, *axes after the last ragged one]`."""

    tensor: Tensor

    def map(self, change: Callable[[Tensor], Tensor]) -> "Packed":
        return Packed(change(self.tensor))

    def padded(self, shape: Shape, count: int) -> Tensor:
        outer, inner = split_for_packing(shape)
        flat = self.tensor
        if has_padding(outer):
            zeros = flat.new_zeros(count * math.prod(sizes_of(outer)), *inner)
            flat = zeros.index_put_((real_positions(flat.device, outer, count),), flat)
        return flat.reshape(count, *sizes_of(shape))

    def rows(self, shape: Shape, count: int) -> Sequence[Tensor]:
        pieces = self.tensor.split_with_sizes(cell_counts(split_for_packing(shape)[0], count))
        return [piece.reshape(shape_alone(shape, row)) for row, piece in enumerate(pieces)]

    def packed(self, shape: Shape, count: int) -> Tensor:
        return self.tensor


class Apart(NamedTuple):
    """Each sequence's own tensor."""

    tensors: Sequence[Tensor]

    @property
    def tensor(self) -> Tensor:
        """One of them, to ask for the dtype or the device."""
        return self.tensors[0]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Apart":
        return Apart([change(tensor) for tensor in self.tensors])

    def padded(self, shape: Shape, count: int) -> Tensor:
        sizes = sizes_of(shape)
        if not has_padding(shape):
            return torch.stack(list(self.tensors))
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors):
            # Writing into slices would make the backward pass copy the whole batch for each.
            return torch.stack([_grown(tensor, sizes) for tensor in self.tensors])
        result = self.tensor.new_zeros(count, *sizes)
        for row, tensor in enumerate(self.tensors):
            result[row][tuple(map(slice, tensor.shape))] = tensor
        return result

    def rows(self, shape: Shape, count: int) -> Sequence[Tensor]:
        return self.tensors

    def packed(self, shape: Shape, count: int) -> Tensor:
        outer, inner = split_for_packing(shape)
        pairs = zip(self.tensors, cell_counts(outer, count), strict=True)
        return torch.cat([tensor.reshape(cells, *inner) for tensor, cells in pairs])


Storage = Padded | Packed | Apart


def split_for_packing(shape: Shape) -> tuple[Shape, list[int]]:
    """The axes up to the last ragged one, which packing merges, and the sizes of the others."""
    end = max(ragged_axes(shape), default=-1) + 1
    return shape[:end], sizes_of(shape[end:])


def _grown(tensor: Tensor, sizes: Sequence[int]) -> Tensor:
    if not tensor.numel():  # torch 2.6 cannot pad an empty axis
        return tensor.new_zeros(sizes) + tensor.sum().to(tensor.dtype)
    gaps = [size - own for size, own in zip(sizes, tensor.shape, strict=True)]
    return torch.constant_pad_nd(tensor, [cells for gap in gaps[::-1] for cells in (0, gap)])
