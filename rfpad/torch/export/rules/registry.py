"""The tables of rules, keyed by the ATen op itself."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])
Table = dict[Any, Callable[..., Any]]

RULES: Table = {}
"""`rule(builder, *arguments)` adds an op to the graph. It gets values and formulas, and returns
values. The tracer checks their shapes and types against the real op."""
REWRITES: Table = {}
"""`rewrite(*arguments)` spells an op with other ops, in ordinary torch code."""
EXAMPLES: Table = {}
"""Stands in for an op on meta tensors, where the op itself rejects a single input."""
UNKNOWN_NAMES: list[str] = []
"""The names that this release of torch lacks. A test finds typos by them."""
POINTWISE = "every op that torch tags as pointwise"


def ops(names: str) -> list[Any]:
    """`"sum max.dim"` is each overload of `sum` and one of `max`. Older releases lack some."""
    found = []
    for name in names.split():
        packet, _, overload = name.partition(".")
        op = getattr(torch.ops.aten, packet, None)
        found.append(getattr(op, overload, None) if overload else op)
    return [op for op in found if op is not None]


def _registrar(table: Table) -> Callable[[str], Callable[[F], F]]:
    def register(names: str) -> Callable[[F], F]:
        def add(function: F) -> F:
            table.update(dict.fromkeys(ops(names), function))
            UNKNOWN_NAMES.extend(name for name in names.split() if not ops(name))
            return function

        return add

    return register


rule, rewrite, example = map(_registrar, (RULES, REWRITES, EXAMPLES))


def find(table: Table, op: Any) -> Any:
    is_pointwise = op.namespace == "aten" and torch.Tag.pointwise in op.tags
    return (
        table.get(op)
        or table.get(op.overloadpacket)
        or (table.get(POINTWISE) if is_pointwise else None)
    )


def name_of(op: Any) -> str:
    return str(op.overloadpacket.__name__)
