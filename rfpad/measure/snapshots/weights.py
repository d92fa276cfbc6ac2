"""Recording a module's weights as its call begins, and each model's weights at the end."""

import collections
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rfpad.measure.capture import Capture, ModuleCall
from rfpad.measure.frameworks.base import Framework, Weight
from rfpad.measure.snapshots.summary import WEIGHT_BUCKETS
from rfpad.measure.snapshots.writer import RecordWriter

_REMEMBERED_WEIGHTS = 10_000

_Numbers = dict[str, dict[str, int]]
"""The number of each weight's record, by its module and its name."""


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


class _Table(NamedTuple):
    """The weights of one call, each with its revision as the call began."""

    framework: Framework
    prefix: str
    weights: list[Weight]
    revisions: list[object]


class WeightRecorder:
    def __init__(self, capture: Capture, writer: RecordWriter) -> None:
        self._capture, self._writer = capture, writer
        self._table_count = self._model_count = 0
        self._models: dict[int, _Model] = {}
        self._dropped: collections.deque[_Model] = collections.deque()
        self._tables: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """The revisions in each module's latest table, and its number."""
        self._numbers: dict[object, int] = {}
        """The tensors that were written lately, by their revisions."""
        self._unwritten: _Table | None = None
        self._latest: tuple[_Numbers | None, int] = None, 0

    def follow(self, framework: Framework, model: Any, *, is_walked: bool = False) -> _Model:
        """See to it that a model's final weights get written, without keeping it alive."""
        while self._dropped:
            self._write_final(self._dropped.popleft())
        if (key := id(model)) not in self._models:
            models, dropped = self._models, self._dropped
            reference = weakref.ref(model, lambda _: dropped.append(models.pop(key)))
            models[key] = _Model(self._model_count, type(model).__name__, framework, reference)
            models[key].hold(() if is_walked else framework.weights(model))
            self._model_count += 1
        return self._models[key]

    def of_call(self, call: ModuleCall, *, is_listed: bool) -> int | None:
        """Return the number of the table with a module's weights, which is written if it is new."""
        self._write_table()
        framework, weights = call.framework, list(call.framework.weights(call.module))
        held = self.follow(framework, call.model, is_walked=call.module is call.model)
        held.hold(weights, call.name)
        if not is_listed or not weights:
            return None
        # A fused optimizer, like `w.data -= step`, changes a weight and leaves its revision.
        if is_training := getattr(call.module, "training", True):
            self._tables.clear()
            self._numbers.clear()
        revisions = [None if is_training else framework.revision(w.tensor) for w in weights]
        table = _Table(framework, call.name, weights, revisions)
        if None in revisions:
            return self._number_of(self._read(table))
        known, number = self._tables.get(call.module, (None, None))
        if revisions != known:
            number, self._table_count = self._table_count, self._table_count + 1
            self._tables[call.module] = revisions, number
            self._unwritten = table  # It can wait, to be read with the final weights.
        return number  # type: ignore[no-any-return]

    def finish(self) -> None:
        followed = list(self._models.values())
        for held in dict.fromkeys([*followed, *self._dropped]):
            if (model := held.model()) is not None:
                held.tensors.clear()
                held.hold(held.framework.weights(model))
            self._write_final(held)
        self._write_table()

    def _write_table(self) -> None:
        if (table := self._unwritten) is not None:
            self._unwritten = None
            self._writer.write("weights", modules=self._read(table))

    def _number_of(self, modules: _Numbers) -> int:
        """Write a table, unless the same one was the last to come here."""
        if modules != self._latest[0]:
            self._latest, self._table_count = (modules, self._table_count), self._table_count + 1
            self._writer.write("weights", modules=modules)
        return self._latest[1]

    def _read(self, table: _Table) -> _Numbers:
        modules: _Numbers = {}
        for (module, name, tensor, _), revision in zip(table.weights, table.revisions, strict=True):
            if (number := self._numbers.get(revision)) is None:
                value = self._capture.read(tensor).get("")
                if value is None or revision not in (None, value.revision):
                    continue  # It has changed since the call.
                number = self._remembered(revision, self._writer.tensor(value, WEIGHT_BUCKETS))
            modules.setdefault(table.framework.path(table.prefix, module), {})[name] = number
        return modules

    def _write_final(self, held: _Model) -> None:
        numbers: dict[str, int | None] = {}
        # One at a time, since each may be a copy from a device. A revision would miss `w.data -=`.
        for name, tensor in held.tensors.items():
            value = self._capture.read(tensor).get("")
            numbers |= self._writer.results({name: value}, WEIGHT_BUCKETS)
            if value is not None and (number := numbers.get(name)) is not None:
                self._remembered(value.revision, number)
        held.tensors.clear()
        if numbers:
            self._writer.write("final weights", name=held.kind, values=numbers, order=held.order)

    def _remembered(self, revision: object, number: int) -> int:
        if len(self._numbers) > _REMEMBERED_WEIGHTS:
            self._numbers.clear()
        if revision is not None:
            self._numbers[revision] = number
        return number
