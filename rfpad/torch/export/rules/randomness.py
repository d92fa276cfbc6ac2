"""Random draws. Each input gets its own, unless the stock model draws once for its batch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from rfpad.torch.export.graph import AtenOp, Builder, Node, Shape, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules.elementwise import Operand, Options, broadcast_shape, with_rank
from rfpad.torch.export.rules.registry import aten, family, rewrite, rule
from rfpad.torch.export.sizes.formulas import Term, varies
from rfpad.torch.export.tensors import Traced
from rfpad_torch import internals

_Generator = torch.Generator | None
_REDRAWS = [
    aten.uniform,
    aten.normal_functional,
    aten.exponential,
    aten.cauchy,
    aten.log_normal,
    aten.geometric,
]
"""Ops that fill a tensor with draws. torch does not tag them as random, nor `aten.random`."""
_DROPOUTS = [aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout]


def _sizes(b: Builder, shape: Shape) -> list[Node]:
    return [1 if b.draws_once else b.batch, *b.capacities(shape)]


def _require_plain(b: Builder, numbers: Iterable[Operand], generator: _Generator) -> None:
    if generator is not None:
        raise CannotFollowError("it draws from a generator of its own")
    if any(varies(number) or isinstance(number, Value) for number in numbers):
        raise CannotFollowError(f"it gives {b.op} a bound that depends on the input")


@family(
    dict.fromkeys([aten.rand, aten.rand_like], torch.rand)
    | dict.fromkeys([aten.randn, aten.randn_like], torch.randn)
    | dict.fromkeys([aten.randint, aten.randint_like], torch.randint)
)
def _draw(
    b: Builder,
    draw: Callable[..., Tensor],
    *args: Term,
    generator: _Generator = None,
    **kwargs: object,
) -> Value:
    """Draw in the shape of a tensor that comes first, or in a shape that comes last."""
    *bounds, shape = (*args[1:], args[0].shape) if isinstance(args[0], Value) else args
    _require_plain(b, bounds, generator)
    node = b.call(draw, *bounds, _sizes(b, shape), dtype=b.dtype, device=b.device)
    return Value(shape, b.dtype, rows=node)


@rule(aten.bernoulli.p, *(op.default for op in _REDRAWS))
@rule(aten.random.default, aten.random.to, getattr(aten.random, "from"))
def _redraw(b: Builder, x: Value, *args: Operand, generator: _Generator = None) -> Value:
    """Let the op fill a blank tensor with a row for each input."""
    _require_plain(b, args, generator)
    blank = b.call(torch.zeros, _sizes(b, x.shape), dtype=x.dtype, device=b.device)
    return Value(x.shape, x.dtype, rows=b.call(b.op, blank, *args))


@rule(aten.bernoulli.default)
def _bernoulli(b: Builder, p: Value, generator: _Generator = None) -> Value:
    """Compare uniform draws with the chances."""
    _require_plain(b, (), generator)
    draws = b.call(torch.rand, _sizes(b, p.shape), device=b.device)
    return Value(p.shape, p.dtype, rows=(draws < p.rows).to(p.dtype))


@rewrite(aten.bernoulli.Tensor)
def _bernoulli_by(x: Tensor, p: Tensor, *, generator: _Generator = None) -> Tensor:
    """Draw with the chances spread over the shape of `x`."""
    return torch.bernoulli(p.expand_as(x), generator=generator).to(x.dtype)


@rule(aten.normal.float_float)
def _normal(
    b: Builder,
    mean: Term,
    spread: Term,
    shape: Shape,
    generator: _Generator = None,
    **kwargs: object,
) -> Value:
    """Scale and shift standard noise."""
    _require_plain(b, (mean, spread), generator)
    noise = b.call(torch.randn, _sizes(b, shape), dtype=b.dtype, device=b.device)
    return Value(shape, b.dtype, rows=noise * spread + mean)


@rule(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def _normal_around(b: Builder, *moments: Operand, generator: _Generator = None) -> Value:
    """As with numbers. No gradient reaches the mean or the spread, as in torch."""
    shape = broadcast_shape(b, [x.shape for x in moments if isinstance(x, Value)])
    _require_plain(b, [x for x in moments if not isinstance(x, Value)], None)
    mean, spread = (
        with_rank(x, len(shape)).rows.detach() if isinstance(x, Value) else x for x in moments
    )
    rows = _normal(b, 0, 1, shape, generator).rows * spread + mean
    return Value(shape, b.dtype, rows=rows.to(b.dtype))


@family({aten.dropout: False, aten.feature_dropout: True})
def _dropout(b: Builder, by_channel: bool, x: Value, p: float, train: bool) -> Value:
    """Drop cells of each row, or multiply all rows by one shared draw."""
    if not (train and p):
        return x
    ones = b.call(torch.ones, _sizes(b, x.shape), dtype=x.dtype, device=b.device)
    rows = ones if b.draws_once else b.all_rows(x)
    if by_channel:
        y = b.call(b.op, rows.flatten(0, 1), p, train).unflatten(0, (rows.shape[0], -1))
    else:
        y = b.call(b.op, rows, p, train)
    return Value(x.shape, x.dtype, rows=x.rows * y if b.draws_once else y)


@family({aten.alpha_dropout: False, aten.feature_alpha_dropout: True})
def _alpha_dropout(b: Builder, by_channel: bool, x: Value, p: float, train: bool) -> Value:
    """As a dropout, but it also shifts the cells, so no factor can stand for it."""
    if b.draws_once and train and p:
        raise CannotFollowError(f"rfpad has no rule for {b.op} on a table that all inputs share")
    return _dropout(b, by_channel, x, p, train)


def _arguments(op: AtenOp, args: Sequence[object], kwargs: Options) -> Options:
    names = (argument.name for argument in internals.schema(op).arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def draws(op: AtenOp, args: Sequence[object], kwargs: Options) -> bool:
    """Whether this call of an op draws random numbers."""
    is_untagged = op.overloadpacket in (*_REDRAWS, aten.random)
    if torch.Tag.nondeterministic_seeded not in op.tags and not is_untagged:
        return False
    given, switches = _arguments(op, args, kwargs), ["train", "training", "dropout", "dropout_p"]
    if op.overloadpacket in (*_DROPOUTS, aten.native_dropout):
        switches.append("p")
    return all(given.get(name, True) for name in switches)


def updates_statistics(op: AtenOp, args: Sequence[object], kwargs: Options) -> bool:
    """Whether this call of a norm changes its running statistics."""
    given = _arguments(op, args, kwargs)
    is_tracked = given.get("running_mean") is not None
    return is_tracked and bool(given.get("training") or given.get("use_input_stats"))


def note_known(op: AtenOp, args: Sequence[Any], result: Traced) -> None:
    """`torch.rand(()) < 0` is false. That is how a model with LayerDrop switched off asks."""
    result.is_uniform_draw = op is aten.rand.default
    if op is aten.lt.Scalar and args[0].is_uniform_draw and not args[0].writes:
        result.known = False if type(args[1]) in (int, float) and args[1] <= 0 else None
