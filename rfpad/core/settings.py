"""Choosing the behavior for a process or a scope."""

import os
from collections.abc import Mapping
from typing import Any, cast

from behavior_versions import Scope, Setting
from rfpad.histories import Behavior, parse_behavior
from rfpad.histories.default import RfpadBehavior

BehaviorLike = int | str | Behavior

SETTING: Setting[Behavior] = Setting(RfpadBehavior, "RFPAD_BEHAVIOR", parse_behavior)


def set_behavior_version(version: BehaviorLike, **flags: bool) -> None:
    """Replace the behavior of the whole process. Flags win over the version's defaults."""
    SETTING.set(version, **flags)


def configure(config: str | os.PathLike[str] | Mapping[str, Any]) -> Behavior:
    """Replace the behavior of the whole process from a TOML, YAML or JSON file, or a mapping."""
    return SETTING.configure(config, extra_keys=["layers"])


def behavior(version: BehaviorLike | None = None, **flags: bool) -> Scope[Behavior]:
    """Use another behavior in a `with` block or a decorated function, in this thread or task.

    Without a version, it is the current behavior with these flags changed.
    """
    return SETTING.scope(version, **flags)


def current_behavior() -> RfpadBehavior:
    """The behavior in force. Under another toolkit's history, it has that history's flags."""
    return cast(RfpadBehavior, SETTING.current())
