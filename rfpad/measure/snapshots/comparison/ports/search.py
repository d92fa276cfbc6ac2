"""Finding the layer at which a port parts from the original, and the reason."""

import collections
import itertools
import math
from collections.abc import Iterator

from behavior_versions.distance import AMPLIFICATION, epsilon, tolerance
from rfpad.measure.snapshots.comparison.alignment import match
from rfpad.measure.snapshots.comparison.calls import Pair
from rfpad.measure.snapshots.comparison.ports import (
    composites,
    options,
    recurrences,
    separable,
    weights,
)
from rfpad.measure.snapshots.comparison.ports.activations import error_after_activation
from rfpad.measure.snapshots.comparison.ports.flow import Side
from rfpad.measure.snapshots.comparison.ports.folding import folding_reason
from rfpad.measure.snapshots.comparison.ports.layers import (
    ONNX,
    WINDOWED,
    Layer,
    Stage,
    floats,
)
from rfpad.measure.snapshots.comparison.ports.layouts import (
    APART,
    LayoutTolerance,
    cells,
    squeezed,
)
from rfpad.measure.snapshots.comparison.ports.reason import Fault, Reason
from rfpad.measure.snapshots.comparison.ports.reordering import Reordering
from rfpad.measure.snapshots.comparison.ports.windows import differing_windows
from rfpad.measure.snapshots.comparison.tolerance import Agreement, Gap, RoundingErrors
from rfpad.measure.snapshots.storage import RecordedCall
from rfpad.measure.wording import title

_LOOK_AHEAD = 4


