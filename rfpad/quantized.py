"""Conv and pools on int8 and uint8. Padding is worth the zero point, and sums are exact.

Beside a zero point, each op takes the arguments of its namesake in `rfpad`. Where that one gives
0, as past an output length, a pool here gives the zero point.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from rfpad import ops
from rfpad.core.layer import ArgumentError
from rfpad.core.settings import BehaviorLike
from rfpad.engine.backend import Backend, Tensor, backend_of, unconverted
from rfpad.engine.validation import spatial_rank
from rfpad.ops import PaddingLike, PerAxis

__all__ = ["avg_pool", "conv", "global_avg_pool", "global_max_pool", "max_pool", "requantize"]

_RANGES = {"int8": (-128, 127), "uint8": (0, 255)}
_INT32 = (-(2**31), 2**31 - 1)


@unconverted
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    zero_point: int = 0,
    weight_zero_point: int | Sequence[int] | Tensor = 0,
    stride: PerAxis = 1,
    padding: PaddingLike = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    lengths: Any = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> Any:
    """The int32 sums of `(x - zero_point) * (weight - weight_zero_point)`, plus an int32 `bias`.

    `weight_zero_point` is one number, or one for each output channel. A sum that int32 cannot hold
    is an error in eager code, and is clamped in traced code.
    """
    backend = backend_of(x)
    weight = backend.as_tensor(weight, x)
    _range_of("weight", backend.dtype(weight))
    weight = backend.cast(weight, "float64")
    points = _per_channel(
        backend, "weight_zero_point", weight_zero_point, weight, -1 if channels_last else 0
    )
    if bias is not None:
        bias = backend.as_tensor(bias, backend.as_index(0, x))
        if "int" not in backend.dtype(bias):
            raise TypeError(f"bias is {backend.dtype(bias)}. Quantize it to int32.")
        bias = backend.cast(bias, "float64")
    # Every backend convolves float64, which holds these sums exactly.
    result = ops.conv(
        _centred(backend, x, zero_point, "float64"),
        weight - points,
        bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        padding_mode=padding_mode,
        lengths=lengths,
        channels_last=channels_last,
        behavior=behavior,
    )
    sums = backend.round(result if lengths is None else result[0])
    held = backend.clip(sums, *_INT32)
    lost = backend.total(abs(sums - held), range(len(backend.shape(sums))))
    if backend.to_list(backend.reshape(lost, [])):
        raise OverflowError(
            "a sum does not fit int32. Split the input channels over several convs."
        )
    y = backend.cast(held, "int32")
    return y if lengths is None else (y, result[1])


@unconverted
def requantize(
    sums: Tensor,
    scale: float | Sequence[float] | Tensor,
    *,
    zero_point: int = 0,
    dtype: str = "int8",
    channels_last: bool = False,
) -> Tensor:
    """`round(sums * scale) + zero_point`, with ties to even, clamped to `"int8"` or `"uint8"`.

    For a conv, `scale` is `x_scale * weight_scale / y_scale`: one number, or one for each channel.
    """
    backend = backend_of(sums)
    spatial_rank(backend, sums)
    sums = backend.cast(sums, "float64")
    scaled = sums * _per_channel(backend, "scale", scale, sums, -1 if channels_last else 1)
    return _narrowed(backend, backend.round(scaled), zero_point, dtype)


@unconverted
def max_pool(
    x: Tensor,
    kernel: PerAxis,
    *,
    zero_point: int = 0,
    stride: PerAxis | None = None,
    padding: PaddingLike = "valid",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    lengths: Any = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> Any:
    """The max of each window, at the input's scale and zero point."""
    window = {"kernel": kernel, "stride": stride, "dilation": dilation, "ceil_mode": ceil_mode}
    return _pool(ops.max_pool, x, zero_point, padding, lengths, channels_last, behavior, window)


