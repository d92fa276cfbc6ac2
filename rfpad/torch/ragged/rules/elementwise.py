"""Ops that leave each cell where it is, and broadcast their operands."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import writes
from rfpad.torch.ragged.dispatch.op import (
    Found,
    Op,
    Result,
    constant,
    decline,
    follow,
    needs_gradient,
)
from rfpad.torch.ragged.dispatch.registry import family, rule
from rfpad.torch.ragged.rules.common import (
    aligned,
    are_alike,
    broadcast,
    cleaned,
    extents_of,
    features,
    filled,
)
from rfpad.torch.ragged.values.padding import scalars
from rfpad.torch.ragged.values.shapes import Shape, has_padding, real_cells, sizes_of
from rfpad.torch.ragged.values.sizes import SIZE_TYPES
from rfpad.torch.ragged.values.storage import Packed, Padded, split_for_packing
from rfpad.torch.ragged.values.tensor import Sequences


class _Kind(NamedTuple):
    """What the batched form must know about an op."""

    stays_finite: bool = False
    """Finite padding gives finite padding."""
    promotes: bool = False
    """It computes in the type that `torch.result_type` gives for its operands."""
    takes_numbers: bool = False
    """A tensor among its further arguments stands for a number or a switch."""
    scales: bool = False
    """It multiplies or divides, for which torch keeps a Python number exact."""
    divides: bool = False
    """An integer 0 among its operands is an error."""
    has_bounds: bool = False
    """Its further arguments must be all numbers or all tensors."""
    has_condition: bool = False
    """Its boolean operand keeps its type."""


_SUM = _Kind(stays_finite=True, promotes=True)
_REMAINDER = _Kind(promotes=True, divides=True)
_QUOTIENT = _Kind(promotes=True, divides=True, scales=True)

# fmt: off
_KINDS: dict[_Kind, tuple[Any, ...]] = {
    _SUM: (
        torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge, torch.less, torch.less_equal,
        torch.greater, torch.greater_equal, torch.not_equal, Tensor.__eq__, Tensor.__ne__,
        Tensor.__lt__, Tensor.__le__, Tensor.__gt__, Tensor.__ge__, torch.maximum, torch.minimum,
        torch.fmax, torch.fmin, torch.clamp_min, torch.clamp_max, torch.add, torch.sub,
        torch.subtract, torch.rsub, Tensor.__add__, Tensor.__radd__, Tensor.__sub__,
        Tensor.__rsub__,
    ),
    _SUM._replace(scales=True): (torch.mul, torch.multiply, Tensor.__mul__, Tensor.__rmul__),
    _SUM._replace(has_bounds=True): (torch.clamp, torch.clip),
    _Kind(promotes=True): (torch.pow, Tensor.__pow__, Tensor.__rpow__),
    _QUOTIENT: (Tensor.__rtruediv__, Tensor.__rfloordiv__),
    _REMAINDER: (Tensor.__rmod__,),
    _Kind(stays_finite=True): (
        torch.neg, torch.negative, Tensor.__neg__, torch.abs, torch.absolute, Tensor.__abs__,
        torch.sign, torch.sgn, torch.signbit, torch.floor, torch.ceil, torch.trunc, torch.fix,
        torch.frac, torch.sin, torch.cos, torch.tanh, functional.tanh, torch.atan, torch.arctan,
        torch.erf, torch.erfc, torch.sigmoid, functional.sigmoid, torch.special.expit,
        torch.special.erf, torch.square, torch.isnan, torch.isinf, torch.isfinite, torch.isposinf,
        torch.isneginf, torch.isclose, torch.logical_and, torch.logical_or, torch.logical_xor,
        torch.logical_not, torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor,
        torch.bitwise_not, Tensor.__and__, Tensor.__or__, Tensor.__xor__, Tensor.__rand__,
        Tensor.__ror__, Tensor.__rxor__, Tensor.__invert__, Tensor.__lshift__, Tensor.__rshift__,
        torch.heaviside,
    ),
    _Kind(stays_finite=True, takes_numbers=True): (
        torch.round, torch.nan_to_num, torch.relu, functional.relu, functional.relu6,
        functional.leaky_relu, functional.elu, functional.selu, functional.celu, functional.gelu,
        functional.silu, functional.mish, functional.hardswish, functional.hardsigmoid,
        functional.hardtanh, functional.hardshrink, functional.softshrink, functional.tanhshrink,
        functional.softplus, functional.softsign, functional.logsigmoid, functional.threshold,
    ),
    _Kind(takes_numbers=True): (torch.fill, torch.logit),
    _Kind(): (
        torch.exp, torch.exp2, torch.expm1, torch.log, torch.log2, torch.log10, torch.log1p,
        torch.sqrt, torch.rsqrt, torch.reciprocal, torch.tan, torch.asin, torch.acos, torch.sinh,
        torch.cosh, torch.asinh, torch.acosh, torch.atanh, torch.atan2, torch.arctan2, torch.hypot,
        torch.erfinv, torch.lgamma, torch.digamma, torch.sinc, torch.i0, torch.xlogy,
        torch.logaddexp, torch.copysign, torch.angle, torch.lerp, torch.addcmul, torch.addcdiv,
        torch.masked_fill, torch.complex, torch.polar, torch.deg2rad, torch.rad2deg,
    ),
}
_DIVISIONS: dict[_Kind, tuple[Any, ...]] = {
    _QUOTIENT: (
        torch.div, torch.divide, torch.true_divide, torch.floor_divide, Tensor.__div__,
        Tensor.__truediv__, Tensor.__floordiv__,
    ),
    _REMAINDER: (torch.remainder, torch.fmod, Tensor.__mod__),
}
_CASTS = (
    Tensor.to, Tensor.type, Tensor.type_as, Tensor.float, Tensor.double, Tensor.half,
    Tensor.bfloat16, Tensor.long, Tensor.int, Tensor.short, Tensor.char, Tensor.byte, Tensor.bool,
    Tensor.cpu, Tensor.cuda, Tensor.cfloat, Tensor.cdouble,  # type: ignore[attr-defined]
)
# fmt: on


@family({func: kind for kind, funcs in _KINDS.items() for func in funcs}, cellwise=True)
def elementwise(op: Op, kind: _Kind, *args: object, **kwargs: object) -> Found | Sequences:
    """Run the op once, on the padded batch or on the packed real cells."""
    if kind is _SUM and len(args) > 2:
        decline()  # the old form add(alpha, other), which needs alpha to stay a number
    if kind.takes_numbers and any(operand is not op.x for operand in op.followed):
        decline()
    if kind.stays_finite and not op.sizes and _are_plain_and_alike(op):
        return op.by_step(op.x.extents, op.x.batch_axis, op.func)
    uses_batch_size, varies = op.uses_batch_size, not all(size.is_uniform for size in op.sizes)
    if not op.tensors:
        y = follow(op.func, follow(torch.tensor, op.args[0]), *op.args[1:], **op.kwargs)
        return Found(y, uses_batch_size, scales_by_batch=uses_batch_size)
    if varies and op.args and type(op.args[0]) in (int, float):
        decline()
    operands, shape, batch_axis, mixes_rows = broadcast(op, op.tensors)
    if not varies and (packed := _on_packed(op, shape)) is not None:
        y = op.wrap(packed, shape, batch_axis)
    else:
        y = op.give(shape, batch_axis, lambda: _on_padded(op, kind, operands, shape, varies))
    return Found(y, mixes_rows or uses_batch_size, scales_by_batch=uses_batch_size)


@family({func: kind for kind, funcs in _DIVISIONS.items() for func in funcs}, cellwise=True)
def division(op: Op, kind: _Kind, *args: object, **kwargs: object) -> Found | Sequences:
    """Padding stays finite if the divisor is a Python number."""
    is_by_number = len(args) == 2 and type(args[1]) in (int, float)
    return elementwise(op, kind._replace(stays_finite=is_by_number), *args, **kwargs)


@rule(torch.where, cellwise=True)
def choice(op: Op, *args: Tensor, **kwargs: Tensor) -> Found | Result:
    """With one argument, `where` is `nonzero`."""
    if len(args) + len(kwargs) == 1:
        return op.lift(op.tensors[0]).nonzero(as_tuple=True)
    return elementwise(op, _Kind(promotes=True, has_condition=True), *args, **kwargs)


def extreme_of_two(op: Op) -> Found | Sequences:
    """`max(x, y)` or `min(x, y)`, which share their functions with the reductions."""
    return elementwise(op, _Kind(promotes=True), *op.args, **op.kwargs)


def _are_plain_and_alike(op: Op) -> bool:
    """The commonest case: padded operands that need no lining up."""
    operands = op.args[: len(op.tensors)]
    if len(operands) < len(op.tensors) or not are_alike(operands) or not operands[0].extents:
        return False
    return all(type(x.current()) is Padded for x in operands)


def _on_packed(op: Op, shape: Shape) -> Packed | None:
    """The result on real cells only, if an operand is packed and the others can be."""
    if not any(type(x.current()) is Packed for x in op.followed):
        return None
    outer, inner = split_for_packing(shape)
    for operand in op.tensors:
        own = extents_of(operand)
        if type(operand) is Sequences:
            if len(own) != len(shape) or own[: len(outer)] != outer:
                return None
        elif any(size != 1 for size in own[: max(len(own) - len(inner), 0)]):
            return None

    def packed(value: Any) -> Any:
        if type(value) is Sequences:
            return value.packed()
        if isinstance(value, Tensor) and value.dim() > len(inner):
            return value.reshape(1, *value.shape[value.dim() - len(inner) :])
        return constant(value)

    args, kwargs = op.mapped(packed)
    return Packed(op.func(*args, **kwargs))


def _on_padded(op: Op, kind: _Kind, operands: list[Tensor], shape: Shape, varies: bool) -> Tensor:
    device = (op.followed or operands)[0].device
    real = None if kind.stays_finite else real_cells(shape, device)
    common = _common_dtype(op, kind) if varies or _has_scalars(op) else None
    # A Python number is exact in a product with half floats, so a `Size` must be too.
    is_widened = varies and common in (torch.float16, torch.bfloat16)
    if is_widened and not kind.scales:
        decline()
    dtype = torch.float32 if is_widened else common

    def padded(value: Any) -> Any:
        if type(value) in SIZE_TYPES and not value.is_uniform:
            assert dtype is not None
            value = scalars(value, dtype, device)
        if not isinstance(value, Tensor):
            return constant(value)
        tensor = aligned(value, len(shape))
        if dtype is not None and not (kind.has_condition and tensor.dtype == torch.bool):
            tensor = tensor.to(dtype)
        # Padding must neither divide an integer by zero, nor send NaN into a gradient.
        is_whole = not tensor.is_floating_point() and tensor.dtype != torch.bool
        is_divisor = is_whole and kind.divides
        if real is not None and (is_divisor or needs_gradient(tensor)):
            tensor = torch.where(real, tensor, 1 if is_divisor else tensor.detach())
        return tensor

    args, kwargs = op.mapped(padded)
    if varies and kind.has_bounds:
        args, kwargs = trees.map_arguments(functools.partial(_as_tensor, args[0]), (args, kwargs))
    y = op.func(*args, **kwargs)
    y = y.to(common) if is_widened else y
    y = y if y.dim() > len(shape) else y[None]
    return y if real is None else cleaned(op, y, shape)


def _as_tensor(like: Tensor, value: Any) -> Any:
    return like.new_tensor(value) if type(value) in (int, float) else value


def _has_scalars(op: Op) -> bool:
    """A tensor with no axes yields to the dtype of others, but in the batch it has an axis."""
    return any(not x.extents for x in op.followed) and len(op.tensors) > 1


def _common_dtype(op: Op, kind: _Kind) -> torch.dtype | None:
    """The dtype in which the op computes for a sequence alone."""
    numeric = [x for x in op.tensors if not kind.has_condition or x.dtype != torch.bool]
    if not op.sizes and len({x.dtype for x in numeric}) < 2:
        return None
    if not kind.promotes:
        decline()
    values: list[Any] = [torch.empty((1,) * bool(extents_of(x)), dtype=x.dtype) for x in numeric]
    values += [size.values[0] for size in op.sizes]
    values += [value for value in op.args if type(value) is float]
    if not isinstance(values[0], Tensor):
        decline()
    dtype: torch.dtype = functools.reduce(_promoted, values).dtype
    is_narrow = dtype in (torch.bool, torch.uint8, torch.int8, torch.int16)
    return decline() if is_narrow and op.sizes else dtype


def _promoted(one: Tensor, other: Any) -> Tensor:
    """A stand-in for the result of an op on two stand-ins."""
    rank = max(one.dim(), other.dim() if isinstance(other, Tensor) else 0)
    return torch.empty((1,) * rank, dtype=torch.result_type(one, other))


def _mapped(x: Sequences, change: Callable[[Tensor], Tensor]) -> Sequences:
    """The result of an op that works on any storage as it is."""
    return Sequences.make(x.batch, x.current().map(change), x.extents, x.batch_axis)


@rule(*_CASTS, cellwise=True)
def cast(op: Op, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    """Convert the storage as it is. A followed argument only lends its type and device."""
    args, kwargs = trees.map_arguments(
        lambda value: value.held.tensor if type(value) is Sequences else value, (args, kwargs)
    )
    if type(x) is not Sequences:
        return op.call(x, *args, **kwargs)
    kwargs.pop("memory_format", None)
    sample = op.call(x.held.tensor.new_empty(0), *args, **kwargs)
    if not isinstance(sample, Tensor):
        return sample  # `type()` without an argument gives a name
    if (sample.dtype, sample.device) == (x.dtype, x.device) and not kwargs.get("copy"):
        return x
    y = _mapped(x, lambda tensor: op.call(tensor, *args, **kwargs))
    if type(y.held) is Padded and y.dtype == torch.float16 and has_padding(y.extents):
        y.held = Padded(cleaned(op, y.held.tensor, y.extents))  # it may have overflowed
    return y


@rule(torch.clone, cellwise=True)
def clone(op: Op, x: Sequences, memory_format: object = None) -> Sequences:
    """Share the storage, which is never written into."""
    return _mapped(x, lambda tensor: tensor)


@rule(Tensor.contiguous, aliasing="maybe", cellwise=True)
def contiguous(op: Op, x: Sequences, memory_format: object = None) -> Found:
    """A memory format changes no value, and would not fit the storage's rank."""
    return Found(_mapped(x, Tensor.contiguous), step=lambda padded, **_: padded.contiguous())


