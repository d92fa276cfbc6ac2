"""Switches what watches the torch functions and the modules of this thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from rfpad.torch.ragged.modes import OwnMode
from rfpad.torch.ragged.values.batch import THREAD
from rfpad_torch import internals


def _swap_modes(new: OwnMode | None) -> OwnMode | None:
    """Replace rfpad's own mode, and leave the user's modes as they are."""
    depth = internals.count_function_modes()
    modes = [internals.pop_function_mode() for _ in range(depth)]
    old = next((mode for mode in modes if isinstance(mode, OwnMode)), None)
    for mode in [*(other for other in reversed(modes) if other is not old), new]:
        if mode is not None:
            internals.push_function_mode(mode)
    return old


@contextlib.contextmanager
def watched_by(mode: OwnMode | None, **state: Any) -> Iterator[None]:
    """Run under this mode, with these fields of `THREAD`. rfpad's own work runs under none."""
    before = {name: getattr(THREAD, name) for name in state}
    outer = _swap_modes(mode)
    vars(THREAD).update(state)
    try:
        yield
    finally:
        vars(THREAD).update(before)
        _swap_modes(outer)


Interceptor = Callable[[nn.Module, Any, Callable[[], Any]], Any]
"""Gets a module that is being called, its arguments, and a function that makes the call."""


class _Interception(threading.local):
    interceptor: Interceptor | None = None


INTERCEPTION = _Interception()


@contextlib.contextmanager
def intercepting_modules(interceptor: Interceptor | None) -> Iterator[None]:
    """While rfpad's patches are installed, send each outermost call of a module here."""
    before, INTERCEPTION.interceptor = INTERCEPTION.interceptor, interceptor
    try:
        yield
    finally:
        INTERCEPTION.interceptor = before
