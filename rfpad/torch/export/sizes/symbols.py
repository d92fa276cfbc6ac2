"""Lets a formula stand in for a Python number, as the node of a `torch.SymInt`.

Arithmetic gives another formula. Every other use asks this node for a value, so none goes unseen.
torch's own nodes will not do: they assume that no size is 1, and do not say who asked.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.sizes import formulas
from rfpad.torch.export.sizes.domain import Domain
from rfpad.torch.export.sizes.formulas import (
    SizeExpression,
    Term,
    as_float,
    at_least,
    negation,
    varies,
)

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def symbol(domain: Domain, term: Term) -> Any:
    """What the model sees in place of a size."""
    return torch.SymInt(SizeNode(domain, term)) if varies(term) else term


def _lifted(compute: Callable[..., Term]) -> Callable[..., "SizeNode"]:
    return lambda *nodes: SizeNode(nodes[0].domain, compute(*(node.term for node in nodes)))


def _on_floats(op: str, kind: type, compute: Callable[..., Any]) -> Callable[..., "SizeNode"]:
    def apply(*terms: Term) -> Term:
        if not any(map(varies, terms)):
            return compute(*terms)
        if kind is int and formulas.kind_of(terms[0]) is int:
            return terms[0]
        return SizeExpression(op, tuple(map(as_float, terms)), kind)

    return _lifted(apply)


class SizeNode:
    """The methods that torch calls on the node of a `SymInt`, `SymFloat` or `SymBool`."""

    constant = _hint = None
    is_asked_at_once = False

    def __init__(self, domain: Domain, term: Term) -> None:
        self.domain, self.term = domain, term

    def is_int(self) -> bool:
        return formulas.kind_of(self.term) is int

    def is_float(self) -> bool:
        return formulas.kind_of(self.term) is float

    def is_bool(self) -> bool:
        return formulas.kind_of(self.term) is bool

    def is_constant(self) -> bool:
        """torch turns a constant into a Python value at once, by asking `guard_bool`."""
        return self.is_asked_at_once

    def is_nested_int(self) -> bool:
        return False

    def is_symbolic(self) -> bool:
        return True

    has_hint = is_symbolic

    def maybe_as_int(self) -> Any:
        return None if varies(self.term) else self.term

    def wrap_int(self, number: Any) -> "SizeNode":
        return SizeNode(self.domain, number)

    wrap_float = wrap_bool = wrap_int

    def clone(self) -> "SizeNode":
        return self

    def __repr__(self) -> Any:
        return f"{self.term}"

    str = _graph_repr = __repr__

    add = _lifted(operator.add)
    sub = _lifted(operator.sub)
    mul = _lifted(operator.mul)
    mod = _lifted(operator.mod)
    neg = _lifted(operator.neg)
    pos = clone
    floordiv = int_floordiv = _lifted(operator.floordiv)
    lshift = _lifted(lambda a, bits: a * 2**bits)
    rshift = _lifted(lambda a, bits: a // 2**bits)
    pow_by_natural = _lifted(lambda a, power: math.prod([a] * power))
    sym_float = _lifted(as_float)
    truediv = int_truediv = float_truediv = _on_floats("div", float, operator.truediv)
    pow = float_pow = _on_floats("pow", float, operator.pow)
    sym_sqrt = _on_floats("sqrt", float, math.sqrt)
    floor = _on_floats("floor", int, math.floor)
    ceil = _on_floats("ceil", int, math.ceil)
    trunc = sym_int = _on_floats("trunc", int, math.trunc)
    _round = _on_floats("round", int, round)
    eq = _lifted(formulas.equal)
    ne = _lifted(lambda a, b: negation(formulas.equal(a, b)))
    ge = _lifted(at_least)
    le = _lifted(lambda a, b: at_least(b, a))
    lt = _lifted(lambda a, b: negation(at_least(a, b)))
    sym_and = and_ = _lifted(formulas.both)
    sym_or = or_ = _lifted(formulas.either)
    sym_not = _lifted(negation)

    def gt(self, other: "SizeNode") -> "SizeNode":
        node = SizeNode(self.domain, negation(at_least(other.term, self.term)))
        # Models write `is_causal = size > 1 and ...`, and attention takes only a real bool.
        node.is_asked_at_once = other.term == 1
        return node

    def round(self, digits: int | None = None) -> "SizeNode":
        return self._round() if digits is None else self.wrap_float(round(self.guard_int(), digits))

    def sym_max(self, other: "SizeNode") -> "SizeNode":
        return SizeNode(self.domain, self.domain.maximum(self.term, other.term))

    def sym_min(self, other: "SizeNode") -> "SizeNode":
        return SizeNode(self.domain, self.domain.minimum(self.term, other.term))

    def abs(self) -> "SizeNode":
        return SizeNode(self.domain, self.domain.maximum(self.term, -self.term))

    def guard_bool(self, *place: Any) -> bool:
        return self.domain.ask(self.term, negation(self.term))

    bool_ = guard_size_oblivious = guard_or_false = guard_or_true = guard_bool

    def expect_true(self, *place: Any) -> bool:
        if holds := bool(self.domain.hint(self.term)):
            self.domain.require(self.term)
        return holds

    def statically_known_true(self, *place: Any) -> bool:
        return self.domain.always(self.term)

    # torch's `statically_known_true` and `guard_or_false` put their questions to `node.shape_env`.
    shape_env = expr = property(lambda self: self)

    def _maybe_evaluate_static(self, expr: "SizeNode") -> bool | None:
        return self.statically_known_true() or None

    def evaluate_sym_node(self, node: "SizeNode", **options: Any) -> bool:
        return self.guard_bool()

    def guard_int(self, *place: Any) -> Any:
        if varies(value := self.domain.settled(self.term)):
            raise CannotFollowError(
                f"it needs the size {value} as a Python number, as int(), len() and range() do"
            )
        return value

    int_ = guard_float = guard_int
