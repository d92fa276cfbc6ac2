"""How far an output moves on the user's own data: the call is repeated under both behaviors."""

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rfpad import engine, masking
from rfpad.core.layer import Layer
from rfpad.engine.backend import Backend, Tensor
from rfpad.engine.batch import widened
from rfpad.histories import Behavior
from rfpad.upgrade.auditing.calls import ObservedCall


class Deviation(NamedTuple):
    """The size of the difference between two outputs.

    It is infinite if their shapes differ, or if a value is finite in only one of them.
    """

    max_abs: float = 0.0
    relative: float = 0.0
    """The Euclidean norm of the change, divided by the norm of the old output."""

    def maximum(self, other: "Deviation") -> "Deviation":
        return Deviation(*map(max, self, other))


class Movement(NamedTuple):
    """The deviation on the real cells, and on the cells past the output lengths."""

    values: Deviation = Deviation()
    tail: Deviation = Deviation()

    def maximum(self, other: "Movement") -> "Movement":
        return Movement(self.values.maximum(other.values), self.tail.maximum(other.tail))


def measure(observed: ObservedCall, layer: Layer, old: Behavior, new: Behavior) -> Movement | None:
    """Repeat a call under both behaviors. Return `None` if it has no values, as in a graph."""
    ragged, backend = observed.inputs.ragged, engine.backend_of(observed.x)
    if observed.tensors is None or not _has_values(backend, observed.x):
        return None
    if old.plan(layer).as_called(ragged) == new.plan(layer).as_called(ragged):
        return Movement()
    with _without_side_effects(backend, observed.x):
        x, weight, bias, lengths, last = observed.tensors()
        x = widened(backend, _constant(backend, x, x))
        weight, bias = (
            None if each is None else backend.cast(_constant(backend, each, x), backend.dtype(x))
            for each in (weight, bias)
        )
        (before, out_lengths), (after, _) = (
            engine.compute(layer, behavior, x, weight, bias, lengths, channels_last=last)
            for behavior in (old, new)
        )
        if backend.shape(before) != backend.shape(after):
            return Movement(Deviation(math.inf, math.inf))
        if "float" not in backend.dtype(before):
            before, after = backend.cast(before, "float64"), backend.cast(after, "float64")
        if out_lengths is None:
            return Movement(_deviation(backend, before, after))
        real = masking.mask(out_lengths, before, channels_last=last)
        values, tail = (
            _deviation(backend, backend.where(cells, before, 0), backend.where(cells, after, 0))
            for cells in (real, ~real)
        )
        return Movement(values, tail)


def _deviation(backend: Backend, before: Tensor, after: Tensor) -> Deviation:
    if 0 in backend.shape(before):
        return Deviation()
    differs = (before != after) & ((before == before) | (after == after))  # NaN may stay NaN
    largest, change = _norms(backend, backend.where(differs, after - before, 0))
    if not math.isfinite(largest):
        return Deviation(math.inf, math.inf)
    if not largest:
        return Deviation()
    _, size = _norms(backend, backend.where(abs(before) < math.inf, before, 0))
    return Deviation(largest, change / size if size else math.inf)


def _norms(backend: Backend, x: Tensor) -> tuple[float, float]:
    """Return the largest magnitude and the Euclidean norm. Scaling prevents an overflow."""
    x = backend.reshape(abs(x), [1, -1, 1] if backend.CHANNELS_LAST else [1, 1, -1])
    largest = backend.to_list(backend.global_max(x))[0][0][0]
    if not 0 < largest < math.inf:
        return largest, largest
    squares = backend.to_list(backend.total((x / largest) ** 2, [1, 2]))[0][0][0]
    return largest, largest * math.sqrt(squares)


def _has_values(backend: Backend, x: Tensor) -> bool:
    if backend.__name__ != "rfpad_torch":  # type: ignore[attr-defined]
        return not backend.is_tracing()
    import torch

    from rfpad_torch import internals

    return not (
        x.is_meta
        or type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # fake or sharded
        or internals.is_batched_by_vmap(x)
        or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    )


@contextlib.contextmanager
def _without_side_effects(backend: Backend, x: Tensor) -> Iterator[None]:
    """Keep the work out of autograd, autocast, and the modes that count or replay ops."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        if backend.__name__ == "rfpad_torch":  # type: ignore[attr-defined]
            import torch

            from rfpad_torch import internals

            stack.enter_context(internals.no_torch_function())
            stack.enter_context(internals.no_torch_dispatch())
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.autocast(x.device.type, enabled=False))
        yield


def _constant(backend: Backend, value: Tensor, like: Tensor) -> Tensor:
    """Convert a value to a tensor that no TensorFlow gradient tape records."""
    value = backend.as_tensor(value, like)
    is_taped = backend.__name__ == "rfpad_tensorflow"  # type: ignore[attr-defined]
    return sys.modules["tensorflow"].stop_gradient(value) if is_taped else value
