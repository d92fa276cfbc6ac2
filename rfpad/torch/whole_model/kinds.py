"""The kinds of module that read along a sequence."""

from torch import nn
from torch.nn.modules import batchnorm, conv, padding, pooling

from rfpad.torch.layers.base import VersionedLayer

WINDOWS = (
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
NORMS = (batchnorm._NormBase, nn.GroupNorm)
