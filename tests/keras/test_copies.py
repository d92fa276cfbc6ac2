"""A model that was converted as a whole is still converted in a clone, and in a released file."""

from pathlib import Path

import keras
import numpy as np
import pytest

import rfpad.keras as rk
from tests.support.converted_keras import BUILDERS, MeanModel

PAIR = np.float32([[1, 1, 1, 1], [4, 6, 0, 0]])[..., None]
TWICE_THE_MEANS = [[2], [10]]


def results(model):
    return np.array(model(PAIR)).tolist()


@pytest.mark.parametrize("kind", BUILDERS)
def test_a_clone_is_converted_and_can_be_saved_and_converted_again(kind, tmp_path):
    model = rk.convert(BUILDERS[kind](), behavior=5)
    assert results(model) == TWICE_THE_MEANS
    clone = keras.models.clone_model(model)
    assert results(clone) == TWICE_THE_MEANS
    clone.save(tmp_path / "clone.keras")
    assert results(keras.saving.load_model(tmp_path / "clone.keras")) == TWICE_THE_MEANS
    assert results(rk.convert(clone, behavior=5)) == TWICE_THE_MEANS


@pytest.mark.parametrize("kind", ["functional", "sequential"])
def test_a_config_gives_a_converted_model_through_the_stock_class_too(kind):
    config = rk.convert(BUILDERS[kind](), behavior=5).get_config()
    stock = keras.Sequential if kind == "sequential" else keras.Model
    model = stock.from_config(config)
    if not model.built:  # Keras leaves that to the caller for a Sequential.
        model.build((None, None, 1))
    assert results(model) == TWICE_THE_MEANS


@pytest.mark.filterwarnings("ignore:.*mask")
def test_only_the_converted_part_of_a_stock_model_is_converted_in_its_clone():
    for inner, expected in (rk.convert, TWICE_THE_MEANS), (lambda model: model, [[2], [5]]):
        outer = keras.Sequential([keras.Input((None, 1)), inner(BUILDERS["sequential"]())])
        clone = keras.models.clone_model(outer, recursive=True)
        assert type(clone) is keras.Sequential
        assert results(clone) == expected


def test_another_model_of_a_converted_models_class_is_converted():
    assert results(type(rk.convert(MeanModel()))()) == TWICE_THE_MEANS


@pytest.mark.skipif(
    tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16),
    reason="Keras 3.16 wrote these files, and older releases cannot read them",
)
@pytest.mark.parametrize("kind", BUILDERS)
def test_a_model_that_release_0_2_converted_and_saved_opens_converted(kind):
    file = Path(__file__).parents[1] / "fixtures" / "keras" / f"release-0.2-{kind}.keras"
    assert results(keras.saving.load_model(file)) == TWICE_THE_MEANS
