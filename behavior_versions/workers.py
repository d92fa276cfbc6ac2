"""Handing a process's behaviors down to the processes that it starts.

A forked process has them in memory, and any other reads them from one environment variable. That
is not enough for `multiprocessing`. A forkserver keeps the environment that it started with, and a
worker imports the main module again, which may repeat a `set` that has since been replaced. So the
variables also travel inside each `Process`, and are applied after those imports.
"""

import contextvars
import functools
import json
import os
import weakref
from typing import Any, NamedTuple, Protocol

from behavior_versions.environment import Variables, set_variables
from behavior_versions.lifecycle import ALLOW_RETIRED

_VARIABLE = "BEHAVIOR_VERSIONS_INHERITED"


class Inherited(NamedTuple):
    """A choice that a parent process has made."""

    behavior: str
    pinned: bool
    environment: str | None
    """What the setting's own variable held. If a child is given another value, that wins."""


class Member(Protocol):
    """A setting, as this module sees it."""

    variable: str

    def _for_children(self) -> Inherited | None: ...

    def _inherit(self, choice: Inherited | None) -> None: ...


def _in_environment() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(_VARIABLE) or "{}"))


_from_parent = _in_environment()
"""It is read once, so that a setting never inherits from another one in its own process."""
_members: "weakref.WeakKeyDictionary[Member, None]" = weakref.WeakKeyDictionary()
_POOLS = ("multiprocessing.pool", "concurrent.futures.process")
_pool_contexts: "weakref.WeakKeyDictionary[Any, contextvars.Context]" = weakref.WeakKeyDictionary()
"""Each pool's scopes, by the queue that its workers share."""


def join(setting: Member) -> None:
    """Give a new setting the parent's choice, and have its own choices passed on."""
    _wrap_process_start()
    _members[setting] = None
    _pass_parents_choice(setting)


def hand_down(variable: str, choice: Inherited | None) -> None:
    """Put a setting's choice into the environment, or take it out."""
    set_variables(_encoded({variable: choice}))


def _encoded(changes: dict[str, Inherited | None]) -> Variables:
    choices = {name: choice for name, choice in (_in_environment() | changes).items() if choice}
    return {_VARIABLE: json.dumps(choices) if choices else None}


def _pass_parents_choice(setting: Member) -> None:
    fields = _from_parent.get(setting.variable)
    choice = Inherited(*fields) if fields else None
    is_current = choice is not None and choice.environment == os.environ.get(setting.variable)
    setting._inherit(choice if is_current else None)


@functools.cache
def _wrap_process_start() -> None:
    from multiprocessing.process import BaseProcess

    start = BaseProcess.start

    @functools.wraps(start)
    def start_in_scopes(process: BaseProcess) -> None:
        if (context := _context_of_pool(process)) is None:
            start_with_behaviors(process)
        else:
            context.copy().run(start_with_behaviors, process)

    def start_with_behaviors(process: BaseProcess) -> None:
        choices = {setting.variable: setting._for_children() for setting in list(_members)}
        variables = {name: os.environ.get(name) for name in (*choices, ALLOW_RETIRED)}
        variables |= _encoded(choices)
        # Unpickling the target and its arguments imports modules, which may read or set a behavior.
        first, last = "_behaviors_first", "_behaviors_last"
        process.__dict__ = {first: _Parcel(variables), **vars(process), last: _Parcel(variables)}
        try:
            start(process)
        finally:
            del vars(process)[first], vars(process)[last]

    BaseProcess.start = start_in_scopes  # type: ignore[method-assign, assignment]


def _context_of_pool(process: object) -> contextvars.Context | None:
    """A pool replaces its workers from a thread of its own, which is outside every scope."""
    if getattr(vars(process).get("_target"), "__module__", None) not in _POOLS:
        return None
    return _pool_contexts.setdefault(vars(process)["_args"][0], contextvars.copy_context())


class _Parcel:
    """Sets variables in the process that unpickles it."""

    def __init__(self, variables: Variables) -> None:
        self._variables = variables

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._variables,)


def _receive(variables: Variables) -> None:
    global _from_parent
    set_variables(variables)
    _from_parent = _in_environment()
    for setting in list(_members):
        _pass_parents_choice(setting)
