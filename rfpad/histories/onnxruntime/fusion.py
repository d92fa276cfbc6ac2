"""When the runtime's optimizer can change a pool's result by merging a `Pad` node into it.

The merged pool should compute the same, but often has not. Whether a merge happens depends on the
rest of the graph and on the session's options, so no plan shows it, and it is a doubt.
"""

from collections.abc import Collection

from rfpad.core.layer import Layer, OnnxNode
from rfpad.histories.onnxruntime.flags import OnnxRuntimeFlags
from rfpad.histories.onnxruntime.windows import NEW_MEAN_OPSET

# The releases that changed the merge itself, or the pool that it gives.
_CHANGED_IN = {
    "max_pool": {"1.17", "1.20", "1.21", "1.32"},
    "avg_pool": {"1.19", "1.20", "1.21", "1.25", "1.29", "1.32"},
}


def doubt(ends: Collection[OnnxRuntimeFlags], crossed: Collection[str], layer: Layer) -> str | None:
    """Say why a pool after a `Pad` may change on the way between two releases, if it may."""
    node = layer.onnx
    if node is None or node.zeros_added is None or _CHANGED_IN[layer.op].isdisjoint(crossed):
        return None
    if any(isinstance(padding, str) for padding in layer.padding):
        return None  # a node with auto_pad SAME_* is never merged
    if node.zeros_added:
        is_wrong = any(_merges_wrongly(end, layer, node) for end in ends)
        may_change = is_wrong or _is_irregular(layer, node)
    else:  # the merge still turns count_include_pad on
        turns_on = layer.op == "avg_pool" and not layer.count_include_pad
        may_change = turns_on and _is_irregular(layer, node)
    if not may_change:
        return None
    return (
        "It follows a Pad node, which ONNX Runtime's optimizer may merge into it. The merged pool "
        "gives other results in some of these releases. To find out, run `rfpad snapshot` under "
        "each release, and then `rfpad compare`."
    )


def _is_irregular(layer: Layer, node: OnnxNode) -> bool:
    """Whether a window of the merged pool may hang over its padding, or hold only padding."""
    for window, padding, size in zip(layer.windows, layer.padding, node.sizes, strict=True):
        before, after = map(int, padding)
        widest = max(before, after) + (node.zeros_added or 0)
        if widest >= window.kernel or window.span > window.kernel:
            return True
        if size is not None and before + size + after < window.span:
            return True
    return layer.ceil_mode


def _merges_wrongly(release: OnnxRuntimeFlags, layer: Layer, node: OnnxNode) -> bool:
    if layer.op == "max_pool":
        return release.merged_max_ignore_zeros and not node.is_nonnegative
    mixes_axes = release.opset19_mean_ignore_overhang and not release.opset19_mean_own_padding
    if mixes_axes and node.opset >= NEW_MEAN_OPSET and layer.rank > 1:
        return True
    return release.merged_mean_ignore_zeros and not layer.count_include_pad
