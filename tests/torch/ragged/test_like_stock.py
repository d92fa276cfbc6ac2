"""In all but each sequence's values, a call looks like the stock model's call on the batch."""

import dataclasses
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.testing import assert_close

from rfpad.torch import lengths, lengths_of
from tests.support.batches import joined, padded, sequences

N = [5, 8, 3]
X = padded((3, 3, 8), N, fill=0)
IS_PADDING = (torch.arange(8) >= torch.tensor(N)[:, None])[:, None]


class Model(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers).double()

    def forward(self, x, other=None):
        return self.function(x, *([] if other is None else [other]), **self.layers)


@pytest.fixture(params=["batched", "one by one"])
def build(request):
    """Makes a model that runs on the whole batch, or one that has to run once per sequence."""

    def make(function, **layers):
        def branching(x, *more, **layers):
            int(x.shape[2])
            return function(x, *more, **layers)

        torch.manual_seed(0)
        return Model(function if request.param == "batched" else branching, **layers)

    return make


def inside(model, *args, n=N, **options):
    with lengths(model, n, axes=2, **options):
        return model(*args)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packing_by_hand_gives_the_stock_results(build, kind, batch_first):
    def function(x, n, net):
        y, state = net(rnn.pack_padded_sequence(x.mT, n, True, enforce_sorted=False))
        return rnn.pad_packed_sequence(y, batch_first, -1.0, total_length=x.shape[2]), state

    model = build(function, net=kind(3, 4, 2, bidirectional=True))
    assert_close(inside(model, X, torch.tensor(N)), model(X, torch.tensor(N)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x, torch.zeros(len(x), 5), torch.ones(1, 5), torch.zeros(2, x.size(0))),
        lambda x: (x, torch.eye(x.shape[2]), torch.arange(x.shape[2])[None]),
        lambda x: x.sum(2).view(1, -1),
        lambda x: x.sum(2).T,
        lambda x: x.sum(2).squeeze().flatten(),
        lambda x: x.new_tensor(np.ones((2, 2))),
    ],
)
def test_results_have_the_stock_shapes(build, function):
    model = build(function)
    assert_close(inside(model, X), model(X))


def packed(x):
    return rnn.pack_padded_sequence(x.mT, (x != 0).any(1).sum(1), True, enforce_sorted=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.permute(2, 0, 1).flatten(0, 1),
        lambda x: x.permute(2, 0, 1).reshape(-1, 3),
        lambda x: x.permute(2, 0, 1).flatten(),
        lambda x: x.mT.reshape(-1, 3),
        lambda x: x[..., 0].repeat(2, 1),
        lambda x: x[..., 0].repeat_interleave(2, 0),
        lambda x: torch.cat([x[..., 0], x[..., 1]]),
        lambda x: x.mT[(x != 0).any(1)],
        lambda x: x.permute(2, 0, 1)[(x != 0).any(1).T],
        lambda x: packed(x).data,
        lambda x: rnn.pad_sequence(rnn.unpack_sequence(packed(x)), batch_first=True),
    ],
)
def test_rows_that_share_an_axis_with_other_cells_are_in_the_stock_order(build, function):
    model = build(function)
    inside(model, torch.ones_like(X), n=[8, 8, 8])  # a batch that shows nothing of the order
    assert_close(inside(model, X), model(X))


def test_a_tensor_from_an_old_style_constructor_belongs_to_its_sequence(build):
    model = build(lambda x: torch.DoubleTensor(len(x), 3).zero_().add_(x[..., 0]))
    assert_close(inside(model, X), X[..., 0])


def test_one_number_for_each_row_comes_back_after_a_loop_over_the_frames():
    model = Model(lambda x: (frame := x[:, None].unbind(3)[0]) @ frame.mT)
    assert_close(inside(model, X), model(X))


def test_a_shape_that_cannot_be_joined_is_refused():
    with pytest.raises(ValueError, match="returns a shape"):
        inside(Model(lambda x: x[..., : int(x.shape[2])].shape), X)


def test_squeeze_leaves_the_batch_where_the_stock_call_has_it():
    model = Model(lambda x: x.permute(2, 0, 1).squeeze())
    assert_close(inside(model, X), model(X))


