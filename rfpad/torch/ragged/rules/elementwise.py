"""Ops that leave each cell where it is, and broadcast their operands."""

import functools
from typing import Any

import torch
from torch import Tensor

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import writes
from rfpad.torch.ragged.dispatch.op import REQUIRED, Op, constant, decline, follow, needs_gradient
from rfpad.torch.ragged.dispatch.registry import RULES, Rule, rule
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
from rfpad_torch import internals

_COMPARISONS = """
    eq ne lt le gt ge less less_equal greater greater_equal not_equal T.__eq__ T.__ne__ T.__lt__
    T.__le__ T.__gt__ T.__ge__
"""
_SUMS = """
    add sub subtract rsub mul multiply T.__add__ T.__radd__ T.__sub__ T.__rsub__ T.__mul__
    T.__rmul__ maximum minimum fmax fmin clamp clip clamp_min clamp_max
"""
_QUOTIENTS = """
    div divide true_divide floor_divide remainder fmod T.__div__ T.__truediv__ T.__floordiv__
    T.__mod__
"""
_OTHER_ARITHMETIC = """
    T.__rdiv__ T.__rtruediv__ T.__rfloordiv__ T.__rmod__ pow T.__pow__ T.__rpow__ where
"""
_BOUNDED = f"""
    neg negative T.__neg__ abs absolute T.__abs__ sign sgn signbit floor ceil round trunc fix frac
    sin cos tanh atan arctan erf erfc sigmoid special.expit special.erf square relu F.relu6
    F.leaky_relu F.elu F.selu F.celu F.gelu F.silu F.mish F.hardswish F.hardsigmoid F.hardtanh
    F.hardshrink F.softshrink F.tanhshrink F.softplus F.softsign F.logsigmoid
    {internals.PRIVATE_OPS["threshold"]}
    isnan isinf isfinite isposinf isneginf isclose nan_to_num logical_and logical_or logical_xor
    logical_not bitwise_and bitwise_or bitwise_xor bitwise_not T.__and__ T.__or__ T.__xor__
    T.__rand__ T.__ror__ T.__rxor__ T.__invert__ T.__lshift__ T.__rshift__ heaviside
"""
_UNBOUNDED = """
    exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal tan asin acos sinh cosh asinh acosh
    atanh atan2 arctan2 hypot erfinv logit lgamma digamma sinc i0 xlogy logaddexp copysign angle
    lerp addcmul addcdiv masked_fill torch.complex torch.polar torch.fill deg2rad rad2deg
"""
_STAYS_FINITE = {each.split(".")[-1] for each in f"{_COMPARISONS} {_SUMS} {_BOUNDED}".split()}
_TAKES_NUMBERS = {"fill", "relu", "round", "nan_to_num", "logit"} | {
    name.removeprefix("F.") for name in _BOUNDED.split() if name.startswith("F.")
}
"""A tensor among their further arguments stands for a number or a switch."""
_DIVIDES = {each.split(".")[-1] for each in _QUOTIENTS.split()}
_PROMOTES = {
    each.split(".")[-1]
    for each in f"{_COMPARISONS} {_SUMS} {_QUOTIENTS} {_OTHER_ARITHMETIC}".split()
} | {"max", "min"}


@rule(
    f"{_COMPARISONS} {_SUMS} {_QUOTIENTS} {_OTHER_ARITHMETIC} {_BOUNDED} {_UNBOUNDED}",
    cellwise=True,
)
def elementwise(op: Op) -> Any:
    if op.name == "where" and len(op.args) + len(op.kwargs) == 1:
        return op.x.nonzero(as_tuple=True)
    op.is_arithmetic = True
    op.mixes_rows = bool(op.sizes) and any(size.together is not None for size in op.sizes)
    if not op.tensors:
        return follow(op.func, follow(torch.tensor, op.args[0]), *op.args[1:], **op.kwargs)
    if op.args and type(op.args[0]) in (int, float) and not all(s.is_uniform for s in op.sizes):
        decline()
    if len(op.args) > 2 and op.name in ("add", "sub", "subtract", "rsub"):
        decline()  # the old form add(alpha, other), which needs alpha to stay a number
    if op.name in _TAKES_NUMBERS and op.followed and {*map(id, op.followed)} != {id(op.x)}:
        decline()
    if not op.sizes and are_alike(op.tensors) and (y := _on_alike(op)) is not None:
        return y
    if len(op.tensors) == 1:
        operands, shape = op.tensors, extents_of(op.tensors[0])
        where = op.followed[0].batch_axis if op.followed else None
    else:
        operands, shape, where = broadcast(op, op.tensors)
    varies = not all(each.is_uniform for each in op.sizes)
    if not varies and (packed := _on_packed(op, shape)) is not None:
        return op.wrap(packed, shape, where)
    return op.give(shape, where, lambda: _on_padded(op, operands, shape, varies))


