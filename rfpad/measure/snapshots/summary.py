"""A few kilobytes that stand for a tensor of any size, and the distance between two of them.

A small tensor is kept whole. Of a large one, a sample of cells is kept, and a sketch: the cells
are dealt into buckets, and each bucket holds a weighted sum. The weights are fixed and look
random, so a change in any cell changes the sketch, and the distance between two sketches
estimates that between their tensors.

In a plain sum, huge cells drown the others. A tensor that has some also gets sketches of its
*compressed* cells: about the logarithm of each cell's size plus the typical size. There, a step
counts as it does in the rule for rounding.
"""

import functools
import hashlib
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from behavior_versions.distance import cell_errors, norm, relative_change, typical_size
from rfpad.measure.frameworks.base import Array

ACTIVATION_BUCKETS = 1021
WEIGHT_BUCKETS = 61
"""Both are prime, so that a tensor's channels and positions are spread over all buckets."""

_CHUNK_CELLS = 2**17
"""A chunk stays in the processor's cache, and its float32 sums stay accurate."""
_HUGE = 1e8
"""The plain sketch leaves out cells of this size, such as scores that are masked with -1e9."""
_HEAVY = 32
"""Buckets this much larger than typical cells would make them hold cells that drown the others."""
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_NO_OUTLIERS = hashlib.sha256().hexdigest()[:12]
_NOTHING = np.zeros(0, np.float32)


class Summary(NamedTuple):
    digest: str
    """Equal for tensors that are equal bit for bit."""
    sample: Array = _NOTHING
    """Empty if only the digests are kept."""
    sketch: Array = _NOTHING
    """Empty if the sample is the whole tensor."""
    outliers: str = _NO_OUTLIERS
    """A digest of where the huge and the NaN cells are, with their signs."""
    outlier_size: float = 0.0
    """A weighted sum of the logarithms of the huge cells that are finite."""
    exact: str = ""
    """A hash of every byte of a large result. `digest` could miss last bits that cancel out."""
    compressed: Mapping[int, Array] = {}
    """By the exponent that stands for the typical size. Two tensors that are close share one."""
    is_clipped: bool = False
    """The sample holds 0 for huge and NaN cells, as in format 1."""

    def equals(self, other: "Summary") -> bool:
        is_hashed = self.exact and other.exact
        return self.digest == other.digest and (not is_hashed or self.exact == other.exact)


class Distance(NamedTuple):
    error: float
    """The relative change, which is estimated for a large tensor."""
    worst: float
    """The largest error of one cell, or an estimate of it."""
    is_sure: bool = True
    """False if the summaries hold too little to show a change beside huge cells."""


