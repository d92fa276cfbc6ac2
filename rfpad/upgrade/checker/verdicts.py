"""From a source and two behaviors to a report."""

import math

from rfpad.core.limits import MAX_WITNESS_CELLS
from rfpad.core.source import FoundLayer, Source, Unreadable
from rfpad.histories import Behavior
from rfpad.upgrade.checker import reasons
from rfpad.upgrade.checker.move import Move, parts_of
from rfpad.upgrade.checker.pins import deciding_flags, is_same_behavior, pins_to_keep
from rfpad.upgrade.checker.report import LayerReport, Report, Verdict


def report_on(source: Source, old: Behavior, new: Behavior) -> Report:
    """Judge each layer of a source, and the source as a whole."""
    pins = {name: pin.value for name, pin in pins_to_keep(source, old, new).items()}
    return Report(
        source.path,
        old,
        new,
        tuple(_judge(found, source, old, new) for found in source.layers),
        pins=pins,
        notes=source.notes,
        doubts=tuple(_doubts(source, old, new)),
        origin=source.origin,
    )


def _doubts(source: Source, old: Behavior, new: Behavior) -> list[str]:
    doubts: list[str] = []
    if not is_same_behavior(old, new):
        doubts += source.doubts
        if not source.layers:
            differing = {old.flags[name].part_of or name: None for name in deciding_flags(old, new)}
            doubts.append(
                f"No conv or pool is in sight, so the effect of "
                f"{', '.join(differing) or 'another history'} is not known. "
                "Run `rfpad audit` on a program that calls the model, or list its layers in a "
                "config."
            )
    if crossed := old.unmodelled_on_way_to(new):
        doubts.append(
            f"The move crosses {'versions' if len(crossed) > 1 else 'version'} "
            f"{', '.join(map(str, crossed))} of {old.history}, which may change numbers in ways "
            "that rfpad does not model. Read the toolkit's notes on them, or choose a --to "
            "before them."
        )
    for name, each in old.flags.items():
        was_off = (old.pins | dict(source.pins)).get(name) is False
        is_off = new.pins.get(name) is False
        if parts_of(old, name) and was_off != is_off and (is_off or getattr(new, name, True)):
            doubts.append(f"{name} is set to false on one side only. {each.why}")
    return doubts


def _judge(found: FoundLayer, source: Source, old: Behavior, new: Behavior) -> LayerReport:
    place = (found.name, found.op, found.line, found.file)
    is_same, same_reason = is_same_behavior(old, new), "No flag differs."
    if isinstance(found.layer, Unreadable):
        if is_same:
            return LayerReport(*place, "unchanged", same_reason)
        return LayerReport(*place, "unknown", found.layer.reason)

    move = Move(found.layer, found.inputs, source.origin, old, new)
    dependent = {"from": move.depends_on_batch(old), "to": move.depends_on_batch(new)}
    difference, doubt = (None, None) if is_same else move.compare()
    if difference is None:
        reason = doubt or (same_reason if is_same else reasons.why_unchanged(move))
        verdict: Verdict = "unknown" if doubt else "unchanged"
        return LayerReport(*place, verdict, reason, batch_dependent=dependent, move=move)

    compared = [(name, step, step.compare().difference) for name, step in move.steps()]
    steps = [(name, step, each) for name, step, each in compared if each]
    causes = [(step, each) for _, step, each in steps] or [(move, difference)]
    # A change of the tail alone is not worth naming beside one of values.
    told = [(step, each) for step, each in causes if each.extent == difference.extent] or causes
    conditions = tuple(dict.fromkeys(reasons.condition(*cause) for cause in told))
    caveats = reasons.assumptions(move, [each for _, each in causes])
    if math.prod(size or 1 for size in found.inputs.sizes) > MAX_WITNESS_CELLS:
        caveats.append("The witness is a smaller input with the same edges.")
    pins = pins_to_keep(source._replace(layers=(found,), doubts=()), old, new)
    return LayerReport(
        *place,
        "changes",
        " ".join([f"Changes {'; and '.join(conditions)}.", *caveats]),
        conditions=conditions,
        caveats=tuple(caveats),
        extent="values" if doubt else difference.extent,
        flags=[name for name, _, _ in steps],
        pins={name: pin.value for name, pin in pins.items() if pin.layers},
        batch_dependent=dependent,
        move=move,
    )
