"""NumPy always runs eagerly, in the dtype that it is given."""

from rfpad_numpy.arrays import Array


def is_tracing() -> bool:
    return False


def is_compiling() -> bool:
    return False


def graph_escape() -> None:
    return None


def checked_lengths(lengths: Array, size: int, message: str) -> Array:
    return lengths


def guarded(y: Array, lengths: object, sizes: object, message: str) -> Array:
    return y


def autocasts(x: Array) -> bool:
    return False


def is_checked_on_device(lengths: Array) -> bool:
    return False


def host_ops(x: Array) -> None:
    return None  # the reference always masks the padded batch


def signature(x: Array, weight: Array | None, bias: Array | None, lengths: Array) -> None:
    return None


def conv_dtype(x: Array) -> str:
    return str(x.dtype.name)
