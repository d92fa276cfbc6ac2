"""The histories, and what another package needs to add one."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

import behavior_versions
from behavior_versions import ConfigError, flag
from behavior_versions.errors import printable, quote, suggest
from rfpad.core.axes import GlobalAxis, SlidingAxis, Split, TransposedAxis, sliding_axis
from rfpad.core.layer import Layer
from rfpad.core.plan import NotModelledError, PastLength, Plan
from rfpad.histories import aidge, default, mxnet, onnxruntime, returnn_tf, returnn_torch  # noqa: F401
from rfpad.histories.base import HISTORIES, Behavior
from rfpad.histories.base import has_plan as has_plan

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

__all__ = [
    "Behavior",
    "GlobalAxis",
    "Layer",
    "NotModelledError",
    "PastLength",
    "Plan",
    "SlidingAxis",
    "Split",
    "TransposedAxis",
    "flag",
    "sliding_axis",
]

DEFAULT = "rfpad"
ENTRY_POINT_GROUP = "rfpad.histories"

_imported: set[str] = set()


def installed_names() -> list[str]:
    """List the histories that other packages have installed, without importing them."""
    return sorted({*_imported, *(each.name.lower() for each in _entry_points())})


def installed_registries() -> list[type[behavior_versions.Behavior]]:
    """Import the histories that other packages have installed, and list those that load."""
    found = []
    for name in sorted({*_imported, *_names_on(tuple(sys.path))}):
        with contextlib.suppress(ConfigError):  # a broken package must not stop other checks
            found.append(_defined(name) or registry_named(name))
    return found


@functools.lru_cache(1)
def _names_on(path: tuple[str, ...]) -> list[str]:
    """A scan of the installed packages takes longer than the check of a config."""
    return [each.name.lower() for each in _entry_points()]


def import_toolkit(module: str) -> None:
    """Import a module or a `.py` file, and treat the histories that it defines as installed.

    Raises:
        ConfigError: The import fails.
    """
    folder, name = os.path.split(module.removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))
    before = behavior_versions.registries()
    try:
        with behavior_versions.allowing_retired():  # it may read a flag as it is imported
            importlib.import_module(name)
    except (Exception, SystemExit) as error:  # the user's code
        raise ConfigError(
            f"--import {quote(module)} failed: {type(error).__name__}: {printable(str(error))}. "
            "Name the module or the .py file that defines the toolkit's Behavior subclass."
        ) from None
    added = (each for each in behavior_versions.registries() if each not in before)
    _imported.update(each.history.lower() for each in added)


def history_names() -> list[str]:
    """List the name of every history in lower case, the default first."""
    defined = {each.history.lower() for each in behavior_versions.registries()}
    return [DEFAULT, *sorted({*defined, *installed_names()} - {DEFAULT})]


def registry_named(name: str) -> type[behavior_versions.Behavior]:
    """Find a toolkit's registry, with or without a `plan`, by the name of its history.

    It may be rfpad's, one that this process has defined, or that of an installed package.

    Raises:
        ConfigError: There is none of that name, or its package cannot be imported.
    """
    name = name.strip().lower()
    if name in HISTORIES:
        return HISTORIES[name]
    for entry_point in _entry_points():
        if entry_point.name.lower() == name:
            return _load(entry_point)
    if found := _defined(name):
        return found
    raise ConfigError(
        f"unknown history {quote(name)}. {suggest(name, history_names())} Another toolkit's "
        f"needs an entry point in {ENTRY_POINT_GROUP}, or the option --import MODULE."
    )


def history_named(name: str) -> type[Behavior]:
    """Find a history that says how conv and pool pad, or raise `ConfigError`."""
    found = registry_named(name)
    if not issubclass(found, Behavior):
        raise ConfigError(
            f"the history {quote(found.history)} has no plan, so it does not say how conv and "
            "pool pad. Name another, or make it a subclass of rfpad.histories.Behavior."
        )
    return found


def _entry_points() -> Iterable["EntryPoint"]:
    from importlib.metadata import entry_points  # slow to import

    return entry_points(group=ENTRY_POINT_GROUP)


def _defined(name: str) -> type[behavior_versions.Behavior] | None:
    newest_first = reversed(behavior_versions.registries())
    return next((each for each in newest_first if each.history.lower() == name), None)


def _load(entry_point: "EntryPoint") -> type[behavior_versions.Behavior]:
    name, fault = entry_point.name.lower(), "it defines no history of that name"
    try:
        with behavior_versions.allowing_retired():
            loaded = entry_point.load()
    except Exception as error:  # another package's code
        fault = f"{type(error).__name__}: {error}"
    else:
        named = loaded.registry if isinstance(loaded, behavior_versions.Setting) else loaded
        if named in behavior_versions.registries() and named.history.lower() == name:
            return cast("type[behavior_versions.Behavior]", named)
        if found := _defined(name):
            return found
    raise ConfigError(
        f"history {quote(name)} cannot be loaded from {quote(entry_point.value)}: "
        f"{printable(fault)}. Repair or reinstall the package that has this entry point."
    )


def history_in(text: str) -> str:
    """Return the name of the history that a behavior's text starts with, or `""`."""
    return text.partition(",")[0].rpartition(":")[0]


def parse_behavior(text: str) -> Behavior:
    """Read a behavior of any history that has a plan, such as `"3"` or `"mxnet:1.0"`."""
    return history_named(history_in(text) or DEFAULT).parse(text)


def parse_any_behavior(text: str) -> behavior_versions.Behavior:
    """Read a behavior of any registry, such as `"mytk:2,norm_eps=1e-05"`."""
    return registry_named(history_in(text) or DEFAULT).parse(text)
