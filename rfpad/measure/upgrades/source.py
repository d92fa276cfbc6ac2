"""The source code of a package's function, and how it differs between two releases."""

import ast
import difflib
import functools
import re
import textwrap
import tokenize
from collections.abc import Collection

from rfpad.measure.upgrades.tracing.records import FunctionRecord

_MOST_LINES = 14


def function_diff(old: FunctionRecord, new: FunctionRecord) -> str:
    lines = difflib.unified_diff(_lines(old, False), _lines(new, False), "old", "new", lineterm="")
    return "\n".join(lines)


def brief_diff(old: FunctionRecord, new: FunctionRecord, names: Collection[str]) -> list[str]:
    """A diff without docstrings and comments. If it is long, just the parts that have the names."""
    lines = list(difflib.unified_diff(_lines(old, True), _lines(new, True), n=1, lineterm=""))
    hunks: list[list[str]] = []
    for line in lines[2:]:
        if line.startswith("@@"):
            hunks.append([])
        hunks[-1].append("..." if line.startswith("@@") else line)

    def has_name(hunk: list[str]) -> bool:
        changed = " ".join(line for line in hunk if line[0] in "+-")
        return not set(re.findall(r"\w+", changed)).isdisjoint(names)

    if len(lines) > _MOST_LINES:
        hunks = list(filter(has_name, hunks)) or hunks
    kept = [line for hunk in hunks for line in hunk][1 : _MOST_LINES + 1]
    rest = len(lines) - 3 - len(kept)
    return kept + [f"... and {rest} more lines, which --format json has."] * (rest > 0)


def has_same_code(old: FunctionRecord, new: FunctionRecord) -> bool:
    return _lines(old, True) == _lines(new, True)


def _lines(function: FunctionRecord, is_brief: bool) -> list[str]:
    lines, definitions = _parse(function["file"])
    if (node := definitions.get(function["line"])) is None:
        return []
    numbers = set(range(function["line"], (node.end_lineno or 0) + 1))
    if is_brief and ast.get_docstring(node) is not None:
        numbers -= set(range(node.body[0].lineno, (node.body[0].end_lineno or 0) + 1))
    kept = textwrap.dedent("\n".join(lines[number - 1] for number in sorted(numbers))).split("\n")
    return [line for line in kept if not is_brief or line.strip()[:1] not in ("", "#")]


@functools.lru_cache(maxsize=16)
def _parse(file: str) -> tuple[list[str], dict[int, ast.FunctionDef | ast.AsyncFunctionDef]]:
    """A file's lines, and its functions by the line of their first decorator or their `def`."""
    try:
        with tokenize.open(file) as stream:
            text = stream.read()
        tree = ast.parse(text)
    except (OSError, SyntaxError, ValueError):  # generated code has no file
        return [], {}
    return text.split("\n"), {
        min(part.lineno for part in (node, *node.decorator_list)): node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