@pytest.mark.parametrize("n", [[5, 5, 5], [5, 6, 3]])
def test_a_result_has_the_padded_size_although_no_sequence_fills_it(n):
    model, x = Model(lambda x: x[..., : int(x.shape[2]) - 1]), padded((3, 3, 8), n)
    y = inside(model, x, n=n)
    assert (y.shape, lengths_of(y).tolist()) == ((3, 3, 7), [length - 1 for length in n])


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: F.interpolate(x, scale_factor=x.shape[2] - 2), (3, 3, 48)),
        (lambda x: x.unflatten(2, ((x.shape[2] + 2) // 4, -1)), (3, 3, 2, 4)),
        (lambda x: x[..., : int(x.shape[2])] + torch.linalg.matrix_rank(x)[:, None, None], X.shape),
    ],
)
def test_a_result_has_the_stock_size_although_all_lengths_are_equal_and_shorter(function, shape):
    assert inside(Model(function), padded((3, 3, 8), [3] * 3), n=[3] * 3).shape == shape


@pytest.mark.parametrize("layer", [nn.PReLU(), nn.ReflectionPad1d(1), nn.GroupNorm(1, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_autocast_a_result_has_the_stock_type(layer, dtype):
    with torch.autocast("cpu", torch.bfloat16):
        assert inside(layer, X.to(dtype)).dtype == layer(X.to(dtype)).dtype


@dataclasses.dataclass
class Tally:
    calls: int = 0
    last: torch.Tensor | None = None


def test_what_the_model_writes_into_its_arguments_is_written_once(build):
    def function(x, given):
        x.add_(1)
        given["state"].add_(x[:, :, 0])
        given["steps"].add_(1)
        given["array"] += 1
        given["log"][0] = "seen"
        given["tally"].calls += 1
        given["tally"].last = x[:, :, 0] * 2
        del given["spare"]
        return given

    def arguments():
        state, steps = torch.zeros(3, 3, dtype=X.dtype), torch.zeros(())
        others = {"array": np.zeros(2), "log": ["new", "old"], "tally": Tally(), "spare": 1}
        return X.clone(), {"state": state, "steps": steps, **others}

    model, (x, given), (stock_x, stock) = build(function), arguments(), arguments()
    assert inside(model, x, given) is given
    model(stock_x, stock)
    assert (given.pop("log"), given["tally"].calls) == (["seen", "old"], 1)
    assert_close(given.pop("tally").last, stock.pop("tally").last)
    assert_close((x, given), (stock_x, {key: stock[key] for key in ("state", "steps", "array")}))


def test_gradients_pass_through_an_argument_that_was_written(build):
    model, x = build(lambda x: x.mul_(3)), X.clone().requires_grad_()
    inside(model, written := x * 2)
    (written * ~IS_PADDING).sum().backward()
    assert_close(x.grad, 6.0 * ~IS_PADDING.expand_as(X), check_dtype=False)


OWN_GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("draw", "distinct"),
    [
        (lambda x: torch.rand(len(x)), 3),
        (lambda x: torch.tensor(np.random.rand(x.size(0))), 3),
        (lambda x: torch.tensor([random.random() for _ in x]), 3),
        (lambda x: torch.tensor(OWN_GENERATOR.random(len(x))), 3),
        (lambda x: torch.rand(1), 1),
        (lambda x: torch.rand(1) * len(x), 1),
        (lambda x: torch.rand(len(x)) * 0 + torch.rand(()), 1),
        (lambda x: np.random.random(), 1),
        (lambda x: np.random.laplace(), 1),
        (lambda x: torch.rand(x.shape[2])[0], 1),
    ],
)
def test_rows_share_a_random_draw_exactly_if_they_do_in_the_stock_call(build, draw, distinct):
    model = build(lambda x: x[:, 0, 0] * 0 + draw(x))
    for _ in range(2):
        assert len(inside(model, X).unique()) == len(model(X).unique()) == distinct


def test_layers_are_dropped_for_the_whole_batch_while_each_row_gets_its_own_mask(build):
    def function(x):
        y = x[:, 0, 0] * 0 + torch.tensor(np.random.rand(len(x)))
        for layer in range(12):
            y = y + 2**layer if np.random.rand() < 0.5 else y
        return y

    y = inside(build(function), X)
    assert (len(y.floor().unique()), len(y.frac().unique())) == (1, 3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, is_padding: is_padding,
        lambda x, is_padding: (is_padding[..., ::2], (~is_padding).long()),
        lambda x, is_padding: torch.arange(x.shape[2]) >= (~is_padding).sum(2),
        lambda x, is_padding: x[:, 0] == 0,
        lambda x, is_padding: is_padding.double() * -1e4,
        lambda x, is_padding: x.cos().masked_fill(is_padding, -torch.inf).mT,
        lambda x, is_padding: torch.where(is_padding, 7, x.cos()),
        lambda x, is_padding: x.cos() * ~is_padding - 9 * is_padding,
        lambda x, is_padding: x.cos() + torch.zeros_like(x).masked_fill(is_padding, -torch.inf),
    ],
)
def test_masks_and_masked_scores_keep_their_padding(build, function):
    model = build(function)
    assert_close(inside(model, X, IS_PADDING), model(X, IS_PADDING))


def test_what_is_computed_after_masking_holds_zeros_and_fill_always_wins(build):
    def function(x, is_padding, head):
        masked = x.masked_fill(is_padding, 5)
        return masked, head(masked), masked * 2, head(x) > -9

    model = build(function, head=nn.Conv1d(3, 1, 1))
    assert [y[2, 0, -1] for y in inside(model, X, IS_PADDING)] == [5, 0, 0, False]
    assert [y[2, 0, -1] for y in inside(model, X, IS_PADDING, fill=0)] == [0, 0, 0, False]


def test_in_training_a_test_of_the_batch_size_gets_the_true_answer():
    model = Model(lambda x, norm: norm(x[..., 0]) if x.size(0) > 1 else x, norm=nn.BatchNorm1d(3))
    assert_close(inside(model, X), F.batch_norm(X[..., 0], None, None, training=True))
    assert model.layers.norm.num_batches_tracked == 1


def test_in_training_a_test_of_len_is_refused_with_its_line(build):
    model = build(
        lambda x, norm: norm(x[..., 0]) if len(x) > 1 else x[..., 0], norm=nn.BatchNorm1d(3)
    )
    with pytest.raises(ValueError, match=r"test_like_stock\.py:\d+ .* Test self\.training"):
        inside(model, X)
    assert model.layers.norm.num_batches_tracked == 0


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x, mean: x - mean, (3, 1)),
        (lambda x, gain: x * gain, (3, 1, 1)),
        (lambda x, weight: (x.mT @ weight).mT, (3, 3)),
        (lambda x, steps: x.sum(2).flatten() + steps, (3, 1)),
        (lambda x, prototypes: x.sum(2).repeat(1, 2) @ prototypes.T, (3, 6)),
        (lambda x, gains: torch.stack([a * b for a, b in zip(x, gains, strict=False)]), (3,)),
    ],
)
def test_an_argument_as_long_as_the_batch_is_read_by_its_use(build, function, shape):
    model = build(function)
    inside(model, X, torch.zeros(shape, dtype=X.dtype))  # values that settle nothing
    other = torch.randn(shape, dtype=X.dtype)
    y, stock = inside(model, X, other), model(X, other)
    assert_close(y, stock if y.dim() == 2 else stock * ~IS_PADDING)


