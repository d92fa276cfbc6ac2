"""Running a script's `atexit` handlers when it ends, while rfpad still watches it."""

import atexit
import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

from rfpad.core.stack import package_of

_STILL_NEEDED = sys.stdlib_module_names | {"rfpad", "torch", "tensorflow", "keras", "returnn"}
"""Their handlers run no model, and take down what the report needs. They wait for Python's exit."""


class ExitHandlers:
    """Collects the handlers that are registered from now on."""

    def __init__(self) -> None:
        self._register, self._unregister = atexit.register, atexit.unregister
        self._calls: list[tuple[Callable[..., object], Callable[[], object]]] = []
        vars(atexit).update(register=self._add, unregister=self._remove)

    def stop_collecting(self) -> None:
        vars(atexit).update(register=self._register, unregister=self._unregister)

    def run(self) -> None:
        """Run them as Python does: the newest first, and an error in one is only printed."""
        while self._calls:
            function, call = self._calls.pop()
            self._unregister(function)
            try:
                call()
            except (Exception, SystemExit):
                print(f"Exception ignored in atexit callback: {function!r}", file=sys.stderr)
                traceback.print_exc()

    def _add(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        self._register(function, *args, **kwargs)  # A forked child ends with Python's own exit.
        if package_of(sys._getframe(1)) not in _STILL_NEEDED:
            self._calls.append((function, functools.partial(function, *args, **kwargs)))
        return function

    def _remove(self, function: Callable[..., object], /) -> None:
        self._unregister(function)
        self._calls = [each for each in self._calls if each[0] != function]
