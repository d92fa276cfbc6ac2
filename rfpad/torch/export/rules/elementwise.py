"""Ops that work cell by cell."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from rfpad.torch.export.graph import AtenOp, Builder, Node, Shape, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules.registry import aten, family, rewrite, rule
from rfpad.torch.export.sizes.formulas import SizeExpression, Term, varies

Operand = Value | Term
Options = Mapping[str, object]

_SUMS = {aten.add, aten.sub, aten.subtract, aten.rsub}
_PRODUCTS = {aten.mul, aten.multiply}
_QUOTIENTS = {aten.div, aten.floor_divide, aten.remainder, aten.fmod}
_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}
_CLAMPS = {aten.clamp, aten.clip, aten.clamp_min, aten.clamp_max}
_ACTIVATIONS = {
    *(aten.relu, aten.relu6, aten.leaky_relu, aten.threshold, aten.elu, aten.selu, aten.celu),
    *(aten.gelu, aten.silu, aten.mish, aten.softplus, aten.sigmoid, aten.log_sigmoid),
    *(aten.tanh, aten.hardtanh, aten.hardswish, aten.hardsigmoid),
}
_TAME = {
    *(_SUMS | _PRODUCTS | _CLAMPS | _ACTIVATIONS),
    *(aten.neg, aten.abs, aten.sign, aten.square, aten.addcmul, aten.lerp, aten.real, aten.imag),
    *(aten.where, aten.maximum, aten.minimum, aten.max, aten.min, aten.nan_to_num),
    *(aten.floor, aten.ceil, aten.round, aten.trunc, aten.sin, aten.cos, aten.erf),
}
"""Ops whose values and gradients are finite for finite padding. Others get their padding masked."""
_TAKE_TENSORS = {
    *(_SUMS | _PRODUCTS | _QUOTIENTS | _COMPARISONS | _CLAMPS),
    *(aten.divide, aten.true_divide, aten.pow, aten.where),
}
"""Ops that take a tensor in place of a number, which they need if the number is a size."""
_UNTAGGED = {
    *(_ACTIVATIONS | {aten.hardshrink, aten.softshrink}),
    *(aten.where.self, aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther),
    *(aten.min.other, aten.max.other, aten.__and__, aten.__or__, aten.__xor__, aten.isfinite),
    *(aten.rsub, aten.subtract, aten.multiply, aten.divide, aten.true_divide, aten.floor_divide),
    *(aten.real, aten.imag, aten.complex, aten.polar),
}
"""Ops that work cell by cell, although some releases of torch do not tag them as pointwise."""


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


@rule(aten.detach)
def detach(b: Builder, x: Value) -> Value:
    """Stop the gradient, and keep what is known of the padding."""
    y = cellwise(x, lambda node: node.detach())
    y.sources, y.padding = x.sources, x.padding
    return y


@rule(aten.alias, aten.clone, aten.contiguous, aten.resolve_conj, aten.resolve_neg)
def _identity(b: Builder, x: Value, *args: object, **kwargs: object) -> Value:
    """Do nothing, because a value of the graph is never written to."""
    return cellwise(x, lambda node: node)


@rule(aten.to, aten._to_copy, aten.type_as)
def _to(b: Builder, x: Value, *args: object, device: object = None, **kwargs: object) -> Value:
    """Change the type. The device must stay the same."""
    devices = [arg for arg in (device, *args) if isinstance(arg, torch.device)]
    if devices and devices[0] not in (b.device, torch.device(b.device.type)):
        raise CannotFollowError(f"it moves a tensor from {b.device} to {devices[0]}")
    return cast(b, _identity(b, x), b.dtype)


@rule(torch.Tag.pointwise, *_UNTAGGED)
def _pointwise(b: Builder, *args: Operand, **kwargs: object) -> Value:
    """Run the op on all cells, and keep padding from it if that could become infinite."""
    op = b.op.overloadpacket
    if op in (aten.add, aten.sub, aten.rsub) and len(args) == 3:
        args, kwargs = args[:-1], {"alpha": args[-1]}
    numbers = kwargs.values() if op in _TAKE_TENSORS else (*args, *kwargs.values())
    if torch.Tag.nondeterministic_seeded in b.op.tags or any(map(varies, numbers)):
        raise CannotFollowError(f"rfpad has no rule for {b.op} with these arguments")
    is_tame = op in _TAME or not (b.dtype.is_floating_point or b.dtype.is_complex)
    is_tame |= op is aten.pow and args[1] in (2, 3)
    if op in _QUOTIENTS:
        is_tame = not (isinstance(args[1], Value) and args[1].ragged())
    if not is_tame:
        args = tuple(b.filled(arg, 1) if isinstance(arg, Value) else arg for arg in args)
    y = combine(b, b.op, args, kwargs, b.dtype)
    return y if is_tame else b.filled(y)


def combine(
    b: Builder, op: AtenOp, args: Sequence[Operand], kwargs: Options, dtype: torch.dtype
) -> Value:
    """Call an op on operands that broadcast."""
    shape = broadcast_shape(b, [arg.shape for arg in args if isinstance(arg, Value)])
    if any(varies(a) or (isinstance(a, Value) and not a.rank and a.shared is None) for a in args):
        args = _with_promoted_scalars(b, args)
        if any(isinstance(arg, Value) for arg in args[1:]) and op.overloadpacket in _CLAMPS:
            args = [a if a is None or isinstance(a, Value) else scalar(b, a, dtype) for a in args]
        rows = [_operand(arg, len(shape), folded=False) for arg in args]
        return Value(shape, dtype, rows=b.call(op.overloadpacket, *rows, **kwargs).to(dtype))
    folded = any(isinstance(arg, Value) and arg.is_folded for arg in args) and shape[0] == 1
    y = b.call(op, *(_operand(arg, len(shape), folded=folded) for arg in args), **kwargs)
    if all(arg.shared is not None for arg in args if isinstance(arg, Value)):
        return Value(shape, dtype, shared=y)
    return Value(shape, dtype, folded=y) if folded else Value(shape, dtype, rows=y)


def _operand(x: Operand, rank: int, *, folded: bool) -> Node:
    if not isinstance(x, Value):
        return x
    if x.shared is not None:
        return x.shared
    return with_rank(x, rank).folded if folded else with_rank(x, rank).rows


def scalar(b: Builder, number: Term, dtype: torch.dtype) -> Value:
    """A number or a formula as a value with no axes."""
    if varies(number):
        return Value((), dtype, rows=b.lengths(number).to(dtype))
    return Value((), dtype, shared=b.call(torch.full, (), number, dtype=dtype, device=b.device))


def _with_promoted_scalars(b: Builder, args: Sequence[Operand]) -> list[Operand]:
    """Cast scalars as torch would. With a batch axis they would otherwise decide the type."""
    values = sorted((arg for arg in args if isinstance(arg, Value)), key=lambda x: not x.rank)
    common = torch.empty([1] * bool(values[0].rank), dtype=values[0].dtype, device="meta")
    others = [torch.empty([1] * bool(x.rank), dtype=x.dtype, device="meta") for x in values[1:]]
    for other in [*others, *(arg.kind() for arg in args if isinstance(arg, SizeExpression))]:
        common = common.to(torch.result_type(common, other))
    wide = torch.float32 if common.dtype in (torch.float16, torch.bfloat16) else common.dtype

    def promoted(operand: Operand) -> Operand:
        if isinstance(operand, Value) and not operand.rank and operand.dtype != torch.bool:
            return cast(b, operand, wide)
        return scalar(b, operand, wide) if varies(operand) else operand

    return [promoted(arg) for arg in args]


@rewrite(aten.masked_fill)
def _masked_fill(x: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    """Choose between the value and the cells."""
    if isinstance(value, Tensor):
        return torch.where(mask, value.to(x.dtype), x)
    return torch.where(mask, x.new_full((), value), x)


@rewrite(aten.prelu)
def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    """Scale the negative cells by each channel's weight."""
    return torch.where(x > 0, x, x * weight.reshape([-1, *[1] * (x.dim() - 2)][: x.dim()]))