def summarize(array: Array, buckets: int, *, is_result: bool = False) -> Summary:
    """Summarize an array. A result decides verdicts, and gets what it takes to see all cells."""
    cells = np.ascontiguousarray(array).reshape(-1)
    if cells.dtype.kind == "c":
        cells = cells.view(cells.real.dtype)
    digest, is_float = hashlib.sha256(), cells.dtype.kind == "f"
    if not is_float:  # An int32 and an int64 with one value are equal.
        cells = cells.astype(np.int64, copy=False)
        digest.update(cells.data)
    cells = cells.astype(np.float64 if cells.dtype == np.float64 else np.float32, copy=False)
    if cells.size <= 2 * buckets:
        digest.update(cells.data)
        return Summary(digest.hexdigest()[:24], cells.copy())
    sketch = np.zeros(buckets)
    bits, described = np.uint32 if cells.itemsize == 4 else np.uint64, (_NO_OUTLIERS, 0.0)
    with np.errstate(all="ignore"):
        for start, chunk in _chunks(cells, buckets):
            digest.update(np.add.reduce(chunk.view(bits), dtype=np.uint32))
            _add_to_buckets(sketch, chunk, start)
        sample = cells.take(_sample_places(cells.size, buckets // 2))  # They are in the cache now.
        if not np.maximum.reduce(abs(sketch)) < _HUGE / 10:
            sketch, outliers = np.zeros(buckets), _Outliers()
            for start, chunk in _chunks(cells, buckets):
                _add_to_buckets(sketch, outliers.remove(chunk, start), start)
            described = outliers.described()
        digest.update(sample.data)
        digest.update(sketch.data)
        summary = Summary(digest.hexdigest()[:24], sample, sketch.astype(cells.dtype), *described)
        if is_result and is_float and buckets == ACTIVATION_BUCKETS:
            summary = summary._replace(exact=hashlib.sha256(cells.data).hexdigest()[:24])
        has_outliers = summary.outliers != _NO_OUTLIERS
        if is_float and (has_outliers or (is_result and _may_be_heavy(summary, cells.size))):
            typical = typical_size(cells) or 1.0
            if has_outliers or _is_heavy(summary, cells.size, typical):
                return summary._replace(compressed=_compressed_sketches(cells, buckets, typical))
    return summary


def distance(old: Summary, new: Summary, cells: int) -> Distance:
    """How far apart two tensors of one shape, with this many cells, are."""
    if old.is_clipped or new.is_clipped:
        old, new = _clipped(old), _clipped(new)
        if old.outliers != new.outliers:
            return Distance(math.inf, math.inf)
    if old.sample.shape != new.sample.shape or old.sketch.shape != new.sketch.shape:
        return Distance(math.inf, math.inf)
    error = relative_change(old.sample, new.sample)
    worst = float(cell_errors(old.sample, new.sample).max(initial=0))
    if old.is_clipped and (moved := abs(old.outlier_size - new.outlier_size)):
        error, worst = (max(each, moved / math.sqrt(cells)) for each in (error, worst))
    if not old.sketch.size or math.isinf(error):
        return Distance(error, worst)
    # Each estimate can miss what the other sees: a change in few cells, or a common shift.
    gaps, spread = new.sketch.astype(float) - old.sketch, math.sqrt(cells / old.sample.size)
    finite = np.isfinite(old.sample)
    change = norm(new.sample[finite].astype(float) - old.sample[finite]) * spread
    size = max(norm(old.sample) * spread, norm(old.sketch - old.sketch.mean(dtype=float)))
    if old.outliers == new.outliers:  # Otherwise the sketches leave out other cells.
        change = max(change, norm(gaps - gaps.mean()))
    error = _share(change, size or norm(new.sketch))
    rows = math.sqrt(cells / old.sketch.size)
    if shared := old.compressed.keys() & new.compressed.keys():
        gaps = new.compressed[max(shared)] - old.compressed[max(shared)]
        # The sample may hold none of the huge cells that moved.
        error = error or norm(gaps) / math.sqrt(cells)
        return Distance(error, max(worst, _worst_bucket(abs(gaps), rows, 1.0)))
    if old.outliers != new.outliers:
        return Distance(error if worst else math.inf, math.inf)
    bucket = size / math.sqrt(old.sketch.size)
    cell = np.maximum(abs(old.sample[finite]).max(initial=0), abs(old.sketch) - 4 * bucket)
    worst = max(worst, _worst_bucket(abs(gaps), max(bucket, abs(old.sketch.mean())), cell))
    return Distance(error, worst, is_sure=not (old.compressed and new.compressed))


def _worst_bucket(gaps: Array, bucket_size: float, cell_size: Array | float) -> float:
    """A gap that all buckets show is spread over their cells. One that stands out is one cell's."""
    excess = np.maximum(gaps - 10 * np.median(gaps), 0)
    alone = excess / np.where(np.asarray(cell_size) > 0, cell_size, bucket_size or 1.0)
    return max(_share(gaps.max(), bucket_size), float(alone.max()))


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.inf if part else 0.0


class _Outliers:
    def __init__(self) -> None:
        self._digest, self._size = hashlib.sha256(), 0.0

    def remove(self, chunk: Array, start: int) -> Array:
        is_plain = abs(chunk) < _HUGE
        odd = np.flatnonzero(~is_plain)
        self._digest.update((odd + start).astype("<i8").data)
        self._digest.update(np.nan_to_num(np.sign(chunk[odd])).astype(np.int8).data)
        sizes = np.log(abs(chunk[odd]), dtype=np.float64) * (1 + (odd + start) * _GOLDEN_RATIO % 1)
        self._size += float(sizes[np.isfinite(sizes)].sum())
        return np.where(is_plain, chunk, 0)

    def described(self) -> tuple[str, float]:
        return self._digest.hexdigest()[:12], self._size


def _clipped(summary: Summary) -> Summary:
    """What format 1 would have stored of the same tensor."""
    if summary.is_clipped:
        return summary
    outliers = _Outliers()
    sample = outliers.remove(summary.sample, 0)
    described = (summary.outliers, summary.outlier_size)
    described = described if summary.sketch.size else outliers.described()
    return Summary(summary.digest, sample, summary.sketch, *described, is_clipped=True)


def _chunks(cells: Array, buckets: int) -> list[tuple[int, Array]]:
    size = _CHUNK_CELLS // buckets * buckets
    return [(start, cells[start : start + size]) for start in range(0, cells.size, size)]


def _add_to_buckets(sketch: Array, chunk: Array, start: int) -> None:
    buckets = sketch.size
    (full, rest), first = divmod(chunk.size, buckets), start // buckets
    table = _weight_table(1 << max(first + full + 1, 1024).bit_length())
    weights = table[first : first + full + 1].astype(chunk.dtype, copy=False)
    grid = chunk[: full * buckets].reshape(full, buckets)
    # einsum needs no BLAS, whose threads would compete with the model's own.
    sketch += np.einsum("r,rk->k", weights[:full], grid)
    if rest:
        sketch[:rest] += weights[full] * chunk[-rest:]


def _may_be_heavy(summary: Summary, cells: int) -> bool:
    """A quick look at the sample. One that holds a single size may have missed the real cells."""
    sizes = np.sort(abs(summary.sample))
    smaller = sizes[(sizes > 0) & (sizes < 0.9 * sizes[-1])]
    return not smaller.size or _is_heavy(summary, cells, smaller[(smaller.size - 1) // 2])


def _is_heavy(summary: Summary, cells: int, typical: float) -> bool:
    rows = math.sqrt(cells / summary.sketch.size)
    return bool(max(abs(summary.sketch).max() / rows, abs(summary.sample).max()) > _HEAVY * typical)


def _compressed_sketches(cells: Array, buckets: int, typical: float) -> dict[int, Array]:
    exponent = min(math.frexp(typical)[1], 1000)
    sketches = {exponent - 1: np.zeros(buckets), exponent: np.zeros(buckets)}
    for start, chunk in _chunks(cells, buckets):
        wide = np.nan_to_num(chunk.astype(float), False, nan=1e300, posinf=1e305, neginf=-1e305)
        for power, sketch in sketches.items():
            # A float's bits are a logarithm that every processor computes alike.
            offset = np.float64(2.0**power)
            steps = (abs(wide) + offset).view(np.int64) - offset.view(np.int64)
            _add_to_buckets(sketch, np.copysign(steps / 2.0**52, wide), start)
    return sketches


@functools.lru_cache(maxsize=256)
def _sample_places(size: int, count: int) -> Array:
    return (np.arange(count) * _GOLDEN_RATIO % 1 * size).astype(np.int64)


@functools.lru_cache(maxsize=16)
def _weight_table(count: int) -> Array:
    """Numbers with a mean square of 1, none near 0. Every stored snapshot depends on them."""
    bits = np.frombuffer(hashlib.shake_128(b"rfpad snapshot").digest(4 * count), "<u4")
    sizes = (0.5 + (bits >> 8) / 2**24) / math.sqrt(13 / 12)
    return np.asarray(np.where(bits & 1, sizes, -sizes), np.float32)
