"""Choosing a few sizes, lengths and outputs of an axis that represent all possible ones.

The prover cannot try every input. It does not have to, for three reasons:

- Plans repeat with the stride: once a sequence is longer than a window, adding a stride to its
  length only adds a window that is like those before it.
- While the windows stay where they are, a longer tensor only turns padding into cells past the
  length. So the tensor that ends with the sequence and one that ends far behind it cover the rest.
- One output is like the next until a cell of its window crosses an edge of the input.
"""

import itertools
from collections.abc import Iterable, Iterator

from rfpad.core.axes import Axis, GlobalAxis, SlidingAxis, Split, TransposedAxis
from rfpad.core.plan import PastLength
from rfpad.proof.receptive_field import AxisPlan

Case = tuple[int, int]
"""A tensor's size, and the length of a sequence in it."""

_DRAWABLE_SPAN = 8


def settled_length(*axes: Axis) -> int:
    """Return a length from which on a longer sequence shows nothing new on these axes."""
    lengths = []
    for axis in axes:
        if isinstance(axis, GlobalAxis):
            lengths.append(axis.before + 3)
        elif isinstance(axis, TransposedAxis):
            cells = axis.window.span + abs(axis.crop) + abs(axis.extra)
            lengths.append(cells // axis.window.stride + 3)
        else:
            spans = 1 if axis == axes[0] == axes[-1] else 2
            lengths.append(spans * axis.window.span + 3 * axis.window.stride)
    return max(lengths)


def short_length(axis: Axis) -> int:
    """Return the length of the shortest input that fills one window of the axis."""
    if isinstance(axis, SlidingAxis):
        return axis.window.span
    return axis.before + 2 if isinstance(axis, GlobalAxis) else 2


def first_cases(old: AxisPlan, new: AxisPlan, size: int | None, ragged: bool) -> Iterator[Case]:
    """Yield cases of one small size, at which most differences already show."""
    size = size or _likely_sizes(old.axis)[0]
    return iter([(size, size), (size, size - 1)] if ragged and size > 1 else [(size, size)])


def likely_cases(old: AxisPlan, new: AxisPlan, size: int | None, ragged: bool) -> Iterator[Case]:
    """Yield a few more small cases, which are still easy to draw in a report."""
    gaps = sorted({0, 1, 2, _stride(old.axis)}) if ragged else [0]
    for each in _likely_sizes(old.axis) if size is None else [size]:
        yield from ((each, each - gap) for gap in gaps if gap < each)


def _likely_sizes(axis: Axis) -> list[int]:
    short, stride = short_length(axis), _stride(axis)
    even = short + -short % stride
    sizes = [short + more for more in (0, 1, 2, stride)] + [even, even + 1, even + stride - 1]
    if short > _DRAWABLE_SPAN:  # a witness costs outputs times kernel cells
        sizes += [2, 3]
    return sorted(set(sizes))


def _stride(axis: Axis) -> int:
    return axis.window.stride if isinstance(axis, SlidingAxis) else 1


def all_cases(old: AxisPlan, new: AxisPlan, size: int | None, ragged: bool) -> Iterator[Case]:
    """Yield cases that represent every size from 1 on, and every length from 0 on."""
    settled = settled_length(old.axis, new.axis)
    if size is not None:
        near_the_ends = {*range(min(size, settled)), *range(max(0, size - settled), size + 1)}
        yield from ((size, n) for n in (sorted(near_the_ends, reverse=True) if ragged else [size]))
        return
    gaps = [0]
    sides = (old, new)
    if ragged and any(s.alone or s.plan.as_called(0) != s.plan for s in sides):
        far = settled + max(getattr(side.axis, "slack", 0) for side in sides) + settled
        gaps += [1, far]
        # Where the tensor's size moves the windows, each of its residues is a case of its own.
        if stride := max(period(old), period(new)):
            gaps += [*range(2, stride), *range(far + 1, far + stride)]
    for gap, length in itertools.product(gaps, [*range(1, settled + 1), 0]):
        if length + gap:
            yield length + gap, length


def outputs(old: AxisPlan, new: AxisPlan, size: int, length: int) -> list[int]:
    """List the outputs whose windows cross an edge, and their neighbours."""
    count, tail = old.axis.output_size(size), old.axis.output_size(length)
    found = {0, tail - 1, tail, count - 1}
    if count <= 8:
        return list(range(count))
    for side in (old, new):
        found.update(_at_edges(side, length if side.alone else size, length))
    return sorted(output for output in found if 0 <= output < count)


def period(side: AxisPlan) -> int:
    """Return the stride if the tensor's size moves the windows, and otherwise 0."""
    axis = side.axis
    if isinstance(axis, SlidingAxis) and isinstance(axis.before, Split) and not side.alone:
        own = axis.per_sequence and side.plan.past_length is PastLength.PADDING
        return 0 if own else axis.window.stride
    return 0


def _at_edges(side: AxisPlan, size: int, length: int) -> Iterator[int]:
    axis = side.axis
    if isinstance(axis, GlobalAxis):
        return
    _, stride, dilation = axis.window
    span = axis.window.span
    if isinstance(axis, TransposedAxis):
        edges = [cell * stride - axis.crop for cell in (0, length, size)]
        for edge in (0, *edges, axis.output_size(length), axis.output_size(size)):
            yield from range(edge - span - stride, edge + span + stride)
        return
    end = length if side.plan.past_length is PastLength.PADDING else size
    front = axis.front(end if axis.per_sequence else size)
    offsets: Iterable[int] = range(0, span, dilation) if dilation > 1 else (0, span - 1)
    if side.plan.padding_mode != "zeros":
        offsets = (*range(0, span, stride), span - 1)
    for edge, offset in itertools.product({0, length, size, end + axis.back(end)}, offsets):
        crossing = (edge + front - offset) // stride
        yield from (crossing - 1, crossing, crossing + 1)
