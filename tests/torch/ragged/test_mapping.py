"""`batch_map` gives what the loop gives, and uses batches where they can give that."""

import collections
import dataclasses
import io
import itertools
import json
import logging
import queue
import random
import threading
import types
import uuid

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import rfpad.torch
from rfpad.torch import batch_map
from rfpad.torch.ragged.mapping import job, planning
from tests.support.batches import Function

N = [9, 5, 12, 7, 7, 4, 11, 6]


def clips(shape=lambda n: (1, 2, n), lengths=N):
    noise = torch.Generator().manual_seed(0)
    return [torch.randn(shape(n), generator=noise, dtype=torch.float64) for n in lengths]


def encoder(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), *more).double()


class Convs(TorchDispatchMode):
    """Notes the number of rows that each conv kernel gets."""

    def __init__(self, most=None):
        super().__init__()
        self.rows, self.most = [], most

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution.default:
            if self.most and len(args[0]) > self.most:
                raise torch.OutOfMemoryError
            self.rows.append(len(args[0]))
        return func(*args, **(kwargs or {}))


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor | float | np.ndarray):
        torch.testing.assert_close(found, expected, equal_nan=True)
    elif isinstance(expected, list | tuple | collections.deque):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif callable(expected):
        assert_same(found(), expected())
    elif hasattr(expected, "__dict__"):
        assert_same(vars(found), vars(expected))
    else:
        assert found == expected


def rows_of_convs(function, *inputs, **options):
    """Checks the results against the loop."""
    expected = [function(*arguments) for arguments in zip(*inputs, strict=True)]
    with Convs() as convs:
        assert_same(batch_map(function, *inputs, **options), expected)
    return convs.rows


@dataclasses.dataclass(frozen=True)
class Scores:
    values: torch.Tensor
    frames: int


RESULTS = {
    "tensor": lambda y: y,
    "scalar": lambda y: y.mean(),
    "nested": lambda y: {"y": (y[0], [y.sum(2), None]), "name": "a", "ones": torch.ones(2)},
    "named tuple": lambda y: y.max(2),
    "dataclass": lambda y: Scores(y.mT, y.shape[2]),
    "namespace": lambda y: types.SimpleNamespace(y=y),
    "deque": lambda y: collections.deque([y]),
    "numbers": lambda y: (y.sum().item(), float(y.detach().max()), len(y), y.shape, y.shape[2] / 2),
    "truth": lambda y: bool(y[0, 0, 0] > 0),
    "list": lambda y: y.argmax(1)[0].tolist(),
    "set": lambda y: set(y.argmax(1)[0].tolist()),
    "text": lambda y: "".join("abcd"[token] for token in y.argmax(1)[0]),
    "printed tensor": lambda y: f"{y.argmax(1)}",
    "json": lambda y: json.dumps({"frames": y.shape[2]}),
    "array": lambda y: y.detach().numpy(),
    "selection": lambda y: y[y > 0],
    "closure": lambda y: lambda: y,
    "other types": lambda y: y if y.shape[2] % 2 else None,
    "written later": lambda y: (y.mul_(2), y.tolist()),
    "distribution": lambda y: torch.distributions.Normal(y, 1.0),
}


@pytest.mark.parametrize("result", RESULTS.values(), ids=RESULTS)
def test_any_result_is_that_of_the_loop_and_the_model_runs_on_a_batch(result):
    model = encoder()
    assert rows_of_convs(lambda x: result(model(x)), clips()) == [1, 1, 6]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(2, 3, 3), lambda n: (2, n)),
        (lambda: nn.Conv1d(2, 3, 3), lambda n: (3, 2, n)),
        (lambda: nn.Conv1d(2, 3, 3), lambda n: (n, 2, 5)),
        (lambda: nn.Conv2d(2, 3, 3, 2), lambda n: (1, 2, n, 16 - n)),
        (lambda: nn.LSTM(2, 3, bidirectional=True), lambda n: (n, 2)),
        (lambda: nn.GRU(2, 3, batch_first=True), lambda n: (1, n, 2)),
        (lambda: nn.TransformerEncoderLayer(2, 1, 4), lambda n: (n, 1, 2)),
        (lambda: nn.Softmax(0), lambda n: (n,)),
        (lambda: nn.Tanh(), lambda n: ()),
    ],
)
def test_an_input_needs_no_batch_axis_and_any_axis_may_be_ragged(layer, shape):
    assert rows_of_convs(layer().double().eval(), clips(shape))[2:3] != [1]


