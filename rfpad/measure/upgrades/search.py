"""The whole of `rfpad upgrade`: the sides, the verdict, and then the explanation."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from behavior_versions import ConfigError
from behavior_versions.errors import printable
from rfpad.measure.snapshots.comparison import Comparer
from rfpad.measure.snapshots.comparison.rules import Rules
from rfpad.measure.snapshots.report import CompareReport
from rfpad.measure.snapshots.scripts import RecordedScript
from rfpad.measure.snapshots.storage import Snapshot
from rfpad.measure.upgrades.explanation import Explanation
from rfpad.measure.upgrades.findings import describe
from rfpad.measure.upgrades.first import FirstSearch, Outcome
from rfpad.measure.upgrades.installers import InstallError, find_installer
from rfpad.measure.upgrades.pins import Pin
from rfpad.measure.upgrades.report import UpgradeReport
from rfpad.measure.upgrades.requirements import name_of, requirement_lines
from rfpad.measure.upgrades.sides import Side, Store
from rfpad.measure.upgrades.trials import Trials, conflicts, imported_modules
from rfpad.runs import ScriptRun


class RunError(ConfigError):
    """A side cannot be judged. `reason` holds the script's last lines."""

    def __init__(self, message: str, reason: Sequence[str]) -> None:
        super().__init__(message)
        self.reason = list(reason)


