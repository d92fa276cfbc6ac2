"""Finding the tensors that both runs have, and the layers after which they share no more.

A tensor that only one run has proves nothing: it may be a step inside the other run's layer. Its
layer is *settled* if the tensor goes into one that both runs have.
"""

import bisect
import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from behavior_versions.distance import AMPLIFICATION, epsilon, tolerance
from rfpad.measure.frameworks.base import Array
from rfpad.measure.snapshots.axes import Shape
from rfpad.measure.snapshots.comparison.ports.composites import recognize_norm
from rfpad.measure.snapshots.comparison.ports.layers import ONNX, Layer, floats
from rfpad.measure.snapshots.comparison.ports.layouts import (
    LayoutTolerance,
    cells,
    stored_views,
    with_moved_channels,
)
from rfpad.measure.snapshots.comparison.tolerance import Agreement, Gap, RoundingErrors, merged
from rfpad.measure.snapshots.records import TensorRecord
from rfpad.measure.snapshots.storage import ModelRun, RecordedCall

_NEIGHBOURS = 6
_MOST_MAKERS = 16
_NEAR = 0.03
_LARGEST = 1e4
"""Masked scores would drown the other cells."""
_SELECTING = ("Slice", "Split", "Gather")
"""Their output can agree although their input does not."""


class Twin(NamedTuple):
    tensor: TensorRecord
    gap: Gap


class Side:
    """The layers of one run, linked by the tensors that they hand on."""

    def __init__(self, run: ModelRun) -> None:
        self.model = run.call
        steps = run.steps or [run]
        self.steps = len(steps)
        self.calls = [call for step in steps for call in (*step.inner, step.call)]
        self.layers: dict[RecordedCall, Layer] = {}
        self.maker: dict[str, Layer] = {}
        """The first layer that returned each tensor, by its digest."""
        self.twins: dict[str, list[Twin]] = collections.defaultdict(list)
        """The tensors of the other run that agree with each of this one, the closest first."""
        self._latest: dict[tuple[str, tuple[int, ...]] | str, Layer] = {}
        self._static: dict[str, list[Layer]] = {}
        """The nodes behind each tensor that depends on no input."""
        for step in steps:
            for call in (*step.inner, step.call):
                if not call.children and floats(call.outputs):
                    self._add(Layer(call, step.call.record.framework))
        for layer in self.layers.values():
            recognize_norm(layer)

    def _add(self, layer: Layer) -> None:
        given = [tensor for tensor in layer.call.inputs.values() if tensor]
        makers = (m for t in given for m in self._static.get(t.whole.digest, ()))
        layer.weight_makers = list(dict.fromkeys(makers))[-_MOST_MAKERS:]
        if layer.framework == ONNX and all(t.whole.digest in self._static for t in given):
            for tensor in layer.outputs:
                self._static[tensor.whole.digest] = [*layer.weight_makers, layer]
            return
        layer.inputs = [t for t in layer.inputs if t.whole.digest not in self._static]
        for tensor in layer.inputs:
            digest = tensor.whole.digest
            source = self._latest.get((digest, tensor.shape)) or self._latest.get(digest)
            if source and source not in layer.sources:
                layer.sources.append(source)
                source.users.append(layer)
        for tensor in layer.outputs:
            digest = tensor.whole.digest
            self.maker.setdefault(digest, layer)
            self._latest[digest] = self._latest[digest, tensor.shape] = layer
        self.layers[layer.call] = layer

    def tensors(self) -> list[TensorRecord]:
        """The distinct inputs and outputs, in the order in which they were computed."""
        found = [tensor for tensor in self.model.inputs.values() if tensor and tensor.shape]
        for call in (*self.calls, self.model):
            found += [tensor for tensor in call.inputs.values() if tensor and tensor.shape]
            found += floats(call.outputs)
        distinct = {}
        for tensor in found:
            if tensor.whole.sample.size:
                distinct[tensor.whole.digest, tensor.shape, len(tensor.turned)] = tensor
        return list(distinct.values())

    def is_shared(self, tensor: TensorRecord) -> bool:
        return tensor.whole.digest in self.twins

    def is_landmark(self, tensor: TensorRecord) -> bool:
        """Whether both runs have a tensor, and not by chance, as they may both have zeros."""
        sample = tensor.whole.sample
        return self.is_shared(tensor) and bool(sample.size == 1 or (sample != sample[0]).any())

    def landmarks_before(self, layer: Layer) -> set[str]:
        """The shared tensors that a layer gets, as they are or through views."""
        found, pending, seen = set(), [layer], {layer}
        while pending:
            step = pending.pop()
            given = step.inputs or [t for t in step.call.inputs.values() if t and t.shape]
            found |= {tensor.whole.digest for tensor in given if self.is_landmark(tensor)}
            pending += [s for s in step.sources if s.family == "view" and s not in seen]
            seen.update(pending)
        return found

    def unsettled(self, *, may_guess: bool) -> list[RecordedCall]:
        """The calls whose output neither is shared, nor goes into a tensor that is.

        Code between modules hides where a tensor goes. The guess is that it goes into the next
        tensor that no layer has returned.
        """
        guessed = self._guessed_sources() if may_guess else {}
        settled: set[RecordedCall] = set()
        enclosed: set[RecordedCall] = set()
        found = []
        for call in reversed(self.calls):
            outputs, layer = floats(call.outputs), self.layers.get(call)
            is_shared = all(map(self.is_shared, outputs))
            if layer and layer.kind not in _SELECTING:
                # Only one side may return a state, or the weights of its attention.
                given = {tensor.whole.digest for tensor in layer.inputs}
                made = (tensor for tensor in outputs if tensor.whole.digest not in given)
                is_shared = is_shared or any(map(self.is_landmark, made))
            if call.parent in enclosed or (is_shared and any(map(self.is_landmark, outputs))):
                settled.add(call)
                enclosed.add(call)
            elif call not in settled and not is_shared and (layer or call.children):
                found.append(call)
            is_reached = call in settled and call.record.kind not in _SELECTING
            if layer and is_reached:
                settled.update(source.call for source in layer.sources)
            if is_reached or (layer and layer.inputs and all(map(self.is_shared, layer.inputs))):
                settled.update(guessed.get(call, ()))
        return found[::-1]

    def _guessed_sources(self) -> dict[RecordedCall, list[RecordedCall]]:
        guessed: dict[RecordedCall, list[RecordedCall]] = {}
        loose: list[RecordedCall] = []
        for call, layer in self.layers.items():
            if any(tensor.whole.digest not in self.maker for tensor in layer.inputs):
                guessed[call], loose = loose, []
            if not layer.users:
                loose.append(call)
        return guessed


