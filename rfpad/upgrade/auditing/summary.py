"""Turns what was recorded during a run into its report."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from behavior_versions import Behavior, ConfigError
from rfpad.histories import has_plan
from rfpad.upgrade.auditing import flag_verdicts, observations
from rfpad.upgrade.auditing.call_verdicts import CallVerdicts, judge_calls
from rfpad.upgrade.auditing.calls import ActiveBehavior, with_own_pins
from rfpad.upgrade.auditing.findings import Findings
from rfpad.upgrade.auditing.gaps import Gaps, find_gaps
from rfpad.upgrade.auditing.reads import FlagRead
from rfpad.upgrade.auditing.recorder import LayerRecord
from rfpad.upgrade.auditing.returnn_calls import active_behavior_of
from rfpad.upgrade.prover.coverage import covered_flags
from rfpad.upgrade.reports.report import FlagReport, Report

_COVERAGE = (
    "This report covers only the calls and reads that the program made while it was watched. An "
    "axis with lengths is judged at every size, and the others at the sizes seen."
)
_NOTHING_SEEN = (
    "The run read no flag, and made no conv or pool call that the audit can see. It sees rfpad's "
    "ops and layers, RETURNN, and any toolkit built on behavior_versions. Run the model, and "
    "convert stock layers first."
)


def summarize(findings: Findings, path: str, failure: str | None) -> Report:
    """Judge a run. `failure` says how it ended early, if it did, as in "raised KeyError"."""
    upgrade, records, reads = findings.upgrade, findings.records, findings.reads
    doubts = [] if records or reads else [_NOTHING_SEEN]
    doubts += [f"The program {failure}, so the rest of it was not seen."] if failure else []
    try:
        named = upgrade.named_registry()
    except ConfigError:
        if not failure:  # otherwise the script may have ended before it defined that history
            raise
        return Report(path, None, None, (), notes=(_COVERAGE,), doubts=(*doubts,), origin="run")
    if named is not None and not has_plan(named):
        records = []  # upgrading another toolkit does not affect rfpad's conv and pool
    try:
        main = _main_behavior(findings, records, reads, named)
        old, new = upgrade.ends(main)
    except ConfigError:
        if records or reads:
            raise
        reasons = (*findings.doubts, *findings.unseen_work, *doubts)
        return Report(path, None, None, (), notes=(_COVERAGE,), doubts=reasons, origin="run")

    calls = judge_calls(findings, records, main, path)
    flags: list[FlagReport] = []
    pins, other_toolkits = dict(calls.pins), []
    for active in _behaviors_to_judge(findings, main, records, reads, is_named=named is not None):
        before, after = upgrade.ends(active)
        own_reads = [read for read in reads if read.active == active]
        gaps = find_gaps(findings, active, own_reads, before, after)
        if _NOTHING_SEEN in doubts:
            gaps.flags = dict.fromkeys(before.differing(after), "the audit saw no call and no read")
        found = list(_judge_flags(findings, calls, own_reads, gaps, before, after))
        if type(before) is type(old):
            pins |= _pins_for(found, before, old, new)
        elif any(each.verdict != "unchanged" for each in found):
            other_toolkits.append(before.history)
        flags += found
        doubts = [*gaps.doubts, *doubts]

    merged = flag_verdicts.merged(flags)
    notes = [_COVERAGE, *observations.notes(calls.layers, records, upgrade, main)]
    notes += [
        f"The pins are for {old.history}. For those of {name}, audit with --to {name}:latest."
        for name in dict.fromkeys(other_toolkits)
    ]
    return Report(
        path,
        old,
        new,
        calls.layers,
        pins={name: pins[name] for name in new.flags if name in pins},
        kept_pins=upgrade.kept_pins(main),
        notes=tuple(notes),
        doubts=tuple(dict.fromkeys([*doubts, *calls.doubts, *flag_verdicts.doubts_about(merged)])),
        origin="run",
        unknown_flags=[each.name for each in merged if each.verdict == "unknown"],
        flags=merged,
    )


def _main_behavior(
    findings: Findings,
    records: list[LayerRecord],
    reads: list[FlagRead],
    named: type[Behavior] | None,
) -> ActiveBehavior:
    """Choose the behavior that the report and its pins are about.

    It is the one that most calls ran at, or else most reads. Calls with their own `behavior=`
    count only if every call has one.
    """
    setups = [(record.setup, record.calls) for record in records]
    counts: collections.Counter[ActiveBehavior] = collections.Counter()
    for setup, calls in [each for each in setups if not each[0].is_given] or setups:
        if setup.active is not None:
            counts[setup.active] += calls
    by_calls = [active for active, _ in counts.most_common()]
    by_reads = [each for each, _ in collections.Counter(r.active for r in reads).most_common()]
    if findings.returnn.configuration is not None:
        by_reads.append(active_behavior_of(findings.returnn.configuration))
    if named is not None:
        own = [each for each in by_calls + by_reads if type(each.behavior) is named]
        related = [each for each in by_reads if each.behavior.flags.keys() & named.flags.keys()]
        if known := own or by_calls or related:
            return known[0]
        chosen = (behavior for behavior in findings.chosen[::-1] if type(behavior) is named)
        if not has_plan(named):
            return with_own_pins(next(chosen, named.at(named.versions[0])))
        return with_own_pins(next(chosen, findings.chosen[0]))
    if by_calls:
        return by_calls[0]
    # Among several toolkits, prefer one that has the target version, then one that it affects.
    candidates = by_reads or [with_own_pins(behavior) for behavior in findings.chosen[::-1]]
    return max(candidates, key=lambda active: _rank(findings, active, reads))


def _rank(findings: Findings, active: ActiveBehavior, reads: list[FlagRead]) -> tuple[bool, bool]:
    with contextlib.suppress(ConfigError):
        old, new = findings.upgrade.ends(active)
        read = {each.flag for each in reads if each.active == active}
        return type(old) is type(new), not read.isdisjoint(old.differing(new))
    return False, False


def _behaviors_to_judge(
    findings: Findings,
    main: ActiveBehavior,
    records: list[LayerRecord],
    reads: list[FlagRead],
    is_named: bool,
) -> Iterator[ActiveBehavior]:
    """Yield the main behavior, then the others that the run used and the upgrade concerns."""
    used = [read.active for read in reads] + [record.setup.active for record in records]
    for active in dict.fromkeys(filter(None, [main, *used])):
        is_same_history = type(active.behavior) is type(main.behavior)
        if is_same_history or (not is_named and _rank(findings, active, reads)[0]):
            yield active


def _judge_flags(
    findings: Findings,
    calls: CallVerdicts,
    reads: Sequence[FlagRead],
    gaps: Gaps,
    old: Behavior,
    new: Behavior,
) -> Iterator[FlagReport]:
    layers = [each for each in calls.layers if each.move and type(each.move.old) is type(old)]
    covered = covered_flags(type(old)) if layers else frozenset()
    # A flag that the target history lacks has no known value there, so it is judged too.
    lacking = [read.flag for read in reads if read.flag in old.flags and read.flag not in new.flags]
    for name in dict.fromkeys([*flag_verdicts.changed_flags(old, new), *lacking]):
        if proved := flag_verdicts.from_layers(old, new, name, layers):
            yield proved
        if own := [read for read in reads if read.flag == name]:
            yield flag_verdicts.from_reads(old, new, name, own, findings.directory)
        if name in gaps.flags:
            yield flag_verdicts.unwatched(old, new, name, gaps.flags[name])
        elif name in calls.pins:
            yield flag_verdicts.unwatched(old, new, name, "may change a call")
        else:
            yield flag_verdicts.cleared(old, new, name, is_proved=name in covered)


def _pins_for(
    flags: Sequence[FlagReport], before: Behavior, old: Behavior, new: Behavior
) -> dict[str, Any]:
    """Pin the unknown flags of a run at `before`, where `old` has the same values for them."""
    values, changed = old.flag_values, flag_verdicts.changed_flags(old, new)
    return {
        each.name: values[each.name]
        for each in flags
        if each.verdict == "unknown"
        and each.name in changed
        and before.flag_values[each.name] == values[each.name]
        and (flag_verdicts.has_key if each.places else flag_verdicts.can_be_pinned_unread)(
            old, each.name
        )
    }
