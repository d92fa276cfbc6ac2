"""These names have moved to `behavior_versions.config`."""

from behavior_versions.config import MAX_BYTES, Array, Table, TextError
from behavior_versions.config import Location as Place

__all__ = ["MAX_BYTES", "Array", "Place", "Table", "TextError"]
