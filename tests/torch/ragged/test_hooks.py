import contextlib

import pytest
import torch
from torch import nn

from rfpad.torch import attach, lengths, mask_of
from tests.support.batches import Function, assert_same_as_alone, gradients, padded, sequences

N = [5, 8, 3]
X = padded((3, 2, 8), N)


def network():
    torch.manual_seed(0)
    part = Function(lambda x, inner: inner(x * int(x.shape[2])), inner=nn.Tanh())
    return nn.Sequential(nn.Conv1d(2, 2, 2), part, nn.GroupNorm(1, 2)).double()


def test_hooks_fire_once_on_and_outside_a_part_and_for_each_sequence_inside(strategy):
    model, seen = network(), []
    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, x, y, name=name: seen.append((name, *y.shape)))
    with lengths(model, N):
        model(X)
    inside = [("1.inner", 1, 2, n - 1) for n in N]
    assert seen == [("0", 3, 2, 7), *inside, ("1", 3, 2, 7), ("2", 3, 2, 7), ("", 3, 2, 7)]


def test_a_hook_sees_zeros_past_the_lengths(strategy):
    model, seen = network(), []
    model[0].register_forward_hook(lambda _, x, y: seen.append(y))
    with lengths(model, N):
        model(X)
    rows = [model[0](each) for each in sequences(X, N)]
    expected = torch.cat([nn.functional.pad(each, (0, 7 - each.shape[2])) for each in rows])
    torch.testing.assert_close(seen[0], expected)


@pytest.mark.parametrize(
    ("change", "calls"),
    [
        (lambda y: y, 1),
        (lambda y: y - y.mean(2, keepdim=True), 1),
        (lambda y: y.flip(2)[..., 1:], 1),
        (lambda y: y / y.shape[2], None),
        (lambda y: y.sub_(y.mean()), None),
        (lambda y: torch.from_numpy(y.detach().numpy()[..., ::-1].copy()), None),
    ],
)
def test_a_hook_that_changes_a_result_does_so_for_each_sequence(change, calls):
    model, seen = network(), []
    model[0].register_forward_hook(lambda _, x, y: seen.append(1) or change(y))
    assert_same_as_alone(model, X, N)
    assert calls is None or len(seen) == calls + len(N)


def test_a_pre_hook_may_change_the_keywords():
    model = Function(lambda x, f: f(input=x), f=nn.Tanh())
    model.f.register_forward_pre_hook(
        lambda _, args, kwargs: kwargs.update(input=kwargs["input"].flip(2)), with_kwargs=True
    )
    assert_same_as_alone(model, X, N)


@pytest.mark.parametrize("name", ["0", "1.inner"])
def test_a_model_may_return_what_its_hooks_collect(name):
    found = []
    model = Function(lambda x, net: found.clear() or net(x) + sum(found), net=network())
    model.net.get_submodule(name).register_forward_hook(lambda _, x, y: found.append(y.flip(2)))
    assert_same_as_alone(model, X, N)


def test_a_hook_gets_the_gradient_of_its_tensor(strategy):
    model, kept, seen = network(), [], []
    model[0].register_forward_hook(lambda _, x, y: y.retain_grad() or kept.append(y))
    model[2].register_full_backward_hook(lambda _, before, after: seen.append(after[0].shape))
    with lengths(model, N):
        model(X).sin().sum().backward()
    model(sequences(X, N)[0]).sin().sum().backward()
    torch.testing.assert_close(kept[0].grad[:1, :, :4], kept[1].grad)
    assert seen == [(3, 2, 7), (1, 2, 4)]


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm_trains_inside_a_part(norm):
    model = network()
    model[1].inner = norm(nn.Conv1d(2, 2, 1).double())
    with lengths(model, N):
        found = gradients(model(X).sin().sum(), model)
    wanted = gradients(sum(model(each).sin().sum() for each in sequences(X, N)), model)
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("sub", [torch.sub, torch.Tensor.sub_])
@pytest.mark.parametrize("is_attached", [False, True])
def test_a_pre_hook_that_changes_the_models_own_input_works_on_each_sequence(is_attached, sub):
    model, x = nn.AdaptiveMaxPool1d(1), torch.tensor([[[1.0, 2.0, 3.0]], [[4.0, 6.0, 0.0]]])
    model.register_forward_pre_hook(lambda _, args: sub(args[0], args[0].mean(2, True)))
    if is_attached:
        attach(model, lambda args, kwargs: [3, 2])
    with contextlib.nullcontext() if is_attached else lengths(model, [3, 2]):
        assert model(x).flatten().tolist() == [1, 1]


@pytest.fixture(params=["lengths", "attach"])
def with_lengths(request):
    def call(model, x):
        if request.param == "attach":
            attach(model, lambda args, kwargs: N)
            return model(x)
        with lengths(model, N):
            return model(x)

    return call


