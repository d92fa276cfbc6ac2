import math

import pytest
import torch
from torch import nn

import rfpad.torch
from tests.support.snapshots import Function, compare_runs

N = torch.tensor([7, 4, 2])
REAL = torch.arange(7) < N[:, None]
X = torch.randn(3, 7, 5, generator=torch.Generator().manual_seed(0))
PIXELS = REAL[:, :, None] & (torch.arange(5) < torch.tensor([3, 5, 4])[:, None, None])


def verdict(folder, cells, x=X, fill=9.0, padding=(), **arguments):
    """The verdict on a model whose output changes in these cells."""

    def run(change):
        inner = Function(lambda _, x: torch.where(cells & change, fill, x))
        return lambda: Function(lambda m, x, **_: m.inner(x), inner=inner)(x, **arguments)

    return compare_runs(folder, run(False), run(True), padding=padding).verdict


@pytest.mark.parametrize("fill", [9.0, math.nan])
@pytest.mark.parametrize(
    ("arguments", "real"),
    [
        ({"attention_mask": REAL.long()}, REAL[..., None]),
        ({"attention_mask": REAL.flip(1)}, REAL.flip(1)[..., None]),
        ({"mask": REAL[:, None].float()}, REAL[..., None]),
        ({"src_key_padding_mask": ~REAL}, REAL[..., None]),
        ({"attention_mask": (~REAL * -1e9)[:, None, None].expand(3, 1, 7, 7)}, REAL[..., None]),
        ({"lengths": N}, REAL[..., None]),
        ({"input_lens": N.tolist()}, REAL[..., None]),
        ({"pixel_mask": PIXELS}, PIXELS),
    ],
)
def test_padded_cells_do_not_count_once_declared_and_real_ones_do(tmp_path, arguments, real, fill):
    assert verdict(tmp_path, ~real, fill=fill, **arguments) == "unknown"
    assert verdict(tmp_path, ~real, fill=fill, padding=list(arguments), **arguments) == "same"
    last_real = torch.zeros(3, 7, 5, dtype=torch.bool)
    last_real[tuple(real.expand(3, 7, 5).nonzero()[-1])] = True
    assert (
        verdict(tmp_path, last_real, fill=fill, padding=list(arguments), **arguments) == "changes"
    )


@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2)])
def test_a_mask_fits_any_order_of_the_axes(tmp_path, order):
    cells = ~REAL[..., None].permute(order)
    assert verdict(tmp_path, cells, X.permute(order), padding="mask", mask=REAL) == "same"


@pytest.mark.parametrize("arguments", [{"loss_mask": REAL}, {"valid": REAL}, {"labels": N}])
def test_an_argument_of_another_name_is_padding_only_if_declared(tmp_path, arguments):
    assert verdict(tmp_path, ~REAL[..., None], **arguments) == "changes"
    assert verdict(tmp_path, ~REAL[..., None], padding=list(arguments), **arguments) == "same"


def test_the_results_of_lengths_know_their_padding(tmp_path):
    def run(fill):
        model = nn.Tanh()
        with rfpad.torch.lengths(model, N, axes=1, fill=fill):
            model(X)

    report = compare_runs(tmp_path, lambda: run(0), lambda: run(5))
    assert report.verdict == "same"
    assert "padded cells only" in str(report)


def test_a_causal_mask_is_no_padding(tmp_path):
    causal = torch.ones(3, 3).tril().bool()
    assert verdict(tmp_path, ~causal[..., None], X[:, :3], mask=causal) == "changes"


def test_features_as_many_as_the_positions_are_not_taken_for_padding(tmp_path):
    x = torch.randn(3, 7, 7)
    assert verdict(tmp_path, ~REAL[:, None], x, attention_mask=REAL) == "changes"


def test_a_mask_that_the_model_derives_covers_its_subsampled_output(tmp_path):
    def run(fill):
        def forward(model, x, attention_mask):
            x = model.front(torch.where(attention_mask[..., None], x, fill))
            return model.back(x[:, ::2], mask=attention_mask[:, ::2])

        model = Function(forward, front=nn.Tanh(), back=Function(lambda _, x, mask: x * 2))
        return lambda: model(X, attention_mask=REAL)

    assert "give --padding 'mask'" in str(compare_runs(tmp_path, run(0.0), run(1.0)))
    report = compare_runs(tmp_path, run(0.0), run(1.0), padding="mask")
    assert report.verdict == "same"
    assert "padded cells only" in str(report)
