"""Proves that a layer's own code treats each cell on its own, and runs it on that proof.

The layer is traced once, with unknown sizes on its ragged axes, so that Python code cannot read
them. The proof says where those axes are in the arguments of each sublayer and in the outputs.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from rfpad.keras import masks, private
from rfpad.keras.masks import Tensor
from rfpad.keras.ragged import calls, extents
from rfpad.keras.ragged.calls import Handler, LayerCall
from rfpad.keras.ragged.extents import Extent
from rfpad.keras.ragged.graph_axes import BATCH, AxisLabel, Cells, GraphAxes, Labels, Mixed
from rfpad.keras.ragged.sources import Sources


class Step(NamedTuple):
    """A call of a sublayer."""

    layer: Any
    inputs: list[Labels]


@dataclasses.dataclass
class Proof:
    """What tracing a layer showed."""

    steps: list[Step] = dataclasses.field(default_factory=list)
    outputs: list[Labels] = dataclasses.field(default_factory=list)
    pairs: list[tuple[AxisLabel, AxisLabel]] = dataclasses.field(default_factory=list)
    failure: str | None = None
    """Why nothing is proved."""
    makes_mask: bool = False
    """Whether a mask arises inside the layer, which none of its inputs has."""


class _UnprovedError(BaseException):
    """Ends a trace. It is no `Exception`, so that neither Keras nor the layer catches it."""


def prove(call: LayerCall, handler: Handler) -> Proof:
    """Trace a layer, whose sublayers `handler` runs. No weight or statistic changes."""
    proof = _attempt(call, handler, hide_all_sizes=False)
    if proof.makes_mask:  # any input may turn out to be ragged
        proof = _attempt(call, handler, hide_all_sizes=True)
        proof.makes_mask = True
    return proof


def _attempt(call: LayerCall, handler: Handler, *, hide_all_sizes: bool) -> Proof:
    proof = Proof()
    try:
        with keras.StatelessScope(collect_losses=True) as scope, private.scratch_graph() as graph:
            tracer = _Tracer(proof, graph, scope, handler)
            with calls.setting(calls.IS_TRIAL, True):
                tracer.trace(_on_placeholders(call, hide_all_sizes))
    except _UnprovedError as reason:
        proof.failure = str(reason)
    except Exception as error:  # the real run raises again whatever is not due to tracing
        proof.failure = f"it cannot be traced for an unknown length ({type(error).__name__})"
    return proof


def _on_placeholders(call: LayerCall, hide_all_sizes: bool) -> LayerCall:
    tensors, found, made = [], [], {}
    for x, extent in zip(call.tensors, call.extents, strict=True):
        shape, hidden = x.shape.as_list(), () if extent is None else (0, *extent.axes)
        if extent is None and hide_all_sizes and len(shape) > 1:
            first = 2 if calls.CHANNELS_FIRST.get() else 1
            count = 1 if len(shape) == 2 and x.dtype.is_integer else len(shape) - 2
            hidden = (0, *extents.leading(count, first if len(shape) > 2 else 1))
        shape = [None if axis in hidden else size for axis, size in enumerate(shape)]
        if id(x) not in made:
            made[id(x)] = tf.compat.v1.placeholder(x.dtype, shape)
        tensors.append(made[id(x)])
        if extent is not None:
            extent = Extent(tf.compat.v1.placeholder(tf.bool, [None] * len(hidden)), extent.axes)
        found.append(extent)
    return call.with_tensors(tensors).with_extents(found)


class _Tracer:
    """Checks the layer's own ops, and hands each sublayer the masks that follow from them."""

    def __init__(self, proof: Proof, graph: Any, scope: Any, handler: Handler) -> None:
        self.proof, self.graph, self.scope, self.handler = proof, graph, scope, handler
        self.axes = GraphAxes()
        self.sources = Sources(self.axes.pairs)
        self.visited = 0

    def trace(self, call: LayerCall) -> None:
        tensors = call.masked_tensors()
        self._start_from(tensors)
        outputs = call.run(self._sublayer, tensors)
        self._visit_own_ops()
        self.proof.outputs = [self._labels(y) for y in calls.output_tensors(outputs)]
        self.proof.pairs = self.axes.pairs
        regularized = {id(loss) for step in self.proof.steps for loss in self._activity(step.layer)}
        for x in (*self.scope.losses, *self.scope.state_mapping.values()):
            if id(x) not in regularized and (value := self.axes.of(x)) is not None:
                raise _UnprovedError(_reason(value, "it keeps values that hold padding"))

    def _activity(self, layer: Any) -> list[Tensor]:
        """The losses of a sublayer's activity regularizer, which sees zeros in the padding."""
        if getattr(layer, "activity_regularizer", None) is None:
            return []
        in_its_scope = re.compile(rf"(^|/){re.escape(layer.name)}(_\d+)?/[^/]+$")
        ours = [x for x in self.scope.losses if tf.is_symbolic_tensor(x)]
        return [x for x in ours if in_its_scope.search(x.name)]

    def _sublayer(self, call: LayerCall) -> Any:
        if tf.compat.v1.get_default_graph() is not self.graph:
            raise _UnprovedError("it calls a layer inside a tf.function, a loop or a branch")
        self._visit_own_ops()
        for position in call.mask_positions:
            self._labels(call.leaves[position])
        step = Step(call.layer, [self._labels(x) for x in call.tensors])
        self.proof.steps.append(step)
        call = self.sources.applied(call, step.inputs)
        for x, extent, labels in zip(call.tensors, call.extents, step.inputs, strict=True):
            if extent is not None and not labels:
                self._note_new_mask(x, extent)
        self._label(call.tensors, call.extents, keep_known=True)
        allowed = {x.name for x in call.leaves if tf.is_symbolic_tensor(x)}
        allowed |= {source.mask.name for source in self.sources.extents if source is not None}
        self._visit_own_ops()
        outputs = self.handler(call)
        for op in self._new_ops():
            if any(self.axes.of(x) is not None and x.name not in allowed for x in op.inputs):
                raise _UnprovedError("a layer in it reads a padded tensor that it is not given")
        for y in calls.output_tensors(outputs):
            if not call.is_ragged and (extent := extents.attached(y)) is not None:
                self._note_new_mask(y, extent)
        self._start_from(calls.output_tensors(outputs))
        return outputs

    def _note_new_mask(self, x: Tensor, extent: Extent) -> None:
        self.proof.makes_mask = True
        if any(x.shape[axis] is not None for axis in extent.axes):
            raise _UnprovedError("it masks an axis whose size Python code can read")

    def _start_from(self, tensors: Sequence[Tensor]) -> None:
        self._new_ops()
        self._label(tensors, [extents.attached(x) for x in tensors], keep_known=False)

    def _label(
        self, tensors: Sequence[Tensor], found: Sequence[Extent | None], *, keep_known: bool
    ) -> None:
        for x, extent in zip(tensors, found, strict=True):
            source = len(self.sources.extents)
            self.sources.extents.append(extent)
            if extent is None or (keep_known and self.axes.of(x) is not None):
                continue
            labels = {0: BATCH} | {axis: AxisLabel(source, axis) for axis in extent.axes}
            self.axes.values[x.name] = Cells(tuple(map(labels.get, range(len(x.shape)))))
            self.axes.values[extent.mask.name] = Cells(tuple(labels.values()))

    def _new_ops(self) -> list[Any]:
        ops: list[Any] = self.graph.get_operations()[self.visited :]
        self.visited += len(ops)
        return ops

    def _visit_own_ops(self) -> None:
        for op in self._new_ops():
            self.axes.visit(op)
            writes = any(x.dtype == tf.resource for x in op.inputs) and op.type != "ResourceGather"
            if writes and any(self.axes.of(x) is not None for x in op.inputs):
                raise _UnprovedError(f"its op {op.type} may mix real cells with padding")

    def _labels(self, x: Any) -> Labels:
        """The ragged axes of a tensor that leaves the layer's own code; empty if it has none."""
        value = self.axes.of(x)
        if value is None or (not isinstance(value, Mixed) and set(value.labels) <= {None, BATCH}):
            return ()
        if not isinstance(value, Cells):
            raise _UnprovedError(_reason(value, "it uses the size of a padded axis"))
        if value.labels[0] != BATCH or BATCH in value.labels[1:]:
            raise _UnprovedError("it moves the batch axis")
        return value.labels


