"""Handling SIGTERM in Python without losing it. A pool would wait forever for such a worker."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

_NUDGES, _SECONDS_BETWEEN_NUDGES = 30, 0.1


def handle(handler: Callable[[int, Any], object]) -> None:
    signal.signal(signal.SIGTERM, handler)
    if sys.platform == "win32":
        return
    if signal.getsignal(signal.SIGURG) is signal.SIG_DFL:
        signal.signal(signal.SIGURG, lambda *_: None)  # so that a nudge interrupts a wait
    thread = threading.local()

    def block() -> None:
        thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def restore() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, thread.mask)

    # The child of a fork forgets the signals that have come before Python's code runs again.
    os.register_at_fork(before=block, after_in_parent=restore, after_in_child=restore)


def terminate_worker(original: FunctionType, worker: Any) -> None:
    """A signal that comes just as a worker starts to wait for a lock does not end that wait."""
    from multiprocessing.connection import wait

    original(worker)
    for _ in range(_NUDGES):
        if sys.platform == "win32" or wait([worker.sentinel], _SECONDS_BETWEEN_NUDGES):
            return
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker.pid, signal.SIGURG)
