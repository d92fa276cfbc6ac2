import warnings

import numpy as np
import pytest

import rfpad

X = -np.ones((1, 1, 4))


def test_a_call_that_an_upgrade_could_change_warns_once_at_its_own_line():
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            y = rfpad.max_pool(X, 2, padding=1)
    (warning,) = caught
    assert (warning.category, warning.filename) == (rfpad.BehaviorWarning, __file__)
    assert "set_behavior_version(1)" in str(warning.message)
    assert y.tolist() == [[[0, -1, 0]]]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, n: rfpad.global_avg_pool(x, lengths=n),
        lambda x, n: rfpad.max_pool(x, 2, lengths=n),
        lambda x, n: rfpad.conv(x, [[[1.0]]], lengths=n),
    ],
)
def test_lengths_are_refused_until_a_version_is_chosen(backend, call):
    x = backend.array([[[1.0, 5.0, 5.0]]])
    for _ in range(2):
        with pytest.raises(
            rfpad.ConfigError, match=r"version\(5\) for a new.*version\(1\) to keep"
        ):
            call(x, [1])


@pytest.mark.parametrize(
    ("choose", "mean"),
    [
        (lambda: rfpad.set_behavior_version(5), 1),
        (lambda: rfpad.set_behavior_version(1), 4),
        (lambda: rfpad.configure({"learning_rate": 0.1}), 4),
    ],
)
def test_any_choice_lets_lengths_through(choose, mean):
    choose()
    assert rfpad.global_avg_pool(np.float32([[[1, 5, 6]]]), lengths=[1])[0].item() == mean


def test_a_flag_that_makes_lengths_count_needs_no_version():
    with rfpad.behavior(rf_use_mask=True):
        assert rfpad.global_avg_pool(np.float32([[[1, 5, 6]]]), lengths=[1])[0].item() == 1


def test_other_calls_stay_silent(monkeypatch):
    with warnings.catch_warnings(record=True, action="always") as caught:
        rfpad.max_pool(X, 2)
        rfpad.conv(X, np.ones((1, 1, 3)), padding="same")
        rfpad.avg_pool(X, 2, padding=1, count_include_pad=True)
        rfpad.max_pool(X, 2, padding=1, behavior=1)
        with rfpad.behavior(1):
            rfpad.max_pool(X, 2, padding=1)
        monkeypatch.setenv("RFPAD_BEHAVIOR", "1")
        rfpad.max_pool(X, 2, padding=1)
    assert not caught


@pytest.mark.parametrize(
    ("op", "arguments", "effects"),
    [
        (rfpad.max_pool, {"kernel": 2, "padding": 1}, ["zero padding can win the max"]),
        (rfpad.avg_pool, {"kernel": 2, "padding": 1}, ["in the mean"]),
        (rfpad.global_avg_pool, {"padding": 1}, ["in the mean", "off the last cells"]),
        (rfpad.conv, {"weight": [[[1, 1, 1]]], "stride": 2, "padding": "same"}, ["move with"]),
    ],
)
def test_a_warning_says_what_version_1_did(monkeypatch, op, arguments, effects):
    monkeypatch.setattr("rfpad.advice._warned", set())
    with pytest.warns(rfpad.BehaviorWarning) as caught:
        op(X, **arguments)
    clauses = str(caught[0].message).partition("where ")[2].partition(". Call")[0].split(" and ")
    assert len(clauses) == len(effects)
    assert all(effect in clause for effect, clause in zip(effects, clauses, strict=True))
