"""Pads and output sizes of one axis, for integers, arrays of lengths and symbolic sizes alike."""

from numbers import Integral
from typing import Any

from rfpad.core.axes import Size, SlidingAxis
from rfpad.core.layer import ArgumentError, describe
from rfpad.core.settings import SETTING, BehaviorLike
from rfpad.engine.backend import backend_of, unconverted

__all__ = ["output_size", "pads"]


@unconverted
def pads(
    size: Size,
    kernel: int,
    *,
    stride: int = 1,
    padding: Any = "valid",
    dilation: int = 1,
    behavior: BehaviorLike | None = None,
) -> tuple[Size, Size]:
    """The cells `(before, after)` that an axis of this size is padded with."""
    axis = _axis(size, behavior, padding, kernel=kernel, stride=stride, dilation=dilation)
    size = _widened(size)
    return axis.front(size), axis.back(size)


@unconverted
def output_size(
    size: Size,
    kernel: int,
    *,
    stride: int = 1,
    padding: Any = "valid",
    dilation: int = 1,
    ceil_mode: bool = False,
    behavior: BehaviorLike | None = None,
) -> Size:
    """The number of windows on an axis of this size."""
    window = {"kernel": kernel, "stride": stride, "dilation": dilation}
    return _axis(size, behavior, padding, ceil_mode=ceil_mode, **window).output_size(_widened(size))


def _widened(size: Size) -> Size:
    """In a narrow or unsigned type, the arithmetic would wrap around."""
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
