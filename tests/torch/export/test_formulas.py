"""A formula has the value that Python's own arithmetic gives, however it is simplified."""

import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rfpad.torch.export.sizes.evaluation import ON_ARRAYS, Evaluator
from rfpad.torch.export.sizes.formulas import at_least, equal, length

N = length(0, 2), length(1, 2)
GRID = [each.flatten() for each in np.meshgrid(np.arange(1, 40), np.arange(1, 8))]
DIVISORS = st.integers(-6, 12).filter(bool) | st.sampled_from(["height", "width"])
TREES = st.recursive(
    st.integers(-9, 9) | st.sampled_from(["height", "width"]),
    lambda inner: (
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul]), inner, inner)
        | st.tuples(st.sampled_from([operator.floordiv, operator.mod]), inner, DIVISORS)
    ),
    max_leaves=7,
)


def computed(tree, height, width):
    if isinstance(tree, tuple):
        return tree[0](*(computed(each, height, width) for each in tree[1:]))
    return {"height": height, "width": width}.get(tree, tree)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(TREES, TREES)
def test_arithmetic_and_comparisons_agree_with_numpy(left, right):
    value = Evaluator(GRID, ON_ARRAYS)
    a, b = computed(left, *N), computed(right, *N)
    x, y = computed(left, *GRID), computed(right, *GRID)
    assert np.all(value(a) == x)
    assert np.all(value(at_least(a, b)) == (x >= y))
    assert np.all(value(equal(a, b)) == (x == y))


def test_the_sizes_of_two_strided_convs_become_one_quotient():
    assert str(((N[0] - 10) // 5 + 1 - 3) // 2 + 1) == "(n[0] // 10) - 1"
