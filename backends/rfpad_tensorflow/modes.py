"""How TensorFlow is running the current code."""

import functools
from typing import Any

import tensorflow as tf

from rfpad_tensorflow.internals import is_recording_gradients


def is_tracing() -> bool:
    return not tf.executing_eagerly()


def is_compiling() -> bool:
    return False  # tracing runs the Python code as it is


def graph_escape() -> None:
    return None


def may_differentiate() -> bool:
    """Return whether a gradient may be asked for, which in a graph is always."""
    return is_tracing() or is_recording_gradients()


def is_on_host(x: Any) -> bool:
    return ":CPU:" in x.device


@functools.cache
def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def is_checked_on_device(lengths: Any) -> bool:
    return False  # a GPU's gather returns 0 for an index that is out of range


def autocasts(x: Any) -> bool:
    return False


def is_certain(condition: Any) -> bool:
    """Whether a condition on sizes is known to hold before the graph runs."""
    return condition is True


def conv_dtype(x: Any) -> str:
    return str(x.dtype.name)
