"""Finds the keys that a config sets. Every global variable of a Python config is a key."""

import ast
import collections
import contextlib
import json
from collections.abc import Iterator

from rfpad.histories.returnn.version_uses import VERSION_KEY, called_name
from rfpad.upgrade.readers.returnn.syntax import Binding, Syntax, has_only_plain_keys, items

_LOADERS = ("exec", "execfile", "custom_exec", "include", "load_file", "set_global_config")
_KEY_WRITERS = ("set", "setdefault", "pop", "add_line", "__setitem__")
_KEY_READERS = (
    *("get", "has", "value", "typed_value", "opt_typed_value", "get_of_type", "json"),
    *("bool", "bool_or_other", "int", "float", "list", "int_list", "float_list", "int_pair"),
    *("is_typed", "is_true", "is_of_type"),
)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SCOPES = (*_FUNCTIONS, ast.ClassDef, ast.comprehension)
_TESTS = (ast.Compare, ast.If, ast.While, ast.Assert, ast.UnaryOp, ast.Expr)


class Namespace:
    """What is known about a config's keys without running it."""

    def __init__(self, syntax: Syntax) -> None:
        self.plain: dict[str, list[Binding]] = collections.defaultdict(list)
        """For each key, the top-level statements that plainly assign it."""
        self.unclear: dict[str, list[int]] = collections.defaultdict(list)
        """For each key, the other lines that may set it."""
        self.writes_of_any_key: list[int] = []
        """The lines that may set any key."""
        self.reads_of_any_key: list[int] = []
        """The lines that may read any key."""
        self._syntax = syntax
        self._understood: set[ast.AST] = set()
        if syntax.is_json:
            (statement,) = syntax.module.body
            assert isinstance(statement, ast.Expr)
            for binding in items(statement.value):
                self.plain[binding.name].append(binding)
        else:
            self._read_statements()
            self._read_the_rest()

    def only(self, key: str) -> Binding | None:
        """Return the binding of a key that is plainly assigned once, and set in no other way."""
        bindings = self.plain.get(key, [])
        return bindings[0] if len(bindings) == 1 and key not in self.unclear else None

    def lines(self, key: str) -> list[int]:
        """Return each line that sets a key, or that may."""
        plain = [binding.start.lineno for binding in self.plain.get(key, [])]
        return sorted(plain + self.unclear.get(key, []))

    def _read_statements(self) -> None:
        module, previous = self._syntax.module, None
        for statement in module.body:
            match statement:
                case (
                    ast.Assign(targets=[ast.Name() as target], value=value)
                    | ast.AnnAssign(target=ast.Name() as target, value=ast.expr() as value)
                ):
                    previous = Binding(target.id, value, statement, module)
                    self.plain[target.id].append(previous)
                    self._understood.add(target)
                    continue
                case ast.Expr(value=ast.Call() as call) if previous is not None:
                    self._read_sisyphus_ending(previous, call)
            previous = None

    def _read_sisyphus_ending(self, before: Binding, call: ast.Call) -> None:
        """Sisyphus ends each config with `config = {...}` and `locals().update(**config)`."""
        forms = [
            f"{space}().update({stars}{before.name})"
            for space in ("locals", "globals", "vars")
            for stars in ("", "**")
        ]
        if called_name(call) != "update" or ast.unparse(call) not in forms:
            return
        match before.value:
            case value if has_only_plain_keys(value):
                for binding in items(value):
                    self.plain[binding.name].append(binding)
            case ast.Call(func=ast.Attribute(attr="loads"), args=[ast.Constant(str(text))]):
                keys = None
                with contextlib.suppress(ValueError, RecursionError):
                    keys = json.loads(text)
                if not isinstance(keys, dict):
                    return
                for key in keys:
                    self.unclear[key].append(before.start.lineno)
            case _:
                return
        self._understood.update(ast.walk(call))

    def _read_the_rest(self) -> None:
        module = self._syntax.module
        # RETURNN offers its Config object to a config as the variable `config`.
        pending: list[tuple[ast.AST, bool, frozenset[str]]] = [
            (module, True, _aliases(module, frozenset({"config"})) | {"config"})
        ]
        for node, is_top_level, aliases in pending:
            inner = _aliases(node, aliases) if isinstance(node, _FUNCTIONS) else aliases
            stays = is_top_level and not isinstance(node, _SCOPES)
            pending.extend((child, stays, inner) for child in ast.iter_child_nodes(node))
            if node in self._understood:
                continue
            line = getattr(node, "lineno", 0)
            for key in _names_bound(node, is_top_level):
                self.unclear[key].append(line)
            if _loads_other_code(node, is_top_level):
                self.writes_of_any_key.append(line)
            if isinstance(node, ast.Name) and node.id == "eval":
                self.reads_of_any_key.append(line)
            if _is_namespace(node, is_top_level, aliases):
                self._read_use(node, line)
        for binding in self.plain.get("include", []):
            self.writes_of_any_key.append(binding.start.lineno)

    def _read_use(self, node: ast.AST, line: int) -> None:
        """Record a use of the config's globals. Any unfamiliar use may set any key."""
        parent = self._syntax.parents[node]
        call = self._syntax.parents.get(parent)
        written: list[str] | None = None
        match parent, call:
            case ast.Attribute(attr="typed_dict" | "files"), _:
                written = []
            case ast.Attribute(attr=name), ast.Call(args=[key, *_]) if name in _KEY_READERS:
                written = []
                self.reads_of_any_key += [] if isinstance(key, ast.Constant) else [line]
            case ast.Attribute(attr=name), ast.Call(args=[ast.Constant(str(key)), *_]):
                written = [key] if name in _KEY_WRITERS else None
            case ast.Attribute(attr="update"), ast.Call(args=args, keywords=keywords):
                if all(map(has_only_plain_keys, args)) and all(each.arg for each in keywords):
                    written = [each.name for given in (*args, call) for each in items(given)]
            case ast.Subscript(slice=key, ctx=ast.Load()), _ if key is not node:
                written = []
                self.reads_of_any_key += [] if isinstance(key, ast.Constant) else [line]
            case ast.Subscript(slice=ast.Constant(str(key))), _:
                written = [key]
            case ast.Assign(targets=[ast.Name()]) | ast.AnnAssign(target=ast.Name()), _:
                written = []  # the new name is followed as an alias
            case ast.BoolOp(), ast.If() | ast.Assert():
                written = []
            case ast.IfExp(test=test), _ if test is node:
                written = []
            case _ if isinstance(parent, _TESTS):
                written = []
        if written is None:
            self.writes_of_any_key.append(line)
        for name in written or ():
            self.unclear[name].append(line)


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    pending = list(ast.iter_child_nodes(scope))
    for node in pending:
        yield node
        if not isinstance(node, _FUNCTIONS):
            pending.extend(ast.iter_child_nodes(node))


