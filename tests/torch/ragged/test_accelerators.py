"""Off the CPU, a model stays batched and nothing is read back. Meta tensors hold no values."""

import contextlib
import math

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.counts import Counts, simulated_device
from benchmarks.models import NARROW
from rfpad.torch import batch_dependence, convert, lengths, with_lengths
from rfpad.torch.arithmetic import pools, resizing, slicing
from rfpad.torch.ragged.dispatch import draws, strategy
from rfpad.torch.ragged.rules import resampling
from rfpad.torch.ragged.values.device import relation
from rfpad_torch import modes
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


def first(y):
    return y if isinstance(y, torch.Tensor) else y[0]


def test_the_counts_tell_kernels_uploads_and_reads_apart():
    with simulated_device(), Counts() as counts:
        x = torch.tensor([1.0, -2.0], device="meta") + torch.ones(2).to("meta", non_blocking=True)
        assert (x.view(2, 1).relu().sum().item(), x[x < 0].tolist()) == (2, [-1])
    assert (counts.kernels, counts.uploads, counts.waiting_uploads, counts.reads) == (4, 2, 1, 3)


@pytest.mark.parametrize("spec", NARROW, ids=lambda spec: spec.name)
@torch.no_grad()
def test_a_whole_model_is_right_and_asks_little_more_of_a_device_than_the_stock_one(spec):
    torch.manual_seed(0)
    model, n = spec.build().eval().double(), spec.lengths(0.6)
    x = spec.input(n)
    x = x if spec.takes_tokens else x.double()
    alone = [first(model(row)) for row in spec.sequences(x, n)[-2:]]
    with simulated_device():
        model, x, arguments = model.to("meta"), x.to("meta"), spec.arguments(n, "meta")
        with Counts() as stock:
            model(x, **arguments)
        for _ in range(2):  # the first call also learns how the model reads its arguments
            with Counts() as ours, lengths(model, n, fallback=False):
                y = first(model(x, **arguments))
        y = y.cpu()
    for row, expected in zip(y[-2:].split(1), alone, strict=True):
        found = row[tuple(map(slice, expected.shape))]
        assert (found - expected).norm() < 1e-9 * expected.norm()
    assert stock.kernels < ours.kernels <= 1.5 * stock.kernels
    assert ours.uploads <= 2
    assert ours.waiting_uploads == 0
    assert ours.reads <= stock.reads + x.is_floating_point()  # That one looks for NaN.


def test_a_mask_that_disagrees_raises_in_a_first_call_and_fails_on_the_device_later():
    class Masked(nn.Module):
        def forward(self, x, attention_mask):
            return x * attention_mask

    def call(first_row):
        mask = torch.tensor([first_row, [1, 1, 1]]).to("meta")
        with lengths(model, [2, 3]):
            model(torch.ones(2, 3).to("meta"), attention_mask=mask)

    model = Masked()
    with simulated_device():
        for _ in range(2):
            with pytest.raises(ValueError, match="marks cells as real"):
                call([0, 1, 1])
        call([1, 1, 0])
        with pytest.raises(RuntimeError, match="marks cells as real"):
            call([0, 1, 1])


@pytest.mark.parametrize("is_converted", [False, True])
def test_huge_numbers_in_the_padding_reach_no_value_or_gradient_on_a_device(is_converted):
    def model_on(device):
        torch.manual_seed(0)
        model = nn.Sequential(
            Function(lambda x: x + 3e38 * (x == 0)),  # only the padding is 0
            *(nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1), nn.AvgPool1d(2), nn.Conv1d(4, 4, 3, 2)),
            *(nn.MaxPool1d(3, 2, 1), nn.Conv1d(4, 4, 1), nn.ConvTranspose1d(4, 4, 4, 2, 1)),
        )
        nn.init.ones_(model[1].weight)
        return (convert(model, behavior=5) if is_converted else model).to(device)

    n, model = [40, 13, 27], model_on("cpu")
    x = torch.where(
        torch.arange(40) < torch.tensor(n).view(3, 1, 1), torch.rand(3, 4, 40), math.nan
    )
    total = sum(model(row[None, :, :length]).sum() for row, length in zip(x, n, strict=True))
    expected = [total, total, *torch.autograd.grad(total, [*model.parameters()])]
    with simulated_device():
        model = model_on("meta")
        with lengths(model, n, axes=2, fallback=False):
            with torch.no_grad():
                inferred = model(x.to("meta")).sum()
            total = model(x.to("meta")).sum()
        found = [inferred, total, *torch.autograd.grad(total, [*model.parameters()])]
        found = [tensor.cpu() for tensor in found]
    torch.testing.assert_close(found, expected)


