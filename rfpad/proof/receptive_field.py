"""What one output reads along one axis of a plan."""

import math
from typing import NamedTuple

from rfpad.core.axes import Axis, GlobalAxis, SlidingAxis, TransposedAxis
from rfpad.core.plan import PastLength, Plan


class OutputPosition(NamedTuple):
    """One output of one sequence, along one axis."""

    size: int
    length: int
    output: int


class ReceptiveField(NamedTuple):
    """What one output reads. Outputs with equal fields are the same function of the input."""

    cells: range | tuple[int, ...]
    """The input cells that are read."""
    start: int
    """Where the window lies, which decides the weight that each cell meets."""
    counted: int = 1
    """This axis's factor of a mean's divisor."""
    reads_zero: bool = False
    """The window holds padding that is worth 0."""
    is_read: bool = True
    """Part of the window lies on the input or its padding, and not past both."""


class AxisPlan(NamedTuple):
    """A plan that is reduced to one of its axes."""

    plan: Plan
    alone: bool = False
    """Each sequence is run on a tensor of its own length."""

    @property
    def axis(self) -> Axis:
        return self.plan.axes[0]

    def receptive_field(self, size: int, length: int, output: int) -> ReceptiveField:
        plan, axis = self.plan, self.axis
        size = length if self.alone else size
        end = length if plan.past_length is PastLength.PADDING else size
        real_end = size if plan.past_length is PastLength.READ else length
        if isinstance(axis, GlobalAxis):
            inside = max(0, end - axis.before)
            counted = end if plan.zero_padding else inside
            cells = range(min(real_end, inside))
            return ReceptiveField(cells, -axis.before, counted, counted > inside, end > 0)
        if isinstance(axis, TransposedAxis):
            return _transposed(axis, output + axis.crop, real_end)
        start = output * axis.window.stride - axis.front(end if axis.per_sequence else size)
        if plan.padding_mode != "zeros":
            offsets = range(start, start + axis.window.span, axis.window.dilation)
            folded = (fold(offset, end, plan.padding_mode) for offset in offsets)
            return ReceptiveField(tuple(folded) if end else (), 0)
        return _sliding(axis, start, end, real_end, plan.zero_padding)


def axis_plan(plan: Plan, index: int, alone: bool = False) -> AxisPlan:
    return AxisPlan(plan._replace(axes=(plan.axes[index],)), alone)


def fold(position: int, end: int, mode: str) -> int:
    """Return the input cell that reflect, replicate or circular padding repeats at a position."""
    if mode == "replicate":
        return min(max(position, 0), end - 1)
    if mode == "circular":
        return position % end
    period = max(2 * end - 2, 1)
    return min(position % period, -position % period)


def _sliding(axis: SlidingAxis, start: int, end: int, real_end: int, zeros: bool) -> ReceptiveField:
    kernel, _, dilation = axis.window

    def offsets_before(position: int) -> int:
        return min(max(-((start - position) // dilation), 0), kernel)

    first = offsets_before(0)
    cells = range(start + first * dilation, start + offsets_before(real_end) * dilation, dilation)
    inside = offsets_before(end) - first
    read = offsets_before(end + axis.back(end)) if axis.overhang else kernel
    counted = read if zeros else inside
    return ReceptiveField(cells, start, counted, counted > inside, read > 0)


def _transposed(axis: TransposedAxis, position: int, real_end: int) -> ReceptiveField:
    """Find the cells with `cell * stride + offset * dilation == position` for a kernel offset."""
    _, stride, dilation = axis.window
    common = math.gcd(stride, dilation)
    if position % common:
        return ReceptiveField((), position)
    step = dilation // common
    residue = position // common * pow(stride // common, -1, step)
    low = max(0, -((axis.window.span - 1 - position) // stride))
    high = min(real_end, position // stride + 1)
    return ReceptiveField(range(low + (residue - low) % step, high, step), position)
