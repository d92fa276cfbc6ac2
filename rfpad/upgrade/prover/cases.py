"""The finitely many sizes, lengths and outputs of an axis that stand for all of them.

Three facts keep them few:

- Plans repeat with the stride: once a sequence is longer than a window, adding a stride to its
  length only adds a window that is like those before it.
- While the windows stay where they are, a longer tensor only turns padding into cells past the
  length. So the tensor that ends with the sequence and one that ends far behind it cover the rest.
- From one output to the next, nothing changes until a tap crosses an edge.
"""

import itertools
from collections.abc import Iterable, Iterator

from rfpad.core.axes import Axis, GlobalAxis, SlidingAxis, Split, TransposedAxis
from rfpad.core.plan import PastLength
from rfpad.upgrade.prover.reach import Side

Case = tuple[int, int]
"""A tensor's size, and the length of a sequence in it."""

_DRAWABLE_SPAN = 8


def settled_length(*axes: Axis) -> int:
    """A length past which these axes only repeat themselves."""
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
    """The length of the shortest input that shows what the axis does."""
    if isinstance(axis, SlidingAxis):
        return axis.window.span
    return axis.before + 2 if isinstance(axis, GlobalAxis) else 2


def first_cases(old: Side, new: Side, size: int | None, ragged: bool) -> Iterator[Case]:
    """One small size, at which most differences show."""
    size = size or _likely_sizes(old.axis)[0]
    return iter([(size, size), (size, size - 1)] if ragged and size > 1 else [(size, size)])


def likely_cases(old: Side, new: Side, size: int | None, ragged: bool) -> Iterator[Case]:
    """A few small cases, which are easy to draw."""
    gaps = sorted({0, 1, 2, _stride(old.axis)}) if ragged else [0]
    for each in _likely_sizes(old.axis) if size is None else [size]:
        yield from ((each, each - gap) for gap in gaps if gap < each)


def _likely_sizes(axis: Axis) -> list[int]:
    short, stride = short_length(axis), _stride(axis)
    even = short + -short % stride
    sizes = [short + more for more in (0, 1, 2, stride)] + [even, even + 1, even + stride - 1]
    if short > _DRAWABLE_SPAN:  # a witness costs outputs times taps
        sizes += [2, 3]
    return sorted(set(sizes))


def _stride(axis: Axis) -> int:
    return axis.window.stride if isinstance(axis, SlidingAxis) else 1


def all_cases(old: Side, new: Side, size: int | None, ragged: bool) -> Iterator[Case]:
    """Cases that cover every size and length. A tensor has at least one cell; a length may be 0."""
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


def outputs(old: Side, new: Side, size: int, length: int) -> list[int]:
    """The outputs at which something changes, with their neighbours."""
    count, tail = old.axis.output_size(size), old.axis.output_size(length)
    found = {0, tail - 1, tail, count - 1}
    if count <= 8:
        return list(range(count))
    for side in (old, new):
        found.update(_at_edges(side, length if side.alone else size, length))
    return sorted(output for output in found if 0 <= output < count)


def period(side: Side) -> int:
    """The stride, if the tensor's size moves the windows; otherwise 0."""
    axis = side.axis
    if isinstance(axis, SlidingAxis) and isinstance(axis.before, Split) and not side.alone:
        own = axis.per_sequence and side.plan.past_length is PastLength.PADDING
        return 0 if own else axis.window.stride
    return 0


def _at_edges(side: Side, size: int, length: int) -> Iterator[int]:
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
    taps: Iterable[int] = range(0, span, dilation) if dilation > 1 else (0, span - 1)
    if side.plan.padding_mode != "zeros":
        taps = (*range(0, span, stride), span - 1)
    for edge, tap in itertools.product({0, length, size, end + axis.back(end)}, taps):
        crossing = (edge + front - tap) // stride
        yield from (crossing - 1, crossing, crossing + 1)
