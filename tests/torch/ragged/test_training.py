"""Losses come from the real cells of the whole batch, and checkpoints keep the gradients."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from rfpad.torch import lengths
from tests.support.batches import Function, gradients, joined, padded, sequences

N = [5, 8, 3]
X = padded((3, 4, 8), N)
CLASSES = torch.tensor([1, 0, 3])
FRAMES = torch.tensor([[1, 0, -100, 2, 3, 0, 0, 0], [2] * 8, [3, 1, 1, 0, 0, 0, 0, 0]])
TARGET = padded((3, 4, 8), N, fill=7).cos()


def cells(ys):
    return torch.cat(list(ys), 2)


def pooled(ys):
    return torch.cat([each.mean(2) for each in ys])


def real_frames():
    return torch.cat([each[:n] for each, n in zip(FRAMES, N, strict=True)])


def contrast(z):
    return F.cross_entropy(z @ z.tanh().T, torch.arange(z.shape[0]))


def ctc(y, labels):
    rows = y.shape[0]
    scores = y.permute(2, 0, 1).log_softmax(2)
    return F.ctc_loss(scores, labels, torch.full((rows,), y.shape[2]), torch.full((rows,), 2))


LABELS = torch.tensor([[1, 2], [3, 3], [2, 1]])

# The loss as the model computes it, its further argument, and the same from the results alone.
LOSSES = {
    "mean": (lambda y, _: y.square().mean(), None, lambda ys: cells(ys).square().mean()),
    "sum by rows": (lambda y, _: y.sum() / y.shape[0], None, lambda ys: cells(ys).sum() / 3),
    "sum by len": (lambda y, _: y.sum() / len(y), None, lambda ys: cells(ys).sum() / 3),
    "sum by cells": (lambda y, _: y.sum() / y.numel(), None, lambda ys: cells(ys).mean()),
    "mean of means": (lambda y, _: y.mean((1, 2)).mean(), None, lambda ys: pooled(ys).mean()),
    "two terms": (
        lambda y, t: F.l1_loss(y, t) + 0.5 * y.amax(),
        TARGET,
        lambda ys: F.l1_loss(cells(ys), cells(sequences(TARGET, N))) + 0.5 * cells(ys).amax(),
    ),
    "classes": (
        lambda y, t: F.cross_entropy(y.mean(2), t),
        CLASSES,
        lambda ys: F.cross_entropy(pooled(ys), CLASSES),
    ),
    "frames": (
        lambda y, t: F.cross_entropy(y.mT.reshape(-1, 4), t.view(-1)),
        FRAMES,
        lambda ys: F.cross_entropy(cells(ys)[0].T, real_frames()),
    ),
    "masked mean": (
        lambda y, t: (y[:, 0] * (t > 0)).sum() / (t > 0).sum(),
        FRAMES,
        lambda ys: cells(ys)[0, 0][real_frames() > 0].mean(),
    ),
    "ctc": (ctc, LABELS, lambda ys: sum(map(ctc, ys, LABELS[:, None])) / 3),
    "contrastive": (lambda y, _: contrast(y.mean(2)), None, lambda ys: contrast(pooled(ys))),
    "margin": (
        lambda y, t: F.multi_margin_loss(y.mean(2), t),
        CLASSES,
        lambda ys: F.multi_margin_loss(pooled(ys), CLASSES),
    ),
    "divided first": (lambda y, _: (y / y.size(0)).sum(), None, lambda ys: cells(ys).sum() / 3),
    "divided by len": (lambda y, _: (y / len(y)).sum(), None, lambda ys: cells(ys).sum() / 3),
    "divided in place": (
        lambda y, _: y.abs().div_(y.size(0)).sum(2).sum(),
        None,
        lambda ys: cells(ys).abs().sum() / 3,
    ),
    "share of the mask": (
        lambda y, t: (y[:, 0] * (t > 0) / (t > 0).sum()).sum(),
        FRAMES,
        lambda ys: cells(ys)[0, 0][real_frames() > 0].mean(),
    ),
    "hardest frames": (
        lambda y, t: y[:, 0][t > -200].topk(3).values.mean(),
        FRAMES,
        lambda ys: cells(ys)[0, 0].topk(3).values.mean(),
    ),
    "count of picked frames": (
        lambda y, t: y.mT[t > 0].sum() / y.mT[t > 0].numel(),
        FRAMES,
        lambda ys: cells(ys)[0].T[real_frames() > 0].mean(),
    ),
    "position in time": (
        lambda y, t: F.cross_entropy(y[:, 0], t),
        CLASSES.clamp(max=2),
        lambda ys: -sum(y[0, 0].log_softmax(0)[t] for y, t in zip(ys, [1, 0, 2], strict=True)) / 3,
    ),
    **{
        name: (lambda y, _, f=f: f(y.mean(2)), None, lambda ys, f=f: f(pooled(ys)))
        for name, f in {
            "farthest pairs": lambda z: torch.cdist(z, z + 1).amax(1).mean(),
            "rolled negatives": lambda z: (z * z.roll(1, 0)).sum(1).mean(),
            "covariance": lambda z: (z - z.mean(0)).prod(1).mean(),
            "first row": lambda z: z[0].sum(),
        }.items()
    },
    "loop": (
        lambda y, _: sum(row.std() for row in y) / len(y),
        None,
        lambda ys: sum(each.std() for each in ys) / 3,
    ),
    "stacked loop": (
        lambda y, _: torch.stack([row.std() for row in y]).mean(),
        None,
        lambda ys: sum(each.std() for each in ys) / 3,
    ),
}


@pytest.mark.parametrize("where", ["batched", "part", "whole"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_has_its_own_reduction_over_real_cells(name, where):
    loss, target, expected = LOSSES[name]

    def head(y, target):
        return loss(y * (1 if where != "part" else 1 + 0 * int(y.shape[2])), target)

    def whole(x, target, net, head):
        return 2 * head(net(x[..., : int(x.shape[2])] if where == "whole" else x), target)

    torch.manual_seed(0)
    model = Function(whole, net=nn.Conv1d(4, 4, 3, padding=1), head=Function(head)).double()
    with lengths(model, N):
        found = model(X, target)
    wanted = 2 * expected([model.net(each) for each in sequences(X, N)])
    torch.testing.assert_close((found, gradients(found, model)), (wanted, gradients(wanted, model)))


def test_a_loss_may_take_counts_of_the_whole_batch_into_python():
    def function(x, t):
        picked = x[:, 0][t == 3]
        loss = picked.mean() if (t == 3).any() else x.sum() * 0
        return loss, float((picked > 0).sum()) / float((t > -200).sum()), x.shape[0]

    model = Function(function)
    with lengths(model, N):
        found = model(X, FRAMES)
    picked = cells(sequences(X, N))[0, 0][real_frames() == 3]
    torch.testing.assert_close(found, (picked.mean(), int((picked > 0).sum()) / 16, 3))


@pytest.mark.parametrize("count", [len, lambda x: x.shape[0] + 0 * int(x.shape[2])])
def test_a_returned_batch_size_is_that_of_the_batch(count):
    model = Function(lambda x: (x, count(x), x.new_tensor(count(x))))
    with lengths(model, N):
        assert model(X)[1:] == (3, 3)


def test_a_buffer_gets_a_statistic_of_the_real_cells_of_the_whole_batch():
    def function(x):
        model.counts.data.mul_(0.5).add_(F.one_hot(x.argmax(1).flatten(), 4).sum(0))
        model.highest.copy_(torch.max(x.amax(), model.highest))
        return x.sum(2) / model.highest

    model, real = Function(function), cells(sequences(X, N))
    model.register_buffer("counts", torch.ones(4))
    model.register_buffer("highest", torch.zeros((), dtype=X.dtype))
    with lengths(model, N):
        y = model(X)
    torch.testing.assert_close(y, joined(lambda x: x.sum(2) / x.amax(), X, N))
    assert model.counts.tolist() == (real.argmax(1)[0].bincount(minlength=4) + 0.5).tolist()
    assert model.highest == real.amax()


def with_center(update):
    model = Function(lambda x: (update(model, x[..., 0]), x)[1])
    model.register_buffer("center", torch.zeros(4, dtype=X.dtype))
    return model


def test_a_sum_that_goes_into_a_buffer_is_never_divided_by_one_row():
    model = with_center(lambda model, x: model.center.add_(x.sum(0) / len(x)))
    with lengths(model, N), pytest.raises(ValueError, match=r"into center.* Use x.size\(0\)"):
        model(X)


@pytest.mark.parametrize(
    "update",
    [
        lambda model, x: model.center.add_(x.sum(0) / x.size(0)),
        lambda model, x: setattr(model, "center", model.center + x.sum(0) / len(x)),
        lambda model, x: setattr(model, "center", model.center + x.mean(0) * (int is int)),
        lambda model, x: setattr(model.center, "data", model.center + (int is int)),
    ],
)
def test_a_buffer_has_the_stock_models_value_after_each_call(update):
    model, stock = with_center(update), with_center(update)
    for _ in range(3):
        with lengths(model, N):
            model(X)
        stock(X)
        torch.testing.assert_close(model.center, stock.center)


@pytest.mark.parametrize(("count", "total"), [(len, 6), (lambda x: x.size(0), 6), (lambda x: 1, 2)])
def test_a_buffer_that_counts_rows_counts_those_of_the_batch(count, total):
    model = Function(lambda x: (model.seen.add_(count(x)), x if x.shape[2] % 2 else -x)[1])
    plain = Function(lambda x: (plain.seen.add_(count(x)), x)[1])
    for counting in model, plain:
        counting.register_buffer("seen", torch.tensor(0))
        with lengths(counting, N):
            counting(X), counting(X)
        assert counting.seen == total


def test_sequences_that_give_a_buffer_other_data_raise_and_leave_it_alone():
    model = with_center(lambda model, x: setattr(model.center, "data", model.center + x.mean(0)))
    with lengths(model, N), pytest.raises(ValueError, match="other values into one of its buffers"):
        model(X)
    assert not model.center.any()


def test_scores_that_compare_the_sequences_come_from_real_cells():
    model = Function(lambda x: x.mean(2) @ x.amax(2).T)
    with lengths(model, N):
        scores = model(X)
    largest = torch.cat([each.amax(2) for each in sequences(X, N)])
    torch.testing.assert_close(scores, pooled(sequences(X, N)) @ largest.T)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("where", ["around", "inside"])
@pytest.mark.parametrize("branches", [False, True])
def test_checkpointing_gives_the_gradients_alone_after_the_scope(reentrant, where, branches):
    def function(x, block):
        y = checkpoint(block, x, use_reentrant=reentrant) if where == "inside" else block(x)
        return y.mean(2)

    torch.manual_seed(0)
    middle = Function(lambda x: x.relu_() * (int(x.shape[2]) if branches else 2))
    block = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), middle, nn.GroupNorm(2, 4), nn.Tanh())
    model, x = Function(function, block=block).double(), X.clone().requires_grad_()
    twin, own = copy.deepcopy(model), X.clone().requires_grad_()
    with lengths(model, N):
        y = checkpoint(model, x, use_reentrant=reentrant) if where == "around" else model(x)
    y.sin().sum().backward()
    joined(lambda x: twin.block(x).mean(2), own, N).sin().sum().backward()
    found, wanted = ([t.grad for t in (i, *m.parameters())] for i, m in ((x, model), (own, twin)))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("branches", [False, True])
def test_checkpointing_repeats_the_dropout_and_the_batch_statistics(branches):
    def run(is_checkpointed):
        def body(x, net):
            return net(x * (int(x.shape[2]) if branches else 1))

        def function(x, block):
            return checkpoint(block, x, use_reentrant=False) if is_checkpointed else block(x)

        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv1d(4, 4, 2), nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh())
        model = Function(function, block=Function(body, net=net)).double()
        with lengths(model, N):
            y = model(X)
        return gradients(y.square().sum(), model), model.state_dict()

    torch.testing.assert_close(run(True), run(False))


def test_a_custom_checkpoint_around_the_model_is_refused():
    model = nn.Conv1d(4, 4, 3).double()

    class Repeated(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return model(x)

    with lengths(model, N), pytest.raises(ValueError, match=r"use torch\.utils\.checkpoint"):
        Repeated.apply(X.clone().requires_grad_())
