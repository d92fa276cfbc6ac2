"""Attention in which no query sees a key of the padding."""

import torch

from rfpad.torch.arithmetic.attention import attention
from rfpad.torch.export.graph import Builder, Value
from rfpad.torch.export.rules.elementwise import broadcast_shape, with_rank
from rfpad.torch.export.rules.registry import aten, rule
from rfpad.torch.export.sizes.formulas import Term, at_least, varies
from rfpad_torch.modes import widest_float


@rule(aten.scaled_dot_product_attention)
def _attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: Term = None,
    enable_gqa: bool = False,
) -> Value:
    """Attend in four axes or more, since ONNX takes no fewer."""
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
    query, key = b.filled(query, 0, [rank - 1]), b.filled(key, 0, [rank - 2, rank - 1])
    value = b.filled(value, 0, [rank - 2])

    seen = None
    if mask is not None:
        broadcast_shape(b, [(*front, queries, keys), mask.shape])
        seen = b.filled(with_rank(mask, rank), mask.dtype == torch.bool).rows
    # Under a causal mask, a real query sees only real keys.
    sees_padding = varies(keys) and not (is_causal and queries == keys)
    real = b.real(key, [rank - 2]).transpose(-1, -2) if sees_padding else None
    rows = b.call(
        attention,
        [query.rows, key.rows, value.rows],
        [b.batch, *b.capacities(front[:-1])],
        *(seen, real, is_causal),
        dropout_p=dropout,
        scale=scale,
        enable_gqa=enable_gqa,
    )
    shape = (*front, queries, value.shape[-1])
    if rank == 4 and front[0] == 1:
        return Value(shape, b.dtype, folded=rows.squeeze(1))
    return Value(
        shape[rank - result_rank :], b.dtype, rows=rows if rank == result_rank else rows.squeeze(1)
    )
