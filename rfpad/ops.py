"""The ops. The type of `x` picks the backend; the result has its type, dtype and device.

Every op takes three arguments beside its own:

- `lengths`: a tensor or list, `[batch]` for the first spatial axis or `[batch, n]` for the first
  n. With it an op returns `(y, out_lengths)`, otherwise `y`.
- `channels_last`: `x` is `[batch, *spatial, channels]` rather than `[batch, channels, *spatial]`.
- `behavior`: a version, its text or a `Behavior`, for this call alone.
"""

import functools
from collections.abc import Sequence
from typing import Any

from rfpad import engine
from rfpad.core import advice
from rfpad.core.layer import Layer, describe
from rfpad.core.settings import SETTING, BehaviorLike
from rfpad.engine.backend import Tensor, unconverted
from rfpad.engine.validation import kernel_of, ragged_rank, spatial_rank, spatial_sizes

PerAxis = int | Sequence[int]
PaddingLike = str | int | Sequence[str | int | Sequence[int]]


@unconverted
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: PaddingLike = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    lengths: Any = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> Any:
    """Convolve `x`, without flipping the kernel.

    `weight` is `[out, in/groups, *kernel]`, or `[*kernel, in/groups, out]` with `channels_last`.
    `padding_mode` is `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`; padding wider than a
    sequence goes on repeating it.
    """
    own = {"stride": stride, "dilation": dilation, "groups": groups, "padding_mode": padding_mode}
    return call("conv", x, padding, own, lengths, channels_last, behavior, weight, bias)


@unconverted
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: PaddingLike = "valid",
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    lengths: Any = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> Any:
    """Run a transposed conv.

    `weight` is `[in, out/groups, *kernel]`, or `[*kernel, out/groups, in]` with `channels_last`.
    Padding in numbers crops the full result, and `output_padding` then adds cells at its end.
    A named padding gives `size * stride` cells, and takes no `output_padding`.
    """
    own = {"stride": stride, "dilation": dilation, "groups": groups}
    own["output_padding"] = output_padding
    return call("conv_transpose", x, padding, own, lengths, channels_last, behavior, weight, bias)


@unconverted
def max_pool(
    x: Tensor,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PaddingLike = "valid",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    lengths: Any = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> Any:
    """Take the max of each window, of floats or integers. The stride defaults to the kernel."""
    own = {"kernel": kernel, "stride": stride, "dilation": dilation, "ceil_mode": ceil_mode}
    return call("max_pool", x, padding, own, lengths, channels_last, behavior)


@unconverted
def avg_pool(
    x: Tensor,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PaddingLike = "valid",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool | None = None,
    lengths: Any = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> Any:
    """Take the mean of each window. The stride defaults to the kernel.

    `count_include_pad=None` leaves it to the behavior whether padding counts.
    """
    own = {"kernel": kernel, "stride": stride, "dilation": dilation, "ceil_mode": ceil_mode}
    own["count_include_pad"] = count_include_pad
    return call("avg_pool", x, padding, own, lengths, channels_last, behavior)


@unconverted
def global_max_pool(
    x: Tensor,
    *,
    padding: PaddingLike = 0,
    lengths: Any = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> Any:
    """Take the max over the spatial axes, which stay, of size 1. Only version 1 reads `padding`."""
    return call("global_max_pool", x, padding, {}, lengths, channels_last, behavior)


@unconverted
def global_avg_pool(
    x: Tensor,
    *,
    padding: PaddingLike = 0,
    lengths: Any = None,
    channels_last: bool = False,
    behavior: BehaviorLike | None = None,
) -> Any:
    """Take the mean over the spatial axes, which stay as size 1. Only version 1 reads `padding`."""
    return call("global_avg_pool", x, padding, {}, lengths, channels_last, behavior)


def call(
    op: str,
    x: Tensor,
    padding: PaddingLike,
    own: dict[str, Any],
    lengths: Any,
    channels_last: bool,
    behavior: BehaviorLike | None,
    weight: Tensor = None,
    bias: Tensor = None,
) -> Any:
    """Run an op with its `own` arguments, under the behavior that holds for this call."""
    backend = engine.backend_of(x)
    is_eager = not backend.is_tracing()
    if not is_eager and (escape := backend.graph_escape()):
        return escape(call, op, x, padding, own, lengths, channels_last, behavior, weight, bias)
    rank = spatial_rank(backend, x)
    if op.startswith("conv"):
        weight = backend.as_tensor(weight, x)
        own = {**own, "kernel": kernel_of(backend, weight, rank, channels_last)}
    layer = (_described if is_eager else describe)(op, rank, padding=padding, **own)
    if behavior is None:
        chosen, pinned = SETTING.choice()
    else:
        is_spelt = is_eager and type(behavior) in (int, str)
        chosen, pinned = _resolved(behavior) if is_spelt else SETTING.resolve(behavior), True
    site = advice.call_site() if behavior is None and is_eager else None
    if site is not None:
        advice.watch_recomputation(layer, chosen, site, recomputing=backend.is_recomputing())
    y, out_lengths = engine.run(
        layer, chosen, x, weight, bias, lengths, channels_last=channels_last
    )
    if site is not None and not pinned:
        ragged = 0 if lengths is None else ragged_rank(backend.shape(out_lengths))
        sizes = spatial_sizes(backend, x, channels_last)
        advice.warn_if_unpinned(layer, chosen, sizes, ragged, site)
    return y if lengths is None else (y, out_lengths)


def _described(op: str, rank: int, **arguments: Any) -> Layer:
    """`describe`, remembered for plain arguments. A key would take `(True,)` for `(1,)`."""
    for value in arguments.values():
        kind = type(value)
        if kind not in _SCALARS and not (kind is tuple and set(map(type, value)) == {int}):
            return describe(op, rank, **arguments)
    return _remembered(op, rank, **arguments)


_SCALARS = (int, str, bool, type(None))
_remembered = functools.lru_cache(maxsize=4096, typed=True)(describe)
_resolved = functools.lru_cache(maxsize=256, typed=True)(SETTING.resolve)
