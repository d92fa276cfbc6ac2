import keras
import numpy as np
import pytest
import tensorflow as tf

import rfpad
import rfpad.keras as rk
from tests.support.keras_models import (
    HAS_ADAPTIVE_POOLS,
    LENGTHS,
    alone,
    assert_close,
    classifier,
    masked,
    padded,
    sequence_mask,
)

HOLE = np.array([[True, True, True], [True, False, True]])
FRONT = np.array([[True, True, True], [False, True, True]])


def front_end(x):
    x = rk.Conv1D(4, 4, strides=2, padding="same", behavior=5)(x)
    x = rk.GroupNormalization(2)(x)
    return rk.AveragePooling1D(3, 2, padding="same_upper", behavior=5)(x)


def attention(x):
    x = keras.layers.MultiHeadAttention(1, 2)(x, x)
    return rk.GlobalMaxPooling1D(behavior=5)(x)


@pytest.mark.parametrize("head", [lambda x: keras.layers.GRU(2)(x), attention])
def test_the_layer_behind_sees_each_sequence_as_it_is_alone(head):
    inputs = keras.Input((None, 2))
    model = keras.Model(inputs, head(front_end(keras.layers.Masking()(inputs))))
    x = padded()
    expected = alone(model, x)
    assert_close(model(x), expected)
    assert_close(model.predict(x, verbose=0), expected)
    assert_close(tf.function(model, jit_compile=True)(x), expected)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit_does_not_see_how_far_a_batch_is_padded(jit_compile):
    weights = []
    for size in (9, 12):
        model = classifier(rk, behavior=5)
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=jit_compile)
        model.fit(padded(size=12)[:, :size], np.ones((3, 1)), epochs=2, verbose=0)
        weights.append(model.get_weights()[0])
    assert_close(*weights)
    assert not np.allclose(weights[0], classifier(rk, behavior=5).get_weights()[0])


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("lengths", [[(5,), (2,)], [(5, 1), (2, 4)], [(3, 4, 1), (2, 3, 3)]])
def test_a_mask_covers_any_number_of_leading_axes(lengths, data_format):
    def arranged(x):
        return x if data_format == "channels_last" else np.moveaxis(x, -1, 1)

    def box(row, sizes):
        mask = np.zeros(sizes[: len(row)], bool)
        mask[tuple(map(slice, row))] = True
        return mask

    layer = rk.Conv3D(2, 3, 2, "same_upper", data_format, behavior=5)
    x = np.random.default_rng(0).normal(size=(2, 5, 4, 3, 1)).astype("float32")
    y = layer(masked(arranged(x), np.stack([box(row, (5, 4, 3)) for row in lengths])))
    for i, row in enumerate(lengths):
        halves = [(n + 1) // 2 for n in row]
        np.testing.assert_array_equal(y._keras_mask[i], box(halves, (3, 2, 2)))
        values = np.array(y) if data_format == "channels_last" else np.moveaxis(y, 1, -1)
        real = values[(slice(i, i + 1), *map(slice, halves))]
        assert_close(arranged(real), layer(arranged(x[(slice(i, i + 1), *map(slice, row))])))


@pytest.mark.parametrize(
    "mask", [HOLE, FRONT, [[[1, 1], [1, 1], [0, 0]], [[1, 1], [1, 0], [0, 0]]]]
)
def test_a_mask_that_is_no_box_is_an_error_in_eager_code_and_in_graphs(mask):
    layer = rk.MaxPooling2D(1, name="pool", behavior=5)
    x, mask = tf.ones((2, 3, 2, 1)), tf.cast(mask, tf.bool)
    with pytest.raises(ValueError, match=r'"pool" got a mask with holes.*at fault: \[1\]'):
        layer(x, mask=mask)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"pool.* got a mask with holes"):
        tf.function(lambda x, mask: layer(x, mask=mask))(x, mask)


def test_under_xla_which_cannot_raise_a_sequence_with_holes_gives_nan():
    layer = rk.Conv1D(1, 1, activation="relu", behavior=5)
    y = tf.function(lambda x, m: layer(x, mask=m), jit_compile=True)(tf.ones((2, 3, 1)), HOLE)
    assert np.isfinite(y[0]).all()
    assert np.isnan(y[1]).all()


