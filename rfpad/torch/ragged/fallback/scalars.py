"""The value over the whole batch of a loss that a module has computed for each sequence alone.

Each run records the formula of its scalars. A trial on two copies of a sequence shows which parts
of the formula grow with the batch. The formula is then followed like any other code.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import draws, loop, writes
from rfpad.torch.ragged.dispatch.combining import CannotCombineError
from rfpad.torch.ragged.dispatch.op import follow
from rfpad.torch.ragged.dispatch.registry import spellings
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.journal import TensorMap
from rfpad.torch.ragged.values.shapes import STACKED, BatchAxis
from rfpad.torch.ragged.values.sizes import make_size
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad_torch import internals

_SUMS = set(spellings(torch.add, Tensor.__add__, Tensor.__radd__))
_DEEPEST = 24
"""A formula keeps its operands alive, so a longer chain of ops starts a new one."""
_LARGEST = 1024
"""A result with more cells is no loss and no score."""


class Formula(NamedTuple):
    """The call that gave a tensor."""

    func: Any
    arguments: Any
    depth: int
    has_operands: bool


class Term:
    """A tensor, with its formula if one is known. A layer's output has none."""

    def __init__(self, value: Tensor, formula: Formula | None) -> None:
        self.value, self.formula = value, formula
        self.is_overwritten = False

    @property
    def is_computed(self) -> bool:
        """Whether it has a formula with other tensors in it."""
        return self.formula is not None and self.formula.has_operands


class Formulas:
    def __init__(self) -> None:
        self._known: TensorMap[Formula] = TensorMap()

    def of(self, value: Any) -> Any:
        return Term(value, self._known.get(value)) if isinstance(value, Tensor) else value

    def record(
        self, result: Any, func: Any, call: Any, tensors: list[Any], targets: list[Tensor]
    ) -> None:
        formula, known = None, self._known
        is_layer = any(isinstance(operand, nn.Parameter) and operand.dim() for operand in tensors)
        if isinstance(result, Tensor | tuple) and not is_layer and not (targets and call[1]):
            depth = 1 + max(
                [getattr(known.get(operand), "depth", 0) for operand in tensors], default=0
            )
            if depth <= _DEEPEST and (not targets or result in known):
                arguments = trees.map_arguments(self.of, call)
                formula = Formula(
                    writes.out_of_place(func) if targets else func, arguments, depth, bool(tensors)
                )
                if targets:
                    arguments[0][0].is_overwritten = True
        for target in targets:
            known.pop(target)
            known.pop(internals.base_of(target))
        if formula is None:
            return
        for place, made in enumerate(result) if isinstance(result, tuple) else [(None, result)]:
            if isinstance(made, Tensor) and (targets or not any(made is t for t in tensors)):
                if targets:
                    formula.arguments[0][0].value = made.detach()  # or it would keep itself alive
                known[made] = (
                    formula if place is None else formula._replace(func=_Item(func, place))
                )

    def keep_small_ones(self) -> None:
        for tensor in self._known.tensors():
            if tensor.numel() > _LARGEST:
                self._known.pop(tensor)


class _Item(NamedTuple):
    """One of the results of a function."""

    func: Any
    place: int


