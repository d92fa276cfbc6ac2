"""Every private part of TensorFlow that this backend uses.

`tests/keras/test_private.py` has a test that fails when a release withdraws it.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops import control_flow_util
from tensorflow.python.util import tf_decorator


def is_recording_gradients() -> bool:
    """Return whether a gradient tape or a forward accumulator is open."""
    return bool(record.could_possibly_record())


def compiles_with_xla() -> bool:
    """Return whether the graph that is being built is for XLA."""
    if tf.executing_eagerly():
        return False
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def with_signature_of(function: Callable[..., Any], wrapper: Callable[..., Any]) -> Any:
    """Return the wrapper, made so that TensorFlow finds the function's arguments on it."""
    return tf_decorator.make_decorator(function, wrapper)
