import asyncio
import copy
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import rfpad
from rfpad import engine
from rfpad.torch import lengths
from tests.support.batches import Function, assert_same_as_alone, padded, sequences

N = [5, 8, 3]
X = padded((3, 2, 8), N)
NEEDS_TORCHSCRIPT = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has none"
)


def conv(channels=2, behavior=5):
    torch.manual_seed(0)
    return rfpad.torch.Conv1d(channels, channels, 3, padding=1, behavior=behavior).double()


def encoder():
    return nn.Sequential(conv(), nn.GroupNorm(1, 2), nn.AdaptiveAvgPool1d(1)).double()


def alone(model, x=X, n=N):
    return torch.cat([model(each) for each in sequences(x, n)])


def attached(model):
    hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()]
    methods = dict(vars(nn.Module)), torch.utils.checkpoint.CheckpointFunction
    return hooks, methods, list(engine.interceptors), torch._C._len_torch_function_stack()


def test_the_result_and_what_hooks_see_are_plain_tensors():
    model, seen = encoder(), []
    model[0].register_forward_hook(lambda _, args, y: seen.extend([*args, y]))
    with lengths(model, N):
        seen.append(model(X))
    assert [type(each) for each in seen] == [torch.Tensor] * 3
    torch.testing.assert_close(seen[-1], alone(model))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_nothing_stays_attached_after_an_error(error):
    def fail(x, layer):
        layer(x)
        raise error

    model = Function(fail, layer=conv())
    before = attached(model)
    with pytest.raises(error), lengths(model, N):
        model(X)
    assert attached(model) == before


def test_a_scope_serves_many_calls_and_survives_one_that_fails():
    model = encoder()
    with lengths(model, N):
        with pytest.raises(ValueError, match="for 3 sequences"):
            model(X[:2])
        first, second = model(X), model(-X)
    torch.testing.assert_close((first, second), (alone(model), alone(model, -X)))


def test_the_innermost_scope_wins_and_the_outer_one_comes_back():
    model = encoder()
    with lengths(model, N):
        with lengths(model, [2, 2, 3]):
            inner = model(X)
        outer = model(X)
    torch.testing.assert_close((inner, outer), (alone(model, n=[2, 2, 3]), alone(model)))


def test_code_outside_the_model_is_left_alone():
    model, other = encoder(), encoder()
    expected = other(X), X.mean(2)
    with lengths(model, N):
        model(X)
        torch.testing.assert_close((other(X), X.mean(2)), expected)


def test_threads_that_share_a_model_each_have_their_own_lengths():
    model, barrier = encoder(), threading.Barrier(3, timeout=30)
    expected = [alone(model), alone(model, n=[2, 2, 3]), model(X)]
    model[0].register_forward_hook(lambda *_: barrier.wait() * 0 or None)

    def run(n):
        if n is None:
            return model(X)
        with lengths(model, n):
            return model(X)

    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(run, [N, [2, 2, 3], None])), expected)


def test_a_copy_made_inside_a_scope_is_not_in_it():
    model = encoder()
    expected = model(X)
    with lengths(model, N):
        torch.testing.assert_close(copy.deepcopy(model)(X), expected)


def test_a_size_that_the_model_keeps_is_a_plain_number_later():
    kept = []
    model = Function(lambda x: kept.append(x.shape[2]) or x[..., : kept[0] - 2].sum(2))
    with lengths(model, N):
        model(X)
    with lengths(model, [8, 7, 8]):
        torch.testing.assert_close(model(X), X[..., :6].sum(2))
    assert type(pickle.loads(pickle.dumps(kept[0]))) is int


def test_the_first_input_may_be_a_keyword_among_others():
    class Model(nn.Module):
        def forward(self, x, scale):
            return x.mean(2) * scale

    model = Model()
    with lengths(model, torch.tensor(N)):
        y = model(scale=torch.ones(3, 2), x=X)
    torch.testing.assert_close(y, alone(lambda x: x.mean(2)))