class Search:
    def __init__(
        self, old: Side, new: Side, judge: LayoutTolerance, rounding: RoundingErrors
    ) -> None:
        self._old, self._new, self._judge, self._rounding = old, new, judge, rounding
        self._reordering = Reordering(old, new, judge, rounding)

    def agreeing_pairs(self) -> list[Pair]:
        """Each layer of the new side whose output the old side has too, with its partner."""
        old, new, pairs = self._old, self._new, []
        for layer in new.layers.values():
            twins = new.twins.get(layer.outputs[0].whole.digest, [])
            makers = [(m, t.gap) for t in twins if (m := old.maker.get(t.tensor.whole.digest))]
            if makers:
                maker, gap = next((m for m in makers if m[0].family == layer.family), makers[0])
                given = (new.twins.get(tensor.whole.digest) for tensor in layer.inputs)
                inputs = max((t[0].gap for t in given if t), key=lambda g: g.error, default=APART)
                pairs.append(Pair(maker.call, layer.call, inputs, gap, {}))
        return pairs

    def differing_pairs(self) -> list[Pair]:
        """A guess at the partners of the other layers, to show how the error grows."""
        olds, news = [
            [side.layers[call] for call in side.unsettled(may_guess=True) if call in side.layers]
            for side in (self._old, self._new)
        ]
        partners = match(olds, news, [lambda layer: (layer.family, cells(layer.outputs[0]))])
        return [self._pair(old, new) for old, new in partners if new.family != "view"]

    def small_fault(self, agreeing: list[Pair]) -> Fault | None:
        """A layer whose error is within the tolerance, but far more than it was given."""
        unexplained, largest = None, 0.0
        for pair in agreeing:
            old, new = self._old.layers[pair.old], self._new.layers[pair.new]
            before, after = (Stage.around(layer) for layer in (old, new))
            is_related = before.core.family == after.core.family
            gap = pair.outputs
            if is_related and _has_grown(pair.inputs, gap, new):
                # A norm that hardly changes anything lets a conv pass for one that holds the norm.
                gap = self._pair(before.core, after.core).outputs
            if _has_grown(pair.inputs, gap, new):
                if is_related and (reason := next(self._reasons(before, after), None)):
                    return self._fault(reason, (before, after))
                if gap.error > AMPLIFICATION * max(largest, 4 * epsilon(new.outputs[0].dtype)):
                    gap = gap._replace(agreement=Agreement.DIFFERENT)
                    unexplained = unexplained or Fault(pair._replace(outputs=gap), [])
            largest = max(largest, pair.outputs.error)
        return self._other_option() or unexplained

    def fault(self, model: Pair) -> Fault:
        """The first layer that differs although its inputs do not."""
        starts_at = [self._first_unsettled(side) for side in (self._old, self._new)]
        if fault := self._in_tail(*starts_at):
            return fault
        if starts := self._first_partners():
            return self._explained(*starts)
        if fault := self._reordering.in_result():
            return fault
        if None in starts_at:
            return self._one_sided(starts_at[0], starts_at[1], model)
        before, after = (call for call in starts_at if call)
        old, new = self._old.layers.get(before), self._new.layers.get(after)
        if old and new:
            stages = Stage.starting_at(old), Stage.starting_at(new)
            if _are_alike(*stages) and (reason := next(self._reasons(*stages), None)):
                return self._fault(reason, stages)
        return self._in_unseen_code(before, after)

    def _in_tail(self, old: RecordedCall | None, new: RecordedCall | None) -> Fault | None:
        """One side adds the bias in a node of its own, and the other side's layer ends without."""
        for side, other, call in ((self._old, self._new, old), (self._new, self._old, new)):
            tail = side.layers.get(call) if call else None
            for core in tail.sources if tail and tail.family == "bias" else ():
                for twin in side.twins.get(core.outputs[0].whole.digest, ()):
                    if partner := other.maker.get(twin.tensor.whole.digest):
                        own, theirs = Stage(core, bias=tail), Stage.starting_at(partner)
                        stages = (own, theirs) if side is self._old else (theirs, own)
                        if reason := next(weights.differing_weights(*stages), None):
                            return self._fault(reason, stages)
        return None

    def _other_option(self) -> Fault | None:
        """Another epsilon or slope, even if its error has shrunk to rounding later on."""
        waiting = collections.defaultdict(list)
        for layer in self._old.layers.values():
            if layer.inputs:
                family = Stage.starting_at(layer).core.family
                waiting[family, layer.inputs[0].whole.digest].append(layer)
        for layer in self._new.layers.values():
            stage = Stage.starting_at(layer)
            for twin in (
                self._new.twins.get(layer.inputs[0].whole.digest, ()) if layer.inputs else ()
            ):
                partners = waiting.get((stage.core.family, twin.tensor.whole.digest), ())
                faults = [self._by_option(Stage.starting_at(p), stage) for p in partners]
                # If the old side has several such layers, any of them may be the partner.
                if faults and all(
                    f and _has_grown(twin.gap, f.pair.outputs, layer) for f in faults
                ):
                    return faults[0]
        return None

    def _by_option(self, old: Stage, new: Stage) -> Fault | None:
        if new.core.family in ("batch_norm", "norm", "activation"):
            reason = next(options.differing_options(old.core, new.core), None)
        else:
            reason = _by_folding(old, new)
        return self._fault(reason, (old, new)) if reason and reason.options else None

    def _first_partners(self) -> tuple[Layer, Layer] | None:
        """The first two layers, one on each side, that get a shared tensor and return none."""
        old, new = self._old, self._new
        waiting = collections.defaultdict(list)
        for layer, landmarks in _starts(old):
            for digest in landmarks:
                waiting[digest].append(layer)
        likely = {*old.unsettled(may_guess=True), *new.unsettled(may_guess=True)}
        for layer, landmarks in _starts(new):
            twins = (twin.tensor.whole.digest for d in sorted(landmarks) for twin in new.twins[d])
            partners = [partner for digest in twins for partner in waiting.get(digest, ())]
            stage = Stage.starting_at(layer)
            # A layer whose output vanishes into code is a suspect only beside one of its kind.
            partners = [
                p
                for p in partners
                if (count := (p.call in likely) + (layer.call in likely)) == 2
                or (count and Stage.starting_at(p).core.family == stage.core.family)
            ]
            is_backwards = recurrences.is_backwards(layer)
            partners.sort(key=lambda p: recurrences.is_backwards(p) != is_backwards)
            if partners:
                return max(partners, key=lambda p: _likeness(Stage.starting_at(p), stage)), layer
        return None

    def _explained(self, old: Layer, new: Layer) -> Fault:
        # An idle layer, such as a norm that got no weights, still agrees with its input.
        new = _idle_before(self._new, new, old) or new
        old = _idle_before(self._old, old, new) or old
        stages = before, after = Stage.starting_at(old), Stage.starting_at(new)
        if before.core.family != after.core.family:
            return self._of_other_kinds(before, after)
        if before.core.family == "recurrent" and self._have_one_input(old, new):
            for course in recurrences.differing_course(old, new):
                return self._fault(course, stages)
        if fault := self._reordering.in_input(before, after):
            return fault
        if reason := next(self._reasons(before, after), None):
            return self._fault(reason, stages)
        if before.core.family == "recurrent":
            reason = next(recurrences.lone_mask(old, new), None)
            return self._fault(reason, stages) if reason else Fault(self._pair(old, new), [])
        if weights.is_folded(before, after):
            return self._folded(before, after)
        if weights.have_one_kernel(before, after) and (fault := self._after_layer(before, after)):
            return fault
        return Fault(self._pair(old, new), [])

    def _have_one_input(self, old: Layer, new: Layer) -> bool:
        """Whether the first inputs agree cell by cell, with no axes moved."""
        return bool(old.inputs and new.inputs) and self._judge.agrees(
            (old.inputs[0], new.inputs[0])
        )

    def _after_layer(self, old: Stage, new: Stage) -> Fault | None:
        """One layer has its activation built in, and the other leaves that to its caller's code."""
        for side, stage, other in ((self._old, old, new), (self._new, new, old)):
            core, holder = stage.core, stage.core.call.parent
            if core.users or core.has_activation or not (other.core.has_activation and holder):
                continue
            error = error_after_activation(other.core, core)
            if error is not None and error > tolerance(core.outputs[0].dtype):
                return None
            found = "Nothing was found to differ in" if error is None else "The outputs agree in"
            later = list(side.layers.values())[list(side.layers).index(core.call) + 1 :]
            sentence = (
                f"{found} {core.title} and {other.core.title}, but for the latter's activation "
                f"{other.core.option('activation')!r}. Look at the code that follows {core.title}"
                + (f", up to {later[0].title}." if later else ".")
            )
            calls = (holder, other.core.call) if stage is old else (other.core.call, holder)
            return Fault(Pair(*calls, Gap(), self._result_gap(), {}), [sentence])
        return None

    def _reasons(self, old: Stage, new: Stage) -> Iterator[Reason]:
        if old.core.family in WINDOWED:
            if _may_be_resized_by_code(old, new):  # That code may make up for other windows.
                yield from weights.differing_weights(old, new)
                if (reason := _by_folding(old, new)) and reason.options:
                    yield reason
            yield from differing_windows(old, new)
        yield from options.differing_options(old.core, new.core)
        yield from weights.differing_weights(old, new)
        yield from composites.computed_weights(old, new)
        if old.core.family == "recurrent":
            yield from recurrences.differing_biases(old.core, new.core)
        elif old.core.family != "activation":
            yield from options.built_in_activations(old, new)

    def _folded(self, old: Stage, new: Stage) -> Fault:
        """One side has a batch norm, and the other has it in the weights of the layer before."""
        reason = next(options.lone_training(old.norm or old.core, new.norm or new.core), None)
        if reason or weights.have_one_kernel(old, new):
            return self._fault(reason or folding_reason(old, new), (old, new))
        return Fault(self._pair(old.core, new.core), [])

    def _of_other_kinds(self, old: Stage, new: Stage) -> Fault:
        pair = self._pair(old.core, new.core)
        if reason := next(options.lone_training(old.core, new.core), None):
            return self._fault(reason, (old, new))
        if reason := next(separable.differing_halves(old, new), None):
            return self._fault(reason, (old, new))
        for stage, other in ((old, new), (new, old)):
            if second := separable.pointwise_after(stage, other):
                both = f"{stage.core.title} and {second.title}"
                return Fault(pair, [f"{both} together stand for {other.core.title}."])
        if _comes_later(new, old):
            sentence = f"The old side runs {old.core.title} before it, and the new side does not."
            return Fault(pair, [sentence], is_explained=True)
        if _comes_later(old, new):
            sentence = f"The old side has no such layer before {old.core.title}."
            return Fault(pair, [sentence], is_explained=True)
        if math.isinf(pair.outputs.error):  # The two outputs do not stand for the same thing.
            pair = pair._replace(outputs=self._result_gap())
        sentences = [f"The old side gives the same input to {old.core.title}."]
        for stage, other in ((new, old), (old, new)):
            if stage.core.framework == ONNX:
                own, theirs = composites.nodes_after(stage.core), other.core.call
                gaps = {
                    node.call: self._gap(node.call, theirs)
                    if stage is old
                    else self._gap(theirs, node.call)
                    for node in own
                }
                end = min(gaps, key=lambda call: gaps[call].error)
                if end is not stage.core.call and gaps[end].error < 0.5:
                    pair = pair._replace(outputs=gaps[end])
                    sentences.append(
                        f"The nodes from {stage.core.title} to "
                        f"{title(end.record.name, end.record.kind)} seem to stand for one layer, "
                        "and any of them may be the cause."
                    )
        return Fault(pair, sentences)

    def _first_unsettled(self, side: Side) -> RecordedCall | None:
        for call in side.unsettled(may_guess=True):
            layer = side.layers.get(call)
            if layer is None or layer.framework != ONNX:
                if layer is None or layer.family != "view" or not side.landmarks_before(layer):
                    return call
            elif layer.family != "view" and layer.inputs and side.landmarks_before(layer):
                return call
        return None

    def _one_sided(self, old: RecordedCall | None, new: RecordedCall | None, model: Pair) -> Fault:
        """One side goes on where the other ends."""
        last = new or old
        if last is None or last.children or last.parent is None:
            return Fault(model, [])
        side = "new" if new else "old"
        sentence = f"Only the {side} side goes on with {title(last.record.name, last.record.kind)}."
        return Fault(model._replace(old=old or model.old, new=new or model.new), [sentence])

    def _in_unseen_code(self, before: RecordedCall, after: RecordedCall) -> Fault:
        """On one side at least, the difference starts in code between the layers."""
        sentences, holders = [], []
        for name, side, call in (("old", self._old, before), ("new", self._new, after)):
            layer = side.layers.get(call)
            if layer and call.parent and not side.landmarks_before(layer):
                holders.append(call.parent)
                holder = title(call.parent.record.name, call.parent.record.kind)
                sentences.append(
                    f"On the {name} side, it starts in the code of {holder} that computes the "
                    f"input of {layer.title}."
                )
            else:
                holders.append(call)
                if layer and layer.framework == ONNX:
                    sentences.append(
                        f"On the {name} side, it starts at {layer.title} or in a node that follows."
                    )
        gaps = [self._gap(before, after), self._gap(*holders)]
        gap = next((gap for gap in gaps[::-1] if math.isfinite(gap.error)), self._result_gap())
        return Fault(Pair(holders[0], holders[1], Gap(), gap, {}), sentences)

    def _fault(self, reason: Reason, stages: tuple[Stage, Stage]) -> Fault:
        pair = self._pair(stages[0].core, stages[1].core)
        gap = pair.outputs._replace(agreement=Agreement.DIFFERENT)
        pair = Pair(reason.old.call, reason.new.call, Gap(), gap, dict(reason.options))
        return Fault(pair, reason.sentences, reason.weights, is_explained=True)

    def _pair(self, old: Layer, new: Layer) -> Pair:
        """Measure two layers where their outputs stand for the same thing."""
        before, after = Stage.starting_at(old), Stage.starting_at(new)
        ends = []
        for stage, other in ((before, after), (after, before)):
            if second := separable.pointwise_after(stage, other):
                ends.append(
                    second.next("activation") or second if other.core.has_activation else second
                )
                continue
            end = stage.norm if stage.norm and not other.norm else None
            end = end or stage.bias or stage.core.scale or stage.core
            is_built_in = other.core.has_activation
            ends.append(stage.activation if is_built_in and stage.activation else end)
        gap = self._gap(*(end.call for end in ends))
        if math.isinf(gap.error) and before.core.family == after.core.family == "recurrent":
            # One side may return all steps and the states, and the other just the last step.
            both = itertools.product(before.core.outputs, after.core.outputs)
            gaps = [self._judge.loose_gap(a, b, self._rounding) for a, b in both]
            gap = min(gaps, key=lambda gap: gap.error)
            gap = self._result_gap() if math.isinf(gap.error) else gap
        for built_in, plain in (ends, ends[::-1]):
            is_plain = not plain.has_activation and plain.family not in ("activation", "recurrent")
            if (
                built_in.has_activation
                and is_plain
                and not plain.users
                and math.isfinite(gap.error)
            ):
                error = error_after_activation(built_in, plain)
                gap = self._result_gap() if error is None else gap._replace(error=error)
        return Pair(before.core.call, after.core.call, Gap(), gap, {})

    def _result_gap(self) -> Gap:
        return self._gap(self._old.model, self._new.model)

    def _gap(self, old: RecordedCall, new: RecordedCall) -> Gap:
        pairs = zip(floats(old.outputs)[:1], floats(new.outputs), strict=False)
        return next((self._judge.loose_gap(a, b, self._rounding) for a, b in pairs), APART)


