"""How a call's arguments are taken apart, and how its results are laid out."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from rfpad.torch import attach, lengths, lengths_of, mask_of
from tests.support.batches import Function, joined, padded, sequences
from tests.support.shared import ROOT

N = [5, 8, 3]
X = padded((3, 2, 8), N)
MASK = torch.arange(8) < torch.tensor(N)[:, None]
NOISE = torch.randn(3, 2, 8, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Conv1d(2, 3, 3, 2, 1), nn.GroupNorm(1, 3)).double()

    def forward(self, x, attention_mask=None):
        return self.net(x if attention_mask is None else x * attention_mask[:, None])


def expected(model, fill=0.0):
    rows = [model(each) for each in sequences(X, N)]
    return torch.cat([F.pad(each, (0, 4 - each.shape[2]), value=fill) for each in rows])


@pytest.mark.parametrize("n", [N, MASK, MASK.long(), MASK.numpy(), MASK[:, None], MASK.tolist()])
def test_a_mask_does_for_the_lengths(n):
    model = Encoder()
    with lengths(model, n):
        y = model(X)
    torch.testing.assert_close(y, expected(model))
    assert lengths_of(y).tolist() == [3, 4, 2]
    assert mask_of(y).tolist() == [[[1, 1, 1, 0]], [[1, 1, 1, 1]], [[1, 1, 0, 0]]]


def test_a_mask_of_pixels_gives_heights_and_widths():
    model, mask = nn.MaxPool2d(2), torch.zeros(2, 6, 6, dtype=torch.bool)
    mask[0, :6, :3] = mask[1, :4, :5] = True
    with lengths(model, mask):
        assert lengths_of(model(torch.ones(2, 3, 6, 6))).tolist() == [[3, 1], [2, 2]]


def test_a_result_with_no_ragged_axis_has_no_lengths_and_another_tensor_raises():
    model = Function(lambda x: x.mean(2))
    with lengths(model, N):
        y = model(X)
    assert (lengths_of(y), mask_of(y).expand_as(y).all().item()) == (None, True)
    with pytest.raises(ValueError, match="not a tensor that a model returned"):
        lengths_of(y + 1)


def test_fill_is_a_number_or_a_vector():
    model = Encoder()
    with lengths(model, N, fill=-1):
        torch.testing.assert_close(model(X), expected(Encoder(), -1))
    with lengths(model, N, fill=torch.tensor([1, 2, 3])):
        assert model(X)[2, :, 2:].tolist() == [[1, 1], [2, 2], [3, 3]]
    with lengths(model, N, fill=[1, 2]), pytest.raises(ValueError, match="fill has 2 numbers"):
        model(X)


@pytest.mark.parametrize("n", [N, MASK.flip(1)])
def test_padding_in_front_stays_in_front(n):
    model = Encoder()
    x = torch.stack([row.roll(8 - own, 1) for row, own in zip(X, N, strict=True)])
    with lengths(model, n, side="left"):
        y = model(x, MASK.flip(1))
    rows = zip(expected(model), [1, 0, 2], strict=True)
    torch.testing.assert_close(y, torch.stack([row.roll(gap, 1) for row, gap in rows]))
    assert mask_of(y)[2].tolist() == [[0, 0, 1, 1]]


def test_a_mask_that_calls_padding_real_is_an_error():
    model = Encoder()
    with lengths(model, N), pytest.raises(ValueError, match="attention_mask marks cells as real"):
        model(X, torch.ones(3, 8))


@pytest.mark.parametrize("branches", [False, True])
@pytest.mark.parametrize(
    ("function", "other", "own"),
    [
        (lambda x, e: x.sum(2) * e.mean(2), NOISE * MASK[:, None], lambda e, n: e[..., :n]),
        (lambda x, e: (x + e - e.mean(2, True)).sum(2), NOISE, lambda e, n: e[..., :n]),
        (lambda x, m: x.sum(2) / m.mean(1, True), MASK.double(), lambda m, n: m[:, :n]),
        (lambda x, m: x.sum(2) / m.sum(1, True), torch.ones(3, 8), lambda m, n: m[:, :n]),
        (lambda x, t: x.sum(2) * t.sum(1, True), torch.arange(24).view(3, 8), lambda t, n: t),
        (lambda x, n: x.sum(2) / n[:, None], torch.tensor(N), lambda t, n: t),
        (lambda x, n: x.sum(2) / torch.tensor(n)[:, None], N, lambda t, n: t),
        (lambda x, r: x.sum(2) / r[:, None], torch.tensor(N) / 8, lambda r, n: r**0),
        (
            lambda x, s: x.sum(2) * torch.tensor([[len(e)] for e in s]),
            ["a", "bc", ""],
            lambda s, n: s,
        ),
    ],
    ids=[
        "padded alike",
        "noise",
        "mask",
        "ones",
        "labels",
        "lengths",
        "list",
        "relative lengths",
        "texts",
    ],
)
def test_another_argument_is_split_and_cropped_as_the_model_needs(function, other, own, branches):
    model = Function(lambda x, e: function(x * (int(x.shape[2]) if branches else 1), e))
    with lengths(model, N):
        y = model(X, other)
    rows = enumerate(zip(sequences(X, N), N, strict=True))
    torch.testing.assert_close(
        y, torch.cat([model(x, own(other[i : i + 1], n)) for i, (x, n) in rows])
    )


def test_a_mask_over_pairs_of_frames_is_shared_and_cropped():
    model, mask = (
        Function(lambda x, mask: (x.mT @ x * mask).sum((1, 2))),
        torch.ones(8, 8).triu().double(),
    )
    with lengths(model, N):
        y = model(X, mask)
    rows = zip(sequences(X, N), N, strict=True)
    torch.testing.assert_close(y, torch.cat([model(x, mask[:n, :n]) for x, n in rows]))


def test_a_first_state_has_its_batch_on_the_second_axis():
    model = Function(lambda x, h, net: net(x.mT, h)[1], net=nn.GRU(2, 4, 3, batch_first=True))
    state = torch.randn(3, 3, 4, dtype=torch.float64)
    with lengths(model.double(), N):
        y = model(X, state)
    rows = zip(sequences(X, N), state.split(1, 1), strict=True)
    torch.testing.assert_close(y, torch.cat([model(*each) for each in rows], 1))


def test_a_list_that_may_be_an_option_or_one_for_each_sequence_raises():
    model = Function(lambda x, powers: sum(x**each for each in powers).mean(2))
    with lengths(model, N):
        with pytest.raises(ValueError, match="If all sequences share it, pass shared="):
            model(X, [1, 2, 3])
        y = model(X, (1, 2, 3))
    torch.testing.assert_close(y, joined(lambda x: model(x, (1, 2, 3)), X, N))


def test_a_model_may_put_its_result_into_the_dict_that_it_is_given():
    model, batch = Function(lambda batch: batch.update(mean=batch["x"].mean(2))), {"x": X}
    with lengths(model, N):
        model(batch)
    assert batch["x"] is X
    torch.testing.assert_close(batch["mean"], joined(lambda x: x.mean(2), X, N))


@pytest.mark.parametrize("source", ["attention_mask", lambda args, kwargs: N if kwargs else None])
def test_an_attached_model_takes_its_lengths_from_each_call(source):
    model = Encoder()
    plain, masked = model(X), model(X, MASK)
    scope = attach(model, source, required=False)
    torch.testing.assert_close(model(X, attention_mask=MASK), expected(Encoder()))
    assert torch.equal(model(X), plain)
    scope.remove()
    assert torch.equal(model(X, MASK), masked)
    assert "forward" not in vars(model)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_an_attached_model_is_attached_and_has_its_own_weights(clone):
    model = Encoder()
    attach(model, "attention_mask")
    twin = clone(model)
    nn.init.zeros_(model.net[0].weight)
    torch.testing.assert_close(twin(X, MASK), expected(Encoder()))


def test_an_attached_part_takes_its_own_lengths_inside_a_scope():
    model = Function(lambda x, y, mask, part: part(y, mask).sum(2) + x.mean(), part=Encoder())
    attach(model.part, "attention_mask")
    with lengths(model, [2, 1, 1]):
        y = model(torch.zeros(3, 2), X, MASK)
    torch.testing.assert_close(y, expected(Encoder()).sum(2))


def test_a_wrong_name_for_the_argument_is_refused():
    with pytest.raises(ValueError, match="Name one of these: x, attention_mask"):
        attach(Encoder(), "mask")


def test_selected_cells_and_packed_sequences_come_back_as_a_batch_has_them():
    def function(x, n):
        return x.mT[x[:, 0] > 0], nn.utils.rnn.pack_padded_sequence(x.mT, n, True, False)

    model, n = Function(function), torch.tensor(N)
    with lengths(model, N):
        selected, packed = model(X, n)
    torch.testing.assert_close(selected, X.mT[(X[:, 0] > 0) & MASK])
    torch.testing.assert_close(tuple(packed), tuple(model(X, n)[1]))


def test_a_stored_attached_model_still_loads_attached():
    """The file holds a `MaxPool1d(2, 1)` whose lengths are 3 and 2, in front, with fill -1."""
    path = ROOT / "tests" / "fixtures" / "torch" / "attached-format-1.pt"
    model = torch.load(path, weights_only=False)
    y = model(torch.tensor([[[1.0, 2.0, 3.0]], [[9.0, 4.0, 6.0]]]))
    assert y.tolist() == [[[2, 3]], [[-1, 6]]]


@pytest.mark.parametrize(
    "run",
    [
        lambda x, table: x.sum(2) + 0 * (x.sum(2) @ table.T).softmax(1) @ table,
        lambda x, table: x.masked_fill(torch.isin(x, table), 0),
        lambda x, table: x.clamp(max=float(table.max()) + 100),
    ],
)
def test_two_readings_that_agree_by_chance_do_not_decide_for_later_calls(run):
    model, table = Function(run), NOISE[:, :, 0]
    with lengths(model, N, axes=2), pytest.raises(ValueError, match="pass shared="):
        model(X, table)


def test_three_prototypes_are_not_split_among_three_rows_that_each_pick_another():
    model = Function(lambda x, prototypes: (x.sum(2) @ prototypes.T).argmax(1))
    x, prototypes = torch.eye(3)[..., None] * MASK[:, None], torch.eye(3)
    with lengths(model, N), pytest.raises(ValueError, match="pass shared="):
        model(x, prototypes)
    with lengths(model, N, shared="argument 1"):
        assert model(x, prototypes).tolist() == [0, 1, 2]


def test_an_argument_that_only_lends_its_type_needs_no_name():
    model = Function(lambda x, other: x.to(other).sum(2) + other.new_zeros(()))
    with lengths(model, N, axes=2):
        torch.testing.assert_close(model(X, NOISE[:, :, 0]), (X * MASK[:, None]).nansum(2))


def test_a_mask_with_no_real_cell_is_taken_for_an_inverted_one():
    model = Encoder()
    attach(model, "attention_mask")
    with pytest.raises(ValueError, match="If True marks the padding"):
        model(NOISE, torch.zeros_like(MASK))


def test_an_argument_whose_items_are_merged_with_the_rows_is_shared():
    model, scale = (
        Function(lambda x, scale: torch.kron(x.flatten(), scale)),
        X.new_tensor([1, 2, 3]),
    )
    with lengths(model, [8, 8, 8]):
        torch.testing.assert_close(model(NOISE, scale), torch.kron(NOISE.flatten(), scale))


def test_a_write_through_an_op_that_hands_on_its_operand_reaches_that_operand():
    def function(x):
        x = x.clone()
        torch.atleast_2d([x, x])[0][0].add_(1)
        return x

    model = Function(function)
    with lengths(model, [5, 7, 3]):
        torch.testing.assert_close(model(NOISE)[2, :, :3], NOISE[2, :, :3] + 1)
