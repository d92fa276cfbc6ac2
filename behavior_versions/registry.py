"""A toolkit's registry is a subclass of `Behavior`, and one behavior is an instance of it."""

import dataclasses
import numbers
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ClassVar, Protocol, Self, dataclass_transform

from behavior_versions import pickling
from behavior_versions.declaration import (
    ClassBody,
    Values,
    check_history,
    check_old_versions,
    check_relations,
    declare_flags,
)
from behavior_versions.errors import ConfigError, quote, suggest
from behavior_versions.flags import Flag, Version, flag
from behavior_versions.values import split_commas

_RESERVED = (
    *("version", "versions", "history", "flags", "pins", "at", "parse", "with_flags"),
    *("known_version", "known_flags", "flag_named", "spellings", "behavior_version"),
    *("flag_values", "differing", "to_json", "parse_pins"),
    *("deprecated", "retired", "flag_between", "steps_between"),
)

_registries: "weakref.WeakKeyDictionary[type[Behavior], None]" = weakref.WeakKeyDictionary()
on_new_registry: list[Callable[[type["Behavior"]], None]] = []


class _Registry(type(Protocol)):  # type: ignore[misc]
    """Its base lets a registry inherit from an abstract class or a protocol too."""

    # Those of an abstract class are slower, and keep a cache.
    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__

    @classmethod
    def __prepare__(cls, name: str, bases: tuple[type, ...], /, **options: Any) -> ClassBody:
        return ClassBody()


@dataclass_transform(frozen_default=True, field_specifiers=(flag,))
class _Frozen(metaclass=_Registry):
    """Tells type checkers that subclasses are frozen dataclasses."""


