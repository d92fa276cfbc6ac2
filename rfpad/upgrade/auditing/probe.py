"""The hooks in each process of an audited run. They send its calls and reads, and never raise."""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable
from types import FrameType, FunctionType
from typing import Any

from behavior_versions import Behavior, ConfigError, settings
from behavior_versions.errors import quote
from behavior_versions.reads import watch_reads
from rfpad import engine
from rfpad.core.hooks import Hook, hooked, is_compiling
from rfpad.core.source import Unreadable
from rfpad.core.stack import Line
from rfpad.histories.returnn.runtime import ReturnnRun, running_under
from rfpad.histories.returnn.state import current_configuration
from rfpad.runs import Process
from rfpad.settings import SETTING
from rfpad.upgrade.auditing import returnn_calls as returnn
from rfpad.upgrade.auditing.call_sites import CallSite, current_call_site
from rfpad.upgrade.auditing.calls import CallSetup, ObservedCall, read_rfpad, with_own_pins
from rfpad.upgrade.auditing.flag_verdicts import changed_flags
from rfpad.upgrade.auditing.reads import Reader, built_before, flags_that_keep_plan, reader_of
from rfpad.upgrade.auditing.recorder import CallRecorder
from rfpad.upgrade.auditing.transport import Packer, Reference
from rfpad.upgrade.auditing.upgrade import Upgrade

MAX_BEHAVIORS = 32
"""How many different behaviors are followed for one line that reads a flag."""

_TOO_MANY_BEHAVIORS = (
    f"One line read the flags of more than {MAX_BEHAVIORS} behaviors, and the audit did not follow "
    "the rest. Audit one of them at a time."
)
_GRAPH_TOOLS = {
    "torch.compile": ("torch._dynamo.eval_frame", "_callback_from_stance"),
    "torch.export": ("torch.export", "export"),
    "torch.jit.trace": ("torch.jit._trace", "trace"),
}


def install(process: Process, ends: list[str | None]) -> None:
    """Start recording in a process. `findings.gather` reads what is sent."""
    probe, undo = _Probe(process, Upgrade(*ends)), process.undo
    probe.note_what_returnn_has_built()
    hooks: dict[str, dict[str, Hook]] = {
        module: {name: functools.partial(probe.on_graph, tool)}
        for tool, (module, name) in _GRAPH_TOOLS.items()
    }
    hooks[returnn.MODULE] = {
        name: functools.partial(probe.on_returnn, name) for name in returnn.FUNCTIONS
    }
    engine.observers.append(probe.on_call)
    undo.callback(engine.observers.remove, probe.on_call)
    undo.enter_context(probe.packer.announcing_registries())
    undo.enter_context(hooked(hooks, probe.on_missing))
    undo.enter_context(watch_reads(probe.on_read))
    process.at_end(undo.enter_context(running_under(on_news=probe.on_returnn_news)).finish)
    process.at_end(probe.finish)
    process.after_fork(probe.start_counting)


def _without_autograph(hook: Any) -> Any:
    vars(hook)["autograph_info__"] = None  # tf.function then runs it as it is, without rewriting
    return hook


