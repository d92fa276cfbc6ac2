"""Conv and pool for NumPy, torch and TensorFlow. The type of `x` picks the backend."""

import functools
from typing import Any, Unpack, overload

from rfpad import advice, engine
from rfpad.arguments import (
    AvgPoolOptions,
    CommonOptions,
    ConvOptions,
    ConvTransposeOptions,
    LengthsLike,
    MaxPoolOptions,
    PaddingLike,
    PaddingMode,
    PerAxis,
    T,
    TensorLike,
)
from rfpad.core.layer import Layer, describe
from rfpad.engine.backend import Tensor, unconverted
from rfpad.engine.batch import guarded
from rfpad.engine.validation import kernel_of, ragged_rank, spatial_rank, spatial_sizes
from rfpad.settings import SETTING, BehaviorLike


@overload
def conv(
    x: T,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    lengths: None = None,
    **options: Unpack[ConvOptions],
) -> T: ...
@overload
def conv(
    x: T,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    lengths: LengthsLike,
    **options: Unpack[ConvOptions],
) -> tuple[T, T]: ...
@unconverted
def conv(
    x: T,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: PaddingLike = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    lengths: LengthsLike | None = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> T | tuple[T, T]:
    """Convolve a batch with a kernel, which is not flipped.

    Args:
        x: A NumPy array, torch tensor or TensorFlow tensor of shape `[batch, channels, *spatial]`,
            with one to three spatial axes.
        weight: The kernel, of shape `[out, in / groups, *kernel]`. With `channels_last`, it is
            `[*kernel, in / groups, out]`.
        bias: One number for each output channel.
        stride: The step between windows, for all spatial axes or for each.
        padding: A number of cells for both ends, or one of `"valid"`, `"same"`, `"same_upper"`,
            `"same_lower"`, `"same_static"` and `"causal"`. A list gives one for each axis, and may
            hold `(before, after)` pairs.
        dilation: The step between the cells of one window, for all spatial axes or for each.
        groups: The number of equal groups of channels. Each output reads only its own group.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`. Padding that is wider
            than a sequence goes on repeating it.
        lengths: The real length of each sequence in a padded batch: `[batch]` for the first spatial
            axis, or `[batch, n]` for the first n. They affect `y` only from version 4.
        channels_last: Whether `x` and the result are `[batch, *spatial, channels]`.
        behavior: A version, its text or a `Behavior`, for this call only. By default it is the
            behavior in force.

    Returns:
        The output `y`, with the type, dtype and device of `x`. With `lengths`, the pair of it and
        the length of each output sequence.

    Raises:
        ValueError: An argument, a shape or a length is invalid. The message names it.
        TypeError: `x` is not a tensor, or a tensor has the wrong dtype.

    Example:
        >>> x, weight = np.float32([[[1, 2, 3]], [[4, 5, 99]]]), np.ones((1, 1, 3), np.float32)
        >>> y, out_lengths = rfpad.conv(x, weight, padding="same", lengths=[3, 2], behavior=5)
        >>> y.tolist(), out_lengths.tolist()
        ([[[3.0, 6.0, 5.0]], [[9.0, 9.0, 0.0]]], [3, 2])
    """
    own = {"stride": stride, "dilation": dilation, "groups": groups, "padding_mode": padding_mode}
    return call("conv", x, padding, own, lengths, channels_last, behavior, weight, bias)


@overload
def conv_transpose(
    x: T,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    lengths: None = None,
    **options: Unpack[ConvTransposeOptions],
) -> T: ...
@overload
def conv_transpose(
    x: T,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    lengths: LengthsLike,
    **options: Unpack[ConvTransposeOptions],
) -> tuple[T, T]: ...
@unconverted
def conv_transpose(
    x: T,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: PaddingLike = "valid",
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    lengths: LengthsLike | None = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> T | tuple[T, T]:
    """Run a transposed conv, in which each input cell adds a scaled kernel to the output.

    Args:
        x: A NumPy array, torch tensor or TensorFlow tensor of shape `[batch, channels, *spatial]`,
            with one to three spatial axes.
        weight: The kernel, of shape `[in, out / groups, *kernel]`. With `channels_last`, it is
            `[*kernel, out / groups, in]`.
        bias: One number for each output channel.
        stride: The step in the output between neighbouring input cells.
        padding: The cells to crop from the full result, written as for `conv`. The `"same"` names
            and `"causal"` give `size * stride` cells.
        output_padding: The cells to add at the end. It needs a `padding` in numbers.
        dilation: The step between the cells of one window, for all spatial axes or for each.
        groups: The number of equal groups of channels. Each output reads only its own group.
        lengths: The real length of each sequence in a padded batch: `[batch]` for the first spatial
            axis, or `[batch, n]` for the first n. They affect `y` only from version 4.
        channels_last: Whether `x` and the result are `[batch, *spatial, channels]`.
        behavior: A version, its text or a `Behavior`, for this call only. By default it is the
            behavior in force.

    Returns:
        The output `y`, with the type, dtype and device of `x`. With `lengths`, the pair of it and
        the length of each output sequence.

    Raises:
        ValueError: An argument, a shape or a length is invalid. The message names it.
        TypeError: `x` is not a tensor, or a tensor has the wrong dtype.

    Example:
        >>> x, weight = np.float32([[[1, 2]]]), np.ones((1, 1, 3), np.float32)
        >>> rfpad.conv_transpose(x, weight, stride=2, behavior=5).tolist()
        [[[1.0, 1.0, 3.0, 2.0, 2.0]]]
    """
    own = {"stride": stride, "dilation": dilation, "groups": groups}
    own["output_padding"] = output_padding
    return call("conv_transpose", x, padding, own, lengths, channels_last, behavior, weight, bias)


@overload
def max_pool(
    x: T, kernel: PerAxis, *, lengths: None = None, **options: Unpack[MaxPoolOptions]
) -> T: ...
@overload
def max_pool(
    x: T, kernel: PerAxis, *, lengths: LengthsLike, **options: Unpack[MaxPoolOptions]
) -> tuple[T, T]: ...
@unconverted
def max_pool(
    x: T,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PaddingLike = "valid",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    lengths: LengthsLike | None = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> T | tuple[T, T]:
    """Take the maximum of each window, of floats or of integers.

    Before version 3, padding is zeros, which can win the maximum. From then on it never wins.

    Args:
        x: A NumPy array, torch tensor or TensorFlow tensor of shape `[batch, channels, *spatial]`,
            with one to three spatial axes.
        kernel: The window's size, for all spatial axes or for each.
        stride: The step between windows, for all spatial axes or for each. By default it is the
            kernel's size.
        padding: A number of cells for both ends, or one of `"valid"`, `"same"`, `"same_upper"`,
            `"same_lower"`, `"same_static"` and `"causal"`. A list gives one for each axis, and may
            hold `(before, after)` pairs.
        dilation: The step between the cells of one window, for all spatial axes or for each.
        ceil_mode: Whether to add a last window that hangs over the end, as in torch.
        lengths: The real length of each sequence in a padded batch: `[batch]` for the first spatial
            axis, or `[batch, n]` for the first n. They affect `y` only from version 4.
        channels_last: Whether `x` and the result are `[batch, *spatial, channels]`.
        behavior: A version, its text or a `Behavior`, for this call only. By default it is the
            behavior in force.

    Returns:
        The output `y`, with the type, dtype and device of `x`. With `lengths`, the pair of it and
        the length of each output sequence.

    Raises:
        ValueError: An argument, a shape or a length is invalid. The message names it.
        TypeError: `x` is not a tensor, or a tensor has the wrong dtype.

    Example:
        >>> x = np.float32([[[-1, -2]]])
        >>> rfpad.max_pool(x, 2, padding=1, behavior=5).tolist()
        [[[-1.0, -2.0]]]
        >>> rfpad.max_pool(x, 2, padding=1, behavior=2).tolist()
        [[[0.0, 0.0]]]
    """
    own = {"kernel": kernel, "stride": stride, "dilation": dilation, "ceil_mode": ceil_mode}
    return call("max_pool", x, padding, own, lengths, channels_last, behavior)


@overload
def avg_pool(
    x: T, kernel: PerAxis, *, lengths: None = None, **options: Unpack[AvgPoolOptions]
) -> T: ...
@overload
def avg_pool(
    x: T, kernel: PerAxis, *, lengths: LengthsLike, **options: Unpack[AvgPoolOptions]
) -> tuple[T, T]: ...
@unconverted
def avg_pool(
    x: T,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PaddingLike = "valid",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool | None = None,
    lengths: LengthsLike | None = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> T | tuple[T, T]:
    """Take the mean of each window.

    Args:
        x: A NumPy array, torch tensor or TensorFlow tensor of shape `[batch, channels, *spatial]`,
            with one to three spatial axes.
        kernel: The window's size, for all spatial axes or for each.
        stride: The step between windows, for all spatial axes or for each. By default it is the
            kernel's size.
        padding: A number of cells for both ends, or one of `"valid"`, `"same"`, `"same_upper"`,
            `"same_lower"`, `"same_static"` and `"causal"`. A list gives one for each axis, and may
            hold `(before, after)` pairs.
        dilation: The step between the cells of one window, for all spatial axes or for each.
        ceil_mode: Whether to add a last window that hangs over the end, as in torch.
        count_include_pad: Whether padding counts in the mean. By default it does before version 3,
            and does not from then on.
        lengths: The real length of each sequence in a padded batch: `[batch]` for the first spatial
            axis, or `[batch, n]` for the first n. They affect `y` only from version 4.
        channels_last: Whether `x` and the result are `[batch, *spatial, channels]`.
        behavior: A version, its text or a `Behavior`, for this call only. By default it is the
            behavior in force.

    Returns:
        The output `y`, with the type, dtype and device of `x`. With `lengths`, the pair of it and
        the length of each output sequence.

    Raises:
        ValueError: An argument, a shape or a length is invalid. The message names it.
        TypeError: `x` is not a tensor, or a tensor has the wrong dtype.

    Example:
        >>> x = np.float32([[[2, 4]]])
        >>> rfpad.avg_pool(x, 2, padding=1, behavior=5).tolist()
        [[[2.0, 4.0]]]
        >>> rfpad.avg_pool(x, 2, padding=1, count_include_pad=True, behavior=5).tolist()
        [[[1.0, 2.0]]]
    """
    own = {"kernel": kernel, "stride": stride, "dilation": dilation, "ceil_mode": ceil_mode}
    own["count_include_pad"] = count_include_pad
    return call("avg_pool", x, padding, own, lengths, channels_last, behavior)


@overload
def global_max_pool(x: T, *, lengths: None = None, **options: Unpack[CommonOptions]) -> T: ...
@overload
def global_max_pool(
    x: T, *, lengths: LengthsLike, **options: Unpack[CommonOptions]
) -> tuple[T, T]: ...
@unconverted
def global_max_pool(
    x: T,
    *,
    padding: PaddingLike = 0,
    lengths: LengthsLike | None = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> T | tuple[T, T]:
    """Take the maximum over all spatial axes.

    Args:
        x: A NumPy array, torch tensor or TensorFlow tensor of shape `[batch, channels, *spatial]`,
            with one to three spatial axes.
        padding: A number of cells, for all axes or for each. Only version 1 uses it, to move the
            window towards the front.
        lengths: The real length of each sequence in a padded batch: `[batch]` for the first spatial
            axis, or `[batch, n]` for the first n. They affect `y` only from version 4.
        channels_last: Whether `x` and the result are `[batch, *spatial, channels]`.
        behavior: A version, its text or a `Behavior`, for this call only. By default it is the
            behavior in force.

    Returns:
        The output `y`, with the type, dtype and device of `x`, and size 1 on each spatial axis.
        With `lengths`, the pair of it and the length of each output sequence.

    Raises:
        ValueError: An argument, a shape or a length is invalid. The message names it.
        TypeError: `x` is not a tensor, or a tensor has the wrong dtype.

    Example:
        >>> y, _ = rfpad.global_max_pool(np.float32([[[1, 2, 99]]]), lengths=[2], behavior=5)
        >>> y.tolist()
        [[[2.0]]]
    """
    return call("global_max_pool", x, padding, {}, lengths, channels_last, behavior)


@overload
def global_avg_pool(x: T, *, lengths: None = None, **options: Unpack[CommonOptions]) -> T: ...
@overload
def global_avg_pool(
    x: T, *, lengths: LengthsLike, **options: Unpack[CommonOptions]
) -> tuple[T, T]: ...
@unconverted
def global_avg_pool(
    x: T,
    *,
    padding: PaddingLike = 0,
    lengths: LengthsLike | None = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> T | tuple[T, T]:
    """Take the mean over all spatial axes.

    Args:
        x: A NumPy array, torch tensor or TensorFlow tensor of shape `[batch, channels, *spatial]`,
            with one to three spatial axes.
        padding: A number of cells, for all axes or for each. Only version 1 uses it, to move the
            window towards the front.
        lengths: The real length of each sequence in a padded batch: `[batch]` for the first spatial
            axis, or `[batch, n]` for the first n. They affect `y` only from version 4.
        channels_last: Whether `x` and the result are `[batch, *spatial, channels]`.
        behavior: A version, its text or a `Behavior`, for this call only. By default it is the
            behavior in force.

    Returns:
        The output `y`, with the type, dtype and device of `x`, and size 1 on each spatial axis.
        With `lengths`, the pair of it and the length of each output sequence.

    Raises:
        ValueError: An argument, a shape or a length is invalid. The message names it.
        TypeError: `x` is not a tensor, or a tensor has the wrong dtype.

    Example:
        >>> y, _ = rfpad.global_avg_pool(np.float32([[[1, 2, 99]]]), lengths=[2], behavior=5)
        >>> y.tolist()
        [[[1.5]]]
    """
    return call("global_avg_pool", x, padding, {}, lengths, channels_last, behavior)


def call(
    op: str,
    x: T,
    padding: PaddingLike,
    own: dict[str, Any],
    lengths: Any,
    channels_last: bool,
    behavior: BehaviorLike | None,
    weight: Tensor = None,
    bias: Tensor = None,
) -> T | tuple[T, T]:
    """Run an op with its `own` arguments, under the behavior that holds for this call."""
    backend = engine.backend_of(x)
    is_eager = not backend.is_tracing()
    if not is_eager and (escape := backend.graph_escape()):
        done: T = escape(call, op, x, padding, own, lengths, channels_last, behavior, weight, bias)
        return done
    rank = spatial_rank(backend, x)
    if op.startswith("conv"):
        weight = backend.as_tensor(weight, x)
        bias = None if bias is None else backend.as_tensor(bias, x)
        own = {**own, "kernel": kernel_of(backend, weight, rank, channels_last)}
    layer = (_described if is_eager else describe)(op, rank, padding=padding, **own)
    if behavior is None:
        chosen, pinned = SETTING.choice()
    else:
        is_spelt = is_eager and type(behavior) in (int, str)
        chosen, pinned = _resolved(behavior) if is_spelt else SETTING.resolve(behavior), True
    if lengths is not None and not pinned:
        advice.refuse_to_ignore_lengths(layer, chosen)
    y, out_lengths = engine.run(
        layer, chosen, x, weight, bias, lengths, channels_last=channels_last
    )
    if is_eager and not pinned:
        ragged = 0 if lengths is None else ragged_rank(backend.shape(out_lengths))
        sizes = spatial_sizes(backend, x, channels_last)
        advice.warn_if_unpinned(layer, chosen, sizes, ragged, advice.call_site())
    return y if lengths is None else (guarded(y, x, lengths, channels_last), out_lengths)


def _described(op: str, rank: int, **arguments: Any) -> Layer:
    """Call `describe`, with a cache for plain arguments only: its key mistakes `True` for 1."""
    for value in arguments.values():
        kind = type(value)
        if kind not in _SCALARS and not (kind is tuple and set(map(type, value)) == {int}):
            return describe(op, rank, **arguments)
    return _remembered(op, rank, **arguments)


_SCALARS = (int, str, bool, type(None))
_remembered = functools.lru_cache(maxsize=4096, typed=True)(describe)
_resolved = functools.lru_cache(maxsize=256, typed=True)(SETTING.resolve)
