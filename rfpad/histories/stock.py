"""Decides whether one of rfpad's layers computes what a stock torch or Keras layer does.

Converting a model, in either direction and in either framework, relies on this one rule. It
compares plans, so it names no flag.
"""

from collections.abc import Iterator

from rfpad.core.axes import Axis, GlobalAxis, SlidingAxis
from rfpad.core.layer import Layer
from rfpad.core.plan import NotModelledError, PastLength, Plan
from rfpad.histories.base import Behavior
from rfpad.histories.default import RfpadBehavior

LIKE_STOCK = RfpadBehavior.at(3)
"""Without lengths, this version computes what the layers of torch and Keras do."""


def same_results(
    layer: Layer, behavior: Behavior, stock: Layer, *, stock_reads_mask: bool = False
) -> bool:
    """Whether a layer under a behavior gives a stock layer's results, on inputs without lengths.

    Args:
        layer: The arguments of rfpad's layer.
        behavior: The behavior that it runs under.
        stock: The stock layer's arguments in rfpad's terms. Keras's `"same"` is `"same_upper"`.
        stock_reads_mask: The stock layer ends each sequence at its length, so rfpad's must too.
    """
    try:
        plan = behavior.plan(layer)
    except NotModelledError:
        return False
    if stock_reads_mask and plan.past_length is not PastLength.PADDING:
        return False
    return _normalized(plan) == _normalized(LIKE_STOCK.plan(stock))


def with_one_pin(behavior: Behavior) -> Iterator[Behavior]:
    """Yield the behavior, and then each way to turn on one more of rfpad's own flags.

    A converted layer takes the first of these that keeps its results. Another toolkit's behavior
    gets no pins.
    """
    yield behavior
    if isinstance(behavior, RfpadBehavior):
        yield from (behavior.with_flags(**{name: True}) for name in behavior.flags)


def _normalized(plan: Plan) -> Plan:
    """Drop all that cannot affect a result without lengths, so that equal results compare equal."""
    axes = tuple(map(with_fixed_padding, plan.as_called(0).axes))
    pads_a_pool = plan.op.endswith("pool") and any(map(_is_padded, axes))
    return Plan(plan.op, axes, plan.zero_padding and pads_a_pool, plan.padding_mode)


def with_fixed_padding(axis: Axis) -> Axis:
    """Give the padding behind as a number too, where the padding in front is one."""
    if isinstance(axis, SlidingAxis) and isinstance(axis.before, int) and axis.after is None:
        # This gives ceil(size / stride) windows too. No window reads the surplus.
        return axis._replace(after=axis.window.span - 1 - axis.before)
    return axis


def _is_padded(axis: Axis) -> bool:
    if isinstance(axis, SlidingAxis):
        return (axis.before, axis.after) != (0, 0)
    return isinstance(axis, GlobalAxis) and axis.before != 0
