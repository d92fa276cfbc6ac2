"""The mean and variance of the real cells. Every masked normalization is built on these."""

from collections.abc import Sequence
from typing import NamedTuple

from rfpad.engine.backend import Backend, Tensor
from rfpad.engine.batch import widened


class Moments(NamedTuple):
    """Statistics in float32 or wider. They are 0 where no cell is real."""

    deviation: Tensor
    """The input less its mean, with zeros for padding."""
    mean: Tensor
    variance: Tensor
    """The biased variance."""


def masked_moments(backend: Backend, x: Tensor, real: Tensor, axes: Sequence[int]) -> Moments:
    """Reduce some axes of `x` to size 1.

    `real` is a boolean mask that has as many axes as `x` and broadcasts against it.
    """
    x = widened(backend, x)
    count = backend.total(backend.as_index(real, x), axes)
    sizes, mask_sizes = backend.shape(x), backend.shape(real)
    for axis in axes:  # where the mask broadcasts, each of its cells stands for many
        # This is max(size, 1) for any symbol. torch cannot save a graph that has abs() of one.
        divisor = mask_sizes[axis] + 1 // (mask_sizes[axis] + 1)
        count = count * (sizes[axis] // divisor)
    count = backend.clip(count, 1)
    mean = backend.total(backend.where(real, x, 0), axes) / backend.cast(count, backend.dtype(x))
    deviation = backend.where(real, x - mean, 0)
    size = abs(deviation) if "complex" in backend.dtype(x) else deviation
    variance = backend.total(size * size, axes) / backend.cast(count, backend.dtype(size))
    return Moments(deviation, mean, variance)
