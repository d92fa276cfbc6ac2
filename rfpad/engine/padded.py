"""Runs a plan on the padded batch with masks. This works on any device, and in compiled code."""

from typing import NamedTuple, cast

from rfpad.core.axes import SlidingAxis
from rfpad.core.plan import PastLength, Plan
from rfpad.engine import global_pools, sliding, transposed
from rfpad.engine.backend import Tensor
from rfpad.engine.batch import MaskedBatch


class TailHints(NamedTuple):
    """What a caller knows of the tails, the cells past the lengths. It can save their masking."""

    input_is_finite: bool = False
    """The input's tails hold no NaN or infinity, so only windows that reach them need a mask."""
    output_is_unused: bool = False
    """The output's tails may hold any finite numbers instead of zeros."""


NO_HINTS = TailHints()


class BoundPlan(NamedTuple):
    """A plan and its weights, in the backend's layout."""

    plan: Plan
    weight: Tensor = None
    bias: Tensor = None
    groups: int = 1
    hints: TailHints = NO_HINTS


def run_padded(bound: BoundPlan, batch: MaskedBatch) -> Tensor:
    """Run a plan without reading any value on the host."""
    plan, backend = bound.plan, batch.backend
    lengths = batch.lengths
    hints = bound.hints if ignores_tails(plan) else NO_HINTS
    if plan.past_length is PastLength.READ or (
        hints.input_is_finite and _stays_inside(plan, len(lengths))
    ):
        batch = MaskedBatch(backend, batch.x)
    if plan.op == "conv":
        y = sliding.conv(plan, batch, bound.weight, bound.bias, bound.groups)
    elif plan.op == "conv_transpose":
        y = transposed.conv_transpose(plan, batch, bound.weight, bound.bias, bound.groups)
    else:
        y = _POOLS[plan.op](plan, batch)
    if not plan.zero_tail or plan.op.startswith("global"):
        return y
    has_infinite_tails = plan.op == "max_pool" and len(batch.lengths) > 0
    if hints.output_is_unused and not has_infinite_tails:
        return y
    return batch.fill(y, [plan.axes[i].output_size(each) for i, each in enumerate(lengths)], 0)


def ignores_tails(plan: Plan) -> bool:
    """Return whether no cell of a plan's output depends on the tails of its input."""
    return plan.past_length is PastLength.PADDING and plan.zero_tail


def neutral_value(plan: Plan, lowest: float) -> float | None:
    """Return a value that acts as padding when it is written around a sequence, if there is one."""
    if plan.op not in ("conv", "max_pool", "avg_pool") or plan.padding_mode != "zeros":
        return None
    if not plan.zero_padding:
        return lowest if plan.op == "max_pool" else None
    return None if any(cast(SlidingAxis, axis).overhang for axis in plan.axes) else 0


def reads_tails(plan: Plan, ragged: int) -> bool:
    """Return whether a real output of a plan with a neutral value may depend on a tail."""
    axes = cast("tuple[SlidingAxis, ...]", plan.axes)
    if plan.op == "conv" and any(axis.window.kernel > 1 for axis in axes):
        return True  # a fast conv may transform whole tiles, and so spread a NaN
    return not _stays_inside(plan, ragged)


def _stays_inside(plan: Plan, ragged: int) -> bool:
    """Whether the windows of a sequence's real outputs all end within its length."""
    return plan.padding_mode == "zeros" and all(
        isinstance(axis, SlidingAxis) and not axis.reads_past_end for axis in plan.axes[:ragged]
    )


_POOLS = {
    "max_pool": sliding.max_pool,
    "avg_pool": sliding.avg_pool,
    "global_max_pool": global_pools.global_max_pool,
    "global_avg_pool": global_pools.global_avg_pool,
}
