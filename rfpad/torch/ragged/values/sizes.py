"""Numbers that differ between sequences, such as `x.shape[-1]`.

A `Size` is not an `int`, so Python cannot use its value without asking for it. Arithmetic gives
another `Size`. Any other use gets the answer that all sequences give alone. If they disagree, the
module runs once for each answer.
"""

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.values.batch import SequenceBatch, is_followed, row_of
from rfpad_torch import internals

Numbers = tuple[Any, ...]

DIFFERENT_SIZES = "its Python code uses a size that differs between the sequences"
DIFFERENT_DATA = "its Python code uses a value from the data that differs between the sequences"


class Size:
    """One number for each sequence."""

    batch: SequenceBatch
    values: Numbers
    """What each sequence gets alone."""
    padded: Any
    """What a sequence that fills the padded batch would get. `None` if it comes from data."""
    together: Numbers | None
    """`values` and then `padded`, with the real batch size in place of 1. A loss divides by these.
    `None` if the number does not depend on the batch size."""
    is_ragged: bool
    """Whether it follows from a length or from data, even if all sequences happen to agree."""
    fraction: float | None = None
    """For a number such as `1 / x.numel()`, the same arithmetic on the values in a loss."""

    __array_priority__ = 100

    @property
    def is_uniform(self) -> bool:
        return self.values.count(self.values[0]) == len(self.values)

    @property
    def combined(self) -> Any:
        """Its value in a loss. For `batch * time`, that is the number of real cells."""
        if self.fraction is not None:
            return self.fraction
        values = self.values if self.together is None else self.together[:-1]
        if values.count(values[0]) == len(values) or math.isnan(sum(values)):
            return values[0] if values[0] == values[-1] else math.nan
        whole, rest = divmod(sum(values), len(values))
        return whole if isinstance(whole, int) and not rest else sum(values) / len(values)

    def plain(self) -> Any:
        """The number for a sequence that runs alone, or for the padded batch after the call."""
        if (row := row_of(self.batch)) is not None:
            return self.values[row]
        if self.padded is None:
            return self.combined
        return self.padded if self.together is None else self.together[-1]

    def answer(self, question: Callable[[Any], Any]) -> Any:
        """The answer that all sequences give."""
        if not is_followed(self.batch):
            return question(self.plain())
        is_combined = self.padded is None and self.together is not None
        if is_combined and self.batch.answers_for_batch and not math.isnan(self.combined):
            self.batch.answered_for_batch()
            return question(self.combined)
        if self.is_ragged:
            self.batch.on_question()
        first, *others = map(question, self.values)
        if any(other != first for other in others):
            reason = DIFFERENT_DATA if self.padded is None else DIFFERENT_SIZES
            self.batch.diverge(reason, answers=(first, *others))
        if self.is_ragged and self.padded not in (None, *self.values):
            self.batch.has_answered_unpadded |= _or_else(None, question, self.padded) != first
        if self.together is not None and _or_else(None, question, self.combined) != first:
            self.batch.size_was_read = True
        return first

    @property
    def node(self) -> "_Node":
        return _Node(self)

    @property
    def __torch_function__(self) -> Callable[..., Any]:
        # Without this, torch takes a symbolic scalar for a placeholder value. With it, torch
        # rejects `zeros(size, 2)`. So it exists only where no mode would see the call.
        if is_followed(self.batch) and internals.has_function_mode():
            raise AttributeError("__torch_function__")
        return _call_with_numbers

    def __bool__(self) -> bool:
        return bool(self.answer(bool))

    def __int__(self) -> int:
        return int(self.answer(int))

    def __float__(self) -> float:
        return float(self.answer(float))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.answer(_itself), dtype)

    def __hash__(self) -> int:
        if is_followed(self.batch):
            if self.padded is None and not self.is_uniform:
                self.answer(hash)  # code that handles the error below would miss its key
            # A cache would keep this call's tensors. einops handles this error, as for SymInt.
            raise TypeError("a size that stands for several sequences cannot be hashed")
        return hash(self.plain())

    def __format__(self, spec: str) -> str:
        return str(self.answer(lambda value: format(value, spec)))

    def __repr__(self) -> str:
        return format(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        value = self.answer(_itself)
        return type(value), (value,)

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self if is_followed(self.batch) else self.plain()

    __copy__ = __deepcopy__

    def __divmod__(self, other: Any) -> Any:
        return derive(operator.floordiv, self, other), derive(operator.mod, self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return derive(operator.floordiv, other, self), derive(operator.mod, other, self)

    def __round__(self, digits: int | None = None) -> Any:
        return derive(lambda value: round(value, digits), self)


class _WholeSize(Size, torch.SymInt):
    """torch accepts a `SymInt` wherever it accepts an `int`, and keeps it in a `torch.Size`."""

    __class__ = property(lambda self: int)  # for isinstance

    def __index__(self) -> int:
        return int(self.answer(operator.index))


class _FractionalSize(Size, torch.SymFloat):
    __class__ = property(lambda self: float)


SIZE_TYPES = (_WholeSize, _FractionalSize)


class _Node:
    """What torch's C++ code asks for the value of a `SymInt` that no mode has replaced."""

    def __init__(self, size: Size) -> None:
        self._size = size

    def is_int(self) -> bool:
        return isinstance(self._size.values[0], int)

    def is_float(self) -> bool:
        return not self.is_int()

    def _value(self, *place: Any) -> Any:
        return self._size.answer(_itself)

    maybe_as_int = guard_int = guard_float = int_ = _value


def _itself(value: Any) -> Any:
    return value


def _call_with_numbers(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    args, kwargs = trees.map_arguments(
        lambda value: value.answer(_itself) if type(value) in SIZE_TYPES else value,
        (args, kwargs or {}),
    )
    return func(*args, **kwargs)


def make_size(
    batch: SequenceBatch,
    values: Sequence[Any],
    padded: Any = None,
    together: Numbers | None = None,
    *,
    is_ragged: bool = True,
) -> Any:
    kinds = set(map(type, values))
    if kinds not in ({int}, {float}):
        batch.diverge("it computes a number whose type differs between the sequences")
    size: Size = object.__new__(_WholeSize if kinds == {int} else _FractionalSize)
    size.batch, size.values, size.padded = batch, tuple(values), padded
    size.together, size.is_ragged = together, is_ragged
    return size


def batch_size(batch: SequenceBatch, size: int = 1) -> Any:
    """The size of an axis that holds the batch: 1 for each sequence, if it holds nothing else."""
    together = (size * batch.whole.count,) * (batch.count + 1)
    return make_size(batch, (size,) * batch.count, size, together, is_ragged=False)


def derive(op: Callable[..., Any], *operands: Any) -> Any:
    """Apply an op to each sequence's numbers."""
    operands = tuple(
        operand.plain()
        if type(operand) in SIZE_TYPES and not is_followed(operand.batch)
        else operand
        for operand in operands
    )
    sizes: list[Size] = [operand for operand in operands if type(operand) in SIZE_TYPES]
    if not sizes:
        return op(*operands)
    batch = sizes[0].batch
    if sizes[-1].batch is not batch:
        raise LengthsError("sizes of two calls that are running at once were combined.")

    def columns(pick: Callable[[Size], Numbers]) -> list[Numbers]:
        rest = batch.count + 1
        return [
            pick(operand) if type(operand) in SIZE_TYPES else (operand,) * rest
            for operand in operands
        ]

    values = tuple(map(op, *columns(lambda size: size.values)))
    padded = together = None
    if all(size.padded is not None for size in sizes):
        padded = _or_else(
            max(values), op, *(column[0] for column in columns(lambda s: (s.padded,)))
        )
    if any(size.together is not None for size in sizes):
        rows = zip(*columns(lambda s: s.together or (*s.values, s.padded)), strict=True)
        together = tuple(_or_else(math.nan, op, *row) for row in rows)
    is_ragged = any(size.is_ragged for size in sizes)
    result = make_size(batch, values, padded, together, is_ragged=is_ragged)
    if type(values[0]) is float:
        in_loss = [
            operand.combined if type(operand) in SIZE_TYPES else operand for operand in operands
        ]
        result.fraction = _or_else(math.nan, op, *in_loss)
    return result


def _or_else(default: Any, op: Callable[..., Any], *operands: Any) -> Any:
    """Only the sequences themselves may make the model fail."""
    try:
        return op(*operands)
    except (ArithmeticError, TypeError, ValueError):
        return default


def _number(value: Any) -> Any:
    """A Python number or a `Size`, or `None` for anything else."""
    if type(value) in (int, float, *SIZE_TYPES):
        return value
    if isinstance(value, numbers.Integral | np.bool_):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def _binary(op: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def method(self: Size, other: Any) -> Any:
        number = _number(other)
        if number is None:
            return NotImplemented
        return derive(op, number, self) if reflected else derive(op, self, number)

    return method


def _comparison(op: Callable[[Any, Any], bool]) -> Any:
    def method(self: Size, other: Any) -> Any:
        number = _number(other)
        if number is None:
            return NotImplemented
        if _asks_for_several_rows(self, op, number):
            return op(self.batch.whole.count, number)
        return bool(derive(lambda a, b: int(op(a, b)), self, number))

    return method


def _asks_for_several_rows(size: Size, op: Callable[[Any, Any], bool], number: Any) -> bool:
    """In training, `x.size(0) > 1` guards a batch norm, which gets the whole batch."""
    batch = size.batch
    if size.is_ragged or size.together is None or type(number) is not int:
        return False
    is_batch_size = size.values[0] == 1 and size.together[0] == batch.whole.count
    is_that_question = op(1, number) != op(2, number) == op(batch.whole.count + 2, number)
    return is_batch_size and is_that_question and is_followed(batch) and batch.is_training()


def _unary(op: Callable[[Any], Any]) -> Any:
    return lambda self: derive(op, self)


def _add_operators() -> None:
    arithmetic = "add sub mul truediv floordiv mod pow lshift rshift and or xor"
    for name in arithmetic.split():
        op = getattr(operator, f"__{name}__")
        setattr(Size, f"__{name}__", _binary(op))
        setattr(Size, f"__r{name}__", _binary(op, reflected=True))
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        setattr(Size, f"__{name}__", _comparison(getattr(operator, name)))
    for name in ("neg", "pos", "abs", "invert"):
        setattr(Size, f"__{name}__", _unary(getattr(operator, name)))
    for name in ("ceil", "floor", "trunc"):
        setattr(Size, f"__{name}__", _unary(getattr(math, name)))
    for name, op in (("max", max), ("min", min)):
        setattr(Size, f"__sym_{name}__", _binary(op))
    for name, op in (("int", int), ("float", float), ("sqrt", math.sqrt)):
        setattr(Size, f"__sym_{name}__", _unary(op))


_add_operators()
