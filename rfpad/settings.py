"""Choosing the behavior for a process or a scope."""

import os
from collections.abc import Callable, Mapping
from typing import Any, cast

from behavior_versions import Scope, Setting
from rfpad.core.recomputation import carry_into_backward_pass
from rfpad.histories import Behavior, parse_behavior
from rfpad.histories.default import RfpadBehavior

BehaviorLike = int | str | Behavior

SETTING: Setting[Behavior] = Setting(RfpadBehavior, "RFPAD_BEHAVIOR", parse_behavior)

_has_chosen = False
_waiting_for_choice: list[Callable[[], None]] = []


def when_chosen(action: Callable[[], None]) -> None:
    """Run an action once the program has chosen a behavior, or now if it already has."""
    if _has_chosen or os.environ.get(SETTING.variable, "").strip() or SETTING.choice().pinned:
        action()
    else:
        _waiting_for_choice.append(action)


def _note_choice() -> None:
    global _has_chosen
    if not _has_chosen:
        carry_into_backward_pass(SETTING)
    _has_chosen = True
    while _waiting_for_choice:
        _waiting_for_choice.pop()()


def set_behavior_version(version: BehaviorLike, **flags: bool) -> None:
    """Set the behavior of the whole process.

    Layers that exist already keep the behavior that they were made with.

    Args:
        version: A version number, a `Behavior`, or its text, such as `"returnn-torch:24"`.
        **flags: Flags to set by name. They win over the version's defaults.

    Raises:
        ConfigError: The version or a flag is unknown.

    Example:
        >>> rfpad.set_behavior_version(2, rf_use_mask=True)
        >>> str(rfpad.current_behavior())
        'rfpad:2,rf_use_mask=true'
    """
    _note_choice()
    SETTING.set(version, **flags)


def configure(config: str | os.PathLike[str] | Mapping[str, Any]) -> Behavior:
    """Set the behavior of the whole process from a config.

    Args:
        config: The path of a TOML, YAML or JSON file, or a mapping.

    Returns:
        The behavior that is now in force.

    Raises:
        ConfigError: The config is invalid. The message names the file, the line and the fix.

    Example:
        >>> str(rfpad.configure({"behavior_version": 3}))
        'rfpad:3'
    """
    _note_choice()
    # A config without a version is a choice too: that of the version which it runs at.
    return SETTING.set(SETTING.configure(config, extra_keys=["layers"]))


def behavior(version: BehaviorLike | None = None, **flags: bool) -> Scope[Behavior]:
    """Use another behavior in a `with` block or a decorated function, in this thread or task.

    Args:
        version: A version number, a `Behavior`, or its text, such as `"returnn-torch:24"`. Without
            it, only the flags change.
        **flags: Flags to set by name. They win over the version's defaults.

    Returns:
        A context manager that also works as a decorator.

    Raises:
        ConfigError: The version or a flag is unknown.

    Example:
        >>> with rfpad.behavior(5, pool_ignore_pad=False):
        ...     rfpad.max_pool(np.float32([[[-1]]]), 2, padding=[(1, 0)]).tolist()
        [[[0.0]]]
    """
    _note_choice()
    return SETTING.scope(version, **flags)


def current_behavior() -> RfpadBehavior:
    """Return the behavior in force.

    Returns:
        The behavior, with each flag as an attribute. Under another toolkit's history, it has that
        history's flags.

    Example:
        >>> with rfpad.behavior(3):
        ...     rfpad.current_behavior().pool_ignore_pad
        True
    """
    return cast(RfpadBehavior, SETTING.current())
