"""Convolutions."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional

import rfpad_torch
from rfpad.settings import BehaviorLike
from rfpad.torch.layers.base import Recipe, VersionedLayer, prepare
from rfpad.torch.layers.native import NativeCall
from rfpad_torch import internals

Sizes = int | tuple[int, ...] | list[int]


class WeightedLayer(VersionedLayer):
    """The base class of plain and transposed convolutions."""

    _kernel: ClassVar[Callable[..., Tensor]]
    _plain_lookup: ClassVar[bool]
    weight: Tensor
    bias: Tensor | None
    padding: Any
    padding_mode: Any
    groups: int

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        shadowed = hasattr(cls, "weight") or hasattr(cls, "bias")
        cls._plain_lookup = not shadowed and cls.__getattr__ is nn.Module.__getattr__

    def _weights(self) -> tuple[Any, Tensor | None]:
        """Return the weight and the bias. Skipping torch's slow lookup speeds up small calls."""
        registered, own = internals.own_parameters(self), self.__dict__
        stored = "weight" in registered and "bias" in registered
        if stored and self._plain_lookup and "weight" not in own and "bias" not in own:
            return registered["weight"], registered["bias"]
        return self.weight, self.bias

    def _take_padding(self, padding: Any) -> None:
        """Keep a padding as torch.nn does: a name, or a tuple with one entry for each axis."""
        if isinstance(padding, str):
            self.padding = padding.lower()
        else:
            self.padding = (
                tuple(padding) if isinstance(padding, Iterable) else (padding,) * self._rank
            )

    def _recipe_for(self, weight: Tensor) -> Recipe:
        """Return the recipe for this weight. As in torch.nn, its shape overrides `kernel_size`."""
        recipe = self._recipe
        if recipe.native is not None and weight.shape[2:] == recipe.native.kernel:
            return recipe
        if escape := rfpad_torch.graph_escape():
            return escape(self._recipe_for, weight)  # type: ignore[no-any-return]
        kernel = tuple(int(size) for size in weight.shape[2:])
        if kernel == recipe.layer.kernel:
            return recipe
        return prepare(self._describe(kernel_size=kernel), self.behavior)


class _Conv(WeightedLayer):
    _op = "conv"
    _arguments = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Any = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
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
            dilation=dilation,
            groups=groups,
            bias=bias,
            device=device,
            dtype=dtype,
        )
        self._take_padding(padding)
        self.padding_mode = padding_mode
        self._take_behavior(behavior)

    def forward(self, input: Tensor, lengths: Any = None) -> Any:
        """Run the layer.

        Args:
            input: A tensor of shape `[batch, channels, *spatial]`.
            lengths: The real length of each sequence, of shape `[batch]` or `[batch, axes]`.

        Returns:
            The output. With `lengths`, the pair of the output and its lengths.
        """
        if isinstance(input, Proxy):
            return self._as_fx_node(input, lengths)
        weight, bias = self._weights()
        if lengths is None:
            return self._conv_forward(input, weight, bias)
        return self._conv_forward(input, weight, bias, lengths)

    def _conv_forward(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, lengths: Any = None
    ) -> Any:
        # Adapters such as LoRA call this with a weight of their own.
        return self._run(input, lengths, self._recipe_for(weight), weight, bias)

    def _run_native(self, x: Tensor, call: NativeCall, weight: Any, bias: Tensor | None) -> Tensor:
        if call.pad_first:
            mode = self.padding_mode.lower()
            x = functional.pad(x, call.pad_first, "constant" if mode == "zeros" else mode)
        return self._kernel(x, weight, bias, call.stride, call.padding, call.dilation, self.groups)


class Conv1d(_Conv, nn.Conv1d):
    """A 1-D convolution that takes `lengths` and keeps its behavior.

    It is a subclass of `torch.nn.Conv1d`, with the same weights and initialization.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The window's size.
        stride: The step between windows.
        padding: A number, a `(before, after)` pair in a list, or a name such as `"same"` or
            `"causal"`.
        dilation: The step between the cells of a window.
        groups: The number of independent groups of channels.
        bias: Whether the layer adds a learned bias.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        device: Where the weights are created.
        dtype: The type of the weights.
        behavior: A version, or a behavior of any history. By default the layer keeps the one that
            is in force when it is built.

    Raises:
        ValueError: An argument is invalid, or the behavior cannot run this layer.

    Example:
        >>> layer = Conv1d(1, 4, 3, stride=2, padding="same", behavior=5)
        >>> y, out_lengths = layer(torch.ones(2, 1, 10), [10, 5])
        >>> out_lengths.tolist()
        [5, 3]
    """

    _rank, _kernel = 1, functional.conv1d


class Conv2d(_Conv, nn.Conv2d):
    """A 2-D convolution that takes `lengths` and keeps its behavior.

    It is a subclass of `torch.nn.Conv2d`, with the same weights and initialization.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The window's size, for all axes or for each.
        stride: The step between windows, for all axes or for each.
        padding: A number, a `(before, after)` pair in a list, or a name such as `"same"` or
            `"causal"`, for all axes or for each.
        dilation: The step between the cells of a window, for all axes or for each.
        groups: The number of independent groups of channels.
        bias: Whether the layer adds a learned bias.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        device: Where the weights are created.
        dtype: The type of the weights.
        behavior: A version, or a behavior of any history. By default the layer keeps the one that
            is in force when it is built.

    Raises:
        ValueError: An argument is invalid, or the behavior cannot run this layer.

    Example:
        >>> layer = Conv2d(1, 4, 3, stride=2, padding="same", behavior=5)
        >>> y, out_lengths = layer(torch.ones(2, 1, 10, 10), [10, 5])
        >>> out_lengths.tolist()
        [5, 3]
    """

    _rank, _kernel = 2, functional.conv2d


class Conv3d(_Conv, nn.Conv3d):
    """A 3-D convolution that takes `lengths` and keeps its behavior.

    It is a subclass of `torch.nn.Conv3d`, with the same weights and initialization.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The window's size, for all axes or for each.
        stride: The step between windows, for all axes or for each.
        padding: A number, a `(before, after)` pair in a list, or a name such as `"same"` or
            `"causal"`, for all axes or for each.
        dilation: The step between the cells of a window, for all axes or for each.
        groups: The number of independent groups of channels.
        bias: Whether the layer adds a learned bias.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        device: Where the weights are created.
        dtype: The type of the weights.
        behavior: A version, or a behavior of any history. By default the layer keeps the one that
            is in force when it is built.

    Raises:
        ValueError: An argument is invalid, or the behavior cannot run this layer.

    Example:
        >>> layer = Conv3d(1, 4, 3, stride=2, padding="same", behavior=5)
        >>> y, out_lengths = layer(torch.ones(2, 1, 10, 10, 10), [10, 5])
        >>> out_lengths.tolist()
        [5, 3]
    """

    _rank, _kernel = 3, functional.conv3d
