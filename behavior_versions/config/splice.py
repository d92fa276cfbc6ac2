"""Writing a version and flags into a config's text, with every other byte left as it is."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from behavior_versions.config.document import Document
from behavior_versions.config.tree import Location, Table
from behavior_versions.errors import printable
from behavior_versions.moves import named_history
from behavior_versions.registry import Behavior
from behavior_versions.values import split_commas

_Edit = tuple[int, int, str]
"""The start and end of the text that goes, and the text that comes."""


class Entry(NamedTuple):
    """A key to add to a config, with its value and a comment.

    Example:
        >>> Entry("rf_use_mask", False).spelt("yaml")
        'rf_use_mask: false'
    """

    key: str
    value: Any
    """A value that JSON can hold."""
    comment: str = ""

    def spelt(self, format: str) -> str:
        """Write the key and its value in `"toml"`, `"yaml"`, `"json"` or `"python"`."""
        if format == "python":
            return f"{self.key} = {self.value!r}"
        if format == "toml" and _holds_null(self.value):
            pin = f",{self.key}={json.dumps(self.value)}"
            return f"# TOML has no null, so write the version as text that ends in {pin}"
        key = json.dumps(self.key) if format == "json" else self.key
        return f"{key}{' =' if format == 'toml' else ':'} {_literal(self.value, format)}"


def splice(
    document: Document,
    keys: Sequence[str],
    key: str,
    old: Behavior,
    new: Behavior,
    flags: Sequence[Entry],
    *,
    names_history: bool = False,
) -> str:
    """Return a config's content with a new version under `key`, and these flags beside it.

    `keys` is the path to the table. With `names_history` the version is written as in `"mel:4"`.
    A config can be written in too many ways to trust this edit blindly, so read the result back.
    """
    table = _table_at(document, keys)
    location, value = table.locations.get(key), table.get(key)
    # TOML has no null, so such a pin goes into the version's text.
    nulls = [each for each in flags if document.format == "toml" and _holds_null(each.value)]
    flags = [each for each in flags if each not in nulls]
    is_respelt = bool(nulls) or (names_history and not named_history(value))
    version: object = new.version
    if is_respelt or isinstance(value, str):
        own = "".join(str(value).partition(",")[1:])
        added = "".join(f",{each.key}={json.dumps(each.value)}" for each in nulls)
        version = f"{new.history}:{new.version}{own}{added}"
    if location is None or location.merged:
        edits = _add_first(document, table, [Entry(key, version), *flags])
    else:
        raised = _raised(document.text[location.start : location.end], value, old, new)
        written = _literal(version, document.format) if is_respelt else raised
        edits = [(location.start, location.end, written)]
        edits += _add_after(document, location, flags) if flags else []
    return _edited(document, edits)


def without_flag(
    document: Document, keys: Sequence[str], key: str, spellings: Collection[str]
) -> str:
    """Return a config's content without a flag, as a key and in the version's text.

    As with `splice`, read the result back.
    """
    table = _table_at(document, keys)
    own = {name: location for name, location in table.locations.items() if not location.merged}
    edits = [_removal(document, own[name]) for name in spellings if name in own]
    if key in own and isinstance(table[key], str):
        parts = split_commas(table[key])
        kept = [part for part in parts if part.partition("=")[0].strip() not in spellings]
        if kept != parts:
            edits.append((own[key].start, own[key].end, _literal(",".join(kept), document.format)))
    return _edited(document, edits)


def _table_at(document: Document, keys: Sequence[str]) -> Table:
    table: Any = document.root
    for name in keys:
        table = table[name]
    assert isinstance(table, Table)
    return table


def _removal(document: Document, location: Location) -> _Edit:
    """Take an entry's lines, or between braces the entry and one comma."""
    text, line_start = document.text, _line_start(document, location.key)
    if not location.inline:
        # A YAML block ends where the next key starts.
        end = location.start + len(text[location.start : location.end].rstrip())
        following = document.line_starts[document.line(end) :]
        return line_start, following[0] if following else len(text), ""
    if after := re.compile(r"\s*,\s*").match(text, location.end):
        return location.key, after.end(), ""
    return len(text[: location.key].rstrip().removesuffix(",")), location.end, ""


def _edited(document: Document, edits: Sequence[_Edit]) -> str:
    pieces, done = [document.bom], 0
    for start, end, replacement in sorted(edits, key=lambda edit: edit[0]):
        pieces += [document.text[done:start], replacement]
        done = end
    return "".join(pieces) + document.text[done:]


def same_otherwise(
    old: Document, new: Document, keys: Sequence[str], edited: Sequence[str]
) -> bool:
    """Whether two configs differ in nothing but the edited keys of one table."""

    def without(table: Any, way: Sequence[str]) -> object:
        if not isinstance(table, dict):
            return table
        if way:
            return {**table, way[0]: without(table.get(way[0]), way[1:])}
        return {key: value for key, value in table.items() if key not in edited}

    # Unlike ==, repr tells 1 from true, and finds nan equal to itself.
    return repr(without(old.root, keys)) == repr(without(new.root, keys))


