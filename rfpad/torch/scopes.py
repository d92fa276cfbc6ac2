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
    token = SCOPES.set(scopes)
    try:
        yield
    finally:
        SCOPES.reset(token)


def scope_of(model: nn.Module) -> Any:
    """The innermost open scope of this module, or `None`."""
    for scope in reversed(SCOPES.get()):
        if scope.model is model:
            return scope
    return None
