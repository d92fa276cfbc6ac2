"""Finding where a config's meaning depends on more than its own plain values.

Tools such as Hydra and SpeechBrain compute values from other keys, and merge in other files. An
edit of the version can then change more than the version, or the version can stand elsewhere.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from behavior_versions.config.document import Document
from behavior_versions.config.includes import included_files
from behavior_versions.config.settings import Config
from behavior_versions.config.tree import Table, Tagged, containers, values_with_offsets
from behavior_versions.errors import ConfigError, printable, quote

_DOUBTS_SHOWN = 3
_PLACEHOLDER = re.compile(r"[${<%@]")
"""Every template language in use marks a reference with one of these."""


class Indirection(NamedTuple):
    """What a config takes from its other keys and from other files."""

    config: Config[Any]
    """The config, with the version and the flags that it inherits from Hydra's `defaults`."""
    notes: list[str]
    """What it inherits, and from which files."""
    doubts: list[str]
    """The reasons why raising the version in this file might do something else as well."""
    hides_version: bool
    """The version that the program runs at may stand in another file, and is not known."""
    included: list[Document]
    """The files that it includes, at any depth."""


def find_indirection(config: Config[Any]) -> Indirection:
    """Look for values that are computed from the version, and for included files that set it.

    Args:
        config: What a file says itself.

    Returns:
        The composed config, the doubts, and the included files. Those are read and never run.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> setting = Setting(Demo, "DEMO_BEHAVIOR")
        >>> from behavior_versions.config import parse
        >>> config = setting.read(parse("a.yaml", "depth: ${behavior_version}"))
        >>> print(find_indirection(config).doubts[0])
        Line 1 computes a value from behavior_version, so that value would change with it. ...
    """
    document, files = config.document, included_files(config.document)
    flags = config.behavior.spellings()
    # A flag that the file sets keeps its value. Any other one may be added as a pin.
    keys = [config.key, *(name for name in flags if name not in config.section)]
    doubts = [*_shared_version(config), *_computed(document, keys, config.keys, "Line")]
    hides_version, included, inherited = False, [], {}
    for through, other in files:
        where = f"Line {through.line} includes {quote(through.name)}"
        if isinstance(other, ConfigError):
            hides_version |= not config.pinned or through.wins
            doubts.append(
                f"{where}, which cannot be read: {str(other).rstrip('.')}. It may set the version "
                "or a flag. Use the composed config instead, such as Hydra's .hydra/config.yaml."
            )
            continue
        included.append(other)
        doubts += _computed(other, keys, config.keys, f"In {printable(other.name)}, line")
        section = _valid_section(other, config) if through.is_base and not through.wins else None
        tables = [each for each in containers([other.root]) if isinstance(each, dict)]
        for key in (config.key, *flags):
            if key in config.section and not through.wins:
                continue
            if section and key in section:
                inherited[key] = section[key], other.name
            if any(key in table for table in tables if table is not section):
                hides_version |= key == config.key
                doubts.append(
                    f"{where}, which sets {key}. Set it in this file instead, so that its value "
                    "is the one that counts (in Hydra, with _self_ last in the defaults)."
                )
    notes = [
        f"{key} is taken from {printable(name)}, as Hydra composes the file."
        for key, (_, name) in inherited.items()
    ]
    if inherited:
        config = _composed(config, {key: value for key, (value, _) in inherited.items()})
    doubts = list(dict.fromkeys(doubts))[:_DOUBTS_SHOWN]
    return Indirection(config, notes, doubts, hides_version, included)


def _valid_section(base: Document, config: Config[Any]) -> Mapping[str, Any] | None:
    """Return a base's table at the place of the config's own, if its settings are valid."""
    section: Any = base.root
    for key in config.keys:
        section = section.get(key) if isinstance(section, Mapping) else None
    with contextlib.suppress(ConfigError):
        if isinstance(section, Mapping):
            _composed(config, section)
            return section
    return None


def _composed(config: Config[Any], inherited: Mapping[str, Any]) -> Config[Any]:
    """Return the config with the inherited version and flags. Its own ones win."""
    behavior, pinned = config.behavior, config.pinned
    flags = [(key, inherited[key]) for key in behavior.spellings() if key in inherited]
    pins = behavior.known_flags(flags)
    if config.key in inherited and not pinned:
        text, pinned = str(inherited[config.key]), True
        behavior = behavior.parse(text)
        pins = behavior.parse_pins(text) | pins
    pins |= config.pins
    return config._replace(behavior=behavior.at(behavior.version, **pins), pinned=pinned, pins=pins)


def _shared_version(config: Config[Any]) -> Iterator[str]:
    """A YAML anchor on the version, or on its table, gives the number to other keys too."""
    document, section = config.document, config.section
    if document.format != "yaml" or not isinstance(section, Table) or not config.pinned:
        return
    location = section.locations[config.key]
    anchor = re.search(r"&([^\s,\]}]+)", document.text[location.start : location.end])
    alias = anchor and re.search(rf"\*{re.escape(anchor[1])}(?![^\s,\]}}])", document.text)
    sharing = [
        value
        for value, _ in values_with_offsets(document.root)
        if isinstance(value, Table) and config.key in value
        if value.locations[config.key].key == location.key
    ]
    if alias or (len(sharing) > 1 and not location.merged):
        yield (
            f"Line {document.line(location.key)} shares the version with other keys, through a "
            "YAML anchor. Give those keys their own values."
        )


def _computed(
    document: Document, keys: list[str], table: tuple[str, ...], lead: str
) -> Iterator[str]:
    names = rf"(?<!\w)(?:{'|'.join(map(re.escape, keys))})(?!\w)"
    # A reference to the toolkit's whole table takes the version along.
    whole = rf"|[{{<:.\s]{re.escape(table[-1])}\s*[}}>,\[]" if table else ""
    pattern = re.compile(names + whole)
    for value, offset in values_with_offsets(document.root):
        is_tagged = isinstance(value, Tagged)
        text = value.value if isinstance(value, Tagged) else value
        is_template = isinstance(text, str) and (is_tagged or _PLACEHOLDER.search(text))
        if is_template and (found := pattern.search(str(text))):
            name = found[0].strip("{}<>:.,[ \t")
            yield (
                f"{lead} {document.line(offset)} computes a value from {name}, so that value "
                "would change with it. Write in the value that it has today."
            )
