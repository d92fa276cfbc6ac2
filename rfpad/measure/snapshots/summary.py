"""A few kilobytes that stand for a tensor of any size, and the distance between two of them.

A small tensor is kept whole. Of a large one, a sample of cells is kept, and a sketch: the cells
are dealt into buckets, and each bucket holds a weighted sum. The weights are fixed and look
random, so a change in any cell changes the sketch, and the distance between two sketches
estimates that between their tensors.
"""

import functools
import hashlib
import math
from typing import NamedTuple

import numpy as np

from rfpad.measure.frameworks.base import Array

ACTIVATION_BUCKETS = 1021
WEIGHT_BUCKETS = 61
"""Both are prime, so that a tensor's channels and positions are spread over all buckets."""

_CHUNK_CELLS = 2**17
"""A chunk stays in the processor's cache, and its float32 sums stay accurate."""
_HUGE = 1e8
"""Models mask scores with numbers such as -1e9, which would drown every other cell."""
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Summary(NamedTuple):
    digest: str
    """Equal for tensors that are equal bit for bit."""
    norm: float
    """The Euclidean norm of the cells that are neither huge nor NaN."""
    sample: Array
    sketch: Array
    """Empty if the sample is the whole tensor."""
    outliers: str
    """A digest of where the huge and the NaN cells are, with their signs."""
    outlier_size: float
    """A weighted sum of the logarithms of the huge cells that are finite."""


class Distance(NamedTuple):
    error: float
    """The Euclidean norm of the change, as a share of that of the old tensor."""
    peak: float
    """A measure on the same scale that also notices a change in a few cells, or in small ones."""


def summarize(array: Array, buckets: int) -> Summary:
    cells = np.ascontiguousarray(array).reshape(-1)
    if cells.dtype.kind == "c":
        cells = cells.view(cells.real.dtype)
    is_exact = cells.dtype.kind != "f"
    digest = hashlib.sha256()
    if is_exact:  # An int32 and an int64 with one value are equal.
        cells = cells.astype(np.int64, copy=False)
        digest.update(cells.data)
    cells = cells.astype(np.float64 if cells.dtype == np.float64 else np.float32, copy=False)
    is_whole = cells.size <= 2 * buckets
    sample = cells.copy() if is_whole else cells[_sample_places(cells.size, buckets // 2)]
    sketch, squares, outlier_size = np.zeros(0 if is_whole else buckets), 0.0, 0.0
    outliers = hashlib.sha256()
    rows = _CHUNK_CELLS // buckets
    weights = _row_weights(cells.size // buckets + 1)
    with np.errstate(all="ignore"):
        for start in range(0, cells.size, rows * buckets):
            chunk = cells[start : start + rows * buckets]
            # einsum needs no BLAS, whose threads would compete with the model's own.
            square = float(np.einsum("i,i->", chunk, chunk))
            if not is_whole:
                digest.update(np.add.reduce(chunk.view(f"u{chunk.itemsize}"), dtype=np.uint32))
            if not square < _HUGE**2 and (odd := np.flatnonzero(~(abs(chunk) < _HUGE))).size:
                outliers.update((odd + start).astype("<i8").data)
                outliers.update(np.nan_to_num(np.sign(chunk[odd])).astype(np.int8).data)
                sizes = np.log(abs(chunk[odd]), dtype=np.float64)
                sizes *= 1 + (odd + start) * _GOLDEN_RATIO % 1
                outlier_size += float(sizes[np.isfinite(sizes)].sum())
                chunk = np.where(abs(chunk) < _HUGE, chunk, 0)
                square = float(np.einsum("i,i->", chunk, chunk))
            squares += square
            if not is_whole:
                full, rest = divmod(chunk.size, buckets)
                own = weights[start // buckets :][: full + 1].astype(chunk.dtype)
                grid = chunk[: full * buckets].reshape(full, buckets)
                sketch += np.einsum("r,rk->k", own[:full], grid)
                if rest:
                    sketch[:rest] += own[full] * chunk[-rest:]
        digest.update(sample.data)
        digest.update(sketch.data)
        sample[~(abs(sample) < _HUGE)] = 0
    return Summary(
        digest.hexdigest()[:24],
        math.sqrt(squares),
        sample,
        sketch.astype(sample.dtype),
        outliers.hexdigest()[:12],
        outlier_size,
    )


def distance(old: Summary, new: Summary, cells: int) -> Distance:
    """How far apart two tensors of one shape, with this many cells, are."""
    if old.digest == new.digest:
        return Distance(0.0, 0.0)
    is_alike = old.sample.shape == new.sample.shape and old.sketch.shape == new.sketch.shape
    if old.outliers != new.outliers or not is_alike:
        return Distance(math.inf, math.inf)
    sample_gap = abs(old.sample.astype(float) - new.sample)
    sketch_gap = abs(old.sketch.astype(float) - new.sketch)
    change = float(np.linalg.norm(sample_gap))
    if old.sketch.size:
        change = max(change * math.sqrt(cells / old.sample.size), float(np.linalg.norm(sketch_gap)))
    error = _share(change, old.norm or new.norm)
    error = max(error, abs(old.outlier_size - new.outlier_size) / math.sqrt(max(cells, 1)))
    peaks = [error]
    if old.sketch.size:
        typical = 4 * old.norm / math.sqrt(old.sketch.size)
        peaks.append(_share(sketch_gap.max(), max(typical, abs(old.sketch).max())))
    if sample_gap.any():
        # Large cells that stayed as they were must not hide a change in the small ones.
        sizes = np.maximum(abs(old.sample), abs(new.sample))
        scale = max(sizes[sample_gap > 0].max(), 1e-3 * sizes.max())
        peaks += [sample_gap.max() / sizes.max(), sample_gap.max() / scale / 10]
    return Distance(error, float(max(peaks)))


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.inf if part else 0.0


@functools.lru_cache(maxsize=64)
def _sample_places(size: int, count: int) -> Array:
    return (np.arange(count) * _GOLDEN_RATIO % 1 * size).astype(np.int64)


def _row_weights(count: int) -> Array:
    return _weight_table(1 << max(count, 1024).bit_length())


@functools.lru_cache(maxsize=16)
def _weight_table(count: int) -> Array:
    """Numbers with a mean square of 1, none near 0. Every stored snapshot depends on them."""
    bits = np.frombuffer(hashlib.shake_128(b"rfpad snapshot").digest(4 * count), "<u4")
    sizes = (0.5 + (bits >> 8) / 2**24) / math.sqrt(13 / 12)
    return np.asarray(np.where(bits & 1, sizes, -sizes), np.float32)
