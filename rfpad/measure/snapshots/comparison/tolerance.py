"""Telling rounding from change, between two recorded tensors."""

import enum
import math
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from behavior_versions.distance import AMPLIFICATION, epsilon, tolerance
from rfpad.measure.snapshots.comparison.rules import Rules
from rfpad.measure.snapshots.encoding import ANY_ARGUMENT
from rfpad.measure.snapshots.padding import suggests_padding
from rfpad.measure.snapshots.records import TensorRecord
from rfpad.measure.snapshots.summary import Summary, distance

RoundingErrors = Mapping[str, float]
"""The worst error of a cell that was put down to rounding, in each float type."""
NO_ERRORS: RoundingErrors = types.MappingProxyType({})


class Agreement(enum.IntEnum):
    IDENTICAL = 0
    ROUNDING = 1
    UNCLEAR = 2
    """It is past the tolerance, but could still be rounding or padding."""
    DIFFERENT = 3


class Gap(NamedTuple):
    """How two tensors, or two results, differ on their real cells."""

    agreement: Agreement = Agreement.IDENTICAL
    error: float = 0.0
    rounding: RoundingErrors = NO_ERRORS
    differs_in_padding: bool = False
    suggested_padding: str | None = None
    """An argument that would settle an unclear gap, if it is a padding mask."""

    @property
    def differs(self) -> bool:
        return self.agreement is Agreement.DIFFERENT


def worst(gaps: Iterable[Gap]) -> Gap:
    gaps = list(gaps)
    return max(gaps, key=lambda gap: gap[:2], default=Gap())._replace(
        rounding=merged(*(gap.rounding for gap in gaps)),
        differs_in_padding=any(gap.differs_in_padding for gap in gaps),
    )


def merged(*errors: RoundingErrors) -> RoundingErrors:
    dtypes = {dtype for each in errors for dtype in each}
    return {dtype: max(each.get(dtype, 0.0) for each in errors) for dtype in dtypes}


