"""The one measure of how far a result moved, and the one rule for what counts as rounding.

`relative_change` is the figure that reports show. `is_rounding` decides, cell by cell. This module
imports NumPy, so `import behavior_versions` does not load it.
"""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

AMPLIFICATION = 30
"""How many times one layer may enlarge the rounding errors in its inputs."""

_EPSILON = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-23, "float64": 2**-52}
_COMPLEX = {"complex64": "float32", "complex128": "float64"}
_MOST_SORTED = 4096


def epsilon(dtype: str) -> float:
    """The gap between 1 and the next number of this type, or 0 if the type is exact."""
    if eight_bits := re.match(r"float8_e\dm(\d)", dtype):
        return 2.0 ** -int(eight_bits[1])
    return _EPSILON.get(_COMPLEX.get(dtype, dtype), 0.0)


def tolerance(dtype: str, inherited: float = 0.0) -> float:
    """The largest of the `cell_errors` that counts as rounding.

    It is 1e-9 in float64, 1e-4 in float32, two epsilons in coarser types, and 0 in exact ones.
    `inherited` is the rounding error that was measured in the inputs of this result. It raises the
    tolerance, but never past 1e-3 or four epsilons.
    """
    if not (step := epsilon(dtype)):
        return 0.0
    plain = max(1e-9 if step < 1e-10 else 1e-4, 2 * step)
    return max(plain, min(AMPLIFICATION * inherited, max(1e-3, 4 * step)))


def relative_change(old: ArrayLike, new: ArrayLike) -> float:
    """The Euclidean norm of the change, as a share of the norm of `old`.

    If `old` is all zeros, the share is of the norm of `new`. It is infinite if the shapes differ,
    or if a NaN or an infinity comes or goes.
    """
    before, after = _as_floats(old), _as_floats(new)
    if before.shape != after.shape:
        return math.inf
    change = norm(gaps := cell_gaps(before, after))
    if not np.isfinite(gaps).all():
        return math.inf
    return change / (norm(before) or norm(after)) if change else 0.0


def cell_errors(old: ArrayLike, new: ArrayLike, typical: float | None = None) -> NDArray[Any]:
    """How far each cell moved, as a share of its own size or the typical size, whichever is larger.

    The arrays have one shape. By default, `typical` is the `typical_size` of `old`.
    """
    before, after = _as_floats(old), _as_floats(new)
    gaps = cell_gaps(before, after)
    if not gaps.any():
        return gaps
    sizes = np.where(np.isfinite(before), abs(before), 0)
    with np.errstate(all="ignore"):
        scale = np.maximum(sizes, typical_size(before) if typical is None else typical)
        return np.where(gaps == 0, 0, gaps / scale)


def is_rounding(old: ArrayLike, new: ArrayLike, dtype: str) -> bool:
    """Whether two arrays are equal but for the rounding errors of a type, such as `"float32"`."""
    if np.shape(old) != np.shape(new):
        return False
    if not epsilon(dtype):
        return bool(np.array_equal(old, new))
    return bool(cell_errors(old, new).max(initial=0) <= tolerance(dtype))


def typical_size(values: ArrayLike) -> float:
    """The lower median of the distinct sizes of the cells that are finite and not zero.

    The cells that are about as large as the largest are left out, unless there are no others. So
    scores that are masked with -1e7 have the size of the real scores, however few those are.
    """
    sizes = abs(_as_floats(values)).reshape(-1)
    sizes = sizes[(sizes > 0) & (sizes < math.inf)]
    if not sizes.size:
        return 0.0
    smaller = sizes[sizes < 0.9 * sizes.max()]
    sizes = smaller if smaller.size else sizes
    distinct = np.unique(sizes[:: sizes.size // _MOST_SORTED | 1])
    return float(distinct[(distinct.size - 1) // 2])


def norm(values: ArrayLike) -> float:
    """The Euclidean norm of the finite cells, with no overflow or underflow on the way."""
    sizes = abs(_as_floats(values)).reshape(-1)
    sizes = sizes[sizes < math.inf].astype(float, copy=False)
    if not (largest := float(sizes.max(initial=0))):
        return 0.0
    return largest * math.sqrt(float(np.square(sizes / largest).sum()))


def _as_floats(values: ArrayLike) -> NDArray[Any]:
    array = np.asarray(values)
    return array if array.dtype.char in "fdFD" else array.astype(float)


def cell_gaps(old: ArrayLike, new: ArrayLike) -> NDArray[Any]:
    """The size of each cell's change. NaN may stay NaN, and an infinity may stay."""
    before, after = _as_floats(old), _as_floats(new)
    with np.errstate(all="ignore"):
        gaps = np.asarray(abs(after - before))
    if np.isfinite(gaps).all():
        return gaps
    stays = (before == after) | (np.isnan(before) & np.isnan(after))
    return np.where(stays, 0, np.where(np.isnan(gaps), math.inf, gaps))
