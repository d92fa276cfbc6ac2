"""Telling padded cells from real ones, by the masks and lengths that modules take and return.

A wrong mask would hide a change, so every doubt is settled in favour of "real".
"""

import itertools
import re
from collections.abc import Iterator

import numpy as np

from rfpad.measure.frameworks.base import Array, CapturedTensor
from rfpad.measure.values import Values

_MOST_MASKS = 16
_MASK = re.compile(r"(^|_)(mask|masks)$")
_NOT_PADDING = re.compile(r"loss|label|head|token|causal|drop|noise|span|mlm|spec|time|target")
_LENGTHS = re.compile(r"(^|_)(n|[a-z]?lens?|seqlens?|lengths?|sizes)$")


class PaddingMasks:
    """The padding masks seen during one outermost call, as `[batch, *positions]`."""

    def __init__(self) -> None:
        self._masks: dict[tuple[tuple[int, ...], bytes], Array] = {}
        self._is_full = False

    @property
    def count(self) -> int:
        """It grows whenever `real_cells` may start to give other answers."""
        return len(self._masks) + self._is_full

    @property
    def has_padding(self) -> bool:
        return any(not mask.all() for mask in self._masks.values())

    def learn(self, values: Values) -> None:
        """Look for masks and lengths among a module's inputs or outputs."""
        for mask in _find_masks(values):
            if len(self._masks) < _MOST_MASKS:
                self._masks.setdefault((mask.shape, mask.tobytes()), mask.copy())
            elif (mask.shape, mask.tobytes()) not in self._masks:
                self._is_full = True  # A mask that is not kept could have marked a cell as real.

    def real_cells(self, value: CapturedTensor) -> Array | None:
        """A mask that broadcasts to the value, or None if no cell is known to be padding."""
        real = value.mask
        if real is None and value.array.dtype.kind in "fc" and not self._is_full:
            for mask in self._masks.values():
                for placed in _placements(mask, value.array.shape):
                    real = placed if real is None else real | placed
        return None if real is None or real.all() else real


def is_mask(path: str) -> bool:
    return bool(_MASK.search(_name(path)))


def _name(path: str) -> str:
    return re.split(r"[.[]", path)[-1].rstrip("]").lower()


def _find_masks(values: Values) -> Iterator[Array]:
    for path, value in values.items():
        if value is None or not value.array.size:
            continue
        name, array, mask = _name(path), value.array, None
        if value.mask is not None and len(value.mask) == len(array):
            mask = _without_single_axes(value.mask)
        elif _MASK.search(name) and not _NOT_PADDING.search(name) and array.ndim >= 2:
            mask = _read_mask(name, array)
        elif _LENGTHS.search(name) and array.ndim == 1 and value.dtype.startswith("int"):
            mask = _mask_of_lengths(array, values)
        if mask is not None and mask.ndim >= 2:
            yield mask


def _without_single_axes(array: Array) -> Array:
    return array.reshape(len(array), *(size for size in array.shape[1:] if size > 1))


def _read_mask(name: str, array: Array) -> Array | None:
    is_additive = array.dtype.kind == "f" and array.min() <= -1e3
    if not ((array == 0) | (array <= -1e3 if is_additive else array == 1)).all():
        return None
    is_image = "pixel" in name or "image" in name
    marked = _without_single_axes(array == 0 if is_additive else array != 0)
    if marked.ndim > 2 and not is_image:  # One row for each query: a key is real if any sees it.
        marked = np.asarray(marked.reshape(len(marked), -1, marked.shape[-1]).any(1))
        if not marked.all(1).any() and not marked[:, 0].all():
            return None
    if marked.ndim < 2 or np.array_equal(marked, np.tri(len(marked), dtype=bool)):
        return None  # A causal mask looks like the lengths 1, 2, 3 and so on.
    rows = marked.reshape(len(marked), -1)
    # Some libraries mark the real cells, and others the padding. No sequence is all padding.
    if not rows.any(1).all():
        real = ~marked if "pad" in name or not rows.all(1).any() else marked
    elif rows.all(1).any() or is_additive or is_image or name == "attention_mask":
        real = marked
    elif "key_padding" in name or ("pad" in name and not rows[:, 0].any()):
        real = ~marked
    elif rows[:, 0].all() and "pad" not in name:
        real = marked
    else:
        return None
    if not is_image and (np.diff(real.astype(np.int8)) != 0).sum(1).max() > 1:
        return None  # Padding is one stretch at one end.
    return real if real.reshape(len(real), -1).any(1).all() else None


def _mask_of_lengths(lengths: Array, values: Values) -> Array | None:
    """Lengths belong to the first batch beside them: to the axis that the longest one fills."""
    longest = lengths.max()
    for value in values.values():
        if value is not None and value.array.ndim >= 2 and len(lengths) in value.array.shape[:2]:
            sizes = list(value.array.shape)
            sizes.remove(len(lengths))
            fitting = {longest} if longest in sizes else {n for n in sizes if n > longest}
            if len(fitting) == 1 and lengths.min() > 0:
                return np.asarray(np.arange(fitting.pop()) < lengths[:, None])
            break
    return None


def _placements(mask: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """Each way in which the mask fits a tensor of this shape."""
    if len(shape) == 2:
        return  # It may be pooled features, which are as many as the frames by chance.
    spatial = mask.shape[1:]
    for batch_axis, start in itertools.product(range(min(2, len(shape))), range(len(shape))):
        axes = range(start, start + len(spatial))
        fits = shape[batch_axis] == len(mask) and shape[start : axes.stop] == spatial
        if fits and batch_axis not in axes:
            ordered = mask if batch_axis < start else np.moveaxis(mask, 0, -1)
            kept = {batch_axis, *axes}
            yield ordered.reshape([n if a in kept else 1 for a, n in enumerate(shape)])
