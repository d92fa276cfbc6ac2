"""What cannot be followed runs once per sequence, in the smallest part that works."""

import copy
import functools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from rfpad.torch import lengths, lengths_of
from tests.support.batches import Function, assert_same_as_alone, joined, padded, sequences

N = [5, 8, 3]
X = padded((3, 2, 8), N)


def size_of(x):
    return int(x.shape[-1])


def ones(x, kernel, **options):
    return F.conv1d(x, x.new_ones(1, 1, kernel), **options)


def from_the_data(x):
    t = x.sum(2, keepdim=True)
    return ones(1.0 + (torch.arange(t.max()) < t), 3, padding=1)


SIX, THREE = [1, 2, 3, 4, 5, 6], [1, 2, 3]


@pytest.mark.parametrize(
    ("function", "rows", "right"),
    [
        (
            lambda x: ones(F.pad(x, (0, -x.shape[-1] % torch.tensor(2))), 2, stride=2),
            ([1, 2, 3, 4], [5, 6, 7]),
            [11, 7],
        ),
        (lambda x: x.sum(-1) / len(x[0, 0]), (SIX, THREE), [2]),
        (lambda x: x.sum(-1) / size_of(x), (SIX, THREE), [2]),
        (lambda x: x.unbind(-1)[-1], (SIX, THREE), [3]),
        (lambda x: torch.from_numpy(x.numpy()).mean(-1), (SIX, THREE), [2]),
        (lambda x: torch.maximum(x, x.amax() - 20), ([50, 40, 30], [10, 0]), [10, 0]),
        (lambda x: F.scaled_dot_product_attention(x.mT, x.mT, x.mT), ([1, 1], [1]), [1]),
        (from_the_data, ([1, 1, 1], [1, 1]), [4, 4]),
    ],
)
def test_a_short_row_gets_the_value_that_it_has_alone(function, rows, right):
    model, n = Function(function), list(map(len, rows))
    x = torch.tensor([[each + [0] * (n[0] - len(each))] for each in rows], dtype=torch.float32)
    with lengths(model, n):
        assert model(x)[1].flatten()[: len(right)].tolist() == right


@pytest.mark.parametrize(
    "use",
    [
        *(int, float, math.sqrt, np.sqrt, round, np.float64, str, hash),
        lambda t: min(t, 4),
        lambda t: sum(range(t)),
        lambda t: t >> 1,
        lambda t: divmod(t, 3)[1],
        lambda t: len([0] * t),
        lambda t: {5: 2}.get(t, 7),
        lambda t: t in (3, 4),
        lambda t: isinstance(t, int),
        lambda t: np.arange(t).sum(),
        lambda t: np.prod([t, 2]),
        lambda t: t.bit_length(),
        lambda t: len(f"{t * 3}"),
        lambda t: torch.Size([t, 2]).numel(),
        lambda t: copy.deepcopy(t) % 4,
    ],
)
def test_no_use_of_a_size_sees_that_of_the_batch(use):
    assert_same_as_alone(Function(lambda x: x * float(use(x.shape[2]))), X, N)


def branching():
    return Function(lambda x: x.cumsum(2) if x.shape[2] % 2 else x.flip(2))


def test_only_the_module_that_branches_runs_per_sequence():
    model = nn.Sequential(nn.Conv1d(2, 2, 3), nn.Sequential(nn.Tanh(), branching())).double()
    with lengths(model, N) as scope:
        model(X)
    assert list(scope.one_by_one) == ["1.1"]
    with lengths(model, [5, 7, 3]) as scope:
        model(X)
    assert scope.one_by_one == {}


def test_without_the_fallback_the_module_and_the_reason_are_named():
    model = nn.Sequential(nn.Tanh(), branching())
    message = r"1 \(Function\) would have to run once per sequence, because .* a size that differs"
    with lengths(model, N, fallback=False), pytest.raises(ValueError, match=message):
        model(X)


