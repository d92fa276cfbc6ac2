"""Max pools, mean pools and global pools."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional

import rfpad_torch
from rfpad import engine
from rfpad.core.layer import ArgumentError, Layer, describe
from rfpad.settings import BehaviorLike
from rfpad.torch.layers.base import Recipe, VersionedLayer
from rfpad.torch.layers.conv import Sizes
from rfpad.torch.layers.native import NativeCall

_HALF_FLOATS = {torch.float16, torch.bfloat16}
_MAX_WITH_INDICES = (functional.max_pool1d, functional.max_pool2d, functional.max_pool3d)


def _must_keep_sizes_open() -> bool:
    """Whether a compiler is tracing, and can trace the engine, which leaves all sizes open."""
    return torch.compiler.is_compiling() and rfpad_torch.graph_escape() is None


class _Pool(VersionedLayer):
    _kernel: ClassVar[Callable[..., Any]]

    def _insist_on_native(self, option: str, x: Tensor, lengths: Any) -> NativeCall:
        """Return the native call for an option that only torch's kernels have, or raise."""
        native = self._recipe.native
        if lengths is not None:
            raise ArgumentError(option, "does not work with lengths. Leave one of them out.")
        if native is None:
            raise ArgumentError(
                option,
                f'needs the padding of torch.nn, and under behavior "{self.behavior}" this layer '
                "pads in another way. Use an even padding of at most half the kernel, and "
                "version 3 or later.",
            )
        if not torch.compiler.is_compiling() and (engine.observers or engine.interceptors):
            self._run(x, None, self._recipe)
        return native


class _MaxPool(_Pool):
    _op = "max_pool"
    _arguments = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
    return_indices: bool

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Any = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        behavior: BehaviorLike | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, return_indices, ceil_mode)
        self._take_behavior(behavior)

    def forward(self, input: Tensor, lengths: Any = None) -> Any:
        """Run the layer.

        Args:
            input: A tensor of shape `[batch, channels, *spatial]`.
            lengths: The real length of each sequence, of shape `[batch]` or `[batch, axes]`.

        Returns:
            The output. With `lengths`, the pair of the output and its lengths.
            With `return_indices`, the pair of the output and the indices.
        """
        if isinstance(input, Proxy):
            return self._as_fx_node(input, lengths)
        if self.return_indices:
            call = self._insist_on_native("return_indices", input, lengths)
            window = call.kernel, call.stride, call.padding, call.dilation
            return _MAX_WITH_INDICES[self._rank - 1](input, *window, call.ceil_mode, True)
        return self._run(input, lengths, self._recipe)

    def _run_native(
        self, x: Tensor, call: NativeCall, weight: Any, bias: Tensor | None
    ) -> Tensor | None:
        # The 1-D kernel takes no integers, and makes a compiler fix the length.
        if not (x.is_floating_point() or x.is_quantized) or _must_keep_sizes_open():
            return None
        y: Tensor = self._kernel(
            x, call.kernel, call.stride, call.padding, call.dilation, call.ceil_mode
        )
        return y


class _AvgPool(_Pool):
    _op = "avg_pool"
    _arguments = ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad")
    divisor_override: int | None = None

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
        if self.divisor_override is not None:
            call = self._insist_on_native("divisor_override", input, lengths)
            return self._mean(input, call, self.divisor_override)
        return self._run(input, lengths, self._recipe)

    def _run_native(
        self, x: Tensor, call: NativeCall, weight: Any, bias: Tensor | None
    ) -> Tensor | None:
        if self._rank == 3 and x.dtype in _HALF_FLOATS and x.is_cpu:
            return None
        # With ceil_mode, the kernel ties a traced graph to the length's remainder by the stride.
        if call.ceil_mode and _must_keep_sizes_open():
            return None
        return self._mean(x, call)

    def _mean(self, x: Tensor, call: NativeCall, *divisor: int) -> Tensor:
        y: Tensor = self._kernel(
            x,
            call.kernel,
            call.stride,
            call.padding,
            call.ceil_mode,
            call.count_include_pad,
            *divisor,
        )
        return y


class _AvgPoolWithDivisor(_AvgPool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool | None = None,
        divisor_override: int | None = None,
        *,
        behavior: BehaviorLike | None = None,
    ) -> None:
        super().__init__(
            kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
        )
        self._take_behavior(behavior)


