"""The proof looks at few cases. These tests hold it against all cases, and against the ops."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import rfpad
from rfpad import proof
from rfpad.core.layer import describe
from rfpad.core.source import Inputs
from rfpad.histories import NotModelledError
from rfpad.proof import cases
from rfpad.settings import SETTING
from rfpad.upgrade.prover.move import Move
from tests.support.moves import random_inputs, random_move, run_move

seeds = st.integers(0, 2**32)


def every_case(old, new, size, ragged):
    sizes = range(1, 36) if size is None else [size]
    return [(each, n) for each in sizes for n in (range(each + 1) if ragged else [each])]


def every_output(old, new, size, length):
    return range(old.axis.output_size(size))


def outcome(move):
    for cached in (proof.compare, proof.depends_on_batch, proof._survey):
        cached.cache_clear()
    difference, doubt = move.compare()
    return (
        difference and difference.extent,
        not difference and doubt,
        move.depends_on_batch(move.old),
    )


@settings(max_examples=150)
@given(seeds)
def test_the_few_cases_give_the_verdict_of_all_cases(seed):
    move = random_move(seed)
    quick = outcome(move)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cases, "all_cases", every_case)
        patch.setattr(cases, "outputs", every_output)
        patch.setattr(proof, "_stays_inside", lambda plan: False)
        assert outcome(move) == quick


@pytest.mark.slow
@settings(max_examples=400)
@given(seeds)
def test_no_random_input_changes_what_was_proved_to_stay(seed):
    move = random_move(seed)
    difference, doubt = move.compare()
    assume(not doubt and not (difference and difference.extent == "values"))
    for arguments in itertools.islice(random_inputs(move, seed), 12):
        try:
            (old, lengths), (new, new_lengths) = run_move(move, arguments)
        except NotModelledError:  # only behaviors with equal flags get here
            continue
        np.testing.assert_array_equal(lengths, new_lengths)
        if difference:
            real = rfpad.masking.mask(lengths, old) if lengths is not None else True
            old, new = np.where(real, old, 0), np.where(real, new, 0)
        np.testing.assert_allclose(old, new, rtol=1e-12, atol=1e-12)


@pytest.mark.slow
@settings(max_examples=200)
@given(seeds)
def test_a_layer_that_is_proved_free_of_its_batch_gives_each_sequence_its_own_result(seed):
    move = random_move(seed)
    assume(move.inputs.ragged and move.depends_on_batch(move.old) is False)
    move = move._replace(new=move.old)
    for arguments in itertools.islice(random_inputs(move, seed), 6):
        if arguments["lengths"] is None or move.plan_at(move.old).needs_real_cells:
            continue
        (batched, _), _ = run_move(move, arguments)
        for row, ends in enumerate(arguments["lengths"]):
            x = arguments["x"][(slice(row, row + 1), slice(None), *map(slice, ends))]
            (alone, _), _ = run_move(move, arguments | {"x": x, "lengths": None})
            real = batched[(row, slice(None), *map(slice, alone.shape[2:]))]
            np.testing.assert_allclose(real, alone[0], rtol=1e-12, atol=1e-12)


def move_of(op, old, new, inputs, **arguments):
    layer = describe(op, len(inputs.sizes), **arguments)
    return Move(layer, inputs, "config", SETTING.resolve(old), SETTING.resolve(new))


@pytest.mark.parametrize(
    ("arguments", "stays"),
    [
        ({"kernel": 3, "padding": 1}, True),
        ({"kernel": 2, "padding": 2}, False),
        ({"kernel": 2, "stride": 1, "padding": 1, "dilation": 2}, False),  # steps over one cell
    ],
)
def test_a_max_after_a_relu_stays_only_if_each_window_holds_a_real_cell(arguments, stays):
    move = move_of("max_pool", 2, 3, Inputs((None,), nonnegative=True), **arguments)
    assert move.compare().is_equal == stays


@pytest.mark.parametrize(("size", "stays"), [(81, True), (80, False), (2**31 - 1, True)])
def test_same_padding_at_stride_2_stays_at_odd_sizes(size, stays):
    move = move_of("conv", 4, 5, Inputs((size,), 1), kernel=3, stride=2, padding="same")
    assert move.compare().is_equal == stays


def test_padding_that_no_window_reaches_changes_nothing():
    layer = {"kernel": 2, "padding": [(0, 1)]}
    assert move_of("avg_pool", 2, 3, Inputs((8,)), **layer).compare().is_equal
    assert not move_of("avg_pool", 2, 3, Inputs((7,)), **layer).compare().is_equal


@pytest.mark.parametrize(
    "arguments",
    [
        {"kernel": 400, "stride": 160},
        {"kernel": 2, "dilation": 512, "padding": "causal"},
        {"kernel": 128, "padding": "causal"},
    ],
)
def test_masking_changes_only_the_tail_of_wide_convs_that_never_look_ahead(arguments):
    difference, doubt = move_of("conv", 3, 4, Inputs((None,), 1), **arguments).compare()
    assert (difference.extent, doubt) == ("tail", None)


def test_a_proof_that_is_given_up_is_a_doubt(monkeypatch):
    monkeypatch.setattr(proof, "MAX_STEPS", 10)
    move = move_of("max_pool", 2, 3, Inputs((None,), 0, True), kernel=29, stride=7, padding=3)
    assert "too large" in move.compare().doubt


def test_a_toolkits_nonsense_is_a_doubt():
    layer = {"kernel": 1, "stride": 2, "ceil_mode": True}
    assert (
        "nonsense"
        in move_of("max_pool", "mxnet:1.0", "mxnet:1.9", Inputs((4,)), **layer).compare().doubt
    )
    assert move_of("max_pool", "mxnet:1.0", "mxnet:1.9", Inputs((5,)), **layer).compare().is_equal


def test_the_random_moves_cover_every_verdict():
    found = {outcome(random_move(seed))[0] for seed in random.Random(0).sample(range(9999), 60)}
    assert found == {None, "tail", "values"}
