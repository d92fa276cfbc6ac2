import copy
import pickle
import warnings

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations

import rfpad
import rfpad.torch as rt
from tests.torch.conversion.test_converting import Scaled, stock_layers


@settings(max_examples=150)
@given(stock_layers(), st.integers(1, 5))
def test_reverting_undoes_converting(drawn, version):
    name, options, _ = drawn
    stock = getattr(nn, name)(**options)
    back = rt.revert(rt.convert(copy.deepcopy(stock), version))
    assert (type(back), repr(back)) == (type(stock), repr(stock))
    assert vars(back).keys() == vars(stock).keys()
    torch.testing.assert_close(back.state_dict(), stock.state_dict(), rtol=0, atol=0)


@st.composite
def our_layers(draw):
    op = draw(st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AvgPool"]))
    names = st.sampled_from(["same", "valid", "same_upper", "same_lower", "same_static", "causal"])
    pair = st.tuples(st.integers(0, 2), st.integers(0, 2))
    padding = draw(names | st.integers(0, 2) | st.lists(pair, min_size=2, max_size=2))
    behavior = draw(st.integers(1, 5) | st.sampled_from(["returnn-torch:24", "mxnet:1.9"]))
    sizes = st.tuples(st.integers(1, 4), st.integers(1, 4))
    options = {"kernel_size": draw(sizes), "stride": draw(st.integers(1, 2)), "padding": padding}
    if op.endswith("Pool"):
        options["ceil_mode"] = draw(st.booleans())
    else:
        options |= {"in_channels": 1, "out_channels": 1}
    if op == "Conv":
        options["padding_mode"] = draw(st.sampled_from(["zeros", "reflect", "replicate"]))
    return f"{op}2d", options | {"behavior": behavior}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=300)
@given(our_layers())
def test_a_layer_that_is_not_refused_keeps_its_results_at_every_size(drawn):
    try:
        ours = getattr(rt, drawn[0])(**drawn[1])
        with warnings.catch_warnings(action="ignore"):
            back = rt.revert(copy.deepcopy(ours))
    except ValueError:
        assume(False)
    assert b"rfpad" not in pickle.dumps(back)
    for size in 6, 7:
        x = -torch.rand(1, 1, size, size + 2)
        torch.testing.assert_close(back(x), ours(x))


def test_the_weights_load_strictly_into_a_stock_model(wav2vec2):
    model, theirs, x = rt.convert(wav2vec2()), wav2vec2(), torch.randn(1, 99)
    expected = model(x).last_hidden_state
    theirs.load_state_dict(rt.revert(model).state_dict(), strict=True)
    assert torch.equal(theirs(x).last_hidden_state, expected)
    assert torch.equal(model(x).last_hidden_state, expected)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda: rt.MaxPool1d(3, padding=1, behavior=2), 'under behavior "rfpad:2", padding 1'),
        (lambda: rt.Conv1d(1, 1, 3, 2, "same", behavior=4), "padding 'same' is not torch.nn's"),
        (lambda: rt.Conv1d(1, 1, 3, 1, "causal", behavior=5), "padding 'causal'"),
        (lambda: rt.GlobalAvgPool(behavior=5), "no global pools"),
        (lambda: type("Own", (rt.MaxPool1d,), {})(2, behavior=5), "derives from one of rfpad's"),
    ],
)
def test_a_layer_that_torch_cannot_stand_in_for_is_named_and_nothing_changes(layer, reason):
    model = nn.Sequential(rt.Conv1d(1, 1, 1, behavior=5), layer())
    with pytest.raises(ValueError, match=rf"\n  1 \(\w+\): .*{reason}"):
        rt.revert(model)
    assert type(model[0]) is rt.Conv1d


@pytest.mark.parametrize(
    ("layer", "arguments"),
    [
        (lambda: rt.Conv1d(1, 1, 3, 2, "same", behavior=5), r"padding=\(1,\)"),
        (lambda: rt.AvgPool1d(3, 1, 1, behavior=5), "count_include_pad=False"),
    ],
)
def test_an_argument_that_torch_spells_in_another_way_is_reported(layer, arguments):
    with pytest.warns(rfpad.BehaviorWarning, match=arguments):
        rt.revert(layer())


def test_subclasses_lazy_layers_and_parametrizations_come_back():
    normed = parametrizations.weight_norm(nn.Conv1d(1, 1, 3))
    model, x = nn.Sequential(Scaled(1), normed, nn.LazyConv1d(1, 3)), torch.randn(1, 1, 9)
    rt.revert(rt.convert(model))
    y = model(x)
    assert (type(model[0]), type(model[2])) == (Scaled, nn.Conv1d)
    assert type(model[1]).__bases__ == (nn.Conv1d,)
    assert torch.equal(rt.revert(rt.convert(model))(x), y)
