"""Conv, max pool and mean pool on a padded batch. They never read lengths on the host."""

from typing import Any, NamedTuple, cast

from rfpad.core.axes import SlidingAxis, Split
from rfpad.core.plan import PastLength, Plan
from rfpad.engine.backend import Pads, Tensor
from rfpad.engine.batch import MaskedBatch, positions, widened


class _KernelInput(NamedTuple):
    """An input that a native kernel can slide over."""

    x: Tensor
    pads: Pads
    """The padding that the kernel still has to add."""
    missing: tuple[Any, ...]
    """For each axis, the cells added only because a kernel refuses an input with no window."""


def conv(
    plan: Plan, batch: MaskedBatch, weight: Tensor, bias: Tensor | None, groups: int
) -> Tensor:
    prepared = _prepare(plan, batch, batch.x, past=0, padding=0)
    _, stride, dilation = _windows(plan)
    y = batch.backend.conv(prepared.x, weight, bias, stride, dilation, groups, prepared.pads)
    return _drop_spare_window(plan, batch, y, prepared)


def max_pool(plan: Plan, batch: MaskedBatch) -> Tensor:
    backend, axes = batch.backend, _axes(plan)
    lowest = backend.lowest(batch.x)
    padding = 0 if plan.zero_padding else lowest
    own = plan.past_length is PastLength.PADDING
    prepared = _prepare(plan, batch, batch.x, past=padding if own else lowest, padding=padding)
    x, pads = prepared.x, prepared.pads
    if plan.zero_padding:
        # Real zeros, so that a tie with padding sends its gradient to the first cell as well.
        zeros = [
            (before, axis.back(size) if axis.overhang else after)
            for axis, size, (before, after) in zip(axes, batch.sizes, pads, strict=True)
        ]
        x = backend.pad(x, zeros, 0)
        pads = [(0, pad[1] - zero[1]) for pad, zero in zip(pads, zeros, strict=True)]
        overhang_starts = [
            length + sum(zeros[i]) if axes[i].overhang and own else None
            for i, length in enumerate(batch.lengths)
        ]
        x = batch.fill(x, overhang_starts, lowest)
    return _drop_spare_window(plan, batch, backend.max_pool(x, *_windows(plan), pads), prepared)


def avg_pool(plan: Plan, batch: MaskedBatch) -> Tensor:
    backend = batch.backend
    prepared = _prepare(plan, batch, widened(backend, batch.x), past=0, padding=0)
    kernel, stride, dilation = _windows(plan)
    y = None
    if is_plain_mean(plan, has_lengths=len(batch.lengths) > 0):
        y = backend.native_mean_pool(prepared.x, kernel, stride, prepared.pads, plan.zero_padding)
    if y is None:
        sums = backend.sum_pool(prepared.x, kernel, stride, dilation, prepared.pads)
        y = sums / backend.cast(divisors(plan, batch, sums), backend.dtype(sums))
    return backend.cast(_drop_spare_window(plan, batch, y, prepared), backend.dtype(batch.x))


def is_plain_mean(plan: Plan, *, has_lengths: bool) -> bool:
    """Return whether a native mean pool would divide by the right number of cells."""
    axes = _axes(plan)
    if any(axis.window.dilation > 1 for axis in axes):
        return False
    if plan.zero_padding:
        return not any(axis.overhang for axis in axes)
    return not has_lengths and not any(_may_crop(axis) for axis in axes)


def _axes(plan: Plan) -> tuple[SlidingAxis, ...]:
    return cast("tuple[SlidingAxis, ...]", plan.axes)


def _windows(plan: Plan) -> tuple[list[int], list[int], list[int]]:
    windows = [axis.window for axis in _axes(plan)]
    return [w.kernel for w in windows], [w.stride for w in windows], [w.dilation for w in windows]


def _may_crop(axis: SlidingAxis) -> bool:
    return isinstance(axis.before, Split) and axis.before.may_crop