@rewrite(aten.glu)
def _glu(x: Tensor, axis: int) -> Tensor:
    """Gate the first half of an axis by the second."""
    values, gates = x.chunk(2, axis)
    return values * gates.sigmoid()


@rule(aten.view_as_real)
def _view_as_real(b: Builder, x: Value) -> Value:
    """Add an axis with the two parts."""
    return Value((*x.shape, 2), b.dtype, rows=b.call(torch.view_as_real, x.rows))


@rule(aten.view_as_complex)
def _view_as_complex(b: Builder, x: Value) -> Value:
    """Read the last axis as the two parts."""
    b.domain.same(x.shape[-1], 2)
    return Value(x.shape[:-1], b.dtype, rows=b.call(torch.view_as_complex, x.rows.contiguous()))


@family({aten.tril: operator.le, aten.triu: operator.ge})
def _triangle(b: Builder, keeps: Callable[[Node, Node], Node], x: Value, diagonal: Term) -> Value:
    """Compare each column with its row's diagonal, which may depend on the length."""
    rows = b.along(b.positions(x.shape[-2]), x.rank - 2, x.rank) + b.per_row(diagonal, x.rank)
    columns = b.along(b.positions(x.shape[-1]), x.rank - 1, x.rank)
    zero = False if x.dtype == torch.bool else 0
    return Value(x.shape, x.dtype, rows=b.call(torch.where, keeps(columns, rows), x.rows, zero))
