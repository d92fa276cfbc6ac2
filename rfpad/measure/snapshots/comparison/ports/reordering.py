"""Finding where two sides hand on the same values in another order, as after a flattening."""

import math

from rfpad.measure.snapshots.axes import channels_first
from rfpad.measure.snapshots.comparison.calls import Pair
from rfpad.measure.snapshots.comparison.ports import weights
from rfpad.measure.snapshots.comparison.ports.flow import Side
from rfpad.measure.snapshots.comparison.ports.layers import (
    KERAS,
    ONNX,
    TORCH,
    Layer,
    Stage,
    floats,
    framework_of,
)
from rfpad.measure.snapshots.comparison.ports.layouts import (
    LayoutTolerance,
    flattened_first,
)
from rfpad.measure.snapshots.comparison.ports.reason import Fault
from rfpad.measure.snapshots.comparison.tolerance import Gap, RoundingErrors
from rfpad.measure.snapshots.records import TensorRecord


class Reordering:
    def __init__(
        self, old: Side, new: Side, judge: LayoutTolerance, rounding: RoundingErrors
    ) -> None:
        self._old, self._new, self._judge, self._rounding = old, new, judge, rounding

    def in_input(self, old: Stage, new: Stage) -> Fault | None:
        """Both layers get the same values, but not in the same order."""
        if old.pad or new.pad or not len(old.core.inputs) == len(new.core.inputs) == 1:
            return None
        before, after = old.core.inputs[0], new.core.inputs[0]
        gap = self._judge.gap(before, after, self._rounding)
        # Weights in another order could make up for it.
        may_be_meant = weights.weights_of(new) and not weights.have_one_kernel(old, new)
        if gap.error < 0.01 or math.isinf(gap.error) or may_be_meant:
            return None
        pair = Pair(old.core.call, new.core.call, gap, gap, {})
        return self._reordered(pair, before, after, f"the input of {new.core.title}")

    def in_result(self) -> Fault | None:
        old, new = self._old, self._new
        for before, after in zip(
            floats(old.model.outputs), floats(new.model.outputs), strict=False
        ):
            gap = self._judge.gap(before, after, self._rounding, is_result=True)
            origins = {t.whole.digest for t in _viewed(old, before)}
            twins = [
                twin for t in _viewed(new, after) for twin in new.twins.get(t.whole.digest, ())
            ]
            is_shared = any(twin.tensor.whole.digest in origins for twin in twins)
            if is_shared and gap.differs and gap.error > 0.01:
                pair = Pair(old.model, new.model, Gap(), gap, {})
                return self._reordered(pair, before, after, "the result")
        return None

    def _reordered(self, pair: Pair, before: TensorRecord, after: TensorRecord, what: str) -> Fault:
        old, new = _reshaper(self._old, before), _reshaper(self._new, after)
        sentences = [f"Both sides have the same values in {what}, in another order."]
        if before.shape != after.shape:
            sentences[0] += f" Its shape was {list(before.shape)}, and is {list(after.shape)}."
        if advice := self._flattening(before, after):
            sentences.append(advice)
        is_input = not new and any(
            after.whole.digest == t.whole.digest for t in floats(self._new.model.inputs)
        )
        if is_input:
            sentences.append(
                "Move the input's axes with a transpose, and keep height before width."
            )
        old_call = old.call if old else pair.old.parent or pair.old
        new_call = new.call if new else pair.new.parent or pair.new
        pair = pair._replace(old=old_call, new=new_call, inputs=Gap())
        return Fault(pair, sentences, is_explained=True, is_in_input=is_input)

    def _flattening(self, before: TensorRecord, after: TensorRecord) -> str | None:
        """Advice for two flat tensors, if one has the channels of their source last."""
        old, new = (
            next((t for t in _viewed(side, flat) if len(t.shape) > max(len(flat.shape), 2)), None)
            for side, flat in ((self._old, before), (self._new, after))
        )
        for source, flat, is_old_last in ((old, after, True), (new, before, False)):
            if source is None:
                continue
            rank, other = len(source.shape), new if is_old_last else old
            moved = tuple(source.shape[axis] for axis in channels_first(rank))
            is_shown = other and other.shape == moved != source.shape
            if is_shown or self._judge.agrees(flattened_first(source, flat)):
                order = (0, *range(2, rank), 1) if is_old_last else channels_first(rank)
                ends = ("last", "first") if is_old_last else ("first", "last")
                step = {
                    TORCH: f"x.permute{order}",
                    KERAS: f"keras.layers.Permute({order[1:]})",
                    ONNX: f"a Transpose with perm={list(order)}",
                }.get(framework_of(self._new.model.record.framework), f"a transpose to {order}")
                return (
                    f"The old side flattens with the channels {ends[0]}, and the new side with "
                    f"the channels {ends[1]}. Put {step} before the flattening."
                )
        return None


def _views_before(side: Side, tensor: TensorRecord) -> list[Layer]:
    """The views through which a tensor came, the last one first."""
    makers = [
        layer
        for layer in side.layers.values()
        if any(
            (t.whole.digest, t.shape) == (tensor.whole.digest, tensor.shape) for t in layer.outputs
        )
    ]
    views, layer = [], makers[0] if makers else None
    while layer and layer.family == "view" and layer.inputs:
        views.append(layer)
        layer = layer.sources[0] if layer.sources else None
    return views


def _reshaper(side: Side, tensor: TensorRecord) -> Layer | None:
    return next(iter(_views_before(side, tensor)), None)


def _viewed(side: Side, tensor: TensorRecord) -> list[TensorRecord]:
    """A tensor and those that it is a view of, back to the first one of another shape."""
    found = [tensor, *(view.inputs[0] for view in _views_before(side, tensor))]
    if len(found) == 1 and (maker := side.maker.get(tensor.whole.digest)):
        found += [t for t in maker.outputs if t.whole.digest == tensor.whole.digest]
    return found