def _prepare(
    plan: Plan, batch: MaskedBatch, x: Tensor, *, past: float, padding: float
) -> _KernelInput:
    """Fill the cells past the lengths, and pad the axes that a native kernel cannot pad."""
    own = plan.past_length is PastLength.PADDING
    axes, ends = _axes(plan), batch.ends(own)
    is_ragged = [own and index < len(batch.lengths) for index in range(len(axes))]
    is_gathered = [_needs_gather(plan, *each) for each in zip(axes, is_ragged, strict=True)]
    # A gather that follows each sequence's length never takes a cell past it.
    limits = [None if own and is_gathered[i] else n for i, n in enumerate(batch.lengths)]
    x = batch.fill(x, limits, past)
    # One more cell stands for the plain padding.
    x = batch.backend.pad(x, [(0, int(each)) for each in is_gathered], padding)
    pads, missing, early = [], [], [(0, 0)] * len(axes)
    for index, (axis, size) in enumerate(zip(axes, batch.sizes, strict=True)):
        missing.append(batch.backend.excess(-(size + axis.slack)))
        added = axis.slack + axis.window.span + missing[index]
        front = axis.front(ends[index] if axis.per_sequence else size)
        if is_gathered[index]:
            dim, count = batch.first_axis + index, size + added
            cells = positions(batch.backend, x, dim, count) - front
            cells = _source_cells(batch, cells, ends[index], size, plan.padding_mode)
            shape = [batch.backend.shape(x)[0], count] if is_ragged[index] else [count]
            x = batch.backend.take(x, batch.backend.reshape(cells, shape), dim)
            pads.append((0, 0))
        elif isinstance(front, int) and not isinstance(missing[index], int):
            # The input is mostly long enough. Then this pad is free, and the kernel's is constant.
            early[index] = (0, missing[index])
            pads.append((front, axis.slack + axis.window.span - front))
        else:
            pads.append((front, added - front))
    x = batch.backend.pad(x, early, padding)
    return _KernelInput(x, pads, tuple(missing))


def _needs_gather(plan: Plan, axis: SlidingAxis, is_ragged: bool) -> bool:
    """Whether an axis's padding repeats cells, crops them, or differs between sequences."""
    repeats_cells = plan.padding_mode != "zeros" and axis.slack + axis.window.span > 0
    return repeats_cells or _may_crop(axis) or (is_ragged and axis.per_sequence)


def _source_cells(batch: MaskedBatch, cells: Tensor, end: Any, size: Any, mode: str) -> Tensor:
    """Return the index of the input cell at each padded position, or `size` for plain padding."""
    backend = batch.backend
    end = backend.as_index(end, batch.x)
    if mode == "zeros":
        return backend.where((cells >= 0) & (cells < end), cells, size)
    if mode == "replicate":
        cells = backend.where(cells < end, backend.clip(cells, 0), end - 1)
    elif mode == "circular":
        cells = cells % backend.clip(end, 1)
    else:
        period = backend.clip(2 * end - 2, 1)
        cells = cells % period
        cells = backend.where(cells < end, cells, period - cells)
    return backend.where(end > 0, cells, size)


def divisors(plan: Plan, batch: MaskedBatch, sums: Tensor) -> Tensor:
    """Count the cells of each window. The least count is 1, so that an empty window gives 0."""
    backend, counts = batch.backend, 1
    ends = batch.ends(plan.past_length is PastLength.PADDING)
    for index, (axis, size) in enumerate(zip(_axes(plan), batch.sizes, strict=True)):
        kernel, stride, dilation = axis.window
        dim = batch.first_axis + index
        starts = positions(backend, sums, dim, backend.shape(sums)[dim]) * stride
        starts = starts - axis.front(ends[index] if axis.per_sequence else size)
        low, high = 0, ends[index]
        if plan.zero_padding:
            low, high = starts, high + axis.after if axis.overhang else starts + axis.window.span
        below_low, below_high = (
            backend.clip((bound - starts + dilation - 1) // dilation, 0, kernel)
            for bound in (low, high)
        )
        counts = counts * (below_high - below_low)
    return backend.clip(counts, 1)


def _drop_spare_window(plan: Plan, batch: MaskedBatch, y: Tensor, prepared: _KernelInput) -> Tensor:
    for index, missing in enumerate(prepared.missing):
        if not isinstance(missing, int) or missing:
            count = plan.axes[index].output_size(batch.sizes[index])
            y = batch.backend.crop(y, batch.first_axis + index, 0, count)
    return y
