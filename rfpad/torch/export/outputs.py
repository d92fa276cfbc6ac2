"""Makes a traced call look like the stock model's: its results, and what it writes."""

import torch
from torch import Tensor

import rfpad_torch
from rfpad.torch.export import rules
from rfpad.torch.export.graph import Builder, Node, Value
from rfpad.torch.export.provenance import Sources
from rfpad_torch import internals

Fill = float | list[float] | None


def lengths_of(b: Builder, x: Value) -> Node:
    """`[batch]`, `[batch, k]`, or None for a value with no ragged axis."""
    sizes = [b.lengths(x.shape[axis]) for axis in x.ragged()]
    return b.call(torch.stack, sizes, 1) if len(sizes) > 1 else sizes[0].clone() if sizes else None


def takes(fill: Fill, x: Value) -> bool:
    """Whether a ragged value has a place for this fill. A vector needs an axis of its size."""
    return not isinstance(fill, list) or len(fill) in x.shape


def with_padding(b: Builder, x: Value, fill: Fill) -> Value:
    """A result with what belongs in its padded cells."""
    if not x.ragged():
        return x
    if fill is None and (padding := rules.padding_of(x)) is not None:
        return _outside_of(b, x, b.on_padded_batch(padding.rows))
    numbers = fill if isinstance(fill, list) else [fill or 0]
    is_whole = not (x.dtype.is_floating_point or x.dtype.is_complex)
    if not takes(fill, x) or (is_whole and any(number % 1 != 0 for number in numbers)):
        return b.filled(x)
    if not isinstance(fill, list):
        return b.filled(x, int(numbers[0]) if is_whole else numbers[0])
    axis = max(axis for axis, size in enumerate(x.shape) if size == len(fill))
    vector = b.call(torch.tensor, fill, dtype=x.dtype, device=b.device)
    return _outside_of(b, x, vector.reshape(-1, *[1] * (x.rank - axis - 1)))


def _outside_of(b: Builder, x: Value, padding: Node) -> Value:
    return Value(x.shape, x.dtype, rows=b.call(torch.where, b.real(x), x.rows, padding))


def batch_axes(one: list[int], two: list[int]) -> list[int]:
    """The axes on which a result may have the batch, given its shapes for one and two inputs."""
    return [
        axis
        for axis, size in enumerate(two)
        if size == 2
        and one in ([*two[:axis], 1, *two[axis + 1 :]], [*two[:axis], *two[axis + 1 :]])
    ]


def with_batch_on(b: Builder, x: Value, axis: int, of_two: Tensor) -> Node:
    rows = b.all_rows(x)
    if x.rank < of_two.dim():
        return b.call(_squeezed, rows.movedim(0, axis).contiguous(), axis)
    return rows.squeeze(axis + 1).movedim(0, axis).contiguous()


def _squeezed(x: Tensor, axis: int) -> Tensor:
    """Drop a batch of one, as the model does. An exported graph must have one rank for all."""
    return x if rfpad_torch.is_tracing() and internals.is_exporting() else x.squeeze(axis)


def write_back(b: Builder, given: Node, x: Value) -> None:
    """Give the caller's tensor what the model has written into each input's row of it."""
    if x.ragged():
        stock = given.unsqueeze(1) if Sources.DRAWS in x.sources else b.on_padded_batch(x.rows)
        x = _outside_of(b, x, stock)
    b.write_last(given, b.all_rows(x).squeeze(1))
