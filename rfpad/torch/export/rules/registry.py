"""The tables of rules. Their keys are the ATen ops themselves, so a typo fails at import.

A function in a table gets the op's arguments in the order of its schema, with all their defaults
but those of keywords.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from rfpad.torch.export.graph import AtenOp, Builder

_Function = TypeVar("_Function", bound=Callable[..., object])
aten = torch.ops.aten


class Table(dict[AtenOp, Callable[..., Any]]):
    """A function for each op. Calling the table gives a decorator that adds one."""

    def __call__(self, *ops: AtenOp) -> Callable[[_Function], _Function]:
        def add(function: _Function) -> _Function:
            self.update(dict.fromkeys(ops, function))
            return function

        return add

    def find(self, op: AtenOp) -> Callable[..., Any] | None:
        is_pointwise = op.namespace == "aten" and torch.Tag.pointwise in op.tags
        general = self.get(torch.Tag.pointwise) if is_pointwise else None
        return self.get(op) or self.get(op.overloadpacket) or general


rule = Table()
"""A rule adds an op to the graph. It gets the `Builder`, and then values and formulas in place of
tensors and sizes. The tracer checks the shapes and types of its results against the real op."""
rewrite = Table()
"""A rewrite spells an op with other ops, in ordinary torch code."""
example = Table()
"""An example stands in for an op on meta tensors, where the op itself rejects a single input."""


def family(members: Mapping[AtenOp, object]) -> Callable[[_Function], _Function]:
    """Declare one rule for ops that differ in a detail, which it gets after the `Builder`."""

    def add(function: _Function) -> _Function:
        def with_detail(b: Builder, *args: object, **kwargs: object) -> object:
            key = b.op if b.op in members else b.op.overloadpacket
            return function(b, members[key], *args, **kwargs)

        rule(*members)(with_detail)
        return function

    return add


def apply_rule(b: Builder, *args: object, **kwargs: object) -> Any:
    """Run the rule of the running op, which must have one."""
    found = rule.find(b.op)
    assert found is not None
    return found(b, *args, **kwargs)


def name_of(op: AtenOp) -> str:
    return str(op.overloadpacket.__name__)
