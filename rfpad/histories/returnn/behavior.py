"""The planner that the histories of RETURNN's two backends share."""

from collections.abc import Mapping
from typing import Any

from rfpad.core.axes import Axis, SlidingAxis, TransposedAxis, sliding_axis
from rfpad.core.layer import Layer
from rfpad.core.plan import NotModelledError, PastLength, Plan
from rfpad.histories.returnn.flags import ReturnnFlags
from rfpad.histories.returnn.keys import pin_line


class ReturnnBehavior(ReturnnFlags):
    """RETURNN, whose `rf.conv`, `rf.transposed_conv` and `rf.pool` are planned here."""

    @classmethod
    def config_lines(cls, pins: Mapping[str, Any]) -> list[str]:
        return [pin_line(name, value) for name, value in pins.items()]

    def plan(self, layer: Layer) -> Plan:
        self._refuse_what_returnn_lacks(layer)
        axes: tuple[Axis, ...]
        zero_padding = self._pads_numbers_with_zeros()
        is_consistent = self.rf_use_consistent_same_padding and max(layer.stride) > 1
        if layer.op == "conv_transpose":
            if is_consistent and "same" in layer.padding:
                raise NotModelledError(
                    f'{self} raises for a transposed conv with a stride and padding "same". '
                    "Set rf_use_consistent_same_padding to false."
                )
            axes = self._transposed_axes(layer)
        elif "same" not in layer.padding:
            axes = tuple(map(sliding_axis, layer.windows, layer.padding))
        elif is_consistent:
            axes = tuple(sliding_axis(window, "same_static") for window in layer.windows)
            # With odd kernels the frontend hands the backend numbers; otherwise it pads itself.
            if any(kernel % 2 == 0 for kernel in layer.kernel):
                zero_padding = layer.op == "avg_pool"
        else:
            axes, zero_padding = self._backend_same(layer), False

        masked = self.rf_use_mask_pool
        if layer.op.startswith("conv"):
            zero_padding = True
            masked = (
                self.rf_use_mask_conv if layer.op == "conv" else self.rf_use_mask_transposed_conv
            )
        return Plan(
            layer.op,
            axes,
            zero_padding=zero_padding,
            past_length=PastLength.BLANKED if masked else PastLength.READ,
            zero_tail=masked and layer.op == "max_pool",
        )

    def _transposed_axes(self, layer: Layer) -> tuple[TransposedAxis, ...]:
        """Plan the axes of a transposed conv, as the backend computes it."""
        raise NotImplementedError

    def _pads_numbers_with_zeros(self) -> bool:
        """Whether the backend's pools take a padding in numbers to be zeros."""
        raise NotImplementedError

    def _backend_same(self, layer: Layer) -> tuple[SlidingAxis, ...]:
        """Plan `"same"` where the frontend passes it on to the backend."""
        raise NotImplementedError

    def _refuse_what_returnn_lacks(self, layer: Layer) -> None:
        names = [padding for padding in layer.padding if isinstance(padding, str)]
        for lacks, what in (
            (not layer.windows, "global pools"),
            (layer.ceil_mode, "ceil_mode"),
            (layer.count_include_pad is not None, "count_include_pad"),
            (layer.padding_mode != "zeros", "padding_mode"),
            (bool(names) and names != ["same"] * layer.rank, 'a name but "same" for all axes'),
        ):
            if lacks:
                raise NotModelledError(
                    f"{self.history} does not model {what}. Use arguments that rf.conv and "
                    "rf.pool take, or another history."
                )
