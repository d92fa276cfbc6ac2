"""Declaring a flag."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

Version = int | str
"""A behavior version: a whole number, or a text such as `"1.9"`."""

VERSION_KEY = "behavior_version"
"""The key that holds the version in a config, unless the toolkit has its own."""

_NOT_GIVEN: Any = object()


class Change(NamedTuple):
    """A later change of a flag's default. Its fields are the arguments of `change`.

    Example:
        >>> change(since=4, new=1e-7, why="It is more exact still.").since
        4
    """

    since: Version
    new: Any
    why: str
    on: str = ""
    keep: str | None = None


class Flag(NamedTuple):
    """The declaration of one flag. Help texts and manual pages are made from it.

    Its fields are the flag's `name` and the arguments of `flag`. A switch has `old=False` and
    `new=True`. `since`, `old` and `new` describe the first change, and `steps` all of them.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> Demo.flags["eps"].since, Demo.flags["eps"].old
        (2, 1e-05)
    """

    name: str
    since: Version
    off: str
    on: str
    why: str
    aliases: tuple[str, ...]
    part_of: str | None
    old: Any = False
    new: Any = True
    plan_only: bool = True
    umbrella: bool = False
    keep: str | None = None
    later: tuple[Change, ...] = ()

    @property
    def steps(self) -> "tuple[Flag, ...]":
        """Each change of the default, oldest first, as a flag that changes once."""
        steps = [self._replace(later=())]
        for later in self.later:
            last = steps[-1]
            steps.append(last._replace(old=last.new, off=last.on, **later._asdict()))
        return tuple(steps)

    @property
    def is_switch(self) -> bool:
        """Whether the flag goes from false to true."""
        return self.old is False and self.new is True


def flag(
    *,
    since: Version,
    why: str,
    off: str = "",
    on: str = "",
    old: Any = _NOT_GIVEN,
    new: Any = _NOT_GIVEN,
    aliases: tuple[str, ...] = (),
    part_of: str | None = None,
    plan_only: bool = True,
    umbrella: bool = False,
    keep: str | None = None,
    later: Iterable[Change] = (),
) -> Any:
    """Declare a flag in the body of a `Behavior` subclass.

    A switch is annotated `bool`, and describes its two states with `off` and `on`. Any other flag
    gives its two values as `old` and `new`, and may have any type that pydantic validates.

    Validation is strict, so `"0.1"` is no number and `1` is no boolean, but an enum may be given by
    its value and a tuple as a list. In a behavior's text a value is JSON, and a single word needs
    no quotes.

    Args:
        since: The first version that has the new value.
        why: The reason for the change.
        off: What happens with the old value, in words.
        on: What happens with the new value, in words.
        old: The value before version `since`. For a switch it is false.
        new: The value from version `since` on. For a switch it is true.
        aliases: Other spellings of the flag's name.
        part_of: A broader switch which, where it is given, decides this one too.
        plan_only: Set this to false if a prover models the flag but other code reads it too. The
            proof is then not enough to call the flag harmless.
        umbrella: The flag only stands for the flags that are `part_of` it, and no code reads it.
            Tools pin its parts, and never the flag itself.
        keep: For a change that has no config key, the argument or step that keeps the old result.
            A migration stops before such a change, and prints this text.
        later: Further changes of the default, oldest first, each made with `change`.

    Returns:
        A dataclass field. Type checkers see an attribute of the annotated type.

    Raises:
        TypeError: The arguments do not fit together.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2, 3]):
        ...     scale: bool = flag(since=2, off="Raw.", on="Scaled.", why="It trains better.")
        ...     eps: float = flag(since=3, old=1e-5, new=1e-6, why="It is more exact.")
        >>> Demo.at(2).scale, Demo.at(2).eps
        (True, 1e-05)
    """
    _check_texts(off=off, on=on, why=why, keep="" if keep is None else keep)
    if (old is _NOT_GIVEN) != (new is _NOT_GIVEN):
        raise TypeError("a flag with a value needs both old= and new=. Add the missing one.")
    if old is _NOT_GIVEN:
        if not (off and on):
            raise TypeError(
                "describe a switch with both off= and on=, or give the flag's values as old= and "
                "new=."
            )
        old, new = False, True
    if isinstance(aliases, str):
        raise TypeError(f"aliases={aliases!r} is one text. Write aliases=({aliases!r},).")
    changes = () if isinstance(later, Change) else tuple(later)
    if isinstance(later, Change) or not all(isinstance(step, Change) for step in changes):
        raise TypeError("later= takes a list, as in later=[change(since=4, new=..., why=...)].")
    if any((step.keep is None) != (keep is None) for step in changes):
        raise TypeError("give keep= to a flag and to each of its later changes, or to none.")
    declared = Flag(
        "", since, off, on, why, tuple(aliases), part_of, old, new, plan_only, umbrella, keep
    )._replace(later=changes)
    # A value such as a list has no hash. Equality still compares it.
    return dataclasses.field(metadata={Flag: declared}, hash=declared.is_switch)


def change(*, since: Version, new: Any, why: str, on: str = "", keep: str | None = None) -> Change:
    """Declare one more change of a flag's default, for the `later` of `flag`.

    Args:
        since: The first version that has this value.
        new: The value from that version on. It may be one that the flag had before.
        why: The reason for the change.
        on: What happens with this value, in words.
        keep: For a flag that has no config key, the step that keeps the result of the version
            before.

    Returns:
        The change.

    Raises:
        TypeError: A description is not text.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2, 3]):
        ...     eps: float = flag(
        ...         since=2, old=1e-5, new=1e-6, why="It is more exact.",
        ...         later=[change(since=3, new=1e-7, why="It is more exact still.")],
        ...     )
        >>> [Demo.at(version).eps for version in Demo.versions]
        [1e-05, 1e-06, 1e-07]
    """
    _check_texts(on=on, why=why, keep="" if keep is None else keep)
    return Change(since, new, why, on, keep)


def _check_texts(**texts: object) -> None:
    for argument, text in texts.items():
        if not isinstance(text, str):
            raise TypeError(
                f"{argument}={text!r} is not text. off=, on=, why= and keep= describe a flag in "
                "words; give its two values as old= and new=."
            )
