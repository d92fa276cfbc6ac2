"""Comparing two snapshots. The verdict rests on all of their results."""

import collections
from collections.abc import Mapping

from rfpad.measure.snapshots.comparison.calls import Blame, CallComparison
from rfpad.measure.snapshots.comparison.files import compare_files, doubts_about_caches
from rfpad.measure.snapshots.comparison.ports import (
    LayoutTolerance,
    PortComparison,
    is_port,
    keeps_what_was_written,
)
from rfpad.measure.snapshots.comparison.rules import Findings, Names, Noise, Rules
from rfpad.measure.snapshots.comparison.tensors import (
    capitalized,
    compare_final_weights,
    compare_kept,
)
from rfpad.measure.snapshots.comparison.text import compare_text
from rfpad.measure.snapshots.comparison.tolerance import Tolerance
from rfpad.measure.snapshots.report import CompareReport, ModuleChange
from rfpad.measure.snapshots.storage import Snapshot
from rfpad.measure.wording import title

Versions = Mapping[str, tuple[str, str]]
"""The old and the new version of each package. Where a run prints them, they are no result."""

_MOST_SENTENCES = 20
_KINDS = ("calls", "weights", "kept", "files", "lines")


def compare_snapshots(
    old: Snapshot,
    new: Snapshot,
    again: Snapshot | None = None,
    *,
    ignore: Names = (),
    padding: Names = (),
    versions: Versions | None = None,
) -> CompareReport:
    """Compare two runs. `again` is a second run of the old side, which shows what is noise."""
    comparer = Comparer(Rules(ignore, padding), allows_ports=True)
    if again is not None:
        comparer.learn(old, again)
    return comparer.compare(old, new, versions or {})


class Comparer:
    """Compares runs of one program, and remembers what differs even between equal runs."""

    def __init__(self, rules: Rules, *, allows_ports: bool = False) -> None:
        """Two runs of one program are no port, even if an upgrade has swapped their framework."""
        self._rules, self._noise, self._allows_ports = rules, Noise(), allows_ports
        self._unrepeatable: list[str] = []
        self._doubts: list[str] = []
        self._again: Snapshot | None = None

    def learn(self, old: Snapshot, again: Snapshot) -> CompareReport:
        """Compare two runs of the old side. Text and fields of files that differ are noise."""
        report = self._report(old, again, {}, is_learning=True)
        self._again, self._doubts = again, list(report.doubts)
        if report.verdict == "changes":
            self._unrepeatable = [
                f"Two runs of the old side differ, first in {report.result}. Make the run "
                "repeatable: seed its random numbers."
            ]
        return report

    def compare(self, old: Snapshot, new: Snapshot, versions: Versions) -> CompareReport:
        return self._report(old, new, versions, is_learning=False)

    def _report(
        self, old: Snapshot, new: Snapshot, versions: Versions, *, is_learning: bool
    ) -> CompareReport:
        packages = {
            name: (version, new.run.packages[name])
            for name, version in old.run.packages.items()
            if new.run.packages.get(name, version) != version
        }
        found = Findings(self._rules, self._noise, {**packages, **versions}, is_learning)
        found.doubts.update(dict.fromkeys(self._unrepeatable + self._doubts))
        is_across = self._allows_ports and is_port(old, new)
        for earlier, later in ((old, new), (new, old), (self._again or old, new)):
            if not is_across or keeps_what_was_written(earlier, later):
                found.doubts.update(dict.fromkeys(doubts_about_caches(earlier.run, later.run)))
        calls, final_weights = (_compare_port if is_across else _compare_runs)(found, old, new)
        _doubt_coverage(found, old, new)

        change = found.changes[0] if found.changes else None
        is_changed = bool(calls.blame or change) and not self._unrepeatable
        blame = calls.blame or calls.hidden
        blame = blame if calls.blame or (change and change.cause == "weights") else None
        blamed = blame.pair if blame and blame.cause != "input" else None
        shown = blame.run if blame else calls.largest
        if calls.hidden and not blame:
            record = calls.hidden.pair.new.record
            found.notes[
                f"{capitalized(title(record.name, record.kind))} returns other values, but they do "
                "not reach a model's result in this run. They might with other inputs or weights."
            ] = None
        if blame and shown[-1].new.record.is_brief and blame.pair is shown[-1]:
            found.notes[
                "The run was too long to record the layers of this call. To learn the layer, "
                "take snapshots of a shorter run that has this call's input."
            ] = None
        if is_changed and not is_across and _may_be_random(found, blame):
            _note_seeds(found, old, new)
        result = change and change.result
        if calls.blame:
            result = f"the result of {title(shown[-1].new.record.name, shown[-1].new.record.kind)}"
        error = shown[-1].outputs.error if shown else 0.0
        return CompareReport(
            verdict="changes" if is_changed else "unknown" if found.doubts else "same",
            module=blamed.new.record.name if blamed else None,
            old_module=blamed.old.record.name if blamed else None,
            old_kind=blamed.old.record.kind if blamed else None,
            is_port=is_across,
            explanation=blame.explanation if blame else (),
            error=blame.pair.outputs.error if blame else change.error if change else error,
            cause=blame.cause if blame else change.cause if change else None,
            kind=blamed.new.record.kind if blamed else None,
            dtype=blame.dtype if blame else None,
            result=result,
            differences=_first_of_each_kind(found),
            call=calls.call,
            calls=found.compared["calls"],
            compared={kind: found.compared[kind] for kind in _KINDS},
            skipped=tuple(self._noise.listed),
            options=blamed.options if blamed else {},
            packages=packages,
            behavior=_differing_behaviors(old.run.behaviors, new.run.behaviors),
            weights=tuple(calls.weights | dict.fromkeys(final_weights)),
            inputs=tuple(calls.inputs),
            renamed=calls.renamed,
            layers=tuple(
                ModuleChange(pair.new.record.name, pair.new.record.kind, gap.error, gap.differs)
                for pair in shown
                for gap in [pair.outputs]
            ),
            doubts=tuple(found.doubts)[:_MOST_SENTENCES],
            notes=tuple(found.notes)[:_MOST_SENTENCES],
        )