def test_several_inputs_have_their_own_lengths_and_may_be_containers():
    model = encoder()

    def match(a, other, gain):
        return (model(a).mT @ model(other["b"])).softmax(2).amax(1) * gain

    others = [{"b": b} for b in clips(lengths=N[::-1])]
    assert rows_of_convs(match, clips(), others, [2] * 8)[4:] == [6, 6]


def test_only_inputs_of_one_kind_share_a_batch():
    weight = torch.ones(1, 2, 3)
    inputs = [x.float() if place % 2 else x for place, x in enumerate(clips())]
    assert rows_of_convs(lambda x: F.conv1d(x, weight.to(x)), inputs) == [1, 1, 3, 3]
    assert rows_of_convs(lambda x, s: F.conv1d(x.float(), weight, None, s), inputs, N) == [1] * 8


def test_an_input_that_holds_more_than_its_attributes_is_not_taken_for_another():
    errors = [ValueError(place) for place in range(8)]
    rows_of_convs(lambda x, error: x * error.args[0], clips(), errors)


def test_a_method_that_no_call_uses_may_print():
    class Model(nn.Conv1d):
        def describe(self):
            print(self)

    assert rows_of_convs(Model(2, 2, 3).double(), clips()) == [1, 1, 6]


def test_batch_size_is_a_maximum_and_a_batch_has_inputs_of_like_size():
    model, inputs = encoder(), clips(lengths=[5, 5, 40, 4, 41, 5, 42, 4])
    assert rows_of_convs(model, inputs, batch_size=3) == [1, 1, 3, 3]
    assert rows_of_convs(model, inputs, batch_size=1) == [1] * 8


def test_no_tensor_of_a_batch_outgrows_the_limit_even_if_the_first_input_is_small(monkeypatch):
    monkeypatch.setattr(planning, "TENSOR_BYTES", 4 * 30 * 30 * 8)
    model, inputs = encoder(), clips(lengths=[8] + [30] * 13)
    assert rows_of_convs(lambda x: model(x @ (x.mT @ x)), inputs) == [1, 1, 4, 4, 4]


def test_a_batch_that_does_not_fit_in_memory_is_split():
    model = encoder()
    with Convs(most=3) as convs:
        results = batch_map(model, clips())
    assert_same(results, list(map(model, clips())))
    assert convs.rows == [1, 1, 3, 3]


def test_large_inputs_get_plain_calls_on_a_cpu():
    model = nn.Conv1d(64, 64, 3).double()
    assert rows_of_convs(model, clips(lambda n: (1, 64, 300 * n))) == [1] * 8


def test_gradients_are_those_of_the_loop():
    model, inputs = encoder(), [x.requires_grad_() for x in clips()]
    gradients = [
        torch.autograd.grad(sum(y.sin().sum() for y in results), [*inputs, *model.parameters()])
        for results in (batch_map(model, inputs), map(model, inputs))
    ]
    torch.testing.assert_close(*gradients)


def test_each_result_has_memory_of_its_own():
    results = batch_map(lambda x: (x.tanh(), torch.zeros(2), []), clips())
    assert all(y.untyped_storage().nbytes() == y.nbytes for y, _, _ in results)
    assert len({id(part) for result in results for part in result}) == 3 * 8


COUNT = 0


def counting_in_a_global():
    global COUNT
    COUNT = 0

    def count(x):
        global COUNT
        COUNT += 1
        return x * COUNT

    return count, lambda: COUNT


def counting_long_inputs():
    """The first two calls change nothing."""
    count = 0

    def function(x):
        nonlocal count
        count += x.shape[2] not in N[:2]
        return x * count

    return function, lambda: count


def collecting_with_a_hook():
    model, seen = encoder(), []
    model[0].register_forward_hook(lambda _, x, y: seen.append(y))
    return model, lambda: seen


def with_batch_norm(**options):
    model = encoder(nn.BatchNorm1d(4, **options))
    return model, model.state_dict


def with_a_state_in_an_attribute():
    def function(x):
        model.state = model.state / 2 + x.mean(2)
        return model.state

    model = Function(function)
    model.state = 0
    return model, lambda: model.state


def adding_into(total, convert):
    def function(x):
        total[0] += convert(x.sum())
        return float(total[0])

    return function, lambda: total


def with_backward():
    model = encoder()
    return lambda x: model(x).sin().sum().backward(), lambda: model[0].weight.grad


def naming():
    names = itertools.count()
    return lambda x: (next(names), x), lambda: next(names)


