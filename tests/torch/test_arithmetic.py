"""Both engines resize and pool each input as torch does alone, whatever the sizes are."""

import functools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from rfpad.torch import lengths, with_lengths
from rfpad.torch.ragged.dispatch import strategy
from tests.support.alone import compare_with_alone
from tests.support.engines import ENGINES
from tests.support.exporting import Calling, joined, rows_of


@pytest.fixture(autouse=True)
def _never_loop(monkeypatch):
    monkeypatch.setattr(strategy, "may_skip_padding", lambda batch, x: False)


def resizing(source, rank):
    mode = source.choice(["nearest", ["linear", "bilinear", "trilinear"][rank - 1]])
    mode = source.choice([mode, mode, "bicubic"]) if rank == 2 else mode
    size = {"size": [source.randint(1, 30) for _ in range(rank)]}
    factor = {"scale_factor": [source.choice([0.4, 0.75, 1.5, 2, 2.01, 3]) for _ in range(rank)]}
    corners = None if mode == "nearest" else source.random() < 0.5
    grid = source.choice([size, factor])
    resize = functools.partial(F.interpolate, mode=mode, align_corners=corners, **grid)
    # torch's gradient of "nearest" does not always follow the cells that it has picked.
    return (lambda x: resize(x.detach())) if mode == "nearest" else resize


def adaptive_pool(source, rank):
    pool = getattr(F, f"adaptive_{source.choice(['avg', 'max'])}_pool{rank}d")
    return functools.partial(pool, output_size=[source.randint(1, 12) for _ in range(rank)])


def mean_pool(source, rank):
    kernel = [source.randint(1, 4) for _ in range(rank)]
    return functools.partial(
        getattr(F, f"avg_pool{rank}d"),
        kernel_size=kernel,
        stride=[source.randint(1, 3) for _ in range(rank)],
        padding=[source.randint(0, width // 2) for width in kernel],
        ceil_mode=source.random() < 0.5,
        count_include_pad=source.random() < 0.5,
    )


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("make", [resizing, adaptive_pool, mean_pool])
def test_random_sizes_give_the_values_and_gradients_of_each_input_alone(make, engine):
    for seed in range(12):
        source, rank = random.Random(seed), seed % 3 + 1
        model = Calling(make(source, rank))
        sizes = [[source.randint(4, 13 - 2 * rank) for _ in range(rank)] for _ in range(3)]
        rows, axes = rows_of(sizes, channels=2), list(range(2, 2 + rank))
        assert not compare_with_alone(model, rows, axes, [model.gain], 2, engine=ENGINES[engine])


@pytest.mark.skipif("inter-area" not in F.interpolate.__doc__, reason="this torch lacks the mode")
def test_a_mode_whose_axes_affect_each_other_gives_each_input_its_result_alone():
    model = Calling(lambda x: F.interpolate(x.detach(), (4, 41), mode="inter-area"))
    compare_with_alone(model, rows_of([[3, 20], [3, 90]]), [2, 3], [], 2, engine=ENGINES["lengths"])


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize(
    ("mode", "rank"), [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]
)
def test_a_long_float32_axis_is_resized_at_the_positions_that_torch_rounds_to(mode, rank, corners):
    """Near cell 9000, one step of float32 is a thousandth of a cell."""
    model = nn.Upsample([*[3] * (rank - 1), 6101], mode=mode, align_corners=corners)
    rows = [row.float() for row in rows_of([[*[2] * (rank - 1), n] for n in (9000, 4099)], 1)]
    x, n = joined(rows)
    with lengths(model, n, fallback=False):
        y = model(x)
    torch.testing.assert_close(y, torch.cat([*map(model, rows)]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("width", [20, 40])
def test_nearest_picks_the_cells_of_the_kernel_that_torch_takes_for_the_whole_image(width):
    """Only the kernel for small images takes a size that has doubled for a factor of 2."""
    model = nn.Upsample(scale_factor=2.01)
    rows = rows_of([[30, width], [29, width - 1]], channels=1)
    x, n = joined(rows)
    with lengths(model, n, fallback=False):
        y = model(x)
    for found, row in zip(y, rows, strict=True):
        alone = model(row)[0]
        assert torch.equal(found[tuple(map(slice, alone.shape))], alone)


@pytest.mark.parametrize("test", [torch.any, torch.all])
def test_a_test_over_no_axes_keeps_each_cell(test):
    compare_with_alone(lambda x: test(x > 0, dim=()), rows_of([5, 3, 4]), [2])


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize("switch", ["size_average", "reduce"])
def test_an_old_switch_of_a_loss_may_be_a_number(switch):
    compare_with_alone(lambda x: F.mse_loss(x, x.sin(), **{switch: 0}), rows_of([5, 3, 4]), [2])


def test_a_tensor_with_no_cells_is_unflattened_by_the_size_of_its_axis():
    compare_with_alone(lambda x: x[..., :0].unflatten(1, (2, -1)), rows_of([5, 3, 4]), [2])


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
@pytest.mark.parametrize("divisor", [None, 5])
def test_a_graph_divides_the_sum_of_a_window_as_torch_does(dtype, divisor):
    pool = functools.partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True)
    model = Calling(
        lambda x: pool((9 * x).to(dtype), count_include_pad=False, divisor_override=divisor)
    )
    rows = rows_of([[6, 9], [8, 4], [5, 5]])
    compare_with_alone(model, rows, [2, 3], [], 2, engine=ENGINES["with_lengths"])


@pytest.mark.parametrize("n", [[5, 9, 3], [1, 1]])
def test_a_graph_trains_a_batch_norm_on_the_real_cells(n):
    norm, stock = nn.BatchNorm1d(4, eps=0.5).double(), nn.BatchNorm1d(4, eps=0.5).double()
    rows = [(3 * row + 2).requires_grad_() for row in rows_of(n)]
    y, _ = with_lengths(norm, rows_of([7])[0], axes=2)(*joined(rows, spare=2))
    found = torch.cat([y[row : row + 1, :, :length] for row, length in enumerate(n)], 2)
    expected = stock(torch.cat(rows, 2))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(norm.state_dict(), stock.state_dict())
    torch.testing.assert_close(
        torch.autograd.grad(found.sin().sum(), [*rows, *norm.parameters()]),
        torch.autograd.grad(expected.sin().sum(), [*rows, *stock.parameters()]),
    )
