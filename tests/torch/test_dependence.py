import contextlib
import copy
import random
import re

import numpy as np
import pytest
import torch
from torch import nn

import rfpad
from behavior_versions.distance import typical_size
from rfpad.torch import batch_dependence, convert, lengths
from tests.support.batches import Function, padded, sequences

N = [5, 8, 3]
X = padded((3, 2, 8), N, dtype=torch.float32)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def stack(*layers):
    return nn.Sequential(nn.Conv1d(2, 2, 1), nn.ReLU(inplace=True), *layers, nn.Tanh()).eval()


def attention():
    def attend(x, mask=None, *, attention):
        return attention(x.mT, x.mT, x.mT, key_padding_mask=mask)[0]

    return Function(attend, attention=nn.MultiheadAttention(2, 1, batch_first=True))


def follow(report, model, x, n, *args, **kwargs):
    """Make the calls that the fix spells out, and compare again."""
    with contextlib.ExitStack() as stack:
        for call in re.findall(r"(?:Call|inside) ((?:rfpad|model)\S+?\(.*?\))\.", report.fix):
            result = eval(call, {"rfpad": rfpad, "model": model, "n": n})
            if "lengths" in call:
                stack.enter_context(result)
        return batch_dependence(model, x, n, *args, **kwargs)


def strided(behavior):
    return rfpad.torch.Conv1d(2, 2, 3, stride=2, padding="same", behavior=behavior)


@pytest.mark.parametrize(
    ("layer", "module", "cause"),
    [
        (lambda: nn.Conv1d(2, 2, 3, padding=1), "4", "padding"),
        (lambda: nn.AvgPool1d(2, ceil_mode=True), "4", "padding"),
        (lambda: nn.AdaptiveAvgPool1d(1), "4", "padding"),
        (lambda: strided(1), "4", "padding"),
        (lambda: strided(4), "4", "padding"),
        (lambda: strided(5), "4", "padding"),
        (lambda: nn.GroupNorm(1, 2), "4", "normalization"),
        (lambda: nn.InstanceNorm1d(2), "4", "normalization"),
        (lambda: nn.Sequential(nn.BatchNorm1d(2), strided(2)), "4.0", "normalization"),
        (attention, "4.attention", "other"),
        (
            lambda: Function(lambda x, a: a(x.permute(2, 0, 1))[1][0], a=nn.GRU(2, 3)),
            "4.a",
            "other",
        ),
        (lambda: Function(lambda x: x.mean(2)), "4", "other"),
        (lambda: Function(lambda x: x - x.amax()), "4", "other"),
        (lambda: Function(lambda x: x * (2 if x.shape[2] % 2 else 1)), "4", "other"),
        (lambda: Function(lambda x, a: a(x.flip(2)), a=nn.Softplus()), "4.a", "other"),
        (lambda: Function(lambda x, a: x * a(x * 2) ** int(x.shape[2]), a=nn.Tanh()), "4", "other"),
    ],
)
def test_the_first_module_is_named_and_its_fix_works(layer, module, cause):
    model = stack(nn.Softplus(), nn.Conv1d(2, 2, 1), layer()).train()
    report = batch_dependence(model, X, N)
    assert (report.module, report.cause) == (module, cause)
    after = follow(report, model, X, N)
    assert (after.module, after.skipped) == (None, ())


def test_a_converted_model_is_only_told_to_use_lengths():
    model = convert(stack(nn.Conv1d(2, 2, 3, padding=1)), behavior=5)
    fix = batch_dependence(model, X, N).fix
    assert fix == "Run the model inside rfpad.torch.lengths(model, n)."


def test_the_fix_repeats_the_axes_that_were_named():
    model, x = nn.Sequential(nn.AdaptiveAvgPool2d(1)), padded((3, 2, 8, 8), N, [3])
    report = batch_dependence(model, x, N, axes=3)
    assert "axes=3" in report.fix
    assert follow(report, model, x, N).module is None


