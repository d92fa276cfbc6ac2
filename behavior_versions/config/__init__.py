"""Reading and editing TOML, YAML and JSON configs, with the position of every value."""

from behavior_versions.config.document import FORMATS, Document, load, parse, read_text
from behavior_versions.config.indirection import find_indirection
from behavior_versions.config.json import parse as parse_json
from behavior_versions.config.settings import VERSION_KEY, Config, read_config, tables_named
from behavior_versions.config.splice import Entry
from behavior_versions.config.tree import (
    MAX_BYTES,
    Array,
    Table,
    Tagged,
    TextError,
    containers,
)

__all__ = [
    "FORMATS",
    "MAX_BYTES",
    "VERSION_KEY",
    "Array",
    "Config",
    "Document",
    "Entry",
    "Table",
    "Tagged",
    "TextError",
    "containers",
    "find_indirection",
    "load",
    "parse",
    "parse_json",
    "read_config",
    "read_text",
    "tables_named",
]
