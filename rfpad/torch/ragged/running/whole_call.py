"""A call from the user's padded arguments to the user's padded results."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from rfpad import engine
from rfpad.torch.layers.base import VersionedLayer
from rfpad.torch.ragged import trees
from rfpad.torch.ragged.alone.fallback import SequenceError
from rfpad.torch.ragged.alone.sequence_run import SequenceRun
from rfpad.torch.ragged.alone.trials import TrialError, findings_about, trial
from rfpad.torch.ragged.boundary import choosing, given_lengths, outputs
from rfpad.torch.ragged.boundary.arguments import Arguments
from rfpad.torch.ragged.boundary.options import Options as Options
from rfpad.torch.ragged.boundary.splitting import PerSequence, Splitter
from rfpad.torch.ragged.errors import (
    Divergence,
    LengthsError,
    Restart,
    UnjoinableError,
    refuse_to_compile,
)
from rfpad.torch.ragged.following import statistics
from rfpad.torch.ragged.following.dispatch import FollowingMode
from rfpad.torch.ragged.rules.windows import depends_on_padding
from rfpad.torch.ragged.running import patches
from rfpad.torch.ragged.running.call import ModelCall
from rfpad.torch.ragged.running.thread import watched_by
from rfpad.torch.ragged.running.turns import Turn, take_turns
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.journal import SavedItems
from rfpad_torch import internals


class _FirstLayer(BaseException):
    """Ends a rehearsal."""

    def __init__(self, misreads: bool) -> None:
        self.misreads = misreads


class WholeCall:
    """One call of a scope's model. `source` names the argument that gave the lengths."""

    def __init__(
        self, scopes: list[Any], forward: Callable[..., Any], options: Options, source: str = ""
    ) -> None:
        self._scopes, self._forward, self._options, self._source = scopes, forward, options, source
        self._model: nn.Module = scopes[-1].model
        self._before_change: Callable[[], None] = lambda: None
        self._left = options.side == "left"

    def run(self, n: NDArray[Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, str]]:
        """The model's result, and the modules that ran once per sequence."""
        if internals.is_jit_tracing():
            refuse_to_compile()

        def run(turn: Turn) -> tuple[Any, dict[str, str]]:
            self._before_change = turn.take
            return self._run_any_way(self.take_apart(n, args, kwargs), turn)

        with patches.installed(), patches.without_compiler():
            (result, edits), one_by_one = take_turns(self._model, run)
        for key, added in edits.items():
            given = args[key] if isinstance(key, int) else kwargs[key]
            (given.update if isinstance(given, dict) else given.extend)(added)
        return result, one_by_one

    def _run_any_way(self, splitter: Splitter, turn: Turn) -> tuple[Any, dict[str, str]]:
        keeps_padding = self._has_old_layers()
        try:
            try:
                return self._run(splitter, turn, keeps_padding)
            except Restart:
                keeps_padding = True
                return self._run(splitter, turn, keeps_padding)
        except UnjoinableError:
            # A loss may take counts into Python, as in float(correct) / float(total). If the model
            # returns nothing else, those can be the counts of the whole batch.
            with contextlib.suppress(Divergence, UnjoinableError):
                return self._run(splitter, turn, keeps_padding, answers_for_batch=True)
            raise

    def take_apart(self, n: NDArray[Any], args: Any, kwargs: dict[str, Any]) -> Splitter:
        """Decide which axes of which arguments hold the batch and the padding."""
        arguments = Arguments(self._forward, args, kwargs, len(n), self._source)
        shape, axes = arguments.input.shape, self._options.axes
        choices = given_lengths.choices(n, shape, axes, left=self._left)
        splitters = [Splitter(arguments, each, left=self._left) for each in choices]
        splitter = choosing.choose_axes(splitters, self._rehearse, self._try)
        splitter.check_masks()
        choosing.choose_readings(self._model, splitter, self._try)
        return splitter

    def _try(self, arguments: tuple[Any, dict[str, Any]]) -> Any:
        run = SequenceRun(SequenceBatch(1), 0, copies=1)
        run.scopes, run.before_change = list(self._scopes), self._before_change
        run.enter(self._model)
        return trial(run, lambda: self._with_edits(*arguments[0], **arguments[1]))

    def _rehearse(self, splitter: Splitter) -> bool | None:
        """Whether the first layer takes a ragged axis for its features, if one is reached."""

        def stop(misreads: bool) -> None:
            raise _FirstLayer(misreads)

        try:
            with self._new_call(splitter) as call, torch.no_grad(), torch.random.fork_rng([]):
                call.is_rehearsal = call.may_fall_back = True
                call.batch.before_layer = stop
                self._follow(call, *splitter.followed(call.batch))
                call.batch.journal.undo_since(0)
        except _FirstLayer as layer:
            return layer.misreads
        except (Restart, LengthsError):
            pass
        return None

    @contextlib.contextmanager
    def _new_call(self, splitter: Splitter, keeps_padding: bool = False) -> Iterator[ModelCall]:
        batch = SequenceBatch(splitter.count, left=self._left, keeps_padding=keeps_padding)
        call = ModelCall(self._model, batch, may_fall_back=self._options.fallback)
        call.scopes, call.before_change = list(self._scopes), self._before_change
        # Forward gradients are off in a reentrant checkpoint, which is no part of the model.
        outside = internals.set_forward_grad_enabled(not torch.is_inference_mode_enabled())
        with outside, watched_by(None, call=call, batch=batch, row=None, run=None):
            try:
                yield call
            except BaseException:
                batch.journal.undo_since(0)
                raise
            finally:
                batch.is_live, batch.divergence = False, None
                call.before_change = lambda: None
                batch.shadows.clear()
                batch.escaped.clear()
                batch.journal.changes.clear()

    def _follow(self, call: ModelCall, args: Any, kwargs: dict[str, Any]) -> tuple[Any, str | None]:
        for _, each in trees.walk((args, kwargs)):
            if type(each) is PerSequence:
                return None, f"its argument {each.name} has a Python object for each sequence"
        call.save_module(self._model, is_changing=False)
        with watched_by(FollowingMode()):
            return call.attempt(self._model, self._with_edits, args, kwargs)

    def _with_edits(self, /, *args: Any, **kwargs: Any) -> tuple[Any, dict[Any, Any]]:
        """The model's result, and what it has added to the lists and dicts that it was given."""
        named: dict[Any, Any] = dict(enumerate(args)) | kwargs
        saved = {k: SavedItems(v.copy()) for k, v in named.items() if type(v) in (list, dict)}
        named |= {key: each.target for key, each in saved.items()}
        result = self._forward(*map(named.get, range(len(args))), **{k: named[k] for k in kwargs})
        edits: dict[Any, Any] = {}
        for key, each in saved.items():
            if each.has_changed() and isinstance(each.items, dict):
                edits[key] = {k: v for k, v in each.target.items() if v is not each.items.get(k)}
            elif each.has_changed():
                edits[key] = each.target[len(each.items) :]
        return result, edits

    def _has_old_layers(self) -> bool:
        """A guess that saves a restart. Each call with padding corrects it."""
        findings = findings_about(self._model)
        if "old layers" not in findings:
            findings["old layers"] = any(
                depends_on_padding(engine.cached_plan(each.behavior, each._recipe.layer))
                for each in self._model.modules()
                if isinstance(each, VersionedLayer) and hasattr(each, "_recipe")
            )
        return bool(findings["old layers"])

    def _run(
        self, splitter: Splitter, turn: Turn, keeps_padding: bool, answers_for_batch: bool = False
    ) -> tuple[Any, dict[str, str]]:
        with self._new_call(splitter, keeps_padding) as call:
            batch = call.batch
            batch.answers_for_batch = answers_for_batch
            arguments = splitter.followed(batch)
            result, reason = self._follow(call, *arguments)
            if reason is None:
                try:
                    result = self._for_user(batch, result, ran_alone=False)
                    statistics.settle(batch)
                except Divergence as divergence:
                    reason, batch.divergence = divergence.reason, None
            turn.check()
            if reason is not None and answers_for_batch:
                raise Divergence(reason)
            if reason is not None:
                batch.journal.undo_since(0)
                batch.escaped.clear()
                result = self._alone(call, splitter, arguments, reason)
            turn.check()
            outputs.settle_attributes(batch, int(splitter.ragged.lengths.prod(1).argmax()))
            if splitter.has_padding:
                findings_about(self._model)["old layers"] = batch.ran_old_layer
            return result, call.one_by_one

    def _for_user(self, batch: SequenceBatch, result: Any, *, ran_alone: bool) -> Any:
        fill = self._options.fill
        fill = None if batch.ran_old_layer and not fill else fill or 0
        return outputs.for_user(batch, result, fill, ran_alone=ran_alone)

    def _alone(self, call: ModelCall, splitter: Splitter, arguments: Any, reason: str) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            own = trees.map_leaves(lambda e: e() if type(e) is PerSequence else e, (args, kwargs))
            return self._with_edits(*own[0], **own[1])

        try:
            result = call.alone(self._model, forward, arguments, reason)
            return self._for_user(call.batch, result, ran_alone=True)
        except Divergence as divergence:
            raise UnjoinableError(
                f"the model has to run once per sequence, because {reason}. That fails: "
                f"{divergence.reason}. Return tensors only, or call the model on each sequence."
            ) from None
        except SequenceError as failure:
            error, row = failure.__cause__, failure.row
        assert error is not None
        lengths = splitter.ragged.lengths[row].tolist()
        if lengths != splitter.sizes:
            with contextlib.suppress(TrialError):
                self._try(splitter.alone(row, lengths=splitter.sizes))
                raise LengthsError(
                    f"sequence {row} has no result alone: the model runs at the padded size "
                    f"{splitter.sizes}, but at the size {lengths} it raises {error!r}. If the "
                    "model needs its padding, no sequence could run alone; call it outside lengths."
                ) from error
        raise error
