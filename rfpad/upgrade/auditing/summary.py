"""From the records of a run to its report."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from behavior_versions import Behavior, ConfigError, settings
from rfpad.core.settings import SETTING
from rfpad.histories import has_plan
from rfpad.upgrade.auditing import flag_verdicts, observations
from rfpad.upgrade.auditing.blind_spots import BlindSpots, find_blind_spots
from rfpad.upgrade.auditing.call_verdicts import CallVerdicts, judge_calls
from rfpad.upgrade.auditing.calls import Origin, origin_of
from rfpad.upgrade.auditing.reads import FlagRead
from rfpad.upgrade.auditing.recorder import Record, Recorder
from rfpad.upgrade.auditing.returnn_calls import origin_of_choice
from rfpad.upgrade.prover.coverage import covered_flags
from rfpad.upgrade.reports.report import FlagReport, Report

_COVERAGE = (
    "This report covers only the calls and reads that this process made while it was watched. An "
    "axis with lengths is judged at every size, and the others at the sizes seen."
)
_NOTHING_SEEN = (
    "The run read no flag, and made no conv or pool call that the audit can see. It sees rfpad's "
    "ops and layers, RETURNN, and any toolkit built on behavior_versions: run the model in this "
    "process, and convert stock layers first."
)


def summarize(recorder: Recorder, path: str, failure: str | None) -> Report:
    """Judge a run. `failure` completes "The program ...", if it did not get to its end."""
    upgrade, records, reads = recorder.upgrade, recorder.records(), recorder.flag_reads()
    doubts = [] if records or reads else [_NOTHING_SEEN]
    doubts += [f"The program {failure}, so the rest of it was not seen."] if failure else []
    named = upgrade.named_registry()
    if named is not None and not has_plan(named):
        records = []  # another toolkit's upgrade leaves conv and pool at their own behavior
    try:
        lead = _leading_origin(recorder, records, reads, named)
        old, new = upgrade.ends(lead)
    except ConfigError:
        if records or reads:
            raise
        reasons = (*recorder.doubts, *doubts)
        return Report(path, None, None, (), notes=(_COVERAGE,), doubts=reasons, origin="run")

    calls = judge_calls(recorder, records, lead, path)
    flags: list[FlagReport] = []
    pins, other_toolkits = dict(calls.pins), []
    for origin in _origins_to_judge(recorder, lead, records, reads, is_named=named is not None):
        before, after = upgrade.ends(origin)
        own_reads = [read for read in reads if read.origin == origin]
        blind = find_blind_spots(recorder, origin, own_reads, before, after)
        if _NOTHING_SEEN in doubts:
            blind.flags = dict.fromkeys(before.differing(after), "the run showed nothing")
        found = list(_judge_flags(recorder, calls, own_reads, blind, before, after))
        if type(before) is type(old):
            pins |= _pins_for(found, before, old, new)
        elif any(each.verdict != "unchanged" for each in found):
            other_toolkits.append(before.history)
        flags += found
        doubts = [*blind.doubts, *doubts]

    merged = flag_verdicts.merged(flags)
    notes = [_COVERAGE, *observations.notes(calls.layers, records, upgrade, lead)]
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
        kept_pins=upgrade.kept_pins(lead),
        notes=tuple(notes),
        doubts=tuple(dict.fromkeys([*doubts, *calls.doubts, *flag_verdicts.doubts_about(merged)])),
        origin="run",
        unknown_flags=[each.name for each in merged if each.verdict == "unknown"],
        flags=merged,
    )


def _leading_origin(
    recorder: Recorder, records: list[Record], reads: list[FlagRead], named: type[Behavior] | None
) -> Origin:
    """The behavior that the report and its pins are about: that of most calls, or most reads.

    Calls that were given their own behavior count only if all were.
    """
    setups = [(record.setup, record.calls) for record in records]
    counts: collections.Counter[Origin] = collections.Counter()
    for setup, calls in [each for each in setups if not each[0].is_given] or setups:
        if setup.origin is not None:
            counts[setup.origin] += calls
    by_calls = [origin for origin, _ in counts.most_common()]
    by_reads = [each for each, _ in collections.Counter(r.origin for r in reads).most_common()]
    if recorder.returnn.choice is not None:
        by_reads.append(origin_of_choice(recorder.returnn.choice))
    if named is not None:
        own = [each for each in by_calls + by_reads if type(each.behavior) is named]
        related = [each for each in by_reads if each.behavior.flags.keys() & named.flags.keys()]
        if known := own or by_calls or related:
            return known[0]
        chosen = (each.current() for each in settings()[::-1] if each.registry is named)
        if not has_plan(named):
            return origin_of(next(chosen, named.at(named.versions[0])))
        return origin_of(next(chosen, SETTING.current()))
    if by_calls:
        return by_calls[0]
    # Of several toolkits, the one that has the version asked for, and then one that it changes.
    ranked = sorted(by_reads, key=lambda each: _rank(recorder, each, reads), reverse=True)
    return ranked[0] if ranked else origin_of(SETTING.current())


def _rank(recorder: Recorder, origin: Origin, reads: list[FlagRead]) -> tuple[bool, bool]:
    with contextlib.suppress(ConfigError):
        old, new = recorder.upgrade.ends(origin)
        read = {each.flag for each in reads if each.origin == origin}
        return type(old) is type(new), not read.isdisjoint(old.differing(new))
    return False, False


def _origins_to_judge(
    recorder: Recorder, lead: Origin, records: list[Record], reads: list[FlagRead], is_named: bool
) -> Iterator[Origin]:
    """The leading behavior, and each other one that the run used and the upgrade concerns."""
    used = [read.origin for read in reads] + [record.setup.origin for record in records]
    for origin in dict.fromkeys(filter(None, [lead, *used])):
        is_same_history = type(origin.behavior) is type(lead.behavior)
        if is_same_history or (not is_named and _rank(recorder, origin, reads)[0]):
            yield origin


def _judge_flags(
    recorder: Recorder,
    calls: CallVerdicts,
    reads: Sequence[FlagRead],
    blind: BlindSpots,
    old: Behavior,
    new: Behavior,
) -> Iterator[FlagReport]:
    layers = [each for each in calls.layers if each.move and type(each.move.old) is type(old)]
    covered = covered_flags(type(old)) if layers else frozenset()
    # In a port to another history, nothing says what becomes of a flag that it lacks.
    lacking = [read.flag for read in reads if read.flag in old.flags and read.flag not in new.flags]
    for name in dict.fromkeys([*flag_verdicts.changed_flags(old, new), *lacking]):
        if blamed := flag_verdicts.from_layers(old, name, layers):
            yield blamed
        if own := [read for read in reads if read.flag == name]:
            yield flag_verdicts.from_reads(old, name, own, recorder.directory)
        if name in blind.flags:
            yield flag_verdicts.unseen(old, name, blind.flags[name])
        elif name in calls.pins:
            yield flag_verdicts.unseen(old, name, "may change a call")
        else:
            yield flag_verdicts.cleared(old, name, is_proved=name in covered)


def _pins_for(
    flags: Sequence[FlagReport], before: Behavior, old: Behavior, new: Behavior
) -> dict[str, Any]:
    """The pins of the flags that are unknown at `before`, as far as they suit the process."""
    values, changed = old.flag_values, flag_verdicts.changed_flags(old, new)
    return {
        each.name: values[each.name]
        for each in flags
        if each.verdict == "unknown"
        and each.name in changed
        and before.flag_values[each.name] == values[each.name]
        and (flag_verdicts.has_key if each.places else flag_verdicts.can_be_pinned_unseen)(
            old, each.name
        )
    }
