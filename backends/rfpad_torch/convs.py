"""Convs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rfpad_torch.arrays import Counts, Pads, pad
from rfpad_torch.modes import conv_dtype, is_plain_cpu_tensor
from rfpad_torch.windows import native_padding


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Counts,
    dilation: Counts,
    groups: int,
    pads: Pads,
) -> Tensor:
    padding = native_padding(x, weight.shape[2:], stride, dilation, pads)
    if padding is None:
        x, padding = pad(x, pads, 0), [0] * len(pads)
    kernel = (functional.conv1d, functional.conv2d, functional.conv3d)[len(pads) - 1]
    channels = weight.shape[1], weight.shape[0] // groups
    return _contained(kernel, channels, x, weight, bias, stride, padding, dilation, groups)


def conv_transpose(
    x: Tensor, weight: Tensor, stride: Counts, dilation: Counts, groups: int
) -> Tensor:
    kernels = (
        functional.conv_transpose1d,
        functional.conv_transpose2d,
        functional.conv_transpose3d,
    )
    # With a permuted weight, the backward pass of the half types can raise.
    weight = weight.flatten().view(weight.shape)
    kernel, channels = kernels[len(stride) - 1], (weight.shape[0] // groups, weight.shape[1])
    return _contained(kernel, channels, x, weight, None, stride, 0, 0, groups, dilation)


def _contained(
    kernel: Callable[..., Tensor],
    channels: tuple[int, int],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *options: Any,
) -> Tensor:
    """Run a conv kernel so that NaN and infinity reach only the windows that hold them.

    oneDNN's half-precision kernels multiply channels in pairs. They complete an odd pair with
    the next cell in memory, times zero, and that cell may belong to another sequence. Where
    this could matter, the same rounded numbers go through the float32 kernel instead.
    `channels` are the inputs and outputs of one group.
    """
    if not x.is_cpu or (name := conv_dtype(x)) not in ("bfloat16", "float16"):
        return kernel(x, weight, bias, *options)
    half = getattr(torch, name)
    x = x.to(half)
    if is_plain_cpu_tensor(x):
        may_spread = not math.isfinite(x.detach().sum())
    else:
        may_spread = channels[0] % 2 == 1
    # The backward pass sums over the output channels, and its values are not known yet.
    if not may_spread and not (x.requires_grad and channels[1] % 2 == 1):
        return kernel(x, weight, bias, *options)
    weight, bias = weight.to(half).float(), None if bias is None else bias.to(half).float()
    with torch.autocast("cpu", enabled=False):
        return kernel(x.float(), weight, bias, *options).to(half)
