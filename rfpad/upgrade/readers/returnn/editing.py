"""Writing a version and pins into a RETURNN config, with every other byte left as it is."""

import ast
import collections
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from behavior_versions.config import Document, Entry
from behavior_versions.errors import ConfigError, printable
from rfpad.histories.returnn.keys import NESTED_FLAGS, option_value
from rfpad.upgrade.readers.returnn.config import ReturnnConfig
from rfpad.upgrade.readers.returnn.options import find_option
from rfpad.upgrade.readers.returnn.syntax import Binding, Syntax, items

_LINE_END = re.compile(r"\r\n?|\n|\Z")


class _Edit(NamedTuple):
    start: int
    end: int
    text: str


def rewrite(name: str, content: str, version: object, entries: Sequence[Entry]) -> str:
    """Return the config's content at the new version, with the entries as pins."""
    document = Document(name, content, "python")
    config = ReturnnConfig(document)
    syntax, anchor = config.syntax, config.versions[0]
    edits = [
        _replacement(syntax, binding, version)
        for binding in config.versions
        if syntax.constant(binding.value) != version
    ]
    additions: dict[ast.AST, list[Entry]] = collections.defaultdict(list)
    for entry in entries:
        places: list[tuple[ast.AST, Binding | None]]
        if entry.key in NESTED_FLAGS:
            dicts = find_option(entry.key, syntax, config.namespace).dicts
            places = [(place.holder, place.binding) for place in dicts if place.value is None]
        else:
            places = [(anchor.container, config.namespace.only(entry.key))]
        value = option_value(entry.key, bool(entry.value))
        for container, binding in places:
            if binding is None:
                additions[container].append(entry._replace(value=value))
            else:  # it is set to None
                edits.append(_replacement(syntax, binding, value))
    for container, added in additions.items():
        if container is syntax.module:
            edits.append(_statements_after(syntax, anchor, added))
        else:
            after = anchor if container is anchor.container else None
            edits.append(_items_in(syntax, container, added, after))

    pieces, done = [document.bom], 0
    for start, end, text in sorted(edits):
        pieces += [document.text[done:start], text]
        done = end
    content = "".join(pieces) + document.text[done:]
    _check(config, content, {entry.key for entry in entries})
    return content


def without_key(name: str, content: str, key: str) -> str:
    """Return the config's content without the lines of a top-level assignment."""
    document = Document(name, content, "python")
    config = ReturnnConfig(document)
    binding = config.namespace.only(key)
    if binding is None or not isinstance(statement := binding.start, ast.stmt):
        raise ConfigError("it is no plain assignment")
    if any(
        isinstance(node, ast.Name) and node.id == key and isinstance(node.ctx, ast.Load)
        for node in config.syntax.parents
    ):
        raise ConfigError("other code reads it")
    starts = [*document.line_starts, len(document.text)]
    first, last = statement.lineno - 1, statement.end_lineno or statement.lineno
    content = document.bom + document.text[: starts[first]] + document.text[starts[last] :]
    _check(config, content, {key})
    return content


def _spelt(syntax: Syntax, value: object) -> str:
    return json.dumps(value) if syntax.is_json else repr(value)


def _replacement(syntax: Syntax, binding: Binding, value: object) -> _Edit:
    return _Edit(syntax.start(binding.value), syntax.end(binding.value), _spelt(syntax, value))


def _newline(syntax: Syntax) -> str:
    first = _LINE_END.search(syntax.document.text)
    return first[0] if first and first[0] else "\n"


def _statements_after(syntax: Syntax, version: Binding, entries: Sequence[Entry]) -> _Edit:
    body, last = syntax.module.body, version.start
    assert isinstance(last, ast.stmt)
    for statement in body[body.index(last) + 1 :]:
        if statement.lineno != last.end_lineno:  # otherwise a semicolon joins them
            break
        last = statement
    line_end = _LINE_END.search(syntax.document.text, syntax.end(last))
    assert line_end is not None
    lines = (f"{each.key} = {each.value!r}  # {printable(each.comment)}" for each in entries)
    text = "".join(_newline(syntax) + line.removesuffix("  # ") for line in lines)
    return _Edit(line_end.start(), line_end.start(), text)


def _items_in(
    syntax: Syntax, holder: ast.AST, entries: Sequence[Entry], after: Binding | None
) -> _Edit:
    """Add items to a dict. By default they go first, so that a later `**other` still wins."""
    assert isinstance(holder, ast.Dict | ast.Call)
    text, is_call = syntax.document.text, isinstance(holder, ast.Call)
    form = "{}={}" if is_call else '"{}": {}'
    added = [form.format(each.key, _spelt(syntax, each.value)) for each in entries]
    if after is not None:
        comma, end = f",{_space_before(syntax, syntax.start(after.start))}", syntax.end(after.value)
        return _Edit(end, end, "".join(comma + each for each in added))
    opening = text.index("(" if is_call else "{", syntax.start(holder)) + 1
    if not (holder.keywords if isinstance(holder, ast.Call) else holder.keys):
        return _Edit(opening, opening, ", ".join(added))
    first = len(text) - len(text[opening:].lstrip())
    comma = f",{_space_before(syntax, first)}"
    return _Edit(first, first, "".join(each + comma for each in added))


def _space_before(syntax: Syntax, offset: int) -> str:
    """What separates an item from the one before it: a new line with its indent, or a space."""
    document = syntax.document
    indent = document.text[document.line_starts[document.line(offset) - 1] : offset]
    return " " if indent.strip() else _newline(syntax) + indent


def _check(before: ReturnnConfig, content: str, keys: set[str]) -> None:
    """Parse the result, and refuse it unless only the version and these keys differ."""
    document = before.document
    try:
        after = ReturnnConfig(Document(document.name, content, document.format))
        if list(_outline(before, keys)) == list(_outline(after, keys)):
            return
    except ConfigError:
        pass
    raise ConfigError("another statement would change too")


def _outline(config: ReturnnConfig, keys: set[str]) -> Iterator[object]:
    """Each node's type and plain fields, apart from the version's value and the pins."""
    bindings = [each for node in config.syntax.parents for each in items(node)]
    bindings += [each for found in config.namespace.plain.values() for each in found]
    skipped: set[ast.AST] = {each.value for each in config.versions}
    skipped |= {node for each in bindings if each.name in keys for node in (each.start, each.value)}
    pending: list[ast.AST] = [config.syntax.module]
    while pending:
        node = pending.pop()
        pending += [child for child in ast.iter_child_nodes(node) if child not in skipped]
        fields = (value for _, value in ast.iter_fields(node))
        yield type(node), [value for value in fields if not isinstance(value, ast.AST | list)]
