"""Rewriting the user's code in memory, so that each call and operator reports to the tracer.

`f(x, n=2)` becomes `T.end(T.begin(site, f, x, n=2)(*T.args(), **T.kwargs()))`. The call is still
made from the user's own frame, so warnings and `locals()` work as before. Unlike a profiler, this
also shows the arguments and the result of a compiled function.
"""

import ast
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

TRACER = "_rfpad_tracer_"
"""The name under which rewritten code finds the tracer, among the built-in names."""

_COMPILING_DECORATOR = re.compile(r"jit|compile|vectorize|script|function|cfunc|kernel")
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.MatMult: "matmul",
    ast.Mod: "mod",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Pow: "pow",
    ast.BitOr: "or",
    ast.BitAnd: "and",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}


class Site(NamedTuple):
    """Where a call or an operator stands."""

    file: str
    node: int
    """Its number among the nodes of the file's syntax tree, as `ast.walk` yields them."""
    line: int
    is_call: bool
    is_statement: bool
    """Its result is thrown away."""


Keywords = Mapping[int, Mapping[str, str]]
"""For a call's `Site.node`, the keywords to add to it, each with the source code of its value."""


def instrument(
    tree: ast.Module, file: str, register: Callable[[Site], int], keywords: Keywords
) -> ast.Module:
    """Rewrite a module. `register` returns the number by which the code names a site."""
    rewritten: ast.Module = _Rewriter(tree, file, register, keywords).visit(tree)
    return ast.fix_missing_locations(rewritten)


class _Rewriter(ast.NodeTransformer):
    def __init__(
        self, tree: ast.Module, file: str, register: Callable[[Site], int], keywords: Keywords
    ) -> None:
        self._file, self._register, self._keywords = file, register, keywords
        nodes = list(ast.walk(tree))
        self._indices = {node: index for index, node in enumerate(nodes)}
        self._statements = {node.value for node in nodes if isinstance(node, ast.Expr)}
        self._untouched: set[ast.AST | None] = set()
        self._callees = {node.func for node in nodes if isinstance(node, ast.Call)}
        for node in nodes:
            self._untouched |= {getattr(node, name, None) for name in ("annotation", "returns")}
            decorators = " ".join(map(ast.unparse, getattr(node, "decorator_list", ())))
            # numba and its kin read the bytecode, and could not compile the tracer.
            if isinstance(node, ast.pattern) or _COMPILING_DECORATOR.search(decorators):
                self._untouched.add(node)

    def visit(self, node: ast.AST) -> Any:
        return node if node in self._untouched else super().visit(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        begin = _tracer("begin", self._site(node, node), node.func, *node.args)
        begin.keywords = node.keywords + [
            ast.keyword(name, ast.parse(value, mode="eval").body)
            for name, value in self._keywords.get(self._indices[node], {}).items()
        ]
        call = ast.Call(
            begin,
            [ast.Starred(_tracer("args"), ast.Load())],
            [ast.keyword(None, _tracer("kwargs"))],
        )
        return ast.copy_location(_tracer("end", call), node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        return self._operator(node, _OPERATORS.get(type(node.op)), node.left, node.right)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        name = _OPERATORS.get(type(node.ops[0])) if len(node.ops) == 1 else None
        return self._operator(node, name, node.left, *node.comparators)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        name = "getitem" if isinstance(node.ctx, ast.Load) else None
        return self._operator(node, name, node.value, node.slice)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if node in self._callees or not isinstance(node.ctx, ast.Load) or node.attr[:2] == "__":
            return node
        read = _tracer("attribute", self._site(node, node), node.value, ast.Constant(node.attr))
        return ast.copy_location(read, node)

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        return self._wrap(node, "value", "use")

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        return self._wrap(node, "value", "use")

    def visit_For(self, node: ast.For) -> ast.AST:
        return self._wrap(node, "iter", "iterate")

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        return node if node.is_async else self._wrap(node, "iter", "iterate")

    def _wrap(self, node: ast.AST, field: str, method: str) -> ast.AST:
        self.generic_visit(node)
        value = getattr(node, field)
        wrapped = _tracer(method, self._site(node, value), value)
        setattr(node, field, ast.copy_location(wrapped, value))
        return node

    def _operator(self, node: ast.expr, name: str | None, *operands: ast.expr) -> ast.expr:
        if name is None:
            return node
        call = _tracer("operate", self._site(node, node), ast.Constant(name), *operands)
        return ast.copy_location(call, node)

    def _site(self, node: ast.AST, placed: ast.expr) -> ast.Constant:
        is_call, is_statement = isinstance(node, ast.Call), node in self._statements
        site = Site(self._file, self._indices[node], placed.lineno, is_call, is_statement)
        return ast.Constant(self._register(site))


def _tracer(method: str, *args: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(TRACER, ast.Load()), method, ast.Load())
    return ast.Call(function, list(args), [])
