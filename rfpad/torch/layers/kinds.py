"""The kinds of module that read along a sequence."""

from torch import nn

from rfpad.torch.layers.base import VersionedLayer
from rfpad_torch import internals

WINDOWS: tuple[type, ...] = (VersionedLayer, *internals.WINDOW_LAYERS, nn.Upsample)
NORMS: tuple[type, ...] = (internals.NormWithStatistics, nn.GroupNorm)
BATCH_NORM = internals.BatchNorm
