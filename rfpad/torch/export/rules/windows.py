"""Convolutions and pools. Each input ends at its own length, and its own padding follows."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.core.axes import SlidingAxis
from rfpad.torch.arithmetic import pools, reductions
from rfpad.torch.export.graph import Builder, Node, Shape, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules.registry import aten, family, rewrite, rule
from rfpad.torch.export.rules.shapes import reshape
from rfpad.torch.export.sizes.formulas import at_least, varies

Sizes = Sequence[int]
_CONVS = functional.conv1d, functional.conv2d, functional.conv3d
_TRANSPOSED_CONVS = (
    functional.conv_transpose1d,
    functional.conv_transpose2d,
    functional.conv_transpose3d,
)


def _per_axis(sizes: Sizes | int, rank: int) -> list[int]:
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    if any(map(varies, sizes)):
        raise CannotFollowError("it uses a window whose size depends on the length")
    return sizes * rank if len(sizes) == 1 else sizes


def _geometry(
    rank: int, kernel: Sizes, stride: Sizes, dilation: Sizes | int, padding: Sizes
) -> pools.Geometry:
    return [_per_axis(option, rank) for option in (kernel, stride or kernel, dilation, padding)]


def _slid(b: Builder, x: Value, axes: Sequence[SlidingAxis]) -> Shape:
    """The number of windows on each of the last axes."""
    counts = []
    for axis, size in zip(axes, x.shape[-len(axes) :], strict=True):
        b.domain.require(at_least(size, max(1, -axis.slack)))
        counts.append((size + axis.slack) // axis.window.stride + 1)
    return tuple(counts)


def _read_past_end(x: Value, axes: Sequence[SlidingAxis]) -> list[int]:
    return [i for i, axis in enumerate(axes, x.rank - len(axes)) if axis.reads_past_end]


@rule(aten.convolution)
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
    """Put zeros in the padding that a real window can reach, and use torch's kernel."""
    tensors, rank = (b.weight(weight), b.weight(bias)), x.rank - 2
    axes = pools.sliding_axes(_geometry(rank, weight.shape[2:], stride, dilation, padding))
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
        function = _TRANSPOSED_CONVS[rank - 1]
        options = stride, padding, output_padding, groups, dilation
    else:
        b.domain.same(x.shape[1], weight.shape[1] * groups)
        shape = (x.shape[0], weight.shape[0], *_slid(b, x, axes))
        x = b.filled(x, 0, _read_past_end(x, axes))
        function, options = _CONVS[rank - 1], (stride, padding, dilation, groups)  # type: ignore[assignment]
    return b.on_batch(x, shape, lambda batch: b.call(function, batch, *tensors, *options))


def _on_planes(
    b: Builder, x: Value, shape: Shape, rank: int, compute: Callable[[Node], Node]
) -> Value:
    """Run a kernel on `[batch, planes, *spatial]`, where all of a row's other axes are planes."""
    if x.shape[: -rank - 1] == (1,):
        return Value(shape, b.dtype, folded=compute(x.folded))
    y = compute(x.rows.flatten(1, -rank - 1))
    return Value(shape, b.dtype, rows=y.unflatten(1, b.capacities(shape[:-rank])))


@family(
    dict.fromkeys([aten.max_pool1d, aten.max_pool1d_with_indices], 1)
    | dict.fromkeys([aten.max_pool2d, aten.max_pool2d_with_indices], 2)
    | dict.fromkeys([aten.max_pool3d, aten.max_pool3d_with_indices], 3)
)
def _max_pool(
    b: Builder,
    rank: int,
    x: Value,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil: bool,
) -> list[Value]:
    """Fill the padding with a value that never wins, if a real window can reach it."""
    geometry = _geometry(rank, kernel, stride, dilation, padding)
    axes = pools.sliding_axes(geometry, ceil)
    shape = (*x.shape[:-rank], *_slid(b, x, axes))
    source = b.filled(x, reductions.lowest(x.dtype), _read_past_end(x, axes))
    y = _on_planes(
        b, source, shape, rank, lambda planes: b.call(pools.max_pool, planes, geometry, ceil)
    )
    y = y if source is x else b.filled(y)
    if isinstance(b.example, Tensor):
        return [y]
    return [y, b.unavailable(y.shape, torch.int64, "it uses the indices of a max pool")]


@family({aten.avg_pool1d: 1, aten.avg_pool2d: 2, aten.avg_pool3d: 3})
def _avg_pool(
    b: Builder,
    rank: int,
    x: Value,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Value:
    """Give the pool the lengths, if a real window can reach past them."""
    geometry = _geometry(rank, kernel, stride, 1, padding)
    axes = pools.sliding_axes(geometry, ceil)
    last = max(x.ragged(_read_past_end(x, axes)), default=-1)
    lengths = [b.per_row(size, rank + 1) for size in x.shape[x.rank - rank : last + 1]]
    options = lengths, geometry, ceil, counts_padding, divisor
    shape = (*x.shape[:-rank], *_slid(b, x, axes))
    return _on_planes(b, x, shape, rank, lambda planes: b.call(pools.mean_pool, planes, *options))


@rule(aten.im2col)
def _im2col(
    b: Builder, x: Value, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Value:
    """Unfold the padded images, and flatten each row's real windows."""
    axes = pools.sliding_axes(_geometry(2, kernel, stride, dilation, padding))
    height, width = _slid(b, x, axes)
    front = (*x.shape[:-3], x.shape[-3] * math.prod(axis.window.kernel for axis in axes))

    def unfold(planes: Node) -> Node:
        columns = b.call(functional.unfold, planes, kernel, dilation, padding, stride)
        return columns.unflatten(2, b.capacities((height, width)))

    y = _on_planes(b, b.filled(x), (*front, height, width), 2, unfold)
    return reshape(b, y, (*front, height * width))


@rewrite(aten.stft.default)
def _stft(
    x: Tensor,
    size: int,
    hop: int | None,
    width: int | None,
    window: Tensor | None,
    normalized: bool,
    onesided: bool | None,
    as_complex: bool | None,
    *rest: object,
) -> Tensor:
    """Unfold the frames, and transform each."""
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
