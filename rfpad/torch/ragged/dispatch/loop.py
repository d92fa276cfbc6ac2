"""Runs any op once per sequence, and works out the shape of the joined result."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import combining, draws
from rfpad.torch.ragged.dispatch.op import Found, Op
from rfpad.torch.ragged.dispatch.registry import name_of
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.shapes import (
    STACKED,
    BatchAxis,
    Extent,
    Ragged,
    Shape,
    cell_counts,
    ragged,
    ragged_axes,
)
from rfpad.torch.ragged.values.sizes import SIZE_TYPES, make_size
from rfpad.torch.ragged.values.storage import Apart
from rfpad.torch.ragged.values.tensor import Aliases, Sequences
from rfpad_torch import internals

_doubled_axes: dict[Any, list[list[int]] | None] = {}
_UNCHECKED = ("lstm", "gru", "rnn_tanh", "rnn_relu", "pack_padded_sequence", "pad_packed_sequence")
"""Kernels that write out of bounds if their arguments do not fit each other."""


def run_per_sequence(op: Op) -> Found:
    """The op's result, whatever the op is."""
    operands = op.contiguous_rows()
    run = op.row_runner(operands)
    memories = {memory_of(tensor) for rows in operands.values() for tensor in rows}
    empty = empty_rows(op.followed, op.count)
    results: dict[int, Any] = {}
    source = draws.generator_of(op.kwargs)
    state = source.get_state() if op.draws_once else None
    for row in range(op.count):
        if op.draws_once:
            source.set_state(state)
        with contextlib.suppress(*([Exception] if row in empty else [])):
            results[row] = run(row)
    first = next(iter(results))
    tensors = trees.tensors_in(results[first])
    telling = (row for row in results if row not in empty and _has_cells(results[row]))
    doubled = _probe(op, next(telling, first)) if tensors else None
    padded = _padded_sizes(op) if tensors else None
    places, refusals = iter(range(len(tensors))), []

    def join(path: trees.Path, leaves: Sequence[Any]) -> Any:
        if not all(isinstance(leaf, Tensor) for leaf in leaves):
            return join_plain(op.batch, dict(zip(results, leaves, strict=True)))
        place, rows = next(places), dict(zip(results, leaves, strict=True))
        sizes = padded[place] if padded and len(padded) == len(tensors) else None
        value = join_tensors(op.batch, rows, op.followed, sizes)
        axes = doubled[place] if doubled and len(doubled) == len(tensors) else None
        if not _place_batch(op, value, axes):
            refusals.append(combining.refusal(f"{name_of(op.func)}()"))
        _note_aliasing(op, value, is_operand=any(memory_of(y) in memories for y in leaves))
        return value

    try:
        result = trees.zip_leaves(join, list(results.values()))
    except trees.StructureError as error:
        op.batch.diverge(f"the results of {name_of(op.func)}() cannot be joined: {error}")
    # Nothing is known of the op, so a loss must run it on the batch.
    mixes_rows = bool(tensors) and all(map(combining.has_whole, op.followed))
    return Found(result, mixes_rows, next(iter(refusals), None))


def _has_cells(result: Any) -> bool:
    return any(tensor.numel() for tensor in trees.tensors_in(result))


def empty_rows(values: Sequence[Sequences], count: int) -> set[int]:
    """The sequences with no cells. Where the model cannot run one, it gets zeros."""
    counts = [cell_counts(value.extents, count) for value in values if ragged_axes(value.extents)]
    empty = {row for own in counts for row, cells in enumerate(own) if not cells}
    return empty if len(empty) < count else set()


