"""From the records of a run to its report."""

import collections
import dataclasses
from collections.abc import Iterator

from behavior_versions import ConfigError
from rfpad.core.settings import SETTING
from rfpad.core.source import FoundLayer, Source, Unreadable
from rfpad.histories import Behavior
from rfpad.upgrade.auditing import remarks
from rfpad.upgrade.auditing.calls import Flags, Origin, origin_of
from rfpad.upgrade.auditing.recorder import Record, Recorder
from rfpad.upgrade.checker import LayerReport, Report, report_on
from rfpad.upgrade.checker.move import borrow
from rfpad.upgrade.checker.pins import deciding_flags, keeps_outputs

_COVERAGE = (
    "This report covers only the calls that this process made while it was watched. An axis with "
    "lengths is judged at every size, and the others at the sizes seen."
)
_NO_CALLS = (
    "The run made no conv or pool call that the audit can see. It sees rfpad's ops and layers, "
    "and RETURNN's frontend: run the model in this process, and convert stock layers first."
)

_Group = tuple[Source, Report]
"""The calls that make one and the same move, and the checker's report on them."""


def summarize(recorder: Recorder, path: str, failure: str | None) -> Report:
    """Judge a run. `failure` completes "The program ...", if it did not get to its end."""
    records, upgrade = recorder.records(), recorder.upgrade
    cut_short = [f"The program {failure}, so its later calls were not seen."] if failure else []
    try:
        lead = _leading_origin(recorder, records)
        old, new = upgrade.ends(lead)
    except ConfigError:
        if records:
            raise
        reasons = (*recorder.doubts, _NO_CALLS, *cut_short)
        return Report(path, None, None, (), notes=(_COVERAGE,), doubts=reasons, origin="run")
    blind_spots = (*recorder.doubts, *dict.fromkeys(_mask_doubts(recorder)))

    grouped: dict[tuple[Origin, Flags], list[Record]] = collections.defaultdict(list)
    for record in records:
        grouped[record.setup.origin or lead, record.setup.fixed].append(record)
    groups: dict[tuple[Origin, Flags], _Group] = {}
    verdicts: dict[int, LayerReport] = {}
    for (origin, fixed), members in grouped.items():
        found = (_found(record, recorder.directory) for record in members)
        layers = tuple(layer for each in found for layer in each)
        source = Source(path, layers, "run", origin.behavior, dict(origin.pins))
        report = report_on(source, *upgrade.ends(origin, fixed))
        groups[origin, fixed] = source, report
        judged = iter(report.layers)
        for record in members:
            layer = _gravest(record, [next(judged) for _ in record.inputs])
            verdicts[id(record)] = remarks.annotated(layer, record, upgrade, lead)

    judged_layers = tuple(verdicts[id(record)] for record in records)
    doubts = [*blind_spots, *(doubt for _, report in groups.values() for doubt in report.doubts)]
    is_blind = bool(blind_spots) or not records
    return Report(
        path,
        old,
        new,
        judged_layers,
        pins=_every_pin(old, new) if is_blind else _pins(groups, lead, old, new),
        kept_pins=upgrade.kept_pins(lead),
        notes=(_COVERAGE, *remarks.notes(judged_layers, records, upgrade, lead)),
        doubts=tuple(dict.fromkeys(doubts + [_NO_CALLS] * (not records) + cut_short)),
        origin="run",
    )


def _leading_origin(recorder: Recorder, records: list[Record]) -> Origin:
    """The behavior of most calls. Those that were given their own count only if all were."""
    setups = [(record.setup, record.calls) for record in records]
    counts: collections.Counter[Origin] = collections.Counter()
    for setup, calls in [each for each in setups if not each[0].is_given] or setups:
        if setup.origin is not None:
            counts[setup.origin] += calls
    known = [origin for origin, _ in counts.most_common()]
    known += [question.origin for question in recorder.questions]
    return known[0] if known else origin_of(SETTING.current())


def _found(record: Record, directory: str) -> list[FoundLayer]:
    setup, (file, line, name) = record.setup, record.place
    file = remarks.shown_path(file, directory)
    return [
        FoundLayer(name or setup.op, setup.op, setup.layer, inputs, line or None, file or None)
        for inputs in record.inputs
    ]


def _gravest(record: Record, layers: list[LayerReport]) -> LayerReport:
    """One verdict for all the sizes at which a call was seen."""
    if isinstance(record.setup.layer, Unreadable):
        return dataclasses.replace(layers[0], verdict="unknown", reason=record.setup.layer.reason)
    gravest = max(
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
        for end in gravest.batch_dependent
    }
    return dataclasses.replace(
        gravest,
        flags=[name for name in gravest.move.old.flags if name in flags] if gravest.move else [],
        pins={name: value for layer in layers for name, value in layer.pins.items()},
        batch_dependent=dependent,
    )


def _mask_doubts(recorder: Recorder) -> Iterator[str]:
    for function, off_up_to, origin in tuple(recorder.questions):
        old, new = recorder.upgrade.ends(origin)
        flag = f"rf_use_mask_{function}"
        if flag in old.flags:
            if getattr(old, flag) != getattr(new, flag, None):
                yield (
                    f"The run calls rf.{function} with lengths. The upgrade changes its masking, "
                    f"which rfpad does not model; the pin {flag} keeps it as it is."
                )
        elif off_up_to is not None and _is_past(old, off_up_to) != _is_past(new, off_up_to):
            yield (
                f"Code in the run ({function or 'it gives no name'}) asks rf.use_mask_default, "
                f"whose answer changes after version {off_up_to}. No pin here reaches it: make "
                "that code say whether it masks."
            )


def _is_past(behavior: Behavior, version: int) -> bool:
    return isinstance(behavior.version, int) and behavior.version > version


def _every_pin(old: Behavior, new: Behavior) -> dict[str, bool]:
    return {name: getattr(old, name) for name in deciding_flags(old, new)}


def _pins(
    groups: dict[tuple[Origin, Flags], _Group], lead: Origin, old: Behavior, new: Behavior
) -> dict[str, bool]:
    """The pins for the leading behavior, with those of other calls that agree with it."""
    own = [group for (origin, _), group in groups.items() if origin == lead]
    if len(groups) == 1 or type(old) is not type(new):
        return {name: value for _, report in own for name, value in report.pins.items()}
    wanted = {pin for _, report in groups.values() for pin in report.pins.items()}
    pins = dict(pin for pin in _every_pin(old, new).items() if pin in wanted)
    for source, report in own:  # one call's pin can make another one necessary
        assert report.old is not None
        assert report.new is not None
        if not keeps_outputs(source, report.old, borrow(report.new, report.old, pins)):
            return _every_pin(old, new)
    return pins
