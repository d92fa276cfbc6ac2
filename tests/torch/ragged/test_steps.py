"""A later op with arguments of the same kinds repeats a rule's step, and nothing else does."""

import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import rfpad
from rfpad.torch.ragged.dispatch.registry import Rule
from tests.support.alone import compare_with_alone

ROWS = [torch.linspace(-1, 2, 4 * n, dtype=torch.float64).view(1, 4, n) for n in (4, 2, 3)]


class AfterLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Conv1d(4, 4, 1).double()

    def forward(self, x):
        return self.function(self.layer(x))


def write_through_second_view(x):
    y = x + 1
    x.transpose(1, 2)
    y.transpose(1, 2)[:, :, 0] = 7
    return x, y


def write_between(x):
    view = x.transpose(1, 2)
    before = view.tanh()
    x.mul_(3)
    return before, view.tanh()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.transpose(1, 2), x.transpose(1, 1), x.permute(0, 2, 1), x.permute(0, 1, 2)),
        lambda x: (x / 2, x / x, x * 2, x * 0.5, x.add(x, alpha=2), x.add(x, alpha=3)),
        lambda x: (x.view(len(x), 2, 2, -1), x.view(len(x), 1, 4, -1), x.unflatten(1, (4, 1))),
        lambda x: (x.tanh(), x[..., 1:].tanh(), x.float().tanh().double(), x.mean(2).tanh()),
        lambda x: [functional.linear(x.mT, x.new_ones(size, 4)) for size in (2, 3, 2)],
        lambda x: [x.transpose(torch.tensor(axis), 2) for axis in (1, 2)],
        lambda x: (x.tanh(), x.mean().tanh(), (2 * x).mean().tanh()),
        write_through_second_view,
        write_between,
    ],
)
def test_ops_that_differ_in_one_detail_keep_their_own_results(function):
    model = AfterLayer(function)
    assert not compare_with_alone(model, ROWS, [2], list(model.parameters()), extra=1)


def test_a_deeper_model_runs_no_more_rules(monkeypatch):
    applied, apply = [], Rule.apply
    monkeypatch.setattr(Rule, "apply", lambda rule, op: applied.append(op.func) or apply(rule, op))

    def rules_run(depth):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.GELU()) for _ in range(depth)))
        applied.clear()
        with rfpad.torch.lengths(model, [5, 2], axes=[1]):
            model(torch.ones(2, 5, 4))
        return len(applied)

    assert rules_run(3) == rules_run(9) > 0


def test_a_step_keeps_no_activation_alive():
    alive = []

    def function(x):
        y = x.tanh().transpose(1, 2).reshape(len(x), -1, 2, 2).contiguous()
        stored = weakref.ref(y.held.tensor)
        y = y.relu().relu()
        alive.append(stored() is not None)
        return y

    model = AfterLayer(function)
    with torch.no_grad(), rfpad.torch.lengths(model, [4, 2], axes=[2]):
        model(torch.ones(2, 4, 4, dtype=torch.float64))
    assert alive == [False]
