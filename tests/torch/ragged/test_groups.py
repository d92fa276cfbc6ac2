"""Sequences that take the same branch run together."""

import copy
import random
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.counts import Counts, simulated_device
from rfpad.torch import lengths
from tests.support.alone import compare_with_alone
from tests.support.batches import (
    Function,
    assert_same_as_alone,
    gradients,
    joined,
    padded,
    sequences,
)

N = [9, 4, 7, 6, 8, 5]
X = padded((6, 2, 9), N)


def even(x):
    return F.pad(x, (0, 1), value=0.5) if x.shape[2] % 2 else x


def counted(function, runs, **layers):
    """A module that notes each of its runs that gets to the end. Its body asks the question."""

    def forward(x, **layers):
        y = function(x, **layers)
        runs.append("run")
        return y

    return Function(forward, **layers).double().eval()


def runs_of(function, n=N, *, is_root=False, **layers):
    """How often a module runs in a call, once rfpad knows the model. Its results are checked."""
    runs = []
    part = counted(function, runs, **layers)
    model, x = part if is_root else nn.Sequential(nn.Tanh(), part), padded((len(n), 2, max(n)), n)
    compare_with_alone(model, sequences(x, n), [2], list(model.parameters()))
    for _ in range(2):
        runs.clear()
        with lengths(model.eval(), n, axes=2):
            model(x.clone())
    return len(runs)


