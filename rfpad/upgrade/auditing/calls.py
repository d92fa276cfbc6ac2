"""A conv or pool call, described in the same way whether rfpad or RETURNN ran it."""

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
class ActiveBehavior:
    """The behavior that was active during a call or a read, with the program's own pins."""

    behavior: Behavior
    pins: tuple[tuple[str, Any], ...] = dataclasses.field(hash=False)
    """The flags that the program sets, which an upgrade keeps. A value may be unhashable."""


class CallSetup(NamedTuple):
    """The part of a call that stays the same from one step to the next."""

    op: str
    layer: Layer | Unreadable
    active: ActiveBehavior | None = None
    fixed: Flags = ()
    """The flags that the call's own arguments override, such as RETURNN's `use_mask=`."""
    is_given: bool = False
    """The call or its layer was given `behavior=`."""
    is_reordered: bool = False
    """The axes were reordered, so that those with lengths come first."""


class CallTensors(NamedTuple):
    """What `engine.compute` needs to repeat a call."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    lengths: Any
    channels_last: bool = False


class ObservedCall(NamedTuple):
    """One call. It holds the call's tensors, so it must not be kept after the call."""

    setup: CallSetup
    inputs: Inputs = Inputs(())
    shape: Shape = ()
    x: Tensor = None
    tensors: Callable[[], CallTensors] | None = None


def known_sizes(shape: Iterable[Any]) -> Shape:
    """Return plain numbers, and `None` where a graph leaves a size open."""
    sizes = (getattr(size, "value", size) for size in shape)  # TensorFlow 1 wraps them
    return tuple(int(size) if isinstance(size, int) else None for size in sizes)


def with_own_pins(behavior: Behavior) -> ActiveBehavior:
    """Pair a behavior that was chosen in code with its own pins."""
    return ActiveBehavior(behavior, tuple(behavior.pins.items()))


_with_own_pins_cached = functools.lru_cache(64)(with_own_pins)


def read_rfpad(call: engine.Call) -> ObservedCall:
    """Describe a call of one of rfpad's ops or layers."""
    layer, shape = call.layer, known_sizes(call.x.shape)
    sizes = shape[1:-1] if call.channels_last else shape[2:]
    ragged = 0
    if call.out_lengths is not None:
        columns = ragged_rank(known_sizes(call.out_lengths.shape))
        ragged = layer.rank if columns is None else columns
    return ObservedCall(
        CallSetup(
            layer.op, layer, _with_own_pins_cached(call.behavior), is_given=has_own_behavior()
        ),
        Inputs((None,) * ragged + sizes[ragged:], ragged),
        shape,
        call.x,
        lambda: CallTensors(call.x, call.weight, call.bias, call.lengths, call.channels_last),
    )
