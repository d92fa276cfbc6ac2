"""Ops that pick cells by a tensor of indices or by a mask."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch.ragged.dispatch.op import (
    Count,
    Found,
    Op,
    Result,
    axis_in,
    constant,
    decline,
    follow,
)
from rfpad.torch.ragged.dispatch.registry import rule
from rfpad.torch.ragged.rules.common import (
    aligned,
    broadcast,
    by_rows,
    extents_of,
    filled,
    holds_batch,
    matched,
    moved,
    shared_batch_axis,
)
from rfpad.torch.ragged.values.device import column
from rfpad.torch.ragged.values.shapes import (
    STACKED,
    BatchAxis,
    Extent,
    Ragged,
    Shape,
    lengths_along,
    ragged,
    ragged_axes,
    resized,
    size_of,
)
from rfpad.torch.ragged.values.storage import Packed
from rfpad.torch.ragged.values.tensor import Sequences


def width(item: Any) -> int:
    """How many axes an item of an index uses up."""
    if isinstance(item, Tensor) and item.dtype == torch.bool:
        return len(extents_of(item))
    return 0 if item is None or item is ... else 1


def mask_for(op: Op, x: Sequences, mask: Tensor, first: int) -> Tensor:
    """A mask for the axes of `x` from `first` on, with their extents."""
    held = -1 if x.batch_axis is None else x.batch_axis.axis
    if held >= first and op.count > 1 and x.extents[held] == 1:
        mask = by_rows(op, mask, held - first)
    for axis in range(width(mask)):
        mask = matched(op, mask, axis, x.extents[first + axis])
    return mask


def by_tensors(op: Op, x: Sequences, items: Sequence[Tensor | None]) -> Found:
    """`x[items]`, where `None` stands for a whole axis."""
    indices: dict[int, Tensor] = {}
    axis = 0
    for item in items:
        if item is not None and item.dtype == torch.bool:
            mask = mask_for(op, x, item, axis)
            indices |= enumerate(follow(Tensor.nonzero, mask, as_tuple=True), axis)
        elif item is not None:
            indices[axis] = item
        axis += 1 if item is None else width(item)
    axes, rest = list(indices), [a for a in range(len(x.extents)) if a not in indices]
    operands, picked, where, _ = broadcast(op, list(indices.values()))
    is_adjacent = axes[-1] - axes[0] < len(axes)
    at = axes[0] if is_adjacent else 0
    others = [x.extents[other] for other in rest]
    shape = (*others[:at], *picked, *others[at:])
    own = x.batch_axis
    if own is not None and own.axis in rest:
        place = rest.index(own.axis)
        own = own._replace(axis=place + len(picked) * (place >= at))
    elif own is not None and own != STACKED:
        own = None if where else BatchAxis(at) if picked[:1] == (1,) else STACKED

    def compute() -> Tensor:
        table = x.padded(may_share=True).permute(0, *(axis + 1 for axis in (*axes, *rest)))
        cells = [
            _positions(op, index, picked, x.extents[axis], may_be_negative=True)
            for axis, index in zip(axes, operands, strict=True)
        ]
        rows = torch.arange(len(table), device=x.device).view(-1, *[1] * len(picked))
        y = table[(rows, *cells)]
        return y.movedim([*range(1, len(picked) + 1)], [*range(at + 1, at + len(picked) + 1)])

    where, is_crossed = shared_batch_axis([own, moved(where, at)])
    return Found(op.give(shape, where, compute), is_crossed or holds_batch(x, axes), is_copy=True)


def _positions(
    op: Op, index: Tensor, shape: Shape, extent: Extent, *, may_be_negative: bool = False
) -> Tensor:
    """A padded batch of indices into an axis, which never point into its padding by mistake."""
    cells = aligned(op.lift(index), len(shape))
    own = (*[1] * (len(shape) - len(extents_of(index))), *extents_of(index))
    if cells.shape[0] > 1 or isinstance(extent, Ragged) or not _is_inside(cells, extent):
        cells = filled(cells, own, 0)
    if isinstance(extent, Ragged) and extent.is_padded:
        lengths = column(extent.lengths, len(shape), cells.device)
        cells = torch.where(cells < 0, cells + lengths, cells) if may_be_negative else cells
        # Alone such an index is an error. Elsewhere than on the CPU the check would stall.
        if cells.is_cpu and (((cells >= lengths) | (cells < 0)) & (lengths > 0)).any():
            decline()
    return cells


def _is_inside(cells: Tensor, size: int) -> bool:
    return cells.is_cpu and bool(((cells >= 0) & (cells < size)).all())


@rule(torch.nonzero, torch.argwhere)
def nonzero(op: Op, x: Sequences, *, as_tuple: bool = False) -> Result:
    """The number of hits is a new ragged axis."""
    if not x.extents:
        decline()
    found = filled(x.padded(), x.extents, 0).nonzero()
    counts = torch.bincount(found[:, 0], minlength=op.count).tolist()
    shape = (ragged(counts, is_merged=True)._replace(is_selected=True), len(x.extents))
    cells = op.wrap(Packed(found[:, 1:]), shape, x.batch_axis and BatchAxis(0))
    return cells.unbind(1) if as_tuple else cells


@rule(torch.masked_select, composite=True)
def masked_select(op: Op, x: Tensor, mask: Tensor) -> Tensor:
    """Index with the mask, after broadcasting."""
    return follow(Tensor.__getitem__, *follow(torch.broadcast_tensors, x, mask))  # type: ignore[no-any-return]


@rule(torch.index_select, composite=True)
def index_select(op: Op, x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Index one axis with a vector."""
    if index.dim() != 1:
        decline()
    return follow(Tensor.__getitem__, x, (*[slice(None)] * axis_in(op.lift(x), dim), index))  # type: ignore[no-any-return]