def test_a_batch_norm_without_running_statistics_is_told_to_keep_them():
    report = batch_dependence(stack(nn.BatchNorm1d(2, track_running_stats=False)), X, N)
    assert report.fix.startswith("Build the batch norms with track_running_stats=True")
    assert batch_dependence(stack(nn.BatchNorm1d(2)), X, N).module is None


def test_noise_is_not_blamed_on_the_padding():
    noise = Function(lambda x: x + noise.level * torch.randn_like(x))
    noise.level = 1
    report = batch_dependence(stack(noise), X, N)
    assert (report.module, report.fix[:20]) == ("2", "Switch the noise off")
    noise.level = 0
    assert batch_dependence(stack(noise), X, N).module is None


def test_attention_is_found_when_the_batch_is_as_large_as_the_time_axis():
    model = Function(lambda x: nn.functional.scaled_dot_product_attention(x.mT, x.mT, x.mT))
    report = batch_dependence(model, torch.tensor([[[1.0, 1]], [[1, 0]]]), [2, 1])
    assert (report.module, report.error) == ("", pytest.approx(1 / (1 + np.e)))


def test_a_causal_mask_is_not_split_into_rows_when_the_batch_is_as_large_as_the_time_axis():
    def attend(x, mask):
        return nn.functional.scaled_dot_product_attention(x, x, x, mask)

    x, causal = padded((3, 3, 1), [2, 3, 1], [1]), torch.ones(3, 3, dtype=torch.bool).tril()
    assert batch_dependence(Function(attend), x, [2, 3, 1], causal).module is None


class Causal(nn.Module):
    """It looks only back, so padding reaches it only from the front."""

    def __init__(self):
        super().__init__()
        self.gate, self.conv = nn.Sigmoid(), nn.Conv1d(2, 2, 2, padding=1)

    def forward(self, x, attention_mask=None):
        return self.conv(self.gate(x))[..., :-1]


FRONT, REAL = X.flip(2), (torch.arange(8) < torch.tensor(N)[:, None]).flip(1)


@pytest.mark.parametrize(
    ("n", "options"),
    [(N, {"side": "left"}), (REAL, {}), (REAL.long(), {}), (N, {"attention_mask": REAL.long()})],
)
def test_padding_in_front_is_found_and_its_fix_works(n, options):
    model = Causal()
    report = batch_dependence(model, FRONT, n, **options)
    assert (report.module, report.first.by_position[1]) == ("conv", pytest.approx(0, abs=1e-6))
    assert follow(report, model, FRONT, n).module is None


@pytest.mark.parametrize(
    ("n", "options", "words"),
    [
        (N, {}, 'seems to be padded in front. Pass side="left"'),
        (N, {"side": "front"}, 'Use "right", or "left"'),
        (REAL, {"side": "right"}, 'has its padding in front. Pass side="left"'),
        (N, {"side": "right", "attention_mask": REAL}, "attention_mask marks cells as real"),
        (REAL.roll(1, 1), {}, "has holes"),
        (REAL[:, 1:], {}, "does not fit"),
        ([5, 9, 3], {}, "more than the size"),
        ([5, 8], {}, "n is for 2 sequences"),
        ([0.5, 1, 1], {}, "whole numbers"),
        ([0, 0, 0], {}, "every sequence in n is empty"),
        (N, {"axes": 0}, "axis 0 is the batch"),
    ],
)
def test_lengths_that_do_not_describe_the_batch_are_refused(n, options, words):
    with pytest.raises(ValueError, match=words):
        batch_dependence(Causal(), FRONT, n, **options)


def test_a_module_with_a_method_named_like_one_of_keras_is_seen():
    class Masked(nn.AdaptiveAvgPool1d):
        compute_mask = None

    assert batch_dependence(stack(Masked(1)), X, N).module == "2"


def test_a_module_that_runs_once_for_each_step_is_skipped_and_its_caller_is_named():
    model = Function(lambda x, cell: sum(map(cell, x.unbind(2))), cell=nn.Tanh())
    report = batch_dependence(model, X, N)
    assert (report.module, report.skipped) == ("", ("cell",))


