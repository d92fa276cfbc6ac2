"""The input of a strategy: a batch whose lengths are known on the host."""

from typing import NamedTuple

from rfpad.engine.backend import Backend, HostOps, Region, Tensor
from rfpad.engine.batch import HostLengths
from rfpad.engine.dense import run_dense
from rfpad.engine.padded import BoundPlan
from rfpad.engine.strategies.shapes import ShapeInfo


class RaggedBatch(NamedTuple):
    """A batch and the plan to run on it. A tail is the cells past a sequence's length."""

    info: ShapeInfo
    bound: BoundPlan
    backend: Backend
    host: HostOps
    x: Tensor
    rows: HostLengths
    out_rows: HostLengths

    @property
    def tails_matter(self) -> bool:
        """Whether the tails have to be made neutral before the kernel runs."""
        # A weight's gradient multiplies every cell by something, and 0 times NaN is NaN.
        weight = self.bound.weight
        return self.info.reads_tails or (weight is not None and self.host.needs_gradient(weight))

    def run_dense(self, x: Tensor) -> Tensor:
        return run_dense(self.backend, self.bound, x)


def regions(rows: HostLengths) -> list[Region]:
    """Return where sequences of these lengths lie in a padded batch."""
    return [(row, 0, lengths) for row, lengths in enumerate(rows)]