@rule(torch.gather)
def gather(op: Op, x: Sequences, dim: int, index: Tensor) -> Found:
    """The result has the shape of the index."""
    axis, index = axis_in(x, dim), op.lift(index)
    pairs = list(zip(x.extents, index.extents, strict=True))
    for own, wanted in pairs[:axis] + pairs[axis + 1 :]:
        if any(map(int.__lt__, lengths_along(own, op.count), lengths_along(wanted, op.count))):
            decline()

    def compute() -> Tensor:
        table = x.padded()
        for other, (own, wanted) in enumerate(pairs):
            if other != axis and size_of(own) < size_of(wanted):
                table = resized(table, other, size_of(wanted))
        cells = _positions(op, index, index.extents, x.extents[axis])
        return table.gather(axis + 1, cells.expand(op.count, *cells.shape[1:]))

    y = op.give(index.extents, x.batch_axis or index.batch_axis, compute)
    return Found(y, mixes_rows=holds_batch(x, [axis]))


@rule(torch.scatter, torch.scatter_add)
def scatter(
    op: Op, x: Sequences, dim: int, index: Tensor, src: Tensor | float = 0, *, value: float = 0
) -> Found:
    """Write along an axis on which the index has no padding."""
    axis, index = axis_in(x, dim), op.lift(index)
    source = op.lift(src) if isinstance(src, Tensor) else constant(value or src)
    others = [a for a in range(len(x.extents)) if a != axis]
    is_lined_up = all(x.extents[a] == index.extents[a] for a in others)
    if axis in ragged_axes(index.extents) or not is_lined_up:
        decline()  # padding would be written into real cells
    if isinstance(source, Sequences) and source.extents != index.extents:
        decline()

    def compute() -> Tensor:
        cells = _positions(op, index, index.extents, x.extents[axis])
        given = source.padded() if isinstance(source, Sequences) else source
        return op.call(x.padded(), axis + 1, cells.expand(op.count, *cells.shape[1:]), given)

    y = op.give(x.extents, x.batch_axis or index.batch_axis, compute)
    return Found(y, mixes_rows=holds_batch(x, [axis]))


@rule(functional.embedding, cellwise=True)
def embedding(
    op: Op,
    x: Sequences,
    weight: Tensor,
    *,
    max_norm: float | None,
    scale_grad_by_freq: bool,
    **_: object,
) -> Sequences:
    """Look up the padded batch, with valid indices in its padding."""
    if max_norm is not None or scale_grad_by_freq:
        decline()

    def compute() -> Tensor:
        if op.batch.keeps_padding:
            return op.run_on(x.padded(may_share=True))  # type: ignore[no-any-return]
        return op.run_on(_positions(op, x, x.extents, len(weight)))  # type: ignore[no-any-return]

    return op.give((*x.extents, weight.shape[1]), x.batch_axis, compute)


@rule(functional.one_hot, cellwise=True)
def one_hot(op: Op, x: Sequences, num_classes: Count) -> Sequences:
    """All sequences need the same number of classes."""
    classes = constant(num_classes)
    if classes < 0:
        decline()

    def compute() -> Tensor:
        return functional.one_hot(filled(x.padded(may_share=True), x.extents, 0), classes)

    return op.give((*x.extents, classes), x.batch_axis, compute)
