"""Runs the function of `batch_map` on several inputs at once, where that gives the loop's results.

No axis of an input holds a batch, so the function sees the very shapes that it sees in the loop.
"""

import collections
import contextlib
import copy
import math
import threading
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.errors import Divergence, Restart
from rfpad.torch.ragged.following import loop, strategy
from rfpad.torch.ragged.following.dispatch import FollowingMode
from rfpad.torch.ragged.mapping.state import RandomState, State, count_weights
from rfpad.torch.ragged.rules import norms
from rfpad.torch.ragged.running import hooks, patches
from rfpad.torch.ragged.running.call import ModelCall
from rfpad.torch.ragged.running.thread import intercepting_modules, watched_by
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.journal import SavedValues
from rfpad.torch.ragged.values.shapes import Ragged, ragged, sizes_of
from rfpad.torch.ragged.values.sizes import SIZE_TYPES
from rfpad.torch.ragged.values.storage import Apart, Padded
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad_torch import internals

_MOST_KEPT_BYTES = 256 << 20
_TEXTS = (Tensor.__repr__, Tensor.__format__)
_COPIED = (tuple, list, dict, set, frozenset, collections.deque, slice, range, np.generic)


class OrderMattersError(Exception):
    """A call changes what later calls could read, so only the loop has their results."""


class Outcome(NamedTuple):
    results: list[Any]
    largest_bytes: int
    """The size of the largest tensor of one call."""


def is_plain(value: Any) -> TypeGuard[Tensor]:
    """Whether a value is a tensor that can be padded."""
    is_dense = type(value) is Tensor and value.layout == torch.strided
    return is_dense and not value.is_nested and not value.is_quantized


