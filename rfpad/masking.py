"""Masks and statistics over real cells, for people who write their own layers. On every backend."""

from collections.abc import Sequence
from typing import Any

from rfpad.core.layer import ArgumentError
from rfpad.engine.backend import Tensor, backend_of, unconverted
from rfpad.engine.batch import inside, read_lengths, widened
from rfpad.engine.validation import FLOATS, ragged_rank, spatial_rank, spatial_sizes

__all__ = ["mask", "moments"]


@unconverted
def mask(lengths: Any, like: Tensor, *, channels_last: bool = False) -> Tensor:
    """A boolean tensor that broadcasts against `like`, and is true on its real cells.

    Select with it (`where`); a product would let NaN past a length through.
    """
    backend = backend_of(like)
    spatial_rank(backend, like)
    known = read_lengths(backend, lengths, like, channels_last)
    return inside(backend, like, known.columns(backend, like, channels_last), channels_last)


@unconverted
def moments(
    x: Tensor, lengths: Any, axes: Sequence[int] | None = None, *, channels_last: bool = False
) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of the real cells. Both are 0 where there are none.

    `axes` are reduced, and stay with size 1; by default they are the spatial ones. Half floats
    are summed, and returned, as float32, since their variance can overflow.
    """
    backend = backend_of(x)
    if backend.dtype(x) not in FLOATS:
        raise TypeError(f"x is {backend.dtype(x)}. Cast it to a float type.")
    real = mask(lengths, x, channels_last=channels_last)
    shape, first = backend.shape(x), 1 if channels_last else 2
    if axes is None:
        axes = range(first, first + len(spatial_sizes(backend, x, channels_last)))
    if not axes or not all(-len(shape) <= axis < len(shape) for axis in axes):
        raise ArgumentError("axes", f"is {list(axes)}. Name some of the {len(shape)} axes of x.")
    axes = sorted({axis % len(shape) for axis in axes})

    x = widened(backend, x)
    count = backend.total(backend.as_index(real, x), axes)
    ragged = ragged_rank(backend.shape(backend.as_lengths(lengths)))
    for axis in axes:
        if axis != 0 and not first <= axis < first + ragged:
            count = count * shape[axis]
    count = backend.cast(backend.clip(count, 1), backend.dtype(x))
    mean = backend.total(backend.where(real, x, 0), axes) / count
    deviation = backend.where(real, x - mean, 0)
    return mean, backend.total(deviation * deviation, axes) / count
