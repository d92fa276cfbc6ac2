"""Follows the modules of one model call, and falls back where they cannot be followed."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from rfpad.torch.ragged import hooks, places, trees
from rfpad.torch.ragged.calls import helpers, showing, type_tests, whole_numbers
from rfpad.torch.ragged.dispatch.dispatcher import is_in_custom_function, recovered
from rfpad.torch.ragged.errors import Divergence, LengthsError, is_final
from rfpad.torch.ragged.fallback.group_run import GroupRun
from rfpad.torch.ragged.fallback.groups import UngroupableError, run_in_groups
from rfpad.torch.ragged.fallback.module_run import SequenceError, run_alone
from rfpad.torch.ragged.fallback.sequence_run import SequenceRun
from rfpad.torch.ragged.rules import recurrent
from rfpad.torch.ragged.thread import watched_by
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.journal import SavedItems, containers_of, mutable_parts
from rfpad.torch.ragged.values.padding import split
from rfpad.torch.ragged.values.shapes import has_padding
from rfpad.torch.ragged.values.sizes import SIZE_TYPES
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad.torch.scopes import scope_of
from rfpad_torch import internals

_ATOMS = frozenset({Sequences, Tensor, type(None), bool, int, float, str})


class ModelCall:
    """One call of a model. Each thread has its own."""

    def __init__(self, model: nn.Module, batch: SequenceBatch, *, may_fall_back: bool) -> None:
        self.model, self.batch, self.may_fall_back = model, batch, may_fall_back
        self.stack: list[nn.Module] = [model]
        self.scopes: list[Any] = []
        """The scopes whose modules are running."""
        self.one_by_one: dict[str, str] = {}
        self.is_rehearsal = False
        """Whether the call only shows what the model would do. It fires no hooks."""
        self.ran_alone: dict[nn.Module, str] = {}
        """The modules that ran once per sequence, with the reasons."""
        self.planned: dict[nn.Module, str] = {}
        """The modules that go straight to that, because a rehearsal has shown that they must."""
        self.risks_hooks = False
        """Whether the sequences could disagree in a module after hooks inside it have fired."""
        self.has_repeated_hooks = False
        self._helper = 0, ""
        """The depth in `stack` and the name of the helper function that is running as a part."""
        self.int_depth = 0
        """The depth in `stack` at which `int()` may give a number for each sequence."""
        self.skips_checkpoints = False
        """Whether it has only some sequences, which could not repeat a batch norm alone."""
        self._failure: BaseException | None = None
        self.line = ""
        """The line of the model that made the most recent module run once per sequence."""
        self._hooks, self._hooks_before = 0, [0]
        """How many modules with hooks have been called: so far, and before each running module."""
        self.before_change: Callable[[], None] = lambda: None
        """Called before the model sets an attribute, which other threads could see."""
        batch.report, batch.place = self.report, self.place
        batch.is_training = lambda: batch.is_one_call and self.stack[-1].training
        batch.on_question, batch.show = self._note_question, showing.for_observer

    def _note_question(self) -> None:
        self.risks_hooks |= self._hooks > self._hooks_before[-1]

    @functools.cached_property
    def _names(self) -> dict[nn.Module, str]:
        return {module: name for name, module in self.model.named_modules()}

    def _running_name(self) -> str:
        name = next(self._names[part] for part in reversed(self.stack) if part in self._names)
        depth, helper = self._helper
        return f"{name}.{helper}".lstrip(".") if depth == len(self.stack) else name

    def place(self) -> str:
        return f"{self._running_name() or 'the model'} ({type(self.stack[-1]).__name__})"

    def report(self, reason: str) -> None:
        """Note that the running module, or an op in it, runs once per sequence."""
        if not self.may_fall_back:
            raise LengthsError(
                f"{self.place()} would have to run once per sequence, because {reason}"
                f"{places.at(self.line or places.current_line())}. Allow that with fallback=True."
            )
        name = self._running_name()
        if name not in self.one_by_one:
            self.one_by_one[name] = reason
            self.batch.journal.add(functools.partial(self.one_by_one.pop, name))

    def save_module(self, module: nn.Module, *, is_changing: bool) -> None:
        if is_changing:
            self.before_change()
        for container in containers_of(module, is_changing=is_changing):
            self.batch.journal.add(SavedItems(container))

    def call_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if not hooks.has_hooks(module):
            return self._forward(module, args, kwargs)
        batch = self.batch
        self._hooks += is_observed(module)
        invoke = None if self.is_rehearsal else functools.partial(showing.invoke, batch)
        return hooks.call_with_hooks(module, args, kwargs, self._forward, invoke, batch.journal)

    def call_helper(self, helper: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a function as a part of the running module. What trials find is its own."""
        batch, before = self.batch, (self._helper, self.batch.purpose)
        self._helper = len(self.stack) + 1, helper.__name__
        batch.purpose = batch.purpose, helper.__code__
        try:
            result = self._part(self.stack[-1], helper, args, kwargs)
        finally:
            self._helper, batch.purpose = before
        if any(type(part) in SIZE_TYPES for _, part in trees.walk(result)):
            # A joined number does not tell a batch size from a length, so it cannot be a shape.
            batch.diverge(f"{helper.__name__}() returns a number for each sequence")
        return result

    def _forward(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        scope, forward = scope_of(module), module.forward
        if scope is not None and scope not in self.scopes:
            forward = functools.partial(scope.run_inside, forward)
        if self.batch.is_one_call:
            args, kwargs = recurrent.with_split_state(module, args, kwargs, self._split_state)
        return self._part(module, forward, args, kwargs)

    def _part(
        self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        batch, journal = self.batch, self.batch.journal
        if batch.has_gradients and is_in_custom_function():
            batch.diverge("it calls a custom autograd Function")
        mark, outer, size_was_read = len(journal.changes), journal.started, batch.size_was_read
        journal.started = journal.clock = journal.clock + 1
        self.stack.append(module)
        self._hooks_before.append(self._hooks)
        try:
            result, reason = self.attempt(module, forward, args, kwargs, outer)
            if reason is None:
                return result
            with watched_by(None):
                self.refuse_shards(module, reason)
                journal.undo_since(mark)
                batch.size_was_read = size_was_read
                return self._alone_inside(module, forward, (args, kwargs), reason)
        finally:
            self.stack.pop()
            self._hooks_before.pop()
            journal.started = outer
            journal.forget_since(mark)

    def _split_state(self, state: Tensor, axis: int, rows: int) -> Tensor:
        if rows != 1 or state.shape[axis] != self.batch.count:
            return state
        with watched_by(None):
            return split(self.batch, state, {}, axis, left=False)

    def refuse_shards(self, module: nn.Module, reason: str) -> None:
        """A sharded module gathers its weights in step with the other ranks, once for each call."""
        if any(internals.is_sharded(part) for part in module.modules() if part is not module):
            raise LengthsError(
                f"{self.place()} would have to run once per sequence, because {reason}"
                f"{places.at(self.line)}. It cannot, since modules inside it are sharded. Shard "
                "only that module as a whole, or use DistributedDataParallel."
            )

    def attempt(
        self, module: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any], born: int = 0
    ) -> tuple[Any, str | None]:
        """The result of following a module, or else the reason why it must run per sequence.

        `born` is when the caller started, whose containers the arguments are.
        """
        batch = self.batch
        mark, size_was_read = len(batch.journal.changes), batch.size_was_read
        result, first = self._attempt_once(module, forward, args, kwargs, born)
        if first is None:
            return result, None

        def undo() -> None:
            with watched_by(None):
                batch.journal.undo_since(mark)
            batch.size_was_read = size_was_read

        line, tried = self.line, list[Any]()
        with contextlib.ExitStack() as remedies:
            while (remedy := self._remedy(module, tried)) is not None:
                undo()
                remedies.enter_context(remedy)
                result, reason = self._attempt_once(module, forward, args, kwargs, born)
                if reason is None:
                    return result, None
        self.line, answers = line, self._take_answers()
        needs_whole = batch.keeps_padding or batch.keeps_rows or batch.shadows
        if answers is not None and self._may_fall_back_in_part() and not needs_whole:
            undo()
            with contextlib.suppress(UngroupableError), watched_by(None):
                return self._in_groups(module, forward, (args, kwargs), first, answers), None
        return None, first

    def _take_answers(self) -> tuple[Any, ...] | None:
        """The answers behind the failure. It is dropped, since it may keep a checkpoint open."""
        answers, self._failure = getattr(self._failure, "answers", None), None
        return answers

    def _may_repeat(self) -> bool:
        """Whether the running module can start again on the batch, unnoticed by any hook."""
        return self._hooks == self._hooks_before[-1] and self.batch.before_layer is None

    def _may_fall_back_in_part(self) -> bool:
        return self.may_fall_back and self.batch.is_one_call and self._may_repeat()

    def _remedy(
        self, module: nn.Module, tried: list[Any]
    ) -> contextlib.AbstractContextManager[None] | None:
        """A block in which the running module may get past the place where it has just failed."""
        function = whole_numbers.behind(self._failure) if self._may_repeat() else None
        if function is not None and function.__qualname__ not in tried:
            tried.append(function.__qualname__)
            return whole_numbers.followed_in(function, self)
        helper = helpers.behind(self._failure, module) if self._may_fall_back_in_part() else None
        if helper is not None and helper not in tried:
            tried.append(helper)
            return helpers.as_part(helper, self)
        return None

    def _in_groups(
        self, module: nn.Module, forward: Any, arguments: Any, reason: str, answers: Any
    ) -> Any:
        def follow(run: GroupRun) -> Any:
            call = _GroupCall(self, run)
            with watched_by(run, call=call, batch=run.group):
                return call._part(module, forward, *run.arguments)

        self.refuse_shards(module, reason)
        arguments = trees.map_leaves(functools.partial(recovered, self.batch), arguments)
        is_root = len(self.stack) == 1
        result = run_in_groups(self.batch, module, follow, arguments, answers, is_root=is_root)
        self.report(reason)
        return result

    def _attempt_once(
        self, module: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any], born: int
    ) -> tuple[Any, str | None]:
        batch, self._failure = self.batch, None
        self.save_module(module, is_changing=False)
        for argument in (*args, *kwargs.values()):
            for part in () if type(argument) in _ATOMS else mutable_parts(argument):
                batch.journal.add(SavedItems(part), born)
        if batch.divergence is not None:
            raise batch.divergence  # the caller's code has swallowed it
        if isinstance(module, torch.jit.ScriptModule):
            return None, "it is TorchScript, which rfpad cannot see into"
        if module in self.planned:
            return None, self.planned[module]
        if type_tests.tests_exact_types(module, forward):
            return None, "its Python code tests for the exact type of a number or a tensor"
        result, failure = None, None
        try:
            result = forward(*args, **kwargs)
        except Divergence as divergence:
            batch.divergence = self._failure = divergence
        except Exception as error:
            if is_final(error):
                raise
            self.line, self._failure = places.line_of_error(error), error
            text = str(error).partition("\n")[0][:200]
            failure = f"it cannot be followed on the batch ({type(error).__name__}: {text})"
        if batch.divergence is None:
            return result, failure
        if batch.divergence.whole_model:
            self._failure = None
            if len(self.stack) > 1:
                raise batch.divergence
        reason, self.line, batch.divergence = batch.divergence.reason, batch.divergence.line, None
        return None, reason

    def _alone_inside(
        self, module: nn.Module, forward: Callable[..., Any], arguments: Any, reason: str
    ) -> Any:
        arguments = trees.map_leaves(functools.partial(recovered, self.batch), arguments)
        try:
            return self.alone(module, forward, arguments, reason)
        except SequenceError as error:
            # The caller's code may handle the error, and then it does so for that sequence only.
            self.batch.diverge(f"{self.place()} raises {error.__cause__!r} for one sequence")

    def alone(
        self, module: nn.Module, forward: Callable[..., Any], arguments: Any, reason: str
    ) -> Any:
        if len(self.stack) > 1 and (self.batch.before_layer or self.batch.shadows):
            self.batch.diverge(reason, whole_model=True)
        self.refuse_shards(module, reason)
        self.report(reason)
        if self._helper[0] != len(self.stack):
            self.ran_alone[module] = reason
        self.has_repeated_hooks |= self._hooks > self._hooks_before[-1]
        inputs = [x for x in trees.tensors_in(arguments) if type(x) is Sequences]
        is_padded = any(has_padding(x.extents) for x in inputs)
        why, scopes = f"{self.place()} does, since {reason}", list(self.scopes)

        def prepare(run: SequenceRun) -> None:
            run.before_change = self.before_change
            run.scopes, run.is_silent = list(scopes), run.is_trial or self.is_rehearsal
            run.why_alone = why if is_padded and not run.is_trial else None

        is_root = len(self.stack) == 1
        return run_alone(self.batch, module, forward, arguments, prepare, is_root=is_root)


