import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rfpad.measure.snapshots.summary import ACTIVATION_BUCKETS, distance, summarize

SIZES = st.one_of(st.integers(1, 3000), st.integers(3000, 400_000))


def between(old, new):
    return distance(*(summarize(each, ACTIVATION_BUCKETS) for each in (old, new)), old.size)


def cells(size):
    return np.random.default_rng(size).normal(size=size).astype(np.float32)


@settings(max_examples=60)
@given(SIZES, st.data())
def test_a_change_in_any_one_cell_is_more_than_rounding(size, data):
    old = cells(size)
    new = old.copy()
    new[data.draw(st.sampled_from([0, size - 1]) | st.integers(0, size - 1))] += 0.01
    assert between(old, new).peak > 1e-5


@settings(max_examples=60)
@given(SIZES)
def test_a_change_in_every_last_bit_is_rounding(size):
    old = cells(size)
    assert 0 < between(old, np.nextafter(old, np.float32(9))).peak < 2e-6


def test_the_order_of_cells_in_memory_does_not_matter():
    old = cells(60_000).reshape(200, 300)
    assert between(old, np.asfortranarray(old)) == (0, 0)
