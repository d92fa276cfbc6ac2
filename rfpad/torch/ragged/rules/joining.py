"""Ops that put tensors side by side, or pad them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch.arithmetic import slicing
from rfpad.torch.ragged.dispatch.op import (
    Count,
    Found,
    Op,
    axis_in,
    constant,
    decline,
    follow,
    number,
    numbers,
)
from rfpad.torch.ragged.dispatch.registry import rule
from rfpad.torch.ragged.rules.common import (
    broadcast,
    extent_from,
    extents_of,
    filled,
    holds_batch,
    per_row,
    remapped,
)
from rfpad.torch.ragged.values.shapes import (
    STACKED,
    BatchAxis,
    Extent,
    Ragged,
    is_padded,
    lengths_along,
    ragged,
    replaced,
    size_of,
    sizes_of,
    take,
)
from rfpad.torch.ragged.values.tensor import Sequences


@rule(torch.stack, composite=True)
def stack(op: Op, tensors: Sequence[Tensor], dim: int = 0) -> Sequences:
    """Join the tensors along a new axis."""
    y: Sequences = follow(torch.cat, [tensor.unsqueeze(dim) for tensor in tensors], dim)
    if len(tensors) > 1 and all(x.batch_axis in (None, STACKED) for x in op.followed):
        y.batch_axis = y.batch_axis and STACKED
    return y


@rule(torch.cat, torch.concat, torch.concatenate, cellwise=True)
def cat(op: Op, tensors: Sequence[Tensor], dim: int = 0) -> Found:
    """Along a ragged axis, each piece starts where the sequence's last one ends."""
    kept = [x for x in tensors if extents_of(x) != (0,)]
    axis, rank = axis_in(op.lift(kept[0]), dim), len(extents_of(kept[0]))
    lined_up, shape, where, mixes_rows = broadcast(op, kept, ignored=[axis - rank])
    pieces = [op.lift(x) for x in lined_up]
    if any(replaced(piece.extents, axis, 1) != shape for piece in pieces):
        decline()
    extents = [piece.extents[axis] for piece in pieces]
    lengths = np.array([lengths_along(extent, op.count) for extent in extents])
    total: Extent = sum(map(size_of, extents))
    if any(isinstance(extent, Ragged) for extent in extents):
        is_merged = any(map(is_padded, extents[:-1])) or getattr(extents[-1], "is_merged", False)
        total = ragged(lengths.sum(0).tolist(), size_of(total), is_merged=is_merged)
    if where is not None and where.axis == axis:
        where = BatchAxis(axis, where.outer * len(pieces))
    dtypes = {x.dtype for x in tensors} - {x.dtype for x in kept}

    def compute() -> Tensor:
        parts = [piece.padded(may_share=True) for piece in pieces]
        rows = max(map(len, parts))
        padded = torch.cat([part.expand(rows, *part.shape[1:]) for part in parts], axis + 1)
        for dtype in dtypes:
            padded = padded.to(torch.promote_types(padded.dtype, dtype))
        if not any(map(is_padded, extents[:-1])):
            return padded
        positions, sizes = np.arange(size_of(total))[None], sizes_of(extents)
        return take(padded, axis, slicing.joined_cells(positions, [*lengths[..., None]], sizes))

    return Found(op.give(replaced(shape, axis, total), where, compute), mixes_rows)


@rule(torch.constant_pad_nd)
def constant_pad(op: Op, x: Sequences, pad: Sequence[Count], value: float = 0) -> Found:
    """The same as `functional.pad` in its default mode."""
    return pad_ends(op, x, pad, value=value)


@rule(functional.pad)
def pad_ends(
    op: Op, x: Sequences, pad: Sequence[Count], mode: str = "constant", value: float | None = None
) -> Found:
    """Add cells at each sequence's own ends."""
    cells, value = numbers([pad]), constant(number(value)) or 0
    rank, sizes = len(x.extents), x.sizes()
    pairs = {rank - 1 - i: cells[2 * i : 2 * i + 2] for i in range(len(cells) // 2)}
    if len(cells) % 2 or len(pairs) > rank or (mode != "constant" and rank - len(pairs) > 2):
        decline()
    pairs = {a: pair for a, pair in pairs.items() if any(per_row(n, op.count).any() for n in pair)}
    extents = {axis: extent_from(sizes[axis] + sum(pair)) for axis, pair in pairs.items()}

    def compute() -> Tensor:
        y = x
        for axis, (before, after) in pairs.items():
            shape = replaced(y.extents, axis, extents[axis])
            if mode == "constant":
                padded = _with_value(y, axis, extents[axis], before, after, value)
            else:
                padded = _with_own_cells(y, axis, extents[axis], before, after, mode)
            y = op.wrap(padded, shape, None)
        return y.padded(may_share=True)

    shape = tuple(extents.get(axis, extent) for axis, extent in enumerate(x.extents))
    return Found(op.give(shape, x.batch_axis, compute), mixes_rows=holds_batch(x, pairs))


def _with_value(
    x: Sequences, axis: int, extent: Extent, before: Count, after: Count, value: float
) -> Tensor:
    count, size = x.batch.count, size_of(x.extents[axis])
    front, padded = per_row(before, count), x.padded(may_share=True)
    if (per_row(after, count) > 0).any():
        padded = filled(padded, x.extents, value, [axis])
    others = [0, 0] * (len(x.extents) - axis - 1)
    most = int(front.max())
    back = size_of(extent) + most - int(front.min()) - size - most
    padded = torch.constant_pad_nd(padded, [*others, most, back], value)
    if (front != most).any():
        padded = take(padded, axis, np.arange(size_of(extent)) + most - front)
    if not np.isfinite(value) and not x.batch.keeps_padding:
        padded = filled(padded, replaced(x.extents, axis, extent), 0)
    return padded


def _with_own_cells(
    x: Sequences, axis: int, extent: Extent, before: Count, after: Count, mode: str
) -> Tensor:
    count = x.batch.count
    front, back = per_row(before, count), per_row(after, count)
    lengths = np.array(lengths_along(x.extents[axis], count))[:, None]
    most = {"reflect": lengths - 1, "circular": lengths, "replicate": np.inf}[mode]
    if min(front.min(), back.min()) < 0 or ((np.maximum(front, back) > most) & (lengths > 0)).any():
        decline()
    return remapped(x, axis, extent, lambda i, n: slicing.padded_cells(i - front, n.clip(1), mode))
