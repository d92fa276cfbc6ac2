"""Choosing the behavior for a process or a scope."""

import os
from collections.abc import Callable, Mapping
from typing import Any, cast

from behavior_versions import Scope, Setting
from rfpad.histories import Behavior, parse_behavior
from rfpad.histories.default import RfpadBehavior

BehaviorLike = int | str | Behavior

SETTING: Setting[Behavior] = Setting(RfpadBehavior, "RFPAD_BEHAVIOR", parse_behavior)

_has_chosen = False
_waiting_for_choice: list[Callable[[], None]] = []


def when_chosen(action: Callable[[], None]) -> None:
    """Run an action once the program has chosen a behavior, or now if it already has."""
    if _has_chosen or os.environ.get(SETTING.variable, "").strip():
        action()
    else:
        _waiting_for_choice.append(action)


def _note_choice() -> None:
    global _has_chosen
    _has_chosen = True
    while _waiting_for_choice:
        _waiting_for_choice.pop()()


def set_behavior_version(version: BehaviorLike, **flags: bool) -> None:
    """Replace the behavior of the whole process. Flags win over the version's defaults."""
    _note_choice()
    SETTING.set(version, **flags)


def configure(config: str | os.PathLike[str] | Mapping[str, Any]) -> Behavior:
    """Replace the behavior of the whole process from a TOML, YAML or JSON file, or a mapping."""
    _note_choice()
    return SETTING.configure(config, extra_keys=["layers"])


def behavior(version: BehaviorLike | None = None, **flags: bool) -> Scope[Behavior]:
    """Use another behavior in a `with` block or a decorated function, in this thread or task.

    Without a version, it is the current behavior with these flags changed.
    """
    _note_choice()
    return SETTING.scope(version, **flags)


def current_behavior() -> RfpadBehavior:
    """The behavior in force. Under another toolkit's history, it has that history's flags."""
    return cast(RfpadBehavior, SETTING.current())
