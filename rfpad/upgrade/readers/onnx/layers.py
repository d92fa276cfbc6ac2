"""Turn a standard conv or pool node into a layer, and say what its output is."""

from typing import Any

from onnx import TensorProto

from behavior_versions.errors import quote
from rfpad.core.layer import ArgumentError, Layer, OnnxNode, Padding, describe
from rfpad.core.limits import check_limits
from rfpad.core.source import Inputs
from rfpad.upgrade.readers.findings import UnreadableError, check_rank
from rfpad.upgrade.readers.onnx.node import ResolvedNode
from rfpad.upgrade.readers.onnx.signs import is_nonnegative
from rfpad.upgrade.readers.onnx.values import Shape, TensorFacts, typed
from rfpad.upgrade.readers.windows import output_sizes, pool_keeps_sign

LAYER_OPS = {
    "Conv": "conv",
    "ConvInteger": "conv",
    "QLinearConv": "conv",
    "ConvTranspose": "conv_transpose",
    "MaxPool": "max_pool",
    "AveragePool": "avg_pool",
    "GlobalMaxPool": "global_max_pool",
    "GlobalAveragePool": "global_avg_pool",
    # A norm has the windows and the sign of a mean.
    "LpPool": "avg_pool",
    "GlobalLpPool": "global_avg_pool",
}

_ATTRIBUTE_OF = {
    "kernel": "kernel_shape",
    "stride": "strides",
    "dilation": "dilations",
    "padding": "pads",
    "groups": "group",
    "size": "the input's size",
}
_AUTO_PADS = ("notset", "valid", "same_upper", "same_lower")
_AUTO_PADS_SPELT = ", ".join(_AUTO_PADS).upper()
_WINDOW_ATTRIBUTES = {"auto_pad", "dilations", "kernel_shape", "pads", "strides"}
_ATTRIBUTES = {
    "conv": {*_WINDOW_ATTRIBUTES, "group"},
    "conv_transpose": {*_WINDOW_ATTRIBUTES, "group", "output_padding", "output_shape"},
    "max_pool": {*_WINDOW_ATTRIBUTES, "ceil_mode", "storage_order"},
    "avg_pool": {*_WINDOW_ATTRIBUTES, "ceil_mode", "count_include_pad", "p"},
    "global_max_pool": set(),
    "global_avg_pool": {"p"},
}


def read_layer(node: ResolvedNode) -> tuple[Layer, Inputs]:
    """Describe a node, or raise `ConfigError` (invalid) or `UnreadableError` (not modelled)."""
    op, x = LAYER_OPS[node.op], node.input(0)
    try:
        layer = _global_layer(op, x) if op.startswith("global") else _sliding_layer(op, node)
        sizes = _sizes(x, layer.rank)
        check_limits(layer, sizes)
    except ArgumentError as error:
        attribute = _ATTRIBUTE_OF.get(error.argument, error.argument)
        raise node.error(attribute, error.problem) from None
    check_rank(layer)
    if strange := sorted(map(quote, node.attributes.keys() - _ATTRIBUTES[op])):
        raise UnreadableError(f"It has the attribute {strange[0]}, which {node.op} does not take.")
    # A quantized conv reads its input less a zero point.
    is_quantized = node.op in ("ConvInteger", "QLinearConv")
    layer = layer._replace(onnx=_kernel_facts(node, sizes))
    return layer, Inputs(sizes, nonnegative=x.nonnegative and not is_quantized)


def layer_output(node: ResolvedNode, layer: Layer, inputs: Inputs) -> TensorFacts:
    """Return what all behaviors agree on about the node's first output."""
    x = node.input(0)
    has_rank = x.shape is not None and len(x.shape) == layer.rank + 2
    batch, channels = x.shape[:2] if x.shape and has_rank else (None, None)
    if layer.op.endswith("pool"):
        nonnegative = x.nonnegative and pool_keeps_sign(layer, inputs.sizes)
    else:
        nonnegative, channels = is_nonnegative(node, 0), _output_channels(node, layer)
    dtype = {"ConvInteger": TensorProto.INT32, "QLinearConv": node.input(7).dtype}.get(
        node.op, x.dtype
    )
    shape = (batch, channels, *output_sizes(layer, inputs.sizes))
    return typed(dtype, shape if has_rank or layer.windows else None).with_sign(nonnegative)


def _kernel_facts(node: ResolvedNode, sizes: Shape) -> OnnxNode:
    x = node.input(0)
    channels = x.shape[1] if x.shape and len(x.shape) > 2 else None
    is_plain = x.dtype in (TensorProto.FLOAT, TensorProto.FLOAT16) if x.dtype else None
    if len(node.proto.output) > 1 or node.integer("storage_order", 0):
        is_plain = False
    facts = OnnxNode(node.opset, sizes, channels, is_plain)
    if len(x.least_sizes) == len(sizes) + 2:
        facts = facts._replace(least_sizes=x.least_sizes[2:])
    if x.zeros_added is not None and node.op in ("MaxPool", "AveragePool"):
        return facts._replace(zeros_added=x.zeros_added, is_nonnegative=x.nonnegative)
    return facts


