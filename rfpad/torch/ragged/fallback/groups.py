"""Runs a module once for each branch, on all the sequences that take that branch.

Where the groups cannot stand in for the batch, nothing of their runs stays. The module then runs
once per sequence.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import loop, writes
from rfpad.torch.ragged.errors import Divergence, LengthsError
from rfpad.torch.ragged.fallback.constants import is_one_constant
from rfpad.torch.ragged.fallback.group_run import GroupRun, Rows, stands_for_batch
from rfpad.torch.ragged.fallback.lockstep import run_all
from rfpad.torch.ragged.thread import watched_by
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.device import column
from rfpad.torch.ragged.values.journal import SavedItems, SavedValues, mutable_parts, refill
from rfpad.torch.ragged.values.shapes import (
    Extent,
    Ragged,
    lengths_along,
    ragged,
    resized,
    shape_alone,
    size_of,
    sizes_of,
)
from rfpad.torch.ragged.values.sizes import SIZE_TYPES, make_size
from rfpad.torch.ragged.values.storage import Apart, Padded, Storage
from rfpad.torch.ragged.values.tensor import Aliases, Sequences

_MOST_QUESTIONS = 4
"""Each question repeats the code before it. After this many, a group falls apart into its rows."""


class UngroupableError(Exception):
    """The module has to run once per sequence after all."""


class _Split(BaseException):
    """The sequences of a group disagree about a further question."""

    def __init__(self, rows: Rows, answers: Sequence[Any]) -> None:
        self.rows, self.answers = rows, answers


def run_in_groups(
    batch: SequenceBatch,
    module: nn.Module,
    follow: Callable[[GroupRun], Any],
    arguments: Any,
    answers: Sequence[Any],
    *,
    is_root: bool,
) -> Any:
    """The joined result of the groups.

    Args:
        batch: The whole batch.
        module: The module that is running.
        follow: Calls the module on a run's arguments, or raises a `Divergence`.
        arguments: The module's arguments for the whole batch.
        answers: What each sequence has answered to the question that they disagree about.
        is_root: Whether the module is the whole model.

    Raises:
        UngroupableError: The caller must then undo the batch's journal.
    """
    try:
        runs = _run_until_agreed(batch, module, follow, arguments, answers, is_root)
        return _Joiner(batch, runs).join()
    except (Divergence, LengthsError, trees.StructureError) as error:
        batch.divergence = None
        raise UngroupableError from error


def _run_until_agreed(
    batch: SequenceBatch,
    module: nn.Module,
    follow: Callable[[GroupRun], Any],
    arguments: Any,
    answers: Sequence[Any],
    is_root: bool,
) -> list[GroupRun]:
    mark, done = len(batch.journal.changes), dict[Rows, GroupRun]()
    questions = dict.fromkeys(_by_answer(tuple(range(batch.count)), answers), 1)
    if len(questions) == batch.count:
        raise UngroupableError

    def new_runs() -> list[GroupRun]:
        # The smallest group comes first, so that little is lost if the groups cannot be joined.
        missing = sorted(questions.keys() - done.keys(), key=lambda rows: (len(rows), rows))
        batch.is_live = True
        runs = [GroupRun(batch, rows, arguments) for rows in missing]
        batch.is_live = False  # a group that reaches for a value of the whole batch diverges
        return runs

    def work(run: GroupRun) -> None:
        _run_group(run, follow, is_root)
        if not run.skips_checkpoints:  # else it is in lockstep, and depends on the others
            done[run.rows] = run

    while True:
        try:
            runs = run_all(new_runs, work, module)
            return list((done | {run.rows: run for run in runs}).values())
        except _Split as split:
            batch.journal.undo_since(mark)
            asked = questions.pop(split.rows)
            answers = split.answers if asked < _MOST_QUESTIONS else split.rows
            questions |= dict.fromkeys(_by_answer(split.rows, answers), asked + 1)
            if len(questions) == batch.count:
                raise UngroupableError from None
        finally:
            batch.is_live = True


def _by_answer(rows: Rows, answers: Sequence[Any]) -> list[Rows]:
    groups = collections.defaultdict(list)
    for row, answer in zip(rows, answers, strict=True):
        groups[answer].append(row)
    return list(map(tuple, groups.values()))


def _run_group(run: GroupRun, follow: Callable[[GroupRun], Any], is_root: bool) -> None:
    group, (args, kwargs) = run.group, run.arguments
    given = list(map(SavedItems, mutable_parts((*args, *kwargs.values()))))
    try:
        run.result = follow(run)
        with watched_by(None, batch=group):
            kept = [saved.target for saved in (*run.before.values(), *_saved_items(group))]
            for value in trees.tensors_in((run.result, run.arguments, kept)):
                if type(value) is Sequences and value.batch is group:
                    value.current()  # later it would miss the writes through other views
        if any(saved.has_changed() for saved in given) or group.shadows:
            group.diverge("it changes an argument, or keeps a statistic of the batch")
        if group.size_was_read and not is_root:
            group.diverge("its caller could get a plain 1 for the batch size")
        if any(stands_for_batch(y) for y in trees.tensors_in(run.result) if type(y) is Sequences):
            group.diverge("it returns a loss")
    except Divergence as divergence:
        if divergence.answers is None:
            raise
        raise _Split(run.rows, divergence.answers) from None
    finally:
        run.suspend()
        group.divergence = None
        group.tables.clear()
        for restore in given:
            restore()


def _saved_items(group: SequenceBatch) -> list[SavedItems]:
    return [saved for saved, _ in group.journal.changes if isinstance(saved, SavedItems)]


class _Joiner:
    """Makes values of the whole batch from what the groups have returned and changed."""

    def __init__(self, batch: SequenceBatch, runs: list[GroupRun]) -> None:
        inputs = [given for given, _ in runs[0].inputs.values()]
        full = {
            row
            for row in range(batch.count)
            if all(shape_alone(x.extents, row) == sizes_of(x.extents) for x in inputs)
        }
        # A sequence that fills the padded batch takes the stock call's branch. It comes first.
        self._runs = sorted(runs, key=lambda run: full.isdisjoint(run.rows))
        self._batch, self._is_filled = batch, bool(full)
        rows = [row for run in self._runs for row in run.rows]
        self._places = sorted(range(batch.count), key=rows.__getitem__)
        """Where each sequence is when the groups are laid end to end."""
        self._joined: dict[tuple[int, ...], Sequences] = {}
        self._kept: set[int] = set()
        """The ids of the plain tensors that stay in attributes."""
        self._aliases: dict[Aliases, Aliases] = {
            part.aliases: given.aliases for run in runs for given, part in run.inputs.values()
        }

    def join(self) -> Any:
        batch, runs = self._batch, self._runs
        self._write_back()
        result = trees.zip_leaves(self._leaf, [run.result for run in runs])
        self._join_state()
        reason = "it uses a tensor that a module has kept for some of the sequences"
        refusal = functools.partial(batch.diverge, reason, whole_model=True)
        for run in runs:
            for tensor in run.made.tensors():
                if id(tensor) not in self._kept:
                    batch.escaped[tensor] = refusal
            for flag in "size_was_read", "has_gradients", "has_guessed_layout", "has_squeezed_rows":
                setattr(batch, flag, getattr(batch, flag) or getattr(run.group, flag))
        batch.has_answered_unpadded |= runs[0].group.has_answered_unpadded or not self._is_filled
        return result

    def _write_back(self) -> None:
        """Repeat on the arguments what the groups have written into their parts of them."""
        inputs = self._runs[0].inputs
        for key, (given, _) in inputs.items():
            parts = [run.inputs[key][1] for run in self._runs]
            if any(part.aliases.writes for part in parts):
                if sum(other.aliases is given.aliases for other, _ in inputs.values()) > 1:
                    raise trees.StructureError("it writes into inputs that share memory")
                writes.write(given, self._tensor(parts))
            self._joined[tuple(map(id, parts))] = given

    def _join_state(self) -> None:
        """Give the modules the attributes and buffers that the groups have left."""
        changed = {key: saved for run in self._runs for key, saved in run.before.items()}
        updates: list[tuple[Any, Any]] = []
        for key, saved in changed.items():
            now = type(saved)(saved.target)
            left: list[Any] = [run.after.get(key, now) for run in self._runs]
            if isinstance(now, SavedValues):
                if not is_one_constant([own.values for own in left]):
                    raise trees.StructureError("the groups write other values into a buffer")
                updates.append((now, left[0]))
            elif any(own.has_changed() for own in left):
                items = trees.zip_leaves(self._kept_leaf, [own.items for own in left])
                updates.append((now, functools.partial(refill, now.target, items)))
        for undo, update in updates:
            self._batch.journal.add(undo)
            update()

    def _kept_leaf(self, path: trees.Path, leaves: Sequence[Any]) -> Any:
        """A tensor in an attribute that no row has a part in, such as a computed weight."""
        if all(type(leaf) is Tensor for leaf in leaves) and is_one_constant(leaves):
            self._kept.add(id(leaves[0]))
            return leaves[0]
        return self._leaf(path, leaves)

    def _leaf(self, path: trees.Path, leaves: Sequence[Any]) -> Any:
        first = leaves[0]
        if all(leaf is first for leaf in leaves):
            return first
        for run, leaf in zip(self._runs, leaves, strict=True):
            if type(leaf) in (Sequences, *SIZE_TYPES) and leaf.batch is not run.group:
                raise trees.StructureError("only some of the groups have replaced a value")
        if all(type(leaf) is Sequences for leaf in leaves):
            if (key := tuple(map(id, leaves))) not in self._joined:
                self._joined[key] = self._tensor(leaves)
            return self._joined[key]
        if any(getattr(leaf, "together", None) for leaf in leaves):
            raise trees.StructureError("a number counts something in the whole batch")
        values = self._in_order(
            leaf.values if type(leaf) in SIZE_TYPES else [leaf] * len(run.rows)
            for run, leaf in zip(self._runs, leaves, strict=True)
        )
        if all(type(leaf) in SIZE_TYPES and leaf.padded is not None for leaf in leaves):
            return make_size(self._batch, values, first.padded)
        return loop.join_plain(self._batch, dict(enumerate(values)))

    def _in_order(self, groups: Any) -> list[Any]:
        items = [item for group in groups for item in group]
        return [items[place] for place in self._places]

    def _tensor(self, parts: Sequence[Sequences]) -> Sequences:
        first = parts[0]
        kinds = {(len(part.extents), part.dtype, part.device, part.batch_axis) for part in parts}
        if len(kinds) > 1 or any(map(stands_for_batch, parts)):
            raise trees.StructureError("a tensor is a loss, or is of another kind in each group")
        extents = tuple(map(self._extent, zip(*(part.extents for part in parts), strict=True)))
        with torch.enable_grad():  # the module may have turned gradients on
            held = self._storage(parts, sizes_of(extents))
            value = Sequences.make(self._batch, held, extents, first.batch_axis)
        value.role, value.is_cellwise = first.role, all(part.is_cellwise for part in parts)
        owners = {self._aliases[part.aliases] for part in parts if part.aliases in self._aliases}
        if any(part.aliases.born < 0 for part in parts):
            owners.add(Aliases(-1))
        if len(owners) > 1:
            raise trees.StructureError("a tensor shares other memory in each group")
        value.aliases = owners.pop() if owners else value.aliases
        value.writes_seen = value.aliases.writes
        self._aliases |= {part.aliases: value.aliases for part in parts}
        return value

    def _extent(self, extents: Sequence[Extent]) -> Extent:
        axes = [extent for extent in extents if isinstance(extent, Ragged)]
        if not axes and len(set(extents)) == 1:
            return extents[0]
        selected = {axis.is_selected for axis in axes}
        if len(selected) > 1:
            raise trees.StructureError("a mask has picked an axis's cells in only some groups")
        counts = [len(run.rows) for run in self._runs]
        lengths = self._in_order(map(lengths_along, extents, counts))
        is_merged = any(axis.is_merged for axis in axes)
        joined = ragged(lengths, size_of(extents[0]), is_merged=is_merged)
        return joined._replace(is_selected=any(selected))

    def _storage(self, parts: Sequence[Sequences], sizes: list[int]) -> Storage:
        if any(type(part.held) is Apart for part in parts):
            return Apart(self._in_order(part.rows() for part in parts))
        pieces = []
        for part in parts:
            padded = part.padded()
            for axis, size in enumerate(sizes):
                padded = resized(padded, axis, size)
            pieces.append(padded)
        return Padded(torch.cat(pieces).index_select(0, column(self._places, 0, parts[0].device)))
