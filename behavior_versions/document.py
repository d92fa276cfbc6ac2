"""These names have moved to `behavior_versions.config`."""

from behavior_versions.config import Document, load, parse, read_text

__all__ = ["Document", "load", "parse", "read_text"]