class _Probe:
    """The hooks outlive the process's `end`, so that they see a `__del__` as Python shuts down.

    For that to run as usual, nothing here may keep a toolkit's class, and so its module, alive.
    """

    def __init__(self, process: Process, upgrade: Upgrade) -> None:
        self.packer = Packer(process)
        self._process, self._upgrade = process, upgrade
        self._sent: set[tuple[str, Hashable]] = set()
        self._reads: dict[tuple[str, Line], set[Reference]] = {}
        self._harmless_flags = functools.lru_cache(1024)(self._find_harmless_flags)
        self.start_counting()

    def start_counting(self) -> None:
        self._calls = CallRecorder(self._upgrade, self.packer.send_record)

    def finish(self) -> None:
        self._calls.finish()
        if self._process.is_main:
            for setting in (SETTING, *settings()):
                with contextlib.suppress(ConfigError):  # such as a retired version
                    self._process.send("chosen", self.packer.reference(setting.current()))

    def note_what_returnn_has_built(self) -> None:
        if "returnn.util.basic" in sys.modules:
            with contextlib.suppress(ConfigError):  # then the upgrade is another toolkit's
                ends = self._upgrade.ends(returnn.active_behavior_of(current_configuration()))
                self._process.send("built before", built_before(changed_flags(*ends)))

    def on_read(self, behavior: Behavior, flag: str, frame: FrameType) -> None:
        if (reader := reader_of(behavior, frame)) is None:
            return
        if reader.layer is not None and flag in self._harmless_flags(behavior, reader):
            flag = ""  # The behavior is in use, though no flag of it matters here.
        # The lines are those of the program's source, so their number has a bound.
        known = self._reads.setdefault((flag, reader.line), set())
        if (reference := self.packer.reference(behavior)) not in known:
            if len(known) < MAX_BEHAVIORS:
                known.add(reference)
                self._process.send("read", [reference, flag, reader.line])
            else:
                self._send_once("doubt", _TOO_MANY_BEHAVIORS)

    @_without_autograph
    def on_call(self, call: engine.Call) -> None:
        self._record(call.layer.op, lambda: read_rfpad(call))

    def on_returnn(self, name: str, original: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not is_compiling():
            given = {**(original.__kwdefaults__ or {}), **kwargs}
            given |= {"source": args[0]} if args else {}
            op = returnn.op_of(name, given)
            self._record(op, lambda: returnn.read_returnn(name, given, result))
        return result

    def on_returnn_news(self, run: ReturnnRun) -> None:
        found: dict[str, Any] = {"check": run.checks, "use": run.uses, "unwatched": run.unwatched}
        for kind, entries in found.items():
            for entry in tuple(entries):
                self._send_once(f"returnn {kind}", entry)
        if self._process.is_main and run.configuration:
            self._process.send("returnn configuration", run.configuration)

    def on_graph(self, tool: str, original: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        # torch also comes here to switch its compiler off, with no callback.
        if tool != "torch.compile" or any(args):
            how = ", for example with TORCHDYNAMO_DISABLE=1" if tool == "torch.compile" else ""
            self._send_once(
                "doubt",
                f"Code ran under {tool}, which the audit cannot watch. Audit the model without "
                f"it{how}.",
            )
        return original(*args, **kwargs)

    def on_missing(self, name: str) -> None:
        self._send_once(
            "doubt",
            f"The audit could not watch {name} in the installed release, so it may have missed "
            "calls. Run the model under both behaviors, and compare its outputs.",
        )

    @_without_autograph
    def _record(self, op: str, read: Callable[[], ObservedCall]) -> None:
        site = CallSite("", 0, "")
        try:
            site, observed = current_call_site(), read()
            is_repeat = "torch" in sys.modules and _is_in_backward_pass()
            if not (is_repeat and self._calls.knows(site, observed.setup)):
                self._calls.add(site, observed)
        except Exception as error:
            reason = (
                f"The audit could not read this call: {type(error).__name__}: {quote(str(error))}. "
                "Run the model under both behaviors, and compare its outputs."
            )
            try:
                self._calls.add(site, ObservedCall(CallSetup(op, Unreadable(reason))))
            except Exception:  # Python cannot pickle while it shuts down
                self._send_once("doubt", f"{site.file}:{site.line}: {reason}")

    def _find_harmless_flags(self, behavior: Behavior, reader: Reader) -> set[str]:
        try:
            return flags_that_keep_plan(reader, *self._upgrade.ends(with_own_pins(behavior)))
        except Exception:  # The other behavior may refuse the layer.
            return set()

    def _send_once(self, topic: str, data: Hashable) -> None:
        if (topic, data) not in self._sent:
            self._sent.add((topic, data))
            self._process.send(topic, data)


def _is_in_backward_pass() -> bool:
    """Activation checkpointing repeats calls there, without their outer modules on the stack."""
    from rfpad_torch.modes import is_recomputing

    return is_recomputing()
