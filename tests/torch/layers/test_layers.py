import inspect
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import rfpad
import rfpad.torch as rt
from rfpad import engine

NAMES = [f"{op}{rank}d" for op in ("Conv", "ConvTranspose", "MaxPool", "AvgPool") for rank in "123"]
PADDINGS = ["valid", "same", "same_upper", "same_lower", "same_static", "causal", 1, 2, (0, 2)]
quick = settings(max_examples=250)


def build(module, name, *args, **kwargs):
    torch.manual_seed(0)
    channels = (2, 4) if name.startswith("Conv") else ()
    return getattr(module, name)(*channels, *args, **kwargs)


def noise(name, *batch, size=7):
    return torch.randn(*batch, 2, *[size] * int(name[-2]))


@pytest.fixture
def calls():
    seen = []
    engine.observers.append(seen.append)
    yield seen
    engine.observers.remove(seen.append)


@pytest.mark.parametrize("name", NAMES)
def test_a_layer_has_the_arguments_and_defaults_of_its_stock_twin(name):
    def arguments(kind):
        return [(p.name, p.default) for p in inspect.signature(kind).parameters.values()]

    stock = [
        (key, None if key == "count_include_pad" else default)
        for key, default in arguments(getattr(nn, name))
    ]
    assert arguments(getattr(rt, name)) == [*stock, ("behavior", None)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("batch", [(), (3,), (0,)])
def test_a_layer_starts_and_computes_as_its_stock_twin(name, batch):
    more = {"count_include_pad": True} if name.startswith("Avg") else {}
    stock = build(nn, name, 3, 2, 1, **more)
    ours = build(rt, name, 3, 2, 1, behavior=5, **more)
    x = noise(name, *batch)
    assert isinstance(ours, type(stock))
    assert torch.equal(ours(x), stock(x))
    assert (ours.kernel_size, ours.stride) == (stock.kernel_size, stock.stride)
    assert repr(ours) == repr(stock)[:-1] + ", behavior='rfpad:5')"


@st.composite
def layers_and_inputs(draw):
    name = draw(st.sampled_from(NAMES))
    rank = int(name[-2])

    def each(values):
        return draw(st.tuples(*[values] * rank))

    padding = draw(st.sampled_from([0, 1, "same", None, None]))
    options = {"stride": each(st.integers(1, 3))}
    options["padding"] = list(each(st.sampled_from(PADDINGS))) if padding is None else padding
    if not name.startswith("Avg"):
        options["dilation"] = each(st.integers(1, 2))
    else:
        options["count_include_pad"] = draw(st.sampled_from([None, True, False]))
    if "Pool" in name:
        options["ceil_mode"] = draw(st.booleans())
    elif "Transpose" not in name:
        options["padding_mode"] = draw(st.sampled_from(rfpad.core.layer.PADDING_MODES))
    elif padding in (0, 1):
        options["output_padding"] = draw(st.integers(0, 2))
    options["behavior"] = draw(st.integers(1, 5))
    return name, each(st.integers(1, 4)), options, each(st.integers(1, 7))


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except ValueError as error:
        return str(error)


@quick
@given(layers_and_inputs(), st.booleans())
def test_a_layer_gives_what_its_op_gives_on_numpy(case, ragged):
    name, kernel, options, sizes = case
    layer = build(rt, name, kernel, **options).double().requires_grad_(False)
    x = torch.randn(2, 2, *sizes, dtype=torch.float64)
    lengths = [sizes[0], (sizes[0] + 1) // 2] if ragged else None
    op = {"Conv": "conv", "ConvTranspose": "conv_transpose", "MaxPool": "max_pool"}
    second = (kernel,) if "Pool" in name else (layer.weight.numpy(), layer.bias.numpy())
    function = getattr(rfpad, op.get(name[:-2], "avg_pool"))
    expected = outcome(function, x.numpy(), *second, lengths=lengths, **options)
    got = outcome(layer, x, lengths=lengths)
    if isinstance(expected, str):
        assert got == expected
    elif ragged:
        torch.testing.assert_close(got[0], torch.tensor(expected[0]))
        assert got[1].tolist() == expected[1].tolist()
    else:
        torch.testing.assert_close(got, torch.tensor(expected))


def test_a_layer_keeps_the_behavior_it_was_built_under():
    with rfpad.behavior(2):
        pool = rt.MaxPool1d(2, padding=1)
    with rfpad.behavior(5):
        assert pool(torch.tensor([[[-1.0, -2.0]]])).tolist() == [[[0, 0]]]
    assert str(pool.behavior) == "rfpad:2"


def test_changed_attributes_take_effect():
    pool = rt.MaxPool1d(2, behavior=5)
    x = torch.tensor([[[-1.0, -2.0, -3.0]]])
    pool.stride = 1
    assert pool(x).tolist() == [[[-1, -2]]]
    pool.padding = "causal"
    assert pool(x).tolist() == [[[-1, -1, -2]]]
    pool.behavior = 2
    assert pool(x).tolist() == [[[0, -1, -2]]]


def test_a_wrong_attribute_is_refused_and_leaves_the_layer_whole():
    conv = rt.Conv1d(1, 1, 3, padding=1, behavior=5)
    with pytest.raises(ValueError, match='Did you mean "causal"'):
        conv.padding = "casual"
    assert conv.padding == (1,)
    assert conv(torch.ones(1, 1, 4)).shape == (1, 1, 4)


def test_a_new_weight_brings_its_own_kernel_size():
    conv = rt.Conv1d(1, 1, 1, padding="causal", bias=False, behavior=5)
    conv.weight = nn.Parameter(torch.ones(1, 1, 3))
    assert conv(torch.ones(1, 1, 4)).tolist() == [[[1, 2, 3, 3]]]


def test_an_input_shorter_than_the_window_gives_an_empty_output():
    assert rt.Conv1d(2, 4, 5, behavior=5)(torch.ones(3, 2, 4)).shape == (3, 4, 0)
    assert rt.MaxPool1d(5, behavior=5)(torch.ones(2, 4)).shape == (2, 0)


def test_lengths_need_a_batch():
    with pytest.raises(ValueError, match="has 2 axes, but Conv1d takes 3"):
        rt.Conv1d(2, 4, 1, behavior=5)(torch.ones(2, 4), [4, 3])


@pytest.mark.parametrize("name", NAMES[6:9])
@pytest.mark.parametrize("grad", [False, True])
def test_nan_wins_a_max_wherever_it_lies(name, grad):
    x = torch.eye(3).reshape(3, 1, 3, *[1] * (int(name[-2]) - 1))
    x = x.masked_fill(x == 1, torch.nan).requires_grad_(grad)
    assert build(rt, name, tuple(x.shape[2:]), behavior=5)(x).isnan().all()


def test_dtypes_that_the_native_pools_refuse_work():
    assert rt.MaxPool1d(2, behavior=5)(torch.tensor([[[1, 3]]])).tolist() == [[[3]]]
    x = torch.full((1, 1, 2, 2, 2), 60000, dtype=torch.float16)
    for pool in (rt.AvgPool3d(2, behavior=5), rt.AvgPool2d(2, behavior=5)):
        assert pool(x if isinstance(pool, nn.AvgPool3d) else x[0]).unique().tolist() == [60000]


def test_indices_and_a_divisor_work_as_in_torch():
    x = torch.randn(2, 2, 7, 7)
    got = rt.MaxPool2d(3, 2, 1, return_indices=True, behavior=5)(x)
    torch.testing.assert_close(got, nn.MaxPool2d(3, 2, 1, return_indices=True)(x), rtol=0, atol=0)
    got = rt.AvgPool2d(3, 2, 1, divisor_override=2, behavior=5)(x)
    assert torch.equal(got, nn.AvgPool2d(3, 2, 1, divisor_override=2)(x))


def test_indices_and_a_divisor_are_refused_where_torch_has_no_kernel():
    x = torch.randn(1, 1, 4, 4)
    with pytest.raises(ValueError, match="return_indices needs the padding of torch"):
        rt.MaxPool2d(3, 2, 1, return_indices=True, behavior=2)(x)
    with pytest.raises(ValueError, match="divisor_override does not work with lengths"):
        rt.AvgPool2d(2, divisor_override=1, behavior=5)(x, [3])


@pytest.mark.parametrize("size", [[11, 12], (3, 4, 12, 11), torch.Size([3, 4, 12, 12])])
def test_output_size_works_as_in_torch(size):
    stock = build(nn, "ConvTranspose2d", 3, 2, 1)
    ours = build(rt, "ConvTranspose2d", 3, 2, 1, behavior=5)
    for batch in (2, 4):
        x = torch.randn(batch, 2, 6, 6)
        assert torch.equal(ours(x, output_size=size), stock(x, size))
        assert torch.equal(ours(x, size), stock(x, size))


def test_output_size_is_reached_where_the_padding_crops_more_than_there_is():
    layer = rt.ConvTranspose1d(1, 1, 1, stride=4, padding=1, behavior=5)
    assert layer(torch.ones(1, 1, 1), output_size=[2]).shape == (1, 1, 2)


def test_an_output_size_out_of_reach_is_refused():
    up = rt.ConvTranspose1d(1, 1, 3, 2, "same", behavior=5)
    assert up(torch.ones(1, 1, 4), output_size=[8]).shape == (1, 1, 8)
    with pytest.raises(ValueError, match=r"asks for 9 cells\. This input gives 8 to 8"):
        up(torch.ones(1, 1, 4), output_size=[9])


def test_a_list_that_could_be_both_is_lengths_except_on_a_converted_layer():
    x = torch.ones(1, 1, 4)
    assert rt.ConvTranspose1d(1, 1, 1, behavior=5)(x, [4])[1].tolist() == [4]
    assert rt.convert(nn.ConvTranspose1d(1, 1, 1))(x, [4]).shape == (1, 1, 4)


def test_lengths_given_by_name_are_never_an_output_size():
    layer, x = rt.convert(nn.ConvTranspose2d(1, 1, 3, padding=1)), torch.ones(2, 1, 6, 6)
    y, out_lengths = layer(x, lengths=[6, 6])
    assert (y.shape, out_lengths.tolist()) == (x.shape, [6, 6])
    with pytest.raises(ValueError, match="lengths"):
        rt.ConvTranspose1d(1, 1, 1, stride=2, behavior=5)(torch.ones(1, 1, 4), lengths=[8])


def test_the_second_argument_is_whichever_of_lengths_and_output_size_is_not_named():
    layer, x = rt.ConvTranspose1d(1, 1, 1, stride=2, behavior=5), torch.ones(1, 1, 4)
    for y, out_lengths in (layer(x, [8], lengths=[3]), layer(x, [3], output_size=[8])):
        assert (y.shape[2], out_lengths.tolist()) == (8, [6])
    with pytest.raises(TypeError, match="second argument"):
        layer(x, [3], lengths=[3], output_size=[8])


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_a_padding_may_be_an_array_as_in_torch(name):
    x, padding = noise(name, 1), np.array([1, 0])
    ours, stock = build(rt, name, 3, 1, padding, behavior=5), build(nn, name, 3, 1, padding)
    assert torch.equal(ours(x), stock(x))


def test_global_pools_keep_their_axes_and_stop_at_the_length():
    x = torch.tensor([[[1.0, 3.0, 8.0]]])
    assert rt.GlobalAvgPool(behavior=5)(x).tolist() == [[[4]]]
    assert rt.GlobalMaxPool(behavior=5)(x[..., None], [2])[0].tolist() == [[[[3]]]]
    assert rt.GlobalMaxPool(1, behavior=1)(x).tolist() == [[[3]]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: rt.Conv2d(1, 1, 3, padding=1, behavior=5),
        lambda: rt.MaxPool2d(2, return_indices=True, behavior=5),
        lambda: rt.AvgPool2d(2, divisor_override=1, behavior=5),
    ],
)
def test_observers_see_dense_calls(make, calls):
    layer, x = make(), torch.ones(1, 1, 4, 4)
    layer(x)
    assert [(call.x is x, call.behavior) for call in calls] == [(True, layer.behavior)]


def test_a_layer_built_without_a_version_warns_once_where_it_was_built():
    line = inspect.currentframe().f_lineno + 1
    pool = rt.AvgPool1d(3, padding=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pool(torch.ones(1, 1, 4))
        pool(torch.ones(1, 1, 5))
    assert [(w.category, w.filename, w.lineno) for w in caught] == [
        (rfpad.BehaviorWarning, __file__, line)
    ]


def test_a_layer_that_no_version_changes_objects_only_to_lengths():
    conv = rt.Conv1d(1, 1, 3, padding=1)
    conv(torch.ones(2, 1, 4))
    with pytest.raises(rfpad.ConfigError, match="no behavior version is set"):
        conv(torch.ones(2, 1, 4), [4, 2])
