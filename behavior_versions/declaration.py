"""Checking a registry's declaration, so that a mistake fails where it is written."""

import dataclasses
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from behavior_versions.errors import ConfigError, suggest
from behavior_versions.flags import VERSION_KEY, Flag, Version
from behavior_versions.values import Booleans, TypedValues

Values = Booleans | TypedValues

_NAME = re.compile(r"[^\s,:=]+")
"""A behavior's text is split at these characters."""


def check_history(history: object, versions: Sequence[object]) -> None:
    """Raise `TypeError` unless the name and the versions can be written as text and read back."""
    if not isinstance(history, str) or not _NAME.fullmatch(history):
        raise TypeError(f"history={history!r}: use a name without spaces, commas, colons or =.")
    if not versions:
        raise TypeError(f"{history}: add its versions, oldest first, as in versions=[1, 2].")
    for each in versions:
        if type(each) not in (int, str) or not _NAME.fullmatch(str(each)) or each == "latest":
            raise TypeError(
                f'{history}: {each!r} cannot be a version. Use whole numbers, or text as in "1.2".'
            )
    if len(set(map(str, versions))) < len(versions):
        raise TypeError(f"{history}: a version is listed twice. List each once, oldest first.")
    numbers = [each for each in versions if isinstance(each, int)]
    if numbers != sorted(numbers):
        raise TypeError(f"{history}: its versions are out of order. List the oldest first.")


def check_old_versions(
    history: str, versions: Sequence[Version], deprecated: object, retired: object
) -> None:
    """Raise `TypeError` unless `deprecated` and `retired` list older versions, each once."""
    listed: list[object] = []
    for argument, given in (("deprecated", deprecated), ("retired", retired)):
        if isinstance(given, str) or not isinstance(given, Collection):
            raise TypeError(f"{history}: {argument}= takes a list of versions, as in [1].")
        for version in given:
            if type(version) is bool or version not in versions:
                raise TypeError(
                    f"{history}: the {argument} version {version!r} is missing from versions=. "
                    "Keep it there, so that its users can migrate."
                )
            if version == versions[-1]:
                raise TypeError(f"{history}: the newest version cannot be {argument}.")
            if version in listed:
                raise TypeError(f"{history}: list {version!r} once, as deprecated or as retired.")
            listed.append(version)


class ClassBody(dict[str, Any]):
    """The names in a registry's body. Python itself would let a second one replace a flag."""

    def __setitem__(self, name: str, value: Any) -> None:
        if _is_flag(self.get(name)):
            raise TypeError(
                f"{name}: the flag is declared twice, which would change its old versions. To "
                "change its default again, give the first one later=[change(since=..., ...)]."
            )
        super().__setitem__(name, value)


def _is_flag(value: object) -> bool:
    return isinstance(value, dataclasses.Field) and Flag in value.metadata


def declare_flags(
    registry: type, local_names: Mapping[str, Any], reserved: Collection[str]
) -> dict[str, tuple[Flag, Values]]:
    """Check the flags in a class's own body, and build the validator of each.

    Args:
        registry: The class, before it is made a dataclass.
        local_names: The local variables where it is defined, which its annotations may name.
        reserved: The names that a flag cannot have.
    """
    annotations, declared = vars(registry).get("__annotations__", None), {}
    if annotations is None:  # from Python 3.14 on, they are computed on demand
        annotations = registry.__annotations__
    for name, field in vars(registry).items():
        if not _is_flag(field):
            continue
        if name in reserved or name.startswith("_"):
            raise TypeError(f"{name}: Behavior uses that name itself. Choose another for the flag.")
        if name not in annotations:
            raise TypeError(f"{name}: give the flag a type, as in `{name}: bool = flag(...)`.")
        annotation = annotations[name]
        if isinstance(annotation, str):
            module = getattr(sys.modules.get(registry.__module__), "__dict__", {})
            try:
                annotation = eval(annotation, dict(module), {**local_names, **vars(registry)})
            except NameError as error:
                raise TypeError(f"{name}: {error}. Define its type before the class.") from None
        declared[name] = _declare(field.metadata[Flag]._replace(name=name), annotation)
    return declared


def _declare(each: Flag, annotation: Any) -> tuple[Flag, Values]:
    values: Values = Booleans()
    try:
        if annotation is not bool:
            values = TypedValues(annotation, each.old, *(step.new for step in each.steps))
        old, new = values.validate("old", each.old), values.validate("new", each.new)
        later = [step._replace(new=values.validate("new", step.new)) for step in each.later]
    except ConfigError as error:
        if each.is_switch and annotation is not bool:
            raise TypeError(
                f"{each.name}: a flag that is not a bool needs its values, as old= and new=."
            ) from None
        problem = str(error).removeprefix("flag ").partition(" Write ")[0]
        raise TypeError(f"{each.name}: {problem} Correct the value or the flag's type.") from None
    except Exception as error:  # pydantic has many ways to refuse a type
        raise TypeError(f"{each.name}: pydantic cannot validate {annotation!r}.") from error
    if old == new:
        raise TypeError(f"{each.name}: old= and new= are equal, so the flag changes nothing.")
    off, on = (f"The value is {values.spell(value)}." for value in (old, new))
    described = [(old, each.off or off), (new, each.on or on)]
    for index, step in enumerate(later):
        if step.new == described[-1][0]:
            raise TypeError(f"{each.name}: the change in {step.since} gives it the value it has.")
        as_before = (text for value, text in described if value == step.new)
        text = step.on or next(as_before, f"The value is {values.spell(step.new)}.")
        later[index] = step._replace(on=text)
        described.append((step.new, text))
    off, on = described[0][1], described[1][1]
    return each._replace(old=old, new=new, off=off, on=on, later=tuple(later)), values


def check_relations(history: str, versions: Sequence[Version], flags: Mapping[str, Flag]) -> None:
    """Raise `TypeError` unless each flag's version, aliases and broader flag make sense."""
    spellings = {*flags, VERSION_KEY}
    for name, each in flags.items():
        for step in each.steps:
            if type(step.since) is bool or step.since not in versions:
                raise TypeError(f"{name}: add since={step.since!r} to {history}'s versions")
        positions = [versions.index(step.since) for step in each.steps]
        if positions != sorted(set(positions)):
            raise TypeError(f"{name}: give each later change a newer version than the one before.")
        for alias in each.aliases:
            if alias in spellings or not isinstance(alias, str) or not _NAME.fullmatch(alias):
                raise TypeError(f"{name}: the alias {alias!r} is taken, or is no name. Change it.")
            spellings.add(alias)
        if each.umbrella and not any(other.part_of == name for other in flags.values()):
            raise TypeError(f"{name}: it is an umbrella, but no flag has part_of={name!r}.")
        if each.part_of is None:
            continue
        whole, others = flags.get(each.part_of), [other for other in flags if other != name]
        if whole is None or whole is each:
            fix = suggest(str(each.part_of), others) if others else "Declare that flag."
            raise TypeError(f"{name}: part_of={each.part_of!r} names no other flag. {fix}")
        if whole.part_of is not None or not all(
            type(one.old) is type(one.new) is bool for one in (whole, each)
        ):
            raise TypeError(
                f"{name}: part_of joins a switch to a broader switch that is no part itself."
            )
