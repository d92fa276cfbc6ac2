"""On an accelerator, an op reads nothing back to the host.

Meta and fake tensors stand in for a device. They hold no values, so any read would raise.
"""

import contextlib

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import rfpad

WINDOW = {"stride": 2, "padding": "same"}
OPS = {
    "conv": (lambda x, w, **o: rfpad.conv(x, w, **WINDOW, **o), (5, 4)),
    "reflect": (lambda x, w, **o: rfpad.conv(x, w, padding=1, padding_mode="reflect", **o), (9, 7)),
    "same_upper": (lambda x, w, **o: rfpad.conv(x, w, stride=2, padding="same_upper", **o), (5, 4)),
    "conv_transpose": (lambda x, w, **o: rfpad.conv_transpose(x, w, **WINDOW, **o), (18, 14)),
    "max_pool": (lambda x, w, **o: rfpad.max_pool(x, 3, **WINDOW, **o), (5, 4)),
    "avg_pool": (lambda x, w, **o: rfpad.avg_pool(x, 2, ceil_mode=True, **o), (5, 4)),
    "global_max_pool": (lambda x, w, **o: rfpad.global_max_pool(x, **o), (1, 1)),
    "global_avg_pool": (lambda x, w, **o: rfpad.global_avg_pool(x, **o), (1, 1)),
}


@pytest.fixture(params=["meta", "fake"])
def device(request):
    is_fake = request.param == "fake"
    with FakeTensorMode() if is_fake else contextlib.nullcontext():
        yield "cpu" if is_fake else "meta"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lengths_at", ["host", "device"])
@pytest.mark.parametrize("op", OPS)
def test_an_op_with_lengths_reads_no_value(device, op, lengths_at, dtype):
    run, sizes = OPS[op]
    x = torch.empty(3, 2, 9, 7, device=device, dtype=dtype, requires_grad=True)
    weight = torch.empty(2, 2, 3, 3, device=device, dtype=dtype, requires_grad=True)
    lengths = torch.tensor(
        [[9, 7], [4, 1], [0, 5]], device=device if lengths_at == "device" else "cpu"
    )
    for behavior in (1, 5):
        y, out_lengths = run(x, weight, lengths=lengths, behavior=behavior)
        assert (y.shape, out_lengths.shape) == ((3, 2, *sizes), (3, 2))
        assert out_lengths.device == lengths.device
        assert torch.autograd.grad(y.sum(), x)[0].shape == x.shape


def test_masks_and_moments_read_no_value(device):
    x, lengths = torch.empty(3, 2, 9, device=device), torch.tensor([9, 4, 0], device=device)
    assert rfpad.masking.mask(lengths, x).shape == (3, 1, 9)
    assert rfpad.masking.moments(x, lengths)[1].shape == (3, 2, 1)


@pytest.mark.parametrize("length", [-1, 4])
def test_a_device_refuses_a_length_that_is_out_of_range(monkeypatch, length):
    monkeypatch.setattr("rfpad_torch.is_checked_on_device", lambda lengths: True)
    x = torch.tensor([[[1.0, 2, 3]]])
    assert rfpad.global_max_pool(x, lengths=torch.tensor([2]), behavior=5)[0].item() == 2
    with pytest.raises(IndexError):
        rfpad.global_max_pool(x, lengths=torch.tensor([length]), behavior=5)


SPECIAL = np.float32([[[1], [np.nan], [-np.inf], [-np.inf], [-3.4028235e38], [-np.inf], [2], [5]]])


def test_a_max_pool_in_tensorflow_reads_no_value_from_a_device(monkeypatch):
    import tensorflow as tf

    x = tf.constant(SPECIAL)
    with monkeypatch.context() as patch:
        patch.setattr("rfpad_tensorflow.pools.is_on_host", lambda x: False)
        for name in ("numpy", "_numpy", "__bool__", "__float__"):
            patch.setattr(type(x), name, lambda x: pytest.fail("a value was read"), raising=False)
        y = rfpad.max_pool(x, 2, channels_last=True, behavior=5)
    np.testing.assert_array_equal(y, SPECIAL[:, [1, 2, 4, 7]])


@pytest.mark.parametrize("has_gpu", [False, True])
@pytest.mark.parametrize("start", [0, 2, 4, 6])
def test_a_traced_max_pool_keeps_special_values(monkeypatch, has_gpu, start):
    import tensorflow as tf

    monkeypatch.setattr("rfpad_tensorflow.pools.has_gpu", lambda: has_gpu)
    pool = tf.function(lambda x: rfpad.max_pool(x, 2, channels_last=True, behavior=5))
    for x in (SPECIAL[:, start:], SPECIAL[:, start : start + 2]):
        np.testing.assert_array_equal(pool(x), x.reshape(1, -1, 2, 1).max(2))
        types = {op.type for op in pool.get_concrete_function(x).graph.get_operations()}
        assert any(name.endswith("If") for name in types) != has_gpu


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int8", "int32"])
def test_a_max_pool_uses_only_kernels_that_tensorflow_has_for_a_gpu(dtype):
    import tensorflow as tf
    from tensorflow.python.framework import kernels

    def gpu_dtypes(op):
        found = kernels.get_registered_kernels_for_op(op).kernel
        limits = [each for k in found if k.device_type == "GPU" for each in k.constraint]
        return {t for each in limits if each.name == "T" for t in each.allowed_values.list.type}

    if not gpu_dtypes("MaxPool"):
        pytest.skip("this build of TensorFlow lists no GPU kernels")
    pool = tf.function(lambda x: rfpad.max_pool(x, 3, padding=1, channels_last=True, behavior=5))
    graph = pool.get_concrete_function(tf.TensorSpec([2, 9, 9, 1], dtype)).graph.as_graph_def()
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    used = {(node.op, node.attr["T"].type) for node in nodes if "T" in node.attr}
    # Shapes are int32, which TensorFlow keeps on the host.
    exempt = (tf.int32.as_datatype_enum, tf.bool.as_datatype_enum)
    used = {(op, t) for op, t in used if op == "MaxPool" or (t not in exempt and op != "Identity")}
    assert any(op == "MaxPool" for op, _ in used)
    assert [(op, t) for op, t in used if t not in gpu_dtypes(op)] == []