@pytest.mark.parametrize("is_whole_model", [False, True])
def test_xla_refuses_integer_outputs_which_it_could_not_mark(is_whole_model):
    run, x = rk.MaxPooling1D(1, behavior=5), tf.ones((2, 3, 1), tf.int32)
    if is_whole_model:
        inputs, x = keras.Input((None, 1)), tf.ones((2, 3, 1))
        run = rk.convert(keras.Model(inputs, keras.ops.cast(run(inputs), "int32")))
    with pytest.raises(ValueError, match=r"int32 depends on a mask.*jit_compile=False"):
        tf.function(lambda x, m: run(x, mask=m), jit_compile=True)(x, HOLE)
    without_xla = tf.function(lambda x, m: run(x, mask=m))
    np.testing.assert_array_equal(without_xla(x, tf.ones((2, 3), tf.bool)), run(x))
    with pytest.raises(tf.errors.InvalidArgumentError, match="holes"):
        without_xla(x, HOLE)


def test_a_layer_without_a_version_refuses_a_mask_until_one_is_stored(tmp_path):
    model = keras.Sequential([keras.Input((None, 1)), keras.layers.Masking(), rk.Conv1D(1, 2)])
    x = np.float32([[[1], [0]]])
    for run in (model, model.predict_on_batch):
        with pytest.raises(rfpad.ConfigError, match="given a mask, but no behavior version is set"):
            run(x)
    assert keras.models.clone_model(model)(x).shape == (1, 1, 1)
    model.save_weights(tmp_path / "a.weights.h5")
    model.load_weights(tmp_path / "a.weights.h5")
    assert model(x).shape == (1, 1, 1)


def test_a_mask_of_another_shape_is_an_error():
    layer = rk.MaxPooling1D(data_format="channels_first", behavior=5)
    with pytest.raises(ValueError, match=r"mask of shape \(3, 10\).*channels first"):
        layer(keras.layers.Masking()(padded()))
    specs = [tf.TensorSpec([None, 1, None]), tf.TensorSpec([None, None], tf.bool)]
    traced = tf.function(lambda x, mask: layer(x, mask=mask), input_signature=specs)
    with pytest.raises(tf.errors.InvalidArgumentError, match="mask of shape"):
        traced(tf.ones((1, 1, 4)), tf.ones((1, 3), tf.bool))


def test_a_symbolic_mask_can_be_an_output_of_a_saved_model(tmp_path):
    inputs = keras.Input((None, 2))
    y = rk.Conv1D(1, 3, strides=2, behavior=5)(keras.layers.Masking()(inputs))
    keras.Model(inputs, y._keras_mask).save(tmp_path / "mask.keras")
    mask = keras.saving.load_model(tmp_path / "mask.keras")(padded())
    np.testing.assert_array_equal(mask, sequence_mask([4, 1, 3], 4))


def test_a_subclass_that_leaves_the_mask_out_of_its_call_still_gets_it():
    class Doubled(rk.MaxPooling1D):
        def call(self, inputs):
            return 2 * super().call(inputs)

    y = Doubled(2, padding="same", behavior=5)(masked([[[1.0], [9.0]]], [[True, False]]))
    assert_close(y, [[[2.0]]])


def test_a_subclass_alters_its_kernel_through_the_hook_that_keras_has_for_it():
    class Negated(rk.Conv1D):
        def convolution_op(self, inputs, kernel):
            return super().convolution_op(inputs, -kernel)

    ones = {"kernel_initializer": "ones", "bias_initializer": "ones"}
    layer = Negated(1, 3, padding="same", behavior=5, **ones)
    y = layer(tf.constant([[[1.0], [2.0], [9.0]]]), mask=tf.constant([[True, True, False]]))
    assert_close(y[0, :, 0], [-2, -2, 0])


def test_one_trace_and_one_saved_model_serve_every_batch_size_and_length(tmp_path):
    inputs = keras.Input((None, 2))
    x = rk.Conv1DTranspose(2, 3, 2, "same", behavior=5)(front_end(keras.layers.Masking()(inputs)))
    x = rk.BatchNormalization()(rk.SeparableConv1D(2, 3, padding="causal", behavior=5)(x))
    pool = (
        rk.AdaptiveAveragePooling1D(2) if HAS_ADAPTIVE_POOLS else rk.GlobalMaxPooling1D(behavior=5)
    )
    model = keras.Model(inputs, pool(x))
    traced = tf.function(model, input_signature=[tf.TensorSpec([None, None, 2])])
    model.export(tmp_path / "model", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "model")
    for lengths, size in [(LENGTHS, 10), ([13, 1], 13)]:
        x = padded(lengths, size)
        expected = alone(model, x, lengths)
        assert_close(traced(x), expected)
        assert_close(loaded.serve(x), expected)
    with pytest.raises(tf.errors.InvalidArgumentError, match="padding in front"):
        loaded.serve(padded()[:, ::-1])
