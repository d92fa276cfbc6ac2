"""One node of a symbol file, whose attributes are all strings."""

import math
import re
from typing import Any

from behavior_versions.config import Document, Table
from behavior_versions.errors import ConfigError, quote, suggest

_ATTRIBUTE_KEYS = ("param", "attr", "attrs")
"""The keys that may hold a node's attributes, oldest first. Old files use two of them."""
_SWITCHES = {"true": True, "1": True, "false": False, "0": False, "none": None}
_KINDS: dict[type, str] = {str: "a string", list: "a list", Table: "an object"}


def field(document: Document, table: Table, key: str, kind: type, default: Any = None) -> Any:
    """Return a key's value, and check its type. Without a default, the key must exist."""
    document.refuse_repeated(table, key)
    if key not in table:
        if default is not None:
            return default
        start = table.opening.start if table.opening else None
        raise document.error(f'"{key}" is missing. Save the symbol again with MXNet.', start)
    if not isinstance(table[key], kind):
        problem = f"{quote(key)} is {quote(table[key])}. Use {_KINDS[kind]}."
        raise document.error_at(table, key, problem)
    return table[key]


class SymbolNode:
    def __init__(self, document: Document, table: Table, start: int) -> None:
        self._document, self._table, self._start = document, table, start
        self.op: str = field(document, table, "op", str)
        self.name: str = field(document, table, "name", str, "") or self.op
        self.subgraphs: list[object] = field(document, table, "subgraphs", list, [])
        self._attributes = [field(document, table, key, Table, Table()) for key in _ATTRIBUTE_KEYS]

    @property
    def line(self) -> int:
        return self._document.line(self._start)

    def inputs(self, nodes_before: int) -> list[tuple[int, int]]:
        """Return, for each input, the index of its node and of that node's output."""
        entries = field(self._document, self._table, "inputs", list)
        for entry in entries:
            is_entry = isinstance(entry, list) and [type(n) for n in entry[:2]] == [int, int]
            if not (is_entry and 0 <= entry[0] < nodes_before):
                problem = f"holds {quote(entry)}. Use [node, output], of a node that comes earlier."
                raise self.error("inputs", problem)
        return [(node, output) for node, output, *_ in entries]

    def has(self, name: str) -> bool:
        return any(name in table for table in self._attributes)

    def text(self, name: str, default: str = "") -> str:
        values = {field(self._document, t, name, str) for t in self._attributes if name in t}
        if len(values) > 1:
            raise self.error(name, "is given twice, with two values. Keep one.")
        return str(values.pop()).strip() if values else default

    def choice(self, name: str, known: tuple[str, ...]) -> str:
        """Read an attribute that must be one of the known names. The first is the default."""
        text = self.text(name, known[0])
        if text not in known:
            raise self.error(name, f"{quote(text)} is unknown. {suggest(text, known)}")
        return text

    def switch(self, name: str) -> bool | None:
        text = self.text(name, "None")
        if text.lower() not in _SWITCHES:
            raise self.error(name, f'is {quote(text)}. Use "True" or "False".')
        return _SWITCHES[text.lower()]

    def number(self, name: str, default: float = math.nan) -> float:
        """Read a number. Anything else gives NaN, which proves nothing about a sign."""
        try:
            return float(self.text(name, str(default)))
        except ValueError:
            return math.nan

    def integers(self, name: str) -> list[int]:
        """Read a tuple as any front end writes it: `(3, 3)`, `[3,3]`, `(3L,)` or `3`."""
        text = self.text(name)
        inner = text[1:-1].strip() if text[:1] + text[-1:] in ("()", "[]") else text
        if inner in ("", "None"):
            return []
        items = [item.strip() for item in inner.removesuffix(",").split(",")]
        if not all(re.fullmatch(r"-?[0-9]{1,19}L?", item) for item in items):
            raise self.error(name, f'is {quote(text)}. Use whole numbers, as in "(3, 3)".')
        return [int(item.removesuffix("L")) for item in items]

    def error(self, key: str, problem: str) -> ConfigError:
        places = (t.locations[key].key for t in (*self._attributes, self._table) if key in t)
        message = f"node {quote(self.name)}: {key} {problem}"
        return self._document.error(message, next(places, self._start))
