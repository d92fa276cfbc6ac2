"""Reads the version, the backend and the pins of a RETURNN config. It is parsed, and never run."""

import ast
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from behavior_versions.config import VERSION_KEY
from behavior_versions.document import Document, read_text
from behavior_versions.errors import ConfigError, near_miss, printable, quote
from behavior_versions.formats.tree import Place, Table
from rfpad.core.source import Source
from rfpad.histories.returnn_tf import ReturnnTfBehavior
from rfpad.histories.returnn_torch import ReturnnTorchBehavior
from rfpad.upgrade.readers.config import peek

_HISTORIES = {
    "torch": ReturnnTorchBehavior,
    "tensorflow": ReturnnTfBehavior,
    "tensorflow-net-dict": ReturnnTfBehavior,
}
_FLAGS = tuple(ReturnnTorchBehavior.flags)
_IGNORED = "rf_use_same_static_padding"
_KEYS = (VERSION_KEY, "backend", *_FLAGS)

_LOADERS = ("exec", "execfile", "custom_exec", "include", "load_file")
_WRITERS = ("update", "set", "setdefault", "pop", "clear", "add_line", "__setitem__")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.comprehension)


def read(path: Path) -> Source:
    """The behavior and pins of a RETURNN config. Its layers cannot be read."""
    return parse(str(path), read_text(path))[0]


def looks_like_config(path: Path) -> bool:
    """Whether a file, even a broken one, starts as a RETURNN config or sets one's keys."""
    keys = "|".join(("behaviou?r_version", _IGNORED, *_FLAGS))
    pattern = rf"\A\s*#!.*\b(?:rnn\.py|returnn)\s*?$|^(?:{keys})[ \t]*+(?::[^=\n]*+)?=(?!=)"
    return re.search(pattern, peek(path), re.MULTILINE) is not None


def parse(name: str, content: str) -> tuple[Source, Document]:
    """Read a config's text. The document holds the keys that are plainly assigned."""
    document = Document(name, content, "python")
    module = _module(document)
    document.root, plain = _plain_assignments(document, module)
    root = document.root
    doubts = list(dict.fromkeys(_unclear_assignments(module, plain)))[:3]
    doubts += [f"{key} is assigned twice" for key in root.repeated if key in _KEYS]
    backend = root.get("backend") or "tensorflow-net-dict"
    if backend not in _HISTORIES:
        doubts.append(f"rfpad has no history for the backend {quote(backend)}")
    if not doubts and root.get(VERSION_KEY) is None:
        doubts.append(f"{VERSION_KEY} is unset, so RETURNN is at 0 (16 with its frontend)")
    source = Source(name, (), "returnn", notes=(*_notes(root, backend), *_misspellings(module)))
    if doubts:
        doubt = (
            f"The config's behavior cannot be told without running it: {'; '.join(doubts)}. "
            f"Assign {VERSION_KEY}, the backend and each pin once, as plain values at the top "
            "level, or run `rfpad audit` on a script that uses the config."
        )
        return source._replace(doubts=(doubt,)), document

    history, pins = _HISTORIES[backend], dict[str, bool]()
    key = VERSION_KEY
    try:
        if isinstance(root[key], str):
            raise ConfigError(f"{quote(root[key])} is text. RETURNN takes a whole number.")
        behavior = history.at(root[key])
        for key in _FLAGS:
            if root.get(key) is not None:  # to RETURNN, None is unset
                pins |= history.known_flags([(key, root[key])])
    except ConfigError as error:
        problem = f"{key}: {error}" if key == VERSION_KEY else f"{key} is {quote(root[key])}."
        fix = "" if key == VERSION_KEY else " Write True or False."
        raise document.error_at(root, key, problem + fix) from None
    return source._replace(behavior=behavior.with_flags(**pins), pins=pins), document


def _module(document: Document) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the config's style is its owner's affair
            return ast.parse(document.text)
    except SyntaxError as error:
        line = min(error.lineno or 1, len(document.line_starts))
        raise document.error(
            f"not valid Python: {printable(error.msg)}. Only RETURNN's Python configs are read.",
            document.line_starts[line - 1],
        ) from None
    except (RecursionError, MemoryError):
        raise document.error("nesting is past the limit of Python's parser. Flatten it.") from None


