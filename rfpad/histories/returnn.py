"""What the histories of RETURNN's two backends share: the config keys, and the planner."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from behavior_versions import Flag
from rfpad.core.axes import Axis, SlidingAxis, TransposedAxis, sliding_axis
from rfpad.core.layer import Layer
from rfpad.core.plan import NotModelledError, PastLength, Plan
from rfpad.histories.returnn_flags import OPTION_CLASSES, OPTION_DICTS, VERSIONS, ReturnnFlags

__all__ = ["VERSIONS", "ReturnnBehavior", "pin_line"]

TOP_LEVEL_KEYS = tuple(
    field.name
    for field in dataclasses.fields(ReturnnFlags)
    if Flag in field.metadata
    and field.metadata[Flag].keep is None
    and field.name not in (*OPTION_DICTS, *OPTION_CLASSES)
)
"""The flags that a config sets with a key of the same name at its top level."""

FALLBACK_KEYS = {"rf_att_dropout_broadcast": "rf_dropout_broadcast"}
"""The keys that decide a flag when the flag's own key is not set."""


def option_value(name: str, value: bool) -> object:
    """Return what RETURNN's option takes for a value of its flag."""
    if name == "monotonic_data_keys":
        return ["complete_frac", "seq_idx"] if value else []
    return value


def pin_line(name: str, value: bool) -> str:
    """Spell a pin as a line of a RETURNN config, or as a comment that says where it goes."""
    if name in OPTION_CLASSES:
        return f'# In each {OPTION_CLASSES[name]}: "{name}": {option_value(name, value)}'
    if name in OPTION_DICTS:
        holder, *others = OPTION_DICTS[name]
        comment = f"  # or in {' or '.join(others)}" if others else ""
        return f'{holder}["{name}"] = {value}{comment}'
    return f"{name} = {value}"


def step_for_nested_key(name: str, value: bool = False) -> str:
    """Say how to set, by hand, a flag whose key stands inside a dict."""
    if name in OPTION_CLASSES:
        item = f'"{name}": {option_value(name, value)}'
        return f"Give each {OPTION_CLASSES[name]}, if there is one, {item}."
    holders = " or ".join(OPTION_DICTS[name])
    return f"If the config has {holders}, end it with this line: {pin_line(name, value)}"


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
