"""Ops that make a tensor from sizes."""

from typing import Any

import torch

from rfpad.torch.export.graph import Builder, Shape, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules.elementwise import cast, scalar, with_rank
from rfpad.torch.export.rules.registry import name_of, rewrite, rule
from rfpad.torch.export.rules.shapes import expand
from rfpad.torch.export.sizes.formulas import SizeExpression, Term, as_float, kind_of, varies
from rfpad_torch.modes import widest_float


def full(b: Builder, shape: Shape, number: Term) -> Value:
    if varies(number):
        return expand(b, with_rank(scalar(b, number, b.dtype), len(shape)), shape)
    node = b.call(torch.full, b.capacities(shape), number, dtype=b.dtype, device=b.device)
    if any(map(varies, shape)):
        return Value(shape, b.dtype, rows=node.unsqueeze(0))
    return Value(shape, b.dtype, shared=node)


@rule(
    """zeros ones empty.memory_format full new_zeros new_ones new_empty new_full zeros_like
    ones_like empty_like full_like zero fill.Scalar"""
)
def _full(b: Builder, *args: Any, **kwargs: Any) -> Value:
    name = name_of(b.op)
    like, *rest = args[1:] if name.startswith("new_") else args
    number = rest[0] if rest else int("ones" in name)
    return full(b, like.shape if isinstance(like, Value) else tuple(like), number)


@rule("scalar_tensor")
def _scalar_tensor(b: Builder, number: Term, **kwargs: Any) -> Value:
    return scalar(b, number, b.dtype)


@rule("copy fill.Tensor")
def _copy(b: Builder, x: Value, source: Value, *args: Any) -> Value:
    if source.rank > x.rank:
        raise CannotFollowError("it copies into a tensor that has fewer axes")
    return expand(b, cast(b, source, x.dtype), x.shape)


@rule("arange")
def _arange(b: Builder, *args: Term, **kwargs: Any) -> Value:
    start, end, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    start, step = (
        number if varies(number) or number % 1 else int(number) for number in (start, step)
    )
    if all(kind_of(number) is int for number in (start, end, step)) and not varies(step):
        size = (end - start + step - (1 if step > 0 else -1)) // step
    else:
        steps = (end - start) * 1.0
        steps = SizeExpression("div", (as_float(steps), as_float(step)), float)
        if not any(map(varies, steps.args)) or not b.dtype.is_floating_point:
            raise CannotFollowError("rfpad has no rule for arange with these arguments")
        size = SizeExpression("ceil", (steps,), int)
    size = b.domain.extent(size)
    cells = b.positions(size)
    if float in map(kind_of, (start, step)):
        cells = cells.to(widest_float(b.device))
    if (start, step) != (0, 1):
        cells = cells * b.per_row(step) + b.per_row(start)
    return Value((size,), b.dtype, rows=cells.to(b.dtype))


@rewrite("eye")
def _eye(
    rows: Any, columns: Any = None, *, dtype: Any = None, device: Any = None, **kwargs: Any
) -> Any:
    across = torch.arange(rows if columns is None else columns, device=device)
    return (torch.arange(rows, device=device)[:, None] == across).to(
        dtype or torch.get_default_dtype()
    )
