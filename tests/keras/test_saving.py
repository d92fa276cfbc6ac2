import copy
import pickle
from pathlib import Path

import keras
import numpy as np
import pytest

import rfpad
import rfpad.keras as rk
from tests.support.keras_models import assert_close, classifier, given_if_known, padded

FIXTURES = Path(__file__).parents[1] / "fixtures" / "keras"
PINNED = "rfpad:2,rf_use_mask=true"

needs_keras_of_release_0_1 = pytest.mark.skipif(
    tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16),
    reason="Keras 3.16 wrote these files, and older releases cannot read them",
)


def through_a_file(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def through_a_config(model, folder):
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    return clone


def through_pickle(model, folder):
    return pickle.loads(pickle.dumps(model))


def through_deepcopy(model, folder):
    return copy.deepcopy(model)


@pytest.mark.parametrize(
    "travel", [through_a_file, through_a_config, through_pickle, through_deepcopy]
)
def test_a_behavior_travels_with_its_model(travel, tmp_path):
    with rfpad.behavior(PINNED):
        model = classifier(rk)
    with rfpad.behavior(5):
        loaded = travel(model, tmp_path)
    assert [str(layer.behavior) for layer in loaded.layers[1:4]] == [PINNED] * 3
    assert_close(loaded(padded()), model(padded()))


def test_a_layer_with_uneven_padding_is_copied_on_its_own():
    layer = rk.Conv2D(1, 2, (2, 1), [(0, 2), "causal"], dilation_rate=2, behavior=3)
    x = padded()[..., None]
    expected = layer(x)
    assert_close(copy.deepcopy(layer)(x), expected)


@pytest.mark.parametrize("saved", [(keras.layers, {}), (rk, {"behavior": 5})])
@pytest.mark.parametrize("sharded", [False, True])
def test_stock_weights_load_and_so_do_those_of_the_same_behavior(saved, sharded, tmp_path):
    source, model = classifier(saved[0], **saved[1]), classifier(rk, behavior=5)
    source.set_weights([w + 1 for w in source.get_weights()])
    path = tmp_path / ("m.weights.json" if sharded else "m.weights.h5")
    size = 75 / 1024**3 if sharded else None
    source.save_weights(path, **given_if_known(source.save_weights, max_shard_size=size))
    model.load_weights(path)
    for loaded, expected in zip(model.get_weights(), source.get_weights(), strict=True):
        np.testing.assert_array_equal(loaded, expected)
    assert model.get_layer("conv").behavior.version == 5


@pytest.mark.parametrize("name", ["m.weights.h5", "m.keras"])
@pytest.mark.parametrize("layer", [lambda: rk.Conv1D(1, 1), rk.MaxPooling1D])
def test_weights_of_another_behavior_are_refused_with_the_fix(layer, name, tmp_path):
    models = []
    for version in (3, 5):
        with rfpad.behavior(version):
            models.append(keras.Sequential([keras.Input((None, 2)), layer()]))
    (models[0].save if name == "m.keras" else models[0].save_weights)(tmp_path / name)
    with pytest.raises(ValueError, match=r'rfpad:5, but.*convert\(model, behavior="rfpad:3"\)'):
        models[1].load_weights(tmp_path / name)
    rk.convert(models[1], behavior="rfpad:3").load_weights(tmp_path / name)
    assert_close(models[1](padded()), models[0](padded()))


def test_a_stock_model_refuses_weights_that_have_a_behavior(tmp_path):
    classifier(rk, behavior=5).save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match="could not be loaded"):
        classifier(keras.layers).load_weights(tmp_path / "m.weights.h5")


def stored_model(behavior, **options):
    """The model in the fixtures. There its conv's weights are -1."""
    return keras.Sequential(
        [
            keras.Input((None, 1)),
            keras.layers.Masking(),
            rk.Conv1D(1, 3, 2, "same", use_bias=False, behavior=behavior, **options),
            rk.MaxPooling1D(2, 1, [(1, 0)], behavior=behavior),
        ]
    )


@needs_keras_of_release_0_1
def test_the_files_of_release_0_1_open():
    # Windows [1 2 3] and [3 4 .] give -6 and -7, and a zero of padding wins the first max.
    x, expected = np.array([[1.0, 2, 3, 4, 0, 0]])[..., None], [[[0], [-6], [0]]]
    loaded = keras.saving.load_model(FIXTURES / "release-0.1.keras")
    assert [str(layer.behavior) for layer in loaded.layers[1:]] == [PINNED] * 2
    assert_close(loaded(x), expected)
    built = stored_model(PINNED)
    built.load_weights(FIXTURES / "release-0.1.weights.h5")
    assert_close(built(x), expected)
    with pytest.raises(ValueError, match=f"saved under {PINNED}"):
        stored_model(5).load_weights(FIXTURES / "release-0.1.weights.h5")


@needs_keras_of_release_0_1
def test_the_layers_that_release_0_1_pickled_open():
    conv, *others = pickle.loads((FIXTURES / "release-0.1-layers.pickle").read_bytes())
    assert str(conv.behavior) == "rfpad:4"
    assert_close(conv(np.float32([[[1], [2], [3], [4]]])), [[[6], [7]]])
    names = ["MaxPooling1D", "AdaptiveAveragePooling1D", "GroupNormalization", "ZeroPadding1D"]
    assert [keras.saving.get_registered_name(type(layer)) for layer in others] == [
        f"rfpad>{name}" for name in names
    ]
