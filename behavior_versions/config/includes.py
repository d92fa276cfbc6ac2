"""Finding the other files that a config includes, without running the tool that composes it."""

import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from behavior_versions.config.document import FORMATS, Document, EmptyError, parse, read_text
from behavior_versions.config.tree import Array, Table, Tagged, containers, values_with_offsets
from behavior_versions.errors import ConfigError

MAX_INCLUDED_FILES = 200

_INCLUDE_KEY = re.compile(
    r"_*(?:bases?|base_configs?|extends?|imports?|includes?|inherits?(?:_from)?|parent)_*", re.I
)
_PACKAGE_HEADER = re.compile(r"^\s*#\s*@package\s+(?!_global_\s*$)", re.MULTILINE)
"""With this comment, Hydra puts a file's keys somewhere else than at the top level."""


class Include(NamedTuple):
    """A reference from one config to another."""

    name: str
    line: int
    wins: bool = False
    """Its values replace those of the including file."""
    is_optional: bool = False
    is_base: bool = False
    """It is a plain name in Hydra's `defaults`, so its keys are merged in at the same level."""


class IncludedFile(NamedTuple):
    """A file that a config includes, directly or through other files."""

    through: Include
    """The reference in the main config that leads to it. `is_base` holds for every step."""
    document: Document | ConfigError
    """Its content, or the reason why it cannot be read."""


def included_files(document: Document) -> list[IncludedFile]:
    """Read the files that a config includes, at any depth, in the order that Hydra merges them."""
    main, count = Path(document.name), itertools.count()

    def follow(include: Include, chain: list[Path], through: Include) -> Iterator[IncludedFile]:
        # A file that is included twice is merged twice, so only a circle is cut short.
        path = _locate(include.name, chain[-1].parent, main.parent)
        if include.is_optional if path is None else path.resolve() in map(Path.resolve, chain):
            return
        try:
            if path is None or next(count) >= MAX_INCLUDED_FILES:
                raise ConfigError("it is not beside this file, or too many files are included")
            other = _read(path)
        except ConfigError as error:
            yield IncludedFile(through, error)
            return
        is_base = through.is_base and include.is_base and not _PACKAGE_HEADER.search(other.text)
        inner, through = list(_includes(other)), through._replace(is_base=is_base)
        for each in (each for each in inner if not each.wins):
            yield from follow(each, [*chain, path], through)
        yield IncludedFile(through, other)
        for each in (each for each in inner if each.wins):
            yield from follow(each, [*chain, path], through)

    return [found for each in _includes(document) for found in follow(each, [main], each)]


def _includes(document: Document) -> Iterator[Include]:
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
                yield Include(name, document.line(root.locations[key].key), is_optional=not is_file)
    for each in containers([root]):
        if isinstance(each, Table) and each.opening and each.tag.startswith("!include:"):
            yield Include(each.tag.partition(":")[2], document.line(each.opening.key))
    for value, offset in values_with_offsets(root):
        if isinstance(value, Tagged) and re.match(r"!(?:inc|include|import)\b", value.tag):
            yield Include(value.tag.partition(":")[2] or str(value.value), document.line(offset))


def _hydra_defaults(document: Document, defaults: Array) -> Iterator[Include]:
    wins = False
    for entry, start in zip(defaults, defaults.starts, strict=True):
        wins |= entry == "_self_"
        if isinstance(entry, str) and entry != "_self_":
            is_base = not re.search("[/@]", entry) and not _PACKAGE_HEADER.search(document.text)
            yield Include(entry.partition("@")[0], document.line(start), wins, is_base=is_base)
        for key, options in entry.items() if isinstance(entry, Mapping) else ():
            *keywords, group = key.partition("@")[0].split() or [""]
            if group.strip("/").partition("/")[0] == "hydra":  # Hydra's own settings
                continue
            for option in options if isinstance(options, list) else [options]:
                if option is not None:
                    name, is_optional = f"{group}/{option}", "optional" in keywords
                    yield Include(name, document.line(start), wins, is_optional)


def _locate(name: str, folder: Path, root: Path) -> Path | None:
    # Hydra starts a path with a slash to mean the folder of the main config.
    for start in (folder / name, root / name.lstrip("/")):
        for path in (Path(f"{start}{suffix}") for suffix in ("", ".yaml", *FORMATS)):
            try:
                if path.suffix.lower() in FORMATS and path.is_file():
                    return path
            except (OSError, ValueError):  # the text is no path
                return None
    return None


def _read(path: Path) -> Document:
    try:
        return parse(str(path), read_text(path))
    except EmptyError:
        return Document(str(path))
