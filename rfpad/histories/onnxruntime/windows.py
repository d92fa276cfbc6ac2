"""Where ONNX Runtime lays its windows, and which layers it refuses."""

from rfpad.core.axes import Axis, SlidingAxis, Split, sliding_axis, split_axis, transposed_axis
from rfpad.core.layer import Layer, OnnxNode, Padding, Window
from rfpad.core.plan import NotModelledError
from rfpad.histories.onnxruntime.flags import OnnxRuntimeFlags

NEW_MEAN_OPSET = 19
"""From this opset on, a mean runs in the general kernel rather than the vectorized one."""

Pads = tuple[int, int]


def node_of(layer: Layer) -> OnnxNode:
    """A layer that was not read from a file counts as a float32 node of opset 19."""
    return layer.onnx or OnnxNode(NEW_MEAN_OPSET, (None,) * layer.rank)


def conv_axes(flags: OnnxRuntimeFlags, layer: Layer) -> list[Axis]:
    """Lay out a conv."""
    crop_rounding = -1 if flags.conv_same_crop_less else 0
    return [
        _same_axis(window, padding, crop_rounding)
        if isinstance(padding, str)
        else sliding_axis(window, padding)
        for window, padding in zip(layer.windows, layer.padding, strict=True)
    ]


def transposed_axes(layer: Layer) -> list[Axis]:
    """Lay out a transposed conv. `SAME_*` crops its result, and never extends it."""
    axes: list[Axis] = []
    for window, padding, extra in zip(
        layer.windows, layer.padding, layer.output_padding, strict=True
    ):
        if isinstance(padding, str):
            padding = _halves(max(0, window.span - window.stride), padding)
        axes.append(transposed_axis(window, padding, extra))
    return axes


def pool_axes(flags: OnnxRuntimeFlags, layer: Layer) -> list[Axis]:
    """Lay out a pool, for the node's own sizes where they are known."""
    sizes, pads = node_of(layer).sizes, pool_pads(layer)
    limits = _limits(flags, layer, pads)
    axes: list[Axis] = []
    for index, (window, padding) in enumerate(zip(layer.windows, layer.padding, strict=True)):
        own, size, limit = pads[index], sizes[index], limits[index]
        if own is None:
            axes.append(_same_axis(window, str(padding), crop_rounding=0))
            continue
        before, after = own
        end = after + _overhang(flags, layer, window, own, size)
        if limit is not None and limit < 0 and _last_window_end(window, before, end, size) > limit:
            raise NotModelledError("ONNX Runtime skips cells inside this mean's last windows.")
        if before < 0:
            axes.append(_same_axis(window, str(padding), crop_rounding=0))
            continue
        if end < 0 and _last_window_end(window, before, end, size) + window.stride <= 0:
            raise NotModelledError("ONNX Runtime drops a window of this pool that fits the input.")
        end = max(end, 0)
        # Only a mean that counts padding can tell the overhang from the padding.
        counted = end if limit is None or not layer.count_include_pad else min(max(limit, 0), end)
        axes.append(SlidingAxis(window, before, counted, end - counted))
    return axes


def refusal(flags: OnnxRuntimeFlags, layer: Layer) -> str | None:
    """Say why the runtime raises for this layer, if it does."""
    if layer.op == "conv":
        is_named = any(isinstance(padding, str) for padding in layer.padding)
        return "auto_pad is used with dilation" if is_named and max(layer.dilation) > 1 else None
    if layer.op == "conv_transpose":
        for window, extra in zip(layer.windows, layer.output_padding, strict=True):
            is_checked = flags.conv_transpose_check_input_size or (
                flags.conv_transpose_check_output_padding and extra >= window.dilation
            )
            if is_checked and extra >= window.stride:
                return "output_padding is not below the stride"
        return None
    for window, padding in zip(layer.windows, layer.padding, strict=False):
        if not isinstance(padding, str) and max(padding) >= window.kernel:
            return "a pad is not below the kernel's size"
    is_checked = flags.pool_refuse_negative_padding and not node_of(layer).is_blocked
    if layer.windows and is_checked and _is_vectorized(flags, layer):
        is_negative = any(min(pads) < 0 for pads in pool_pads(layer) if pads)
        return "auto_pad works out a negative padding" if is_negative else None
    return None


def _is_vectorized(flags: OnnxRuntimeFlags, layer: Layer) -> bool:
    """Whether a pool runs in the runtime's vectorized kernel (MLAS) or in its general one."""
    node = node_of(layer)
    if layer.op == "max_pool":
        return bool(node.is_plain) and max(layer.dilation) == 1
    if flags.mean_ignore_overhang and layer.ceil_mode and layer.count_include_pad:
        return False
    return node.opset < NEW_MEAN_OPSET or (node.is_blocked and flags.opset19_mean_blocked_layout)


def _halves(total: int, padding: Padding) -> Pads:
    """Split a padding as C does, which rounds a negative half towards 0."""
    before = int((total + (padding == "same_lower")) / 2)
    return before, total - before


def _same_axis(window: Window, padding: str, crop_rounding: int) -> SlidingAxis:
    if window.span != window.kernel:
        raise NotModelledError(
            "ONNX Runtime works out auto_pad as if there were no dilation. "
            "Give the padding in numbers."
        )
    total = window.kernel - (padding == "same_upper")
    return split_axis(window, Split(total, may_crop=True, crop_rounding=crop_rounding))


def pool_pads(layer: Layer) -> list[Pads | None]:
    """Return each axis's pads, which may be negative, or None if they depend on an open size."""
    pads: list[Pads | None] = []
    for window, padding, size in zip(
        layer.windows, layer.padding, node_of(layer).sizes, strict=True
    ):
        if not isinstance(padding, str):
            pads.append(padding)
        elif size is None and window.stride > 1:
            pads.append(None)
        else:
            pads.append(_halves(window.kernel - 1 - ((size or 1) - 1) % window.stride, padding))
    return pads


def _overhang(
    flags: OnnxRuntimeFlags, layer: Layer, window: Window, pads: Pads, size: int | None
) -> int:
    """How far the last window may reach past the padding."""
    if layer.ceil_mode:
        starts_inside = window.span - 1 - pads[1]
        most = window.stride - 1
        return max(0, min(most, starts_inside)) if flags.ceil_mode_drop_empty_window else most
    missing = 0 if size is None else window.span - size - sum(pads)
    return missing if flags.pool_short_input_one_window and 0 < missing < window.stride else 0


def _last_window_end(window: Window, before: int, end: int, size: int | None) -> int:
    """How far past the input the last window ends, at most."""
    return end if size is None else end - (size + before + end - window.span) % window.stride


def _limits(flags: OnnxRuntimeFlags, layer: Layer, pads: list[Pads | None]) -> list[int | None]:
    """How far past the input a mean reads and counts cells, on each axis. `None` is no limit."""
    has_limits = flags.opset19_mean_ignore_overhang and not _is_vectorized(flags, layer)
    if layer.op != "avg_pool" or not has_limits:
        return [None] * layer.rank
    if flags.opset19_mean_own_padding or layer.rank == 1:
        return [None if each is None else each[1] for each in pads]
    if None not in pads:
        # ONNX lists all the pads in front and then all those behind. They were read as pairs.
        befores, afters = zip(*filter(None, pads), strict=True)
        return [*befores, *afters][1::2]
    if layer.count_include_pad or any(each.stride > each.kernel for each in layer.windows):
        raise NotModelledError(
            "in this release, the end of one axis of the mean depends on another axis's size. "
            "Give the padding in numbers."
        )
    return [None] * layer.rank
