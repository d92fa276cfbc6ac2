import pytest
import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import rfpad
import rfpad.torch as rt
from rfpad.histories import history_named
from tests.support.two_ranks import run_on_two_ranks
from tests.torch.distributed import load_on_ranks
from tests.torch.distributed.load_on_ranks import WRAPPERS, X, network

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

# The model is built at version 5 with weights of 2. The checkpoints have weights of 1.
UNTOUCHED = {"y": [-6, -12, -14], "versions": [5, 5], "warned": False}
ONLY_WEIGHTS = {"y": [-3, -6, -7], "versions": [5, 5], "warned": False}
ADOPTED = {"y": [0, -6, 0], "versions": [2, 2], "warned": True}
EXPECTED = {
    "load_own_state": UNTOUCHED,
    "load_from_rank_0": ADOPTED,
    "load_stock_from_rank_0": ONLY_WEIGHTS,
    "load_folder": ADOPTED,
    "load_stock_folder": ONLY_WEIGHTS,
    "load_in_place": ADOPTED,
    "load_with_optimizer": ADOPTED,
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_two_ranks(load_on_ranks, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("loader", EXPECTED)
def test_every_rank_gets_the_checkpoints_weights_and_behavior(ranks, wrapper, loader):
    assert [rank[wrapper, loader] for rank in ranks] == [EXPECTED[loader]] * 2


def test_every_rank_refuses_a_behavior_that_its_layers_were_not_given(ranks):
    for rank in ranks:
        assert 'saved under behavior "rfpad:2", but the layer was given' in rank["given"]


def test_a_model_can_be_converted_after_it_was_sharded(ranks):
    assert [rank["converted late"] for rank in ranks] == [ONLY_WEIGHTS] * 2


def test_one_process_adopts_the_behavior_when_it_sets_the_state(tmp_path):
    checkpoint.save(get_model_state_dict(network(2, 1)), checkpoint_id=tmp_path)
    model = network(5, 2)
    state = get_model_state_dict(model)
    checkpoint.load(state, checkpoint_id=tmp_path)
    with pytest.warns(rfpad.BehaviorWarning):
        set_model_state_dict(model, state)
    assert model(X)[0, 0].tolist() == ADOPTED["y"]


def test_after_loading_in_place_a_layer_that_was_given_another_behavior_never_runs(tmp_path):
    checkpoint.save(rt.MaxPool1d(2, behavior=2).state_dict(), checkpoint_id=tmp_path)
    pool = rt.MaxPool1d(2, behavior=5)
    checkpoint.load(pool.state_dict(), checkpoint_id=tmp_path)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="but the layer was given"):
            pool(X)


def test_a_record_of_another_length_loads(tmp_path):
    history = history_named("returnn-torch")
    long = history.at(24, **{name: False for name in history.flags if name != "rf_use_mask"})
    checkpoint.save(network(long, 1).state_dict(), checkpoint_id=tmp_path)
    model = network(5, 2)
    state = model.state_dict()
    checkpoint.load(state, checkpoint_id=tmp_path)
    with pytest.warns(rfpad.BehaviorWarning):
        model.load_state_dict(state)
    assert model[0].behavior == long


def test_a_missing_weight_is_still_an_error(tmp_path):
    checkpoint.save({"other": torch.ones(1)}, checkpoint_id=tmp_path)
    with pytest.raises(checkpoint.CheckpointException, match=r"Missing key .*0\.weight"):
        checkpoint.load(network(5, 2).state_dict(), checkpoint_id=tmp_path)
