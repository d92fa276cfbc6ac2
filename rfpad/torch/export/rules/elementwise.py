"""Ops that work cell by cell."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rfpad.torch.export.graph import Builder, Node, Shape, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules.registry import POINTWISE, RULES, name_of, rewrite, rule
from rfpad.torch.export.sizes.formulas import SizeExpression, varies

_TAME = frozenset(
    [
        "add",
        "sub",
        "subtract",
        "rsub",
        "mul",
        "multiply",
        "neg",
        "abs",
        "sign",
        "square",
        "addcmul",
        "lerp",
        "where",
        "clamp",
        "clip",
        "clamp_min",
        "clamp_max",
        "maximum",
        "minimum",
        "max",
        "min",
        "floor",
        "ceil",
        "round",
        "trunc",
        "sin",
        "cos",
        "tanh",
        "erf",
        "relu",
        "relu6",
        "leaky_relu",
        "elu",
        "selu",
        "celu",
        "gelu",
        "silu",
        "mish",
        "sigmoid",
        "softplus",
        "hardtanh",
        "hardswish",
        "hardsigmoid",
        "threshold",
        "nan_to_num",
        "log_sigmoid",
        "real",
        "imag",
    ]
)
"""Ops whose values and gradients are finite for finite padding. Others get their padding masked."""
_TAKE_TENSORS = frozenset(
    [
        "add",
        "sub",
        "subtract",
        "rsub",
        "mul",
        "multiply",
        "div",
        "divide",
        "true_divide",
        "floor_divide",
        "remainder",
        "fmod",
        "pow",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "where",
        "clamp",
        "clip",
        "clamp_min",
        "clamp_max",
    ]
)
"""Ops that take a tensor in place of a number, which they need if the number is a size."""


def broadcast_shape(b: Builder, shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(
        functools.reduce(b.domain.same, [size for size in sizes if size != 1] or [1])
        for sizes in columns
    )


def with_rank(x: Value, rank: int) -> Value:
    """`x` with axes of size 1 in front."""
    if x.rank == rank:
        return x
    index = (None,) * (rank - x.rank)
    if x.shared is not None:
        return Value((1,) * len(index) + x.shape, x.dtype, shared=x.shared[index])
    return Value((1,) * len(index) + x.shape, x.dtype, rows=x.rows[(slice(None), *index)])


def cellwise(x: Value, compute: Callable[[Node], Node], dtype: torch.dtype | None = None) -> Value:
    """Apply a function of one tensor, in the form that the value already has."""
    dtype = dtype or x.dtype
    if x.shared is not None:
        return Value(x.shape, dtype, shared=compute(x.shared))
    if x.is_folded:
        return Value(x.shape, dtype, folded=compute(x.folded))
    return Value(x.shape, dtype, rows=compute(x.rows))


def cast(b: Builder, x: Value, dtype: torch.dtype) -> Value:
    return x if x.dtype == dtype else cellwise(x, lambda node: node.to(dtype), dtype)


@rule("detach")
def detach(b: Builder, x: Value) -> Value:
    y = cellwise(x, lambda node: node.detach())
    y.sources, y.padding = x.sources, x.padding
    return y


@rule("alias clone contiguous resolve_conj resolve_neg")
def _identity(b: Builder, x: Value, *args: Any, **kwargs: Any) -> Value:
    return cellwise(x, lambda node: node)


@rule("to _to_copy type_as")
def _to(b: Builder, x: Value, *args: Any, device: Any = None, **kwargs: Any) -> Value:
    devices = [arg for arg in (device, *args) if isinstance(arg, torch.device)]
    if devices and devices[0] not in (b.device, torch.device(b.device.type)):
        raise CannotFollowError(f"it moves a tensor from {b.device} to {devices[0]}")
    return cast(b, _identity(b, x), b.dtype)


@rule(
    """where.self where.Scalar where.ScalarSelf where.ScalarOther min.other max.other __and__ __or__
    __xor__ rsub multiply divide subtract true_divide floor_divide gelu relu6 leaky_relu elu selu
    celu silu mish softplus hardtanh hardswish hardsigmoid hardshrink softshrink threshold
    log_sigmoid real imag complex polar isfinite"""
)
def pointwise(b: Builder, *args: Any, **kwargs: Any) -> Value:
    op = b.op
    if name_of(op) in ("add", "sub", "rsub") and len(args) == 3:
        args, kwargs = args[:-1], {"alpha": args[-1]}
    numbers = kwargs.values() if name_of(op) in _TAKE_TENSORS else (*args, *kwargs.values())
    if torch.Tag.nondeterministic_seeded in op.tags or any(map(varies, numbers)):
        raise CannotFollowError(f"rfpad has no rule for {op} with these arguments")
    is_tame = name_of(op) in _TAME or not (b.dtype.is_floating_point or b.dtype.is_complex)
    is_tame |= name_of(op) == "pow" and args[1] in (2, 3)
    if name_of(op) in ("div", "remainder", "fmod", "floor_divide"):
        is_tame = not (isinstance(args[1], Value) and args[1].ragged())
    if not is_tame:
        args = tuple(b.filled(arg, 1) if isinstance(arg, Value) else arg for arg in args)
    y = combine(b, op, args, kwargs, b.dtype)
    return y if is_tame else b.filled(y)


RULES[POINTWISE] = pointwise


def combine(b: Builder, op: Any, args: Sequence[Any], kwargs: Any, dtype: torch.dtype) -> Value:
    """Call an op on operands that broadcast."""
    shape = broadcast_shape(b, [arg.shape for arg in args if isinstance(arg, Value)])
    if any(varies(a) or (isinstance(a, Value) and not a.rank and a.shared is None) for a in args):
        args = _with_promoted_scalars(b, args)
        if any(isinstance(arg, Value) for arg in args[1:]) and name_of(op) in ("clamp", "clip"):
            args = [a if a is None or isinstance(a, Value) else scalar(b, a, dtype) for a in args]
        rows = [_operand(arg, len(shape), folded=False) for arg in args]
        return Value(shape, dtype, rows=b.call(op.overloadpacket, *rows, **kwargs).to(dtype))
    folded = any(isinstance(arg, Value) and arg.is_folded for arg in args) and shape[0] == 1
    y = b.call(op, *(_operand(arg, len(shape), folded=folded) for arg in args), **kwargs)
    if all(arg.shared is not None for arg in args if isinstance(arg, Value)):
        return Value(shape, dtype, shared=y)
    return Value(shape, dtype, folded=y) if folded else Value(shape, dtype, rows=y)


def _operand(x: Any, rank: int, *, folded: bool) -> Node:
    if not isinstance(x, Value):
        return x
    if x.shared is not None:
        return x.shared
    return with_rank(x, rank).folded if folded else with_rank(x, rank).rows


def scalar(b: Builder, number: Any, dtype: torch.dtype) -> Value:
    """A number or a formula as a value with no axes."""
    if varies(number):
        return Value((), dtype, rows=b.lengths(number).to(dtype))
    return Value((), dtype, shared=b.call(torch.full, (), number, dtype=dtype, device=b.device))


def _with_promoted_scalars(b: Builder, args: Sequence[Any]) -> list[Any]:
    """Cast scalars as torch would. With a batch axis they would otherwise decide the type."""
    values = sorted((arg for arg in args if isinstance(arg, Value)), key=lambda x: not x.rank)
    common = torch.empty([1] * bool(values[0].rank), dtype=values[0].dtype, device="meta")
    others = [torch.empty([1] * bool(x.rank), dtype=x.dtype, device="meta") for x in values[1:]]
    for other in [*others, *(arg.kind() for arg in args if isinstance(arg, SizeExpression))]:
        common = common.to(torch.result_type(common, other))
    wide = torch.float32 if common.dtype in (torch.float16, torch.bfloat16) else common.dtype

    def promoted(operand: Any) -> Any:
        if isinstance(operand, Value) and not operand.rank and operand.dtype != torch.bool:
            return cast(b, operand, wide)
        return scalar(b, operand, wide) if varies(operand) else operand

    return [promoted(arg) for arg in args]


@rewrite("masked_fill")
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return torch.where(mask, value.to(x.dtype), x)
    return torch.where(mask, x.new_full((), value), x)


@rewrite("prelu")
def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    return torch.where(x > 0, x, x * weight.reshape([-1, *[1] * (x.dim() - 2)][: x.dim()]))


@rewrite("glu")
def _glu(x: Tensor, axis: int) -> Tensor:
    values, gates = x.chunk(2, axis)
    return values * gates.sigmoid()


@rule("view_as_real")
def _view_as_real(b: Builder, x: Value) -> Value:
    return Value((*x.shape, 2), b.dtype, rows=b.call(torch.view_as_real, x.rows))


@rule("view_as_complex")
def _view_as_complex(b: Builder, x: Value) -> Value:
    b.domain.same(x.shape[-1], 2)
    return Value(x.shape[:-1], b.dtype, rows=b.call(torch.view_as_complex, x.rows.contiguous()))


@rule("tril triu")
def _triangle(b: Builder, x: Value, diagonal: Any) -> Value:
    rows = b.along(b.positions(x.shape[-2]), x.rank - 2, x.rank) + b.per_row(diagonal, x.rank)
    columns = b.along(b.positions(x.shape[-1]), x.rank - 1, x.rank)
    kept = columns <= rows if name_of(b.op) == "tril" else columns >= rows
    zero = False if x.dtype == torch.bool else 0
    return Value(x.shape, x.dtype, rows=b.call(torch.where, kept, x.rows, zero))
