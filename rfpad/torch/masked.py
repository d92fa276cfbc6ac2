"""The arithmetic of ops over real cells, on plain tensors and masks.

In each function, `real` is a boolean mask that has as many axes as `x` and broadcasts against it.
"""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

import rfpad_torch
from rfpad.engine.backend import Backend
from rfpad.engine.moments import masked_moments


def widened(x: Tensor) -> Tensor:
    """Half floats as float32, in which a sum neither overflows nor stalls."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def extreme(x: Tensor, *, lowest: bool) -> float:
    """The value that never wins a maximum, or with `lowest=False` a minimum."""
    if x.is_floating_point() or x.is_complex():
        return -math.inf if lowest else math.inf
    if x.dtype == torch.bool:
        return not lowest
    return torch.iinfo(x.dtype).min if lowest else torch.iinfo(x.dtype).max


def count(x: Tensor, real: Tensor, axes: Sequence[int]) -> Tensor:
    """The number of real cells along these axes, which are kept."""
    sizes = [x.shape[axis] if axis in axes else -1 for axis in range(x.dim())]
    return real.expand(sizes).sum(tuple(axes), keepdim=True)


def mean(x: Tensor, real: Tensor, axes: Sequence[int]) -> Tensor:
    """The mean with its axes kept, in float32 or wider. It is 0 where no cell is real."""
    total = widened(torch.where(real, x, 0)).sum(tuple(axes), keepdim=True)
    return total / count(x, real, axes).clamp(min=1)


def moments(x: Tensor, real: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean and with zeros for padding, that mean, and the biased variance."""
    return masked_moments(cast(Backend, rfpad_torch), x, real, axes)


def spread(
    x: Tensor, real: Tensor, axes: Sequence[int], correction: float, *, root: bool
) -> tuple[Tensor, Tensor]:
    """The mean, and the variance or with `root` the standard deviation, as torch defines them."""
    _, average, variance = moments(x, real, axes)
    cells = count(x, real, axes).to(variance.dtype)
    value = variance * (cells / (cells - correction).clamp(min=0)).where(cells > 0, 0)
    if root:
        # As in torch, the gradient at 0 is 0.
        value = torch.where(value == 0, 0, torch.where(value == 0, 1, value).sqrt())
    return average.to(x.dtype), value.to(x.real.dtype if x.is_complex() else x.dtype)


def softmax(
    x: Tensor, real: Tensor, axis: int, dtype: torch.dtype | None = None, *, log: bool = False
) -> Tensor:
    """The softmax of the real cells, with zeros for padding."""
    scores = torch.where(real, x, -math.inf)
    return torch.where(real, (torch.log_softmax if log else torch.softmax)(scores, axis, dtype), 0)


def normalize(
    x: Tensor,
    real: Tensor,
    axes: Sequence[int],
    eps: float,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Zero mean and unit variance, and then the weight and bias, which broadcast against `x`."""
    deviation, _, variance = moments(x, real, axes)
    return _rescaled(deviation, variance, eps, weight, bias)


def track_and_normalize(
    x: Tensor,
    real: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    *,
    across_rows: bool,
) -> Tensor:
    """A batch norm in training, or with `across_rows=False` an instance norm.

    `x` is `[batch, channels, *spatial]`. The running statistics are updated in place.
    """
    axes = [0] * across_rows + list(range(2, x.dim()))
    deviation, average, variance = moments(x, real, axes)
    if running_mean is not None and running_var is not None:
        cells = count(x, real, axes).to(variance.dtype)
        unbiased = variance * cells / (cells - 1).clamp(min=1)
        for running, seen in ((running_mean, average), (running_var, unbiased)):
            seen = seen.detach().mean(0).flatten()
            running.copy_(running + momentum * (seen - running))
    by_channel = [-1] + [1] * (x.dim() - 2)
    weight, bias = (
        None if tensor is None else tensor.reshape(by_channel) for tensor in (weight, bias)
    )
    return _rescaled(deviation, variance, eps, weight, bias).to(x.dtype)


def _rescaled(
    deviation: Tensor, variance: Tensor, eps: float, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    scale = torch.rsqrt(variance + eps)
    scale = scale if weight is None else scale * weight
    return deviation * scale if bias is None else torch.addcmul(bias, deviation, scale)
