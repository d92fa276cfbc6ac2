"""Finds out from the model's use of an argument whether it has a row for each sequence.

Its shape cannot tell: a mean for three channels looks like a gain for three rows. So the model is
tried on a batch of another size, in which a wrong reading fails or gives other results.
"""

import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.boundary.flow import reaches_result
from rfpad.torch.ragged.boundary.samples import Sampler
from rfpad.torch.ragged.boundary.splitting import Reading, Splitter
from rfpad.torch.ragged.dispatch.draws import is_draw
from rfpad.torch.ragged.dispatch.loop import memory_of
from rfpad.torch.ragged.dispatch.registry import name_of
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.fallback.trials import findings_about, is_close
from rfpad.torch.ragged.values.shapes import has_values

Axis = int | None
"""The axis of an argument that holds the batch. `None` if all sequences share the argument."""

_MOST_TRIALS = 32


def choose_batch_axes(splitter: Splitter, sampler: Sampler) -> None:
    if all(len(axes) == 1 for axes in splitter.batch_axes):
        return
    key = "batch axes", splitter.outline(), *map(tuple, splitter.batch_axes)
    findings = findings_about(sampler.model)
    if (found := findings.get(key)) is None:
        search = _Search(splitter, sampler)
        with warnings.catch_warnings(action="ignore"):  # most of its readings are wrong
            found = search.run()
        if search.is_conclusive:
            findings[key] = found
    splitter.use_batch_axes(found)