@given(
    st.lists(st.integers(0, 5000), min_size=1, max_size=9),
    st.integers(-40, 40),
    st.integers(-4, 8).map(lambda a: (a, 1)) | st.integers(2, 64).map(lambda c: (1, c)),
)
def test_the_lengths_after_a_stride_or_an_upsampling_follow_from_the_inputs(n, offset, factors):
    known = np.array(n)
    wanted = (factors[0] * known + offset) // factors[1]
    a, b, c = relation(known, wanted)
    assert ((a * known + b) // c).tolist() == wanted.tolist()


def test_lengths_that_follow_from_no_others_have_no_relation():
    assert relation(np.array([10, 20, 30, 30]), np.array([1, 2, 3, 4])) is None
    assert relation(np.array([10, 20, 30]), np.array([1, 9, 3])) is None


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("bicubic", {"align_corners": True}),
        ("bicubic", {"antialias": True}),
        ("bilinear", {"antialias": True}),
        ("area", {}),
    ],
)
@pytest.mark.parametrize("scale", [0.13, 0.7, 2.3])
def test_resizing_a_long_axis_takes_work_in_step_with_its_length(mode, options, scale, monkeypatch):
    def resize(x):
        return functional.interpolate(x, scale_factor=(1, scale), mode=mode, **options)

    def counted(x, axis, cells):
        picked.append(cells.shape[1])
        return slicing.take(x, axis, cells)

    def probed(call, signals, *rest, original=resampling._Interpolation._on_one_axis):
        assert len(signals) < 200
        return original(call, signals, *rest)

    monkeypatch.setattr(strategy, "may_skip_padding", lambda batch, x: False)
    monkeypatch.setattr(resampling._Interpolation, "_on_one_axis", probed)
    for module in pools, resizing:
        monkeypatch.setattr(module, "take", counted)
    picked = []
    model, n, x = Function(resize), [5000, 1237, 15], torch.randn(3, 1, 2, 5000).double()
    with lengths(model, n, axes=3, fallback=False):
        y = model(x)
    assert 0 < sum(picked) < 200 * y.shape[-1]
    for row, length in enumerate(n):
        alone = resize(x[row : row + 1, ..., :length])
        torch.testing.assert_close(y[row : row + 1, ..., : alone.shape[-1]], alone)


def test_resizing_under_autocast_gives_the_type_that_it_gives_alone():
    def upsampled(x, *args):
        """As CUDA's autocast does. That of the CPU leaves the type alone."""
        return torch.ops.aten.upsample_nearest1d.default(x.float(), *args)

    model, x = nn.Upsample(scale_factor=2), torch.ones(2, 1, 6, dtype=torch.bfloat16)
    with torch.library._scoped_library("aten", "IMPL") as library, torch.autocast("cpu"):
        library.impl(
            "upsample_nearest1d", torch.autocast("cpu", enabled=False)(upsampled), "AutocastCPU"
        )
        with lengths(model, [6, 3], axes=2, fallback=False):
            y = model(x)
        assert y.dtype == model(x).dtype == torch.float32


@pytest.mark.parametrize("kind", [torch.cuda, torch.xpu])
def test_a_trial_puts_back_the_random_state_of_each_device(kind, monkeypatch):
    states = ["first device", "second device"]
    monkeypatch.setattr(kind, "is_initialized", lambda: True)
    monkeypatch.setattr(kind, "get_rng_state_all", states.copy)
    monkeypatch.setattr(kind, "set_rng_state_all", lambda new: states.__setitem__(slice(2), new))
    with draws.kept():
        states[1] = "after a draw"
    assert states == ["first device", "second device"]


class WithoutFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_cpu:
            assert result.dtype != torch.float64, func
        return result


def scaled(x, conv):
    y = functional.interpolate(conv(x), scale_factor=0.7, mode="linear")
    return y.sum(2) / y.shape[2] ** 0.5


@pytest.mark.parametrize(("lacking", "home"), [((), "cpu"), ((), "meta"), (("meta",), "cpu")])
def test_with_lengths_reads_nothing_back_and_needs_no_float64(lacking, home, monkeypatch):
    monkeypatch.setattr(modes, "_WITHOUT_FLOAT64", lacking)
    model, x, n = Function(scaled, conv=nn.Conv1d(2, 2, 3)), torch.randn(3, 2, 32), [32, 12, 22]
    alone = torch.cat([model(row[None, :, :length]) for row, length in zip(x, n, strict=True)])
    module = with_lengths(model.eval(), x, axes=2)
    with simulated_device(), WithoutFloat64() if lacking else contextlib.nullcontext():
        module, x, n = module.to("meta"), x.to("meta"), torch.tensor(n).to(home)
        with Counts() as counts:
            y = module(x, n)[0]
        torch.testing.assert_close(y.cpu(), alone)
    assert counts.reads == 0
    assert lacking or (counts.uploads, counts.waiting_uploads) == (home == "cpu", 0)


def test_batch_dependence_switches_tf32_off_for_its_runs():
    seen = []

    def note(x):
        seen.append((torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()))
        return x.tanh()

    torch.set_float32_matmul_precision("high")
    try:
        batch_dependence(Function(note), torch.ones(2, 1, 4), [4, 2], axes=2)
        note(torch.ones(1))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(seen[:-1]) == {(False, "highest")}
    assert seen[-1] == (True, "high")
