import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from behavior_versions.distance import is_rounding, relative_change, tolerance

SCALES = st.sampled_from([1e-30, 1e-9, 1.0, 1e9, 1e30])


def cells(seed, size=50):
    return np.random.default_rng(seed).normal(size=size).astype(np.float32)


@given(SCALES)
def test_the_change_is_a_ratio_of_euclidean_norms_at_any_scale(scale):
    old, new = np.float32([3, 4]) * scale, np.float32([3, 5]) * scale
    assert relative_change(old, new) == pytest.approx(1 / 5)


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ([math.nan, math.inf, 2], [math.nan, math.inf, 3], 0.5),
        ([1, 2], [1, math.nan], math.inf),
        ([math.inf], [-math.inf], math.inf),
        ([1, 2], [[1, 2]], math.inf),
        ([0, 0], [0, 7], 1),
        ([1j], [-1j], 2),
        ([], [], 0),
    ],
)
def test_the_change_of_unusual_cells(old, new, change):
    assert relative_change(old, new) == change


@given(st.integers(0, 99), SCALES)
def test_noise_of_the_typical_cells_last_bits_is_rounding(seed, scale):
    old = cells(seed) * scale
    assert is_rounding(old, old + 1e-6 * scale * cells(seed + 1), "float32")


@given(st.integers(0, 99), st.integers(1, 49), st.sampled_from([-1e4, -1e7, -math.inf]))
def test_no_fill_hides_a_change_beside_it(seed, real, fill):
    old = cells(seed) + np.where(np.arange(50) < real, 0, fill).astype(np.float32)
    new = old.copy()
    new[abs(old[:real]).argmax()] *= 1.01
    assert not is_rounding(old, new, "float32")


def test_integers_have_no_rounding():
    assert not is_rounding([2**60], [2**60 + 1], "int64")


def test_inherited_errors_raise_the_tolerance_only_so_far():
    assert [tolerance("float32", error) for error in (0, 1e-5, 0.1)] == pytest.approx(
        [1e-4, 3e-4, 1e-3]
    )