def _aliases(scope: ast.AST, outer: frozenset[str]) -> frozenset[str]:
    """The variables that hold the namespace in a module or a function."""
    nodes, is_top_level = list(_own_nodes(scope)), isinstance(scope, ast.Module)
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)} | {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    bound -= {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    aliases = set(outer if is_top_level else outer - bound)
    for node in nodes:
        match node:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ) if _is_namespace(value, is_top_level, aliases):
                aliases.add(name)
    return frozenset(aliases)


def _is_namespace(node: ast.AST, is_top_level: bool, aliases: set[str] | frozenset[str]) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="locals" | "vars"), args=[]):
            return is_top_level
        case ast.Call():
            return called_name(node) in ("globals", "get_global_config")
        case ast.Name(id=name, ctx=ast.Load()):
            return name in aliases
        case ast.Subscript(value=ast.Attribute(attr="modules"), slice=ast.Name(id="__name__")):
            return True
        case ast.Attribute(attr="typed_dict"):
            return True
    return False


def _names_bound(node: ast.AST, is_top_level: bool) -> list[str]:
    match node:
        case ast.Global(names=names):
            return list(names)
        case ast.Name(id=name, ctx=ast.Store() | ast.Del()) if is_top_level:
            return [name]
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) if is_top_level:
            return [name]
        case ast.alias(name=name, asname=other) if is_top_level:
            return [other or name]
        case ast.NamedExpr(target=ast.Name(id=name)):
            return [name]
        case ast.MatchAs(name=str(name)) | ast.ExceptHandler(name=str(name)) if is_top_level:
            return [name]
        case ast.Call(func=ast.Attribute(value=owner, attr="set" | "_reset")) if (
            getattr(owner, "id", getattr(owner, "attr", None)) == "BehaviorVersion"
        ):
            return [VERSION_KEY]
        case ast.Call(func=ast.Attribute(attr="set"), args=[ast.Constant(str(key)), _]):
            return [key]
    return []


def _loads_other_code(node: ast.AST, is_top_level: bool) -> bool:
    match node:
        case ast.alias(name="*"):
            return True
        case ast.alias(name="get_global_config" | "BehaviorVersion", asname=str()):
            return True  # under another name, its uses would go unseen
        case ast.Name(id="include", ctx=ast.Store()):
            return is_top_level
    return called_name(node) in _LOADERS