def test_an_argument_with_two_readings_is_refused_until_it_is_named(build):
    model, other = build(lambda x, other: x * other.sum()), torch.tensor([1.0, 2.0, 4.0])
    with pytest.raises(ValueError, match=r'shared=\("other",\).*per_row=\("other",\)'):
        inside(model, X, other)
    assert_close(inside(model, X, other, shared=("other",)), 7 * X)
    assert_close(inside(model, X, other, per_row=("other",)), X * other[:, None, None])
    with pytest.raises(ValueError, match="has no argument 'others'"):
        inside(model, X, other, shared="others")


def test_a_table_that_was_split_by_mistake_is_named_in_the_error():
    model = Model(lambda x, table: table[(x[:, 0, 0] > 9).long()] if len(table) == 2 else table[1])
    with pytest.raises(ValueError, match=r'shared=\("other",\)'):
        inside(model, X, X[:, 0, :2])
    assert_close(inside(model, X, X[:, 0, :2], shared=("other",)), X[1, 0, :2])


def test_features_with_unmarked_padding_are_refused_until_they_are_marked_or_named(build):
    model, other = build(lambda x, other: x[..., 0] + other.mean(2)), X.cos() + torch.arange(8)
    with pytest.raises(ValueError, match="put zeros in its padding"):
        inside(model, X, other)
    assert_close(inside(model, X, other, per_row="other"), model(X, other))
    expected = X[..., 0] + joined(lambda x: x.mean(2), other, N)
    assert_close(inside(model, X, other * ~IS_PADDING), expected)


