"""Every strategy keeps the promises, on torch and on TensorFlow."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rfpad
from rfpad.engine import strategies
from tests.support.backends import Backend
from tests.support.cases import random_case
from tests.support.strategies import STRATEGY_NAMES, forced
from tests.sweep import assert_close, check_case

FRAMEWORKS = ("torch", "tensorflow")


@pytest.fixture(params=FRAMEWORKS, scope="module")
def backend(request):
    return Backend(request.param)


@pytest.fixture(params=STRATEGY_NAMES)
def taken(request):
    with forced(request.param) as calls:
        yield calls


@functools.cache
def ragged_seeds(count):
    cases = ((seed, random_case(seed)[1]) for seed in range(count))
    return [seed for seed, case in cases if case.get("lengths") and case["behavior"] >= 4]


def test_the_backends_agree_with_the_reference_and_in_their_gradients(taken):
    backends = [Backend(name) for name in FRAMEWORKS]
    for seed in ragged_seeds(300):
        check_case(seed, backends)
    assert len(taken) > 60


def test_a_sequence_gets_the_same_result_in_a_batch_as_alone(backend, taken):
    for seed in range(120):
        op, arguments = random_case(seed, versions=(5,), dtypes=("float32",))
        x, lengths = arguments.pop("x"), arguments.pop("lengths", None)
        if not lengths:
            continue
        y, _ = backend.run(op, x=x, lengths=lengths, **arguments)
        expected = np.zeros_like(y)
        for row, own in enumerate(lengths):
            cut = x[(slice(row, row + 1), slice(None), *map(slice, np.atleast_1d(own)))]
            (alone,), _ = backend.run(op, x=cut, **arguments)
            expected[(row, *map(slice, alone.shape))] = alone
        assert_close(y, expected, exact=op.endswith("max_pool"))
    assert len(taken) > 10


@pytest.mark.parametrize("strategy", strategies.STRATEGIES)
@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(0, 12), min_size=2, max_size=9),
    kernel=st.integers(1, 6),
    stride=st.integers(1, 5),
    padding=st.sampled_from(["same", "causal", "same_lower"])
    | st.tuples(st.integers(0, 7), st.integers(0, 7)),
)
def test_no_window_reads_a_neighbouring_sequence(
    backend, strategy, lengths, kernel, stride, padding
):
    x = np.arange(1, 13 * len(lengths) + 1, dtype=np.float32).reshape(-1, 1, 13)
    call = {"x": x, "weight": np.ones((1, 1, kernel), np.float32), "bias": [0.5], "behavior": 5}
    call |= {"stride": stride, "padding": [padding], "lengths": lengths}
    with forced(strategy):
        y, out_lengths = backend.run("conv", **call)
    expected, expected_lengths = Backend("numpy").run("conv", **call)
    assert (y.tolist(), out_lengths) == (expected.tolist(), expected_lengths)


@pytest.mark.parametrize(
    ("behavior", "expected"),
    [
        (3, [[3, 6, 9, 7]]),
        ("returnn-torch:22", [[3, 6, 9, 7]]),
        ("returnn-torch:24", [[3, 3, 2, 0]]),
    ],
)
def test_old_behaviors_still_read_past_the_length_or_keep_their_tails(
    backend, taken, behavior, expected
):
    call = {"x": [[[1, 2, 3, 4]]], "weight": [[[1, 1, 1]]], "padding": 1, "lengths": [2]}
    assert backend.run("conv", **call, behavior=behavior)[0].tolist() == [expected]
    assert not taken


def test_nan_past_a_length_misses_the_gradient_of_a_pointwise_weight(backend, taken):
    call = {"x": [[[1, 2]], [[4, np.nan]]], "weight": [[[3]]], "lengths": [2, 1], "behavior": 5}
    assert backend.run("conv", **call)[0].tolist() == [[[3, 6]], [[12, 0]]]
    gradients = backend.gradients("conv", np.ones((2, 1, 2), np.float32), **call)
    assert gradients["weight"].tolist() == [[[7]]]
    assert gradients["x"].tolist() == [[[3, 3]], [[3, 0]]]
    assert taken


def test_no_strategy_changes_its_input(backend, taken):
    values = [[[1, 2, 3]], [[4, 5, 6]]]
    x, weight = backend.array(values), backend.array([[[1]]])
    for op, argument in ((rfpad.max_pool, 1), (rfpad.avg_pool, 1), (rfpad.conv, weight)):
        y, _ = op(x, argument, lengths=[3, 1], behavior=5)
        assert backend.values(y) == [[[1, 2, 3]], [[4, 0, 0]]]
    assert backend.values(x) == values


def test_tensorflow_has_second_gradients(taken):
    import tensorflow as tf

    x = tf.reshape(tf.range(1.0, 13), [2, 3, 2, 1])
    weight = tf.pad([[[[2.0]]]], [[1, 1], [1, 1], [0, 0], [0, 0]])
    common = {"padding": 1, "lengths": [[3, 2], [1, 1]], "channels_last": True, "behavior": 5}
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = rfpad.conv(x, weight, stride=2, **common)[0]
            pooled = rfpad.max_pool(x, 3, stride=2, **common)[0]
            loss = tf.reduce_sum(y * y) + tf.reduce_sum(pooled * pooled)
        slope = tf.reduce_sum(inner.gradient(loss, x))
    # 8 on each cell that the conv's centre meets, and 2 on each winner of a max.
    assert outer.gradient(slope, x)[..., 0].numpy().tolist() == [
        [[8, 0], [0, 2], [8, 2]],
        [[10, 0], [0, 0], [0, 0]],
    ]
    assert taken


@pytest.mark.parametrize(
    ("shape", "weight", "fill", "expected"),
    [
        ((4, 8, 16), (8, 8, 3), 0.5, "masked"),
        ((4, 128, 300), (128, 128, 5), 0.5, "packed"),
        ((8, 1, 400, 64), (32, 1, 3, 3), 0.5, "per_sequence"),
        ((4, 64, 56, 56), (64, 64, 1, 1), 0.98, "overwritten"),
    ],
)
def test_each_strategy_is_chosen_for_some_shapes(monkeypatch, shape, weight, fill, expected):
    import torch

    chosen, choose = [], strategies.choose
    monkeypatch.setattr(
        strategies, "choose", lambda *call: chosen.append(choose(*call)) or chosen[-1]
    )
    lengths = [int(fill * shape[2])] * shape[0]
    rfpad.conv(torch.zeros(shape), torch.zeros(weight), lengths=lengths, behavior=5)
    assert chosen == [strategies.STRATEGIES[expected]]


@pytest.mark.parametrize(("right", "wrong"), [(1, True), ((1,), (True,)), (1, 1.0), ((1,), (1.0,))])
def test_a_remembered_argument_does_not_let_an_equal_one_of_another_type_in(right, wrong):
    x = np.zeros((1, 1, 2), np.float32)
    rfpad.max_pool(x, right, behavior=1)
    with pytest.raises(ValueError, match="kernel is"):
        rfpad.max_pool(x, wrong, behavior=1)
    with pytest.raises(rfpad.ConfigError):
        rfpad.max_pool(x, right, behavior=wrong)
