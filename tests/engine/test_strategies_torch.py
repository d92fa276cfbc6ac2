"""Every strategy works with the rest of torch."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import rfpad
from tests.support.strategies import STRATEGY_NAMES, forced

LENGTHS = [[5, 4], [0, 2], [3, 1]]


@pytest.fixture(params=STRATEGY_NAMES, autouse=True)
def taken(request):
    torch.manual_seed(0)
    with forced(request.param) as calls:
        yield calls


def tensors(dtype=torch.float64):
    shapes = ((3, 2, 5, 4), (2, 2, 3, 2), (2,))
    return tuple(torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes)


def conv(x, weight, bias):
    return rfpad.conv(x, weight, bias, stride=(2, 1), padding=1, lengths=LENGTHS, behavior=5)[0]


def pool(x):
    return rfpad.max_pool(x, 3, stride=2, padding=1, lengths=LENGTHS, behavior=5)[0]


def test_first_and_second_gradients_match_finite_differences(taken):
    for function, inputs in ((conv, tensors()), (pool, tensors()[:1])):
        options = {"fast_mode": True, "check_batched_grad": True}
        assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
        assert torch.autograd.gradgradcheck(function, inputs, **options)
    assert taken


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_outputs_and_gradients_have_the_memory_format_of_the_input(memory_format):
    x, weight, bias = tensors(torch.float32)
    x = x.detach().contiguous(memory_format=memory_format).requires_grad_()
    for y in (conv(x, weight, bias), pool(x)):
        (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
        assert y.is_contiguous(memory_format=memory_format)
        assert gradient.is_contiguous(memory_format=memory_format)


def test_autocast_picks_the_dtype():
    inputs = tensors(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        y = conv(*inputs)
    assert y.dtype == torch.bfloat16
    torch.testing.assert_close(y.float(), conv(*inputs), atol=0.06, rtol=0.02)
    assert {g.dtype for g in torch.autograd.grad(y.sum(), inputs)} == {torch.float32}


def test_an_output_may_be_changed_in_place():
    inputs = tensors()
    found = torch.autograd.grad(conv(*inputs).relu_().sum(), inputs)
    torch.testing.assert_close(found, torch.autograd.grad(conv(*inputs).relu().sum(), inputs))


def test_the_upstream_gradient_is_left_as_it_is():
    y = conv(*tensors())
    y.backward(upstream := torch.ones_like(y))
    assert upstream.eq(1).all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_gives_the_same_gradients(reentrant):
    inputs = tensors()
    checkpoint(conv, *inputs, use_reentrant=reentrant).square().sum().backward()
    expected = torch.autograd.grad(conv(*inputs).square().sum(), inputs)
    torch.testing.assert_close(tuple(each.grad for each in inputs), expected)


def test_function_transforms_give_the_same_results():
    x, weight, bias = tensors()
    (expected,) = torch.autograd.grad(conv(x, weight, bias).square().sum(), weight)
    found = torch.func.grad(lambda w: conv(x, w, bias).square().sum())(weight)
    torch.testing.assert_close(found, expected)
    stacked = torch.vmap(conv, (None, 0, None))(x, torch.stack([weight, -weight]), bias)
    torch.testing.assert_close(stacked[1], conv(x, -weight, bias))
    with forward_ad.dual_level():
        y = conv(x, forward_ad.make_dual(weight, weight), None)
        torch.testing.assert_close(forward_ad.unpack_dual(y).tangent, conv(x, weight, None))


def test_gradients_of_an_earlier_forward_pass_can_be_mapped():
    x, weight, bias = tensors()
    y = conv(x, weight, bias)
    upstreams = torch.randn(2, *y.shape, dtype=y.dtype)

    def gradient(upstream):
        return torch.autograd.grad(y, x, upstream, retain_graph=True)[0]

    torch.testing.assert_close(torch.vmap(gradient)(upstreams)[1], gradient(upstreams[1]))


def test_inference_mode_gives_the_same_result():
    inputs = tensors()
    with torch.inference_mode():
        y = conv(*inputs)
    torch.testing.assert_close(y, conv(*inputs))


def test_a_channels_last_conv_with_one_output_channel_has_a_gradient():
    x = torch.ones(2, 3, 1, 2, dtype=torch.float64)
    weight = torch.ones(2, 1, 2, 1, dtype=torch.float64, requires_grad=True)
    rfpad.conv(x, weight, lengths=[3, 2], channels_last=True, behavior=5)[0].sum().backward()
    assert weight.grad.flatten().tolist() == [3, 3, 3, 3]