def test_the_error_is_that_of_the_sequence_that_moves_most():
    model = nn.Sequential(nn.Conv1d(2, 2, 3, padding=1))
    with torch.no_grad():
        alone = [model(each)[0] for each in sequences(X, N)]
        gaps = [
            ((y[:, : a.shape[1]] - a).abs() / a.abs().clamp(min=typical_size(a))).max()
            for y, a in zip(model(X), alone, strict=True)
        ]
    first = batch_dependence(model, X, N).first
    assert (first.sequence, first.error) == (gaps.index(max(gaps)), pytest.approx(max(gaps)))
    assert [error > 1e-4 for error in first.by_position[-2:]] == [False, True]
    assert batch_dependence(model, X, N, tolerance=2 * first.error).module is None


def test_a_layer_that_amplifies_rounding_is_not_named_but_as_small_a_leak_is():
    def last_bit(x):
        return x * (1 + 2**-23) if len(x) > 1 else x

    amplifier = Function(lambda x: (last_bit(x) * 5000).sin())
    leak = Function(lambda x: x + 1e-3 * (len(x) > 1))
    assert batch_dependence(amplifier, X, N, tolerance=1e-4).module == ""
    assert batch_dependence(amplifier, X, N).module is None
    assert batch_dependence(leak, X, N).module == ""


def test_a_huge_fill_does_not_hide_a_dependence_beside_it():
    banned = torch.tensor([[False], [True]])
    model = Function(lambda x: (x * (1.2 if len(x) > 1 else 1)).masked_fill(banned, -1e7))
    report = batch_dependence(model, X, N)
    assert (report.module, report.error) == ("", pytest.approx(0.2, rel=1e-4))


@pytest.mark.parametrize(("is_fed", "blamed"), [(True, None), (False, "fine")])
def test_a_bfloat16_layer_excuses_only_the_float32_layers_that_it_feeds(is_fed, blamed):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.coarse = Function(lambda x: x.bfloat16() * (1 + 2**-7 * (len(x) > 1)))
            self.fine = Function(lambda x: x * (1.005 if len(x) > 1 else 1))

        def forward(self, x):
            rounded = self.coarse(x).float()
            return rounded + 0 * self.fine(rounded if is_fed else x)

    assert batch_dependence(Model(), X, N).module == blamed


def test_layers_that_only_move_cells_do_not_differ():
    model = stack(nn.Conv1d(2, 3, 2), nn.Flatten(), nn.Flatten(0))
    report = batch_dependence(model, X, N)
    assert (report.module, report.skipped, len(report.layers)) == (None, (), 7)


def test_attention_is_named_until_it_gets_a_mask():
    model, mask = attention(), torch.arange(8) >= torch.tensor(N)[:, None]
    assert batch_dependence(model, X, N).module == "attention"
    assert batch_dependence(model, X, N, mask).module is None


def test_code_between_modules_is_blamed_on_the_module_that_holds_it():
    block = Function(lambda x, last: last(x.flip(2)), last=nn.GroupNorm(1, 2))
    report = batch_dependence(stack(block), X, N)
    assert (report.module, report.cause) == ("2.last", "other")
    assert report.reason.startswith("its input differs already, so look in 2:")


def test_an_old_behavior_is_named_inside_lengths():
    model = stack(rfpad.torch.Conv1d(2, 2, 3, stride=2, padding="same", behavior=4))
    with lengths(model, N), pytest.warns(UserWarning, match="rfpad:4"):
        report = batch_dependence(model, X, N)
    assert (report.module, report.fix) == ("2", "Call rfpad.torch.convert(model, behavior=5).")


@pytest.mark.parametrize(("used", "named"), [(0, None), (1, "net")])
def test_the_last_state_of_an_rnn_counts_only_if_it_is_used(used, named):
    model = Function(lambda x, net: net(x.permute(2, 0, 1))[used], net=nn.GRU(2, 4))
    assert batch_dependence(model, X, N).module == named


def test_a_first_linear_layer_shows_that_time_comes_before_as_many_features():
    model = Function(lambda x, a, b: b(a(x).mT), a=nn.Linear(8, 2), b=nn.GroupNorm(1, 2))
    assert batch_dependence(model, padded((3, 8, 8), N, [1], dtype=X.dtype), N).module == "b"


