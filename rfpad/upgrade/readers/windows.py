"""Facts about a layer that hold under every behavior. A reader uses these, and no flags."""

from rfpad.core.axes import (
    Axis,
    GlobalAxis,
    SlidingAxis,
    may_have_empty_window,
    sliding_axis,
    transposed_axis,
)
from rfpad.core.layer import Layer

Sizes = tuple[int | None, ...]


def pads(layer: Layer) -> bool:
    """Whether some axis may be padded."""
    return any(padding != (0, 0) for padding in layer.padding)


def output_sizes(layer: Layer, sizes: Sizes) -> Sizes:
    """Return each axis's output size, or None where it is unknown or behaviors disagree."""
    if not layer.windows:
        return (1,) * layer.rank
    options = [
        {axis.output_size(size) for axis in _layouts(layer, index)} if size else set()
        for index, size in enumerate(sizes)
    ]
    return tuple(
        each.pop() if len(each) == 1 and not _runtime_differs(layer, index) else None
        for index, each in enumerate(options)
    )


def pool_keeps_sign(layer: Layer, sizes: Sizes) -> bool:
    """Whether a nonnegative input gives a nonnegative output. A max of no cells is `-inf`."""
    return layer.op.endswith("avg_pool") or not any(
        may_have_empty_window(axis, size)
        for index, size in enumerate(sizes)
        for axis in _layouts(layer, index)
    )


def _runtime_differs(layer: Layer, index: int) -> bool:
    """Whether ONNX Runtime's `auto_pad` gives another number of outputs than the standard's."""
    window = layer.windows[index]
    if not isinstance(layer.padding[index], str):
        return False
    if layer.op == "conv_transpose":
        return window.span < window.stride
    return layer.op.endswith("pool") and window.span > window.kernel


def _layouts(layer: Layer, index: int) -> list[Axis]:
    padding = layer.padding[index]
    if not layer.windows:
        return [GlobalAxis(int(padding[0]))]
    window = layer.windows[index]
    if layer.op == "conv_transpose":
        return [transposed_axis(window, padding, layer.output_padding[index])]
    layouts: list[Axis] = [sliding_axis(window, padding, ceil_mode=layer.ceil_mode)]
    if layer.ceil_mode and not isinstance(padding, str):
        # Some toolkits keep a last window that starts past the input.
        layouts.append(SlidingAxis(window, *padding, overhang=window.stride - 1))
    return layouts
