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
    lines = difflib.unified_diff(_lines(old), _lines(new), "old", "new", lineterm="")
    return "\n".join(lines)


def brief_diff(old: FunctionRecord, new: FunctionRecord, names: Collection[str]) -> list[str]:
    """A diff of the bodies, without comments. If it is long, just the parts that have the names."""
    if has_same_code(old, new):
        return []
    lines = list(difflib.unified_diff(_body(old), _body(new), n=1, lineterm=""))
    hunks: list[list[str]] = []
    for line in lines[2:]:
        if line.startswith("@@"):
            hunks.append([])
        hunks[-1].append("..." if line.startswith("@@") else line)

    def from_name(hunk: list[str]) -> list[str]:
        """What is left of a hunk from the line before the first change that has a name."""
        for number, line in enumerate(hunk):
            if line[0] in "+-" and not set(re.findall(r"\w+", line)).isdisjoint(names):
                return ["...", *hunk[max(number - 1, 1) :]]
        return []

    def is_restyled(hunk: list[str]) -> bool:
        sides = ("".join(line[1:] for line in hunk if line[0] == sign) for sign in "-+")
        return len({re.sub(r"""[\s"'(),]""", "", text) for text in sides}) == 1

    if len(lines) > _MOST_LINES:
        hunks = [hunk for hunk in hunks if not is_restyled(hunk)] or hunks
        hunks = list(filter(None, map(from_name, hunks))) or hunks
    kept = [line for hunk in hunks for line in hunk][1 : _MOST_LINES + 1]
    rest = len(lines) - 3 - len(kept)
    return kept + [f"... and {rest} more lines, which --format json has."] * (rest > 0)


def has_same_code(old: FunctionRecord, new: FunctionRecord) -> bool:
    """Whether the bodies are equal, however they are laid out."""
    return [*map(ast.dump, _statements(old))] == [*map(ast.dump, _statements(new))]


def _lines(function: FunctionRecord) -> list[str]:
    lines, definitions = _parse(function["file"])
    node = definitions.get(function["line"])
    return _dedented(lines[function["line"] - 1 : node.end_lineno]) if node else []


def _statements(function: FunctionRecord) -> list[ast.stmt]:
    node = _parse(function["file"])[1].get(function["line"])
    return node.body[ast.get_docstring(node) is not None :] if node else []


def _body(function: FunctionRecord) -> list[str]:
    """Without the signature, in which releases mostly differ by their annotations."""
    if not (statements := _statements(function)):
        return []
    lines = _parse(function["file"])[0][statements[0].lineno - 1 : statements[-1].end_lineno]
    return _dedented([line for line in lines if line.strip()[:1] not in ("", "#")])


def _dedented(lines: list[str]) -> list[str]:
    return textwrap.dedent("\n".join(lines)).split("\n")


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