class MaxPool1d(_MaxPool, nn.MaxPool1d):
    """A 1-D max pool that takes `lengths` and keeps its behavior.

    It is a subclass of `torch.nn.MaxPool1d`.

    Args:
        kernel_size: The window's size.
        stride: The step between windows. By default it is the kernel's size.
        padding: A number, a `(before, after)` pair in a list, or a name such as `"same"` or
            `"causal"`. From version 3 on, it never wins the max.
        dilation: The step between the cells of a window.
        return_indices: Whether to return the index of each max too. This does not work with
            `lengths`.
        ceil_mode: Whether to keep a last window that reaches past the padding.
        behavior: A version, or a behavior of any history. By default the layer keeps the one that
            is in force when it is built.

    Raises:
        ValueError: An argument is invalid, or the behavior cannot run this layer.

    Example:
        >>> layer = MaxPool1d(2, behavior=5)
        >>> y, out_lengths = layer(torch.ones(2, 1, 6), [6, 3])
        >>> out_lengths.tolist()
        [3, 1]
    """

    _rank, _kernel = 1, torch.max_pool1d


class MaxPool2d(_MaxPool, nn.MaxPool2d):
    """A 2-D max pool that takes `lengths` and keeps its behavior.

    It is a subclass of `torch.nn.MaxPool2d`.

    Args:
        kernel_size: The window's size, for all axes or for each.
        stride: The step between windows, for all axes or for each. By default it is the kernel's
            size.
        padding: A number, a `(before, after)` pair in a list, or a name such as `"same"` or
            `"causal"`, for all axes or for each. From version 3 on, it never wins the max.
        dilation: The step between the cells of a window, for all axes or for each.
        return_indices: Whether to return the index of each max too. This does not work with
            `lengths`.
        ceil_mode: Whether to keep a last window that reaches past the padding.
        behavior: A version, or a behavior of any history. By default the layer keeps the one that
            is in force when it is built.

    Raises:
        ValueError: An argument is invalid, or the behavior cannot run this layer.

    Example:
        >>> layer = MaxPool2d(2, behavior=5)
        >>> y, out_lengths = layer(torch.ones(2, 1, 6, 6), [6, 3])
        >>> out_lengths.tolist()
        [3, 1]
    """

    _rank, _kernel = 2, torch.max_pool2d


class MaxPool3d(_MaxPool, nn.MaxPool3d):
    """A 3-D max pool that takes `lengths` and keeps its behavior.

    It is a subclass of `torch.nn.MaxPool3d`.

    Args:
        kernel_size: The window's size, for all axes or for each.
        stride: The step between windows, for all axes or for each. By default it is the kernel's
            size.
        padding: A number, a `(before, after)` pair in a list, or a name such as `"same"` or
            `"causal"`, for all axes or for each. From version 3 on, it never wins the max.
        dilation: The step between the cells of a window, for all axes or for each.
        return_indices: Whether to return the index of each max too. This does not work with
            `lengths`.
        ceil_mode: Whether to keep a last window that reaches past the padding.
        behavior: A version, or a behavior of any history. By default the layer keeps the one that
            is in force when it is built.

    Raises:
        ValueError: An argument is invalid, or the behavior cannot run this layer.

    Example:
        >>> layer = MaxPool3d(2, behavior=5)
        >>> y, out_lengths = layer(torch.ones(2, 1, 6, 6, 6), [6, 3])
        >>> out_lengths.tolist()
        [3, 1]
    """

    _rank, _kernel = 3, torch.max_pool3d


class AvgPool1d(_AvgPool, nn.AvgPool1d):
    """A 1-D mean pool that takes `lengths` and keeps its behavior.

    It is a subclass of `torch.nn.AvgPool1d`.

    Args:
        kernel_size: The window's size.
        stride: The step between windows. By default it is the kernel's size.
        padding: A number, a `(before, after)` pair in a list, or a name such as `"same"` or
            `"causal"`.
        ceil_mode: Whether to keep a last window that reaches past the padding.
        count_include_pad: Whether padding counts in the divisor. By default the behavior decides.
        behavior: A version, or a behavior of any history. By default the layer keeps the one that
            is in force when it is built.

    Raises:
        ValueError: An argument is invalid, or the behavior cannot run this layer.

    Example:
        >>> layer = AvgPool1d(2, ceil_mode=True, behavior=5)
        >>> y, out_lengths = layer(torch.ones(2, 1, 6), [6, 3])
        >>> out_lengths.tolist()
        [3, 2]
    """

    _rank, _kernel = 1, functional.avg_pool1d
    padding: Any

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool | None = None,
        *,
        behavior: BehaviorLike | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)  # type: ignore[arg-type]
        if isinstance(padding, str):
            self.padding = padding  # torch.nn has made a tuple of its letters
        self._take_behavior(behavior)


