"""Uses of a common op that runtimes came to support late. They count as ops of their own."""

from onnx import TensorProto

from rfpad.upgrade.readers.onnx.node import ResolvedNode
from rfpad.upgrade.readers.onnx.padding import pad_widths

_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Equal", "Greater", "Less"}
_SMALL_INTEGERS = {TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16}


def unusual_use(node: ResolvedNode) -> str | None:
    """Name a standard node's use of its op, if that is such a use."""
    if node.op == "Cast":
        types = {node.integer("to", 0), node.input(0).dtype}
        if TensorProto.STRING in types or max(types) > TensorProto.UINT64:
            return "Cast with an unusual type"
    if node.op in _ARITHMETIC and node.input(0).dtype in _SMALL_INTEGERS:
        return f"{node.op} on small integers"
    if node.op == "Pad" and ((widths := pad_widths(node)) is None or min([0, *widths]) < 0):
        return "Pad that may crop"
    return None
