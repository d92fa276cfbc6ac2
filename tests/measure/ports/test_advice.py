"""Recurrent layers, resizing and rarer convs: the advice, once followed, makes the port `same`."""

import ast
import io
import re

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.measure.ports.test_reasons import advised, cells, first, loaded, original, recurrent_port
from tests.support.snapshots import Function

layers = keras.layers
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:Exporting a model", "ignore::torch.jit.TracerWarning"
)
SEQUENCES = cells(2, 10, 3)


def exported(model, x, **attributes):
    """The attributes are given to the last node."""
    torch.onnx.export(model.eval(), (torch.tensor(x),), file := io.BytesIO(), dynamo=False)
    proto = onnx.load_model_from_string(file.getvalue())
    node = proto.graph.node[-1]
    given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute} | attributes
    node.ClearField("attribute")
    node.attribute.extend(onnx.helper.make_attribute(*item) for item in given.items())
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    return onnxruntime.InferenceSession(proto.SerializeToString())


def arguments(report):
    text = re.search(r"(?:Write|give the node) (.*?)\.(?: The old side calls|$)", str(report), re.M)
    return {
        k.arg: ast.literal_eval(k.value) for k in ast.parse(f"f({text[1]})").body[0].value.keywords
    }


def swap_gates(weight):
    return np.concatenate([weight[4:8], weight[:4], weight[8:]])


def with_head(layer):
    return original(SEQUENCES, layer, layers.Dense(2))


@pytest.mark.parametrize(("gain", "verdict"), [(1e-4, "changes"), (1e-7, "same")])
def test_another_slope_is_a_change_even_if_later_layers_damp_it(ported, gain, verdict):
    x = cells(2, 3)
    model = original(x, a := layers.Dense(6), layers.LeakyReLU(0.3), b := layers.Dense(2))
    b.set_weights([b.get_weights()[0] * gain, np.ones(2)])
    port = nn.Sequential(loaded(nn.Linear(3, 6), a), nn.LeakyReLU(), loaded(nn.Linear(6, 2), b))
    assert ported((model, x), (port, x)).verdict == verdict


def test_an_lstm_that_gets_the_bias_twice_is_named_and_measured(ported):
    model, x = with_head(layers.LSTM(4)), SEQUENCES
    port = recurrent_port(model, nn.LSTM)
    port.rnn.bias_hh_l0.data.copy_(port.rnn.bias_ih_l0)
    report = ported((model, x), (port, x))
    assert (report.module, report.weights) == ("rnn", ("rnn.bias_ih_l0", "rnn.bias_hh_l0"))
    assert "set the second to 0" in str(report)
    assert np.isfinite(report.error)
    assert "Copy that sum" in str(ported((port, x), (model, x)))


def test_an_lstm_that_takes_the_batch_for_time_is_named(ported):
    model, x = with_head(layers.LSTM(4)), SEQUENCES
    port = recurrent_port(model, nn.LSTM)
    port.rnn.batch_first = False
    report = ported((model, x), (port, x))
    assert (report.module, arguments(report)) == ("rnn", {"batch_first": True})


def test_an_lstm_that_reads_backwards_is_named(ported):
    model, x = with_head(layers.LSTM(4, go_backwards=True)), SEQUENCES
    port = recurrent_port(model, nn.LSTM)
    assert "Flip the time axis" in str(ported((model, x), (port, x)))
    assert ported((model, x), (port, x[:, ::-1].copy())).verdict == "same"


def test_a_mask_that_only_keras_gets_is_named(ported):
    x = SEQUENCES * (np.arange(10) < 7)[:, None].astype(np.float32)
    model = with_head(layers.LSTM(4))
    masked = keras.Sequential([keras.Input((10, 3)), layers.Masking(), *model.layers])
    report = ported((masked, x), (recurrent_port(model, nn.LSTM), x))
    assert report.module == "rnn"
    assert "Only the old side gets a mask" in str(report)


def test_the_nonlinearity_of_torchs_rnn_is_read(ported):
    model, x = with_head(layers.SimpleRNN(4, "relu")), SEQUENCES

    def port(**options):
        return recurrent_port(model, lambda *sizes, **rest: nn.RNN(*sizes, **rest, **options))

    right = port(**arguments(ported((model, x), (port(), x))))
    assert ported((model, x), (right, x)).verdict == "same"
    right.rnn.weight_hh_l0.data.zero_()
    report = ported((model, x), (right, x))
    assert (report.options, report.weights) == ({}, ("rnn.weight_hh_l0",))


