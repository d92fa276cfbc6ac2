"""A call from the user's padded arguments to the user's padded results."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import nn

from rfpad import given_lengths
from rfpad.torch.layers import kinds
from rfpad.torch.ragged import places, trees
from rfpad.torch.ragged.boundary import (
    attributes,
    checking,
    choosing,
    merged,
    outputs,
    results,
    rows,
)
from rfpad.torch.ragged.boundary.arguments import Arguments
from rfpad.torch.ragged.boundary.options import Options as Options
from rfpad.torch.ragged.boundary.results import Results
from rfpad.torch.ragged.boundary.samples import Sampler
from rfpad.torch.ragged.boundary.splitting import PerSequence, Splitter
from rfpad.torch.ragged.calls import failures, patches
from rfpad.torch.ragged.calls.model_call import ModelCall, is_observed
from rfpad.torch.ragged.calls.turns import Turn, take_turns
from rfpad.torch.ragged.dispatch import draws, statistics
from rfpad.torch.ragged.dispatch.dispatcher import FollowingMode
from rfpad.torch.ragged.errors import (
    Divergence,
    LengthsError,
    Restart,
    UnjoinableError,
    refuse_to_compile,
)
from rfpad.torch.ragged.fallback.habits import habits_of
from rfpad.torch.ragged.fallback.module_run import SequenceError
from rfpad.torch.ragged.fallback.trials import findings_about
from rfpad.torch.ragged.thread import watched_by
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.shapes import has_values
from rfpad_torch import internals


class _Way(NamedTuple):
    """How to run a call. The first three are explained in `SequenceBatch`."""

    keeps_padding: bool = False
    keeps_rows: bool = False
    answers_for_batch: bool = False
    is_rehearsal: bool = False
    planned: Mapping[nn.Module, str] = {}


class _FirstLayer(BaseException):
    """Ends a rehearsal at the first layer."""

    def __init__(self, misreads: bool) -> None:
        self.misreads = misreads


class _Rehearsed(BaseException):
    """Ends a rehearsal of the whole call, which undoes all that it did."""

    def __init__(self, way: _Way, risks_hooks: bool) -> None:
        self.way, self.risks_hooks = way, risks_hooks


class _NeedsRows(BaseException):
    """The model has failed after `squeeze()` dropped the batch axis."""


class WholeCall:
    """One call of a scope's model. `source` names the argument that gave the lengths."""

    def __init__(
        self, scopes: list[Any], forward: Callable[..., Any], options: Options, source: str = ""
    ) -> None:
        self._scopes, self._forward, self._options, self._source = scopes, forward, options, source
        self._model: nn.Module = scopes[-1].model
        self._sampler, self._findings = Sampler(scopes, forward), findings_about(self._model)
        self._left = options.side == "left"

    def run(self, n: NDArray[Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, str]]:
        """The model's result, and the modules that ran once per sequence."""
        if internals.is_jit_tracing():
            refuse_to_compile()

        def run(turn: Turn) -> tuple[Results, Splitter]:
            self._sampler.before_change = turn.take
            splitter = self.take_apart(n, args, kwargs)
            found = self._run_any_way(splitter, turn, self._best_way(splitter, turn))
            has_fill = self._options.fill is not None
            found = results.with_stock_padding(found, splitter, self._sampler, has_fill=has_fill)
            return found, splitter

        with patches.installed(), patches.without_compiler():
            found, splitter = take_turns(self._model, run)
        return results.delivered(found, splitter), found.one_by_one

    def take_apart(self, n: NDArray[Any], args: Any, kwargs: dict[str, Any]) -> Splitter:
        """Decide which axes of which arguments hold the batch and the padding."""
        splitter = self.find_axes(n, args, kwargs)
        # A mask that disagrees with `n` mostly does so at once, and then gets a readable error.
        checked = "checked masks", self._left, *kwargs, len(args)
        splitter.check_masks(may_wait=checked not in self._findings)
        if splitter.has_padding:
            self._findings[checked] = True
        self.read_arguments(splitter)
        return splitter

    def find_axes(self, n: NDArray[Any], args: Any, kwargs: dict[str, Any]) -> Splitter:
        """Decide which axes of the input the lengths belong to."""
        arguments = Arguments(self._forward, args, kwargs, len(n), self._source, self._options)
        arguments.check_names(self._model)
        self._sampler.count = len(n)
        if self._source.endswith("mask") and n.ndim > 1 and n.max() <= 1:
            n = n != 0
        shape, axes = arguments.input.shape, self._options.axes
        choices = given_lengths.choices(n, shape, axes, left=self._left)
        splitters = [Splitter(arguments, ragged, left=self._left) for ragged in choices]
        return choosing.choose_axes(splitters, self._misreads, self._sampler)

    def read_arguments(self, splitter: Splitter) -> None:
        """Decide how the other arguments are split and cropped."""
        with torch.no_grad():
            rows.choose_batch_axes(splitter, self._sampler)
            rows.choose_relative_lengths(splitter, self._sampler)
            choosing.choose_crops(splitter, self._sampler)

    def _misreads(self, splitter: Splitter) -> bool | None:
        """Whether the first layer takes a ragged axis for its features, if one is reached."""

        def stop(misreads: bool) -> None:
            raise _FirstLayer(misreads)

        try:
            with self._new_call(splitter, _Way(is_rehearsal=True)) as call, draws.kept():
                call.may_fall_back, call.batch.before_layer = True, stop
                with torch.no_grad():
                    self._follow(call, splitter.arguments.replaced(splitter.followed(call.batch)))
                call.batch.journal.undo_since(0)
        except _FirstLayer as layer:
            return layer.misreads
        except (Restart, LengthsError):
            pass
        return None

    def _best_way(self, splitter: Splitter, turn: Turn) -> _Way:
        """A hook cannot be undone, so a rehearsal without hooks finds the parts that fall back."""
        way = _Way(self._has_old_layers(), ("keeps rows", splitter.outline()) in self._findings)
        if not self._findings.get("risks hooks", True) or splitter.count == 1:
            return way
        parts = list(self._model.modules())
        if not any(map(is_observed, parts[1:])) or any(map(internals.is_sharded, parts)):
            return way
        try:
            with draws.kept(), warnings.catch_warnings(action="ignore"):
                self._run_any_way(splitter, turn, way._replace(is_rehearsal=True))
        except _Rehearsed as rehearsed:
            way, self._findings["risks hooks"] = rehearsed.way, rehearsed.risks_hooks
        except Exception:  # the model may need its hooks, and the real call will show the rest
            self._findings["risks hooks"] = False
        return way

    def _has_old_layers(self) -> bool:
        """A guess that saves a restart. Each call with padding corrects it."""
        if "old layers" not in self._findings:
            self._findings["old layers"] = any(map(kinds.is_old_layer, self._model.modules()))
        return bool(self._findings["old layers"])

    def _run_any_way(self, splitter: Splitter, turn: Turn, way: _Way) -> Results:
        try:
            return self._run(splitter, turn, way)
        except Restart:
            if way.keeps_padding:
                raise
            return self._run_any_way(splitter, turn, way._replace(keeps_padding=True))
        except _NeedsRows:
            found = self._run_any_way(splitter, turn, way._replace(keeps_rows=True))
            self._findings["keeps rows", splitter.outline()] = True
            return found
        except UnjoinableError:
            # A loss may take counts into Python, as in float(correct) / float(total). If the model
            # returns nothing else, those can be the counts of the whole batch.
            with contextlib.suppress(Divergence, UnjoinableError):
                return self._run(splitter, turn, way._replace(answers_for_batch=True))
            raise

    @contextlib.contextmanager
    def _new_call(self, splitter: Splitter, way: _Way) -> Iterator[ModelCall]:
        batch = SequenceBatch(splitter.count, left=self._left, keeps_padding=way.keeps_padding)
        batch.is_one_call, batch.purpose = True, splitter.outline()
        batch.draws_once = habits_of(self._model, batch.purpose).draws_once
        batch.keeps_rows, batch.answers_for_batch = way.keeps_rows, way.answers_for_batch
        call = ModelCall(self._model, batch, may_fall_back=self._options.fallback)
        call.scopes, call.before_change = list(self._scopes), self._sampler.before_change
        call.is_rehearsal, call.planned = way.is_rehearsal, dict(way.planned)
        # Forward gradients are off in a reentrant checkpoint, which is no part of the model.
        outside = internals.set_forward_grad_enabled(not torch.is_inference_mode_enabled())
        with outside, watched_by(None, call=call, batch=batch, row=None, run=None):
            try:
                with batch.live():
                    yield call
            finally:
                call.before_change = lambda: None

    def _follow(self, call: ModelCall, arguments: Any) -> tuple[Any, str | None]:
        for _, part in trees.walk(arguments):
            if type(part) is PerSequence:
                return None, f"its argument {part.name} has a Python object for each sequence"
        with watched_by(FollowingMode()):
            return call.attempt(self._model, self._sampler.forward, *arguments)

    def _run(self, splitter: Splitter, turn: Turn, way: _Way) -> Results:
        with self._new_call(splitter, way) as call:
            batch = call.batch
            values = splitter.followed(batch)
            outcome, reason = None, _reason_in_values(splitter, values, way)
            if reason is None:
                outcome, reason = self._follow(call, splitter.arguments.replaced(values))
            if reason is None:
                try:
                    outcome = checking.checked(batch, splitter, self._sampler, outcome)
                    found = self._for_user(call, splitter, outcome, values, ran_alone=False)
                    statistics.settle(batch)
                except Divergence as divergence:
                    reason, batch.divergence = divergence.reason, None
            turn.check()
            if reason is not None and way.answers_for_batch:
                raise Divergence(reason)
            if reason is not None:
                call.refuse_shards(self._model, reason)
                batch.journal.undo_since(0)
                batch.escaped.clear()
                found = self._alone(call, splitter, values, reason)
            turn.check()
            if way.is_rehearsal:
                planned = way._replace(is_rehearsal=False, planned=call.ran_alone)
                raise _Rehearsed(planned, call.risks_hooks or call.has_repeated_hooks)
            attributes.settle(batch, splitter, self._sampler, ran_alone=bool(call.one_by_one))
            if splitter.has_padding:
                self._findings["old layers"] = batch.ran_old_layer
            if call.has_repeated_hooks:
                self._findings["risks hooks"] = True
                warnings.warn(_REPEATED_HOOKS, stacklevel=1)
            return found

    def _for_user(
        self, call: ModelCall, splitter: Splitter, outcome: Any, values: Any, *, ran_alone: bool
    ) -> Results:
        fill = self._options.fill
        if fill is None and not call.batch.ran_old_layer:
            fill = 0
        outcome = checking.in_stock_form(call.batch, splitter, self._sampler, outcome)
        outcome = merged.in_stock_order(splitter, self._sampler, outcome)
        outcome = outputs.for_user(call.batch, outcome, fill, ran_alone=ran_alone)
        return Results(outcome, results.written_leaves(splitter, values), call.one_by_one)

    def _warn_if_slow(self, call: ModelCall, splitter: Splitter, why: str) -> None:
        is_slow = not splitter.arguments.input.is_cpu and splitter.count > 1
        if is_slow and not call.is_rehearsal and "has warned" not in self._findings:
            self._findings["has warned"] = True
            warnings.warn(
                f"the whole model runs once per sequence, which is slow on an accelerator, because "
                f"{why}. If a few lines are the cause, move them into a method or a submodule of "
                "their own. Then only those run once per sequence.",
                stacklevel=1,
            )

    def _alone(self, call: ModelCall, splitter: Splitter, values: Any, reason: str) -> Results:
        def forward(*args: Any, **kwargs: Any) -> Any:
            own = trees.map_leaves(lambda v: v() if type(v) is PerSequence else v, (args, kwargs))
            return self._sampler.forward(*own[0], **own[1])

        line = call.line or places.line_of_function(self._forward)
        try:
            outcome = call.alone(self._model, forward, splitter.arguments.replaced(values), reason)
            self._warn_if_slow(call, splitter, f"{reason}{places.at(line)}")
            return self._for_user(call, splitter, outcome, values, ran_alone=True)
        except Divergence as divergence:
            raise failures.unjoinable(splitter, reason, line, divergence.reason) from None
        except UnjoinableError as unjoinable:
            raise failures.unjoinable(splitter, reason, line, unjoinable.cause) from None
        except SequenceError as failure:
            error, row = failure.__cause__, failure.row
        assert error is not None
        if call.batch.has_squeezed_rows and not call.batch.keeps_rows:
            raise _NeedsRows
        raise failures.of_sequence(splitter, self._sampler, row, error)


def _reason_in_values(splitter: Splitter, values: list[Any], way: _Way) -> str | None:
    """The rules count on finite padding, into which a NaN of a real cell could spread."""
    pairs = zip(splitter.arguments.leaves, values, strict=True)
    x = next(value for leaf, value in pairs if leaf.value is splitter.arguments.input)
    cells = x.held.tensor.detach()
    if way.keeps_padding or not splitter.has_padding or not x.dtype.is_floating_point:
        return None
    if not has_values(cells) or internals.has_func_transform():
        return None
    total = cells.sum(dtype=torch.promote_types(x.dtype, torch.float32))
    return None if math.isfinite(total) else "its input holds NaN or infinity in real cells"


_REPEATED_HOOKS = (
    "a part of the model had to run again for each sequence, after hooks inside it had fired for "
    "the batch. They have seen this batch twice. Later calls are rehearsed, which prevents that."
)
