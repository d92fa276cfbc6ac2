import copy

import pytest
import torch
from torch import nn

from rfpad.torch import convert, lengths
from tests.support.batches import Function, assert_same_as_alone, padded, real_cells, sequences

N = [5, 9, 3]
SIZES = [[5, 2], [3, 6], [4, 4]]


def randomized(norm):
    torch.manual_seed(0)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm.double()


def cells(x, n):
    """All real cells, as `[1, channels, cells]`."""
    return torch.cat([each.flatten(2) for each in sequences(x, n)], 2)


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False, "eps": 0.5}])
@pytest.mark.parametrize(
    ("kind", "shape", "n"), [(nn.BatchNorm1d, (3, 4, 10), N), (nn.BatchNorm2d, (3, 4, 6, 6), SIZES)]
)
def test_batch_norm_in_training_is_torchs_on_the_real_cells(kind, shape, n, options):
    norm, stock = randomized(kind(4, **options)), randomized(nn.BatchNorm1d(4, **options))
    for step in (1, 2):
        x = (padded(shape, n, fill=torch.nan) * step + 3).requires_grad_()
        with lengths(norm, n):
            y = cells(norm(x), n)
        expected = stock(cells(x, n))
        torch.testing.assert_close(y, expected)
        torch.testing.assert_close(
            torch.autograd.grad(y.sin().sum(), [x, *norm.parameters()]),
            torch.autograd.grad(expected.sin().sum(), [x, *stock.parameters()]),
        )
        torch.testing.assert_close(norm.state_dict(), stock.state_dict())


def test_batch_norm_of_frames_as_rows_counts_real_frames_only():
    model = Function(lambda x, norm: norm(x.mT.flatten(0, 1)), norm=nn.BatchNorm1d(4)).double()
    x = padded((3, 4, 9), N)
    with lengths(model, N):
        model(x)
    torch.testing.assert_close(model.norm.running_var, 0.9 + 0.1 * cells(x, N).var(2)[0])


def test_a_batch_norm_may_run_twice_before_the_backward_pass():
    norm = nn.BatchNorm1d(4).double()
    model = Function(lambda x, norm: norm(norm(x.mean(2))[..., None] + x), norm=norm)
    with lengths(model, N):
        model(padded((3, 4, 9), N)).sum().backward()
    assert norm.weight.grad.isfinite().all()


def test_a_lazy_batch_norm_may_first_run_inside_lengths():
    norm, x = nn.LazyBatchNorm1d(dtype=torch.float64), padded((3, 4, 9), N)
    with lengths(norm, N):
        norm(x)
    torch.testing.assert_close(norm.running_mean, 0.1 * cells(x, N).mean(2)[0])


def test_the_kernel_of_sync_batch_norm_is_refused():
    model = Function(lambda x: torch.batch_norm_stats(x, 1e-5))
    with lengths(model, N), pytest.raises(ValueError, match="In place of SyncBatchNorm"):
        model(padded((3, 4, 9), N))


def test_batch_norm_refuses_to_train_on_one_real_cell():
    norm = nn.BatchNorm1d(4)
    with lengths(norm, [1, 0]), pytest.raises(ValueError, match="2 real cells or more"):
        norm(torch.zeros(2, 4, 9))


def test_instance_norm_keeps_the_mean_of_each_sequences_statistics():
    norm, x = nn.InstanceNorm1d(4, track_running_stats=True).double(), padded((3, 4, 9), N)
    alone = [copy.deepcopy(norm) for _ in N]
    for each, sequence in zip(alone, sequences(x, N), strict=True):
        each(sequence)
    with lengths(norm, N):
        norm(x)
    torch.testing.assert_close(norm.running_mean, sum(each.running_mean for each in alone) / 3)
    torch.testing.assert_close(norm.running_var, sum(each.running_var for each in alone) / 3)


NORMS = {
    "group": lambda: nn.GroupNorm(2, 4),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
    "mean": lambda: nn.AdaptiveAvgPool2d(1),
    "adaptive mean": lambda: nn.AdaptiveAvgPool2d((3, 2)),
    "adaptive max": lambda: nn.AdaptiveMaxPool2d(2),
}


@pytest.mark.parametrize("name", NORMS)
def test_values_and_gradients_are_those_alone(name):
    layer = randomized(NORMS[name]())
    x = padded((3, 4, 6, 6), SIZES, fill=torch.inf).requires_grad_()
    y = assert_same_as_alone(layer, x, SIZES)
    alone = [layer(each) for each in sequences(x, SIZES)]
    batched = [real_cells(y, row, each) for row, each in enumerate(alone)]
    gradients = [
        torch.autograd.grad(sum(each.sin().sum() for each in ys), [x, *layer.parameters()])
        for ys in (batched, alone)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("name", NORMS)
def test_an_empty_sequence_gets_finite_values_and_spoils_no_other(name):
    layer, n = randomized(NORMS[name]()), [[0, 0], [4, 5]]
    x = padded((2, 4, 6, 6), n)
    with lengths(layer, n):
        y = layer(x)
    alone = layer(sequences(x, n)[1])
    assert y.isfinite().all()
    torch.testing.assert_close(real_cells(y, 1, alone), alone)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("make", [*NORMS.values(), lambda: nn.BatchNorm2d(4)])
def test_half_floats_keep_their_type_and_do_not_overflow(make, dtype):
    layer, n = randomized(make()), [[40, 25], [30, 40]]
    x = (padded((2, 4, 40, 40), n) * 300 + 500).to(dtype)
    with lengths(layer, n):
        exact = layer.to(dtype).double()(x.double())
        y = layer.to(dtype)(x)
    assert y.dtype == dtype
    torch.testing.assert_close(y, exact.to(dtype), atol=1e-4, rtol=2 * torch.finfo(dtype).eps)


def test_autocast_gives_the_types_and_values_that_it_gives_alone():
    torch.manual_seed(0)
    layers = nn.Conv1d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.BatchNorm1d(4).eval()
    for model in nn.Sequential(*layers), convert(nn.Sequential(*layers), behavior=5):
        with torch.autocast("cpu", torch.bfloat16):
            x = padded((3, 4, 9), N, dtype=torch.float32)
            assert_same_as_alone(model, x, N, atol=2**-6, rtol=2**-7)
