"""The state that all sizes and tensors of one model call share."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from rfpad.torch.ragged.errors import Divergence
from rfpad.torch.ragged.places import Site
from rfpad.torch.ragged.values.journal import Journal, TensorMap
from rfpad_torch import internals


class SequenceBatch:
    """The sequences of one call of a model."""

    show: Callable[[Any], Tensor]
    """Pads a followed tensor for a tool that observes the call."""

    def __init__(self, count: int, *, left: bool = False, keeps_padding: bool = False) -> None:
        self.count = count
        self.whole = self
        """If these are the sequences that take one branch, the batch that they come from."""
        self.left = left
        """Whether the caller puts the padding in front. Inside rfpad it always comes last."""
        self.keeps_padding = keeps_padding
        """Whether every op must run on the padded batch, because an old layer reads its padding."""
        self.ran_old_layer = False
        self.has_uncropped_rows = False
        """Whether another argument was split by row but not cropped."""
        self.has_gradients = torch.is_grad_enabled()
        """Whether gradients have been on at any time during the call."""
        self.is_live = True
        self.journal = Journal()
        self.tables: dict[Any, Any] = {}
        """The masks and other small tensors that this call has made."""
        self.steps: dict[Any, dict[Any, Any]] = {}
        """For each torch function, the steps that its rule has handed over."""
        self.dispatch_modes = internals.count_dispatch_modes()
        self.divergence: Divergence | None = None
        """Kept here as well as raised, because C++ code or a bare `except` may swallow it."""
        self.size_was_read = False
        """Whether the model has made a plain number of the batch size, which was 1."""
        self.is_one_call = False
        """Whether the sequences are the rows of one call, which must look like the stock call."""
        self.purpose: Any = None
        """The method that was called, and an outline of its arguments. Findings hold for that."""
        self.unsure_draws: dict[Site, bool] = {}
        """Draws after the batch size was read, and whether each was made for each row."""
        self.draws_once: dict[Site, bool] = {}
        """For the sites that trials have seen, whether they draw once for the whole batch."""
        self.has_guessed_layout = False
        """Whether an op without a rule has placed the batch axis of its result."""
        self.has_answered_unpadded = False
        """Whether Python code has got an answer that it would not get at the padded size."""
        self.has_squeezed_rows = False
        """Whether `squeeze()` has dropped the batch axis, which a stock batch would keep."""
        self.keeps_rows = False
        """Whether `squeeze()` keeps the batch axis, because the model fails without it."""
        self.answers_for_batch = False
        """Whether Python code gets the combined value of a loss or a count. See `WholeCall`."""
        self.shadows: dict[int, tuple[Tensor, Any]] = {}
        """By its memory, each buffer that a followed tensor stands for, and that tensor."""
        self.escaped: TensorMap[Callable[[], Tensor]] = TensorMap()
        """For plain tensors that hold sequences, a function that gives their followed form."""
        self.report: Callable[[str], None] = lambda reason: None
        """Called when an op has to run once per sequence."""
        self.place: Callable[[], str] = lambda: "the model"
        """Names the module that is running, for a message."""
        self.is_training: Callable[[], bool] = lambda: False
        """Whether the module that is running is in training."""
        self.on_question: Callable[[], None] = lambda: None
        """Called when Python code uses a number on which the sequences could disagree."""
        self.before_layer: Callable[[bool], None] | None = None
        """Told whether a layer takes a ragged axis for its features."""

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        """The block of one call. An error undoes the call, and no tensor outlives it in here."""
        try:
            yield
        except BaseException:
            self.journal.undo_since(0)
            raise
        finally:
            self.is_live, self.divergence = False, None
            for held in self.shadows, self.escaped, self.tables, self.steps, self.journal.changes:
                held.clear()

    def answered_for_batch(self) -> None:
        """From here on the sequences are mixed, so only a loss may follow, and no layer."""
        reason = "a layer runs after a branch on a value of the whole batch"
        self.before_layer = lambda _: self.diverge(reason, whole_model=True)

    def diverge(
        self, reason: str, *, whole_model: bool = False, answers: tuple[Any, ...] | None = None
    ) -> NoReturn:
        self.divergence = Divergence(reason, whole_model=whole_model, answers=answers)
        raise self.divergence


class _ThreadState(threading.local):
    """What this thread is running. Threads and tasks never inherit it."""

    call: Any = None
    """The model call that is being followed."""
    batch: SequenceBatch | None = None
    row: int | None = None
    """The sequence of `batch` that is running alone."""
    run: Any = None
    """The `SequenceRun` of that sequence."""
    is_in_checkpoint = False
    """Whether a reentrant checkpoint is running that will open the same scopes again."""


THREAD = _ThreadState()


def row_of(batch: SequenceBatch) -> int | None:
    """The sequence of this batch that is running alone in this thread, if one is."""
    running = THREAD.batch
    if running is not None and running is not batch and running.whole is batch.whole:
        running.diverge("it uses a value that stands for other sequences", whole_model=True)
    return THREAD.row if running is batch else None


def is_followed(batch: SequenceBatch) -> bool:
    """Whether the batch's values stand for all of its sequences at the moment."""
    return batch.is_live and (THREAD.row is None or THREAD.batch is not batch)
