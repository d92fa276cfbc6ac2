"""The open `lengths` blocks. Threads and tasks inherit them, so no call's state is kept here."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from torch import nn

SCOPES: ContextVar[tuple[Any, ...]] = ContextVar("rfpad.torch.scopes", default=())
"""The scope of each open block, innermost last. While it is empty, no block affects any model."""


@contextlib.contextmanager
def using(scopes: tuple[Any, ...]) -> Iterator[None]:
    """Make these the open scopes, as when activation checkpointing repeats a call."""
    with contextlib.ExitStack() as stack:
        stack.callback(SCOPES.reset, SCOPES.set(scopes))
        for scope in scopes:
            stack.enter_context(scope.covering_methods())
        yield


def scope_of(model: nn.Module) -> Any:
    """The innermost open scope of this module, or `None`."""
    for scope in reversed(SCOPES.get()):
        if scope.model is model:
            return scope
    return None