@rule(torch.real, torch.imag, torch.conj, aliasing="maybe", cellwise=True)
@rule(torch.detach, torch.resolve_conj, torch.resolve_neg, aliasing="maybe", cellwise=True)
def other_view(op: Op, x: Sequences) -> Sequences:
    """Take the same view of the storage."""
    return _mapped(x, op.func)


@rule(Tensor.data, aliasing="maybe", cellwise=True)
def data(op: Op, x: Sequences) -> Sequences:
    """Without a gradient, `x.data` is `x`, so that a write into it is certain to reach `x`."""
    return _mapped(x, op.func) if x.needs_gradient else x


@family({torch.empty_like: torch.zeros_like}, cellwise=True)  # padding must be finite
@family(
    {func: func for func in (torch.zeros_like, torch.ones_like, torch.full_like)}, cellwise=True
)
def constant_like(
    op: Op, make: Callable[..., Tensor], x: Sequences, *args: object, **options: object
) -> Sequences:
    """Make a padded batch of one value."""
    return _like(op, x, make, lambda: x.padded(may_share=True), args, options)


@family(
    dict.fromkeys([torch.rand_like, torch.randn_like, torch.randint_like], False), cellwise=True
)
@family({torch.bernoulli: True}, cellwise=True)
def random_like(
    op: Op, reads_cells: bool, x: Sequences, *args: object, **options: object
) -> Sequences:
    """Draw for the whole padded batch. Its padding may hold no probability."""

    def source() -> Tensor:
        padded = x.padded(may_share=op.draws_once)
        return filled(padded, x.extents, 0) if reads_cells else padded

    return _like(op, x, op.func, source, args, options)


