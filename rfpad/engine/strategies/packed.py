"""Lays the sequences end to end, with their padding between them, and runs the kernel once."""

from rfpad.core.axes import SlidingAxis
from rfpad.engine.backend import Region, Tensor
from rfpad.engine.batch import HostLengths
from rfpad.engine.dense import run_dense
from rfpad.engine.strategies.ragged import RaggedBatch, regions
from rfpad.engine.strategies.shapes import ShapeInfo


def applies(info: ShapeInfo) -> bool:
    return info.neutral is not None and not any(a.per_sequence for a in info.ragged_axes[1:])


def cost(info: ShapeInfo, rows: HostLengths) -> float:
    costs, window = info.costs, info.ragged_axes[0].window
    gap = (window.span + window.stride - 2) / 2
    fill = (sum(lengths[0] for lengths in rows) / len(rows) + gap) / info.extent[1]
    return (
        fill * (costs.read + costs.kernel + costs.cache_misses)
        + costs.write
        + costs.cache_misses / 2
        + 2 * costs.move
    )


def run(ragged: RaggedBatch) -> Tensor:
    info, copy_regions = ragged.info, ragged.host.copy_regions
    inputs, outputs, size = _lay_out(ragged)
    extent = (1, size, *info.extent[2:])
    unpadded = SlidingAxis(info.ragged_axes[0].window, 0, 0)
    bound = ragged.bound._replace(plan=info.plan._replace(axes=(unpadded, *info.plan.axes[1:])))
    y = run_dense(
        ragged.backend,
        bound,
        copy_regions(ragged.x, regions(ragged.rows), inputs, extent, info.neutral),
    )
    return copy_regions(y, outputs, regions(ragged.out_rows), info.out_extent, 0)


def _lay_out(ragged: RaggedBatch) -> tuple[list[Region], list[Region], int]:
    """Return where each sequence and its output lie in the one row, and that row's size."""
    axis = ragged.info.ragged_axes[0]
    stride, span = axis.window.stride, axis.window.span
    inputs, outputs = [], []
    cells = windows = reach = 0  # the ends of the real cells, their windows, and what those read
    for lengths, out_lengths in zip(ragged.rows, ragged.out_rows, strict=True):
        front = axis.front(lengths[0])
        # Neighbours share the padding between them, but no window reads a neighbour's cells.
        first = max(windows, -(-max(cells, reach - front) // stride))
        inputs.append((0, first * stride + front, lengths))
        outputs.append((0, first, out_lengths))
        cells, windows = first * stride + front + lengths[0], first + out_lengths[0]
        reach = (windows - 1) * stride + span
    return inputs, outputs, max(cells, reach, span)
