"""The history `onnxruntime`: its planner, and what it tells the checker."""

from collections.abc import Iterable
from typing import Self

from rfpad.core.axes import Axis, GlobalAxis, SlidingAxis
from rfpad.core.layer import Layer, Padding
from rfpad.core.plan import NotModelledError, Plan, Variant
from rfpad.core.source import Source
from rfpad.histories import steady_ops
from rfpad.histories.onnxruntime import fusion, loading, variants, windows
from rfpad.histories.onnxruntime.flags import OnnxRuntimeFlags
from rfpad.histories.onnxruntime.variants import Sizes

_PADDING_NAMES = ("same_upper", "same_lower")


class OnnxRuntimeBehavior(
    OnnxRuntimeFlags, history="onnxruntime", versions=[f"1.{minor}" for minor in range(16, 33)]
):
    """ONNX Runtime's CPU provider."""

    has_complete_flags = False
    has_pins = False
    steady_ops = steady_ops.ONNX_RUNTIME
    scope = (
        "This is about ONNX Runtime's CPU provider. For another provider, run `rfpad snapshot` "
        "under each release, and then `rfpad compare`."
    )

    def plan(self, layer: Layer) -> Plan:
        names = {padding for padding in layer.padding if isinstance(padding, str)}
        if not names.issubset(_PADDING_NAMES) or layer.padding_mode != "zeros":
            raise NotModelledError(
                'ONNX Runtime pads only by numbers, "same_upper" or "same_lower", and has no '
                "padding_mode. Use one of those."
            )
        if not layer.windows:
            if any(padding != (0, 0) for padding in layer.padding):
                raise NotModelledError("ONNX Runtime's global pools take no padding. Leave it out.")
            return Plan(layer.op, (GlobalAxis(0),) * layer.rank, zero_padding=False)
        if layer.op == "conv":
            return Plan(layer.op, tuple(windows.conv_axes(self, layer)))
        if layer.op == "conv_transpose":
            return Plan(layer.op, tuple(windows.transposed_axes(layer)))
        # The runtime fills an empty window with nonsense, so the ops refuse one. The checker has
        # to count such windows all the same, to see that a release drops them.
        keeps_empty = layer.ceil_mode and not self.ceil_mode_drop_empty_window
        may_step_over = layer.op == "max_pool" and max(layer.dilation) > 1
        is_called = layer.onnx is None and not windows.refusal(self, layer)
        return Plan(
            layer.op,
            tuple(windows.pool_axes(self, layer)),
            zero_padding=bool(layer.count_include_pad),
            needs_real_cells=is_called and (keeps_empty or may_step_over),
        )

    def imported(self, layer: Layer, origin: str) -> Layer:
        """Respell a node, where possible, so that rfpad's ops can replay its witness."""
        if layer.onnx is None or not layer.op.endswith("pool") or not layer.windows:
            return layer
        plan, bare = self.plan(layer), layer._replace(onnx=None)
        for candidate in (bare, _in_numbers(bare, plan.axes), _with_own_pads(layer)):
            try:
                if self.plan(candidate) == plan:
                    return candidate
            except NotModelledError:
                continue
        return layer

    def variants(self, layer: Layer, sizes: Sizes, origin: str) -> Iterable[Variant]:
        if origin == "run":  # rfpad's own ops ran the layer, and they have only one kernel
            return super().variants(layer, sizes, origin)
        return variants.variants(layer, sizes)

    def refusal(self, layer: Layer) -> str | None:
        return windows.refusal(self, layer) if layer.onnx else None

    def doubt_on_way_to(self, other: Self, layer: Layer, sizes: Sizes) -> str | None:
        extras = zip(layer.output_padding, layer.stride, strict=False)
        if any(extra >= stride for extra, stride in extras):
            return (
                "Its output_padding is not below its stride, and ONNX Runtime can return "
                "arbitrary numbers for that. Export the model with a smaller output_padding."
            )
        if layer.onnx and layer.onnx.is_blocked and self._has_no_outputs(layer, sizes):
            return (
                "Its input is too short to give any output, and some releases fail on that. "
                "Check the input's size."
            )
        if layer.onnx and None in sizes and variants.is_tried_size_by_size(layer):
            return "It can get too many sizes to try them all. Fix the input's size in the file."
        low, high = sorted(self.versions.index(each.version) for each in (self, other))
        return fusion.doubt((self, other), [*map(str, self.versions[low + 1 : high + 1])], layer)

    def doubts_about_file(self, source: Source) -> list[str]:
        reason = loading.refusal(str(self.version), source.onnx) if source.onnx else None
        if reason is None:
            return []
        return [
            f"{self} cannot be relied on to load this model, because {reason}. Check --from and "
            "--to, or export the model for that release."
        ]

    def _has_no_outputs(self, layer: Layer, sizes: Sizes) -> bool:
        try:
            pairs = zip(self.plan(layer).axes, sizes, strict=True)
        except NotModelledError:
            return False  # the checker reports that itself
        return any(size is not None and axis.output_size(size) == 0 for axis, size in pairs)

    def edit_to_keep(self, other: Self, layer: Layer, sizes: Sizes) -> str | None:
        if layer.onnx is None or not layer.op.endswith("pool"):
            return None
        if layer.onnx.zeros_added is not None:
            return None  # the runtime may merge a Pad node into the edited pool
        layer = layer._replace(onnx=layer.onnx._replace(sizes=sizes))
        try:
            edited = _in_numbers(layer, _trimmed(self.plan(layer).axes, sizes))
            for trial, at, _ in variants.variants(edited, sizes):
                before = layer._replace(onnx=layer.onnx and layer.onnx._replace(sizes=at))
                wanted = _trimmed(self.plan(before).axes, at)
                if other.refusal(trial) or _trimmed(other.plan(trial).axes, at) != wanted:
                    return None
        except NotModelledError:
            return None
        if any(isinstance(padding, str) for padding in edited.padding):
            return None
        pads = [padding[side] for side in (0, 1) for padding in edited.padding]
        return f"give the node pads={pads}, and neither ceil_mode nor auto_pad"


