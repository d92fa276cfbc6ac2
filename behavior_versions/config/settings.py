"""Finding a toolkit's version and flags among the keys of a config."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from behavior_versions.config.document import Document
from behavior_versions.config.tree import Tagged, containers
from behavior_versions.errors import ConfigError, near_miss, quote, suggest
from behavior_versions.flags import VERSION_KEY as VERSION_KEY
from behavior_versions.moves import named_history
from behavior_versions.registry import Behavior

B = TypeVar("B", bound=Behavior)

_SHORT_WORD = 7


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
    key: str = VERSION_KEY
    """The key that holds the version."""


def read_config(
    document: Document,
    *,
    table: str,
    resolve: Callable[[object], B],
    default: Callable[[], B],
    flags: Collection[str],
    extra_keys: Collection[str] = (),
    key: str = VERSION_KEY,
) -> Config[B]:
    """Read the version and the flags, and refuse any that would be silently ignored.

    Args:
        document: The config.
        table: The name of the toolkit's table, with dots if it is nested. It may also stand
            under `tool`.
        resolve: Gives the behavior that a version stands for.
        default: Gives the behavior of a config without a version.
        flags: Names that are never the user's own, whichever history the version names.
        extra_keys: Other keys that the toolkit reads from its table.
        key: The key that holds the version.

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
    keys, section = _find_section(document, table, key)
    document.refuse_repeated(section, key)
    pinned = key in section
    behavior, pins = _version(document, section, key, resolve) if pinned else (default(), {})
    spellings = behavior.spellings()
    ours = [key, *spellings, *flags]

    for name in section:
        if name in spellings:
            _add_pin(document, section, name, behavior, pins, key)
        elif name != key and name not in extra_keys and (keys or near_miss(name, ours)):
            known = [key, *spellings, *extra_keys]
            raise document.error_at(section, name, _unknown(name, known, flags, behavior))
    if key != VERSION_KEY:
        _refuse_usual_key(document, key, behavior)
    if keys:
        _refuse_outside(document, ours, keys)
        beneath = [each.get(name) for each in (section, document.root) for name in extra_keys]
        _refuse_nested(document, beneath, section, ours, f"to the {'.'.join(keys)} table")
    elif isinstance(section, dict):  # other mappings may compute a value when it is read
        where = f"to the top level, above any table (if it is not for {table}, add a {table} table)"
        _refuse_nested(document, list(section.values()), section, ours, where)
    return Config(behavior.with_flags(**pins), pinned, pins, document, keys, section, key)


def tables_named(root: Mapping[str, Any], table: str) -> Iterator[Mapping[str, Any]]:
    """Find a toolkit's table in a config, in any letter case, without judging the config.

    Args:
        root: The config's values.
        table: The table's name, with dots if it is nested.

    Yields:
        Each table of that name, at the top level or under `tool`.

    Example:
        >>> list(tables_named({"tool": {"model": {"options": {"a": 1}}}}, "model.options"))
        [{'a': 1}]
    """
    for start in (root, root.get("tool")):
        found = [start] if isinstance(start, Mapping) else []
        for part in _path(start, table):
            entries = (entry for parent in found for entry in parent.items())
            named = (value for name, value in entries if str(name).lower() == part.lower())
            found = [value for value in named if isinstance(value, Mapping)]
        yield from found


def _path(parent: object, table: str) -> list[str]:
    """A key may have dots in its own name."""
    is_one_key = isinstance(parent, Mapping) and (table in parent or table.lower() in parent)
    return [table] if is_one_key else table.split(".")


