"""What follows from a call's shapes, worked out once for calls that differ only in lengths."""

import math
from typing import NamedTuple, cast

from rfpad.core.axes import SlidingAxis, Split
from rfpad.core.plan import Plan
from rfpad.engine.backend import HostOps
from rfpad.engine.padded import neutral_value, reads_tails

Shape = tuple[int, ...]

# Rough nanoseconds on one core. Only their proportions matter.
_COPY = 0.4
_PRODUCT = 0.025
_DEPTHWISE_PRODUCT = 0.2
_CELLS_IN_CACHE = 1 << 22


class Costs(NamedTuple):
    """Estimated costs for the padded batch, in nanoseconds."""

    kernel: float
    cache_misses: float
    """The time lost because the batch's temporaries, unlike a sequence's, overflow the cache."""
    read: float
    """One copy of the input."""
    write: float
    """One copy of the output."""
    zero_tails: float
    """Zeroing the output's tails."""
    call: float
    """Starting the kernel once more, which lays the weights out again."""
    move: float
    """The fixed cost of moving each sequence once."""


class ShapeInfo(NamedTuple):
    """The facts by which a strategy is chosen and run."""

    plan: Plan
    """The plan, with plain numbers for any padding that depends only on the tensor's size."""
    extent: Shape
    """The number of rows, and the sizes of the ragged axes."""
    out_extent: Shape
    neutral: float | None
    """A value that acts as padding when it is written around a sequence, if there is one."""
    reads_tails: bool
    """Whether a real output may depend on a cell past a length."""
    costs: Costs

    @property
    def ragged_axes(self) -> tuple[SlidingAxis, ...]:
        """The axes that have lengths. Use it only if there is a `neutral` value."""
        return cast("tuple[SlidingAxis, ...]", self.plan.axes[: len(self.extent) - 1])

    @property
    def has_uniform_padding(self) -> bool:
        """Whether one kernel call is right for all rows, once their tails are neutral."""
        return self.neutral is not None and not any(a.per_sequence for a in self.ragged_axes)


def analyze(
    plan: Plan, shape: Shape, weight: Shape, groups: int, ragged: int, lowest: float, host: HostOps
) -> ShapeInfo:
    """Analyze a call. The shapes are channels first, and a pool's `weight` is `()`."""
    rows, _, *sizes = shape
    plan = _with_fixed_fronts(plan, sizes)
    out_sizes = [axis.output_size(size) for axis, size in zip(plan.axes, sizes, strict=True)]
    neutral = neutral_value(plan, lowest)
    return ShapeInfo(
        plan,
        (rows, *sizes[:ragged]),
        (rows, *out_sizes[:ragged]),
        neutral,
        neutral is None or reads_tails(plan, ragged),
        _costs(plan, shape, weight, groups, rows * math.prod(out_sizes), ragged, host),
    )


def _with_fixed_fronts(plan: Plan, sizes: list[int]) -> Plan:
    axes = list(plan.axes)
    for index, axis in enumerate(axes):
        follows_size = isinstance(axis, SlidingAxis) and isinstance(axis.before, Split)
        if follows_size and not (axis := cast(SlidingAxis, axis)).per_sequence:
            axes[index] = axis._replace(before=axis.front(sizes[index]))
    return plan._replace(axes=tuple(axes))


def _costs(
    plan: Plan, shape: Shape, weight: Shape, groups: int, windows: int, ragged: int, host: HostOps
) -> Costs:
    cells, channels, weights = math.prod(shape), shape[1], math.prod(weight)
    if not weight:
        kernel = [axis.window.kernel for axis in plan.axes if isinstance(axis, SlidingAxis)]
        arithmetic = host.WINDOW_CELL_COST * (
            windows * channels * math.prod(kernel) if kernel else cells
        )
    else:
        is_conv = plan.op == "conv"
        arithmetic = weights * (windows if is_conv else cells // channels)
        arithmetic *= _DEPTHWISE_PRODUCT if groups == channels > 1 else _PRODUCT
        channels = weight[0] if is_conv else weight[1] * groups
    read, write = cells * _COPY, windows * channels * _COPY
    cache_misses = 2 * write if windows * channels > _CELLS_IN_CACHE else 0
    call, move = host.CALL_COST + 2 * weights * _COPY, host.move_cost(shape[0], ragged)
    zero_tails = windows * channels * host.ZERO_TAILS_COST
    return Costs(arithmetic + read + write, cache_misses, read, write, zero_tails, call, move)
