"""Reads a TOML, YAML or JSON config: its behavior, and the layers that it lists."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from behavior_versions import Behavior
from behavior_versions.config import (
    MAX_BYTES,
    VERSION_KEY,
    Array,
    Config,
    Document,
    Table,
    find_indirection,
    load,
)
from behavior_versions.errors import ConfigError, near_miss, printable, quote, suggest
from rfpad.core.layer import ARGUMENTS, OPS, ArgumentError, describe
from rfpad.core.limits import check_limits
from rfpad.core.source import FoundLayer, Inputs, Source, Unreadable
from rfpad.histories import has_plan
from rfpad.settings import SETTING
from rfpad.upgrade.readers import toolkits
from rfpad.upgrade.readers.stray_layers import stray_layer_lines

_LAYERS = "layers"
_INPUT_KEYS = ("size", "lengths", "nonnegative")
_SWITCHES = ("channels_last", "nonnegative", "ceil_mode", "count_include_pad")
_PER_AXIS = ("kernel", "size", "stride", "dilation", "output_padding", "padding")
_OUR_TABLE = r"""(?imx)
    ^[ \t]*+ \[*+ [ \t"']*+ (?:tool[ \t"'.]++)? rfpad [ \t"']*+ (?:\] | \.[\w"' \t]++[]=])
    | (?<![\w/.-]) rfpad ["']? [ \t]*+ [:=] (?:\s++|\#.{0,200}+\n)*+ \{? [\s"']*+ (?:layers\b|\})
"""
"""A header, a dotted key or a table with nothing but layers; not a dependency on rfpad."""
_OUR_OP = rf"""(?i)(?<![\w-])op["']?[ \t]*+[:=][ \t"']*+(?:{"|".join(OPS)})\b"""


class ConfigReading(NamedTuple):
    """All that was read from a config."""

    source: Source
    config: Config[Behavior]
    version_doubts: tuple[str, ...]
    """The doubts about the version itself, which stop a migration."""


def read(path: Path, history: str = "") -> Source:
    """Read the behavior, the pins and the layers of a config file."""
    return read_document(load(path), history).source


def read_document(document: Document, history: str = "") -> ConfigReading:
    """Read a parsed config. `history` is the one that the user has named, if any."""
    config, doubts, others, owners = toolkits.read_settings(document, history)
    indirection = find_indirection(config)
    config, notes = indirection.config, indirection.notes
    version_doubts = (*doubts, *indirection.doubts)
    is_known = not indirection.hides_version and len(owners) == 1
    if is_known and (note := old_version_note(config.behavior)):
        notes.append(note)
    if is_known and not config.pinned:
        notes.append(
            f"The file has no {config.key}, so it is taken to be at version "
            f"{config.behavior.version}. If the environment gives it another, write that one in."
        )
    behavior = config.behavior if is_known else None
    source = Source(document.name, (), "config", behavior, config.pins, (*notes,), version_doubts)
    source = source._replace(other_histories=others, owners=owners)
    if has_plan(type(config.behavior)):
        source = _with_layers(source, config, indirection.included)
    return ConfigReading(source, config, version_doubts)


def old_version_note(behavior: Behavior) -> str | None:
    """Tell the user to move on, if a config's version is deprecated or retired."""
    if behavior.version not in behavior.retired + behavior.deprecated:
        return None
    status = "retired" if behavior.version in behavior.retired else "deprecated"
    return f"Version {behavior.version} is {status}. `rfpad migrate` moves the file on."


def _with_layers(source: Source, config: Config[Behavior], included: list[Document]) -> Source:
    document, notes, doubts = config.document, [*source.notes], [*source.doubts]
    listed = _listed_layers(config)
    if not listed and document.root.get(_LAYERS) not in (None, []):
        notes.append(
            f'"{_LAYERS}" is no list of tables with an op, so it is taken to be your own key.'
        )
    layers = []
    for index, (table, start) in enumerate(zip(listed, listed.starts, strict=True)):
        if not isinstance(table, Table):
            problem = f'"{_LAYERS}" holds {quote(table)}. Make each layer a table with an op.'
            raise document.error(problem, start)
        layers.append(_found_layer(document, table, start, f"{_LAYERS}[{index}]"))
    for each in (document, *included):
        if lines := stray_layer_lines(each, listed if each is document else []):
            where = "Line" if each is document else f"In {printable(each.name)}, line"
            doubts.append(
                f'{where} {min(lines)} lists a layer outside "{_LAYERS}", where it is not read. '
                f'Move it into "{_LAYERS}", at the top level or in the rfpad table, or run '
                "`rfpad audit` on the model."
            )
    return source._replace(layers=(*layers,), notes=(*notes,), doubts=(*doubts,))


def mentions_rfpad(path: Path) -> bool:
    """Whether a file, even a broken one, has a key of ours or a near miss of one."""
    text = peek(path)
    if re.search(_OUR_TABLE, text) or (_LAYERS in text and re.search(_OUR_OP, text)):
        return True
    ours = [VERSION_KEY, *SETTING.registry.spellings()]
    keys = set(re.findall(r"(?<![\w-])([\w-]{9,40}+)[\"']?[ \t]*+[:=]", text))
    if any(near_miss(key, ours) for key in keys):
        return True
    own_keys = (re.escape(toolkit.key) for toolkit in toolkits.known_toolkits())
    if not any(re.search(rf"(?<![\w-]){key}[\"']?[ \t]*+[:=]", text) for key in set(own_keys)):
        return False
    try:  # a toolkit's own key may be a common word, so its place has to be right too
        return bool(toolkits.toolkits_in(load(path)))
    except ConfigError:
        return True


def peek(path: Path) -> str:
    """Return the start of a file as text, without comment lines. It is empty if unreadable."""
    try:
        if not path.is_file():
            return ""
        with path.open("rb") as file:
            content = file.read(MAX_BYTES)
    except OSError:
        return ""
    # Without its zeros UTF-16 is legible enough to be reported, and not skipped.
    text = content.replace(b"\0", b"").decode("utf-8-sig", errors="ignore")
    return re.sub(r"(?m)^[ \t]*+#(?!!).*", "", re.sub(r"\r\n?", "\n", text))


def _listed_layers(config: Config[Behavior]) -> Array:
    document, root = config.document, config.document.root
    for key, value in root.items():
        if key != _LAYERS and _looks_like_layers(value) and near_miss(key, [_LAYERS]):
            raise document.error_at(
                root, key, f"unknown key {quote(key)}. {suggest(key, [_LAYERS])}"
            )
    holders = [config.section] if config.keys and _LAYERS in config.section else []
    document.refuse_repeated(root, _LAYERS)
    top = root.get(_LAYERS)
    if _looks_like_layers(top) or (not config.keys and _looks_like_broken_layers(top)):
        holders.append(root)
    if not holders:
        return Array()
    if len(holders) > 1:
        problem = f'"{_LAYERS}" is given twice: here and in the rfpad table. Keep one.'
        raise document.error_at(root, _LAYERS, problem)
    document.refuse_repeated(holders[0], _LAYERS)
    listed = holders[0][_LAYERS]
    if not isinstance(listed, Array):
        problem = f'"{_LAYERS}" is no list. Make it a list of tables (in TOML, [[{_LAYERS}]]).'
        raise document.error_at(holders[0], _LAYERS, problem)
    return listed


def _looks_like_layers(value: object) -> bool:
    tables = value if isinstance(value, list) else [value]
    return any(
        isinstance(key, str) and key.lower() in ("op", "kernel")
        for table in tables
        if isinstance(table, Mapping)
        for key in table
    )


def _looks_like_broken_layers(value: object) -> bool:
    """Layers that are cut short before their op, or use another toolkit's words."""
    return isinstance(value, list) and any(
        set(table) <= {"name", *_INPUT_KEYS}
        or any(str(key).startswith(("kernel", "stride", "padding")) for key in table)
        for table in value
        if isinstance(table, Mapping)
    )


def _found_layer(document: Document, table: Table, start: int, name: str) -> FoundLayer:
    for key in table.repeated:
        document.refuse_repeated(table, key)
    try:
        name = _text(table, "name") if "name" in table else name
        return _layer(table, name)._replace(line=document.line(start))
    except ArgumentError as error:
        location = table.locations.get(error.argument)
        raise document.error(
            f"layer {quote(name)}: {error}", start if location is None else location.key
        ) from None
    except _UnknownKeyError as error:
        raise document.error_at(table, error.key, f"layer {quote(name)}: {error}") from None


class _UnknownKeyError(ConfigError):
    def __init__(self, key: str, fix: str) -> None:
        super().__init__(f"unknown key {quote(key)}. {fix}")
        self.key = key


def _layer(table: Table, name: str) -> FoundLayer:
    if "op" not in table:
        for key in table:
            if near_miss(key, ["op"]):
                raise _UnknownKeyError(key, suggest(key, ["op"]))
        raise ArgumentError("op", f"is missing. Give one of: {', '.join(OPS)}.")
    op = _text(table, "op")
    if op.lower() in OPS:
        op = op.lower()
    else:
        if meant := near_miss(re.sub(r"(?i)_?[123]d", "", op), OPS):
            raise ArgumentError("op", f'{quote(op)} is unknown. Did you mean "{meant}"?')
        reason = (
            f"rfpad does not know the op {quote(op)}. If it pads or pools, list it as one of "
            f"{', '.join(OPS)}, or run `rfpad audit` on the model."
        )
        return FoundLayer(name, op, Unreadable(reason))

    takes = list(dict.fromkeys([*(["kernel"] if op.startswith("conv") else []), *ARGUMENTS[op]]))
    _check_keys(table, op, takes)
    rank = _rank(table)
    layer = describe(op, rank, **{key: table[key] for key in takes if key in table})
    sizes = _sizes(table.get("size", "any"), rank)
    check_limits(layer, sizes)
    lengths, unsaid = table.get("lengths", True), {key for key in _INPUT_KEYS if key not in table}
    if lengths is True:
        unsaid.add("ragged")
    nonnegative = table.get("nonnegative", False)
    inputs = Inputs(sizes, _ragged(lengths, rank), nonnegative, frozenset(unsaid))
    return FoundLayer(name, op, layer, inputs)


def _ragged(value: Any, rank: int) -> int:
    axes = value if isinstance(value, list) else [value] * rank
    if len(axes) != rank or not all(isinstance(each, bool) for each in axes):
        raise ArgumentError(
            "lengths", f"is {quote(value)}. Use true or false, without quotes, or one per axis."
        )
    if axes != sorted(axes, reverse=True):
        raise ArgumentError("lengths", "is false before a true. The first axes have the lengths.")
    return sum(axes)


def _check_keys(table: Table, op: str, takes: list[str]) -> None:
    known = ["name", "op", *takes, "channels_last", *_INPUT_KEYS]
    for key, value in table.items():
        if key not in known:
            if key == "kernel" or any(key in others for others in ARGUMENTS.values()):
                raise _UnknownKeyError(key, f"{op} takes only {', '.join(takes)}.")
            raise _UnknownKeyError(key, suggest(key, known))
        left_to_behavior = key == "count_include_pad" and value is None
        if key in _SWITCHES and not isinstance(value, bool) and not left_to_behavior:
            raise ArgumentError(key, f"is {quote(value)}. Use true or false, without quotes.")
    if "kernel" in takes and "kernel" not in table:
        raise ArgumentError("kernel", "is missing. Give a number, or one for each axis.")


def _text(table: Table, key: str) -> str:
    value = table[key]
    if not isinstance(value, str) or not value.strip():
        raise ArgumentError(key, f"is {quote(value)}. Use text, in quotes.")
    return value


def _rank(table: Table) -> int:
    for key in _PER_AXIS:
        if isinstance(values := table.get(key), list):
            if not 1 <= len(values) <= 3:
                raise ArgumentError(key, f"has {len(values)} values. Give 1 to 3, one per axis.")
            return len(values)
    return 1


def _sizes(value: Any, rank: int) -> tuple[int | None, ...]:
    sizes = value if isinstance(value, list) else [value] * rank
    if len(sizes) != rank:
        raise ArgumentError("size", f"has {len(sizes)} values. Give {rank}, one per axis.")
    for size in sizes:
        is_name = isinstance(size, str) and not re.fullmatch(r"[-+\d.\s]*", size)
        if not is_name and (type(size) is not int or size < 1):
            raise ArgumentError(
                "size", f'is {quote(size)}. Use a whole number of 1 or more, or a name such as "T".'
            )
    return tuple(None if isinstance(size, str) else size for size in sizes)
