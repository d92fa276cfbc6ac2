"""In all but each input's own result, a call looks like the stock model's on the padded batch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from rfpad.torch import with_lengths

N = torch.tensor([9, 4, 6])
REAL = torch.arange(9) < N[:, None]
TOKENS = torch.arange(2, 29).view(3, 9).masked_fill(~REAL, 1)
X = torch.randn(3, 9, 5, generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.table = run, nn.Embedding(30, 5)

    def forward(self, x, other=None):
        return self.run(self, x) if other is None else self.run(self, x, other)


def drawn(draw):
    x = torch.zeros(3, 9, 5)
    torch.manual_seed(0)
    return with_lengths(Model(lambda _, x: x + draw(x)), x, axes=1)(x, N)[0][:, :4].flatten(1)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.randint(10**6, (x.size(0), 1, 1)),
        lambda x: torch.randint_like(x, 5, 10**6),
        lambda x: torch.rand(len(x), 1, 1, generator=None),
        lambda x: torch.normal(0.0, 1.0, (len(x), 1, 5)),
        lambda x: torch.normal(x.new_zeros(len(x), 1, 5), 2.0),
        lambda x: x.new_empty(len(x), 1, 5).exponential_(),
        lambda x: x.new_empty(len(x), 1, 5).random_(10**6),
        lambda x: F.dropout(torch.ones(4, 5).expand(len(x), -1, -1)).cumsum(1)[:, -1:] ** 2,
        lambda x: F.gumbel_softmax(x),
        lambda x: torch.stack([torch.rand(1, 1) for _ in range(len(x))]),
    ],
)
def test_a_draw_for_each_row_differs_between_the_rows(draw):
    assert len(drawn(draw).unique(dim=0)) == 3


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.rand(()),
        lambda x: torch.randn(1, 1, 5),
        lambda x: torch.randperm(5),
        lambda x: torch.rand(x.shape[1:]),
        lambda x: F.dropout(torch.ones(x.shape[1:]) * x.shape[1] / x.shape[1]),
    ],
)
def test_a_draw_for_the_whole_batch_is_shared(draw):
    y = drawn(draw)
    assert len(y.unique(dim=0)) == 1
    assert y.any()


def test_a_shared_draw_stays_shared_while_python_optimizes_its_code():
    for warm_ups in range(9):
        draw = eval("lambda x: torch.rand(())")
        for _ in range(warm_ups):
            draw(None)
        assert len(drawn(draw).unique()) == 1


@pytest.mark.parametrize(
    "run",
    [
        lambda _, x: F.batch_norm(x[:, 0], None, None, training=True) if len(x) > 1 else x[:, 0],
        lambda _, x: F.dropout(x, 0.5, x.size(0) != 1),
    ],
)
def test_asking_for_more_than_one_row_raises_in_training_only(run):
    with pytest.raises(ValueError, match=r"more than one row.+eval"):
        with_lengths(Model(run), X, axes=1)
    y = with_lengths(Model(run).eval(), X, axes=1)(X, N)[0]
    assert_close(y[:1], run(None, X[:1]))


@pytest.mark.parametrize(
    "run",
    [
        lambda _, x: x[:, 0, :2].T.squeeze(),
        lambda _, x: x[:, 0, :2].squeeze(),
        lambda _, x: x.narrow(1, 0, 3).permute(1, 2, 0).contiguous(),
        lambda _, x: torch.zeros(len(x), 5),
    ],
)
def test_the_batch_is_on_the_stock_models_axis(run):
    module = with_lengths(Model(run), X, axes=1)
    for rows in 1, 2, 3:
        assert_close(module(X[:rows], N[:rows])[0], run(None, X[:rows]))


def scores(model, tokens):
    return model.table(tokens).sum(2)


def assigned(model, tokens):
    y = scores(model, tokens)
    y[tokens == 1] = -7
    return y


@pytest.mark.parametrize(
    "run",
    [
        lambda _, tokens: tokens == 1,
        lambda _, tokens: (tokens == 1)[:, None, ::2],
        lambda _, tokens: (1 - (tokens != 1).float()) * -1e4,
        lambda m, tokens: (scores(m, tokens) > 0) | (tokens == 1),
        lambda m, tokens: scores(m, tokens).masked_fill(tokens == 1, -1e4),
        lambda m, tokens: scores(m, tokens).masked_fill_(tokens == 1, -torch.inf).T.double(),
        lambda m, tokens: scores(m, tokens) + torch.where(tokens == 1, -torch.inf, 0),
        lambda m, tokens: torch.where(tokens != 1, scores(m, tokens), 3),
        lambda m, tokens: scores(m, tokens) * (tokens != 1) + -9 * (tokens == 1),
        lambda m, tokens: scores(m, tokens) - 1e30 * (tokens == 1),
        assigned,
    ],
)
def test_a_mask_and_what_it_has_just_set_keep_the_stock_values(run):
    model = Model(run)
    assert_close(with_lengths(model, TOKENS, axes=1)(TOKENS, N)[0], model(TOKENS))


@pytest.mark.parametrize(
    "run",
    [
        lambda m, tokens: scores(m, tokens).masked_fill(tokens == 1, -1e4) + 1,
        lambda m, tokens: scores(m, tokens).abs() >= 0,
    ],
)
def test_what_is_computed_afterwards_holds_zero(run):
    assert not with_lengths(Model(run), TOKENS, axes=1)(TOKENS, N)[0][~REAL].any()


def test_an_explicit_fill_wins():
    model = Model(lambda m, x: (scores(m, x).masked_fill(x == 1, -1e4), x == 1, m.table(x)))
    assert not any(y[~REAL].any() for y in with_lengths(model, TOKENS, 1, fill=0)(TOKENS, N)[0])
    y = with_lengths(model, TOKENS, 1, fill=torch.eye(5)[3])(TOKENS, N)[0][2]
    assert y[~REAL].unique(dim=0).tolist() == [[0, 0, 0, 1, 0]]
    with pytest.raises(ValueError, match="fill has 7 numbers"):
        with_lengths(model, TOKENS, 1, fill=[0] * 7)


@pytest.mark.parametrize(
    ("run", "other"),
    [
        (lambda _, x, gain: x.mul_(gain).relu_().sum(2), torch.full((3, 1, 1), 2.0)),
        (lambda _, x, state: x + state.add_(1)[:, None], torch.zeros(3, 5)),
        (lambda _, x, state: (state.clone(), state.add_(x[:, 0]))[0], torch.zeros(3, 5)),
        (lambda _, x, count: x * count.add_(1), torch.zeros(())),
        (lambda _, x, first: x[:, 0].copy_(first * 2), torch.ones(3, 5)),
    ],
)
def test_what_the_model_writes_into_its_arguments_is_written_once(run, other):
    ours, theirs = (X.clone(), other.clone()), (X.clone(), other.clone())
    module = with_lengths(Model(run), ours, axes=1)
    assert_close(ours, theirs)
    y, stock = module(ours[0], N, ours[1])[0], run(None, *theirs)
    assert_close((y[0], ours), (stock[0], theirs))


def test_the_use_of_an_argument_as_long_as_the_batch_decides_how_it_is_split():
    x, n, values = torch.zeros(3, 3, 4, 5), [[4, 5], [2, 3], [2, 3]], torch.tensor([1.0, 2, 3])
    for shape, expected in ((3, 1, 1), [1, 2, 3]), ((3, 1, 1, 1), [2, 2, 2]):
        module = with_lengths(Model(lambda _, x, y: x + y), (x, values.view(shape)), axes=(2, 3))
        assert module(x, n, values.view(shape))[0][1, :, 0, 0].tolist() == expected


def test_a_mask_is_cropped_and_must_fit_each_call():
    model = Model(lambda _, x, pad: (x.sum(2).masked_fill(pad, -1e4), pad))
    module = with_lengths(model, (X, ~REAL), axes=1)
    assert_close(module(X[1:, :7], REAL[1:, :7], ~REAL[1:, :7])[0], model(X[1:, :7], ~REAL[1:, :7]))
    with pytest.raises(ValueError, match=r"other has the shape \[3, 8\], but .+ \[3, 9\]"):
        module(X, N, REAL[:, :8])
    with pytest.raises(TypeError, match=r"module\(x, n, other\)"):
        module(X, N)


def test_two_possible_readings_raise_and_the_advice_settles_them():
    model, gains = (
        Model(lambda _, x, gains: x[:, 0, 0] * 0 + gains.sum()),
        torch.tensor([1.0, 2, 3]),
    )
    with pytest.raises(ValueError, match=r'per_row=\("other",\) or shared=\("other",\)'):
        with_lengths(model, (X, gains), axes=1)
    for keyword, expected in ("per_row", [1, 2, 3]), ("shared", [6, 6, 6]):
        module = with_lengths(model, (X, gains), axes=1, **{keyword: ("other",)})
        assert module(X, N, gains)[0].tolist() == expected
    model, ones = Model(lambda _, x, cells: x[:, 0, 0] * 0 + cells.sum(1)), torch.ones(3, 9)
    with pytest.raises(ValueError, match=r'ragged=\("other",\)'):
        with_lengths(model, (X, ones), axes=1)
    assert with_lengths(model, (X, ones), 1, ragged="other")(X, N, ones)[0].tolist() == [9, 4, 6]
    with pytest.raises(ValueError, match="shared names 'mean'"):
        with_lengths(model, (X, ones), axes=1, shared="mean")


@pytest.mark.parametrize("strict", [False, True])
def test_other_arguments_masks_and_writes_survive_an_export(strict):
    model = Model(lambda _, x, pad: x.mul_(2).sum(2).masked_fill(pad, -1e4))
    free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(
        with_lengths(model, (X, ~REAL), axes=1),
        (X.clone(), N, ~REAL),
        dynamic_shapes={"x": free, "n": {0: free[0]}, "more": (free,)},
        strict=strict,
    ).module()
    ours, theirs, pad = X[1:, :7].clone(), X[1:, :7].clone(), ~REAL[1:, :7]
    assert_close((exported(ours, N[1:], pad)[0], ours), (model(theirs, pad), theirs))