class _Search:
    """Finds a reading of all arguments with which the model runs, and tries its rivals in turn.

    The trials have a number of rows that no axis of an argument has, so that a wrong reading shows.
    """

    def __init__(self, splitter: Splitter, sampler: Sampler) -> None:
        self._splitter, self._sampler = splitter, sampler
        self._leaves, self._count = splitter.arguments.leaves, splitter.count
        taken = {size for leaf in self._leaves for size in getattr(leaf.value, "shape", ())}
        self._copies = next((n for n in (2, 3, 5, 7) if n not in taken), 2 + (self._count == 2))
        self._longest = splitter.longest
        self.is_conclusive = True
        """Whether the answer also holds for other values in these arguments."""

    def run(self) -> list[Axis]:
        options, uses = self._splitter.batch_axes, _Uses()
        if (found := self._first_that_runs(uses)) is None:
            self._copies = 1  # the model may only take a batch of one
            found = self._first_that_runs(uses)
        if found is None:
            return [choices[0] for choices in options]  # the call itself will show what is wrong
        axes, outcome = found
        for leaf, choices in enumerate(options):
            for rival in [axis for axis in choices if axis != axes[leaf]]:
                if uses.has_ignored(leaf):
                    self.is_conclusive &= not uses.is_random
                elif self._prefers(leaf, rival, axes, outcome):
                    axes[leaf] = rival
                    outcome = self._try(axes, [self._longest] * self._copies)
        return axes

    def _first_that_runs(self, uses: "_Uses") -> tuple[list[Axis], Any] | None:
        options = self._splitter.batch_axes
        ranks = itertools.islice(itertools.product(*(range(len(o)) for o in options)), 1 << 12)
        for rank in sorted(ranks, key=sum)[:_MOST_TRIALS]:
            axes = [choices[place] for choices, place in zip(options, rank, strict=True)]
            if (outcome := self._try(axes, [self._longest] * self._copies, uses=uses)) is not None:
                return axes, outcome
        return None

    def _try(
        self,
        axes: Sequence[Axis],
        rows: list[int],
        *,
        swapped: int | None = None,
        uses: "_Uses | None" = None,
    ) -> Any:
        """Run the stock model on these rows, at their padded size."""
        values = self._splitter.values_of(rows, list(map(Reading, axes)), is_finite=True)
        if swapped is not None:
            values[swapped] = self._splitter.values_of(rows[::-1], list(map(Reading, axes)))[
                swapped
            ]
        if uses is not None:
            uses.watch(values)
        call = self._splitter.arguments.replaced(values)
        return self._sampler.outcome(call, is_stock=True, observe=uses)

    def _prefers(self, leaf: int, rival: Axis, axes: list[Axis], outcome: Any) -> bool:
        """Whether the model's use of a leaf calls for the rival reading."""
        rivals = [*axes[:leaf], rival, *axes[leaf + 1 :]]
        if (other := self._try(rivals, [self._longest] * self._copies)) is None:
            return False
        own, (name, value, _) = axes[leaf], self._leaves[leaf]
        split = rival if own is None else own
        assert split is not None
        row = _other_row(value, split, self._longest)
        self.is_conclusive &= row is not None
        # The model runs with both readings. If it gives the same, either will do.
        if agrees(outcome, other) and (row is None or self._is_idle(leaf, axes, rivals, row)):
            return rival is None and not isinstance(value, Tensor)  # that saves a loop
        if None not in (own, rival):  # The batch is on one of two axes.
            is_own, is_rival = (self._goes_by_row(leaf, a, row) for a in (axes, rivals))
            is_declared = self._splitter.arguments.is_per_row(self._leaves[leaf])
            if is_own == is_rival and row is not None and not is_declared:
                raise _doubt(name, value)
            return is_rival and not is_own
        # One reading splits the leaf by row, and the other shares it.
        by_row, by_row_outcome = (rivals, other) if own is None else (axes, outcome)
        shared_outcome = outcome if own is None else other
        if self._copies == 1:
            pairs = zip(_shapes(by_row_outcome), _shapes(shared_outcome), strict=False)
            if any((one[:1], whole[:1]) == ((1,), (self._count,)) for one, whole in pairs):
                return rival is not None  # shared, it would only broadcast the one sequence
        elif self._has_own_axis(by_row, by_row_outcome, shared_outcome):
            return rival is None
        is_cut_short = row is None and _shapes(outcome) != _shapes(other)
        if is_cut_short or self._goes_by_row(leaf, by_row, row):
            return rival is not None
        if split == 0 and type(value) is not tuple:
            raise _doubt(name, value)
        return rival is None

    def _is_idle(self, leaf: int, axes: list[Axis], rivals: list[Axis], row: int) -> bool:
        """Whether a leaf has no effect. Behind a gate that is still zero, it only seems so."""
        rows = [row] * self._copies
        if not agrees(self._try(axes, rows), self._try(rivals, rows)):
            return False
        values = self._splitter.values_of(rows, list(map(Reading, axes)), is_finite=True)
        if not isinstance(values[leaf], Tensor):
            return True
        call = self._sampler.bound(self._splitter.arguments.replaced(values))
        trace = functools.partial(reaches_result, values[leaf], call)
        return not self._sampler.outcome_of(trace, is_stock=True)

    def _has_own_axis(self, axes: Sequence[Axis], by_row: Any, shared: Any) -> bool:
        """Whether a result has one axis for the rows and another for the argument's items."""
        splits, wholes = _shapes(by_row), _shapes(shared)
        # If the model fails on one row, any axis of the trial's batch size may hold the rows.
        alone = _shapes(self._try(axes, [self._longest])) or [
            tuple(1 if size == self._copies else size for size in split) for split in splits
        ]
        for shapes in zip(alone, splits, wholes, strict=False):
            sizes = list(zip(*shapes, strict=False))
            has_rows = any(one < split == whole for one, split, whole in sizes)
            if has_rows and any(size[1:] == (self._copies, self._count) for size in sizes):
                return True
            # Both may be merged into one axis, as by `kron` or `flatten`.
            for one, split, whole in sizes:
                rows = one * self._copies
                if one and (split, whole) == (rows * self._copies, rows * self._count):
                    return True
        return False

    def _goes_by_row(self, leaf: int, axes: Sequence[Axis], other_row: int | None) -> bool:
        """Whether an item of the argument goes with its row: it does not matter which is first."""
        if other_row is None:
            return False
        rows = [self._longest, other_row]
        outcome, reverse = self._try(axes, rows), self._try(axes, rows[::-1])
        if outcome is None or not agrees(outcome, reverse, in_any_order=True):
            return False
        swapped = self._try(axes, rows, swapped=leaf)
        if swapped is None or not agrees(_floats(outcome), _floats(swapped)):
            return True
        # The index of the nearest item moves with the items too, but is not that of a row alone.
        apart = [self._try(axes, [row, row]) for row in rows]
        is_own = agrees(_integers([outcome, outcome]), _integers(apart), in_any_order=True)
        return is_own and not agrees(outcome, swapped)


class _Uses:
    """Watches what a trial does with the arguments."""

    def __init__(self) -> None:
        self._memories: list[int | None] = []
        self._used: set[int] = set()
        self.is_random = False

    def watch(self, values: Sequence[Any]) -> None:
        self._used.clear()
        self._memories = [memory_of(v) if isinstance(v, Tensor) else None for v in values]

    def __call__(self, func: Any, args: Any, tensors: list[Tensor]) -> None:
        self._used.update(map(memory_of, tensors))
        self.is_random |= is_draw(func) or (not tensors and not args)

    def has_ignored(self, leaf: int) -> bool:
        return self._memories[leaf] is not None and self._memories[leaf] not in self._used