def join_plain(batch: SequenceBatch, rows: dict[int, Any]) -> Any:
    """Join values that are not tensors."""
    values = list(rows.values())
    kinds = set(map(type, values))
    if len(kinds) == 1 and not any(isinstance(value, Tensor) for value in values):
        with contextlib.suppress(ValueError):  # arrays have no truth value
            if all(value is values[0] or value == values[0] for value in values):
                return values[0]
    if kinds == {np.ndarray} and all(np.array_equal(array, values[0]) for array in values):
        return values[0]
    if kinds in ({int}, {float}):
        return make_size(batch, [rows.get(row, 0 * values[0]) for row in range(batch.count)])
    raise trees.StructureError(f"a {type(values[0]).__name__} differs between the sequences")


def join_tensors(
    batch: SequenceBatch,
    rows: dict[int, Tensor],
    inputs: Sequence[Sequences],
    padded: Sequence[int] | None = None,
) -> Sequences:
    """Join the results of the sequences. `padded` is the shape that the padded batch would get."""
    tensors = list(rows.values())
    like = tensors[0]
    if len({(tensor.dim(), tensor.dtype, tensor.device) for tensor in tensors}) > 1:
        raise trees.StructureError("a tensor's rank or dtype differs between the sequences")
    if like.layout != torch.strided or like.is_nested or like.is_quantized:
        raise trees.StructureError("a tensor is sparse, nested or quantized")
    padded = padded if padded is not None and len(padded) == like.dim() else None
    extents = tuple(
        _extent(batch.count, rows, axis, inputs, None if padded is None else padded[axis])
        for axis in range(like.dim())
    )
    if len(rows) < batch.count:
        nothing = like.new_zeros(
            [0 if isinstance(extent, Ragged) else extent for extent in extents]
        )
        tensors = [rows.get(row, nothing) for row in range(batch.count)]
    return Sequences.make(batch, Apart(tensors), extents, None)


def _extent(
    count: int, rows: dict[int, Tensor], axis: int, inputs: Sequence[Sequences], padded: int | None
) -> Extent:
    lengths = tuple(rows[row].shape[axis] if row in rows else 0 for row in range(count))
    found = {tensor.shape[axis] for tensor in rows.values()}
    if padded is not None:
        return padded if found == {padded} else ragged(lengths, padded)
    rank = next(iter(rows.values())).dim()
    for value in inputs:
        for place, extent in enumerate(value.extents):
            # Where all lengths are equal, only its place tells a ragged axis from another.
            is_in_place = rank == len(value.extents) and place == axis
            is_alike = isinstance(extent, Ragged) and extent.lengths == lengths
            if is_alike and (len(found) > 1 or is_in_place):
                return extent
    return ragged(lengths) if len(found) > 1 else max(found)


def _trial(op: Op, change: Any) -> list[torch.Size] | None:
    """The shapes of the op's results on other arguments, or `None` if it fails on them."""
    if name_of(op.func).strip("_") in _UNCHECKED:
        return None
    try:
        with torch.no_grad(), draws.kept(draws.generator_of(op.kwargs)):
            args, kwargs = op.mapped(change)
            result = op.func(*args, **kwargs)
    except Exception:
        return None
    return [tensor.shape for tensor in trees.tensors_in(result)]


def _padded_sizes(op: Op) -> list[torch.Size] | None:
    """Where no sequence fills the batch, only the op can tell what size its padded result has."""
    axes = [
        extent for value in op.followed for extent in value.extents if isinstance(extent, Ragged)
    ]
    is_filled = any(all(axis.lengths[row] == axis.size for axis in axes) for row in range(op.count))
    if is_filled and all(size.padded in (None, *size.values) for size in op.sizes):
        return None

    def padded(value: Any) -> Any:
        if type(value) is Sequences:
            return value.padded(may_share=True)[0].contiguous()
        if type(value) in SIZE_TYPES:
            return max(value.values) if value.padded is None else value.padded
        return value

    return _trial(op, padded)


