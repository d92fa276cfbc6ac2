"""RETURNN's frontend on its low-level TensorFlow backend."""

from rfpad.core.axes import SlidingAxis, TransposedAxis, sliding_axis, transposed_axis
from rfpad.core.layer import Layer
from rfpad.core.plan import NotModelledError
from rfpad.histories.returnn import VERSIONS, ReturnnBehavior


class ReturnnTfBehavior(ReturnnBehavior, history="returnn-tf", versions=VERSIONS):
    """RETURNN's frontend on its low-level TensorFlow backend."""

    def _transposed_axes(self, layer: Layer) -> tuple[TransposedAxis, ...]:
        # This backend ignores output_padding, and gives each input cell a whole stride at least.
        return tuple(
            transposed_axis(
                window,
                "same_upper" if padding == "same" else padding,
                output_padding=max(0, window.stride - window.span),
            )
            for window, padding in zip(layer.windows, layer.padding, strict=True)
        )

    def _pads_numbers_with_zeros(self) -> bool:
        return True

    def _backend_same(self, layer: Layer) -> tuple[SlidingAxis, ...]:
        skips_cells = any(window.stride > window.span + 1 for window in layer.windows)
        if layer.op == "conv" and layer.rank == 3 and skips_cells:
            raise NotModelledError(
                f'under {self}, where a 3-D conv with padding "same" and a stride well above its '
                "kernel puts its windows depends on whether TensorFlow uses oneDNN. Give the "
                "padding in numbers."
            )
        return tuple(sliding_axis(window, "same_upper") for window in layer.windows)
