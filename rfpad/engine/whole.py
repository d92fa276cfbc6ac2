"""Run a plan on the whole batch at once: the way that works everywhere, compiled code included."""

from typing import NamedTuple

from rfpad.core.plan import PastLength, Plan
from rfpad.engine import global_pools, sliding, transposed
from rfpad.engine.backend import Tensor
from rfpad.engine.batch import Batch


class Job(NamedTuple):
    """A plan and its weights, in the backend's layout."""

    plan: Plan
    weight: Tensor = None
    bias: Tensor = None
    groups: int = 1


def run_whole(job: Job, batch: Batch) -> Tensor:
    plan, backend = job.plan, batch.backend
    lengths = batch.lengths
    if plan.past_length is PastLength.READ:
        batch = Batch(backend, batch.x)
    if plan.op == "conv":
        y = sliding.conv(plan, batch, job.weight, job.bias, job.groups)
    elif plan.op == "conv_transpose":
        y = transposed.conv_transpose(plan, batch, job.weight, job.bias, job.groups)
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
