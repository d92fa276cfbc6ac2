"""Recurrent layers run to each sequence's own end, in both directions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from rfpad.torch.ragged.dispatch.op import Count, Op, Result, decline, follow, number
from rfpad.torch.ragged.dispatch.registry import rule
from rfpad.torch.ragged.rules.common import by_rows, extent_from, features, filled
from rfpad.torch.ragged.values.shapes import (
    BatchAxis,
    has_padding,
    lengths_along,
    ragged,
    resized,
    same_lengths,
    size_of,
)
from rfpad.torch.ragged.values.sizes import derive, make_size
from rfpad.torch.ragged.values.storage import Padded
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad_torch import internals


@rule(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
def recurrent(op: Op, x: Sequences, *args: Any) -> Result:
    """Pack the padded batch. torch has one form for a padded input, and one for a packed one."""
    if args and len(x.extents) == 2:
        return _on_packed_input(op, x, *args)
    if len(x.extents) != 3:
        decline()
    first, weights, *options, batch_first = args
    op.require_constant(weights)
    features(op, x, -1)
    rows, time = x.extents[:2] if batch_first else x.extents[1::-1]
    is_lstm = not isinstance(first, Tensor)
    given = [
        by_rows(op, state, 1) if rows == 1 else state for state in (first if is_lstm else [first])
    ]
    if not all(same_lengths(op.lift(state).extents[1], rows) for state in given):
        decline()
    states = [op.lift(state).padded().transpose(0, 1).flatten(1, 2) for state in given]
    padded = x.padded() if batch_first else x.padded().transpose(1, 2)
    padded = padded.flatten(0, 1)
    if has_padding([time]):
        lengths = torch.tensor(lengths_along(time, op.count), device="cpu").clamp(min=1)
        lengths = lengths.repeat_interleave(size_of(rows))
        packed = rnn.pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)
        states = [state[:, packed.sorted_indices] for state in states]
        start = states if is_lstm else states[0]
        data, *last = op.func(packed.data, packed.batch_sizes, start, weights, *options)
        y, _ = rnn.pad_packed_sequence(packed._replace(data=data), True, 0.0, size_of(time))
        last = [state[:, packed.unsorted_indices] for state in last]
    else:
        states = [state.contiguous() for state in states]
        y, *last = op.func(padded, states if is_lstm else states[0], weights, *options, True)
    y = filled(y.unflatten(0, (op.count, -1)), (rows, time, y.shape[-1]), 0)
    holds_rows = x.batch_axis is not None and x.batch_axis.axis == (0 if batch_first else 1)
    where = BatchAxis(1, x.batch_axis.outer) if holds_rows and x.batch_axis else x.batch_axis
    results = [
        op.wrap(
            state.unflatten(1, (op.count, -1)).transpose(0, 1),
            (len(state), rows, state.shape[2]),
            where,
        )
        for state in last
    ]
    y = y if batch_first else y.transpose(1, 2)
    return op.wrap(y, (*x.extents[:2], y.shape[-1]), x.batch_axis), *results


def _require_single_sequences(batch_sizes: Tensor) -> None:
    """Decline unless each `PackedSequence` holds one sequence, whose frames are then its data."""
    if type(batch_sizes) is not Sequences or (batch_sizes.packed() != 1).any():
        decline()


def _on_packed_input(op: Op, data: Sequences, batch_sizes: Tensor, *rest: object) -> Result:
    _require_single_sequences(batch_sizes)
    frames = op.wrap(data.padded()[:, :, None], (data.extents[0], 1, data.extents[1]), BatchAxis(1))
    frames.batch_axis = data.batch_axis and BatchAxis(1)
    y, *last = follow(op.func, frames, *rest, False)
    return op.wrap(y.padded()[:, :, 0], (y.extents[0], y.extents[2]), data.batch_axis), *last


@rule(internals.pack_padded)
def pack(op: Op, x: Sequences, lengths: Tensor, batch_first: bool) -> Result:
    """Each sequence becomes a `PackedSequence` of its own."""
    lengths = op.lift(by_rows(op, lengths, 0))
    if len(x.extents) < 2 or x.extents[0 if batch_first else 1] != 1 or lengths.extents != (1,):
        decline()
    time = x.extents[1 if batch_first else 0]
    counts = lengths.padded().flatten().tolist()
    if not all(
        0 < n <= most for n, most in zip(counts, lengths_along(time, op.count), strict=True)
    ):
        decline()
    extent, where = ragged(counts), x.batch_axis and BatchAxis(0)
    padded = resized(x.padded().squeeze(1 if batch_first else 2), 0, extent.size)
    ones = torch.ones(1, extent.size, dtype=torch.int64, device="cpu")
    return op.wrap(padded, (extent, *x.extents[2:]), where), op.wrap(ones, (extent,), None)


@rule(internals.pad_packed)
def unpack(
    op: Op, data: Sequences, batch_sizes: Tensor, batch_first: bool, value: float, total: Count
) -> Result:
    """Give each sequence its frames back, padded to the `total` length."""
    _require_single_sequences(batch_sizes)
    time, rest = data.extents[0], data.extents[1:]
    counts = make_size(op.batch, lengths_along(time, op.count), size_of(time))
    extent = extent_from(derive(max, counts, number(total)))
    if type(number(total)) is int:
        extent = size_of(extent)
    padded = filled(data.padded(), data.extents, value, [0])
    gaps = [0, 0] * len(rest) + [0, size_of(extent) - size_of(time)]
    padded = torch.constant_pad_nd(padded, gaps, value).unsqueeze(1 if batch_first else 2)
    shape = (1, extent, *rest) if batch_first else (extent, 1, *rest)
    where = data.batch_axis and BatchAxis(0 if batch_first else 1)
    lengths = Padded(torch.tensor(counts.values, device="cpu")[:, None])
    return op.wrap(padded, shape, where), op.wrap(lengths, (1,), data.batch_axis and BatchAxis(0))


def with_split_state(
    module: nn.Module,
    args: Any,
    kwargs: dict[str, Any],
    split: Callable[[Tensor, int, int], Tensor],
) -> tuple[Any, dict[str, Any]]:
    """The arguments of a recurrent layer, whose state may hold the whole batch.

    A model keeps such a state between calls. `split` gets each of its tensors, with the batch axis
    and the number of rows in the layer's input.
    """
    if not isinstance(module, (nn.RNNBase, nn.RNNCellBase)) or not args:
        return args, kwargs
    x, is_cell = args[0], isinstance(module, nn.RNNCellBase)
    if isinstance(x, rnn.PackedSequence):
        rows: Any = x.batch_sizes[0]
    elif isinstance(x, Tensor) and x.dim() == 3 - is_cell:
        rows = x.shape[0 if is_cell or module.batch_first else 1]
    else:
        return args, kwargs

    def own(state: Any) -> Any:
        if type(state) in (tuple, list):
            return type(state)(map(own, state))
        is_whole = type(state) is Tensor and state.dim() == 3 - is_cell
        is_whole = is_whole and state.shape[1 - is_cell] > 1
        return split(state, 1 - is_cell, int(rows)) if is_whole else state

    return (x, *map(own, args[1:])), {name: own(value) for name, value in kwargs.items()}
