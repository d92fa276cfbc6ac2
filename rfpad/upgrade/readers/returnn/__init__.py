"""Reads and edits RETURNN configs, in Python and in JSON. A config is parsed, and never run."""

from pathlib import Path

from behavior_versions.config import Document, read_text
from rfpad.core.source import Source
from rfpad.upgrade.readers.returnn.config import ReturnnConfig
from rfpad.upgrade.readers.returnn.detection import is_json_config, looks_like_config
from rfpad.upgrade.readers.returnn.editing import rewrite

__all__ = ["is_json_config", "looks_like_config", "parse", "read", "rewrite"]


def read(path: Path) -> Source:
    """Read the behavior and the pins of a RETURNN config. Its layers cannot be read."""
    return parse(str(path), read_text(path))[0]


def parse(name: str, content: str) -> tuple[Source, Document]:
    """Read a config's text, which comes from a file of this name."""
    document = Document(name, content, "python")
    return ReturnnConfig(document).source(), document
