"""Tells whether one tensor can stand for those that several runs have made."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rfpad.torch.ragged.values.shapes import has_values


def is_one_constant(tensors: Sequence[Tensor]) -> bool:
    """Equal values are not enough: two branches may use two weights that both start at 0."""
    first = tensors[0]
    return all(
        other is first or (_is_equal(first, other) and _has_same_graph(first, other))
        for other in tensors
    )


def _is_equal(one: Tensor, other: Tensor) -> bool:
    is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
    return is_alike and (not has_values(one) or one.equal(other))


def _has_same_graph(one: Tensor, other: Tensor) -> bool:
    """Whether their gradients pass through the same kinds of ops to the same weights."""
    if one.requires_grad != other.requires_grad or (one.requires_grad and one.is_leaf):
        return False
    seen: set[Any] = set()
    pending: list[Any] = [((one.grad_fn, one.output_nr), (other.grad_fn, other.output_nr))]
    while pending:
        (node, output), (twin, twins_output) = pending.pop()
        if output != twins_output or type(node) is not type(twin):
            return False
        if node is not twin and (node, twin) not in seen:
            seen.add((node, twin))
            if not 0 < len(node.next_functions) == len(twin.next_functions):
                return False
            pending += zip(node.next_functions, twin.next_functions, strict=True)
    return True
