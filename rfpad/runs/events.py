"""Listening to Python's audit events and to forks. Python cannot remove either kind of hook."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

FORKED = "rfpad.forked"
"""An event with no arguments, in the child of a fork."""

_listeners: dict[str, tuple[Callable[..., object], ...]] = {}


@contextlib.contextmanager
def listening(listeners: Mapping[str, Callable[..., object]]) -> Iterator[None]:
    """Call each listener with the arguments of its event, in whichever thread raises that."""
    _install()
    for event, listener in listeners.items():
        _listeners[event] = (*_listeners.get(event, ()), listener)
    try:
        yield
    finally:
        for event, listener in listeners.items():
            _listeners[event] = tuple(other for other in _listeners[event] if other is not listener)


@functools.cache
def _install() -> None:
    sys.addaudithook(_dispatch)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _dispatch(FORKED, ()))


def _dispatch(event: str, args: tuple[Any, ...], listeners: Any = _listeners) -> None:
    # A default argument still exists when Python clears the module's globals at exit.
    if event in listeners:
        for listener in listeners[event]:
            listener(*args)
