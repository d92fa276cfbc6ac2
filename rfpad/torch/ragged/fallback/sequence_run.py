"""One sequence's run through a module, on plain tensors."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rfpad import engine
from rfpad.torch.ragged import hooks, trees
from rfpad.torch.ragged.dispatch import draws, loop, writes
from rfpad.torch.ragged.dispatch.dispatcher import QUERIES, plain
from rfpad.torch.ragged.dispatch.registry import name_of
from rfpad.torch.ragged.fallback.scalars import Formulas
from rfpad.torch.ragged.fallback.shared_draws import Draws
from rfpad.torch.ragged.modes import OwnMode
from rfpad.torch.ragged.rules import norms, recurrent, windows
from rfpad.torch.ragged.thread import watched_by
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.journal import (
    Journal,
    SavedItems,
    SavedValues,
    TensorMap,
    containers_of,
)
from rfpad.torch.ragged.values.roles import Role, role_after
from rfpad.torch.ragged.values.shapes import STACKED, ragged_axes
from rfpad.torch.ragged.values.sizes import SIZE_TYPES
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad.torch.scopes import scope_of
from rfpad_torch import internals

_NOTICED = {windows.rfpad_op, torch.batch_norm_stats, *norms.BATCH_NORMS, *norms.INSTANCE_NORMS}

Meet = Callable[["SequenceRun", Tensor, norms.NormArguments], Tensor]
Observer = Callable[[Any, Any, list[Tensor]], Any]
"""Gets each torch function before it runs, with its arguments and the tensors among them."""


class SequenceRun(OwnMode):
    """Watches one sequence, and keeps what it changes away from the others.

    A trial is a run whose result only tells rfpad something about the model. It fires no hooks,
    and may hold several copies of the sequence, or stretch its ragged axes.
    """

    def __init__(
        self, batch: SequenceBatch, row: int, *, copies: int = 0, stretch: float = 1
    ) -> None:
        super().__init__()
        self.batch, self.row, self.stretch = batch, row, stretch
        self.copies, self.is_trial = max(copies, 1), copies > 0
        self.is_silent = self.is_trial
        """Whether the user's hooks stay off."""
        self.is_steady = False
        """Whether dropout is off, so that trials can be compared."""
        self.is_stock = False
        """Whether this trial is the stock model's call, in which scopes do nothing."""
        self.has_failed_op = False
        self.observe: Observer | None = None
        self.draws = Draws()
        self.roles: TensorMap[Role] = TensorMap()
        self.numbers: dict[int, tuple[float, Tensor]] = {}
        """By its id, each Python float that the run has taken from a tensor, and that tensor."""
        self.meet: Meet | None = None
        """Computes a batch norm in training, together with the other sequences."""
        self.before_change: Callable[[], None] = lambda: None
        self.skips_checkpoints = False
        """Whether it has a batch norm or a shared draw, which no sequence could repeat alone."""
        self.why_alone: str | None = None
        """Set if the batch has padding, which an old layer would have to see."""
        self.stack: list[nn.Module] = []
        self.scopes: list[Any] = []
        self.journal = Journal()
        self.formulas = Formulas()
        self.inputs: dict[int, tuple[Sequences, Tensor]] = {}
        """By the id of each followed tensor, that tensor and this sequence's copy of it."""
        self.written: set[int] = set()
        """The ids of those copies that the run may have changed."""
        self.made: dict[int, weakref.ref[Tensor]] = {}
        self.before: dict[int, SavedItems | SavedValues] = {}
        self.after: dict[int, SavedItems | SavedValues] = {}

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run on this sequence's part of the arguments. What it changes ends up in `after`."""
        try:
            with watched_by(None, batch=self.batch, row=self.row, run=self):
                own = trees.map_leaves(self._own, args)
                with watched_by(self):
                    return function(*own)
        finally:
            self.formulas.keep_small_ones()
            self.suspend()

    def _own(self, value: Any) -> Any:
        if type(value) in SIZE_TYPES and value.batch is self.batch and self.is_trial:
            own = value.values[self.row] * (self.copies if value.together else 1)
            return self._stretched(own) if value.is_ragged and type(own) is int else own
        return plain(value)

    def _stretched(self, length: int) -> int:
        return math.ceil(length * self.stretch)

    def tensor_of(self, value: Sequences) -> Tensor:
        if id(value) not in self.inputs:
            with watched_by(None, row=None, run=None), torch.set_grad_enabled(not self.is_trial):
                own, where = value.row(self.row), value.batch_axis
                for axis in ragged_axes(value.extents) if self.stretch != 1 else ():
                    size = self._stretched(own.shape[axis])
                    own = torch.cat([own, own], axis).narrow(axis, 0, size)
                if self.copies > 1 and where is not None:
                    parts = [own] * self.copies
                    own = torch.stack(parts) if where == STACKED else torch.cat(parts, where.axis)
                self.inputs[id(value)] = value, own.clone(memory_format=torch.contiguous_format)
                self.roles[self.inputs[id(value)][1]] = value.role
        return self.inputs[id(value)][1]

    def call_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if not hooks.has_hooks(module):
            return self._forward(module, args, kwargs)
        invoke = None if self.is_silent else hooks.directly
        return hooks.call_with_hooks(module, args, kwargs, self._forward, invoke, self.journal)

    def _forward(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        scope = scope_of(module)
        self.enter(module)
        try:
            if self.batch.is_one_call:
                args, kwargs = recurrent.with_split_state(module, args, kwargs, self._own_state)
            if scope is None or scope in self.scopes:
                return module.forward(*args, **kwargs)
            return scope.run_inside(module.forward, *args, **kwargs)
        finally:
            self.stack.pop()

    def _own_state(self, state: Tensor, axis: int, rows: int) -> Tensor:
        is_whole = (rows == 1 or self.is_trial) and state.shape[axis] == self.batch.count != rows
        return torch.cat([state.narrow(axis, self.row, 1)] * rows, axis) if is_whole else state

    def role_of(self, tensor: Tensor) -> Role:
        return self.roles.get(tensor) or (Role.MASK if tensor.dtype is torch.bool else Role.PLAIN)

    def enter(self, module: nn.Module) -> None:
        self.stack.append(module)
        self.save_module(module, is_changing=False)

    def save_module(self, module: nn.Module, *, is_changing: bool) -> None:
        if is_changing:
            self.before_change()
        for container in containers_of(module, is_changing=is_changing):
            if id(container) not in self.before and not self.journal.is_paused:
                self.before[id(container)] = SavedItems(container)

    def has_made(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory belongs to this run."""
        return (reference := self.made.get(id(tensor))) is not None and reference() is tensor

    def _before_write(self, tensor: Tensor) -> None:
        if self.has_made(tensor):
            return
        memory = loop.memory_of(tensor)
        given = [id(own) for _, own in self.inputs.values() if loop.memory_of(own) == memory]
        self.written.update(given)
        if not given and memory not in self.before:
            base = internals.base_of(tensor)
            # After `buffer.data = ...`, a tensor that is saved has other memory.
            if not any(saved.target is base for saved in self.before.values()):
                self.before[memory] = SavedValues(base)

    def suspend(self) -> None:
        """Put the model back as this sequence found it."""
        with watched_by(None):
            self.after = {key: type(saved)(saved.target) for key, saved in self.before.items()}
            for restore in self.before.values():
                restore()

    def resume(self) -> None:
        with watched_by(None):
            for restore in self.after.values():
                restore()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or self.journal.is_paused:
            return func(*args, **(kwargs or {}))
        kwargs, escaped = kwargs or {}, self.batch.escaped
        if self.observe is not None:
            self.observe(func, args, trees.tensors_in((args, kwargs)))
        if func in QUERIES and args and type(args[0]) is Tensor and args[0] not in escaped:
            # NumPy may write into the same memory, and `x.data = y` is a write.
            if func is Tensor.numpy or writes.targets_of(func, args, kwargs):
                self._before_write(args[0])
            answer = func(*args, **kwargs)
            if type(answer) is float:
                self.numbers[id(answer)] = answer, args[0]
            return answer
        tensors: list[Any] = []
        symbols: list[Any] = []
        trees.collect_arguments((*args, *kwargs.values()) if kwargs else args, tensors, symbols)
        if symbols or Sequences in map(type, tensors):
            args, kwargs = trees.map_arguments(self._own, (args, kwargs))
            tensors = list(map(self._own, tensors))
        if escaped and any(tensor in escaped for tensor in tensors):
            self.batch.diverge("it uses a tensor that another module has kept", whole_model=True)
        targets = writes.targets_of(func, args, kwargs)
        for target in targets:
            self._before_write(target)
        try:
            result = self._compute(func, args, kwargs)
        except Exception:
            self.has_failed_op = True
            raise
        shared = [loop.memory_of(tensor) for tensor in tensors if not self.has_made(tensor)]
        for output in result if isinstance(result, tuple | list) else (result,):
            if isinstance(output, Tensor) and not (shared and loop.memory_of(output) in shared):
                self.made[id(output)] = weakref.ref(output)
        self.formulas.record(result, func, (args, kwargs), tensors, targets)
        if self.batch.is_one_call and not self.is_trial:
            operands = [(tensor, self.role_of(tensor)) for tensor in tensors]
            for made in targets or (result if isinstance(result, tuple) else (result,)):
                if isinstance(made, Tensor):
                    self.roles[made] = role_after(name_of(func), args, operands, made)
        return result

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _NOTICED:
            return self._noticed(func, args, kwargs)
        if self.is_steady:
            args, kwargs = draws.without_dropout(func, args, kwargs)
        is_on_weight = draws.is_dropout(func) and bool(args) and isinstance(args[0], nn.Parameter)
        if draws.is_draw(func) or is_on_weight:
            source = draws.generator_of(kwargs)
            return self.draws.make(source, lambda: func(*args, **kwargs), args)
        return func(*args, **kwargs)

    def _noticed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is torch.batch_norm_stats:
            loop.refuse_across_processes(func.__name__)
        if func is windows.rfpad_op:
            layer, behavior = args[:2]
            if self.why_alone and engine.cached_plan(behavior, layer).depends_on_padding:
                raise windows.refusal_of_old_layer(behavior, f", because {self.why_alone}")
            return engine.run_observed(*args, **kwargs)
        given = norms.NormArguments.of(func, args, kwargs)
        if given.training and func in norms.BATCH_NORMS and self.meet is not None:
            return self.meet(self, args[0] if args else kwargs["input"], given)
        for statistic in given.statistics if given.training else ():
            self._before_write(statistic)
        if self.is_trial and given.training and func in norms.BATCH_NORMS and args:
            x = args[0]
            if x.dim() > 1 and x.numel() == x.shape[1]:  # torch refuses one cell for each channel
                return func(torch.cat([x, x]), *args[1:], **kwargs)[:1]
        return func(*args, **kwargs)