@pytest.mark.parametrize(
    ("name", "said"),
    [("weight_hh_l0", "was left out"), ("bias", "was left out"), ("order", "first two thirds")],
)
def test_a_gru_with_one_wrong_weight_is_explained(ported, name, said):
    model, x = with_head(layers.GRU(4)), SEQUENCES
    port = recurrent_port(model, nn.GRU, swap_gates)
    for own, weight in port.rnn.named_parameters():
        if own.startswith(name):
            weight.data.zero_()
        elif name == "order" and own.startswith("bias"):
            weight.data = torch.tensor(swap_gates(weight.data.numpy()))
    assert said in str(ported((model, x), (port, x)))


def test_reset_after_is_named_against_an_export(ported):
    model, x = with_head(layers.GRU(4, reset_after=False)), SEQUENCES
    session = exported(recurrent_port(model, nn.GRU, swap_gates), x)
    assert arguments(ported((model, x), (session, x))) == {"linear_before_reset": 0}
    assert "Write reset_after=True." in str(ported((session, x), (model, x)))


RESIZINGS = [
    {"mode": "nearest"},
    {"mode": "nearest-exact"},
    {"mode": "bilinear", "align_corners": False},
    {"mode": "bilinear", "align_corners": True},
    {"mode": "bicubic", "align_corners": True},
]


@pytest.mark.parametrize("wanted", ["nearest", "bilinear", *RESIZINGS], ids=str)
def test_the_advice_on_a_resizing_gives_the_same_cells(ported, wanted):
    x = first(image := cells(1, 4, 5, 3))

    def resize(options):
        return nn.Sequential(nn.Upsample((7, 9), **options))

    is_keras = isinstance(wanted, str)
    old = (
        (original(image, layers.Resizing(7, 9, wanted)), image) if is_keras else (resize(wanted), x)
    )
    is_nearest = "nearest" in str(wanted)
    wrong = RESIZINGS[3 if is_nearest else 0]
    advice = arguments(ported(old, (exported(resize(wrong), x), x)))
    assert ported(old, (exported(resize(wrong), x, **advice), x)).verdict == "same"
    if is_keras:
        advice = arguments(ported(old, (resize(wrong), x)))
        assert ported(old, (resize(wrong | advice), x)).verdict == "same"


def test_no_option_is_advised_that_cannot_match_a_cubic_resizing_of_keras(ported):
    x = cells(1, 4, 5, 3)
    old = original(x, layers.UpSampling2D(2, interpolation="bicubic")), x
    wrong, other = ((nn.Upsample(None, 2, "bicubic", given), first(x)) for given in (True, False))
    assert ported(old, other).verdict == "changes"
    assert "write this layer yourself" in str(ported(old, wrong))


def test_the_advised_axis_of_a_softmax_is_not_the_batch(ported):
    x = cells(4, 7, 3)
    model = original(x, conv := layers.Conv1D(4, 3), layers.Softmax())
    port = nn.Sequential(loaded(nn.Conv1d(3, 4, 3), conv), nn.Softmax(2))
    assert arguments(ported((model, x), (port, first(x)))) == {"dim": 1}


def test_a_slope_that_keras_has_built_in_is_replaced_by_a_layer(ported):
    model = original(x := cells(2, 3), dense := layers.Dense(4, "leaky_relu"))
    port = nn.Sequential(loaded(nn.Linear(3, 4), dense), nn.LeakyReLU())
    assert "Put keras.layers.LeakyReLU(0.01) in place" in str(ported((port, x), (model, x)))


@pytest.mark.parametrize(
    ("own", "theirs"), [((3, 2, "same"), (3, 2, 1, 1)), ((2, 3, "valid"), (2, 3))]
)
def test_a_transposed_conv_gets_its_output_padding(ported, own, theirs):
    x, model = first(SEQUENCES), original(SEQUENCES, layer := layers.Conv1DTranspose(4, *own))
    old, wrong = (model, SEQUENCES), nn.Sequential(loaded(nn.ConvTranspose1d(3, 4, *theirs), layer))
    right = loaded(advised(ported(old, (wrong, x))), layer)
    assert ported(old, (right, x)).verdict == "same"
    advice = arguments(ported(old, (exported(wrong, x), x)))
    assert ported(old, (exported(wrong, x, **advice), x)).verdict == "same"


