"""Off the CPU, a model stays batched and nothing is read back. Meta tensors hold no values."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from rfpad.torch import convert, lengths
from tests.support.batches import Function

ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WAVE = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}


def layers():
    attention = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    return nn.Sequential(
        *(nn.Conv1d(4, 8, 3, 2, 1), nn.BatchNorm1d(8), nn.MaxPool1d(2), nn.GroupNorm(2, 8)),
        *(nn.Upsample(scale_factor=2), nn.ReflectionPad1d(2), nn.ConvTranspose1d(8, 8, 4, 2)),
        Function(lambda x, f: f(x.mT).mT.flip(2), f=attention),
        nn.AdaptiveAvgPool1d(1),
    )


MODELS = {
    "layers": (layers, (4, 400)),
    "converted": (lambda: convert(layers(), behavior=5), (4, 400)),
    "wav2vec2": (lambda: hf.Wav2Vec2Model(hf.Wav2Vec2Config(**ENCODER, **WAVE)).eval(), (400,)),
    "ResNet": (lambda: hf.ResNetModel(hf.ResNetConfig(hidden_sizes=[8], depths=[1])), (3, 400, 40)),
}


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.count += isinstance(result, torch.Tensor) and result.is_meta
        return result


@pytest.mark.parametrize("name", MODELS)
def test_the_number_of_kernels_does_not_grow_with_the_batch(name):
    build, shape = MODELS[name]
    model, counts = build().to("meta"), []
    for rows in 3, 12:
        n, x = [400 - 23 * row for row in range(rows)], torch.empty(rows, *shape, device="meta")
        with lengths(model, n, fallback=False), Kernels() as kernels:
            y = model(x)
        counts.append(kernels.count)
        if model.training:
            (y if isinstance(y, torch.Tensor) else y[0]).sum().backward()
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("name", MODELS)
def test_a_model_runs_on_fake_tensors(name):
    build, shape = MODELS[name]
    model = build()
    with torch.no_grad():
        expected = model(torch.ones(3, *shape))[0].shape
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        with lengths(model, [400, 170, 333], fallback=False):
            y = model(torch.empty(3, *shape))
        assert y[0].shape == expected
