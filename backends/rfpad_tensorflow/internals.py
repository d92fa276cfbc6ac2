"""Every private part of TensorFlow that this backend uses.

`tests/keras/test_private.py` has a test that fails when a release withdraws it.
"""

from tensorflow.python.eager import record


def is_recording_gradients() -> bool:
    """Return whether a gradient tape or a forward accumulator is open."""
    return bool(record.could_possibly_record())
