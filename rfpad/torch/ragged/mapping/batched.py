"""Runs the function of `batch_map` on several inputs at once, where that gives the loop's results.

No axis of an input holds a batch, so the function sees the very shapes that it sees in the loop.
"""

import collections
import contextlib
import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from rfpad.torch.layers import kinds
from rfpad.torch.ragged import hooks, trees
from rfpad.torch.ragged.calls import patches
from rfpad.torch.ragged.calls.model_call import ModelCall
from rfpad.torch.ragged.dispatch import loop, strategy
from rfpad.torch.ragged.dispatch.dispatcher import FollowingMode
from rfpad.torch.ragged.errors import Divergence, Restart
from rfpad.torch.ragged.mapping.draws import RandomState
from rfpad.torch.ragged.mapping.results import Result
from rfpad.torch.ragged.mapping.state import State, count_weights
from rfpad.torch.ragged.rules import norms
from rfpad.torch.ragged.thread import intercepting_modules, watched_by
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.journal import SavedValues
from rfpad.torch.ragged.values.shapes import Ragged, ragged, sizes_of
from rfpad.torch.ragged.values.storage import Apart, Padded
from rfpad.torch.ragged.values.tensor import Sequences

_MOST_KEPT_BYTES = 256 << 20
_TEXTS = (Tensor.__repr__, Tensor.__format__)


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
    """Whether the rows would share this op's statistics, or a generator that it is given."""
    if kwargs.get("generator") is not None:
        return True
    return func in norms.BATCH_NORMS and norms.NormArguments.of(func, args, kwargs).training


def run(
    function: Callable[..., Any],
    calls: Sequence[tuple[Any, ...]],
    state: State,
    devices: Iterable[torch.device],
) -> Outcome | None:
    """The results of these calls, or `None` if a batch cannot give them. It leaves no trace."""
    draws = RandomState(devices)
    call = Call(len(calls), state, draws)
    try:
        with patches.installed():
            results, answers = call.follow(function, calls)
            if answers:
                results = _with_answers(function, calls, answers)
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
        self.has_stopped = False
        """Whether the function has done what no batch can do as the loop does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        batch = self._batch
        if mixes_rows(func, args, kwargs or {}):
            self.stop()
        if func in _TEXTS and type(args[0]) is Sequences:
            batch.diverge("it makes a text of a tensor")
        try:
            result = super().__torch_function__(func, types, args, kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            batch.diverge("an op fails, and its caller may handle that for one input only")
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
        self.has_stopped = True
        self._batch.diverge("it uses random numbers or a batch's statistics", whole_model=True)


def _writes(arguments: State) -> list[int]:
    return [tensor.aliases.writes for tensor in arguments.tensors if type(tensor) is Sequences]


def _bytes_of(tensor: Sequences) -> int:
    return math.prod(sizes_of(tensor.extents)) * int(tensor.dtype.itemsize)


class Call(ModelCall):
    """Follows the function, and keeps the results of the modules that it calls."""

    def __init__(self, count: int, state: State, draws: RandomState) -> None:
        super().__init__(nn.Module(), SequenceBatch(count), may_fall_back=True)
        self._state, self._draws = state, draws
        self.mode = _Mode(self.batch, draws)
        self._kept: list[tuple[nn.Module, Result]] | None = []
        """`None` once a module has run whose result cannot stand in for its call."""
        self._kept_bytes = 0

    def follow(
        self, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]
    ) -> tuple[list[Any] | None, list[Answer]]:
        """The function's results. Failing that, those of its modules, if all of them have one."""
        with self._running():
            given: dict[int, Sequence[Tensor]] = {}
            with torch.enable_grad():  # the function may turn gradients on
                arguments = trees.zip_leaves(lambda _, column: self._joined(column, given), calls)
            inputs, results = State(arguments, self._state), None
            try:
                with watched_by(self.mode):
                    result = function(*arguments)
                if self.batch.divergence is None:
                    results = Result(result, self.batch, self._state).per_input(given)
            except torch.OutOfMemoryError:
                raise
            except (Exception, Divergence, Restart):
                pass  # A plain call raises the function's own error, if there is one.
            if self._has_had_effects(inputs):
                raise OrderMattersError
            kept = self._kept if results is None and self._kept else []
            return results, [(module, own.per_input({}) or []) for module, own in kept]

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        batch = self.batch
        with patches.without_compiler(), watched_by(None, call=self, batch=batch):
            try:
                with batch.live():
                    yield
            finally:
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

    def _written(self) -> set[int]:
        """The memory of each plain tensor that has been written into."""
        undos = [change.undo for change in self.batch.journal.changes]
        saved = [undo.target for undo in undos if isinstance(undo, SavedValues)]
        return {*self.batch.shadows, *map(loop.memory_of, saved)}

    def _has_had_effects(self, inputs: State) -> bool:
        return (
            self.mode.has_stopped
            or any(_writes(inputs))
            or inputs.has_changed()
            or self._draws.has_drawn()
            or self._state.has_memory_in(self._written())
            or self._state.has_changed()
        )

    def call_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if len(self.stack) > 1 or self._kept is None:
            return self._with_hooks(module, args, kwargs)
        kept, self._kept = self._kept, None
        with watched_by(None):
            given = State((args, kwargs), self._state)
            writes = _writes(given)
        result = self._with_hooks(module, args, kwargs)
        with watched_by(None):
            own = Result(result, self.batch, self._state)
            self._kept_bytes += sum(map(_bytes_of, own.followed)) * self.batch.count
            has_effects = writes != _writes(given) or given.has_changed()
            has_effects = has_effects or given.has_memory_in(self._written())
            fits = self._kept_bytes <= _MOST_KEPT_BYTES
            if fits and own.is_known and own.is_apart_from(given) and not has_effects:
                self._kept = [*kept, (module, own.frozen())]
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
        if any(map(kinds.uses_batch_statistics, module.modules())):
            self.mode.stop()
        if 2 * count_weights(module.parameters()) > self._state.weight_cells:
            self.batch.diverge(f"the loop is faster, since {reason}", whole_model=True)
        result = super().alone(module, forward, arguments, reason)
        with watched_by(None):
            if self._draws.torch_has_drawn():
                self.mode.stop()
        return result
