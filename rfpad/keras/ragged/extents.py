"""Which cells of a tensor are real: a Keras mask, and the axes of the tensor that it covers."""

from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from rfpad.keras import masks, private
from rfpad.keras.masks import Tensor

_AXES = "_rfpad_axes"
"""The attribute that holds a mask's axes. It is on the mask, because Keras hands only that on."""


class Extent(NamedTuple):
    """The real cells of a tensor."""

    mask: Tensor
    """Boolean, with the batch axis and then one axis for each of `axes`."""
    axes: tuple[int, ...]
    """The tensor's ragged axes, in rising order."""

    def along(self, axis: int) -> Tensor:
        """`[batch, size]`: which positions on one of the ragged axes hold a real cell."""
        return masks.along(self.mask, 1 + self.axes.index(axis))

    def broadcastable(self, rank: int) -> Tensor:
        """The mask, with size 1 on the other axes of a tensor of this rank."""
        mask = self.mask
        for axis in range(1, rank):
            mask = mask if axis in self.axes else tf.expand_dims(mask, axis)
        return mask

    def over(self, axes: tuple[int, ...], x: Tensor) -> "Extent":
        """The same cells of `x`, with a mask over more axes."""
        if axes == self.axes:
            return self
        mask, sizes = self.mask, masks.sizes_of(x)
        for index, axis in enumerate(axes, 1):
            mask = mask if axis in self.axes else tf.expand_dims(mask, index)
        return Extent(tf.broadcast_to(mask, [sizes[axis] for axis in (0, *axes)]), axes)


def leading(count: int, first: int = 1) -> tuple[int, ...]:
    """`count` axes in a row."""
    return tuple(range(first, first + count))


def from_lines(lines: Mapping[int, Tensor]) -> Extent:
    """The extent that has a given `[batch, size]` mask on each ragged axis."""
    axes = tuple(sorted(lines))
    return Extent(masks.outer([lines[axis] for axis in axes]), axes)


def attached(x: Tensor, *, channels_first: bool = False) -> Extent | None:
    """The extent that the mask of a tensor describes, if it has one."""
    mask = masks.mask_of(x, None)
    if mask is None:
        return None
    if hasattr(mask, _AXES):
        return Extent(mask, getattr(mask, _AXES))
    return interpret(mask, x, channels_first=channels_first)


def interpret(mask: Tensor, x: Tensor, *, channels_first: bool = False) -> Extent:
    """Match the axes of a mask from outside rfpad with those of a tensor."""
    count = len(mask.shape) - 1
    first = 2 if channels_first and count + 2 <= len(x.shape) else 1
    return Extent(mask if mask.dtype == tf.bool else tf.cast(mask, tf.bool), leading(count, first))


def fits(extent: Extent, x: Tensor) -> bool:
    """Whether the sizes of a mask can be those of the tensor."""
    if extent.axes[-1] >= len(x.shape):
        return False
    return bool(extent.mask.shape.is_compatible_with([x.shape[a] for a in (0, *extent.axes)]))


def with_extent(x: Tensor, extent: Extent | None) -> Tensor:
    """The values of `x` with this extent as their mask. `x` itself, which is shared, stays."""
    mask = None if extent is None else _labelled(extent)
    if private.attached_mask(x) is mask:
        return x
    x = tf.identity(x)
    private.attach_mask(x, mask)
    return x


def _labelled(extent: Extent) -> Tensor:
    if getattr(extent.mask, _AXES, None) == extent.axes:
        return extent.mask
    mask = tf.identity(extent.mask)
    setattr(mask, _AXES, extent.axes)
    if (known := masks.known_lengths(extent.mask)) is not None:
        masks.remember(mask, known)
    return mask


def intersect(first: Extent | None, second: Extent | None, x: Tensor) -> Extent | None:
    """The cells of `x` that are real in both extents."""
    if first is None or second is None:
        return first or second
    if first.mask is second.mask and first.axes == second.axes:
        return first
    axes = tuple(sorted({*first.axes, *second.axes}))
    return Extent(first.over(axes, x).mask & second.over(axes, x).mask, axes)


def blank(x: Tensor, extent: Extent | None) -> Tensor:
    """`x` with zeros in its padding. A product with the mask would let NaN through."""
    if extent is None:
        return x
    return tf.where(extent.broadcastable(len(x.shape)), x, tf.zeros((), x.dtype))
