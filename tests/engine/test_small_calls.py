"""A small call that is repeated skips its checks, and must still keep every promise."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rfpad
from rfpad.engine import strategies
from tests.support.backends import Backend


@pytest.fixture(params=["torch", "tensorflow"], scope="module")
def backend(request):
    return Backend(request.param)


def run(backend, op, x, lengths, *arguments, **options):
    """Call an op in the backend's own layout, on channels-first arrays."""
    last = backend.name == "tensorflow"
    x = backend.array(np.moveaxis(x, 1, -1) if last else x)
    if op is rfpad.conv:
        arguments = [backend.array(arguments[0].T if last else arguments[0])]
    y, out = op(x, *arguments, lengths=backend.array(lengths), channels_last=last, **options)
    assert np.asarray(out).dtype == lengths.dtype
    return (np.moveaxis(y, -1, 1) if last else np.asarray(y)).tolist(), np.asarray(out).tolist()


@settings(max_examples=60)
@given(
    op=st.sampled_from([rfpad.conv, rfpad.max_pool]),
    batches=st.lists(st.lists(st.integers(0, 6), min_size=3, max_size=3), min_size=3, max_size=3),
    kernel=st.integers(1, 7),
    stride=st.integers(1, 3),
    padding=st.sampled_from(["same", "causal", "valid", 1]),
    dtype=st.sampled_from([np.int32, np.int64]),
)
def test_each_repeat_gives_what_numpy_gives(backend, op, batches, kernel, stride, padding, dtype):
    strategies.small_calls.clear()
    window = np.ones((1, 2, kernel), np.float32) if op is rfpad.conv else kernel
    options = {"stride": stride, "padding": padding, "behavior": 5}
    for lengths in np.array(batches, dtype):
        x = -np.arange(36, dtype=np.float32).reshape(3, 2, 6)
        x = np.where(np.arange(6) < lengths[:, None, None], x, np.float32("nan"))
        expected, out_lengths = op(x, window, lengths=lengths, **options)
        found = run(backend, op, x, lengths, window, **options)
        assert found == (expected.tolist(), out_lengths.tolist())
    assert len(strategies.small_calls) == 1


@pytest.mark.parametrize("length", [-1, 4])
def test_a_repeat_still_refuses_a_length_that_is_out_of_range(backend, length):
    x = np.ones((2, 1, 3), np.float32)
    run(backend, rfpad.max_pool, x, np.array([3, 2]), 2, behavior=5)
    with pytest.raises(ValueError, match=f"lengths is {length} for sequence 1"):
        run(backend, rfpad.max_pool, x, np.array([3, length]), 2, behavior=5)


def test_a_repeat_still_checks_its_weights_and_follows_its_behavior():
    x, weight, lengths = torch.ones(1, 1, 3), torch.ones(1, 1, 3), torch.tensor([2])
    for behavior, expected in [(5, [2, 2, 0]), (5, [2, 2, 0]), (1, [2, 3, 2])]:
        y, _ = rfpad.conv(x, weight, padding=1, lengths=lengths, behavior=behavior)
        assert y.tolist() == [[expected]]
    with pytest.raises(TypeError, match="weight is float64"):
        rfpad.conv(x, weight.double(), padding=1, lengths=lengths, behavior=5)


def test_a_call_that_was_prepared_for_inference_trains_and_keeps_no_tensor():
    x, lengths = torch.tensor([[[1.0, 2, torch.nan]]]), torch.tensor([2])
    weight = torch.ones(1, 1, 1, requires_grad=True)
    strategies.small_calls.clear()
    with torch.inference_mode():
        rfpad.conv(x, weight, lengths=lengths, behavior=5)
    rfpad.conv(x, weight, lengths=lengths, behavior=5)[0].sum().backward()
    assert weight.grad.item() == 3
    references = [weakref.ref(each) for each in (x, weight, lengths)]
    del x, weight, lengths
    gc.collect()
    assert [each() for each in references] == [None] * 3
