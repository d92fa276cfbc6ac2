"""RETURNN's frontend on PyTorch."""

from rfpad.core.axes import (
    SlidingAxis,
    Split,
    TransposedAxis,
    sliding_axis,
    split_axis,
    transposed_axis,
)
from rfpad.core.layer import Layer
from rfpad.core.plan import NotModelledError
from rfpad.histories.returnn import VERSIONS, ReturnnBehavior


class ReturnnTorchBehavior(ReturnnBehavior, history="returnn-torch", versions=VERSIONS):
    """RETURNN's frontend on PyTorch."""

    def _transposed_axes(self, layer: Layer) -> tuple[TransposedAxis, ...]:
        if "same" in layer.padding:
            raise NotModelledError(
                f'{self.history} has no transposed conv with padding "same". Use "valid".'
            )
        return tuple(map(transposed_axis, layer.windows, layer.padding, layer.output_padding))

    def _pads_numbers_with_zeros(self) -> bool:
        return False

    def _backend_same(self, layer: Layer) -> tuple[SlidingAxis, ...]:
        is_conv = layer.op == "conv"
        if is_conv and max(layer.stride) == 1 and any(k % 2 == 0 for k in layer.kernel):
            return tuple(sliding_axis(window, "same_static") for window in layer.windows)
        # Everywhere else the padding is worked out from the kernel, without its dilation.
        if is_conv and any(window.span > window.kernel for window in layer.windows):
            raise NotModelledError(
                f'{self} pads this dilated conv too little for "same", so its output is shorter '
                "than its own lengths say. Give the padding in numbers."
            )
        return tuple(
            split_axis(window, Split(window.kernel - 1, may_crop=is_conv))
            for window in layer.windows
        )
