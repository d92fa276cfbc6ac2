"""Turning captured calls into the records of a snapshot."""

import collections
import contextlib
import hashlib
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from behavior_versions.errors import quote
from rfpad.measure.capture import Capture, ModuleCall
from rfpad.measure.frameworks.base import CapturedTensor
from rfpad.measure.snapshots import environment
from rfpad.measure.snapshots.methods import MethodWatcher
from rfpad.measure.snapshots.padding import PaddingMasks
from rfpad.measure.snapshots.storage import (
    CallRecord,
    RunRecord,
    SnapshotWriter,
    TensorRecord,
    WeightsRecord,
)
from rfpad.measure.snapshots.summary import ACTIVATION_BUCKETS, WEIGHT_BUCKETS, summarize
from rfpad.measure.values import Values

DETAILED_BYTES = 12 * 2**20
"""Past this size of the records, only outermost calls are kept."""
RECORDED_BYTES = 48 * 2**20
"""Past this size, the outputs of outermost calls only go into one digest."""

_REMEMBERED_TENSORS = 1024

_Numbers = dict[str, int | None]


@dataclass
class _Outermost:
    """What the calls inside one outermost call share."""

    number: int
    masks: PaddingMasks = field(default_factory=PaddingMasks)
    known: dict[object, int] = field(default_factory=dict)
    """The number of each tensor that was already written, by its revision."""
    weights: int | None = None
    is_brief: bool = False


@dataclass
class _Running:
    outermost: _Outermost
    depth: int
    inputs: _Numbers | None = None
    """None for a call that is not recorded."""


@contextlib.contextmanager
def recording(file: IO[bytes]) -> Iterator["Recorder"]:
    """Record the block into a file. The recorder's `finish` then makes the snapshot whole."""
    recorder = Recorder(SnapshotWriter(file))
    with recorder.capture.running(), environment.watching_processes(recorder.miss):
        try:
            yield recorder
        finally:
            recorder.methods.stop()


