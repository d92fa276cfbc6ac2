"""Conv layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

import keras
import tensorflow as tf

from rfpad import masking
from rfpad.core.axes import SlidingAxis
from rfpad.core.layer import Layer, describe
from rfpad.histories import Behavior
from rfpad.keras import masks, private
from rfpad.keras.layers.base import Versioned, output_mask, serializable
from rfpad.keras.masks import Tensor


class _Convolution(Versioned):
    _op = "conv"

    def _arguments(self) -> dict[str, Any]:
        window = {"kernel": self.kernel_size, "stride": self.strides}
        return super()._arguments() | window | {"dilation": self.dilation_rate}

    def _output_channels(self, channels: int | None) -> int | None:
        return int(self.filters)

    def _compute(self, inputs: Tensor, lengths: Tensor | None) -> Tensor:
        bias = _read(self.bias, inputs) if self.use_bias else None
        y = self._convolve(self._describe(self.behavior), inputs, bias, lengths)
        return y if self.activation is None else self.activation(y)

    def _convolve(
        self, layer: Layer, x: Tensor, bias: Tensor | None, lengths: Tensor | None
    ) -> Tensor:
        return self._run(layer, x, _read(self.kernel, x), bias, lengths=lengths)[0]


class _Conv(_Convolution):
    _more_arguments: ClassVar[Mapping[str, Any]] = {"padding_mode": "zeros"}

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"groups": self.groups}

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        """Keras's hook for subclasses that alter the kernel. It reads the mask of the inputs."""
        box = masks.read(self.name, inputs, None, channels_last=self._channels_last)
        layer = self._describe(self.behavior)
        return self._run(layer, inputs, _read(kernel, inputs), None, lengths=box.lengths)[0]

    def _convolve(
        self, layer: Layer, x: Tensor, bias: Tensor | None, lengths: Tensor | None
    ) -> Tensor:
        if type(self).convolution_op is _Conv.convolution_op:
            return super()._convolve(layer, x, bias, lengths)
        mask = None
        if lengths is not None:
            mask = masks.from_lengths(
                lengths, self._spatial(keras.ops.shape(x))[: lengths.shape[1]]
            )
            x = tf.identity(x)
            private.attach_mask(x, mask)
        y = self.convolution_op(x, _read(self.kernel, x))
        if bias is not None:
            y += bias if self._channels_last else tf.reshape(bias, [-1] + [1] * layer.rank)
        if mask is None or not self.behavior.plan(layer).zero_tail:
            return y
        out_lengths = masks.lengths_of(output_mask(layer, self.behavior, mask))
        real = masking.unguarded_mask(out_lengths, like=y, channels_last=self._channels_last)
        return tf.where(real, y, tf.zeros((), y.dtype))


class _Transposed(_Convolution):
    _op = "conv_transpose"

    def _describe(self, behavior: Behavior) -> Layer:
        """Spell out, in numbers, the output sizes that Keras gives."""
        arguments = self._arguments()
        layer = super()._describe(behavior)
        if self.output_padding is None:
            names = [self.padding] * layer.rank if isinstance(self.padding, str) else self.padding
            if isinstance(names, list | tuple):
                # With "valid", each input cell fills a whole stride.
                arguments["output_padding"] = [
                    max(0, window.stride - window.span) if str(name).lower() == "valid" else 0
                    for name, window in zip(names, layer.windows, strict=True)
                ]
            return describe(self._op, layer.rank, **arguments)
        forward = layer._replace(op="conv", output_padding=())
        padding, extra = list(layer.padding), list(self.output_padding)
        for index, window in enumerate(layer.windows):
            if str(padding[index]).startswith("same"):
                # Keras's size is (L - 1) * stride + last. Crop what a conv pads at that size.
                last = window.span % 2 + extra[index]
                axis = behavior.plan(forward).axes[index]
                assert isinstance(axis, SlidingAxis)
                before = axis.front(window.stride + last)
                after = window.span - last - before
                padding[index], extra[index] = (before, max(0, after)), max(0, -after)
        arguments |= {"padding": padding, "output_padding": extra}
        return describe(self._op, layer.rank, **arguments)


class _Depthwise(_Convolution):
    _more_arguments = _Conv._more_arguments

    def _output_channels(self, channels: int | None) -> int | None:
        return None if channels is None else channels * self.depth_multiplier

    def _convolve(
        self, layer: Layer, x: Tensor, bias: Tensor | None, lengths: Tensor | None
    ) -> Tensor:
        layer, kernel = _as_groups(layer, _read(self.kernel, x))
        return self._run(layer, x, kernel, bias, lengths=lengths)[0]


class _Separable(_Convolution):
    _more_arguments = _Conv._more_arguments

    def _convolve(
        self, layer: Layer, x: Tensor, bias: Tensor | None, lengths: Tensor | None
    ) -> Tensor:
        layer, kernel = _as_groups(layer, _read(self.depthwise_kernel, x))
        x, lengths = self._run(layer, x, kernel, None, lengths=lengths, output_is_unused=True)
        pointwise = describe("conv", layer.rank, kernel=1)
        kernel = _read(self.pointwise_kernel, x)
        return self._run(pointwise, x, kernel, bias, lengths=lengths, input_is_finite=True)[0]