class Rebuilder:
    """Makes one followed value from the formulas of all sequences."""

    def __init__(self, batch: SequenceBatch, rows: Sequence[int], tried: int) -> None:
        self._batch, self._rows, self._tried = batch, rows, rows.index(tried)
        self._done: dict[tuple[int, int], Any] = {}

    def rebuild(self, own: Sequence[Any], doubled: Any) -> Any:
        """`own` has a value for each sequence, and `doubled` is that of the trial."""
        first, every = own[self._tried], (*own, doubled)
        if all(isinstance(term, Term) for term in every):
            key = id(doubled.value), id(doubled.formula)
            if key not in self._done:
                self._done[key] = self._tensor(own, doubled)
            return self._done[key]
        if any(type(term) is not type(first) for term in every):
            raise CannotCombineError("rfpad cannot tell how it combines the sequences")
        if isinstance(first, slice):
            parts = [[term.start, term.stop, term.step] for term in every]
            return slice(*self.rebuild(parts[:-1], parts[-1]))
        if not isinstance(first, list | tuple | dict):
            return self._number(own, doubled)
        if any(len(term) != len(first) for term in every):
            raise CannotCombineError("it is computed in a Python loop over the batch")
        if isinstance(first, dict):
            return {key: self.rebuild([e.get(key) for e in own], doubled.get(key)) for key in first}
        return type(first)(
            self.rebuild(column[:-1], column[-1]) for column in zip(*every, strict=True)
        )

    def _number(self, own: Sequence[Any], doubled: Any) -> Any:
        first, count = own[self._tried], self._batch.count
        is_uniform = all(number == first for number in own)
        if is_uniform and doubled == first:
            return first
        if isinstance(first, int | float) and first and (is_uniform or not any(n % 1 for n in own)):
            factor = {1.0: 1, 2.0: count, 0.5: is_uniform / count}.get(doubled / first)
            if factor:
                by_row = dict(zip(self._rows, own, strict=True))
                values = [by_row.get(row, 0 * first) for row in range(count)]
                scaled = None if factor == 1 else tuple(n * factor for n in (*values, max(values)))
                return make_size(self._batch, values, max(values), scaled, is_ragged=not is_uniform)
        raise CannotCombineError("it uses a Python number that differs between the sequences")

    def _tensor(self, own: Sequence[Term], doubled: Term) -> Any:
        """Follow the formula as far back as all runs share it. Before that, rows are rows."""
        values, twice = [term.value for term in own], doubled.value
        funcs = [term.formula and term.formula.func for term in (*own, doubled)]
        if funcs[0] is not None and funcs.count(funcs[0]) == len(funcs):
            if (
                not twice.dim()
                and len(_summands(doubled)) == 2 * len(_summands(own[self._tried])) > 0
            ):
                return self._joined(values, STACKED).sum()
            with contextlib.suppress(CannotCombineError):
                return self._called(own, doubled)
        first = values[self._tried]
        grown = loop.grown_axes(first.shape, twice.shape)
        if len(grown) == 1 and not doubled.is_overwritten:
            return self._joined(values, BatchAxis(grown[0]))
        is_constant = all(other is first or torch.equal(other, first) for other in (*values, twice))
        if (
            is_constant
            and not doubled.is_overwritten
            and not (doubled.is_computed and first.numel() == 1)
        ):
            return first
        if not grown and len({other.shape for other in values}) > 1 and twice.equal(first):
            return self._joined(values, None)  # made from the lengths, as positions are
        raise CannotCombineError("rfpad cannot tell how it combines the sequences")

    def _called(self, own: Sequence[Any], doubled: Any) -> Any:
        func = doubled.formula.func
        args, kwargs = self.rebuild([e.formula.arguments for e in own], doubled.formula.arguments)
        try:
            with draws.kept(draws.TORCH):
                result = follow(func.func if type(func) is _Item else func, *args, **kwargs)
        except Exception as error:
            raise CannotCombineError(str(error)) from error
        result = result[func.place] if type(func) is _Item else result
        rows = result.rows() if type(result) is Sequences else [result] * self._batch.count
        for row, term in zip(self._rows, own, strict=True):
            if not term.is_overwritten and not _is_close(rows[row].detach(), term.value.detach()):
                raise CannotCombineError("it is random, or an operand has changed since")
        return result

    def _joined(self, values: Sequence[Tensor], where: BatchAxis | None) -> Sequences:
        try:
            joined = loop.join_tensors(self._batch, dict(zip(self._rows, values, strict=True)), ())
        except trees.StructureError as error:
            raise CannotCombineError(str(error)) from None
        joined.batch_axis = where
        return joined


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    tolerance = 1e-2 if expected.itemsize < 4 else 1e-4
    return found.allclose(expected, tolerance, tolerance, equal_nan=True)


def _summands(term: Term) -> list[Any]:
    """The terms of a sum of scalars. A loop over the batch has twice as many for two copies."""
    found: list[Any] = []
    rest: list[Any] = [term]
    while rest:
        summand = rest.pop()
        formula = getattr(summand, "formula", None)
        if (
            formula
            and formula.func in _SUMS
            and not formula.arguments[1]
            and not summand.value.dim()
        ):
            rest += formula.arguments[0]
        elif (
            getattr(summand, "is_overwritten", False)
            or torch.as_tensor(getattr(summand, "value", summand)).any()
        ):
            found.append(summand)
    return found