def _stays_finite(op: Op) -> bool:
    return op.name in _STAYS_FINITE or (
        op.name in _DIVIDES and len(op.args) == 2 and type(op.args[1]) in (int, float)
    )


def _on_alike(op: Op) -> Sequences | None:
    """The commonest case: one or two padded operands that need no lining up and no cleaning."""
    x, args, count = op.followed[0], op.args, len(op.followed)
    if not x.extents or not args or args[0] is not x or not _stays_finite(op):
        return None
    if count > 1 and (len(args) != 2 or count > 2 or args[1] is not op.followed[1]):
        return None
    held = [*map(Sequences.current, op.followed)]
    if type(held[0]) is not Padded or type(held[-1]) is not Padded:
        return None
    y = op.func(held[0].tensor, *(args[1:] if count == 1 else [held[1].tensor]), **op.kwargs)
    return op.wrap(y, x.extents, x.batch_axis)


def _on_packed(op: Op, shape: Shape) -> Packed | None:
    """The result on real cells only, if an operand is packed and the others can be."""
    if not any(type(each.current()) is Packed for each in op.followed):
        return None
    outer, inner = split_for_packing(shape)
    for each in op.tensors:
        own = extents_of(each)
        if type(each) is Sequences:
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


def _on_padded(op: Op, operands: list[Tensor], shape: Shape, varies: bool) -> Tensor:
    device = (op.followed or operands)[0].device
    real = None if _stays_finite(op) else real_cells(shape, device)
    common = _common_dtype(op, shape) if varies or _has_scalars(op) else None
    # A Python number is exact in a product with half floats, so a `Size` must be too.
    is_widened = varies and common in (torch.float16, torch.bfloat16)
    if is_widened and not any(part in op.name for part in ("mul", "div")):
        decline()
    dtype = torch.float32 if is_widened else common

    def padded(value: Any) -> Any:
        if type(value) in SIZE_TYPES and not value.is_uniform:
            assert dtype is not None
            value = scalars(value, dtype, device)
        if not isinstance(value, Tensor):
            return constant(value)
        tensor = aligned(value, len(shape))
        if dtype is not None and not (op.name == "where" and tensor.dtype == torch.bool):
            tensor = tensor.to(dtype)
        # Padding must neither divide an integer by zero, nor send NaN into a gradient.
        is_whole = not tensor.is_floating_point() and tensor.dtype != torch.bool
        is_divisor = is_whole and ("div" in op.name or "mod" in op.name or "remainder" in op.name)
        if real is not None and (is_divisor or needs_gradient(tensor)):
            tensor = torch.where(real, tensor, 1 if is_divisor else tensor.detach())
        return tensor

    args, kwargs = op.mapped(padded)
    if varies and op.name in ("clamp", "clip"):  # torch takes two numbers or two tensors
        args, kwargs = trees.map_arguments(functools.partial(_as_tensor, args[0]), (args, kwargs))
    y = op.func(*args, **kwargs)
    y = y.to(common) if is_widened else y
    y = y if y.dim() > len(shape) else y[None]
    return y if real is None else cleaned(op, y, shape)


def _as_tensor(like: Tensor, value: Any) -> Any:
    return like.new_tensor(value) if type(value) in (int, float) else value


def _has_scalars(op: Op) -> bool:
    """A tensor with no axes yields to the dtype of others, but in the batch it has an axis."""
    return any(not each.extents for each in op.followed) and len(op.tensors) > 1


def _common_dtype(op: Op, shape: Shape) -> torch.dtype | None:
    """The dtype in which the op computes for a sequence alone."""
    numeric = [each for each in op.tensors if op.name != "where" or each.dtype != torch.bool]
    if not op.sizes and len({each.dtype for each in numeric}) < 2:
        return None
    if op.name not in _PROMOTES:
        decline()
    values: list[Any] = [
        torch.empty((1,) * bool(extents_of(each)), dtype=each.dtype) for each in numeric
    ]
    values += [each.values[0] for each in op.sizes]
    values += [each for each in op.args if type(each) is float]
    if not isinstance(values[0], Tensor):
        decline()
    dtype: torch.dtype = functools.reduce(_promoted, values).dtype
    is_narrow = dtype in (torch.bool, torch.uint8, torch.int8, torch.int16)
    return decline() if is_narrow and op.sizes else dtype


def _promoted(one: Tensor, other: Any) -> Tensor:
    """A stand-in for the result of an op on two stand-ins."""
    rank = max(one.dim(), other.dim() if isinstance(other, Tensor) else 0)
    return torch.empty((1,) * rank, dtype=torch.result_type(one, other))


