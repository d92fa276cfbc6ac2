"""Where the windows of one axis lie: integer arithmetic that knows no tensor, flag or framework.

A size may be an integer, an array of lengths or a symbol, so nothing here branches on one.
"""

import functools
from typing import Any, NamedTuple

from rfpad.core.layer import Padding, Window

Size = Any


def at_least_zero(n: Size) -> Size:
    """Return `max(n, 0)`, for arrays and symbols too."""
    return (n + abs(n)) // 2


class Split(NamedTuple):
    """Padding in front that depends on the size: half of `total - (size - 1) % stride`.

    Example:
        >>> axis = SlidingAxis(Window(kernel=3, stride=2), Split(total=2))
        >>> axis.front(4), axis.front(5)
        (0, 1)
    """

    total: int
    """The padding in front and behind together, at the sizes that need the most."""
    per_sequence: bool = False
    """Whether the size is each sequence's own length, rather than the tensor's size."""
    may_crop: bool = False
    """Whether a negative result crops cells. Otherwise the padding stops at 0."""
    crop_rounding: int = 1
    """This is added to the number of unused cells before half of them are cropped."""


class SlidingAxis(NamedTuple):
    """Where the windows of a conv or a pool lie on one axis.

    Example:
        >>> SlidingAxis(Window(kernel=3, stride=2), before=1, after=1).output_size(7)
        4
    """

    window: Window
    before: int | Split
    """The padding in front."""
    after: int | None = None
    """The padding behind. `None` means as much as gives `ceil(size / stride)` windows."""
    overhang: int = 0
    """How far a last window may hang over the padding. Those cells are never read or counted."""

    @property
    def per_sequence(self) -> bool:
        return isinstance(self.before, Split) and self.before.per_sequence

    @property
    def slack(self) -> int:
        """The last window starts at most `size + slack` cells after the first one."""
        if self.after is None or isinstance(self.before, Split):
            return -1
        return self.before + self.after + self.overhang - self.window.span

    @property
    def reads_past_end(self) -> bool:
        """Whether, at some size, a window may reach past the input's last cell."""
        # The last window starts at most `size + slack - before` cells in.
        return isinstance(self.before, Split) or self.slack + self.window.span > self.before

    def front(self, size: Size) -> Size:
        """Return the padding in front of an input of this size."""
        if not isinstance(self.before, Split):
            return self.before
        total, stride = self.before.total, self.window.stride
        if self.before.crop_rounding != 1:
            needed = total - (size + stride - 1) % stride
            unused = at_least_zero(self.before.crop_rounding - needed)
            return at_least_zero(needed) // 2 - unused // 2
        # (total - residue) // 2 with no negative quotient, which ONNX would round towards 0.
        half = total // 2 - ((size + stride - 1) % stride + 1 - total % 2) // 2
        return half if self.before.may_crop or total >= stride - 1 else at_least_zero(half)

    def back(self, size: Size) -> Size:
        """Return the padding behind an input of this size."""
        if self.after is not None:
            return self.after
        span, stride = self.window.span, self.window.stride
        return at_least_zero(span - 1 - (size + stride - 1) % stride - self.front(size))

    def output_size(self, size: Size) -> Size:
        """Return the number of outputs for an input of this size."""
        # The stride is added first: exporters may round a negative quotient towards 0.
        reach = self.slack + self.window.stride
        return (size + reach if reach >= 0 else at_least_zero(size + reach)) // self.window.stride

    def has_empty_window(self, size: int) -> bool:
        """Whether some window holds no cell of the input."""
        window, front, count = self.window, self.front(size), self.output_size(size)
        if count and (front >= window.span or (count - 1) * window.stride - front >= size):
            return True
        # A dilated window can step over a short input.
        starts = range(-front, min(0, count * window.stride - front), window.stride)
        return size < window.dilation and any(start % window.dilation >= size for start in starts)


class TransposedAxis(NamedTuple):
    """An axis of a transposed conv.

    The output is `size * stride + extra` cells of the full result, from cell `crop` on.

    Example:
        >>> TransposedAxis(Window(kernel=3, stride=2), crop=0, extra=1).output_size(2)
        5
    """

    window: Window
    crop: int
    extra: int

    def output_size(self, size: Size) -> Size:
        """Return the number of outputs for an input of this size."""
        cells = size * self.window.stride + self.extra
        return cells if self.extra >= 0 else at_least_zero(cells)

    def has_empty_window(self, size: int) -> bool:
        return False  # cells that no input reaches are part of the op


class GlobalAxis(NamedTuple):
    """An axis of a global pool.

    Its one window is as long as the input, and starts `before` cells ahead of it.

    Example:
        >>> GlobalAxis(before=0).output_size(9)
        1
    """

    before: int

    def output_size(self, size: Size) -> Size:
        """Return the number of outputs for an input of this size."""
        return size * 0 + 1

    def has_empty_window(self, size: int) -> bool:
        return self.before >= size


Axis = SlidingAxis | TransposedAxis | GlobalAxis


@functools.lru_cache(maxsize=1024, typed=True)
def may_have_empty_window(axis: Axis, size: int | None) -> bool:
    """Whether some window holds no cell of the input, at this size or, for `None`, at any size."""
    if size is not None:
        return axis.has_empty_window(size)
    # Past one span, the windows repeat with the stride.
    longest = axis.window.span + axis.window.stride if isinstance(axis, SlidingAxis) else 1
    return any(axis.has_empty_window(each) for each in range(1, longest + 1))


def split_axis(window: Window, split: Split) -> SlidingAxis:
    """Make an axis with this padding in front, or with a plain number if that never changes."""
    axis = SlidingAxis(window, split)
    most, least = axis.front(1), axis.front(window.stride)
    return SlidingAxis(window, most) if most == least else axis


def sliding_axis(
    window: Window, padding: Padding, *, ceil_mode: bool = False, per_sequence: bool = False
) -> SlidingAxis:
    """Lay out the windows of a conv or a pool on one axis.

    Args:
        window: The kernel, stride and dilation, as in `layer.windows`.
        padding: A pair `(before, after)`, or a name. A history must first turn `"same"` into one of
            the other names.
        ceil_mode: Whether to add a last window that hangs over the end. Names ignore it.
        per_sequence: Whether padding that depends on the size follows each sequence's length.

    Returns:
        The axis, for `Plan.axes`.

    Example:
        >>> sliding_axis(Window(kernel=3), "causal").front(10)
        2
    """
    span = window.span
    if not isinstance(padding, str):
        before, after = padding
        # A window that ceil_mode adds must start before the input's end.
        overhang = max(0, min(window.stride - 1, span - 1 - after)) if ceil_mode else 0
        return SlidingAxis(window, before, after, overhang)
    if padding in ("same_upper", "same_lower"):
        total = span - 1 if padding == "same_upper" else span
        return split_axis(window, Split(total, per_sequence))
    return SlidingAxis(window, {"same_static": (span - 1) // 2, "causal": span - 1}[padding])


def transposed_axis(window: Window, padding: Padding, output_padding: int) -> TransposedAxis:
    """Lay out one axis of a transposed conv, as `sliding_axis` does for a conv."""
    if not isinstance(padding, str):
        before, after = padding
        extra = window.span - window.stride - before - after + output_padding
        return TransposedAxis(window, before, extra)
    crop = 0 if padding == "causal" else sliding_axis(window, padding).front(window.stride)
    return TransposedAxis(window, crop, 0)
