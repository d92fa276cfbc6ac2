"""Runs a module once for each sequence."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import nn

from rfpad.torch.ragged import places, trees
from rfpad.torch.ragged.dispatch import loop
from rfpad.torch.ragged.errors import is_final
from rfpad.torch.ragged.fallback import lockstep
from rfpad.torch.ragged.fallback.habits import habits_of
from rfpad.torch.ragged.fallback.joining import Joiner
from rfpad.torch.ragged.fallback.sequence_run import SequenceRun
from rfpad.torch.ragged.fallback.shared_draws import Draws, Tape
from rfpad.torch.ragged.fallback.trials import Trials
from rfpad.torch.ragged.places import Site
from rfpad.torch.ragged.thread import watched_by
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.journal import SavedItems, mutable_parts
from rfpad.torch.ragged.values.tensor import Sequences


class SequenceError(Exception):
    """The module fails on one sequence alone. The failure is this error's cause."""

    def __init__(self, row: int) -> None:
        self.row = row


class _SharesInCheckpoint(BaseException):
    """A checkpoint would draw other numbers when it repeats this draw for one sequence."""


_MOST_SURVEYS = 3


def run_alone(
    batch: SequenceBatch,
    module: nn.Module,
    forward: Callable[..., Any],
    arguments: tuple[Any, dict[str, Any]],
    prepare: Callable[[SequenceRun], None],
    *,
    is_root: bool,
) -> Any:
    """The joined result of `forward`. If it cannot be joined, the batch diverges."""
    inputs = [x for x in trees.tensors_in(arguments) if type(x) is Sequences]
    empty = loop.empty_rows(inputs, batch.count)
    results: dict[int, Any] = {}

    def function(args: Any, kwargs: dict[str, Any]) -> Any:
        given = list(map(SavedItems, () if is_root else mutable_parts((*args, *kwargs.values()))))
        try:
            result = forward(*args, **kwargs)
            if any(saved.has_changed() for saved in given):
                batch.diverge("a part that runs once per sequence changes one of its arguments")
            return result
        finally:
            for restore in given:
                restore()

    def work(run: SequenceRun) -> None:
        try:
            results[run.row] = run.call(function, *arguments)
        except Exception as error:
            if is_final(error):
                raise
            if run.row not in empty:
                raise SequenceError(run.row) from error

    def new_run(row: int, **options: Any) -> SequenceRun:
        run = SequenceRun(batch, row, **options)
        prepare(run)
        run.enter(module)
        return run

    def run_all(new_run: Callable[[int], SequenceRun]) -> list[SequenceRun]:
        return lockstep.run_all(lambda: list(map(new_run, range(batch.count))), work, module)

    if batch.is_one_call and batch.count > 1:
        first = min(set(range(batch.count)) - empty)
        every = _as_one_call(batch, module, new_run, run_all, (function, *arguments), first)
    else:
        every = run_all(new_run)
    runs = {run.row: run for run in every if run.row in results}
    if batch.divergence is not None:
        raise batch.divergence
    trials = Trials(module, runs, inputs, new_run, (function, *arguments))
    try:
        joiner = Joiner(module, runs, inputs, trials, is_root=is_root)
        return joiner.join({row: results[row] for row in runs})
    except trees.StructureError as error:
        batch.diverge(f"the results of {type(module).__name__} cannot be joined: {error}")


def _as_one_call(
    batch: SequenceBatch,
    module: nn.Module,
    new_run: Callable[..., SequenceRun],
    run_all: Callable[[Callable[[int], SequenceRun]], list[SequenceRun]],
    call: tuple[Any, ...],
    first: int,
) -> list[SequenceRun]:
    """Run all sequences, with the same numbers where the stock model draws once for them."""
    habits, mark = habits_of(module, batch.purpose), len(batch.journal.changes)
    tape: Tape = {}
    surveys = 0

    def survey(row: int, draws: Tape) -> None:
        habits.survey(lambda copies: (new_run(row, copies=copies), call), draws)
        if module.training:
            habits.refuse_fork(batch.place())

    def sharing_run(row: int, skips_checkpoints: bool = False) -> SequenceRun:
        run = new_run(row)

        def is_shared(site: Site) -> bool:
            nonlocal surveys
            if site not in habits.draws_once and surveys < _MOST_SURVEYS:
                # The run goes on afterwards, because a checkpoint must repeat the same steps.
                run.suspend()
                with watched_by(None):
                    survey(row, run.draws.own)
                run.resume()
                habits.draws_once.setdefault(site, False)
                surveys += 1
            is_once = habits.draws_once.get(site, False)
            if is_once and not run.skips_checkpoints and places.is_in_checkpoint(SequenceRun.call):
                raise _SharesInCheckpoint
            return is_once

        run.draws, run.skips_checkpoints = Draws(tape, is_shared), skips_checkpoints
        return run

    if module.training and not habits.is_surveyed:
        survey(first, {})
    elif module.training:
        habits.refuse_fork(batch.place())
    runs: list[SequenceRun] = []
    with contextlib.suppress(_SharesInCheckpoint):  # older torch ends a checkpoint with its error
        runs = run_all(sharing_run)
    if not runs:
        batch.journal.undo_since(mark)
        runs = run_all(lambda row: sharing_run(row, skips_checkpoints=True))
    if batch.size_was_read:  # its caller may have passed the batch size on as a plain 1
        sites = {site for run in runs for site in run.draws.amounts}
        batch.unsure_draws |= {site: not habits.draws_once.get(site) for site in sites}
    return runs
