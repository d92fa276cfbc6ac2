"""Joins what the sequences' runs have returned, and what they have changed."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import combining, loop, writes
from rfpad.torch.ragged.errors import Divergence, LengthsError
from rfpad.torch.ragged.fallback.constants import is_one_constant
from rfpad.torch.ragged.fallback.scalars import Rebuilder
from rfpad.torch.ragged.fallback.sequence_run import SequenceRun
from rfpad.torch.ragged.fallback.trials import KEPT, Trials
from rfpad.torch.ragged.values.journal import SavedItems, SavedValues, refill
from rfpad.torch.ragged.values.shapes import STACKED, BatchAxis, ragged, ragged_axes
from rfpad.torch.ragged.values.sizes import make_size
from rfpad.torch.ragged.values.tensor import Aliases, Sequences
from rfpad_torch import internals


class Joiner:
    """Makes followed values from the runs of one call of a module."""

    def __init__(
        self,
        module: nn.Module,
        runs: dict[int, SequenceRun],
        inputs: Sequence[Sequences],
        trials: Trials,
        *,
        is_root: bool,
    ) -> None:
        self._module, self._runs, self._inputs, self._is_root = module, runs, inputs, is_root
        self._trials, self._tried = trials, trials.shortest
        self._batch = runs[self._tried].batch
        self._aliases: dict[int, Aliases] = {}
        self._joined: dict[tuple[int, ...], Any] = {}
        reason = f"it uses a tensor that {type(module).__name__} has kept for one sequence"
        self._refusal: Callable[[], Any]
        self._refusal = functools.partial(self._batch.diverge, reason, whole_model=True)

    def join(self, results: dict[int, Any]) -> Any:
        self._keep_own_writes()
        is_complete = self._is_root and len(results) == self._batch.count
        parts = trees.walk(results[self._tried]) if is_complete else ()
        lists = {path for path, part in parts if self._trials.has_item_per_row(path, part)}

        def join(path: trees.Path, leaves: Sequence[Any]) -> Any:
            if path not in lists:
                return self._leaf(path, leaves)
            if isinstance(leaves[0], np.ndarray):
                return _joined_arrays(leaves)
            return type(leaves[0])(item for leaf in leaves for item in leaf)

        if not self._is_root or self._batch.is_one_call:
            self._write_back()
        result = trees.zip_leaves(join, list(results.values()), lists)
        self._join_state()
        if not self._is_root:
            self._batch.size_was_read |= any(
                type(part) is list and len(part) == 1 for _, part in trees.walk(result)
            )
            joined = set(map(id, self._joined.values()))
            for run in self._runs.values():
                for tensor in [reference() for reference in run.made.values()]:
                    if tensor is not None and id(tensor) not in joined:
                        self._batch.escaped[tensor] = self._refusal
        return result

    def _keep_own_writes(self) -> None:
        """Torch hides who has made `torch.FloatTensor(3)`, but only that run writes into it."""
        writers = collections.Counter(key for run in self._runs.values() for key in run.before)
        kept = set(map(loop.memory_of, (*self._module.buffers(), *self._module.parameters())))
        for run in self._runs.values() if len(self._runs) > 1 else ():
            for key, saved in list(run.before.items()):
                if isinstance(saved, SavedValues) and writers[key] == 1 and key not in kept:
                    self._batch.journal.add(run.before.pop(key))
                    run.after.pop(key)()

    def _leaf(self, path: trees.Path, leaves: Sequence[Any]) -> Any:
        rows, first = dict(zip(self._runs, leaves, strict=True)), leaves[0]
        is_number = set(map(type, leaves)) in ({int}, {float}) and KEPT not in path
        is_count = is_number and all(leaf % 1 == 0 for leaf in leaves)
        if is_count and self._trials.doubles(path, rows[self._tried]):
            counts = [rows.get(row, 0 * first) for row in range(self._batch.count)]
            return make_size(self._batch, counts, None, (sum(counts),) * (len(counts) + 1))
        if self._batch.count > 1 and (loss := self._number_from_tensor(path, rows)) is not None:
            return loss
        is_weight = isinstance(first, nn.Parameter | nn.Module)
        if all(leaf is first for leaf in leaves):
            if len(leaves) > 1 or is_weight or not isinstance(first, Tensor) or KEPT in path:
                return first
        elif is_weight and KEPT in path:
            raise LengthsError(
                f"{type(self._module).__name__} makes weights while it runs, so each sequence "
                "would get its own. Call the model once outside lengths first."
            )
        if not all(isinstance(leaf, Tensor) for leaf in leaves):
            return loop.join_plain(self._batch, rows)
        key = tuple(map(id, leaves))
        if key not in self._joined:
            self._joined[key] = self._tensor(path, rows)
        return self._joined[key]

    def _number_from_tensor(self, path: trees.Path, rows: dict[int, Any]) -> Any:
        """A number such as `float(loss)` has the value of its tensor for the whole batch."""
        sources = {row: run.numbers.get(id(rows[row])) for row, run in self._runs.items()}
        if not self._batch.is_one_call or None in sources.values():
            return None
        run, found = self._trials.doubled
        tensors = {row: source[1] for row, source in sources.items() if source}
        if (doubled := run.numbers.get(id(found.get(path)))) is None:
            return None
        try:
            whole = self._combine(tensors, lambda: doubled[1]).item()
        except (combining.CannotCombineError, RuntimeError):
            return None
        values = [rows.get(row, 0.0) for row in range(self._batch.count)]
        return make_size(self._batch, values, None, (whole,) * (len(values) + 1))

    def _tensor(self, path: trees.Path, rows: dict[int, Tensor]) -> Any:
        first = rows[self._tried]
        for key, (given, _) in self._runs[self._tried].inputs.items():
            copies = [run.inputs.get(key, (None, None))[1] for run in self._runs.values()]
            if list(map(id, copies)) == list(map(id, rows.values())):
                return given
        if KEPT in path and is_one_constant([first, *rows.values()]):
            return first
        value = loop.join_tensors(self._batch, rows, self._inputs)
        is_complete = KEPT not in path and len(rows) == self._batch.count
        if is_complete and len(ragged_axes(value.extents)) < self._trials.ragged_rank:
            found = self._trials.stretched_axes(path, rows[self._trials.longest])
            value.extents = tuple(
                ragged([extent] * len(rows))
                if axis in found and isinstance(extent, int)
                else extent
                for axis, extent in enumerate(value.extents)
            )
        self._batch.has_answered_unpadded |= not self._trials.is_filled
        value.role = self._runs[self._tried].role_of(first)
        if self._place_batch(path, value, rows):
            return first
        for row, run in self._runs.items():
            if not run.has_made(rows[row]):
                memory = loop.memory_of(rows[row])
                owners = [x for x, own in run.inputs.values() if loop.memory_of(own) == memory]
                self._aliases[loop.memory_of(first)] = owners[0].aliases if owners else Aliases(-1)
        value.aliases = self._aliases.setdefault(loop.memory_of(first), value.aliases)
        value.writes_seen = value.aliases.writes
        return value

    def _place_batch(self, path: trees.Path, value: Sequences, rows: dict[int, Tensor]) -> bool:
        """Set the batch axis, or how to combine the sequences. Return whether it is a constant."""
        ones = [axis for axis, extent in enumerate(value.extents) if extent == 1]
        given = [x.batch_axis for x in self._inputs if x.batch_axis is not None]
        first = rows[self._tried]
        grown, is_unmoved = self._trials.grown_axes(path, first)
        is_usual = len(ones) == 1 < len(value.extents) and BatchAxis(ones[0]) in given
        if is_usual and grown in (None, ones) and KEPT not in path:
            value.batch_axis = BatchAxis(ones[0])
            return False
        is_dense = not ragged_axes(value.extents)
        # A score that compares the sequences may be the same for each of them alone.
        is_small = first.numel() == 1 and KEPT not in path
        is_unmoved &= not (is_small and self._runs[self._tried].formulas.of(first).is_computed)
        if is_unmoved and is_dense and is_one_constant([first, *rows.values()]):
            return True
        if grown:
            value.batch_axis = BatchAxis(grown[0])
        elif grown is None and given and value.extents and KEPT not in path:
            value.batch_axis = BatchAxis(ones[0]) if ones else STACKED
        if is_dense and (is_small or len(grown or ()) > 1 or value.batch_axis is None):
            if KEPT in path:
                _ = self._trials.doubled  # later, the trial would start from the joined state
            value.combine = functools.cache(
                lambda: self._combine(rows, lambda: self._trials.doubled[1].get(path))
            )
            if is_usual and KEPT not in path:  # it counts only if the rows cannot be combined
                value.batch_axis = value.batch_axis or BatchAxis(ones[0])
        elif KEPT not in path and value.batch_axis in (None, STACKED):
            self._batch.size_was_read = True  # it may be the one item of a loop over the batch
        return False

    def _combine(self, rows: dict[int, Tensor], doubled: Callable[[], Any]) -> Any:
        run = self._trials.doubled[0]
        own = [self._runs[row].formulas.of(own) for row, own in rows.items()]
        rebuilder = Rebuilder(self._batch, list(rows), self._tried)
        try:
            result = rebuilder.rebuild(own, run.formulas.of(doubled()))
        except Divergence as divergence:
            self._batch.divergence = None
            raise combining.CannotCombineError(divergence.reason) from None
        whole = combining.combined(result) if type(result) is Sequences else result
        one, two = rows[self._tried], doubled()
        if isinstance(two, Tensor) and one.shape == two.shape != getattr(whole, "shape", one.shape):
            # An op has taken an axis of size 1 for the batch, though the result does not grow.
            if not all(map(two.equal, rows.values())):
                raise combining.CannotCombineError("its rows have no axis of their own")
            return one
        return whole

    def _join_state(self) -> None:
        """Give the modules the attributes and buffers that the runs have left."""
        runs = self._runs.values()
        updates: list[tuple[Any, Any]] = []
        totals = self._totals()
        for key, saved in {k: saved for run in runs for k, saved in run.before.items()}.items():
            now = type(saved)(saved.target)
            own: list[Any] = [run.after.get(key, now) for run in runs]
            if isinstance(now, SavedValues):
                self._join_values(now.target, [state.values for state in own])
            elif any(state.has_changed() for state in own):
                updates.append((now.target, self._join_items(key, [state.items for state in own])))
        for target, joined in updates:
            self._batch.journal.add(SavedItems(target))
            refill(target, joined)
        for buffer, total in totals:
            buffer.data.copy_(total)

    def _totals(self) -> list[tuple[Tensor, Tensor]]:
        """The buffers that count the rows, as by `seen += len(x)`, with their new values."""
        run, totals = self._runs[self._tried], []
        written = {key: own for key, own in run.after.items() if isinstance(own, SavedValues)}
        for name, buffer in self._module.named_buffers() if written else ():
            if type(buffer) is not Tensor or buffer.numel() != 1 or buffer.dtype is torch.bool:
                continue
            own = written.get(loop.memory_of(buffer))
            if own is None or own.values.shape != buffer.shape or own.values.equal(buffer):
                continue
            if self._trials.adds_per_row(name, buffer, own.values):
                totals.append((buffer, buffer + (own.values - buffer) * self._batch.count))
        return totals

    def _join_items(self, key: int, items: list[Any]) -> Any:
        try:
            return trees.zip_leaves(self._leaf, items, path=(KEPT, key))
        except trees.StructureError:
            if not self._is_root:
                raise
            return items[list(self._runs).index(self._trials.longest)]

    def _join_values(self, target: Tensor, values: list[Tensor]) -> None:
        if all(torch.equal(other, target) for other in values):
            return
        self._batch.journal.save_tensor(target)
        if all(torch.equal(other, values[0]) for other in values):
            if (target.shape, target.dtype) == (values[0].shape, values[0].dtype):
                target.data.copy_(values[0])
            else:
                target.data = values[0]
            return
        stacked = torch.stack(values)
        if not _is_statistic_of_instance_norm(self._module, target):
            if not any(loop.memory_of(b) == loop.memory_of(target) for b in self._module.buffers()):
                raise trees.StructureError("each sequence writes other values into a shared tensor")
            raise LengthsError(
                f"{self._batch.place()} has to run once per sequence, and each sequence writes "
                "other values into one of its buffers, so the buffer has no value for the batch. "
                "Call eval() on that module if it then leaves the buffer alone, or update the "
                "buffer from the model's results, outside the model."
            )
        target.data.copy_(stacked.mean(0) if target.is_floating_point() else stacked.amax(0))
        if not self._is_root:
            # Statistics may be averaged, but no sequence may read what another has written.
            memory = loop.memory_of(target)
            buffers = [
                candidate
                for candidate in self._module.buffers()
                if loop.memory_of(candidate) == memory
            ]
            for statistic in buffers:
                self._batch.escaped[statistic] = self._refusal

    def _write_back(self) -> None:
        """Repeat on the followed inputs what the runs have written into their copies."""
        runs = self._runs.values()
        copies = [(run, *pair) for run in runs for pair in run.inputs.values()]
        for value in {id(x): x for run, x, own in copies if id(own) in run.written}.values():
            rows = {run.row: run.tensor_of(value) for run in runs}
            if all(
                own.equal(value.row(row)) and not own.requires_grad for row, own in rows.items()
            ):
                continue
            if any(x.aliases is value.aliases and x is not value for x in self._inputs):
                raise trees.StructureError("it writes into one of two inputs that share memory")
            writes.write(value, loop.join_tensors(self._batch, rows, [value]))


def _joined_arrays(arrays: Sequence[Any]) -> Any:
    if len({array.shape for array in arrays}) > 1:
        raise trees.StructureError("the shape of a NumPy array differs between the sequences")
    return np.concatenate(arrays)


def _is_statistic_of_instance_norm(module: nn.Module, tensor: Tensor) -> bool:
    """In a batch, these get the mean of the sequences' updates too."""
    norms = [e for e in module.modules() if isinstance(e, internals.InstanceNorm)]
    return any(tensor is held for norm in norms for held in norm.buffers())
