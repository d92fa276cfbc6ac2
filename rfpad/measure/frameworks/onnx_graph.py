"""The nodes of an ONNX model, and a second run of them that shows every node's output.

A session only returns the graph's outputs, and asking it for more would change what it optimizes.
So the nodes run again in sessions of their own, a few at a time, which bounds the memory.
"""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from rfpad.measure.frameworks.base import Array, concealed

_NODES_AT_ONCE = 16
_MOST_OPTION_CELLS = 10
_MOST_BYTES = 2**31


class PartialSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """Runs a few nodes. A capture does not take it for one of the program's models."""

    is_partial = True


@dataclass(eq=False)
class Node:
    """A node that works on the model's data. Its class is named after its op."""

    name: str
    inputs: list[str]
    outputs: list[str]
    weights: dict[str, Callable[[], Array]] = field(default_factory=dict)
    """By the op's name for that input and the name in the file, as in `W:conv.weight`."""
    options: dict[str, str] = field(default_factory=dict)


@functools.cache
def _class_of(op: str) -> type[Node]:
    return type(op, (Node,), {})


class Graph:
    def __init__(self, session: Any) -> None:
        path = session._model_path
        self._folder = os.path.dirname(os.path.abspath(path)) if path else ""
        self._model = (
            onnx.load_model(path, "protobuf", load_external_data=False)
            if path
            else onnx.load_model_from_string(session._model_bytes)
        )
        self._level = session.get_session_options().graph_optimization_level
        self._providers = session.get_providers()
        graph = self._model.graph
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        if sum(np.prod(t.dims, dtype=float) * 4 for t in self._stored.values()) > _MOST_BYTES:
            raise ValueError("the model is too large to hold twice")
        self._constants: dict[str, Callable[[], Array]] = {
            name: functools.partial(numpy_helper.to_array, tensor, self._folder)
            for name, tensor in self._stored.items()
        }
        self._sizes = {name: int(np.prod(tensor.dims)) for name, tensor in self._stored.items()}
        self._protos = [proto for proto in graph.node if not self._learn_constant(proto)]
        self.nodes = [self._node(proto) for proto in self._protos]
        self._last_use = {
            name: i for i, node in enumerate(self.nodes) for name in _reads(self._protos[i])
        }
        self._sessions: dict[tuple[int, tuple[str, ...]], PartialSession] = {}

    def _learn_constant(self, proto: Any) -> bool:
        """Exporters write a weight as a `Constant` too, or hand it on or transpose it first."""
        attributes = _attributes(proto)
        if proto.op_type == "Constant" and isinstance(attributes.get("value"), onnx.TensorProto):
            read = functools.partial(numpy_helper.to_array, attributes["value"], self._folder)
            self._constants[proto.output[0]] = read
            self._sizes[proto.output[0]] = int(np.prod(attributes["value"].dims))
            return True
        if proto.op_type in ("Identity", "Transpose") and proto.input[0] in self._constants:
            source, order = self._constants[proto.input[0]], attributes.get("perm")
            is_copy = proto.op_type == "Identity"
            self._constants[proto.output[0]] = (
                source if is_copy else lambda: source().transpose(order)
            )
            self._sizes[proto.output[0]] = self._sizes[proto.input[0]]
            return True
        return False

    def _node(self, proto: Any) -> Node:
        outputs = [name for name in proto.output if name]
        inputs = [name for name in _reads(proto) if name not in self._constants]
        node = _class_of(proto.op_type)(proto.name or outputs[0], inputs, outputs)
        is_standard = proto.domain in ("", "ai.onnx") and onnx.defs.has(proto.op_type)
        for name, value in _attributes(proto).items():
            if isinstance(value, float):
                node.options[name] = repr(_shortest(value))
            elif isinstance(value, int) or _is_list_of(value, int):
                node.options[name] = repr(value)
            elif isinstance(value, bytes) or _is_list_of(value, bytes):
                text = repr(np.char.decode(value, errors="replace").tolist())
                is_own = is_standard and proto.op_type != "Constant"
                node.options[name] = text if is_own else concealed(text)
        formal = onnx.defs.get_schema(proto.op_type).inputs if is_standard else []
        for index, name in enumerate(proto.input):
            if name in self._constants:
                role = formal[index].name if index < len(formal) else str(index)
                if (
                    proto.op_type in ("Pad", "Clip", "Resize")
                    and self._sizes[name] <= _MOST_OPTION_CELLS
                ):
                    node.options[role] = repr(self._constants[name]().tolist())
                else:
                    node.weights[f"{role}:{name}"] = self._constants[name]
        return node

    def outputs_of(self, index: int, values: dict[str, Any]) -> None:
        """See to it that `values` holds the outputs of a node. Ask for the nodes in order."""
        if index % _NODES_AT_ONCE:
            return
        for name in [name for name in values if self._last_use.get(name, -1) < index]:
            del values[name]
        protos = self._protos[index : index + _NODES_AT_ONCE]
        made = [name for proto in protos for name in proto.output if name]
        needed = dict.fromkeys(n for proto in protos for n in _reads(proto) if n not in made)
        feed = {name: values[name] for name in needed if name in values}
        key = index, tuple(feed)
        if key not in self._sessions:
            constants = [name for name in needed if name not in feed]
            self._sessions[key] = self._session(protos, feed, constants, made)
        values.update(zip(made, self._sessions[key].run(made, feed), strict=True))

    def _session(
        self, protos: Sequence[Any], feed: Mapping[str, Any], constants: list[str], made: list[str]
    ) -> PartialSession:
        graph = helper.make_graph(
            protos,
            "part",
            [_described(name, value) for name, value in feed.items()],
            [onnx.ValueInfoProto(name=name) for name in made],
            [numpy_helper.from_array(self._constants[name](), name) for name in constants],
        )
        model = helper.make_model(
            graph,
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
            ir_version=max(self._model.ir_version, 4),  # Before 4, a weight had to be an input too.
        )
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level, options.log_severity_level = self._level, 4
        options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
        return PartialSession(
            model.SerializeToString(), options, self._providers, enable_fallback=0
        )


def _described(name: str, value: Any) -> Any:
    if isinstance(value, list):
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        return helper.make_tensor_sequence_value_info(name, kind, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)


def _attributes(proto: Any) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}


def _reads(proto: Any) -> Iterator[str]:
    """A node's inputs, and what the bodies of an `If` or a `Loop` read from around them."""
    yield from filter(None, proto.input)
    for body in (attribute.g for attribute in proto.attribute if attribute.HasField("g")):
        own = {value.name for value in (*body.input, *body.initializer)}
        own.update(name for node in body.node for name in node.output)
        read = [name for node in body.node for name in _reads(node)]
        yield from (name for name in (*read, *(out.name for out in body.output)) if name not in own)


def _is_list_of(value: Any, kind: type) -> bool:
    return (
        isinstance(value, list)
        and 0 < len(value) <= _MOST_OPTION_CELLS
        and isinstance(value[0], kind)
    )


def _shortest(value: float) -> float:
    """An attribute is a float32, so 1e-05 is stored as 9.999999747378752e-06."""
    return float(str(np.float32(value)))
