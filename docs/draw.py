"""Draw the plots that the manual shows: `python -m docs.draw`."""

import tempfile
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

import rfpad.torch


def batch_dependence() -> Figure:
    """The model and the batch of the tutorial."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.GroupNorm(2, 8), nn.AdaptiveAvgPool1d(1))
    return rfpad.torch.batch_dependence(model, torch.randn(2, 4, 50), [50, 20]).plot()


def error_by_layer() -> Figure:
    """Four blocks, of which the second has another epsilon in the second run."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()) for _ in range(4)]
    model, x = nn.Sequential(*blocks), torch.randn(2, 16)
    with tempfile.TemporaryDirectory() as folder:
        for name, eps in (("old", 1e-5), ("new", 1e-3)):
            blocks[1][1].eps = eps
            with rfpad.snapshot(Path(folder, name)):
                model(x)
        return rfpad.compare(Path(folder, "old"), Path(folder, "new")).plot()


PLOTS = {"batch-dependence.png": batch_dependence, "error-by-layer.png": error_by_layer}

if __name__ == "__main__":
    for name, draw in PLOTS.items():
        draw().savefig(Path(__file__).with_name("plots") / name, dpi=100)
