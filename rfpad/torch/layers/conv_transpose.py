"""Transposed convolutions."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional

import rfpad_torch
from rfpad.core.axes import TransposedAxis
from rfpad.core.layer import ArgumentError, Layer
from rfpad.settings import BehaviorLike
from rfpad.torch.layers.base import prepare
from rfpad.torch.layers.conv import Sizes, WeightedLayer
from rfpad.torch.layers.native import NativeCall


class _ConvTranspose(WeightedLayer):
    _op = "conv_transpose"
    _arguments = ("kernel_size", "stride", "padding", "output_padding", "dilation", "groups")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Any = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        behavior: BehaviorLike | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride=stride,
            output_padding=output_padding,
            groups=groups,
            bias=bias,
            dilation=dilation,
            padding_mode=padding_mode,
            device=device,
            dtype=dtype,
        )
        self._take_padding(padding)
        self._take_behavior(behavior)

    def forward(
        self,
        input: Tensor,
        lengths_or_size: Any = None,
        *,
        lengths: Any = None,
        output_size: Sequence[int] | None = None,
    ) -> Any:
        """Run the layer.

        Args:
            input: A tensor of shape `[batch, channels, *spatial]`.
            lengths_or_size: Either of the next two arguments. A tensor is `lengths`, a
                `torch.Size` is `output_size`, and a list is read in the way that fits the input.
            lengths: The real length of each sequence, of shape `[batch]` or `[batch, axes]`.
            output_size: The output's size, from which the `output_padding` is worked out.

        Returns:
            The output. With `lengths`, the pair of the output and its lengths.
        """
        if isinstance(input, Proxy):
            return self._as_fx_node(
                input, lengths_or_size, lengths=lengths, output_size=output_size
            )
        if self.padding_mode != "zeros":
            raise ArgumentError("padding_mode", 'of a transposed conv must be "zeros".')
        may_have_size = lengths_or_size is not None or output_size is not None
        if may_have_size and (escape := rfpad_torch.graph_escape()):
            named = functools.partial(self.forward, lengths=lengths, output_size=output_size)
            return escape(named, input, lengths_or_size)
        weight, bias = self._weights()
        recipe = self._recipe_for(weight)
        if lengths_or_size is not None:
            if lengths is not None and output_size is not None:
                raise TypeError("lengths and output_size are named. Leave the second argument out.")
            if lengths is not None or (
                output_size is None and self._is_output_size(input, lengths_or_size)
            ):
                output_size = lengths_or_size
            else:
                lengths = lengths_or_size
        if output_size is not None:
            layer = recipe.layer._replace(output_padding=(0,) * self._rank)
            added = self._output_padding_for(layer, input, output_size)
            if lengths is None and torch.compiler.is_compiling():
                # A plan needs plain numbers, but torch's kernel takes symbolic ones.
                call = prepare(layer, self.behavior).native
                if call is not None and call.fits(input.shape):
                    cells = tuple(map(operator.add, call.output_padding, added))
                    return self._convolve(input, call._replace(output_padding=cells), weight, bias)
            layer = layer._replace(output_padding=tuple(map(operator.index, added)))
            recipe = prepare(layer, self.behavior)
        return self._run(input, lengths, recipe, weight, bias)

    def _is_output_size(self, x: Tensor, second: Any) -> bool:
        """torch.nn takes `output_size` where rfpad takes `lengths`, and both may be lists."""
        if isinstance(second, torch.Size):
            return True
        if not isinstance(second, (list, tuple)) or len(second) not in (self._rank, x.dim()):
            return False
        if not all(isinstance(item, (int, torch.SymInt)) for item in second):
            return False
        if x.dim() != self._rank + 2 or len(second) != x.shape[0]:
            return True
        ranges = self._size_ranges(self._recipe.layer, x)
        if not all(
            low <= size <= high
            for size, (low, high) in zip(second[-self._rank :], ranges, strict=True)
        ):
            return False
        # Where both readings work, the code that calls a converted layer meant torch.nn's.
        return "_converted" in self.__dict__ or any(item > x.shape[2] for item in second)

    def _size_ranges(self, layer: Layer, x: Tensor) -> list[tuple[int, int]]:
        """Find the least and greatest output size that `output_padding` can give each axis."""
        plan = self.behavior.plan(layer._replace(output_padding=(0,) * layer.rank))
        ranges = []
        for index, axis in enumerate(plan.axes):
            assert isinstance(axis, TransposedAxis)
            # Not clamped at 0: output_padding first makes up for what is cropped too much.
            least = x.shape[index - layer.rank] * layer.stride[index] + axis.extra
            named = isinstance(layer.padding[index], str)
            ranges.append((least, least if named else least + layer.stride[index] - 1))
        return ranges

    def _output_padding_for(self, layer: Layer, x: Tensor, output_size: Sequence[int]) -> list[int]:
        if len(output_size) not in (layer.rank, x.dim()):
            raise ArgumentError(
                "output_size", f"has {len(output_size)} values. Give {layer.rank} or {x.dim()}."
            )
        added = []
        ranges = self._size_ranges(layer, x)
        for size, (low, high) in zip(output_size[-layer.rank :], ranges, strict=True):
            if not low <= size <= high:
                raise ArgumentError(
                    "output_size", f"asks for {size} cells. This input gives {low} to {high}."
                )
            added.append(size - low)
        return added

    def _run_native(
        self, x: Tensor, call: NativeCall, weight: Any, bias: Tensor | None
    ) -> Tensor | None:
        # onnxruntime refuses an output_padding of a stride or more, which a dilation allows.
        if rfpad_torch.is_tracing() and any(map(operator.ge, call.output_padding, call.stride)):
            return None
        return self._convolve(x, call, weight, bias)

    def _convolve(self, x: Tensor, call: NativeCall, weight: Any, bias: Tensor | None) -> Tensor:
        return self._kernel(
            x,
            weight,
            bias,
            call.stride,
            call.padding,
            call.output_padding,
            self.groups,
            call.dilation,
        )


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):  # type: ignore[misc]
    """A 1-D transposed convolution that takes `lengths` and keeps its behavior.

    It is a subclass of `torch.nn.ConvTranspose1d`, with the same weights and initialization.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The window's size.
        stride: The factor by which the output is longer.
        padding: The cells to crop from the output: a number, a `(before, after)` pair in a list, or
            a name such as `"same"`.
        output_padding: The cells to add at the end of the output.
        groups: The number of independent groups of channels.
        bias: Whether the layer adds a learned bias.
        dilation: The step between the cells of a window.
        padding_mode: Only `"zeros"` works.
        device: Where the weights are created.
        dtype: The type of the weights.
        behavior: A version, or a behavior of any history. By default the layer keeps the one that
            is in force when it is built.

    Raises:
        ValueError: An argument is invalid, or the behavior cannot run this layer.

    Example:
        >>> layer = ConvTranspose1d(1, 4, 3, stride=2, padding="same", behavior=5)
        >>> y, out_lengths = layer(torch.ones(2, 1, 4), [4, 3])
        >>> out_lengths.tolist()
        [8, 6]
    """

    _rank, _kernel = 1, functional.conv_transpose1d


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):  # type: ignore[misc]
    """A 2-D transposed convolution that takes `lengths` and keeps its behavior.

    It is a subclass of `torch.nn.ConvTranspose2d`, with the same weights and initialization.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The window's size, for all axes or for each.
        stride: The factor by which the output is longer, for all axes or for each.
        padding: The cells to crop from the output: a number, a `(before, after)` pair in a list, or
            a name such as `"same"`, for all axes or for each.
        output_padding: The cells to add at the end of the output.
        groups: The number of independent groups of channels.
        bias: Whether the layer adds a learned bias.
        dilation: The step between the cells of a window, for all axes or for each.
        padding_mode: Only `"zeros"` works.
        device: Where the weights are created.
        dtype: The type of the weights.
        behavior: A version, or a behavior of any history. By default the layer keeps the one that
            is in force when it is built.

    Raises:
        ValueError: An argument is invalid, or the behavior cannot run this layer.

    Example:
        >>> layer = ConvTranspose2d(1, 4, 3, stride=2, padding="same", behavior=5)
        >>> y, out_lengths = layer(torch.ones(2, 1, 4, 4), [4, 3])
        >>> out_lengths.tolist()
        [8, 6]
    """

    _rank, _kernel = 2, functional.conv_transpose2d


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):  # type: ignore[misc]
    """A 3-D transposed convolution that takes `lengths` and keeps its behavior.

    It is a subclass of `torch.nn.ConvTranspose3d`, with the same weights and initialization.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The window's size, for all axes or for each.
        stride: The factor by which the output is longer, for all axes or for each.
        padding: The cells to crop from the output: a number, a `(before, after)` pair in a list, or
            a name such as `"same"`, for all axes or for each.
        output_padding: The cells to add at the end of the output.
        groups: The number of independent groups of channels.
        bias: Whether the layer adds a learned bias.
        dilation: The step between the cells of a window, for all axes or for each.
        padding_mode: Only `"zeros"` works.
        device: Where the weights are created.
        dtype: The type of the weights.
        behavior: A version, or a behavior of any history. By default the layer keeps the one that
            is in force when it is built.

    Raises:
        ValueError: An argument is invalid, or the behavior cannot run this layer.

    Example:
        >>> layer = ConvTranspose3d(1, 4, 3, stride=2, padding="same", behavior=5)
        >>> y, out_lengths = layer(torch.ones(2, 1, 4, 4, 4), [4, 3])
        >>> out_lengths.tolist()
        [8, 6]
    """

    _rank, _kernel = 3, functional.conv_transpose3d
