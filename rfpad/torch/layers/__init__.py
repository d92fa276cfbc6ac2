"""Conv and pool layers that take `lengths`, and keep their behavior with their weights."""

from rfpad.torch.layers.conv import Conv1d, Conv2d, Conv3d
from rfpad.torch.layers.conv_transpose import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from rfpad.torch.layers.pool import (
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    GlobalAvgPool,
    GlobalMaxPool,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)

__all__ = [
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
]
