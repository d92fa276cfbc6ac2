import copy
import io
import itertools
import json
import pickle
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import swa_utils

import rfpad
import rfpad.torch as rt
from rfpad.histories import history_named
from rfpad.torch import checkpoints as record

FIXTURES = Path(__file__).parents[1] / "fixtures" / "torch"
KEY = "0.rfpad_behavior"
X = torch.tensor([[[-1.0, -2.0, -3.0, -4.0]]])
# Sums of three cells, then the max of each pair, with one cell of padding at each end.
RESULTS = {2: [[[0, -6, 0]]], 5: [[[-3, -6, -7]]]}


def network(**given):
    model = nn.Sequential(rt.Conv1d(1, 1, 3, padding=1, **given), rt.MaxPool1d(2, 2, 1, **given))
    nn.init.ones_(model[0].weight)
    nn.init.zeros_(model[0].bias)
    return model


def network_under(version):
    with rfpad.behavior(version):
        return network()


def through_torch_save(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def mix(states, weights, dtype=torch.float32):
    return {
        key: sum(state[key].to(dtype) * w for state, w in zip(states, weights, strict=True))
        for key in states[0]
    }


ROUTES = {
    "state_dict": lambda state: state,
    "weights_only": through_torch_save,
    "safetensors": lambda state: safetensors.torch.load(safetensors.torch.save(state)),
    "half": lambda state: {key: value.half() for key, value in state.items()},
    "average": lambda state: mix([state] * 7, [1 / 7] * 7),
    "average in bfloat16": lambda state: mix([state] * 7, [1 / 7] * 7, torch.bfloat16),
}


@pytest.mark.parametrize("route", ROUTES)
def test_another_behavior_is_adopted_with_a_warning(route):
    model = network_under(5)
    state = ROUTES[route](network_under(2).state_dict())
    with pytest.warns(rfpad.BehaviorWarning, match='saved under behavior "rfpad:2".*"rfpad:5"'):
        model.load_state_dict(state)
    assert [str(layer.behavior) for layer in model] == ["rfpad:2"] * 2
    assert model(X).round().tolist() == RESULTS[2]
    assert KEY in state


@pytest.mark.parametrize("strict", [True, False])
def test_a_layer_that_was_given_its_behavior_refuses_another(strict):
    model = network(behavior=5)
    with pytest.raises(RuntimeError, match=f'{KEY}: .*"rfpad:2", but the layer was given'):
        model.load_state_dict(network_under(2).state_dict(), strict=strict)
    assert model(X).tolist() == RESULTS[5]


def test_every_adoption_warns_at_the_line_that_loads():
    state = network_under(2).state_dict()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            network_under(5).load_state_dict(state)
    assert [warning.filename for warning in caught] == [__file__] * 4


def test_a_behavior_that_cannot_run_the_layer_is_refused():
    with rfpad.behavior(5):
        pool = rt.MaxPool1d(3, padding="same")
    with pytest.raises(rfpad.ConfigError, match="cannot run this layer"):
        pool.load_state_dict(rt.MaxPool1d(3, behavior="mxnet:1.0").state_dict())


def test_a_stock_checkpoint_loads_strictly_and_leaves_the_behavior():
    stock, model = nn.Sequential(nn.Conv1d(1, 1, 3), nn.MaxPool1d(2)), network(behavior=2)
    model.load_state_dict(stock.state_dict(), strict=True)
    assert torch.equal(model[0].weight, stock[0].weight)
    assert model[0].behavior.version == 2


def test_a_checkpoint_pins_a_layer_that_had_no_version():
    model = network()
    model.load_state_dict(network(behavior=1).state_dict())
    assert model(X).tolist() == RESULTS[2]  # and no warning


@pytest.mark.parametrize("share", [0.5, 0.999])
def test_an_average_of_different_behaviors_is_refused(share):
    for first, second in itertools.permutations(range(1, 6), 2):
        states = [network_under(version).state_dict() for version in (first, second)]
        with pytest.raises(rfpad.ConfigError, match="average of different behaviors"):
            network_under(first).load_state_dict(mix(states, [share, 1 - share]))


@pytest.mark.parametrize(
    "stored", [torch.zeros(2048), torch.ones(2048), torch.ones(0), torch.tensor(torch.nan), "3"]
)
def test_a_damaged_record_is_refused(stored):
    model = network_under(5)
    with pytest.raises(rfpad.ConfigError, match=f"{KEY}: the stored behavior is damaged"):
        model.load_state_dict(model.state_dict() | {KEY: stored})


def test_a_version_from_a_later_release_is_refused():
    model = network_under(5)
    with pytest.raises(rfpad.ConfigError, match="install the newer release"):
        model.load_state_dict(model.state_dict() | {KEY: record.encode("rfpad:99")})


def test_the_longest_of_our_own_behaviors_has_a_record_of_the_usual_shape():
    history = history_named("rfpad")
    longest = history.at(5, **dict.fromkeys(history.flags, False))
    assert record.encode(longest).shape == network(behavior=1).state_dict()[KEY].shape


def test_a_behavior_with_very_many_pins_has_a_longer_record():
    history = history_named("returnn-torch")
    longest = history.at(24, **{name: False for name in history.flags if name != "rf_use_mask"})
    assert len(str(longest)) > 256
    assert record.decode(record.encode(longest)) == longest


@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.half().float(),
    ],
)
def test_a_copy_keeps_the_behavior_and_that_it_was_given(clone):
    with rfpad.behavior(5):
        model = clone(network(behavior=2))
    assert model(X).tolist() == RESULTS[2]
    with pytest.raises(RuntimeError, match="was given"):
        model.load_state_dict(network_under(5).state_dict())


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_averaged_model_keeps_the_behavior(use_buffers):
    model = network_under(2)
    averaged = swa_utils.AveragedModel(model, use_buffers=use_buffers)
    for _ in range(3):
        averaged.update_parameters(model)
    fresh = swa_utils.AveragedModel(network_under(5))
    with pytest.warns(rfpad.BehaviorWarning):
        fresh.load_state_dict(averaged.state_dict())
    assert averaged(X).tolist() == fresh(X).tolist() == RESULTS[2]


