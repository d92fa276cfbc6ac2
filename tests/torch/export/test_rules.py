"""Each rule gives each input what torch gives it alone: values, lengths and gradients."""

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from rfpad.torch import with_lengths
from tests.support.exporting import Calling, assert_as_alone, assert_followed, rows_of
from tests.support.table.narrow import STEPS, size


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rank", [1, 2])
def test_nearest_rounds_as_torch_does_at_each_size(dtype, rank):
    def resize(x):
        x = x if rank == 1 else x[:, :, None]
        options = [{"size": (1, each)[-rank:]} for each in (46, 82, 164, 3 * size(x))]
        options += [{"scale_factor": (1, each)[-rank:]} for each in (1.01, 2.01, 3, 1.3)]
        return [F.interpolate(x.detach(), **each) for each in options]

    assert_followed(resize, list(range(60, 0, -1)), dtype, tolerance=1e-6)


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=5),
    st.lists(st.integers(1, 30), min_size=1, max_size=4),
    st.integers(0, 3),
)
def test_any_composition_is_right_or_raises(names, lengths, spare):
    def composed(x):
        for name in names:
            x = STEPS[name](x)
            x = x + torch.arange(x.shape[-1]).double().sin() / 7  # so that no cells tie
        return x

    model, rows = Calling(composed), rows_of(lengths)
    try:
        assume(all(model(row).isfinite().all() and model(row).numel() for row in rows))
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
        assume(False)  # The model itself does not take one of these lengths.
    try:
        module = with_lengths(model, rows_of([37])[0], axes=2)
        assert_as_alone(model, module, rows, 1e-7, spare)
    except ValueError as error:
        assume("with_lengths" not in str(error))
        raise