def _mapped(op: Op, x: Sequences, change: Any) -> Sequences:
    """The result of an op that works on any storage as it is."""
    return Sequences.make(op.batch, x.current().map(change), x.extents, x.batch_axis)


@rule(
    "T.to T.type T.type_as T.float T.double T.half T.bfloat16 T.long T.int T.short T.char T.byte "
    "T.bool T.cfloat T.cdouble T.cpu T.cuda",
    cellwise=True,
)
def cast(op: Op) -> Any:
    args, kwargs = op.mapped(lambda each: each.held.tensor if type(each) is Sequences else each)
    if type(op.args[0]) is not Sequences:
        return op.func(*args, **kwargs)
    kwargs.pop("memory_format", None)
    x = op.x
    sample = op.func(args[0].new_empty(0), *args[1:], **kwargs)
    if isinstance(sample, str):
        return sample
    if (sample.dtype, sample.device) == (x.dtype, x.device) and not kwargs.get("copy"):
        return x
    y = _mapped(op, x, lambda each: op.func(each, *args[1:], **kwargs))
    if type(y.held) is Padded and y.dtype == torch.float16 and has_padding(y.extents):
        y.held = Padded(cleaned(op, y.held.tensor, y.extents))  # it may have overflowed
    return y


@rule("clone", cellwise=True)
def clone(op: Op) -> Any:
    return _mapped(op, op.x, lambda each: each)  # storage is never written into


@rule("T.contiguous", aliasing="maybe", cellwise=True)
def contiguous(op: Op) -> Any:
    return _mapped(op, op.x, Tensor.contiguous)


@rule("detach T.data real imag conj resolve_conj resolve_neg", aliasing="maybe", cellwise=True)
def other_view(op: Op) -> Any:
    if op.name == "data" and not op.x.needs_gradient:
        return op.x
    return _mapped(op, op.x, op.run_on)


@rule(
    "torch.zeros_like torch.ones_like torch.empty_like torch.full_like torch.rand_like "
    "torch.randn_like torch.randint_like bernoulli",
    cellwise=True,
)
def like(op: Op) -> Any:
    x = op.x
    op.kwargs = {name: each for name, each in op.kwargs.items() if name != "memory_format"}
    if op.name == "empty_like":
        op.func = torch.zeros_like  # padding must be finite

    def compute() -> Tensor:
        is_random = op.name.startswith(("rand", "bern"))
        padded = x.padded(may_share=not is_random or op.draws_once)
        return op.run_on(filled(padded, x.extents, 0) if op.name == "bernoulli" else padded)  # type: ignore[no-any-return]

    return op.give(x.extents, x.batch_axis, compute)


@rule("F.dropout F.alpha_dropout F.dropout#d F.feature_alpha_dropout torch.dropout", cellwise=True)
def dropout(op: Op) -> Any:
    x = op.x
    p, training, train, _ = op.parse(p=0.5, training=None, train=None, inplace=False)
    if not (training or train) or not p:
        return x
    if op.name in ("dropout", "alpha_dropout"):
        if type(x.current()) is Padded:
            return op.wrap(op.run_on(x.padded(may_share=op.draws_once)), x.extents, x.batch_axis)
        return _mapped(op, x, op.run_on)
    if op.name[-1] == "d" and len(x.extents) != int(op.name[-2]) + 2:
        decline()

    def by_channel() -> Tensor:
        return op.run_on(x.padded().flatten(0, 1)).unflatten(0, (op.count, -1))  # type: ignore[no-any-return]

    return op.give(x.extents, x.batch_axis, by_channel)


@rule("prelu", composite=True)
def prelu(op: Op) -> Any:
    x, (weight,) = op.x, op.parse(weight=REQUIRED)
    op.require_constant(weight)
    if weight.numel() > 1:
        features(op, x, 1)
    slope = weight.reshape(-1, *[1] * (len(x.extents) - 2)) if weight.numel() > 1 else weight[0]
    y = x.to(torch.prelu(x.held.tensor.new_zeros(1), weight.flatten()[:1]).dtype)  # for autocast
    return torch.where(y > 0, y, y * slope.to(y.dtype))


def _copy(op: Op) -> Any:
    x, source = op.x, op.args[1]
    if not isinstance(source, Tensor):
        return torch.fill(x, source)
    (x, source), shape, where = broadcast(op, [x, source])  # type: ignore[assignment]
    if shape != x.extents:
        decline()

    def compute() -> Tensor:
        padded = aligned(op.lift(source), len(shape)).to(x.device, x.dtype)
        return padded.expand(len(padded), *sizes_of(shape))

    return op.give(shape, where, compute)


RULES[writes.copy] = Rule(_copy, "copy_", "never", is_cellwise=True, is_composite=False)
