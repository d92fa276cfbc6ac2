import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rfpad.core.axes import sliding_axis
from rfpad.core.layer import Window
from rfpad.geometry import output_size, pads
from tests.support.cases import NAMES
from tests.support.reference import axis_layout

numbers = st.tuples(st.integers(0, 7), st.integers(0, 7))
windows = st.builds(Window, st.integers(1, 6), st.integers(1, 6), st.integers(1, 3))
layers = st.fixed_dictionaries(
    {
        "kernel": st.integers(1, 6),
        "stride": st.integers(1, 6),
        "dilation": st.integers(1, 3),
        "padding": st.sampled_from(NAMES) | numbers,
        "behavior": st.sampled_from([4, 5]),
    }
)


def by_definition(size, layer, ceil_mode):
    window = (layer["kernel"], layer["stride"], layer["dilation"])
    same = axis_layout(size, *window, "same_static" if layer["behavior"] == 5 else "same_upper")[0]
    return axis_layout(size, *window, layer["padding"], ceil_mode=ceil_mode, same=same)


def geometry(size, layer, ceil_mode):
    return (*pads(size, **layer), output_size(size, **layer, ceil_mode=ceil_mode))


@settings(max_examples=300)
@given(layers, st.booleans())
def test_integers_follow_the_table(layer, ceil_mode):
    for size in range(25):
        assert geometry(size, layer, ceil_mode) == by_definition(size, layer, ceil_mode)


@given(layer=layers, ceil_mode=st.booleans())
def test_arrays_of_lengths_follow_the_table(backend, layer, ceil_mode):
    found = geometry(backend.array(np.arange(25)), layer, ceil_mode)
    columns = [np.broadcast_to(np.asarray(each), 25) for each in found]
    assert list(zip(*columns, strict=True)) == [
        by_definition(n, layer, ceil_mode) for n in range(25)
    ]


@settings(max_examples=30)
@given(layers, st.booleans())
def test_sympy_symbols_follow_the_table(layer, ceil_mode):
    import sympy

    symbol = sympy.Symbol("L", integer=True, nonnegative=True)
    found = sympy.Tuple(*geometry(symbol, layer, ceil_mode))
    for size in range(12):
        assert tuple(found.subs(symbol, size)) == by_definition(size, layer, ceil_mode)


@pytest.mark.slow
@pytest.mark.parametrize("padding", [*NAMES, 2])
def test_traced_sizes_follow_the_table(padding):
    import tensorflow as tf
    import torch

    layer = {"kernel": 2, "stride": 3, "dilation": 1, "padding": padding, "behavior": 4}
    traced = tf.function(lambda n: geometry(n, layer, True), [tf.TensorSpec([], tf.int32)])
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: geometry(len(x), layer, True), backend="eager", fullgraph=True, dynamic=True
    )
    for size in range(2, 9):
        assert tuple(map(int, traced(size))) == by_definition(size, layer, True)
        assert compiled(torch.empty(size)) == by_definition(size, layer, True)


@given(windows, numbers, st.booleans(), st.integers(0, 9))
def test_an_empty_window_is_found_wherever_it_lies(window, padding, ceil_mode, size):
    before, _, count = axis_layout(size, *window, padding, ceil_mode=ceil_mode)
    starts = [output * window.stride - before for output in range(count)]
    taps = range(0, window.span, window.dilation)
    expected = any(all(not 0 <= start + tap < size for tap in taps) for start in starts)
    assert sliding_axis(window, padding, ceil_mode=ceil_mode).has_empty_window(size) == expected


def test_names_match_in_any_letter_case():
    assert pads(4, 3, stride=2, padding="SAME_Lower") == (1, 0)


@pytest.mark.parametrize(("dtype", "size"), [("uint8", 255), ("int16", 20_000), ("uint32", 9)])
def test_narrow_and_unsigned_lengths_do_not_wrap_around(backend, dtype, size):
    found = output_size(backend.array(np.array([size, 0], dtype)), 5)
    assert backend.values(found) == [size - 4, 0]
