"""Comparing the results of a search's runs."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

from behavior_versions import Behavior
from behavior_versions.bisection import Difference
from rfpad.measure.snapshots.comparison import Comparer
from rfpad.measure.snapshots.comparison.files import doubts_about_caches
from rfpad.measure.snapshots.comparison.rules import Rules
from rfpad.measure.snapshots.records import RunRecord
from rfpad.measure.snapshots.report import CompareReport
from rfpad.measure.snapshots.storage import Snapshot, read_snapshot


class Run(NamedTuple):
    behavior: Behavior
    snapshot: Path


class OutputComparison:
    """The search's first two runs are at the old behavior, and show what is noise."""

    def __init__(self, rules: Rules) -> None:
        self.latest: CompareReport | None = None
        """The search ends with the comparison that its answer rests on."""
        self.cache_doubts: dict[str, None] = {}
        self._comparer = Comparer(rules)
        self._earlier: dict[Path, RunRecord] = {}
        self._read = functools.lru_cache(maxsize=3)(self._read_again)

    def note_earlier(self, snapshot: Path) -> None:
        """Take note of a run that is not compared, but may have left a cache."""
        self._read(snapshot)

    def __call__(self, old: Run, new: Run) -> Difference | None:
        snapshots = self._read(old.snapshot), self._read(new.snapshot)
        if self.latest is None:
            report = self._comparer.learn(*snapshots)
        else:  # A script may print its behavior, as it may a package's version.
            texts = str(old.behavior), str(new.behavior)
            report = self._comparer.compare(*snapshots, {"behavior": texts})
        self.latest = report
        if report.verdict != "changes":
            return None
        error = report.error if report.call is None else report.layers[-1].error
        where = report.result if report.module is None else report.module
        return Difference(
            error if math.isfinite(error) else None,
            "the model's input" if report.cause == "input" else where,
        )

    def _read_again(self, path: Path) -> Snapshot:
        snapshot = read_snapshot(path)
        if path not in self._earlier:
            for earlier in self._earlier.values():
                self.cache_doubts.update(dict.fromkeys(doubts_about_caches(earlier, snapshot.run)))
            self._earlier[path] = snapshot.run.model_copy(update={"printed": "", "read": []})
        return snapshot