def _sizes(x: TensorFacts, rank: int) -> Shape:
    if x.shape is None or len(x.shape) != rank + 2:
        return (None,) * rank
    return tuple(size or None for size in x.shape[2:])


def _weight_shape(node: ResolvedNode) -> Shape:
    return node.input(3 if node.op == "QLinearConv" else 1).shape or ()


def _output_channels(node: ResolvedNode, layer: Layer) -> int | None:
    first, second, *_ = (*_weight_shape(node), None, None)
    return first if layer.op == "conv" else second and second * layer.groups


def _global_layer(op: str, x: TensorFacts) -> Layer:
    # It has no padding, so where the rank is unknown, any rank gives the same verdict.
    return describe(op, len(x.shape) - 2 if x.shape and len(x.shape) > 2 else 2)


def _sliding_layer(op: str, node: ResolvedNode) -> Layer:
    kernel = _kernel(op, node)
    rank = len(kernel)
    arguments: dict[str, Any] = {
        "kernel": kernel,
        "stride": node.integers("strides") or 1,
        "dilation": node.integers("dilations") or 1,
        "output_padding": node.integers("output_padding") or 0,
        "groups": node.integer("group", 1),
        "ceil_mode": _switch(node, "ceil_mode") or False,
        "count_include_pad": _switch(node, "count_include_pad") if op == "avg_pool" else None,
    }
    padding = _padding(node, rank)
    if op == "conv_transpose":
        padding = _transposed_padding(node, describe(op, rank, **arguments), padding)
    return describe(op, rank, padding=padding, **arguments)


def _kernel(op: str, node: ResolvedNode) -> list[int]:
    stated = node.integers("kernel_shape")
    if op.endswith("pool"):
        if not stated:
            raise node.error("kernel_shape", "is missing. Give one size for each spatial axis.")
        return stated
    of_weight = [size for size in _weight_shape(node)[2:] if size is not None]
    if len(of_weight) != len(_weight_shape(node)) - 2:
        of_weight = []
    if not (stated or of_weight):
        raise UnreadableError("It has no kernel_shape, and the shape of its weight is not known.")
    if stated and of_weight and stated != of_weight and min(stated) > 0:
        raise node.error(
            "kernel_shape",
            f"is {quote(stated)}, and the weight's kernel is {quote(of_weight)}. Make them agree.",
        )
    return stated or of_weight


def _switch(node: ResolvedNode, name: str) -> bool | None:
    if name not in node.attributes:
        return None
    value = node.integer(name, 0)
    if value not in (0, 1):
        raise node.error(name, f"is {value}. Use 0 or 1.")
    return bool(value)


def _padding(node: ResolvedNode, rank: int) -> list[Padding]:
    pads, spelt = node.integers("pads") or [0] * 2 * rank, node.text("auto_pad", "NOTSET")
    auto_pad = spelt.lower()
    if auto_pad not in _AUTO_PADS:
        raise node.error("auto_pad", f"is {quote(spelt)}. Use one of: {_AUTO_PADS_SPELT}.")
    if len(pads) != 2 * rank:
        raise node.error("pads", f"has {len(pads)} values. Give {2 * rank}: two for each axis.")
    if auto_pad == "notset":
        return list(zip(pads[:rank], pads[rank:], strict=True))
    if any(pads):
        raise UnreadableError("It has both auto_pad and pads, and runtimes differ on which wins.")
    return [auto_pad] * rank


def _transposed_padding(
    node: ResolvedNode, uncropped: Layer, padding: list[Padding]
) -> list[Padding]:
    """Turn `output_shape`, or `auto_pad` with `output_padding`, into padding in numbers."""
    wanted, rank = node.integers("output_shape"), uncropped.rank
    if wanted:
        if len(wanted) not in (rank, rank + 2):
            raise node.error("output_shape", f"has {len(wanted)} values. Give {rank}.")
        sizes = _sizes(node.input(0), rank)
    elif padding[0] in ("same_upper", "same_lower") and any(uncropped.output_padding):
        sizes, wanted = (1,) * rank, list(uncropped.stride)  # all sizes are cropped alike
    else:
        return padding
    crops: list[Padding] = []
    for full, size in zip(output_sizes(uncropped, sizes), wanted[-rank:], strict=True):
        if full is None:
            raise UnreadableError("Its output_shape makes its padding follow an unknown size.")
        if full < size:
            raise UnreadableError("It asks for an output that is longer than its full result.")
        less = (full - size) // 2
        more = full - size - less
        crops.append((less, more) if padding[0] == "same_upper" else (more, less))
    return crops