def mixes_rows(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether rfpad would give this op the statistics of the whole batch."""
    return func in norms.BATCH_NORMS and norms.NormArguments.of(func, args, kwargs).training


def run(
    function: Callable[..., Any],
    calls: Sequence[tuple[Any, ...]],
    state: State,
    devices: Iterable[torch.device],
) -> Outcome | None:
    """The results of these calls, or `None` if a batch cannot give them."""
    draws = RandomState(devices)
    call = _Call(len(calls), state, draws)
    try:
        with patches.installed():
            results = call.follow(function, calls)
            if results is None and call.answers:
                results = _with_answers(function, calls, call.answers)
                if state.has_changed() or draws.has_drawn():
                    raise OrderMattersError
    except BaseException:
        draws.restore()
        _restore(state)
        raise
    if results is None:
        draws.restore()
        return None
    return Outcome(results, call.mode.largest_bytes)


def _restore(state: State) -> None:
    if not state.has_changed():
        return
    if threading.active_count() == 1:
        state.restore()
        return
    warnings.warn(
        "an object that the function of batch_map can reach has changed while it ran on a batch. "
        "rfpad goes on with a plain loop, but does not undo the change, since another thread may "
        "have made it. If the function made it, pass batch_size=1.",
        stacklevel=5,
    )


Answer = tuple[nn.Module, list[Any]]
"""A module that the function has called, and its result for each input."""


def _with_answers(
    function: Callable[..., Any], calls: Sequence[tuple[Any, ...]], answers: list[Answer]
) -> list[Any] | None:
    """Call the function on each input, and answer its calls of modules from the batch.

    This serves a function that runs a model, and then works on the result in Python.
    """
    waiting: collections.deque[tuple[nn.Module, Any]] = collections.deque()

    def answer(module: nn.Module, arguments: Any, call: Callable[[], Any]) -> Any:
        if waiting and waiting[0][0] is module:
            return waiting.popleft()[1]
        waiting.clear()
        return call()

    results = []
    # After an error, the loop runs in order, and raises for the first input that fails.
    with contextlib.suppress(Exception), intercepting_modules(answer):
        for row, arguments in enumerate(calls):
            waiting.clear()
            waiting.extend((module, own[row]) for module, own in answers)
            results.append(function(*arguments))
        return results
    return None


class _Mode(FollowingMode):
    """Stops where a batch means something else than the loop does."""

    def __init__(self, batch: SequenceBatch, draws: RandomState) -> None:
        super().__init__()
        self._batch, self._draws = batch, draws
        self.largest_bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        batch = self._batch
        if mixes_rows(func, args, kwargs or {}):
            self.stop()
        if func in _TEXTS and type(args[0]) is Sequences:
            batch.diverge("it makes a text of a tensor")
        result = super().__torch_function__(func, types, args, kwargs)
        found = result if isinstance(result, tuple | list) else (result,)
        tensors = [value for value in found if isinstance(value, Tensor)]
        if tensors and self._draws.torch_has_drawn():
            if type(result) is not Tensor or any(result is value for value in args):
                self.stop()
            # Some models draw a number for LayerDrop, and use it only in training.
            batch.escaped[result] = self.stop
        for tensor in tensors:
            if type(tensor) is Sequences:
                self.largest_bytes = max(self.largest_bytes, _bytes_of(tensor))
                # An op may accept an empty sequence in a batch, and refuse it alone.
                if any(type(size) is Ragged and 0 in size.lengths for size in tensor.extents):
                    batch.diverge("one of its tensors is empty", whole_model=True)
        return result

    def stop(self) -> Any:
        self._batch.diverge(_NOT_AS_IN_LOOP, whole_model=True)


_NOT_AS_IN_LOOP = "it uses random numbers or the statistics of a batch"


def _bytes_of(tensor: Sequences) -> int:
    return math.prod(sizes_of(tensor.extents)) * int(tensor.dtype.itemsize)


class _Call(ModelCall):
    """Follows the function, and keeps the results of the modules that it calls."""

    def __init__(self, count: int, state: State, draws: RandomState) -> None:
        super().__init__(nn.Module(), SequenceBatch(count), may_fall_back=True)
        self._state, self._draws = state, draws
        self.mode = _Mode(self.batch, draws)
        self._kept: list[tuple[nn.Module, _Result]] | None = []
        """`None` once a module has run whose result cannot stand in for its call."""
        self._kept_bytes = 0
        self.answers: list[Answer] = []
        """Set if the function has no batched result, although all its modules so far have one."""

    def follow(
        self, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]
    ) -> list[Any] | None:
        with self._running():
            given: dict[int, Sequence[Tensor]] = {}
            arguments = trees.zip_leaves(lambda _, column: self._joined(column, given), calls)
            inputs, results = State(arguments, self._state), None
            try:
                with watched_by(self.mode):
                    result = function(*arguments)
                if self.batch.divergence is None:
                    results = _Result(result, self._state).for_each(self.batch, given)
            except torch.OutOfMemoryError:
                raise
            except (Exception, Divergence, Restart):
                pass
            divergence, self.batch.divergence = self.batch.divergence, None
            if (
                self._has_had_effects(inputs)
                or getattr(divergence, "reason", "") == _NOT_AS_IN_LOOP
            ):
                raise OrderMattersError
            for module, kept in () if results is not None else self._kept or ():
                if (own := kept.for_each(self.batch, {})) is not None:
                    self.answers.append((module, own))
            return results

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        batch = self.batch
        with patches.without_compiler(), watched_by(None, call=self, batch=batch):
            try:
                yield
            except BaseException:
                batch.journal.undo_since(0)
                raise
            finally:
                batch.is_live, batch.divergence = False, None
                batch.escaped.clear()
                batch.journal.changes.clear()
                # The batch and this call refer to each other, which must not keep tensors alive.
                self._kept = None

    def _joined(self, column: Sequence[Any], given: dict[int, Sequence[Tensor]]) -> Any:
        if not is_plain(column[0]):
            return column[0]
        sizes = zip(*(tensor.shape for tensor in column), strict=True)
        extents = tuple(own[0] if len(set(own)) == 1 else ragged(own) for own in sizes)
        held: Apart | Padded = Apart(column)
        if math.prod(sizes_of(extents)) < strategy.LARGE_ROW:
            held = Padded(held.padded(extents, len(column)))
        value = Sequences.make(self.batch, held, extents, None)
        value.aliases.born, given[id(value)] = 0, column
        return value

    def _has_had_effects(self, inputs: State) -> bool:
        undos = [change.undo for change in self.batch.journal.changes]
        written = {loop.memory_of(undo.target) for undo in undos if isinstance(undo, SavedValues)}
        return (
            any(tensor.aliases.writes for tensor in inputs.tensors if type(tensor) is Sequences)
            or inputs.has_changed()
            or self._draws.has_drawn()
            or self._state.has_memory_in(written)
            or self._state.has_changed()
        )

    def call_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if len(self.stack) > 1 or self._kept is None:
            return self._with_hooks(module, args, kwargs)
        kept, self._kept = self._kept, None
        with watched_by(None):
            given = State((args, kwargs), self._state)
        tensors = [tensor for tensor in given.tensors if type(tensor) is Sequences]
        writes = [tensor.aliases.writes for tensor in tensors]
        result = self._with_hooks(module, args, kwargs)
        with watched_by(None):
            own = _Result(result, self._state)
            self._kept_bytes += sum(map(_bytes_of, own.followed)) * self.batch.count
            aliases = {tensor.aliases for tensor in tensors}
            is_apart = aliases.isdisjoint(tensor.aliases for tensor in own.followed)
            is_apart &= writes == [tensor.aliases.writes for tensor in tensors]
            if is_apart and not given.has_changed() and self._kept_bytes <= _MOST_KEPT_BYTES:
                self._kept = [*kept, (module, own.frozen())] if own.is_known else None
        return result

    def _with_hooks(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """A hook is a part of the function, and sees what it sees in the loop."""
        if not hooks.has_hooks(module):
            return self._forward(module, args, kwargs)
        journal = self.batch.journal
        return hooks.call_with_hooks(module, args, kwargs, self._forward, hooks.directly, journal)

    def alone(
        self, module: nn.Module, forward: Callable[..., Any], arguments: Any, reason: str
    ) -> Any:
        norms = [layer for layer in module.modules() if isinstance(layer, internals.BatchNorm)]
        if any(norm.training or norm.running_mean is None for norm in norms):
            self.mode.stop()
        if 2 * count_weights(module.parameters()) > self._state.weight_cells:
            self.batch.diverge(f"the loop is faster, since {reason}", whole_model=True)
        result = super().alone(module, forward, arguments, reason)
        with watched_by(None):
            if self._draws.torch_has_drawn():
                self.mode.stop()
        return result


class _Result:
    """What a function or a module has returned for the batch."""

    def __init__(self, value: Any, state: State) -> None:
        self._value, self._state = value, state
        parts = State(value, state)
        self._shared = {key: part for key, part in parts.objects.items() if key in state.objects}
        self._own = [part for key, part in parts.objects.items() if key not in state.objects]
        self.followed = [part for part in self._own if type(part) is Sequences]
        self.is_known = parts.is_visible and all(map(_can_be_copied, self._own))
        """Whether it has no part, such as a closure, that could hide a tensor of the batch."""

    def frozen(self) -> "_Result":
        """A copy that later writes do not reach."""
        copies = {id(part): part.frozen() for part in self.followed}
        copies |= {id(part): part for part in self._own if type(part) in SIZE_TYPES}
        copies |= {id(part): part.clone() for part in self._own if type(part) is Tensor}
        return _Result(copy.deepcopy(self._value, self._shared | copies), self._state)

    def for_each(
        self, batch: SequenceBatch, given: dict[int, Sequence[Tensor]]
    ) -> list[Any] | None:
        """Each input's own copy. `given` has the tensors that the followed inputs stand for."""
        if not self.is_known or any(part in batch.escaped for part in self._own):
            return None
        columns: dict[int, Sequence[Any]] = {}
        for part in self._own:
            if type(part) in SIZE_TYPES:
                columns[id(part)] = part.values
            elif id(part) in given:
                columns[id(part)] = given[id(part)]
            elif isinstance(part, Tensor):
                rows = part.rows() if type(part) is Sequences else [part] * batch.count
                # A view would keep the whole batch alive, and be saved with it.
                columns[id(part)] = [row.clone() for row in rows]
        if id(self._value) in columns:
            return list(columns[id(self._value)])
        return [
            copy.deepcopy(
                self._value, self._shared | {key: own[row] for key, own in columns.items()}
            )
            for row in range(batch.count)
        ]


def _can_be_copied(part: Any) -> bool:
    kind = type(part)
    if kind in (Sequences, Tensor, *SIZE_TYPES) or issubclass(kind, (*_COPIED, type)):
        return True
    if kind is np.ndarray:
        return not part.dtype.hasobject
    is_code = callable(part) or kind is types.ModuleType
    return not is_code and not issubclass(kind, Tensor) and kind.__new__ is object.__new__
