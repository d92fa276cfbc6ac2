"""Numbers that depend on the input's lengths, such as `(n + 1) // 2`.

Whole numbers are kept as polynomials in one normal form, so that most equal sizes are the same
formula. A formula that does not depend on a length is a plain Python number.
"""

import math
from collections import Counter
from typing import Any

Term = Any
"""A `SizeExpression` or a Python number."""
Monomial = tuple["SizeExpression", ...]
Polynomial = dict[Monomial, int]

ENDLESS = 2**61
"""No size comes near this. torch spells the open end of a slice as a larger number."""

_INFIX = {"floordiv": "//", "eq": "==", "ge": ">=", "add": "+", "mul": "*", "div": "/"}
_INFIX |= {"pow": "**", "and": "and", "or": "or"}


class SizeExpression:
    """An operation on terms. Two formulas are equal if they are spelled alike."""

    __slots__ = ("args", "kind", "op", "text")

    def __init__(self, op: str, args: tuple[Any, ...], kind: type, text: str = "") -> None:
        self.op, self.args, self.kind = op, args, kind
        if op == "not" and args[0].op in ("eq", "ge"):
            text = f" {'!=' if args[0].op == 'eq' else '<'} ".join(map(_bracketed, args[0].args))
        elif op in _INFIX:
            text = f" {_INFIX[op]} ".join(map(_bracketed, args))
        self.text = text or f"{op}({', '.join(map(str, args))})"

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SizeExpression) and self.text == other.text

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no single truth value")

    def __add__(self, other: Term) -> Term:
        if kind_of(self) is float or kind_of(other) is float:
            return SizeExpression("add", (as_float(self), as_float(other)), float)
        total = Counter(_polynomial(self))
        total.update(_polynomial(other))
        return _formula(total)

    def __mul__(self, other: Term) -> Term:
        if kind_of(self) is float or kind_of(other) is float:
            return SizeExpression("mul", (as_float(self), as_float(other)), float)
        total: Counter[Monomial] = Counter()
        for left, a in _polynomial(self).items():
            for right, b in _polynomial(other).items():
                total[tuple(sorted(left + right, key=str))] += a * b
        return _formula(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Term:
        return self * -1

    def __sub__(self, other: Term) -> Term:
        return self + -other

    def __rsub__(self, other: Term) -> Term:
        return -self + other

    def __floordiv__(self, other: Term) -> Term:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Term) -> Term:
        return _floor_divide(other, self)

    def __mod__(self, other: Term) -> Term:
        return self - other * (self // other)

    def __rmod__(self, other: Term) -> Term:
        return other - self * (other // self)


def length(column: int, columns: int) -> SizeExpression:
    """The input's length on one of its ragged axes."""
    return SizeExpression("length", (column,), int, "n" if columns == 1 else f"n[{column}]")


def varies(term: Term) -> bool:
    return isinstance(term, SizeExpression)


def kind_of(term: Term) -> type:
    return term.kind if isinstance(term, SizeExpression) else type(term)


def as_float(term: Term) -> Term:
    if not varies(term):
        return float(term)
    return term if term.kind is float else SizeExpression("float", (term,), float)


def equal(a: Term, b: Term) -> Term:
    return _compare("eq", a, b)


def at_least(a: Term, b: Term) -> Term:
    return _compare("ge", a, b)


def negation(a: Term) -> Term:
    if not varies(a):
        return not a
    return a.args[0] if a.op == "not" else SizeExpression("not", (a,), bool)


def both(a: Term, b: Term) -> Term:
    if varies(a) and varies(b):
        return SizeExpression("and", (a, b), bool)
    known, other = (b, a) if varies(a) else (a, b)
    return other if known else False


def either(a: Term, b: Term) -> Term:
    if varies(a) and a == negation(b):
        return True
    return negation(both(negation(a), negation(b)))


def _compare(op: str, a: Term, b: Term) -> Term:
    if float in (kind_of(a), kind_of(b)):
        if varies(a) or varies(b):
            return SizeExpression(op, (as_float(a), as_float(b)), bool)
    elif varies(difference := a - b):
        if _least(difference) >= (op == "eq"):
            return op == "ge"
        offset = _polynomial(difference).get((), 0)
        if abs(offset) >= ENDLESS:
            return op == "ge" and offset > 0
        if op == "ge" and all(k < 0 for atoms, k in _polynomial(difference).items() if atoms):
            return negation(at_least(offset - difference, offset + 1))
        return SizeExpression(op, (difference - offset, -offset), bool)
    else:
        a, b = difference, 0
    return a == b if op == "eq" else a >= b


def _least(term: Term) -> float:
    """A lower bound of a whole number, given that each length is at least 1."""
    if not varies(term):
        return float(term)
    if term.op == "length":
        return 1
    if term.op == "floordiv" and _least(term.args[0]) >= 0 and _least(term.args[1]) >= 1:
        return 0 if varies(term.args[1]) else _least(term.args[0]) // term.args[1]
    if term.op in ("min", "max"):
        return (min if term.op == "min" else max)(map(_least, term.args))
    if term.op == "polynomial":
        parts = [(factor, [_least(atom) for atom in atoms]) for atoms, factor in term.args]
        if all(not least or (factor > 0 and min(least) >= 0) for factor, least in parts):
            return float(sum(factor * math.prod(least) for factor, least in parts))
    return -math.inf


def _floor_divide(a: Term, b: Term) -> Term:
    if float in (kind_of(a), kind_of(b)):
        raise TypeError("rfpad cannot follow // or % on a fraction that depends on a length")
    if varies(b):
        quotient = _exact_quotient(a, b)
        return SizeExpression("floordiv", (a, b), int) if quotient is None else quotient
    if b < 0:
        return -a // -b
    terms = _polynomial(a)
    whole = {atoms: k // b for atoms, k in terms.items() if not atoms or k % b == 0}
    rest = {atoms: k - b * whole.get(atoms, 0) for atoms, k in terms.items()}
    offset = rest.pop((), 0)
    common = math.gcd(b, *rest.values())
    inner, offset, b = (
        _formula({m: k // common for m, k in rest.items()}),
        offset // common,
        b // common,
    )
    if not varies(inner):
        return _formula(whole)
    if inner.op == "floordiv" and not varies(inner.args[1]):
        top, bottom = inner.args
        return _formula(whole) + (top + offset * bottom) // (b * bottom)
    return _formula(whole) + SizeExpression("floordiv", (inner + offset, b), int)


def _exact_quotient(a: Term, b: Term) -> Term | None:
    """`a / b` by long division, or None if that leaves a remainder."""

    def leading(term: Term) -> tuple[Monomial, int]:
        return max(_polynomial(term).items(), key=lambda item: (len(item[0]), [*map(str, item[0])]))

    quotient: Term = 0
    divisor, factor = leading(b)
    while a != 0:
        atoms, k = leading(a)
        if k % factor or Counter(divisor) - Counter(atoms):
            return None
        step = _formula({tuple((Counter(atoms) - Counter(divisor)).elements()): k // factor})
        quotient, a = quotient + step, a - step * b
    return quotient


def _polynomial(term: Term) -> Polynomial:
    if not varies(term):
        return {(): int(term)}
    return dict(term.args) if term.op == "polynomial" else {(term,): 1}


def _formula(polynomial: Polynomial) -> Term:
    terms = [(atoms, factor) for atoms, factor in polynomial.items() if factor]
    terms.sort(key=lambda item: (-len(item[0]), item[1] < 0, str(item[0])))
    if not terms or not terms[0][0]:
        return terms[0][1] if terms else 0
    if len(terms) == 1 and len(terms[0][0]) == 1 and terms[0][1] == 1:
        return terms[0][0][0]
    texts = [
        " * ".join([str(k)] * (k != 1 or not atoms) + [_bracketed(atom) for atom in atoms])
        for atoms, k in terms
    ]
    return SizeExpression("polynomial", tuple(terms), int, " + ".join(texts).replace("+ -", "- "))


def _bracketed(term: Term) -> str:
    is_compound = varies(term) and (term.op in _INFIX or term.op in ("polynomial", "not"))
    return f"({term})" if is_compound else str(term)
