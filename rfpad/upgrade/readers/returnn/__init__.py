"""Reads and edits RETURNN configs, in Python and in JSON. A config is parsed, and never run."""

from pathlib import Path

from behavior_versions import ConfigError
from behavior_versions.config import Document, read_text
from rfpad.core.source import Source
from rfpad.upgrade.readers.returnn.config import ReturnnConfig
from rfpad.upgrade.readers.returnn.detection import (
    are_keys_of_config,
    has_marks_of_config,
    is_json_config,
    may_set_keys,
)
from rfpad.upgrade.readers.returnn.editing import rewrite

__all__ = ["is_json_config", "looks_like_config", "parse", "read", "rewrite"]


def looks_like_config(path: Path) -> bool:
    """Whether a search should check a file. The reader itself finds the keys that it sets."""
    if has_marks_of_config(path):
        return True
    try:
        text = read_text(path)
        if not may_set_keys(path, text):
            return False
        config = ReturnnConfig(Document(str(path), text, "python"))
    except ConfigError:
        return False
    namespace = config.namespace
    includes_another = path.suffix.lower() == ".config" and bool(namespace.writes_of_any_key)
    keys = {*namespace.plain, *namespace.unclear}
    return bool(config.versions) or includes_another or are_keys_of_config(path, keys)


def read(path: Path) -> Source:
    """Read the behavior and the pins of a RETURNN config. Its layers cannot be read."""
    return parse(str(path), read_text(path))[0]


def parse(name: str, content: str) -> tuple[Source, Document]:
    """Read a config's text, which comes from a file of this name."""
    document = Document(name, content, "python")
    return ReturnnConfig(document).source(), document
