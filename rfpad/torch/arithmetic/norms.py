"""Normalizations whose statistics come from real cells.

A norm with channels takes `[rows, batch, channels, *spatial]`, where `batch` is each row's own.
"""

import torch
from torch import Tensor

from rfpad.torch.arithmetic import reductions
from rfpad.torch.arithmetic.reductions import widened

Weight = Tensor | None


def layer_norm(
    x: Tensor, real: Tensor, axes: list[int], weight: Weight, bias: Weight, eps: float
) -> Tensor:
    """Zero mean and unit variance, and then the weight and bias, in float32 or wider."""
    deviation, _, variance = reductions.moments(x, real, axes)
    return _rescaled(deviation, variance, weight, bias, eps)


def _rescaled(x: Tensor, variance: Tensor, weight: Weight, bias: Weight, eps: float) -> Tensor:
    scale = torch.rsqrt(variance + eps)
    scale = scale if weight is None else scale * weight
    return x * scale if bias is None else torch.addcmul(bias, x, scale)


def rms_norm(x: Tensor, real: Tensor | None, axes: list[int], eps: float | None) -> Tensor:
    """A unit mean square, in float32 or wider."""
    wide = widened(x if real is None else torch.where(real, x, 0))
    power = reductions.mean(wide.square(), real, axes)
    return wide * torch.rsqrt(power + (torch.finfo(wide.dtype).eps if eps is None else eps))


def group_norm(
    x: Tensor, real: Tensor, groups: int, weight: Weight, bias: Weight, eps: float
) -> Tensor:
    """A layer norm for each group of channels, in float32 or wider."""
    grouped, axes = x.unflatten(2, (groups, x.shape[2] // groups)), list(range(3, x.dim() + 1))
    weight, bias = _by_channel(weight, x, groups), _by_channel(bias, x, groups)
    return layer_norm(grouped, real.unsqueeze(2), axes, weight, bias, eps).flatten(2, 3)


def _by_channel(weight: Weight, x: Tensor, groups: int = 1) -> Weight:
    return None if weight is None else weight.reshape(groups, -1, *[1] * (x.dim() - 3))


def instance_norm(
    x: Tensor,
    real: Tensor,
    running: list[Tensor],
    weight: Weight,
    bias: Weight,
    momentum: float,
    eps: float,
) -> Tensor:
    """A layer norm for each channel. It updates the `running` mean and variance, if any."""
    axes = list(range(3, x.dim()))
    deviation, mean, variance = reductions.moments(x, real, axes)
    if running:
        cells = reductions.count(x, real, axes).expand_as(mean)
        unbiased = variance * cells / (cells - 1).clamp(min=1)
        mean, unbiased = (
            reductions.mean(mean, cells > 0, [0, 1]),
            reductions.mean(unbiased, cells > 1, [0, 1]),
        )
        _track(running, [mean, unbiased], momentum)
    weight, bias = _by_channel(weight, x), _by_channel(bias, x)
    return _rescaled(deviation, variance, weight, bias, eps).to(x.dtype)


def batch_norm(
    x: Tensor,
    real: Tensor,
    running: list[Tensor],
    weight: Weight,
    bias: Weight,
    momentum: float,
    eps: float,
    real_count: int | None = None,
) -> Tensor:
    """A batch norm in training. Knowing each channel's `real_count` saves passes over the cells."""
    # Padding that equals the mean leaves the mean alone, and shrinks the variance by a known
    # share. So torch's own kernel does the work, forward and backward.
    wide, axes, channels = widened(x), [0, 1, *range(3, x.dim())], x.shape[2]
    mean, cells = reductions.mean(wide, real, axes), x.numel() // channels
    filled = torch.where(real, wide, mean)
    weight = wide.new_ones(channels) if weight is None else weight.to(wide.dtype)
    bias = None if bias is None else bias.to(wide.dtype)
    if real_count is None:
        # `eps` must be a number, so the cells grow in place of its shrinking. The kernel gets no
        # statistics to update, because an ONNX file would normalize with those.
        count = reductions.count(x, real, axes).clamp(min=1).to(wide.dtype).reshape(1)
        stretch = (cells / count).sqrt()
        y = _native_batch_norm(filled * stretch, weight / stretch, bias, None, None, eps)
        if running:
            squares = (filled - mean).detach().square().sum(axes)
            _track(running, [mean, squares / (count - 1).clamp(min=1)], momentum)
    else:
        share, variance = real_count / cells, wide.new_ones(channels)
        unused = wide.new_zeros(channels)
        y = _native_batch_norm(filled, weight * share**0.5, bias, unused, variance, eps * share)
        _track(running, [mean, variance * ((cells - 1) / (real_count - 1))], momentum)
    return y.to(x.dtype)


def _native_batch_norm(
    x: Tensor, weight: Tensor, bias: Weight, mean: Weight, variance: Weight, eps: float
) -> Tensor:
    """torch's kernel, which writes the statistics that it finds into `mean` and `variance`."""
    options = True, 1.0, eps, torch.backends.cudnn.enabled
    y = torch.batch_norm(x.flatten(0, 1), weight, bias, mean, variance, *options)
    return torch.unflatten(y, 0, x.shape[:2])


def _track(running: list[Tensor], seen: list[Tensor], momentum: float) -> None:
    for average, value in zip(running, seen, strict=False):
        average.copy_(torch.lerp(average.to(value.dtype), value.detach().flatten(), momentum))
