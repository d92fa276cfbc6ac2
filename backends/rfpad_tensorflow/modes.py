"""How TensorFlow is running the current code."""

from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record


def is_tracing() -> bool:
    return not tf.executing_eagerly()


def is_compiling() -> bool:
    return False  # tracing runs the Python code as it is


def graph_escape() -> None:
    return None


def is_recomputing() -> bool:
    return False  # TensorFlow gives no sign of it


def may_differentiate() -> bool:
    """False in eager code with no tape or accumulator open."""
    return is_tracing() or bool(record.could_possibly_record())


def is_on_host(x: Any) -> bool:
    return ":CPU:" in x.device


def is_checked_on_device(lengths: Any) -> bool:
    return False  # a GPU's gather returns 0 for an index that is out of range


def autocasts(x: Any) -> bool:
    return False


def is_certain(condition: Any) -> bool:
    """Whether a condition on sizes is known to hold before the graph runs."""
    return condition is True


def conv_dtype(x: Any) -> str:
    return str(x.dtype.name)