class Upgrade:
    """Installs both sides when it is made. `folder` is scratch space that lasts as long as this."""

    def __init__(
        self,
        command: Sequence[str],
        requirements: tuple[Sequence[str], Sequence[str]],
        folder: Path,
        progress: Callable[[str], object],
        *,
        ignore: Sequence[str] = (),
        padding: Sequence[str] = (),
    ) -> None:
        self._comparer = Comparer(Rules(ignore, padding))
        self._script, self._requirements = command[0], requirements
        self._store, self._progress = Store(find_installer(), progress), progress
        self._trials = Trials(command, folder, progress, ignore=ignore)
        self._set_sides(
            self._store.side(requirements[0]), self._store.side(requirements[1], newest=True)
        )
        self._notes: list[str] = []
        self._old_doubts: list[str] = []
        self._pinned: dict[tuple[Pin, ...], tuple[ScriptRun, CompareReport]] = {}

    def run(self, *, finds_first: bool) -> UpgradeReport:
        """Once there is a verdict, an interruption still gives a report."""
        self._baseline = self._run_old_side()
        new = self._trials.record(self._new, "the new side")
        if not new.run.watch.from_main("started") or new.run.watch.from_main("unwatched"):
            raise RunError(  # rfpad has failed, which says nothing about the script
                f"With the new releases, {printable(self._script)} {new.run.failure}. Name "
                "releases with --to that rfpad can run with.",
                new.run.error_output(),
            )
        old_side, new_side = self._sides
        releases = {
            n: (old_side.version(n), new_side.version(n)) for n in old_side.differing(new_side)
        }
        asked = {name_of(line) for line in requirement_lines(self._requirements[1])}
        asked |= {release.name for release in new_side.releases if release.is_direct}
        moved = [name for name, pair in releases.items() if all(pair)]
        main = [name for name in moved if name in asked] or moved or list(releases)
        report = UpgradeReport(self._script, self._compare(new, new_side), releases, main)
        if new.run.failure:
            report.failure, report.error_output = new.run.failure, new.run.error_output()
            report.notes += [
                f"The installed {name} requires {need}. To move it too, add --to {name}."
                for name, need in conflicts(new.run, new_side).items()
            ]
        report.notes += self._notes
        if not releases:
            report.notes.append("If you have upgraded already, name the old release with --from.")
        elif report.verdict == "same":
            imported = imported_modules(new.run)
            if unused := [name for name in main if not imported & new_side.modules([name])]:
                report.notes.append(f"The script does not import {' or '.join(unused)}.")
        if report.verdict != "same" and report.comparison.compared["files"]:
            report.notes.append("The files that the script writes now hold the last run's results.")
        try:
            if report.verdict == "changes" and releases:
                self._explain(report)
                if finds_first:
                    self._find_first(report)
        except KeyboardInterrupt:
            report.is_interrupted = True
            report.notes.append("The search was interrupted, so this is not all that it can find.")
        report.runs = self._trials.runs
        return report

    def _set_sides(self, old: Side, new: Side) -> None:
        self._old, self._new = self._sides = old, new
        self._trials.set_sides(old, new)

    def _run_old_side(self) -> Snapshot:
        first = self._trials.record(self._old, "the old side")
        if first.run.failure and (broken := conflicts(first.run, self._old)):
            with contextlib.suppress(InstallError):  # the script's own error then says more
                self._make_room(broken)
                first = self._trials.record(self._old, "the old side")
        old = self._whole(first)
        self._old_doubts = self._trials.doubts(first.run, self._old)
        again = self._whole(self._trials.record(self._old, "the old side, to learn its noise"))
        self._comparer.learn(old, again)
        return old

    def _make_room(self, broken: Collection[str]) -> None:
        """Move the installed packages that the releases of `--from` break, as they once were."""
        self._progress(f"the installed {', '.join(broken)} cannot run with the old side")
        old_lines, new_lines = self._requirements
        old = self._store.side([*old_lines, *broken])
        pins = {name: f"{name}=={old.version(name)}" for name in broken}
        also = [pins[name] for name in pins if name in self._new.unmet()]
        new = self._store.side([*new_lines, *also], newest=True) if also else self._new
        self._requirements = [*old_lines, *pins.values()], new_lines
        self._set_sides(old, new)
        self._notes.append(
            f"The old side runs with {', '.join(pins.values())}, since --from rules out the "
            "installed release."
        )

    def _whole(self, recorded: RecordedScript) -> Snapshot:
        if failure := recorded.run.failure:
            raise RunError(
                f"{printable(self._script)} {failure.rstrip('.')}. It has to run before the "
                "upgrade, so repair it, or name the releases that it needs with --from.",
                recorded.run.error_output(),
            )
        return recorded.snapshot()

    def _compare(self, new: RecordedScript, side: Side) -> CompareReport:
        if not new.run.failure:
            versions = self._trials.versions(side)
            report = self._comparer.compare(self._baseline, new.snapshot(), versions)
            if doubts := [*self._old_doubts, *self._trials.doubts(new.run, side)]:
                report = dataclasses.replace(report, doubts=(*doubts, *report.doubts))
                if report.verdict == "same":
                    report = dataclasses.replace(report, verdict="unknown")
            return report
        nothing = self._comparer.compare(self._baseline, self._baseline, {})
        return dataclasses.replace(
            nothing,
            verdict="changes",
            result="how the script ends",
            calls=0,
            compared=dict.fromkeys(nothing.compared, 0),
            layers=(),
            doubts=(),
        )

    def _explain(self, report: UpgradeReport) -> None:
        search = Explanation(
            self._trials, self._sides, self._keeps_results, is_failure=bool(report.failure)
        )
        try:
            search.complete()
        finally:
            report.findings = [*map(describe, search.changes)]
            report.pins = search.verified
            report.notes += search.notes
            for pins, (run, comparison) in self._pinned.items():
                if list(pins) == search.verified:
                    used = {message.data for message in run.watch.messages("spare")}
                    report.pins_need = [n for n in self._old.aside if used & self._old.modules([n])]
                elif comparison.verdict == "unknown" and not search.verified:
                    keywords = ", ".join(dict.fromkeys(map(str, pins)))
                    report.notes.append(f"With {keywords}, the verdict is unknown:")
                    report.notes += [f"  {doubt}" for doubt in comparison.doubts]
        if not report.findings and not report.failure:
            report.notes.append("No call in the script's own code was seen to differ.")

    def _keeps_results(self, pins: list[Pin]) -> bool | None:
        if (key := tuple(pins)) not in self._pinned:
            recording = self._trials.record(self._new, "the new side with the pins", pins)
            if recording.run.failure and not all(map(self._new.version, self._old.aside)):
                label = "the same, with the packages that only the old side brings"
                recording = self._trials.record(self._new, label, pins, has_spare=True)
            self._pinned[key] = recording.run, self._compare(recording, self._new)
        return {"same": True, "changes": False}.get(self._pinned[key][1].verdict)

    def _find_first(self, report: UpgradeReport) -> None:
        def judge(side: Side, label: str) -> Outcome:
            recording = self._trials.record(side, label)
            return "fails" if recording.run.failure else self._compare(recording, side).verdict

        search = FirstSearch(
            self._store, self._sides, self._requirements, judge, is_failure=bool(report.failure)
        )
        causes = dict(search.causes())
        report.main = list(causes) or report.main
        for name, partners in causes.items():
            try:
                report.firsts.append(search.first_release(name, partners))
            except InstallError as error:
                reason = " ".join(error.reason[-1:]).strip()
                report.notes.append(f"The releases of {name} could not be listed. {reason}")
