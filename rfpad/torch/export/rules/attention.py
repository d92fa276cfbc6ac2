"""Attention in which no query sees a key of the padding."""

import math
from typing import Any

import torch
from torch.nn import functional

from rfpad.torch.export.graph import Builder, Node, Value
from rfpad.torch.export.rules.elementwise import broadcast_shape, with_rank
from rfpad.torch.export.rules.registry import rule
from rfpad.torch.export.sizes.formulas import at_least, varies
from rfpad_torch.modes import widest_float


@rule("scaled_dot_product_attention")
def _attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Value:
    result_rank = max(query.rank, key.rank, value.rank)
    rank = max(result_rank, 3)
    query, key, value = (with_rank(tensor, rank) for tensor in (query, key, value))
    queries, keys = query.shape[-2], b.domain.same(key.shape[-2], value.shape[-2])
    b.domain.require(at_least(keys, 1))
    depth = b.domain.same(query.shape[-1], key.shape[-1])
    fronts = [(*x.shape[:-3], 1) if enable_gqa else x.shape[:-2] for x in (key, value)]
    front = broadcast_shape(b, [query.shape[:-2], *fronts])
    if varies(depth) or varies(scale):
        factor = b.per_row(depth if scale is None else scale, rank)
        factor = factor.to(widest_float(b.device)) ** -0.5 if scale is None else factor
        factor = factor.to(query.dtype) if varies(scale) or scale is None else factor
        query, scale = Value(query.shape, query.dtype, rows=query.rows * factor), 1.0
    # A weight of 0 would not stop an infinity in the padding.
    query, key = b.filled(query, 0, [rank - 1]), b.filled(key, 0, [rank - 2, rank - 1])
    value = b.filled(value, 0, [rank - 2])

    seen = None
    if mask is not None:
        broadcast_shape(b, [(*front, queries, keys), mask.shape])
        seen = b.filled(with_rank(mask, rank), mask.dtype == torch.bool).rows
    # Under a causal mask, a real query sees only real keys.
    if varies(keys) and not (is_causal and queries == keys):
        real = b.along(b.positions(keys) < b.per_row(keys), rank - 1, rank)
        if is_causal:
            rows = b.along(b.positions(queries), rank - 2, rank)
            real, is_causal = real & (b.along(b.positions(keys), rank - 1, rank) <= rows), False
        if mask is None or mask.dtype == torch.bool:
            seen = real if seen is None else seen & real
        else:
            seen = b.call(torch.where, real, seen, -math.inf)

    outer = [b.batch, *b.capacities(front[:-1])]

    def four_axes(rows: Node) -> Node:
        return rows.expand([*outer, -1, -1, -1]).flatten(0, rank - 3)

    y = b.call(
        functional.scaled_dot_product_attention,
        *(four_axes(x.rows) for x in (query, key, value)),
        None if seen is None else four_axes(seen),
        dropout,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
    )
    shape = (*front, queries, value.shape[-1])
    if rank == 4 and front[0] == 1:
        return Value(shape, b.dtype, folded=y)
    rows = y.unflatten(0, outer)
    return Value(
        shape[rank - result_rank :], b.dtype, rows=rows if rank == result_rank else rows.squeeze(1)
    )