def test_a_vector_holds_relative_lengths_only_if_the_model_uses_it_so(build):
    shares = torch.tensor([0.63, 1, 0.38], dtype=X.dtype)
    assert inside(build(lambda x, r: (r * x.shape[2]).round()), X, shares).tolist() == N
    model = build(lambda x, gains: x[:, 0, 0] * gains)
    with pytest.raises(ValueError, match="may hold relative lengths"):
        inside(model, X, shares)
    assert_close(inside(model, X, shares, per_row="other"), model(X, shares))


def test_lengths_that_are_all_1_are_no_mask_if_axes_says_so():
    model, x = Model(lambda x: x.sum((2, 3))), torch.ones(1, 2, 3, 3)
    with lengths(model, [[1, 1]], axes=(2, 3)):
        assert model(x).tolist() == [[1, 1]]
    with lengths(model, [[1, 1]]), pytest.raises(ValueError, match="may be a mask"):
        model(x)


def is_plain(size):
    return type(size) is int


def test_code_that_tests_the_exact_type_of_a_size_gets_a_plain_number():
    assert_close(inside(Model(lambda x: x * is_plain(x.shape[2])), X), X)


def test_code_that_tests_the_exact_type_of_a_tensor_gets_a_plain_tensor():
    assert_close(inside(Model(lambda x: x * (type(x) is torch.Tensor)), X), X)


def test_squeeze_before_a_batch_norm_keeps_the_batch():
    model = Model(lambda x, norm: norm(x.mean(2, True).squeeze()), norm=nn.BatchNorm1d(3))
    means = joined(lambda x: x.mean(2), X, N)
    assert_close(inside(model, X), F.batch_norm(means, None, None, training=True))


def test_a_recurrent_state_in_an_attribute_goes_on_with_its_row(build):
    def function(x, net):
        y, model.state = net(x.mT, model.state)
        return y

    model = build(function, net=nn.LSTM(3, 2, batch_first=True))
    model.state = None
    last = [inside(model, X) for _ in range(2)][1]
    for row, x in enumerate(sequences(X, N)):
        twice = model.layers.net(torch.cat([x, x], 2).mT)[0]
        assert_close(last[row, : N[row]], twice[0, N[row] :])


def test_a_loss_that_is_made_a_float_is_that_of_the_batch(build):
    y, loss = inside(build(lambda x: (x * 2, float(x.square().mean()))), X)
    assert_close((y, loss), (X * 2, float(torch.cat(sequences(X, N), 2).square().mean())))


def test_an_error_on_a_batch_of_one_names_the_line_of_the_model():
    with pytest.raises(ValueError, match=r"on a batch of one it raises .*test_like_stock\.py:\d+"):
        inside(Model(lambda x: x[1]), X)


def test_a_hook_that_comes_before_a_branch_sees_each_sequence_once():
    model, rows = Model(lambda x, first: first(x) * int(x.shape[2]), first=nn.Tanh()), []
    model.layers.first.register_forward_hook(lambda _, x, y: rows.append(len(y)))
    for n in [4, 4, 4], N, N:
        inside(model, X, n=n)
    assert rows == [3, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_in_real_cells_reaches_the_cells_that_it_reaches_alone(bad):
    model, x = (
        Model(lambda x: F.scaled_dot_product_attention(*[x.mT] * 3, is_causal=True)),
        X.clone(),
    )
    x[0, 0, 3] = bad
    assert_close(inside(model, x)[:1, :5], model(x[:1, :, :5]), equal_nan=True)


SHARDED = """
import sys, torch, rfpad.torch
from torch import nn
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=0, world_size=1)
mesh = torch.distributed.init_device_mesh("cpu", (1,))

class Model(nn.Sequential):
    def forward(self, x):
        return super().forward(x[:, :-1] if x.shape[1] % 2 else x).sum(1)

for shards_layers in True, False:
    model = Model(nn.Linear(4, 4), nn.Linear(4, 4))
    for part in [*model, model] if shards_layers else [model]:
        fully_shard(part, mesh=mesh)
    try:
        with rfpad.torch.lengths(model, [8, 5], axes=1):
            model(torch.randn(2, 8, 4)).sum().backward()
        print("trained")
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot shard on a CPU"
)
def test_a_part_with_sharded_layers_is_refused_and_runs_if_it_is_sharded_as_a_whole(tmp_path):
    command = [sys.executable, "-c", SHARDED, tmp_path / "store"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert "Shard only that module as a whole" in lines[-2]
    assert lines[-1] == "trained"
