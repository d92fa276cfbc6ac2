"""Choosing the flags to hold back so that an upgrade changes nothing."""

import itertools

from behavior_versions import Behavior
from behavior_versions.migration import Pin
from rfpad import histories
from rfpad.core.source import FoundLayer, Source, Unreadable
from rfpad.proof import Proof
from rfpad.upgrade.prover.coverage import covered_flags, plans_may_differ, uncovered_flags
from rfpad.upgrade.prover.move import Move, borrow, parts_of

_MOST_PINS_FOR_A_PORT = 4


def pins_to_keep(source: Source, old: Behavior, new: Behavior) -> dict[str, Pin]:
    """Turn the flags on in version order, and pin each one that may change an output.

    A flag is judged with the earlier pins in place: one pin can make the next one necessary.
    """
    if type(old) is not type(new):
        return _pins_for_a_port(source, old, new)
    pins, stage, values = {}, old, old.flag_values
    unproved = unproved_flags(source, old, new)
    for name in open_flags(source, old, new):
        trial = borrow(stage, new, [name])
        at_risk = _at_risk(source, old, trial)
        if at_risk or _may_hide_layers(source) or name in unproved:
            proved = any(proof.difference for _, proof in at_risk)
            pins[name] = Pin(values[name], tuple(layer for layer, _ in at_risk), proved)
        else:
            stage = trial
    # Where a broader flag is pinned, it decides its parts.
    return {name: pin for name, pin in pins.items() if old.flags[name].part_of not in pins}


def keeps_outputs(source: Source, old: Behavior, new: Behavior) -> bool:
    """Whether it is proved that no output of the source changes."""
    if is_same_behavior(old, new, source):
        return True
    return not (
        _may_hide_layers(source) or unproved_flags(source, old, new) or _at_risk(source, old, new)
    )


def open_flags(source: Source, old: Behavior, new: Behavior) -> list[str]:
    """List the flags that differ and that the source's reader has not ruled out."""
    return [name for name in old.differing(new) if name not in source.ruled_out]


def unproved_flags(source: Source, old: Behavior, new: Behavior) -> list[str]:
    """List the open flags that the prover cannot judge. An audit judges those itself."""
    if source.origin == "run":
        return []
    uncovered = uncovered_flags(old, new, source)
    return [name for name in open_flags(source, old, new) if name in uncovered]


def is_same_behavior(old: Behavior, new: Behavior, source: Source | None = None) -> bool:
    """Whether two behaviors differ in nothing that could matter, whatever the layers are."""
    if type(old) is not type(new):
        return False
    # A config that lists no layers only selects a behavior for rfpad's own ops.
    is_selection = source is not None and source.origin == "config" and not source.layers
    if isinstance(old, histories.Behavior) and not old.has_complete_flags and not is_selection:
        return old.version == new.version and not old.differing(new)
    differing = old.differing(new) if source is None else open_flags(source, old, new)
    return not differing and not plans_may_differ(old, borrow(new, old, old.flags))


def _may_hide_layers(source: Source) -> bool:
    """Whether the model may have layers that the source does not show."""
    return bool(source.doubts) or not source.layers


def _at_risk(source: Source, old: Behavior, new: Behavior) -> list[tuple[str, Proof]]:
    found = ((each.name, _compare(each, source.origin, old, new)) for each in source.layers)
    return [(name, proof) for name, proof in found if not proof.is_equal]


def _compare(found: FoundLayer, origin: str, old: Behavior, new: Behavior) -> Proof:
    if isinstance(found.layer, Unreadable):
        return Proof(doubt=found.layer.reason)
    return Move.of(found.layer, found.inputs, origin, old, new).worst_variant()[0].compare()


def _pins_for_a_port(source: Source, old: Behavior, new: Behavior) -> dict[str, Pin]:
    """Find the fewest flags of the other history that restore the outputs, if a few do."""
    layers = tuple(name for name, _ in _at_risk(source, old, new))
    if not layers or _may_hide_layers(source):
        return {}
    covered, values = covered_flags(type(new)), new.flag_values
    others = [
        (name, value)
        for name, declared in new.flags.items()
        if name in covered and not parts_of(new, name)
        for value in (declared.old, *(step.new for step in declared.steps))
        if value != values[name]
    ]
    for count in range(1, _MOST_PINS_FOR_A_PORT + 1):
        for chosen in itertools.combinations(others, count):
            trial = new.with_flags(**dict(chosen))
            if all(_compare(each, source.origin, old, trial).is_equal for each in source.layers):
                return {name: Pin(value, layers, True) for name, value in chosen}
    return {}
