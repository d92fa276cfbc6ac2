"""Random draws. Each input gets its own."""

from typing import Any

import torch
from torch import Tensor

from rfpad.torch.export.graph import Builder, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules.registry import name_of, ops, rewrite, rule
from rfpad.torch.export.sizes.formulas import varies
from rfpad_torch import internals

_DRAWS = "rand.default randn.default rand_like.default randn_like.default"
_REDRAWS = "bernoulli.default bernoulli.p uniform.default normal_functional.default"
DRAWN_FOR_EACH_ROW = frozenset(ops(f"{_DRAWS} {_REDRAWS}"))


@rule(_DRAWS)
def _draw(b: Builder, like: Any, **kwargs: Any) -> Value:
    shape = like.shape if isinstance(like, Value) else like
    draw = torch.randn if name_of(b.op).startswith("randn") else torch.rand
    sizes = [b.batch, *b.capacities(shape)]
    return Value(shape, b.dtype, rows=b.call(draw, sizes, dtype=b.dtype, device=b.device))


@rule(_REDRAWS)
def _redraw(b: Builder, x: Value, *args: Any, generator: Any = None) -> Value:
    if generator is not None or any(map(varies, args)):
        raise CannotFollowError(f"rfpad has no rule for {b.op} with these arguments")
    rows = b.all_rows(b.filled(x)).contiguous()
    return Value(x.shape, x.dtype, rows=b.call(b.op, rows, *args))


@rule("dropout alpha_dropout feature_dropout feature_alpha_dropout")
def _dropout(b: Builder, x: Value, p: float, train: bool) -> Value:
    if not (train and p):
        return x
    if name_of(b.op).startswith("feature"):
        y = b.call(b.op, b.all_rows(x).flatten(0, 1), p, train)
        return Value(x.shape, x.dtype, rows=y.unflatten(0, (b.batch, -1)))
    return Value(x.shape, x.dtype, rows=b.call(b.op, b.all_rows(x), p, train))


@rewrite("bernoulli.Tensor")
def _bernoulli(x: Tensor, p: Tensor, *, generator: Any = None) -> Tensor:
    return torch.bernoulli(p.expand_as(x), generator=generator).to(x.dtype)


def is_repeatable(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether running the op draws no random number and updates no statistics."""
    names = (each.name for each in internals.schema(op).arguments)
    given = dict(zip(names, args, strict=False)) | kwargs
    if given.get("running_mean") is not None:
        return not (given.get("training") or given.get("use_input_stats"))
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return True
    return not all(given.get(name, True) for name in ("train", "p", "dropout", "dropout_p"))


def note_known(op: Any, args: Any, result: Any) -> None:
    """`torch.rand(()) < 0` is false. That is how a model with LayerDrop switched off asks."""
    result.is_uniform_draw = op is torch.ops.aten.rand.default
    if op is torch.ops.aten.lt.Scalar and args[0].is_uniform_draw and not args[0].writes:
        result.known = False if type(args[1]) in (int, float) and args[1] <= 0 else None