@pytest.mark.parametrize(
    "hook",
    [
        lambda _, args, y: y - y.mean(2, True),
        lambda _, args, y: y.mean(2),
        lambda _, args, y: y / args[0].shape[2],
        lambda _, args, y: y.sub_(y.mean(2, True)) is None or None,
    ],
)
def test_a_hook_that_changes_the_models_own_result_works_on_each_sequence(with_lengths, hook):
    model, seen = nn.Sequential(nn.Conv1d(2, 2, 1).double()), []
    model.register_forward_hook(hook)
    alone = [model(x) for x in sequences(X, N)]
    wanted = gradients(sum(y.square().sum() for y in alone), model)
    model.register_forward_hook(lambda _, args, y: seen.append(y))
    y = with_lengths(model, X)
    for row, own in enumerate(alone):
        torch.testing.assert_close(y[row : row + 1, ..., : own.shape[-1]], own)
    torch.testing.assert_close(gradients(y.square().sum(), model), wanted)
    assert [result is y for result in seen] == [True]


def test_a_model_whose_hook_changes_its_result_changes_its_state_once(with_lengths):
    def run(hook):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.ELU(inplace=True), nn.BatchNorm1d(2), nn.Dropout()), X.clone()
        model.double().register_forward_hook(hook)
        return with_lengths(model, x), x.nan_to_num(), model.state_dict(), torch.rand(1)

    (y, *state), (doubled, *found) = run(lambda *_: None), run(lambda _, args, y: 2 * y)
    torch.testing.assert_close([doubled, *found], [2 * y, *state])


def test_a_hook_that_only_picks_or_casts_the_models_result_fires_once(with_lengths):
    model, seen = Function(lambda x: (x.tanh(), x.mean(2))), []
    model.register_forward_hook(lambda _, args, y: seen.append(1) or y[1].float())
    wanted = torch.cat([x.mean(2) for x in sequences(X, N)]).float()
    torch.testing.assert_close(with_lengths(model, X), wanted)
    assert seen == [1]


@pytest.mark.parametrize("first", [torch.Tensor.float, torch.Tensor.detach, torch.Tensor.long])
def test_a_hook_that_casts_the_models_result_counts_before_one_that_changes_it(with_lengths, first):
    model = nn.Conv1d(2, 2, 1).double()
    model.register_forward_hook(lambda _, args, y: first(y))
    model.register_forward_hook(lambda _, args, y: y.sum(2))
    wanted = torch.cat([model(x) for x in sequences(X, N)])
    y = with_lengths(model, X)
    torch.testing.assert_close(y, wanted)
    assert y.requires_grad == wanted.requires_grad


@pytest.mark.parametrize("subtract", [torch.sub, torch.Tensor.sub_])
@pytest.mark.parametrize("is_before", [False, True])
def test_a_hook_works_on_each_sequence_although_the_padding_leaves_it_nothing_to_change(
    with_lengths, is_before, subtract
):
    model, x = Function(lambda x: x + 1), X.exp().where(X < 50, 0)
    if is_before:
        model.register_forward_pre_hook(lambda _, args: subtract(args[0], args[0].min()))
    else:
        model.register_forward_hook(lambda _, args, y: subtract(y, y.min()))
    alone = [model(row.clone()) for row in sequences(x, N)]
    y = with_lengths(model, x)
    torch.testing.assert_close(list(sequences(y, N)), alone)


class Scaled(nn.Module):
    def forward(self, x, scale=1.0, n=None):
        return x.sum(2) * scale


@pytest.mark.parametrize("scale", [lambda x: x.std(2), lambda x: 1 / x.shape[2]])
def test_an_argument_that_a_pre_hook_computes_from_the_input_is_each_sequences(with_lengths, scale):
    model = Scaled()
    model.register_forward_pre_hook(lambda _, args: (args[0], scale(args[0])))
    wanted = torch.cat([model(x) for x in sequences(X, N)])
    torch.testing.assert_close(with_lengths(model, X), wanted)


def test_an_argument_that_a_pre_hook_only_adds_has_a_row_for_each_sequence(with_lengths):
    model, scales, seen = Scaled(), torch.arange(len(N))[:, None] + 1, []
    model.register_forward_pre_hook(lambda _, a: seen.append(1) or (*a, scales.to(a[0].device)))
    wanted = torch.cat([x.sum(2) for x in sequences(X, N)]) * scales
    torch.testing.assert_close(with_lengths(model, X), wanted)
    assert seen == [1]


def test_a_pre_hook_may_compute_the_lengths_of_an_attached_model():
    model = Scaled()
    model.register_forward_pre_hook(lambda _, a: (*a, 1.0, (a[0][:, 0] < 50).sum(1)))
    attach(model, "n")
    torch.testing.assert_close(model(X), torch.cat([x.sum(2) for x in sequences(X, N)]))


def test_a_hook_that_masks_the_models_result_itself_is_told_that_it_need_not(with_lengths):
    model = nn.Tanh()
    model.register_forward_hook(lambda _, args, y: y.sum(2) / mask_of(y).sum(2))
    with pytest.raises(ValueError, match="leave the masking out"):
        with_lengths(model, X)