def _raised(written: str, value: object, old: Behavior, new: Behavior) -> str:
    """The version's text with the new number, in the same quotes and with the same history."""
    if old.version == new.version:
        return written
    number = re.compile(rf"(?<![\w.&*-]){re.escape(str(old.version))}(?![\w.])")
    if number.search(written):
        return number.sub(str(new.version), written, count=1)
    if isinstance(value, str):
        return json.dumps(number.sub(str(new.version), value, count=1))
    return str(new.version)


def _add_after(document: Document, location: Location, entries: Sequence[Entry]) -> list[_Edit]:
    if location.inline:
        comma = _comma(document, location.key)
        added = "".join(comma + _spell(document, each, location.prefix) for each in entries)
        return [
            *_comments_above(document, location.key, entries),
            (location.end, location.end, added),
        ]
    return [_lines_after(document, location, _lines(document, location, entries))]


def _add_first(document: Document, table: Table, entries: Sequence[Entry]) -> list[_Edit]:
    own = [location for location in table.locations.values() if not location.merged]
    first = min((location for location in own if not location.header), default=None)
    if first is not None and first.inline:
        comma = _comma(document, first.key)
        added = "".join(_spell(document, each, first.prefix) + comma for each in entries)
        return [*_comments_above(document, first.key, entries), (first.key, first.key, added)]
    if first is not None:
        return [_lines_before(document, first, _lines(document, first, entries))]
    if (opening := table.opening) is not None and opening.inline:
        added = ", ".join(_spell(document, each, "") for each in entries)
        return [*_comments_above(document, opening.key, entries), (opening.end, opening.end, added)]
    header = opening or min(own)
    lines = _lines(document, header._replace(prefix=""), entries)
    if opening is not None:
        return [_lines_after(document, opening, lines)]
    # Only the headers of tables beneath it make this TOML table exist.
    name = header.prefix.rstrip(" \t").removesuffix(".")
    return [_lines_before(document, header, [*([f"[{name}]"] if name else []), *lines, ""])]


def _spell(document: Document, entry: Entry, prefix: str) -> str:
    return (prefix if document.format == "toml" else "") + entry.spelt(document.format)


def _literal(value: object, format: str) -> str:
    """Write a value so that any reader of the format gets it back."""
    if isinstance(value, list):
        return f"[{', '.join(_literal(each, format) for each in value)}]"
    if isinstance(value, dict):
        sign = " = " if format == "toml" else ": "
        pairs = (sign.join(_literal(each, format) for each in pair) for pair in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, float) and format == "toml":
        return repr(value)
    if isinstance(value, float) and format == "yaml":  # to YAML 1.1, 1e-05 without a dot is text
        return re.sub(r"^(-?\d+)e", r"\1.0e", repr(value)).replace("inf", ".inf")
    if format == "json":
        return json.dumps(value)
    # JSON escapes a character past U+FFFF as two surrogates, which TOML and YAML refuse.
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


def _holds_null(value: object) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return value is None or any(map(_holds_null, parts))


def _lines(document: Document, neighbour: Location, entries: Sequence[Entry]) -> list[str]:
    indent = "" if document.format == "python" else _indent(document, neighbour.key)
    return [
        indent
        + _spell(document, each, neighbour.prefix)
        + (f"  # {printable(each.comment)}" if each.comment else "")
        for each in entries
    ]


def _lines_after(document: Document, location: Location, lines: list[str]) -> _Edit:
    end = location.end + len(re.split("[\r\n]", document.text[location.end :], maxsplit=1)[0])
    newline = _newline(document, end)
    return end, end, "".join(newline + line for line in lines)


def _lines_before(document: Document, location: Location, lines: list[str]) -> _Edit:
    starts = document.line_starts
    index = above = document.line(location.key) - 1
    while above and document.text[starts[above - 1] : starts[above]].lstrip().startswith("#"):
        above -= 1
    # Comments stay with the key below them, unless they head the file.
    start = starts[above or index]
    newline = _newline(document, start)
    return start, start, "".join(line + newline for line in lines)


def _comments_above(document: Document, offset: int, entries: Sequence[Entry]) -> list[_Edit]:
    if document.format == "json":
        return []
    start, indent = _line_start(document, offset), _indent(document, offset)
    newline = _newline(document, offset)
    comments = [f"# {each.key}: {printable(each.comment)}" for each in entries if each.comment]
    return [(start, start, "".join(indent + comment + newline for comment in comments))]


def _comma(document: Document, offset: int) -> str:
    """What parts entries between braces: a line each, if the one at this offset has its own."""
    before = document.text[_line_start(document, offset) : offset]
    return ", " if before.strip() else f",{_newline(document, offset)}{before}"


def _line_start(document: Document, offset: int) -> int:
    return document.line_starts[document.line(offset) - 1]


def _indent(document: Document, offset: int) -> str:
    before = document.text[_line_start(document, offset) : offset]
    return before[: len(before) - len(before.lstrip())]


def _newline(document: Document, offset: int) -> str:
    ending = re.compile(r"\r\n?|\n")
    found = ending.search(document.text, offset) or ending.search(document.text)
    return found[0] if found else "\n"
