"""Recurrent layers, which run to each input's own end in both directions."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch.export.graph import Builder, Value
from rfpad.torch.export.rules.reductions import require_cells
from rfpad.torch.export.rules.registry import aten, example, family
from rfpad.torch.export.rules.shapes import permute, reshape
from rfpad.torch.export.rules.slicing import cat, flip, select

_LAYERS = {
    aten.lstm.input: torch.lstm,
    aten.gru.input: torch.gru,
    aten.rnn_tanh.input: torch.rnn_tanh,
    aten.rnn_relu.input: torch.rnn_relu,
}


@example(*_LAYERS)
def _shapes(x: Tensor, state: Tensor | Sequence[Tensor], *options: object) -> tuple[Tensor, ...]:
    """On meta tensors, the op itself would take a step for each cell."""
    states = [state] if isinstance(state, Tensor) else state
    y = x.new_empty(*x.shape[:2], states[0].shape[2] * (2 if options[-2] else 1))
    return y, *(state.new_empty(state.shape) for state in states)


@family(_LAYERS)
def _recurrent(
    b: Builder,
    kernel: Callable[..., tuple[Tensor, ...]],
    x: Value,
    state: Value | Sequence[Value],
    weights: Sequence[Value],
    has_bias: bool,
    layers: int,
    dropout: float,
    train: bool,
    both_ways: bool,
    batch_first: bool,
) -> list[Value]:
    """Run each layer and direction by itself, the backward one on flipped inputs."""
    states, directions = [state] if isinstance(state, Value) else state, 1 + both_ways
    x = x if batch_first else permute(b, x, [1, 0, 2])
    b.domain.same(x.shape[2], weights[0].shape[1])
    require_cells(b, x, [1])
    count, lasts = len(weights) // (layers * directions), []
    for layer in range(layers):
        if layer and train and dropout:
            x = Value(x.shape, x.dtype, rows=b.call(functional.dropout, x.rows, dropout))
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            source = b.filled(flip(b, x, [1]) if direction else x)
            first = [b.all_rows(select(b, state, 0, index)).flatten(0, 1)[None] for state in states]
            first = [state.contiguous() for state in first]
            own = [b.weight(weight) for weight in weights[index * count : (index + 1) * count]]
            steps = b.all_rows(source).flatten(0, 1)
            result = b.call(
                kernel,
                steps,
                first if len(first) > 1 else first[0],
                *(own, has_bias, 1, 0.0, train, False, True),
            )
            shape = (*x.shape[:2], states[0].shape[2])
            # The ONNX exporter takes the result's length for a constant. This frees it again.
            times = b.call(torch.arange, steps.shape[1], device=steps.device)
            rows = result[0].index_select(1, times).unflatten(0, (b.batch, -1))
            y = Value(shape, b.dtype, rows=rows)
            lasts.append(reshape(b, select(b, y, 1, -1), (1, shape[0], shape[2])))
            outputs.append(flip(b, y, [1]) if direction else y)
        x = cat(b, outputs, 2)
    reason = "it uses the last cell state of an LSTM, which torch gives only at the padded end"
    cells = [b.unavailable(state.shape, state.dtype, reason) for state in states[1:]]
    return [x if batch_first else permute(b, x, [1, 0, 2]), cat(b, lasts, 0), *cells]