class _GroupCall(ModelCall):
    """Follows the sequences that take one branch. No module falls back by itself in here."""

    def __init__(self, outer: ModelCall, run: GroupRun) -> None:
        super().__init__(outer.model, run.group, may_fall_back=False)
        self.stack = run.stack = outer.stack[:-1]
        self.scopes, self.before_change = list(outer.scopes), outer.before_change
        self.is_rehearsal, self.skips_checkpoints = outer.is_rehearsal, run.skips_checkpoints
        self.batch.report = lambda reason: None

    def call_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        def refuse(*_: Any) -> NoReturn:
            self.batch.diverge("a hook could not tell which sequences it gets")

        return hooks.call_with_hooks(
            module, args, kwargs, self._forward, refuse, self.batch.journal
        )

    def _split_state(self, state: Tensor, axis: int, rows: int) -> Tensor:
        if rows == 1 and state.shape[axis] == self.batch.whole.count:
            self.batch.diverge("it keeps a state with a row for each sequence")
        return state

    def _part(
        self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if self.batch.has_gradients and is_in_custom_function():
            self.batch.diverge("it calls a custom autograd Function")
        self.stack.append(module)
        try:
            result, reason = self._attempt_once(module, forward, args, kwargs, born=1)
        finally:
            self.stack.pop()
        if reason is not None:
            self.batch.diverge(reason, answers=self._take_answers())
        return result


def is_observed(module: nn.Module) -> bool:
    """Whether it has forward hooks that are not a library's own part of the model."""
    if not hooks.has_hooks(module):
        return False
    found = (*internals.hooks_before(module), *internals.hooks_after(module))
    return any(map(hooks.is_users, found))
