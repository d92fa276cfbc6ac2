"""The flags to hold back so that an upgrade changes nothing."""

import itertools
from typing import NamedTuple

from rfpad.core.source import FoundLayer, Source, Unreadable
from rfpad.histories import Behavior
from rfpad.upgrade.checker.move import Move, borrow, differing_flags, parts_of
from rfpad.upgrade.checker.proof import Comparison


class Pin(NamedTuple):
    value: bool
    layers: tuple[str, ...]
    """The layers that need it."""
    proved: bool
    """A layer is known to change without it, rather than not known to stay."""


def pins_to_keep(source: Source, old: Behavior, new: Behavior) -> dict[str, Pin]:
    """Turn the flags on in version order, and pin each one that may change an output.

    A flag is judged with the earlier pins in place: one pin can make the next one necessary.
    """
    if type(old) is not type(new):
        return _pins_for_a_port(source, old, new)
    pins, stage, is_blind = {}, old, _is_blind(source)
    differing = deciding_flags(old, new)
    for name in differing:
        trial = borrow(stage, new, [name])
        at_risk = _at_risk(source, old, trial)
        if at_risk or is_blind:
            proved = any(comparison.difference for _, comparison in at_risk)
            pins[name] = Pin(getattr(old, name), tuple(layer for layer, _ in at_risk), proved)
        else:
            stage = trial
    # Parts of one flag reach code that no layer shows, so they are held back together.
    wholes = {old.flags[name].part_of for name in pins} - {None}
    for name in differing:
        if old.flags[name].part_of in wholes:
            pins.setdefault(name, Pin(getattr(old, name), (), proved=False))
    return {name: pins[name] for name in differing if name in pins}


def keeps_outputs(source: Source, old: Behavior, new: Behavior) -> bool:
    """Whether it is proved that no conv or pool of the source changes."""
    if is_same_behavior(old, new):
        return True
    return not _is_blind(source) and not _at_risk(source, old, new)


def deciding_flags(old: Behavior, new: Behavior) -> list[str]:
    """The flags that differ, less those that only stand for their parts."""
    return [name for name in differing_flags(old, new) if not parts_of(old, name)]


def is_same_behavior(old: Behavior, new: Behavior) -> bool:
    return type(old) is type(new) and not deciding_flags(old, new)


def _is_blind(source: Source) -> bool:
    return bool(source.doubts) or not source.layers


def _at_risk(source: Source, old: Behavior, new: Behavior) -> list[tuple[str, Comparison]]:
    found = ((each.name, _compare(each, source.origin, old, new)) for each in source.layers)
    return [(name, comparison) for name, comparison in found if not comparison.is_equal]


def _compare(found: FoundLayer, origin: str, old: Behavior, new: Behavior) -> Comparison:
    if isinstance(found.layer, Unreadable):
        return Comparison(doubt=found.layer.reason)
    return Move(found.layer, found.inputs, origin, old, new).compare()


def _pins_for_a_port(source: Source, old: Behavior, new: Behavior) -> dict[str, Pin]:
    """The fewest flags of the other history that restore the outputs, if a few do."""
    names = [name for name in new.flags if not parts_of(new, name)]
    layers = tuple(name for name, _ in _at_risk(source, old, new))
    for count in range(1, 5 if layers and not _is_blind(source) else 0):
        for chosen in itertools.combinations(names, count):
            flipped = {name: not getattr(new, name) for name in chosen}
            trial = new.with_flags(**flipped)
            if all(_compare(each, source.origin, old, trial).is_equal for each in source.layers):
                return {name: Pin(value, layers, True) for name, value in flipped.items()}
    return {}
