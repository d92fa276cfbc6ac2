"""Gaps in an audit: code that it could not watch, and code that no pin reaches."""

import dataclasses
from collections.abc import Sequence

from behavior_versions import Behavior
from rfpad.histories.returnn import ReturnnBehavior
from rfpad.histories.returnn.version_uses import is_only_printed
from rfpad.upgrade.auditing.call_sites import shown_line
from rfpad.upgrade.auditing.calls import ActiveBehavior
from rfpad.upgrade.auditing.findings import Findings
from rfpad.upgrade.auditing.flag_verdicts import changed_flags
from rfpad.upgrade.auditing.reads import FlagRead
from rfpad.upgrade.prover.coverage import covered_flags, unmodelled_versions


@dataclasses.dataclass
class Gaps:
    """The reasons why the audit cannot vouch for one upgrade."""

    doubts: list[str] = dataclasses.field(default_factory=list)
    flags: dict[str, str] = dataclasses.field(default_factory=dict)
    """The flags that the run may have read unnoticed, each with a short reason."""

    def add(self, doubt: str, flags: Sequence[str], where: str) -> None:
        self.doubts.append(doubt)
        self.flags = dict.fromkeys(flags, where) | self.flags


def find_gaps(
    findings: Findings,
    active: ActiveBehavior,
    reads: Sequence[FlagRead],
    old: Behavior,
    new: Behavior,
) -> Gaps:
    """Find the gaps for the calls and reads that ran at `active`."""
    found, flags = Gaps(), changed_flags(old, new)
    for doubt in (*findings.doubts, *(findings.unseen_work if old != new else ())):
        found.add(doubt, flags, "unwatched code may read it")
    _add_other_paths(found, active, reads, old, flags)
    if (old.history, old.version) != (new.history, new.version):
        lines = (read.line for read in reads if read.flag == "version")
        found.doubts += [
            f"{shown_line(*line, findings.directory)} reads the version number. No pin affects "
            "that code, so make it read a flag, or replace it with the value that it has today."
            for line in lines
            if not is_only_printed(*line, attribute="version")
        ]
    if not findings.records and (crossed := unmodelled_versions(old, new)):
        found.doubts.append(
            f"The history {old.history} does not list every change of these versions: "
            f"{', '.join(map(str, crossed))}. Read the toolkit's notes on them."
        )
    if isinstance(active.behavior, ReturnnBehavior):
        _add_returnn(found, findings, active, old, new)
    return found


def _add_other_paths(
    found: Gaps, active: ActiveBehavior, reads: Sequence[FlagRead], old: Behavior, flags: list[str]
) -> None:
    """A run at other flag values than `old` may take other branches, and read other flags."""
    actual, assumed = active.behavior.flag_values, old.flag_values
    names = dict.fromkeys(
        read.flag
        for read in reads
        if read.flag in assumed and read.flag in actual and actual[read.flag] != assumed[read.flag]
    )
    if names and flags:
        found.add(
            f"The run used {active.behavior}, and read {', '.join(names)}, which {old} sets "
            "differently. At that behavior it may take other branches and read other flags. Run "
            "the script at the behavior that --from names.",
            flags,
            "another branch may read it",
        )


def _add_returnn(
    found: Gaps, findings: Findings, active: ActiveBehavior, old: Behavior, new: Behavior
) -> None:
    run, flags = findings.returnn, changed_flags(old, new)
    is_off_now = (old.pins | dict(active.pins)).get("rf_use_mask") is False
    if is_off_now != ((new.pins | findings.upgrade.kept_pins(active)).get("rf_use_mask") is False):
        why = active.behavior.flags["rf_use_mask"].why
        found.doubts.append(
            f"rf_use_mask is set to false either before or after the upgrade, but not both. {why}"
        )
    if old == new:
        return
    for doubt in run.doubts_about_release():
        found.add(doubt, flags, "unwatched code may read it")
    versions = [each.version for each in (old, new) if isinstance(each, ReturnnBehavior)]
    low, high = (min(map(int, versions), default=0), max(map(int, versions), default=0))
    for use in tuple(run.uses):
        is_crossed = low < high if use.since is None else low < use.since <= high
        if is_crossed or len(versions) < 2:
            found.doubts.append(use.describe(findings.directory))
    if "dims_equal_by_identity" in flags:
        found.add(
            "Version 16 changes when two Dims are equal, and every run compares Dims. Measure it "
            "with `rfpad bisect`.",
            ["dims_equal_by_identity"],
            "every run depends on it",
        )
    pins = dict(active.pins)
    uncovered = (name for name in flags if name not in covered_flags(type(old)))
    if keyed := [name for name in uncovered if {name, old.flags[name].part_of} & pins.keys()]:
        found.add(
            f"The run's config sets {', '.join(keyed)}, so the audit cannot tell whether it "
            "matters. Keep that key in the config. Without --to, the audit keeps all such keys.",
            keyed,
            "the run's config sets it",
        )
    if built := {name: each for name, each in findings.built_before.items() if name in flags}:
        found.add(
            f"RETURNN had built a {' and a '.join(dict.fromkeys(built.values()))} before the "
            "audit began, and checked the version then. Build the model inside the with block.",
            list(built),
            "read before the audit began",
        )
