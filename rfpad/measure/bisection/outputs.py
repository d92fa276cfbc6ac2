"""Comparing two runs of a script: what its models return, or else what it prints."""

import functools
import itertools
import math
import re

from behavior_versions.bisection import Difference
from rfpad.measure.bisection.runner import ScriptRun
from rfpad.measure.snapshots.comparison import compare_snapshots
from rfpad.measure.snapshots.storage import read_snapshot

_NUMBER = re.compile(rb"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")


class OutputComparison:
    """Compares bit for bit, since a flag such as an epsilon can move less than rounding does."""

    def __init__(self) -> None:
        self.doubts: dict[str, None] = {}
        """What the comparisons could not see."""
        self._read = functools.lru_cache(maxsize=3)(read_snapshot)

    def __call__(self, old: ScriptRun, new: ScriptRun) -> Difference | None:
        if not old.response.model_calls and not new.response.model_calls:
            if not any(run.files.stdout.stat().st_size for run in (old, new)):
                self.doubts[
                    "The script runs no model and prints nothing, so there is nothing to compare. "
                    "Make it print its results."
                ] = None
            return printed_difference(old, new)
        snapshots = [self._read(run.files.snapshot) for run in (old, new)]
        report = compare_snapshots(*snapshots, is_exact=True)
        if report.verdict == "changes":
            moves = report.layers[-1].error
            where = "the model's input" if report.module is None else report.module
            return Difference(moves if math.isfinite(moves) else None, where)
        if report.doubts:
            # What a run doubts even of itself is a blind spot. The rest is a difference.
            blind = {doubt for each in snapshots for doubt in compare_snapshots(each, each).doubts}
            if old.response.model_calls != new.response.model_calls:
                return Difference(None, "the number of calls of a model")
            if not blind.issuperset(report.doubts):
                return Difference(None, "what the model returns")
            self.doubts.update(dict.fromkeys(report.doubts))
        return None


def printed_difference(old: ScriptRun, new: ScriptRun) -> Difference | None:
    """The first line that differs, and how far its numbers move if its words are the same."""
    with old.files.stdout.open("rb") as before, new.files.stdout.open("rb") as after:
        for number, lines in enumerate(itertools.zip_longest(before, after, fillvalue=b""), 1):
            if lines[0] != lines[1]:
                return Difference(_movement(*lines), f"line {number} of the standard output")
    return None


def _movement(old: bytes, new: bytes) -> float | None:
    if _NUMBER.sub(b"0", old).split() != _NUMBER.sub(b"0", new).split():
        return None
    before, after = ([float(each) for each in _NUMBER.findall(line)] for line in (old, new))
    size = math.hypot(*before)
    return math.dist(before, after) / size if 0 < size < math.inf else None
