"""The strategies for running a batch with lengths on the CPU, and the choice between them.

The choice follows from shapes and lengths alone, never from a timing, so that runs repeat.
"""

import functools
from collections.abc import Hashable
from typing import Protocol

from rfpad.core.axes import SlidingAxis, Split
from rfpad.core.plan import PastLength, Plan
from rfpad.engine.backend import Backend, HostOps, Tensor
from rfpad.engine.batch import CheckedLengths, HostLengths, MaskedBatch
from rfpad.engine.dense import run_dense
from rfpad.engine.padded import BoundPlan, ignores_tails, run_padded
from rfpad.engine.strategies import masked, overwritten, packed, per_sequence
from rfpad.engine.strategies.ragged import RaggedBatch
from rfpad.engine.strategies.shapes import Shape, ShapeInfo, analyze
from rfpad.engine.validation import spatial_sizes


class Strategy(Protocol):
    """The functions that each strategy's module has."""

    def applies(self, info: ShapeInfo) -> bool:
        """Return whether the strategy gives the right result for such calls."""

    def cost(self, info: ShapeInfo, rows: HostLengths) -> float:
        """Estimate the time that the call takes, in nanoseconds."""

    def run(self, ragged: RaggedBatch) -> Tensor:
        """Return the padded output, with zeros past each sequence's output length."""


STRATEGIES: dict[str, Strategy] = {
    "per_sequence": per_sequence,
    "overwritten": overwritten,
    "masked": masked,
    "packed": packed,
}

small_calls: dict[Hashable, masked.SmallCall] = {}
"""The small calls that have been prepared, by the keys given to `run_with_lengths`."""

_MOST_SMALL_CALLS = 128


def run_with_lengths(
    backend: Backend,
    bound: BoundPlan,
    x: Tensor,
    lengths: CheckedLengths,
    out_rows: HostLengths | None,
    key: Hashable | None,
) -> Tensor:
    """Run a plan with the cheapest strategy. With a `key`, prepare a small call for next time."""
    if bound.plan.past_length is PastLength.READ and not bound.plan.zero_tail:
        return run_dense(backend, bound, x)
    rows, last = lengths.rows, backend.CHANNELS_LAST
    if rows and out_rows:
        batch = _ragged_batch(backend, bound, x, rows, out_rows)
        if batch is not None and key is not None and _is_small(batch.info):
            _prepare(key, batch, lengths.given)
        if rows.count(spatial_sizes(backend, x, last)[: len(rows[0])]) == len(rows):
            return run_dense(backend, bound, x)
        if batch is not None and (strategy := choose(batch.info, rows)) is not None:
            return strategy.run(batch)
    return run_padded(bound, MaskedBatch(backend, x, lengths.columns(backend, x, last)))


def _ragged_batch(
    backend: Backend, bound: BoundPlan, x: Tensor, rows: HostLengths, out_rows: HostLengths
) -> RaggedBatch | None:
    """Return the input of a strategy, or `None` if no strategy can run this call."""
    if (host := backend.host_ops(x)) is None:
        return None
    shape, weight = backend.shape(x), () if bound.weight is None else backend.shape(bound.weight)
    if backend.CHANNELS_LAST:
        shape, weight = (shape[0], shape[-1], *shape[1:-1]), weight[::-1]
    lowest = backend.lowest(x)
    info = _shape_info(bound.plan, shape, weight, bound.groups, len(rows[0]), lowest, host)
    if info is None:
        return None
    return RaggedBatch(info, BoundPlan(info.plan, *bound[1:]), backend, host, x, rows, out_rows)


def choose(info: ShapeInfo, rows: HostLengths) -> Strategy | None:
    """Return the cheapest strategy, or `None` if `run_padded` is cheaper than all of them."""
    if _is_small(info):
        return masked
    costs, best = info.costs, None
    least = costs.kernel + 2 * (costs.cache_misses + costs.read + costs.write) + costs.call
    for strategy in STRATEGIES.values():
        if strategy.applies(info) and (cost := strategy.cost(info, rows)) < least:
            best, least = strategy, cost
    return best


def _is_small(info: ShapeInfo) -> bool:
    """Whether the kernel is so quick that even comparing the strategies would not pay."""
    return info.has_uniform_padding and info.costs.kernel < info.costs.move


def _prepare(key: Hashable, batch: RaggedBatch, lengths: Tensor) -> None:
    backend = batch.backend
    is_plain = len(backend.shape(lengths)) == 1 and backend.dtype(lengths) in ("int32", "int64")
    if is_plain and max(batch.info.extent[1], batch.info.out_extent[1]) <= masked.SmallCall.LONGEST:
        if len(small_calls) >= _MOST_SMALL_CALLS:
            small_calls.clear()
        small_calls[key] = masked.SmallCall(batch, lengths)


@functools.lru_cache(maxsize=256)
def _shape_info(
    plan: Plan, shape: Shape, weight: Shape, groups: int, ragged: int, lowest: float, host: HostOps
) -> ShapeInfo | None:
    """Analyze a call, or return `None` if the plan does not treat each sequence as if alone."""
    splits = [axis.before for axis in plan.axes if isinstance(axis, SlidingAxis)]
    may_crop = any(isinstance(split, Split) and split.may_crop for split in splits)
    if not ignores_tails(plan) or may_crop or 0 in shape:
        return None
    return analyze(plan, shape, weight, groups, ragged, lowest, host)
