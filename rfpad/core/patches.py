"""Wraps functions of other packages for a while. Every such change goes through here.

Several parts of rfpad may wrap one function, in any order and from any thread. The last one to
leave puts the original back. `rfpad.core.hooks` is for functions that others have already imported
by name, which a new attribute would not reach.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

Wrap = Callable[[Any], Any]
"""Makes the new function from the old one. It runs again whenever another wrapper comes or goes."""

_ABSENT = object()
_LOCK = threading.RLock()


class _Wrappers:
    """The wrappers of one attribute."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self._own = self._installed = vars(owner).get(name, _ABSENT)
        self._original = getattr(owner, name, None) if self._own is _ABSENT else self._own
        self.users: dict[tuple[bool, Wrap], int] = {}
        """How many blocks need each wrapper, by whether it is outermost and by what makes it."""

    def is_in_place(self) -> bool:
        """Whether nobody else has replaced the attribute since."""
        return vars(self._owner).get(self._name, _ABSENT) is self._installed

    def install(self) -> None:
        value = self._original if self.users else self._own
        for _, wrap in sorted(self.users, key=lambda user: user[0]):
            value = wrap(value)
        if value is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, value)
        self._installed = value


_WRAPPERS: dict[tuple[Any, str], _Wrappers] = {}


@contextlib.contextmanager
def wrapped(
    owner: Any, name: str, wrap: Wrap, *, is_outermost: bool = False, is_new: bool = False
) -> Iterator[None]:
    """Wrap an attribute of a class or a module during a block.

    If another package replaces the attribute meanwhile, its change stays, with the wrapper inside
    it. So a wrapper must do nothing once its block has ended.

    Args:
        owner: The class or the module. A class may have inherited the attribute.
        name: The attribute's name.
        wrap: Makes the wrapper. Blocks that pass the same `wrap` share one wrapper.
        is_outermost: For a wrapper that must see each call, even one that another answers itself.
        is_new: Whether the owner may lack the attribute. `wrap` then gets `None`.
    """
    if not is_new:
        getattr(owner, name)
    key, user = (owner, name), (is_outermost, wrap)
    wrappers = _add(key, user)
    try:
        yield
    finally:
        with _LOCK:
            wrappers.users[user] -= 1
            if not wrappers.users[user]:
                del wrappers.users[user]
                if wrappers.is_in_place():
                    wrappers.install()
            if not wrappers.users and _WRAPPERS.get(key) is wrappers:
                del _WRAPPERS[key]


def wrap_for_good(owner: Any, name: str, wrap: Wrap) -> None:
    """Wrap an attribute until the process ends. Calls with the same `wrap` share one wrapper."""
    _add((owner, name), (False, wrap))


def _add(key: tuple[Any, str], user: tuple[bool, Wrap]) -> _Wrappers:
    with _LOCK:
        wrappers = _WRAPPERS.get(key)
        if wrappers is None or not wrappers.is_in_place():
            wrappers = _WRAPPERS[key] = _Wrappers(*key)
        wrappers.users[user] = wrappers.users.get(user, 0) + 1
        if wrappers.users[user] == 1:
            wrappers.install()
        return wrappers


class Shared:
    """A group of changes to the whole process, which lasts as long as any thread needs it."""

    def __init__(self, make: Callable[[contextlib.ExitStack], None]) -> None:
        self._make, self._users, self._lock = make, 0, threading.Lock()
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        """Keep the changes in place during a block."""
        with self._lock:
            if not self._users:
                with contextlib.ExitStack() as undo:
                    self._make(undo)
                    self._undo = undo.pop_all()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()
