"""What the histories of RETURNN's two backends share: the flags, and the frontend's masking."""

from typing import Any

from behavior_versions import flag
from rfpad.core.axes import Axis, SlidingAxis, TransposedAxis, sliding_axis
from rfpad.core.layer import Layer
from rfpad.core.plan import NotModelledError, PastLength, Plan
from rfpad.histories.base import Behavior

VERSIONS = range(39)


def _mask_flag(function: str) -> Any:
    return flag(
        since=23,
        part_of="rf_use_mask",
        off=f"rf.{function} reads the cells past a sequence's length as they are.",
        on=f"rf.{function} masks the cells past a sequence's length.",
        why="It pins the masking of one function. Where rf_use_mask is set, that wins.",
    )


class ReturnnBehavior(Behavior):
    """RETURNN's frontend: `rf.conv`, `rf.transposed_conv` and `rf.pool`."""

    unmodelled = tuple(version for version in VERSIONS if version not in (22, 23, 24))

    rf_use_mask: bool = flag(
        since=23,
        off="Cells past a sequence's length are read as they are.",
        on="Cells past a sequence's length never win a max; elsewhere they are 0, and count in "
        "a mean. A max pool's outputs past the output length are 0.",
        why="What fills up a batch should not reach the results. Setting this flag to false also "
        "stops rf.BatchNorm from masking, so pin the flags of the single functions instead.",
    )
    rf_use_consistent_same_padding: bool = flag(
        since=24,
        off='With a stride, the padding in front for "same" depends on the tensor\'s size.',
        on='With a stride, "same" pads half the window in front, whatever the size.',
        why="Where a sequence's windows lie should not depend on the longest one in its batch.",
    )
    rf_use_mask_conv: bool = _mask_flag("conv")
    rf_use_mask_transposed_conv: bool = _mask_flag("transposed_conv")
    rf_use_mask_pool: bool = _mask_flag("pool")
    rf_use_mask_stft: bool = _mask_flag("stft")
    rf_use_mask_window: bool = _mask_flag("window")
    rf_use_mask_scatter: bool = _mask_flag("scatter")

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
        """What the backend makes of a transposed conv."""
        raise NotImplementedError

    def _pads_numbers_with_zeros(self) -> bool:
        """Whether the backend's pools take a padding in numbers to be zeros."""
        raise NotImplementedError

    def _backend_same(self, layer: Layer) -> tuple[SlidingAxis, ...]:
        """What the backend makes of `"same"`, where the frontend leaves it alone."""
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
