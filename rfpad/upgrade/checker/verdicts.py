"""From a source and two behaviors to a report."""

import math
from collections.abc import Iterator, Mapping

from behavior_versions import Behavior
from rfpad import histories
from rfpad.core.limits import MAX_WITNESS_CELLS
from rfpad.core.source import FoundLayer, Source, Unreadable
from rfpad.upgrade.prover import reasons
from rfpad.upgrade.prover.coverage import unmodelled_versions
from rfpad.upgrade.prover.move import Move
from rfpad.upgrade.prover.pins import is_same_behavior, open_flags, pins_to_keep, unproved_flags
from rfpad.upgrade.readers.findings import some_of
from rfpad.upgrade.reports.report import LayerReport, Report, Verdict


def report_on(source: Source, old: Behavior, new: Behavior) -> Report:
    """Judge each layer of a source, and the source as a whole."""
    planners = [each for each in (old, new) if isinstance(each, histories.Behavior)]
    has_pins = not isinstance(new, histories.Behavior) or new.has_pins
    found_pins = pins_to_keep(source, old, new) if has_pins else {}
    changes = (new.flag_between(name, old) for name in found_pins)
    steps = {change.name: step for change in changes if (step := source.step_for(change))}
    unproved = unproved_flags(source, old, new)
    return Report(
        source.path,
        old,
        new,
        tuple(_judge(found, source, old, new) for found in source.layers),
        pins={name: pin.value for name, pin in found_pins.items() if name not in steps},
        notes=(*source.notes, *dict.fromkeys(each.scope for each in planners if each.scope)),
        doubts=(*_doubts(source, old, new, unproved), *_flag_doubts(old, new, unproved, steps)),
        origin=source.origin,
        unknown_flags=unproved,
    )


def _doubts(source: Source, old: Behavior, new: Behavior, unproved: list[str]) -> Iterator[str]:
    is_same = is_same_behavior(old, new, source)
    # A config's own values may be computed from its version.
    if not is_same or (source.origin in ("config", "returnn") and old != new):
        yield from source.doubts
    yield from _toolkit_doubts(source, old, new)
    provable = [name for name in open_flags(source, old, new) if name not in unproved]
    if not is_same and not source.layers and (provable or not unproved):
        names = dict.fromkeys(old.flags[name].part_of or name for name in provable)
        other_way = "" if source.origin == "returnn" else ", or list its layers in a config"
        yield (
            f"No conv or pool is in sight, so the effect of {', '.join(names) or 'this move'} is "
            f"not known. Run `rfpad audit` on a program that calls the model{other_way}."
        )
    if crossed := unmodelled_versions(old, new):
        yield (
            f"The move crosses {'versions' if len(crossed) > 1 else 'version'} "
            f"{', '.join(map(str, crossed))} of {old.history}, which may change numbers in ways "
            "that rfpad does not model. Read the toolkit's notes on them, or choose a --to "
            "before them."
        )
    for name, each in old.flags.items():
        was_off = (old.pins | dict(source.pins)).get(name) is False
        is_off = new.pins.get(name) is False
        if each.umbrella and was_off != is_off and (is_off or new.flag_values.get(name, True)):
            yield f"{name} is set to false on one side only. {each.why}"


def _toolkit_doubts(source: Source, old: Behavior, new: Behavior) -> Iterator[str]:
    """Yield what a move between releases may change in a graph, apart from its layers."""
    sides = [side for side in dict.fromkeys((old, new)) if isinstance(side, histories.Behavior)]
    for side in sides:
        yield from side.doubts_about_file(source)
    if type(old) is type(new) and old.version == new.version:
        return
    measured = [side.steady_ops for side in sides if side.steady_ops is not None]
    if others := {op for steady in measured for op in source.other_ops - steady}:
        yield (
            f"rfpad does not know whether the move changes {some_of(others)}. To find out, run "
            "the model under both releases, and compare the outputs."
        )