def learn_layouts(old: Side, new: Side, judge: LayoutTolerance) -> None:
    """Tell the judge of the shapes in which one side has the channels last and the other first."""
    before, after = (_channel_places(side) for side in (old, new))
    for shape in before.keys() & after.keys():
        if before[shape] != after[shape]:
            judge.is_old_last[shape] = before[shape]
        else:
            judge.is_old_last.pop(shape, None)
    for a, b in zip(floats(old.model.inputs), floats(new.model.inputs), strict=False):
        if a.shape == b.shape and a.shape not in before | after and judge.gap(a, b).differs:
            for is_old_last in (True, False):
                if judge.agrees(with_moved_channels(a, b, is_old_last=is_old_last)):
                    judge.is_old_last[a.shape] = is_old_last


def _channel_places(side: Side) -> dict[Shape, bool]:
    """Whether the latest layer that returned a shape, and that has channels, has them last."""
    return {
        layer.outputs[0].shape: layer.is_channels_last
        for layer in side.layers.values()
        if layer.is_channels_last is not None
    }


def find_twins(old: Side, new: Side, judge: LayoutTolerance) -> RoundingErrors:
    """Fill in the `twins` of both sides, and return the rounding errors between them."""
    index = _Index(old.tensors())
    rounding: RoundingErrors = {}
    largest = 0.0
    for tensor in new.tensors():
        for candidate in index.near(tensor):
            gap = judge.loose_gap(candidate, tensor, rounding)
            # In a tensor of very uneven cells, rounding can move the small ones by a large share.
            limit = min(tolerance(tensor.dtype), AMPLIFICATION * largest)
            # In a deep model, it can also creep past the tolerance from layer to layer.
            limit = max(limit, min(2 * largest, tolerance(tensor.dtype, largest)))
            if gap.agreement > Agreement.ROUNDING and epsilon(tensor.dtype) and gap.error < limit:
                gap = gap._replace(agreement=Agreement.ROUNDING)
            if gap.agreement <= Agreement.ROUNDING:
                new.twins[tensor.whole.digest].append(Twin(candidate, gap))
                old.twins[candidate.whole.digest].append(Twin(tensor, gap))
        if twins := new.twins.get(tensor.whole.digest):
            twins.sort(key=lambda twin: twin.gap.error)
            rounding = merged(rounding, twins[0].gap.rounding)
            largest = max(largest, twins[0].gap.error)
    return rounding


class _Index:
    """Finds the few tensors that could equal a given one, by the sorted cells of their samples."""

    def __init__(self, tensors: list[TensorRecord]) -> None:
        self._by_size: dict[int, list[tuple[float, Array, TensorRecord]]]
        self._by_size = collections.defaultdict(list)
        for tensor in tensors:
            self._by_size[cells(tensor)] += [(*key, tensor) for key in _keys(tensor)]
        for entries in self._by_size.values():
            entries.sort(key=lambda entry: entry[0])

    def near(self, tensor: TensorRecord) -> list[TensorRecord]:
        entries, found = self._by_size.get(cells(tensor), []), {}
        for key, sample in _keys(tensor):
            at = bisect.bisect_left(entries, key, key=lambda entry: entry[0])
            for _, other, candidate in entries[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]:
                if other.shape == sample.shape and abs(other - sample).sum() <= _NEAR * key:
                    found[id(candidate)] = candidate
        return list(found.values())


def _keys(tensor: TensorRecord) -> Iterator[tuple[float, Array]]:
    for view in stored_views(tensor):
        sample = np.sort(np.nan_to_num(view.whole.sample).clip(-_LARGEST, _LARGEST))
        yield float(abs(sample).sum(dtype=float)), sample
