"""Random stacks of layers give each sequence the values and gradients that it gets alone."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from rfpad.torch import batch_dependence, convert, lengths
from tests.support.batches import Function, assert_same_as_alone, padded, real_cells, sequences

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")

CHANNELS = 4


@st.composite
def layers(draw, rank):
    def stock(name):
        return getattr(nn, f"{name}{rank}d")

    kernel, stride, dilation = (draw(st.integers(1, most)) for most in (4, 3, 2))
    pad, switch = draw(st.integers(0, kernel // 2)), draw(st.booleans())
    mode = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
    sizes, spatial = (CHANNELS, CHANNELS, kernel), tuple(range(2, 2 + rank))
    choices = [
        lambda: stock("Conv")(*sizes, stride, pad, dilation, 1 + switch, padding_mode=mode),
        lambda: stock("ConvTranspose")(*sizes, stride, pad, int(switch and stride > 1)),
        lambda: stock("MaxPool")(kernel, stride, pad, ceil_mode=switch),
        lambda: stock("AvgPool")(kernel, stride, pad, switch, dilation == 1),
        lambda: stock("AdaptiveAvgPool")(kernel + 1),
        lambda: stock("InstanceNorm")(CHANNELS, eps=0.1, affine=switch),
        lambda: stock("BatchNorm")(CHANNELS),
        lambda: stock("ConstantPad")((pad, stride) * rank, 0.5),
        lambda: nn.GroupNorm(dilation, CHANNELS, eps=0.1),
        lambda: nn.Upsample(scale_factor=1.5),
        lambda: Function(lambda x, f: x + f(x).tanh(), f=stock("Conv")(*sizes, padding="same")),
        lambda: Function(lambda x, f: f(x.movedim(1, -1)).movedim(-1, 1), f=nn.Linear(*sizes[:2])),
        lambda: Function(lambda x: x * x.mean(spatial, keepdim=True).sigmoid()),
        lambda: Function(lambda x: x[..., pad:-stride:dilation]),
        lambda: Function(lambda x: F.avg_pool1d(x.flatten(0, -3), 3, 1, 1).view_as(x)),
    ]
    torch.manual_seed(0)
    return draw(st.sampled_from(choices))()


@st.composite
def cases(draw):
    rank = draw(st.integers(1, 2))
    model = nn.Sequential(*draw(st.lists(layers(rank), min_size=1, max_size=5))).double().eval()
    ragged = draw(st.integers(1, rank))
    sides = st.lists(st.integers(4, 14), min_size=ragged, max_size=ragged)
    n = torch.tensor(draw(st.lists(sides, min_size=1, max_size=4)))
    size = [*(n.amax(0) + draw(st.integers(0, 2))).tolist(), 6][:rank]
    x = padded((len(n), CHANNELS, *size), n, fill=draw(st.sampled_from([100.0, torch.nan])))
    try:
        assume(all(model(each).numel() for each in sequences(x, n)))
    except (RuntimeError, ValueError):
        assume(False)  # too short for torch's own layers
    return (convert(model, behavior=5) if draw(st.booleans()) else model), x, n


@settings(max_examples=120)
@given(cases())
def test_each_sequence_gets_its_values_and_gradients_alone(strategy, case):
    model, x, n = case
    y = assert_same_as_alone(model, x.requires_grad_(), n, scope={"axes": range(2, 2 + n.shape[1])})
    alone = [model(each) for each in sequences(x, n)]
    batched = [real_cells(y, row, each) for row, each in enumerate(alone)]
    gradients = [
        torch.autograd.grad(sum(each.sin().sum() for each in ys), [x, *model.parameters()])
        for ys in (batched, alone)
    ]
    torch.testing.assert_close(*gradients)


@settings(max_examples=60)
@given(cases())
def test_batch_dependence_finds_nothing_inside_lengths(case):
    model, x, n = case
    with lengths(model, n, axes=range(2, 2 + n.shape[1])):
        report = batch_dependence(model, x, n)
    assert (report.module, report.skipped) == (None, ())