def logging_each_call():
    logger, text = logging.Logger("calls"), io.StringIO()
    logger.addHandler(logging.StreamHandler(text))
    return lambda x: (logger.warning("called"), x)[1], text.getvalue


def seeded(x):
    torch.manual_seed(0)
    return x + torch.randn_like(x)


def with_its_own_generator(x):
    return torch.bernoulli(x.sigmoid(), generator=torch.Generator().manual_seed(0))


def filling(store, add, read):
    return lambda x: (add(store), x)[1], lambda: read(store)


STATEFUL = {
    "new generator": lambda: (with_its_own_generator, list),
    "large array": lambda: filling(np.zeros(1 << 20), lambda a: np.add(a, 1, a), np.ndarray.max),
    "bytes": lambda: filling(bytearray(), lambda b: b.append(1), len),
    "queue": lambda: filling(queue.SimpleQueue(), lambda q: q.put(1), queue.SimpleQueue.qsize),
    "global": counting_in_a_global,
    "only some inputs": counting_long_inputs,
    "hook": collecting_with_a_hook,
    "batch norm": with_batch_norm,
    "batch norm with no buffers": lambda: with_batch_norm(track_running_stats=False),
    "attribute": with_a_state_in_an_attribute,
    "tensor": lambda: adding_into(torch.zeros(1, dtype=torch.float64), lambda y: y),
    "array": lambda: adding_into(np.zeros(1), float),
    "backward": with_backward,
    "iterator": naming,
    "log": logging_each_call,
    "exact type": lambda: (lambda x: x * (type(x) is torch.Tensor), list),
    "write into the input": lambda: (lambda x: x.mul_(2).sum(), list),
    "dropout": lambda: (encoder(nn.Dropout()), torch.get_rng_state),
    "one draw": lambda: (lambda x: x * torch.rand(()), torch.get_rng_state),
    "returned draw": lambda: (lambda x: torch.rand(2), torch.get_rng_state),
    "draw in place": lambda: (lambda x: x * torch.empty(1).normal_(), torch.get_rng_state),
    "seed": lambda: (seeded, list),
    "Python's draw": lambda: (lambda x: x * random.random(), random.random),
    "NumPy's draw": lambda: (lambda x: x * np.random.rand(), np.random.rand),
}


@pytest.mark.parametrize("make", STATEFUL.values(), ids=STATEFUL)
def test_a_function_with_effects_gives_the_loops_results_and_effects(make, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)

    def outcome(run):
        function, effect = make()
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        inputs = clips(lengths=[*N[:2], 7, 4, 6, 8])
        return run(function, inputs), effect(), inputs

    assert_same(outcome(batch_map), outcome(lambda function, xs: list(map(function, xs))))


def test_a_function_that_reads_the_world_does_so_for_each_input():
    assert len({name for name, _ in batch_map(lambda x: (uuid.uuid4().hex, x), clips())}) == len(N)


@pytest.mark.parametrize(
    "draw", [lambda: np.random.default_rng().random(), lambda: random.Random().random()]
)
def test_a_generator_that_each_call_makes_gives_each_input_its_own_number(draw):
    assert len({number for number, _ in batch_map(lambda x: (draw(), x), clips())}) == len(N)


def test_a_plain_call_that_writes_into_a_tensor_counts_for_the_inputs_after_it():
    total, inputs = torch.zeros(()), clips()
    inputs[4] = inputs[4].float()  # it shares no batch
    results = batch_map(lambda x: (x, total.add_(1) if x.itemsize == 4 else total + 0), inputs)
    assert [float(count) for _, count in results] == [0, 0, 0, 0, 1, 1, 1, 1]


def test_a_model_prints_for_each_input_from_any_method_that_its_call_uses(capsys):
    class Model(nn.Module):
        @torch.no_grad()
        def forward(self, x):
            return self.noted(x)

        @staticmethod
        def noted(x):
            print("called")
            return x

    batch_map(Model(), clips())
    assert capsys.readouterr().out.count("called") == len(N)


def test_a_function_may_know_an_input_by_its_identity_or_an_attribute():
    inputs, expected = clips(), list(range(len(N)))
    by_key, by_id = dict(zip(inputs, expected, strict=True)), list(map(id, inputs))
    assert batch_map(lambda x: by_key.get(x), inputs) == expected
    assert batch_map(lambda x: by_id.count(id(x)), inputs) == [1] * len(N)
    for x, place in by_key.items():
        x.place = place
    assert batch_map(lambda x: getattr(x, "place", None), inputs) == expected


