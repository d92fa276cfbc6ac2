"""What the table of cases leaves out of the rules for `with_lengths`."""

import pytest
import torch
from torch.nn import functional as F

import rfpad.torch
from tests.support.exporting import assert_followed
from tests.support.table.narrow import size


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rank", [1, 2])
def test_nearest_rounds_as_torch_does_at_each_size(dtype, rank):
    def resize(x):
        x = x if rank == 1 else x[:, :, None]
        options = [{"size": (1, each)[-rank:]} for each in (46, 82, 164, 3 * size(x))]
        options += [{"scale_factor": (1, each)[-rank:]} for each in (1.01, 2.01, 3, 1.3)]
        return [F.interpolate(x.detach(), **each) for each in options]

    assert_followed(resize, list(range(60, 0, -1)), dtype, tolerance=1e-6)


def test_a_nan_reaches_only_its_own_window_of_an_adaptive_mean():
    model, x = torch.nn.AdaptiveAvgPool1d(2), torch.ones(2, 1, 6)
    x[1, 0, 0] = torch.nan
    y, _ = rfpad.torch.with_lengths(model, x, axes=2)(x, torch.tensor([6, 4]))
    assert y.isnan().tolist() == [[[False, False]], [[True, False]]]
