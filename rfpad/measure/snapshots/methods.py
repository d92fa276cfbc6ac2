"""Catching what a model's method returns when the program calls it directly.

`model.forward(x)` and `model.generate(x)` are no calls of a module, so the capture first hears of
them when they call a submodule. What they compute after the last one would go unseen. Python's
profiling hook tells when the method's frame returns, and it is off while a module runs.
"""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from rfpad.core.stack import frames_from, module_of
from rfpad.measure.capture import ModuleCall

_PROFILED = (
    "The program calls a model's method, such as `forward`, under a profiler, so that the method's "
    "result cannot be seen. Run without the profiler."
)


class MethodWatcher:
    def __init__(
        self, on_return: Callable[[str, object], None], miss: Callable[[str], None]
    ) -> None:
        self._on_return, self._miss = on_return, miss
        self._thread = threading.local()
        self._is_stopped = False

    def pause(self) -> None:
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
        vars(self._thread).clear()

    def stop(self) -> None:
        self._is_stopped = True
        self.pause()

    def resume(self, call: ModuleCall) -> None:
        """Watch the outermost method of a module that is on the stack after this call."""
        found = None
        for frame in frames_from(sys._getframe()):
            code, package = frame.f_code, module_of(frame)
            is_method = code.co_argcount and code.co_varnames[0] == "self"
            # Keras's `predict` and `fit` only hand on what the model's calls return.
            if is_method and not package.startswith(("rfpad.measure.", "keras.")):
                owner = frame.f_locals.get("self")
                if call.framework.is_module(owner) and code.co_name != "__call__":
                    found = frame, f"{type(owner).__name__}.{code.co_name}"
        if found is None or self._is_stopped:
            return
        if sys.getprofile() is not None:
            self._miss(_PROFILED)
            return
        self._thread.frame, self._thread.kind = found
        sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and frame is self._thread.frame:
            kind = self._thread.kind
            self.pause()
            if not self._is_stopped:
                self._on_return(kind, result)