def _in_numbers(layer: Layer, axes: Iterable[Axis]) -> Layer:
    """Respell a layer without `ceil_mode`, and with the padding of these axes in numbers."""
    padding: list[Padding] = []
    for axis, own in zip(axes, layer.padding, strict=True):
        if (
            isinstance(axis, SlidingAxis)
            and isinstance(axis.before, int)
            and axis.after is not None
        ):
            own = (axis.before, axis.after + axis.overhang)
        padding.append(own)
    return layer._replace(padding=tuple(padding), ceil_mode=False)


def _with_own_pads(layer: Layer) -> Layer:
    """Respell a layer for rfpad's ops, with the pads that `auto_pad` gives at its size."""
    pairs = zip(windows.pool_pads(layer), layer.padding, strict=True)
    padding = tuple(pads if pads and min(pads) >= 0 else own for pads, own in pairs)
    return layer._replace(padding=padding, onnx=None)


def _trimmed(axes: Iterable[Axis], sizes: Sizes) -> list[Axis]:
    """Remove the padding at the end of each axis that no window reaches."""
    trimmed = []
    for axis, size in zip(axes, sizes, strict=True):
        if isinstance(axis, SlidingAxis) and axis.window.kernel == 1 and axis.after is None:
            axis = axis._replace(after=0) if axis.before == 0 else axis
        elif isinstance(axis, SlidingAxis) and axis.after is not None and size is not None:
            last_start = (axis.output_size(size) - 1) * axis.window.stride - axis.front(size)
            end = max(0, min(last_start + axis.window.span - size, axis.after + axis.overhang))
            after = min(axis.after, end)
            axis = axis._replace(after=after, overhang=end - after)
        trimmed.append(axis)
    return trimmed
