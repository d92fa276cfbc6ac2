"""What many rules need: lining operands up, masking them, and moving their cells.

The padding of a result may hold any finite number, and its gradient there is 0. A rule that could
break this, as a logarithm of zeros would, cleans up after itself.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rfpad.torch.ragged.dispatch.op import Op, constant, decline
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.values.device import scalar_like
from rfpad.torch.ragged.values.padding import Layout, from_user, split
from rfpad.torch.ragged.values.shapes import (
    STACKED,
    BatchAxis,
    Extent,
    Ragged,
    Shape,
    lengths_along,
    ragged,
    real_cells,
    replaced,
    resized,
    same_lengths,
    size_of,
    take,
)
from rfpad.torch.ragged.values.sizes import SIZE_TYPES
from rfpad.torch.ragged.values.storage import Packed, Padded, split_for_packing
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad_torch import internals


def extents_of(tensor: Tensor) -> Shape:
    return tensor.extents if type(tensor) is Sequences else tuple(tensor.shape)


def extent_from(size: Any) -> Extent:
    """The axis that a number or a `Size` asks for."""
    if type(size) not in SIZE_TYPES:
        return size if type(size) is int and size >= 0 else decline()
    if type(size.values[0]) is not int or min(size.values) < 0:
        decline()
    if size.is_ragged and size.padded is not None and size.padded < max(size.values):
        size.batch.has_answered_unpadded = True  # such as -length % 4
    return ragged(size.values, size.padded or 0) if size.is_ragged else int(size.values[0])


def batch_axis_among(sizes: Sequence[Any]) -> BatchAxis | None:
    """The place of the batch size in a shape that the model has spelt out."""
    for axis, size in enumerate(sizes):
        together = getattr(size, "together", None)
        # A length of `x[0]` has a value for the whole batch too, but does not grow with it.
        if together and (size.batch.count == 1 or together[0] > size.values[0]):
            return BatchAxis(axis)
    return None


def moved(where: BatchAxis | None, by: int) -> BatchAxis | None:
    return where if where is None or where == STACKED else where._replace(axis=where.axis + by)


def without(where: BatchAxis | None, axes: Sequence[int]) -> BatchAxis | None:
    """The batch axis after these axes were dropped."""
    if where is None or where == STACKED:
        return where
    return STACKED if where.axis in axes else moved(where, -sum(a < where.axis for a in axes))


def holds_batch(x: Sequences, axes: Iterable[int]) -> bool:
    return x.batch_axis is not None and x.batch_axis.axis in axes


def shared_batch_axis(places: Iterable[BatchAxis | None]) -> tuple[BatchAxis | None, bool]:
    """The batch axis of a result, from where each operand would put it, and whether they differ."""
    found = [where for where in places if where is not None]
    held = [where for where in found if where != STACKED]
    return next(iter(held or found), None), len({where.axis for where in held}) > 1


def are_alike(operands: Sequence[Any]) -> bool:
    """Whether all are followed, and have one shape and one batch axis."""
    first = operands[0]
    for x in operands:  # a generator would take longer than the op
        if type(x) is not Sequences or x.extents != first.extents:
            return False
        if x.batch_axis != first.batch_axis:
            return False
    return True


class Broadcast(NamedTuple):
    operands: list[Tensor]
    shape: Shape
    batch_axis: BatchAxis | None
    mixes_rows: bool
    """Whether the operands hold the batch on different axes."""


def broadcast(op: Op, operands: Sequence[Tensor], ignored: Sequence[int] = ()) -> Broadcast:
    """Line operands up from their last axes.

    The `ignored` axes are counted from the end, and have size 1 in the result.
    """
    operands = list(operands)
    if are_alike(operands):
        first: Any = operands[0]
        own = enumerate(first.extents, -len(first.extents))
        extents = tuple([1 if axis in ignored else extent for axis, extent in own])
        return Broadcast(operands, extents, first.batch_axis, mixes_rows=False)
    rank = max(len(extents_of(x)) for x in operands)
    followed = [x for x in operands if type(x) is Sequences]
    widest = sorted(followed, key=lambda x: -len(x.extents))
    where, mixes = shared_batch_axis([moved(x.batch_axis, rank - len(x.extents)) for x in widest])
    if where is not None and where != STACKED and op.count > 1:
        axis = where.axis - rank
        if axis not in ignored and all(x.extents[axis:][:1] == (1,) for x in followed):
            operands = [by_rows(op, x, axis) for x in operands]
    shape: list[Extent] = []
    for axis in range(-rank, 0):
        shapes = [extents_of(x) for x in operands]
        found = [own[axis] for own in shapes if len(own) >= -axis and own[axis] != 1]
        extent = next((size for size in found if type(size) is Ragged), found[0] if found else 1)
        shape.append(1 if axis in ignored else extent)
        if axis not in ignored and found.count(extent) < len(found):
            operands = [
                matched(op, x, axis, extent) if len(own) >= -axis and own[axis] != 1 else x
                for x, own in zip(operands, shapes, strict=True)
            ]
    return Broadcast(operands, tuple(shape), where, mixes)


def by_rows(op: Op, tensor: Tensor, axis: int) -> Tensor:
    """A plain tensor with a row for each sequence, as a model may keep one, is split by row."""
    if op.batch.size_was_read and tensor in op.batch.journal.made:
        return tensor  # as in `zeros(len(x), 3)`, it was made for a batch of one
    if type(tensor) is Sequences or isinstance(internals.base_of(tensor), nn.Parameter):
        return tensor
    if not -tensor.dim() <= axis < tensor.dim() or tensor.shape[axis] != op.batch.whole.count:
        return tensor
    if op.batch.whole is not op.batch:
        op.batch.diverge("it uses a tensor with a row for each sequence of the whole batch")
    rows = split(op.batch, tensor, {}, axis % tensor.dim(), left=False)
    rows.is_cellwise = True
    op.replace(tensor, rows)
    return rows


def matched(op: Op, tensor: Tensor, axis: int, extent: Extent) -> Tensor:
    """An operand whose axis meets `extent` cell by cell, with that extent."""
    own = extents_of(tensor)[axis]
    if own == extent:
        return tensor
    x = op.lift(tensor)
    axis %= len(x.extents)
    padded = x.padded(may_share=True)
    if not same_lengths(own, extent):
        # As long as the padded batch, as a mask or a target at the output's rate is.
        is_whole = isinstance(extent, Ragged) and own == extent.size and not extent.is_merged
        if not is_whole or set(lengths_along(extent, op.count)) <= {1, own}:
            decline()
        if x.batch_axis is not None:
            padded = _cropped(x, axis, extent)
    held = Padded(resized(padded, axis, size_of(extent)))
    result = Sequences.make(op.batch, held, replaced(x.extents, axis, extent), x.batch_axis)
    result.is_cellwise = x.is_cellwise
    op.replace(tensor, result)
    return result


def _cropped(x: Sequences, axis: int, extent: Extent) -> Tensor:
    if not x.is_cellwise:
        if not x.batch.has_uncropped_rows:
            decline()
        raise LengthsError(
            f"a tensor of size {size_of(extent)} meets a ragged axis cell by cell, but it was "
            "computed from an argument whose lengths are not known. Give that argument to a "
            "submodule, and give its lengths with rfpad.torch.lengths(submodule, n)."
        )
    outline = replaced((1,) * len(x.extents), axis, extent)
    padded = from_user(x.padded(), Layout(outline, STACKED, x.batch.count, x.batch.left))
    return filled(padded, outline, 0)


def aligned(tensor: Tensor, rank: int) -> Tensor:
    """An operand's padded batch, to broadcast against `[sequences, *shape]` of this rank."""
    if type(tensor) is not Sequences:
        return tensor
    padded, missing = tensor.padded(may_share=True), rank - len(tensor.extents)
    return padded[(slice(None), *[None] * missing)] if missing else padded


