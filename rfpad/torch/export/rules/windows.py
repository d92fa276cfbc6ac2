"""Convolutions and pools. Each input ends at its own length, and its own padding follows."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.core.axes import SlidingAxis, sliding_axis
from rfpad.core.layer import Window
from rfpad.torch import masked
from rfpad.torch.export.graph import Builder, Node, Shape, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules.registry import name_of, rewrite, rule
from rfpad.torch.export.rules.shapes import reshape
from rfpad.torch.export.sizes.formulas import at_least, varies

Sizes = Sequence[int]


def _per_axis(sizes: Sizes | int, rank: int) -> list[int]:
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    if any(map(varies, sizes)):
        raise CannotFollowError("it uses a window whose size depends on the length")
    return sizes * rank if len(sizes) == 1 else sizes


def _layout(
    rank: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Any, ceil: bool = False
) -> list[SlidingAxis]:
    columns = (_per_axis(option, rank) for option in (kernel, stride or kernel, dilation, padding))
    return [
        sliding_axis(Window(k, s, d), (p, p), ceil_mode=ceil)
        for k, s, d, p in zip(*columns, strict=True)
    ]


def _slid(b: Builder, x: Value, axes: Sequence[SlidingAxis]) -> Shape:
    """The number of windows on each of the last axes."""
    counts = []
    for axis, size in zip(axes, x.shape[-len(axes) :], strict=True):
        b.domain.require(at_least(size, max(1, -axis.slack)))
        counts.append((size + axis.slack) // axis.window.stride + 1)
    return tuple(counts)


def _read_past_end(x: Value, axes: Sequence[SlidingAxis]) -> list[int]:
    return [i for i, axis in enumerate(axes, x.rank - len(axes)) if axis.reads_past_end]


@rule("convolution")
def _convolution(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Value:
    tensors, rank = (b.weight(weight), b.weight(bias)), x.rank - 2
    axes = _layout(rank, weight.shape[2:], stride, padding, dilation)
    if transposed:
        b.domain.same(x.shape[1], weight.shape[0])
        sizes = [
            (size - 1) * axis.window.stride + axis.window.span - 2 * axis.front(1) + extra
            for size, axis, extra in zip(
                x.shape[2:], axes, _per_axis(output_padding, rank), strict=True
            )
        ]
        for size in (*x.shape[2:], *sizes):
            b.domain.require(at_least(size, 1))
        shape, x = (x.shape[0], weight.shape[1] * groups, *sizes), b.filled(x)
        function = getattr(functional, f"conv_transpose{rank}d")
        options = stride, padding, output_padding, groups, dilation
    else:
        b.domain.same(x.shape[1], weight.shape[1] * groups)
        shape = (x.shape[0], weight.shape[0], *_slid(b, x, axes))
        x = b.filled(x, 0, _read_past_end(x, axes))
        function, options = getattr(functional, f"conv{rank}d"), (stride, padding, dilation, groups)  # type: ignore[assignment]
    return b.on_batch(x, shape, lambda batch: b.call(function, batch, *tensors, *options))


def on_planes(b: Builder, x: Value, sizes: Shape, compute: Any) -> Value:
    """Run a kernel on the last axes, whether or not the model gave it a batch axis."""
    shape = (*x.shape[: -len(sizes)], *sizes)
    if x.rank == len(sizes) + 2:
        return b.on_batch(x, shape, compute)
    return Value(shape, b.dtype, rows=compute(x.rows))


def _rank(b: Builder) -> int:
    return int(name_of(b.op).removesuffix("_with_indices")[-2])


def _pool(
    b: Builder, name: str, batch: Node, axes: list[SlidingAxis], fill: Any, **options: Any
) -> Node:
    """A native pool. Cells are added in place of `ceil_mode`, which ties a graph to a remainder."""
    if any(axis.overhang for axis in axes):
        cells = [cells for axis in reversed(axes) for cells in (0, axis.overhang)]
        batch = b.call(functional.pad, batch, cells, value=fill)
    if len(axes) == 1:  # The 1-D kernel makes a compiler fix the length.
        flat = SlidingAxis(Window(1, 1, 1), 0, 0)
        return _pool(
            b, name, batch.unsqueeze(2), [flat, axes[0]._replace(overhang=0)], fill, **options
        ).squeeze(2)
    kernel, stride, dilation = map(list, zip(*(axis.window for axis in axes), strict=True))
    options |= {"dilation": dilation} if name == "max" else {}
    function = getattr(functional, f"{name}_pool{len(axes)}d")
    return b.call(function, batch, kernel, stride, [axis.before for axis in axes], **options)


@rule(
    """max_pool1d max_pool2d max_pool3d
    max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices"""
)
def _max_pool(
    b: Builder, x: Value, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool
) -> Any:
    axes = _layout(_rank(b), kernel, stride, padding, dilation, ceil)
    lowest = masked.extreme(torch.empty(0, dtype=x.dtype), lowest=True)
    sizes, source = _slid(b, x, axes), b.filled(x, lowest, _read_past_end(x, axes))
    y = on_planes(b, source, sizes, lambda batch: _pool(b, "max", batch, axes, lowest))
    y = y if source is x else b.filled(y)
    if isinstance(b.example, Tensor):
        return y
    return y, b.unavailable(y.shape, torch.int64, "it uses the indices of a max pool")


@rule("avg_pool1d avg_pool2d avg_pool3d")
def _avg_pool(
    b: Builder,
    x: Value,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Value:
    axes = _layout(_rank(b), kernel, stride, padding, 1, ceil)
    sizes, source = _slid(b, x, axes), b.filled(x, 0, _read_past_end(x, axes))
    # Whole numbers are summed, and divided only once, since each division rounds.
    is_whole = not x.dtype.is_floating_point
    options = {"divisor_override": 1} if is_whole else {}
    y = on_planes(b, source, sizes, lambda batch: _pool(b, "avg", batch, axes, 0, **options))
    counts: list[Node] = [divisor] if divisor else _cells_in_windows(b, x, y, axes, counts_padding)
    count, whole = functools.reduce(operator.mul, counts), math.prod(a.window.kernel for a in axes)
    if is_whole:
        return Value(y.shape, y.dtype, rows=y.rows.div(count, rounding_mode="trunc"))
    if isinstance(count, int) and count == whole:
        return y
    return Value(
        y.shape, y.dtype, rows=(b.call(masked.widened, y.rows) * whole / count).to(y.dtype)
    )


def _cells_in_windows(
    b: Builder, x: Value, y: Value, axes: Sequence[SlidingAxis], counts_padding: bool
) -> list[Node]:
    """For each axis, how many cells the windows of a mean count."""
    counts: list[Node] = []
    for index, axis in enumerate(axes, x.rank - len(axes)):
        cells, width = axis.front(1), axis.window.kernel
        if axis.overhang or (cells and not counts_padding):
            margin = cells if counts_padding else 0
            start = b.positions(y.shape[index]) * axis.window.stride - cells
            end = (start + width).clamp(max=b.per_row(x.shape[index] + margin))
            counts.append(b.along((end - start.clamp(min=-margin)).clamp(min=1), index, x.rank))
        else:
            counts.append(width)
    return counts


@rule("im2col")
def _im2col(
    b: Builder, x: Value, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Value:
    axes = _layout(2, kernel, stride, padding, dilation)
    height, width = _slid(b, x, axes)
    front = (*x.shape[:-3], x.shape[-3] * math.prod(axis.window.kernel for axis in axes))

    def unfold(batch: Node) -> Node:
        columns = b.call(functional.unfold, batch, kernel, dilation, padding, stride)
        return columns.unflatten(2, b.capacities((height, width)))

    y = on_planes(b, b.filled(x), (height, width), unfold)
    y.shape = (*front, height, width)
    return reshape(b, y, (*front, height * width))


@rewrite("stft.default")
def _stft(
    x: Tensor,
    size: int,
    hop: Any,
    width: Any,
    window: Any,
    normalized: bool,
    onesided: Any,
    as_complex: Any,
    *rest: Any,
) -> Tensor:
    if x.is_complex() or any(rest):
        raise CannotFollowError("rfpad has no rule for stft with these arguments")
    window = x.new_ones(width or size) if window is None else window
    spare = size - len(window)
    frames = x.unfold(-1, size, hop or size // 4) * functional.pad(
        window, (spare // 2, spare - spare // 2)
    )
    transform = torch.fft.fft if onesided is False else torch.fft.rfft
    y: Tensor = transform(frames, norm="ortho" if normalized else None).transpose(-1, -2)
    return y if as_complex else torch.view_as_real(y)
