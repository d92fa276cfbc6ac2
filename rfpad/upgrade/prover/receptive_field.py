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


class Reach(NamedTuple):
    """Two outputs with the same reach are the same function of the input."""

    cells: range | tuple[int, ...]
    """The input cells that are read."""
    start: int
    """Where the window lies, which decides the weight that each cell meets."""
    counted: int = 1
    """This axis's factor of a mean's divisor."""
    reads_zero: bool = False
    """The window holds padding that is worth 0."""
    is_read: bool = True
    """The window is more than overhang."""


class Side(NamedTuple):
    """One axis of a plan."""

    plan: Plan
    alone: bool = False
    """Each sequence is run on a tensor of its own length."""

    @property
    def axis(self) -> Axis:
        return self.plan.axes[0]

    def reach(self, size: int, length: int, output: int) -> Reach:
        plan, axis = self.plan, self.axis
        size = length if self.alone else size
        end = length if plan.past_length is PastLength.PADDING else size
        real_end = size if plan.past_length is PastLength.READ else length
        if isinstance(axis, GlobalAxis):
            inside = max(0, end - axis.before)
            counted = end if plan.zero_padding else inside
            cells = range(min(real_end, inside))
            return Reach(cells, -axis.before, counted, counted > inside, end > 0)
        if isinstance(axis, TransposedAxis):
            return _transposed(axis, output + axis.crop, real_end)
        start = output * axis.window.stride - axis.front(end if axis.per_sequence else size)
        if plan.padding_mode != "zeros":
            taps = range(start, start + axis.window.span, axis.window.dilation)
            folded = (fold(tap, end, plan.padding_mode) for tap in taps)
            return Reach(tuple(folded) if end else (), 0)
        return _sliding(axis, start, end, real_end, plan.zero_padding)


def side_of(plan: Plan, index: int, alone: bool = False) -> Side:
    return Side(plan._replace(axes=(plan.axes[index],)), alone)


def fold(position: int, end: int, mode: str) -> int:
    """The cell that a padding mode puts at a position."""
    if mode == "replicate":
        return min(max(position, 0), end - 1)
    if mode == "circular":
        return position % end
    period = max(2 * end - 2, 1)
    return min(position % period, -position % period)


def _sliding(axis: SlidingAxis, start: int, end: int, real_end: int, zeros: bool) -> Reach:
    kernel, _, dilation = axis.window

    def taps_before(position: int) -> int:
        return min(max(-((start - position) // dilation), 0), kernel)

    first = taps_before(0)
    cells = range(start + first * dilation, start + taps_before(real_end) * dilation, dilation)
    inside = taps_before(end) - first
    read = taps_before(end + axis.back(end)) if axis.overhang else kernel
    counted = read if zeros else inside
    return Reach(cells, start, counted, counted > inside, read > 0)


def _transposed(axis: TransposedAxis, position: int, real_end: int) -> Reach:
    """The cells with `cell * stride + tap * dilation == position`, for some tap."""
    _, stride, dilation = axis.window
    common = math.gcd(stride, dilation)
    if position % common:
        return Reach((), position)
    step = dilation // common
    residue = position // common * pow(stride // common, -1, step)
    low = max(0, -((axis.window.span - 1 - position) // stride))
    high = min(real_end, position // stride + 1)
    return Reach(range(low + (residue - low) % step, high, step), position)
