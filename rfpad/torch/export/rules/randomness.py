"""Random draws. Each input gets its own, unless the stock model draws once for its batch."""

from typing import Any

import torch
from torch import Tensor

from rfpad.torch.export.graph import Builder, Node, Shape, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules.elementwise import broadcast_shape, with_rank
from rfpad.torch.export.rules.registry import name_of, ops, rewrite, rule
from rfpad.torch.export.sizes.formulas import varies
from rfpad_torch import internals


def _sizes(b: Builder, shape: Shape) -> list[Node]:
    return [1 if b.draws_once else b.batch, *b.capacities(shape)]


def _require_plain(b: Builder, numbers: Any, generator: Any) -> None:
    if generator is not None:
        raise CannotFollowError("it draws from a generator of its own")
    if any(varies(number) or isinstance(number, Value) for number in numbers):
        raise CannotFollowError(f"it gives {b.op} a bound that depends on the input")


@rule("rand randn randint")
def _draw(b: Builder, *args: Any, generator: Any = None, **kwargs: Any) -> Value:
    *bounds, shape = args
    _require_plain(b, bounds, generator)
    draw = getattr(torch, name_of(b.op).removesuffix("_like"))
    node = b.call(draw, *bounds, _sizes(b, shape), dtype=b.dtype, device=b.device)
    return Value(shape, b.dtype, rows=node)


@rule("rand_like randn_like randint_like")
def _draw_like(b: Builder, x: Value, *bounds: Any, **kwargs: Any) -> Value:
    return _draw(b, *bounds, x.shape, **kwargs)


@rule(
    """bernoulli.p uniform.default normal_functional.default exponential.default cauchy.default
    log_normal.default geometric.default random.default random.to random.from"""
)
def _redraw(b: Builder, x: Value, *args: Any, generator: Any = None) -> Value:
    _require_plain(b, args, generator)
    blank = b.call(torch.zeros, _sizes(b, x.shape), dtype=x.dtype, device=b.device)
    return Value(x.shape, x.dtype, rows=b.call(b.op, blank, *args))


@rule("bernoulli.default")
def _bernoulli(b: Builder, p: Value, generator: Any = None) -> Value:
    _require_plain(b, (), generator)
    draws = b.call(torch.rand, _sizes(b, p.shape), device=b.device)
    return Value(p.shape, p.dtype, rows=(draws < p.rows).to(p.dtype))


@rewrite("bernoulli.Tensor")
def _bernoulli_by(x: Tensor, p: Tensor, *, generator: Any = None) -> Tensor:
    return torch.bernoulli(p.expand_as(x), generator=generator).to(x.dtype)


@rule("normal.float_float")
def _normal(b: Builder, mean: Any, spread: Any, shape: Shape, **kwargs: Any) -> Value:
    _require_plain(b, (mean, spread), kwargs.get("generator"))
    noise = b.call(torch.randn, _sizes(b, shape), dtype=b.dtype, device=b.device)
    return Value(shape, b.dtype, rows=noise * spread + mean)


@rule("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def _normal_around(b: Builder, *moments: Any, **kwargs: Any) -> Value:
    shape = broadcast_shape(b, [x.shape for x in moments if isinstance(x, Value)])
    _require_plain(b, [x for x in moments if not isinstance(x, Value)], None)
    mean, spread = (
        with_rank(x, len(shape)).rows.detach() if isinstance(x, Value) else x for x in moments
    )
    rows = _normal(b, 0, 1, shape, **kwargs).rows * spread + mean
    return Value(shape, b.dtype, rows=rows.to(b.dtype))


@rule("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(b: Builder, x: Value, p: float, train: bool) -> Value:
    if not (train and p):
        return x
    if b.draws_once and "alpha" in name_of(b.op):
        raise CannotFollowError(f"rfpad has no rule for {b.op} on a table that all inputs share")
    ones = b.call(torch.ones, _sizes(b, x.shape), dtype=x.dtype, device=b.device)
    rows = ones if b.draws_once else b.all_rows(x)
    if name_of(b.op).startswith("feature"):
        y = b.call(b.op, rows.flatten(0, 1), p, train).unflatten(0, (rows.shape[0], -1))
    else:
        y = b.call(b.op, rows, p, train)
    return Value(x.shape, x.dtype, rows=x.rows * y if b.draws_once else y)


def _arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    names = (argument.name for argument in internals.schema(op).arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def draws(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether this call of an op draws random numbers."""
    if torch.Tag.nondeterministic_seeded not in op.tags and op.overloadpacket not in _UNTAGGED:
        return False
    given = _arguments(op, args, kwargs)
    switches = ("train", "training", "dropout", "dropout_p", *"p" * ("dropout" in name_of(op)))
    return all(given.get(name, True) for name in switches)


_UNTAGGED = ops("uniform normal_functional exponential cauchy log_normal geometric random")


def updates_statistics(op: Any, args: Any, kwargs: Any) -> bool:
    given = _arguments(op, args, kwargs)
    is_tracked = given.get("running_mean") is not None
    return is_tracked and bool(given.get("training") or given.get("use_input_stats"))


def note_known(op: Any, args: Any, result: Any) -> None:
    """`torch.rand(()) < 0` is false. That is how a model with LayerDrop switched off asks."""
    result.is_uniform_draw = op is torch.ops.aten.rand.default
    if op is torch.ops.aten.lt.Scalar and args[0].is_uniform_draw and not args[0].writes:
        result.known = False if type(args[1]) in (int, float) and args[1] <= 0 else None
