"""Working out which toolkit a config is for, and reading that toolkit's version and flags."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from behavior_versions import Behavior, ConfigError, Setting, settings
from behavior_versions.config import VERSION_KEY, Config, Document, read_config
from behavior_versions.errors import near_miss
from rfpad.core.settings import SETTING
from rfpad.histories import (
    DEFAULT,
    has_plan,
    history_in,
    history_names,
    installed_names,
    registry_named,
)

_LAYERS = "layers"


class ToolkitConfig(NamedTuple):
    """A config's version and flags."""

    config: Config[Behavior]
    doubts: list[str]
    other_histories: tuple[str, ...]
    """The other toolkits that have a table in the file."""


def read_settings(document: Document, history: str = "") -> ToolkitConfig:
    """Read the settings of the toolkit that a config is for.

    Args:
        document: The config.
        history: The history that the user has named, if any. It decides where the file holds the
            settings of several toolkits, or does not say whose they are.
    """
    with_tables = toolkits_with_tables(document)
    registry = _toolkit_of(document, history, with_tables)
    doubts = []
    if registry is None and not history and (possible := _possible_owners(document)):
        registry = next((each for each in possible if _sets_a_flag(document, each)), None)
        if registry is None:
            name = possible[0].history
            doubts.append(
                f"The file does not say whether its {VERSION_KEY} is that of {DEFAULT} or of "
                f"{name}. Give --to {name}:latest or --to {DEFAULT}:latest."
            )
    config: Config[Any]
    setting: Setting[Any] | None
    if registry is None:
        setting, config = SETTING, _read_ours(document)
    else:
        setting = _setting_of(registry)
        config = _read_theirs(document, registry)
    doubts += setting.doubts_about(config) if setting else []
    others = tuple(each.history for each in with_tables if each is not registry)
    return ToolkitConfig(config, doubts, others)


def toolkits_with_tables(document: Document) -> list[type[Behavior]]:
    """List the toolkits other than rfpad whose table in this config has a version or a flag."""
    tables = _tables(document)
    if set(tables) <= {DEFAULT, "tool"}:
        return []
    names = {name: name for name in history_names()}
    names |= {each.table.lower(): each.registry.history for each in settings()}
    known = [(names[key], table) for key, table in tables.items() if key in names]
    found = [(registry_named(name), table) for name, table in known if name != DEFAULT]
    return [each for each, table in found if {VERSION_KEY, *each.spellings()} & set(table)]


def _tables(document: Document) -> dict[str, Mapping[str, Any]]:
    parents = [
        each for each in (document.root, document.root.get("tool")) if isinstance(each, dict)
    ]
    entries = (entry for parent in parents for entry in parent.items())
    return {key.lower(): value for key, value in entries if isinstance(value, Mapping)}


def _toolkit_of(
    document: Document, history: str, with_tables: list[type[Behavior]]
) -> type[Behavior] | None:
    """Return `None` for a config that rfpad's own setting reads."""
    named = registry_named(history) if history else None
    if named in with_tables or (named and not has_plan(named)):
        return named
    if DEFAULT in _tables(document):
        return None
    if VERSION_KEY not in document.root:
        return with_tables[0] if with_tables else None
    with contextlib.suppress(ConfigError):  # reading the version reports this, with its line
        registry = registry_named(history_in(str(document.root[VERSION_KEY])) or DEFAULT)
        return None if has_plan(registry) else registry
    return None


def _possible_owners(document: Document) -> list[type[Behavior]]:
    """The installed toolkits that would read a bare top-level version as their own."""
    root = document.root
    is_ours = DEFAULT in _tables(document) or _sets_a_flag(document, SETTING.registry)
    layers = root.get(_LAYERS)
    lists_ops = isinstance(layers, list) and any(isinstance(x, dict) and "op" in x for x in layers)
    if is_ours or lists_ops or history_in(str(root.get(VERSION_KEY, ""))):
        return []
    found = []
    for name in installed_names():
        with contextlib.suppress(ConfigError):  # a broken package must not stop other checks
            found.append(registry_named(name))
    return [each for each in found if not has_plan(each)]


def _sets_a_flag(document: Document, registry: type[Behavior]) -> bool:
    return any(key in document.root for key in registry.spellings())


def _setting_of(registry: type[Behavior]) -> Setting[Any] | None:
    return next((each for each in reversed(settings()) if each.registry is registry), None)


def _read_ours(document: Document) -> Config[Any]:
    tables = _tables(document)
    if VERSION_KEY not in document.root and DEFAULT not in tables:
        for name, table in tables.items():
            if VERSION_KEY in table and not near_miss(name, [DEFAULT]):
                raise document.error_at(
                    table,
                    VERSION_KEY,
                    f'"{VERSION_KEY}" is inside another table, and not read. Move it to the top '
                    "level, above any table. If the table is another toolkit's, install that "
                    "toolkit with its entry point, or name its module with --import.",
                )
    return SETTING.read(document, extra_keys=[_LAYERS])


def _read_theirs(document: Document, registry: type[Behavior]) -> Config[Behavior]:
    setting = _setting_of(registry)
    table = setting.table if setting else registry.history
    # Only the toolkit knows which other keys it reads, so only slips of the pen are refused here.
    flags = [VERSION_KEY, *registry.spellings()]
    others = [key for key in _tables(document).get(table.lower(), ()) if not near_miss(key, flags)]

    def resolve(version: object) -> Behavior:
        return registry.parse(version) if isinstance(version, str) else registry.at(version)

    return read_config(
        document,
        table=table,
        resolve=setting.resolve if setting else resolve,
        default=lambda: registry.at(registry.versions[0]),
        flags=registry.spellings(),
        extra_keys=[*others, *(setting.extra_keys if setting else ())],
    )