def test_an_averaged_model_takes_the_behavior_with_its_first_weights_and_then_holds_it():
    model = network_under(5)
    averaged = swa_utils.AveragedModel(model)
    with pytest.warns(rfpad.BehaviorWarning):
        model.load_state_dict(network_under(2).state_dict())
    with pytest.warns(rfpad.BehaviorWarning, match='"rfpad:2"'):
        averaged.update_parameters(torch.compile(model))
    assert averaged(X).tolist() == RESULTS[2]
    with pytest.raises(rfpad.ConfigError, match="Make a new AveragedModel"):
        averaged.update_parameters(rt.convert(model, 5))


def test_an_average_that_was_made_before_the_conversion_is_refused():
    model = nn.Sequential(nn.Conv1d(1, 1, 3))
    averaged = swa_utils.AveragedModel(model)
    with pytest.raises(rfpad.ConfigError, match="Convert or bind the model first"):
        averaged.update_parameters(rt.convert(model))


def test_a_layer_without_a_version_refuses_lengths_until_one_is_stored_or_chosen():
    layer, x = rt.GlobalAvgPool(), torch.tensor([[[1.0, 5.0, 6.0]]])
    for unchosen in (layer, copy.deepcopy(layer)):
        with pytest.raises(rfpad.ConfigError, match="no behavior version is set"):
            unchosen(x, [1])
    with rfpad.behavior(5), pytest.raises(rfpad.ConfigError, match="was set when it was built"):
        layer(x, [1])
    with rfpad.behavior(1):
        assert layer(x, [1])[0] == 4
    assert pickle.loads(pickle.dumps(layer))(x, [1])[0] == 4
    layer.load_state_dict(layer.state_dict())
    assert layer(x, [1])[0] == 4


def test_a_model_built_on_the_meta_device_adopts_the_behavior():
    with torch.device("meta"):
        model = network_under(5)
        assert model.state_dict()[KEY].is_cpu
    with pytest.warns(rfpad.BehaviorWarning):
        model.load_state_dict(network_under(2).state_dict(), assign=True)
    assert model(X).tolist() == RESULTS[2]


def test_a_state_dict_serves_a_functional_call():
    model = network(behavior=2)
    assert torch.func.functional_call(model, model.state_dict(), X).tolist() == RESULTS[2]


def test_save_pretrained_carries_the_behavior(wav2vec2, tmp_path):
    model = rt.convert(wav2vec2(), 4)
    model.save_pretrained(tmp_path)
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    rt.convert(wav2vec2(), 4).load_state_dict(state)
    with pytest.raises(RuntimeError, match='saved under behavior "rfpad:4"'):
        rt.convert(wav2vec2(), 5).load_state_dict(state)


def test_from_pretrained_adopts_the_behavior(tmp_path):
    pytest.importorskip("transformers", minversion="5")
    from transformers import PretrainedConfig, PreTrainedModel

    class Model(PreTrainedModel):
        config_class = PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.layers = network()
            self.post_init()

    with rfpad.behavior(2):
        model = Model(PretrainedConfig())
    model.save_pretrained(tmp_path)
    with rfpad.behavior(5), pytest.warns(rfpad.BehaviorWarning):
        loaded = Model.from_pretrained(tmp_path)
    assert loaded.layers[1].behavior.version == 2
    assert torch.equal(loaded.layers(X), model.layers(X))


RELEASES = sorted(folder for folder in FIXTURES.iterdir() if folder.is_dir())


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_what_a_release_stored_still_opens(release):
    behavior = "rfpad:2,rf_use_mask=true"
    for state in (
        torch.load(release / "state_dict.pt", weights_only=True),
        safetensors.torch.load_file(release / "state_dict.safetensors"),
    ):
        model = network_under(5)
        with pytest.warns(rfpad.BehaviorWarning):
            model.load_state_dict(state)
        assert (str(model[1].behavior), model(X).tolist()) == (behavior, RESULTS[2])

    model = torch.load(release / "model.pt", weights_only=False)
    assert (str(model[1].behavior), model(X).tolist()) == (behavior, RESULTS[2])
    assert str(pickle.loads((release / "behavior.pickle").read_bytes())) == behavior

    layers = torch.load(release / "layers.pt", weights_only=False)
    assert [repr(layer) for layer in layers] == json.loads((release / "layers.json").read_text())