def _has_grown(given: Gap, made: Gap, layer: Layer) -> bool:
    return made.error > max(16 * epsilon(layer.outputs[0].dtype), 4 * given.error)


def _by_folding(old: Stage, new: Stage) -> Reason | None:
    is_comparable = weights.is_folded(old, new) and weights.have_one_kernel(old, new)
    return folding_reason(old, new) if is_comparable else None


def _may_be_resized_by_code(old: Stage, new: Stage) -> bool:
    """Whether the layers get or return other numbers of cells, as with `F.pad` or a crop."""
    given, made = (
        [list(map(cells, tensors[:1])) for tensors in both]
        for both in (
            [(stage.pad or stage.core).inputs for stage in (old, new)],
            [stage.core.outputs for stage in (old, new)],
        )
    )
    return given[0] != given[1] or made[0] != made[1]


def _starts(side: Side) -> Iterator[tuple[Layer, set[str]]]:
    """The unsettled layers that get a shared tensor, and nothing from another unsettled one."""
    tainted: set[Layer] = set()
    for call in side.unsettled(may_guess=False):
        if layer := side.layers.get(call):
            is_tainted = not tainted.isdisjoint(layer.sources)
            landmarks = set() if is_tainted else side.landmarks_before(layer)
            # An exporter makes a recurrent layer's first state in a node of its own.
            is_blank = not any(t.whole.sample.any() for t in (*layer.inputs, *layer.outputs))
            if is_blank and layer.framework == ONNX and not landmarks and not is_tainted:
                continue
            if layer.family != "view" or not landmarks:
                tainted.add(layer)
                if landmarks:
                    yield layer, landmarks


