"""A plan: what a behavior makes of a layer. Backends run plans, and the checker compares them."""

import enum
from typing import NamedTuple

from rfpad.core.axes import Axis, SlidingAxis, Split
from rfpad.core.layer import Layer


class NotModelledError(ValueError):
    """A history has no result for this call: its toolkit lacks it, or returns nonsense."""


class PastLength(enum.Enum):
    """What becomes of the cells between a sequence's length and the tensor's end."""

    READ = "read"
    """They are read as they are."""
    PADDING = "padding"
    """The sequence ends at its length, and its own padding follows."""
    BLANKED = "blanked"
    """They never win a max; elsewhere they are 0, and count. Padding follows the tensor's end."""


class Variant(NamedTuple):
    """One way in which a toolkit may come to run a layer, where the source leaves that open."""

    layer: Layer
    sizes: tuple[int | None, ...]
    caveat: str = ""
    """A sentence that tells the user when this variant applies."""


class Plan(NamedTuple):
    """Which cells each window reads, what the others are worth, and what a mean divides by."""

    op: str
    axes: tuple[Axis, ...]
    zero_padding: bool = True
    """Padding is zeros, which can win a max and count in a mean. Otherwise it is left out."""
    padding_mode: str = "zeros"
    past_length: PastLength = PastLength.READ
    zero_tail: bool = False
    """Outputs past a sequence's output length are 0."""
    needs_real_cells: bool = False
    """A window with no real cell is refused, because the toolkit returns nonsense for it."""

    def as_called(self, ragged: int) -> "Plan":
        """The plan without what is idle when only the first `ragged` axes have lengths."""
        if ragged:
            return self
        axes = tuple(
            axis._replace(before=axis.before._replace(per_sequence=False))
            if isinstance(axis, SlidingAxis) and isinstance(axis.before, Split)
            else axis
            for axis in self.axes
        )
        return self._replace(axes=axes, past_length=PastLength.READ, zero_tail=False)