def test_a_custom_op_is_not_taken_for_one_of_the_same_name():
    @torch.library.custom_op("rfpad_tests::gelu", mutates_args=())
    def gelu(x: torch.Tensor) -> torch.Tensor:
        return x.flip(-1).cumsum(-1)

    assert_same_as_alone(Function(torch.ops.rfpad_tests.gelu), X, N)
    assert_same_as_alone(Function(gelu), X, N)


@pytest.mark.parametrize("forward", [lambda x: x, lambda x: x.view_as(x), lambda x: x.flip(2)])
def test_a_custom_function_keeps_its_backward_pass(forward):
    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    model, x = Function(lambda x: Reversal.apply(x * 2).sum(2)), X.clone().requires_grad_()
    with lengths(model, N):
        model(x).sum().backward()
    assert [each.unique().tolist() for each in sequences(x.grad, N)] == [[-2]] * 3


def test_an_abandoned_attempt_leaves_no_trace():
    class Part(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls, self.memory = nn.BatchNorm1d(2).double(), 0, []

        def forward(self, x):
            self.calls += 1
            self.memory.append(self.norm(x.mul_(2)))
            y = sum(self.memory) * size_of(x)
            self.memory.clear()
            return y

    model = Function(lambda x, part: part(x) + x, part=Part())
    with lengths(model, N) as scope:
        y = model(X.clone())
    cells, stock = 2 * torch.cat(sequences(X, N), 2), nn.BatchNorm1d(2).double()
    pieces = zip(stock(cells).split(N, 2), cells.split(N, 2), N, strict=True)
    torch.testing.assert_close(sequences(y, N), [a * n + b for a, b, n in pieces])
    torch.testing.assert_close(model.part.norm.state_dict(), stock.state_dict())
    assert (model.part.calls, list(scope.one_by_one)) == (1, ["part"])


@pytest.mark.parametrize("is_module", [True, False])
def test_a_batch_norm_in_training_gets_the_whole_batch_inside_such_a_part(is_module):
    def function(x, first, norm):
        y = first(x) * size_of(x)
        y = norm(y) if is_module else F.batch_norm(y, None, None, training=True)
        return y.tanh().mean(2)

    norm = nn.BatchNorm1d(2) if is_module else nn.Identity()
    model = Function(function, first=nn.Conv1d(2, 2, 2), norm=norm).double()
    with lengths(model, N):
        y = model(X)
    cells = torch.cat([model.first(each) * each.shape[2] for each in sequences(X, N)], 2)
    pieces = F.batch_norm(cells, None, None, training=True).split([4, 7, 2], 2)
    expected = torch.cat([each.tanh().mean(2) for each in pieces])
    gradients = [
        torch.autograd.grad(each.square().sum(), model.first.weight) for each in (y, expected)
    ]
    torch.testing.assert_close((y, gradients[0]), (expected, gradients[1]))


def test_a_checkpoint_inside_such_a_part_repeats_the_draw_that_the_sequences_share():
    def noisy(x, conv):
        return x * (conv.weight.sum() * torch.rand(())).sin()

    conv, found = nn.Conv1d(1, 1, 1).double(), []
    for run in noisy, functools.partial(checkpoint, noisy, use_reentrant=False):
        model = nn.Sequential(
            Function(lambda x, conv, run=run: run(x * size_of(x), conv), conv=conv)
        )
        with lengths(model, N):
            y = model(X)
        slope = torch.autograd.grad(y.sum(), conv.weight)[0]
        # From the one factor sin(weight * noise), the right slope follows.
        angle = (y[0, 0, 0] / X[0, 0, 0] / N[0]).asin()
        found.append(slope / (y.sum() / angle.tan() * angle / conv.weight))
    torch.testing.assert_close(torch.cat(found).flatten().tolist(), [1.0, 1.0])


def test_a_checkpoint_around_such_a_part_repeats_a_first_call_that_finds_a_new_draw():
    def noisy(x, conv):
        y = conv(x * size_of(x)).sin()
        return conv(y * torch.rand(())).sin() if x.shape[2] == 8 else y

    slopes = []
    for run in lambda x, f: f(x), lambda x, f: checkpoint(f, x, use_reentrant=False):
        torch.manual_seed(0)
        model = Function(run, f=Function(noisy, conv=nn.Conv1d(2, 2, 1))).double()
        with lengths(model, N):
            loss = model(X).sum()
        slopes.append(torch.autograd.grad(loss, [*model.parameters()]))
    torch.testing.assert_close(*slopes)


def test_a_lazy_layer_in_such_a_part_gets_one_set_of_weights():
    model = Function(lambda x, f: f(x * size_of(x)), f=nn.LazyConv1d(8, 3, dtype=torch.float64))
    assert_same_as_alone(model.eval(), X, N)
    assert 0.1 < model.f.weight.abs().max() < 6**-0.5


def test_a_cache_that_follows_the_length_serves_each_sequence_and_later_calls():
    class Positions(nn.Module):
        length = table = None

        def forward(self, x):
            if x.shape[2] != self.length:
                self.length = x.shape[2]
                self.table = (torch.arange(self.length) / self.length)[None, None]
            return x + self.table

    model = Function(lambda x, add: add(add(x)[..., 1:]), add=Positions())
    for n in N, N, [8, 4, 4]:
        assert_same_as_alone(model, X, n)
        assert (type(model.add.length), type(model.add.table)) == (int, torch.Tensor)


def test_what_a_part_keeps_is_there_for_its_caller():
    class Part(nn.Module):
        def forward(self, x):
            self.scaled = x * size_of(x)
            return x

    kept = []
    by_list = Function(lambda x: kept.append(x * size_of(x)) or x)
    assert_same_as_alone(Function(lambda x, f: f(x) + f.scaled, f=Part()), X, N)
    assert_same_as_alone(Function(lambda x, f: f(x) + kept.pop(), f=by_list), X, N)


def test_a_part_may_change_a_list_that_it_is_given():
    def function(x, part):
        skips = [x, 2 * x]
        return part(x, skips) + skips.pop()

    part = Function(lambda x, skips: skips.pop() * size_of(x))
    assert_same_as_alone(Function(function, part=part), X, N)


def test_a_caller_that_handles_an_error_does_so_for_that_sequence_only():
    def function(x, part):
        try:
            return part(x)
        except Exception:
            return x.mean(2)

    part = Function(lambda x: x.view(1, 2, 2, -1).amax((2, 3)))
    assert_same_as_alone(Function(function, part=part), X, N)


@pytest.mark.parametrize("n", [N, [8, 8, 8], [5]])
def test_a_result_whose_batch_axis_is_not_first_keeps_its_place(n):
    model, x = Function(lambda x: (x * size_of(x))[None, ..., 1:]), padded((len(n), 2, 8), n)
    with lengths(model, n):
        y = model(x)
    assert (y.shape[:3], lengths_of(y).tolist()) == ((1, len(n), 2), [each - 1 for each in n])


@pytest.mark.parametrize("size", [size_of, lambda row: row.flatten()[:1]])
def test_a_list_with_an_item_for_each_sequence_is_joined(size):
    model = Function(lambda x: [{"last": row[:1, -1], "size": size(row)} for row in x])
    with lengths(model, N):
        y = model(X)
    assert y == [model(each)[0] for each in sequences(X, N)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x, round(float(x.sum()), 2)),
        lambda x: torch.tensor(x.numpy().sum()),
        lambda x: "a" * x.shape[2],
    ],
)
def test_what_cannot_be_joined_raises(function):
    model = Function(function)
    with lengths(model, N), pytest.raises(ValueError, match="Return"):
        model(X)


def test_values_never_flow_from_one_sequence_to_another():
    model = Function(lambda x: ((x - x.mean()) / x.std() + x.roll(1, 0)).sum(2))
    with lengths(model, N):
        torch.testing.assert_close(model(X), joined(Function(model.function), X, N))


def test_a_buffer_that_the_sequences_update_differently_is_refused_and_left_as_it_was():
    model = Function(lambda x: model.total.add_(size_of(x)).mul(0) + x)
    model.register_buffer("total", torch.zeros(()))
    with lengths(model, [2, 8, 5]), pytest.raises(ValueError, match="has no value for the batch"):
        model(X)
    assert model.total == 0
