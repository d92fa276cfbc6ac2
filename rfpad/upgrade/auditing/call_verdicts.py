"""The prover's verdict on each conv and pool call of a run, and the pins that keep them."""

import collections
import dataclasses
from typing import Any, NamedTuple

from rfpad.core.source import FoundLayer, Source, Unreadable
from rfpad.upgrade.auditing import observations
from rfpad.upgrade.auditing.call_sites import shown_path
from rfpad.upgrade.auditing.calls import ActiveBehavior, Flags
from rfpad.upgrade.auditing.findings import Findings
from rfpad.upgrade.auditing.recorder import LayerRecord
from rfpad.upgrade.checker.verdicts import report_on
from rfpad.upgrade.prover.coverage import covered_flags
from rfpad.upgrade.prover.move import borrow
from rfpad.upgrade.prover.pins import keeps_outputs, pins_to_keep
from rfpad.upgrade.reports.report import LayerReport, Report

_Groups = dict[tuple[ActiveBehavior, Flags], tuple[Source, Report]]
"""The calls, grouped by their behavior and overridden flags, with the report on each group."""


class CallVerdicts(NamedTuple):
    layers: tuple[LayerReport, ...]
    pins: dict[str, Any]
    doubts: list[str]


def judge_calls(
    findings: Findings, records: list[LayerRecord], main: ActiveBehavior, path: str
) -> CallVerdicts:
    """Judge each call from its own behavior. The pins are those for the main behavior."""
    upgrade = findings.upgrade
    grouped: dict[tuple[ActiveBehavior, Flags], list[LayerRecord]] = collections.defaultdict(list)
    for record in records:
        grouped[record.setup.active or main, record.setup.fixed].append(record)
    groups: _Groups = {}
    verdicts: dict[int, LayerReport] = {}
    for (active, fixed), members in grouped.items():
        layers = tuple(layer for each in members for layer in _found(each, findings.directory))
        source = Source(path, layers, "run", active.behavior, dict(active.pins))
        report = report_on(source, *upgrade.ends(active, fixed))
        groups[active, fixed] = source, report
        judged = iter(report.layers)
        for record in members:
            layer = _most_severe(record, [next(judged) for _ in record.inputs])
            verdicts[id(record)] = observations.annotated(layer, record, findings, main)
    return CallVerdicts(
        tuple(verdicts[id(record)] for record in records),
        _pins(groups, main, *upgrade.ends(main)),
        [doubt for _, report in groups.values() for doubt in report.doubts],
    )


def _found(record: LayerRecord, directory: str) -> list[FoundLayer]:
    setup, site = record.setup, record.site
    file, line = shown_path(site.file, directory) or None, site.line or None
    return [
        FoundLayer(site.name or setup.op, setup.op, setup.layer, inputs, line, file)
        for inputs in record.inputs
    ]


def _most_severe(record: LayerRecord, layers: list[LayerReport]) -> LayerReport:
    """Merge the verdicts for all the sizes at which a call was seen."""
    if isinstance(record.setup.layer, Unreadable):
        return dataclasses.replace(layers[0], verdict="unknown", reason=record.setup.layer.reason)
    worst = max(
        layers,
        key=lambda each: (
            each.verdict == "changes",
            each.verdict == "unknown",
            each.extent == "values",
            len(each.flags),
        ),
    )
    flags = {name for layer in layers for name in layer.flags}
    dependent = {
        end: max((layer.batch_dependent[end] for layer in layers), key=[False, None, True].index)
        for end in worst.batch_dependent
    }
    return dataclasses.replace(
        worst,
        flags=[name for name in worst.move.old.flags if name in flags] if worst.move else [],
        pins={name: value for layer in layers for name, value in layer.pins.items()},
        batch_dependent=dependent,
    )


def _pins(groups: _Groups, main: ActiveBehavior, old: Any, new: Any) -> dict[str, Any]:
    """Return the pins for the main behavior, and those of other calls that agree with it."""
    needed = {key: _needed(*group) for key, group in groups.items()}
    own = [key for key in groups if key[0] == main]
    if len(groups) == 1 or type(old) is not type(new):
        return {name: value for key in own for name, value in needed[key].items()}
    every = {name: old.flag_values[name] for name in old.differing(new)}
    pins = {
        name: value
        for name, value in every.items()
        if any(name in each and each[name] == value for each in needed.values())
    }
    for source, report in (groups[key] for key in own):  # one pin can make another necessary
        before: Any = report.old
        after: Any = report.new
        if not keeps_outputs(source, before, borrow(after, before, pins)):
            return {
                name: value for name, value in every.items() if name in covered_flags(type(old))
            }
    return pins


def _needed(source: Source, report: Any) -> dict[str, Any]:
    """Return the pins that some call needs. Other code gets its pins from its flag reads."""
    pins = pins_to_keep(source, report.old, report.new)
    return {name: pin.value for name, pin in pins.items() if pin.layers}
