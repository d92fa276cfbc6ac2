"""Functions of sequences and images with four channels."""

import math

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
W = torch.randn(4, 4, 3, dtype=torch.float64) / 3
TABLE = torch.randn(500, 4, dtype=torch.float64)
attend = F.scaled_dot_product_attention


def size(x):
    return x.shape[-1]


def cells(x):
    return torch.arange(size(x))


def written(write):
    def function(x):
        y = x.clone()
        write(y, x)
        return y

    return function


def seen_through_an_older_view(x):
    y = x.clone()
    view = y.transpose(1, 2)[:, 1:]
    y[:, 0] = 2 * x[:, 1]
    y.mul_(3)
    return view.transpose(1, 2)


def shifted_as_in_a_conformer(x):
    scores = x.mT @ x
    t = size(x)
    return F.pad(scores, (1, 0)).view(-1, t + 1, t)[:, 1:] @ x.mT


def without_grad(x):
    with torch.no_grad():
        scale, first = x.abs().amax(-1, keepdim=True), x[..., :1]
    return x / scale + first


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        is_first = self.layer.batch_first
        y, state = self.layer(x.mT if is_first else x.permute(2, 0, 1))
        last = state[0] if isinstance(state, tuple) else state
        return (y.mT if is_first else y.permute(1, 2, 0)) + last.mean(0)[..., :1, None]


class Transformer(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, **options)

    def forward(self, x):
        if self.layer.self_attn.batch_first:
            return self.layer(x.mT).mT
        return self.layer(x.permute(2, 0, 1)).permute(1, 2, 0)


class AttentionWeights(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x.mT, x.mT, x.mT)