def test_a_mask_of_images_is_cut_by_height_and_width():
    n = [[6, 3], [4, 6]]
    mask = padded((2, 1, 6, 6), n, fill=0)[:, 0] != 0
    model = Function(lambda x, mask: (x * mask[:, None]).sum((2, 3)))
    assert batch_dependence(model, padded((2, 3, 6, 6), n), n, mask).module is None


def test_dropout_is_off_but_a_batch_norm_in_training_is_named():
    assert batch_dependence(stack(nn.Dropout()).train(), X, N).module is None
    report = batch_dependence(stack(nn.BatchNorm1d(2)).train(), X, [5, 8, 1])
    assert (report.module, report.cause) == ("2", "normalization")
    assert report.fix.startswith("Call model.eval().")


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_the_input_and_the_random_state_stay_as_they_were(fails):
    def noisy(x):
        if fails and len(x) == 1:
            raise RuntimeError
        return x.add_(torch.rand(()) + random.random())

    model = nn.Sequential(Function(noisy), nn.BatchNorm1d(2), nn.Dropout().eval())
    state, x = copy.deepcopy(model.state_dict()), X.clone()
    generators = torch.get_rng_state().tolist(), random.getstate()
    if fails:
        with pytest.raises(RuntimeError, match="running sequence 0 alone"):
            batch_dependence(model, x, N)
    else:
        assert batch_dependence(model, x, N).module == "1"
    torch.testing.assert_close((model.state_dict(), x), (state, X), rtol=0, atol=0)
    assert (torch.get_rng_state().tolist(), random.getstate()) == generators
    assert [module.training for module in model.modules()] == [True, True, True, False]
    assert model[1].weight.grad is None
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_a_model_with_nothing_to_compare_is_not_called_independent():
    with pytest.raises(ValueError, match="no module's result"):
        batch_dependence(Function(lambda x: x.sum()), X, N)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_that_nests_its_masked_input_is_compared():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 4, batch_first=True), 2)
    model = Function(lambda x, mask, net: net(x.mT, src_key_padding_mask=mask), net=encoder)
    report = batch_dependence(model, X, N, torch.arange(8) >= torch.tensor(N)[:, None], axes=2)
    assert (report.module, report.skipped) == (None, ())


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor])
def test_the_models_own_lengths_argument_is_cut_in_any_form(form):
    def mean(x, n):
        n = torch.as_tensor(n)[:, None]
        return (x * (torch.arange(x.shape[2]) < n)[:, None]).sum(2) / n

    report = batch_dependence(Function(mean), X, N, form(N))
    assert (report.module, len(report.layers)) == (None, 1)


def test_relative_lengths_are_1_for_a_sequence_alone():
    def total(x, shares):
        return (x * (torch.arange(x.shape[2]) < shares[:, None, None] * x.shape[2])).sum(2)

    assert batch_dependence(Function(total), X, N, torch.tensor(N) / 8).module is None


def test_an_attached_model_does_not_depend_on_its_batch():
    model = Causal()
    rfpad.torch.attach(model, "attention_mask", side="left")
    assert batch_dependence(model, FRONT, N, attention_mask=REAL).module is None


def test_the_axes_of_the_enclosing_scope_are_used():
    model, x = nn.Sequential(nn.AdaptiveAvgPool2d(1)), padded((3, 2, 4, 8), N, [3])
    with lengths(model, N, axes=3):
        assert batch_dependence(model, x, N).module is None


def test_a_batch_norm_in_training_is_named_inside_lengths_too():
    model = stack(nn.BatchNorm1d(2)).train()
    with lengths(model, N):
        report = batch_dependence(model, X, N)
        assert (report.module, report.fix) == ("2", "Call model.eval().")
        assert batch_dependence(model.eval(), X, N).module is None


def test_a_mean_for_three_channels_is_not_split_among_three_rows():
    model, mean = Function(lambda x, mean: x - mean), torch.tensor([[1.0], [2.0], [3.0]])
    assert batch_dependence(model, padded((3, 3, 8), N), N, mean).module is None
