import pytest
import safetensors.torch
import torch
from torch import nn

import rfpad
import rfpad.torch as rt


def behaviors(model):
    return {name: str(m.behavior) for name, m in model.named_modules() if "behavior" in vars(m)}


def stock():
    return nn.Sequential(nn.Conv1d(1, 1, 1), nn.MaxPool1d(2, padding=1))


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_the_round_trip_through_from_pretrained_keeps_each_layers_behavior(
    wav2vec2, tmp_path, shard_size
):
    model = rt.convert(wav2vec2(), 4)
    model.feature_extractor.conv_layers[0].conv.behavior = "rfpad:2,rf_use_mask=true"
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    loaded = rt.restore_behavior(type(model).from_pretrained(tmp_path), tmp_path)
    assert behaviors(loaded) == behaviors(model)
    assert len(behaviors(loaded)) == 3
    x = torch.randn(1, 99)
    assert torch.equal(loaded(x).last_hidden_state, model(x).last_hidden_state)


def test_a_model_without_its_head_finds_its_behaviors(wav2vec2, tmp_path):
    from transformers import Wav2Vec2ForCTC

    body = wav2vec2()
    rt.convert(Wav2Vec2ForCTC(body.config), 3).save_pretrained(tmp_path)
    loaded = rt.restore_behavior(type(body).from_pretrained(tmp_path), tmp_path)
    assert list(behaviors(loaded).values()) == ["rfpad:3"] * 3


def test_a_behavior_that_changes_the_results_is_restored_too():
    trained = rt.convert(rt.convert(stock(), 5), 2)  # zeros win its max
    pool = rt.restore_behavior(stock(), trained.state_dict())[1]
    assert pool(torch.tensor([[[-1.0, -2.0]]])).tolist() == [[[0, 0]]]


def test_a_layer_that_was_stock_stays_stock():
    trained = stock()
    rt.convert(trained[0], 4)
    assert behaviors(rt.restore_behavior(stock(), trained.state_dict())) == {"0": "rfpad:4"}


def test_renamed_layers_are_restored_only_if_all_had_one_behavior():
    trained = nn.ModuleDict({"old": rt.convert(stock(), 4)})
    assert set(behaviors(rt.restore_behavior(stock(), trained.state_dict())).values()) == {
        "rfpad:4"
    }
    trained["old"][0].behavior = 5
    with pytest.raises(rfpad.ConfigError, match="rfpad:4 or rfpad:5"):
        rt.restore_behavior(stock(), trained.state_dict())


def test_a_checkpoint_of_another_model_is_refused():
    other = rt.convert(nn.ModuleDict({"a": stock(), "b": stock()}), 4)
    with pytest.raises(rfpad.ConfigError, match="layers that the model lacks"):
        rt.restore_behavior(stock(), other.state_dict())


def test_a_checkpoint_that_cannot_help_is_refused_with_the_reason(tmp_path):
    safetensors.torch.save_file(stock().state_dict(), tmp_path / "stock.safetensors")
    (tmp_path / "cut.safetensors").write_bytes(b"\x01")
    for name, reason in [
        ("stock.safetensors", "saved from stock layers"),
        ("cut.safetensors", "cannot be read"),
        ("org/name-on-a-hub", "no .safetensors file is there"),
    ]:
        with pytest.raises(rfpad.ConfigError, match=reason):
            rt.restore_behavior(stock(), tmp_path / name)
