"""Runs a plan on the padded batch with masks. This works on any device, and in compiled code."""

from typing import NamedTuple

from rfpad.core.plan import PastLength, Plan
from rfpad.engine import global_pools, sliding, transposed
from rfpad.engine.backend import Tensor
from rfpad.engine.batch import PaddedBatch


class BoundPlan(NamedTuple):
    """A plan and its weights, in the backend's layout."""

    plan: Plan
    weight: Tensor = None
    bias: Tensor = None
    groups: int = 1


def run_padded(bound: BoundPlan, batch: PaddedBatch) -> Tensor:
    """Run a plan without reading any value on the host."""
    plan, backend = bound.plan, batch.backend
    lengths = batch.lengths
    if plan.past_length is PastLength.READ:
        batch = PaddedBatch(backend, batch.x)
    if plan.op == "conv":
        y = sliding.conv(plan, batch, bound.weight, bound.bias, bound.groups)
    elif plan.op == "conv_transpose":
        y = transposed.conv_transpose(plan, batch, bound.weight, bound.bias, bound.groups)
    else:
        y = _POOLS[plan.op](plan, batch)
    if not plan.zero_tail or plan.op.startswith("global"):
        return y
    return batch.fill(y, [plan.axes[i].output_size(each) for i, each in enumerate(lengths)], 0)


_POOLS = {
    "max_pool": sliding.max_pool,
    "avg_pool": sliding.avg_pool,
    "global_max_pool": global_pools.global_max_pool,
    "global_avg_pool": global_pools.global_avg_pool,
}
