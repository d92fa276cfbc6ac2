"""Finding where a config's meaning depends on more than its own plain values.

Tools such as Hydra and SpeechBrain compute values from other keys, and merge in other files. An
edit of the version can then change more than the version, or the version can stand elsewhere.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from behavior_versions.config.document import FORMATS, Document, EmptyError, parse, read_text
from behavior_versions.config.settings import VERSION_KEY, Config, containers
from behavior_versions.config.tree import Array, Table, Tagged
from behavior_versions.errors import ConfigError, printable, quote

MAX_INCLUDED_FILES = 200

_INCLUDE_KEY = re.compile(
    r"_*(?:bases?|base_configs?|extends?|imports?|includes?|inherits?(?:_from)?|parent)_*", re.I
)
_PLACEHOLDER = re.compile(r"[${<%@]")
"""Every template language in use marks a reference with one of these."""


class Indirection(NamedTuple):
    """What a config takes from its other keys and from other files."""

    doubts: list[str]
    """The reasons why raising the version in this file might do something else as well."""
    hides_version: bool
    """The version that the program runs at may stand in another file."""
    included: list[Document]
    """The files that it includes, at any depth."""


class _Include(NamedTuple):
    name: str
    line: int
    wins: bool = False
    """Its values replace those of the including file."""
    is_optional: bool = False


def find_indirection(config: Config[Any]) -> Indirection:
    """Look for values that are computed from the version, and for included files that set it.

    Args:
        config: What a file says itself.

    Returns:
        The doubts, and the included files. Those are read and never run.
    """
    document = config.document
    flags = config.behavior.spellings()
    # A flag that the file sets keeps its value. Any other one may be added as a pin.
    keys = [VERSION_KEY, *(name for name in flags if name not in config.section)]
    doubts = [*_shared_version(config), *_computed(document, keys, config.keys, "Line")]
    hides_version, included = False, []
    root = Path(document.name).parent
    pending = [(each, each, root) for each in _includes(document)]
    seen = {Path(document.name).resolve()}
    for first, include, folder in pending:
        where = f"Line {first.line} includes {quote(include.name)}"
        path = _locate(include.name, folder, root)
        if (path is None and include.is_optional) or (path and path.resolve() in seen):
            continue
        try:
            if path is None or len(seen) > MAX_INCLUDED_FILES:
                raise ConfigError("it is not beside this file, or too many files are included")
            seen.add(path.resolve())
            other = _read_included(path)
        except ConfigError as error:
            hides_version |= not config.pinned or first.wins
            doubts.append(
                f"{where}, which cannot be read: {str(error).rstrip('.')}. It may set the version "
                "or a flag. Use the composed config instead, such as Hydra's .hydra/config.yaml."
            )
            continue
        included.append(other)
        pending += [(first, each, path.parent) for each in _includes(other)]
        doubts += _computed(other, keys, config.keys, f"In {printable(other.name)}, line")
        tables = [each for each in containers([other.root]) if isinstance(each, dict)]
        for key in (VERSION_KEY, *flags):
            is_replaced = key in config.section and not first.wins
            if not is_replaced and any(key in table for table in tables):
                hides_version |= key == VERSION_KEY
                doubts.append(
                    f"{where}, which sets {key}. Set it in this file instead, so that its value "
                    "is the one that counts (in Hydra, with _self_ last in the defaults)."
                )
    return Indirection(list(dict.fromkeys(doubts))[:3], hides_version, included)


def _shared_version(config: Config[Any]) -> Iterator[str]:
    """A YAML anchor on the version gives its number to other keys too."""
    document, section = config.document, config.section
    if document.format != "yaml" or not isinstance(section, Table) or not config.pinned:
        return
    place = section.places[VERSION_KEY]
    anchor = re.search(r"&([^\s,\]}]+)", document.text[place.start : place.end])
    if anchor and re.search(rf"\*{re.escape(anchor[1])}(?![^\s,\]}}])", document.text):
        yield (
            f"Line {document.line(place.key)} shares the version with other keys, through the "
            f"anchor {quote(anchor[1])}. Give those keys their own values."
        )


def _computed(
    document: Document, keys: list[str], table: tuple[str, ...], lead: str
) -> Iterator[str]:
    names = rf"(?<!\w)(?:{'|'.join(map(re.escape, keys))})(?!\w)"
    # A reference to the toolkit's whole table takes the version along.
    whole = rf"|[{{<:.\s]{re.escape(table[-1])}\s*[}}>,\[]" if table else ""
    pattern = re.compile(names + whole)
    for value, offset in _scalars(document):
        is_tagged = isinstance(value, Tagged)
        text = value.value if isinstance(value, Tagged) else value
        is_template = isinstance(text, str) and (is_tagged or _PLACEHOLDER.search(text))
        if is_template and (found := pattern.search(str(text))):
            name = found[0].strip("{}<>:.,[ \t")
            yield (
                f"{lead} {document.line(offset)} computes a value from {name}, so that value "
                "would change with it. Write in the value that it has today."
            )


def _scalars(document: Document) -> Iterator[tuple[object, int]]:
    for each in containers([document.root]):
        if isinstance(each, Table):
            yield from ((value, each.places[key].key) for key, value in each.items())
        elif isinstance(each, Array):
            yield from zip(each, each.starts, strict=True)


def _includes(document: Document) -> Iterator[_Include]:
    root = document.root
    if not isinstance(root, Table):
        return
    if document.format == "yaml" and isinstance(defaults := root.get("defaults"), Array):
        yield from _hydra_defaults(document, defaults)
    for key in filter(_INCLUDE_KEY.fullmatch, root):
        for name in root[key] if isinstance(root[key], list) else [root[key]]:
            if isinstance(name, str):
                # Without a config's suffix, such a value is more likely no file at all.
                is_file = Path(name).suffix.lower() in FORMATS
                yield _Include(name, document.line(root.places[key].key), is_optional=not is_file)
    for each in containers([root]):
        if isinstance(each, Table) and each.opening and each.tag.startswith("!include:"):
            yield _Include(each.tag.partition(":")[2], document.line(each.opening.key))
    for value, offset in _scalars(document):
        if isinstance(value, Tagged) and re.match(r"!(?:inc|include|import)\b", value.tag):
            yield _Include(value.tag.partition(":")[2] or str(value.value), document.line(offset))


def _hydra_defaults(document: Document, defaults: Array) -> Iterator[_Include]:
    wins = False
    for entry, start in zip(defaults, defaults.starts, strict=True):
        wins |= entry == "_self_"
        if isinstance(entry, str) and entry != "_self_":
            yield _Include(entry.partition("@")[0], document.line(start), wins)
        for key, options in entry.items() if isinstance(entry, Mapping) else ():
            *keywords, group = key.partition("@")[0].split() or [""]
            if group.strip("/").partition("/")[0] == "hydra":  # Hydra's own settings
                continue
            for option in options if isinstance(options, list) else [options]:
                if option is not None:
                    name, is_optional = f"{group}/{option}", "optional" in keywords
                    yield _Include(name, document.line(start), wins, is_optional)


def _locate(name: str, folder: Path, root: Path) -> Path | None:
    # Hydra starts a path with a slash to mean the folder of the main config.
    for start in (folder / name, root / name.lstrip("/")):
        for path in (Path(f"{start}{suffix}") for suffix in ("", *FORMATS)):
            try:
                if path.suffix.lower() in FORMATS and path.is_file():
                    return path
            except (OSError, ValueError):  # the text is no path
                return None
    return None


def _read_included(path: Path) -> Document:
    try:
        return parse(str(path), read_text(path))
    except EmptyError:
        return Document(str(path))
