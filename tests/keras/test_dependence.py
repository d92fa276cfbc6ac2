import random
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import rfpad
import rfpad.keras as rk
from tests.support.keras_models import LENGTHS, assert_close, classifier, padded


class Centred(layers.Layer):
    def call(self, x):
        return x - tf.reduce_mean(x, axis=1, keepdims=True)


class Counting(layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.calls.assign_add(1.0)
        return x + 0 * keras.random.normal((1,)) * random.random() * np.random.rand()


def sequential(*stack, shape=(None, 2)):
    return keras.Sequential([keras.Input(shape), *stack])


def test_it_names_the_first_stock_layer_that_differs_and_nothing_after_conversion():
    model = classifier(layers)
    report = rk.batch_dependence(model, padded(), LENGTHS)
    assert (report.module, report.cause) == ("conv", "padding")
    assert report.error > 0.01
    assert "rfpad.keras.convert(model)" in str(report)
    assert rk.batch_dependence(model, padded(), LENGTHS, tolerance=np.inf).module is None
    report = rk.batch_dependence(rk.convert(model), padded(), LENGTHS)
    assert (report.module, report.skipped) == (None, ())


@pytest.mark.parametrize(
    ("stack", "module", "cause", "words"),
    [
        (lambda: [layers.GroupNormalization(1, name="n")], "block/n", "normalization", "convert"),
        (lambda: [Centred(name="c")], "block/c", "other", "rfpad.keras.convert(model)"),
        (
            lambda: [rk.Conv1D(1, 3, 2, "same", name="c", behavior=4)],
            "block/c",
            "padding",
            "under behavior rfpad:4",
        ),
        (
            lambda: [layers.Reshape((-1, 2), name="r"), layers.GRU(1, name="g")],
            "block/g",
            "other",
            "The last layer to get one is block/r",
        ),
    ],
)
def test_the_report_has_the_path_the_cause_and_a_fix_that_works(stack, module, cause, words):
    model = sequential(layers.Dense(2), keras.Sequential(stack(), name="block"))
    report = rk.batch_dependence(model, padded(), LENGTHS)
    assert (report.module, report.cause) == (module, cause)
    assert words in str(report)
    eval(re.search(r"rfpad\S+\(.*?\)", report.fix)[0], {"rfpad": rfpad, "model": model})
    report = rk.batch_dependence(model, padded(), LENGTHS)
    assert (report.module, report.skipped) == (None, ())


def test_a_bare_layer_is_reported_under_its_name():
    assert rk.batch_dependence(Centred(name="c"), padded(), LENGTHS).module == "c"


def test_attention_is_found_when_the_batch_is_as_large_as_the_time_axis():
    def attend(x):
        return tf.nn.softmax(x @ tf.transpose(x, (0, 2, 1))) @ x

    model = sequential(layers.Lambda(attend, name="attention"), shape=(None, 1))
    x = np.array([[[1], [1]], [[1], [0]]], "float32")
    report = rk.batch_dependence(model, x, [2, 1])
    assert (report.module, report.error) == ("attention", pytest.approx(1 / (1 + np.e)))


def test_padding_in_front_is_found_and_its_fix_works():
    model = sequential(layers.Dense(2, bias_initializer="ones"), layers.Conv1D(1, 2, 1, "causal"))
    x, real = padded(fill=0.0), np.arange(10) < np.array(LENGTHS)[:, None]
    with pytest.raises(ValueError, match='side="left"'):
        rk.batch_dependence(model, x[:, ::-1], LENGTHS)
    for n, side in [(LENGTHS, "left"), (real[:, ::-1], None)]:
        report = rk.batch_dependence(model, x[:, ::-1], n, side=side)
        assert report.module == model.layers[1].name
    assert report.fix.startswith("Pad each sequence at its end")
    assert rk.batch_dependence(model, x, real).module is None


def test_noise_is_not_blamed_on_the_padding():
    noise = layers.Lambda(lambda x: x + keras.random.normal(tf.shape(x)), lambda s: s, name="noise")
    report = rk.batch_dependence(sequential(noise), padded(), LENGTHS)
    assert (report.module, "random" in report.reason) == ("noise", True)


def test_recurrent_layers_that_get_the_mask_do_not_differ():
    model = sequential(layers.Dense(2), layers.Bidirectional(layers.GRU(2, return_sequences=True)))
    report = rk.batch_dependence(model, padded(fill=5.0), LENGTHS)
    assert (report.module, report.skipped, len(report.layers)) == (None, (), 3)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_images_of_uneven_sizes_run_alone_in_a_model_of_one_input_size(data_format):
    x = np.random.default_rng(0).normal(size=(2, 6, 6, 6)).astype("float32")
    conv = rk.Conv2D(2, 3, padding="same", data_format=data_format, name="conv", behavior=1)
    inputs = keras.Input((6, 6, 6))
    model = keras.Model(inputs, conv(inputs))
    assert rk.batch_dependence(model, x, [[6, 3], [4, 6]]).module == "conv"
    assert rk.batch_dependence(rk.convert(model), x, [[6, 3], [4, 6]]).module is None
    with pytest.raises(ValueError, match="incompatible"):
        model(x[:, :5, :5])


def test_tokens_and_further_inputs_are_cut_to_each_length():
    tokens, speaker = keras.Input((None,), dtype="int32"), keras.Input((1, 2))
    x = layers.Embedding(9, 2)(tokens) + speaker
    model = keras.Model([tokens, speaker], layers.GlobalMaxPooling1D(name="max")(x))
    model.layers[1].set_weights([np.arange(18.0).reshape(9, 2)])
    inputs = [np.array([[1, 2, 3], [1, 8, 8]]), np.ones((2, 1, 2))]
    assert rk.batch_dependence(model, inputs, [3, 1]).module == "max"


def test_the_model_and_the_random_state_stay_as_they_were():
    def run(disturb):
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(0)
        model = sequential(Counting(), layers.BatchNormalization(), layers.Dropout(0.5))
        disturb(model)
        assert all("call" not in vars(layer) for layer in model.layers)
        draws = [random.random(), np.random.rand(), float(keras.random.normal(()))]
        return np.hstack([*draws, *model.get_weights(), np.ravel(model(padded(), training=True))])

    disturbed = run(lambda model: rk.batch_dependence(model, padded(), LENGTHS))
    assert_close(disturbed, run(lambda model: None))
    assert not tf.config.functions_run_eagerly()


def test_a_mask_of_integers_is_read_as_in_torch():
    model, real = classifier(layers), np.arange(10) < np.array(LENGTHS)[:, None]
    by_mask, by_lengths = (rk.batch_dependence(model, padded(), n) for n in (real * 1, LENGTHS))
    assert (by_mask.module, by_mask.error) == (by_lengths.module, by_lengths.error)


def test_lengths_that_do_not_fit_the_batch_are_an_error():
    with pytest.raises(ValueError, match=r"n reaches \[11\]"):
        rk.batch_dependence(classifier(layers), padded(), [11, 1, 1])


WINDOWED = [
    lambda k, s: layers.Conv1D(2, k, s, "same"),
    lambda k, s: layers.Conv1D(2, k, s, "causal"),
    lambda k, s: layers.Conv1DTranspose(2, k, s),
    lambda k, s: layers.SeparableConv1D(2, k, s, "same"),
    lambda k, s: layers.MaxPooling1D(k, s, "same"),
    lambda k, s: layers.AveragePooling1D(k, s, "same"),
    lambda k, s: layers.GroupNormalization(1),
    lambda k, s: layers.BatchNormalization(),
]


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.sampled_from(WINDOWED), st.integers(1, 4), st.integers(1, 3)),
        min_size=1,
        max_size=4,
    ),
    st.lists(st.integers(1, 10), min_size=2, max_size=3),
)
def test_no_converted_stack_depends_on_its_batch(stack, lengths):
    keras.utils.set_random_seed(0)
    model = rk.convert(sequential(*(make(k, s) for make, k, s in stack)))
    report = rk.batch_dependence(model, padded(lengths, fill=np.nan), lengths)
    assert (report.module, report.skipped, len(report.layers)) == (None, (), len(stack) + 1)
