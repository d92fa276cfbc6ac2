"""How far an output moves on the user's own data: the call is repeated under both behaviors."""

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from rfpad import engine, masking
from rfpad.core.layer import Layer
from rfpad.engine.backend import Backend, Tensor
from rfpad.engine.batch import widened
from rfpad.histories import Behavior
from rfpad.upgrade.auditing.calls import ObservedCall

# A program may set its threads up before it first imports NumPy, so the functions import it.
if TYPE_CHECKING:
    from numpy.typing import NDArray


class Deviation(NamedTuple):
    """The size of the difference between two outputs.

    It is infinite if their shapes differ, or if a value is finite in only one of them.
    """

    max_abs: float = 0.0
    relative: float = 0.0
    """See `behavior_versions.distance.relative_change`."""
    exceeds_rounding: bool = False

    def maximum(self, other: "Deviation") -> "Deviation":
        return Deviation._make(map(max, self, other))


class Movement(NamedTuple):
    """The deviation on the real cells, and on the cells past the output lengths."""

    values: Deviation = Deviation()
    tail: Deviation = Deviation()

    def maximum(self, other: "Movement") -> "Movement":
        return Movement(self.values.maximum(other.values), self.tail.maximum(other.tail))


def measure(observed: ObservedCall, layer: Layer, old: Behavior, new: Behavior) -> Movement | None:
    """Repeat a call under both behaviors. Return `None` if it has no values, as in a graph."""
    import numpy as np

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
            return Movement(Deviation(math.inf, math.inf, True))
        dtype, arrays = backend.dtype(before), [_on_host(backend, y) for y in (before, after)]
        if out_lengths is None:
            return Movement(_deviation(arrays[0], arrays[1], dtype))
        mask = _on_host(backend, masking.mask(out_lengths, before, channels_last=last))
        real = np.broadcast_to(mask, arrays[0].shape)
        return Movement(*(_deviation(arrays[0][at], arrays[1][at], dtype) for at in (real, ~real)))


def _deviation(before: "NDArray[Any]", after: "NDArray[Any]", dtype: str) -> Deviation:
    from behavior_versions import distance

    if not (relative := distance.relative_change(before, after)):
        return Deviation()
    largest = float(distance.cell_gaps(before, after).max())
    return Deviation(largest, relative, not distance.is_rounding(before, after, dtype))


def _on_host(backend: Backend, x: Tensor) -> "NDArray[Any]":
    import numpy as np

    return np.asarray(x.cpu() if backend.__name__ == "rfpad_torch" else x)  # type: ignore[attr-defined]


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
    import numpy as np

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
