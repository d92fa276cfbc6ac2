"""Shapes and small constants, worked out node by node from the graph's inputs.

The shapes that a file stores for inner values are never read: they go stale when an input is
resized. Whatever fails here is left unknown.
"""

import functools
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, NodeProto, TensorProto, defs, helper, numpy_helper, shape_inference

from rfpad.upgrade.readers.onnx.node import ResolvedNode
from rfpad.upgrade.readers.onnx.values import (
    UNKNOWN_SIZE,
    Shape,
    TensorFacts,
    from_array,
    from_sizes,
    from_tensor,
    from_type,
    is_small,
    typed,
)

_MOVING = {"Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_FOLDED = _MOVING | {"Add", "Cast", "ConstantOfShape", "Div", "Mul", "Neg", "Sub"}
"""The ops that are run on small constants. Exporters compute shapes and pads with them."""

_CONSTANT_DTYPES = {
    AttributeProto.INT: np.int64,
    AttributeProto.INTS: np.int64,
    AttributeProto.FLOAT: np.float32,
    AttributeProto.FLOATS: np.float32,
}


@functools.lru_cache(maxsize=1024)
def schema_of(domain: str, op: str, opset: int) -> defs.OpSchema | None:
    """Return the standard's definition of an op, or None if it has none."""
    try:
        return defs.get_schema(op, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def infer(node: ResolvedNode) -> list[TensorFacts]:
    """Work out what is known of the outputs of a standard node that has no subgraph."""
    if node.op == "Constant":
        return [_constant(node)]
    shape = node.input(0).shape
    if node.op == "Shape" and shape is not None:
        sizes = shape[node.integer("start", 0) : node.integer("end", len(shape))]
        return [from_sizes(np.array([size or UNKNOWN_SIZE for size in sizes], np.int64))]
    if (partial := _partial_shape(node)) is not None:
        return [typed(node.input(0).dtype, partial)]

    inputs = {f"in{index}": value for index, value in enumerate(node.inputs) if value}
    schema = schema_of(node.domain, node.op, node.opset)
    if schema is None or not all(value.dtype for value in inputs.values()):
        return []
    alone = _standalone(node)
    constants = {name: v.constant for name, v in inputs.items() if v.constant is not None}
    try:
        types = shape_inference.infer_node_outputs(
            schema,
            alone,
            {name: value.as_type() for name, value in inputs.items()},
            {name: numpy_helper.from_array(array) for name, array in constants.items()},
            opset_imports=[helper.make_opsetid(node.domain, node.opset)],
        )
        outputs = [
            from_type(types[name]) if name in types else TensorFacts() for name in alone.output
        ]
    except Exception:  # onnx raises many kinds, with no common base
        return []
    if node.op in _FOLDED and outputs and is_small(outputs[0]):
        return [_fold(node, alone, outputs[0])]
    return outputs


def _standalone(node: ResolvedNode) -> NodeProto:
    """Copy a node, with fresh names and with a function's attributes filled in."""
    alone = NodeProto(op_type=node.op, domain=node.domain)
    alone.input.extend(f"in{index}" if value else "" for index, value in enumerate(node.inputs))
    alone.output.extend(f"out{index}" for index in range(len(node.proto.output)))
    for name, attribute in node.attributes.items():
        alone.attribute.append(attribute)
        alone.attribute[-1].name = name
    return alone


def _constant(node: ResolvedNode) -> TensorFacts:
    if len(node.attributes) != 1:
        return TensorFacts()
    (attribute,) = node.attributes.values()
    if attribute.type == AttributeProto.TENSOR:
        return from_tensor(attribute.t)
    if attribute.type not in _CONSTANT_DTYPES:
        return TensorFacts()
    array = np.array(helper.get_attribute_value(attribute), _CONSTANT_DTYPES[attribute.type])
    value = from_array(array)
    return value if is_small(value) else value._replace(constant=None)


def _fold(node: ResolvedNode, alone: NodeProto, inferred: TensorFacts) -> TensorFacts:
    """Run a node on small constants. It may move an unknown size, but not compute with one."""
    feeds = {}
    for index, value in enumerate(node.inputs):
        if value is not None:
            is_moved = node.op == "Concat" or (node.op in _MOVING and index == 0)
            feeds[f"in{index}"] = _with_unknown_sizes(value) if is_moved else value.constant
    if any(array is None for array in feeds.values()):
        return inferred
    if node.op == "ConstantOfShape" and inferred.dtype != TensorProto.INT64:
        return inferred  # not worth the evaluator's import: shapes and pads are int64
    if any(each.t.data_location == TensorProto.EXTERNAL for each in alone.attribute):
        return inferred
    from onnx.reference import ReferenceEvaluator

    graph = helper.make_graph([alone], "fold", [], [helper.make_empty_tensor_value_info("out0")])
    try:
        with warnings.catch_warnings(action="error"):  # an overflow has no certain result
            (result,) = ReferenceEvaluator(graph, opsets={"": node.opset}).run(None, feeds)
            read = from_sizes if inferred.dtype == TensorProto.INT64 else from_array
            folded = read(np.asarray(result))
    except Exception:  # as above
        return inferred
    return folded if (folded.dtype, folded.shape) == inferred[:2] else inferred


def _with_unknown_sizes(value: TensorFacts) -> NDArray[Any] | None:
    if value.constant is not None:
        return value.constant
    if value.partial is None and value.dtype == TensorProto.INT64 and value.shape == (1,):
        return np.array([UNKNOWN_SIZE], np.int64)  # a size that was computed from an unknown one
    return value.partial


def _partial_shape(node: ResolvedNode) -> Shape | None:
    """Infer an output's shape where only some sizes are known. onnx gives up on all of them."""
    shape, target = node.input(0).shape, None
    if node.op == "Slice" and shape and (axes := node.input(3).constant) is not None:
        if node.input(1).constant is None or node.input(2).constant is None:
            cut = set(axes.flat)
            return tuple(None if {i, i - len(shape)} & cut else n for i, n in enumerate(shape))
    elif node.op == "Reshape":
        target = node.input(1).partial
    elif node.op == "Resize" and "axes" not in node.attributes:
        is_exact = node.text("keep_aspect_ratio_policy", "stretch") == "stretch"
        target = node.input(3).partial if is_exact else None
    return None if target is None else tuple(int(n) if n > 0 else None for n in target.flat)