def _flag_doubts(
    old: Behavior, new: Behavior, unproved: list[str], steps: Mapping[str, str]
) -> Iterator[str]:
    if names := [name for name in unproved if name not in steps]:
        changes = "changes" if len(names) == 1 else "change"
        yield (
            f"A file does not show what {', '.join(names)} {changes} in a model. Run `rfpad audit` "
            "on a script to see which flags it reads, or `rfpad bisect` to measure their effect."
        )
    for step in dict.fromkeys(steps.values()):
        flags = [new.flag_between(name, old) for name in steps if steps[name] == step]
        if len(flags) == 1:
            yield f"No pin holds back {flags[0].name}, from version {flags[0].since}. {step}"
        else:
            listed = ", ".join(f"{each.name} ({each.since})" for each in flags)
            yield f"No pin holds back {listed}. For each of them: {step}"


def _judge(found: FoundLayer, source: Source, old: Behavior, new: Behavior) -> LayerReport:
    place = (found.name, found.op, found.line, found.file)
    is_same, same_reason = is_same_behavior(old, new), "No flag differs."
    if isinstance(found.layer, Unreadable):
        if is_same:
            return LayerReport(*place, "unchanged", same_reason)
        return LayerReport(*place, "unknown", found.layer.reason)

    stated = Move.of(found.layer, found.inputs, source.origin, old, new)
    old, new = stated.old, stated.new
    move, variant_caveat = stated.worst_variant()
    dependent = {"from": move.depends_on_batch(old), "to": move.depends_on_batch(new)}
    difference, doubt = (None, None) if is_same else move.compare()
    if difference is None:
        reason = doubt or (same_reason if is_same else reasons.why_unchanged(move, stated))
        verdict: Verdict = "unknown" if doubt else "unchanged"
        return LayerReport(*place, verdict, reason, batch_dependent=dependent, move=move)

    compared = [(name, step, step.compare().difference) for name, step in move.steps()]
    steps = [(name, step, each) for name, step, each in compared if each]
    causes = [(step, each) for _, step, each in steps] or [(move, difference)]
    # A change of the tail alone is not worth naming beside one of values.
    told = [(step, each) for step, each in causes if each.extent == difference.extent] or causes
    conditions = tuple(dict.fromkeys(reasons.condition(*cause) for cause in told))
    caveats = reasons.assumptions(move, [each for _, each in causes])
    caveats += [variant_caveat] if variant_caveat else []
    if math.prod(size or 1 for size in found.inputs.sizes) > MAX_WITNESS_CELLS:
        caveats.append("The witness is a smaller input with the same edges.")
    pins = (
        pins_to_keep(source._replace(layers=(found,), doubts=()), old, new) if new.has_pins else {}
    )
    return LayerReport(
        *place,
        "changes",
        " ".join([f"Changes {'; and '.join(conditions)}.", *caveats]),
        conditions=conditions,
        caveats=tuple(caveats),
        extent="values" if doubt else difference.extent,
        flags=[name for name, _, _ in steps],
        pins={name: pin.value for name, pin in pins.items() if pin.layers},
        advice=None if new.has_pins else _advice(stated, move),
        batch_dependent=dependent,
        move=move,
    )


def _advice(stated: Move, variant: Move) -> str:
    """What keeps a layer's outputs in a toolkit that has no pins."""
    old, new = stated.old, stated.new
    if type(old) is not type(new):
        return f"stay on {old}"
    first, last = (old.versions.index(each.version) for each in (old, new))
    step, safe = 1 if last >= first else -1, old
    for version in (old.versions[index] for index in range(first + step, last, step)):
        if not stated._replace(new=old.at(version)).worst_variant()[0].compare().is_equal:
            break
        safe = old.at(version)
    stay = f"stay on {old}" if safe == old else f"go no further than {safe}"
    edit = old.edit_to_keep(new, variant.layer, stated.inputs.sizes)
    return f"{stay}, or {edit}" if edit else stay
