"""Lay the sequences end to end, with their padding between them, and run the kernel once."""

from rfpad.core.axes import SlidingAxis
from rfpad.engine.backend import Box, Tensor
from rfpad.engine.batch import Rows
from rfpad.engine.dense import run_dense
from rfpad.engine.ways.outline import Outline
from rfpad.engine.ways.ragged import Ragged, boxes


def suits(outline: Outline) -> bool:
    return outline.neutral is not None and not any(a.per_sequence for a in outline.ragged_axes[1:])


def cost(outline: Outline, rows: Rows) -> float:
    work, window = outline.work, outline.ragged_axes[0].window
    gap = (window.span + window.stride - 2) / 2
    fill = (sum(lengths[0] for lengths in rows) / len(rows) + gap) / outline.extent[1]
    return (
        fill * (work.read + work.kernel + work.spill) + work.write + work.spill / 2 + 2 * work.move
    )


def run(ragged: Ragged) -> Tensor:
    outline, rearrange = ragged.outline, ragged.cutter.rearrange
    inputs, outputs, size = _lay_out(ragged)
    extent = (1, size, *outline.extent[2:])
    unpadded = SlidingAxis(outline.ragged_axes[0].window, 0, 0)
    job = ragged.job._replace(plan=outline.plan._replace(axes=(unpadded, *outline.plan.axes[1:])))
    y = run_dense(
        ragged.backend,
        job,
        rearrange(ragged.x, boxes(ragged.rows), inputs, extent, outline.neutral),
    )
    return rearrange(y, outputs, boxes(ragged.out_rows), outline.out_extent, 0)


def _lay_out(ragged: Ragged) -> tuple[list[Box], list[Box], int]:
    """Where each sequence and its output lie in the one row, and that row's size."""
    axis = ragged.outline.ragged_axes[0]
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
