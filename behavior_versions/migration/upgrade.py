"""Choosing the target and the pins, writing them into the text, and checking the result."""

import dataclasses
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from behavior_versions.config import Entry
from behavior_versions.errors import ConfigError, quote
from behavior_versions.flags import Version
from behavior_versions.lifecycle import status_in_words
from behavior_versions.migration.file import ConfigFile, Obstacle, Pin
from behavior_versions.migration.result import Migration
from behavior_versions.moves import is_latest, named_history, resolve_move
from behavior_versions.registry import Behavior

_LAYERS_NAMED = 3


def migrate(
    file: ConfigFile,
    new: object = None,
    accept: Version | Iterable[Version] = (),
    *,
    unneeded: Collection[str] = (),
    prune: Collection[str] = (),
) -> Migration:
    """Work out a config's text at a higher version, with the pins that keep its outputs.

    Args:
        file: The config.
        new: A version of the file's history, `"latest"`, a behavior, or a behavior's text. By
            default it is the newest version that can be reached without an obstacle.
        accept: The versions whose obstacles the user has dealt with.
        unneeded: Flags that the caller has shown not to matter. They get no pin, and stop nothing.
        prune: Pins to take out of the file. They count as unneeded.

    Returns:
        The checked migration. Nothing is written until its `write` is called.

    Raises:
        ConfigError: The migration cannot be done safely. The message says what to do instead.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> setting = Setting(Demo, "DEMO_BEHAVIOR")
        >>> from behavior_versions.config import parse
        >>> def read(content):
        ...     config = setting.read(parse("a.toml", content))
        ...     return ConfigFile(config.document, config.behavior, config.pins, read)
        >>> migrate(read("behavior_version = 1")).pins
        {'eps': 1e-05}
    """
    old, document = file.behavior, file.document
    if file.doubts:
        raise document.error(f"not migrated. {' '.join(file.doubts)}")
    try:
        accepted = _accepted_versions(old, accept)
        target, asked = _target(file, new)
        pruned = {old.flag_named(name).name for name in prune}
        unneeded = {old.flag_named(name).name for name in unneeded} | pruned

        def obstacles(end: Behavior) -> list[Obstacle]:
            found = (each for each in file.obstacles(end) if each.flag not in unneeded)
            return sorted(found, key=lambda each: old.versions.index(each.version))

        blocking: list[Obstacle] = []
        # An earlier target may meet a change that a later version would have undone.
        while stops := [each for each in obstacles(target) if each.version not in accepted]:
            blocking = list(dict.fromkeys([*stops, *blocking]))
            target = old.at(old.versions[old.versions.index(stops[0].version) - 1], **file.pins)
        if blocking and new is not None:
            raise ConfigError(_refusal(blocking, target.version))
        if new is not None and target.version in old.retired:
            raise ConfigError(f"{status_in_words(target)}. Give a newer version as --to.")
        crossed = obstacles(target)
        taken = {each.flag for each in crossed if each.flag} | unneeded
        baseline = dataclasses.replace(old, **{name: target.flag_values[name] for name in taken})
        pins = file.needed_pins(baseline, target)
        if refused := [name for name in pins if name in asked]:
            raise ConfigError(
                f"{refused[0]}, as --to sets it, may change an output. Leave it out of --to, or "
                "write it in yourself."
            )
    except ConfigError as error:
        raise document.error(f"not migrated: {error}") from None

    values = {name: pin.value for name, pin in pins.items()}
    result = target.with_flags(**values)
    chosen = {n: value for n, value in asked.items() if n in result.pins and n not in file.pins}
    reasons = {name: _reason(pin, old) for name, pin in pins.items()}
    reasons |= dict.fromkeys(chosen, "Chosen in the migration; it changes no output.")
    before = after = document.bom + document.text
    if result != old or not file.pinned:
        after = _checked_content(file, baseline, result, values | chosen, reasons)
    notes = [*file.notes, *(f"Accepted {each}" for each in _in_words(crossed))]
    removed = {}
    for name in (name for name in file.pins if name in pruned):
        try:
            after, result = _without_pin(file.reread(after), name)
            removed[name] = file.pins[name]
        except ConfigError:
            notes.append(f"The pin of {name} cannot be removed from this file. Remove it yourself.")
    if blocking:
        notes += _stop_notes(blocking, target.version)
    if status := status_in_words(result):
        notes.append(f"{status}.")
    path = Path(document.name)
    return Migration(
        path, old, result, values, tuple(notes), before, after, tuple(blocking), removed=removed
    )


def _without_pin(file: ConfigFile, name: str) -> tuple[str, Behavior]:
    content = file.without_pin(name)
    result, rest = file.reread(content), {n: value for n, value in file.pins.items() if n != name}
    expected = file.behavior.at(file.behavior.version, **rest)
    if result.doubts or (result.behavior, result.pins) != (expected, rest):
        raise ConfigError("it would not say what it should")
    return content, expected


