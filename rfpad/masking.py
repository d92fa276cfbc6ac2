"""Masks and statistics over real cells, for your own layers in NumPy, torch or TensorFlow."""

from collections.abc import Sequence

from rfpad.arguments import LengthsLike, T
from rfpad.core.layer import ArgumentError
from rfpad.engine.backend import Tensor, backend_of, unconverted
from rfpad.engine.batch import guarded, inside, read_lengths
from rfpad.engine.moments import masked_moments
from rfpad.engine.validation import FLOATS, spatial_rank, spatial_sizes

__all__ = ["mask", "moments"]


@unconverted
def mask(lengths: LengthsLike, like: T, *, channels_last: bool = False) -> T:
    """Make a boolean mask that is true on the real cells of a padded batch.

    Apply it with `where`. A product with the mask would let NaN in the padding through.

    Args:
        lengths: The real length of each sequence: `[batch]` for the first spatial axis, or `[batch,
            n]` for the first n.
        like: The batch, of shape `[batch, channels, *spatial]`.
        channels_last: Whether `like` is `[batch, *spatial, channels]`.

    Returns:
        A tensor of the same kind as `like` that broadcasts against it.

    Raises:
        ValueError: The lengths do not fit the batch.

    Example:
        >>> mask([2], np.zeros((1, 5, 3))).tolist()
        [[[True, True, False]]]
    """
    real: T = guarded(unguarded_mask(lengths, like, channels_last), like, lengths, channels_last)
    return real


def unguarded_mask(lengths: LengthsLike, like: Tensor, channels_last: bool) -> Tensor:
    """Like `mask`, for lengths that were read from a mask, and so need no check in a graph."""
    backend = backend_of(like)
    spatial_rank(backend, like)
    known = read_lengths(backend, lengths, like, channels_last)
    return inside(backend, like, known.columns(backend, like, channels_last), channels_last)


@unconverted
def moments(
    x: T, lengths: LengthsLike, axes: Sequence[int] | None = None, *, channels_last: bool = False
) -> tuple[T, T]:
    """Compute the mean and the biased variance of the real cells of a padded batch.

    Args:
        x: A float tensor of shape `[batch, channels, *spatial]`.
        lengths: The real length of each sequence: `[batch]` for the first spatial axis, or `[batch,
            n]` for the first n.
        axes: The axes to reduce. By default they are the spatial ones.
        channels_last: Whether `x` is `[batch, *spatial, channels]`.

    Returns:
        The mean and the variance, with size 1 on the reduced axes. Both are 0 where no cell is
        real. Half floats give float32, since their variance can overflow.

    Raises:
        ValueError: The lengths or the axes do not fit `x`.
        TypeError: `x` is not a float tensor.

    Example:
        >>> mean, variance = moments(np.float32([[[1, 3, np.nan]]]), [2])
        >>> mean.item(), variance.item()
        (2.0, 1.0)
    """
    mean, variance = unguarded_moments(x, lengths, axes, channels_last)
    return guarded(mean, x, lengths, channels_last), guarded(variance, x, lengths, channels_last)


def unguarded_moments(
    x: Tensor, lengths: LengthsLike, axes: Sequence[int] | None, channels_last: bool
) -> tuple[Tensor, Tensor]:
    """Like `moments`, for lengths that were read from a mask."""
    backend = backend_of(x)
    if backend.dtype(x) not in FLOATS:
        raise TypeError(f"x is {backend.dtype(x)}. Cast it to a float type.")
    real = unguarded_mask(lengths, x, channels_last)
    shape, first = backend.shape(x), 1 if channels_last else 2
    if axes is None:
        axes = range(first, first + len(spatial_sizes(backend, x, channels_last)))
    if not axes or not all(-len(shape) <= axis < len(shape) for axis in axes):
        raise ArgumentError("axes", f"is {list(axes)}. Name some of the {len(shape)} axes of x.")
    _, mean, variance = masked_moments(backend, x, real, sorted({a % len(shape) for a in axes}))
    return mean, variance
