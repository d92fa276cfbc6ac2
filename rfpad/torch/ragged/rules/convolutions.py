"""torch's convs and transposed convs. On a padded batch, they run on rfpad's engine."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rfpad import engine
from rfpad.core.layer import Layer
from rfpad.torch.ragged.dispatch import strategy
from rfpad.torch.ragged.dispatch.op import Found, Op, decline, follow
from rfpad.torch.ragged.dispatch.registry import family
from rfpad.torch.ragged.rules.common import features
from rfpad.torch.ragged.rules.windows import LIKE_TORCH, PerAxis, described, sliding, spatial_axes
from rfpad.torch.ragged.values.shapes import has_padding
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad_torch import conv_dtype

_HALF = ("float16", "bfloat16")
_ON_HEIGHT = {"conv": (1, 0, 1, None), "conv_transpose": (1, 0, 0, None, 1)}
"""For each argument after the bias, the value that leaves an axis alone. `groups` has none."""


@family({functional.conv1d: 1, functional.conv2d: 2, functional.conv3d: 3}, fresh=True)
def conv(
    op: Op,
    rank: int,
    x: Sequences,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Found | Tensor:
    """Each sequence ends at its own length, and its own padding follows."""
    op.require_constant(weight, bias)
    layer = described(
        op,
        "conv",
        rank,
        kernel=weight.shape[2:],
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
    )
    spatial = _checked_axes(x, rank)
    if rank == 1 and _is_linear(layer) and strategy.rows_are_short(op.batch, x, spatial):
        features(op, x, spatial[0] - 1)
        y: Tensor = follow(
            functional.linear, x.movedim(spatial[0] - 1, -1), weight.flatten(1), bias
        )
        return y.movedim(-1, spatial[0] - 1).clone()
    return _convolved(op, x, layer, spatial, weight, bias)


@family(
    {functional.conv_transpose1d: 1, functional.conv_transpose2d: 2, functional.conv_transpose3d: 3}
)
def conv_transpose(
    op: Op,
    rank: int,
    x: Sequences,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Found:
    """Padding adds nothing to the real cells next to it."""
    op.require_constant(weight, bias)
    layer = described(
        op,
        "conv_transpose",
        rank,
        kernel=weight.shape[2:],
        stride=stride,
        padding=padding,
        output_padding=output_padding,
        groups=groups,
        dilation=dilation,
    )
    return _convolved(op, x, layer, _checked_axes(x, rank), weight, bias)


def _checked_axes(x: Sequences, rank: int) -> range:
    return spatial_axes(x, rank) if x.dtype.is_floating_point else decline()


def _convolved(
    op: Op, x: Sequences, layer: Layer, spatial: range, weight: Tensor, bias: Tensor | None
) -> Found:
    func, is_padded = op.func, has_padding(x.extents[spatial[0] :])

    def lets_padding_in(rows: Tensor) -> bool:
        """torch's half floats on a CPU can. The engine knows where."""
        return is_padded and rows.is_cpu and conv_dtype(rows) in _HALF

    def kernel(rows: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any) -> Any:
        if lets_padding_in(rows):
            return engine.compute(layer, LIKE_TORCH, rows, weight, bias, None)[0]
        return func(rows, weight, bias, *options)

    def run(rows: Tensor, lengths: Tensor | None) -> Any:
        if lengths is None and not lets_padding_in(rows):
            return op.run_on(rows)
        return engine.compute(layer, LIKE_TORCH, rows, weight, bias, lengths)[0]

    @functools.cache
    def convolved_rows() -> Sequence[Tensor]:
        is_plain = not op.kwargs and not op.sizes and spatial[0] == 2
        if is_plain and strategy.may_put_channels_last(x, layer):
            if strategy.joining_is_faster(x, layer):
                return _end_to_end(x.rows(), layer, weight, bias)
            if strategy.channels_last_is_faster(x, layer, len(weight)):
                return _with_channels_last(x.rows(), layer, *op.args[1:])
        return [*map(op.row_runner(), range(op.count))]

    def alone(row: int) -> Tensor:
        return convolved_rows()[row]

    return sliding(op, x, layer, LIKE_TORCH, spatial, weight, run, alone, kernel=kernel)


def _as_image(tensor: Tensor) -> Tensor:
    """With the channels last in memory, oneDNN need not reorder the cells for each conv.

    torch keeps that layout only for images, so a signal becomes an image of height 1.
    """
    image = tensor.unsqueeze(2) if tensor.dim() == 3 else tensor
    return image.contiguous(memory_format=torch.channels_last)


def _with_channels_last(
    rows: Sequence[Tensor], layer: Layer, weight: Tensor, bias: Tensor | None = None, *options: Any
) -> list[Tensor]:
    func: Any = functional.conv2d if layer.op == "conv" else functional.conv_transpose2d
    if layer.rank == 1:
        options = tuple(
            given if own is None or isinstance(given, str) else (own, *np.ravel(given).tolist())
            for given, own in zip(options, _ON_HEIGHT[layer.op], strict=False)
        )
    kernel = _as_image(weight)
    images = [func(_as_image(row), kernel, bias, *options) for row in rows]
    return [image.squeeze(2) for image in images] if layer.rank == 1 else images


def _end_to_end(
    rows: Sequence[Tensor], layer: Layer, weight: Tensor, bias: Tensor | None
) -> list[Tensor]:
    """The convs of short signals in one call. Neighbours share the zeros between them."""
    window, gap = layer.windows[0], int(layer.padding[0][0])
    zeros = rows[0].new_zeros(gap, weight.shape[1])
    cells = torch.cat([*(part for row in rows for part in (zeros, row.squeeze(0).T)), zeros])
    image = cells[None, None].permute(0, 3, 1, 2)
    y = functional.conv2d(image, _as_image(weight), bias, dilation=(1, window.dilation))
    shared = window.span - 1 - gap  # the windows that reach two signals
    sizes = [size for row in rows for size in (row.shape[2] + gap - shared, shared)]
    return [piece.T[None] for piece in y.squeeze((0, 2)).T.split(sizes[:-1])[::2]]


def _is_linear(layer: Layer) -> bool:
    """Whether a conv over one axis treats each cell on its own."""
    return layer.kernel == layer.stride == (1,) and layer.padding == ((0, 0),) and layer.groups == 1
