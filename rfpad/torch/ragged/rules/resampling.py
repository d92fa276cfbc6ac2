"""Ops whose windows follow from the size: adaptive pools, interpolation and patches."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch.arithmetic import pools, resizing
from rfpad.torch.ragged.dispatch.op import Count, Op, constant, decline, number
from rfpad.torch.ragged.dispatch.registry import family, rule
from rfpad.torch.ragged.rules.common import (
    constants,
    extent_from,
    features,
    filled,
    note_layer,
)
from rfpad.torch.ragged.rules.windows import PerAxis, spatial_axes
from rfpad.torch.ragged.values.shapes import (
    Extent,
    has_padding,
    lengths_along,
    replaced,
    same_lengths,
    size_of,
    sizes_of,
    take,
)
from rfpad.torch.ragged.values.sizes import derive
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad_torch import autocasts, internals
from rfpad_torch.arrays import upload

_MOST_CELLS = 1 << 24
"""The most cells that the signals which find one sequence's taps may have."""
_AXIS_BY_AXIS = {
    *("nearest", "nearest-exact", "area"),
    *("linear", "bilinear", "trilinear", "bicubic", "lanczos"),
}
"""The modes that treat each axis by itself. With "inter-area", one axis's scale affects both."""

Sizes = Count | Sequence[Count | None]
Resize = Callable[[Sequences, int, Extent], Tensor]
"""Gives the padded batch with another extent on one axis."""


