"""Attention in which no query sees a key of the padding."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def attention(
    operands: Sequence[Tensor],
    outer: Sequence[int],
    mask: Tensor | None,
    real_keys: Tensor | None,
    is_causal: bool,
    minus_infinity: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """torch's scaled dot product attention, with its other keywords as `options`.

    Args:
        operands: The query, the key and the value, all of one rank. The last two must have zeros
            in their padding, because a weight of 0 would not stop an infinity.
        outer: The sizes of the axes before the heads, to which all tensors broadcast.
        mask: The model's own mask.
        real_keys: A mask whose last axis has the keys, or `None` if no query could see padding.
        is_causal: Whether a query sees no later key.
        minus_infinity: A caller that has this as a tensor saves a kernel.
    """
    query, key, value = operands
    if real_keys is not None:
        if is_causal:  # torch takes either this flag or a mask
            earlier = real_keys.new_ones(query.shape[-2], key.shape[-2]).tril()
            real_keys, is_causal = real_keys & earlier, False
        if mask is None or mask.dtype == torch.bool:
            mask = real_keys if mask is None else mask & real_keys
        else:
            lowest = -math.inf if minus_infinity is None else minus_infinity
            mask = torch.where(real_keys, mask, lowest)

    def merged(x: Tensor) -> Tensor:
        """The fast kernels take four axes."""
        return x.expand([*outer, *[-1] * (x.dim() - len(outer))]).flatten(0, len(outer) - 1)

    y = functional.scaled_dot_product_attention(
        merged(query),
        merged(key),
        merged(value),
        attn_mask=None if mask is None else merged(mask),
        is_causal=is_causal,
        **options,
    )
    return torch.unflatten(y, 0, outer)
