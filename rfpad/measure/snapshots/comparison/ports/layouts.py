"""Comparing two recorded tensors whose axes may stand in different orders.

The shapes choose the permutation, and the values never do: if any permutation that fits were good
enough, a transposed square image would pass for a layout.
"""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from behavior_versions.distance import epsilon
from rfpad.measure.snapshots.axes import Order, Shape, channels_first, natural_order, turned
from rfpad.measure.snapshots.comparison.rules import Rules
from rfpad.measure.snapshots.comparison.tolerance import (
    NO_ERRORS,
    Agreement,
    Gap,
    RoundingErrors,
    Tolerance,
)
from rfpad.measure.snapshots.records import TensorRecord
from rfpad.measure.snapshots.summary import ACTIVATION_BUCKETS, Summary, summarize

APART = Gap(Agreement.DIFFERENT, math.inf)

Views = tuple[TensorRecord, TensorRecord]

_MOST_ORDERS = 120
_EXACT_INTEGERS = 2**24
"""A sample holds integers as float32."""


class LayoutTolerance(Tolerance):
    """The same rule for rounding, once the axes are lined up."""

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self.is_old_last: dict[Shape, bool] = {}
        """A shape such as `[2, 8, 8, 8]` hides a move of the channels. These are the shapes in
        which the runs are known to hold them at opposite ends, and whether the old has them last.
        """

    def gap(
        self,
        old: TensorRecord,
        new: TensorRecord,
        inherited: RoundingErrors = NO_ERRORS,
        *,
        is_result: bool = False,
    ) -> Gap:
        pairs = [lined_up(old, new, *_orders(old.shape, new.shape))]
        if old.shape == new.shape and old.shape in self.is_old_last:
            pairs.append(with_moved_channels(old, new, is_old_last=self.is_old_last[old.shape]))
        return self._closest(filter(None, pairs), inherited, is_result)

    def loose_gap(self, old: TensorRecord, new: TensorRecord, inherited: RoundingErrors) -> Gap:
        """Allow any order of the axes, and a reshape. This only helps to locate a change."""
        if cells(old) != cells(new):
            return APART
        return self._closest(loose_views(old, new), inherited, is_result=False)

    def agrees(self, views: Views | None) -> bool:
        return bool(views and super().gap(*views).agreement <= Agreement.ROUNDING)

    def _closest(self, pairs: Iterable[Views], inherited: RoundingErrors, is_result: bool) -> Gap:
        best = APART
        for old, new in pairs:
            gap = super().gap(old, new, inherited, is_result=is_result)
            best = min(best, gap, key=lambda gap: gap[:2])
            if best.agreement <= Agreement.ROUNDING:
                break
        return best


def cells(tensor: TensorRecord) -> int:
    return math.prod(tensor.shape)


def squeezed(tensor: TensorRecord) -> Shape:
    return _sizes(tensor.shape, natural_order(tensor.shape))


def with_moved_channels(old: TensorRecord, new: TensorRecord, *, is_old_last: bool) -> Views | None:
    orders = channels_first(len(old.shape)), tuple(range(len(old.shape)))
    return lined_up(old, new, *(orders if is_old_last else orders[::-1]))


def flattened_first(source: TensorRecord, flat: TensorRecord) -> Views | None:
    """Views that agree if `flat` is `source`, flattened with its channels first."""
    order = tuple(axis for axis in channels_first(len(source.shape)) if source.shape[axis] != 1)
    is_flatter = len(flat.shape) < len(source.shape) and cells(flat) == cells(source)
    if is_flatter and order != natural_order(source.shape) and (view := _view(source, order)):
        return view.model_copy(update={"shape": flat.shape}), flat
    return None


def lined_up(old: TensorRecord, new: TensorRecord, before: Order, after: Order) -> Views | None:
    """Views in which these axes of the two stand for each other, if the snapshots hold such."""
    before = tuple(axis for axis in before if old.shape[axis] != 1)
    after = tuple(axis for axis in after if new.shape[axis] != 1)
    if _sizes(old.shape, before) != _sizes(new.shape, after):
        return None
    partner = dict(zip(after, before, strict=True))
    for order in (natural_order(new.shape), *(order for order, _ in new.turned)):
        views = _view(old, tuple(map(partner.__getitem__, order))), _view(new, order)
        if views[0] and views[1]:
            return views[0], views[1]
    return None


def stored_views(tensor: TensorRecord) -> Iterator[TensorRecord]:
    """The tensor without its axes of size 1, as it is and in each order that the file holds."""
    yield tensor.model_copy(update={"shape": squeezed(tensor)})
    for order, summary in tensor.turned:
        yield _bare(tensor, order, summary)


def _orders(old: Shape, new: Shape) -> tuple[Order, Order]:
    """The channels move if that gives the other shape. Else axes of one size keep their order."""
    if old != new and len(old) == len(new):
        moved, kept = channels_first(len(old)), tuple(range(len(old)))
        if _sizes(old, moved) == new:
            return moved, kept
        if _sizes(new, moved) == old:
            return kept, moved
    before, after = (sorted(range(len(shape)), key=shape.__getitem__) for shape in (old, new))
    return tuple(before), tuple(after)


def loose_views(old: TensorRecord, new: TensorRecord) -> Iterator[Views]:
    olds, news = list(stored_views(old)), list(stored_views(new))
    yield from ((a, b) for a in olds for b in news if a.shape == b.shape)
    if olds[0].shape != news[0].shape:
        yield olds[0].model_copy(update={"shape": news[0].shape}), news[0]
        if views := flattened_first(old, new):
            yield views
        if views := flattened_first(new, old):
            yield views[1], views[0]
    if is_whole(old):
        orders = itertools.permutations(natural_order(old.shape))
        for order in itertools.islice(orders, 1, _MOST_ORDERS):
            if _sizes(old.shape, order) == news[0].shape and (view := _view(old, order)):
                yield view, news[0]


def _view(tensor: TensorRecord, order: Order) -> TensorRecord | None:
    if order == natural_order(tensor.shape):
        return next(stored_views(tensor))
    if summary := dict(tensor.turned).get(order):
        return _bare(tensor, order, summary)
    sample = tensor.whole.sample
    is_complex = tensor.dtype.startswith("complex")  # Each cell is stored as two numbers.
    if not (sample.size == 2 * cells(tensor) if is_complex else is_whole(tensor)):
        return None
    array = turned(sample.reshape(*tensor.shape, 1 + is_complex), order)
    array = array if epsilon(tensor.dtype) else array.astype(int)
    return _bare(tensor, order, summarize(array, ACTIVATION_BUCKETS))


def _bare(tensor: TensorRecord, order: Order, summary: Summary) -> TensorRecord:
    shape = _sizes(tensor.shape, order)
    return TensorRecord.model_construct(shape=shape, dtype=tensor.dtype, whole=summary)


def _sizes(shape: Shape, order: Order) -> Shape:
    return tuple(shape[axis] for axis in order)


def is_whole(tensor: TensorRecord) -> bool:
    sample = tensor.whole.sample
    is_exact = epsilon(tensor.dtype) or np.all(abs(sample) < _EXACT_INTEGERS)
    return sample.size == cells(tensor) and bool(is_exact)
