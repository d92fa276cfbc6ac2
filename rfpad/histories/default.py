"""rfpad's own history. No version or flag here is ever removed or redefined."""

from behavior_versions import flag
from rfpad.core.axes import Axis, GlobalAxis, sliding_axis, transposed_axis
from rfpad.core.layer import Layer, Padding
from rfpad.core.plan import PastLength, Plan
from rfpad.histories.base import Behavior


class RfpadBehavior(Behavior, history="rfpad", versions=range(1, 6)):
    """The default history."""

    global_pool_ignore_pad: bool = flag(
        since=2,
        off="A global pool given padding reads one input-sized window that starts in the padding, "
        "so it misses the last cells.",
        on="A global pool reads the whole input.",
        why="A global pool should see every cell, and has no use for padding.",
    )
    pool_ignore_pad: bool = flag(
        since=3,
        off="Padding is zeros: they can win a max, and count in a mean.",
        on="Padding never wins a max, and is left out of a mean.",
        why="Zeros that are not in the data hide negative values from a max, "
        "and pull a mean towards 0 at the edges.",
    )
    rf_use_mask: bool = flag(
        since=4,
        off="Cells past a sequence's length are read as they are.",
        on="Each sequence ends at its length, and gets its own padding. "
        "Outputs past its output length are 0.",
        why="Whatever fills a batch up to its longest sequence must not reach the results.",
    )
    rf_use_same_static_padding: bool = flag(
        since=5,
        aliases=("rf_use_consistent_same_padding",),
        off='"same" pads in front as "same_upper" does at the tensor\'s size, '
        "so the longest sequence of a batch moves every window.",
        on='"same" is "same_static": the first window is centred on the first cell.',
        why="Where a sequence's windows lie must not depend on what it is batched with.",
    )

    @property
    def rf_use_consistent_same_padding(self) -> bool:
        """The other spelling of `rf_use_same_static_padding`."""
        return self.rf_use_same_static_padding

    def plan(self, layer: Layer) -> Plan:
        zero_padding = layer.op.startswith("conv") or not self.pool_ignore_pad
        if layer.count_include_pad is not None:
            zero_padding = layer.count_include_pad
        return Plan(
            layer.op,
            tuple(self._axis(layer, index, pad) for index, pad in enumerate(layer.padding)),
            zero_padding=zero_padding,
            padding_mode=layer.padding_mode,
            past_length=PastLength.PADDING if self.rf_use_mask else PastLength.READ,
            zero_tail=self.rf_use_mask,
        )

    def _axis(self, layer: Layer, index: int, padding: Padding) -> Axis:
        if not layer.windows:
            return GlobalAxis(0 if self.global_pool_ignore_pad else int(padding[0]))
        per_sequence = self.rf_use_mask and padding != "same"
        if padding == "same":
            padding = "same_static" if self.rf_use_same_static_padding else "same_upper"
        window = layer.windows[index]
        if layer.op == "conv_transpose":
            return transposed_axis(window, padding, layer.output_padding[index])
        return sliding_axis(window, padding, ceil_mode=layer.ceil_mode, per_sequence=per_sequence)
