"""Working out which toolkit a config is for, and reading that toolkit's version and flags."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from behavior_versions import Behavior, ConfigError, Setting, registries, settings
from behavior_versions.config import VERSION_KEY, Config, Document, read_config, tables_named
from behavior_versions.errors import near_miss
from behavior_versions.moves import named_history
from rfpad.histories import DEFAULT, has_plan, installed_registries, registry_named
from rfpad.settings import SETTING

_LAYERS = "layers"


class Toolkit(NamedTuple):
    """A registry, and how its configs are spelt."""

    registry: type[Behavior]
    setting: Setting[Any] | None

    @classmethod
    def of(cls, registry: type[Behavior]) -> "Toolkit":
        own = (setting for setting in reversed(settings()) if setting.registry is registry)
        return cls(registry, next(own, None))

    @property
    def key(self) -> str:
        return self.setting.key if self.setting else VERSION_KEY

    @property
    def table(self) -> str:
        return self.setting.table if self.setting else self.registry.history

    def resolve(self, version: object) -> Behavior:
        if self.setting:
            return self.setting.resolve(version)  # type: ignore[no-any-return]
        registry = self.registry
        return registry.parse(version) if isinstance(version, str) else registry.at(version)

    def has(self, version: object) -> bool:
        with contextlib.suppress(ConfigError):
            return bool(self.resolve(version))
        return False

    def has_flag_in(self, table: Mapping[str, Any]) -> bool:
        return any(name in table for name in self.registry.spellings())


class ToolkitConfig(NamedTuple):
    """A config's version and flags."""

    config: Config[Behavior]
    doubts: list[str]
    other_histories: tuple[str, ...]
    """The other toolkits that have settings in the file."""
    owners: tuple[type[Behavior], ...]
    """The toolkit that the file is for. With several, `config` is only one way to read it."""


def read_settings(document: Document, history: str = "") -> ToolkitConfig:
    """Read the settings of the toolkit that a config is for.

    Args:
        document: The config.
        history: The history that the user has named, if any. It decides where the file holds the
            settings of several toolkits, or does not say whose they are.
    """
    present = toolkits_in(document)
    toolkit = _toolkit_of(document, history, present)
    owners = _possible_owners(document) if toolkit is None and not history else []
    doubts = []
    if len(owners) > 1:
        names = [owner.registry.history for owner in owners]
        doubts.append(
            f"The file does not say whether it is for {' or for '.join(names)}. Give "
            f"{' or '.join(f'--to {name}:latest' for name in names)}."
        )
    if owners and owners[0].setting is not SETTING:
        toolkit = owners[0]
    config = _read_ours(document) if toolkit is None else _read_theirs(document, toolkit)
    setting = SETTING if toolkit is None else toolkit.setting
    doubts += setting.doubts_about(config) if setting else []
    others = tuple(other.registry.history for other in present if other != toolkit)
    possible = tuple(owner.registry for owner in owners) or (type(config.behavior),)
    return ToolkitConfig(config, doubts, others, possible)


def known_toolkits() -> list[Toolkit]:
    """List the toolkits other than rfpad, installed or defined in this process."""
    installed = installed_registries()
    by_name = {registry.history.lower(): registry for registry in (*registries(), *installed)}
    return [Toolkit.of(registry) for name, registry in by_name.items() if name != DEFAULT]


def toolkits_in(document: Document) -> list[Toolkit]:
    """List the toolkits other than rfpad that have a table or a key of their own in a config."""
    root = document.root

    def is_present(toolkit: Toolkit) -> bool:
        tables = tables_named(root, toolkit.table)
        if any(toolkit.key in table or toolkit.has_flag_in(table) for table in tables):
            return True
        if toolkit.key == VERSION_KEY or toolkit.key not in root:
            return False
        return toolkit.has(root[toolkit.key]) or not (VERSION_KEY in root or _has_our_table(root))

    return list(filter(is_present, known_toolkits()))


def others_with_bare_versions() -> list[Toolkit]:
    """List the installed toolkits that would read a bare top-level version of rfpad's."""
    return [toolkit for toolkit in _installed_without_plan() if toolkit.key == VERSION_KEY]


def _installed_without_plan() -> list[Toolkit]:
    return [Toolkit.of(registry) for registry in installed_registries() if not has_plan(registry)]


def _has_our_table(root: Mapping[str, Any]) -> bool:
    return any(True for _ in tables_named(root, DEFAULT))


def _toolkit_of(document: Document, history: str, present: list[Toolkit]) -> Toolkit | None:
    """Return `None` for a config that rfpad's own setting reads, or that does not say."""
    named = Toolkit.of(registry_named(history)) if history else None
    if named and (named in present or not has_plan(named.registry)):
        return named
    if _has_our_table(document.root):
        return None
    if VERSION_KEY not in document.root:
        return present[0] if present else None
    with contextlib.suppress(ConfigError):  # reading the version reports this, with its line
        registry = registry_named(named_history(document.root[VERSION_KEY]) or DEFAULT)
        return None if has_plan(registry) else Toolkit.of(registry)
    return None


def _possible_owners(document: Document) -> list[Toolkit]:
    """List the toolkits that could read a top level that names none. rfpad comes first."""
    root, ours = document.root, Toolkit(SETTING.registry, SETTING)
    layers = root.get(_LAYERS)
    lists_ops = isinstance(layers, list) and any(isinstance(x, dict) and "op" in x for x in layers)
    if _has_our_table(root) or lists_ops or named_history(root.get(VERSION_KEY)):
        return []
    if VERSION_KEY in root:
        owners = [ours, *others_with_bare_versions()]
        owners = [toolkit for toolkit in owners if toolkit.has(root[VERSION_KEY])]
    else:
        owners = [ours, *_installed_without_plan()]
    return [toolkit for toolkit in owners if toolkit.has_flag_in(root)] or owners


def _read_ours(document: Document) -> Config[Any]:
    root = document.root
    if VERSION_KEY not in root and not _has_our_table(root):
        parents = [parent for parent in (root, root.get("tool")) if isinstance(parent, dict)]
        for name, table in (entry for parent in parents for entry in parent.items()):
            if (
                isinstance(table, Mapping)
                and VERSION_KEY in table
                and not near_miss(name, [DEFAULT])
            ):
                raise document.error_at(
                    table,
                    VERSION_KEY,
                    f'"{VERSION_KEY}" is inside another table, and not read. Move it to the top '
                    "level, above any table. If the table is another toolkit's, install that "
                    "toolkit with its entry point, or name its module with --import.",
                )
    return SETTING.read(document, extra_keys=[_LAYERS])


def _read_theirs(document: Document, toolkit: Toolkit) -> Config[Behavior]:
    registry, setting = toolkit
    # Only the toolkit knows which other keys it reads, so only slips of the pen are refused here.
    known = [toolkit.key, *registry.spellings()]
    tables = tables_named(document.root, toolkit.table)
    others = [name for table in tables for name in table if not near_miss(name, known)]
    return read_config(
        document,
        table=toolkit.table,
        resolve=toolkit.resolve,
        default=lambda: registry.at(registry.versions[0]),
        flags=registry.spellings(),
        extra_keys=[*others, *(setting.extra_keys if setting else ())],
        key=toolkit.key,
    )
