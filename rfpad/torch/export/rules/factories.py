"""Ops that make a tensor from sizes."""

import torch
from torch import Tensor

from rfpad.torch.export.graph import Builder, Shape, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules.elementwise import cast, scalar, with_rank
from rfpad.torch.export.rules.registry import aten, family, rewrite, rule
from rfpad.torch.export.rules.shapes import expand
from rfpad.torch.export.sizes.formulas import SizeExpression, Term, as_float, kind_of, varies
from rfpad_torch.modes import widest_float


@rule(aten.full, aten.new_full, aten.full_like, aten.fill.Scalar)
def _full(b: Builder, *args: Value | Shape | Term, **kwargs: object) -> Value:
    """Repeat the last argument in the shape of the one before it."""
    *_, like, number = args
    shape = like.shape if isinstance(like, Value) else tuple(like)
    if varies(number):
        return expand(b, with_rank(scalar(b, number, b.dtype), len(shape)), shape)
    node = b.call(torch.full, b.capacities(shape), number, dtype=b.dtype, device=b.device)
    if any(map(varies, shape)):
        return Value(shape, b.dtype, rows=node.unsqueeze(0))
    return Value(shape, b.dtype, shared=node)


@family(
    dict.fromkeys([aten.empty.memory_format, aten.new_empty, aten.empty_like], 0)
    | dict.fromkeys([aten.zeros, aten.new_zeros, aten.zeros_like, aten.zero], 0)
    | dict.fromkeys([aten.ones, aten.new_ones, aten.ones_like], 1)
)
def _constant(b: Builder, number: int, *args: Value | Shape, **kwargs: object) -> Value:
    """Repeat the number that the op stands for."""
    return _full(b, *args, number)


@rule(aten.scalar_tensor)
def _scalar_tensor(b: Builder, number: Term, **kwargs: object) -> Value:
    """Turn a number or a size into a tensor."""
    return scalar(b, number, b.dtype)


@rule(aten.copy, aten.fill.Tensor)
def _copy(b: Builder, x: Value, source: Value, *args: object) -> Value:
    """Broadcast the source to the target's shape and type."""
    if source.rank > x.rank:
        raise CannotFollowError("it copies into a tensor that has fewer axes")
    return expand(b, cast(b, source, x.dtype), x.shape)


@rule(aten.arange)
def _arange(b: Builder, *args: Term, **kwargs: object) -> Value:
    """Count the steps as a formula, and scale the positions."""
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


@rewrite(aten.eye)
def _eye(
    rows: int,
    columns: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **kwargs: object,
) -> Tensor:
    """Compare the numbers of the rows with those of the columns."""
    across = torch.arange(rows if columns is None else columns, device=device)
    return (torch.arange(rows, device=device)[:, None] == across).to(
        dtype or torch.get_default_dtype()
    )
