"""Attention never attends to padding. Written out by hand, it is products and a softmax."""

import math
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch.arithmetic.attention import attention
from rfpad.torch.ragged.dispatch.dispatcher import FollowingMode
from rfpad.torch.ragged.dispatch.op import Found, Op, Result, constant, decline
from rfpad.torch.ragged.dispatch.registry import rule
from rfpad.torch.ragged.rules.common import (
    aligned,
    broadcast,
    by_rows,
    extents_of,
    filled,
    matched,
    note_layer,
)
from rfpad.torch.ragged.values.device import once_per_call, scalar_like
from rfpad.torch.ragged.values.shapes import Shape, real_cells, size_of, sizes_of
from rfpad_torch import internals


@rule(functional.scaled_dot_product_attention)
def scaled_dot_product(
    op: Op,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Found:
    """Mask the keys of the padding, on top of the model's own mask."""
    note_layer(op, op.lift(query), -1)
    ignored, mask = [-1, -2, -3] if enable_gqa else [-1, -2], attn_mask
    given, leading, where, mixes_rows = broadcast(op, [query, key, value], ignored)
    q, k = op.lift(given[0]), op.lift(given[1])
    v = op.lift(matched(op, given[2], -2, k.extents[-2]))
    if any(type(x.extents[-1]) is not int for x in (q, k)):
        decline()
    leading = (*leading[:-3], q.extents[-3]) if enable_gqa else leading[:-2]
    scores, rank = (*leading, q.extents[-2], k.extents[-2]), len(leading) + 2
    if mask is not None:
        if where is not None and leading[where.axis :][:1] == (1,) and op.count > 1:
            mask = by_rows(op, mask, where.axis - rank)
        for axis in range(-len(extents_of(mask)), 0):
            if extents_of(mask)[axis] != 1:
                mask = matched(op, mask, axis, scores[axis])

    outer, scale = [op.count, *sizes_of(leading[:-1])], constant(scale)
    key_shape, value_shape = ((*[1] * (rank - len(x.extents)), *x.extents) for x in (k, v))

    def attend(queries: Tensor, keys: Tensor, values: Tensor, allowed: Tensor | None) -> Tensor:
        real, lowest = real_cells(scores, queries.device, [rank - 1]), None
        if real is None or (is_causal and allowed is None and scores[-1] == scores[-2]):
            real = None  # a causal query sees no later key, and so none of its sequence's padding
        elif allowed is None and not is_causal:
            real, allowed = None, _bias(keys.device, (*[1] * (rank - 1), scores[-1]), queries.dtype)
        elif allowed is not None and allowed.is_floating_point():
            lowest = scalar_like(allowed, -math.inf)
        keys, values = (
            filled(keys, key_shape, 0, [rank - 2]),
            filled(values, value_shape, 0, [rank - 2]),
        )
        options = {"dropout_p": dropout_p, "scale": scale, "enable_gqa": enable_gqa}
        return attention(
            [queries, keys, values], outer, allowed, real, is_causal, lowest, **options
        )

    def step(queries: Tensor, keys: Tensor, values: Tensor, *_: object, **__: object) -> Tensor:
        return attend(queries, keys, values, None)

    def compute() -> Tensor:
        allowed = None if mask is None else aligned(op.lift(mask), rank)
        return attend(aligned(q, rank), aligned(k, rank), aligned(v, rank), allowed)

    shape = (*scores[:-1], v.extents[-1])
    work = 2 * op.count * math.prod(sizes_of(scores)) * size_of(q.extents[-1])
    is_as_given = q is query and k is key and v is value and len(op.args) >= 3
    has_one_rank = all(len(x.extents) == rank for x in (q, k, v))
    if mask is None and not dropout_p and is_as_given and has_one_rank:
        return op.by_step(shape, where, step, work=work)._replace(mixes_rows=mixes_rows)
    return Found(op.give(shape, where, compute, work=work), mixes_rows)


@once_per_call
def _bias(device: torch.device, keys: Shape, dtype: torch.dtype) -> Tensor:
    """The mask in the form into which torch would turn it in each layer."""
    return filled(torch.zeros((), dtype=dtype, device=device), keys, -math.inf)


@rule(functional.multi_head_attention_forward, functional.gumbel_softmax, composite=True)
@rule(functional.lp_pool1d, functional.lp_pool2d, functional.lp_pool3d, composite=True)
@rule(functional.normalize, functional.local_response_norm, composite=True)
def written_in_python(op: Op, *args: object, **kwargs: object) -> Result:
    """Follow the ops that torch's own Python code calls."""
    with FollowingMode():
        return cast(Result, internals.call_python_body(op.func, op.args, op.kwargs))
