"""Finds where a user's own Python code uses the behavior version. No pin affects such code."""

import ast
import functools
import linecache
import os
import warnings
from collections.abc import Collection, Iterator
from typing import NamedTuple

VERSION_KEY = "behavior_version"

_GETTERS = ("get", "get_if_set", "_get_state", "_behavior_version", "require")
_PRINTERS = ("print", "debug", "info", "warning", "error")
_TEXT_BUILDERS = (ast.JoinedStr, ast.FormattedValue, ast.Tuple)

Parents = dict[ast.AST, ast.AST]


class VersionUse(NamedTuple):
    """One expression whose value depends on the version."""

    node: ast.expr
    since: int | None
    """For a comparison with a number, the first version that gets the other answer."""
    is_harmless: bool
    """The value is only printed, asserted to be high enough, or handed back to RETURNN."""


class UseInFile(NamedTuple):
    """A line of a running program that depends on the version."""

    file: str
    line: int
    since: int | None = None
    """The first version at which it behaves differently, if that is known."""

    def describe(self, directory: str) -> str:
        """Say what is wrong and what to do, with a path that is relative to a directory."""
        file = self.file.removeprefix(directory + os.sep)
        how = "reads the behavior version"
        if self.since is not None:
            how = (
                "checks the behavior version, directly or through rf.use_mask_default, and gets "
                f"another answer from version {self.since} on"
            )
        return (
            f"{file}:{self.line} {how}. No pin affects that code, so replace it with the value "
            "that it has today."
        )


def uses_in_config(file: str, source: str | bytes) -> list[UseInFile]:
    """Find the uses in a config, where the version is also a variable."""
    uses = version_uses(_parsed(source), [VERSION_KEY])
    return [UseInFile(file, use.node.lineno, use.since) for use in uses if not use.is_harmless]


@functools.lru_cache(1024)
def _uses_in_file(source: str) -> list[VersionUse]:
    return list(version_uses(_parsed(source)))


def uses_at_line(file: str, line: int) -> list[UseInFile]:
    """Say what a line that has just read the version does with it."""
    uses = [use for use in _uses_in_file(_source(file)) if _covers(use.node, line)]
    if not uses:  # the source is not available, or it reads the version indirectly
        return [UseInFile(file, line)]
    return [UseInFile(file, line, use.since) for use in uses if not use.is_harmless]


@functools.lru_cache(1024)
def uses_of_raw_config(file: str) -> list[UseInFile]:
    """Find the reads of `config.typed_dict`, which call no function that could be watched."""
    if "typed_dict" not in (source := _source(file)):
        return []
    uses = (use for use in _uses_in_file(source) if "typed_dict" in ast.unparse(use.node))
    return [UseInFile(file, use.node.lineno, use.since) for use in uses if not use.is_harmless]


def comparisons_of_argument(file: str, line: int) -> list[UseInFile]:
    """Find the comparisons of a variable that this line hands to `BehaviorVersion.set`."""
    tree = _parsed(_source(file))
    variables = {
        argument.id
        for call in ast.walk(tree)
        if isinstance(call, ast.Call) and called_name(call) == "set" and _covers(call, line)
        for argument in call.args
        if isinstance(argument, ast.Name)
    }
    parents = parents_in(tree)
    return [
        UseInFile(file, use.node.lineno, use.since)
        for use in version_uses(tree, variables)
        if isinstance(use.node, ast.Name)
        and not use.is_harmless
        and isinstance(comparison := parents[use.node], ast.Compare)
        and not isinstance(comparison.ops[0], ast.Is | ast.IsNot)
    ]


def is_only_printed(file: str, line: int, attribute: str) -> bool:
    """Whether a line reads this attribute, and does nothing with it that could change a result."""
    parents = parents_in(_parsed(_source(file)))
    reads = [
        node
        for node in parents
        if isinstance(node, ast.Attribute) and node.attr == attribute and _covers(node, line)
    ]
    return bool(reads) and all(_is_harmless(each, parents, ()) for each in reads)