@unconverted
def avg_pool(
    x: Tensor,
    kernel: PerAxis,
    *,
    zero_point: int = 0,
    stride: PerAxis | None = None,
    padding: PaddingLike = "valid",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool | None = None,
    lengths: Any = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> Any:
    """`round(mean(x - zero_point)) + zero_point` for each window, with ties to even."""
    window = {"kernel": kernel, "stride": stride, "dilation": dilation, "ceil_mode": ceil_mode}
    window["count_include_pad"] = count_include_pad
    return _pool(ops.avg_pool, x, zero_point, padding, lengths, channels_last, behavior, window)


@unconverted
def global_max_pool(
    x: Tensor,
    *,
    zero_point: int = 0,
    padding: PaddingLike = 0,
    lengths: Any = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> Any:
    """The max over the spatial axes, at the input's scale and zero point."""
    return _pool(ops.global_max_pool, x, zero_point, padding, lengths, channels_last, behavior, {})


@unconverted
def global_avg_pool(
    x: Tensor,
    *,
    zero_point: int = 0,
    padding: PaddingLike = 0,
    lengths: Any = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> Any:
    """The mean over the spatial axes, rounded as in `avg_pool`."""
    return _pool(ops.global_avg_pool, x, zero_point, padding, lengths, channels_last, behavior, {})


def _pool(
    op: Callable[..., Any],
    x: Tensor,
    zero_point: int,
    padding: PaddingLike,
    lengths: Any,
    channels_last: bool,
    behavior: BehaviorLike | None,
    window: dict[str, Any],
) -> Any:
    backend, is_mean = backend_of(x), op in (ops.avg_pool, ops.global_avg_pool)
    common = {"lengths": lengths, "channels_last": channels_last, "behavior": behavior}
    centred = _centred(backend, x, zero_point, "float64" if is_mean else "int32")
    result = op(centred, padding=padding, **window, **common)
    y = result if lengths is None else result[0]
    if is_mean:  # a kernel's last-place error must not tip a tie, so it is rounded off first
        y = backend.round(backend.round(y * 2.0**32) / 2.0**32)
    y = _narrowed(backend, y, zero_point, backend.dtype(x))
    return y if lengths is None else (y, result[1])


def _range_of(name: str, dtype: str) -> tuple[int, int]:
    if dtype not in _RANGES:
        raise TypeError(f'{name} is {dtype}. Use "int8" or "uint8".')
    return _RANGES[dtype]


def _zero_point(value: Any, name: str, dtype: str) -> int:
    (low, high), point = _range_of(name, dtype), operator.index(value)
    if not low <= point <= high:
        raise ArgumentError("zero_point", f"is {point}. For {dtype}, use {low} to {high}.")
    return point


def _centred(backend: Backend, x: Tensor, zero_point: int, wide: str) -> Tensor:
    return backend.cast(x, wide) - _zero_point(zero_point, "x", backend.dtype(x))


def _narrowed(backend: Backend, centred: Tensor, zero_point: int, dtype: str) -> Tensor:
    point = _zero_point(zero_point, "dtype", dtype)
    low, high = _RANGES[dtype]
    return backend.cast(backend.clip(centred, low - point, high - point) + point, dtype)


def _per_channel(backend: Backend, name: str, value: Any, like: Tensor, axis: int) -> Tensor:
    """One number, or one for each index of an axis, as float64 that broadcasts against `like`."""
    value = backend.as_tensor([value] if isinstance(value, (int, float)) else value, like)
    flat, shape = backend.reshape(backend.cast(value, "float64"), [-1]), backend.shape(like)
    count = backend.shape(flat)[0]
    if count != 1 and count != shape[axis]:  # torch.compile cannot trace `in` on symbolic sizes
        raise ArgumentError(name, f"has {count} values. Give one, or {shape[axis]}: one a channel.")
    return backend.reshape(flat, [-1 if i == axis % len(shape) else 1 for i in range(len(shape))])
