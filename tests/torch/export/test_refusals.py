"""What `with_lengths` cannot do raises, and names the module, the line and the reason."""

import itertools
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import rfpad
import rfpad.torch
from rfpad.torch import with_lengths
from tests.support.exporting import Calling, assert_as_alone, joined, rows_of

ROWS = rows_of([13, 22, 7])


@torch.library.custom_op("rfpad_tests::gelu", mutates_args=())
def not_gelu(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1)


not_gelu.register_fake(torch.empty_like)


def catches_everything(x):
    try:
        return x / int(x.shape[2])
    except Exception:
        return x


REFUSED = [
    (lambda x: x * 2 if x.shape[2] > 20 else x, "branches on a size"),
    (lambda x: x * 2 if x.shape[2] % 2 else x, "branches on a size"),
    (lambda x: x * 2 if x.shape[2] == 999 else x, "branches on a size"),
    (lambda x: x[..., : min(x.shape[2], 20)], "branches on a size"),
    (lambda x: x / len(x[0, 0]), "as a Python number"),
    (lambda x: x.unbind(2)[-1], "as a Python number"),
    (catches_everything, "as a Python number"),
    (lambda x: x * 2 if x.sum() > 0 else x, "tensor's value"),
    (lambda x: x[x > 0], "depends on the data"),
    (lambda x: x.nonzero(), "tensor's value"),
    (lambda x: torch.from_numpy(x.detach().numpy()), "memory"),
    (lambda x: x.median(2).values, "no rule for aten.median"),
    (lambda x: torch.fft.rfft(x).abs(), "Fourier transform along a ragged axis"),
    (lambda x: not_gelu(x), "no rule for rfpad_tests.gelu"),
    (lambda x: F.interpolate(x, 9, mode="nearest-exact"), "no rule"),
    (lambda x: F.max_pool1d(x, 2, return_indices=True)[1], "indices of a max pool"),
    (lambda x: F.conv1d(x, x[:1, :, :3]), "weight that depends on the input"),
    (lambda x: x[..., x.shape[2] // 4 * 4 :], "shrinks"),
    (lambda x: rfpad.max_pool(x, 3, padding=1, behavior=3), 'behavior "rfpad:3"'),
]


@pytest.mark.parametrize(("function", "reason"), REFUSED)
def test_a_refusal_names_the_module_the_line_and_the_reason(function, reason):
    with pytest.raises(ValueError, match=reason) as caught:
        with_lengths(nn.Sequential(nn.Tanh(), Calling(function)), ROWS[0], axes=2)
    line = function.__code__.co_firstlineno + 2 * (function is catches_everything)
    assert f"module '1' (Calling) at {__file__}:{line}," in str(caught.value)


class Counting(nn.Module):
    steps = None

    def __init__(self, start):
        super().__init__()
        self.steps = start

    def forward(self, x):
        self.steps = self.steps + 1
        return x * self.steps


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(4, dtype=torch.float64))

    def forward(self, x):
        self.last.copy_(x.mean((0, 2)))
        return x


class Stateful(nn.Module):
    def __init__(self, step, state):
        super().__init__()
        self.step, self.state = step, state

    def forward(self, x):
        return self.step(self, x)


def carrying(model, x):
    model.state = x.mean(2, keepdim=True) + (0 if model.state is None else model.state)
    return F.dropout(x + model.state)


def counting_in_a_dict(model, x):
    model.state["steps"] += 1
    return x if model.state["steps"] < 100 else -x


def skip_connection(x):
    y = F.interpolate(F.avg_pool1d(x, 2), scale_factor=2.0)
    return torch.cat([x, F.pad(y, (0, 1)) if y.shape[-1] != x.shape[-1] else y], 1)


@pytest.mark.parametrize("size", [12, 13])
def test_a_branch_is_refused_even_if_its_graph_would_fail_on_the_other_side(size):
    with pytest.raises(ValueError, match=r"F\.pad.+branches on a size"):
        with_lengths(Calling(skip_connection), rows_of([size])[0], axes=2)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Counting(0), "assigns to self.steps"),
        (Counting(torch.zeros(())), "assigns to self.steps"),
        (Stateful(carrying, None), "the call before it left behind"),
        (Stateful(lambda m, x: x * len(m.state.append(0) or m.state), []), "left behind"),
        (Stateful(lambda m, x: x * next(m.state), itertools.count()), "left behind"),
        (Stateful(counting_in_a_dict, {"steps": 0}), "changes a number"),
        (Stateful(lambda m, x: x * m.state.random(), random.Random(0)), "random generator"),
        (Calling(lambda x: x * len(Path(__file__).read_bytes())), "opens a file at"),
        (Remembering(), "stores something from the input"),
        (Calling(lambda x: x * random.random()), "Python's or NumPy's random numbers"),
        (Calling(lambda x: x.mean()), "no row for each input"),
        (Calling(lambda x: x.mean(2) @ x.mean(2).T), "no row for each input"),
        (Calling(lambda x: (x, object())), "holds a"),
        (Calling(lambda x: (x, x.shape[2])), "holds a"),
        (Calling(lambda x: x if isinstance(x.shape[2], int) else -x), "model's own result"),
        (nn.Linear(13, 2).double(), "exactly 13 cells"),
        (nn.LSTM(13, 2).double(), "exactly 13 cells"),
        (nn.BatchNorm1d(4, momentum=None).double(), "tensor's value"),
        (rfpad.torch.Conv1d(4, 4, 3, padding=1, behavior=3).double(), "convert"),
        (rfpad.torch.MaxPool1d(3, 2, "same", behavior=4), "convert"),
    ],
)
def test_a_model_is_refused(model, reason):
    with pytest.raises(ValueError, match=reason):
        with_lengths(model, ROWS[0], axes=2)


