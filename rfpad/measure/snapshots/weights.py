"""Recording a module's weights as its call begins, and each model's weights at the end."""

import collections
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from rfpad.measure.capture import Capture, ModuleCall
from rfpad.measure.frameworks.base import Framework, Weight
from rfpad.measure.snapshots.summary import WEIGHT_BUCKETS
from rfpad.measure.snapshots.writer import RecordWriter


@dataclass(eq=False)
class _Model:
    """What is left of a model once the program has dropped it."""

    order: int
    kind: str
    framework: Framework
    model: weakref.ref[Any]
    tensors: dict[str, Any] = field(default_factory=dict)

    def hold(self, weights: Iterable[Weight], prefix: str = "") -> None:
        for module, name, tensor, is_saved in weights:
            if is_saved:
                self.tensors[f"{self.framework.path(prefix, module)}.{name}".lstrip(".")] = tensor


class WeightRecorder:
    def __init__(self, capture: Capture, writer: RecordWriter) -> None:
        self._capture, self._writer = capture, writer
        self._known: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._table_count = self._model_count = 0
        self._models: dict[int, _Model] = {}
        self._dropped: collections.deque[_Model] = collections.deque()

    def follow(self, framework: Framework, model: Any) -> _Model:
        """See to it that a model's final weights get written, without keeping it alive."""
        while self._dropped:
            self._write_final(self._dropped.popleft())
        if (key := id(model)) not in self._models:
            models, dropped = self._models, self._dropped
            reference = weakref.ref(model, lambda _: dropped.append(models.pop(key)))
            models[key] = _Model(self._model_count, type(model).__name__, framework, reference)
            models[key].hold(framework.weights(model))
            self._model_count += 1
        return self._models[key]

    def of_call(self, call: ModuleCall, *, is_listed: bool) -> int | None:
        """Write the table of a module's weights, if it is a new one, and return its number."""
        framework, weights = call.framework, list(call.framework.weights(call.module))
        self.follow(framework, call.model).hold(weights, call.name)
        if not is_listed:
            return None
        known, table, number = self._known.get(call.module, ({}, {}, None))
        modules: dict[str, dict[str, int]] = {}
        for module, name, tensor, _ in weights:
            revision = framework.revision(tensor)
            if revision is None or known.get((module, name), (None,))[0] != revision:
                if (value := self._capture.read(tensor).get("")) is None:
                    continue
                known[module, name] = revision, self._writer.tensor(value, WEIGHT_BUCKETS)
            modules.setdefault(framework.path(call.name, module), {})[name] = known[module, name][1]
        if modules != table:
            self._writer.write("weights", modules=modules)
            number, self._table_count = self._table_count, self._table_count + 1
        self._known[call.module] = known, modules, number
        return number  # type: ignore[no-any-return]

    def finish(self) -> None:
        followed = list(self._models.values())
        for held in dict.fromkeys([*followed, *self._dropped]):
            if (model := held.model()) is not None:
                held.tensors.clear()
                held.hold(held.framework.weights(model))
            self._write_final(held)

    def _write_final(self, held: _Model) -> None:
        numbers = {}
        # One at a time, since each may be a copy from a device. A revision would miss `w.data -=`.
        for name, tensor in held.tensors.items():
            value = self._capture.read(tensor).get("")
            numbers |= self._writer.results({name: value}, WEIGHT_BUCKETS)
        held.tensors.clear()
        if numbers:
            self._writer.write("final weights", name=held.kind, values=numbers, order=held.order)
