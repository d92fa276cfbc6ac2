"""Conv and pools on int8 and uint8. Padding is worth the zero point, and sums are exact.

Each op takes a zero point and the arguments of its namesake in `rfpad`. Where that op gives 0,
such as past an output length, a pool here gives the zero point.
"""

import operator
from collections.abc import Callable
from typing import Any, Literal, Unpack, overload

from rfpad import ops
from rfpad.arguments import (
    AvgPoolOptions,
    CommonOptions,
    ConvOptions,
    LengthsLike,
    MaxPoolOptions,
    PaddingLike,
    PaddingMode,
    PerAxis,
    T,
    TensorLike,
)
from rfpad.core.layer import ArgumentError
from rfpad.engine.backend import Backend, Tensor, backend_of, unconverted
from rfpad.engine.batch import guarded
from rfpad.engine.validation import spatial_rank
from rfpad.settings import BehaviorLike

__all__ = ["avg_pool", "conv", "global_avg_pool", "global_max_pool", "max_pool", "requantize"]

_RANGES = {"int8": (-128, 127), "uint8": (0, 255)}
_INT32 = (-(2**31), 2**31 - 1)


@overload
def conv(
    x: T,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    zero_point: int = ...,
    weight_zero_point: int | TensorLike = ...,
    lengths: None = None,
    **options: Unpack[ConvOptions],
) -> T: ...
@overload
def conv(
    x: T,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    zero_point: int = ...,
    weight_zero_point: int | TensorLike = ...,
    lengths: LengthsLike,
    **options: Unpack[ConvOptions],
) -> tuple[T, T]: ...
@unconverted
def conv(
    x: T,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    zero_point: int = 0,
    weight_zero_point: int | TensorLike = 0,
    stride: PerAxis = 1,
    padding: PaddingLike = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    lengths: LengthsLike | None = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> T | tuple[T, T]:
    """Sum `(x - zero_point) * (weight - weight_zero_point)` over each window, in int32.

    Args:
        x: An int8 or uint8 tensor of shape `[batch, channels, *spatial]`.
        weight: An int8 or uint8 kernel, shaped as in `rfpad.conv`.
        bias: One int32 number for each output channel.
        zero_point: The integer that stands for 0 in `x`.
        weight_zero_point: One integer, or one for each output channel.
        stride, padding, dilation, groups: As in `rfpad.conv`.
        padding_mode, lengths, channels_last, behavior: As in `rfpad.conv`.

    Returns:
        The exact sums, as int32. With `lengths`, the pair of it and the length of each output
        sequence.

    Raises:
        ValueError: An argument is invalid, or the zero point is outside the range of the dtype.
        TypeError: A tensor is not int8 or uint8.
        OverflowError: A sum does not fit int32. In traced code it is clamped instead.

    Example:
        >>> x, weight = np.uint8([[[130, 120, 128]]]), np.int8([[[1, 2, 3]]])
        >>> conv(x, weight, zero_point=128, padding="same", behavior=5).tolist()
        [[[-20, -14, -8]]]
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
    float_conv: Callable[..., Any] = ops.conv
    result = float_conv(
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
    y: T = backend.cast(held, "int32")
    return y if lengths is None else (guarded(y, x, lengths, channels_last), result[1])


@unconverted
def requantize(
    sums: T,
    scale: float | TensorLike,
    *,
    zero_point: int = 0,
    dtype: Literal["int8", "uint8"] = "int8",
    channels_last: bool = False,
) -> T:
    """Compute `round(sums * scale) + zero_point`, with ties to even, and clamp it to a dtype.

    Args:
        sums: The int32 result of `conv`.
        scale: One number, or one for each channel. For a conv it is `x_scale * weight_scale /
            y_scale`.
        zero_point: The integer that stands for 0 in the result.
        dtype: The dtype of the result.
        channels_last: Whether the channels are the last axis.

    Returns:
        A tensor with the shape of `sums`.

    Raises:
        ValueError: `scale` has the wrong size, or the zero point is out of range.
        TypeError: `dtype` is another one.

    Example:
        >>> requantize(np.int32([[[-20, 10, 999]]]), 0.25, zero_point=128, dtype="uint8").tolist()
        [[[123, 130, 255]]]
    """
    backend = backend_of(sums)
    spatial_rank(backend, sums)
    sums = backend.cast(sums, "float64")
    scaled = sums * _per_channel(backend, "scale", scale, sums, -1 if channels_last else 1)
    y: T = _narrowed(backend, backend.round(scaled), zero_point, dtype)
    return y


@overload
def max_pool(
    x: T,
    kernel: PerAxis,
    *,
    zero_point: int = ...,
    lengths: None = None,
    **options: Unpack[MaxPoolOptions],
) -> T: ...
@overload
def max_pool(
    x: T,
    kernel: PerAxis,
    *,
    zero_point: int = ...,
    lengths: LengthsLike,
    **options: Unpack[MaxPoolOptions],
) -> tuple[T, T]: ...
@unconverted
def max_pool(
    x: T,
    kernel: PerAxis,
    *,
    zero_point: int = 0,
    stride: PerAxis | None = None,
    padding: PaddingLike = "valid",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    lengths: LengthsLike | None = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> T | tuple[T, T]:
    """Take the maximum of each window.

    Args:
        x: An int8 or uint8 tensor of shape `[batch, channels, *spatial]`.
        zero_point: The integer that stands for 0 in `x`.
        kernel, stride, padding, dilation: As in `rfpad.max_pool`.
        ceil_mode, lengths, channels_last, behavior: As in `rfpad.max_pool`.

    Returns:
        The output, with the dtype, scale and zero point of `x`. With `lengths`, the pair of it and
        the length of each output sequence.

    Raises:
        ValueError: An argument is invalid, or the zero point is outside the range of the dtype.
        TypeError: A tensor is not int8 or uint8.

    Example:
        >>> max_pool(np.uint8([[[3, 9]]]), 2, padding=1, zero_point=5, behavior=2).tolist()
        [[[5, 9]]]
    """
    window = {"kernel": kernel, "stride": stride, "dilation": dilation, "ceil_mode": ceil_mode}
    return _pool(ops.max_pool, x, zero_point, padding, lengths, channels_last, behavior, window)


@overload
def avg_pool(
    x: T,
    kernel: PerAxis,
    *,
    zero_point: int = ...,
    lengths: None = None,
    **options: Unpack[AvgPoolOptions],
) -> T: ...
@overload
def avg_pool(
    x: T,
    kernel: PerAxis,
    *,
    zero_point: int = ...,
    lengths: LengthsLike,
    **options: Unpack[AvgPoolOptions],
) -> tuple[T, T]: ...
@unconverted
def avg_pool(
    x: T,
    kernel: PerAxis,
    *,
    zero_point: int = 0,
    stride: PerAxis | None = None,
    padding: PaddingLike = "valid",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool | None = None,
    lengths: LengthsLike | None = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> T | tuple[T, T]:
    """Compute `round(mean(x - zero_point)) + zero_point` for each window, with ties to even.

    Args:
        x: An int8 or uint8 tensor of shape `[batch, channels, *spatial]`.
        zero_point: The integer that stands for 0 in `x`.
        kernel, stride, padding, dilation: As in `rfpad.avg_pool`.
        ceil_mode, count_include_pad, lengths, channels_last, behavior: As in `rfpad.avg_pool`.

    Returns:
        The output, with the dtype, scale and zero point of `x`. With `lengths`, the pair of it and
        the length of each output sequence.

    Raises:
        ValueError: An argument is invalid, or the zero point is outside the range of the dtype.
        TypeError: A tensor is not int8 or uint8.

    Example:
        >>> avg_pool(np.int8([[[1, 2, 2, 3]]]), 2, behavior=5).tolist()
        [[[2, 2]]]
    """
    window = {"kernel": kernel, "stride": stride, "dilation": dilation, "ceil_mode": ceil_mode}
    window["count_include_pad"] = count_include_pad
    return _pool(ops.avg_pool, x, zero_point, padding, lengths, channels_last, behavior, window)


@overload
def global_max_pool(
    x: T, *, zero_point: int = ..., lengths: None = None, **options: Unpack[CommonOptions]
) -> T: ...
@overload
def global_max_pool(
    x: T, *, zero_point: int = ..., lengths: LengthsLike, **options: Unpack[CommonOptions]
) -> tuple[T, T]: ...
@unconverted
def global_max_pool(
    x: T,
    *,
    zero_point: int = 0,
    padding: PaddingLike = 0,
    lengths: LengthsLike | None = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> T | tuple[T, T]:
    """Take the maximum over all spatial axes, which keep size 1.

    Args:
        x: An int8 or uint8 tensor of shape `[batch, channels, *spatial]`.
        zero_point: The integer that stands for 0 in `x`.
        padding, lengths, channels_last, behavior: As in `rfpad.global_max_pool`.

    Returns:
        The output, with the dtype, scale and zero point of `x`. With `lengths`, the pair of it and
        the length of each output sequence.

    Raises:
        ValueError: An argument is invalid, or the zero point is outside the range of the dtype.
        TypeError: A tensor is not int8 or uint8.

    Example:
        >>> global_max_pool(np.int8([[[-3, -1]]]), behavior=5).tolist()
        [[[-1]]]
    """
    return _pool(ops.global_max_pool, x, zero_point, padding, lengths, channels_last, behavior, {})


@overload
def global_avg_pool(
    x: T, *, zero_point: int = ..., lengths: None = None, **options: Unpack[CommonOptions]
) -> T: ...
@overload
def global_avg_pool(
    x: T, *, zero_point: int = ..., lengths: LengthsLike, **options: Unpack[CommonOptions]
) -> tuple[T, T]: ...
@unconverted
def global_avg_pool(
    x: T,
    *,
    zero_point: int = 0,
    padding: PaddingLike = 0,
    lengths: LengthsLike | None = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> T | tuple[T, T]:
    """Take the mean over all spatial axes, which keep size 1. It is rounded as in `avg_pool`.

    Args:
        x: An int8 or uint8 tensor of shape `[batch, channels, *spatial]`.
        zero_point: The integer that stands for 0 in `x`.
        padding, lengths, channels_last, behavior: As in `rfpad.global_avg_pool`.

    Returns:
        The output, with the dtype, scale and zero point of `x`. With `lengths`, the pair of it and
        the length of each output sequence.

    Raises:
        ValueError: An argument is invalid, or the zero point is outside the range of the dtype.
        TypeError: A tensor is not int8 or uint8.

    Example:
        >>> global_avg_pool(np.int8([[[1, 2, 6]]]), behavior=5).tolist()
        [[[3]]]
    """
    return _pool(ops.global_avg_pool, x, zero_point, padding, lengths, channels_last, behavior, {})


def _pool(
    op: Callable[..., Any],
    x: T,
    zero_point: int,
    padding: PaddingLike,
    lengths: Any,
    channels_last: bool,
    behavior: BehaviorLike | None,
    window: dict[str, Any],
) -> T | tuple[T, T]:
    backend, is_mean = backend_of(x), op in (ops.avg_pool, ops.global_avg_pool)
    common = {"lengths": lengths, "channels_last": channels_last, "behavior": behavior}
    centred = _centred(backend, x, zero_point, "float64" if is_mean else "int32")
    result = op(centred, padding=padding, **window, **common)
    y = result if lengths is None else result[0]
    if is_mean:  # a kernel's last-place error must not tip a tie, so it is rounded off first
        y = backend.round(backend.round(y * 2.0**32) / 2.0**32)
    y = _narrowed(backend, y, zero_point, backend.dtype(x))
    return y if lengths is None else (guarded(y, x, lengths, channels_last), result[1])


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
    """Shape one number, or one for each index of an axis, to broadcast against `like`."""
    value = backend.as_tensor([value] if isinstance(value, (int, float)) else value, like)
    flat, shape = backend.reshape(backend.cast(value, "float64"), [-1]), backend.shape(like)
    count = backend.shape(flat)[0]
    if count != 1 and count != shape[axis]:  # torch.compile cannot trace `in` on symbolic sizes
        raise ArgumentError(name, f"has {count} values. Give one, or {shape[axis]}: one a channel.")
    return backend.reshape(flat, [-1 if i == axis % len(shape) else 1 for i in range(len(shape))])
