import copy
import pickle
import warnings

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import rfpad
import rfpad.torch as rt


class Scaled(nn.Conv1d):
    def __init__(self, width):
        super().__init__(width, width, 3, padding=1)

    def describe(self):
        return "scaled"


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (2, 0)))


class Standardized(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


@st.composite
def stock_layers(draw):
    op = draw(st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AvgPool"]))
    rank = draw(st.integers(1, 3))

    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    options = {"kernel_size": each(1, 4), "stride": each(1, 3), "padding": each(0, 2)}
    if op != "AvgPool":
        options["dilation"] = each(1, 2)
    else:
        options["count_include_pad"] = draw(st.booleans())
    if op.endswith("Pool"):
        options["ceil_mode"] = draw(st.booleans())
        options["padding"] = tuple(draw(st.integers(0, k // 2)) for k in options["kernel_size"])
    else:
        options |= {"in_channels": 2, "out_channels": 4, "groups": draw(st.integers(1, 2))}
    if op == "Conv":
        options["padding_mode"] = draw(st.sampled_from(rfpad.core.layer.PADDING_MODES))
        if draw(st.booleans()):
            options |= {"padding": "same", "stride": 1}
    if op == "ConvTranspose":
        options["output_padding"] = tuple(draw(st.integers(0, s - 1)) for s in options["stride"])
    return f"{op}{rank}d", options, each(3, 9)


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@settings(max_examples=250)
@given(stock_layers(), st.integers(1, 5))
def test_dense_results_and_gradients_stay_bit_for_bit(case, version):
    name, options, sizes = case
    torch.manual_seed(0)
    stock = getattr(nn, name)(**options)
    x = torch.randn(2, 2, *sizes, requires_grad=True)
    try:
        expected = stock(x)
    except RuntimeError:
        assume(False)
    ours = rt.convert(copy.deepcopy(stock), version)
    got = ours(x)
    assert type(ours) is getattr(rt, name)
    assert ours.behavior.version == version
    assert torch.equal(got, expected)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, expected)))


def test_weights_keys_hooks_modes_and_shared_layers_stay():
    shared = nn.Conv1d(2, 2, 3, padding=1)
    model = nn.Sequential(shared, nn.BatchNorm1d(2), shared, nn.AdaptiveAvgPool1d(1))
    shared.eval()
    seen = []
    hook = shared.register_forward_hook(lambda module, *_: seen.append(module))
    keys, weights = set(model.state_dict()), list(model.parameters())

    assert rt.convert(model) is model
    model(torch.ones(2, 2, 5))
    hook.remove()
    model(torch.ones(2, 2, 5))
    assert [type(each) for each in model[:3]] == [rt.Conv1d, nn.BatchNorm1d, rt.Conv1d]
    assert seen == [model[0], model[2]]
    assert [each.training for each in model] == [False, True, False, True]
    assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
    assert set(model.state_dict()) - keys == {"0.rfpad_behavior", "2.rfpad_behavior"}
    assert keys <= set(model.state_dict())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "norm",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
    ],
)
def test_a_normalized_weight_trains_as_before(norm):
    def trained(change):
        torch.manual_seed(0)
        conv, x = change(norm(nn.Conv1d(2, 2, 3, padding=1))), torch.randn(2, 2, 6)
        optimizer = torch.optim.SGD(conv.parameters(), 0.1)
        for _ in range(3):
            conv(x).square().mean().backward()
            optimizer.step()
        return conv, conv(x)

    (stock, expected), (ours, got) = trained(lambda conv: conv), trained(rt.convert)
    assert isinstance(ours, rt.Conv1d)
    assert torch.equal(got, expected)
    ours.load_state_dict(stock.state_dict())
    ours.load_state_dict(ours.state_dict())
    assert ours(torch.ones(2, 2, 6), [6, 3])[1].tolist() == [6, 3]


def test_a_parametrization_can_be_removed_and_its_copies_stay_stock():
    stock = parametrizations.weight_norm(nn.Conv1d(2, 2, 3))
    ours = rt.convert(copy.deepcopy(stock))
    assert not isinstance(stock, rt.Conv1d)
    assert type(parametrize.remove_parametrizations(ours, "weight")) is rt.Conv1d
    assert torch.equal(ours.weight, stock.weight)


def test_a_subclass_keeps_its_methods_and_can_be_pickled():
    conv = rt.convert(Scaled(2))
    x = torch.randn(2, 2, 5)
    for twin in (pickle.loads(pickle.dumps(conv)), copy.deepcopy(conv)):
        assert isinstance(twin, Scaled)
        assert twin.describe() == "scaled"
        assert torch.equal(twin(x, [5, 2])[0], conv(x, [5, 2])[0])


