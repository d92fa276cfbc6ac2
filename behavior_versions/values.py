"""The values of one flag: validating them, and writing them as text and as JSON."""

import contextlib
import json
from typing import Any

from behavior_versions.errors import ConfigError, printable, quote

_WORDS = {"true": True, "false": False, "null": None, "none": None}


class Booleans:
    """The values of a flag that is annotated `bool`. Compiled code can trace all of this."""

    def validate(self, spelling: str, value: object) -> Any:
        """Return the value that a user gave for the flag, or raise `ConfigError`."""
        if type(value) is not bool:
            raise ConfigError(
                f"flag {quote(spelling)} is {quote(value)}, which is no boolean. "
                "Write true or false, without quotes."
            )
        return value

    def parse(self, spelling: str, text: str) -> Any:
        """Read the text after the `=` in a behavior's text."""
        if text.lower() not in ("true", "false"):
            raise ConfigError(
                f"flag {quote(spelling)} is {quote(text)}, which is no boolean. "
                f"Write {spelling}=true or {spelling}=false."
            )
        return text.lower() == "true"

    def spell(self, value: Any) -> str:
        """Write the text that `parse` reads."""
        return "true" if value else "false"

    def to_json(self, value: Any) -> Any:
        """Convert a value to what JSON and config files can hold."""
        return value


class TypedValues:
    """The values of a flag of any other type. It has the methods of `Booleans`.

    Validation is strict, so `"0.1"` is no number and `1` is no boolean. A value may also be given
    as a config file holds it: an enum by its value, and a tuple as a list.
    """

    def __init__(self, annotation: Any, old: object, *new: object) -> None:
        import pydantic

        config = pydantic.ConfigDict(ser_json_inf_nan="constants")
        # Inside a tuple, because types with a config of their own refuse another.
        self._adapter = pydantic.TypeAdapter(tuple[annotation], config=config)
        self._example = quote(self._example_of(old))
        # Compiled code cannot call pydantic, so the declared values are recognized without it.
        self._declared: list[tuple[str, Any]] = []
        values = [self.validate("old", old), *(self.validate("new", value) for value in new)]
        self._declared = [(self.spell(each), each) for each in values]
        for text, value in self._declared:
            if self._read("", text) != value:
                raise ConfigError(f"{value!r} cannot be written to a config and read back.")

    @staticmethod
    def _example_of(value: object) -> object:
        import pydantic_core

        return pydantic_core.to_jsonable_python(value, fallback=repr)

    def validate(self, spelling: str, value: object) -> Any:
        for _, declared in self._declared:
            is_plain = type(value) is type(declared) and type(value) in (int, float, str)
            if value is declared or (is_plain and value == declared):
                return declared
        import pydantic

        try:
            (valid,) = self._adapter.validate_python((value,), strict=True)
        except pydantic.ValidationError:
            valid = self._from_config(spelling, value)
        if isinstance(value, bool) != isinstance(valid, bool):  # Literal[1, 2] accepts True
            raise self._error(spelling, value, "Input has the wrong type")
        if valid != valid:
            raise self._error(spelling, value, "NaN equals nothing, so it cannot be a setting")
        return valid

    def _from_config(self, spelling: str, value: object) -> Any:
        import pydantic

        try:
            return self._adapter.validate_json(json.dumps([value]), strict=True)[0]
        except pydantic.ValidationError as error:
            raise self._error(spelling, value, error.errors()[0]["msg"]) from None
        except (TypeError, ValueError):
            raise self._error(spelling, value, "Input has the wrong type") from None

    def _error(self, spelling: str, value: object, problem: str) -> ConfigError:
        return ConfigError(
            f"flag {quote(spelling)} is {quote(value)}. {printable(problem)}. "
            f"Write a value such as {self._example}."
        )

    def parse(self, spelling: str, text: str) -> Any:
        for spelt, declared in self._declared:
            if text == spelt:
                return declared
        return self._read(spelling, text)

    def _read(self, spelling: str, text: str) -> Any:
        meanings = _meanings(text)
        for meaning in meanings:
            with contextlib.suppress(ConfigError):
                return self.validate(spelling, meaning)
        return self.validate(spelling, meanings[0])

    def spell(self, value: Any) -> str:
        for text, declared in self._declared:
            if value is declared:
                return text
        data = self.to_json(value)
        if isinstance(data, str) and data.isidentifier() and _meanings(data) == [data]:
            return data
        return json.dumps(data, separators=(",", ":"))

    def to_json(self, value: Any) -> Any:
        data = json.loads(self._adapter.dump_json((value,)))[0]
        # A set's order differs from one process to the next, and a behavior's text must not.
        return sorted(data, key=repr) if isinstance(value, set | frozenset) else data


def _meanings(text: str) -> list[Any]:
    """What a text may stand for, the likeliest first: a word, JSON, a number, or itself."""
    if text.lower() in _WORDS:
        return [_WORDS[text.lower()], text]
    for read in (json.loads, float):
        with contextlib.suppress(ValueError, RecursionError):
            return [read(text), text]
    return [text]


def split_commas(text: str) -> list[str]:
    """Split a behavior's text at the commas that are outside quotes and brackets."""
    if not any(mark in text for mark in '"[{'):
        return text.split(",")
    parts, start, depth, is_quoted, is_escaped = [], 0, 0, False, False
    for index, char in enumerate(text):
        if is_quoted:
            is_quoted, is_escaped = is_escaped or char != '"', not is_escaped and char == "\\"
        elif char == '"':
            is_quoted = True
        elif char in "[{]}":
            depth += 1 if char in "[{" else -1
        elif char == "," and not depth:
            parts.append(text[start:index])
            start = index + 1
    return [*parts, text[start:]]
