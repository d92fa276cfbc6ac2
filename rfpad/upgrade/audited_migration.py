"""`rfpad migrate --run`: a migration that pins only what an audit of a script cannot rule out."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from behavior_versions import Behavior, Version, migration
from behavior_versions.migration import Migration, Pin
from rfpad.upgrade.auditing.findings import Findings
from rfpad.upgrade.auditing.script import watch_script
from rfpad.upgrade.auditing.summary import summarize
from rfpad.upgrade.auditing.upgrade import Upgrade
from rfpad.upgrade.migration import ProvedFile, read_file
from rfpad.upgrade.prover.pins import pins_to_keep
from rfpad.upgrade.reports.report import Report


class AuditedMigration(NamedTuple):
    migration: Migration
    unneeded_pins: dict[str, Any]
    """The pins that the file had, and that the run did not need."""


def migrate_by_run(
    path: str | os.PathLike[str],
    new: str | None,
    command: Sequence[str],
    *,
    accept: Iterable[Version] = (),
    prune: bool = False,
) -> AuditedMigration:
    """Audit a script that uses a config, and work out that config's migration. Nothing is written.

    Raises:
        ConfigError: The file cannot be migrated, or the script fails.
    """
    file = read_file(path, new)
    # What would be refused even if no flag mattered is refused first: the run may take hours.
    furthest = migration.migrate(file, new, accept, unneeded=list(file.behavior.flags)).new
    findings, failure = watch_script(command, Upgrade(None, furthest))
    if failure:
        raise file.document.error(
            f"not migrated: {command[0]} {failure}, so its run rules nothing out. Repair it, or "
            "migrate without --run."
        )
    audit = _Audit(file, findings, command[0], new, tuple(accept))
    used = dict.fromkeys(behavior.history for behavior in audit.used_behaviors())
    if used and file.behavior.history not in used and not (file.pinned or file.pins or new):
        raise file.document.error(
            f"not migrated: no version was found in it, and {command[0]} uses {', '.join(used)} "
            f"but not {file.behavior.history}. Give --to {next(iter(used))}:latest, and --import "
            "MODULE if that toolkit is not installed."
        )

    if not (doubts := audit.doubts(furthest)):
        result = audit.migrate(audit.report(furthest))
        # The file may need further pins, or stop at an earlier version, which makes a new mixture.
        if not audit.missing_pins(result.new) and not audit.doubts(result.new):
            unneeded = audit.unneeded_pins(result.new)
            if prune and unneeded:
                result = audit.migrate(audit.report(furthest), prune=list(unneeded))
            notes = [f"The pins cover this run of {command[0]}. Another script may need more."]
            if unneeded:
                notes.append(_note_on_unneeded(unneeded, result, prune))
            return AuditedMigration(_with_notes(result, notes), unneeded)
        doubts = [f"It does not show that {result.new} keeps its results."]
    notes = [f"The run of {command[0]} rules nothing out. {doubts[0]}", *doubts[1:]]
    return AuditedMigration(_with_notes(audit.migrate_cautiously(), notes), {})


@dataclasses.dataclass(frozen=True)
class _Audit:
    """One run's findings, which can be judged for any target without running it again."""

    file: ProvedFile
    findings: Findings
    script: str
    new: str | None
    accept: tuple[Version, ...]

    def report(self, target: Behavior) -> Report:
        findings = dataclasses.replace(self.findings, upgrade=Upgrade(None, target))
        return summarize(findings, self.script, None)

    def used_behaviors(self) -> list[Behavior]:
        findings = self.findings
        used = [record.setup.active for record in findings.records if not record.setup.is_given]
        used += [read.active for read in findings.reads]
        return [active.behavior for active in used if active]

    def doubts(self, target: Behavior) -> list[str]:
        """List the reasons why a flag that the run seems not to need may matter all the same."""
        own = self.file.behavior
        versions = dict.fromkeys(map(_version, self.used_behaviors()))
        if _version(own) not in versions:
            instead = f", but at {', '.join(versions)}" if versions else ""
            return [
                f"It made no call and read no flag at the file's version, {_version(own)}"
                f"{instead}. Give the script this config, and --import for a toolkit that is not "
                "installed."
            ]
        report = self.report(target)
        if report.old is None or _version(report.old) != _version(own):
            return [f"Most of it ran at {report.old}, and not at the file's {_version(own)}."]
        on_one_flag = {flag.doubt for flag in report.flags}
        return [doubt for doubt in report.doubts if doubt not in on_one_flag]

    def migrate(self, report: Report, prune: Sequence[str] = ()) -> Migration:
        own = [flag for flag in report.flags if flag.history == self.file.behavior.history]
        changed = {flag.name: flag.layers for flag in own if flag.verdict == "changes"}
        needed = {
            name: Pin(value, changed.get(name, ()), proved=name in changed)
            for name, value in report.pins.items()
        }
        unknown = {flag.name for flag in own if flag.verdict == "unknown"}
        still_open = {*needed, *unknown, *self._needed_by_listed_layers(report.new)}
        unneeded = [flag.name for flag in own if flag.name not in still_open]
        file = self.file.needing(needed, still_open)
        return migration.migrate(file, self.new, self.accept, unneeded=unneeded, prune=prune)

    def migrate_cautiously(self) -> Migration:
        """Pin every flag on the way, but for those that the file itself rules out."""
        old, source = self.file.behavior, self.file.source
        read = {read.flag for read in self.findings.reads}
        names = [name for name in old.flags if name in read or name not in source.ruled_out]
        needed = {name: Pin(old.flag_values[name]) for name in names}
        return migration.migrate(self.file.needing(needed, names), self.new, self.accept)

    def missing_pins(self, target: Behavior) -> list[str]:
        source, flags = self.file.source, target.flags
        return [name for name in self.report(target).pins if not source.step_for(flags[name])]

    def unneeded_pins(self, result: Behavior) -> dict[str, Any]:
        """Drop the file's own pins one after another, for as long as nothing new can change."""
        pins, unneeded = {**result.pins, **self.file.pins}, {}
        open_before = _open_flags(self.report(result))
        for name, value in self.file.pins.items():
            rest = {other: kept for other, kept in pins.items() if other != name}
            without = result.at(result.version, **rest)
            changed = set(result.differing(without))
            if not (
                self.doubts(without)
                or _open_flags(self.report(without)) - open_before
                or self.missing_pins(without)
                or changed & (open_before | self._needed_by_listed_layers(without))
            ):
                pins, unneeded[name] = rest, value
        return unneeded

    def _needed_by_listed_layers(self, target: Any) -> set[str]:
        """A layer that the config itself lists keeps its pins, even if this run left it out."""
        source = self.file.source
        if source.origin != "config" or not source.layers:
            return set()
        pins = pins_to_keep(source, self.file.behavior, target)
        return {name for name, pin in pins.items() if pin.layers}


def _version(behavior: Behavior) -> str:
    return f"{behavior.history}:{behavior.version}"


def _open_flags(report: Report) -> set[str]:
    return {flag.name for flag in report.flags if flag.verdict != "unchanged"}


def _note_on_unneeded(unneeded: dict[str, Any], result: Migration, prune: bool) -> str:
    found = f"This run does not need the pin{'s' * (len(unneeded) > 1)} {', '.join(unneeded)}."
    if prune:
        return f"{found} --prune removes {', '.join(result.removed) or 'none'}."
    return f"{found} If no other script does, add --prune."


def _with_notes(result: Migration, notes: Sequence[str]) -> Migration:
    return dataclasses.replace(result, notes=(*result.notes, *notes))
