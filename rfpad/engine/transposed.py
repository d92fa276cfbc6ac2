"""The transposed conv: the full result, cropped or extended to the plan's size."""

from typing import cast

from rfpad.core.axes import TransposedAxis
from rfpad.core.plan import Plan
from rfpad.engine.backend import Tensor
from rfpad.engine.batch import MaskedBatch, widened


def conv_transpose(
    plan: Plan, batch: MaskedBatch, weight: Tensor, bias: Tensor | None, groups: int
) -> Tensor:
    backend, axes = batch.backend, cast("tuple[TransposedAxis, ...]", plan.axes)
    x = batch.fill(batch.x, batch.lengths, 0)
    x = backend.pad(x, [(0, backend.excess(1 - size)) for size in batch.sizes], 0)
    windows = [axis.window for axis in axes]
    stride, dilation = [w.stride for w in windows], [w.dilation for w in windows]
    y = backend.conv_transpose(x, weight, stride, dilation, groups)
    past_full = [axis.crop + axis.extra + axis.window.stride - axis.window.span for axis in axes]
    y = backend.pad(y, [(0, max(0, cells)) for cells in past_full], 0)
    for index, (axis, size) in enumerate(zip(axes, batch.sizes, strict=True)):
        y = backend.crop(y, batch.first_axis + index, axis.crop, axis.output_size(size))
    if bias is None:
        return y
    shape = [-1] if backend.CHANNELS_LAST else [-1] + [1] * len(axes)
    # In half precision, TensorFlow's sum for the gradient of the bias would stall.
    dtype = backend.dtype(y)
    bias = widened(backend, backend.reshape(backend.cast(bias, dtype), shape))
    return backend.cast(widened(backend, y) + bias, dtype)
