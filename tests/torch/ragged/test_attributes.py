"""Python numbers that a model keeps in its attributes."""

import pytest
from torch import nn

from rfpad.torch import lengths
from tests.support.batches import padded, sequences

N = [5, 8, 4]
X = padded((3, 2, 8), N)


class Counting(nn.Module):
    def __init__(self, count, *, branches=False):
        super().__init__()
        self.count, self.branches = count, branches
        self.calls, self.total, self.log = 0, 1000, []

    def forward(self, x):
        self.calls += 1
        self.total += self.count(x)
        self.log.append(self.count(x))
        return x[..., :-1] if self.branches and x.shape[2] % 2 else x


@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("branches", [False, True])
@pytest.mark.parametrize(
    ("count", "step"),
    [(len, 3), (lambda x: x.size(0), 3), (lambda x: len(x) ** 2 / 2, 4.5), (lambda x: 7, 7)],
)
def test_a_number_that_counts_rows_counts_those_of_the_batch(count, step, branches, is_inner):
    part = Counting(count, branches=branches)
    model = nn.Sequential(part) if is_inner else part
    with lengths(model, N):
        model(X)
        model(X)
    assert (part.calls, part.total, part.log) == (2, 1000 + 2 * step, [step, step])


def test_a_statistic_that_is_scaled_by_len_is_refused_with_advice_that_works():
    model = Counting(lambda x: x.mean().item() * len(x))
    with lengths(model, N):
        with pytest.raises(ValueError, match=r"Use x.size\(0\)"):
            model(X)
        assert (model.calls, model.total) == (0, 1000)
        model.count = lambda x: x.mean().item() * x.size(0)
        model(X)
    total = sum(x.sum().item() for x in sequences(X, N))
    assert model.log == pytest.approx([total / (2 * sum(N)) * 3])
