"""Pools."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from rfpad_torch.arrays import Counts, Pads, lowest, pad
from rfpad_torch.modes import is_certain, is_tracing
from rfpad_torch.windows import native_padding


def max_pool(x: Tensor, kernel: Counts, stride: Counts, dilation: Counts, pads: Pads) -> Tensor:
    if x.dtype in (torch.uint8, torch.int8, torch.int16):
        # In channels-last memory the kernel counts the cells in the values' own type.
        return max_pool(x.int(), kernel, stride, dilation, pads).clamp(min=lowest(x)).to(x.dtype)
    # A dilated window may miss the input, and the native kernel then points outside of it.
    padding = _pool_padding(x, kernel, stride, pads) if max(dilation) == 1 else None
    if padding is None:
        x, padding = pad(x, pads, lowest(x)), [0] * len(pads)
    window = list(kernel), list(stride), padding, list(dilation)
    y: Tensor
    if len(kernel) == 3:  # in channels-last memory, a window of -inf misplaces its gradient
        y = functional.max_pool3d(x.contiguous(), *window)
    elif len(kernel) == 2:
        y = functional.max_pool2d(x, *window)
    elif x.is_floating_point() and not is_tracing():
        y = functional.max_pool1d(x, *window)
    else:  # the 1-D kernel takes no integers, and pins the length in an exported graph
        flat = ([1, *kernel], [1, *stride], [0, *padding], [1, *dilation])
        y = functional.max_pool2d(x.unsqueeze(2), *flat).squeeze(2)
    return y


def sum_pool(x: Tensor, kernel: Counts, stride: Counts, dilation: Counts, pads: Pads) -> Tensor:
    if max(dilation) > 1:
        return _dilated_sums(pad(x, pads, 0), kernel, stride, dilation)
    padding = _pool_padding(x, kernel, stride, pads)
    if padding is None:
        x, padding = pad(x, pads, 0), [0] * len(pads)
    if is_tracing() and x.is_floating_point():  # ONNX has no divisor_override
        return _mean_pool(x, kernel, stride, padding, True) * math.prod(kernel)
    return _mean_pool(x, kernel, stride, padding, True, divisor=1)


def native_mean_pool(
    x: Tensor, kernel: Counts, stride: Counts, pads: Pads, count_padding: bool
) -> Tensor | None:
    padding = _pool_padding(x, kernel, stride, pads)
    return None if padding is None else _mean_pool(x, kernel, stride, padding, count_padding)


def global_max(x: Tensor) -> Tensor:
    # amax would share a tie's gradient among the cells.
    return x.flatten(2).max(2).values.reshape(*x.shape[:2], *[1] * (x.ndim - 2))


def _pool_padding(x: Tensor, kernel: Counts, stride: Counts, pads: Pads) -> list[int] | None:
    """Return the padding for a native pool, or None if that would refuse it or the input."""
    for size, k, (before, after) in zip(x.shape[2:], kernel, pads, strict=True):
        if not is_certain(2 * before <= k):
            return None
        if len(kernel) == 3 and not (is_certain(size >= k) or is_certain(before + after == 0)):
            return None
    return native_padding(x, kernel, stride, [1] * len(kernel), pads)


def _mean_pool(
    x: Tensor,
    kernel: Counts,
    stride: Counts,
    padding: Counts,
    count_padding: bool,
    divisor: int | None = None,
) -> Tensor:
    if len(kernel) == 1:
        flat = ([1, *kernel], [1, *stride], [0, *padding])
        return _mean_pool(x.unsqueeze(2), *flat, count_padding, divisor).squeeze(2)
    pool = functional.avg_pool2d if len(kernel) == 2 else functional.avg_pool3d
    return pool(x, list(kernel), list(stride), list(padding), False, count_padding, divisor)


def _dilated_sums(x: Tensor, kernel: Counts, stride: Counts, dilation: Counts) -> Tensor:
    """Add up strided slices. A conv with ones would lose precision under autocast."""
    for axis, (k, s, d) in enumerate(zip(kernel, stride, dilation, strict=True), 2):
        reach = x.shape[axis] - (k - 1) * d
        slices = [x[(slice(None),) * axis + (slice(t * d, t * d + reach, s),)] for t in range(k)]
        x = slices[0]
        for part in slices[1:]:
            x = x + part
    return x
