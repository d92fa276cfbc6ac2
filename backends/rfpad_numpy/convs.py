"""Convs, summed in float64."""

import math

import numpy as np

from rfpad_numpy.arrays import Array, Counts, Pads, pad
from rfpad_numpy.windows import windows


def conv(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Counts,
    dilation: Counts,
    groups: int,
    pads: Pads,
) -> Array:
    batch, kernel = len(x), weight.shape[2:]
    cells = windows(pad(x.astype(np.float64), pads, 0), kernel, stride, dilation)
    cells = cells.reshape(batch, groups, weight.shape[1], *cells.shape[2:])
    grouped = weight.astype(np.float64).reshape(groups, -1, *weight.shape[1:])
    outputs, offsets = "xyz"[: len(kernel)], "uvw"[: len(kernel)]
    with np.errstate(invalid="ignore", over="ignore"):
        y: Array = np.einsum(f"bgi{outputs}{offsets},goi{offsets}->bgo{outputs}", cells, grouped)
        y = y.reshape(batch, len(weight), *y.shape[3:])
        if bias is not None:
            y = y + bias.astype(np.float64).reshape(-1, *[1] * len(kernel))
        return y.astype(x.dtype)


def conv_transpose(x: Array, weight: Array, stride: Counts, dilation: Counts, groups: int) -> Array:
    """Each input cell adds itself, times the kernel, to the outputs from `cell * stride` on."""
    batch, sizes, kernel = len(x), x.shape[2:], weight.shape[2:]
    cells = x.astype(np.float64).reshape(batch, groups, len(weight) // groups, *sizes)
    grouped = weight.astype(np.float64).reshape(groups, -1, *weight.shape[1:])
    reach = [(size - 1) * s + 1 for size, s in zip(sizes, stride, strict=True)]
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    full = [r + span - 1 for r, span in zip(reach, spans, strict=True)]
    y = np.zeros((batch, groups, weight.shape[1], *full))
    with np.errstate(invalid="ignore", over="ignore"):
        # Loop over whichever are fewer, the kernel's cells or the input's.
        if math.prod(kernel) <= math.prod(sizes):
            for offset in np.ndindex(*kernel):
                added = np.einsum("bgi...,gio->bgo...", cells, grouped[(..., *offset)])
                y[_hit(offset, dilation, reach, stride)] += added
        else:
            for cell in np.ndindex(*sizes):
                added = np.einsum("bgi,gio...->bgo...", cells[(..., *cell)], grouped)
                y[_hit(cell, stride, spans, dilation)] += added
        return y.reshape(batch, groups * weight.shape[1], *full).astype(x.dtype)


def _hit(index: Counts, spacing: Counts, extent: Counts, step: Counts) -> tuple[slice, ...]:
    axes = zip(index, spacing, extent, step, strict=True)
    hit = [slice(i * apart, i * apart + cells, by) for i, apart, cells, by in axes]
    return (slice(None),) * 3 + tuple(hit)
