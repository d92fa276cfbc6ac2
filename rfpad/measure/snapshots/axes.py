"""What a snapshot keeps of a large tensor so that it can be compared in another order of axes.

A summary depends on the order of the cells. So a result is also summarized with its axes sorted by
size, which is the same order in every framework. A weight also keeps a grid of cells, which is the
same grid however the weight is transposed or flipped.
"""

import functools
from collections.abc import Iterable

import numpy as np

from rfpad.measure.frameworks.base import Array

Shape = tuple[int, ...]
Order = tuple[int, ...]
"""An order of a tensor's axes. Those of size 1 are left out, since their place means nothing."""


def natural_order(shape: Shape) -> Order:
    return tuple(axis for axis, size in enumerate(shape) if size != 1)


def channels_first(rank: int) -> Order:
    """The order that brings the last axis to the second place."""
    return (0, rank - 1, *range(1, rank - 1)) if rank > 2 else tuple(range(rank))


def turned(array: Array, order: Order) -> Array:
    return array.transpose(*order, *(axis for axis in range(array.ndim) if axis not in order))


@functools.lru_cache(maxsize=1024)
def other_orders(shape: Shape, *, is_sorted: bool, is_channels_last: bool) -> tuple[Order, ...]:
    """The orders, beside the natural one, in which another framework may hold the same tensor.

    Axes of equal size keep their order, unless the last one is taken for the channels.
    """
    axes, rank = range(len(shape)), len(shape)
    moved = channels_first(rank)
    orders: list[Iterable[int]] = []
    if is_sorted:
        orders += [sorted(order, key=shape.__getitem__) for order in (axes, moved)]
    if is_channels_last:
        orders += [moved, (1, 0, 2) if rank == 3 else axes]  # the second is time first
    found = (tuple(axis for axis in order if shape[axis] != 1) for order in orders)
    return tuple(order for order in dict.fromkeys(found) if order != natural_order(shape))


def grid_of(array: Array) -> Array:
    """A few hundred cells of a weight at most, with the same number of axes."""
    places = _grid_places(array.shape)
    return array.take(places) if array.flags.c_contiguous else array.flat[places]


def grid_shape(shape: Shape) -> Shape:
    rank = len(natural_order(shape))
    return tuple(min(size, {2: 12, 3: 6, 4: 4}.get(rank, 3)) for size in shape)


@functools.lru_cache(maxsize=1024)
def _grid_places(shape: Shape) -> Array:
    picks = []
    for size, count in zip(shape, grid_shape(shape), strict=True):
        front = np.arange(count // 2) * (size - 1) // max(count - 1, 1)
        picks.append([*front, *[size // 2] * (count % 2), *(size - 1 - front[::-1])])
    return np.asarray(np.ravel_multi_index(np.ix_(*picks), shape))
