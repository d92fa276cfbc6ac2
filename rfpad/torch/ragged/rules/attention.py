"""Attention never attends to padding. Written out by hand, it is products and a softmax."""

import math
from typing import Any

import torch
from torch import Tensor

from rfpad.torch.ragged.dispatch.dispatcher import FollowingMode
from rfpad.torch.ragged.dispatch.op import REQUIRED, Op, constant, decline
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


@rule("F.scaled_dot_product_attention")
def attention(op: Op) -> Any:
    if not op.args:
        op.args = (op.kwargs["query"],)
        op.kwargs = {name: each for name, each in op.kwargs.items() if name != "query"}
    key, value, mask, dropout, is_causal, scale, is_grouped = op.parse(
        key=REQUIRED,
        value=REQUIRED,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        enable_gqa=False,
    )
    note_layer(op, op.x, -1)
    given = [op.args[0], key, value]
    ignored = [-1, -2, -3] if is_grouped else [-1, -2]
    given, leading, where, op.mixes_rows = broadcast(op, given, ignored)
    q, k = op.lift(given[0]), op.lift(given[1])
    v = op.lift(matched(op, given[2], -2, k.extents[-2]))
    if any(type(each.extents[-1]) is not int for each in (q, k)):
        decline()
    leading = (*leading[:-3], q.extents[-3]) if is_grouped else leading[:-2]
    scores, rank = (*leading, q.extents[-2], k.extents[-2]), len(leading) + 2
    if mask is not None:
        if where is not None and leading[where.axis :][:1] == (1,) and op.count > 1:
            mask = by_rows(op, mask, where.axis - rank)
        for axis in range(-len(extents_of(mask)), 0):
            if extents_of(mask)[axis] != 1:
                mask = matched(op, mask, axis, scores[axis])

    def compute() -> Tensor:
        def merged(padded: Tensor) -> Tensor:
            """The sequences join the first axis, because the fast kernels take four axes."""
            if rank < 4:
                return padded.expand(op.count, *padded.shape[1:])
            return padded.expand(op.count, size_of(leading[0]), *padded.shape[2:]).flatten(0, 1)

        def masked_keys(x: Any) -> Tensor:
            return filled(
                aligned(x, rank), (*[1] * (rank - len(x.extents)), *x.extents), 0, [rank - 2]
            )

        allowed = None if mask is None else aligned(op.lift(mask), rank)
        real, causal = real_cells(scores, q.device, [rank - 1]), is_causal
        # A causal query never sees a later key, so it sees no padding in its own sequence.
        if real is not None and not (causal and allowed is None and scores[-1] == scores[-2]):
            if causal:
                real, causal = real & real.new_ones(sizes_of(scores[-2:])).tril(), False
            if allowed is None and not is_causal:
                allowed = _bias(q.device, (*[1] * (rank - 1), scores[-1]), q.dtype)
            elif allowed is None or allowed.dtype == torch.bool:
                allowed = real if allowed is None else allowed & real
            else:
                allowed = torch.where(real, allowed, scalar_like(allowed, -math.inf))
        y = op.func(
            *map(merged, (aligned(q, rank), masked_keys(k), masked_keys(v))),
            attn_mask=None if allowed is None else merged(allowed),
            dropout_p=dropout,
            is_causal=causal,
            scale=constant(scale),
            enable_gqa=is_grouped,
        )
        return y if rank < 4 else y.unflatten(0, (op.count, -1))  # type: ignore[no-any-return]

    work = 2 * op.count * math.prod(sizes_of(scores)) * size_of(q.extents[-1])
    return op.give((*scores[:-1], v.extents[-1]), where, compute, work=work)


@once_per_call
def _bias(device: torch.device, keys: Shape, dtype: torch.dtype) -> Tensor:
    """The mask in the form into which torch would turn it in each layer."""
    return filled(torch.zeros((), dtype=dtype, device=device), keys, -math.inf)


@rule(
    "F.multi_head_attention_forward F.normalize F.lp_pool#d F.local_response_norm F.gumbel_softmax",
    composite=True,
)
def written_in_python(op: Op) -> Any:
    """Follow the ops that torch's own Python code calls."""
    with FollowingMode():
        return internals.call_python_body(op.func, op.args, op.kwargs)
