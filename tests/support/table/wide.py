"""Functions of sequences with as many channels as frames."""

import math

import torch
from torch import nn
from torch.nn import functional as F

import rfpad

# As many channels as frames, so that no rule can get by on sizes.
SIZE = 12
N = [8, 12, 6]
NOISE = torch.Generator().manual_seed(1)
KERNEL = torch.randn(SIZE, SIZE, 3, generator=NOISE, dtype=torch.float64)
MATRIX = KERNEL[..., 0]
TABLE = nn.Parameter(torch.randn(1, SIZE, 50, generator=NOISE, dtype=torch.float64))


def smooth(x):
    """A conv for any number of channels."""
    return F.conv1d(x, x.new_ones(x.shape[1], 1, 3), padding=1, groups=x.shape[1])


def in_place(x):
    x += 1
    x.relu_().mul_(2)
    x[:, 0] = 3
    x[..., :2] = 0
    return x


def into_zeros(x):
    y = torch.zeros(x.shape, dtype=x.dtype)
    y[:, :4] = x[:, 4:8]
    y[:, 4:] += x[:, 4:]
    return y


def heads(x):
    batch, _, time = x.shape
    y = x.transpose(1, 2).reshape(batch, time, 3, 4).transpose(1, 2).reshape(batch * 3, time, 4)
    y = F.scaled_dot_product_attention(y, y, y, is_causal=True)
    return y.view(batch, 3, time, 4).permute(0, 1, 3, 2).flatten(1, 2)


def frames_as_rows(x):
    batch, channels, time = x.size()
    return (x.mT.reshape(batch * time, channels) @ MATRIX).view(batch, -1, channels).mT


def u_net(x):
    coarse = F.max_pool1d(x, 5, ceil_mode=True)
    up = F.conv_transpose1d(coarse, KERNEL.repeat(1, 1, 2)[..., :5], stride=5)
    return torch.cat([x, up[..., : x.shape[-1]], F.interpolate(coarse, x.shape[2:])], 1)


def relative_shift(x):
    scores = x.mT @ x
    shifted = F.pad(scores, (1, 0)).view(len(x), -1, scores.shape[1])[:, 1:].view_as(scores)
    return ((scores + 0 * shifted).tril() @ x.mT).mT