def test_a_subclass_that_computes_its_weight_keeps_doing_so():
    class Doubled(nn.Conv1d):
        @property
        def weight(self):
            return 2 * nn.Module.__getattr__(self, "weight")

    conv = Doubled(1, 1, 3, bias=False)
    nn.init.ones_(*conv.parameters())  # torch has only initialized the doubled copy
    assert rt.convert(conv)(torch.tensor([[[1.0, 2.0, 3.0, 4.0]]])).tolist() == [[[12, 18]]]


def test_a_lazy_layer_stays_lazy_until_its_first_call():
    conv = rt.convert(nn.LazyConv1d(4, 3, stride=2), 4)
    assert "rfpad_behavior" in conv.state_dict()
    y, lengths = conv(torch.ones(2, 3, 9), [9, 5])
    assert (y.shape, lengths.tolist()) == ((2, 4, 4), [4, 2])
    assert (type(conv), conv.behavior.version) == (rt.Conv1d, 4)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_layer_is_left_alone():
    model = nn.Sequential(torch.jit.script(nn.Conv1d(1, 1, 3)))
    with pytest.warns(rfpad.BehaviorWarning, match=r"0 \(Recursive.+compiled to TorchScript"):
        rt.convert(model)


def test_what_is_left_alone_is_named():
    patched = nn.MaxPool1d(2)
    patched.forward = lambda x: x
    model = nn.ModuleDict(
        {
            "causal": Causal(1, 1, 3),
            "standardized": Standardized(1, 1, 3),
            "patched": patched,
            "plain": nn.Conv1d(1, 1, 3),
        }
    )
    with pytest.warns(rfpad.BehaviorWarning) as caught:
        rt.convert(model)
    assert str(caught[0].message).splitlines()[1:] == [
        "  causal (Causal): it has its own forward",
        "  standardized (Standardized): it has its own _conv_forward",
        "  patched (MaxPool1d): it has its own forward",
    ]
    assert [name for name, each in model.items() if hasattr(each, "behavior")] == ["plain"]


def test_a_padded_max_keeps_its_results_under_an_old_version_until_it_is_moved_on():
    pool, x = rt.convert(nn.MaxPool1d(2, padding=1), 1), torch.tensor([[[-1.0, -2.0]]])
    assert str(pool.behavior) == "rfpad:1,pool_ignore_pad=true"
    assert pool(x).tolist() == [[[-1, -2]]]
    assert rt.convert(nn.Sequential(pool), 1)(x).tolist() == [[[-1, -2]]]
    assert rt.convert(pool, 2)(x).tolist() == [[[0, 0]]]
    assert str(rt.convert(pool, 1).behavior) == "rfpad:1"


def test_a_layer_that_another_history_would_change_is_left_alone():
    model = nn.Sequential(nn.AvgPool1d(2), nn.MaxPool1d(3, padding=1))
    with pytest.warns(rfpad.BehaviorWarning, match=r"1 \(MaxPool1d\): behavior .* cannot give"):
        rt.convert(model, "returnn-tf:24")
    assert [type(each) for each in model] == [rt.AvgPool1d, nn.MaxPool1d]


def test_an_error_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Conv1d(1, 1, 3), rt.MaxPool1d(3, padding="same", behavior=5))
    with pytest.raises(ValueError, match=r"1 \(MaxPool1d\): mxnet has neither"):
        rt.convert(model, "mxnet:1.9")
    assert type(model[0]) is nn.Conv1d


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_attributes_that_were_changed_by_hand_keep_their_effect(mode):
    conv, x = nn.Conv2d(1, 1, 3, padding=(1, 2), padding_mode=mode), torch.randn(1, 1, 8, 8)
    conv.stride, conv.padding, conv.dilation = 2, [0, 1], (2,)
    expected = conv(x)
    assert torch.equal(rt.convert(conv)(x), expected)


def test_wav2vec2_converts_whole_and_keeps_its_results(wav2vec2):
    model, x = wav2vec2(), torch.randn(2, 200)
    expected = model(x).last_hidden_state
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rt.convert(model)
    convs = [each for each in model.modules() if isinstance(each, nn.Conv1d)]
    assert [isinstance(each, rt.Conv1d) for each in convs] == [True] * 3
    assert torch.equal(model(x).last_hidden_state, expected)
