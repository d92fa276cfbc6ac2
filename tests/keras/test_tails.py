"""In a graph, a converted model masks only where that matters. No result may show it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import rfpad.keras as rk
from tests.support.keras_models import LENGTHS, assert_close, padded, sequence_mask

BIASED = {"bias_initializer": "ones"}
BLOCKS = {
    "same": lambda x: layers.Conv1D(2, 3, padding="same", **BIASED)(x),
    "valid": lambda x: layers.Conv1D(2, 2, activation="sigmoid", **BIASED)(x),
    "causal": lambda x: layers.Conv1D(2, 3, padding="causal", **BIASED)(x),
    "strided": lambda x: layers.SeparableConv1D(2, 4, 2, "same", **BIASED)(x),
    "transposed": lambda x: layers.Conv1DTranspose(2, 3, 2, **BIASED)(x),
    "max": lambda x: layers.MaxPooling1D(3, 1, "same")(x),
    "valid max": lambda x: layers.MaxPooling1D(2, 1)(x),
    "mean": lambda x: layers.AveragePooling1D(2, 1)(x),
    "norm": lambda x: layers.BatchNormalization(beta_initializer="ones")(x),
    "group norm": lambda x: layers.GroupNormalization(1, beta_initializer="ones")(x),
    "pad": lambda x: layers.ZeroPadding1D(1)(x),
    "sigmoid": lambda x: layers.Activation("sigmoid")(x),
    "residual": lambda x: x + layers.Conv1D(2, 1, **BIASED)(x),
    "dense": lambda x: layers.Dense(2, **BIASED)(x),
    "shared": lambda x: (conv := layers.Conv1D(2, 1, **BIASED))(conv(x)),
}


def chain(names, exposed):
    keras.utils.set_random_seed(0)
    found = [keras.Input((None, 2))]
    for name in names:
        found.append(BLOCKS[name](found[-1]))
    return rk.convert(keras.Model(found[0], [found[-1], found[exposed]]))


@settings(max_examples=25)
@given(
    names=st.lists(st.sampled_from(list(BLOCKS)), min_size=3, max_size=4),
    exposed=st.integers(1, 3),
    training=st.booleans(),
)
def test_a_graph_gives_the_outputs_tails_and_gradients_of_eager_code(names, exposed, training):
    model = chain(names, exposed)

    def run(x, mask):
        with tf.GradientTape() as tape:
            outputs = model(x, mask=mask, training=training)
            real = tf.boolean_mask(outputs[0], outputs[0]._keras_mask)
            loss = tf.reduce_sum(tf.sin(real))
        found = tape.gradient(loss, model.trainable_weights, unconnected_gradients="zero")
        return [*outputs, *found]

    x, mask = tf.constant(padded(fill=np.nan)), tf.constant(sequence_mask(LENGTHS, 10))
    specs = [tf.TensorSpec([None, None, 2]), tf.TensorSpec([None, None], tf.bool)]
    traced = tf.function(run, input_signature=specs, autograph=False)
    for found, expected in zip(traced(x, mask), run(x, mask), strict=True):
        assert np.isfinite(found).tolist() == np.isfinite(expected).tolist()
        assert_close(np.nan_to_num(found), np.nan_to_num(expected), 1e-4)


def test_a_block_of_conv_norm_and_activation_masks_once():
    model = chain(["same", "norm", "sigmoid"] * 3, -1)
    specs = tf.TensorSpec([2, 5, 2]), tf.TensorSpec([2, 5], tf.bool)
    graph = tf.function(lambda x, mask: model(x, mask=mask)).get_concrete_function(*specs).graph
    selects = [op for op in graph.get_operations() if op.type == "SelectV2"]
    # One for the input of each conv, and one for the last norm, whose output is the model's.
    assert sum(op.outputs[0].shape == [2, 5, 2] for op in selects) == 4


@pytest.mark.parametrize("head", [layers.ReLU, layers.GlobalMaxPooling1D])
def test_under_xla_a_sequence_with_holes_gives_nan_at_the_output(head):
    model = rk.convert(keras.Sequential([layers.Masking(), layers.Conv1D(1, 1), head()]))
    x = np.float32([[[1], [2], [3]], [[1], [0], [3]]])
    y = tf.function(model, jit_compile=True)(x)
    assert np.isfinite(y[0]).all()
    assert np.isnan(y[1]).all()