@pytest.mark.parametrize("first", [lambda x: x, lambda x: x[..., : int(x.shape[2])]])
def test_a_second_input_is_cropped_only_by_a_scope_of_its_own(first):
    model = Function(lambda x, other, a, b: a(first(x)) + b(other), a=encoder(), b=encoder())
    other = padded(X.shape, [8, 2, 4])
    with lengths(model, N, per_row="argument 1"):
        whole = model(X, other)
    with lengths(model, N), lengths(model.b, [8, 2, 4]):
        y = model(X, other)
    torch.testing.assert_close(whole, alone(model.a) + model.b(other))
    torch.testing.assert_close(y, alone(model.a) + alone(model.b, other, [8, 2, 4]))


def test_lengths_that_the_model_passes_itself_are_followed():
    model = Function(lambda x, layer: layer(x, [2, 2, 3])[0].mean(2), layer=conv())
    with lengths(model, N):
        y = model(X)
    torch.testing.assert_close(y, alone(lambda x: model.layer(x).mean(2), n=[2, 2, 3]))


def test_observers_see_each_layers_lengths():
    model, calls = encoder(), []
    engine.observers.append(calls.append)
    try:
        with lengths(model, N):
            model(X)
    finally:
        engine.observers.remove(calls.append)
    assert [call.lengths.tolist() for call in calls] == [[[5], [8], [3]]]


@pytest.mark.parametrize("size", [8, 9], ids=["filled", "overpadded"])
@pytest.mark.parametrize("fill", [100.0, torch.nan])
@pytest.mark.parametrize(
    ("first", "time"),
    [
        (lambda x, net, linear: net(x), 2),
        (lambda x, net, linear: net(2 * x.transpose(1, 2)), 1),
        (lambda x, net, linear: net(linear(x.view(x.shape)).mT), 1),
    ],
)
def test_the_first_layer_tells_time_from_as_many_features(first, time, size, fill):
    model = Function(first, net=conv(8), linear=nn.Linear(8, 8).double())
    x = padded((3, 8, size), N, fill=fill).movedim(2, time)
    assert_same_as_alone(model, x, N, axes=[time])


@pytest.mark.parametrize("size", [8, 9])
@pytest.mark.parametrize(
    "first", [lambda x: nn.functional.pad(x, (2, 0)), lambda x: x * int(x.numel())]
)
def test_the_layer_that_tells_time_may_come_after_other_work(first, size):
    model = Function(lambda x, net: net(first(x)), net=conv(8))
    assert_same_as_alone(model, padded((3, 8, size), N), N)


def test_a_waveform_has_its_lengths_on_its_last_axis():
    model = Function(lambda x, net: net(x[:, None]), net=conv(1))
    assert_same_as_alone(model, X[:, 0], N, axes=[1])


def test_axes_settles_what_no_layer_does():
    model, x = Function(lambda x: x.mean(1)), padded((3, 8, 8), N, axes=[1])
    with lengths(model, N), pytest.raises(ValueError, match="Say which, with axes=1 or axes=2"):
        model(x)
    with lengths(model, N, axes=1):
        torch.testing.assert_close(model(x), alone(lambda x: x.mean(2), x.mT))


def test_a_layer_of_a_fixed_size_along_the_lengths_is_refused():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 1)).double()
    with lengths(model, N), pytest.raises(ValueError, match="no sequence could run alone"):
        model(X)


def test_nan_on_a_real_cell_stays():
    model, x = conv(8), padded((3, 8, 8), N)
    x[0, 7, 0] = torch.nan
    with lengths(model, N):
        assert model(x).isnan().flatten(1).any(1).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("n", "axes", "message"),
    [
        ([5, 9, 3], None, r"n reaches \[9\]"),
        ([5, -1, 3], None, "holds the length -1"),
        ([0.5, 1.0, 0.25], None, "not as a share"),
        (torch.ones(3, 7, dtype=torch.bool), None, "does not fit"),
        (torch.arange(8).expand(3, 8) != 2, None, "has holes"),
        (torch.arange(8).expand(3, 8) > 2, None, 'in front. Pass side="left"'),
        (5, None, r"shape \[\]"),
        ([[1], [1, 2]], None, "no tensor or list"),
        ([[1, 1, 1]] * 3, None, "3 ragged axes"),
        (N, 0, "axis 0 is the batch"),
    ],
)
def test_bad_lengths_get_an_error_that_names_the_cause(n, axes, message):
    model = encoder()
    with pytest.raises(ValueError, match=message), lengths(model, n, axes=axes):
        model(X)