OPS = {
    "elementwise": lambda x: torch.where(x > 0, F.gelu(x), 2 - x.abs().sqrt()) / (1 + x**2),
    "in place": in_place,
    "written into zeros": into_zeros,
    "residual": lambda x: x + smooth(x),
    "there and back": lambda x: F.linear(x.permute(0, 2, 1), MATRIX).movedim(1, 2).contiguous(),
    "time first": lambda x: (x.permute(2, 0, 1) @ MATRIX).permute(1, 2, 0),
    "einsum": lambda x: torch.einsum("...ct,dc->...dt", x, MATRIX),
    "gram matrix": lambda x: x @ x.mT / x.shape[-1],
    "heads": heads,
    "frames as rows": frames_as_rows,
    "relative shift": relative_shift,
    "channels as rows": lambda x: smooth(x.reshape(-1, 1, x.shape[2])).view_as(x),
    "stacked frames": lambda x: x.mT.reshape(len(x), -1, 2 * SIZE).mT,
    "unsqueezed": lambda x: F.avg_pool2d(x.unsqueeze(1), 3, 1, 1).squeeze(1),
    "ragged channels of a pool": lambda x: F.max_pool1d(x.mT, 2).mT,
    "cat of channels": lambda x: torch.cat([x, smooth(x), torch.ones_like(x)], dim=1),
    "cat of batches": lambda x: sum(smooth(torch.cat([x, 2 * x])).chunk(2)),
    "cat of a prefix": lambda x: torch.cat([TABLE[..., :2].expand(len(x), -1, -1), x], -1),
    "cat of chunks": lambda x: torch.cat([smooth(each) for each in x.split(5, -1)], 2),
    "stack": lambda x: torch.stack([x, x * x], 2).flatten(1, 2),
    "row by row": lambda x: torch.stack([smooth(row[None])[0] for row in x]),
    "shuffled rows": lambda x: smooth(x[list(range(len(x)))[::-1]])[list(range(len(x)))[::-1]],
    "gate": lambda x: F.glu(x, 1) * x.chunk(2, dim=1)[0],
    "crop of the end": lambda x: x[:, :, :-2],
    "crop of the start": lambda x: x[..., 3:],
    "crop to a constant": lambda x: x[..., :10],
    "crop by the size": lambda x: x[..., : x.size(2) - 2],
    "crop of the middle": lambda x: x.narrow(2, x.shape[2] // 4, x.shape[2] // 2),
    "last frames": lambda x: x[..., -3:],
    "every third": lambda x: x[..., 1::3],
    "table of positions": lambda x: x + TABLE[..., : x.shape[2]],
    "constant pad": lambda x: F.pad(x, (2, 3), value=7),
    "negative pad": lambda x: F.pad(x, (-1, -2)),
    "reflect pad": lambda x: F.pad(x, (2, 3), "reflect"),
    "circular pad": lambda x: F.pad(x, (2, 1), "circular"),
    "pad to a multiple": lambda x: F.pad(x, (0, -x.shape[2] % 5)),
    "pad by a ceiling": lambda x: F.pad(x, (0, math.ceil(x.shape[2] / 5) * 5 - x.shape[2])),
    "strided conv": lambda x: F.conv1d(x, KERNEL, stride=2, padding=2, dilation=2),
    "same conv": lambda x: F.conv1d(x, KERNEL[..., :2], padding="same"),
    "transposed conv": lambda x: F.conv_transpose1d(x, KERNEL, None, 2, 1, 1),
    "max pool": lambda x: F.max_pool1d(x, 3, 2, 1, ceil_mode=True),
    "max pool with indices": lambda x: F.max_pool1d(x, 3, 2, 1, return_indices=True)[0],
    "mean pool": lambda x: F.avg_pool1d(x, 3, 2, 1, True) + F.avg_pool1d(x, 3, 2, 1, True, False),
    "power pool": lambda x: F.lp_pool1d(x, 2, 5, ceil_mode=True),
    "pool as wide as the input": lambda x: x * F.avg_pool1d(x, x.shape[2]),
    "rfpad conv": lambda x: rfpad.conv(x, KERNEL, stride=5, padding="same_upper", behavior=5),
    "rfpad pool, channels last": lambda x: (
        rfpad.avg_pool(x.mT, 5, padding="same", channels_last=True, behavior=5).mT
    ),
    "rfpad global pool": lambda x: x - rfpad.global_max_pool(x, behavior=5),
    "adaptive pools": lambda x: F.adaptive_avg_pool1d(x, 5) + F.adaptive_max_pool1d(x, 5),
    "squeeze and excite": lambda x: x * smooth(F.adaptive_avg_pool1d(x, 1)).sigmoid(),
    "context": lambda x: smooth(x.mean(2, keepdim=True).expand(-1, -1, x.shape[2])) + x,
    "repeated context": lambda x: x.std(2, keepdim=True).repeat(1, 1, x.shape[2]),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "linear": lambda x: F.interpolate(x, scale_factor=1.5, mode="linear", align_corners=True),
    "to one size": lambda x: F.interpolate(x, size=SIZE, mode="linear"),
    "repeated frames": lambda x: x.repeat_interleave(3, dim=2),
    "frames": lambda x: x.unfold(2, 4, 3).sum(-1),
    "spectrum": lambda x: x[:, 0].stft(4, 2, window=x.new_ones(4), return_complex=True).abs(),
    "differences": lambda x: x.diff(2),
    "running sum": lambda x: x.cumsum(-1),
    "normalized": lambda x: F.normalize(x, dim=-1) + F.normalize(x),
    "layer norm over time": lambda x: F.layer_norm(x, x.shape[1:]) + F.rms_norm(x, x.shape[2:]),
    "layer norm over channels": lambda x: F.layer_norm(x.mT, [SIZE]).mT,
    "norms": lambda x: F.group_norm(x, 3) + F.instance_norm(x),
    "sorted": lambda x: x.sort(-1).values,
    "top three": lambda x: x.topk(3).values,
}

REDUCTIONS = {
    "sum": lambda x: x.sum(-1) / x.size(-1),
    "scaled sum": lambda x: x.sum(-1) * (1 / x.size(-1)) + x.sum(-1) * x.size(-1) ** -0.5,
    "sum of all": lambda x: x.sum((1, 2))[:, None] / (x.shape[1] * x.shape[2]),
    "mean": lambda x: torch.mean(x, axis=2),
    "mean of a flattened axis": lambda x: x.flatten(1).mean(1, True),
    "extremes": lambda x: x.max(2).values + x.amin(2) + x.argmax(2) + torch.min(x, dim=2)[1],
    "spread": lambda x: x.var(2) + x.std(2, unbiased=False) + sum(torch.var_mean(x, 2)),
    "norms": lambda x: x.norm(dim=2) + torch.linalg.vector_norm(x, 1, 2) + x.norm(-1, 2),
    "others": lambda x: x.logsumexp(2) + x.prod(2) + (x < 0).any(2) + (x != 0).all(2),
    "ranks": lambda x: x.median(2).values + x.kthvalue(2)[0] + x.aminmax(dim=2).max,
    "last frame": lambda x: x.permute(2, 0, 1)[-1] + x.select(2, x.shape[2] - 2),
}

OPS |= {
    "one variance for each frame": lambda x: F.gaussian_nll_loss(
        x[..., :4, :4], x[..., :4, :4].cos(), x[0, :1, :4].exp(), reduction="none"
    ),
    "logsumexp of booleans": lambda x: x + (x > 0).logsumexp(2, True),
    "scaled product of integers": lambda x: torch.baddbmm(
        x.long(), x.long() @ x.long().mT, x.long(), beta=1.5, alpha=2.5
    ).to(x.dtype),
    "flip": lambda x: x + x.flip(-1),
    "roll": lambda x: x.roll(1, 2),
    "cat in time": lambda x: torch.cat([x, x], 2),
    "fft": lambda x: torch.fft.fft(x).real + torch.fft.ifft(x, norm="ortho").imag,
    "fft of real cells": lambda x: torch.fft.rfft(x).abs(),
    "fft on two axes": lambda x: torch.fft.fft2(x).real,
    "quantile": lambda x: x - x.quantile(0.5, 2, True),
    "numpy": lambda x: torch.from_numpy(x.detach().numpy()),
    "list": lambda x: torch.tensor(x.tolist(), dtype=x.dtype),
    "halves": lambda x: x.view(len(x), SIZE, 2, -1).sum(2),
    "chunks": lambda x: x.chunk(2, 2)[0],
    "pieces": lambda x: x.tensor_split(4, 2)[1] * x.tensor_split([2], 2)[0].sum(2, True),
    "frame by frame": lambda x: torch.stack(x.unbind(2)[::-1], 2),
    "gathered": lambda x: x[..., [0, -1]],
    "written through a view": lambda x: x.new_zeros(x.shape)[:].copy_(x),
    "written from the end": lambda x: x.__setitem__((..., -1), 0) or x,
    "crop by int": lambda x: x[..., : int(x.shape[2]) - 1],
    "crop by len": lambda x: x[..., : len(x.permute(2, 0, 1)) - 1],
    "pad by int": lambda x: F.pad(x, (0, int(x.shape[2]) % 5)),
    "divided by float": lambda x: x + x.sum(2, keepdim=True) / float(x.shape[2]),
    "linspace": lambda x: x * torch.linspace(0, 1, x.shape[2]),
    "window": lambda x: x * torch.hann_window(x.shape[2]),
    "branch": lambda x: F.pad(x, (0, 1)) if x.shape[2] % 4 else x,
    "durations": lambda x: x.repeat_interleave((x[0, 0].abs() * 2).long(), 2),
    "distances": lambda x: torch.cdist(x.mT, MATRIX).mT,
    "area": lambda x: F.interpolate(x, scale_factor=0.7, mode="area"),
    "self-attention": lambda x: F.scaled_dot_product_attention(x.mT, x.mT, x.mT).mT,
    "attention by hand": lambda x: ((x.mT @ x / 9).softmax(-1) @ x.mT).mT,
}
