"""What every parser gives: plain dicts and lists that also know their entries' offsets."""

from collections.abc import Iterator
from typing import Any, NamedTuple

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 100
MAX_NUMBER_LENGTH = 500


class Location(NamedTuple):
    """Where an entry is written, as offsets into the text."""

    key: int
    start: int
    """The value's first character."""
    end: int
    inline: bool = False
    """It stands between braces, so a neighbour takes a comma and no line of its own."""
    prefix: str = ""
    """The dotted keys in front of its name, as written."""
    header: bool = False
    """A TOML `[header]` names it."""
    merged: bool = False
    """It is written in another YAML mapping."""


class Table(dict[str, Any]):
    """A mapping from a config file, which also knows where each entry is written.

    Example:
        >>> from behavior_versions.config import parse
        >>> parse("a.toml", "rate = 0.1").root.locations["rate"].start
        7
    """

    def __init__(self, opening: Location | None = None) -> None:
        self.opening = opening
        """Its opening brace or its header."""
        self.tag = ""
        """Its YAML tag, such as `!new:torch.nn.Conv1d`."""
        self.locations: dict[str, Location] = {}
        self.repeated: dict[str, Location] = {}
        """The second place of each key that is given twice."""

    def add(self, key: str, value: object, location: Location) -> None:
        """Add an entry. If the key is there already, only note where it is repeated."""
        if key in self:
            self.repeated.setdefault(key, location)
        else:
            self[key], self.locations[key] = value, location


class Array(list[Any]):
    """A list from a config file, which also knows the offset of each item.

    Example:
        >>> from behavior_versions.config import parse
        >>> parse("a.toml", "size = [3, 5]").root["size"].starts
        [8, 11]
    """

    def __init__(self) -> None:
        self.starts: list[int] = []

    def add(self, value: object, start: int) -> None:
        """Append an item that is written at this offset."""
        self.append(value)
        self.starts.append(start)


class Tagged:
    """A YAML value with a tag of the user's own. What it means is up to the user's program.

    Example:
        >>> from behavior_versions.config import parse
        >>> parse("a.yaml", "size: !ref <width>").root["size"].tag
        '!ref'
    """

    def __init__(self, tag: str, value: object) -> None:
        self.tag, self.value = tag, value

    def __repr__(self) -> str:
        return f"{self.tag} {self.value!r}"


class TextError(Exception):
    """A syntax error or a broken limit, at an offset of the text.

    Example:
        >>> TextError(7, "a value is missing.").offset
        7
    """

    def __init__(self, offset: int, problem: str) -> None:
        super().__init__(problem)
        self.offset = offset


def containers(values: list[Any]) -> Iterator[dict[str, Any] | list[Any]]:
    """Walk through nested tables and lists.

    Args:
        values: The values to start from. This list is emptied.

    Yields:
        Each table and list at any depth, once even if YAML aliases repeat it.

    Example:
        >>> list(containers([{"size": [3]}]))
        [{'size': [3]}, [3]]
    """
    seen: set[int] = set()
    while values:
        value = values.pop()
        if isinstance(value, dict | list) and id(value) not in seen:
            seen.add(id(value))
            yield value
            values.extend(value.values() if isinstance(value, dict) else value)


def values_with_offsets(root: object) -> Iterator[tuple[object, int]]:
    """Yield each value of a file, at any depth, with the offset of its key or list item."""
    for each in containers([root]):
        if isinstance(each, Table):
            yield from ((value, each.locations[key].key) for key, value in each.items())
        elif isinstance(each, Array):
            yield from zip(each, each.starts, strict=True)


def check_depth(depth: int, offset: int) -> None:
    if depth > MAX_DEPTH:
        raise TextError(offset, f"nesting is past the limit of {MAX_DEPTH} levels. Flatten it.")


def check_number(start: int, end: int) -> None:
    """Python refuses to read or print the longest numbers."""
    if end - start > MAX_NUMBER_LENGTH:
        raise TextError(
            start, f"a number is past the limit of {MAX_NUMBER_LENGTH} digits. Shorten or quote it."
        )