def _read(weight: Any, inputs: Tensor) -> Tensor:
    """A weight's value in the dtype of the inputs, as mixed precision needs it."""
    value = keras.ops.convert_to_tensor(weight)
    return tf.cast(value, inputs.dtype) if inputs.dtype.is_floating else value


def _as_groups(layer: Layer, kernel: Tensor) -> tuple[Layer, Tensor]:
    """A depthwise conv as a conv with one group for each channel."""
    *window, channels, multiplier = kernel.shape
    return layer._replace(groups=channels), tf.reshape(kernel, [*window, 1, channels * multiplier])


@serializable
class Conv1D(_Conv, keras.layers.Conv1D):  # type: ignore[misc]
    """`keras.layers.Conv1D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: Any padding of `rfpad.conv`. What Keras calls `"same"` is `"same_upper"`.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = Conv1D(2, 3, 2, "same", behavior=5)
        >>> tuple(layer(np.ones((1, 4, 1))).shape)
        (1, 2, 2)
    """


@serializable
class Conv2D(_Conv, keras.layers.Conv2D):  # type: ignore[misc]
    """`keras.layers.Conv2D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: Any padding of `rfpad.conv`. What Keras calls `"same"` is `"same_upper"`.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = Conv2D(2, 3, 2, "same", behavior=5)
        >>> tuple(layer(np.ones((1, 4, 4, 1))).shape)
        (1, 2, 2, 2)
    """


@serializable
class Conv3D(_Conv, keras.layers.Conv3D):  # type: ignore[misc]
    """`keras.layers.Conv3D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: Any padding of `rfpad.conv`. What Keras calls `"same"` is `"same_upper"`.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = Conv3D(2, 3, 2, "same", behavior=5)
        >>> tuple(layer(np.ones((1, 4, 4, 4, 1))).shape)
        (1, 2, 2, 2, 2)
    """


@serializable
class Conv1DTranspose(_Transposed, keras.layers.Conv1DTranspose):  # type: ignore[misc]
    """`keras.layers.Conv1DTranspose` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: Any padding of `rfpad.conv_transpose`. What Keras calls `"same"` is `"same_upper"`.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = Conv1DTranspose(2, 3, 2, "same", behavior=5)
        >>> tuple(layer(np.ones((1, 4, 1))).shape)
        (1, 8, 2)
    """


@serializable
class Conv2DTranspose(_Transposed, keras.layers.Conv2DTranspose):  # type: ignore[misc]
    """`keras.layers.Conv2DTranspose` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: Any padding of `rfpad.conv_transpose`. What Keras calls `"same"` is `"same_upper"`.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = Conv2DTranspose(2, 3, 2, "same", behavior=5)
        >>> tuple(layer(np.ones((1, 4, 4, 1))).shape)
        (1, 8, 8, 2)
    """


@serializable
class Conv3DTranspose(_Transposed, keras.layers.Conv3DTranspose):  # type: ignore[misc]
    """`keras.layers.Conv3DTranspose` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: Any padding of `rfpad.conv_transpose`. What Keras calls `"same"` is `"same_upper"`.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = Conv3DTranspose(2, 3, 2, "same", behavior=5)
        >>> tuple(layer(np.ones((1, 4, 4, 4, 1))).shape)
        (1, 8, 8, 8, 2)
    """


@serializable
class DepthwiseConv1D(_Depthwise, keras.layers.DepthwiseConv1D):  # type: ignore[misc]
    """`keras.layers.DepthwiseConv1D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: Any padding of `rfpad.conv`. What Keras calls `"same"` is `"same_upper"`.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = DepthwiseConv1D(3, 2, "same", behavior=5)
        >>> tuple(layer(np.ones((1, 4, 1))).shape)
        (1, 2, 1)
    """


@serializable
class DepthwiseConv2D(_Depthwise, keras.layers.DepthwiseConv2D):  # type: ignore[misc]
    """`keras.layers.DepthwiseConv2D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: Any padding of `rfpad.conv`. What Keras calls `"same"` is `"same_upper"`.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = DepthwiseConv2D(3, 2, "same", behavior=5)
        >>> tuple(layer(np.ones((1, 4, 4, 1))).shape)
        (1, 2, 2, 1)
    """


@serializable
class SeparableConv1D(_Separable, keras.layers.SeparableConv1D):  # type: ignore[misc]
    """`keras.layers.SeparableConv1D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: Any padding of `rfpad.conv`. What Keras calls `"same"` is `"same_upper"`.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = SeparableConv1D(2, 3, 2, "same", behavior=5)
        >>> tuple(layer(np.ones((1, 4, 1))).shape)
        (1, 2, 2)
    """


@serializable
class SeparableConv2D(_Separable, keras.layers.SeparableConv2D):  # type: ignore[misc]
    """`keras.layers.SeparableConv2D` with a behavior, for padded batches.

    It reads a Keras mask, and takes the stock layer's arguments as well as these.

    Args:
        padding: Any padding of `rfpad.conv`. What Keras calls `"same"` is `"same_upper"`.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        behavior: A version or its text. By default it is the behavior in force when the layer is
            made.

    Example:
        >>> layer = SeparableConv2D(2, 3, 2, "same", behavior=5)
        >>> tuple(layer(np.ones((1, 4, 4, 1))).shape)
        (1, 2, 2, 2)
    """