# These keep the shape [1, 4, some length], so any of them can follow any other.
STEPS = {
    "conv": lambda x: F.conv1d(x, W, W[0, :, 0], padding=1),
    "strided conv": lambda x: F.conv1d(x, W, stride=2, padding=2, dilation=2),
    "valid conv": lambda x: F.conv1d(x, W),
    "same conv": lambda x: F.conv1d(x, W[..., :2], padding="same", dilation=3),
    "transposed conv": lambda x: F.conv_transpose1d(x, W, None, 2, 1, 1),
    "max pool": lambda x: F.max_pool1d(x, 3, 2, 1),
    "max pool ceil": lambda x: F.max_pool1d(x, 2, 3, 1, ceil_mode=True),
    "avg pool": lambda x: F.avg_pool1d(x, 3, 2, 1),
    "avg pool ceil": lambda x: F.avg_pool1d(x, 4, 3, 1, ceil_mode=True),
    "avg pool of real cells": lambda x: F.avg_pool1d(x, 3, 2, 1, True, False),
    "adaptive avg": lambda x: F.adaptive_avg_pool1d(x, 5),
    "adaptive avg to half": lambda x: F.adaptive_avg_pool2d(x, (4, size(x) // 2 + 1)),
    "adaptive max": lambda x: F.adaptive_max_pool1d(x, 3),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "nearest to a size": lambda x: F.interpolate(x, size(x) + 3),
    "nearest by a fraction": lambda x: F.interpolate(x, scale_factor=1.5),
    "linear": lambda x: F.interpolate(x, scale_factor=1.05, mode="linear"),
    "linear with corners": lambda x: F.interpolate(x, 7, mode="linear", align_corners=True),
    "pad": lambda x: F.pad(x, (2, 1), value=0.5),
    "pad to a multiple": lambda x: F.pad(x, (0, -size(x) % 4)),
    "pad in front": lambda x: F.pad(x, (-size(x) % 3, 1), value=1.0),
    "crop by pad": lambda x: F.pad(x, (1, -2)),
    "reflect": lambda x: F.pad(x, (1, 2), "reflect"),
    "replicate": lambda x: F.pad(x, (2, 3), "replicate"),
    "circular": lambda x: F.pad(x, (1, 2), "circular"),
    "slice": lambda x: x[..., 1:-1],
    "every other": lambda x: x[..., 1::2],
    "last cells": lambda x: x[..., -5:],
    "first cells": lambda x: x[..., :12],
    "second half": lambda x: x[..., size(x) // 2 :],
    "narrow": lambda x: x.narrow(2, 1, size(x) - 1),
    "chunk": lambda x: x.chunk(2, -1)[0],
    "split": lambda x: x.split([2, size(x) - 2], -1)[1],
    "last cell": lambda x: x + x[..., -1, None],
    "middle cell": lambda x: x + x[:, :, size(x) // 2][..., None],
    "flip": lambda x: x.flip(1, 2),
    "roll": lambda x: x.roll((1, -2), (1, 2)),
    "cat": lambda x: torch.cat([x, x.new_ones(len(x), 4, 2), x[..., ::2]], -1),
    "interleave": lambda x: torch.stack([x, -x], -1).flatten(2),
    "repeat": lambda x: x.repeat(1, 1, 2),
    "repeat each": lambda x: x.repeat_interleave(2, -1),
    "reshape across time": lambda x: x.reshape(len(x), -1, 4).mT,
    "fold pairs": lambda x: F.pad(x, (0, size(x) % 2)).unflatten(2, (-1, 2)).sum(-1),
    "unfold": lambda x: x.unfold(2, 3, 2).amax(-1),
    "relative shift": lambda x: shifted_as_in_a_conformer(x.tanh()).mT,
    "mean": lambda x: x - x.mean(-1, keepdim=True),
    "mean by hand": lambda x: x - x.sum(2, keepdim=True) / size(x),
    "mean of all": lambda x: x - x.mean() + x.sum() / x.numel(),
    "root of the size": lambda x: x * size(x) ** -0.5,
    "ceil of the size": lambda x: x[..., : math.ceil(size(x) * 0.7)],
    "size as a tensor": lambda x: x / torch.tensor(size(x)),
    "clamp by the size": lambda x: x.clamp(-1, size(x) / 16),
    "std": lambda x: x / (x.std(-1, keepdim=True) + 1),
    "var and mean": lambda x: x + sum(torch.var_mean(x, (1, 2), correction=0, keepdim=True)),
    "std of channels": lambda x: x * x.std(1, keepdim=True),
    "max": lambda x: torch.maximum(x, x.amax() - 1) + x.min(-1, keepdim=True).values,
    "argmax": lambda x: x + x.argmax(-1, keepdim=True) + x.argmin(),
    "any": lambda x: x * (x > 1).any(-1, keepdim=True) + (x > -2).all(),
    "prod": lambda x: x + x.tanh().prod(-1, keepdim=True),
    "logsumexp": lambda x: x - x.logsumexp(-1, keepdim=True),
    "normalize": lambda x: F.normalize(x, dim=-1) + F.normalize(x, dim=1),
    "softmax": lambda x: x.softmax(-1) + x.log_softmax(2) + x.softmax(1),
    "cumsum": lambda x: x.cumsum(-1) + x.cummax(2).values,
    "sort": lambda x: x.sort(-1).values + x.sort(2, descending=True).values / 2,
    "topk": lambda x: x + x.topk(2, 1).values.sum(1, keepdim=True),
    "log and root": lambda x: F.conv1d(x, W, padding=1).square().add(0.1).log() + x.abs().sqrt(),
    "quotient": lambda x: x / (x.flip(2).abs() + 1),
    "glu": lambda x: F.glu(x.repeat(1, 2, 1), 1),
    "prelu": lambda x: F.prelu(x, W[0, :, 0]),
    "layer norm": lambda x: F.layer_norm(x.mT, [4], W[0, :, 0], W[1, :, 0]).mT,
    "layer norm over time": lambda x: F.layer_norm(x, x.shape[1:]),
    "rms norm": lambda x: F.rms_norm(x.mT, [4], W[0, :, 0]).mT,
    "group norm": lambda x: F.group_norm(x, 2, W[0, :, 0], W[1, :, 0]),
    "instance norm": lambda x: F.instance_norm(x, weight=W[0, :, 0]),
    "batch norm in eval": lambda x: F.batch_norm(x, W[0, :, 0], W[1, :, 0].abs()),
    "gram": lambda x: (x @ x.mT).tanh() @ x,
    "einsum": lambda x: torch.einsum("bct,...dt,de->bce", x, x, W[..., 0]).tanh() @ x,
    "attention": lambda x: attend(x.mT, x.mT, x.mT).mT,
    "causal attention": lambda x: attend(*[x.mT[:, None]] * 3, is_causal=True)[:, 0].mT,
    "causal cross attention": lambda x: attend(x.mT, x.mT[:, ::2], x.mT[:, ::2], is_causal=True).mT,
    "local attention": lambda x: attend(*[x.mT] * 3, (cells(x) - cells(x)[:, None]).abs() < 2).mT,
    "biased attention": lambda x: attend(x.mT, x.mT, x.mT, (x.mT @ x).tanh(), scale=0.3).mT,
    "attention over channels": lambda x: attend(x, x, x),
    "attention by hand": lambda x: (
        x
        @ (x.mT @ x).masked_fill(torch.ones(size(x), size(x)).tril() == 0, -math.inf).softmax(-1).mT
    ),
    "positions": lambda x: x + TABLE[: size(x)].T + F.embedding(cells(x), TABLE).T,
    "positions from the end": lambda x: x + torch.arange(size(x), 0, -1) / size(x),
    "linspace": lambda x: x * torch.linspace(0, 1, size(x), dtype=x.dtype),
    "index": lambda x: x[:, :, -1 - cells(x) // 2] + x.index_select(2, cells(x) // 3),
    "gather": lambda x: x.gather(2, x.argsort(2)[..., :3]),
    "write to a slice": written(lambda y, x: y[..., 1::2].copy_(x[..., : size(x) // 2])),
    "write to the end": written(lambda y, x: y.__setitem__((..., -1), 7.0)),
    "write through a mask": written(lambda y, x: y.__setitem__(x > 0.5, 0.25)),
    "write through a transpose": written(lambda y, x: y.mT[:, 1:].add_(x.mT[:, :-1])),
    "write to a copy": written(lambda y, x: y.mT.clone().zero_()),
    "older view": seen_through_an_older_view,
    "no grad": without_grad,
    "detach": lambda x: x + (x.round() - x).detach(),
    "bidirectional lstm": Recurrent(nn.LSTM(4, 2, 2, bidirectional=True)).double(),
    "gru": Recurrent(nn.GRU(4, 4, batch_first=True)).double(),
    "transformer": Transformer().double(),
    "transformer in eval": Transformer(batch_first=True).double().eval(),
}
OTHERS = {
    "attention weights": AttentionWeights(4, 2, batch_first=True),
    "stft": lambda x: torch.stft(x[:, 0], 8, 3, 6, W[0, :2].flatten(), return_complex=True).abs(),
    "time first": lambda x: x.permute(2, 0, 1),
    "one hot": lambda x: F.one_hot(x.argmax(1), 4),
    "grouped queries": lambda x: attend(x[..., None], *[x[:, :2, :, None]] * 2, enable_gqa=True),
    "nested": lambda x: {"a": [x, None], "b": (x.sum(-1), TABLE[0])},
}
W2 = torch.randn(4, 4, 3, 2, dtype=torch.float64)
IMAGES = {
    "conv": lambda x: F.conv2d(x, W2, stride=(2, 1), padding=(1, 0)),
    "transposed conv": lambda x: F.conv_transpose2d(x, W2, stride=2),
    "max pool": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "avg pool": lambda x: F.avg_pool2d(x, 3, 2, 1, True, False) + F.avg_pool2d(x, 3, 2, 1, True),
    "avg pool with a divisor": lambda x: F.avg_pool2d(x, 2, ceil_mode=True, divisor_override=3),
    "unbatched pool": lambda x: F.max_pool2d(x[:, 0], 2, padding=1),
    "3-d pool": lambda x: F.avg_pool3d(x[:, None], 3, 1, 1) + F.max_pool3d(x[:, None], 3, 1, 1),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (2, 3)) + F.adaptive_max_pool2d(x, (2, 3)),
    "bilinear": lambda x: F.interpolate(x, scale_factor=(2, 0.6), mode="bilinear"),
    "bicubic": lambda x: F.interpolate(W2[:1], x.shape[2:], mode="bicubic") * x,
    "bicubic by little": lambda x: F.interpolate(x.detach(), None, 1.12, "bicubic"),
    "bilinear by little": lambda x: F.interpolate(x, scale_factor=1.12, mode="bilinear"),
    "bicubic down": lambda x: F.interpolate(x, (4, 5), mode="bicubic", align_corners=True),
    "nearest": lambda x: F.interpolate(F.avg_pool2d(x, 2), x.shape[2:]) + x,
    "tokens and back": lambda x: x.flatten(2).cumsum(2).reshape(x.shape),
    "class token": lambda x: torch.cat([x.new_ones(len(x), 4, 1), x.flatten(2)], 2).roll(1, 2),
    "patches": lambda x: F.unfold(x, 3, padding=1, stride=2),
    "pixel shuffle": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).flip(3), 2),
    "reflect": lambda x: F.pad(x, (1, 2, 2, 1), "reflect"),
    "rows as a batch": lambda x: F.conv1d(x.transpose(1, 2).flatten(0, 1), W).unflatten(
        0, (len(x), -1)
    ),
    "grid": lambda x: x * torch.meshgrid(*map(torch.arange, x.shape[2:]), indexing="ij")[1],
}
