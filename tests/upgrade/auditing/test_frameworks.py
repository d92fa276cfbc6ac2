import sys

import numpy as np
import pytest

import rfpad


@pytest.fixture
def torch():
    import torch

    import rfpad.torch  # noqa: F401

    torch.manual_seed(0)
    return torch


def torch_model(torch):
    nn, ours = torch.nn, rfpad.torch

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(
                nn.Sequential(ours.Conv1d(2, 2, 3, 2, "same"), nn.BatchNorm1d(2), nn.Dropout())
                for _ in range(2)
            )
            self.up = ours.ConvTranspose1d(2, 2, 3, 2, 1)
            self.mean, self.max = ours.AvgPool1d(3, 1, 1), ours.MaxPool1d(3, 1, 1)

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return self.max(self.mean(self.up(x)))

    with rfpad.behavior(1):
        return Model()


def test_torch_layers_have_their_names_in_the_model_and_the_users_line(torch):
    model = torch_model(torch)
    with rfpad.audit() as report:
        model(torch.randn(2, 2, 12))
    names = [layer.name for layer in report.layers]
    assert names == ["blocks.0.0", "blocks.1.0", "up", "mean", "max"]
    assert all(__file__.endswith(layer.file) for layer in report.layers)
    assert report.pins == {"pool_ignore_pad": False, "rf_use_same_static_padding": False}


@pytest.mark.parametrize("autocast", [False, True])
def test_outputs_gradients_state_and_random_numbers_are_bit_identical(torch, autocast):
    def train():
        torch.manual_seed(1)
        model = torch_model(torch)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            with torch.autocast("cpu", enabled=autocast):
                y = model(torch.randn(2, 2, 12))
            y.sum().backward()
            optimizer.step()
        return [y, *model.state_dict().values(), torch.get_rng_state()]

    expected = train()
    with rfpad.audit() as report:
        found = train()
    assert all(map(torch.equal, found, expected))
    assert report.doubts == ()
    assert [layer.observed["measured_calls"] for layer in report.layers] == [2] * 5


@pytest.mark.parametrize("kind", ["Conv2d", "ConvTranspose2d"])
def test_a_wide_layer_rounds_as_it_does_without_the_audit(torch, kind):
    layer = getattr(rfpad.torch, kind)(32, 32, 3, 2, 1, behavior=1)

    def run(x):
        y = layer(x)
        return y, *torch.autograd.grad((y * y).sum(), list(layer.parameters()))

    for x in (torch.randn(2, 32, 12, 12), torch.randn(32, 12, 12)):
        with rfpad.audit() as report:
            audited = run(x)
        assert all(map(torch.equal, audited, run(x)))
        assert report.layers[0].observed["calls"] == 1


def test_the_lengths_of_a_whole_model_are_seen(torch):
    model = torch_model(torch).eval()
    model = rfpad.torch.convert(model, behavior=4)
    x, lengths = torch.randn(2, 2, 12), torch.tensor([12, 7])
    with rfpad.torch.lengths(model, lengths):
        expected = model(x)
    with rfpad.audit(old=3) as report, rfpad.torch.lengths(model, lengths):
        assert torch.equal(model(x), expected)
    assert all("rf_use_mask" in layer.flags for layer in report.layers)
    assert [layer.observed["measured_calls"] for layer in report.layers] == [1] * 5


def test_a_recomputation_is_no_second_call_and_dispatch_modes_see_no_extra_work(torch):
    from torch.utils.checkpoint import checkpoint
    from torch.utils.flop_counter import FlopCounterMode

    model, x = torch_model(torch), torch.randn(2, 2, 12)

    def flops():
        with FlopCounterMode(display=False) as counter:
            checkpoint(model, x, use_reentrant=False).sum().backward()
        return counter.get_total_flops()

    with rfpad.audit() as report:
        counted = flops()
    assert counted == flops()
    assert [layer.observed["calls"] for layer in report.layers] == [1] * 5


def test_compiled_code_makes_the_run_unknown_and_pins_every_flag(torch):
    layer, x = rfpad.torch.MaxPool1d(2, padding=1, behavior=1), -torch.ones(1, 1, 2)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    compiled(x)
    with rfpad.audit() as report:
        assert compiled(x).tolist() == [[[0, 0]]]
        rfpad.max_pool(x, 2, behavior=1)
    assert (report.verdict, len(report.pins)) == ("unknown", 4)
    assert "torch.compile" in report.doubts[0]
    with rfpad.audit() as report:
        rfpad.max_pool(x, 2, behavior=1)
    assert report.verdict == "unchanged"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", ["torch.export", "torch.jit.trace"])
def test_a_recorded_graph_is_a_doubt(torch, tool):
    layer, x = rfpad.torch.Conv1d(1, 1, 1, behavior=1), torch.ones(1, 1, 4)
    with rfpad.audit() as report:
        (torch.export.export if tool == "torch.export" else torch.jit.trace)(layer, (x,))
    assert report.verdict == "unknown"
    assert tool in report.doubts[0]


def test_keras_layers_have_their_names_eagerly_and_in_predict():
    import keras

    import rfpad.keras

    with rfpad.behavior(2):
        pool = rfpad.keras.AveragePooling1D(3, 1, padding="same", name="smooth")
    model = keras.Sequential([keras.Input((None, 1)), pool], name="net")
    x = np.ones((1, 4, 1), "float32")
    for run, measured in ((model, 1), (lambda x: model.predict(x, verbose=0), 0)):
        with rfpad.audit(new=3) as report:
            y = run(x)
        np.testing.assert_allclose(np.ravel(y), [2 / 3, 1, 1, 2 / 3], 1e-6)
        (layer,) = report.layers
        assert (layer.name, layer.verdict) == ("net/smooth", "changes")
        assert __file__.endswith(layer.file)
        assert layer.observed["measured_calls"] == measured


def test_a_call_in_tf_function_has_its_source_line_and_any_size_where_that_is_open():
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec([1, 1, None])])
    def subsample(x):
        return rfpad.max_pool(x, 3, stride=2, padding="same", behavior=4)

    line = sys._getframe().f_lineno - 2
    with rfpad.audit() as report:
        subsample(tf.ones([1, 1, 5]))
    (layer,) = report.layers
    assert (layer.name, layer.line, layer.verdict) == ("subsample", line, "changes")
    assert layer.observed["shapes"] == [[1, 1, None]]


def test_a_batch_that_fills_its_lengths_does_not_prove_a_layer_unchanged(torch):
    nn = torch.nn
    stock = nn.Sequential(
        nn.Conv1d(2, 2, 3, padding=1), nn.Upsample(scale_factor=2), nn.AvgPool1d(3, 1, 1)
    )
    model, x = rfpad.torch.convert(stock, behavior=3), torch.randn(2, 2, 9)
    with rfpad.audit(new=5) as report, rfpad.torch.lengths(model, [9, 9]):
        y = model(x)
    found = [(layer.verdict, layer.observed["calls"]) for layer in report.layers]
    assert found == [("changes", 1)] * 2
    assert torch.equal(y, model(x))
