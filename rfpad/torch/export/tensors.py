"""The stand-in for a tensor that the model sees while it is traced."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rfpad.torch.export.graph import Node, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.sizes.domain import Domain
from rfpad.torch.export.sizes.symbols import symbol
from rfpad_torch import internals

LAYOUT_QUESTIONS = frozenset(
    [
        "is_contiguous",
        "sym_is_contiguous",
        "is_strides_like_format",
        "is_non_overlapping_and_dense",
        "stride",
        "sym_stride",
    ]
)


class ViewOrigin(NamedTuple):
    """The call that made a tensor from another whose memory it shares."""

    parent: "Traced"
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    index: int  # type: ignore[assignment]


class Traced(Tensor):
    """Has symbolic sizes and no data."""

    __torch_function__ = internals.NO_TORCH_FUNCTION

    value: Value
    meta: Tensor
    """The tensor at the traced lengths, with its real strides. It shows what shares memory."""
    domain: Domain
    origin: ViewOrigin | None
    writes = 0
    """How often it was changed in place, also through a view."""
    seen_writes = 0
    """For a view, the `writes` of its base that `value` reflects."""
    made_without_grad: bool
    stored_at: Node = None
    """For a weight, a buffer or a constant, the real tensor in the graph."""
    known: Any = None
    """For a scalar whose value is certain, that value."""
    is_uniform_draw = False

    def __new__(
        cls,
        value: Value,
        meta: Tensor,
        device: torch.device,
        domain: Domain,
        view: ViewOrigin | None = None,
    ) -> "Traced":
        sizes = [symbol(domain, size) for size in value.shape]
        self: Traced = internals.tensor_without_data(cls, sizes, meta.dtype, device)
        self.value, self.meta, self.domain, self.origin = value, meta, domain, view
        self.made_without_grad = not torch.is_grad_enabled()
        self.seen_writes = self.base.writes
        return self

    @property
    def base(self) -> "Traced":
        """The tensor that owns the memory."""
        return self if self.origin is None else self.origin.parent.base

    def layout_answer(self, question: str, layout: Any = torch.contiguous_format) -> bool:
        if question.endswith("stride"):
            raise CannotFollowError("it reads a tensor's strides")
        return question.endswith("is_contiguous") and self.meta.is_contiguous(memory_format=layout)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(shape={self.value.shape})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(
            "This tensor has no data: a hook or a cache kept it while rfpad.torch.with_lengths "
            "traced the model. Clear that cache."
        )
