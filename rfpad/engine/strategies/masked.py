"""Selects with masks that are made on the host. This is fastest for small or short sequences."""

import functools
from typing import Any

from rfpad.engine.backend import Tensor
from rfpad.engine.batch import HostLengths
from rfpad.engine.dense import bind_dense
from rfpad.engine.strategies.ragged import RaggedBatch
from rfpad.engine.strategies.shapes import ShapeInfo


def applies(info: ShapeInfo) -> bool:
    return info.has_uniform_padding


def cost(info: ShapeInfo, rows: HostLengths) -> float:
    costs = info.costs
    return costs.kernel + costs.cache_misses + 2 * (costs.read * info.reads_tails + costs.write)


def run(ragged: RaggedBatch) -> Tensor:
    host, info, x = ragged.host, ragged.info, ragged.x
    if ragged.tails_matter:
        x = host.masked_fill(x, _tails(ragged, ragged.rows, info.extent), info.neutral)
    return host.masked_zero(ragged.run_dense(x), _tails(ragged, ragged.out_rows, info.out_extent))


def _tails(ragged: RaggedBatch, rows: HostLengths, extent: tuple[int, ...]) -> Tensor:
    """Return a mask of the cells past the lengths, which broadcasts against the batch."""
    tails: Any = None
    for axis, (size, *lengths) in enumerate(zip(extent[1:], *rows, strict=True)):
        past = _tail_table(ragged.backend.CHANNELS_LAST, len(ragged.info.plan.axes), axis, size)[
            lengths
        ]
        tails = past if tails is None else tails | past
    return ragged.host.from_numpy(tails)


@functools.lru_cache(maxsize=256)
def _tail_table(channels_last: bool, rank: int, axis: int, size: int) -> Any:
    """Return an array whose row `n` is the mask of the cells past length `n` on a spatial axis."""
    import numpy as np  # `import rfpad` stays quick without it

    # All rows are views of one line, so the memory grows only with the size.
    rows = np.lib.stride_tricks.sliding_window_view(np.arange(2 * size) >= size, size)[::-1]
    position = axis + (1 if channels_last else 2)
    return np.expand_dims(rows, [other for other in range(1, rank + 2) if other != position])


class SmallCall:
    """This strategy, prepared for calls whose tensors have the same shapes and dtypes.

    On a small input, such as one step of a stream, checking the arguments takes longer than the
    kernel does. A call that has passed those checks once repeats with little more than the kernel.
    It takes lengths of shape `[batch]`, and keeps no tensor of the call that it was made from.
    """

    LONGEST = 512
    """The longest axis that is prepared, since its table of masks grows with the square."""

    def __init__(self, ragged: RaggedBatch, lengths: Tensor) -> None:
        import numpy as np

        backend, host, info = ragged.backend, ragged.host, ragged.info
        (_, size), (_, out_size), rank = info.extent, info.out_extent, len(info.plan.axes)
        self.host, self.neutral = host, info.neutral
        self.kernel = bind_dense(backend, host, ragged.bound, ragged.x)
        # Each table has one row for each possible length.
        out_lengths = info.plan.axes[0].output_size(np.arange(size + 1))
        self.out_lengths = host.as_table(out_lengths.astype(backend.dtype(lengths)))
        self.tails = host.as_table(_tail_table(backend.CHANNELS_LAST, rank, 0, size).copy())
        self.out_tails = None
        if not np.array_equal(out_lengths, np.arange(size + 1)):
            self.out_tails = host.as_table(
                _tail_table(backend.CHANNELS_LAST, rank, 0, out_size)[out_lengths]
            )

    def run(
        self, x: Tensor, weight: Tensor, bias: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """Return the output and its lengths, or `None` if a length is out of range."""
        host = self.host
        if (tails := host.look_up(self.tails, lengths)) is None:
            return None
        out_tails = tails if self.out_tails is None else host.look_up(self.out_tails, lengths)
        out_lengths = host.look_up(self.out_lengths, lengths)
        y = self.kernel(host.masked_fill(x, tails, self.neutral), weight, bias)
        return host.masked_zero(y, out_tails), out_lengths
