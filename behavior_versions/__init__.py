"""Behavior versions for any toolkit: flags, the versions that change them, scopes and configs.

The public submodules are for authors of tools: `bisection`, `config`, `errors`, `files`,
`migration`, `moves` and `reads`.
"""

from behavior_versions.errors import ConfigError, DeprecatedVersionWarning, UnsetWarning
from behavior_versions.flags import Change, Flag, Version, change, flag
from behavior_versions.lifecycle import allowing_retired
from behavior_versions.registry import Behavior, registries
from behavior_versions.scope import Choice, Scope
from behavior_versions.setting import Setting, settings, watch_settings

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
