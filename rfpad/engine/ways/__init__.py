"""The ways of running a batch with lengths, and the choice between them.

The choice follows from shapes and lengths alone, never from a timing, so that runs repeat.
"""

import functools
from typing import Protocol

from rfpad.core.axes import SlidingAxis, Split
from rfpad.core.plan import PastLength, Plan
from rfpad.engine.backend import Backend, Cutter, Tensor
from rfpad.engine.batch import Batch, Lengths, Rows
from rfpad.engine.dense import run_dense
from rfpad.engine.ways import apart, blanked, masked, packed
from rfpad.engine.ways.outline import Outline, Shape, outline
from rfpad.engine.ways.ragged import Ragged
from rfpad.engine.whole import Job, run_whole


class Way(Protocol):
    """A module of this package."""

    def suits(self, outline: Outline) -> bool:
        """Whether it gives the right result for such calls."""

    def cost(self, outline: Outline, rows: Rows) -> float: ...
    def run(self, ragged: Ragged) -> Tensor: ...


WAYS: dict[str, Way] = {"apart": apart, "blanked": blanked, "masked": masked, "packed": packed}


def run_with_lengths(
    backend: Backend, job: Job, x: Tensor, lengths: Lengths, out_rows: Rows | None
) -> Tensor:
    plan, rows, last = job.plan, lengths.rows, backend.CHANNELS_LAST
    if plan.past_length is PastLength.READ and not plan.zero_tail:
        return run_dense(backend, job, x)
    if rows and out_rows:
        shape, ragged = backend.shape(x), len(rows[0])
        shape = (shape[0], shape[-1], *shape[1:-1]) if last else shape
        if rows.count(shape[2 : 2 + ragged]) == len(rows):
            return run_dense(backend, job, x)
        if (cutter := backend.cutter(x)) is not None:
            weight = () if job.weight is None else backend.shape(job.weight)
            weight = weight[::-1] if last else weight
            found = _outline(plan, shape, weight, job.groups, ragged, backend.lowest(x), cutter)
            if found is not None and (way := choose(found, rows)) is not None:
                job = Job(found.plan, *job[1:])
                return way.run(Ragged(found, job, backend, cutter, x, rows, out_rows))
    return run_whole(job, Batch(backend, x, lengths.columns(backend, x, last)))


def choose(outline: Outline, rows: Rows) -> Way | None:
    """The cheapest way, or `None` if that is the one for compiled code."""
    work = outline.work
    if outline.pads_rows_alike and work.kernel < work.move:
        return masked  # too small to be worth the time that choosing takes
    best, least = None, work.kernel + 2 * (work.spill + work.read + work.write) + work.call
    for way in WAYS.values():
        if way.suits(outline) and (cost := way.cost(outline, rows)) < least:
            best, least = way, cost
    return best


@functools.lru_cache(maxsize=256)
def _outline(
    plan: Plan, shape: Shape, weight: Shape, groups: int, ragged: int, lowest: float, cutter: Cutter
) -> Outline | None:
    """`None` unless a sequence's result is what the plan makes of that sequence alone."""
    splits = [axis.before for axis in plan.axes if isinstance(axis, SlidingAxis)]
    may_crop = any(isinstance(split, Split) and split.may_crop for split in splits)
    if plan.past_length is not PastLength.PADDING or not plan.zero_tail or may_crop or 0 in shape:
        return None
    return outline(plan, shape, weight, groups, ragged, lowest, cutter)
