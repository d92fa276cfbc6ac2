"""A quick share of `python -m tests.sweep`, and the places where native kernels part ways."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rfpad
from tests.support.backends import NAMES, Backend
from tests.support.cases import random_case
from tests.support.reference import reference
from tests.support.shared import ROOT
from tests.sweep import assert_close, check_case

INF, NAN = np.inf, np.nan


@settings(max_examples=200)
@given(st.integers(0, 2**32))
def test_the_backends_agree_with_the_definition_and_each_other(seed):
    check_case(seed, [Backend(name) for name in NAMES])


SWEEP = """
import sys, torch
from tests import sweep
from tests.support.forks import in_forks

def run():
    # The last case has a kernel of 1 x 1 and a stride of 1 x 2. oneDNN gets its gradient wrong.
    assert not sweep.main(400) | sweep.main(1, 4912)

assert "tensorflow" not in sys.modules  # It reads the variable as it is imported.
in_forks(*[({"TF_ENABLE_ONEDNN_OPTS": setting}, run) for setting in "01"])
"""


def test_the_backends_agree_with_and_without_onednn():
    done = subprocess.run([sys.executable, "-c", SWEEP], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("400 passed, 0 failed") == 2


@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_torchs_gradients_pass_gradcheck(seed):
    import torch

    op, arguments = random_case(seed, dtypes=["float64"], wild=False)
    torch.manual_seed(seed)
    names = [name for name in ("x", "weight", "bias") if arguments.get(name) is not None]
    inputs = [torch.randn(arguments[name].shape).double().requires_grad_() for name in names]

    def run(*tensors):
        result = getattr(rfpad, op)(**arguments | dict(zip(names, tensors, strict=True)))
        return (result[0] if "lengths" in arguments else result).clamp(min=-1e3)

    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("seed", range(24))
def test_one_tensorflow_trace_serves_every_batch_size_and_length(seed, xla):
    import tensorflow as tf

    op, arguments = random_case(seed, dtypes=["float32"])
    x, lengths = arguments.pop("x"), arguments.pop("lengths", None)
    signature = [tf.TensorSpec([None, x.shape[1]] + [None] * (x.ndim - 2))]
    signature += [tf.TensorSpec([None, *np.shape(lengths)[1:]], tf.int32)] * bool(lengths)

    @tf.function(input_signature=signature, jit_compile=xla)
    def traced(x, *lengths):
        return getattr(rfpad, op)(x, lengths=lengths[0] if lengths else None, **arguments)

    for rows, cells in ((3, 99), (1, 2), (1, 1)):
        part = x[:rows, :, :cells]
        if lengths:
            limit = part.shape[2 : 2 + np.size(lengths[0])]
            clamped = np.minimum(lengths[:rows], limit).tolist()
            y, out_lengths = traced(part, clamped)
            expected, expected_lengths = reference(op, part, lengths=clamped, **arguments)
            assert out_lengths.numpy().tolist() == expected_lengths
        else:
            y, (expected, _) = traced(part), reference(op, part, **arguments)
        assert_close(y.numpy(), expected, exact=op.endswith("max_pool"))


@pytest.mark.parametrize("bad", [-1, 3])
def test_a_tensorflow_graph_refuses_a_length_that_does_not_fit(bad):
    import tensorflow as tf

    def pool(x, lengths):
        return rfpad.max_pool(x, 1, lengths=lengths, behavior=5)[0]

    x, lengths = tf.ones((2, 1, 2)), tf.constant([2, bad])
    for function in (pool, lambda x, n: rfpad.masking.mask(n, x), rfpad.masking.moments):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"above the size.*fault.*1"):
            tf.function(function)(x, lengths)
    with_xla = tf.function(pool, jit_compile=True)
    np.testing.assert_array_equal(with_xla(x, lengths), [[[1, 1]], [[np.nan, np.nan]]])
    with pytest.raises(ValueError, match="int32 depends on a mask or on lengths"):
        with_xla(tf.cast(x, tf.int32), lengths)


def cube(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 7 - 3


TRAPS = {
    "max keeps NaN": ("max_pool", {"x": np.float32([[[1, NAN, 3, 2]]]), "kernel": 2}),
    "max keeps -inf": ("max_pool", {"x": np.float32([[[-INF, -INF, 3, 2]]]), "kernel": 2}),
    "global max keeps NaN": ("global_max_pool", {"x": np.float32([[[1, NAN, 3]]])}),
    "3-D max in float64": ("max_pool", {"x": cube(1, 1, 3, 4, 4).astype(float), "kernel": 2}),
    "3-D max in float16": ("max_pool", {"x": np.float16(cube(1, 1, 3, 4, 4)), "kernel": 2}),
    "dilated strided pool": ("avg_pool", {"x": cube(1, 1, 9), "kernel": 2, "dilation": 2}),
    "stride above the window": ("max_pool", {"x": cube(1, 1, 9), "kernel": 2, "stride": 4}),
    "padding above half the kernel": ("avg_pool", {"x": cube(1, 1, 4), "kernel": 3, "padding": 2}),
    "short 3-D mean": ("avg_pool", {"x": cube(1, 1, 1, 2, 2), "kernel": 3, "padding": 1}),
    "float16 mean": ("avg_pool", {"x": np.full((1, 1, 4), 60000, np.float16), "kernel": 4}),
    "float16 global mean": ("global_avg_pool", {"x": np.full((1, 1, 4), 60000, np.float16)}),
    "1-D max of integers": ("max_pool", {"x": np.int8(cube(1, 1, 5)), "kernel": 2, "padding": 1}),
    "3-D max of many bytes": ("max_pool", {"x": np.int8(cube(1, 1, 7, 7, 7)), "kernel": 2}),
    "depthwise, stride with dilation": (
        "conv",
        {
            "x": cube(1, 2, 9, 9),
            "weight": cube(2, 1, 2, 2),
            "groups": 2,
            "stride": 2,
            "dilation": 2,
        },
    ),
    "grouped 3-D conv": (
        "conv",
        {"x": cube(1, 4, 3, 3, 3), "weight": cube(2, 2, 2, 2, 2), "groups": 2},
    ),
    "3-D same, stride above the kernel": (
        "conv",
        {
            "x": cube(1, 1, 8, 8, 8),
            "weight": cube(1, 1, 1, 1, 1),
            "stride": 4,
            "padding": "same_upper",
        },
    ),
    "empty batch": ("conv", {"x": cube(0, 1, 5), "weight": cube(2, 1, 3)}),
    "empty output": ("conv", {"x": cube(1, 1, 2), "weight": cube(2, 1, 3)}),
    "transposed, dilated and grouped": (
        "conv_transpose",
        {"x": cube(1, 2, 4), "weight": cube(2, 1, 3), "groups": 2, "stride": 2, "dilation": 3},
    ),
}


@pytest.mark.parametrize("name", TRAPS)
def test_a_case_that_a_native_kernel_gets_wrong_or_refuses_is_right(backend, name):
    op, arguments = TRAPS[name]
    y, _ = backend.run(op, **arguments, behavior=5)
    assert_close(y, reference(op, **arguments, behavior=5)[0], exact=op.endswith("max_pool"))


@pytest.fixture(params=["torch", "tensorflow"])
def framework(request):
    return Backend(request.param)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("op", ["max_pool", "global_max_pool"])
def test_a_tie_in_a_max_sends_the_gradient_to_the_first_cell(framework, op, rank):
    x, upstream = np.ones((1, 1, *[2] * rank), np.float32), np.ones((1, 1, *[1] * rank), np.float32)
    layer = {"kernel": 2} if op == "max_pool" else {}
    found = framework.gradients(op, upstream, x=x, **layer, behavior=5)["x"]
    assert found.ravel().tolist() == [1] + [0] * (2**rank - 1)


def test_nan_past_a_length_reaches_no_gradient(framework):
    call = {"x": [[[1, 2, NAN]]], "weight": [[[3, 4]]], "padding": "same", "lengths": [2]}
    found = framework.gradients("conv", np.ones((1, 1, 3), np.float32), **call, behavior=5)
    assert found["x"].tolist() == [[[3, 7, 0]]]
    assert found["weight"].tolist() == [[[3, 2]]]


def test_a_window_of_minus_infinity_keeps_its_gradient_out_of_other_windows(framework):
    x = np.ones((1, 2, 2, 4, 2), np.float32)
    x[:, :, :, 2:] = -INF
    upstream = np.zeros((1, 1, 1, 2, 2), np.float32)
    upstream[:, :, :, 1] = 1
    found = framework.gradients("max_pool", upstream, x=x, kernel=2, channels_last=True, behavior=5)
    assert not found["x"][:, :, :, :2].any()


def test_autograph_leaves_the_ops_alone(monkeypatch):
    import tensorflow as tf

    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")
    traced = tf.function(lambda x: rfpad.conv(x, tf.ones((1, 1, 2)), behavior=5))
    assert traced(tf.ones((1, 1, 3))).numpy().tolist() == [[[2, 2]]]


def test_per_sample_gradients_work_with_lengths():
    import torch

    def total(x, length):
        return rfpad.avg_pool(x[None], 2, lengths=length[None], behavior=5)[0].sum()

    found = torch.vmap(torch.func.grad(total))(torch.ones(2, 1, 4), torch.tensor([4, 2]))
    assert found.tolist() == [[[0.5] * 4], [[0.5, 0.5, 0, 0]]]
    assert torch.func.grad(total)(torch.ones(1, 4), torch.tensor(2)).tolist() == [[0.5, 0.5, 0, 0]]


def test_a_large_channels_last_image_of_bytes_has_a_max(backend):
    x = np.arange(800).reshape(1, 20, 20, 2).astype(np.uint8)
    y, _ = backend.run("max_pool", x=x, kernel=2, channels_last=True, behavior=5)
    np.testing.assert_array_equal(y, x.reshape(1, 10, 2, 10, 2, 2).max((2, 4)))


def test_a_mean_whose_window_is_longer_than_the_input_has_the_right_gradient(framework):
    call = {"x": np.ones((1, 1, 4), np.float32), "kernel": 5, "stride": 1, "padding": "same"}
    found = framework.gradients("avg_pool", np.float32([[[0, 4, 0, 0]]]), **call, behavior=5)
    assert found["x"].tolist() == [[[1, 1, 1, 1]]]


def test_a_window_may_hold_only_padding(backend):
    x, weight = np.ones((3, 2, 2, 2), np.float32), np.ones((2, 2, 3, 1), np.float32)
    options = {"stride": (1, 4), "padding": [(0, 1), (2, 2)], "behavior": 5}
    y = rfpad.conv(backend.array(x), backend.array(weight), **options)
    assert backend.values(y) == [[[[0, 0]]] * 2] * 3