def _reason(value: Any, otherwise: str) -> str:
    return value.reason if isinstance(value, Mixed) else otherwise


def run_proved(call: LayerCall, proof: Proof, handler: Handler) -> Any:
    """Run a layer on the whole batch, and put masks where the proof found ragged axes."""
    tensors = call.masked_tensors()
    sources = Sources(proof.pairs)
    sources.extents += map(extents.attached, tensors)
    steps = iter(proof.steps)
    changed = (
        f"{call.place} does not call the same layers each time, so its mask cannot be followed. "
        "Let an argument or an attribute of the layer decide what it calls."
    )

    def sublayer(inner: LayerCall) -> Any:
        step = next(steps, None)
        if step is None or not _is_same(step, inner):
            raise ValueError(changed)
        inner = sources.applied(inner, step.inputs)
        sources.extents.extend(inner.extents)
        outputs = handler(inner)
        sources.extents.extend(map(extents.attached, calls.output_tensors(outputs)))
        return outputs

    outputs = call.run(sublayer, tensors)
    results = calls.output_tensors(outputs)
    if next(steps, None) is not None or len(results) != len(proof.outputs):
        raise ValueError(changed)
    triples = zip(results, proof.outputs, calls.declared_extents(call, outputs), strict=True)
    found = [extents.intersect(own, sources.derived(labels), y) for y, labels, own in triples]
    if (valid := sources.check_pairs(call.place)) is not None:
        results = [
            y if e is None else masks.mark_invalid(y, valid)
            for y, e in zip(results, found, strict=True)
        ]
    return calls.with_output_extents(calls.replace_tensors(outputs, results), found)


def _is_same(step: Step, call: LayerCall) -> bool:
    # By class, since a layer without weights may be made anew in each call.
    return type(step.layer) is type(call.layer) and len(step.inputs) == len(call.tensors)