def test_a_depthwise_kernel_with_a_multiplier_is_compared(ported):
    model = original(SEQUENCES, layers.DepthwiseConv1D(3, depth_multiplier=2, use_bias=False))
    kernel, conv = torch.tensor(model.get_weights()[0]), nn.Conv1d(3, 6, 3, groups=3, bias=False)

    def compare(*order):
        conv.weight.data = kernel.permute(order).reshape(6, 1, 3)
        return ported((model, SEQUENCES), (nn.Sequential(conv), first(SEQUENCES)))

    assert "in the order (1, 2, 0), reshaped to [6, 1, 3]" in str(compare(2, 1, 0))
    assert compare(1, 2, 0).verdict == "same"


def test_a_separable_conv_is_compared_with_both_of_its_convs(ported):
    model = original(SEQUENCES, layers.SeparableConv1D(3, 3, 2, "same"))
    old, x = (model, SEQUENCES), first(SEQUENCES)
    depthwise, pointwise, bias = map(torch.tensor, model.get_weights())

    def port(conv, order=(2, 1, 0)):
        last = nn.Conv1d(3, 3, 1)
        conv.weight.data = depthwise.permute(1, 2, 0)
        last.weight.data, last.bias.data = pointwise.permute(order), bias
        return nn.Sequential(conv, last), x

    wrong = port(nn.Conv1d(3, 3, 3, 2, 1, groups=3, bias=False))
    conv = advised(ported(old, wrong))
    assert ported(old, port(conv)).verdict == "same"
    assert (
        ported(wrong, (original(SEQUENCES, advised(ported(wrong, old))), SEQUENCES)).verdict
        == "same"
    )
    report = ported(old, port(conv, (1, 2, 0)))
    assert (report.module, report.weights) == ("1", ("1.weight",))
    assert "inputs and outputs are swapped" in str(report)


def test_the_activation_of_a_separable_conv_is_compared(ported):
    model = original(SEQUENCES, layers.SeparableConv1D(4, 3, activation="relu", use_bias=False))
    depthwise, pointwise = map(torch.tensor, model.get_weights())
    port = nn.Sequential(nn.Conv1d(3, 3, 3, groups=3, bias=False), nn.Conv1d(3, 4, 1, bias=False))
    port[0].weight.data, port[1].weight.data = (
        depthwise.permute(1, 2, 0),
        pointwise.permute(2, 1, 0),
    )
    report = ported((model, SEQUENCES), (port.append(nn.Tanh()), first(SEQUENCES)))
    assert report.module == "2"
    assert "It computes Tanh()" in str(report)


@pytest.mark.parametrize(
    ("padding", "code"),
    [
        (0, lambda self, x: self.conv(functional.pad(x, (2, 0))).relu()),
        (2, lambda self, x: self.conv(x)[..., :-2].relu()),
    ],
)
def test_padding_that_the_code_gets_right_is_not_blamed_for_a_weight(ported, padding, code):
    model = original(SEQUENCES, layer := layers.Conv1D(4, 3, padding="causal"), layers.ReLU())
    conv = loaded(nn.Conv1d(3, 4, 3, padding=padding), layer)
    sides = (model, SEQUENCES), (Function(code, conv=conv), first(SEQUENCES))
    assert ported(*sides).verdict == "same"
    conv.bias.data.zero_()
    assert ported(*sides).weights == ("conv.bias",)
    assert ported(*sides[::-1]).weights == (f"{layer.name}/bias",)


def test_padding_in_code_is_put_down_to_the_side_that_has_it(ported):
    model = original(SEQUENCES, layer := layers.Conv1D(4, 3, padding="causal"), layers.ReLU())
    conv = loaded(nn.Conv1d(3, 4, 3), layer)
    port = Function(lambda self, x: self.conv(functional.pad(x, (0, 2))).relu(), conv=conv)
    sides = (model, SEQUENCES), (port, first(SEQUENCES))
    assert 'padding="causal"' in str(ported(*sides))
    said = str(ported(*sides[::-1]))
    assert "The old side's layer gets an input of size 12" in said
    assert "rfpad.keras" not in said
