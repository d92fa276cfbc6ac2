"""JSON: the standard library judges the syntax and reads scalars, and tokens give the places."""

import json
import re
from collections.abc import Iterator

from behavior_versions.config.tree import (
    Array,
    Location,
    Table,
    TextError,
    check_depth,
    check_number,
)
from behavior_versions.errors import quote

# A string that never ends is one token too, or each of its quotes would be scanned to the end.
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[][{}]|[^][{}\s,:"]++')


def parse(text: str) -> object:
    """Parse JSON into values that know where they are written.

    Args:
        text: The JSON.

    Returns:
        The value, with a `Table` for each object and an `Array` for each list.

    Raises:
        TextError: The text is not valid JSON, or is nested too deeply.

    Example:
        >>> parse("[3, 5]").starts
        [1, 4]
    """
    _check_limits(text)
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        rest = text[error.pos :].partition("\n")[0].strip()
        fix = f"Correct {quote(rest)}." if rest else "Is the file cut short?"
        raise TextError(error.pos, f"not valid JSON: {problem}. {fix}") from None
    tokens = _TOKEN.finditer(text)
    return _value(next(tokens), tokens)[0]


def _check_limits(text: str) -> None:
    depth = 0
    for token in _TOKEN.finditer(text):
        first = token[0][0]
        if first in "[{":
            depth += 1
            check_depth(depth, token.start())
        elif first in "]}":
            depth -= 1
        elif first in "-0123456789":
            check_number(*token.span())


def _value(first: re.Match[str], tokens: Iterator[re.Match[str]]) -> tuple[object, int]:
    """The value that starts with this token, and its end."""
    if first[0] == "[":
        array = Array()
        while (token := next(tokens))[0] != "]":
            array.add(_value(token, tokens)[0], token.start())
        return array, token.end()
    if first[0] == "{":
        table = Table(Location(first.start(), *first.span(), inline=True))
        while (token := next(tokens))[0] != "}":
            start = next(tokens)
            value, end = _value(start, tokens)
            table.add(
                json.loads(token[0]), value, Location(token.start(), start.start(), end, True)
            )
        return table, token.end()
    return json.loads(first[0]), first.end()
