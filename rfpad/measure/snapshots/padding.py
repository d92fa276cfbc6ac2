"""Finding the arguments that could be a padding mask or lengths, and the cells that they cover.

All of this is a guess, so it excuses nothing by itself. It helps to locate a change, and lets the
user declare afterwards, with `--padding`, that an argument is what it looks like.
"""

import functools
import itertools
import re
from collections.abc import Iterator

import numpy as np

from rfpad.measure.frameworks.base import Array, CapturedTensor
from rfpad.measure.snapshots.encoding import ANY_ARGUMENT
from rfpad.measure.values import Values

_MOST_MASKS = 16
_MOST_NAMES = 4
_MASK = re.compile(r"(^|_)(mask|masks)$")
_NOT_PADDING = re.compile(r"loss|label|head|token|causal|drop|noise|span|mlm|spec|time|target")
_LENGTHS = re.compile(r"(^|_)(n|[a-z]?lens?|seqlens?|lengths?|sizes)$")


class PaddingMasks:
    """What could be padding masks during one outermost call, as `[batch, *positions]`."""

    def __init__(self) -> None:
        self._masks: dict[tuple[str, tuple[int, ...], bytes], Array] = {}
        self._is_full = False

    @property
    def count(self) -> int:
        """It grows whenever the masks of a tensor may start to be others."""
        return len(self._masks) + self._is_full

    def learn(self, values: Values, *, of_any_name: bool = False) -> None:
        """Look for masks and lengths among a module's inputs or outputs."""
        for name, mask in _find_masks(values, of_any_name):
            key = name, mask.shape, mask.tobytes()
            if len(self._masks) < _MOST_MASKS:
                self._masks.setdefault(key, mask.copy())
            elif key not in self._masks:
                self._is_full = True  # A mask that is not kept could have marked a cell as real.

    def by_argument(self, value: CapturedTensor) -> dict[str, Array]:
        """For each name, the real cells of a result. Where masks disagree, a cell is real."""
        found: dict[str, Array] = {}
        for name, placed in self._fitting(value):
            if name != ANY_ARGUMENT:
                found[name] = found[name] | placed if name in found else placed
        padded = ((name, real) for name, real in found.items() if not real.all())
        return dict(itertools.islice(padded, _MOST_NAMES))

    def together(self, value: CapturedTensor) -> dict[str, Array]:
        """The cells of an inner tensor that any of the likely masks calls real."""
        real = None
        for name, placed in self._fitting(value):
            if suggests_padding(name):
                real = placed if real is None else real | placed
        return {} if real is None or real.all() else {ANY_ARGUMENT: real}

    def _fitting(self, value: CapturedTensor) -> Iterator[tuple[str, Array]]:
        if value.mask is None and value.array.dtype.kind in "fc" and not self._is_full:
            for (name, _, _), mask in self._masks.items():
                yield from ((name, placed) for placed in _placements(mask, value.array.shape))


@functools.lru_cache(maxsize=1024)
def suggests_padding(name: str) -> bool:
    name = name.lower()
    is_mask = _MASK.search(name) and not _NOT_PADDING.search(name)
    return name == ANY_ARGUMENT or bool(is_mask or _LENGTHS.search(name))


def _find_masks(values: Values, of_any_name: bool) -> Iterator[tuple[str, Array]]:
    for path, value in values.items():
        if value is None or not value.array.size or value.array.dtype.kind == "c":
            continue
        name, array, mask = path.replace("[", ".").rpartition(".")[2].rstrip("]"), value.array, None
        if value.mask is not None and len(value.mask) == len(array):
            name, mask = ANY_ARGUMENT, _without_single_axes(value.mask)
        elif not (name and (of_any_name or suggests_padding(name))):
            continue
        elif array.ndim >= 2 and (array.flat[0] in (0, 1) or array.flat[0] <= -1e3):
            mask = _read_mask(name.lower(), array)
        elif array.ndim == 1 and value.dtype.startswith("int"):
            mask = _mask_of_lengths(array, values)
        if mask is not None and mask.ndim >= 2:
            yield name, mask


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
    spatial = mask.shape[1:]
    for batch_axis, start in itertools.product(range(min(2, len(shape))), range(len(shape))):
        axes = range(start, start + len(spatial))
        fits = shape[batch_axis] == len(mask) and shape[start : axes.stop] == spatial
        if fits and batch_axis not in axes:
            ordered = mask if batch_axis < start else np.moveaxis(mask, 0, -1)
            kept = {batch_axis, *axes}
            yield ordered.reshape([n if a in kept else 1 for a, n in enumerate(shape)])
