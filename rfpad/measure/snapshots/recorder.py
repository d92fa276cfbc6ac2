"""The probe that turns the calls of one process into the records of a snapshot."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from behavior_versions.errors import quote
from rfpad.measure.capture import Capture, ModuleCall
from rfpad.measure.frameworks.base import Framework
from rfpad.measure.snapshots import environment, methods
from rfpad.measure.snapshots.encoding import Numbers
from rfpad.measure.snapshots.files.accesses import watching_files
from rfpad.measure.snapshots.padding import PaddingMasks
from rfpad.measure.snapshots.summary import ACTIVATION_BUCKETS
from rfpad.measure.snapshots.weights import WeightRecorder
from rfpad.measure.snapshots.writer import RecordWriter
from rfpad.measure.values import Values, read_values
from rfpad.runs import Process

PROBE = f"{__name__}:install"
DETAILED_BYTES = 12 * 2**20
"""Past this size of the records, only outermost calls are kept."""
RECORDED_BYTES = 48 * 2**20
"""Past this size, the outputs of outermost calls only go into one digest."""

RECORDERS: list["Recorder"] = []
"""Those that are running in this process. A snapshot may be taken inside another."""

_MOST_DOUBTS = 20
_MOST_INNER_VALUES = 1000


@dataclass
class _Outermost:
    """What the calls inside one outermost call share."""

    number: int
    writer: RecordWriter
    method: int | None = None
    masks: PaddingMasks = field(default_factory=PaddingMasks)
    known: dict[object, int] = field(default_factory=dict)
    """The number of each tensor that was already written, by its revision."""
    weights: int | None = None
    is_brief: bool = False
    random_position: object = None


@dataclass
class _Running:
    outermost: _Outermost
    depth: int
    framework: Framework
    inputs: Numbers | None = None
    """None for a call that is not recorded."""


def install(process: Process, _: object) -> None:
    recorder = Recorder(process)
    RECORDERS.append(recorder)
    process.undo.callback(RECORDERS.remove, recorder)
    process.undo.enter_context(watching_files(process))
    of_methods = process.undo.enter_context(contextlib.ExitStack())
    of_methods.enter_context(methods.watching_methods(recorder))
    recorder.capture.on_framework, recorder.capture.aside = methods.start, methods.paused
    process.undo.enter_context(recorder.capture.running())
    process.after_fork(recorder.start_again)
    process.at_end(recorder.finish)
    process.at_end(of_methods.close)


class Recorder:
    """The capture's listener. It never raises into the program: a failure becomes a doubt."""

    def __init__(self, process: Process) -> None:
        self.capture, self._process = Capture(self), process
        self._reset()

    def _reset(self) -> None:
        self._writer = RecordWriter(self._process.folder / f"{self._process.name}.records")
        self._weights = WeightRecorder(self.capture, self._writer)
        self._lock = threading.RLock()
        self._doubts: set[str] = set()
        self._behaviors: dict[str, None] = {}
        self._threads: set[int] = set()
        self._numbered = self._calls = self._kept = 0

    def start_again(self) -> None:
        """The child of a fork has records of its own."""
        self._reset()
        self.capture.forget_calls()
        methods.forget_calls()

    @property
    def frameworks(self) -> list[Framework]:
        return self.capture.frameworks

    def miss(self, reason: str) -> None:
        if reason not in self._doubts and len(self._doubts) < _MOST_DOUBTS:
            self._doubts.add(reason)
            self._process.send("doubt", reason)

    def enter(self, call: ModuleCall, inputs: Callable[[], Values]) -> None:
        if call.parent is None:
            call.state = running = _Running(self._begin(methods.pause()), 0, call.framework)
        else:
            outer = call.parent.state
            call.state = running = _Running(outer.outermost, outer.depth + 1, call.framework)
        with self._guarded(call.name):
            is_detailed = self._writer.size <= DETAILED_BYTES
            if not running.depth:
                running.outermost.weights = self._weights.of_call(call, is_listed=is_detailed)
                running.outermost.random_position = call.framework.random_position()
                self._behaviors.update(dict.fromkeys(environment.behaviors()))
            if is_detailed or (not running.depth and self._writer.size <= RECORDED_BYTES):
                running.inputs = self._inner_numbers(inputs(), running)
            else:
                running.outermost.is_brief = True

    def leave(self, call: ModuleCall, outputs: Callable[[], Values] | None) -> None:
        running: _Running = call.state
        if running.outermost.writer is not self._writer or (
            running.depth and running.inputs is None
        ):
            return
        with self._guarded(call.name):
            is_detailed = self._writer.size <= DETAILED_BYTES
            if not running.depth and running.outermost.weights is None and is_detailed:
                # Some weights are made by the first call.
                running.outermost.weights = self._weights.of_call(call, is_listed=True)
            values = outputs() if outputs else self.capture.read({"raised an exception": True})
            options = {} if running.outermost.is_brief else call.framework.options(call.module)
            kind = type(call.module).__name__
            fields: dict[str, Any] = {"name": call.name, "kind": kind, "options": options}
            if behavior := environment.behavior_of(call.module):
                fields["behavior"] = behavior
            if not running.depth:
                fields["may_draw"] = (
                    running.outermost.random_position != call.framework.random_position()
                )
            self._record(running, values, **fields)
        if not running.depth:
            methods.resume()

    def method_returned(self, call: methods.MethodCall, result: object) -> None:
        with self._guarded(call.kind):
            has_steps = self in call.numbers
            if not has_steps and not call.is_use_of_model():
                return
            if not (values := self.capture.read(result)) and not has_steps:
                return
            model, name = self.capture.place_of(call.framework, call.module)
            self._weights.follow(call.framework, model)
            number = call.numbers[self] if has_steps else self._begin(None).number
            running = _Running(_Outermost(number, self._writer), 0, call.framework)
            if self._writer.size <= RECORDED_BYTES:
                given = self.capture.read(call.arguments, is_shallow=True)
                running.inputs = self._inner_numbers(given, running)
            options = call.framework.options(call.module)
            self._record(
                running, values, name=name, kind=call.kind, options=options, is_method=True
            )

    def keep(self, name: str, value: object) -> None:
        with methods.paused(), self._guarded(name):
            values = read_values(value, self.frameworks, is_strict=True)
            values = values or self.capture.read(f"an empty {type(value).__name__}")
            self._kept += 1
            if numbers := self._writer.results(values, is_sorted=True):
                self._writer.write("kept", name=name, values=numbers)

    def finish(self) -> None:
        with self._guarded(""):
            self._weights.finish()
            self._writer.flush()
        if self._writer.size or self._process.is_main:
            self._process.send(
                "recorded",
                {
                    "packages": environment.packages(),
                    "behaviors": list(self._behaviors),
                    "random": environment.random_states(self.frameworks),
                    "threads": len(self._threads),
                    "calls": self._calls,
                    "kept": self._kept,
                    "further_calls": self._writer.further_calls,
                    "further_digest": self._writer.further_digest.hexdigest(),
                },
            )

    def _begin(self, method: methods.MethodCall | None) -> _Outermost:
        with self._lock:
            self._threads.add(threading.get_ident())
            if method is None:
                self._calls += 1
            elif self not in method.numbers:
                method.numbers[self] = self._begin(None).number
            self._numbered += 1
            caller = method.numbers[self] if method else None
            return _Outermost(self._numbered - 1, self._writer, caller)

    @contextlib.contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except Exception as error:
            self.miss(
                f"{quote(name) if name else 'The model'} could not be recorded: "
                f"{type(error).__name__}: {quote(str(error))}."
            )

    def _record(self, running: _Running, outputs: Values, **fields: Any) -> None:
        outermost, writer = running.outermost, self._writer
        if running.depth:
            numbers = self._inner_numbers(outputs, running)
        elif running.inputs is None or not writer.has_room_for(outputs):
            writer.further_calls += 1
            writer.add_to_digest(outputs)
            if None in outputs.values():
                self.miss("A model returned an object that cannot be read. Return tensors.")
            return
        else:
            outermost.masks.learn(outputs)
            numbers = {}
            for path, value in outputs.items():
                numbers[path] = value and writer.tensor(
                    value,
                    ACTIVATION_BUCKETS,
                    outermost.masks.by_argument(value),
                    is_result=True,
                    is_sorted=True,
                )
                numbers |= writer.mask_beside(path, value)
            fields.update(
                weights=outermost.weights,
                is_brief=outermost.is_brief,
                method=outermost.method,
                framework=running.framework.packages[0],
            )
        writer.write(
            "call",
            outermost=outermost.number,
            depth=running.depth,
            inputs=running.inputs,
            outputs=numbers,
            **fields,
        )

    def _inner_numbers(self, values: Values, running: _Running) -> Numbers:
        """Write tensors that only help to locate a change."""
        masks, known = running.outermost.masks, running.outermost.known
        masks.learn(values, of_any_name=not running.depth)
        numbers: Numbers = {}
        for path, value in list(values.items())[:_MOST_INNER_VALUES]:
            if value is None:
                numbers[path] = None
                continue
            # One layer's output is the next one's input.
            key = value.revision, masks.count
            if value.revision is None or key not in known:
                known[key] = self._writer.tensor(
                    value,
                    ACTIVATION_BUCKETS,
                    masks.together(value),
                    is_sorted=not running.depth,
                    is_channels_last=running.framework.is_channels_last,
                )
            numbers[path] = known[key]
            numbers |= self._writer.mask_beside(path, value)
        return numbers
