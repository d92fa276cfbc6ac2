"""Choosing the target and the pins, splicing them in, and checking the result."""

from pathlib import Path
from typing import NamedTuple

from behavior_versions import ConfigError
from behavior_versions.config import Entry, same_otherwise, splice
from behavior_versions.document import Document, parse, read_text
from behavior_versions.errors import quote
from rfpad.core.source import Source
from rfpad.histories import Behavior, parse_behavior
from rfpad.upgrade.checker.pins import Pin, keeps_outputs, pins_to_keep
from rfpad.upgrade.migration.result import Migration
from rfpad.upgrade.readers import config, kind_of, returnn

_LAYERS_NAMED = 3


class _Reading(NamedTuple):
    source: Source
    document: Document
    keys: tuple[str, ...] = ()
    pinned: bool = True


def migrate(path: Path, to: str | None = None) -> Migration:
    """Raise a config's version, and pin the flags that would or might change an output.

    Args:
        path: A TOML, YAML, JSON or RETURNN config.
        to: A version of the file's history, `"latest"`, or a behavior spelt out. By default it is
            the newest version that the history models.
    """
    if kind_of(path) in ("onnx", "mxnet"):
        raise Document(str(path)).error(
            "a model file has no place for a version or pins, so it cannot be migrated. Run "
            "`rfpad check` on it, and put the pins that it lists in the config that runs the model."
        )
    before = read_text(path)
    reading = _read(path, before)
    source, document = reading.source, reading.document
    old = source.behavior
    if old is None or source.doubts:
        raise document.error(f"not migrated. {' '.join(source.doubts)}")
    try:
        target, asked = _target(source, old, to)
        pins = pins_to_keep(source, old, target)
        if refused := [name for name in pins if name in asked]:
            raise ConfigError(
                f"{refused[0]}, as --to sets it, may change an output. Leave it out of --to, or "
                "write it in yourself."
            )
    except ConfigError as error:
        raise document.error(f"not migrated: {error}") from None

    new = target.with_flags(**{name: pin.value for name, pin in pins.items()})
    entries = [Entry(name, pin.value, _reason(pin, old)) for name, pin in pins.items()]
    entries += [
        Entry(name, value, "Chosen in the migration; it changes no output.")
        for name, value in asked.items()
        if name in new.pins and name not in source.pins
    ]
    after = before
    if new != old or not reading.pinned:
        after = splice(document, reading.keys, old, new, entries)
        _check_result(path, reading, after, old, new, entries)
    return Migration(path, old, new, pins, source.notes + _notes(source, new, to), before, after)


def _read(path: Path, content: str) -> _Reading:
    if kind_of(path) == "returnn":
        return _Reading(*returnn.parse(str(path), content))
    settings = config.settings_of(parse(str(path), content))
    return _Reading(config.source_of(settings), settings.document, settings.keys, settings.pinned)


def _target(source: Source, old: Behavior, to: str | None) -> tuple[Behavior, dict[str, bool]]:
    """The behavior to move to, with the file's pins, and the flags that `to` itself sets."""
    history, order = type(old), old.versions.index
    modelled = max((each for each in old.versions if each not in old.unmodelled), key=order)
    if to is None:
        target = history.at(max(modelled, old.version, key=order))
    elif to.strip().lower() in ("latest", f"{old.history}:latest"):
        target = history.at(old.versions[-1])
    else:
        target = parse_behavior(to) if ":" in to else history.parse(to)
    if type(target) is not history:
        raise ConfigError(
            f"the file is at {old}, and a migration stays in one history. To see what a port to "
            f"{target.history} changes, run `rfpad check --to {target}`."
        )
    if order(target.version) < order(old.version):
        raise ConfigError(
            f"the file is at version {old.version}, and a migration never lowers it. To see what "
            f"version {target.version} changes, run `rfpad check --to {target}`."
        )
    if crossed := old.unmodelled_on_way_to(target):
        raise ConfigError(
            f"the way from {old.version} to {target.version} crosses versions whose changes rfpad "
            f"does not model: {', '.join(map(str, crossed))}. Review those in the toolkit's own "
            "notes and raise the version yourself, or give --to a version before them."
        )
    asked = target.parse_pins(to) if to else {}
    for name, value in asked.items():
        if source.pins.get(name, value) != value:
            raise ConfigError(f"the file pins {name}, and its pins are kept. Leave it out of --to.")
        if name not in source.pins and any(each.part_of == name for each in old.flags.values()):
            raise ConfigError(f"{name} reaches beyond conv and pool. Leave it out of --to.")
    return history.at(target.version, **{**asked, **source.pins}), asked


def _reason(pin: Pin, old: Behavior) -> str:
    layers = ", ".join(quote(layer) for layer in pin.layers[:_LAYERS_NAMED])
    if len(pin.layers) > _LAYERS_NAMED:
        layers += f" and {len(pin.layers) - _LAYERS_NAMED} more"
    verb = "would" if pin.proved else "might"
    return f"As at version {old.version}: without it, {layers or 'outputs'} {verb} change."


def _check_result(
    path: Path, reading: _Reading, after: str, old: Behavior, new: Behavior, entries: list[Entry]
) -> None:
    try:
        result = _read(path, after)
    except ConfigError:
        result = None
    added = {entry.key: entry.value for entry in entries}
    if (
        result is None
        or (result.pinned, result.source.behavior) != (True, new)
        or result.source.pins != {**reading.source.pins, **added}
        or not same_otherwise(reading.document, result.document, reading.keys, list(added))
    ):
        pins = "".join(f", {key} to {quote(value)}" for key, value in added.items())
        raise reading.document.error(
            "not migrated: as the file is written, its version cannot be raised with all else "
            f"left alone (is it shared with another key?). Set it to {new.version}{pins} yourself."
        )
    if not keeps_outputs(result.source, old, new):
        raise reading.document.error(
            f"not migrated: no pins are known to keep every output at version {new.version}. "
            "Run `rfpad check` to see why."
        )


def _notes(source: Source, new: Behavior, to: str | None) -> tuple[str, ...]:
    notes = []
    if source.layers and source.origin == "config":
        notes.append("The pins cover the layers that the file lists, and no others.")
    if to is None and new.version != new.versions[-1]:
        notes.append(
            f"rfpad does not model what versions after {new.version} change, so it stops there."
        )
    return tuple(notes)
