"""Padded batches and small models for the Keras tests."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

LENGTHS = [9, 4, 7]

HAS_ADAPTIVE_POOLS = hasattr(keras.layers, "AdaptiveMaxPooling1D")
needs_adaptive_pools = pytest.mark.skipif(not HAS_ADAPTIVE_POOLS, reason="this Keras has none")


def given_if_known(function, **arguments):
    """Return the arguments that this Keras knows. Skip the test if it needs another one."""
    known = inspect.signature(function).parameters
    if unknown := [name for name, value in arguments.items() if value and name not in known]:
        pytest.skip(f"Keras {keras.__version__} has no {unknown[0]}")
    return {name: value for name, value in arguments.items() if name in known}


def padded(lengths=LENGTHS, size=10, channels=2, fill=0.0, seed=0):
    """`[batch, size, channels]`, with `fill` past each length."""
    x = np.random.default_rng(seed).normal(size=(len(lengths), size, channels))
    return np.where(sequence_mask(lengths, size)[..., None], x, fill).astype("float32")


def sequence_mask(lengths, size):
    return np.arange(size) < np.array(lengths)[:, None]


def masked(x, mask):
    x = tf.constant(x)
    x._keras_mask = tf.constant(mask)
    return x


def alone(model, x, lengths=LENGTHS):
    """Each sequence's result without a batch, stacked."""
    return np.concatenate([model(x[i : i + 1, :n]) for i, n in enumerate(lengths)])


def classifier(layers, **options):
    """A masked model of `layers`, which is `keras.layers` or `rfpad.keras`."""
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((None, 2)),
            keras.layers.Masking(),
            layers.Conv1D(3, 3, strides=2, padding="same", name="conv", **options),
            layers.MaxPooling1D(3, 2, padding="same", name="pool", **options),
            layers.GlobalAveragePooling1D(name="mean", **options),
            keras.layers.Dense(1, name="head"),
        ]
    )


def assert_close(actual, expected, tolerance=1e-5):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)
