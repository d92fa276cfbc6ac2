"""The networks of `keras.applications`, with random weights, give each image its result alone."""

import keras
import numpy as np
import pytest

import rfpad.keras as rk
from tests.support.keras_models import sequence_mask

pytestmark = pytest.mark.survey

SIZES = [(96, 80), (77, 91)]
NETWORKS = """ConvNeXtTiny DenseNet121 EfficientNetB0 EfficientNetV2B0 InceptionV3 MobileNet
    MobileNetV2 MobileNetV3Large MobileNetV3Small ResNet50 VGG16 Xception""".split()  # noqa: SIM905


def calibrate(model, x):
    """Give the norms the statistics of these images, or the signal would fade in the depth."""
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
        if type(layer).__name__ == "LayerScale":
            layer.gamma.assign(np.ones(layer.gamma.shape))
    model(x, training=True)


@pytest.mark.parametrize("name", NETWORKS)
def test_an_image_gets_its_result_alone(name):
    keras.utils.set_random_seed(0)
    build = getattr(keras.applications, name)
    model = build(weights=None, include_top=False, pooling="avg", input_shape=(None, None, 3))
    x = np.random.default_rng(0).uniform(0, 255, (2, 96, 91, 3)).astype("float32")
    calibrate(model, np.concatenate([x, x[:, ::-1], x[:, :, ::-1]]))
    expected = np.concatenate([model(x[i : i + 1, :h, :w]) for i, (h, w) in enumerate(SIZES)])
    heights, widths = zip(*SIZES, strict=True)
    mask = sequence_mask(heights, 96)[:, :, None] & sequence_mask(widths, 91)[:, None]

    def error(y):
        return np.abs(y - expected).max() / np.abs(expected).max()

    assert error(model(x)) > 1e-2
    assert error(rk.convert(model)(x, mask=mask)) < 1e-3
