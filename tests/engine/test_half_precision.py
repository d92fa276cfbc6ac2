"""In half precision, NaN stays in its own windows and sums of gradients do not stall."""

import contextlib
import math

import pytest
import tensorflow as tf
import torch
from torch.nn import functional

import rfpad
from tests.support.strategies import STRATEGY_NAMES, forced

HALVES = ["bfloat16", "float16"]


@pytest.fixture(params=STRATEGY_NAMES)
def _every_strategy(request):
    with forced(request.param):
        yield


@pytest.fixture(params=["this CPU", "a kernel that spreads NaN"])
def _every_kernel(request, monkeypatch):
    """Stand in for the CPUs whose half-precision kernels read past a window."""

    def spreading(kernel):
        def run(x, *arguments):
            y = kernel(x, *arguments)
            return y if y.dtype == torch.float32 else y + 0 * x.sum().to(y.dtype).clamp(max=1)

        return run

    if request.param != "this CPU":
        for name in ("conv1d", "conv_transpose1d"):
            monkeypatch.setattr(functional, name, spreading(getattr(functional, name)))


def precision(name, autocast):
    """The dtype to make tensors in, and the context to run them in."""
    half = getattr(torch, name)
    if autocast:
        return torch.float32, torch.autocast("cpu", half)
    return half, contextlib.nullcontext()


@pytest.mark.usefixtures("_every_strategy", "_every_kernel")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", HALVES)
def test_nan_does_not_reach_a_neighbouring_sequence(name, autocast):
    dtype, context = precision(name, autocast)
    x, weight = torch.ones(8, 1, 1000, dtype=dtype), torch.ones(64, 1, 3, dtype=dtype)
    x[1, 0, 0] = math.nan
    with context:
        y, _ = rfpad.conv(x, weight, padding="same", lengths=[251] * 7 + [1000], behavior=5)
    assert y.dtype == getattr(torch, name)
    assert y[0, :, 250].tolist() == [2] * 64
    assert y.isnan().any(1).nonzero().tolist() == [[1, 0], [1, 1]]


@pytest.mark.usefixtures("_every_kernel")
@pytest.mark.parametrize("mapped", [False, True])
def test_nan_reaches_only_the_cells_that_a_transposed_conv_sends_it_to(mapped):
    x, weight = torch.ones(1, 1, 8).bfloat16(), torch.ones(1, 2, 3).bfloat16()
    x[0, 0, 3] = math.nan

    def run(x):
        return rfpad.conv_transpose(x, weight, dilation=2, behavior=5)

    y = torch.vmap(run)(x[None])[0] if mapped else run(x)
    assert y[0].isnan().any(0).nonzero().flatten().tolist() == [3, 5, 7]


@pytest.mark.usefixtures("_every_strategy")
def test_nan_in_the_gradient_of_one_sequence_stays_out_of_the_others():
    x = torch.ones(3, 2, 300, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.ones(1, 2, 3, dtype=torch.bfloat16)
    y, _ = rfpad.conv(x, weight, padding="same", lengths=[251, 251, 300], behavior=5)
    upstream = torch.ones_like(y)
    upstream[1, 0, 0] = math.nan
    y.backward(upstream)
    assert x.grad.isnan().any(1).nonzero().tolist() == [[1, 0], [1, 1]]


# 300 sequences with 9 real cells, and one with 12. A bfloat16 sum of nines stalls before 2,712.
LENGTHS = [12] + [9] * 300


@pytest.mark.parametrize("op", [rfpad.conv, rfpad.conv_transpose])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", HALVES)
def test_torch_sums_the_gradients_of_separate_sequences_in_full_precision(name, autocast, op):
    dtype, context = precision(name, autocast)
    weight = torch.ones(2, 2, 1, dtype=dtype, requires_grad=True)
    bias = torch.ones(2, dtype=dtype, requires_grad=True)
    with forced("per_sequence") as calls, context:
        y, _ = op(torch.ones(301, 2, 12, dtype=dtype), weight, bias, lengths=LENGTHS, behavior=5)
    y.float().sum().backward()
    assert calls
    for gradient in (weight.grad, bias.grad):
        assert gradient.flatten().tolist() == pytest.approx([2712] * gradient.numel(), abs=8)


@pytest.mark.parametrize("strategy", ["per_sequence", "padded"])
@pytest.mark.parametrize("op", [rfpad.conv, rfpad.conv_transpose])
@pytest.mark.parametrize("name", HALVES)
def test_tensorflow_sums_the_gradients_of_weights_in_full_precision(name, op, strategy):
    x, weights = tf.ones((301, 12, 1), name), [tf.ones((1, 1, 1), name), tf.ones((1,), name)]
    with forced(strategy), tf.GradientTape() as tape:
        tape.watch(weights)
        y, _ = op(x, *weights, lengths=LENGTHS, channels_last=True, behavior=5)
    for gradient in tape.gradient(y, weights):
        assert float(tf.reshape(gradient, [])) == pytest.approx(2712, abs=8)
