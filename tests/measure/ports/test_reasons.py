"""Each test has a wrong port, what the report says of it, and the port that follows the advice."""

import re

import keras
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import rfpad.keras
import rfpad.torch
from tests.support.ports import Step, TorchNet, onnx_session, random_net
from tests.support.snapshots import Function

layers = keras.layers


def cells(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def first(x):
    return np.moveaxis(x, -1, 1)


def original(x, *steps, package=keras):
    model = package.Sequential([package.Input(x.shape[1:], dtype=x.dtype.name), *steps])
    rng = np.random.default_rng(1)
    model.set_weights([rng.uniform(-0.5, 0.5, w.shape) for w in model.get_weights()])
    return model


def loaded(module, layer):
    """A torch conv or linear layer with the weights of a Keras one."""
    kernel, bias = map(torch.tensor, layer.get_weights())
    kernel = kernel.permute(-1, -2, *range(kernel.ndim - 2))
    module.load_state_dict({"weight": kernel.reshape(module.weight.shape), "bias": bias}, False)
    return module


def advised(report):
    code = re.search(r"write (rfpad\..*\))\.$", str(report), re.M)[1]
    return eval(code, {"rfpad": rfpad})


WINDOWS = {
    "conv": (lambda: layers.Conv1D(4, 3, 2, "same"), lambda: nn.Conv1d(3, 4, 3, 2, 1)),
    "causal": (lambda: layers.Conv1D(4, 3, padding="causal"), lambda: nn.Conv1d(3, 4, 3, 1, 1)),
    "dilation": (
        lambda: layers.Conv1D(4, 3, padding="same", dilation_rate=2),
        lambda: nn.Conv1d(3, 4, 3, 1, 1),
    ),
    "depthwise": (
        lambda: layers.DepthwiseConv1D(3, 2, "same"),
        lambda: nn.Conv1d(3, 3, 3, 2, 1, groups=3),
    ),
    "transposed": (
        lambda: layers.Conv1DTranspose(4, 3, 2, "same"),
        lambda: nn.ConvTranspose1d(3, 4, 3, 2, 1, 1),
    ),
    "max": (lambda: layers.MaxPooling1D(3, 2, "same"), lambda: nn.MaxPool1d(3, 2, 1)),
    "shorter": (lambda: layers.MaxPooling1D(3, 3, "same"), lambda: nn.MaxPool1d(3)),
    "mean": (lambda: layers.AveragePooling1D(3, 1, "same"), lambda: nn.AvgPool1d(3, 1, 1)),
}


@pytest.mark.parametrize("case", WINDOWS)
def test_the_advised_layer_makes_a_conv_or_a_pool_match_in_either_direction(ported, case):
    x, (make_layer, make_module) = cells(2, 10, 3), WINDOWS[case]
    model = original(x, layers.Activation("tanh"), layer := make_layer())

    def port(module):
        module = loaded(module, layer) if layer.weights else module
        return nn.Sequential(nn.Tanh(), module), first(x)

    wrong = port(make_module())
    report = ported((model, x), wrong)
    assert (report.verdict, report.module, report.old_module) == ("changes", "1", layer.name)
    assert ported((model, x), port(advised(report))).verdict == "same"

    report = ported(wrong, (model, x))
    assert (report.module, report.old_module) == (layer.name, "1")
    assert ported(wrong, (original(x, layers.Activation("tanh"), advised(report)), x)).verdict == (
        "same"
    )


@pytest.mark.parametrize(
    ("layer", "module", "name", "right"),
    [
        (lambda: layers.LeakyReLU(), nn.LeakyReLU, "negative_slope", 0.3),
        (lambda: layers.Activation("leaky_relu"), nn.LeakyReLU, "negative_slope", 0.2),
        (lambda: layers.ELU(0.5), nn.ELU, "alpha", 0.5),
        (
            lambda: layers.Activation("gelu"),
            lambda approximate="tanh": nn.GELU(approximate),
            "approximate",
            "none",
        ),
        (
            lambda: layers.LayerNormalization(center=False, scale=False),
            lambda eps=1e-5: nn.LayerNorm(6, eps, False),
            "eps",
            1e-3,
        ),
        (lambda: layers.Softmax(), lambda dim=1: nn.Softmax(dim), "dim", 2),
    ],
)
def test_an_option_is_named_as_the_new_side_spells_it(ported, layer, module, name, right):
    x = cells(2, 5, 3)
    model = original(x, dense := layers.Dense(6), layer())

    def port(**options):
        return nn.Sequential(loaded(nn.Linear(3, 6), dense), module(**options)), x

    report = ported((model, x), port())
    assert (report.module, list(report.options)) == ("1", [name])
    assert f"Write {name}={right!r}" in str(report)
    assert ported((model, x), port(**{name: right})).verdict == "same"


def test_align_corners_is_named(ported):
    x = cells(1, 4, 5, 3)
    old = original(x, layers.UpSampling2D(2, interpolation="bilinear")), x

    def port(align_corners):
        return nn.Sequential(nn.Upsample(None, 2, "bilinear", align_corners)), first(x)

    assert ported(old, port(True)).options == {"align_corners": ("False", "True")}
    assert ported(old, port(False)).verdict == "same"


def recurrent_port(model, kind, reorder=lambda weight: weight):
    inner, (kernel, recurrent, bias) = kind(3, 4, batch_first=True), model.layers[0].get_weights()
    biases = bias if bias.ndim == 2 else (bias, bias * 0)
    for own, weight in zip(inner.parameters(), (kernel.T, recurrent.T, *biases), strict=True):
        own.data = torch.tensor(reorder(weight))
    head = loaded(nn.Linear(4, 2), model.layers[1])
    return Function(lambda self, x: self.head(self.rnn(x)[0][:, -1]), rnn=inner, head=head)


@pytest.mark.parametrize("name", ["keras", "tf_keras"])
def test_the_recurrent_activation_of_an_lstm_is_named(ported, name):
    package, x = pytest.importorskip(name), cells(2, 5, 3)

    def net(activation):
        lstm = package.layers.LSTM(4, recurrent_activation=activation)
        return original(x, lstm, package.layers.Dense(2), package=package)

    port = recurrent_port(net("sigmoid"), nn.LSTM)
    report = ported((net("hard_sigmoid"), x), (port, x))
    assert report.module == "rnn"
    assert report.options == {"recurrent_activation": ("'hard_sigmoid'", "'sigmoid'")}
    assert ported((right := net("sigmoid"), x), (port, x)).verdict == "same"
    port.head.bias.data.zero_()
    assert ported((right, x), (port, x)).module == "head"


def test_the_gates_of_a_gru_have_another_order(ported):
    model = original(x := cells(2, 5, 3), layers.GRU(4), layers.Dense(2))
    report = ported((model, x), (recurrent_port(model, nn.GRU), x))
    assert report.module == "rnn"
    assert "swap the first two thirds" in str(report)
    port = recurrent_port(model, nn.GRU, lambda w: np.concatenate([w[4:8], w[:4], w[8:]]))
    assert ported((model, x), (port, x)).verdict == "same"


@pytest.mark.parametrize("width", [2, 24])
def test_a_kernel_that_was_reshaped_is_named_with_the_right_order(ported, width):
    x = cells(1, 6, 6, 3)
    model, conv = original(x, layers.Conv2D(width, 3)), nn.Conv2d(3, width, 3)
    loaded(conv, model.layers[0]).weight.data = torch.tensor(model.get_weights()[0]).view(
        -1, 3, 3, 3
    )
    report = ported((model, x), (nn.Sequential(conv), first(x)))
    assert (report.module, report.cause, report.weights) == ("0", "weights", ("0.weight",))
    assert "was reshaped" in str(report)
    assert "(3, 2, 0, 1)" in str(report)


def functional_port(model, code):
    conv, dense = (layer for layer in model.layers if layer.weights)
    width, features = conv.filters, dense.kernel.shape[0]
    conv, dense = loaded(nn.Conv2d(3, width, 3), conv), loaded(nn.Linear(features, 5), dense)
    return Function(lambda self, x: self.fc(code(self.conv(x))), conv=conv, fc=dense)


@pytest.mark.parametrize(("size", "width"), [(10, 6), (10, 4), (34, 16)])
@pytest.mark.parametrize("is_relu_fused", [False, True])
def test_a_flattening_in_the_models_own_code_gets_its_order(ported, size, width, is_relu_fused):
    x = cells(2, size, size, 3)
    start = [layers.Conv2D(width, 3, activation="relu" if is_relu_fused else None)]
    steps = [layers.ReLU(), layers.MaxPooling2D(), layers.Flatten()][is_relu_fused:]
    model = original(x, *start, *steps, layers.Dense(5))

    def port(*order):
        def code(y):
            return functional.max_pool2d(y.relu(), 2).permute(order).flatten(1)

        return functional_port(model, code), first(x)

    assert ported((model, x), port(0, 2, 3, 1)).verdict == "same"
    report = ported((model, x), port(0, 1, 2, 3))
    assert (report.verdict, report.module, report.old_kind) == ("changes", "", "Flatten")
    assert "x.permute(0, 2, 3, 1)" in str(report)


@pytest.mark.parametrize("is_relu_fused", [False, True])
def test_a_fault_in_the_models_own_code_blames_no_layer(ported, is_relu_fused):
    x, conv = cells(2, 6, 6, 3), layers.Conv2D(4, 3, activation="relu" if is_relu_fused else None)
    steps = [layers.ReLU(), layers.GlobalAveragePooling2D(), layers.Dense(5)][is_relu_fused:]
    model = original(x, conv, *steps)
    report = ported((model, x), (functional_port(model, lambda y: y.tanh().mean((2, 3))), first(x)))
    assert (report.verdict, report.module) == ("changes", "")
    assert re.search("code .* fc", str(report))


def test_a_residual_that_the_code_leaves_out_blames_no_conv(ported):
    x, given = cells(2, 4), keras.Input((4,))
    a, b, c = layers.Dense(4, "relu"), layers.Dense(4), layers.Dense(2)
    model = keras.Model(given, c(layers.ReLU()(layers.Add(name="add")([given, b(a(given))]))))
    own = {n: loaded(nn.Linear(4, d.units), d) for n, d in zip("abc", (a, b, c), strict=True)}
    port = Function(lambda self, x: self.c(self.b(self.a(x).relu()).relu()), **own)
    report = ported((model, x), (port, x))
    assert (report.module, report.old_module) == ("", "add")


@pytest.mark.parametrize("step", ["missing", "extra", "training"])
def test_a_layer_that_only_one_side_runs_is_named(ported, step):
    x = cells(4, 3)
    model = original(x, a := layers.Dense(6), layers.ReLU(), b := layers.Dense(2))
    between = {
        "missing": [],
        "extra": [nn.ReLU(), nn.Tanh()],
        "training": [nn.ReLU(), nn.Dropout()],
    }
    port = nn.Sequential(loaded(nn.Linear(3, 6), a), *between[step], loaded(nn.Linear(6, 2), b))
    report = ported((model, x), (port, x))
    module, said = {
        "missing": ("1", "(ReLU) before it, and the new side does not"),
        "extra": ("2", "has no such layer"),
        "training": ("2", "eval()"),
    }[step]
    assert report.module == module
    assert said in str(report)


def test_another_input_is_not_blamed_on_a_layer(ported):
    x = cells(1, 6, 6, 3)
    model = original(x, layers.Conv2D(4, 3), layers.ReLU())
    port = nn.Sequential(loaded(nn.Conv2d(3, 4, 3), model.layers[0]), nn.ReLU())
    for wrong in (
        first(x) / 255,
        first(x)[:, ::-1].copy(),
        first(x).swapaxes(2, 3),
        x.reshape(1, 3, 6, 6),
    ):
        report = ported((model, x), (port, wrong))
        assert (report.verdict, report.cause, report.module) == ("changes", "input", None)


def test_a_port_may_reach_the_same_result_by_other_steps(ported):
    """It pads both ends and crops one, and leaves the scaling of the input to its caller."""
    x = cells(2, 9, 3)
    model = original(x, layers.Rescaling(0.5), conv := layers.Conv1D(4, 3, padding="causal"))
    conv = loaded(nn.Conv1d(3, 4, 3, padding=2), conv)
    port = Function(lambda self, x: self.conv(x)[..., :-2], conv=conv)
    assert ported((model, x), (port, first(x) / 2)).verdict == "same"


@pytest.mark.parametrize(
    ("fill", "shift", "verdict"), [(0, 0, "same"), (7, 0, "same"), (0, 1, "changes")]
)
def test_cells_that_a_keras_mask_calls_padding_do_not_count(ported, fill, shift, verdict):
    ids = np.int32([[1, 2, 3], [2, 0, 0]])
    model = original(ids, layers.Embedding(4, 5, mask_zero=True))
    table = torch.tensor(model.get_weights()[0]) + shift
    table[0] = fill
    assert ported((model, ids), (nn.Embedding.from_pretrained(table), ids)).verdict == verdict


@pytest.mark.parametrize("is_export_new", [False, True])
def test_a_folded_norm_that_hardly_changes_anything_is_no_fault(ported, is_export_new):
    steps, x = random_net(0)
    conv, norm = steps[:2]
    ones = np.ones_like(norm.weight)
    vars(norm).update(eps=1e-5, weight=ones, variance=ones, bias=0 * ones, mean=0 * ones)
    old, new = ([conv, norm, Step(op="leaky", slope=slope)] for slope in (0.1, 0.2))
    sides = (TorchNet(old), x), (onnx_session(new, x.shape), x)
    report = ported(*(sides if is_export_new else sides[::-1]))
    assert {report.old_module, report.module} == {"torch2", "onnx2"}
