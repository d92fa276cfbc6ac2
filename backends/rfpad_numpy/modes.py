"""NumPy always runs eagerly, in the dtype that it is given."""

from rfpad_numpy.arrays import Array


def is_tracing() -> bool:
    return False


def is_compiling() -> bool:
    return False


def is_recomputing() -> bool:
    return False


def autocasts(x: Array) -> bool:
    return False


def cutter(x: Array) -> None:
    return None  # the reference has one way


def conv_dtype(x: Array) -> str:
    return str(x.dtype.name)
