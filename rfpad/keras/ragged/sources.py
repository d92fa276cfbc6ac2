"""Turns the axis labels of a proof into masks."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from rfpad.keras import masks
from rfpad.keras.masks import Tensor
from rfpad.keras.ragged import extents
from rfpad.keras.ragged.calls import LayerCall
from rfpad.keras.ragged.extents import Extent
from rfpad.keras.ragged.graph_axes import BATCH, PAIRED, AxisLabel, Labels


class Sources:
    """The extents that labels refer to: those of a layer's inputs, then those of its sublayers."""

    def __init__(self, pairs: Sequence[tuple[AxisLabel, AxisLabel]]) -> None:
        self.pairs = pairs
        self.extents: list[Extent | None] = []

    def derived(self, labels: Labels) -> Extent | None:
        """The extent of a tensor whose axes have these labels."""
        ragged = {axis: found for axis, label in enumerate(labels) if (found := self._find(label))}
        if not ragged:
            return None
        first, _ = next(iter(ragged.values()))
        is_one_mask = all(source.mask is first.mask for source, _ in ragged.values())
        order = [source.axes.index(axis) for source, axis in ragged.values()]
        if is_one_mask and order == list(range(len(first.axes))):
            return Extent(first.mask, tuple(ragged))
        return extents.from_lines({axis: of.along(own) for axis, (of, own) in ragged.items()})

    def applied(self, call: LayerCall, labels: Sequence[Labels]) -> LayerCall:
        """A sublayer's call, with the masks that its tensors inherit."""
        triples = zip(call.tensors, call.extents, labels, strict=True)
        found = [extents.intersect(own, self.derived(entry), x) for x, own, entry in triples]
        return call.with_extents(found)

    def check_pairs(self, place: str) -> Tensor | None:
        """Require equal lengths of the axes that meet cell by cell, as `masks.require` does."""
        valid = []
        for pair in self.pairs:
            if (lines := self._differing_lines(*pair)) is not None:
                first, second = lines
                broadcasts = tf.shape(first)[1] != tf.shape(second)[1]
                valid.append(masks.each_sequence(tf.equal(first, second)) | broadcasts)
        if not valid:
            return None
        return masks.require(
            functools.reduce(tf.logical_and, valid),
            f"{place} combines two tensors cell by cell, but their masks differ. Give a sequence "
            "the same length in both.",
        )

    def _find(self, label: AxisLabel | None) -> tuple[Extent, int] | None:
        """An extent that has the labelled axis, and the axis in it."""
        if label is None or label == BATCH:
            return None
        if label.source == PAIRED:
            first, second = self.pairs[label.axis]
            if (lines := self._differing_lines(first, second)) is None:
                return self._find(first) or self._find(second)
            return Extent(lines[0] & lines[1], (1,)), 1
        source = self.extents[label.source]
        # In eager code, a result that is joined from equally long parts has no mask.
        return (source, label.axis) if source is not None and label.axis in source.axes else None

    def _differing_lines(self, *labels: AxisLabel) -> list[Tensor] | None:
        """The `[batch, size]` masks of two axes, unless they are known to agree."""
        found = [root for root in map(self._find, labels) if root is not None]
        if len({(id(source.mask), source.axes.index(axis)) for source, axis in found}) < 2:
            return None
        return [source.along(axis) for source, axis in found]
