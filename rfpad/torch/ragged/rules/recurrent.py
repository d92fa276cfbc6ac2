"""Recurrent layers run to each sequence's own end, in both directions."""

from typing import Any

import torch
from torch.nn.utils import rnn

from rfpad.torch.ragged.following.op import Op, decline
from rfpad.torch.ragged.following.registry import rule
from rfpad.torch.ragged.rules.common import by_rows, features, filled
from rfpad.torch.ragged.values.shapes import (
    BatchAxis,
    has_padding,
    lengths_along,
    size_of,
)


@rule("torch.lstm torch.gru torch.rnn_tanh torch.rnn_relu")
def recurrent(op: Op) -> Any:
    x = op.x
    if len(x.extents) != 3 or op.kwargs:
        decline()  # the model has packed its input itself
    _, first, weights, *options, batch_first = op.args
    op.require_constant(weights)
    features(op, x, -1)
    rows, time = x.extents[:2] if batch_first else x.extents[1::-1]
    is_lstm = op.name == "lstm"
    given = [
        by_rows(op, each, 1) if rows == 1 else each for each in (first if is_lstm else [first])
    ]
    if any(op.lift(each).extents[1] != rows for each in given):
        decline()
    states = [op.lift(each).padded().transpose(0, 1).flatten(1, 2) for each in given]
    padded = x.padded() if batch_first else x.padded().transpose(1, 2)
    padded = padded.flatten(0, 1)
    if has_padding([time]):
        lengths = torch.tensor(lengths_along(time, op.count), device="cpu").clamp(min=1)
        lengths = lengths.repeat_interleave(size_of(rows))
        packed = rnn.pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)
        states = [each[:, packed.sorted_indices] for each in states]
        start = states if is_lstm else states[0]
        data, *last = op.func(packed.data, packed.batch_sizes, start, weights, *options)
        y, _ = rnn.pad_packed_sequence(packed._replace(data=data), True, 0.0, size_of(time))
        last = [each[:, packed.unsorted_indices] for each in last]
    else:
        states = [each.contiguous() for each in states]
        y, *last = op.func(padded, states if is_lstm else states[0], weights, *options, True)
    y = filled(y.unflatten(0, (op.count, -1)), (rows, time, y.shape[-1]), 0)
    holds_rows = x.batch_axis is not None and x.batch_axis.axis == (0 if batch_first else 1)
    where = BatchAxis(1, x.batch_axis.outer) if holds_rows and x.batch_axis else x.batch_axis
    results = [
        op.wrap(
            each.unflatten(1, (op.count, -1)).transpose(0, 1),
            (len(each), rows, each.shape[2]),
            where,
        )
        for each in last
    ]
    y = y if batch_first else y.transpose(1, 2)
    return op.wrap(y, (*x.extents[:2], y.shape[-1]), x.batch_axis), *results
