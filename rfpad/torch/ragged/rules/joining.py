"""Ops that put tensors side by side, or pad them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rfpad.torch.ragged.dispatch.op import REQUIRED, Op, axis_in, constant, decline, follow, number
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
    Ragged,
    is_padded,
    lengths_along,
    ragged,
    replaced,
    size_of,
    take,
)
from rfpad.torch.ragged.values.tensor import Sequences


def _pieces_and_dim(op: Op) -> tuple[list[Tensor], Any]:
    given = dict(zip(("tensors", "dim"), op.args, strict=False)) | op.kwargs
    if set(given) - {"tensors", "dim", "axis"}:
        decline()
    return list(given["tensors"]), given.get("dim", given.get("axis", 0))


@rule("torch.stack", composite=True)
def stack(op: Op) -> Any:
    pieces, dim = _pieces_and_dim(op)
    y = follow(torch.cat, [each.unsqueeze(dim) for each in pieces], dim)
    if len(pieces) > 1 and all(each.batch_axis in (None, STACKED) for each in op.followed):
        y.batch_axis = y.batch_axis and STACKED
    return y


@rule("torch.cat torch.concat torch.concatenate", cellwise=True)
def cat(op: Op) -> Any:
    given, dim = _pieces_and_dim(op)
    kept = [each for each in given if extents_of(each) != (0,)]
    axis, rank = axis_in(op.lift(kept[0]), dim), len(extents_of(kept[0]))
    lined_up, shape, where = broadcast(op, kept, ignored=[axis - rank])
    pieces = [op.lift(each) for each in lined_up]
    if any(replaced(each.extents, axis, 1) != shape for each in pieces):
        decline()
    extents = [each.extents[axis] for each in pieces]
    lengths = np.array([lengths_along(each, op.count) for each in extents])
    total: Any = sum(map(size_of, extents))
    if any(isinstance(each, Ragged) for each in extents):
        is_merged = any(map(is_padded, extents[:-1])) or getattr(extents[-1], "is_merged", False)
        total = ragged(lengths.sum(0).tolist(), total, is_merged=is_merged)
    if where is not None and where.axis == axis:
        where = BatchAxis(axis, where.outer * len(pieces))
    dtypes = {each.dtype for each in given} - {each.dtype for each in kept}

    def compute() -> Tensor:
        tensors = [each.padded(may_share=True) for each in pieces]
        rows = max(map(len, tensors))
        padded = torch.cat([each.expand(rows, *each.shape[1:]) for each in tensors], axis + 1)
        for dtype in dtypes:
            padded = padded.to(torch.promote_types(padded.dtype, dtype))
        if not any(map(is_padded, extents[:-1])):
            return padded
        # Each sequence's cells move up to close the gaps that its padding leaves.
        cells = np.arange(size_of(total))[None]
        gaps = np.array([size_of(each) for each in extents])[:, None] - lengths
        ends = lengths.cumsum(0)
        skipped = sum(
            (cells >= end[:, None]) * gap[:, None] for end, gap in zip(ends, gaps, strict=True)
        )
        return take(padded, axis, cells + skipped)

    return op.give(replaced(shape, axis, total), where, compute)


@rule("F.pad torch.constant_pad_nd")
def pad(op: Op) -> Any:
    x = op.x
    if op.name == "pad":
        cells, mode, value = op.parse(pad=REQUIRED, mode="constant", value=None)
    else:
        mode, (cells, value) = "constant", op.parse(pad=REQUIRED, value=None)
    cells, value = [number(each) for each in cells], constant(number(value)) or 0
    rank, sizes = len(x.extents), x.sizes()
    pairs = {rank - 1 - i: cells[2 * i : 2 * i + 2] for i in range(len(cells) // 2)}
    if len(cells) % 2 or len(pairs) > rank or (mode != "constant" and rank - len(pairs) > 2):
        decline()
    pairs = {a: pair for a, pair in pairs.items() if any(per_row(n, op.count).any() for n in pair)}
    extents = {axis: extent_from(sizes[axis] + sum(pair)) for axis, pair in pairs.items()}
    op.mixes_rows = holds_batch(x, pairs)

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

    shape = tuple(extents.get(axis, each) for axis, each in enumerate(x.extents))
    return op.give(shape, x.batch_axis, compute)


def _with_value(
    x: Sequences, axis: int, extent: Any, before: Any, after: Any, value: Any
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
    x: Sequences, axis: int, extent: Any, before: Any, after: Any, mode: str
) -> Tensor:
    count = x.batch.count
    front, back = per_row(before, count), per_row(after, count)
    lengths = np.array(lengths_along(x.extents[axis], count))[:, None]
    most = {"reflect": lengths - 1, "circular": lengths, "replicate": np.inf}[mode]
    if min(front.min(), back.min()) < 0 or ((np.maximum(front, back) > most) & (lengths > 0)).any():
        decline()

    def positions(i: Any, n: Any) -> Any:
        cell = i - front
        if mode == "reflect":
            return n - 1 - abs(n - 1 - abs(cell))
        return cell % n.clip(1) if mode == "circular" else np.minimum(cell.clip(0), n - 1)

    return remapped(x, axis, extent, positions)
