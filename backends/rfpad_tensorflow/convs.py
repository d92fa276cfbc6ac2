"""Convs, made only of kernels that are right, and have gradients, with and without oneDNN."""

from typing import Any

import tensorflow as tf

from rfpad_tensorflow.arrays import Counts, Pads, Tensor, cast, pad, reshape, shape, with_sizes
from rfpad_tensorflow.modes import is_certain
from rfpad_tensorflow.windows import (
    explicit_padding,
    native_padding,
    padding_options,
    summing_dtype,
    with_nonempty_batch,
    with_unit_axis,
    without_unit_axis,
)


@with_nonempty_batch
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Counts,
    dilation: Counts,
    groups: int,
    pads: Pads,
) -> Tensor:
    dtype, wide = x.dtype, summing_dtype(x)
    x, weight = cast(x, wide), cast(weight, wide)
    if len(stride) == 1:
        flat = ([1, *stride], [1, *dilation], groups, [(0, 0), *pads])
        y = without_unit_axis(_conv(with_unit_axis(x, 1), with_unit_axis(weight, 0), *flat))
    else:
        y = _conv(x, weight, stride, dilation, groups, pads)
    return cast(y if bias is None else tf.nn.bias_add(y, cast(bias, wide)), dtype)


@with_nonempty_batch
def conv_transpose(
    x: Tensor, weight: Tensor, stride: Counts, dilation: Counts, groups: int
) -> Tensor:
    dtype, wide = x.dtype, summing_dtype(x)
    x, weight = cast(x, wide), cast(weight, wide)
    pairs = zip(tf.split(x, groups, -1), tf.split(weight, groups, -1), strict=True)
    return cast(tf.concat([_transposed(*pair, stride, dilation) for pair in pairs], -1), dtype)


def _conv(
    x: Tensor, weight: Tensor, stride: Counts, dilation: Counts, groups: int, pads: Pads
) -> Tensor:
    *kernel, inputs, _ = weight.shape.as_list()
    if max(kernel) == 1 and max(stride) > 1:  # oneDNN's gradient of the weight is silently wrong
        x, stride, pads = _subsample(pad(x, pads, 0), stride), [1] * len(pads), [(0, 0)] * len(pads)
    dilation = [d if k > 1 else 1 for k, d in zip(kernel, dilation, strict=True)]
    is_dilated, is_flat = max(dilation) > 1, len(kernel) == 2
    # conv3d shifts "SAME" when the stride exceeds the kernel.
    padding: Any = native_padding(x, kernel, stride, pads) if is_flat and not is_dilated else None
    if padding is None and is_flat and not is_dilated and groups == 1:
        # With oneDNN, TensorFlow 2.18 can crash where a window holds only explicit padding.
        is_narrow = all(
            is_certain(n < k) for k, pair in zip(kernel, pads, strict=True) for n in pair
        )
        padding = explicit_padding(x, pads) if is_narrow else None
    if padding is None:
        x, padding = pad(x, pads, 0), "VALID"

    is_depthwise = is_flat and groups > 1 and inputs == 1
    if is_dilated:  # with a stride as well, native kernels refuse, crawl, or are silently wrong
        y = _grouped(x, weight, [1] * len(stride), dilation, groups, padding, is_depthwise)
        return _subsample(y, stride) if max(stride) > 1 else y
    if is_depthwise and x.shape[1] == 1 and kernel[0] == 1:
        stride = [stride[1]] * 2  # the depthwise kernel wants equal strides
    is_depthwise = is_depthwise and stride[0] == stride[1]
    return _grouped(x, weight, stride, dilation, groups, padding, is_depthwise)


def _subsample(x: Tensor, stride: Counts) -> Tensor:
    return x[(slice(None), *(slice(None, None, s) for s in stride))]


def _grouped(
    x: Tensor,
    weight: Tensor,
    stride: Counts,
    dilation: Counts,
    groups: int,
    padding: Any,
    is_depthwise: bool,
) -> Tensor:
    if is_depthwise:
        weight = reshape(weight, [*weight.shape[:2], groups, -1])
        return tf.nn.depthwise_conv2d(x, weight, [1, *stride, 1], padding, dilations=dilation)
    if groups > 1:  # the native grouped conv has no gradient without oneDNN
        pairs = zip(tf.split(x, groups, -1), tf.split(weight, groups, -1), strict=True)
        return tf.concat([_grouped(*p, stride, dilation, 1, padding, False) for p in pairs], -1)
    if max(dilation) > 1:
        return tf.nn.convolution(x, weight, padding=padding, dilations=dilation)
    kernel = tf.raw_ops.Conv2D if len(stride) == 2 else tf.raw_ops.Conv3D
    return kernel(input=x, filter=weight, strides=[1, *stride, 1], **padding_options(padding))


def _transposed(x: Tensor, weight: Tensor, stride: Counts, dilation: Counts) -> Tensor:
    rank, (batch, *sizes, _) = len(stride), shape(x)
    kernel = weight.shape[:-2]
    if max(dilation) == 1:
        full = [(size - 1) * s + k for size, s, k in zip(sizes, stride, kernel, strict=True)]
        output_shape = [batch, *full, weight.shape[-2]]
        y = tf.nn.conv_transpose(x, weight, output_shape, list(stride), "VALID")
        return with_sizes(y, output_shape)
    # The native kernel dilates only with oneDNN: spread the input out, and convolve it.
    for axis, s in enumerate(stride, 1):
        x = _spread(x, axis, s)
    flipped = tf.transpose(tf.reverse(weight, list(range(rank))), [*range(rank), rank + 1, rank])
    pads = [((k - 1) * d,) * 2 for k, d in zip(kernel, dilation, strict=True)]
    return conv(x, flipped, None, [1] * rank, dilation, 1, pads)


def _spread(x: Tensor, axis: int, stride: int) -> Tensor:
    """Put `stride - 1` zeros between neighbours."""
    if stride == 1:
        return x
    sizes = list(shape(x))
    widths = [[0, stride - 1 if each == axis + 1 else 0] for each in range(len(sizes) + 1)]
    sizes[axis] = sizes[axis] * stride
    spread = tf.reshape(tf.pad(tf.expand_dims(x, axis + 1), widths), sizes)
    return spread[(slice(None),) * axis + (slice(1 - stride),)]
