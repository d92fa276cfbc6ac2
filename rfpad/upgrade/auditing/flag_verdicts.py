"""The verdict on each flag that an upgrade changes, from the calls and the reads of a run."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from behavior_versions import Behavior
from rfpad.histories.returnn.keys import NESTED_FLAGS, step_for_nested_key
from rfpad.upgrade.auditing.call_sites import shown_line
from rfpad.upgrade.auditing.reads import FlagRead
from rfpad.upgrade.reports.report import FlagReport, LayerReport

_MOST_PLACES = 8


def changed_flags(old: Behavior, new: Behavior) -> list[str]:
    """List the flags that a move changes. Two histories share the flags of the same name."""
    if type(old) is type(new):
        return old.differing(new)
    before, after = old.flag_values, new.flag_values
    shared = (name for name, each in old.flags.items() if name in after and not each.umbrella)
    return [name for name in shared if before[name] != after[name]]


def has_key(behavior: Behavior, flag: str) -> bool:
    """Whether a pin can keep a flag."""
    return behavior.flags[flag].keep is None


def can_be_pinned_unread(behavior: Behavior, flag: str) -> bool:
    """Whether a flag that was not read can be pinned. A nested key's dict may not exist."""
    is_nested = behavior.history.startswith("returnn") and flag in NESTED_FLAGS
    return has_key(behavior, flag) and not is_nested


def from_reads(
    old: Behavior, new: Behavior, flag: str, reads: Sequence[FlagRead], directory: str
) -> FlagReport:
    """Report a flag that the run read outside conv and pool."""
    places = dict.fromkeys(
        shown_line(*read.line, directory)
        + (f", from {shown_line(*read.caller, directory)}" if read.caller else "")
        for read in reads
    )
    keep, effect = (
        old.flag_between(flag, new).keep,
        f"read in {len(places)} place{'s' * (len(places) != 1)}",
    )
    if any(read.raises for read in reads):
        effect = "the new version raises an error"
    if not all(read.obeys_key for read in reads):
        keep = (
            "Its key reaches only RETURNN's own engine. Give each ReturnnDatasetIterDataPipe "
            "that you make yourself shard_workers=False."
        )
    return _report(
        old, new, flag, "unknown", effect, places=tuple(places)[:_MOST_PLACES], keep=keep
    )


def from_layers(
    old: Behavior, new: Behavior, flag: str, layers: Iterable[LayerReport]
) -> FlagReport | None:
    """Report a flag that is proved to change some conv or pool call, if it does."""
    changed = [layer for layer in layers if _is_cause(old, flag, layer)]
    if not changed:
        return None
    effect = f"{len(changed)} layer{'s' * (len(changed) != 1)}"
    moves = [layer.observed["moved"] for layer in changed if layer.observed.get("moved")]
    if all(layer.extent == "tail" for layer in changed):
        effect += ", only past the lengths"
    elif (
        0 < (largest := max((float(each["values"]["relative"]) for each in moves), default=0)) < 1e3
    ):
        effect += f", which the upgrade moves by up to {100 * largest:.3g}%"
    return _report(old, new, flag, "changes", effect, layers=tuple(layer.name for layer in changed))


def unwatched(old: Behavior, new: Behavior, flag: str, cause: str) -> FlagReport:
    """Report a flag that could have been read where the audit cannot see."""
    keep = old.flag_between(flag, new).keep
    if keep is None and not can_be_pinned_unread(old, flag):
        keep = step_for_nested_key(flag, old.flag_values[flag])
    return _report(old, new, flag, "unknown", cause, keep=keep)


def cleared(old: Behavior, new: Behavior, flag: str, is_proved: bool) -> FlagReport:
    """Report a flag that does not matter to the run."""
    return _report(old, new, flag, "unchanged", "changes no call" if is_proved else "never read")


def doubts_about(flags: Iterable[FlagReport]) -> Iterator[str]:
    """Yield a sentence for each flag that was read, for the formats that have no table."""
    for each in flags:
        if each.verdict == "unknown" and each.places:
            yield each.doubt


def merged(reports: Iterable[FlagReport]) -> tuple[FlagReport, ...]:
    """Merge the reports on each flag into the most severe one, with the places of all."""
    found: dict[tuple[str, str], FlagReport] = {}
    for each in reports:
        known = found.setdefault((each.history, each.name), each)
        worst = max(known, each, key=lambda it: (_SEVERITY[it.verdict], bool(it.places)))
        found[each.history, each.name] = dataclasses.replace(
            worst,
            places=tuple(dict.fromkeys(known.places + each.places)),
            keep=known.keep or each.keep,
        )
    return tuple(found.values())


_SEVERITY: Mapping[str, int] = {"unchanged": 0, "unknown": 1, "changes": 2}


def _is_cause(old: Behavior, flag: str, layer: LayerReport) -> bool:
    whole = old.flags[flag].part_of
    return flag in layer.flags or (whole in layer.flags and flag in layer.pins)


def _report(
    old: Behavior, new: Behavior, flag: str, verdict: Any, effect: str, **details: Any
) -> FlagReport:
    declared = old.flag_between(flag, new)
    change = f"Before: {declared.off} After: {declared.on}"
    return FlagReport(old.history, flag, declared.since, verdict, effect, change, **details)
