"""Behavior versions for any toolkit: flags, the versions that change them, scopes and configs.

`behavior_versions.testing` checks that released versions keep their numbers. The other public
submodules are for authors of tools: `bisection`, `config`, `errors`, `files`, `migration`,
`moves` and `reads`.
"""

import importlib
from typing import TYPE_CHECKING

from behavior_versions.errors import ConfigError, DeprecatedVersionWarning, UnsetWarning
from behavior_versions.flags import Change, Flag, Version, change, flag
from behavior_versions.lifecycle import allowing_retired
from behavior_versions.registry import Behavior, registries
from behavior_versions.scope import Choice, Scope
from behavior_versions.setting import Setting, settings, watch_settings

if TYPE_CHECKING:
    from behavior_versions import testing as testing

__all__ = [
    "Behavior",
    "Change",
    "Choice",
    "ConfigError",
    "DeprecatedVersionWarning",
    "Flag",
    "Scope",
    "Setting",
    "UnsetWarning",
    "Version",
    "allowing_retired",
    "change",
    "flag",
    "registries",
    "settings",
    "watch_settings",
]

if not TYPE_CHECKING:  # a type checker would take it to allow every name

    def __getattr__(name: str) -> object:
        if name == "testing":  # it imports NumPy
            return importlib.import_module("behavior_versions.testing")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
