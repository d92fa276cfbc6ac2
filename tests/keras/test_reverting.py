import copy
import zipfile

import keras
import numpy as np
import pytest
from keras import layers

import rfpad
import rfpad.keras as rk
from tests.support.keras_models import assert_close, padded

X = padded([10, 10]) - 1


@keras.saving.register_keras_serializable("tests")
class Wide(layers.Conv1D):
    def __init__(self, name=None):
        super().__init__(2, 5, padding="same", name=name)

    def get_config(self):
        return {"name": self.name}


def stack():
    return [
        layers.Conv1D(2, 4, 2, "same"),
        layers.BatchNormalization(),
        layers.Conv1D(2, 2, padding="causal", dilation_rate=2),
        layers.Conv1DTranspose(2, 3, 2, "same"),
        layers.ZeroPadding1D(1),
        layers.MaxPooling1D(3, 2, "same"),
        layers.AveragePooling1D(3, 1, "same"),
        Wide(),
        layers.GlobalAveragePooling1D(),
    ]


def sequential(stack):
    return keras.Sequential([keras.Input((None, 2)), *stack])


def functional(stack):
    x = inputs = keras.Input((None, 2))
    for layer in stack:
        x = layer(x)
    return keras.Model(inputs, x)


def assert_saves_without_rfpad(model, folder, expected):
    assert_close(model(X), expected)
    assert_close(model.predict(X, verbose=0), expected)
    model.save(folder / "model.keras")
    with zipfile.ZipFile(folder / "model.keras") as archive:
        assert not any(b"rfpad" in archive.read(name) for name in archive.namelist())
    assert_close(keras.saving.load_model(folder / "model.keras")(X), expected)


@pytest.mark.parametrize("behavior", [1, 5])
@pytest.mark.parametrize("build", [sequential, functional])
def test_a_converted_model_becomes_the_stock_model_again(build, behavior, tmp_path):
    model = build(stack())
    config, expected = model.get_config(), model(X)
    rk.convert(model, behavior).predict(X, verbose=0)
    assert rk.revert(model) is model
    assert model.get_config() == config
    assert_saves_without_rfpad(model, tmp_path, expected)
    model.save_weights(tmp_path / "model.weights.h5")
    stock = build(stack())
    stock.load_weights(tmp_path / "model.weights.h5")
    assert_close(stock(X), expected)


@pytest.mark.parametrize("reloaded", [False, True])
@pytest.mark.parametrize("build", [sequential, functional])
def test_a_masked_model_of_rfpads_layers_reverts_with_a_warning(build, reloaded, tmp_path):
    ours = [rk.Conv1D(2, 3, 2, "same_upper", behavior=5), rk.MaxPooling1D(behavior=5)]
    model = build([layers.Masking(), *ours, layers.GRU(2)])
    model = copy.deepcopy(rk.convert(model)) if reloaded else model
    expected = model(X)
    with pytest.warns(rfpad.BehaviorWarning, match="reads a batch's padding"):
        rk.revert(model)
    assert_saves_without_rfpad(model, tmp_path, expected)


def test_a_warning_gives_the_name_that_keras_has_for_a_padding(tmp_path):
    model = sequential([rk.Conv1D(1, 3, padding=1, name="edge", behavior=5)])
    expected = model(X)
    with pytest.warns(rfpad.BehaviorWarning, match='edge .*padding="same"'):
        rk.revert(model)
    assert_saves_without_rfpad(model, tmp_path, expected)


class Derived(rk.MaxPooling1D):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: rk.Conv1D(1, 3, 2, "same", behavior=5),
        lambda: rk.Conv1D(1, 3, padding="same", padding_mode="reflect", behavior=5),
        lambda: rk.Conv1D(1, 3, 2, dilation_rate=2, behavior=5),
        lambda: rk.SeparableConv1D(1, 3, padding="causal", behavior=5),
        lambda: rk.Conv1DTranspose(1, 1, 2, padding=0, behavior=5),
        lambda: rk.MaxPooling1D(3, 1, "same", behavior=2),
        lambda: rk.MaxPooling1D(3, 2, ceil_mode=True, behavior=5),
        lambda: rk.AveragePooling1D(3, 1, "same", count_include_pad=True, behavior=5),
        lambda: rk.GlobalMaxPooling1D(padding=1, behavior=1),
        lambda: Derived(behavior=5),
    ],
)
def test_a_layer_that_keras_would_compute_otherwise_is_refused_by_name(make):
    model = sequential([rk.Conv1D(2, 1, name="fine", behavior=5), odd := make()])
    with pytest.raises(ValueError, match=rf"(?s)changed nothing.*\n  {odd.name} ") as caught:
        rk.revert(model)
    assert "fine" not in str(caught.value)
    assert type(model.get_layer("fine")) is rk.Conv1D


def test_a_model_that_returns_one_of_rfpads_masks_is_refused():
    inputs = keras.Input((None, 2))
    y = rk.MaxPooling1D(behavior=5)(layers.Masking()(inputs))
    with pytest.raises(ValueError, match="computes with a mask"):
        rk.revert(keras.Model(inputs, [y, keras.ops.sum(y._keras_mask, 1)]))


def test_a_subclassed_model_gets_its_class_back():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.pool = layers.MaxPooling1D(3, 2, "same")

        def call(self, x):
            return self.pool(x)

    model = Net()
    expected = model(X)
    rk.convert(model)(X)
    assert type(rk.revert(model)) is Net
    assert type(model.pool) is layers.MaxPooling1D
    assert np.array_equal(model(X), expected)
