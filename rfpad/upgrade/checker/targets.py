"""`--from` and `--to` for a source, among all the histories that rfpad knows."""

from behavior_versions import Behavior, ConfigError
from behavior_versions.errors import printable
from behavior_versions.moves import Move, named_history, resolve_move
from rfpad.core.source import Source
from rfpad.histories import DEFAULT, has_plan, registry_named

BehaviorLike = int | str | Behavior


def move_for(source: Source, old: BehaviorLike | None, new: BehaviorLike | None) -> Move:
    """Return the move that the user asks about. A model with a plan may be ported to rfpad."""
    own = source.behavior
    if own is None and old is None:
        raise ConfigError(
            f"{printable(source.path)}: the file does not say which behavior it was made with. "
            "Name it with --from, as in --from 2 or --from aidge:0.7."
        )
    if name := chosen_history(old, None):
        start = registry_named(name)
    elif len(source.owners) > 1:
        raise ConfigError(f"{printable(source.path)}: {source.doubts[0]}")
    else:
        start = next(iter(source.owners), registry_named(DEFAULT)) if own is None else type(own)
    port_to = registry_named(DEFAULT) if has_plan(start) else start
    return resolve_move(own, old, new, pins=source.pins, find=registry_named, port_to=port_to)


def chosen_history(old: BehaviorLike | None, new: BehaviorLike | None) -> str:
    """Return the history that `--from`, or else `--to`, names, once it is known to exist."""
    for option, given in (("--from", old), ("--to", new)):
        if name := named_history(given):
            try:
                return registry_named(name).history
            except ConfigError as error:
                raise ConfigError(f"{option}: {error}") from None
    return ""
