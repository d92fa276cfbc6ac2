"""Global pools: one window, as long as the input, that may start in the padding."""

from typing import Any, cast

from rfpad.core.axes import GlobalAxis, at_least_zero
from rfpad.core.plan import PastLength, Plan
from rfpad.engine.backend import Tensor
from rfpad.engine.batch import MaskedBatch, widened


def global_max_pool(plan: Plan, batch: MaskedBatch) -> Tensor:
    backend = batch.backend
    lowest = backend.lowest(batch.x)
    x = _window(plan, batch, batch.x, lowest)
    y = backend.global_max(
        backend.pad(x, [(0, backend.excess(1 - size)) for size in batch.sizes], lowest)
    )
    if not (plan.zero_padding and any(_shifts(plan))):
        return y
    # The window's first cell is padding, so it also wins a tie.
    is_empty = _cells(batch, _ends(plan, batch)) == 0
    return backend.where(is_empty | ~(y <= 0), y, 0)


def global_avg_pool(plan: Plan, batch: MaskedBatch) -> Tensor:
    backend = batch.backend
    x = _window(plan, batch, widened(backend, batch.x), 0)
    sums = backend.total(x, range(batch.first_axis, batch.first_axis + len(plan.axes)))
    counted = _ends(plan, batch)
    if not plan.zero_padding:
        counted = [at_least_zero(end - by) for end, by in zip(counted, _shifts(plan), strict=True)]
    if batch.lengths or backend.is_tracing():
        cells = backend.clip(_cells(batch, counted), 1)
    else:
        cells = _cells(batch, [max(size, 1) for size in counted])
    return backend.cast(sums / backend.cast(cells, backend.dtype(sums)), backend.dtype(batch.x))


def _shifts(plan: Plan) -> list[int]:
    return [cast(GlobalAxis, axis).before for axis in plan.axes]


def _ends(plan: Plan, batch: MaskedBatch) -> list[Any]:
    return list(batch.ends(plan.past_length is PastLength.PADDING))


def _window(plan: Plan, batch: MaskedBatch, x: Tensor, neutral: float) -> Tensor:
    """Return `x` with `neutral` for every cell that the window leaves out."""
    pairs = zip(_ends(plan, batch), _shifts(plan), strict=True)
    x = batch.fill(x, batch.lengths, neutral)
    return batch.fill(x, [end - shift if shift else None for end, shift in pairs], neutral)


def _cells(batch: MaskedBatch, extents: list[Any]) -> Tensor:
    cells = 1
    for extent in extents:
        cells = cells * extent
    return batch.backend.as_index(cells, batch.x)
