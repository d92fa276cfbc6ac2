"""One layer's move from one behavior to another."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import behavior_versions
from rfpad.core.layer import Layer
from rfpad.core.plan import NotModelledError, Plan
from rfpad.core.source import Inputs
from rfpad.engine import cached_plan
from rfpad.histories import Behavior
from rfpad.proof import PlanDifference, Proof, compare, depends_on_batch
from rfpad.proof.cases import short_length
from rfpad.proof.receptive_field import OutputPosition
from rfpad.upgrade.prover.coverage import plans_may_differ

B = TypeVar("B", bound=behavior_versions.Behavior)


class Move(NamedTuple):
    """A layer, the inputs that it can get, and the two behaviors to compare."""

    layer: Layer
    inputs: Inputs
    origin: str
    old: Behavior
    new: Behavior

    @classmethod
    def of(
        cls,
        layer: Layer,
        inputs: Inputs,
        origin: str,
        old: behavior_versions.Behavior,
        new: behavior_versions.Behavior,
    ) -> "Move":
        """Build a move from behaviors that the caller knows to have plans."""
        assert isinstance(old, Behavior)
        assert isinstance(new, Behavior)
        return cls(layer, inputs, origin, old, new)

    def layer_at(self, behavior: Behavior) -> Layer:
        return behavior.imported(self.layer, self.origin)

    def plan_at(self, behavior: Behavior) -> Plan:
        return cached_plan(behavior, self.layer_at(behavior))

    def plans(self) -> tuple[Plan, Plan]:
        return self.plan_at(self.old), self.plan_at(self.new)

    def compare(self) -> Proof:
        refusals, doubt = self.refusals(), None
        if all(refusals):
            return Proof()
        if type(self.old) is type(self.new):
            if self.old.version != self.new.version:
                doubt = self.old.doubt_on_way_to(self.new, self.layer, self.inputs.sizes)
            if not plans_may_differ(self.old, self.new):
                return Proof(doubt=doubt)
        try:
            old, new = self.plans()
        except NotModelledError as error:
            return Proof(doubt=f"No result is known: {error}")
        if any(refusals):
            pairs = zip(self.inputs.sizes, old.axes, strict=True)
            sizes = [size or short_length(axis) for size, axis in pairs]
            return Proof(
                PlanDifference("values", tuple(OutputPosition(n, n, 0) for n in sizes), 0, None)
            )
        found = compare(old, new, self.inputs)
        return found._replace(doubt=found.doubt or doubt)

    def refusals(self) -> tuple[str | None, str | None]:
        """Return why the old and the new behavior raise an error for the layer, or `None`."""
        return self.old.refusal(self.layer), self.new.refusal(self.layer)

    def worst_variant(self) -> tuple["Move", str]:
        """Return the variant of the layer that decides its verdict, and when it applies."""
        sides = {type(each): each for each in (self.old, self.new)}.values()
        found = [
            (self._replace(layer=layer, inputs=self.inputs._replace(sizes=sizes)), caveat)
            for side in sides
            for layer, sizes, caveat in side.variants(self.layer, self.inputs.sizes, self.origin)
        ]

        def severity(variant: tuple[Move, str]) -> tuple[bool, ...]:
            difference, doubt = variant[0].compare()
            return bool(difference), not difference and bool(doubt), not all(variant[0].refusals())

        return max(found, key=severity) if len(found) > 1 else found[0]

    def depends_on_batch(self, behavior: Behavior) -> bool | None:
        try:
            return depends_on_batch(self.plan_at(behavior), self.inputs)
        except NotModelledError:
            return None

    def steps(self) -> list[tuple[str, "Move"]]:
        """Split the move into one for each flag, in version order. A flag includes its parts."""
        steps, stage = [], self.old
        for name in _differing_flags(self.old, self.new):
            if stage.flag_values[name] != self.new.flag_values[name]:
                after = borrow(stage, self.new, [name, *parts_of(stage, name)])
                steps.append((name, self._replace(old=stage, new=after)))
                stage = after
        return steps


def _differing_flags(old: Behavior, new: Behavior) -> list[str]:
    """List the flags that differ, umbrellas too, in version order. Two histories share none."""
    if type(old) is not type(new):
        return []
    values = new.flag_values
    return [name for name, value in old.flag_values.items() if value != values[name]]


def parts_of(behavior: behavior_versions.Behavior, name: str) -> list[str]:
    """List the flags that are `part_of` this one."""
    return [each.name for each in behavior.flags.values() if each.part_of == name]


def borrow(behavior: B, lender: behavior_versions.Behavior, names: Iterable[str]) -> B:
    """Return `behavior` with the named flags set to their values in `lender`."""
    lent = lender.flag_values
    return dataclasses.replace(behavior, **behavior.flag_values | {n: lent[n] for n in names})
