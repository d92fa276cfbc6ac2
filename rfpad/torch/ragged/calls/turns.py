"""Threads share a model freely, unless it sets attributes while it runs.

Such attributes hold one call's tensors and sizes, so the calls of that model take turns.
"""

import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from rfpad.torch.ragged.errors import Interference

_Result = TypeVar("_Result")


class _Queue:
    def __init__(self) -> None:
        self.lock, self.turns = threading.Lock(), 0


_QUEUES: weakref.WeakKeyDictionary[nn.Module, _Queue] = weakref.WeakKeyDictionary()


class Turn:
    """One call's right to set the model's attributes."""

    def __init__(self, queue: _Queue) -> None:
        self._queue, self._turns_before, self._is_taken = queue, queue.turns, False
        self._is_disturbed = False
        if queue.turns:
            self.take()
            self._is_disturbed = False

    def take(self) -> None:
        if not self._is_taken:
            self._queue.lock.acquire()
            self._is_taken, self._is_disturbed = True, self._queue.turns != self._turns_before
            self._queue.turns += 1

    def check(self) -> None:
        """Raise if this call may have read what another one has set."""
        if self._is_disturbed if self._is_taken else self._queue.turns != self._turns_before:
            raise Interference

    def end(self) -> None:
        if self._is_taken:
            self._queue.lock.release()


def take_turns(model: nn.Module, call: Callable[[Turn], _Result]) -> _Result:
    queue = _QUEUES.setdefault(model, _Queue())
    while True:
        turn = Turn(queue)
        try:
            try:
                return call(turn)
            except Exception:
                turn.check()
                raise
        except Interference:
            continue
        finally:
            turn.end()
