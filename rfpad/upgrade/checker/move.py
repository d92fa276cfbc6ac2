"""One layer's move from one behavior to another."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from rfpad.core.layer import Layer
from rfpad.core.plan import NotModelledError, Plan
from rfpad.core.source import Inputs
from rfpad.engine import cached_plan
from rfpad.histories import Behavior
from rfpad.upgrade.checker.proof import Comparison, compare, depends_on_batch


class Move(NamedTuple):
    layer: Layer
    inputs: Inputs
    origin: str
    old: Behavior
    new: Behavior

    def layer_at(self, behavior: Behavior) -> Layer:
        return behavior.imported(self.layer, self.origin)

    def plan_at(self, behavior: Behavior) -> Plan:
        return cached_plan(behavior, self.layer_at(behavior))

    def plans(self) -> tuple[Plan, Plan]:
        return self.plan_at(self.old), self.plan_at(self.new)

    def compare(self) -> Comparison:
        if not differing_flags(self.old, self.new) and type(self.old) is type(self.new):
            return Comparison()
        try:
            return compare(*self.plans(), self.inputs)
        except NotModelledError as error:
            return Comparison(doubt=f"No result is known: {error}")

    def depends_on_batch(self, behavior: Behavior) -> bool | None:
        try:
            return depends_on_batch(self.plan_at(behavior), self.inputs)
        except NotModelledError:
            return None

    def steps(self) -> list[tuple[str, "Move"]]:
        """The move one flag at a time, in version order. A flag takes its parts along."""
        steps, stage = [], self.old
        for name in differing_flags(self.old, self.new):
            if getattr(stage, name) != getattr(self.new, name):
                after = borrow(stage, self.new, [name, *parts_of(stage, name)])
                steps.append((name, self._replace(old=stage, new=after)))
                stage = after
        return steps


def differing_flags(old: Behavior, new: Behavior) -> list[str]:
    """In version order. Two histories share no flag."""
    if type(old) is not type(new):
        return []
    return [name for name in old.flags if getattr(old, name) != getattr(new, name)]


def parts_of(behavior: Behavior, name: str) -> list[str]:
    return [each.name for each in behavior.flags.values() if each.part_of == name]


def borrow(behavior: Behavior, lender: Behavior, names: Iterable[str]) -> Behavior:
    """`behavior`, with some flags as `lender` has them."""
    return dataclasses.replace(behavior, **{name: getattr(lender, name) for name in names})
