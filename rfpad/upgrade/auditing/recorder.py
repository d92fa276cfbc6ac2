"""Collects a run's calls and flag reads. Its memory does not grow with the length of the run."""

import collections
import copy
import dataclasses
import mmap
import os
import threading

from behavior_versions import Behavior
from behavior_versions.errors import quote
from rfpad.core.source import Inputs, Unreadable
from rfpad.core.stack import Line
from rfpad.histories.returnn.runtime import ReturnnRun
from rfpad.upgrade.auditing.call_sites import CallSite
from rfpad.upgrade.auditing.calls import CallSetup, ObservedCall, Shape, with_own_pins
from rfpad.upgrade.auditing.children import ChildProcess
from rfpad.upgrade.auditing.movement import Movement, measure
from rfpad.upgrade.auditing.reads import FlagRead, reads_in_returnn
from rfpad.upgrade.auditing.upgrade import Upgrade

MAX_SHAPES = 4
"""How many input shapes a record lists."""
MAX_SIZES = 32
"""How many sizes are judged one by one. With more, an axis that varies is judged at any size."""
MAX_SETUPS = 128
"""How many different layers are kept for one call site."""
MAX_RECORDS = 4096
MAX_BEHAVIORS = 32
"""How many different behaviors are kept for one line that reads a flag."""
MAX_CHILDREN = 32

_TOO_MANY = Unreadable(
    f"The audit keeps {MAX_SETUPS} different layers for one line and name, and {MAX_RECORDS} in "
    "all, and these calls came after that. Audit a shorter run, or one part of the program."
)
_TOO_MANY_BEHAVIORS = (
    f"One line read the flags of more than {MAX_BEHAVIORS} behaviors, and the audit did not follow "
    "the rest. Audit one of them at a time."
)


@dataclasses.dataclass
class LayerRecord:
    """All the calls of one layer from one site."""

    site: CallSite
    setup: CallSetup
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

    def add(self, observed: ObservedCall, outcome: Movement | str) -> None:
        if observed.shape not in self.shapes:
            self.has_more_shapes = len(self.shapes) == MAX_SHAPES
            self.shapes = (*self.shapes, observed.shape)[:MAX_SHAPES]
        if observed.inputs not in self.inputs:
            self.inputs += (observed.inputs,)
            if self.is_widened or len(self.inputs) > MAX_SIZES:
                self.inputs, self.is_widened = (_covering(self.inputs),), True
        if isinstance(outcome, str):
            self.obstacle = outcome
        else:
            self.movement = self.movement.maximum(outcome)
            self.measured += 1
        self.calls += 1


class AuditRecorder:
    """What one audit has recorded. Any thread may add to it."""

    def __init__(self, upgrade: Upgrade) -> None:
        self.upgrade = upgrade
        self.directory = os.getcwd()
        self.doubts: dict[str, None] = {}
        """A sentence on each piece of unwatched code. Such code may have read any flag."""
        self.children: dict[ChildProcess, None] = {}
        self.returnn = ReturnnRun(None)
        self.built_before: dict[str, str] = {}
        """RETURNN's flags that were read before the audit began, each with the class that did."""
        self._reads: dict[tuple[str, Line], list[Behavior]] = {}
        self._fork_called = mmap.mmap(-1, 1)  # a forked child shares this byte
        self._records: dict[tuple[CallSite, CallSetup], LayerRecord] = {}
        self._setups_at: collections.Counter[CallSite] = collections.Counter()
        self._lock = threading.RLock()  # a signal handler may read while its own thread is adding

    def add(self, site: CallSite, observed: ObservedCall) -> None:
        outcome = self._measure(observed)
        with self._lock:
            if (site, observed.setup) not in self._records:
                is_full = len(self._records) >= MAX_RECORDS
                if is_full or self._setups_at[site] >= MAX_SETUPS:
                    site = CallSite("", 0, "further calls") if is_full else site
                    observed = ObservedCall(
                        CallSetup(observed.setup.op, _TOO_MANY), shape=observed.shape
                    )
                self._setups_at[site] += 1
            record = self._records.setdefault(
                (site, observed.setup), LayerRecord(site, observed.setup)
            )
            record.add(observed, outcome)

    def add_read(self, behavior: Behavior, flag: str, line: Line) -> None:
        # The lines are those of the program's source, so their number has a bound.
        behaviors = self._reads.setdefault((flag, line), [])
        if behavior not in behaviors:
            if len(behaviors) < MAX_BEHAVIORS:
                behaviors.append(behavior)
            else:
                self.doubts[_TOO_MANY_BEHAVIORS] = None

    def add_child(self, child: ChildProcess) -> None:
        if len(self.children) < MAX_CHILDREN or all(
            each.kind != child.kind for each in tuple(self.children)
        ):
            self.children[child] = None

    def add_call_in_fork(self) -> None:
        self._fork_called[0] = 1

    def has_fork_called(self) -> bool:
        """Whether a forked child has made a call, read a flag, or started a program."""
        return bool(self._fork_called[0])

    def flag_reads(self) -> list[FlagRead]:
        """Return the reads outside conv and pool, in the order in which they were first made."""
        self.returnn.collect_from_workers()
        return [
            FlagRead(with_own_pins(behavior), flag, line)
            for (flag, line), behaviors in self._reads.copy().items()
            for behavior in tuple(behaviors)
        ] + list(reads_in_returnn(self.returnn))

    def knows(self, site: CallSite, setup: CallSetup) -> bool:
        """Whether this call was made from this line before, under any module's name."""
        with self._lock:
            return any(at[:2] == site[:2] and known == setup for at, known in self._records)

    def records(self) -> list[LayerRecord]:
        """Return the records of conv and pool, in the order of their first calls."""
        with self._lock:
            return [copy.copy(record) for record in self._records.values() if record.calls]

    def _measure(self, observed: ObservedCall) -> Movement | str:
        layer, active = observed.setup.layer, observed.setup.active
        if isinstance(layer, Unreadable) or active is None:
            return "the call could not be read"
        try:
            movement = measure(observed, layer, *self.upgrade.ends(active, observed.setup.fixed))
        except Exception as error:  # the verdict does not rest on it, and the program must go on
            return f"repeating the call raised {type(error).__name__}: {quote(str(error))}"
        return "the call was traced, and had no values" if movement is None else movement


def _covering(inputs: tuple[Inputs, ...]) -> Inputs:
    axes = zip(*(each.sizes for each in inputs), strict=True)
    sizes = tuple(axis[0] if len(set(axis)) == 1 else None for axis in axes)
    return Inputs(sizes, max(each.ragged for each in inputs))
