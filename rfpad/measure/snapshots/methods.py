"""Noticing when a program calls a model's method, such as `forward`, `loss` or `generate`.

Such a call passes no hook of a framework. Python's profiling hook sees it begin and return, with no
change to the model's class. The hook is off while a module runs or a library is imported.
"""

import contextlib
import functools
import inspect
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FrameType
from typing import Any, Protocol

from rfpad.core.stack import frames_from, module_of, package_of
from rfpad.measure.frameworks.base import Framework, wrap_method
from rfpad.runs.events import listening

_PROFILED = (
    "The program runs under a profiler, so the results of a model's methods cannot be seen. Run it "
    "without the profiler."
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass(eq=False)
class MethodCall:
    """The outermost running method of a module."""

    frame: FrameType
    framework: Framework
    module: Any
    arguments: dict[str, Any]
    numbers: dict[object, int] = field(default_factory=dict)
    """The number that each listener has given it, once it has called a module."""

    @property
    def kind(self) -> str:
        return f"{type(self.module).__name__}.{self.frame.f_code.co_name}"

    def is_use_of_model(self) -> bool:
        """Whether a method that called no module was asked for a result, and not for upkeep."""
        is_public = not self.frame.f_code.co_name.startswith("_")
        if is_public and any(hasattr(value, "shape") for value in self.arguments.values()):
            return True
        caller = self.frame.f_back.f_code.co_filename if self.frame.f_back else ""
        return not _is_library(caller) and package_of(self.frame) not in self.framework.packages


class MethodListener(Protocol):
    @property
    def frameworks(self) -> list[Framework]: ...

    def method_returned(self, call: MethodCall, result: object) -> None: ...

    def miss(self, reason: str) -> None: ...


class _Thread(threading.local):
    call: MethodCall | None = None
    pauses = 0


_thread = _Thread()
_listeners: list[MethodListener] = []


@contextlib.contextmanager
def watching_methods(listener: MethodListener) -> Iterator[None]:
    """Tell a listener of methods, in this thread and in new ones, from its first `start` on."""
    _listeners.append(listener)
    try:
        with contextlib.ExitStack() as undo:
            loader = next(kind for kind in SourceFileLoader.__mro__ if "exec_module" in vars(kind))
            wrap_method(undo, loader, "exec_module", _on_import)
            undo.enter_context(listening({"sys.setprofile": _on_new_profiler}))
            yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            _thread.call = None
            if threading.getprofile() is _on_event:
                threading.setprofile(None)
            _stop()


def start() -> None:
    """Begin to watch. Until a framework is imported, that would only slow the program down."""
    if threading.getprofile() is None:
        threading.setprofile(_on_event)
    _resume()


def pause() -> MethodCall | None:
    """Stop for the length of a module's call, and return the method that makes the call."""
    if not _thread.pauses and sys.getprofile() is None and _thread.call is None:
        _find_running_method()
    _thread.pauses += 1
    _stop()
    return _thread.call


def resume() -> None:
    _thread.pauses = max(_thread.pauses - 1, 0)
    _resume()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Spare rfpad's own work the cost of the hook."""
    pause()
    try:
        yield
    finally:
        resume()


def forget_calls() -> None:
    """In the child of a fork, the calls that were running belong to the parent."""
    _thread.call, _thread.pauses = None, 0
    _resume()


def _find_running_method() -> None:
    """A thread that is older than the watching has had no hook so far."""
    if threading.current_thread() is not threading.main_thread():
        for frame in reversed(list(frames_from(sys._getframe(1)))):
            _on_event(frame, "call", None)


def _on_new_profiler() -> None:
    if module_of(sys._getframe(2)) not in (__name__, "threading"):
        _doubt_profiler()


def _doubt_profiler() -> None:
    for listener in _listeners:
        if listener.frameworks:
            listener.miss(_PROFILED)


def _stop() -> None:
    if sys.getprofile() is _on_event:
        sys.setprofile(None)


def _resume() -> None:
    if _thread.pauses or not any(listener.frameworks for listener in _listeners):
        return
    if sys.getprofile() in (None, _on_event):
        sys.setprofile(_on_event)
    else:
        _doubt_profiler()


def _on_import(original: Any, loader: Any, module: Any) -> None:
    """Under the hook, importing a large library would take twice as long."""
    with paused() if _is_library(getattr(loader, "path", "")) else contextlib.nullcontext():
        original(loader, module)


def _is_library(file: str) -> bool:
    folders = (entry for entry in sys.path if isinstance(entry, str) and entry)
    return file.startswith(_STANDARD_LIBRARY) or any(
        file.startswith(folder + os.sep) and _holds_packages(folder) for folder in folders
    )


@functools.cache
def _holds_packages(folder: str) -> bool:
    """Whether an installer has put packages there, as it does in `site-packages`."""
    return any(Path(folder).glob("*.dist-info"))


def _on_event(frame: FrameType, event: str, result: Any) -> None:
    # This runs for every call of the program, so the common cases leave at once.
    if event == "call":
        code = frame.f_code
        if (
            code.co_argcount
            and code.co_varnames[0] == "self"
            and (code.co_name[:2] != "__" or code.co_name == "__call__")
            and _thread.call is None
        ):
            _on_method(frame)
    elif event == "return" and (call := _thread.call) is not None and call.frame is frame:
        _thread.call = None
        for listener in tuple(_listeners):
            listener.method_returned(call, result)


def _on_method(frame: FrameType) -> None:
    if not _listeners:  # The block has ended, and this thread has outlived it.
        sys.setprofile(None)
        return
    variables = frame.f_locals
    owner, name = variables.get("self"), frame.f_code.co_name
    for framework in _listeners[-1].frameworks:
        if framework.is_module(owner):
            member = inspect.getattr_static(type(owner), name, None)
            is_plumbing = name[0] == "_" and package_of(frame) in (*framework.packages, "rfpad")
            is_method = member is not None and not isinstance(member, property)
            if is_method and not is_plumbing and not framework.is_aside():
                _thread.call = MethodCall(frame, framework, owner, _arguments(frame, variables))
            return


def _arguments(frame: FrameType, variables: dict[str, Any]) -> dict[str, Any]:
    names, rest, keywords = inspect.getargs(frame.f_code)
    given = {name: variables.get(name) for name in names[1:]}
    extra, named = variables.get(rest or ""), variables.get(keywords or "")
    given |= (
        {str(index): value for index, value in enumerate(extra)} if type(extra) is tuple else {}
    )
    return given | (named if type(named) is dict else {})
