"""Pads and output sizes of one axis, for integers, arrays of lengths and symbolic sizes alike."""

from numbers import Integral
from typing import Any, TypeVar

from rfpad.arguments import PaddingLike
from rfpad.core.axes import Size, SlidingAxis
from rfpad.core.layer import ArgumentError, describe
from rfpad.engine.backend import backend_of, unconverted
from rfpad.settings import SETTING, BehaviorLike

__all__ = ["output_size", "pads"]

S = TypeVar("S")


@unconverted
def pads(
    size: Size,
    kernel: int,
    *,
    stride: int = 1,
    padding: PaddingLike = "valid",
    dilation: int = 1,
    behavior: BehaviorLike | None = None,
) -> tuple[Size, Size]:
    """Return how many cells of padding a conv or pool adds to one axis.

    Args:
        size: The axis's size: an integer, an array or tensor of lengths, or a symbolic size.
        kernel: The window's size.
        stride: The step between windows.
        padding: A name, a number of cells for both ends, or a pair `(before, after)`.
        dilation: The step between the cells of one window.
        behavior: A version, its text or a `Behavior`. By default it is the behavior in force.

    Returns:
        The pair `(before, after)`. Padding that does not depend on the size is a plain integer.

    Raises:
        ValueError: An argument is invalid. The message names it.

    Example:
        >>> pads(4, 3, stride=2, padding="same", behavior=5)
        (1, 0)
        >>> pads(4, 3, stride=2, padding="same", behavior=4)
        (0, 1)
    """
    axis = _axis(size, behavior, padding, kernel=kernel, stride=stride, dilation=dilation)
    size = _widened(size)
    return axis.front(size), axis.back(size)


@unconverted
def output_size(
    size: S,
    kernel: int,
    *,
    stride: int = 1,
    padding: PaddingLike = "valid",
    dilation: int = 1,
    ceil_mode: bool = False,
    behavior: BehaviorLike | None = None,
) -> S:
    """Return the number of outputs that a conv or pool has on one axis.

    Args:
        size: The axis's size: an integer, an array or tensor of lengths, or a symbolic size.
        kernel: The window's size.
        stride: The step between windows.
        padding: A name, a number of cells for both ends, or a pair `(before, after)`.
        dilation: The step between the cells of one window.
        ceil_mode: Whether to add a last window that hangs over the end, as in torch.
        behavior: A version, its text or a `Behavior`. By default it is the behavior in force.

    Returns:
        The number of windows, in the same form as `size`. It is 0 if no window fits.

    Raises:
        ValueError: An argument is invalid. The message names it.

    Example:
        >>> output_size(np.array([9, 2]), 3, stride=2, behavior=5).tolist()
        [4, 0]
    """
    window = {"kernel": kernel, "stride": stride, "dilation": dilation}
    axis = _axis(size, behavior, padding, ceil_mode=ceil_mode, **window)
    count: S = axis.output_size(_widened(size))
    return count


def _widened(size: Size) -> Size:
    """Widen a narrow or unsigned integer type, in which the arithmetic would wrap around."""
    dtype = "" if isinstance(size, int) else str(getattr(size, "dtype", ""))
    if not any(narrow in dtype for narrow in ("uint", "int8", "int16")):
        return size
    return int(size) if isinstance(size, Integral) else backend_of(size).as_index(size, size)


def _axis(size: Size, behavior: BehaviorLike | None, padding: Any, **window: Any) -> SlidingAxis:
    if isinstance(size, int) and size < 0:
        raise ArgumentError("size", f"is {size}. Use 0 or more.")
    if isinstance(padding, (list, tuple)) and len(padding) == 2:
        padding = [padding]  # with one axis, a pair can only be (before, after)
    op = "max_pool" if window.get("ceil_mode") else "conv"
    chosen = SETTING.current() if behavior is None else SETTING.resolve(behavior)
    axis = chosen.plan(describe(op, 1, padding=padding, **window)).axes[0]
    assert isinstance(axis, SlidingAxis)
    return axis