def _find_section(
    document: Document, table: str, key: str
) -> tuple[tuple[str, ...], Mapping[str, Any]]:
    root = document.root
    document.refuse_repeated(root, "tool")
    found: list[tuple[tuple[str, ...], Mapping[str, Any]]] = []
    for way, parent in (((), root), (("tool",), root.get("tool"))):
        keys, section = list(way), parent
        *outer, last = _path(parent, table)
        for part in outer:
            if isinstance(section, Mapping):
                keys.append(name := part if part in section else part.lower())
                document.refuse_repeated(section, name)
                section = section.get(name)
        if not isinstance(section, Mapping):
            continue
        name = last if last in section else last.lower()
        for other in section:
            if other != name and near_miss(other, [last]) and isinstance(section[other], Mapping):
                problem = f'unknown table {quote(other)}. Did you mean the table "{table}"?'
                raise document.error_at(section, other, problem)
        if name not in section:
            continue
        document.refuse_repeated(section, name)
        if not isinstance(section[name], Mapping):
            problem = f'"{name}" is {quote(section[name])}. Make it a table with a {key}.'
            raise document.error_at(section, name, problem)
        if found:
            problem = f'both "{table}" and "tool.{table}" are given. Keep one.'
            raise document.error_at(section, name, problem)
        found.append(((*keys, name), section[name]))
    return found[0] if found else ((), root)


def _version(
    document: Document, section: Mapping[str, Any], key: str, resolve: Callable[[object], B]
) -> tuple[B, dict[str, Any]]:
    value = section[key]
    try:
        behavior = resolve(value)
    except ConfigError as error:
        problem = str(error)
        if isinstance(value, Tagged) or (isinstance(value, str) and "${" in value):
            problem = f"{quote(value)} is no behavior version but a formula. Write in its value."
        elif isinstance(value, float):
            problem += " A version with a dot is text, in quotes."
        raise document.error_at(section, key, f"{key}: {problem}") from None
    return behavior, behavior.parse_pins(value) if isinstance(value, str) else behavior.pins


def _add_pin(
    document: Document,
    section: Mapping[str, Any],
    key: str,
    behavior: Behavior,
    pins: dict[str, Any],
    version_key: str,
) -> None:
    document.refuse_repeated(section, key)
    try:
        ((name, value),) = behavior.known_flags([(key, section[key])]).items()
    except ConfigError as error:
        raise document.error_at(section, key, error) from None
    if pins.setdefault(name, value) != value:
        others = [each for each in (name, *behavior.flags[name].aliases) if each != key]
        other = next((each for each in others if each in section), version_key)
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


def _refuse_usual_key(document: Document, key: str, behavior: Behavior) -> None:
    """The usual key may be another toolkit's, but not if its value names this one."""
    if named_history(document.root.get(VERSION_KEY)).lower() == behavior.history.lower():
        problem = f'{behavior.history} does not read "{VERSION_KEY}". Name the key "{key}".'
        raise document.error_at(document.root, VERSION_KEY, problem)


def _refuse_outside(document: Document, ours: list[str], keys: tuple[str, ...]) -> None:
    outer = document.root
    for depth, inner in enumerate(keys):
        for name in outer if keys[:depth] != ("tool",) else ():  # those are other tools' names
            if name != inner and _is_misplaced(name, ours):
                where = f"in {'.'.join(keys[:depth])}" if depth else "at the top level"
                problem = (
                    f"{quote(name)} is not read {where}, as there is a {'.'.join(keys)} table."
                )
                raise document.error_at(outer, name, f"{problem} Move it into that table.")
        outer = outer[inner]


def _is_misplaced(name: object, ours: list[str]) -> bool:
    """Out here the keys are the user's, and a short word such as `model` resembles many flags."""
    meant, word = near_miss(name, ours), str(name).rpartition(".")[2]
    return meant is not None and (len(meant) > _SHORT_WORD or word.lower() == meant.lower())


def _refuse_nested(
    document: Document, values: list[Any], section: Mapping[str, Any], ours: list[str], where: str
) -> None:
    """In TOML, a line added at the end lands in the last table, where nothing would read it.

    The first of `ours` is the version's key.
    """
    for table in containers(values):
        if not isinstance(table, dict) or (ours[0] in table and ours[0] in section):
            continue  # with a version of its own: another toolkit's settings, or a YAML anchor's
        for key in ours:
            if key in table and (key not in section or table[key] is not section[key]):
                problem = f"{quote(key)} is inside another table, and not read. Move it {where}."
                raise document.error_at(table, key, problem)
