"""Follows ragged axes, and their sizes, through the ops of a TensorFlow graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from rfpad.keras.masks import Tensor
from rfpad.keras.ragged import graph_rules
from rfpad.keras.ragged.graph_rules import Moves, Op, UnknownAxesError, constant


class AxisLabel(NamedTuple):
    """A ragged axis, named after the masked tensor that it came from."""

    source: int
    """The index of that tensor among those that the proof has seen, or a constant below."""
    axis: int


PAIRED = -2
"""The source of an axis in which two others meet. Its `axis` is an index into `pairs`."""
MERGED = -3
"""The source of an axis that holds the batch and ragged axes in one, as in a matrix product."""
BATCH = AxisLabel(-1, 0)
Labels = tuple[AxisLabel | None, ...]


class Cells(NamedTuple):
    """A tensor whose real cells are what they would be alone."""

    labels: Labels


class Sizes(NamedTuple):
    """A size, or a shape: for each number, the axis whose padded size it is."""

    labels: Labels


class Mixed(NamedTuple):
    """A tensor whose values may depend on the padding."""

    reason: str


Value = Cells | Sizes | Mixed

_FILLS = ("Fill", "RandomStandardNormal", "RandomUniform")
_SEEDED_FILLS = ("StatelessRandomNormalV2", "StatelessRandomUniformV2")


class GraphAxes:
    """What is known of each tensor of a graph. Tensors that padding cannot affect have no entry."""

    def __init__(self) -> None:
        self.values: dict[str, Value] = {}
        self.pairs: list[tuple[AxisLabel, AxisLabel]] = []
        """Axes that meet cell by cell, and so must have equal lengths."""
        self.merged: list[Labels] = []

    def of(self, x: Tensor) -> Value | None:
        return self.values.get(x.name) if tf.is_symbolic_tensor(x) else None

    def visit(self, op: Op) -> None:
        """Work out what is known of an op's outputs. Ops must come in the graph's order."""
        given = {i: value for i, x in enumerate(op.inputs) if (value := self.of(x)) is not None}
        if not given:
            return
        value = next((operand for operand in given.values() if isinstance(operand, Mixed)), None)
        try:
            found = value or self._apply(op, given)
        except UnknownAxesError:
            found = _unproved(op)
        if found is not None:
            self.values.update((y.name, found) for y in op.outputs)

    def _apply(self, op: Op, given: dict[int, Value]) -> Value | None:
        cells = {i: value.labels for i, value in given.items() if isinstance(value, Cells)}
        sizes = {i: value.labels for i, value in given.items() if isinstance(value, Sizes)}
        found: Cells | Sizes | None
        if op.type == "Shape" and cells:
            return Sizes(cells[0])
        if op.type == "Reshape" and list(cells) == [0]:
            found = self._merge_or_part(op, cells[0], sizes.get(1))
            return found or self._moved(op, cells, _reshape(op, cells[0], sizes.get(1)))
        if op.type == "Prod" and list(sizes) == [0] and _leading(sizes[0]):
            return Sizes((self._merged(_leading(sizes[0])),))
        if not cells and (found := _from_sizes(op, sizes)) is not None:
            return found if any(found.labels) else None
        if any(_is_ragged(labels) for labels in sizes.values()):
            return Mixed(f"its op {op.type} uses the size of a padded axis")
        if not cells:
            return None
        rule = graph_rules.RULES.get(op.type)
        return self._moved(op, cells, {} if rule is None else rule(op))

    def _moved(self, op: Op, cells: dict[int, Labels], moves: Moves) -> Value:
        out: dict[int, AxisLabel] = {}
        for i, labels in cells.items():
            if i not in moves:
                return _unproved(op)
            for label, axis in zip(labels, moves[i], strict=True):
                if label is None:
                    continue
                if axis is None:
                    return _unproved(op)
                if (other := out.setdefault(axis, label)) != label:
                    if BATCH in (other, label) or MERGED in (other.source, label.source):
                        return _unproved(op)
                    out[axis] = self._paired(other, label)
        if op.outputs[0].shape.rank is None:
            raise UnknownAxesError
        return Cells(tuple(out.get(axis) for axis in range(op.outputs[0].shape.rank)))

    def _merged(self, labels: Labels) -> AxisLabel:
        if labels not in self.merged:
            self.merged.append(labels)
        return AxisLabel(MERGED, self.merged.index(labels))

    def _merge_or_part(self, op: Op, labels: Labels, target: Labels | None) -> Cells | None:
        """A reshape that joins the leading ragged axes with the batch axis, or parts them again."""
        out = op.outputs[0].shape
        target = target or (None,) * (out.rank or 0)
        if not target or not _leading(labels):
            return None
        if (first := labels[0]) and first.source == MERGED and len(_leading(labels)) == 1:
            return Cells(target) if _leading(target) == self.merged[first.axis] else None
        merged = self._merged(_leading(labels))
        rest = op.inputs[0].shape[len(_leading(labels)) :].num_elements()
        is_inferred = not target[0] and out[0] is None and out[1:].num_elements() == rest
        if not any(target[1:]) and (target[0] == merged or (rest and is_inferred)):
            return Cells((merged, *target[1:]))
        return None

    def _paired(self, first: AxisLabel, second: AxisLabel) -> AxisLabel:
        if (first, second) not in self.pairs:
            self.pairs.append((first, second))
        return AxisLabel(PAIRED, self.pairs.index((first, second)))


def _unproved(op: Op) -> Mixed:
    return Mixed(f"its op {op.type} may mix real cells with padding")


def _is_ragged(labels: Sequence[AxisLabel | None]) -> bool:
    return any(label not in (None, BATCH) for label in labels)


def _leading(labels: Labels) -> Labels:
    """The labels, if all stand in front and one is ragged. Otherwise none."""
    count = sum(label is not None for label in labels)
    return labels[:count] if all(labels[:count]) and _is_ragged(labels) else ()


def _from_sizes(op: Op, sizes: dict[int, Labels]) -> Cells | Sizes | None:
    """The rules of the ops that take a shape apart, put one together, or fill a tensor."""
    if not op.outputs:
        return None
    if op.type in ("Identity", "Cast") and op.outputs[0].dtype in (tf.int32, tf.int64):
        return Sizes(sizes[0])
    if op.type == "Pack" and op.outputs[0].shape.rank == 1:
        return Sizes(tuple(sizes.get(i, (None,))[0] for i in range(len(op.inputs))))
    is_vector = op.outputs[0].shape.rank == 1 and op.outputs[0].shape[0] is not None
    if op.type == "GatherV2" and list(sizes) == [0] and is_vector:
        return Sizes(tuple(sizes[0][index] for index in constant(op.inputs[1])))
    if op.type == "ConcatV2" and is_vector:
        parts = [sizes.get(i, (None,) * x.shape[0]) for i, x in enumerate(op.inputs[:-1])]
        return Sizes(tuple(label for part in parts for label in part))
    if op.type == "StridedSlice" and list(sizes) == [0] and op.inputs[0].shape.rank == 1:
        if op.get_attr("new_axis_mask") or op.get_attr("ellipsis_mask"):
            return None
        (begin,), (end,), (step,) = map(constant, op.inputs[1:])
        if op.get_attr("shrink_axis_mask"):
            return Sizes((sizes[0][begin],))
        start = None if op.get_attr("begin_mask") else begin
        return Sizes(sizes[0][start : None if op.get_attr("end_mask") else end : step])
    if op.type in (*_FILLS, *_SEEDED_FILLS) and list(sizes) == [0] and _is_ragged(sizes[0]):
        return Cells(sizes[0])
    return None


def _reshape(op: Op, labels: Labels, target: Labels | None) -> Moves:
    """A reshape is safe if it leaves all axes up to the last ragged one as they are."""
    if op.outputs[0].shape.rank is None:
        raise UnknownAxesError
    kept = 1 + max(axis for axis, label in enumerate(labels) if label is not None)
    before: Any = op.inputs[0].shape
    after: Any = op.outputs[0].shape
    target = target or (None,) * after.rank
    if after.rank < kept or any(target[kept:]):
        return {}
    unproved = [
        axis
        for axis in range(kept)
        if target[axis] != labels[axis]
        or (labels[axis] is None and (before[axis] is None or before[axis] != after[axis]))
    ]
    # A fixed size on a ragged axis would not fit each sequence alone.
    if len(unproved) > 1 or any(after[axis] is not None or target[axis] for axis in unproved):
        return {}
    rest = [shape[kept:].num_elements() for shape in (before, after)]
    # The one -1 in a shape keeps its axis if the axes behind it hold equally many cells.
    if unproved and (rest[0] is None or rest[0] != rest[1]):
        return {}
    return {0: [*range(kept), *[None] * (before.rank - kept)]}
