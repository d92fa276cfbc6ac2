"""The kinds of module that read along a sequence."""

from torch import nn
from torch.nn.modules import batchnorm, conv, padding, pooling

from rfpad.torch.layers.base import VersionedLayer

WINDOWS: tuple[type, ...] = (
    VersionedLayer,
    conv._ConvNd,
    pooling._MaxPoolNd,
    pooling._AvgPoolNd,
    pooling._LPPoolNd,
    pooling._AdaptiveMaxPoolNd,
    pooling._AdaptiveAvgPoolNd,
    padding._CircularPadNd,
    padding._ConstantPadNd,
    padding._ReflectionPadNd,
    padding._ReplicationPadNd,
    nn.Upsample,
)
NORMS: tuple[type, ...] = (batchnorm._NormBase, nn.GroupNorm)
BATCH_NORM = batchnorm._BatchNorm
