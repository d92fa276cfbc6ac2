"""Ops whose windows follow from the size: adaptive pools, interpolation and patches."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch import masked
from rfpad.torch.ragged.dispatch.op import REQUIRED, Op, constant, decline, number
from rfpad.torch.ragged.dispatch.registry import rule
from rfpad.torch.ragged.rules.common import (
    constants,
    extent_from,
    features,
    note_layer,
    remapped,
)
from rfpad.torch.ragged.values.shapes import (
    Extent,
    has_padding,
    lengths_along,
    replaced,
    same_lengths,
    size_of,
)
from rfpad.torch.ragged.values.sizes import derive
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad_torch import autocasts, internals
from rfpad_torch.arrays import upload

_MOST_CELLS = 1 << 24
"""The most cells that the signals which find one sequence's taps may have."""


def _per_axis(value: Any, count: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    return [number(each) for each in values] if len(values) == count else decline()


def _on_all_rows(op: Op, x: Sequences, rank: int) -> Any:
    """The op on its last axes, which have no padding, with all others merged in front."""
    padded = x.padded()
    y = op.run_on(padded.reshape(-1, *padded.shape[-rank - 1 :]))
    return y.reshape(*padded.shape[: -rank - 1], *y.shape[1:])


@rule("F.adaptive_avg_pool#d F.adaptive_max_pool#d")
def adaptive_pool(op: Op) -> Any:
    x, rank = op.x, int(op.name[-2])
    size, with_indices = op.parse(output_size=REQUIRED, return_indices=False)
    sizes, axes = _per_axis(size, rank), range(len(x.extents) - rank, len(x.extents))
    if with_indices or axes[0] not in (1, 2):
        decline()
    note_layer(op, x, axes[0] - 1)
    wanted = [
        x.extents[a] if n is None else extent_from(n) for a, n in zip(axes, sizes, strict=True)
    ]
    shape = (*x.extents[:-rank], *wanted)
    if not has_padding(x.extents[-rank:]) and not has_padding(wanted):
        return op.give(shape, x.batch_axis, lambda: _on_all_rows(op, x, rank))
    changed = [a for a in axes if not same_lengths(x.extents[a], shape[a])]
    if any(shape[axis] != 1 for axis in changed) or not changed:
        if "avg" not in op.name or axes[0] != 2:
            decline()
        return _by_taps(op, x, wanted, lambda axis: {"mode": "area"})
    if "avg" in op.name:
        return x.mean(changed, keepdim=True)
    for axis in reversed(changed):  # the gradient of a tie goes to the first cell, as in torch
        x = x.max(axis, keepdim=True).values  # type: ignore[assignment]
    if 0 in (n for axis in changed for n in lengths_along(op.x.extents[axis], 1)):
        decline()
    return x


@rule("F.interpolate")
def interpolate(op: Op) -> Any:
    x = op.x
    size, scale, mode, corners, recompute, antialias = op.parse(
        size=None,
        scale_factor=None,
        mode="nearest",
        align_corners=None,
        recompute_scale_factor=None,
        antialias=False,
    )
    rank = len(x.extents) - 2
    note_layer(op, x, 1)
    if (size is None) == (scale is None) or 0 in x.extents:
        decline()
    if autocasts(x.held.tensor):  # on some devices, it runs some modes in float32
        sample = x.held.tensor.new_zeros([1, 1, *[2] * rank])
        x = x.to(op.func(sample, 2, None, mode, corners, None, antialias).dtype)  # type: ignore[assignment]
    scales = [None] * rank if scale is None else [constant(each) for each in _per_axis(scale, rank)]
    if size is None:
        factors = zip(x.sizes()[2:], scales, strict=True)
        size = [derive(lambda n, times: math.floor(n * times), *each) for each in factors]
    wanted = [extent_from(each) for each in _per_axis(size, rank)]
    shape = (*x.extents[:2], *wanted)
    if not has_padding(x.extents[2:]) and not has_padding(wanted):
        return op.give(shape, x.batch_axis, lambda: _on_all_rows(op, op.x, rank))

    for old, new, times in zip(x.extents[2:], wanted, scales, strict=True):
        pairs = zip(lengths_along(old, op.count), lengths_along(new, op.count), strict=True)
        if times not in (None, 1) and any(one == other > 0 for one, other in pairs):
            decline()  # whether torch then copies this axis depends on the others

    def options(axis: int) -> dict[str, Any]:
        own = {"scale_factor": scales[axis - 2], "recompute_scale_factor": recompute}
        own = own if scale is not None else {}
        return {"mode": mode, "align_corners": corners, "antialias": antialias, **own}

    is_linear = mode == ("linear", "bilinear", "trilinear")[rank - 1] and not antialias
    is_nearest = mode in ("nearest", "nearest-exact")
    if not is_nearest and not (is_linear and x.dtype in (torch.float32, torch.float64)):
        return _by_taps(op, x, wanted, options)

    def compute() -> Tensor:
        y = x
        for axis, extent in enumerate(wanted, 2):
            padded = (_linear if is_linear else _nearest)(y, axis, extent, options(axis))
            y = op.wrap(padded, replaced(y.extents, axis, extent), None)
        return y.padded(may_share=True)

    work = 100 * op.count * math.prod(map(size_of, shape))
    return op.give(shape, x.batch_axis, compute, work=work)


def _on_one_axis(signals: Tensor, axis: int, rank: int, size: int, options: Any) -> Tensor:
    """What torch makes of `[signals, cells]`. Its kernels round differently in each rank."""
    own, places = dict(options), range(2, rank + 2)
    # The other axes have two cells, because the kernels with antialiasing mishandle one.
    if "scale_factor" in own:
        own["scale_factor"] = [own["scale_factor"] if each == axis else 1 for each in places]
    else:
        own["size"] = [size if each == axis else 2 for each in places]
    cells = signals.view(1, len(signals), *(-1 if each == axis else 1 for each in places))
    cells = cells.expand(1, -1, *(-1 if each == axis else 2 for each in places))
    y = functional.interpolate(cells.contiguous(), **own)
    return y[(0, slice(None), *(slice(None) if each == axis else 0 for each in places))]


def _sizes_and_type(x: Sequences, axis: int, extent: Extent) -> tuple[Any, torch.dtype]:
    old, new = (lengths_along(each, x.batch.count) for each in (x.extents[axis], extent))
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    return list(zip(old, new, strict=True)), dtype


@internals.no_modes()
def _resampled(x: Sequences, axis: int, extent: Extent, options: Any, signal: Any) -> Any:
    """What torch makes of a signal on one axis, for each sequence. This runs on the host."""
    pairs, dtype = _sizes_and_type(x, axis, extent)
    found = {each: np.zeros(size_of(extent)) for each in pairs}
    for old, new in filter(all, found):
        cells = signal(torch.arange(old, device="cpu")).to(dtype)[None]
        found[old, new][:new] = _on_one_axis(cells, axis, len(x.extents) - 2, new, options)[0]
    return np.stack([found[each] for each in pairs])


def _by_taps(op: Op, x: Sequences, wanted: list[Extent], options: Callable[[int], Any]) -> Any:
    """Any other mode is a weighted sum of a few neighbours on each axis in turn."""
    if not x.dtype.is_floating_point:
        decline()

    def compute() -> Tensor:
        y = op.wrap(masked.widened(x.padded(may_share=True)), x.extents, None)
        for axis, extent in enumerate(wanted, 2):
            total = torch.zeros((), dtype=y.dtype, device=y.device)
            for cells, weights in zip(*_taps(y, axis, extent, options(axis)), strict=True):
                share = upload(torch.from_numpy(weights).to(y.dtype), y.device)
                share = share.view(op.count, *[1] * axis, -1, *[1] * (len(y.extents) - axis - 1))
                total = total + remapped(y, axis, extent, lambda i, n, own=cells: own) * share  # type: ignore[misc]
            y = op.wrap(total, replaced(y.extents, axis, extent), None)
        return y.padded(may_share=True).to(x.dtype)

    return op.give((*x.extents[:2], *wanted), x.batch_axis, compute, work=math.inf)


@internals.no_modes()
def _taps(x: Sequences, axis: int, extent: Extent, options: Any) -> tuple[Any, Any]:
    """The cells and their weights, each `[taps, sequences, outputs]`, from torch's own kernel."""
    pairs, dtype = _sizes_and_type(x, axis, extent)
    scales = np.array([old / max(new, 1) for old, new in pairs])
    # No output reads a cell that is half a period or more from its centre. So a comb of impulses
    # with this period shows one tap of each output, and the tooth next to the centre is its cell.
    period, size = 8 * math.ceil(scales.max()) + 16, size_of(x.extents[axis])
    phases = np.arange(min(period, size))[:, None, None]
    if len(phases) * size > _MOST_CELLS:
        decline()
    weights = np.zeros((len(phases), len(pairs), size_of(extent)))
    for row, (old, new) in enumerate(pairs):
        if old and new:
            combs = torch.from_numpy(np.arange(old) % period == phases[:, 0]).to(dtype)
            weights[:, row, :new] = _on_one_axis(combs, axis, len(x.extents) - 2, new, options)
    centres = (np.arange(size_of(extent)) + 0.5) * scales[:, None]
    cells = phases + period * np.rint((centres - phases) / period).astype(np.int64)
    order = np.argsort(weights == 0, 0, kind="stable")[: (weights != 0).sum(0).max(initial=1)]
    cells, weights = (np.take_along_axis(table, order, 0) for table in (cells, weights))
    return np.where(weights == 0, cells[:1], cells), weights


def _nearest(x: Sequences, axis: int, extent: Extent, options: Any) -> Tensor:
    if size_of(x.extents[axis]) > 1 << 24:
        decline()  # float32 could not name the cells
    cells = _resampled(x, axis, extent, options, lambda cells: cells).astype(np.int64)
    return remapped(x, axis, extent, lambda i, n: cells)


def _linear(x: Sequences, axis: int, extent: Extent, options: Any) -> Tensor:
    """Each output mixes an even and an odd cell. torch shows which, and in what shares."""
    odd_share = _resampled(x, axis, extent, options, lambda cells: cells % 2)
    place = _resampled(x, axis, extent, options, lambda cells: cells)
    if size_of(x.extents[axis]) > 1 << 20:
        decline()
    even = (2 * np.round(place / 2)).astype(np.int64)
    odd = (2 * np.floor(place / 2) + 1).astype(np.int64)
    low = remapped(x, axis, extent, lambda i, n: np.minimum(even, n - 1))
    high = remapped(x, axis, extent, lambda i, n: np.minimum(odd, n - 1))
    share = upload(torch.from_numpy(odd_share).to(x.dtype), x.device)
    share = share.view(len(share), *[1] * axis, -1, *[1] * (len(x.extents) - axis - 1))
    return low * (1 - share) + high * share


@rule("pixel_shuffle pixel_unshuffle")
def shuffle_pixels(op: Op) -> Any:
    x, is_up = op.x, op.name == "pixel_shuffle"
    (factor,) = constants(op.parse(**{"upscale_factor" if is_up else "downscale_factor": REQUIRED}))
    channels, sizes = features(op, x, -3), x.sizes()[-2:]
    if not is_up and any(n % factor for each in x.extents[-2:] for n in lengths_along(each, 1)):
        decline()
    spatial = [extent_from(each * factor if is_up else each // factor) for each in sizes]
    shape = (*x.extents[:-3], channels // factor**2 if is_up else channels * factor**2, *spatial)
    return op.give(shape, x.batch_axis, lambda: op.run_on(x.padded()))


@rule("F.unfold", composite=True)
def image_patches(op: Op) -> Any:
    x = op.x
    given = op.parse(kernel_size=REQUIRED, dilation=1, padding=0, stride=1)
    kernel, dilation, padding, stride = (constants(_per_axis(each, 2)) for each in given)
    features(op, x, -3)
    y = functional.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    first = len(x.extents) - 2
    for i in range(2):
        y = y.unfold(first + i, dilation[i] * (kernel[i] - 1) + 1, stride[i])[..., :: dilation[i]]
    return y.movedim((-2, -1), (-4, -3)).flatten(-2).flatten(-4, -2).clone()
