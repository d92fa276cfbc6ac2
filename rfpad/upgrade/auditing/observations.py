"""What an audit measured for each layer, as data for JSON and as sentences for the text."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from rfpad.upgrade.auditing.call_sites import shown_line
from rfpad.upgrade.auditing.calls import ActiveBehavior
from rfpad.upgrade.auditing.findings import Findings
from rfpad.upgrade.auditing.movement import Deviation
from rfpad.upgrade.auditing.recorder import MAX_SIZES, LayerRecord
from rfpad.upgrade.auditing.upgrade import Upgrade
from rfpad.upgrade.reports.report import LayerReport


def annotated(
    layer: LayerReport, record: LayerRecord, findings: Findings, main: ActiveBehavior
) -> LayerReport:
    """Add what the run showed of a layer to the prover's verdict on it."""
    active, moved = record.setup.active, record.movement._asdict()
    observed = {
        "calls": record.calls,
        "shapes": [list(shape) for shape in record.shapes if shape],
        "ran_at": active and str(active.behavior),
        "measured_calls": record.measured,
        "moved": {part: _data(each) for part, each in moved.items()} if record.measured else None,
    }
    if record.site.in_library:
        observed["called_at"] = shown_line(*record.site.in_library, findings.directory)
    sentences = [_count(record)]
    if layer.verdict != "unchanged" and layer.move is not None:
        sentences += _movement(record)
    sentences += _circumstances(layer, record, findings.upgrade, main)
    return dataclasses.replace(layer, observed=observed, notes=tuple(sentences))


def notes(
    layers: Sequence[LayerReport],
    records: Sequence[LayerRecord],
    upgrade: Upgrade,
    main: ActiveBehavior,
) -> Iterator[str]:
    """Yield the notes on the run's conv and pool calls as a whole."""
    used = dict.fromkeys(str(each.setup.active.behavior) for each in records if each.setup.active)
    if len(used) > 1:
        yield (
            f"The run used several behaviors: {'; '.join(used)}. The pins are for {main.behavior}. "
            "A call that takes its behavior from a scope, an argument or a checkpoint changes "
            "only when you upgrade it there."
        )
    elif used and upgrade.ends(main)[0] != main.behavior:
        yield f"The run itself used {main.behavior}, and each layer's input comes from that."
    for end, when in (("from", "Before"), ("to", "After")):
        names = dict.fromkeys(layer.name for layer in layers if layer.batch_dependent[end])
        if names:
            yield (
                f"{when} the upgrade, a sequence's result depends on the rest of its batch in: "
                f"{', '.join(names)}."
            )


def _data(deviation: Deviation) -> dict[str, Any]:
    sizes = {"max_abs": deviation.max_abs, "relative": deviation.relative}
    return {key: "inf" if math.isinf(value) else value for key, value in sizes.items()}


def _count(record: LayerRecord) -> str:
    shapes = [" x ".join(str("?" if n is None else n) for n in shape) for shape in record.shapes]
    listed = ", ".join(filter(None, shapes)) + " and more" * record.has_more_shapes
    calls = f"{record.calls} call{'s' * (record.calls != 1)}"
    return f"{calls}, on input {listed}." if listed else f"{calls}."


def _movement(record: LayerRecord) -> Iterator[str]:
    if record.measured:
        values, tail = record.movement
        of_tail = f", and the tail {_words(tail)}" if any(i.ragged for i in record.inputs) else ""
        yield f"On this run's data the output {_words(values)}{of_tail}."
    if missing := record.calls - record.measured:
        yield f"Not measured on {missing} of {record.calls}: {record.obstacle}."


def _words(deviation: Deviation) -> str:
    if not deviation.max_abs:
        return "did not move"
    if math.isinf(deviation.max_abs):
        return "changed its shape or a value that is not finite"
    if not deviation.exceeds_rounding:
        return f"moved within rounding, by up to {deviation.max_abs:.3g}"
    share = (
        "" if math.isinf(deviation.relative) else f" ({100 * deviation.relative:.3g}% of its norm)"
    )
    return f"moved by up to {deviation.max_abs:.3g}{share}"


def _circumstances(
    layer: LayerReport, record: LayerRecord, upgrade: Upgrade, main: ActiveBehavior
) -> Iterator[str]:
    setup = record.setup
    if setup.active is not None and setup.active.behavior != main.behavior:
        old, new = upgrade.ends(setup.active)
        yield f"It ran at {setup.active.behavior}, and is judged from {old} to {new}."
    if setup.is_given and layer.verdict != "unchanged":
        fix = ""
        if layer.move is not None and layer.pins:
            fix = (
                f' To upgrade it and keep its outputs: "{layer.move.new.with_flags(**layer.pins)}".'
            )
        yield (
            "It is given behavior=, so the process's version and pins do not affect it. It "
            f"changes only when you change that argument.{fix}"
        )
    for name, value in setup.fixed:
        yield f"Its own arguments make it act as with {name} = {value}, at every version."
    if setup.is_reordered:
        yield "Its axes are listed with those that have lengths first."
    if record.is_widened:
        yield f"It had more than {MAX_SIZES} sizes, so each axis that varied is judged at any size."
