"""How large a difference rounding explains."""

import re

_EPSILON = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-23, "float64": 2**-52}
_COMPLEX = {"complex64": "float32", "complex128": "float64"}


def epsilon(dtype: str) -> float:
    """The gap between 1 and the next number of this type, or 0 if the type is exact."""
    if eight_bits := re.match(r"float8_e\dm(\d)", dtype):
        return 2.0 ** -int(eight_bits[1])
    return _EPSILON.get(_COMPLEX.get(dtype, dtype), 0.0)


def rounding(eps: float) -> float:
    """The relative error that rounding explains anywhere in a model with this machine epsilon."""
    return max(1e-9, 1e-4 if eps > 1e-10 else 0.0, 8 * eps)


def rounding_of_one_step(eps: float) -> float:
    """The relative error that rounding explains in one layer whose inputs are equal."""
    return max(1e-9, 1e-5 if eps > 1e-10 else 0.0, eps) if eps else 0.0
