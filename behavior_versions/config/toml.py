"""TOML: `tomllib` judges the syntax and reads the values, and a scanner finds their places."""

import re
import tomllib
from typing import Any

from behavior_versions.config.tree import (
    Array,
    Location,
    Table,
    TextError,
    check_depth,
    check_number,
)
from behavior_versions.errors import printable, quote

_BASIC = r'"(?:[^"\\\n]++|\\.)*+"'
_LITERAL = r"'[^'\n]*+'"
_GAP = re.compile(r"(?:\s++|#[^\n]*+)*+")
_KEY = re.compile(rf"[ \t]*+([\w-]++|{_BASIC}|{_LITERAL})[ \t]*+")
_STRING = re.compile(
    r'"""(?:[^"\\]++|\\[\s\S]|"(?!""))*+"{3,5}|' + r"'''(?:[^']++|'(?!''))*+'{3,5}|"
    rf"{_BASIC}|{_LITERAL}"
)
_BARE = re.compile(r"[\w:.+-]++(?: \d[\w:.+-]*+)?")  # a date may have a space before its time


def parse(text: str) -> Table:
    # The scanner goes first: it holds the limits that keep tomllib quick.
    scanner = _Scanner(text)
    try:
        root = scanner.document()
    except _LostError:
        _load(text)
        raise TextError(scanner.at, "this TOML cannot be followed. Write it more simply.") from None
    _fill(root, _load(text))
    return root


def _load(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        problem, _, where = str(error).rpartition(" (at ")
        if line := re.match(r"line (\d+)", where):
            offset = len(text) - len(text.split("\n", int(line[1]) - 1)[-1])
        else:
            offset, problem = len(text.rstrip()), f"{problem} at the file's end"
        written = text[text.rfind("\n", 0, offset) + 1 :].partition("\n")[0].strip()
        raise TextError(
            offset, f"not valid TOML: {printable(problem[:200])}. Correct {quote(written)}."
        ) from None


def _fill(tree: Any, values: Any) -> Any:
    if not isinstance(tree, Table | Array):
        return values
    container: Any = tree
    for key in tree if isinstance(tree, Table) else range(len(tree)):
        container[key] = _fill(container[key], values[key])
    return tree


class _LostError(Exception):
    """The text is no TOML here; tomllib says why."""


class _Scanner:
    """Builds the tree, with `None` for each scalar."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0

    def document(self) -> Table:
        root = table = Table()
        depth = 1
        while self._skip_gap() < len(self.text):
            if self.text.startswith("[", self.at):
                table, depth = self._header(root)
            else:
                self._assignment(table, depth, inline=False)
        return root

    def _header(self, root: Table) -> tuple[Table, int]:
        start = self.at
        brackets = 2 if self.text.startswith("[[", start) else 1
        self.at += brackets
        *outer, (name, prefix) = self._keys(1)
        self._expect("]" * brackets)
        location = Location(start, start, self.at, prefix=prefix, header=True)
        parent = self._descend(root, outer, location)
        if name not in parent:
            parent.add(name, Array() if brackets == 2 else Table(), location)
        table = parent[name]
        if brackets == 2 and isinstance(table, Array):
            table.add(Table(), start)
            table = table[-1]
        if not isinstance(table, Table) or table.opening is not None:
            raise _twice(name, start)
        table.opening = location
        return table, len(outer) + 1 + brackets

    def _assignment(self, table: Table, depth: int, *, inline: bool) -> None:
        key = self.at
        *outer, (name, prefix) = self._keys(depth)
        self._expect("=")
        start = self._skip_gap()
        value = self._value(depth + len(outer) + 1)
        location = Location(key, start, self.at, inline, prefix)
        table = self._descend(table, outer, location)
        if name in table:
            raise _twice(name, key)
        table.add(name, value, location)

    def _descend(self, table: Table, keys: list[tuple[str, str]], location: Location) -> Table:
        for name, prefix in keys:
            if name not in table:
                table.add(name, Table(), location._replace(prefix=prefix))
            inner = table[name]
            table = inner[-1] if isinstance(inner, Array) and inner else inner
            if not isinstance(table, Table):
                raise _twice(name, location.key)
        return table

    def _keys(self, depth: int) -> list[tuple[str, str]]:
        """Each part of a dotted key, with the text in front of it."""
        start = self.at
        keys: list[tuple[str, str]] = []
        while match := _KEY.match(self.text, self.at):
            check_depth(depth + len(keys), start)
            name = match[1]
            if name[0] in "\"'":
                try:
                    (name,) = tomllib.loads(f"{name} = 0")
                except tomllib.TOMLDecodeError:
                    break
            keys.append((name, self.text[start : match.start(1)].lstrip()))
            self.at = match.end()
            if not self._take("."):
                return keys
        raise _LostError

    def _value(self, depth: int) -> Table | Array | None:
        start = self.at
        if self._take("["):
            check_depth(depth, start)
            array = Array()
            while self._has_more("]"):
                item = self.at
                array.add(self._value(depth + 1), item)
            return array
        if self._take("{"):
            check_depth(depth, start)
            table = Table(Location(start, start, self.at, inline=True))
            while self._has_more("}"):
                self._assignment(table, depth, inline=True)
            return table
        if match := _BARE.match(self.text, start):
            check_number(start, match.end())
        elif not (match := _STRING.match(self.text, start)):
            raise _LostError
        self.at = match.end()
        return None

    def _has_more(self, closing: str) -> bool:
        self._skip_gap()
        self._take(",")
        self._skip_gap()
        return not self._take(closing)

    def _skip_gap(self) -> int:
        if gap := _GAP.match(self.text, self.at):
            self.at = gap.end()
        return self.at

    def _take(self, token: str) -> bool:
        found = self.text.startswith(token, self.at)
        self.at += found * len(token)
        return found

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise _LostError


def _twice(name: str, offset: int) -> TextError:
    return TextError(offset, f"{quote(name)} is given twice. Keep one.")
