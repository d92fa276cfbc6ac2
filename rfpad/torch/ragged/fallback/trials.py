"""Runs that only tell rfpad something about a module, and leave no trace."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import draws, loop
from rfpad.torch.ragged.fallback.sequence_run import SequenceRun
from rfpad.torch.ragged.values.journal import SavedItems, SavedValues
from rfpad.torch.ragged.values.shapes import (
    cell_counts,
    has_values,
    ragged_axes,
    shape_alone,
    sizes_of,
)
from rfpad.torch.ragged.values.tensor import Sequences

KEPT = object()
"""Starts the path of a value that a module keeps in an attribute, and does not return."""

_Finding = TypeVar("_Finding")
_FINDINGS: weakref.WeakKeyDictionary[nn.Module, dict[Any, Any]] = weakref.WeakKeyDictionary()


def findings_about(module: nn.Module) -> dict[Any, Any]:
    """What earlier trials have shown, so that later calls need none."""
    if len(_FINDINGS.setdefault(module, {})) > 4096:
        _FINDINGS[module] = {}
    return _FINDINGS[module]


class TrialError(Exception):
    """The model has failed in a trial."""


def trial(
    run: SequenceRun,
    function: Callable[..., Any],
    *args: Any,
    generators: Sequence[draws.Generator] = (),
) -> Any:
    """The result of a run that leaves these random generators as they were: by default, all."""
    try:
        with torch.no_grad(), draws.kept(*generators):
            return run.call(function, *args)
    except Exception as error:
        raise TrialError from error


def is_close(one: Tensor, other: Any) -> bool:
    """Whether two results of trials differ by rounding at most."""
    if not isinstance(other, Tensor) or one.shape != other.shape:
        return False
    if not has_values(one) or not one.numel() or one.layout != torch.strided:
        return True
    one, other = one.detach(), other.detach().to(one)
    if not one.is_floating_point() and not one.is_complex():
        return one.equal(other)
    tolerance = {8: 1e-9, 4: 1e-4}.get(one.real.itemsize, 2e-2)
    typical = float(one.abs().float().nan_to_num(0, 0, 0).median())
    return one.allclose(other, tolerance, tolerance * typical, equal_nan=True)


class Trials:
    """Alone, the batch axis looks like any axis of size 1, and a ragged axis like any other.

    A trial on two copies of a sequence shows the first, and one at another length the second.
    """

    def __init__(
        self,
        module: nn.Module,
        runs: dict[int, SequenceRun],
        inputs: Sequence[Sequences],
        new_run: Callable[..., SequenceRun],
        call: tuple[Any, ...],
    ) -> None:
        self._new_run, self._call, self._findings = new_run, call, findings_about(module)
        self.is_filled = any(
            all(shape_alone(x.extents, row) == sizes_of(x.extents) for x in inputs) for row in runs
        )
        """Whether a sequence fills the padded batch."""
        batch = next(iter(runs.values())).batch
        layouts = [(x.batch_axis, *ragged_axes(x.extents)) for x in inputs]
        self._kind, count = (module.training, batch.purpose, *layouts), batch.count
        cells = np.sum([[0] * count, *(cell_counts(x.extents, count) for x in inputs)], 0)
        empty = loop.empty_rows(inputs, count)
        self.shortest = min(runs, key=lambda row: math.inf if row in empty else cells[row])
        self.longest = max(runs, key=lambda row: cells[row])
        self.ragged_rank = max((len(ragged_axes(x.extents)) for x in inputs), default=0)

    def _parts(self, run: SequenceRun) -> dict[trees.Path, Any]:
        """What a trial returns and keeps. It is empty if the trial fails."""
        found: dict[trees.Path, Any] = {}
        with contextlib.suppress(TrialError):
            found |= trees.walk(trial(run, *self._call))
            for key, saved in run.after.items():
                if isinstance(saved, SavedItems) and saved.has_changed():
                    found |= trees.walk(saved.items, (KEPT, key))
        return found

    @functools.cached_property
    def doubled(self) -> tuple[SequenceRun, dict[trees.Path, Any]]:
        run = self._new_run(self.shortest, copies=2)
        return run, self._parts(run)

    @functools.cached_property
    def _stretched(self) -> dict[trees.Path, Any]:
        runs = (self._new_run(self.longest, copies=1, stretch=factor) for factor in (2, 0.5))
        return next(filter(None, map(self._parts, runs)), {})

    def _remembered(self, question: tuple[Any, ...], find: Callable[[], _Finding]) -> _Finding:
        key = *question, self._kind
        if key not in self._findings:
            self._findings[key] = find()
        found: _Finding = self._findings[key]
        return found

    def grown_axes(self, path: trees.Path, own: Tensor) -> tuple[list[int] | None, bool]:
        """The axes that hold the batch, if the trial tells, and whether no value has changed."""

        def find() -> tuple[list[int] | None, bool]:
            doubled = self.doubled[1].get(path)
            if not isinstance(doubled, Tensor):
                return None, False
            is_unmoved = own.shape == doubled.shape and not own.is_meta and own.equal(doubled)
            return loop.grown_axes(own.shape, doubled.shape), is_unmoved

        return self._remembered(("grown", path, *(size == 1 for size in own.shape)), find)

    def stretched_axes(self, path: trees.Path, longest: Tensor) -> list[int]:
        """The axes whose size follows a length, although the sequences agree on it."""

        def find() -> list[int]:
            other = self._stretched.get(path)
            if not isinstance(other, Tensor) or other.dim() != longest.dim():
                return []
            return [axis for axis, size in enumerate(longest.shape) if size != other.shape[axis]]

        return self._remembered(("stretched", path, longest.dim()), find)

    def doubles(self, path: trees.Path, own: float) -> bool:
        """Whether a number counts something in the batch, as its size does."""
        return own != 0 and self._remembered(
            ("doubles", path), lambda: self.doubled[1].get(path) == 2 * own
        )

    def adds_per_row(self, name: str, buffer: Tensor, own: Tensor) -> bool:
        """Whether a buffer, which one sequence turns into `own`, grows twice as much for two."""

        def find() -> bool:
            saved = self.doubled[0].after.get(loop.memory_of(buffer))
            return isinstance(saved, SavedValues) and is_close(2 * own - buffer, saved.values)

        return self._remembered(("adds", name), find)

    def has_item_per_row(self, path: trees.Path, own: Any) -> bool:
        """Whether a list, tuple or array holds one item for each sequence of a batch."""
        return _size(own) == 1 and self._remembered(
            ("items", path), lambda: _size(self.doubled[1].get(path)) == 2
        )


def _size(value: Any) -> int | None:
    is_sized = type(value) in (list, tuple) or (type(value) is np.ndarray and value.ndim > 0)
    return len(value) if is_sized else None