def _accepted_versions(old: Behavior, accept: Version | Iterable[Version]) -> set[Version]:
    given = [accept] if isinstance(accept, int | str) else accept
    texts = [text for each in given for text in str(each).split(",")]
    try:
        return {old.parse(text).version for text in texts}
    except ConfigError as error:
        raise ConfigError(f"--accept: {error}") from None


def _target(file: ConfigFile, new: object) -> tuple[Behavior, dict[str, Any]]:
    """Return the behavior to move to, with the file's pins, and the flags that `new` sets."""
    old = file.behavior
    if named_history(new).lower() not in ("", old.history.lower()):
        raise ConfigError(
            f"the file is at {old}, and a migration stays in one history. To see what a port "
            f"changes, check the file with --to {quote(str(new))}."
        )
    target = resolve_move(old, new=new, pins=file.pins).new
    asked = {} if new is None or is_latest(new) else old.parse_pins(str(new))
    if old.versions.index(target.version) < old.versions.index(old.version):
        raise ConfigError(
            f"the file is at version {old.version}, and a migration never lowers it. To see what "
            f"version {target.version} changes, check the file with --to {target}."
        )
    for name, value in asked.items():
        if file.pins.get(name, value) != value:
            raise ConfigError(f"the file pins {name}, and its pins are kept. Leave it out of --to.")
        if name not in file.pins and (old.flags[name].umbrella or old.flags[name].keep):
            raise ConfigError(f"{name} is no pin that can be written. Leave it out of --to.")
    return old.at(target.version, **{**asked, **file.pins}), asked


def _in_words(obstacles: Sequence[Obstacle]) -> Iterator[str]:
    """Give each piece of advice once, after the versions and flags that it is for."""
    for advice in dict.fromkeys(each.advice for each in obstacles):
        names = [
            f"version {each.version}" + (f" ({each.flag})" if each.flag else "")
            for each in obstacles
            if each.advice == advice
        ]
        yield f"{'each of ' * (len(names) > 1)}{', '.join(names)}: {advice}"


def _versions_of(obstacles: Sequence[Obstacle]) -> list[str]:
    return list(dict.fromkeys(str(each.version) for each in obstacles))


def _refusal(blocking: Sequence[Obstacle], reachable: Version) -> str:
    versions = _versions_of(blocking)
    steps = " ".join(f"For {each}" for each in _in_words(blocking))
    return (
        "no pin holds back the changes of "
        f"version{'s' * (len(versions) > 1)} {', '.join(versions)}. {steps} Once you have done "
        f"that, add --accept {','.join(versions)}. Or stop earlier, with --to {reachable}."
    )


def _stop_notes(blocking: Sequence[Obstacle], reached: Version) -> list[str]:
    first, *later = _versions_of(blocking)
    notes = [f"The migration stops at version {reached}: no pin holds back what {first} changes."]
    nearest = [each for each in blocking if str(each.version) == first]
    notes += [f"For {each}" for each in _in_words(nearest)]
    notes.append(f"Once you have done that, migrate again with --accept {first}.")
    if later:
        notes.append(f"Later versions that need a step of yours: {', '.join(later)}.")
    return notes


def _reason(pin: Pin, old: Behavior) -> str:
    layers = ", ".join(quote(layer) for layer in pin.layers[:_LAYERS_NAMED])
    if len(pin.layers) > _LAYERS_NAMED:
        layers += f" and {len(pin.layers) - _LAYERS_NAMED} more"
    verb = "would" if pin.proved else "might"
    return f"As at version {old.version}: without it, {layers or 'outputs'} {verb} change."


def _checked_content(
    file: ConfigFile,
    old: Behavior,
    new: Behavior,
    added: Mapping[str, Any],
    reasons: Mapping[str, str],
) -> str:
    """Write the new text, and read it back to see that it says what it should."""
    entries = [Entry(name, value, reasons[name]) for name, value in new.to_json(added).items()]
    try:
        content = file.rewritten(new, entries)
        result = file.reread(content)
        if not result.pinned or result.doubts:
            raise ConfigError("its version would be unclear")
        if (result.behavior, result.pins) != (new, {**file.pins, **added}):
            raise ConfigError("it would not say what it should")
    except ConfigError as error:
        pins = "".join(f", {entry.key} to {json.dumps(entry.value)}" for entry in entries)
        raise file.document.error(
            "not migrated: as the file is written, its version cannot be raised with all else "
            f"left alone ({str(error).rstrip('.')}). Set it to {new.version}{pins} yourself."
        ) from None
    if not result.keeps_outputs(old, new):
        raise file.document.error(
            f"not migrated: no pins are known to keep every output at version {new.version}. "
            "Check the file to see why."
        )
    return content