def test_a_change_that_another_thread_may_have_made_is_not_undone(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    function, count = counting_long_inputs()
    with pytest.warns(UserWarning, match="pass batch_size=1"):
        batch_map(function, clips(lengths=[*N[:2], 7, 4]))
    assert count() == 3


@pytest.mark.parametrize(
    "risky", [lambda x: x[0, 0, 5], lambda x: 1 / (x.shape[2] - 7), lambda x: {7: 1}[x.shape[2]]]
)
def test_an_error_that_the_function_handles_counts_for_its_own_input_only(risky):
    def function(x):
        try:
            return risky(x)
        except Exception:
            return None

    rows_of_convs(function, clips())


def test_a_module_that_changes_its_argument_is_called_for_each_input():
    note_mean = Function(lambda x, notes, net: notes.append(net(x).mean()), net=encoder())

    def function(x):
        note_mean(x, notes := [])
        return f"{notes[0]:.3f}"

    rows_of_convs(function, clips())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("outer", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_a_result_has_a_gradient_if_it_has_one_in_the_loop(mode, outer):
    function = mode()(encoder().forward)
    with outer():
        results, expected = batch_map(function, clips()), list(map(function, clips()))
    assert_same(results, expected)
    assert [y.requires_grad for y in results] == [y.requires_grad for y in expected]


def test_a_function_that_prints_does_so_for_each_input_in_order(capsys):
    batch_map(lambda x: print(x.shape[2]), clips())
    assert capsys.readouterr().out.split() == list(map(str, N))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_an_unused_draw_a_computed_weight_and_a_hook_with_no_effect_leave_the_batch_whole():
    model = encoder()
    nn.utils.weight_norm(model[0])
    model[1].register_forward_hook(lambda _, x, y: y - y.mean(y.dim() - 1, True))
    assert rows_of_convs(lambda x: (torch.rand(()), model(x))[1], clips()) == [1, 1, 6]


def test_a_small_part_may_run_once_for_each_input():
    model = encoder(Function(lambda x: x[..., :-1] if x.shape[2] % 2 else x), nn.Conv1d(4, 1, 2))
    assert rows_of_convs(model, clips())[4:] == [6, 6]


def test_old_layers_and_attached_models_give_the_loops_results():
    old = rfpad.torch.Conv1d(2, 2, 3, 2, "same", behavior=1).double()
    rows_of_convs(nn.Sequential(nn.Sigmoid(), old), clips())
    model = Function(lambda x, n, net: net(x), net=encoder())
    rfpad.torch.attach(model, lambda args, kwargs: args[1])
    rows_of_convs(lambda x: model(x, [x.shape[2] - 1]), clips())
    assert rows_of_convs(lambda x: model(x, None), clips()) == [1, 1, 6]


@pytest.mark.parametrize("function", [encoder(), lambda x: x[..., 2:].max()])
def test_the_first_input_that_fails_raises_the_functions_own_error(function):
    with pytest.raises(RuntimeError) as caught:
        batch_map(function, clips(lengths=[5, 6, 7, 8, 2, 9, 1]))
    assert caught.value.__notes__[-1].endswith("the inputs at index 4.")


def test_no_input_gives_no_result_and_any_iterable_will_do():
    assert batch_map(torch.tanh, []) == []
    assert_same(batch_map(torch.tanh, iter(clips())), list(map(torch.tanh, clips())))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((clips(), torch.tanh), {}, "function is a list"),
        ((torch.tanh,), {}, "there is no input"),
        ((torch.tanh, torch.ones(3, 2)), {}, "input 1 is a Tensor"),
        ((torch.add, clips(), 2), {}, "input 2 is a int.* closure"),
        ((torch.add, clips(), clips()[1:]), {}, r"have \[8, 7\] items"),
        ((torch.tanh, clips()), {"batch_size": 0}, "batch_size is 0"),
        ((torch.tanh, clips()), {"batch_size": 2.5}, "batch_size is 2.5"),
    ],
)
def test_bad_arguments_get_an_error_that_names_the_cause(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        batch_map(*arguments, **options)


@pytest.mark.parametrize(
    ("is_terminal", "quiet", "is_shown"), [(True, 0, True), (True, 1e9, False), (False, 0, False)]
)
def test_only_long_work_on_a_terminal_shows_progress(is_terminal, quiet, is_shown, monkeypatch):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda _: is_terminal})()
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(job, "_QUIET_SECONDS", quiet)
    batch_map(torch.tanh, clips())
    assert "1/8" in stream.getvalue() if is_shown else not stream.getvalue()
