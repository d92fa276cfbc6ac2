"""YAML, built from the parser's events: no tag is ever constructed, and no alias copied."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from behavior_versions.config.tree import (
    MAX_BYTES,
    MAX_DEPTH,
    MAX_NUMBER_LENGTH,
    Array,
    Location,
    Table,
    Tagged,
    TextError,
    check_depth,
)
from behavior_versions.errors import printable, quote

_STANDARD_TAG = "tag:yaml.org,2002:"
_WORDS = {
    spelling: value
    for value, words in ((True, "true yes on"), (False, "false no off"), (None, "null ~ "))
    for word in words.split(" ")
    for spelling in (word, word.title(), word.upper())
}
# YAML 1.1 and 1.2 disagree on 010 and 1:30, so those stay text, which no number accepts.
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]*(?:_[0-9]+)*|0x[0-9a-fA-F]+)")
_FLOAT = re.compile(
    r"[-+]?(?:(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)"
)
_INFINITY = re.compile(r"[-+]?\.(?:inf|Inf|INF)")


class _Node(NamedTuple):
    value: Any
    end: int
    size: int
    """About how many characters it has with every alias spelt out."""
    height: int = 0


def parse(text: str) -> object:
    events: Iterator[Any] = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    root = None
    try:
        for event in events:
            if isinstance(event, yaml.DocumentStartEvent):
                first = next(events)
                value = _Builder(events).node(first, 1).value
                if value is not None and root is not None:
                    raise TextError(
                        first.start_mark.index,
                        "a second YAML document starts here. Keep one document in a config.",
                    )
                root = root if value is None else value
    except yaml.MarkedYAMLError as error:
        problem = printable(" ".join(filter(None, (error.problem, error.context))))
        offset = min(error.problem_mark.index if error.problem_mark else 0, len(text.rstrip()))
        if "nesting depth" in problem:  # libyaml reads ahead, and may meet its own limit first
            check_depth(MAX_DEPTH + 1, offset)
        raise TextError(
            offset, f"not valid YAML: {problem}. Correct this line, or the one before."
        ) from None
    except yaml.reader.ReaderError as error:
        character = chr(max(error.character, 0))
        raise TextError(
            text.find(character), f"YAML allows no character {quote(character)}. Remove it."
        ) from None
    return root


def _is(event: object, kind: type) -> bool:
    """`isinstance` that does not narrow: in the stubs, an event's marks may be missing."""
    return isinstance(event, kind)


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self.events = events
        self.anchors: dict[str, _Node] = {}

    def node(self, event: Any, depth: int) -> _Node:
        start = event.start_mark.index
        if _is(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise TextError(
                    start,
                    f"the alias {quote(event.anchor)} has no finished anchor before it. "
                    "Define the anchor first, and not around its own alias.",
                )
            node = self.anchors[event.anchor]
            check_depth(depth + node.height - 1, start)
            return node._replace(end=event.end_mark.index)
        if _is(event, yaml.ScalarEvent):
            node = _Node(_scalar(event), event.end_mark.index, len(event.value) + 1)
        else:
            check_depth(depth, start)
            node = self._collection(event, depth)
        if event.anchor is not None:
            self.anchors[event.anchor] = node
        return node

    def _collection(self, opening: Any, depth: int) -> _Node:
        inline, start = bool(opening.flow_style), opening.start_mark.index
        collection: Table | Array = Array()
        if _is(opening, yaml.MappingStartEvent):
            collection = Table(Location(start, start, opening.end_mark.index, inline))
            collection.tag = opening.tag or ""
        merges: list[tuple[object, int]] = []
        size = height = 1
        while not _is(event := next(self.events), yaml.CollectionEndEvent):
            start = event.start_mark.index
            node = self.node(event, depth + 1)
            if isinstance(collection, Array):
                collection.add(node.value, start)
            else:
                size += node.size
                key = event.value if _is(event, yaml.ScalarEvent) else str(node.value)
                first = next(self.events)
                node = self.node(first, depth + 1)
                location = Location(start, first.start_mark.index, node.end, inline)
                if key == "<<":
                    merges.append((node.value, start))
                    collection.locations.setdefault(key, location)
                else:
                    collection.add(key, node.value, location)
            size, height = size + node.size, max(height, node.height + 1)
            if size > MAX_BYTES:
                raise TextError(
                    start,
                    "with its aliases spelt out, the file is past the limit of "
                    f"{MAX_BYTES // 2**20} MiB. Use fewer aliases.",
                )
        if isinstance(collection, Table):
            _merge(collection, merges)
        return _Node(collection, event.end_mark.index, size, height)


def _merge(table: Table, merges: list[tuple[object, int]]) -> None:
    """Add what `<<` brings in. A mapping's own keys win, and then the earlier of a list."""
    for value, offset in reversed(merges):
        for source in value if isinstance(value, Array) else [value]:
            if not isinstance(source, Table):
                raise TextError(offset, f'"<<" is {quote(source)}. Merge mappings only.')
            for key in source:
                if key not in table:
                    table.add(key, source[key], source.locations[key]._replace(merged=True))
                    if key in source.repeated:
                        table.repeated[key] = source.repeated[key]


def _scalar(event: Any) -> object:
    text: str = event.value
    tag = (event.tag or "").removeprefix(_STANDARD_TAG)
    if tag in ("str", "!") or (not tag and event.style):
        return text
    if tag not in ("", "bool", "float", "int", "null"):
        return Tagged(event.tag, text)
    if text in _WORDS:
        return _WORDS[text]
    if len(text) <= MAX_NUMBER_LENGTH and _INTEGER.fullmatch(text):
        return int(text, 0)
    if _INFINITY.fullmatch(text):
        return float(text.replace(".", ""))
    return float(text) if _FLOAT.fullmatch(text) else text