class AvgPool2d(_AvgPoolWithDivisor, nn.AvgPool2d):
    """A 2-D mean pool that takes `lengths` and keeps its behavior.

    It is a subclass of `torch.nn.AvgPool2d`.

    Args:
        kernel_size: The window's size, for all axes or for each.
        stride: The step between windows, for all axes or for each. By default it is the kernel's
            size.
        padding: A number, a `(before, after)` pair in a list, or a name such as `"same"` or
            `"causal"`, for all axes or for each.
        ceil_mode: Whether to keep a last window that reaches past the padding.
        count_include_pad: Whether padding counts in the divisor. By default the behavior decides.
        divisor_override: A fixed divisor. This does not work with `lengths`.
        behavior: A version, or a behavior of any history. By default the layer keeps the one that
            is in force when it is built.

    Raises:
        ValueError: An argument is invalid, or the behavior cannot run this layer.

    Example:
        >>> layer = AvgPool2d(2, ceil_mode=True, behavior=5)
        >>> y, out_lengths = layer(torch.ones(2, 1, 6, 6), [6, 3])
        >>> out_lengths.tolist()
        [3, 2]
    """

    _rank, _kernel = 2, functional.avg_pool2d


class AvgPool3d(_AvgPoolWithDivisor, nn.AvgPool3d):
    """A 3-D mean pool that takes `lengths` and keeps its behavior.

    It is a subclass of `torch.nn.AvgPool3d`.

    Args:
        kernel_size: The window's size, for all axes or for each.
        stride: The step between windows, for all axes or for each. By default it is the kernel's
            size.
        padding: A number, a `(before, after)` pair in a list, or a name such as `"same"` or
            `"causal"`, for all axes or for each.
        ceil_mode: Whether to keep a last window that reaches past the padding.
        count_include_pad: Whether padding counts in the divisor. By default the behavior decides.
        divisor_override: A fixed divisor. This does not work with `lengths`.
        behavior: A version, or a behavior of any history. By default the layer keeps the one that
            is in force when it is built.

    Raises:
        ValueError: An argument is invalid, or the behavior cannot run this layer.

    Example:
        >>> layer = AvgPool3d(2, ceil_mode=True, behavior=5)
        >>> y, out_lengths = layer(torch.ones(2, 1, 6, 6, 6), [6, 3])
        >>> out_lengths.tolist()
        [3, 2]
    """

    _rank, _kernel = 3, functional.avg_pool3d


class _GlobalPool(VersionedLayer):
    _arguments = ("padding",)

    def __init__(self, padding: Any = 0, *, behavior: BehaviorLike | None = None) -> None:
        super().__init__()
        self.padding = padding
        self._take_behavior(behavior)

    def _describe(self, **changes: Any) -> Layer:
        # Only an input tells the rank; until then the padding is checked by itself.
        padding = changes.get("padding", self.padding)
        return describe(
            self._op, len(padding) if isinstance(padding, tuple) else 1, padding=padding
        )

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
        if not 3 <= input.dim() <= 5:
            raise ArgumentError(
                "input",
                f"has {input.dim()} axes. Give [batch, channels, *spatial], with one to three "
                "spatial axes.",
            )
        layer = describe(self._op, input.dim() - 2, padding=self.padding)
        return self._run(input, lengths, Recipe(layer, native=None, settled=False))

    def extra_repr(self) -> str:
        return (f"padding={self.padding}, " if self.padding else "") + super().extra_repr()


class GlobalMaxPool(_GlobalPool):
    """The max over all of the one to three spatial axes. They stay in the output, with size 1.

    Args:
        padding: A number, for all axes or for each. It matters only under old behaviors, where it
            shifts the window.
        behavior: A version, or a behavior of any history. By default the layer keeps the one that
            is in force when it is built.

    Raises:
        ValueError: An argument is invalid, or the behavior cannot run this layer.

    Example:
        >>> y, _ = GlobalMaxPool(behavior=5)(torch.tensor([[[1.0, 2.0, 9.0]]]), [2])
        >>> y.item()
        2.0
    """

    _op = "global_max_pool"


class GlobalAvgPool(_GlobalPool):
    """The mean over all of the one to three spatial axes. They stay in the output, with size 1.

    Args:
        padding: A number, for all axes or for each. It matters only under old behaviors, where it
            shifts the window.
        behavior: A version, or a behavior of any history. By default the layer keeps the one that
            is in force when it is built.

    Raises:
        ValueError: An argument is invalid, or the behavior cannot run this layer.

    Example:
        >>> y, _ = GlobalAvgPool(behavior=5)(torch.tensor([[[1.0, 2.0, 9.0]]]), [2])
        >>> y.item()
        1.5
    """

    _op = "global_avg_pool"
