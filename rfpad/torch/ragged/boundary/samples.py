"""Tries a model on a few rows of its batch. A trial fires no hooks and leaves no trace."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.boundary import edits
from rfpad.torch.ragged.fallback.sequence_run import Observer, SequenceRun
from rfpad.torch.ragged.fallback.trials import TrialError, trial
from rfpad.torch.ragged.values.batch import SequenceBatch

Call = tuple[Any, dict[str, Any]]
"""The `args` and `kwargs` of a call."""


class Sampler:
    """Makes the trials for one call of a model."""

    def __init__(self, scopes: list[Any], forward: Callable[..., Any]) -> None:
        self.model: nn.Module = scopes[-1].model
        self.forward = functools.partial(edits.recording, forward)
        self.before_change: Callable[[], None] = lambda: None
        self.count = 1
        """The number of sequences in the real call."""
        self._scopes = scopes

    def new_run(self, copies: int = 1, row: int = 0) -> SequenceRun:
        batch = SequenceBatch(self.count)
        batch.is_one_call = True
        run = SequenceRun(batch, row, copies=copies)
        run.scopes, run.before_change = list(self._scopes), self.before_change
        run.is_steady = True
        run.enter(self.model)
        return run

    def bound(self, call: Call) -> Callable[[], Any]:
        """A trial undoes its writes into the arguments, so it gives copies of its results."""
        return lambda: trees.clone_tensors(self.forward(*call[0], **call[1]))

    def outcome(
        self, call: Call, *, is_stock: bool = False, observe: Observer | None = None
    ) -> Any | None:
        """The model's result and its edits, or `None` if it raises."""
        return self.outcome_of(self.bound(call), is_stock=is_stock, observe=observe)

    def outcome_of(
        self, function: Callable[[], Any], *, is_stock: bool, observe: Observer | None = None
    ) -> Any | None:
        """With `is_stock`, the scopes of submodules do nothing."""
        run = self.new_run()
        run.is_stock, run.observe = is_stock, observe
        try:
            return trial(run, function)
        except TrialError:
            return None
