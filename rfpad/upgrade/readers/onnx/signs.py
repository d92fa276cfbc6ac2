"""Rules that say when the output of a standard op is certain to have no cell below 0.

NaN and -0.0 are not below 0. Signed integers wrap around, so arithmetic keeps a sign in floats
only. An op that is not named here has no known sign.
"""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from rfpad.upgrade.readers.onnx.node import ResolvedNode
from rfpad.upgrade.readers.onnx.values import FLOATS, TensorFacts, from_tensor

Rule = Callable[[ResolvedNode], bool]

_INTEGER_RANGES = {
    TensorProto.BOOL: (0, 1),
    **{
        getattr(TensorProto, name.upper()): (int(np.iinfo(name).min), int(np.iinfo(name).max))
        for bits in (8, 16, 32, 64)
        for name in (f"int{bits}", f"uint{bits}")
    },
}


def is_nonnegative(node: ResolvedNode, output: int) -> bool:
    """Whether this output of a node in the standard domain is certain not to go below 0."""
    rule = _RULES.get(node.op)
    return rule is not None and (output == 0 or node.op == "Split") and rule(node)


def _first(node: ResolvedNode) -> bool:
    return node.input(0).nonnegative


def _all(node: ResolvedNode) -> bool:
    return _first(node) and all(value.nonnegative for value in node.inputs if value)


def _is_float(node: ResolvedNode) -> bool:
    return node.input(0).dtype in FLOATS


def _absent_or_nonnegative(value: TensorFacts | None) -> bool:
    return value is None or value.nonnegative


def _is_positive(value: TensorFacts) -> bool:
    """Nonnegative is not enough for a divisor: 1 / -0.0 is -inf."""
    return value.constant is not None and bool((value.constant > 0).all())


def _clip(node: ResolvedNode) -> bool:
    # The upper bound is applied last, so it wins over the lower one.
    if node.opset < 11:
        return (_first(node) or node.number("min", -1) >= 0) and node.number("max", 0) >= 0
    return (_first(node) or node.input(1).nonnegative) and _absent_or_nonnegative(node.given(2))


def _mul(node: ResolvedNode) -> bool:
    is_square = len(node.proto.input) == 2 and len(set(node.proto.input)) == 1
    return _is_float(node) and (is_square or _all(node))


def _pow(node: ResolvedNode) -> bool:
    exponent = node.input(1).constant
    is_even = exponent is not None and bool(
        np.isfinite(exponent).all() and not (exponent % 2).any()
    )
    return _is_float(node) and (is_even or _all(node))


def _pad(node: ResolvedNode) -> bool:
    if node.text("mode", "constant") in ("reflect", "edge", "wrap"):
        return _first(node)
    return _first(node) and node.number("value", 0) >= 0 and _absent_or_nonnegative(node.given(2))


def _resize(node: ResolvedNode) -> bool:
    never_overshoots = node.text("mode", "nearest") in ("nearest", "linear", "bilinear")
    return _first(node) and never_overshoots and node.number("extrapolation_value", 0) >= 0


def _lrn(node: ResolvedNode) -> bool:
    return _first(node) and node.number("bias", 1) >= 0 and node.number("alpha", 0) >= 0


def _cast(node: ResolvedNode) -> bool:
    if node.opset < 6:  # the target was a name
        return False
    target = node.integer("to", 0) if node.op == "Cast" else node.input(1).dtype
    source = node.input(0).dtype
    if source in _INTEGER_RANGES and target in _INTEGER_RANGES:
        return _first(node) and _INTEGER_RANGES[source][1] <= _INTEGER_RANGES[target][1]
    return _first(node) and target in FLOATS


def _quantize(node: ResolvedNode) -> bool:
    return _all(node) and _is_positive(node.input(1))


def _dequantize(node: ResolvedNode) -> bool:
    x, zero_point = node.input(0), node.given(2)
    lowest = 0 if x.nonnegative else _INTEGER_RANGES.get(x.dtype, (-np.inf,))[0]
    zero = np.zeros(()) if zero_point is None else zero_point.constant
    if zero is None or (x.dtype == TensorProto.INT32 and zero.any()):
        return False
    return node.input(1).nonnegative and bool((zero.astype(float) <= lowest).all())


def _constant_of_shape(node: ResolvedNode) -> bool:
    return "value" not in node.attributes or from_tensor(node.attributes["value"].t).nonnegative


def _reduce_max(node: ResolvedNode) -> bool:
    """A max of no cells is -inf, so each size must be known."""
    shape = node.input(0).shape
    return _first(node) and shape is not None and all(shape)


def _for(ops: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(ops.split(), rule)


_RULES: dict[str, Rule] = {
    **_for("Relu Sigmoid HardSigmoid Softplus Softmax Hardmax Exp Shape Size", lambda _: True),
    **_for("Abs ReduceL1 ReduceL2 ReduceSumSquare", _is_float),
    # These move, repeat or drop cells, or add zeros.
    **_for(
        "Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Expand Tile Gather "
        "GatherElements GatherND Compress DepthToSpace SpaceToDepth ReverseSequence Trilu "
        "CenterCropPad Dropout TopK ReduceMin MaxUnpool SplitToSequence SequenceAt "
        "ConcatFromSequence",
        _first,
    ),
    # These map 0 and above to 0 and above.
    **_for(
        "LeakyRelu PRelu Elu Celu Gelu HardSwish Mish Softsign Tanh Sqrt Floor Ceil Round Sign",
        _first,
    ),
    **_for("Concat Min SequenceConstruct", _all),
    **_for("Add Sum Mean MatMul Conv ConvTranspose", lambda node: _is_float(node) and _all(node)),
    **_for("ReduceSum ReduceMean ReduceProd", lambda node: _is_float(node) and _first(node)),
    **_for("Resize Upsample", _resize),
    **_for("Cast CastLike", _cast),
    "Clip": _clip,
    "ConstantOfShape": _constant_of_shape,
    "DequantizeLinear": _dequantize,
    "Div": lambda node: _first(node) and _is_positive(node.input(1)),
    "LRN": _lrn,
    "Max": lambda node: any(value.nonnegative for value in node.inputs if value),
    "Mul": _mul,
    "Pad": _pad,
    "Pow": _pow,
    "QuantizeLinear": _quantize,
    "ReduceMax": _reduce_max,
    "ThresholdedRelu": lambda node: _first(node) or node.number("alpha", 1) >= 0,
    "Where": lambda node: node.input(1).nonnegative and node.input(2).nonnegative,
}
