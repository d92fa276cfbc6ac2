"""Explaining a change that the runs have shown: where it starts, and which pins undo it."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from behavior_versions.bisection import minimal
from rfpad.measure.upgrades.differences import Traces, UserPair, remove_noise
from rfpad.measure.upgrades.pins import Pin, candidates
from rfpad.measure.upgrades.sides import Side
from rfpad.measure.upgrades.tracing.records import TraceRecord
from rfpad.measure.upgrades.tracing.tracer import CallKey
from rfpad.measure.upgrades.walk import Location, Step, locate

if TYPE_CHECKING:
    from rfpad.measure.upgrades.trials import Trials

_MOST_CHANGES = 10


class Change(NamedTuple):
    location: Location
    pins: tuple[Pin, ...] = ()
    """With these, a run no longer showed this change."""


class Explanation:
    """It fills its attributes as it goes, so an interrupted search keeps what it has found.

    Args:
        keeps_results: Runs the new side with pins, and says if it gives the old results.
            None stands for the verdict `unknown`.
        is_failure: The change is that the script fails.
    """

    def __init__(
        self,
        trials: "Trials",
        sides: tuple[Side, Side],
        keeps_results: Callable[[list[Pin]], bool | None],
        *,
        is_failure: bool,
    ) -> None:
        self.changes: list[Change] = []
        self.verified: list[Pin] = []
        """Pins with which a plain run gave the old results."""
        self.notes: list[str] = []
        self._trials, self._keeps_results = trials, keeps_results
        self._old, self._new = sides
        self._is_failure = is_failure
        self._held: list[Pin] = []
        self._earlier: list[TraceRecord] = []
        """Traces of the old side, against which a later one shows its noise."""
        self._inner: TraceRecord | None = None

    def complete(self) -> None:
        old = self._trace(self._old, "the old side, traced")
        again = old and self._trace(self._old, "the old side, traced again to learn its noise")
        new = again and self._trace(self._new, "the new side, traced")
        if not (old and again and new):
            return
        remove_noise(old, again)
        self._earlier = [again]
        while len(self.changes) < _MOST_CHANGES and (location := self._locate(old, new)):
            self.changes.append(Change(location))
            for pins in candidates(location, self._held):
                label = f"trying {', '.join(dict.fromkeys(map(str, pins)))}"
                run, tried = self._trials.trace(self._new, label, [*self._held, *pins])
                if (
                    tried
                    and (self._is_failure or not run.failure)
                    and _is_undone(location, old, tried)
                ):
                    break
            else:
                return
            self.changes[-1], new = Change(location, pins), tried
            self._held += pins
            if is_kept := self._keeps_results(self._held):
                self.verified = self._held
                self._drop_spare_pins()
            if is_kept is not False:  # no result is left that is known to differ
                return

    def _locate(self, old: TraceRecord, new: TraceRecord) -> Location | None:
        """Look closer if nothing differs beyond rounding, or only a call of Python's own does."""
        location = None
        for is_exact in (False, True):
            inside = functools.partial(self._trace_inside, is_exact=is_exact)
            traces = Traces(old, new, is_exact=is_exact)
            location = locate(traces, self._trials.packages, inside) or location
            if location and (location.path[1:] or not location.origin.call.is_pythons):
                break
        return location

    def _trace_inside(
        self, keys: Sequence[CallKey], is_repeat: bool, is_exact: bool
    ) -> dict[CallKey, UserPair]:
        """A repeat runs only the old side, to learn the noise inside the calls."""
        old = self._trace(self._old, "the old side, traced inside the call", keys)
        if not is_repeat:
            self._inner = self._trace(self._new, "the new side, traced inside the call", keys)
        if old is None or self._inner is None:
            return {}
        traces = Traces(old, self._inner, is_exact=is_exact)
        for earlier in self._earlier:
            remove_noise(old, earlier)
        self._earlier = [self._earlier[0], old]
        return {key: traces.by_key[key] for key in keys if key in traces.by_key}

    def _trace(self, side: Side, label: str, inside: Sequence[CallKey] = ()) -> TraceRecord | None:
        pins = self._held if side is self._new else ()
        run, trace = self._trials.trace(side, label, pins, inside)
        if run.failure and not (self._is_failure and side is self._new):
            self.notes.append(f"When it was traced, the script {run.failure.rstrip('.')}.")
            return None
        return trace

    def _drop_spare_pins(self) -> None:
        by_name = {repr(pin): pin for pin in self._held}
        if len(by_name) > 1:
            needed = minimal(
                list(by_name),
                lambda names: not (names and self._keeps_results([by_name[n] for n in names])),
            )
            self.verified = [by_name[name] for name in needed]
        kept = [
            c._replace(pins=tuple(p for p in c.pins if p in self.verified)) for c in self.changes
        ]
        self.changes = [change for change in kept if change.pins]


def _is_undone(location: Location, old: TraceRecord, new: TraceRecord) -> bool:
    """Whether the result, or one of the two calls on the way to it, is as on the old side."""
    traces = Traces(old, new, is_exact=location.origin.call.traces.is_exact)

    def is_equal(step: Step[UserPair]) -> bool:
        call = traces.by_key.get(step.call.key)
        paths = {value.path for value in step.values}
        if call is None or call.newly_raises or not (paths or step.call.newly_raises):
            return False
        return not any(difference.path in paths for difference in call.outputs)

    # The calls may still differ in something that never reaches the result.
    result = traces.by_key.get(location.result.call.key)
    is_mended = result and location.result.call.data and not (result.data or result.newly_raises)
    return bool(is_mended) or is_equal(location.origin) or is_equal(location.user_call)
