"""Chooses how to run an op that has a rule. The choice follows from shapes, never from timings."""

import functools
import math
from collections.abc import Sequence

import torch

from rfpad.core.layer import Layer
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.shapes import Ragged, Shape, cell_counts, has_padding, sizes_of
from rfpad.torch.ragged.values.storage import Apart, Padded
from rfpad.torch.ragged.values.tensor import Sequences

# Rough costs on one CPU core, counted in multiplications of a large matrix product.
CALL = 2e6
"""Starting a kernel once more."""
COPY = 20
"""Moving one cell."""
HEAVY_CONV = 512
"""From this many multiplications for each cell on, a conv repays a change of its layout."""

SHORT_ROW = 256
"""A matrix product with fewer rows runs well below its full speed."""

LARGE_ROW = 1 << 14
"""From this many cells for each sequence on, padding them costs more than a loop."""

HUGE_ROW = 100_000
"""From this many cells for each sequence on, joining them costs more than a loop of convs."""


def may_skip_padding(batch: SequenceBatch, x: Sequences) -> bool:
    """An accelerator is fastest on the whole batch, and an old layer needs its padding."""
    return x.device.type == "cpu" and not batch.keeps_padding


@functools.lru_cache(maxsize=256)
def filled_share(shape: Shape) -> float:
    """The share of the padded batch's cells that are real."""
    axes = [extent for extent in shape if isinstance(extent, Ragged)]
    cells = sum(map(math.prod, zip(*(axis.lengths for axis in axes), strict=True)))
    room = math.prod(axis.size for axis in axes) * len(axes[0].lengths) if axes else 0
    return cells / room if room else 1.0


def loop_is_faster(
    batch: SequenceBatch, operands: Sequence[Sequences], shape: Shape, work: float
) -> bool:
    for x in operands:
        is_loose = type(x.held) is not Padded
        if is_loose and math.prod(sizes_of(x.extents)) >= LARGE_ROW and has_padding(shape):
            return may_skip_padding(batch, x) and _has_no_empty_row(shape)
    if work <= batch.count * CALL or not operands or not may_skip_padding(batch, operands[0]):
        return False
    if work == math.inf:
        return _has_no_empty_row(shape)
    saved = work * (1 - filled_share(shape)) / torch.get_num_threads()
    return saved > batch.count * CALL and _has_no_empty_row(shape)


def masking_is_faster(batch: SequenceBatch, x: Sequences, work: float) -> bool:
    """Whether to fill the padding and run a window's kernel on all cells, with no strategy."""
    return not batch.keeps_padding and (work < batch.count * CALL or not may_skip_padding(batch, x))


def may_put_channels_last(x: Sequences, layer: Layer) -> bool:
    """Whether oneDNN would run this conv on a CPU, with a faster kernel for that layout."""
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return bool(has_onednn) and is_float32 and layer.rank < 3 and layer.groups == 1


def channels_last_is_faster(x: Sequences, layer: Layer, outputs: int) -> bool:
    """Whether the sequences have that layout already, or the conv repays a copy into it."""
    if type(x.held) is Apart and x.held.tensor.stride(1) == 1 and x.extents[1] != 1:
        return True
    taps = math.prod(layer.kernel)
    return layer.op == "conv" and max(layer.stride) == 1 < taps and outputs * taps >= HEAVY_CONV


def joining_is_faster(x: Sequences, layer: Layer) -> bool:
    """Whether to lay signals end to end for a conv. That costs a copy, and saves the calls."""
    pads, count = layer.padding[0], x.batch.count
    is_dense = layer.op == "conv" and layer.stride == (1,) and layer.kernel != (1,)
    fits = is_dense and type(pads) is tuple and pads[0] < layer.windows[0].span
    return fits and x.extents[0] == 1 and sum(cell_counts(x.extents, count)) < HUGE_ROW * count


def packing_is_faster(batch: SequenceBatch, x: Sequences, outputs: int) -> bool:
    """Whether to gather the real cells before a linear layer with this many outputs."""
    is_loose = type(x.held) is not Padded
    if not (is_loose or may_skip_padding(batch, x)) or batch.keeps_padding:
        return False
    if is_loose or not has_padding(x.extents):
        return has_padding(x.extents)
    cells = batch.count * math.prod(sizes_of(x.extents))
    saved = cells * outputs * (1 - filled_share(x.extents))
    return saved > CALL + 2 * COPY * cells


def rows_are_short(batch: SequenceBatch, x: Sequences, spatial: range) -> bool:
    """Whether a layer would spend a loop's time on reading its weights again and again."""
    shape = x.extents[spatial[0] :]
    if not may_skip_padding(batch, x) or not has_padding(shape):
        return False
    return sum(cell_counts(shape, batch.count)) < SHORT_ROW * batch.count


def _has_no_empty_row(shape: Shape) -> bool:
    # torch refuses many ops on an empty sequence, while the batched forms accept it.
    return all(min(extent.lengths) for extent in shape if isinstance(extent, Ragged))
