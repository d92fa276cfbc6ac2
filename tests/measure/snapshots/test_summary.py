import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rfpad.measure.snapshots.summary import ACTIVATION_BUCKETS, distance, summarize

SIZES = st.one_of(st.integers(1, 3000), st.integers(3000, 400_000))


def between(old, new):
    return distance(
        *(summarize(each, ACTIVATION_BUCKETS, is_result=True) for each in (old, new)), old.size
    )


def cells(size):
    return np.random.default_rng(size).normal(size=size).astype(np.float32)


@settings(max_examples=60)
@given(SIZES, st.data())
def test_a_change_in_any_one_cell_is_more_than_rounding(size, data):
    old = cells(size)
    new = old.copy()
    new[data.draw(st.sampled_from([0, size - 1]) | st.integers(0, size - 1))] += 0.01
    assert between(old, new).worst > 1e-4


@settings(max_examples=60)
@given(SIZES)
def test_a_change_in_every_last_bit_is_rounding(size):
    old = cells(size)
    assert 0 < between(old, np.nextafter(old, np.float32(9))).worst < 2e-6


def test_the_order_of_cells_in_memory_does_not_matter():
    old = cells(60_000).reshape(200, 300)
    assert between(old, np.asfortranarray(old)) == (0, 0, True)


@settings(max_examples=60)
@given(st.integers(3000, 200_000), st.sampled_from([-1e2, -1e4, -1e9, -np.inf]), st.data())
def test_no_fill_hides_a_change_in_one_real_cell_or_makes_rounding_a_change(size, fill, data):
    real = data.draw(st.integers(9, size - 1))
    old = cells(size) + np.where(np.arange(size) < real, 0, fill).astype(np.float32)
    new = old.copy()
    new[data.draw(st.integers(0, real - 1))] += 0.02
    assert between(old, new).worst > 1e-4
    assert between(old, old * np.float32(1 + 2e-7)).worst < 1e-5