def test_following_the_advice_for_an_old_layer_works():
    model = rfpad.torch.convert(rfpad.torch.MaxPool1d(3, 2, "same", behavior=3), behavior=5)
    module = with_lengths(model, ROWS[0], axes=2)
    assert_as_alone(model, module, ROWS)
    model.behavior = 3
    with pytest.raises(ValueError, match='behavior "rfpad:3"'):
        module(*joined(ROWS))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def test_a_custom_gradient_is_never_replaced_by_a_wrong_one():
    model = Calling(lambda x: x + Reversal.apply(x))
    module = with_lengths(model, ROWS[0], axes=2)
    with pytest.raises(ValueError, match=r"sets its own gradient.*no_grad"):
        module(*joined(ROWS))
    with torch.no_grad():
        assert_as_alone(model, module, ROWS)


def multiples_of_four(x):
    if x.shape[2] % 4:
        raise ValueError("only multiples of 4")
    return x


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x: F.avg_pool1d(x, 5), 5, 4),
        (lambda x: x + torch.ones(30)[: x.shape[2]], 30, 31),
        (lambda x: x.unflatten(2, (-1, 2)), 2, 3),
        (multiples_of_four, 4, 6),
        (lambda x: x if x.shape[2] > 1 else -x, 2, 1),
        (lambda x: x if x.shape[2] < 5000 else -x, 4999, 5000),
    ],
)
def test_a_length_for_which_the_trace_does_not_hold_raises(function, good, bad):
    model = Calling(function)
    module = with_lengths(model, rows_of([12])[0], axes=2)
    assert_as_alone(model, module, rows_of([good, 8]))
    with pytest.raises(ValueError, match=f"Input 1 has the length n = {bad}, .*{__file__}"):
        module(*joined(rows_of([8, bad])))


@pytest.mark.parametrize(
    ("shape", "n", "message"),
    [
        ((2, 4, 9), [9, 10], r"n reaches \[10\]"),
        ((2, 4, 9), [0, 9], "Input 0 has the length n = 0"),
        ((2, 4, 9), [1.0, 0.5], "whole numbers"),
        ((2, 4, 9), [9], "n is for 1 sequences"),
        ((2, 4, 9), [[9, 9], [9, 9]], "each of the 2 columns"),
        ((2, 5, 9), [9, 9], r"traced for \['batch', 4, 'n'\]"),
    ],
)
def test_bad_input_gets_a_clear_error(shape, n, message):
    with pytest.raises(ValueError, match=message):
        with_lengths(nn.Tanh(), torch.ones(1, 4, 7), axes=2)(torch.ones(shape), n)


@pytest.mark.parametrize(
    ("axes", "message"), [(None, "axes=1 or axes=2"), (0, "axes is"), (3, "axes is")]
)
def test_axes_that_are_unclear_or_wrong_raise(axes, message):
    with pytest.raises(ValueError, match=message):
        with_lengths(nn.Tanh(), ROWS[0], axes)


def test_a_trace_leaves_nothing_in_the_model():
    class Caching(nn.Module):
        def forward(self, x):
            self.latest = x
            return x / int(x.shape[2])

    model = Caching()
    with pytest.raises(ValueError, match="Python number"):
        with_lengths(model, ROWS[0], axes=2)
    assert not hasattr(model, "latest")
    assert not torch.compiler.is_compiling()
