"""The model of `tests/fixtures/torch/attached-format-2.pt`, which names this class."""

import torch
from torch import nn


class Pools(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.gain = nn.AdaptiveAvgPool1d(1), nn.Parameter(torch.ones(()))

    def forward(self, x, n=None, **options):
        return self.embed(x)

    def embed(self, x, n=None):
        return self.pool(x)[:, 0, 0] * self.gain
