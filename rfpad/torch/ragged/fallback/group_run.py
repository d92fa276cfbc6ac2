"""The run of a module on the sequences that take one branch. They form a batch of their own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import combining, draws, loop
from rfpad.torch.ragged.dispatch.dispatcher import FollowingMode
from rfpad.torch.ragged.dispatch.op import follow
from rfpad.torch.ragged.rules.norms import BATCH_NORMS, NormArguments
from rfpad.torch.ragged.thread import watched_by
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.device import column
from rfpad.torch.ragged.values.journal import SavedItems, SavedValues, TensorMap
from rfpad.torch.ragged.values.roles import Role
from rfpad.torch.ragged.values.shapes import Ragged, ragged_axes
from rfpad.torch.ragged.values.sizes import SIZE_TYPES, make_size
from rfpad.torch.ragged.values.storage import Apart, Packed, Padded
from rfpad.torch.ragged.values.tensor import Sequences

Rows = tuple[int, ...]
"""The places of some sequences in the whole batch."""
Saved = SavedItems | SavedValues


class GroupRun(FollowingMode):
    """Follows one group, and keeps what it changes away from the others.

    The group diverges at anything that needs the other groups, except for a batch norm.
    """

    def __init__(self, batch: SequenceBatch, rows: Rows, arguments: Any) -> None:
        super().__init__()
        self.batch, self.rows = batch, rows
        self.group = group = SequenceBatch(len(rows), left=batch.left)
        group.whole, group.is_one_call, group.purpose = batch, True, batch.purpose
        group.has_gradients = batch.has_gradients
        group.has_uncropped_rows = batch.has_uncropped_rows
        for tensor in batch.escaped.tensors():
            group.escaped[tensor] = lambda: group.diverge("it uses a tensor of the whole batch")
        self.inputs: dict[int, tuple[Sequences, Sequences]] = {}
        """By the id of each followed argument, that argument and this group's part of it."""
        self.arguments = trees.map_leaves(self._own, arguments)
        self.result: Any = None
        self.stack: list[nn.Module] = []
        self.meet: Callable[[Any, Tensor, NormArguments], Tensor] | None = None
        """Computes a batch norm in training, together with the other groups."""
        self.skips_checkpoints = False
        self.made: TensorMap[bool] = TensorMap()
        """The tensors whose memory belongs to this run."""
        self.before: dict[int, Saved] = {}
        self.after: dict[int, Saved] = {}

    def _own(self, value: Any) -> Any:
        if type(value) not in (Sequences, *SIZE_TYPES):
            return value
        if value.batch is not self.batch:
            raise trees.StructureError("an earlier call has left one of its arguments")
        if type(value) is not Sequences:
            together = value.together and (*self._picked(value.together), value.together[-1])
            own = self._picked(value.values)
            return make_size(self.group, own, value.padded, together, is_ragged=value.is_ragged)
        if id(value) not in self.inputs:
            self.inputs[id(value)] = value, self._part_of(value)
        return self.inputs[id(value)][1]

    def _picked(self, items: Any) -> tuple[Any, ...]:
        return tuple(items[row] for row in self.rows)

    def _part_of(self, value: Sequences) -> Sequences:
        held = value.current()
        with torch.enable_grad():  # the module may turn gradients on
            if type(held) is Apart:
                held = Apart(self._picked(held.tensors))
            elif len((held := Padded(value.padded(may_share=True))).tensor) > 1:
                held = Padded(held.tensor.index_select(0, column(self.rows, 0, value.device)))
            extents = tuple(
                extent._replace(lengths=self._picked(extent.lengths))
                if isinstance(extent, Ragged)
                else extent
                for extent in value.extents
            )
            part = Sequences.make(self.group, held, extents, value.batch_axis)
        part.role, part.is_cellwise = value.role, value.is_cellwise
        if stands_for_batch(value):
            part.combine = combining.refusal("a branch")
        return part

    def suspend(self) -> None:
        """Put the model back as this group found it."""
        with watched_by(None):
            own = {loop.memory_of(made) for made in self.made.tensors() if type(made) is Tensor}
            for saved, _ in self.group.journal.changes:
                is_own = isinstance(saved, SavedValues) and loop.memory_of(saved.target) in own
                if isinstance(saved, Saved) and not is_own:
                    self.before.setdefault(id(saved.target), saved)
            self.group.journal.changes.clear()
            self.after = {key: type(saved)(saved.target) for key, saved in self.before.items()}
            for restore in reversed(self.before.values()):
                restore()
        self.group.is_live = False

    def resume(self) -> None:
        self.group.is_live = True
        with watched_by(None):
            for restore in self.after.values():
                restore()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in BATCH_NORMS and (given := NormArguments.of(func, args, kwargs)).training:
            result: Any = self._batch_norm(args[0] if args else kwargs["input"], given)
        else:
            if draws.is_draw(func) or (draws.is_dropout(func) and kwargs.get("training", True)):
                self._require_draw_for_rows(args, kwargs)
            result = super().__torch_function__(func, types, args, kwargs)
        for made in result if type(result) in (tuple, list) else (result,):
            if type(made) is Sequences or (type(made) is Tensor and _is_new(made, args, kwargs)):
                self.made[made] = True
        return result

    def _require_draw_for_rows(self, args: Any, kwargs: dict[str, Any]) -> None:
        operands: list[Any] = []
        trees.collect_arguments((*args, *kwargs.values()), operands, operands)
        marks = [getattr(x, name, None) for x in operands for name in ("batch_axis", "together")]
        if not any(marks) and not self.group.journal.is_paused:
            self.group.diverge("it draws random numbers for the whole batch")

    def _batch_norm(self, x: Tensor, given: NormArguments) -> Sequences:
        if type(x) is not Sequences or 1 in ragged_axes(x.extents) or Sequences in map(type, given):
            self.group.diverge("it gives a batch norm no rows, or weights of their own")
        assert self.meet is not None
        last = follow(torch.movedim, x, 1, -1)
        cells = last.packed()
        normalized = self.meet(self, cells.reshape(-1, cells.shape[-1]), given)
        held = Packed(normalized.view(cells.shape))
        y = Sequences.make(self.group, held, last.extents, last.batch_axis)
        result: Sequences = follow(torch.clone, follow(torch.movedim, y, -1, 1))
        result.role = Role.FEATURES
        return result


def stands_for_batch(value: Sequences) -> bool:
    """Whether it may be a loss or a score, which has one value for the whole batch."""
    is_cells = isinstance(value.combine, combining.Scaled) and ragged_axes(value.extents)
    return value.combine is not None and not is_cells


def _is_new(tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
    operands: list[Tensor] = []
    trees.collect_arguments((*args, *kwargs.values()), operands, [])
    plain = [operand for operand in operands if type(operand) is not Sequences]
    return loop.memory_of(tensor) not in map(loop.memory_of, plain)