def _compare_runs(
    found: Findings, old: Snapshot, new: Snapshot
) -> tuple[CallComparison, list[str]]:
    tolerance = Tolerance(found.rules)
    calls = CallComparison(found, tolerance)
    calls.compare(old, new)
    return calls, _compare_other_results(found, tolerance, old, new)


def _compare_port(
    found: Findings, old: Snapshot, new: Snapshot
) -> tuple[CallComparison, list[str]]:
    """Weights, printed text and files differ between frameworks by their nature."""
    tolerance = LayoutTolerance(found.rules)
    calls = PortComparison(found, tolerance)
    calls.compare(old, new)
    compare_kept(found, tolerance, old, new)
    return calls, []


def _compare_other_results(
    found: Findings, tolerance: Tolerance, old: Snapshot, new: Snapshot
) -> list[str]:
    """Return the names of the final weights that differ."""
    if old.run.printed is None or new.run.printed is None:
        found.notes[
            "A snapshot of format 1 holds only the calls of models. Printed text, files, final "
            "weights and kept values were not compared."
        ] = None
        return []
    differing = compare_final_weights(found, tolerance, old, new)
    compare_kept(found, tolerance, old, new)
    compare_files(found, tolerance, old, new)
    found.compared["lines"] = compare_text(
        found,
        "the standard output",
        "printed",
        old.run.printed,
        new.run.printed,
        is_ordered=not (old.run.is_threaded or new.run.is_threaded),
    )
    return differing


def _doubt_coverage(found: Findings, old: Snapshot, new: Snapshot) -> None:
    found.doubts.update(dict.fromkeys(old.run.doubts + new.run.doubts))
    found.compared["calls"] += min(old.run.further_calls, new.run.further_calls)
    if old.run.further_digest != new.run.further_digest:
        found.doubts[
            "The runs were too long to record whole, and their ends are not equal bit for bit. "
            "Take snapshots of a shorter run."
        ] = None
    elif old.run.further_calls != new.run.further_calls:
        found.doubts["The runs were too long to record whole, and one is longer."] = None
    if not found.changes and not any(found.compared[kind] for kind in _KINDS):
        found.doubts[
            "There is nothing to compare: the models returned nothing, and the program keeps no "
            "value, writes no file and prints nothing that stays the same. Print its results."
        ] = None


def _may_be_random(found: Findings, blame: Blame | None) -> bool:
    """Whether other random numbers would explain the change."""
    if blame is None:
        return not found.compared["calls"] or found.changes[0].cause == "weights"
    outermost = blame.pair.new
    while outermost.parent is not None:
        outermost = outermost.parent
    is_explained = blame.pair.options or blame.dtype
    return not is_explained and (blame.cause != "computation" or outermost.record.may_draw)


def _note_seeds(found: Findings, old: Snapshot, new: Snapshot) -> None:
    seeds = old.run.random, new.run.random
    if names := [name for name, seed in seeds[0].items() if seeds[1].get(name, seed) != seed]:
        found.notes[
            f"The runs have other random numbers in {' and '.join(names)}. If the program uses "
            "them, that is the likely cause: set a seed."
        ] = None


def _first_of_each_kind(found: Findings) -> tuple[str, ...]:
    by_cause = collections.defaultdict(list)
    for change in found.changes:
        by_cause[change.cause].append(f"{change.result} {change.how}")
    firsts = (
        text
        for cause, texts in by_cause.items()
        for text in texts[: 1 if cause == "weights" else 3]
    )
    return tuple(firsts)


def _differing_behaviors(old: list[str], new: list[str]) -> tuple[str, str] | None:
    shared = {each.partition(":")[0] for each in old} & {each.partition(":")[0] for each in new}
    sides = [
        " and ".join(each for each in own if each not in other and each.partition(":")[0] in shared)
        for own, other in ((old, new), (new, old))
    ]
    return (sides[0], sides[1]) if any(sides) else None
