"""What a module does differently for a batch, as trials on one and on two copies show it."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rfpad.torch.ragged import places, trees
from rfpad.torch.ragged.dispatch import draws, loop
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.fallback.sequence_run import SequenceRun
from rfpad.torch.ragged.fallback.shared_draws import Draws, Tape
from rfpad.torch.ragged.fallback.trials import TrialError, findings_about, is_close, trial
from rfpad.torch.ragged.places import Site
from rfpad.torch.ragged.values.journal import SavedValues
from rfpad.torch.ragged.values.shapes import has_values

NewTrial = Callable[[int], tuple[SequenceRun, tuple[Any, ...]]]
"""For a number of copies, a run, and the function and arguments that it is to call."""


class _Outcome(NamedTuple):
    tensors: dict[trees.Path, Tensor]
    draws: Draws
    sites: dict[Site, str]
    """Where the model has called torch, in order, with the line of its own code."""
    has_failed_op: bool
    counters: list[Tensor]
    """The new values of the tensors with one cell that it has written into."""


class Habits:
    """What is known of one module. Each survey adds to it."""

    def __init__(self) -> None:
        self.is_surveyed = False
        self.draws_once: dict[Site, bool] = {}
        """For each site of a random draw, whether it draws once for the whole batch."""
        self.has_hidden_draws = False
        """Whether it draws from a generator that rfpad does not see."""
        self.shapes: dict[trees.Path, tuple[torch.Size, torch.Size] | None] = {}
        """The shapes of each result for one and for two copies."""
        self.counts_rows = False
        """Whether a counter of the model depends on the number of rows."""
        self.fork: str | None = None
        """The line where two copies take another path than one, if that changes their result."""

    def survey(self, new_trial: NewTrial, tape: Tape) -> None:
        """`tape` holds draws that the trials repeat, so that they take the same branches."""
        self.is_surveyed, tape = True, dict(tape)
        with contextlib.suppress(TrialError), draws.kept(), torch.no_grad():
            one, two, again = (_outcome(new_trial, copies, tape) for copies in (1, 2, 1))
            for site, amount in one.draws.amounts.items():
                self.draws_once[site] = two.draws.amounts[site] == amount
            both = [
                (path, y, two.tensors[path])
                for path, y in one.tensors.items()
                if path in two.tensors
            ]
            self.shapes |= {path: (single.shape, double.shape) for path, single, double in both}
            self.counts_rows |= not all(map(is_close, one.counters, two.counters))
            self.has_hidden_draws |= not all(
                is_close(y, again.tensors.get(path)) for path, y in one.tensors.items()
            )
            forks = [
                site
                for site in (*two.sites, *one.sites)
                if (site in one.sites) != (site in two.sites)
            ]
            is_same = all(_begins_with(double, single) for _, single, double in both)
            is_explained = self.has_hidden_draws or one.has_failed_op or two.has_failed_op
            if forks and not is_same and not is_explained:
                self.fork = (one.sites | two.sites)[forks[0]]

    def refuse_fork(self, place: str) -> None:
        if self.fork is not None:
            raise LengthsError(
                f"{place} is in training, and takes another path{places.at(self.fork)} for a batch "
                "of one than for more rows. It sees a batch of one here. Test self.training in "
                "place of the batch size, since a batch norm gets the whole batch anyway. If you "
                "are not training, call model.eval()."
            )


def habits_of(module: nn.Module, purpose: Any) -> Habits:
    findings, key = findings_about(module), ("habits", module.training, purpose)
    habits: Habits = findings.get(key) or findings.setdefault(key, Habits())
    return habits


def _outcome(new_trial: NewTrial, copies: int, tape: Tape) -> _Outcome:
    run, call = new_trial(copies)
    sites: dict[Site, str] = {}
    run.draws, run.is_steady = Draws(tape, lambda site: True), True

    def observe(*_: Any) -> None:
        if (site := places.current_site()) not in sites:
            sites[site] = places.current_line()

    run.observe = observe
    # The generators of NumPy and Python move on, which shows draws that rfpad does not see.
    parts = trees.walk(trial(run, *call, generators=[draws.TORCH]))
    tensors = {path: y for path, y in parts if isinstance(y, Tensor)}
    written = [saved.values for saved in run.after.values() if isinstance(saved, SavedValues)]
    counters = [values for values in written if values.numel() == 1]
    return _Outcome(tensors, run.draws, sites, run.has_failed_op, counters)


def _begins_with(double: Tensor, single: Tensor) -> bool:
    """Whether the first of two copies gets the result that one copy gets."""
    grown = loop.grown_axes(single.shape, double.shape)
    if not has_values(single) or single.dim() != double.dim():
        return True
    if not grown:
        return is_close(double, single) or is_close(double, 2 * single)
    return is_close(double[tuple(map(slice, single.shape))], single) or single.shape[grown[0]] > 1
