"""A plan: what a behavior makes of a layer. Backends run plans, and the checker compares them."""

import enum
from typing import NamedTuple

from rfpad.core.axes import Axis, SlidingAxis, Split
from rfpad.core.layer import Layer


class NotModelledError(ValueError):
    """A history has no result for this call, because its toolkit lacks it or returns nonsense.

    Example:
        >>> rfpad.max_pool(np.ones((1, 1, 4)), 2, padding=3, behavior="mxnet:1.9")
        Traceback (most recent call last):
        rfpad.core.plan.NotModelledError: ...
    """


class PastLength(enum.Enum):
    """What a plan does with the cells between a sequence's length and the tensor's end.

    Example:
        >>> from rfpad.core.layer import describe
        >>> rfpad.current_behavior().at(1).plan(describe("conv", 1, kernel=3)).past_length
        <PastLength.READ: 'read'>
    """

    READ = "read"
    """They are read as they are."""
    PADDING = "padding"
    """The sequence ends at its length, and its own padding follows."""
    BLANKED = "blanked"
    """They never win a max, and count as 0 in other ops. Padding follows the tensor's end."""


class Variant(NamedTuple):
    """One way in which a toolkit may come to run a layer, where the source leaves that open."""

    layer: Layer
    sizes: tuple[int | None, ...]
    caveat: str = ""
    """A sentence that tells the user when this variant applies."""


class Plan(NamedTuple):
    """Which cells each window reads, what padding is worth, and what a mean divides by.

    Example:
        >>> from rfpad.core.layer import Window
        >>> plan = Plan("max_pool", (SlidingAxis(Window(2, 2), 1, 1),), zero_padding=False)
        >>> plan.axes[0].output_size(4)
        3
    """

    op: str
    axes: tuple[Axis, ...]
    zero_padding: bool = True
    """Whether padding is zeros, which can win a max and count in a mean, or is ignored."""
    padding_mode: str = "zeros"
    past_length: PastLength = PastLength.READ
    zero_tail: bool = False
    """Whether outputs past a sequence's output length are 0."""
    needs_real_cells: bool = False
    """Whether to refuse a window with no real cell, for which the toolkit returns nonsense."""

    @property
    def depends_on_padding(self) -> bool:
        """Whether a batch changes a sequence's result, even if the lengths are given."""
        splits = [axis.before for axis in self.axes if isinstance(axis, SlidingAxis)]
        follows_batch = any(isinstance(split, Split) and not split.per_sequence for split in splits)
        return follows_batch or self.past_length is not PastLength.PADDING

    def as_called(self, ragged: int) -> "Plan":
        """Return the plan for a call with `ragged` ragged axes, without what has no effect."""
        if ragged:
            return self
        axes = tuple(
            axis._replace(before=axis.before._replace(per_sequence=False))
            if isinstance(axis, SlidingAxis) and isinstance(axis.before, Split)
            else axis
            for axis in self.axes
        )
        return self._replace(axes=axes, past_length=PastLength.READ, zero_tail=False)
