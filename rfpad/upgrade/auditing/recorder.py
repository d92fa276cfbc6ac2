"""Collects one process's calls. Its memory does not grow with the length of the run."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Iterable

from behavior_versions.errors import quote
from rfpad.core.source import Inputs, Unreadable
from rfpad.upgrade.auditing.call_sites import CallSite
from rfpad.upgrade.auditing.calls import CallSetup, ObservedCall, Shape
from rfpad.upgrade.auditing.movement import Movement, measure
from rfpad.upgrade.auditing.upgrade import Upgrade

MAX_SHAPES = 4
"""How many input shapes a record lists."""
MAX_SIZES = 32
"""How many sizes are judged one by one. With more, an axis that varies is judged at any size."""
MAX_SETUPS = 128
"""How many different layers are kept for one call site."""
MAX_RECORDS = 4096

_TOO_MANY = Unreadable(
    f"The audit keeps {MAX_SETUPS} different layers for one line and name, and {MAX_RECORDS} in "
    "all, and these calls came after that. Audit a shorter run, or one part of the program."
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
        self._add_sizes([observed.shape], [observed.inputs])
        if isinstance(outcome, str):
            self.obstacle = outcome
        else:
            self.movement = self.movement.maximum(outcome)
            self.measured += 1
        self.calls += 1

    def merge(self, other: "LayerRecord") -> None:
        """Add the calls that another process made of the same layer."""
        self.has_more_shapes |= other.has_more_shapes
        self.is_widened |= other.is_widened
        self._add_sizes(other.shapes, other.inputs)
        self.movement = self.movement.maximum(other.movement)
        self.obstacle = self.obstacle or other.obstacle
        self.measured += other.measured
        self.calls += other.calls

    def _add_sizes(self, shapes: Iterable[Shape], inputs: Iterable[Inputs]) -> None:
        self.shapes += tuple(shape for shape in shapes if shape not in self.shapes)
        self.has_more_shapes |= len(self.shapes) > MAX_SHAPES
        self.shapes = self.shapes[:MAX_SHAPES]
        if new := tuple(sizes for sizes in inputs if sizes not in self.inputs):
            self.inputs += new
            if self.is_widened or len(self.inputs) > MAX_SIZES:
                self.inputs, self.is_widened = (_covering(self.inputs),), True


class CallRecorder:
    """The conv and pool calls of one process. Any thread may add to it.

    A record is passed to `send` whenever it could change a verdict, since the process may be killed
    at any time. For its counts alone, it is sent ever less often, and once more by `finish`.
    """

    def __init__(self, upgrade: Upgrade, send: Callable[[LayerRecord], None]) -> None:
        self._upgrade, self._send = upgrade, send
        self._records: dict[tuple[CallSite, CallSetup], LayerRecord] = {}
        self._setups_at: collections.Counter[CallSite] = collections.Counter()
        self._is_finished = False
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
            inputs = record.inputs
            record.add(observed, outcome)
            if record.inputs != inputs or record.calls.bit_count() == 1 or self._is_finished:
                self._send(record)

    def finish(self) -> None:
        with self._lock:
            self._is_finished = True
            for record in self._records.values():
                if record.calls.bit_count() > 1:
                    self._send(record)

    def knows(self, site: CallSite, setup: CallSetup) -> bool:
        """Whether this call was made from this line before, under any module's name."""
        with self._lock:
            return any(at[:2] == site[:2] and known == setup for at, known in self._records)

    def _measure(self, observed: ObservedCall) -> Movement | str:
        layer, active = observed.setup.layer, observed.setup.active
        if isinstance(layer, Unreadable) or active is None:
            return "the call could not be read"
        try:
            movement = measure(observed, layer, *self._upgrade.ends(active, observed.setup.fixed))
        except Exception as error:  # the verdict does not rest on it, and the program must go on
            return f"repeating the call raised {type(error).__name__}: {quote(str(error))}"
        return "the call was traced, and had no values" if movement is None else movement


def _covering(inputs: tuple[Inputs, ...]) -> Inputs:
    axes = zip(*(each.sizes for each in inputs), strict=True)
    sizes = tuple(axis[0] if len(set(axis)) == 1 else None for axis in axes)
    return Inputs(sizes, max(each.ragged for each in inputs))
