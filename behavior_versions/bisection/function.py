"""Bisecting a function in this process."""

import dataclasses
from collections.abc import Callable
from types import FrameType
from typing import Any

from behavior_versions.bisection import outputs
from behavior_versions.bisection.result import Bisection, Outcome, Progress
from behavior_versions.bisection.search import bisect
from behavior_versions.moves import resolve_move
from behavior_versions.reads import Reads, watch_reads
from behavior_versions.registry import Behavior
from behavior_versions.selector import Selector


class _OwnBehaviorError(Exception):
    """The function turned out to set another behavior than the one that was taken to be old."""


def bisect_function(
    setting: Selector[Any],
    function: Callable[[], object],
    old: object,
    new: object,
    progress: Callable[[Progress], object] | None,
) -> Bisection:
    """See `Setting.bisect`."""
    runner = _Runner(setting, function, old)
    try:
        return runner.search(new, progress)
    except _OwnBehaviorError:
        result = runner.search(new, progress)
        return dataclasses.replace(result, runs=result.runs + 1)


class _Runner:
    def __init__(self, setting: Selector[Any], function: Callable[[], object], old: object):
        self.setting, self.function = setting, function
        self.own: Behavior = setting.current()
        """What the function sets itself, as far as that is known."""
        self.old = self.own if old is None else setting.resolve(old)
        self.is_own_assumed, self.is_old_given = True, old is not None
        self.has_run = False
        self.has_read = False
        self.stale = Reads()
        """Reads from a behavior object that the search could not replace."""
        self.fixed: dict[str, None] = {}
        """The versions that parts of the function keep in every run."""

    def search(self, new: object, progress: Callable[[Progress], object] | None) -> Bisection:
        old = self.old
        target = resolve_move(self.own if type(self.own) is type(old) else old, old, new).new
        result = bisect(old, target, self.run, outputs.compare, progress)
        doubts = [
            f"{places[0]} reads {name} from a behavior that was taken before the run, so its "
            "effect was not measured. Build the model inside the function."
            for name, places in self.stale.items()
        ]
        doubts += [
            f"Part of the function is fixed at {version}, and stays there in every run. To measure "
            "it too, let it use the current behavior, or pass that version as `old`."
            for version in (() if self.stale else self.fixed)
        ]
        if result.verdict == "same" and not self.has_read and old.differing(target):
            doubts.append(
                "The function read no flag in this process. If its model was built earlier, or its "
                "results are cached, no behavior could reach it. Build the model inside it."
            )
        verdict = "unknown" if doubts and result.verdict == "same" else result.verdict
        return dataclasses.replace(result, verdict=verdict, doubts=result.doubts + doubts)

    def run(self, behavior: Behavior) -> Outcome:
        reads: set[str] = set()
        is_first, self.has_run = not self.has_run, True
        moved = self.old.differing(behavior)

        def note(read: Behavior, name: str, frame: FrameType) -> None:
            if type(read) is type(behavior):
                reads.add(name)
                if name in moved and read == self.old != self.setting.current():
                    self.stale.add(name, frame)
                elif name in moved and read.version != behavior.version:
                    self.fixed[f"{read.history}:{read.version}"] = None

        with self.setting.override(behavior, replacing=self.old), watch_reads(note):
            process = self.setting._process
            try:
                output = outputs.flatten(self.function())
            except (Exception, SystemExit) as error:
                if is_first:
                    raise
                return Outcome(None, f"raised {type(error).__name__}: {error}")
            finally:
                self.has_read |= bool(reads)
            own = self.setting._process
        if is_first and self.is_own_assumed and own is not None and own is not process:
            assumed, self.own, self.is_own_assumed = self.own, own.behavior, False
            if assumed.pins != self.own.pins if self.is_old_given else assumed != self.own:
                self.old, self.has_run = self.old if self.is_old_given else self.own, False
                raise _OwnBehaviorError
        # A cache can hide a read from a later run, so no reads at all say nothing.
        return Outcome(output, reads=reads or None)