def filled(padded: Tensor, shape: Shape, value: float, axes: Iterable[int] | None = None) -> Tensor:
    """A padded batch, with `value` in the padding of these axes."""
    real = real_cells(shape, padded.device, axes)
    return padded if real is None else torch.where(real, padded, scalar_like(padded, value))


def cleaned(op: Op, padded: Tensor, shape: Shape) -> Tensor:
    """A result with zeros in its padding, unless an old layer must see that padding as it is."""
    is_float = padded.is_floating_point() or padded.is_complex()
    return filled(padded, shape, 0) if is_float and not op.batch.keeps_padding else padded


def features(op: Op, x: Sequences, axis: int) -> int:
    """The size of an axis that a layer takes for its channels or features."""
    extent = x.extents[axis]
    note_layer(op, x, axis)
    if type(extent) is int:
        return extent
    lengths = set(lengths_along(extent, op.count))
    return size_of(extent) if lengths == {size_of(extent)} else decline()


def note_layer(op: Op, x: Sequences, channels: int) -> None:
    if op.batch.before_layer is not None:
        op.batch.before_layer(isinstance(x.extents[channels], Ragged))


def along(x: Sequences, axes: Sequence[int]) -> tuple[Tensor, int, Any]:
    """A tensor on which to work along these axes, the offset of its axes, and its storage type."""
    held = x.current()
    if type(held) is Packed:
        outer = len(split_for_packing(x.extents)[0])
        if all(axis >= outer for axis in axes):
            return held.tensor, 1 - outer, Packed
    return x.padded(may_share=True), 1, Padded


Positions = Callable[[NDArray[np.int64], NDArray[np.int64]], NDArray[np.int64]]


def remapped(x: Sequences, axis: int, extent: Extent, positions: Positions) -> Tensor:
    """A padded batch whose cell `i` of an axis is the old cell `positions(i, old length)`."""
    lengths = np.array(lengths_along(x.extents[axis], x.batch.count))[:, None]
    cells = positions(np.arange(size_of(extent))[None], lengths)
    cells = np.broadcast_to(cells, (x.batch.count, size_of(extent)))
    padded = take(x.padded(may_share=True), axis, cells)
    # An empty sequence has no cell to pick, and an old layer has always seen zeros here.
    if x.batch.keeps_padding or not lengths.all():
        padded = filled(padded, replaced(x.extents, axis, extent), 0)
    return padded


def per_row(value: Any, count: int) -> NDArray[Any]:
    """A number or a `Size`, as a column with a row for each sequence."""
    values = value.values if type(value) in SIZE_TYPES else (value,) * count
    return np.array(values)[:, None]


def hashable(values: Iterable[Any]) -> tuple[Any, ...]:
    """Arguments as the key of a cache."""
    return tuple([tuple(value) if type(value) is list else value for value in values])


def constants(values: Any) -> Any:
    """A number, or a sequence of numbers, that all sequences share."""
    if isinstance(values, list | tuple):
        return tuple(constant(value) for value in values)
    return constant(values)
