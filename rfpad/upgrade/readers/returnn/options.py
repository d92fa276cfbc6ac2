"""The flags whose key stands inside a dict: an option of the training, or a class's argument."""

import ast
import collections
from collections.abc import Iterator
from typing import NamedTuple

from rfpad.histories.returnn.flags import OPTION_CLASSES, OPTION_DICTS
from rfpad.histories.returnn.keys import option_value
from rfpad.histories.returnn.version_uses import called_name
from rfpad.upgrade.readers.returnn.namespace import Namespace
from rfpad.upgrade.readers.returnn.syntax import Binding, Syntax, is_dict, items

SUB_EPOCH_KEY = "get_sub_epoch_dataset"

_KEYS_WITH_CLASS = {
    "sharding_fix": ("train", "dev", "eval", "eval_datasets", "forward_data", "search_data"),
    "monotonic_data_keys": ("torch_batching",),
}
_OFF_WHEN_EMPTY = ("torch_cuda_graph", "tf_static_shapes", "jax_static_shapes")
"""An empty dict turns these features off, so adding a pin to it would turn them on."""


class OptionDict(NamedTuple):
    """One dict that takes a flag's key, and the key's binding if the dict has it."""

    holder: ast.expr
    binding: Binding | None
    value: bool | None


class NestedOption(NamedTuple):
    """The places where a config sets one nested flag, or could set it."""

    dicts: list[OptionDict]
    obstacle: str | None = None
    """Why the flag cannot be pinned. It completes "rfpad cannot pin it, because ..."."""

    @property
    def pin(self) -> bool | None:
        """The flag's value if every dict sets it. It is false if any dict sets it to false."""
        values = {place.value for place in self.dicts}
        return None if self.obstacle or not values or None in values else values == {True}


def find_option(flag: str, syntax: Syntax, namespace: Namespace) -> NestedOption:
    """Find each dict of a config that takes this flag's key."""
    find = _in_named_dicts if flag in OPTION_DICTS else _in_class_dicts
    option = find(flag, syntax, namespace)
    known = {
        node for place in option.dicts if place.binding for node in ast.walk(place.binding.start)
    }
    for node in syntax.parents if option.dicts and not option.obstacle else ():
        name = node.arg if isinstance(node, ast.keyword) else syntax.constant(node)
        if name == flag and node not in known:
            return option._replace(obstacle=f"line {getattr(node, 'lineno', 0)} uses that key")
    for place in option.dicts:
        if (
            place.binding
            and place.value is None
            and syntax.constant(place.binding.value) is not None
        ):
            return option._replace(obstacle=f"line {place.binding.start.lineno} computes its value")
    return option


def _option_dict(
    flag: str, holder: ast.expr, syntax: Syntax, binding: Binding | None = None
) -> OptionDict:
    for each in items(holder) if binding is None else ():
        binding = each if each.name == flag else binding
    value = None if binding is None else syntax.constant(binding.value)
    if binding and isinstance(option_value(flag, False), list):
        is_list = isinstance(binding.value, ast.List | ast.Tuple)
        value = bool(getattr(binding.value, "elts", None)) if is_list else None
    return OptionDict(holder, binding, value if isinstance(value, bool) else None)


def _in_named_dicts(flag: str, syntax: Syntax, namespace: Namespace) -> NestedOption:
    dicts = []
    for name in OPTION_DICTS[flag]:
        if not (lines := namespace.lines(name)):
            continue
        binding = namespace.only(name)
        if later := _assignment_of_item(name, flag, syntax, after=lines[-1]):
            dicts.append(_option_dict(flag, later.value, syntax, later))
        elif binding is not None and is_dict(binding.value):
            if name not in _OFF_WHEN_EMPTY or _has_items(binding.value):
                dicts.append(_option_dict(flag, binding.value, syntax))
            elif any(getattr(node, "id", None) == name for node in _loads(syntax)):
                return NestedOption(dicts, f"{name} is filled in after line {lines[-1]}")
        elif binding is None or syntax.constant(binding.value) is not None:
            return NestedOption(dicts, f"{name} is computed (line {lines[-1]})")
    return NestedOption(dicts)


def _has_items(node: ast.AST) -> bool:
    return bool(node.keys if isinstance(node, ast.Dict) else list(items(node)))


def _loads(syntax: Syntax) -> Iterator[ast.AST]:
    return (node for node in syntax.parents if isinstance(getattr(node, "ctx", None), ast.Load))


def _assignment_of_item(name: str, flag: str, syntax: Syntax, after: int) -> Binding | None:
    """The last top-level `name["flag"] = value`, if it follows the last line that sets `name`."""
    for statement in reversed(syntax.module.body):
        match statement:
            case ast.Assign(
                targets=[ast.Subscript(value=ast.Name(id=owner), slice=ast.Constant(key))]
            ) if (owner, key) == (name, flag) and statement.lineno > after:
                return Binding(flag, statement.value, statement, syntax.module)
    return None