@dataclasses.dataclass(frozen=True, repr=False)
class Behavior(_Frozen):
    """A version and the value of every flag. It is frozen, hashable and picklable.

    Subclass it with a `history` (a name) and its `versions`, oldest first, and declare each flag
    with `flag`. A subclass without a history only holds what its own subclasses share.

    Choosing a version that is listed in `deprecated` warns, and one in `retired` raises. Both stay
    in `versions`, so that tools can check and migrate them.

    As a field of a pydantic model, a behavior is read from a version or text, and written as text.

    `torch.load` accepts one under `weights_only`, once its toolkit is imported.

    Raises:
        TypeError: When a subclass is defined with a wrong declaration.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> str(Demo.at(2, eps=0.1))
        'demo:2,eps=0.1'
        >>> Demo.parse("demo:2").eps
        1e-06
    """

    history: ClassVar[str]
    versions: ClassVar[tuple[Version, ...]]
    deprecated: ClassVar[tuple[Version, ...]] = ()
    retired: ClassVar[tuple[Version, ...]] = ()
    flags: ClassVar[dict[str, Flag]]
    """The declared flags, in version order."""
    _declared: ClassVar[dict[str, tuple[Flag, Values]]] = {}

    version: Version

    def __init_subclass__(
        cls,
        *,
        history: str | None = None,
        versions: Iterable[Version] = (),
        deprecated: Collection[Version] = (),
        retired: Collection[Version] = (),
    ) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name in ("__init_subclass__", "__new__"):
            frame = frame.f_back
        inherited = [vars(base).get("_declared", {}) for base in reversed(cls.__mro__[1:])]
        own = declare_flags(cls, frame.f_locals, _RESERVED)
        cls._declared = {name: each for level in (*inherited, own) for name, each in level.items()}
        dataclasses.dataclass(frozen=True, repr=False)(cls)
        versions = tuple(versions)
        if history is None:
            if versions or deprecated or retired:
                raise TypeError(f'{cls.__name__}: name its history too, as in history="mytk".')
            return
        flags = {name: each for name, (each, _) in cls._declared.items()}
        check_history(history, versions)
        check_relations(history, versions, flags)
        check_old_versions(history, versions, deprecated, retired)
        cls.history, cls.versions = history, versions
        cls.deprecated, cls.retired = tuple(deprecated), tuple(retired)
        cls.flags = dict(sorted(flags.items(), key=lambda item: cls.versions.index(item[1].since)))
        _registries[cls] = None
        pickling.allow_in_checkpoints(cls)
        for notify in on_new_registry:
            notify(cls)

    @classmethod
    def at(cls, version: object, /, **flags: object) -> Self:
        """Return the behavior of a version. A flag given beside it wins over the default.

        Args:
            version: One of the history's versions, as a number or as text.
            **flags: Values for flags, by name or alias.

        Raises:
            ConfigError: The version or a flag is unknown, or a value is invalid.
        """
        return cls._build(cls.known_version(version), cls.known_flags(flags.items()))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read what `str` writes, as in `"rfpad:2,rf_use_mask=true"`. The history is optional.

        Raises:
            ConfigError: The history, the version or a flag is unknown, or a value is invalid.
        """
        # Plain string methods only: compiled code traces through here.
        history, _, version = text.partition(",")[0].rpartition(":")
        if history.strip().lower() not in ("", cls.history.lower()):
            raise ConfigError(
                f"unknown history {quote(history.strip())}. {suggest(history, [cls.history])}"
            )
        pins = cls.parse_pins(text)
        return cls._build(cls.known_version(version), pins)

    @classmethod
    def parse_pins(cls, text: str) -> dict[str, Any]:
        """Return the flags that a behavior's text sets, including those at their default."""
        pins: dict[str, Any] = {}
        spellings: list[str] = []
        for assignment in split_commas(text)[1:]:
            spelling, _, written = (part.strip() for part in assignment.partition("="))
            name = cls.flag_named(spelling).name
            value = cls._declared[name][1].parse(spelling, written)
            if spelling in spellings:
                raise ConfigError(f"flag {quote(spelling)} is given twice. Keep one.")
            spellings.append(spelling)
            _pin(pins, name, spelling, value)
        return pins

    @classmethod
    def known_version(cls, version: object) -> Version:
        """Return the version that a number or its text names, or raise `ConfigError`."""
        text = str(version).strip()
        if isinstance(version, (str, numbers.Integral)):
            for known in cls.versions:
                if str(known) == text:
                    return known
        choice = f"{cls.history} has versions {cls.versions[0]} to {cls.versions[-1]}"
        if text.lower() == "latest":
            raise ConfigError(
                f'"latest" pins nothing: it moves with each release. Name a version; {choice}.'
            )
        if isinstance(version, bool) or not isinstance(version, (str, numbers.Integral)):
            raise ConfigError(f"{quote(version)} is no behavior version. Name one; {choice}.")
        raise ConfigError(
            f"unknown behavior version {quote(version)}: in this release {choice}. "
            "Use one of those, or install the newer release that has it."
        )

    @classmethod
    def flag_named(cls, spelling: str) -> Flag:
        """Return the flag with this name or alias, or raise `ConfigError`."""
        for each in cls.flags.values():
            if spelling == each.name or spelling in each.aliases:
                return each
        raise ConfigError(f"unknown flag {quote(spelling)}. {suggest(spelling, cls.spellings())}")

    @classmethod
    def spellings(cls) -> list[str]:
        """List the name and the aliases of every flag."""
        return [name for each in cls.flags.values() for name in (each.name, *each.aliases)]

    @classmethod
    def known_flags(cls, given: Iterable[tuple[str, object]]) -> dict[str, Any]:
        """Validate pairs of a spelling and a value, and return them under the flags' own names."""
        pins: dict[str, Any] = {}
        for spelling, value in given:
            name = cls.flag_named(spelling).name
            _pin(pins, name, spelling, cls._declared[name][1].validate(spelling, value))
        return pins

    @classmethod
    def to_json(cls, pins: Mapping[str, Any]) -> dict[str, Any]:
        """Convert flags' values to what JSON and config files hold, such as an enum's value."""
        return {name: cls._declared[name][1].to_json(value) for name, value in pins.items()}

    @classmethod
    def _build(cls, version: Version, pins: Mapping[str, Any]) -> Self:
        values = {}
        for name, each in cls.flags.items():
            decider = each.part_of if each.part_of is not None and each.part_of in pins else name
            values[name] = pins.get(decider, cls._default(version, each))
        return cls(version, **values)

    @classmethod
    def _default(cls, version: Version, each: Flag) -> Any:
        position = cls.versions.index(version)
        value = each.new if position >= cls.versions.index(each.since) else each.old
        for later in each.later:
            value = later.new if position >= cls.versions.index(later.since) else value
        return value

    @property
    def flag_values(self) -> dict[str, Any]:
        """The value of every flag. To an audit, this reads them all."""
        return {name: getattr(self, name) for name in self.flags}

    @property
    def pins(self) -> dict[str, Any]:
        """The flags that differ from the version's defaults."""
        pins: dict[str, Any] = {}
        for name, each in self.flags.items():
            value = getattr(self, name)
            if value != self._default(self.version, each) and each.part_of not in pins:
                pins[name] = value
        return pins

    def with_flags(self, /, **flags: object) -> Self:
        """Return this behavior with some flags changed.

        Args:
            **flags: Values for flags, by name or alias.

        Raises:
            ConfigError: A flag is unknown, or a value is invalid.
        """
        return self._build(self.version, self.pins | self.known_flags(flags.items()))

    def differing(self, other: "Behavior") -> list[str]:
        """List the flags that have another value in `other`, in version order.

        Umbrella flags are left out, because their parts are listed. Two histories share no flag.
        """
        if type(self) is not type(other):
            return []
        ours, theirs = self.flag_values, other.flag_values
        return [n for n, each in self.flags.items() if ours[n] != theirs[n] and not each.umbrella]

    def steps_between(self, name: str, other: "Behavior") -> list[Flag]:
        """List the changes of a flag's default between this version and another's, oldest first."""
        if type(self) is not type(other):
            return []
        low, high = sorted(self.versions.index(end.version) for end in (self, other))
        crossed = self.versions[low + 1 : high + 1]
        return [step for step in self.flags[name].steps if step.since in crossed]

    def flag_between(self, name: str, other: "Behavior") -> Flag:
        """Describe what happens to a flag's default between two versions, as a single change.

        Its `since` is the first version on the way that changes the default. If there is none, as
        when only a pin differs, it is the change that gave this version its default, or the next.
        """
        steps = self.steps_between(name, other)
        if not steps:
            first, *later = self.flags[name].steps
            reached = self.versions[: self.versions.index(self.version) + 1]
            return [first, *(step for step in later if step.since in reached)][-1]
        why = " ".join(step.why for step in steps)
        return steps[0]._replace(new=steps[-1].new, on=steps[-1].on, why=why)

    def __str__(self) -> str:
        pins = (f",{name}={self._declared[name][1].spell(v)}" for name, v in self.pins.items())
        return f"{self.history}:{self.version}{''.join(pins)}"

    def __repr__(self) -> str:
        return f"<Behavior {self}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Stored as text, a pickle also gets the flags that later releases add.
        return pickling.restore, (type(self), str(self))

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> Any:
        from pydantic_core import core_schema as schemas

        as_text = schemas.plain_serializer_function_ser_schema(
            str, return_schema=schemas.str_schema()
        )
        return schemas.no_info_plain_validator_function(cls._from_field, serialization=as_text)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: object, handler: Any) -> dict[str, Any]:
        return {
            "type": "string" if handler.mode == "serialization" else ["string", "integer", "object"]
        }

    @classmethod
    def _from_field(cls, value: object) -> "Behavior":
        """Read the value of a pydantic field. It may also be what `dataclasses.asdict` gives."""
        if isinstance(value, cls):
            return value
        if not hasattr(cls, "history"):
            raise ConfigError(f"{cls.__name__} has no history. Give the field a type that has one.")
        if isinstance(value, Mapping) and "version" in value:
            flags = ((str(name), given) for name, given in value.items() if name != "version")
            return cls.at(value["version"], **dict(flags))
        return cls.parse(value) if isinstance(value, str) else cls.at(value)


def registries() -> list[type[Behavior]]:
    """List the registries that this process has defined, oldest first.

    Returns:
        Every subclass of `Behavior` that has a history.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1]): ...
        >>> registries()[-1] is Demo
        True
    """
    return list(_registries)


def _pin(pins: dict[str, Any], name: str, spelling: str, value: object) -> None:
    if pins.setdefault(name, value) != value:
        raise ConfigError(
            f"two spellings of flag {quote(name)} disagree ({quote(spelling)} is "
            f"{quote(value)}). Keep one."
        )
