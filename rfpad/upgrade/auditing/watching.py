"""The hooks that bring a process's calls to the recorders. None of them may raise."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from behavior_versions.errors import quote
from rfpad import engine
from rfpad.core.hooks import Hook, hooked
from rfpad.core.source import Unreadable
from rfpad.upgrade.auditing import returnn
from rfpad.upgrade.auditing.calls import Seen, Setup, read_rfpad
from rfpad.upgrade.auditing.places import Place, current_place
from rfpad.upgrade.auditing.recorder import MaskQuestion, Recorder

_recorders: dict[Recorder, int] = {}
"""Each running audit, with the id of its process: a forked child records nothing."""
_hooks = contextlib.ExitStack()
_lock = threading.Lock()


@contextlib.contextmanager
def watching(recorder: Recorder) -> Iterator[None]:
    """Record during a block. Audits may overlap; the last one to end takes the hooks away."""
    try:
        with _lock:
            _recorders[recorder] = os.getpid()
            if len(_recorders) == 1:
                engine.observers.append(_on_rfpad)
                _hooks.callback(engine.observers.remove, _on_rfpad)
                _hooks.enter_context(hooked(_HOOKS, _on_missing))
        yield
    finally:
        with _lock:
            del _recorders[recorder]
            if not _recorders:
                _hooks.close()


def _listeners() -> list[Recorder]:
    return [recorder for recorder, process in _recorders.copy().items() if process == os.getpid()]


def _record(op: str, read: Callable[[], Seen]) -> None:
    place = Place("", 0, "")
    try:
        place, seen = current_place(), read()
        is_repeat = "torch" in sys.modules and _is_in_backward_pass()
        for recorder in _listeners():
            if not (is_repeat and recorder.knows(place, seen.setup)):
                recorder.add(place, seen)
    except Exception as error:
        failure = Unreadable(
            f"The audit could not read this call: {type(error).__name__}: {quote(str(error))}. "
            "Run the model under both behaviors, and compare its outputs."
        )
        for recorder in _listeners():
            recorder.add(place, Seen(Setup(op, failure)))


def _doubt(text: str) -> None:
    for recorder in _listeners():
        recorder.doubts[text] = None


def _is_in_backward_pass() -> bool:
    """Activation checkpointing repeats calls there, without their outer modules on the stack."""
    import rfpad_torch

    return rfpad_torch.is_recomputing()


def _is_compiling() -> bool:
    if "torch" not in sys.modules:
        return False
    import rfpad_torch

    return rfpad_torch.is_compiling()


def _on_rfpad(call: engine.Call) -> None:
    _record(call.layer.op, lambda: read_rfpad(call))


def _on_returnn(function: str, original: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if not _is_compiling():
        given = {**(original.__kwdefaults__ or {}), **kwargs} | (
            {"source": args[0]} if args else {}
        )
        _record(
            returnn.op_of(function, given), lambda: returnn.read_returnn(function, given, result)
        )
    return result


def _on_mask_question(original: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    answer = original(*args, **kwargs)
    # Two frames up, past the hooked function, is the one that asks.
    if not _is_compiling() and sys._getframe(2).f_globals.get("__name__") != returnn.MODULE:
        try:
            off_up_to = kwargs.get("default_false_for_behavior_version_up_to")
            question = MaskQuestion(kwargs.get("func_name"), off_up_to, returnn.current_origin())
            for recorder in _listeners():
                recorder.questions[question] = None
        except Exception:
            _on_missing("rf.use_mask_default")
    return answer


def _on_graph(tool: str, original: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    # torch also comes here to switch its compiler off, with no callback.
    if tool != "torch.compile" or any(args):
        _doubt(
            f"Code ran under {tool}, where the audit sees no calls. Audit the model without it"
            + (", as with TORCHDYNAMO_DISABLE=1." if tool == "torch.compile" else ".")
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
    "returnn.frontend.dims": {"use_mask_default": _on_mask_question},
    "torch._dynamo.eval_frame": {
        "_callback_from_stance": functools.partial(_on_graph, "torch.compile")
    },
    "torch.export": {"export": functools.partial(_on_graph, "torch.export")},
    "torch.jit._trace": {"trace": functools.partial(_on_graph, "torch.jit.trace")},
}
