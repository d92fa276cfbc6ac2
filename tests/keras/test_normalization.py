import keras
import numpy as np
import pytest
import tensorflow as tf

import rfpad.keras as rk
from tests.support.keras_models import (
    HAS_ADAPTIVE_POOLS,
    LENGTHS,
    assert_close,
    given_if_known,
    masked,
    needs_adaptive_pools,
    padded,
    sequence_mask,
)

MASK = sequence_mask(LENGTHS, 10)


def gamma_gradient(layer, x):
    with tf.GradientTape() as tape:
        y = tf.boolean_mask(layer(masked(x, MASK), training=True), MASK) ** 3
    return tape.gradient(y, layer.gamma)


def test_nan_past_the_length_reaches_the_gradient_of_the_stock_batch_norm_but_not_ours():
    assert np.isnan(gamma_gradient(keras.layers.BatchNormalization(), padded(fill=np.nan))).all()
    expected = gamma_gradient(keras.layers.BatchNormalization(), padded())
    assert_close(gamma_gradient(rk.BatchNormalization(), padded(fill=np.nan)), expected, 1e-4)


def test_the_stock_group_norm_ignores_its_mask():
    layer, x = keras.layers.GroupNormalization(1), padded()
    assert_close(layer(masked(x, MASK)), layer(x))


@pytest.mark.parametrize("renorm", [False, True])
@pytest.mark.parametrize("axis", [-1, 1])
def test_batch_norm_is_the_stock_layer_on_the_real_cells_laid_end_to_end(axis, renorm):
    x = padded(channels=6, fill=np.nan).reshape(3, 10, 3, 2)
    options = given_if_known(keras.layers.BatchNormalization, momentum=0.5, renorm=renorm)
    stock, ours = keras.layers.BatchNormalization(**options), rk.BatchNormalization(axis, **options)
    for training in (True, False):
        y = ours(masked(np.moveaxis(x, -1, axis), MASK), training=training)
        np.testing.assert_array_equal(y._keras_mask, MASK)
        y = np.moveaxis(y, axis, -1)
        assert_close(y[MASK], stock(x[MASK], training=training))
        assert not y[~MASK].any()
        assert_close(ours.get_weights(), stock.get_weights())


@pytest.mark.parametrize("groups", [1, 2, -1])
@pytest.mark.parametrize("axis", [-1, 1])
def test_group_norm_is_the_stock_layer_on_each_sequence_alone(axis, groups):
    x = padded(channels=12, fill=np.nan).reshape(3, 10, 3, 4)
    stock, ours = keras.layers.GroupNormalization(groups, axis), rk.GroupNormalization(groups, axis)
    for layer in (stock, ours):
        layer.build(np.moveaxis(x, -1, axis).shape)
        layer.set_weights([np.arange(1.0, 5), np.arange(4.0)])
    y = np.moveaxis(ours(masked(np.moveaxis(x, -1, axis), MASK)), axis, -1)
    for i, n in enumerate(LENGTHS):
        expected = stock(np.moveaxis(x[i : i + 1, :n], -1, axis))
        assert_close(y[i : i + 1, :n], np.moveaxis(expected, axis, -1))
    assert not y[~MASK].any()


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("kind", ["AdaptiveAveragePooling", "AdaptiveMaxPooling"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@needs_adaptive_pools
def test_an_adaptive_pool_is_the_stock_layer_on_each_sequence_alone(rank, kind, data_format):
    size, axis = (3, 2, 2)[:rank], -1 if data_format == "channels_last" else 1
    stock = getattr(keras.layers, f"{kind}{rank}D")(size, "channels_last")
    ours = getattr(rk, f"{kind}{rank}D")(size, data_format)
    rest = (3, 4)[: rank - 1]
    x = padded(channels=24, fill=np.nan).reshape(3, 10, *rest, -1)
    y = np.moveaxis(ours(masked(np.moveaxis(x, -1, axis), MASK)), axis, -1)
    assert_close(y, np.concatenate([stock(x[i : i + 1, :n]) for i, n in enumerate(LENGTHS)]))
    dense = np.moveaxis(ours(np.moveaxis(x[:, :4], -1, axis)), axis, -1)
    assert_close(dense, stock(x[:, :4]))


@needs_adaptive_pools
def test_an_adaptive_pool_repeats_the_cells_of_a_sequence_shorter_than_its_output():
    y = rk.AdaptiveAveragePooling1D(3)(masked([[[2.0], [4.0], [9.0]]], [[True, True, False]]))
    assert_close(y[0, :, 0], [2, 3, 4])


@pytest.mark.skipif(HAS_ADAPTIVE_POOLS, reason="this Keras has them")
def test_an_adaptive_pool_says_that_it_needs_a_newer_keras():
    with pytest.raises(ImportError, match="Upgrade Keras"):
        rk.AdaptiveMaxPooling1D(2)
