"""What `--from` and `--to` mean for a source."""

import contextlib
from collections.abc import Iterator
from typing import Any

from behavior_versions import Behavior, ConfigError
from behavior_versions.errors import printable
from rfpad.core.settings import SETTING
from rfpad.core.source import Source
from rfpad.histories import has_plan, history_in, parse_any_behavior, registry_named

BehaviorLike = int | str | Behavior


@contextlib.contextmanager
def _blaming(option: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{option}: {error}") from None


def resolve_old(source: Source, old: BehaviorLike | None) -> Behavior:
    """Return the behavior to move from, which is by default the source's own.

    A bare version is first looked up in the source's history.
    """
    if old is not None:
        with _blaming("--from"):
            return _in_history_of(source.behavior, old) or _elsewhere(source.behavior, old)
    if source.behavior is None:
        raise ConfigError(
            f"{printable(source.path)}: the file does not say which behavior it was made with. "
            "Name it with --from, as in --from 2 or --from aidge:0.7."
        )
    return source.behavior


@_blaming("--to")
def resolve_new(source: Source, old: Behavior, new: BehaviorLike | None) -> Behavior:
    """Return the behavior to move to, which is by default the newest with the source's pins.

    A behavior that is spelt out is taken as it is. A bare version is one of the old behavior's
    history, unless that would be a step back.
    """
    if new is None or is_latest(new):
        name = named_history(new)
        history = registry_named(name) if name else type(old)
        return history.at(history.versions[-1], **kept_pins(source, history))
    found = _in_history_of(old, new)
    if found and old.versions.index(found.version) >= old.versions.index(old.version):
        return found
    try:
        return _elsewhere(old, new)
    except ConfigError:
        if found is None:
            raise
        return found


def named_history(given: BehaviorLike | None) -> str:
    """Return the history that a `--from` or `--to` names, or `""` for a bare version."""
    return history_in(str(given)).strip()


def chosen_history(old: BehaviorLike | None, new: BehaviorLike | None) -> str:
    """Return the history that `--from`, or else `--to`, names, once it is known to exist."""
    for option, given in (("--from", old), ("--to", new)):
        if name := named_history(given):
            with _blaming(option):
                return registry_named(name).history
    return ""


def is_latest(new: BehaviorLike) -> bool:
    """Whether a `--to` asks for the newest version."""
    return str(new).rpartition(":")[2].strip().lower() == "latest"


def kept_pins(source: Source, history: type[Behavior]) -> dict[str, Any]:
    """Return the source's pins, if they are flags of this history."""
    return dict(source.pins) if type(source.behavior) is history else {}


def _in_history_of(known: Behavior | None, given: BehaviorLike) -> Behavior | None:
    if known is not None and not named_history(given):
        with contextlib.suppress(ConfigError):
            return known.parse(given) if isinstance(given, str) else known.at(given)
    return None


def _elsewhere(known: Behavior | None, given: BehaviorLike) -> Behavior:
    """Read a behavior that names its history, or a bare version as one of rfpad's own."""
    if known is not None and not has_plan(type(known)) and not named_history(given):
        return known.parse(str(given))
    try:
        return parse_any_behavior(given) if isinstance(given, str) else SETTING.resolve(given)
    except ConfigError as error:
        if named_history(given):
            raise
        if known is None:
            raise ConfigError(f"{error} Another toolkit's is written as in mxnet:1.0.") from None
        return known.parse(str(given))  # raises, with the versions of the history at hand
