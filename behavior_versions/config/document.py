"""A config file: its exact text, its values, and the line of each."""

import bisect
import functools
import os
import re
import stat
from collections.abc import Mapping
from typing import Any

from behavior_versions.config.tree import MAX_BYTES, Table, TextError
from behavior_versions.errors import ConfigError, printable, quote

BOM = "\ufeff"
FORMATS = {".toml": "toml", ".yaml": "yaml", ".yml": "yaml", ".json": "json"}


class EmptyError(ConfigError):
    """The file holds no keys."""


class Document:
    """The values of a file or a mapping. Offsets count from after any byte-order mark."""

    def __init__(self, name: str, content: str = "", format: str = "") -> None:
        self.name = name
        self.format = format
        self.bom = BOM if content.startswith(BOM) else ""
        self.text = content.removeprefix(BOM)
        self.root: Mapping[str, Any] = {}

    @functools.cached_property
    def line_starts(self) -> list[int]:
        return [0, *(end.end() for end in re.finditer(r"\r\n?|\n", self.text))]

    def line(self, offset: int) -> int:
        return bisect.bisect_right(self.line_starts, offset)

    def error(self, problem: object, offset: int | None = None) -> ConfigError:
        line = "" if offset is None else f":{self.line(offset)}"
        return ConfigError(f"{printable(self.name)}{line}: {problem}")

    def error_at(self, table: Mapping[str, Any], key: str, problem: object) -> ConfigError:
        place = table.places.get(key) if isinstance(table, Table) else None
        return self.error(problem, None if place is None else place.key)

    def refuse_repeated(self, table: Mapping[str, Any], key: str) -> None:
        if isinstance(table, Table) and key in table.repeated:
            first = self.line(table.places[key].key)
            raise self.error(
                f"{quote(key)} is given twice, first on line {first}. Keep one.",
                table.repeated[key].key,
            )


def load(config: str | os.PathLike[str] | Mapping[str, Any]) -> Document:
    """Read a TOML, YAML or JSON file, or wrap a mapping."""
    if isinstance(config, Mapping):
        document = Document("config")
        document.root = config
        return document
    if not isinstance(config, str | os.PathLike):
        raise ConfigError(f"{quote(config)} is no config. Give a file's path or a mapping.")
    return parse(os.fspath(config), read_text(config))


def parse(name: str, content: str) -> Document:
    """Read the content of a file of this name."""
    document = Document(name, content, FORMATS.get(os.path.splitext(name)[1].lower(), ""))
    try:
        root = _parse(document) if document.text.strip() else None
    except TextError as error:
        raise document.error(error, error.offset) from None
    if root is None or root == {}:
        raise EmptyError(document.error("the file has no keys. Give it a behavior_version."))
    if not isinstance(root, Table):
        raise document.error(f"the file holds {quote(root)}. A config maps keys to values.", 0)
    document.root = root
    return document


def _parse(document: Document) -> object:
    if document.format == "toml":
        from behavior_versions.config import toml

        return toml.parse(document.text)
    if document.format == "yaml":
        from behavior_versions.config import yaml

        return yaml.parse(document.text)
    if document.format == "json":
        from behavior_versions.config import json

        return json.parse(document.text)
    raise document.error(f"unknown type of config. End its name in one of: {', '.join(FORMATS)}.")


def read_text(path: str | os.PathLike[str]) -> str:
    """A file's exact text, with its line ends and its byte-order mark."""
    error = Document(os.fspath(path)).error
    try:
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):  # opening a pipe could wait for ever
            kind = "a directory" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise error(f"this is {kind}. Name a file.")
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise error("no such file. Check the path.") from None
    except OSError as fault:
        raise error(f"cannot be read: {fault.strerror}. Check the path and its rights.") from None
    if len(content) > MAX_BYTES:
        raise error(f"the file is past the limit of {MAX_BYTES // 2**20} MiB. Is it the right one?")
    if b"\0" in content:
        raise error("the file is binary or UTF-16. Save it as UTF-8 text.")
    try:
        text = content.decode()
    except UnicodeDecodeError as fault:
        before = Document(os.fspath(path), content[: fault.start].decode())
        raise before.error("this is not UTF-8. Save the file as UTF-8.", len(before.text)) from None
    if not text.removeprefix(BOM).strip():
        raise EmptyError(error("the file is empty. Give it a behavior_version."))
    return text
