"""Convs, made only of kernels that are right, and have gradients, with and without oneDNN."""

from collections.abc import Callable

import tensorflow as tf

from rfpad_tensorflow.arrays import (
    Counts,
    Pads,
    Tensor,
    cast,
    is_unpadded,
    pad,
    reshape,
    shape,
    with_sizes,
)
from rfpad_tensorflow.modes import has_gpu, is_tracing
from rfpad_tensorflow.windows import (
    VALID,
    Padding,
    Sizes,
    explicit_padding,
    native_padding,
    spatial_sizes,
    summing_dtype,
    with_nonempty_batch,
    with_unit_axis,
    without_unit_axis,
)

_Kernel = Callable[[Tensor, Tensor], Tensor]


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
    return bind_conv(x, weight, stride, dilation, groups, pads)(x, weight, bias)


def bind_conv(
    x: Tensor, weight: Tensor, stride: Counts, dilation: Counts, groups: int, pads: Pads
) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """Choose the kernels for tensors of these shapes and dtypes. The batch is not empty."""
    dtype, wide = x.dtype, summing_dtype(x)
    sizes, (*kernel, inputs, _) = spatial_sizes(x), weight.shape.as_list()
    if is_lifted := len(sizes) == 1:
        sizes, kernel, pads = (1, *sizes), [1, *kernel], [(0, 0), *pads]
        stride, dilation = [1, *stride], [1, *dilation]
    convolve = _bind_windows(sizes, kernel, stride, dilation, groups, inputs, pads)

    # On a GPU, `tf.nn` picks a deterministic kernel if the user asks for one.
    add_bias = tf.nn.bias_add if is_tracing() or has_gpu() else tf.raw_ops.BiasAdd

    def run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if is_lifted:
            y = without_unit_axis(convolve(with_unit_axis(x, 1), with_unit_axis(weight, 0)))
        else:
            y = convolve(x, weight)
        return y if bias is None else add_bias(value=y, bias=bias)

    def run_widened(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else cast(bias, wide)
        return cast(run(cast(x, wide), cast(weight, wide), bias), dtype)

    return run if wide == dtype else run_widened


@with_nonempty_batch
def conv_transpose(
    x: Tensor, weight: Tensor, stride: Counts, dilation: Counts, groups: int
) -> Tensor:
    dtype, wide = x.dtype, summing_dtype(x)
    x, weight = cast(x, wide), cast(weight, wide)
    if groups == 1:
        return cast(_transposed(x, weight, stride, dilation), dtype)
    pairs = zip(tf.split(x, groups, -1), tf.split(weight, groups, -1), strict=True)
    return cast(tf.concat([_transposed(*pair, stride, dilation) for pair in pairs], -1), dtype)


def _bind_windows(
    sizes: Sizes,
    kernel: Counts,
    stride: Counts,
    dilation: Counts,
    groups: int,
    inputs: int,
    pads: Pads,
) -> _Kernel:
    """Bind a conv with two or three axes, whose groups each have `inputs` channels."""
    ones, is_flat = [1] * len(kernel), len(kernel) == 2
    is_depthwise = is_flat and groups > 1 and inputs == 1
    dilation = [d if k > 1 else 1 for k, d in zip(kernel, dilation, strict=True)]
    if max(kernel) == 1 and max(stride) > 1:  # oneDNN's gradient of the weight is silently wrong
        pointwise = _bind_groups(ones, ones, groups, VALID, is_depthwise)
        return lambda x, weight: pointwise(_subsample(pad(x, pads, 0), stride), weight)
    if max(dilation) > 1:  # with a stride too, native kernels refuse, crawl, or are silently wrong
        dilated = _bind_groups(ones, dilation, groups, VALID, is_depthwise)
        return lambda x, weight: _subsample(dilated(pad(x, pads, 0), weight), stride)

    # conv3d shifts "SAME" when the stride exceeds the kernel.
    padding = native_padding(sizes, kernel, stride, pads) if is_flat else None
    if padding is None and groups == 1:
        padding = explicit_padding(sizes, kernel, pads)
    if is_depthwise and sizes[0] == kernel[0] == 1 and (padding or is_unpadded(pads[:1])):
        stride = [stride[1]] * 2  # the depthwise kernel wants equal strides
    is_depthwise = is_depthwise and stride[0] == stride[1]
    convolve = _bind_groups(stride, ones, groups, padding or VALID, is_depthwise)
    return convolve if padding else lambda x, weight: convolve(pad(x, pads, 0), weight)


def _subsample(x: Tensor, stride: Counts) -> Tensor:
    return x[(slice(None), *(slice(None, None, s) for s in stride))] if max(stride) > 1 else x


def _bind_groups(
    stride: Counts, dilation: Counts, groups: int, padding: Padding, is_depthwise: bool
) -> _Kernel:
    """Bind one native kernel, or one for each group. A dilated conv has no padding."""
    strides, is_dilated = [1, *stride, 1], max(dilation) > 1

    def depthwise(x: Tensor, weight: Tensor) -> Tensor:
        weight = reshape(weight, [*weight.shape.as_list()[:2], groups, -1])
        if is_dilated:
            return tf.nn.depthwise_conv2d(x, weight, strides, "VALID", dilations=dilation)
        return tf.raw_ops.DepthwiseConv2dNative(input=x, filter=weight, strides=strides, **padding)

    def one_group(x: Tensor, weight: Tensor) -> Tensor:
        if is_dilated:
            return tf.nn.convolution(x, weight, dilations=dilation)
        kernel = tf.raw_ops.Conv2D if len(stride) == 2 else tf.raw_ops.Conv3D
        return kernel(input=x, filter=weight, strides=strides, **padding)

    def grouped(x: Tensor, weight: Tensor) -> Tensor:
        # The native grouped conv has no gradient without oneDNN.
        parts = map(one_group, tf.split(x, groups, -1), tf.split(weight, groups, -1))
        return tf.concat(list(parts), -1)

    return depthwise if is_depthwise else grouped if groups > 1 else one_group


def _transposed(x: Tensor, weight: Tensor, stride: Counts, dilation: Counts) -> Tensor:
    rank, (batch, *sizes, _) = len(stride), shape(x)
    kernel = weight.shape[:-2]
    if max(dilation) == 1:
        full = [(size - 1) * s + k for size, s, k in zip(sizes, stride, kernel, strict=True)]
        output_shape = [batch, *full, weight.shape[-2]]
        y = tf.nn.conv_transpose(x, weight, output_shape, list(stride), "VALID")
        return with_sizes(y, output_shape) if is_tracing() else y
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