def _likeness(old: Stage, new: Stage) -> tuple[bool, ...]:
    shapes = [sorted(squeezed(stage.core.outputs[0])) for stage in (old, new)]
    return (
        weights.have_one_kernel(old, new),
        old.core.family == new.core.family,
        shapes[0] == shapes[1],
    )


def _are_alike(old: Stage, new: Stage) -> bool:
    has_kernel, is_related, has_shape = _likeness(old, new)
    return is_related and (has_kernel or has_shape)


def _comes_later(stage: Stage, other: Stage) -> bool:
    """Whether a layer's partner is not `other`, but follows it."""
    layer = other.core
    for _ in range(_LOOK_AHEAD):
        if not layer.users:
            break
        for user in layer.users:
            later = Stage.starting_at(user)
            has_weights = "weight" in weights.weights_of(stage)
            is_alike = _are_alike(later, stage) and not has_weights and layer is other.core
            if is_alike or weights.have_one_kernel(later, stage):
                return other.core.framework != ONNX or other.core.family != other.core.kind
        layer = layer.users[0]
    return False


def _idle_before(side: Side, layer: Layer, other: Layer) -> Layer | None:
    """The layer just before this one that changes nothing, if that is the other's real partner."""
    family = Stage.starting_at(other).core.family
    is_partner = Stage.starting_at(layer).core.family == family
    for source in layer.sources[:1] if not is_partner else ():
        given, made = (
            {
                twin.tensor.whole.digest
                for t in tensors
                for twin in side.twins.get(t.whole.digest, ())
            }
            for tensors in (source.inputs, source.outputs)
        )
        if given & made and (source.family == family or source.kind == "Identity"):
            return source
    return None
