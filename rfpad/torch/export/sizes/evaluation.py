"""Computes formulas: on sample lengths, on each row's lengths, and on the padded sizes."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rfpad.torch.export.sizes.formulas import SizeExpression, Term

Operations = Mapping[str, Callable[..., Any]]

_SHARED: dict[str, Callable[..., Any]] = {
    "floordiv": operator.floordiv,
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "eq": operator.eq,
    "ge": operator.ge,
    "and": operator.and_,
}

ON_ARRAYS: Operations = _SHARED | {
    "not": np.logical_not,
    "min": np.minimum,
    "max": np.maximum,
    "float": lambda a: a.astype(np.float64),
    "sqrt": np.sqrt,
    "floor": lambda a: np.floor(a).astype(np.int64),
    "ceil": lambda a: np.ceil(a).astype(np.int64),
    "trunc": lambda a: np.trunc(a).astype(np.int64),
    "round": lambda a: np.round(a).astype(np.int64),
}

ON_TENSORS: Operations = _SHARED | {
    "not": operator.invert,
    "min": lambda a, b: a.clamp(max=b),
    "max": lambda a, b: a.clamp(min=b),
    # A Python number over a tensor is a product with the reciprocal, which rounds twice.
    "div": lambda a, b: (b.new_full((), a) if isinstance(a, float) else a) / b,
    "float": lambda a: a.double(),
    "sqrt": lambda a: a.sqrt(),
    "floor": lambda a: a.floor().long(),
    "ceil": lambda a: a.ceil().long(),
    "trunc": lambda a: a.long(),
    "round": lambda a: a.round().long(),
}


def on_numbers(call: Callable[..., Any]) -> Operations:
    """The operations on sizes in a graph, where `call` adds a function call to that graph."""
    functions = {"not": torch.sym_not, "min": torch.sym_min, "max": torch.sym_max}
    functions |= {"float": torch.sym_float, "sqrt": torch.sym_sqrt, "round": round}
    functions |= {"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc}
    return _SHARED | {
        name: functools.partial(call, function) for name, function in functions.items()
    }


class Evaluator:
    """Gives the values of formulas for some lengths, and computes each formula once."""

    def __init__(self, lengths: Sequence[Any], operations: Operations) -> None:
        self._lengths, self._operations = lengths, operations
        self.known: dict[SizeExpression, Any] = {}

    def __call__(self, term: Term) -> Any:
        if not isinstance(term, SizeExpression):
            return term
        if term not in self.known:
            self.known[term] = self._compute(term)
        return self.known[term]

    def _compute(self, formula: SizeExpression) -> Any:
        if formula.op == "length":
            return self._lengths[formula.args[0]]
        if formula.op != "polynomial":
            return self._operations[formula.op](*map(self, formula.args))
        products = (
            functools.reduce(operator.mul, [*map(self, atoms)] + [k] * (k != 1 or not atoms))
            for atoms, k in formula.args
        )
        return functools.reduce(operator.add, products)
