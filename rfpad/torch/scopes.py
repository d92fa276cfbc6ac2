"""What code that observes a model, such as `batch_dependence`, needs to know of `lengths`."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Protocol

from torch import nn


class OpenScope(Protocol):
    """The arguments of one `lengths` block."""

    @property
    def model(self) -> nn.Module: ...
    @property
    def axes(self) -> int | Sequence[int] | None: ...
    @property
    def side(self) -> str: ...


SCOPES: ContextVar[tuple[OpenScope, ...]] = ContextVar("rfpad.torch.scopes", default=())
"""The open `lengths` blocks, innermost last. While it is empty, no block affects any model."""
