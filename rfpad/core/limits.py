"""The largest layers that the checker reads from a file. Ops themselves have no limits."""

import math

from rfpad.core.layer import ArgumentError, Layer

MAX_SPAN = 16_384
"""For a kernel, a stride, a dilated window and a padding, on one axis."""
MAX_KERNEL_CELLS = 2**20
MAX_SIZE = 2**31 - 1
MAX_WITNESS_CELLS = 2**19
"""A larger fixed input is shown by a smaller one with the same edges."""


def check_limits(layer: Layer, sizes: tuple[int | None, ...]) -> None:
    """Raise `ArgumentError` for a layer past a limit."""
    pads = [cells for pad in layer.padding if not isinstance(pad, str) for cells in pad]
    for argument, values, limit, unit in (
        ("kernel", layer.kernel, MAX_SPAN, ""),
        ("kernel", [math.prod(layer.kernel)], MAX_KERNEL_CELLS, " cells in all"),
        ("stride", layer.stride, MAX_SPAN, ""),
        ("dilation", layer.dilation, MAX_SPAN, ""),
        ("dilation", [window.span for window in layer.windows], MAX_SPAN, " cells in one window"),
        ("padding", pads, MAX_SPAN, ""),
        ("output_padding", layer.output_padding, MAX_SPAN, ""),
        ("size", [size for size in sizes if size is not None], MAX_SIZE, ""),
    ):
        if max(values, default=0) > limit:
            raise ArgumentError(
                argument, f"is past the checker's limit of {limit}{unit}. Use a smaller one."
            )