def pairs(x, conv):
    x = even(x)
    return conv(x.view(x.size(0), 2, x.size(2) // 2, 2).amax(3))


@pytest.mark.parametrize("is_root", [False, True])
def test_a_branch_on_the_parity_costs_two_runs(is_root, strategy):
    assert runs_of(pairs, is_root=is_root, conv=nn.Conv1d(2, 3, 3, padding=1)) == 2


@pytest.mark.parametrize(
    ("function", "runs"),
    [
        (lambda x: even(x) * (2 if x.shape[2] > 6 else 3), 4),
        (lambda x: x * int(x.shape[2] % 3), 3),
        (lambda x: x.flip(2) if x.mean() > 0 else x.cumsum(2), 2),
        (lambda x: sum(even(x)[..., :4] * step for step in range(x.shape[2] // 4)), 4),
        (lambda x: x.mul_(2) if x.shape[2] % 2 else x, 2),
        (lambda x: (even(x) / x.std()).sum(2, keepdim=True) * x, 2),
        (lambda x: x * int(x.shape[2]), 6),
    ],
)
def test_each_further_question_splits_the_groups_that_disagree(function, runs, strategy):
    assert runs_of(function) == runs


def test_a_loop_over_the_length_is_not_repeated_for_each_of_its_steps():
    steps = []

    def count(x):
        done = 0
        while done < x.shape[2]:
            steps.append(done := done + 1)
        return x * done

    n = [*range(1, 21)]
    runs_of(count, n)
    model = nn.Sequential(Function(count)).eval()
    for _ in range(2):
        steps.clear()
        with lengths(model, n, axes=2):
            model(torch.ones(20, 2, 20))
    assert len(steps) < 1.2 * sum(n)


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
@pytest.mark.filterwarnings("error")
def test_the_number_of_kernels_does_not_grow_with_the_batch(norm):
    counts = []
    layers = nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), norm(2))
    model = Function(pairs, conv=layers).to("meta")
    for rows in 6, 24:
        n, x = [50 - row for row in range(rows)], torch.empty(rows, 2, 50, device="meta")
        for _ in range(2):
            with Counts() as seen, lengths(model, n):
                model(x)
        counts.append(seen.kernels)
    assert counts[0] == counts[1] > 0


def test_the_groups_are_right_on_an_accelerator_and_read_nothing_more():
    model = counted(pairs, [], conv=nn.Conv1d(2, 3, 3, padding=1))
    expected = assert_same_as_alone(model, X, N).detach()
    with simulated_device():
        model, x = model.to("meta"), X.to("meta")
        with Counts() as seen, lengths(model, N):
            y = model(x)
        torch.testing.assert_close(y.cpu(), expected)
    assert (seen.reads, seen.waiting_uploads) == (1, 0)


@pytest.mark.parametrize("size", [9, 10, 11])
def test_the_result_has_the_shape_of_the_stock_call(size):
    model = Function(lambda x: x[..., :-3] if x.shape[2] % 2 else x[..., :-1])
    x = padded((4, 2, size), [9, 4, 7, 6])
    assert assert_same_as_alone(model, x, [9, 4, 7, 6]).shape == model(x).shape


@pytest.mark.parametrize("kind", ["module", "function", "without statistics"])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_batch_norm_in_training_gets_the_cells_of_all_groups(kind, is_checkpointed, strategy):
    def normalized(x, norm):
        return F.batch_norm(x, None, None, training=True) if kind == "function" else norm(x)

    def function(x, conv, norm):
        y, is_long = conv(even(x)), x.shape[2] > 4 or x.size(0) < 2
        y = checkpoint(normalized, y, norm, use_reentrant=False) if is_checkpointed else y
        y = y if is_checkpointed else normalized(y, norm)
        return (y.tanh() if is_long else y.sin()).mean(2)

    norm = nn.BatchNorm1d(2, momentum=None, track_running_stats=kind == "module")
    norm, runs = nn.Identity() if kind == "function" else norm, []
    model = counted(function, runs, conv=nn.Conv1d(2, 2, 2), norm=norm).train()
    stock = copy.deepcopy(norm)
    with lengths(nn.Sequential(model), N) as scope:
        y = scope.model(X)
    cells = [model.conv(even(row)) for row in sequences(X, N)]
    pieces = normalized(torch.cat(cells, 2), stock).split([own.shape[2] for own in cells], 2)
    pieces = [own.tanh() if n > 4 else own.sin() for own, n in zip(pieces, N, strict=True)]
    expected = torch.cat([own.mean(2) for own in pieces])
    torch.testing.assert_close(y, expected)
    slopes = [gradients(own.square().sum(), model.conv) for own in (y, expected)]
    torch.testing.assert_close(*slopes)
    torch.testing.assert_close(norm.state_dict(), stock.state_dict())
    runs.clear()
    with lengths(scope.model, N):
        scope.model(X)
    assert len(runs) == 3


def test_each_row_draws_for_itself():
    runs = []
    model = counted(lambda x: F.dropout(even(x), 0.0) * 0 + torch.rand(x.size(0), 1, 1), runs)
    with lengths(model, N):
        assert len(model(X)[:, 0, 0].unique()) == len(N)
    assert len(runs) == 2


@pytest.mark.parametrize(
    "draw", [lambda x: torch.rand(()), lambda x: random.random(), lambda x: np.random.rand()]
)
def test_a_draw_for_the_whole_batch_is_shared_by_the_groups(draw):
    model = nn.Sequential(Function(lambda x: even(x) * 0 + draw(x)))
    with lengths(model, N):
        assert len(model(X)[:, 0, 0].unique()) == 1


@pytest.mark.parametrize("place", ["inside", "outside"])
def test_a_checkpoint_repeats_the_groups_and_their_dropout(place):
    def model_with(run):
        def layers(x, conv):
            return F.dropout(conv(x).tanh(), 0.3)

        inner, outer = (run if place == own else None for own in ("inside", "outside"))
        part = counted(
            lambda x, conv: inner(layers, even(x), conv) if inner else layers(even(x), conv),
            [],
            conv=nn.Conv1d(2, 2, 3),
        )
        return Function(lambda x, part: outer(part, x) if outer else part(x), part=part)

    slopes = []
    for run in None, lambda *args: checkpoint(*args, use_reentrant=False):
        torch.manual_seed(0)
        model = model_with(run)
        with lengths(model, N):
            loss = model(X).square().sum()
        slopes.append(gradients(loss, model))
    torch.testing.assert_close(*slopes)


@pytest.mark.parametrize("ask", [lambda t: 2 if t > 6 else 3, int])
def test_a_further_question_may_come_up_inside_a_checkpoint(ask):
    def inner(y, conv):
        y = conv(y).sin()
        return conv(y * ask(y.shape[2])).sin()

    def function(x, conv):
        return conv(checkpoint(inner, even(x), conv, use_reentrant=False)).sin()

    model = nn.Sequential(Function(function, conv=nn.Conv1d(2, 2, 1))).double()
    compare_with_alone(model, sequences(X, N), [2], [*model.parameters()])


def test_a_hook_inside_still_gets_each_sequence_once_and_in_order():
    seen, model = [], nn.Sequential(counted(lambda x, f: f(even(x)), [], f=nn.Tanh()))
    model[0].f.register_forward_hook(lambda module, args, y: seen.append(y.shape))
    with lengths(model, N):
        model(X)
    assert seen == [(1, 2, n + n % 2) for n in N]


def test_what_the_groups_keep_in_a_module_is_joined():
    class Part(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0
            self.register_buffer("steps", torch.zeros(()))

        def forward(self, x):
            self.gap = 1 if x.shape[2] % 2 else 0
            self.calls, self.scaled = self.calls + 1, x * (3 if self.gap else 2)
            self.steps += 1
            runs.append("run")
            return x

    runs, model = [], Function(lambda x, f: f(x) + f.scaled + f.gap, f=Part()).eval()
    for _ in range(2):  # the first call also tries what the buffer counts
        runs.clear()
        with lengths(model, N):
            model(X)
    assert (len(runs), model.f.calls, model.f.steps) == (2, 2, 2)
    assert_same_as_alone(model, X, N)


def test_values_that_go_around_the_arguments_reach_their_own_sequences():
    kept = []

    def given_by_list(x, part):
        kept[:] = x.cumsum(2), x.shape[2]
        return part(x)

    for use in lambda: kept[0].sum(2, keepdim=True), lambda: kept[1] + 1:
        part = Function(lambda x, use=use: even(x) * use())
        assert_same_as_alone(Function(given_by_list, part=part), X, N)
    for keep in lambda x: even(x)[..., -1:], lambda x: torch.ones(()) * even(x).shape[2]:
        part = Function(lambda x, keep=keep: kept.append(keep(x)) or x)
        assert_same_as_alone(Function(lambda x, f: f(x) * kept.pop(), f=part), X, N)
    part = Function(lambda x: kept.append(torch.tensor(2 if x.shape[2] % 2 else 3)) or x)
    assert_same_as_alone(Function(lambda x, f: f(x) * kept.pop(), f=part), X, N)


def test_a_write_into_a_view_that_a_group_returns_reaches_the_input():
    def function(x, part):
        x = x.clone()
        part(x).add_(1)
        return x

    part = Function(lambda x: x[..., 1:] if x.shape[2] % 2 else x[..., 2:])
    assert_same_as_alone(Function(function, part=part), X, N)


def test_a_constant_with_as_many_rows_as_a_group_is_not_split():
    anchors = torch.arange(3.0).view(3, 1, 1)
    model = nn.Sequential(Function(lambda x: (even(x) - anchors).abs().amin(0, keepdim=True) * 1))
    model.append(Function(lambda x: x.expand(1, -1, -1)))
    with lengths(model, N, axes=2):
        y = model(X)
    torch.testing.assert_close(y[1:2, :, :4], model(X[1:2, :, :4]))


def test_a_size_that_the_groups_return_is_that_of_each_sequence():
    model = Function(lambda x: (even(x), x.shape[2]))
    with lengths(model, N):
        assert model(X)[1].tolist() == N


def test_a_loss_covers_the_whole_batch():
    model = Function(lambda x: even(x).square().mean())
    with lengths(model, N):
        loss = model(X)
    torch.testing.assert_close(loss, torch.cat([*map(even, sequences(X, N))], 2).square().mean())


STEPS = [
    even,
    lambda x: x[..., : x.shape[2] // 2 + 1] if x.shape[2] > 5 else x.sin(),
    lambda x: x.repeat(1, 1, 2) if x.shape[2] % 3 == 1 else x,
    lambda x: x.add_(1) if x[0, 0, 0] > 0 else x,
    lambda x: F.avg_pool1d(x, 3, 2, 1) * int(x.shape[2] % 3 + 1),
    lambda x: x - x.mean(),
]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(STEPS), min_size=1, max_size=4),
    st.lists(st.integers(1, 9), min_size=3, max_size=7),
    st.sampled_from(["left", "right"]),
    st.integers(0, 1),
)
def test_any_chain_of_branches_keeps_both_rules(steps, n, side, extra):
    def chain(x):
        x = x * 1
        for step in steps:
            x = step(x)
        return x

    rows = sequences(padded((len(n), 2, 9), n), n)
    compare_with_alone(nn.Sequential(Function(chain)), rows, [2], [], extra, side)


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize("n", [N, [9, 4]], ids=["groups", "one by one"])
def test_weights_that_start_equal_get_the_gradients_of_their_own_branches(is_kept, n):
    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.even, self.odd = (nn.Parameter(torch.zeros(2, 1).double()) for _ in range(2))

        def forward(self, x):
            self.gain = (self.odd if x.shape[2] % 2 else self.even).exp()
            return x if is_kept else self.gain

    model = Function(lambda x, f: (f(x) * (f.gain if is_kept else x)).sum(2), f=Gain())
    with lengths(model, n):
        y = model(X[: len(n)])
    slopes = [gradients(own.sum(), model) for own in (y, joined(model, X[: len(n)], n))]
    torch.testing.assert_close(*slopes)


class State:
    pass


@pytest.mark.parametrize("kind", [State, types.SimpleNamespace])
@pytest.mark.parametrize("n", [N, [9, 4]], ids=["groups", "one by one"])
def test_what_a_branch_keeps_in_a_plain_object_reaches_its_own_sequences(kind, n):
    class Part(nn.Module):
        def forward(self, x):
            self.state.calls += 1
            self.state.gain = 2 if x.shape[2] % 2 else 3
            return x

    model = Function(lambda x, f: f(x).sum(2) * f.state.gain, f=Part())
    model.f.state = kind()
    model.f.state.calls = 0
    with lengths(model, n):
        y = model(X[: len(n)])
    assert (model.f.state.calls, type(model.f.state.gain)) == (1, int)
    torch.testing.assert_close(y, joined(model, X[: len(n)], n))
