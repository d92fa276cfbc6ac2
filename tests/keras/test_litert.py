"""A converted model converts to LiteRT with built-in ops only, as the stock model does."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import rfpad.keras as rk
from tests.support.keras_models import LENGTHS, alone, assert_close, classifier, padded

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")


def to_litert(model, **options):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    vars(converter).update(options)
    interpreter = tf.lite.Interpreter(model_content=converter.convert())

    def run(x):
        index = interpreter.get_input_details()[0]["index"]
        interpreter.resize_tensor_input(index, x.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(index, x)
        interpreter.invoke()
        return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])

    return run


def sequences():
    return [
        layers.Conv1D(4, 3, 2, "same"),
        layers.BatchNormalization(),
        layers.MaxPooling1D(3, 1, "same"),
        layers.SeparableConv1D(4, 3, padding="same", dilation_rate=2),
        layers.Conv1DTranspose(4, 3, 2, "same"),
        layers.AveragePooling1D(3, 2, "same"),
        layers.ZeroPadding1D(1),
        layers.GroupNormalization(2),
        layers.GlobalMaxPooling1D(),
    ]


def images():
    return [
        layers.Conv2D(4, 3, 2, "same"),
        layers.DepthwiseConv2D(3, padding="same"),
        layers.Conv2DTranspose(2, 2, 2),
        layers.MaxPooling2D(2, padding="same"),
        layers.AveragePooling2D(2, 1, "same"),
        layers.GlobalAveragePooling2D(),
    ]


@pytest.mark.parametrize("stack", [sequences, images])
def test_a_masked_model_gives_each_sequence_its_result_alone(stack):
    shape = (None, 2) if stack is sequences else (None, None, 1)
    model = keras.Sequential([keras.Input(shape), layers.Masking(), *stack()])
    batches = [(LENGTHS, 10), ([13, 2], 13)]
    inputs = [
        padded(n, size)[..., None] if stack is images else padded(n, size) for n, size in batches
    ]
    expected = [alone(model, x, n) for x, (n, _) in zip(inputs, batches, strict=True)]
    run = to_litert(rk.convert(model))
    for x, y in zip(inputs, expected, strict=True):
        assert_close(run(x), y, 1e-4)


def test_a_model_of_a_fixed_size_without_a_mask_gives_the_stock_results():
    model, x = keras.Sequential([keras.Input((10, 2)), *sequences()]), padded([10, 10])
    expected = model(x)
    assert_close(to_litert(rk.convert(model))(x), expected, 1e-4)


def test_a_layer_that_runs_on_each_sequence_alone_converts():
    inputs, x = keras.Input((None, 2)), padded()
    model = keras.Model(inputs, keras.ops.mean(layers.Conv1D(2, 2)(layers.Masking()(inputs)), 1))
    expected = alone(model, x)
    assert_close(to_litert(rk.convert(model))(x), expected)


def test_a_sequence_with_holes_gives_nan_since_litert_cannot_raise():
    x = padded()
    x[1, 1] = 0
    y = to_litert(rk.convert(classifier(layers)))(x)
    assert np.isnan(y[:, 0]).tolist() == [False, True, False]
