"""What `--from` and `--to` mean for a source."""

import contextlib
from collections.abc import Iterator

from behavior_versions import ConfigError
from behavior_versions.errors import printable
from rfpad.core.settings import SETTING, BehaviorLike
from rfpad.core.source import Source
from rfpad.histories import Behavior, history_named


@contextlib.contextmanager
def _blaming(option: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{option}: {error}") from None


def resolve_old(source: Source, old: BehaviorLike | None) -> Behavior:
    """By default the source's own behavior. A bare version is first sought in its history."""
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
    """By default the newest version, with the source's pins. What is spelt out is taken as it is.

    A bare version is one of the old behavior's history, unless that would be a step back.
    """
    if new is None or is_latest(new):
        name = str(new or "").rpartition(":")[0]
        history = history_named(name) if name else type(old)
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


def is_latest(new: BehaviorLike) -> bool:
    return str(new).rpartition(":")[2].strip().lower() == "latest"


def kept_pins(source: Source, history: type[Behavior]) -> dict[str, bool]:
    return dict(source.pins) if type(source.behavior) is history else {}


def _in_history_of(known: Behavior | None, given: BehaviorLike) -> Behavior | None:
    if known is not None and ":" not in str(given):
        with contextlib.suppress(ConfigError):
            return known.parse(given) if isinstance(given, str) else known.at(given)
    return None


def _elsewhere(known: Behavior | None, given: BehaviorLike) -> Behavior:
    """What names its history, or a bare version as one of rfpad's own."""
    try:
        return SETTING.resolve(given)
    except ConfigError as error:
        if ":" in str(given):
            raise
        if known is None:
            raise ConfigError(f"{error} Another toolkit's is written as in mxnet:1.0.") from None
        return known.parse(str(given))  # raises, with the versions of the history at hand
