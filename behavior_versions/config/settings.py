"""Finding a toolkit's version and flags among the keys of a config."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from behavior_versions.config.document import Document
from behavior_versions.config.tree import Tagged, containers
from behavior_versions.errors import ConfigError, near_miss, quote, suggest
from behavior_versions.flags import VERSION_KEY as VERSION_KEY
from behavior_versions.registry import Behavior

B = TypeVar("B", bound=Behavior)


class Config(NamedTuple, Generic[B]):
    """The version and the flags that a config sets. `Setting.read` returns one.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> setting = Setting(Demo, "DEMO_BEHAVIOR")
        >>> from behavior_versions.config import load
        >>> config = setting.read(load({"demo": {"eps": 0.1}}))
        >>> config.pinned, config.pins, config.keys
        (False, {'eps': 0.1}, ('demo',))
    """

    behavior: B
    pinned: bool
    """Whether it names its version."""
    pins: dict[str, Any]
    """Every flag that it sets, under the flag's own name."""
    document: Document
    keys: tuple[str, ...]
    """The path to the toolkit's table. It is empty for the top level."""
    section: Mapping[str, Any]
    """The toolkit's table, or else the top level."""


def read_config(
    document: Document,
    *,
    table: str,
    resolve: Callable[[object], B],
    default: Callable[[], B],
    flags: Collection[str],
    extra_keys: Collection[str] = (),
) -> Config[B]:
    """Read the version and the flags, and refuse any that would be silently ignored.

    Args:
        document: The config.
        table: The name of the toolkit's table, which may also stand under `tool`.
        resolve: Gives the behavior that a version stands for.
        default: Gives the behavior of a config without a version.
        flags: Names that are never the user's own, whichever history the version names.
        extra_keys: Other keys that the toolkit reads from its table.

    Returns:
        The behavior and the pins that the config sets.

    Raises:
        ConfigError: The version or a flag is invalid, misspelt, repeated or in the wrong table.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> from behavior_versions.config import load
        >>> document, oldest = load({"behavior_version": 2}), lambda: Demo.at(1)
        >>> read_config(document, table="demo", resolve=Demo.at, default=oldest, flags=[]).behavior
        <Behavior demo:2>
    """
    keys, section = _find_section(document, table)
    document.refuse_repeated(section, VERSION_KEY)
    pinned = VERSION_KEY in section
    behavior, pins = _version(document, section, resolve) if pinned else (default(), {})
    spellings = behavior.spellings()
    ours = [VERSION_KEY, *spellings, *flags]

    for key in section:
        if key in spellings:
            _add_pin(document, section, key, behavior, pins)
        elif key != VERSION_KEY and key not in extra_keys and (keys or near_miss(key, ours)):
            known = [VERSION_KEY, *spellings, *extra_keys]
            raise document.error_at(section, key, _unknown(key, known, flags, behavior))
    if keys:
        _refuse_outside(document, ours, ".".join(keys))
        beneath = [each.get(key) for each in (section, document.root) for key in extra_keys]
        _refuse_nested(document, beneath, section, ours, f"to the {'.'.join(keys)} table")
    elif isinstance(section, dict):  # other mappings may compute a value when it is read
        where = f"to the top level, above any table (if it is not for {table}, add a {table} table)"
        _refuse_nested(document, list(section.values()), section, ours, where)
    return Config(behavior.with_flags(**pins), pinned, pins, document, keys, section)


def _find_section(document: Document, table: str) -> tuple[tuple[str, ...], Mapping[str, Any]]:
    root = document.root
    document.refuse_repeated(root, "tool")
    found: list[tuple[tuple[str, ...], Mapping[str, Any]]] = []
    for way, parent in (((), root), (("tool",), root.get("tool"))):
        if not isinstance(parent, Mapping):
            continue
        name = table if table in parent else table.lower()
        for key in parent:
            if key != name and near_miss(key, [table]) and isinstance(parent[key], Mapping):
                problem = f'unknown table {quote(key)}. Did you mean the table "{table}"?'
                raise document.error_at(parent, key, problem)
        if name not in parent:
            continue
        document.refuse_repeated(parent, name)
        if not isinstance(parent[name], Mapping):
            problem = f'"{name}" is {quote(parent[name])}. Make it a table with a {VERSION_KEY}.'
            raise document.error_at(parent, name, problem)
        if found:
            problem = f'both "{name}" and "tool.{name}" are given. Keep one.'
            raise document.error_at(parent, name, problem)
        found.append(((*way, name), parent[name]))
    return found[0] if found else ((), root)


def _version(
    document: Document, section: Mapping[str, Any], resolve: Callable[[object], B]
) -> tuple[B, dict[str, Any]]:
    value = section[VERSION_KEY]
    try:
        behavior = resolve(value)
    except ConfigError as error:
        problem = str(error)
        if isinstance(value, Tagged) or (isinstance(value, str) and "${" in value):
            problem = f"{quote(value)} is no behavior version but a formula. Write in its value."
        elif isinstance(value, float):
            problem += " A version with a dot is text, in quotes."
        raise document.error_at(section, VERSION_KEY, f"{VERSION_KEY}: {problem}") from None
    return behavior, behavior.parse_pins(value) if isinstance(value, str) else behavior.pins


def _add_pin(
    document: Document,
    section: Mapping[str, Any],
    key: str,
    behavior: Behavior,
    pins: dict[str, Any],
) -> None:
    document.refuse_repeated(section, key)
    try:
        ((name, value),) = behavior.known_flags([(key, section[key])]).items()
    except ConfigError as error:
        raise document.error_at(section, key, error) from None
    if pins.setdefault(name, value) != value:
        others = [each for each in (name, *behavior.flags[name].aliases) if each != key]
        other = next((each for each in others if each in section), VERSION_KEY)
        raise document.error_at(
            section, key, f"{quote(key)} and {quote(other)} set one flag, and disagree. Keep one."
        )


def _unknown(key: object, known: list[str], flags: Collection[str], behavior: Behavior) -> str:
    if key in flags:
        own = ", ".join(behavior.flags) or "none"
        return f"unknown flag {quote(key)}: the flags of {behavior.history} are {own}."
    meant = near_miss(key, known)
    kind = "flag" if meant in behavior.spellings() else "key"
    fix = f'Did you mean "{meant}"?' if meant else suggest(str(key), known)
    return f"unknown {kind} {quote(key)}. {fix}"


def _refuse_outside(document: Document, ours: list[str], table: str) -> None:
    for key in document.root:
        if near_miss(key, ours):
            raise document.error_at(
                document.root,
                key,
                f"{quote(key)} is not read at the top level, as there is a {table} table. "
                "Move it into that table.",
            )


def _refuse_nested(
    document: Document, values: list[Any], section: Mapping[str, Any], ours: list[str], where: str
) -> None:
    """In TOML, a line added at the end lands in the last table, where nothing would read it."""
    for table in containers(values):
        if not isinstance(table, dict) or (VERSION_KEY in table and VERSION_KEY in section):
            continue  # with a version of its own: another toolkit's settings, or a YAML anchor's
        for key in ours:
            if key in table and (key not in section or table[key] is not section[key]):
                problem = f"{quote(key)} is inside another table, and not read. Move it {where}."
                raise document.error_at(table, key, problem)