def choose_relative_lengths(splitter: Splitter, sampler: Sampler) -> None:
    """A vector near `n / size` holds relative lengths if the model turns it into cells."""
    for leaf, is_exact in splitter.near_shares().items():
        key = "relative lengths", splitter.outline(), leaf, is_exact
        findings = findings_about(sampler.model)
        if key not in findings:
            findings[key] = _holds_shares(splitter, sampler, leaf, is_exact=is_exact)
        if findings[key]:
            splitter.relative.add(leaf)


def _holds_shares(splitter: Splitter, sampler: Sampler, leaf: int, *, is_exact: bool) -> bool:
    """Whether the model multiplies the vector by a size. Raise if it uses it in another way."""
    rows = [int(pick(splitter.ragged.lengths[:, 0])) for pick in (np.argmax, np.argmin)]
    readings = [Reading(reading.batch_axis) for reading in splitter.chosen]
    values = splitter.values_of(rows, readings, is_finite=True)
    derived, sizes, evidence = [values[leaf]], set(splitter.sizes), []

    def observe(func: Any, args: Any, tensors: list[Tensor]) -> None:
        sizes.update(size for tensor in tensors for size in tensor.shape if size > 2)
        own = [isinstance(arg, Tensor) and _has_same_cells(arg, derived[0]) for arg in args[:2]]
        if any(own):
            numbers = [arg for arg in args[:2] if type(arg) in (int, float)]
            name = name_of(func)
            is_length = "mul" in name and any(number in sizes for number in numbers)
            evidence.append(is_length or (is_exact and "div" in name and own[-1]))

    outcome = sampler.outcome(splitter.arguments.replaced(values), is_stock=True, observe=observe)
    if any(evidence) or outcome is None:
        return True
    values = splitter.values_of(rows, readings, is_finite=True)
    values[leaf] = torch.ones_like(values[leaf])
    if agrees(outcome, sampler.outcome(splitter.arguments.replaced(values), is_stock=True)):
        return is_exact
    name = splitter.arguments.leaves[leaf].name
    raise LengthsError(
        f"{name} is close to each sequence's share of the padded size, so it may hold relative "
        f"lengths. If it does, pass torch.ones_like({name}), since each sequence fills its own "
        f'batch. If it does not, pass per_row=("{name}",) to rfpad.'
    )


def _has_same_cells(tensor: Tensor, vector: Tensor) -> bool:
    """Whether it is the vector or an item of it, in any shape and on any device."""
    if tensor.numel() != len(vector):
        return memory_of(tensor) == memory_of(vector)
    return tensor.is_floating_point() and is_close(tensor.flatten().to(vector), vector)


def _other_row(value: Any, axis: int, row: int) -> int | None:
    """The last row of an argument that differs from this one."""
    if isinstance(value, Tensor | np.ndarray):
        value = list(value.swapaxes(0, axis))
    rows = reversed(range(len(value)))
    return next((other for other in rows if not agrees(value[other], value[row])), None)


def _shapes(outcome: Any) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in trees.tensors_in(outcome)]


def _floats(outcome: Any) -> list[Tensor]:
    return [tensor for tensor in trees.tensors_in(outcome) if tensor.is_floating_point()]


def _integers(outcome: Any) -> list[Tensor]:
    return [y for y in trees.tensors_in(outcome) if not (y.is_floating_point() or y.is_complex())]


def agrees(one: Any, other: Any, *, in_any_order: bool = False) -> bool:
    """Whether two outcomes of trials are the same, up to rounding."""
    first, second = ([*map(_comparable, trees.leaves_in(outcome))] for outcome in (one, other))
    if in_any_order:
        first, second = _in_order(first), _in_order(second)
    return len(first) == len(second) and all(
        is_close(a, b) if isinstance(a, Tensor) else a == b
        for a, b in zip(first, second, strict=True)
    )


def _comparable(part: Any) -> Any:
    if isinstance(part, np.ndarray):
        return torch.from_numpy(part.copy()) if part.dtype.kind in "biuf" else repr(part.tolist())
    if isinstance(part, float):
        return torch.tensor(part)
    return part if isinstance(part, Tensor | int | str | None) else repr(part)


def _in_order(leaves: list[Any]) -> list[Any]:
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and has_values(leaf)]
    cells = [(t.abs() if t.is_complex() else t).flatten().cpu().float() for t in tensors]
    others = sorted(repr(leaf) for leaf in leaves if not isinstance(leaf, Tensor))
    return [torch.cat([torch.zeros(0), *cells]).sort().values, *others]


def _doubt(name: str, value: Any) -> LengthsError:
    what = f"has the shape {list(value.shape)}" if hasattr(value, "shape") else "is a list"
    return LengthsError(
        f"{name} {what}, with as many items as there are sequences, and the model's result may "
        f'depend on how rfpad reads it. If all sequences share it, pass shared=("{name}",) to '
        f'rfpad. If it has an item for each, pass per_row=("{name}",).'
    )
