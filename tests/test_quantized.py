import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rfpad import quantized
from tests.support.cases import OPS, channels_last, random_case
from tests.support.reference import reference


@settings(max_examples=120)
@given(seed=st.integers(0, 2**32), dtype=st.sampled_from([np.int8, np.uint8]), last=st.booleans())
def test_each_op_is_the_float_op_around_the_zero_point(backend, seed, dtype, last):
    op, arguments = random_case(seed, ops=[op for op in OPS if op != "conv_transpose"])
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)

    def draw(shape=()):
        return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)

    x, point = draw(arguments["x"].shape), int(draw())
    given, centred = {"x": x, "zero_point": point}, {"x": x.astype(float) - point}
    if op == "conv":
        weight = draw(arguments["weight"].shape)
        points, bias = draw(len(weight)), rng.integers(-9999, 9999, len(weight), np.int32)
        given |= {"weight": weight, "weight_zero_point": points, "bias": bias}
        centred |= {"weight": (weight.T.astype(float) - points).T, "bias": bias}
    expected, lengths = reference(op, **arguments | centred)
    if op != "conv":
        expected = np.clip(np.rint(expected) + point, limits.min, limits.max)

    call = channels_last(arguments | given) if last else arguments | given
    y, out_lengths = backend.run(getattr(quantized, op), **call)
    assert (y.dtype, out_lengths) == (np.int32 if op == "conv" else dtype, lengths)
    np.testing.assert_array_equal(np.moveaxis(y, -1, 1) if last else y, expected)


def test_padding_is_worth_the_zero_point(backend):
    call = {"x": np.uint8([[[5]]]), "zero_point": 100, "kernel": 2, "padding": [(1, 0)]}
    assert backend.run(quantized.max_pool, **call, behavior=2)[0].tolist() == [[[100]]]
    assert backend.run(quantized.max_pool, **call, behavior=3)[0].tolist() == [[[5]]]


def test_a_sum_past_float32s_precision_is_exact_and_one_past_int32_is_an_error(backend):
    def total(taps):
        full = np.full((1, 1, taps), 255, np.uint8)
        return backend.run(quantized.conv, x=full, weight=full, behavior=5)[0].item()

    assert total(33_001) == 33_001 * 255 * 255
    with pytest.raises(OverflowError, match="int32"):
        total(33_100)


def test_requantize_rounds_ties_to_even_and_saturates(backend):
    sums = backend.array(np.int32([[[1, 3, 5, 999]], [[-1, -3, -5, -999]]]))
    y = quantized.requantize(sums, 0.5, zero_point=1)
    assert backend.values(y) == [[[1, 3, 3, 127]], [[1, -1, -1, -128]]]


def test_a_zero_point_outside_the_dtype_is_an_error(backend):
    with pytest.raises(ValueError, match="For int8, use -128 to 127"):
        backend.run(quantized.max_pool, x=np.int8([[[1]]]), kernel=1, zero_point=128)


@pytest.mark.slow
def test_a_scale_for_each_channel_compiles_with_unknown_sizes():
    import torch

    def requantize(sums):
        return quantized.requantize(sums, [0.5, 0.25])

    compiled = torch.compile(requantize, backend="eager", fullgraph=True, dynamic=True)
    assert compiled(torch.full((2, 2, 3), 8, dtype=torch.int32))[0, :, 0].tolist() == [4, 2]
