"""Convolutions."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional

from rfpad.core.settings import BehaviorLike
from rfpad.torch.base import Recipe, VersionedLayer, prepare
from rfpad.torch.native import NativeCall

Sizes = int | tuple[int, ...] | list[int]


class WeightedLayer(VersionedLayer):
    """What plain and transposed convolutions share."""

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
        """`self.weight, self.bias`. Sparing their slow lookup pays for our work on a small call."""
        registered, own = self._parameters, self.__dict__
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
        """As in torch.nn, the weight has the last word on the kernel's size."""
        recipe = self._recipe
        if recipe.native is not None and weight.shape[2:] == recipe.native.kernel:
            return recipe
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
        """`y`, or with lengths `(y, out_lengths)`."""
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
    """`torch.nn.Conv1d` with rfpad's paddings, `lengths` and `behavior=`."""

    _rank, _kernel = 1, staticmethod(functional.conv1d)


class Conv2d(_Conv, nn.Conv2d):
    """`torch.nn.Conv2d` with rfpad's paddings, `lengths` and `behavior=`."""

    _rank, _kernel = 2, staticmethod(functional.conv2d)


class Conv3d(_Conv, nn.Conv3d):
    """`torch.nn.Conv3d` with rfpad's paddings, `lengths` and `behavior=`."""

    _rank, _kernel = 3, staticmethod(functional.conv3d)
