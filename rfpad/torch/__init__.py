"""rfpad for PyTorch: layers that keep their behavior, and tools for whole models.

Importing this package changes nothing in torch.
"""

from rfpad.torch import stored_names as _stored_names
from rfpad.torch.bound_models import bind
from rfpad.torch.conversion import convert, restore_behavior, revert
from rfpad.torch.dependence import batch_dependence
from rfpad.torch.distributed import connect_once_chosen as _connect_once_chosen
from rfpad.torch.export import with_lengths
from rfpad.torch.layers import (
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    GlobalAvgPool,
    GlobalMaxPool,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from rfpad.torch.ragged import attach, batch_map, lengths, lengths_of, mask_of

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
    "attach",
    "batch_dependence",
    "batch_map",
    "bind",
    "convert",
    "lengths",
    "lengths_of",
    "mask_of",
    "restore_behavior",
    "revert",
    "with_lengths",
]

_stored_names.register()
_connect_once_chosen()
