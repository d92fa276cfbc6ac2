"""Follows the zeros of a `Pad` node to the next pool, into which a runtime may merge them."""

import sys

import numpy as np

from rfpad.upgrade.readers.onnx.node import ResolvedNode
from rfpad.upgrade.readers.onnx.values import most_zeros_added

_UNKNOWN_WIDTH = sys.maxsize
_REMOVABLE = {
    *("Identity", "Dropout", "Cast", "CastLike", "Transpose", "Reshape", "Squeeze", "Unsqueeze"),
    *("Slice", "Expand", "Concat", "Add", "Sub", "Mul", "Div"),
    *("QuantizeLinear", "DequantizeLinear"),
}
"""An optimizer may remove or move these nodes, so that a `Pad` comes to stand next to a pool."""


def pad_widths(node: ResolvedNode) -> list[int] | None:
    """Return a `Pad` node's widths, or None if they are computed."""
    widths = node.integers("pads") if node.opset < 11 else node.input(1).constant
    return None if widths is None else [int(cells) for cells in np.ravel(widths)]


def zeros_added(node: ResolvedNode) -> int | None:
    """Return how many zeros `Pad` nodes may have added to one end of an axis of the output.

    None means that the output does not come from a `Pad`. Even one that adds nothing is merged.
    """
    if node.op != "Pad":
        return most_zeros_added(node.inputs) if node.op in _REMOVABLE else None
    earlier, fill = node.input(0).zeros_added, node.input(2).constant
    is_other_value = node.number("value", 0) != 0 or (fill is not None and fill.any())
    if node.text("mode", "constant") != "constant" or is_other_value:
        return earlier
    widths = pad_widths(node)
    own = _UNKNOWN_WIDTH if widths is None else max([0, *widths])
    return own + (earlier or 0)


def least_sizes(node: ResolvedNode) -> tuple[int, ...]:
    """Return the least size of each axis of a padded output, or `()` if nothing is known."""
    if node.op == "Transpose" and (before := node.input(0).least_sizes):
        order = node.integers("perm")
        return tuple(before[i] for i in order) if sorted(order) == [*range(len(before))] else ()
    if node.op != "Pad" or node.given(3) is not None:  # that input names the padded axes
        return ()
    widths = pad_widths(node)
    if widths is None or len(widths) % 2:
        return ()
    return tuple(max(1, 1 + int(cells)) for cells in np.reshape(widths, (2, -1)).sum(0))