def _like(
    op: Op,
    x: Sequences,
    make: Callable[..., Tensor],
    source: Callable[[], Tensor],
    args: tuple[object, ...],
    options: dict[str, object],
) -> Sequences:
    options.pop("memory_format", None)
    op.require_constant(args, list(options.values()))
    args, options = trees.map_arguments(constant, (args, options))
    return op.give(x.extents, x.batch_axis, lambda: make(source(), *args, **options))


@rule(functional.dropout, functional.alpha_dropout, torch.dropout, cellwise=True)
def dropout(
    op: Op,
    x: Sequences,
    p: float,
    training: bool = False,
    inplace: bool = False,
    train: bool = False,
) -> Found | Sequences:
    """Drop cells of any storage. `torch.dropout` spells `training` as `train`."""
    if not (training or train) or not p:
        return Found(x, step=lambda *_, **__: None)
    if type(x.current()) is Padded:
        return op.wrap(op.run_on(x.padded(may_share=op.draws_once)), x.extents, x.batch_axis)
    return _mapped(x, op.run_on)


@family({functional.feature_alpha_dropout: None}, cellwise=True)
@family({functional.dropout1d: 3, functional.dropout2d: 4, functional.dropout3d: 5}, cellwise=True)
def channel_dropout(
    op: Op, rank: int | None, x: Sequences, p: float, training: bool, inplace: bool = False
) -> Sequences:
    """Drop whole channels, with the sequences on the first axis."""
    if not training or not p:
        return x
    if rank not in (None, len(x.extents)):
        decline()

    def compute() -> Tensor:
        return op.run_on(x.padded().flatten(0, 1)).unflatten(0, (op.count, -1))  # type: ignore[no-any-return]

    return op.give(x.extents, x.batch_axis, compute)


@rule(torch.prelu, composite=True)
def prelu(op: Op, x: Sequences, weight: Tensor) -> Tensor:
    """Choose between `x` and its product with the slope."""
    op.require_constant(weight)
    if weight.numel() > 1:
        features(op, x, 1)
    slope = weight.reshape(-1, *[1] * (len(x.extents) - 2)) if weight.numel() > 1 else weight[0]
    y = x.to(torch.prelu(x.held.tensor.new_zeros(1), weight.flatten()[:1]).dtype)  # for autocast
    return torch.where(y > 0, y, y * slope.to(y.dtype))


@rule(writes.copy, cellwise=True)
def copy(op: Op, x: Sequences, other: Tensor | float, non_blocking: bool = False) -> Found | Tensor:
    """Broadcast the source to the shape of `x`."""
    if not isinstance(other, Tensor):
        return torch.fill(x, other)
    (target, source), shape, batch_axis, mixes_rows = broadcast(op, [x, other])
    if shape != extents_of(target):
        decline()

    def compute() -> Tensor:
        padded = aligned(op.lift(source), len(shape)).to(x.device, x.dtype)
        return padded.expand(len(padded), *sizes_of(shape))

    return Found(op.give(shape, batch_axis, compute), mixes_rows)