class Tolerance:
    """Judges each pair of tensors once, where it is first met."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._judged: dict[object, Gap] = {}
        self._matched: set[str] = set()
        self.seen: RoundingErrors = {}
        """The rounding errors in all results so far. They never excuse another result."""

    def gap(
        self,
        old: TensorRecord,
        new: TensorRecord,
        inherited: RoundingErrors = NO_ERRORS,
        *,
        is_result: bool = False,
    ) -> Gap:
        """`inherited` was measured in what the tensors were computed from."""
        key = _key(old), _key(new), is_result
        if key not in self._judged:
            self._judged[key] = gap = self._judge(old, new, inherited, is_result)
            if not gap.differs:
                self._matched.update((old.whole.digest, new.whole.digest))
            if is_result and gap.rounding:
                self.seen = merged(self.seen, gap.rounding)
        return self._judged[key]

    def gap_outside_models(self, old: TensorRecord, new: TensorRecord) -> Gap:
        """Judge a result that may or may not have been computed from the models' outputs."""
        return self.gap(old, new, {"": max(self.seen.values(), default=0.0)}, is_result=True)

    def has_match(self, tensor: TensorRecord) -> bool:
        """Whether this tensor agreed with some tensor of the other run."""
        return tensor.whole.digest in self._matched

    def _judge(
        self, old: TensorRecord, new: TensorRecord, inherited: RoundingErrors, is_result: bool
    ) -> Gap:
        if old.shape != new.shape:
            return Gap(Agreement.DIFFERENT, math.inf)

        def on(cells: tuple[Summary, Summary]) -> Gap:
            return self._on_cells(old, new, *cells, inherited, is_result)

        whole = on((old.whole, new.whole))
        if whole.agreement is Agreement.IDENTICAL:
            return whole
        is_apart = whole.agreement > Agreement.ROUNDING
        if old.real and new.real and old.mask == new.mask:
            real = on((old.real, new.real))
            return real._replace(differs_in_padding=is_apart and not real.differs)
        for name, cells in _real_cells_by_argument(old, new):
            is_declared = name in self._rules.padding or (name == ANY_ARGUMENT and not is_result)
            if is_declared:
                real = on(cells)
                return real._replace(differs_in_padding=is_apart and not real.differs)
        for name, cells in _real_cells_by_argument(old, new) if is_apart else ():
            if suggests_padding(name) and on(cells).agreement <= Agreement.ROUNDING:
                return Gap(Agreement.UNCLEAR, whole.error, suggested_padding=name)
        return whole

    def _on_cells(
        self,
        old: TensorRecord,
        new: TensorRecord,
        before: Summary,
        after: Summary,
        inherited: RoundingErrors,
        is_result: bool,
    ) -> Gap:
        is_retyped = is_result and changes_type(old, new, is_exact=self._rules.is_exact)
        if before.equals(after):
            return Gap(Agreement.DIFFERENT if is_retyped else Agreement.IDENTICAL)
        cells, is_float = math.prod(old.shape), epsilon(old.dtype) and epsilon(new.dtype)
        if not (before.sample.size and after.sample.size):  # Only digests were kept.
            is_open = is_float and not self._rules.is_exact
            return Gap(Agreement.UNCLEAR if is_open else Agreement.DIFFERENT, math.inf)
        error, worst_cell, is_sure = distance(before, after, cells)
        if is_float and not (worst_cell or before.sketch.size or is_retyped):
            return Gap()  # A zero has another sign, or a NaN other bits.
        if self._rules.is_exact or not is_float or is_retyped:
            return Gap(Agreement.DIFFERENT, error)
        dtype = _type_that_rounds(old, new, before, after)
        rounding = {dtype: worst_cell}
        if worst_cell <= tolerance(dtype, inherited.get(dtype, 0.0)):
            return Gap(Agreement.ROUNDING if is_sure else Agreement.UNCLEAR, error, rounding)
        has_grown = worst_cell <= AMPLIFICATION * max(inherited.values(), default=0) and error < 0.1
        is_in_few_cells = worst_cell <= 10 * tolerance(dtype) and error <= tolerance(dtype) / 2
        if has_grown or is_in_few_cells:
            return Gap(Agreement.UNCLEAR, error, rounding)
        return Gap(Agreement.DIFFERENT, error)


def changes_type(old: TensorRecord, new: TensorRecord, *, is_exact: bool = False) -> bool:
    """Going to or from half precision is a change. Between float64 and float32 it is rounding."""
    if is_exact:
        return old.dtype != new.dtype
    sorts = [max(epsilon(each.dtype), 1e-6) if epsilon(each.dtype) else 0 for each in (old, new)]
    return sorts[0] != sorts[1] or (old.dtype == "text") != (new.dtype == "text")


def _type_that_rounds(old: TensorRecord, new: TensorRecord, *summaries: Summary) -> str:
    if old.dtype != new.dtype:
        return "float32"
    with np.errstate(over="ignore"):  # `tensor.item()` gives a float64 with the bits of a float32.
        is_widened = old.dtype == "float64" and all(
            np.array_equal(each.sample, each.sample.astype(np.float32), equal_nan=True)
            for each in summaries
        )
    has_fractions = any((each.sample[np.isfinite(each.sample)] % 1).any() for each in summaries)
    return "float32" if is_widened and has_fractions else old.dtype


def _real_cells_by_argument(
    old: TensorRecord, new: TensorRecord
) -> Iterator[tuple[str, tuple[Summary, Summary]]]:
    for old_name, (old_mask, before) in old.by_argument.items():
        for new_name, (new_mask, after) in new.by_argument.items():
            if old_mask == new_mask:
                yield (old_name if new_name == ANY_ARGUMENT else new_name), (before, after)


def _key(tensor: TensorRecord) -> object:
    masks = tuple((name, mask) for name, (mask, _) in tensor.by_argument.items())
    return tensor.shape, tensor.dtype, tensor.whole.digest, tensor.whole.exact, tensor.mask, masks
