"""The errors that users see, and the signals that make rfpad take a slower path."""

from typing import Any, NoReturn

import torch

from rfpad.given_lengths import LengthsError as LengthsError
from rfpad.torch.ragged import places
from rfpad_torch import internals


class UnjoinableError(LengthsError):
    """The model returns something that has no known value for the whole batch."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause
        """The message without its advice."""


class NoBatchedFormError(Exception):
    """A rule does not cover these arguments, so the op runs once per sequence."""


class Divergence(BaseException):
    """The sequences no longer take one path through the Python code of a module.

    The module then runs once per sequence. This is no `Exception`, so that a model's own
    `except Exception` does not catch it.
    """

    def __init__(
        self, reason: str, *, whole_model: bool = False, answers: tuple[Any, ...] | None = None
    ) -> None:
        super().__init__(reason)
        self.answers = answers
        """If a question in Python is the cause, each sequence's answer to it."""
        self.reason, self.line = reason, places.current_line()
        self.whole_model = whole_model
        """Whether no smaller part than the whole model can be trusted to run per sequence."""


class Restart(BaseException):
    """The call must start again with its padding kept, because an old layer reads it."""


class Interference(BaseException):
    """The call must start again, because another thread has set the model's attributes."""


def is_final(error: BaseException) -> bool:
    """Whether an exception must reach the caller, with no other way tried."""
    final = LengthsError, Warning, torch.OutOfMemoryError, *internals.CHECKPOINT_ERRORS
    return isinstance(error, final)


def refuse_to_compile() -> NoReturn:
    raise LengthsError(
        "a model cannot be compiled or exported inside rfpad.torch.lengths, or while it is "
        "attached. Use rfpad.torch.with_lengths(model, example), which gives a module that can."
    )
