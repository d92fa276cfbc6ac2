"""On a CPU, large convs run with their channels last, and short signals are laid end to end."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from rfpad.torch import batch_map, lengths
from rfpad.torch.ragged.dispatch import strategy
from tests.support.alone import compare_with_alone
from tests.support.batches import Function, padded, sequences

pytestmark = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN"
)


@pytest.fixture(autouse=True, scope="module")
def as_for_large_inputs():
    with pytest.MonkeyPatch.context() as patch:
        for name in "CALL", "LARGE_ROW", "HEAVY_CONV":
            patch.setattr(strategy, name, 0)
        yield


@st.composite
def convs(draw, rank):
    kernel, dilation = draw(st.integers(1, 4)), draw(st.integers(1, 2))
    stride, padding = draw(st.sampled_from([1, 1, 2])), draw(st.integers(0, 4))
    options = {"dilation": dilation, "bias": draw(st.booleans())}
    if draw(st.integers(0, 3)) == 0:
        kind = getattr(nn, f"ConvTranspose{rank}d")
        return kind(3, 3, kernel, stride, min(padding, kernel // 2), stride - 1, **options)
    padding = draw(st.sampled_from([padding, padding, "same", "valid"])) if stride == 1 else padding
    return getattr(nn, f"Conv{rank}d")(3, 3, kernel, stride, padding, **options)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("rank", "huge_row"), [(1, 10**5), (1, 0), (2, 0)])
@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.data())
def test_each_sequence_gets_its_values_and_gradients_alone(rank, huge_row, data):
    torch.manual_seed(0)
    first = getattr(nn, f"Conv{rank}d")(3, 3, 3, padding=1)
    model = nn.Sequential(first, data.draw(convs(rank)), nn.Tanh(), data.draw(convs(rank)))
    rows = [torch.randn(1, 3, *[n + axis for axis in range(rank)]) for n in (23, 30, 19)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strategy, "HUGE_ROW", huge_row)
        assert compare_with_alone(model, rows, [2, 3][:rank], [*model.parameters()]) == {}


def test_short_signals_take_one_call_and_keep_their_nan_to_themselves(monkeypatch):
    calls, n, conv2d = [], [9, 4, 7, 1], F.conv2d
    monkeypatch.setattr(F, "conv2d", lambda *a, **k: calls.append(1) or conv2d(*a, **k))
    model = Function(lambda x, conv: conv(x.sqrt()), conv=nn.Conv1d(2, 2, 5, padding=2)).eval()
    x = padded((4, 2, 9), n, dtype=torch.float32).abs()
    x[1] *= -1
    with lengths(model, n):
        y = model(x)
    assert len(calls) == 1
    alone = [*map(model, sequences(x, n))]
    torch.testing.assert_close(sequences(y, n), alone, equal_nan=True)


def test_the_layout_reaches_no_other_code():
    @torch.library.custom_op("rfpad_tests::second_in_memory", mutates_args=())
    def second_in_memory(x: torch.Tensor) -> torch.Tensor:
        return x.as_strided((1,), (1,), x.storage_offset() + 1).clone()

    conv, rows = nn.Conv1d(2, 4, 3).eval(), [torch.randn(1, 2, n) for n in (9, 5, 7, 6)]
    model = Function(lambda x, f: second_in_memory(f(x)) * f(x).view(x.size(0), -1), f=conv)
    compare_with_alone(torch.no_grad()(model), rows, [2], [])
    with torch.no_grad():
        assert all(y.is_contiguous() for y in batch_map(conv, rows * 4))


@pytest.mark.parametrize("norm", [nn.GroupNorm(1, 2), nn.BatchNorm2d(2)])
def test_a_norm_after_such_a_conv_keeps_its_precision(norm):
    torch.manual_seed(0)
    conv, n = nn.Conv2d(2, 2, 3), [[300, 300], [200, 250]]
    nn.init.constant_(conv.bias, 100)
    model, x = nn.Sequential(conv, norm), padded((2, 2, 300, 300), n, dtype=torch.float32)
    with torch.no_grad(), lengths(model, n):
        y = model(x)
        exact = model.double()(x.double())
    torch.testing.assert_close(y.double(), exact, rtol=0, atol=3e-4)
