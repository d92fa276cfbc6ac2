"""The value over the whole batch of a loss that a module has computed for each sequence alone.

Each run records the formula of its scalars. A trial on two copies of a sequence shows which parts
of the formula grow with the batch. The formula is then followed like any other code.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.following import loop, writes
from rfpad.torch.ragged.following.combining import CannotCombineError
from rfpad.torch.ragged.following.op import follow
from rfpad.torch.ragged.following.registry import functions
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.journal import TensorMap
from rfpad.torch.ragged.values.shapes import STACKED, BatchAxis
from rfpad.torch.ragged.values.sizes import make_size
from rfpad.torch.ragged.values.tensor import Sequences

_SUMS = {func for _, func in functions("add T.__add__ T.__radd__")}
_LARGEST = 4
"""A score that compares the sequences has one cell alone, and four for two copies."""


class Formula:
    """The call that gave a small tensor. Its operands may be formulas too."""

    def __init__(self, value: Tensor, func: Any, arguments: Any) -> None:
        self.value, self.func, self.arguments = value, func, arguments


class Formulas:
    def __init__(self) -> None:
        self._known: TensorMap[Formula] = TensorMap()

    def of(self, value: Any) -> Any:
        return self._known.get(value) or value

    def record(self, result: Any, func: Any, args: Any, kwargs: Any, targets: list[Tensor]) -> None:
        formula = None
        if type(result) is Tensor and result.numel() <= _LARGEST:
            is_changed = bool(targets) and result in self._known and not kwargs
            if is_changed or not (targets or (args and result is args[0])):
                arguments = trees.map_arguments(self.of, (args, kwargs))
                func = writes.out_of_place(func) if is_changed else func
                formula = Formula(result.clone(), func, arguments)
        for each in targets:
            self._known.pop(each)
            self._known.pop(each if each._base is None else each._base)
        if formula is not None:
            self._known[result] = formula


class Rebuilder:
    """Makes one followed value from the formulas of all sequences."""

    def __init__(self, batch: SequenceBatch, rows: Sequence[int], tried: int) -> None:
        self._batch, self._rows, self._tried = batch, rows, rows.index(tried)
        self._done: dict[int, Any] = {}

    def rebuild(self, own: Sequence[Any], doubled: Any) -> Any:
        """`own` has a value for each sequence, and `doubled` is that of the trial."""
        first, every = own[self._tried], (*own, doubled)
        if all(isinstance(each, Formula | Tensor) for each in every):
            if id(doubled) not in self._done:
                self._done[id(doubled)] = self._tensor(own, doubled)
            return self._done[id(doubled)]
        if any(type(each) is not type(first) for each in every):
            raise CannotCombineError("rfpad cannot tell how it combines the sequences")
        if isinstance(first, slice):
            parts = [[each.start, each.stop, each.step] for each in every]
            return slice(*self.rebuild(parts[:-1], parts[-1]))
        if not isinstance(first, list | tuple | dict):
            return self._number(own, doubled)
        if any(len(each) != len(first) for each in every):
            raise CannotCombineError("it is computed in a Python loop over the batch")
        if isinstance(first, dict):
            return {key: self.rebuild([e.get(key) for e in own], doubled.get(key)) for key in first}
        return type(first)(self.rebuild(each[:-1], each[-1]) for each in zip(*every, strict=True))

    def _number(self, own: Sequence[Any], doubled: Any) -> Any:
        first, count = own[self._tried], self._batch.count
        is_uniform = all(each == first for each in own)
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

    def _tensor(self, own: Sequence[Any], doubled: Any) -> Any:
        values, twice = [_value(each) for each in own], _value(doubled)
        if all(isinstance(each, Formula) and each.func == own[0].func for each in (*own, doubled)):
            if len(_terms(doubled)) == 2 * len(_terms(own[self._tried])) > 0:
                return self._joined(values, STACKED).sum()
            with contextlib.suppress(CannotCombineError):
                return self._called(own, doubled)
        first = values[self._tried]
        grown = loop.grown_axes(first.shape, twice.shape)
        if len(grown) == 1:
            return self._joined(values, BatchAxis(grown[0]))
        if all(each is first or torch.equal(each, first) for each in (*values, twice)):
            return first
        raise CannotCombineError("rfpad cannot tell how it combines the sequences")

    def _called(self, own: Sequence[Formula], doubled: Formula) -> Any:
        args, kwargs = self.rebuild([each.arguments for each in own], doubled.arguments)
        result = follow(doubled.func, *args, **kwargs)
        rows = result.rows() if type(result) is Sequences else [result] * self._batch.count
        for row, each in zip(self._rows, own, strict=True):
            found, expected = rows[row].detach().double(), each.value.detach().double()
            tolerance = 1e-2 if each.value.itemsize < 4 else 1e-4
            if found.shape != expected.shape or not found.allclose(expected, tolerance, 1e-6, True):
                raise CannotCombineError("an operand has changed since it was computed")
        return result

    def _joined(self, values: Sequence[Tensor], where: BatchAxis) -> Sequences:
        try:
            joined = loop.join_tensors(self._batch, dict(zip(self._rows, values, strict=True)), ())
        except trees.StructureError as error:
            raise CannotCombineError(str(error)) from None
        joined.batch_axis = where
        return joined


def _value(value: Any) -> Any:
    return value.value if isinstance(value, Formula) else value


def _terms(value: Any) -> list[Any]:
    """The terms of a sum of scalars. A loop over the batch has twice as many for two copies."""
    terms, rest = [], [value]
    while rest:
        each = rest.pop()
        is_sum = isinstance(each, Formula) and each.func in _SUMS and not each.arguments[1]
        if is_sum and not each.value.dim():
            rest += each.arguments[0]
        elif torch.as_tensor(_value(each)).any():
            terms.append(each)
    return terms