def _per_axis(value: object, count: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    return [number(item) for item in values] if len(values) == count else decline()


def _resized(
    op: Op,
    x: Sequences,
    wanted: list[Extent],
    resize: Resize,
    work: float = math.inf,
    *,
    picks_cells: bool = False,
) -> Sequences:
    """Resize the last axes in turn. If they have no padding, the op itself does it."""
    rank = len(wanted)
    shape = (*x.extents[:-rank], *wanted)

    def on_all_rows() -> Tensor:
        padded = op.x.padded()
        y: Tensor = op.run_on(padded.reshape(-1, *padded.shape[-rank - 1 :]))
        return y.reshape(*padded.shape[: -rank - 1], *y.shape[1:])

    def in_turn() -> Tensor:
        y = x
        for axis in reversed(range(len(shape) - rank, len(shape))):
            if shape[axis] != y.extents[axis]:
                padded = resize(y, axis, shape[axis])
                y = op.wrap(padded, replaced(y.extents, axis, shape[axis]), None)
        padded = y.padded(may_share=True).to(x.dtype)
        return filled(padded, shape, 0) if op.batch.keeps_padding else padded  # for an old layer

    if not has_padding([*x.extents[-rank:], *wanted]):
        return op.give(shape, x.batch_axis, on_all_rows)
    if 0 in sizes_of(x.extents[-rank:]) or not (picks_cells or x.dtype.is_floating_point):
        decline()
    return op.give(shape, x.batch_axis, in_turn, work=work)


def _grid(x: Sequences, axis: int, extent: Extent) -> tuple[Tensor, Tensor, Tensor]:
    """On the host, the positions of an axis's new cells, and its old and new lengths."""
    lengths = [lengths_along(side, x.batch.count) for side in (x.extents[axis], extent)]
    old, new = torch.tensor(lengths, device="cpu")[..., None]
    return torch.arange(size_of(extent), device="cpu")[None], old, new.clamp(min=1)


def _windows(x: Sequences, axis: int, extent: Extent) -> Iterator[Tensor]:
    """The cells of an adaptive pool's windows, and then the mask of those that count."""
    with internals.no_modes():
        positions, old, new = _grid(x, axis, extent)
        tables = pools.adaptive_windows(positions, old, new, int((old // new).max()))
    return (upload(table, x.device) for table in tables)


def _mean_of_windows(x: Sequences, axis: int, extent: Extent) -> Tensor:
    return pools.adaptive_mean(x.padded(), axis + 1, *_windows(x, axis, extent))


def _max_of_windows(x: Sequences, axis: int, extent: Extent) -> Tensor:
    return pools.adaptive_max(x.padded(), axis + 1, next(_windows(x, axis, extent)))


def _pooled(op: Op, x: Sequences, rank: int, sizes: Sizes) -> tuple[list[Extent], list[int]]:
    """An adaptive pool's new extents, and the axes of a global pool that would do the same."""
    axes = spatial_axes(x, rank)
    note_layer(op, x, axes[0] - 1)
    wanted = {
        axis: x.extents[axis] if size is None else extent_from(size)
        for axis, size in zip(axes, _per_axis(sizes, rank), strict=True)
    }
    changed = [axis for axis in axes if not same_lengths(x.extents[axis], wanted[axis])]
    is_global = has_padding(x.extents[-rank:]) and all(wanted[axis] == 1 for axis in changed)
    return [*wanted.values()], changed if is_global else []


@family(
    {
        functional.adaptive_avg_pool1d: 1,
        functional.adaptive_avg_pool2d: 2,
        functional.adaptive_avg_pool3d: 3,
    }
)
def adaptive_avg_pool(op: Op, rank: int, x: Sequences, output_size: Sizes) -> Tensor:
    """The windows divide each sequence's own length."""
    wanted, axes = _pooled(op, x, rank, output_size)
    return x.mean(axes, keepdim=True) if axes else _resized(op, x, wanted, _mean_of_windows)


@family(
    {
        functional.adaptive_max_pool1d: 1,
        functional.adaptive_max_pool2d: 2,
        functional.adaptive_max_pool3d: 3,
    }
)
def adaptive_max_pool(
    op: Op, rank: int, x: Sequences, output_size: Sizes, return_indices: bool = False
) -> Tensor:
    """The windows divide each sequence's own length. An empty sequence has no maximum."""
    wanted, axes = _pooled(op, x, rank, output_size)
    if return_indices or any(0 in lengths_along(x.extents[a], 1) for a in axes or range(-rank, 0)):
        decline()
    if not axes:
        return _resized(op, x, wanted, _max_of_windows)
    y: Tensor = x
    for axis in reversed(axes):  # the gradient of a tie goes to the first cell, as in torch
        y = y.max(axis, keepdim=True).values
    return y


@rule(functional.interpolate)
def interpolate(
    op: Op,
    x: Sequences,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Sequences:
    """The grid stretches with each sequence's own length."""
    rank = len(x.extents) - 2
    note_layer(op, x, 1)
    if (size is None) == (scale_factor is None) or 0 in x.extents or rank not in (1, 2, 3):
        decline()
    options = {"mode": mode, "align_corners": align_corners, "antialias": antialias}
    if autocasts(x.held.tensor):  # on some devices, it runs some modes in float32
        sample = x.held.tensor.new_zeros([1, 1, *[2] * rank])
        x = x.to(op.func(sample, 2, **options).dtype)  # type: ignore[assignment]
    factors = [constant(factor) for factor in _per_axis(scale_factor, rank)]
    if size is None:
        pairs = zip(x.sizes()[2:], factors, strict=True)
        size = [derive(lambda n, factor: math.floor(n * factor), *pair) for pair in pairs]
    wanted = [extent_from(count) for count in _per_axis(size, rank)]
    if has_padding([*x.extents[2:], *wanted]):
        if mode not in _AXIS_BY_AXIS:
            decline()
        for old, new, factor in zip(x.extents[2:], wanted, factors, strict=True):
            lengths = zip(lengths_along(old, op.count), lengths_along(new, op.count), strict=True)
            if factor not in (None, 1) and any(one == other > 0 for one, other in lengths):
                decline()  # whether torch then copies this axis depends on the others
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    kept = [None] * rank if recompute_scale_factor else factors
    call = _Interpolation(wanted, kept, dtype, options)
    takes_cells = not antialias and align_corners is None
    if mode == "area" and takes_cells:
        return _resized(op, x, wanted, _mean_of_windows)
    if mode in ("nearest", "nearest-exact") and takes_cells:
        work = 100 * op.count * math.prod(sizes_of([*x.extents[:2], *wanted]))
        return _resized(op, x, wanted, call.nearest, work, picks_cells=True)
    return _resized(op, x, wanted, call.weighted)


class _Interpolation(NamedTuple):
    """Finds the cells and weights on the host.

    torch's own kernel shows the weights, because their rounding depends on its release and the CPU.
    """

    wanted: list[Extent]
    factors: list[float | None]
    dtype: torch.dtype
    options: dict[str, Any]

    def nearest(self, x: Sequences, axis: int, extent: Extent) -> Tensor:
        padded, factor = x.padded(may_share=True), self.factors[axis - 2]
        with internals.no_modes():
            if self.options["mode"] == "nearest":
                kernel = self._is_channels_last(padded, x.batch.count)
                cells = resizing.nearest_cells(*_grid(x, axis, extent), factor, self.dtype, kernel)
            elif (size := size_of(x.extents[axis])) <= _MOST_CELLS:
                numbers = torch.arange(size, device="cpu")[None]
                cells = self._responses(numbers, x, axis, extent)[:, 0].long()
            else:
                decline()  # float32 could not name the cells
            table = cells.numpy()
        return take(padded, axis, table)

    def _is_channels_last(self, padded: Tensor, count: int) -> Tensor | bool:
        if len(self.wanted) > 1 and padded.shape[2] > 3 and padded.stride(2) == 1:
            return True
        sides = torch.tensor([lengths_along(side, count) for side in self.wanted], device="cpu")
        return len(sides) == 2 and sides.sum(0)[:, None] <= resizing.SMALL_IMAGE

    def weighted(self, x: Sequences, axis: int, extent: Extent) -> Tensor:
        with internals.no_modes():
            taps = self._taps(x, axis, extent)
        cells, weights = (upload(table, x.device) for table in taps)
        return resizing.weighted_sum(x.padded(), axis + 1, cells, weights)

    def _taps(self, x: Sequences, axis: int, extent: Extent) -> resizing.Taps:
        # No output reads a cell that is half a period or more from its centre. So a comb of
        # impulses with this period shows one tap of each output, at the tooth next to the centre.
        # A ramp shows the centres.
        _, old, new = _grid(x, axis, extent)
        period = 8 * (int((old // new).max()) + 3 if self.options["antialias"] else 1)
        size = size_of(x.extents[axis])
        phases = torch.arange(min(period, size), device="cpu")[:, None]
        if len(phases) * size > _MOST_CELLS:
            decline()
        ramp = torch.arange(size, device="cpu")[None]
        responses = self._responses(torch.cat([ramp, ramp % period == phases]), x, axis, extent)
        centres, weights = responses[:, :1], responses[:, 1:]
        cells = (phases + period * ((centres - phases) / period).round().long()).clamp(0, size - 1)
        most = int((weights != 0).sum(1).numpy().max(initial=1))
        order = (weights == 0).argsort(dim=1, stable=True)[:, :most]
        cells, weights = cells.gather(1, order), weights.gather(1, order)
        return torch.where(weights == 0, cells[:, :1], cells), weights

    def _responses(self, signals: Tensor, x: Sequences, axis: int, extent: Extent) -> Tensor:
        """What torch makes of the signals at each length, as `[sequences, signals, cells]`."""
        shape = x.batch.count, len(signals), size_of(extent)
        found = torch.zeros(shape, dtype=self.dtype, device="cpu")
        lengths = [lengths_along(side, x.batch.count) for side in (x.extents[axis], extent)]
        for row, (old, new) in enumerate(zip(*lengths, strict=True)):
            if old and new:
                found[row, :, :new] = self._on_one_axis(signals[:, :old].to(self.dtype), axis, new)
        return found

    def _on_one_axis(self, signals: Tensor, axis: int, size: int) -> Tensor:
        """What torch makes of `[signals, cells]`. Its kernels round differently in each rank."""

        def per_axis(own: Any, others: Any) -> list[Any]:
            return [own if place == axis else others for place in range(2, len(self.wanted) + 2)]

        # The other axes have two cells, because the kernels with antialiasing mishandle one.
        cells = signals.reshape(1, len(signals), *per_axis(-1, 1)).expand(1, -1, *per_axis(-1, 2))
        factor = self.factors[axis - 2]
        sizes = (per_axis(size, 2), None) if factor is None else (None, per_axis(factor, 1))
        y = functional.interpolate(cells.contiguous(), *sizes, **self.options)
        return y[0].movedim(axis - 1, 1).reshape(len(signals), size, -1)[..., 0]


@rule(torch.pixel_shuffle)
def pixel_shuffle(op: Op, x: Sequences, upscale_factor: int) -> Sequences:
    """Each cell becomes a block, so the real cells stay in front."""
    factor = constant(upscale_factor)
    spatial = [extent_from(size * factor) for size in x.sizes()[-2:]]
    shape = (*x.extents[:-3], features(op, x, -3) // factor**2, *spatial)
    return op.give(shape, x.batch_axis, lambda: op.run_on(x.padded()))


@rule(torch.pixel_unshuffle)
def pixel_unshuffle(op: Op, x: Sequences, downscale_factor: int) -> Sequences:
    """Each block becomes a cell. It must be all real, or all padding."""
    factor = constant(downscale_factor)
    if any(n % factor for extent in x.extents[-2:] for n in lengths_along(extent, 1)):
        decline()
    spatial = [extent_from(size // factor) for size in x.sizes()[-2:]]
    shape = (*x.extents[:-3], features(op, x, -3) * factor**2, *spatial)
    return op.give(shape, x.batch_axis, lambda: op.run_on(x.padded()))


@rule(functional.unfold, composite=True)
def image_patches(
    op: Op,
    x: Sequences,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> Tensor:
    """Pad the image, and unfold each of its two axes."""
    given = kernel_size, dilation, padding, stride
    kernels, gaps, pads, steps = (constants(_per_axis(option, 2)) for option in given)
    features(op, x, -3)
    y = functional.pad(x, (pads[1], pads[1], pads[0], pads[0]))
    first = len(x.extents) - 2
    for i in range(2):
        y = y.unfold(first + i, gaps[i] * (kernels[i] - 1) + 1, steps[i])[..., :: gaps[i]]
    return y.movedim((-2, -1), (-4, -3)).flatten(-2).flatten(-4, -2).clone()