def test_a_call_around_the_model_is_refused():
    model = encoder()
    with lengths(model, N), pytest.raises(ValueError, match=r"Call model\(x\), not model.forward"):
        model.forward(X)


@NEEDS_TORCHSCRIPT
@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_a_traced_model_is_refused():
    model = torch.jit.trace(nn.ReLU(), X)
    with pytest.raises(ValueError, match="compiled, scripted"), lengths(model, N):
        pass


def test_a_layer_whose_behavior_does_not_mask_keeps_it_and_says_so():
    model = nn.Sequential(conv(behavior=3))
    expected = model(X)
    with (
        lengths(model, N),
        pytest.warns(UserWarning, match=r'0 \(Conv1d\) .* "rfpad:3", which reads'),
    ):
        torch.testing.assert_close(model(X), expected)


def test_tasks_that_inherit_a_scope_do_not_disturb_each_other():
    model = encoder()

    async def many():
        with lengths(model, N):
            return await asyncio.gather(*(asyncio.to_thread(model, X * i) for i in range(40)))

    torch.testing.assert_close(asyncio.run(many()), [alone(model, X * i) for i in range(40)])


def test_a_pickle_made_inside_a_scope_is_the_same_as_outside():
    model = encoder()
    expected = pickle.dumps(model)
    with lengths(model, N):
        model(X)
        assert pickle.dumps(model) == expected


def test_a_submodule_that_is_called_in_place_of_the_model_is_refused():
    model = nn.Sequential(nn.Softmax(2))
    with pytest.raises(ValueError, match="ran outside a call of the model"), lengths(model, N):
        model.forward(X)


@pytest.mark.parametrize(
    "ship",
    [
        lambda model: torch.compile(model, backend="eager")(X),
        lambda model: torch.compile(lambda x: model(x) + 1, backend="eager", fullgraph=True)(X),
        lambda model: torch.export.export(model, (X,)),
        pytest.param(lambda model: torch.jit.trace(model, X), marks=NEEDS_TORCHSCRIPT),
    ],
)
def test_compiling_or_exporting_inside_a_scope_points_to_with_lengths(ship):
    model = encoder()
    with lengths(model, N), pytest.raises(Exception, match="with_lengths"):
        ship(model)


@pytest.mark.filterwarnings("ignore:`torch.jit.script")
@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda part: torch.jit.script(part), marks=NEEDS_TORCHSCRIPT),
        lambda part: torch.compile(part, backend="eager"),
    ],
)
def test_a_compiled_or_scripted_part_gives_its_result_alone(wrap):
    part = nn.Sequential(nn.Conv1d(2, 2, 3), nn.GroupNorm(1, 2)).double()
    assert_same_as_alone(nn.Sequential(conv(), wrap(part)), X, N)


def test_an_old_layer_refuses_to_run_per_sequence():
    model = Function(lambda x, layer: layer(x[..., : int(x.shape[2])]), layer=conv(behavior=3))
    with lengths(model, N), pytest.raises(ValueError, match="would change its pinned numbers"):
        model(X)


def test_an_old_layer_sees_the_padding_that_stock_layers_leave():
    model = nn.Sequential(nn.Tanh(), conv(behavior=1), nn.Sigmoid(), conv(behavior=1))
    expected = model(X)
    with lengths(model, N), pytest.warns(UserWarning, match="reads past"):
        assert torch.equal(model(X), expected)


def test_threads_may_share_a_model_that_caches_a_table():
    def function(x):
        if model.table is None or len(model.table) != x.shape[2]:
            model.table = torch.linspace(0, 1, x.shape[2])
        time.sleep(0.001)
        return (x * model.table).sum(2)

    model = Function(function)
    model.table = None

    async def many():
        with lengths(model, N):
            return await asyncio.gather(*(asyncio.to_thread(model, X) for _ in range(24)))

    torch.testing.assert_close(asyncio.run(many()), [alone(model)] * 24)
