"""When a native kernel can do the padding itself, which saves a copy of the input."""

from torch import Tensor

from rfpad_torch.arrays import Counts, Pads
from rfpad_torch.modes import is_certain


def native_padding(
    x: Tensor, kernel: Counts, stride: Counts, dilation: Counts, pads: Pads
) -> list[int] | None:
    """Return the symmetric padding that gives the same windows as `pads`, or None."""
    for size, k, s, d, (before, after) in zip(
        x.shape[2:], kernel, stride, dilation, pads, strict=True
    ):
        if is_certain(size == 0):
            return None
        room = size + before - (k - 1) * d - 1
        if not (
            is_certain(before == after) or is_certain((room + before) // s == (room + after) // s)
        ):
            return None
    return [before for before, _ in pads]
