"""What `--from` and `--to`, or `old` and `new`, mean. Every tool reads them here."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from behavior_versions.errors import ConfigError, quote
from behavior_versions.registry import Behavior

__all__ = ["Move", "is_latest", "named_history", "resolve_move"]


class Move(NamedTuple):
    """The two ends of an upgrade. `resolve_move` returns one.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]): ...
        >>> resolve_move(Demo.at(1))
        Move(old=<Behavior demo:1>, new=<Behavior demo:2>, kept_pins={})
    """

    old: Behavior
    new: Behavior
    kept_pins: dict[str, Any]
    """The program's own pins, if `new` was given them."""


def resolve_move(
    own: Behavior | None,
    old: object = None,
    new: object = None,
    *,
    pins: Mapping[str, Any] | None = None,
    find: Callable[[str], type[Behavior]] | None = None,
    port_to: type[Behavior] | None = None,
) -> Move:
    """Work out which behaviors a user asks about.

    A version or a behavior means exactly what it says, as it does in `Setting.set`: `5` is version
    5 without any pin. Only `"latest"`, which is the default for `new`, keeps the program's pins.

    Args:
        own: The behavior of the program or the file, if it has one.
        old: The behavior to move from, as the user gave it. By default it is `own`.
        new: The behavior to move to, as the user gave it.
        pins: Every flag that the program sets, also at its default. By default, `own.pins`.
        find: Looks up another history by its name. Without it, a move stays in one history.
        port_to: The history that a version without a name belongs to if the program's own history
            lacks that version, or if `new` would be a step back in it.

    Returns:
        The two behaviors, and the pins that were kept.

    Raises:
        ConfigError: `old` or `new` names no behavior, or `own` and `old` are both missing.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> own = Demo.at(1, eps=0.1)
        >>> resolve_move(own).new, resolve_move(own, new=2).new
        (<Behavior demo:2,eps=0.1>, <Behavior demo:2>)
    """
    with _blaming("--from"):
        start = own if old is None else _read(old, own, find, port_to)
        if start is None:
            raise ConfigError("it is not known which behavior is in use today. Name it.")
    with _blaming("--to"):
        if new is None or is_latest(new):
            history = _history(named_history(new), start, find)
            is_own = own is not None and type(own) is history
            kept = dict(own.pins if pins is None else pins) if own and is_own else {}
            return Move(start, history.at(history.versions[-1], **kept), kept)
        end = _read(new, start, find, port_to)
    is_bare = not named_history(new) and type(end) is type(start)
    position = start.versions.index
    if port_to and is_bare and position(end.version) < position(start.version):
        with contextlib.suppress(ConfigError):
            end = _in_history(port_to, new)
    return Move(start, end, {})


def named_history(given: object) -> str:
    """Find the history that a `--from` or `--to` names.

    Args:
        given: A version, a behavior, or its text.

    Returns:
        The history's name as it is spelt, or `""` for a bare version.

    Example:
        >>> named_history("mxnet:1.9"), named_history(5)
        ('mxnet', '')
    """
    return str(given).partition(",")[0].rpartition(":")[0].strip()


def is_latest(new: object) -> bool:
    """Tell whether a `--to` asks for the newest version.

    Args:
        new: A version, a behavior, or its text.

    Returns:
        True for `"latest"`, with or without a history's name.

    Example:
        >>> is_latest("mxnet:latest"), is_latest(5)
        (True, False)
    """
    return "," not in str(new) and str(new).rpartition(":")[2].strip().lower() == "latest"


def _read(
    given: object,
    known: Behavior | None,
    find: Callable[[str], type[Behavior]] | None,
    port_to: type[Behavior] | None,
) -> Behavior:
    name = named_history(given)
    if isinstance(given, Behavior) and (find or known is None or type(given) is type(known)):
        return given
    if name:
        return _history(name, known, find).parse(str(given))
    errors = []
    for history in filter(None, (None if known is None else type(known), port_to)):
        try:
            return _in_history(history, given)
        except ConfigError as error:
            errors.append(str(error))
    if known is None:
        errors = [*errors, "Name the history too, as in mxnet:1.0."]
        raise ConfigError(" ".join(errors))
    raise ConfigError(errors[0])


def _history(
    name: str, known: Behavior | None, find: Callable[[str], type[Behavior]] | None
) -> type[Behavior]:
    if known is not None and name.lower() in ("", known.history.lower()):
        return type(known)
    if find is None:
        advice = f" Name a version of {known.history}." if known else ""
        raise ConfigError(f"{quote(name)} is another history, and this move stays in one.{advice}")
    return find(name)


def _in_history(history: type[Behavior], given: object) -> Behavior:
    return history.parse(given) if isinstance(given, str) else history.at(given)


@contextlib.contextmanager
def _blaming(option: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{option}: {error}") from None
