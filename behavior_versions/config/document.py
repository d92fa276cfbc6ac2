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
    """The values of a config, with the file's exact text.

    `load` and `parse` return one. Offsets into `text` count from after any byte-order mark.

    Example:
        >>> document = parse("a.toml", "rate = 0.1")
        >>> document.root, document.format
        ({'rate': 0.1}, 'toml')
    """

    def __init__(self, name: str, content: str = "", format: str = "") -> None:
        self.name = name
        self.format = format
        self.bom = BOM if content.startswith(BOM) else ""
        self.text = content.removeprefix(BOM)
        self.root: Mapping[str, Any] = {}

    @functools.cached_property
    def line_starts(self) -> list[int]:
        """The offset at which each line starts."""
        return [0, *(end.end() for end in re.finditer(r"\r\n?|\n", self.text))]

    def line(self, offset: int) -> int:
        """Return the number of the line that an offset lies in, counting from 1."""
        return bisect.bisect_right(self.line_starts, offset)

    def error(self, problem: object, offset: int | None = None) -> ConfigError:
        """Build an error that names the file and, given an offset, the line."""
        line = "" if offset is None else f":{self.line(offset)}"
        return ConfigError(f"{printable(self.name)}{line}: {problem}")

    def error_at(self, table: Mapping[str, Any], key: str, problem: object) -> ConfigError:
        """Build an error that names the file, and the line of a table's key."""
        location = table.locations.get(key) if isinstance(table, Table) else None
        return self.error(problem, None if location is None else location.key)

    def refuse_repeated(self, table: Mapping[str, Any], key: str) -> None:
        """Raise `ConfigError` if a table has this key twice."""
        if isinstance(table, Table) and key in table.repeated:
            first = self.line(table.locations[key].key)
            raise self.error(
                f"{quote(key)} is given twice, first on line {first}. Keep one.",
                table.repeated[key].key,
            )


def load(config: str | os.PathLike[str] | Mapping[str, Any]) -> Document:
    """Read a TOML, YAML or JSON file, or wrap a mapping.

    Args:
        config: The file's path, or the mapping.

    Returns:
        The parsed config.

    Raises:
        ConfigError: The file cannot be read, or is not valid in its format.

    Example:
        >>> load({"behavior_version": 2}).root
        {'behavior_version': 2}
    """
    if isinstance(config, Mapping):
        document = Document("config")
        document.root = config
        return document
    if not isinstance(config, str | os.PathLike):
        raise ConfigError(f"{quote(config)} is no config. Give a file's path or a mapping.")
    return parse(os.fspath(config), read_text(config))


def parse(name: str, content: str) -> Document:
    """Parse the content of a config file.

    Args:
        name: The file's name. Its suffix decides the format, and errors mention it.
        content: The file's text.

    Returns:
        The parsed config.

    Raises:
        ConfigError: The text is not valid in its format, or holds no keys.

    Example:
        >>> parse("a.yaml", "rate: 0.1").root
        {'rate': 0.1}
    """
    document = Document(name, content, FORMATS.get(os.path.splitext(name)[1].lower(), ""))
    try:
        root = _parse(document) if document.text.strip() else None
    except TextError as error:
        raise document.error(error, error.offset) from None
    if root is None or root == {}:
        raise EmptyError(
            document.error("the file has no keys. Write its behavior version into it.")
        )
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
    """Read a UTF-8 file without changing its line ends or dropping its byte-order mark.

    Args:
        path: The file.

    Returns:
        Its exact text.

    Raises:
        ConfigError: The file is missing, unreadable, empty, too large or not UTF-8.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("a.toml").write_text("rate = 0.1")
        >>> read_text("a.toml")
        'rate = 0.1'
    """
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
        raise EmptyError(error("the file is empty. Write its behavior version into it."))
    return text
