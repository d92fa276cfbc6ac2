"""Noticing which flags a program reads.

A flag is a plain attribute, so reading it costs nothing extra. While someone watches, and in
registries whose setting has `warn_unset`, a property on the class stands in front of it.
A class's `__dict__` entry cannot be replaced, so `__getattribute__` watches that way to the flags.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from behavior_versions.registry import Behavior, on_new_registry, registries

__all__ = ["Reads", "Watcher", "watch_reads"]

Watcher = Callable[[Behavior, str, FrameType], None]
"""Gets the behavior, the name of the flag or `"version"`, and the frame that reads it."""

OWN_WATCHER = "_own_watcher"
"""The key, in a behavior's `__dict__`, of a watcher of that one object."""

_GO_BETWEENS = ("dataclasses", "torch")
"""Packages that read a flag only on behalf of their caller."""
_REVEALING = ("flag_values", "pins", "differing")
"""The members of a behavior that hand every flag's value to their caller."""

_thread = threading.local()
_lock = threading.RLock()
_watchers: list[Watcher] = []
_always_intercepted: "weakref.WeakSet[type[Behavior]]" = weakref.WeakSet()


class Reads(dict[str, list[str]]):
    """The flags that were read, each with the places that read it, as `"file:line"`.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1]): ...
        >>> setting = Setting(Demo, "DEMO_BEHAVIOR")
        >>> with setting.record() as reads:
        ...     is_first = setting.current().version == 1
        >>> reads, len(reads.version)
        ({}, 1)
    """

    def __init__(self) -> None:
        self.version: list[str] = []
        """The places that read the version itself. No pin reaches code that branches on it."""

    def add(self, name: str, frame: FrameType) -> None:
        """Note a read, unless its place is already listed."""
        place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        with _lock:
            places = self.version if name == "version" else self.setdefault(name, [])
            if place not in places:
                places.append(place)


@contextlib.contextmanager
def watch_reads(watcher: Watcher) -> Iterator[None]:
    """Call a function whenever any thread reads a flag or the version of any behavior.

    This includes registries that are defined during the block. `flag_values`, `pins` and `vars`
    read every flag, and comparing two behaviors reads their version. Printing, hashing and pickling
    a behavior are not reads.

    Args:
        watcher: It is called in the reading thread, with the behavior, the name and the frame.

    Returns:
        A context manager. The watching ends with its block.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> with watch_reads(lambda behavior, name, frame: print(behavior, name)):
        ...     eps = Demo.at(2).eps
        demo:2 eps
    """
    with _lock:
        _watchers.append(watcher)
        _update_all()
    try:
        yield
    finally:
        with _lock:
            _watchers.remove(watcher)
            _update_all()


@contextlib.contextmanager
def watch_registries(watcher: Callable[[type[Behavior]], None]) -> Iterator[None]:
    """Call a function with each existing registry, and each that is defined during the block."""
    for registry in registries():
        watcher(registry)
    on_new_registry.append(watcher)
    try:
        yield
    finally:
        on_new_registry.remove(watcher)


def always_intercept(registry: type[Behavior]) -> None:
    """Keep the properties on a registry, so that its behaviors can have their own watchers."""
    with _lock:
        _always_intercepted.add(registry)
        _update(registry)


def _update_all() -> None:
    for registry in registries():
        _update(registry)


def _update(registry: type[Behavior]) -> None:
    if _watchers and "__getattribute__" not in vars(registry):
        registry.__getattribute__ = _get_attribute  # type: ignore[method-assign, assignment]
    elif not _watchers and vars(registry).get("__getattribute__") is _get_attribute:
        del registry.__getattribute__
    is_wanted = bool(_watchers) or registry in _always_intercepted
    if is_wanted == ("version" in vars(registry)):
        return
    for name in (*registry.flags, "version"):
        if is_wanted:
            setattr(registry, name, _interceptor(name))
        else:
            delattr(registry, name)


on_new_registry.append(_update)


def _get_attribute(behavior: Behavior, name: str) -> Any:
    if name == "__dict__":
        _notify_of_all(behavior)
    return super(Behavior, behavior).__getattribute__(name)  # torch.compile knows this form


_GET_ATTRIBUTE = _get_attribute.__code__


def _notify_of_all(behavior: Behavior) -> None:
    # These look in `__dict__` for entries of their own, as `functools.cached_property` does.
    if _package(sys._getframe(2)) not in ("behavior_versions", "functools", "torch"):
        for name in (*behavior.flags, "version"):
            _notify(behavior, name)


def _interceptor(name: str) -> property:
    def read(behavior: Behavior) -> Any:
        if _watchers or OWN_WATCHER in behavior.__dict__:
            _notify(behavior, name)
        return vars(behavior)[name]  # torch 2.6 would compile `__dict__[name]` to this property

    def initialize(behavior: Behavior, value: object) -> None:
        behavior.__dict__[name] = value

    return property(read, initialize)


def _notify(behavior: Behavior, name: str) -> None:
    if getattr(_thread, "is_notifying", False):  # a watcher may look at the behavior too
        return
    frame: FrameType | None = sys._getframe(2)
    called = None  # the function of this library that the reading code has called, if any
    while frame is not None:
        code, package = frame.f_code, _package(frame)
        is_ours = package == "behavior_versions" or _is_generated(code)
        if not is_ours and package not in _GO_BETWEENS:
            break
        if (is_ours or called) and code is not _GET_ATTRIBUTE:
            called = code.co_name
        frame = frame.f_back
    is_read = called in (None, *_REVEALING) or (called == "__eq__" and name == "version")
    if frame is None or not is_read:
        return
    _thread.is_notifying = True
    try:
        for watcher in tuple(_watchers):
            watcher(behavior, name, frame)
        if called is None and (own := behavior.__dict__.get(OWN_WATCHER)):
            own(behavior, name, frame)
    finally:
        _thread.is_notifying = False


# torch.compile cannot trace a look at the stack. With this mark it calls the function instead.
_notify._dynamo_marked_constant = True  # type: ignore[attr-defined]
_notify_of_all._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _is_generated(code: CodeType) -> bool:
    """Whether this is a method that dataclasses has generated."""
    return code.co_name in ("__eq__", "__hash__") and code.co_filename == "<string>"
