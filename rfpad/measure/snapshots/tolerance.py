"""Telling rounding from change, between two recorded tensors."""

import enum
import math
from typing import NamedTuple

from rfpad.measure.rounding import epsilon, rounding_of_one_step
from rfpad.measure.snapshots.storage import TensorRecord
from rfpad.measure.snapshots.summary import distance

_AMPLIFICATION = 30
"""How many times one module may enlarge the rounding errors that came before it."""
_MOST_ROUNDING = 1e-3


class Agreement(enum.IntEnum):
    IDENTICAL = 0
    ROUNDING = 1
    UNCLEAR = 2
    """Rounding could explain it, but has grown so large that a change could hide in it."""
    DIFFERENT = 3


class Gap(NamedTuple):
    """How two tensors, or two results, differ on their real cells."""

    agreement: Agreement = Agreement.IDENTICAL
    error: float = 0.0
    differs_in_padding: bool = False

    @property
    def differs(self) -> bool:
        return self.agreement is Agreement.DIFFERENT


class Tolerance:
    """Judges tensors in the order in which they were computed, since rounding errors add up."""

    def __init__(self, *, is_exact: bool) -> None:
        """With `is_exact`, every bit counts."""
        self._is_exact = is_exact
        self._noise = 0.0
        self._coarsest = 0.0
        self._judged: dict[tuple[int, int], Gap] = {}
        self._matched: set[int] = set()

    def gap(self, old: TensorRecord, new: TensorRecord) -> Gap:
        key = id(old), id(new)
        if key not in self._judged:
            self._judged[key] = self._judge(old, new)
            if not self._judged[key].differs:
                self._matched.update(key)
        return self._judged[key]

    def has_match(self, tensor: TensorRecord) -> bool:
        """Whether this tensor agreed with some tensor of the other run."""
        return id(tensor) in self._matched

    def _judge(self, old: TensorRecord, new: TensorRecord) -> Gap:
        if old.shape != new.shape:
            return Gap(Agreement.DIFFERENT, math.inf)
        cells, a, b = math.prod(old.shape), old.whole, new.whole
        if a.digest == b.digest:
            return Gap()
        differs_in_padding = False
        if old.real and new.real and old.mask == new.mask:
            differs_in_padding = distance(a, b, cells).peak > 1e-3
            a, b = old.real, new.real
        error, peak = distance(a, b, cells)
        types = epsilon(old.dtype), epsilon(new.dtype)
        # A summary of a large tensor can miss the last bit of one cell, but its digest does not.
        hides_bits = not any(types) or (self._is_exact and a.sketch.size > 0)
        if a.digest == b.digest or (peak == 0 and not hides_bits):
            return Gap(Agreement.IDENTICAL, 0.0, differs_in_padding)
        if self._is_exact or not all(types):
            return Gap(Agreement.DIFFERENT, error)
        # Going to half precision is a change. Going from float64 to float32 is rounding.
        eps = types[0] if types[0] == types[1] else max(min(types), epsilon("float32"))
        if peak > max(rounding_of_one_step(eps), _AMPLIFICATION * self._noise):
            return Gap(Agreement.DIFFERENT, error)
        self._noise, self._coarsest = max(self._noise, peak), max(self._coarsest, eps)
        if peak > max(_MOST_ROUNDING, 4 * self._coarsest):
            return Gap(Agreement.UNCLEAR if error < 0.1 else Agreement.DIFFERENT, error)
        return Gap(Agreement.ROUNDING, error, differs_in_padding)