def _in_class_dicts(flag: str, syntax: Syntax, namespace: Namespace) -> NestedOption:
    class_name, dicts = OPTION_CLASSES[flag], []
    for node, parent in syntax.parents.items():
        words = (getattr(node, field, None) for field in ("value", "id", "attr", "name"))
        if not any(isinstance(word, str) and class_name in word for word in words):
            continue
        if isinstance(parent, ast.Dict) and _class_item(parent) is node:
            dicts.append(_option_dict(flag, parent, syntax))
        elif not isinstance(parent, ast.Expr):  # a docstring
            line = getattr(node, "lineno", 0)
            return NestedOption(dicts, f"line {line} uses {class_name} outside a dict")
    tracer = _ValueTracer(syntax)
    for key in _KEYS_WITH_CLASS[flag]:
        values = [binding.value for binding in namespace.plain.get(key, [])]
        if lines := namespace.lines(key):
            is_named = key in tracer.values or key in namespace.unclear
            if not tracer.are_in_this_file([*values, *[ast.Name(key)] * is_named]):
                return NestedOption(
                    dicts, f"{key} (line {lines[-1]}) comes from code outside this file"
                )
    return NestedOption(dicts)


def _class_item(node: ast.AST) -> ast.expr | None:
    return next((each.value for each in items(node) if each.name == "class"), None)


class _ValueTracer:
    """Follows values back through a config's own variables and functions, ignoring scopes."""

    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self.values: dict[str, list[ast.AST]] = collections.defaultdict(list)
        """For each name, every expression that it may stand for or contain."""
        for node, parent in syntax.parents.items():
            match node:
                case ast.Name(id=name, ctx=ast.Store()):
                    is_assigned = isinstance(parent, ast.Assign | ast.AnnAssign)
                    self.values[name].append((is_assigned and parent.value) or parent)  # type: ignore[attr-defined]
                case ast.FunctionDef(name=name):
                    returns = (each for each in ast.walk(node) if isinstance(each, ast.Return))
                    self.values[name] += [each.value for each in returns if each.value]
                case (
                    ast.arg(arg=name)
                    | ast.alias(name=name, asname=None)
                    | ast.alias(asname=str(name))
                ):
                    self.values[name].append(node)
                case ast.Subscript(ctx=ast.Store(), slice=key) if owner := _root_name(node):
                    text = syntax.constant(key)
                    if not isinstance(text, str) or _may_hold_class(text + ast.unparse(node.value)):
                        self.values[owner].append(getattr(parent, "value", parent))
                case ast.Call(
                    func=ast.Attribute(attr="update" | "append" | "extend" | "setdefault")
                ):
                    if owner := _root_name(node.func):
                        self.values[owner] += node.args + [
                            each.value
                            for each in node.keywords
                            if not each.arg or _may_hold_class(each.arg + owner)
                        ]

    def are_in_this_file(self, nodes: list[ast.expr]) -> bool:
        """Whether each class that these values name is written in this file."""
        pending: list[ast.AST] = list(nodes)
        followed = set()
        for node in pending:
            match node:
                case ast.Name(id=name) if name in self.values:
                    pending += [] if name in followed else self.values[name]
                    followed.add(name)
                case ast.Name() if self._syntax.is_json:
                    pass
                case ast.Constant(value=value) if not str(value).startswith("config:"):
                    pass
                case ast.Dict(keys=keys, values=values):
                    has_class = _class_item(node) is not None
                    pending += [
                        value
                        for key, value in zip(keys, values, strict=True)
                        if not has_class
                        or not isinstance(key, ast.Constant)
                        or _may_hold_class(str(key.value))
                    ]
                case ast.List(elts=values) | ast.Tuple(elts=values):
                    pending += values
                case ast.IfExp(body=first, orelse=second):
                    pending += [first, second]
                case ast.Lambda(body=value) | ast.ListComp(elt=value) | ast.DictComp(value=value):
                    pending.append(value)
                case ast.Call(func=ast.Attribute(value=value, attr="copy"), args=[]):
                    pending.append(value)
                case ast.Call() if called_name(node) in ("dict", "deepcopy", "copy"):
                    pending += [*node.args, *(each.value for each in node.keywords)]
                case ast.Call(func=ast.Name() as function):
                    pending.append(function)
                case _:
                    return False
        return True


def _may_hold_class(key: str) -> bool:
    """Whether a key may hold a class or a nested dataset. A note covers `SUB_EPOCH_KEY`."""
    return ("dataset" in key and key != SUB_EPOCH_KEY) or key.startswith("class")


def _root_name(node: ast.AST) -> str | None:
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
