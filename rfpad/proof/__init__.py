"""Deciding whether two plans compute the same, on every input that a layer can get.

A window is the product of one range on each axis, so each axis is examined by itself. On one axis,
the outputs fall into a few kinds, by how their old and new receptive fields compare. Combining one
kind from each axis then gives every kind of output that the whole layer can have.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from rfpad.core.axes import SlidingAxis
from rfpad.core.plan import PastLength, Plan
from rfpad.core.source import Inputs
from rfpad.proof import cases
from rfpad.proof.receptive_field import AxisPlan, OutputPosition, ReceptiveField, axis_plan

MAX_STEPS = 1_000_000
"""How many windows the prover looks at on one axis before it gives up."""

_TOO_LARGE = (
    "The window is too large to try every size. State the input's size, or run `rfpad audit`."
)
_EMPTY_WINDOW = (
    "At some size a window holds no cell of the input, and the toolkit returns nonsense for that. "
    "Compare the two releases on your own data, or list the layer with its size in a config."
)

Extent = Literal["values", "tail"]
_Cases = Callable[[AxisPlan, AxisPlan, int | None, bool], Iterable[cases.Case]]


class OutputKind(NamedTuple):
    """How the old and the new receptive field of an output compare. Pairs are `(old, new)`."""

    same_cells: bool = True
    in_tail: bool = False
    empty: tuple[bool, bool] = (False, False)
    reads_zero: tuple[bool, bool] = (False, False)
    is_read: tuple[bool, bool] = (True, True)
    divisors: tuple[int, int] = (1, 1)

    def times(self, other: "OutputKind") -> "OutputKind":
        """Combine the kinds of two axes into that of their two-dimensional window."""
        return OutputKind(
            self.same_cells and other.same_cells,
            self.in_tail or other.in_tail,
            (self.empty[0] or other.empty[0], self.empty[1] or other.empty[1]),
            (self.reads_zero[0] or other.reads_zero[0], self.reads_zero[1] or other.reads_zero[1]),
            (self.is_read[0] and other.is_read[0], self.is_read[1] and other.is_read[1]),
            _reduced(self.divisors[0] * other.divisors[0], self.divisors[1] * other.divisors[1]),
        )

    def holds_zero(self, side: int) -> bool:
        return self.reads_zero[side] and self.is_read[side]


class PlanDifference(NamedTuple):
    """An output that two plans compute differently."""

    extent: Extent
    positions: tuple[OutputPosition, ...]
    ragged: int
    """How many axes need lengths to show it."""
    kind: OutputKind | None
    """`None` where the number of outputs differs."""


class Proof(NamedTuple):
    """The result of comparing two plans. With no difference and no doubt, they are equal."""

    difference: PlanDifference | None = None
    doubt: str | None = None
    """Why the search was not complete."""

    @property
    def is_equal(self) -> bool:
        return self.difference is None and self.doubt is None


class _Survey(NamedTuple):
    kinds: dict[OutputKind, tuple[OutputPosition, ...]]
    resized: OutputPosition | None
    any_case: OutputPosition | None
    doubt: str | None


@functools.lru_cache(maxsize=4096)
def compare(old: Plan, new: Plan, inputs: Inputs) -> Proof:
    """Find an output that two plans compute differently, or prove that there is none.

    A difference in real outputs is preferred to one in the tail, and one that needs lengths on few
    axes to one that needs them on many.
    """
    same_values = _differ_at_most_in_tail(old, new)  # then the first difference ends the search
    tail = doubt = None
    for ragged in sorted({0, min(1, inputs.ragged), inputs.ragged}):
        if old.as_called(ragged) == new.as_called(ragged) and not old.needs_real_cells:
            continue
        if same_values and (tail or not ragged or (old.zero_tail and new.zero_tail)):
            continue
        found = _search(old, new, inputs._replace(ragged=ragged), until_tail=same_values)
        if found.difference and found.difference.extent == "values":
            return Proof(found.difference)
        tail, doubt = tail or found.difference, doubt or found.doubt
    return Proof(tail, doubt)


@functools.lru_cache(maxsize=4096)
def depends_on_batch(plan: Plan, inputs: Inputs) -> bool | None:
    """Whether a sequence can get another result in a batch than alone; `None` if unproved."""
    sides = [axis_plan(plan, axis) for axis in range(inputs.ragged)]
    ends_itself = plan.past_length is PastLength.PADDING and not any(map(cases.period, sides))
    if not sides or ends_itself or _stays_inside(plan):
        return False
    found = _search(plan, plan, inputs, alone=True)
    return True if found.difference else None if found.doubt else False


def _sliding(plan: Plan) -> list[SlidingAxis]:
    return [axis for axis in plan.axes if isinstance(axis, SlidingAxis)]


def _differ_at_most_in_tail(old: Plan, new: Plan) -> bool:
    """Whether both plans have the same windows, and these read nothing that the plans value
    differently, such as padding or the cells past a sequence's end.
    """
    meets_padding = any(axis.before for axis in _sliding(old))
    return (
        old.axes == new.axes
        and _stays_inside(old)
        and _stays_inside(new)
        and (old.zero_padding == new.zero_padding or not meets_padding)
    )


def _stays_inside(plan: Plan) -> bool:
    """Whether every window before the tail ends within its sequence, as a causal conv's do."""
    axes = _sliding(plan)
    return (
        len(axes) == len(plan.axes)
        and plan.padding_mode == "zeros"
        and not plan.needs_real_cells
        and not any(axis.reads_past_end for axis in axes)
    )


