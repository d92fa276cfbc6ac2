"""The syntax tree of a RETURNN config. Python's parser reads both the Python and the JSON form."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from behavior_versions.config import Document
from behavior_versions.errors import printable
from rfpad.histories.returnn.version_uses import parents_in

COMPUTED = object()
"""Stands for a value that cannot be known without running the config."""

_JSON_WORDS = {"true": True, "false": False, "null": None}
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\]|\\.)*+"|(//[^\r\n]*|/\*.*?(?:\*/|\Z))', re.DOTALL)


class Binding(NamedTuple):
    """A name that is given a value, by a statement or by an item of a dict."""

    name: str
    value: ast.expr
    start: ast.stmt | ast.expr | ast.keyword
    """The statement, or the item's key."""
    container: ast.AST
    """The module or the dict."""


class Syntax:
    """A parsed config, with the position of each node in its text."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.is_json = is_json(document.name, document.text)
        self._text = self._json_as_python() if self.is_json else document.text
        self._line_starts = Document("", self._text).line_starts
        self.module = self._parse()
        self.parents = parents_in(self.module)

    def start(self, node: ast.stmt | ast.expr | ast.keyword) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: ast.stmt | ast.expr) -> int:
        return self._offset(node.end_lineno or 1, node.end_col_offset or 0)

    def constant(self, node: ast.AST) -> object:
        """Return the value of a number, a string, a boolean or `None`, and else `COMPUTED`."""
        if self.is_json and isinstance(node, ast.Name):
            return _JSON_WORDS.get(node.id, COMPUTED)
        if not isinstance(node, ast.Constant):
            return COMPUTED
        is_huge = isinstance(node.value, int) and node.value.bit_length() > 64
        return COMPUTED if is_huge else node.value

    def _offset(self, line: int, column: int) -> int:
        start = self._line_starts[line - 1]
        head = self._text[start : start + column]
        return start + len(head.encode()[:column].decode())  # columns count bytes

    def _json_as_python(self) -> str:
        """The same text, offset for offset, as a Python expression."""
        text = without_comments(self.document.text)
        try:
            json.loads(text)
        except json.JSONDecodeError as error:
            raise self.document.error(f"not valid JSON: {error.msg}.", error.pos) from None
        except (RecursionError, ValueError):
            raise self.document.error("it is nested too deeply, or a number is too long.") from None
        # Python allows no indentation in front, so the opening brace moves to the very start.
        brace = text.index("{")
        return "{" + text[1 : brace + 1].replace("{", " ") + text[brace + 1 :].rstrip()

    def _parse(self) -> ast.Module:
        document = self.document
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # such as those about invalid escapes in strings
                return ast.parse(self._text)
        except SyntaxError as error:
            line = min(error.lineno or 1, len(document.line_starts))
            raise document.error(
                f"not valid Python: {printable(error.msg)}. rfpad reads RETURNN's Python and JSON "
                "configs, and not its old format of one key and value on each line.",
                document.line_starts[line - 1],
            ) from None
        except (RecursionError, MemoryError):
            raise document.error(
                "nesting is past the limit of Python's parser. Flatten it."
            ) from None


def is_json(name: str, text: str) -> bool:
    """Whether a config is JSON: it is not named as Python, and it starts with a brace."""
    text = without_comments(text) if name.lower().endswith(".json") else text
    return not name.lower().endswith(".py") and text.lstrip().startswith("{")


def without_comments(text: str) -> str:
    """Replace the comments that RETURNN allows in JSON with spaces."""
    return _STRING_OR_COMMENT.sub(
        lambda found: re.sub(r"[^\r\n]", " ", found[0]) if found[1] else found[0], text
    )


def is_dict(node: ast.AST) -> bool:
    """Whether a node is a dict that is written out, as `{...}` or as `dict(key=...)`."""
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return all(each.arg for each in keywords)
    return isinstance(node, ast.Dict)


def items(node: ast.AST) -> Iterator[Binding]:
    """Yield the items of a dict, or the keywords of a call, whose keys are written out."""
    if isinstance(node, ast.Dict):
        for key, value in zip(node.keys, node.values, strict=True):
            if isinstance(key, ast.Constant) and isinstance(key.value, str):
                yield Binding(key.value, value, key, node)
    elif isinstance(node, ast.Call):
        yield from (Binding(each.arg, each.value, each, node) for each in node.keywords if each.arg)


def has_only_plain_keys(node: ast.AST) -> bool:
    """Whether a node is a dict of which `items` yields every item."""
    if isinstance(node, ast.Dict):
        return len(list(items(node))) == len(node.keys)
    return is_dict(node)
