"""Functions that the graph calls. They take plain tensors, and each compiler traces into them."""

import torch
from torch import Tensor

import rfpad_torch
from rfpad_torch import internals


def take(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Pick cells along an axis. An index outside of it, as padding may have, is moved inside."""
    sizes = [-1 if other == axis else x.shape[other] for other in range(x.dim())]
    return x.gather(axis, index.clamp(min=0).clamp(max=x.shape[axis] - 1).expand(sizes))


def own_index(index: Tensor, length: Tensor, cells: int) -> Tensor:
    """Count negative indices from each row's own end. An index into the padding must still fail."""
    index = torch.where(index < 0, index + length, index)
    return torch.where((index < 0) | (index >= length), cells, index)


def squeezed(x: Tensor, axis: int) -> Tensor:
    """Drop a batch of one, as the model does. An exported graph must have one rank for all."""
    return x if rfpad_torch.is_tracing() and internals.is_exporting() else x.squeeze(axis)
