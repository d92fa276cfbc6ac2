"""The hooks that pass a process's calls and reads to the recorders. They must never raise."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any

from behavior_versions import Behavior, ConfigError
from behavior_versions.errors import quote
from behavior_versions.reads import watch_reads
from rfpad import engine
from rfpad.core.hooks import Hook, hooked, is_compiling
from rfpad.core.source import Unreadable
from rfpad.core.stack import line_of
from rfpad.histories.returnn.runtime import running_under
from rfpad.histories.returnn.state import current_configuration
from rfpad.upgrade.auditing import returnn_calls as returnn
from rfpad.upgrade.auditing.call_sites import CallSite, current_call_site
from rfpad.upgrade.auditing.calls import CallSetup, ObservedCall, read_rfpad
from rfpad.upgrade.auditing.children import ChildProcess, watch_children
from rfpad.upgrade.auditing.flag_verdicts import changed_flags
from rfpad.upgrade.auditing.reads import built_before, is_for_a_plan
from rfpad.upgrade.auditing.recorder import AuditRecorder

_recorders: dict[AuditRecorder, int] = {}
"""Each running audit, with its process id. A forked child inherits this, and records nothing."""
_hooks = contextlib.ExitStack()
_lock = threading.Lock()


@contextlib.contextmanager
def watching(recorder: AuditRecorder) -> Iterator[None]:
    """LayerRecord during a block. Audits may overlap; the last one to end takes the hooks away."""
    _note_what_returnn_has_built(recorder)
    try:
        with _lock:
            _recorders[recorder] = os.getpid()
            if len(_recorders) == 1:
                engine.observers.append(_on_rfpad)
                _hooks.callback(engine.observers.remove, _on_rfpad)
                _hooks.enter_context(hooked(_HOOKS, _on_missing))
                _hooks.enter_context(watch_reads(_on_read))
                _hooks.enter_context(watch_children(_on_child))
        with running_under() as recorder.returnn:
            yield
    finally:
        with _lock:
            del _recorders[recorder]
            if not _recorders:
                _hooks.close()


def _note_what_returnn_has_built(recorder: AuditRecorder) -> None:
    if "returnn.util.basic" in sys.modules:
        with contextlib.suppress(ConfigError):  # then the upgrade is another toolkit's
            ends = recorder.upgrade.ends(returnn.active_behavior_of(current_configuration()))
            recorder.built_before = built_before(changed_flags(*ends))


def _own_recorders() -> list[AuditRecorder]:
    return [recorder for recorder, process in _recorders.copy().items() if process == os.getpid()]


def _notify_parent_process() -> None:
    """In a forked child, tell the parent's audits that they have missed something."""
    for recorder, process in _recorders.copy().items():
        if process != os.getpid():
            recorder.add_call_in_fork()


def _on_read(behavior: Behavior, flag: str, frame: FrameType) -> None:
    if not is_for_a_plan(behavior, frame):
        _notify_parent_process()
        for recorder in _own_recorders():
            recorder.add_read(behavior, flag, line_of(frame))


def _on_child(child: ChildProcess) -> None:
    if child.kind != "fork":
        _notify_parent_process()
    for recorder in _own_recorders():
        recorder.add_child(child)


def _record(op: str, read: Callable[[], ObservedCall]) -> None:
    _notify_parent_process()
    site = CallSite("", 0, "")
    try:
        site, observed = current_call_site(), read()
        is_repeat = "torch" in sys.modules and _is_in_backward_pass()
        for recorder in _own_recorders():
            if not (is_repeat and recorder.knows(site, observed.setup)):
                recorder.add(site, observed)
    except Exception as error:
        failure = Unreadable(
            f"The audit could not read this call: {type(error).__name__}: {quote(str(error))}. "
            "Run the model under both behaviors, and compare its outputs."
        )
        for recorder in _own_recorders():
            recorder.add(site, ObservedCall(CallSetup(op, failure)))


def _doubt(text: str) -> None:
    _notify_parent_process()
    for recorder in _own_recorders():
        recorder.doubts[text] = None


def _is_in_backward_pass() -> bool:
    """Activation checkpointing repeats calls there, without their outer modules on the stack."""
    import rfpad_torch

    return rfpad_torch.is_recomputing()


def _on_rfpad(call: engine.Call) -> None:
    _record(call.layer.op, lambda: read_rfpad(call))


def _on_returnn(function: str, original: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if not is_compiling():
        given = {**(original.__kwdefaults__ or {}), **kwargs} | (
            {"source": args[0]} if args else {}
        )
        _record(
            returnn.op_of(function, given), lambda: returnn.read_returnn(function, given, result)
        )
    return result


def _on_graph(tool: str, original: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    # torch also comes here to switch its compiler off, with no callback.
    if tool != "torch.compile" or any(args):
        _doubt(
            f"Code ran under {tool}, which the audit cannot watch. Audit the model without it"
            + (", for example with TORCHDYNAMO_DISABLE=1." if tool == "torch.compile" else ".")
        )
    return original(*args, **kwargs)


def _on_missing(name: str) -> None:
    _doubt(
        f"The audit could not watch {name} in the installed release, so it may have missed calls. "
        "Run the model under both behaviors, and compare its outputs."
    )


for _hook in (_on_rfpad, _record):  # tf.function then runs them as they are, without rewriting
    vars(_hook)["autograph_info__"] = None

_HOOKS: dict[str, dict[str, Hook]] = {
    returnn.MODULE: {
        function: functools.partial(_on_returnn, function) for function in returnn.FUNCTIONS
    },
    "torch._dynamo.eval_frame": {
        "_callback_from_stance": functools.partial(_on_graph, "torch.compile")
    },
    "torch.export": {"export": functools.partial(_on_graph, "torch.export")},
    "torch.jit._trace": {"trace": functools.partial(_on_graph, "torch.jit.trace")},
}