def _probe(op: Op, row: int) -> list[list[int]] | None:
    """For each result, the axes that grow when the op gets two copies of a sequence."""
    held = [x for x in op.followed if x.batch_axis not in (None, STACKED)]
    if not held and not op.uses_batch_size:
        return None

    def outline(value: Any) -> Any:
        if type(value) is Sequences:
            return [extent == 1 for extent in value.extents], value.batch_axis
        if type(value) in SIZE_TYPES:
            return "size", value.together is None
        return ("tensor", value.dim()) if isinstance(value, Tensor) else value

    def copies(times: int) -> Any:
        def change(value: Any) -> Any:
            if type(value) is Sequences:
                own, where = value.rows()[row], value.batch_axis
                return own if where in (None, STACKED) else torch.cat([own] * times, where.axis)
            if type(value) in SIZE_TYPES:
                return value.values[row] * (1 if value.together is None else times)
            return value

        return change

    key = op.func, repr(op.mapped(outline))
    if key not in _doubled_axes:
        if len(_doubled_axes) > 4096:
            _doubled_axes.clear()
        one, two = _trial(op, copies(1)), _trial(op, copies(2))
        is_known = one is not None and two is not None and len(one) == len(two)
        _doubled_axes[key] = list(map(grown_axes, one or (), two or ())) if is_known else None
    return _doubled_axes.get(key)


def grown_axes(one: Sequence[int], two: Sequence[int]) -> list[int]:
    """The axes that hold the batch, from a result's shapes for one and for two sequences."""
    if len(one) != len(two):
        return [STACKED.axis]
    pairs = list(enumerate(zip(one, two, strict=True)))
    ones = [axis for axis, sizes in pairs if sizes == (1, 2)]
    return ones or [axis for axis, (single, double) in pairs if double == 2 * single > 0]


def _place_batch(op: Op, value: Sequences, grown: list[int] | None) -> bool:
    """Give a result its batch axis. Return whether it can have a value for the whole batch."""
    known = [x.batch_axis for x in op.followed if x.batch_axis is not None]
    is_dense = all(map(combining.has_whole, op.followed))
    op.batch.has_guessed_layout = True
    if grown is not None and len(grown) == 1:
        value.batch_axis = BatchAxis(grown[0])
    elif grown is None and known and _has_one_at(value.extents, known[0].axis):
        value.batch_axis = known[0]
    elif known and not is_dense and (not value.extents or grown == []):
        value.batch_axis = STACKED if value.extents else None
        return False
    elif known and ragged_axes(value.extents) == [0] and grown == []:
        value.batch_axis = BatchAxis(0)  # such as the result of unique()
    elif known and (not is_dense or grown is None):
        value.batch_axis = STACKED
    return True


def _has_one_at(shape: Shape, axis: int) -> bool:
    return 0 <= axis < len(shape) and shape[axis] == 1


def memory_of(tensor: Tensor) -> int:
    """A number that tensors share if they share memory."""
    try:
        return internals.storage_id(tensor)
    except (NotImplementedError, RuntimeError, ValueError):  # the last for a lazy weight
        return id(tensor)


def _note_aliasing(op: Op, value: Sequences, *, is_operand: bool) -> None:
    """Note a result that is a view. The loop ran on copies, so the op's schema counts too."""
    packet = getattr(torch.ops.aten, name_of(op.func).strip("_"), None)
    schemas = (
        [internals.schema(getattr(packet, overload)) for overload in packet.overloads()]
        if packet
        else []
    )
    returns = [returned.alias_info for schema in schemas for returned in schema.returns]
    is_view = any(alias is not None and not alias.is_write for alias in returns)
    if schemas and not (is_view or is_operand or name_of(op.func).endswith("_tensors")):
        return
    sources = [tensor for tensor in op.tensors if tensor.dtype == value.dtype or is_view]
    if len(sources) == 1 and type(sources[0]) is Sequences:
        value.share_memory(sources[0], None)
    elif sources:
        value.aliases = Aliases(-1)


def refuse_across_processes(name: str) -> None:
    if name.startswith("batch_norm_"):
        raise LengthsError(
            f"{name}() would count the padding. In place of SyncBatchNorm, use BatchNorm."
        )