def _source(file: str) -> str:
    return "".join(linecache.getlines(file))


def _covers(node: ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _parsed(source: str | bytes) -> ast.AST:
    """Parse Python. Anything else, such as a JSON config with comments, gives an empty tree."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def parents_in(tree: ast.AST) -> Parents:
    """Map each node of a syntax tree to the node that holds it."""
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def version_uses(tree: ast.AST, variables: Collection[str] = ()) -> Iterator[VersionUse]:
    """Yield each read of the version: from RETURNN, by its key, or from one of these variables."""
    parents = parents_in(tree)
    classes = {"BehaviorVersion"} | {
        node.asname
        for node in parents
        if isinstance(node, ast.alias) and node.name == "BehaviorVersion" and node.asname
    }
    for node, parent in parents.items():
        read = _read_at(node, parent, variables, classes)
        if isinstance(read, ast.expr):
            if isinstance(call := parents[read], ast.Call) and call.func is read:
                read = call
            since = _first_other_answer(read, parents[read])
            yield VersionUse(read, since, _is_harmless(read, parents, classes))


def names_a_key(text: ast.AST, parent: ast.AST) -> bool:
    """Whether a string is documentation, or the key of a write. Either way it reads nothing."""
    match parent:
        case ast.Expr() | ast.JoinedStr() | ast.Assert():
            return True
        case ast.Dict(keys=keys):
            return text in keys
        case ast.Subscript(ctx=ast.Store() | ast.Del()):
            return True
        case ast.Call(func=ast.Attribute(attr="set"), args=[first, _]):
            return first is text
    return False


def _read_at(
    node: ast.AST, parent: ast.AST, variables: Collection[str], classes: Collection[str]
) -> ast.AST | None:
    match node:
        case ast.Name(id=name, ctx=ast.Load()) if name in variables:
            return node
        case ast.Attribute(attr=name, ctx=ast.Load()) if name == VERSION_KEY:
            return node
        case ast.Name(id=name, ctx=ast.Load()) | ast.Attribute(attr=name) if name in classes:
            if isinstance(parent, ast.Attribute):
                return parent if parent.attr in _GETTERS else None
            return node
        case ast.keyword(arg="default_false_for_behavior_version_up_to"):
            return parent
        case ast.Constant(value=str(text)) if VERSION_KEY in text and not names_a_key(node, parent):
            # A key to look up, or a template such as "%(behavior_version)s".
            is_lookup = text == VERSION_KEY and isinstance(parent, ast.Call | ast.Subscript)
            return parent if is_lookup and called_name(parent) not in _PRINTERS else node
    return None


def called_name(node: ast.AST) -> str | None:
    """Return the last name of the function that a node calls, or `None` if it is no call."""
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name
    return None


def _first_other_answer(read: ast.expr, parent: ast.AST) -> int | None:
    match parent:
        case ast.Compare(left=left, ops=[op], comparators=[ast.Constant(int(n))]) if left is read:
            if isinstance(op, ast.GtE | ast.Lt):
                return n
            return n + 1 if isinstance(op, ast.Gt | ast.LtE) else None
    return None


def _is_harmless(read: ast.AST, parents: Parents, classes: Collection[str]) -> bool:
    parent = parents[read]
    match parent:
        case ast.Compare(left=left, ops=[ast.GtE() | ast.Gt()]) if left is read:
            return isinstance(parents[parent], ast.Assert)
        case ast.Call(func=ast.Attribute(value=owner, attr="set")):
            return getattr(owner, "id", getattr(owner, "attr", None)) in classes
        case ast.Call():
            return called_name(parent) in _PRINTERS and isinstance(parents[parent], ast.Expr)
        case ast.BinOp(left=ast.Constant(str()), op=ast.Mod()):
            return _is_harmless(parent, parents, classes)
        case ast.Assert(msg=message):
            return message is read
    return isinstance(parent, _TEXT_BUILDERS) and _is_harmless(parent, parents, classes)
