"""A Keras application against a port, and two pretrained models against their exports."""

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import skimage.data
import torch
import transformers
from torch import nn
from torch.nn import functional

import rfpad
import rfpad.torch
from tests.support.planted import fault_in_module, fault_in_node
from tests.support.ports import record
from tests.support.shared import unavailable

pytestmark = pytest.mark.survey


def photo(size):
    """A cat, as `[1, size, size, 3]`."""
    step = 300 // size
    return np.float32(skimage.data.chelsea()[None, ::step, ::step][:, :size, :size] / 127.5 - 1)


class Unit(nn.Module):
    """A conv and its batch norm, with the weights of the next two such layers of Keras."""

    def __init__(self, layers):
        super().__init__()
        conv, norm = next(layers), next(layers)
        is_depthwise = isinstance(conv, keras.layers.DepthwiseConv2D)
        kernel = torch.tensor(conv.get_weights()[0])
        kernel = kernel.permute((2, 3, 0, 1) if is_depthwise else (3, 2, 0, 1))
        width, groups = len(kernel), len(kernel) if is_depthwise else 1
        sizes = kernel.shape[1] * groups, width, conv.kernel_size, conv.strides
        self.conv = rfpad.torch.Conv2d(*sizes, "same_upper", groups=groups, bias=False, behavior=5)
        self.conv.weight.data, self.norm = kernel.contiguous(), nn.BatchNorm2d(width, 1e-3)
        for own, weight in zip(self.norm.state_dict().values(), norm.get_weights(), strict=False):
            own.copy_(torch.tensor(weight))

    def forward(self, x):
        return self.norm(self.conv(x))


class Block(nn.Module):
    def __init__(self, layers, *, expands):
        super().__init__()
        self.expand = Unit(layers) if expands else None
        self.depthwise, self.act, self.project = Unit(layers), nn.ReLU6(), Unit(layers)

    def forward(self, x):
        y = functional.relu6(self.expand(x)) if self.expand else x
        y = self.project(self.act(self.depthwise(y)))
        return x + y if y.shape == x.shape and self.expand else y


class MobileNetV2(nn.Module):
    def __init__(self, original):
        super().__init__()
        layers = (layer for layer in original.layers if layer.weights)
        self.stem = Unit(layers)
        self.blocks = nn.Sequential(*(Block(layers, expands=index > 0) for index in range(17)))
        self.top = Unit(layers)
        kernel, bias = map(torch.tensor, next(layers).get_weights())
        self.head = nn.Linear(*kernel.shape)
        self.head.load_state_dict({"weight": kernel.T, "bias": bias})

    def forward(self, x):
        x = self.blocks(functional.relu6(self.stem(x)))
        return self.head(functional.relu6(self.top(x)).mean((2, 3))).softmax(1)


def test_mobilenet_v2_is_same_as_its_port_and_faults_in_that_are_traced(tmp_path):
    keras.utils.set_random_seed(0)
    original, x = keras.applications.MobileNetV2((96, 96, 3), 0.35, weights=None), photo(96)
    rng = np.random.default_rng(0)
    for layer in original.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0  # One call in training mode then gives it this batch's statistics.
            layer.gamma.assign(rng.uniform(0.3, 0.9, layer.gamma.shape))
            layer.beta.assign(rng.uniform(0.2, 1.0, layer.beta.shape))
    original.layers[-1].bias.assign(rng.normal(size=1000))
    original(np.concatenate([x, -x, x[:, ::-1], x[..., ::-1]]), training=True)
    old, port = record(tmp_path / "old", original, x), MobileNetV2(original).eval()
    x = x.transpose(0, 3, 1, 2)
    new = record(tmp_path / "new", port, x)
    assert rfpad.compare(old, new).verdict == rfpad.compare(new, old).verdict == "same"
    for seed in range(8):
        with fault_in_module(port, np.random.default_rng(seed)) as (name, what):
            new = record(tmp_path / f"new{seed}", port, x)
        assert (report := rfpad.compare(old, new)).module == name, f"{name} {what}\n{report}"
        assert rfpad.compare(new, old).old_module == name


def pretrained(kind, name):
    try:
        return kind.from_pretrained(name).eval()
    except OSError:
        return unavailable(f"{name} cannot be downloaded from Hugging Face")


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_resnet_50_and_wav2vec2_are_same_as_their_exports_and_19_of_20_faults_are_traced(tmp_path):
    time = np.arange(8000, dtype=np.float32)[None] / 16000
    models = {
        "microsoft/resnet-50": (
            transformers.ResNetForImageClassification,
            photo(96).transpose(0, 3, 1, 2),
        ),
        "facebook/wav2vec2-base-960h": (
            transformers.Wav2Vec2ForCTC,
            np.sin(2000 * time + 4000 * time**2) * np.sin(20 * time),
        ),
    }
    rng, missed = np.random.default_rng(0), []
    for name, (kind, x) in models.items():
        model, file = pretrained(kind, name), tmp_path / "model.onnx"
        torch.onnx.export(model, (torch.tensor(x),), file, dynamo=False)
        graph = onnx.load(file)
        file.unlink()
        original = record(tmp_path / "torch", model, x)
        export = record(tmp_path / "onnx", session(graph), x)
        assert rfpad.compare(original, export).verdict == "same"
        assert rfpad.compare(export, original).verdict == "same"
        for is_in_export in [False] * 7 + [True] * 3:  # A session takes long to make.
            with (
                fault_in_node(graph, rng) if is_in_export else fault_in_module(model, rng)
            ) as fault:
                wrong = record(tmp_path / "wrong", session(graph) if is_in_export else model, x)
            report = rfpad.compare(original if is_in_export else export, wrong)
            print(*fault, "->", report.verdict, report.module)
            if layer_of(report.module or "") != layer_of(fault[0]):
                missed.append((fault, report))
    assert len(missed) <= 1, missed


def layer_of(name):
    """The exporter names a node by the path of its module, and its op."""
    return name.rpartition("/")[0] or name