def _search(
    old: Plan, new: Plan, inputs: Inputs, *, alone: bool = False, until_tail: bool = False
) -> Proof:
    tail = None
    sides = [(axis_plan(old, i), axis_plan(new, i, alone)) for i in range(len(old.axes))]
    for pick_cases in (cases.first_cases, cases.likely_cases, cases.all_cases):
        surveys = [
            _survey(*sides[i], size, i < inputs.ragged, pick_cases)
            for i, size in enumerate(inputs.sizes)
        ]
        chosen = [survey.resized or survey.any_case for survey in surveys]
        is_last = pick_cases is cases.all_cases
        if any(survey.resized for survey in surveys):
            if not all(chosen) or not (is_last or _shows_outputs(old, new, chosen)):
                continue
            return Proof(PlanDifference("values", tuple(filter(None, chosen)), inputs.ragged, None))
        boxes: dict[OutputKind, tuple[OutputPosition, ...]] = {OutputKind(): ()}
        for survey in surveys:
            boxes = _first_of_each(
                (box.times(kind), where + position)
                for box, where in boxes.items()
                for kind, position in survey.kinds.items()
            )
        # Outputs that read cells come first: they make better witnesses.
        for kind in sorted(boxes, key=lambda kind: all(kind.empty)):
            if _differs(kind, old, new, inputs.nonnegative):
                if not kind.in_tail:
                    return Proof(PlanDifference("values", boxes[kind], inputs.ragged, kind))
                tail = tail or PlanDifference("tail", boxes[kind], inputs.ragged, kind)
        if tail and until_tail:
            return Proof(tail)
    return Proof(tail, next((each.doubt for each in surveys if each.doubt), None))


def _shows_outputs(old: Plan, new: Plan, where: list[OutputPosition | None]) -> bool:
    return any(
        all(
            position and axis.output_size(position.size)
            for axis, position in zip(p.axes, where, strict=True)
        )
        for p in (old, new)
    )


def _differs(kind: OutputKind, old: Plan, new: Plan, nonnegative: bool) -> bool:
    if kind.in_tail and (old.zero_tail or new.zero_tail):
        if old.zero_tail and new.zero_tail:
            return False
        kept = 1 if old.zero_tail else 0
        if not kind.empty[kept] or old.op.startswith("conv"):  # with no cell, a conv gives its bias
            return True
        return old.op.endswith("max_pool") and not kind.holds_zero(kept)
    zero_differs = kind.holds_zero(0) != kind.holds_zero(1)
    if all(kind.empty):
        return zero_differs
    if not kind.same_cells:
        return True
    return kind.divisors != (1, 1) or (zero_differs and not nonnegative)


@functools.lru_cache(maxsize=4096)
def _survey(
    old: AxisPlan, new: AxisPlan, fixed: int | None, ragged: bool, pick_cases: _Cases
) -> _Survey:
    """Find the kinds of output on one axis, each with the first position that has it."""
    kinds: dict[OutputKind, tuple[OutputPosition, ...]] = {}
    any_case = doubt = None
    steps, cost = (
        0,
        1 if old.plan.padding_mode == "zeros" else 1 + cases.short_length(old.axis) // 8,
    )
    for size, length in pick_cases(old, new, fixed, ragged):
        if any(s.plan.needs_real_cells and s.axis.has_empty_window(size) for s in (old, new)):
            doubt = _EMPTY_WINDOW
            continue
        if any_case is None or not old.axis.output_size(any_case.size):
            any_case = OutputPosition(size, length, 0)
        tail = old.axis.output_size(length)
        if (tail, old.axis.output_size(size)) != (
            new.axis.output_size(length),
            new.axis.output_size(size),
        ):
            return _Survey({}, OutputPosition(size, length, 0), any_case, doubt)
        for output in cases.outputs(old, new, size, length):
            if (steps := steps + cost) > MAX_STEPS:
                return _Survey(_first_of_each(kinds.items()), None, any_case, _TOO_LARGE)
            if output < tail or not new.alone:
                fields = (
                    old.receptive_field(size, length, output),
                    new.receptive_field(size, length, output),
                )
                kind = _kind(old.plan.op, *fields, output >= tail)
                if kind not in kinds:
                    kinds[kind] = (OutputPosition(size, length, output),)
    return _Survey(_first_of_each(kinds.items()), None, any_case, doubt)


def _kind(op: str, old: ReceptiveField, new: ReceptiveField, in_tail: bool) -> OutputKind:
    same_cells, empty = old.cells == new.cells, (not old.cells, not new.cells)
    if op.startswith("conv"):
        return OutputKind(same_cells and old.start == new.start, in_tail, empty)
    if op.endswith("max_pool"):
        zeros, read = (old.reads_zero, new.reads_zero), (old.is_read, new.is_read)
        return OutputKind(same_cells, in_tail, empty, zeros, read)
    if any(empty) or not same_cells:
        return OutputKind(same_cells, in_tail, empty)
    return OutputKind(True, in_tail, empty, divisors=_reduced(old.counted, new.counted))


def _reduced(old: int, new: int) -> tuple[int, int]:
    common = math.gcd(old, new)
    return old // common, new // common


def _first_of_each(
    found: Iterable[tuple[OutputKind, tuple[OutputPosition, ...]]],
) -> dict[OutputKind, tuple[OutputPosition, ...]]:
    """Keep the first position of each kind, and at most two ratios of divisors.

    Another axis can cancel one ratio, but never two different ones.
    """
    kept: dict[OutputKind, tuple[OutputPosition, ...]] = {}
    ratios: dict[OutputKind, int] = {}
    for kind, where in found:
        if kind not in kept:
            base = kind if kind.divisors == (1, 1) else kind._replace(divisors=(1, 1))
            ratios[base] = ratios.get(base, 0) + 1
            if ratios[base] <= 2:
                kept[kind] = where
    return kept
