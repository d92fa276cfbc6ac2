"""Each op stands between two convs and before a mean, which show whether its lengths are right."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

from rfpad.torch import convert, lengths
from tests.support.alone import compare_with_alone
from tests.support.batches import Function, assert_same_as_alone, padded, sequences
from tests.support.table.wide import SIZE, TABLE, N, smooth

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")


def around(op, **layers):
    def function(x, first, **layers):
        y = smooth(op(first(x), **layers) + 1)
        return torch.cat([y.mean(2), y.amax(2), y[..., 0], y[..., -1]], 1)

    torch.manual_seed(0)
    first = nn.Conv1d(SIZE, SIZE, 3, padding=1)
    return convert(Function(function, first=first, **layers).double().eval(), behavior=5)


def test_squaring_in_place_stays_on_the_batch():
    def squared(x):
        y = x + 1
        y **= 2
        return y

    rows = [torch.linspace(-1, 1, n, dtype=torch.float64).view(1, 1, n) for n in (4, 3)]
    assert not compare_with_alone(squared, rows, [2])


def test_an_op_that_exists_only_in_place_runs_per_sequence_without_its_module():
    rows = [torch.linspace(-1, 1, 2 * n, dtype=torch.float64).view(1, 2, n) for n in (3, 2)]
    one_by_one = compare_with_alone(lambda x: (x + 1)[0].fill_diagonal_(7)[None], rows, [2])
    assert "fill_diagonal() has no batched form" in str(one_by_one)


@pytest.mark.parametrize("end", [2, None])
@pytest.mark.parametrize(
    "reduce", [torch.median, torch.nanmedian, torch.max, torch.min, torch.amax]
)
def test_ties_share_the_gradient_of_a_reduction_as_they_do_alone(reduce, end):
    rows = [torch.ones(1, 1, n, dtype=torch.float64) for n in (4, 3)]
    compare_with_alone(lambda x: x * reduce(x[..., :end]), rows, [2])


@pytest.mark.parametrize(
    "reduce", [torch.mean, torch.std, torch.max, lambda x: x.sum() / x.numel()]
)
def test_a_reduction_over_the_batch_is_over_all_real_cells(reduce):
    model, x = Function(reduce), padded((3, 2, SIZE), N)
    with lengths(model, N):
        torch.testing.assert_close(model(x), reduce(torch.cat(sequences(x, N), 2)))


def test_two_sets_of_lengths_at_one_size_are_told_apart():
    def branches(x):
        floor, ceil = F.max_pool1d(x, 4), F.max_pool1d(x, 4, ceil_mode=True)
        return torch.cat([smooth(floor).mean(2, True), smooth(ceil).mean(2, True)], 2)

    assert_same_as_alone(around(branches), padded((3, SIZE, SIZE), N), N)


def test_two_sets_of_lengths_cannot_be_added():
    model = around(lambda x: F.max_pool1d(x, 2) + F.max_pool1d(x, 2, ceil_mode=True))
    with lengths(model, [8, 7]), pytest.raises(ValueError, match="sequence 1 has no result alone"):
        model(padded((2, SIZE, 8), [8, 7]))


def test_a_constant_is_dense():
    model = around(lambda x: x + smooth(TABLE[..., :SIZE] * 2).mean(2, keepdim=True))
    assert_same_as_alone(model, padded((3, SIZE, SIZE), N), N)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_lengths_are_followed_through_a_recurrent_layer(kind):
    model = around(lambda x, net: net(x.permute(2, 0, 1))[0].permute(1, 2, 0), net=kind(SIZE, 5))
    assert_same_as_alone(model, padded((3, SIZE, SIZE), N), N)


def test_lengths_are_followed_through_packing():
    def packed(x, net):
        n = N if len(x) > 1 else [x.shape[2]]
        y, _ = net(rnn.pack_padded_sequence(x.mT, n, batch_first=True, enforce_sorted=False))
        return rnn.pad_packed_sequence(y, batch_first=True)[0].mT

    model = around(packed, net=nn.LSTM(SIZE, 5, bidirectional=True))
    assert_same_as_alone(model, padded((3, SIZE, SIZE), N), N)


def test_lengths_are_followed_through_attention_with_the_models_own_mask():
    def attend(x, net):
        n = torch.tensor(N if len(x) > 1 else [x.shape[2]])
        return net(x.mT, src_key_padding_mask=torch.arange(x.shape[2]) >= n[:, None]).mT

    model = around(attend, net=nn.TransformerEncoderLayer(SIZE, 3, 8, batch_first=True))
    assert_same_as_alone(model, padded((3, SIZE, SIZE), N), N)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.mean((2, 3), keepdim=True) * x,
        lambda x: x.transpose(2, 3),
        lambda x: x.flatten(2).mT.relu().mT.unflatten(2, x.shape[2:]),
        lambda x: x.flatten(2).mean(2)[..., None, None] + x,
        lambda x: x.amax(2, keepdim=True),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: F.unfold(x, 3, padding=1).unflatten(2, x.shape[2:]),
        lambda x: F.adaptive_avg_pool2d(x, (2, None)),
        lambda x: F.interpolate(x[..., ::2, ::2], x.shape[2:], mode="bilinear") + x,
        lambda x: F.interpolate(x, (6, 5), mode="bicubic"),
        lambda x: F.interpolate(x, scale_factor=0.8, mode="bilinear", antialias=True),
        lambda x: F.adaptive_avg_pool2d(x, 3),
        lambda x: F.avg_pool2d(x, 3, 1, 1, divisor_override=2),
    ],
)
def test_heights_and_widths_are_followed_in_a_square_batch(op, strategy):
    model = Function(lambda x: F.avg_pool2d(op(F.avg_pool2d(x, 3, 1, 1)), 3, 1, 1).sum((2, 3)))
    n = [[7, 3], [4, 7], [5, 6]]
    assert_same_as_alone(model, padded((3, 4, 7, 7), n), n)


@pytest.mark.parametrize("weigh", [nn.Softmax(2), nn.LogSoftmax(-1), nn.Softmin(2)])
def test_attentive_pooling_weighs_real_cells_only(weigh):
    model = around(lambda x: x + (x * weigh(x)).sum(2, keepdim=True))
    assert_same_as_alone(model, padded((3, SIZE, SIZE), N), N)


def test_attentive_pooling_of_an_empty_sequence_has_finite_gradients():
    model = Function(lambda x: (x * x.softmax(2)).sum(2))
    x = padded((2, 3, 5), [5, 0]).requires_grad_()
    with lengths(model, [5, 0]):
        y = model(x)
    y.sum().backward()
    assert (y[1].tolist(), x.grad.isfinite().all().item()) == ([0, 0, 0], True)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_runs_to_each_sequences_end_in_both_directions(kind):
    def both(x, net):
        y, state = net(x.mT)
        last = (state[0] if kind is nn.LSTM else state).sum((0, 2))
        return y.mT + last[:, None, None]

    model = around(both, net=kind(SIZE, 5, 2, bidirectional=True, batch_first=True))
    assert_same_as_alone(model, padded((3, SIZE, SIZE), N), N, scope={"fallback": False})


@pytest.mark.parametrize("gradients", [False, True])
def test_a_transformer_needs_no_mask(gradients):
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(SIZE, 2, 8, batch_first=True), 2)
    model = around(lambda x, net: net(x.mT).mT, net=net)
    with torch.set_grad_enabled(gradients):
        assert_same_as_alone(model, padded((3, SIZE, SIZE), N), N, scope={"fallback": False})


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.skipif(torch.__version__ < "2.7", reason="it takes only widths that are powers of 2")
def test_flex_attention_needs_no_mask():
    from torch.nn.attention.flex_attention import flex_attention

    model = around(lambda x: flex_attention(*[x.mT[:, None]] * 3)[:, 0].mT)
    with torch.no_grad():
        assert_same_as_alone(model, padded((3, SIZE, SIZE), N), N)


@pytest.mark.parametrize("use", [lambda y: 0, torch.clone, lambda y: y[:, :1], lambda y: y.mT.mT])
def test_a_residual_added_in_place_reaches_views_but_not_copies(use, strategy):
    def block(x, layer):
        y = layer(x)
        earlier = use(y)
        y += x
        return y + 3 * earlier

    with torch.no_grad():
        assert_same_as_alone(
            around(block, layer=nn.BatchNorm1d(SIZE)), padded((3, SIZE, SIZE), N), N
        )


def test_a_write_that_has_no_derivative_keeps_the_gradient_that_torch_gives_it():
    rows = sequences(padded((3, 2, SIZE), N), N)
    compare_with_alone(lambda x: x.cos().logical_xor_(x > 0), rows, [2])


def test_labels_are_not_split_by_row_because_their_number_is_the_batch_size():
    rows, labels = sequences(padded((2, 2, 5), [3, 3]), [3, 3]), torch.tensor([0, 2])
    compare_with_alone(lambda x: F.nll_loss(x[0], labels, reduction="none"), rows, [2], extra=2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.nansum(torch.tensor(2)),
        lambda x: x.argmax(torch.tensor(2)),
        lambda x: x[:, None].count_nonzero(1, -1),
        lambda x: x.subtract(3, torch.tensor(x.shape[2] % 3)),
    ],
)
@pytest.mark.filterwarnings("ignore:This overload")
def test_a_rare_form_of_an_op_is_left_to_the_loop(function):
    compare_with_alone(function, sequences(padded((3, 2, SIZE), N), N), [2])