def _plain_assignments(document: Document, module: ast.Module) -> tuple[Table, set[ast.AST]]:
    """The top-level `key = constant` statements, and their targets."""

    def offset(line: int | None, column: int | None) -> int:
        start = document.line_starts[(line or 1) - 1]
        head = document.text[start : start + (column or 0)]
        return start + len(head.encode()[:column].decode())  # columns count bytes

    table, targets = Table(), set[ast.AST]()
    for statement in module.body:
        match statement:
            case (
                ast.Assign(targets=[ast.Name() as target], value=ast.Constant() as constant)
                | ast.AnnAssign(target=ast.Name() as target, value=ast.Constant() as constant)
            ) if target.id in (*_KEYS, _IGNORED):
                if isinstance(constant.value, int) and constant.value.bit_length() > 64:
                    continue
                key = offset(statement.lineno, statement.col_offset)
                start = offset(constant.lineno, constant.col_offset)
                end = offset(statement.end_lineno, statement.end_col_offset)
                table.add(target.id, constant.value, Place(key, start, end))
                targets.add(target)
    return table, targets


def _unclear_assignments(module: ast.Module, plain: set[ast.AST]) -> Iterator[str]:
    """Every other statement that may set one of the keys."""
    assigned = {target.id for target in plain if isinstance(target, ast.Name)}
    pending: list[tuple[ast.AST, ast.AST, bool]] = [(each, module, True) for each in module.body]
    for node, parent, top_level in pending:
        inner = top_level and not isinstance(node, _SCOPES)
        pending.extend((child, node, inner) for child in ast.iter_child_nodes(node))
        line = getattr(node, "lineno", None)
        for key in [] if node in plain else _names_bound(node, top_level):
            if key in _KEYS:
                how = "assigned twice" if key in assigned else "computed or set conditionally"
                yield f"{key} is {how} (line {line})"
        if _may_set_any_key(node, parent, top_level):
            yield f"line {line} may compute any key, or assign it twice"


def _names_bound(node: ast.AST, top_level: bool) -> list[object]:
    match node:
        case ast.Global(names=names):
            return list(names)
        case ast.Name(id=name, ctx=ast.Store() | ast.Del()) if top_level:
            return [name]
        case ast.alias(name=name, asname=other) if top_level:
            return [other or name]
        case ast.NamedExpr(target=ast.Name(id=name)):
            return [name]
        case ast.MatchAs(name=bound) | ast.ExceptHandler(name=bound) if top_level:
            return [bound]
        case ast.Subscript(value=owner, slice=ast.Constant(key), ctx=ast.Store() | ast.Del()):
            return [key] if _is_namespace(owner, top_level) else []
        case ast.Call(func=ast.Attribute(attr="set"), args=[ast.Constant(str(key)), _]):
            return [key]
        case ast.Call(func=ast.Attribute(value=ast.Name(id="BehaviorVersion"), attr="set")):
            return [VERSION_KEY]
    return []


def _may_set_any_key(node: ast.AST, parent: ast.AST, top_level: bool) -> bool:
    match node:
        case ast.alias(name="*"):
            return True
        case ast.Name(id="include", ctx=ast.Store()):
            return top_level
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in _LOADERS:
            return True
        case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in _WRITERS:
            return _is_namespace(owner, top_level) and not _names_bound(node, top_level)
        case ast.Subscript(value=owner, ctx=ast.Store() | ast.Del()):
            return _is_namespace(owner, top_level) and not _names_bound(node, top_level)
        case ast.Call() if _is_namespace(node, top_level):  # handed to code that may write to it
            return isinstance(parent, ast.Call | ast.Assign | ast.AnnAssign | ast.NamedExpr)
    return False


def _is_namespace(node: ast.AST, top_level: bool) -> bool:
    """Whether this is the config's own namespace, which RETURNN also offers as `config`."""
    match node:
        case ast.Call(func=ast.Name(id=name), args=[]):
            return name == "globals" or (top_level and name in ("locals", "vars"))
        case ast.Name(id="config"):
            return top_level
        case ast.Attribute(attr="typed_dict"):
            return True
    return False


def _notes(root: Table, backend: object) -> Iterator[str]:
    yield (
        "A RETURNN config does not show its conv and pool layers. To see which of them change, "
        "run `rfpad audit` on a script that runs the model."
    )
    if backend == "tensorflow-net-dict":
        yield (
            'Without backend = "torch" or "tensorflow", the config is taken to be a TensorFlow '
            "net-dict one. Versions 23 and 24 touch the frontend's calls, and no net-dict layer."
        )
    if _IGNORED in root:
        yield f"RETURNN ignores {_IGNORED}. It reads only rf_use_consistent_same_padding."
    if root.get("rf_use_mask") is False:
        yield (
            "rf_use_mask = False is no neutral pin: it also stops rf.BatchNorm from masking, which "
            "changes training. The keys of single functions, such as rf_use_mask_conv, do not."
        )


def _misspellings(module: ast.Module) -> Iterator[str]:
    for statement in module.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)]) if name not in (*_KEYS, _IGNORED):
                if meant := near_miss(name, (VERSION_KEY, *_FLAGS)):
                    line = statement.lineno
                    yield f'RETURNN ignores {name} (line {line}). Did you mean "{meant}"?'