class Recorder:
    """The capture's listener. It never raises into the program: a failure becomes a doubt."""

    def __init__(self, writer: SnapshotWriter) -> None:
        self.capture = Capture(self)
        self.methods = MethodWatcher(self._on_method, self.miss)
        self.calls = 0
        """The number of outermost calls."""
        self._writer, self._lock = writer, threading.RLock()
        self._doubts = environment.Doubts()
        self._behaviors: dict[str, None] = {}
        self._first_thread: int | None = None
        self._is_threaded = False
        self._further_calls, self._further_digest = 0, hashlib.sha256()
        self._tensor_count = self._weights_count = 0
        self._recent: collections.OrderedDict[object, int] = collections.OrderedDict()
        self._known_weights: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._write_error: OSError | None = None

    @property
    def doubts(self) -> list[str]:
        """The reasons why modules may be missing from the snapshot."""
        return self._doubts.sentences()

    def miss(self, reason: str) -> None:
        self._doubts.add(reason)

    def enter(self, call: ModuleCall, inputs: Callable[[], Values]) -> None:
        if call.parent is None:
            self.methods.pause()
            call.state = running = _Running(self._begin(), 0)
        else:
            call.state = running = _Running(
                call.parent.state.outermost, call.parent.state.depth + 1
            )
        if self._writer.size > (DETAILED_BYTES if running.depth else RECORDED_BYTES):
            running.outermost.is_brief = True
            return
        with self._guarded(call.name):
            if not running.depth and self._writer.size <= DETAILED_BYTES:
                running.outermost.weights = self._weights(call)
                self._behaviors.update(dict.fromkeys(environment.behaviors()))
            running.inputs = self._numbers(inputs(), running)

    def leave(self, call: ModuleCall, outputs: Callable[[], Values] | None) -> None:
        running: _Running = call.state
        if running.depth and running.inputs is None:
            return
        with self._guarded(call.name):
            is_first_use = not running.depth and running.outermost.weights is None
            if is_first_use and self._writer.size <= DETAILED_BYTES:
                running.outermost.weights = self._weights(call)  # Some are made by the first call.
            values = outputs() if outputs else self.capture.read({"raised an exception": True})
            options = {} if running.outermost.is_brief else call.framework.options(call.module)
            self._record(
                running, values, name=call.name, kind=type(call.module).__name__, options=options
            )
        if not running.depth:
            self.methods.resume(call)

    def finish(self) -> None:
        with self._lock:
            if self._write_error:
                raise self._write_error
            self._writer.write(
                RunRecord(
                    packages=environment.packages(),
                    behaviors=list(self._behaviors),
                    doubts=self.doubts,
                    is_threaded=self._is_threaded,
                    further_calls=self._further_calls,
                    further_digest=self._further_digest.hexdigest(),
                )
            )

    def _begin(self) -> _Outermost:
        with self._lock:
            self._first_thread = self._first_thread or threading.get_ident()
            self._is_threaded |= self._first_thread != threading.get_ident()
            self.calls += 1
            return _Outermost(self.calls - 1)

    def _on_method(self, kind: str, result: object) -> None:
        with self._guarded(kind):
            # Methods also return timings and the like, which differ from run to run.
            values = self.capture.read(result)
            if any(value and value.array.ndim for value in values.values()) or kind.endswith(
                ".forward"
            ):
                running = _Running(
                    self._begin(), 0, {} if self._writer.size <= RECORDED_BYTES else None
                )
                self._record(running, values, name="", kind=kind, is_method=True)

    @contextlib.contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except OSError as error:
            self._write_error = error
        except Exception as error:
            self.miss(
                f"A call of {quote(name) if name else 'the model'} could not be recorded: "
                f"{type(error).__name__}: {quote(str(error))}."
            )

    def _record(self, running: _Running, outputs: Values, **fields: Any) -> None:
        outermost = running.outermost
        if running.inputs is None:
            self._further_calls += 1
            for value in outputs.values():
                if value is None:
                    self.miss("A model returned an object that cannot be read. Return tensors.")
                else:
                    digest = summarize(value.array, ACTIVATION_BUCKETS).digest
                    self._further_digest.update(f"{value.array.shape}{digest}".encode())
            return
        numbers = self._numbers(outputs, running)
        if not running.depth:
            fields.update(
                weights=outermost.weights,
                is_padded=outermost.masks.has_padding,
                is_brief=outermost.is_brief,
            )
        self._writer.write(
            CallRecord(
                outermost=outermost.number,
                depth=running.depth,
                inputs=running.inputs,
                outputs=numbers,
                **fields,
            )
        )

    def _numbers(self, values: Values, running: _Running) -> _Numbers:
        masks, known = running.outermost.masks, running.outermost.known
        masks.learn(values)
        numbers: _Numbers = dict.fromkeys(values)
        for path, value in values.items():
            if value is None:
                continue
            # One layer's output is the next one's input. A revision can miss a change in place,
            # so it is not trusted for the model's own outputs.
            key = value.revision, masks.count
            if value.revision is None or not running.depth or key not in known:
                known[key] = self._tensor(value, ACTIVATION_BUCKETS, masks.real_cells(value))
            numbers[path] = known[key]
            if value.mask is not None:
                numbers[f"{path}.mask"] = self._tensor(
                    CapturedTensor(value.mask, "bool"), WEIGHT_BUCKETS
                )
        return numbers

    def _tensor(self, value: CapturedTensor, buckets: int, real: Any = None) -> int:
        """Write a tensor's record, unless an equal one was written lately, and give its number."""
        shape, whole, mask = value.array.shape, summarize(value.array, buckets), None
        if real is not None:
            mask = hashlib.sha256(repr(real.shape).encode() + real.tobytes()).hexdigest()[:12]
        key = shape, value.dtype, whole.digest, mask
        if key not in self._recent:
            cells = None if real is None else summarize(np.where(real, value.array, 0), buckets)
            self._writer.write(
                TensorRecord(shape=shape, dtype=value.dtype, whole=whole, mask=mask, real=cells)
            )
            self._recent[key] = self._tensor_count
            self._tensor_count += 1
            if len(self._recent) > _REMEMBERED_TENSORS:
                self._recent.popitem(last=False)
        self._recent.move_to_end(key)
        return self._recent[key]

    def _weights(self, call: ModuleCall) -> int | None:
        known, table, number = self._known_weights.get(call.model, ({}, {}, None))
        modules: dict[str, dict[str, int]] = {}
        for module, name, tensor in call.framework.weights(call.model):
            revision = call.framework.revision(tensor)
            if revision is None or known.get((module, name), (None,))[0] != revision:
                if (value := self.capture.read(tensor).get("")) is None:
                    continue
                known[module, name] = revision, self._tensor(value, WEIGHT_BUCKETS)
            modules.setdefault(module, {})[name] = known[module, name][1]
        if modules != table:
            self._writer.write(WeightsRecord(modules=modules))
            number, self._weights_count = self._weights_count, self._weights_count + 1
        self._known_weights[call.model] = known, modules, number
        return number  # type: ignore[no-any-return]
