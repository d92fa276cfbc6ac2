"""Rules that say when a node's output is certain to have no cell below 0.

A symbol file holds no dtypes: sums and products are taken to be of floats, which do not wrap.
"""

from rfpad.upgrade.readers.mxnet.node import SymbolNode

_NEVER_NEGATIVE = {"relu", "sigmoid", "hard_sigmoid", "abs", "exp", "square", "softmax"}
_KEEP_THE_FIRST = {
    *("Reshape", "Flatten", "transpose", "SwapAxis", "expand_dims", "squeeze", "reshape_like"),
    *("slice", "slice_axis", "slice_like", "Crop", "SliceChannel", "tile", "repeat", "reverse"),
    *("depth_to_space", "space_to_depth", "broadcast_to", "_copy", "BlockGrad", "Dropout"),
}
_NEED_ALL = {
    *("Concat", "stack", "add_n", "ElementWiseSum", "elemwise_add", "_Plus", "_plus"),
    *("elemwise_mul", "_Mul", "_mul", "broadcast_add", "broadcast_plus", "broadcast_mul"),
    *("_minimum", "_Minimum", "broadcast_minimum"),
}
_NEED_ONE = {"_maximum", "_Maximum", "broadcast_maximum"}
_WITH_A_SCALAR = {"_plus_scalar", "_PlusScalar", "_mul_scalar", "_MulScalar", "_minimum_scalar"}


def is_nonnegative(node: SymbolNode, inputs: list[bool]) -> bool:
    """Whether the output has no cell below 0, given the same fact about each input."""
    first = inputs[:1] == [True]
    match node.op:
        case "Activation":
            return node.text("act_type") in ("relu", "sigmoid", "softrelu")
        case "clip":
            return (first or node.number("a_min") >= 0) and node.number("a_max") >= 0
        case "LRN":
            return first and node.number("knorm", 2) >= 0 and node.number("alpha", 0) >= 0
        case "Pad":
            return first and node.number("constant_value", 0) >= 0
        case "UpSampling":  # the bilinear kind has learned weights
            return first and all(inputs) and node.text("sample_type") == "nearest"
        case "Cast" | "amp_cast":
            return first and "float" in node.text("dtype")
        case "_maximum_scalar":
            return first or node.number("scalar") >= 0
        case "_div_scalar":
            return first and node.number("scalar") > 0
        case op if op in _WITH_A_SCALAR:
            return first and node.number("scalar") >= 0
        case op if op in _NEED_ALL:
            return first and all(inputs)
        case op if op in _NEED_ONE:
            return any(inputs)
    return node.op in _NEVER_NEGATIVE or (first and node.op in _KEEP_THE_FIRST)
