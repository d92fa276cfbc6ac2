"""Each case of the table gives each input its result alone, and looks like the stock call."""

import pytest
import torch
from torch import nn

from tests.support.alone import compare_with_alone
from tests.support.engines import DeclinedError, eager, traced
from tests.support.table import CASES, ONE_BY_ONE, REFUSED

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")


class Shifted(nn.Module):
    """A case behind a layer, which leaves no zeros in the padding."""

    def __init__(self, function):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.tensor(1.25))
        self.double()

    def forward(self, x):
        return self.function(x * self.gain + self.gain / 8)


class Twice(Shifted):
    """The second run meets arguments of the same kinds, as a model's second layer does."""

    def forward(self, x):
        super().forward(x * 2)
        return super().forward(x)


def rows_of(case, lengths):
    noise = torch.Generator().manual_seed(0)
    shapes = [(1, case.channels, *sizes) for sizes in lengths]
    return [torch.randn(shape, generator=noise, dtype=torch.float64) for shape in shapes]


def compare(name, engine, lengths=None, extra=0, kind=Shifted):
    case = CASES[name]
    model, rows = kind(case.function), rows_of(case, lengths or case.lengths)
    axes = list(range(2, rows[0].dim()))
    return compare_with_alone(model, rows, axes, list(model.parameters()), extra, engine=engine)


@pytest.mark.parametrize("name", CASES)
def test_a_case_is_right_inside_lengths_and_runs_batched_unless_it_is_listed(name, strategy):
    one_by_one = compare(name, eager, extra=2 * (strategy == "batched"))
    assert bool(one_by_one) == (name in ONE_BY_ONE), one_by_one


@pytest.mark.parametrize("name", [name for name in CASES if name not in ONE_BY_ONE])
def test_a_case_is_right_when_its_steps_are_repeated(name):
    assert not compare(name, eager, extra=1, kind=Twice)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("wide")])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_case_is_right_inside_lengths_when_all_lengths_are_equal(name, rows):
    compare(name, eager, CASES[name].lengths[:1] * rows, extra=4 * (rows == 2))


@pytest.mark.parametrize("name", CASES)
def test_a_case_is_right_under_with_lengths_or_is_listed_as_refused(name):
    if name in REFUSED:
        with pytest.raises(DeclinedError):
            compare(name, traced, extra=2)
    else:
        compare(name, traced, extra=2)
