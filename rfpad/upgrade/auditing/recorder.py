"""The calls of a run, folded into a record for each site. Every collection here has a bound."""

import collections
import copy
import dataclasses
import os
import threading
from typing import NamedTuple

from behavior_versions.errors import quote
from rfpad.core.source import Inputs, Unreadable
from rfpad.upgrade.auditing.calls import Origin, Seen, Setup, Shape
from rfpad.upgrade.auditing.movement import Movement, measure
from rfpad.upgrade.auditing.places import Place
from rfpad.upgrade.auditing.upgrade import Upgrade

MAX_SHAPES = 4
"""The input shapes that a record lists."""
MAX_SIZES = 32
"""The sizes of one record that are judged one by one. Past it, an axis that varies has any size."""
MAX_SETUPS = 128
"""The different layers at one place."""
MAX_RECORDS = 4096

_TOO_MANY = Unreadable(
    f"The audit keeps {MAX_SETUPS} different layers for one line and name, and {MAX_RECORDS} in "
    "all, and these calls came after that. Audit a shorter run, or one part of the program."
)


class MaskQuestion(NamedTuple):
    """A RETURNN function that is no conv or pool asked whether it should mask."""

    function: str | None
    off_up_to: int | None
    origin: Origin


@dataclasses.dataclass
class Record:
    place: Place
    setup: Setup
    calls: int = 0
    shapes: tuple[Shape, ...] = ()
    has_more_shapes: bool = False
    inputs: tuple[Inputs, ...] = ()
    is_widened: bool = False
    """Too many sizes were seen, and `inputs` covers more than those."""
    measured: int = 0
    movement: Movement = dataclasses.field(default_factory=Movement)
    obstacle: str | None = None
    """Why a call was not measured."""

    def add(self, seen: Seen, outcome: Movement | str) -> None:
        if seen.shape not in self.shapes:
            self.has_more_shapes = len(self.shapes) == MAX_SHAPES
            self.shapes = (*self.shapes, seen.shape)[:MAX_SHAPES]
        if seen.inputs not in self.inputs:
            self.inputs += (seen.inputs,)
            if self.is_widened or len(self.inputs) > MAX_SIZES:
                self.inputs, self.is_widened = (_covering(self.inputs),), True
        if isinstance(outcome, str):
            self.obstacle = outcome
        else:
            self.movement = self.movement.widest(outcome)
            self.measured += 1
        self.calls += 1


class Recorder:
    """One audit's findings. Any thread may add to it."""

    def __init__(self, upgrade: Upgrade) -> None:
        self.upgrade = upgrade
        self.directory = os.getcwd()
        self.questions: dict[MaskQuestion, None] = {}
        self.doubts: dict[str, None] = {}
        self._records: dict[tuple[Place, Setup], Record] = {}
        self._setups_at: collections.Counter[Place] = collections.Counter()
        self._lock = threading.RLock()  # a signal's handler may read while its thread adds

    def add(self, place: Place, seen: Seen) -> None:
        outcome = self._measure(seen)
        with self._lock:
            if (place, seen.setup) not in self._records:
                is_full = len(self._records) >= MAX_RECORDS
                if is_full or self._setups_at[place] >= MAX_SETUPS:
                    place = Place("", 0, "further calls") if is_full else place
                    seen = Seen(Setup(seen.setup.op, _TOO_MANY), shape=seen.shape)
                self._setups_at[place] += 1
            record = self._records.setdefault((place, seen.setup), Record(place, seen.setup))
            record.add(seen, outcome)

    def knows(self, place: Place, setup: Setup) -> bool:
        """Whether this call was made from this line before, under any module's name."""
        with self._lock:
            return any(at[:2] == place[:2] and known == setup for at, known in self._records)

    def records(self) -> list[Record]:
        """In the order of their first calls."""
        with self._lock:
            return [copy.copy(record) for record in self._records.values() if record.calls]

    def _measure(self, seen: Seen) -> Movement | str:
        layer, origin = seen.setup.layer, seen.setup.origin
        if isinstance(layer, Unreadable) or origin is None:
            return "the call could not be read"
        try:
            movement = measure(seen, layer, *self.upgrade.ends(origin, seen.setup.fixed))
        except Exception as error:  # the verdict does not rest on it, and the program must go on
            return f"repeating the call raised {type(error).__name__}: {quote(str(error))}"
        return "the call was traced, and had no values" if movement is None else movement


def _covering(inputs: tuple[Inputs, ...]) -> Inputs:
    axes = zip(*(each.sizes for each in inputs), strict=True)
    sizes = tuple(axis[0] if len(set(axis)) == 1 else None for axis in axes)
    return Inputs(sizes, max(each.ragged for each in inputs))
