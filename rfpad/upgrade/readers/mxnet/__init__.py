"""Read the convs and pools of an MXNet symbol file. Importing this costs next to nothing."""

import re
from pathlib import Path

from behavior_versions.config import MAX_BYTES, Document, read_text
from rfpad.core.source import Source

__all__ = ["is_symbol_file", "read"]

_NODES = re.compile(rb'"nodes"\s*+:\s*+\[')
_SYMBOL_KEYS = re.compile(rb'"(?:arg_nodes|mxnet_version)"\s*+:|"op"\s*+:\s*+"null"')


def is_symbol_file(path: Path) -> bool:
    """Whether a file, even a broken one, is a symbol file rather than a config. Never raises."""
    start = _start_of(path)
    if start is None or b'"behavior_version"' in start:
        return False
    is_json = start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
    has_graph = is_json and _NODES.search(start) and _SYMBOL_KEYS.search(start)
    return bool(has_graph) or path.name.lower().endswith("-symbol.json")


def read(path: Path) -> Source:
    """Read the layers of a symbol file, and the release that saved it."""
    from rfpad.upgrade.readers.mxnet.graph import source_of

    start = _start_of(path)
    if start is not None and not start.strip():
        raise Document(str(path)).error("the file is empty. Save or copy the symbol again.")
    return source_of(Document(str(path), read_text(path), "json"))


def _start_of(path: Path) -> bytes | None:
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return file.read(MAX_BYTES)
    except (OSError, ValueError):
        return None
