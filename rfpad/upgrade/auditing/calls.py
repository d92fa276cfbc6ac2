"""A conv or pool call, in the one form that the recorder takes from rfpad and from RETURNN."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from behavior_versions import Behavior
from rfpad import engine
from rfpad.core.layer import Layer
from rfpad.core.source import Inputs, Unreadable
from rfpad.engine.backend import Tensor
from rfpad.engine.validation import ragged_rank
from rfpad.upgrade.auditing.call_sites import has_own_behavior

Flags = tuple[tuple[str, bool], ...]
Shape = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Origin:
    """The behavior that a call or a read ran at."""

    behavior: Behavior
    pins: tuple[tuple[str, Any], ...] = dataclasses.field(hash=False)
    """The flags that the program sets, which an upgrade keeps. A value may have no hash."""


class CallSetup(NamedTuple):
    """The part of a call that stays the same from one step to the next."""

    op: str
    layer: Layer | Unreadable
    origin: Origin | None = None
    fixed: Flags = ()
    """The flags that the call's own arguments decide, at every version."""
    is_given: bool = False
    """The call or its layer was given `behavior=`."""
    is_reordered: bool = False
    """The layer's axes are in another order than the call's: those with lengths come first."""


class Tensors(NamedTuple):
    """What `engine.compute` needs to repeat a call."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    lengths: Any
    channels_last: bool = False


class ObservedCall(NamedTuple):
    """One call. Nothing that outlives it may hold its tensors."""

    setup: CallSetup
    inputs: Inputs = Inputs(())
    shape: Shape = ()
    x: Tensor = None
    tensors: Callable[[], Tensors] | None = None


def known_sizes(shape: Iterable[Any]) -> Shape:
    """Return plain numbers, and `None` where a graph leaves a size open."""
    sizes = (getattr(size, "value", size) for size in shape)  # TensorFlow 1 wraps them
    return tuple(int(size) if isinstance(size, int) else None for size in sizes)


@functools.lru_cache(64)
def origin_of(behavior: Behavior) -> Origin:
    """Return the origin of a behavior that was chosen in code."""
    return Origin(behavior, tuple(behavior.pins.items()))


def read_rfpad(call: engine.Call) -> ObservedCall:
    """Describe a call of one of rfpad's ops or layers."""
    layer, shape = call.layer, known_sizes(call.x.shape)
    sizes = shape[1:-1] if call.channels_last else shape[2:]
    ragged = 0
    if call.out_lengths is not None:
        columns = ragged_rank(known_sizes(call.out_lengths.shape))
        ragged = layer.rank if columns is None else columns
    return ObservedCall(
        CallSetup(layer.op, layer, origin_of(call.behavior), is_given=has_own_behavior()),
        Inputs((None,) * ragged + sizes[ragged:], ragged),
        shape,
        call.x,
        lambda: Tensors(call.x, call.weight, call.bias, call.lengths, call.channels_last),
    )
