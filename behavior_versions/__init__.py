"""Behavior versions for any toolkit: flags, the versions that change them, scopes and configs.

The public submodules are for authors of tools: `bisection`, `config`, `errors`, `files`,
`migration`, `moves` and `reads`.
"""

from behavior_versions.errors import ConfigError, UnsetWarning
from behavior_versions.flags import Flag, Version, flag
from behavior_versions.registry import Behavior, registries
from behavior_versions.setting import Scope, Setting, settings, watch_settings

__all__ = [
    "Behavior",
    "ConfigError",
    "Flag",
    "Scope",
    "Setting",
    "UnsetWarning",
    "Version",
    "flag",
    "registries",
    "settings",
    "watch_settings",
]
