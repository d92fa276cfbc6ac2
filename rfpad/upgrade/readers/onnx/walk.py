"""Visit each node once for each place where it runs: in the graph, in subgraphs, in functions."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto
from onnx import OperatorSetIdProto as Opset

from behavior_versions.errors import quote
from rfpad.core.source import OnnxFile, Source
from rfpad.upgrade.readers.findings import FoundLayers, UnreadableError, sounds_like_a_layer
from rfpad.upgrade.readers.onnx import contrib
from rfpad.upgrade.readers.onnx.inference import infer, schema_of
from rfpad.upgrade.readers.onnx.layers import LAYER_OPS, layer_output, read_layer
from rfpad.upgrade.readers.onnx.model import called_by, domain_of, functions_of, subgraphs
from rfpad.upgrade.readers.onnx.node import ResolvedNode
from rfpad.upgrade.readers.onnx.padding import least_sizes, zeros_added
from rfpad.upgrade.readers.onnx.signs import is_nonnegative
from rfpad.upgrade.readers.onnx.unusual import unusual_use
from rfpad.upgrade.readers.onnx.values import TensorFacts, either, from_tensor, from_type, typed
from rfpad.upgrade.readers.windows import pads

_WINDOW_ATTRIBUTES = {"auto_pad", "kernel_shape", "kernel_size", "ksize"}
_WRAPPERS = {"ATen", "EPContext", "PythonOp", "Snpe"}
"""These stand for any op, or for a whole compiled graph, so they are listed as layers."""


class _GraphScope(NamedTuple):
    values: ChainMap[str, TensorFacts]
    opsets: Mapping[str, int]
    arguments: Mapping[str, AttributeProto] | None = None
    """The attributes of the function call that this is inside."""
    prefix: str = ""


class GraphWalker:
    """Walks a model once, and collects its layers."""

    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self._functions = functions_of(model)
        self._findings = FoundLayers()
        self._may_convolve_int8 = False

    def source(self, path: Path) -> Source:
        graph = self._model.graph
        inputs = {each.name: from_type(each.type) for each in graph.input}
        if self._model.ir_version < 4:  # every weight had to be listed as an input
            for weight in graph.initializer:
                inputs.pop(weight.name, None)
        opsets = {"": 1, **_versions(self._model.opset_import)}
        self._graph(graph, _GraphScope(ChainMap(), opsets), inputs)
        if self._model.training_info:
            self._findings.opaque_ops.add("training_info")
        imported = {
            (str(domain_of(opset.domain)), opset.version)
            for owner in (self._model, *self._model.functions)
            for opset in owner.opset_import
        }
        file = OnnxFile(self._model.ir_version, tuple(sorted(imported)), self._may_convolve_int8)
        return self._findings.source(path, "onnx")._replace(onnx=file)

    def _graph(
        self, graph: GraphProto, outer: _GraphScope, inputs: Mapping[str, TensorFacts]
    ) -> list[TensorFacts]:
        values = {each.name: from_tensor(each) for each in graph.initializer}
        for sparse in graph.sparse_initializer:
            values[sparse.values.name] = typed(sparse.values.data_type, tuple(sparse.dims))
        values.update(inputs)  # an initializer that is also an input is only a default
        scope = outer._replace(values=outer.values.new_child(values))
        return self._body(graph.node, scope, [each.name for each in graph.output])

    def _subgraph(self, graph: GraphProto, outer: _GraphScope) -> list[TensorFacts]:
        # A loop may change the sign and the size of what it carries, whatever the body declares.
        inputs = {each.name: typed(each.type.tensor_type.elem_type) for each in graph.input}
        return self._graph(graph, outer, inputs)

    def _body(
        self, nodes: Sequence[NodeProto], scope: _GraphScope, results: list[str]
    ) -> list[TensorFacts]:
        # In a graph that is out of order, a name must not be taken for an outer one.
        scope.values.update({name: TensorFacts() for proto in nodes for name in proto.output})
        used = (_names_read(nodes) | set(results)) - {""}
        for index, proto in enumerate(nodes):
            outputs = self._node(_resolve(proto, index, scope), scope, used)
            scope.values.update(zip(proto.output, outputs, strict=False))
        return [scope.values.get(name, TensorFacts()) for name in results]

    def _node(self, node: ResolvedNode, scope: _GraphScope, used: set[str]) -> list[TensorFacts]:
        """Record what the node is, and return what is known of its first outputs."""
        is_standard = schema_of(node.domain, node.op, node.opset) is not None
        if (function := self._functions.get(called_by(node.proto))) is not None:
            outputs = self._call(function, node, scope)
            if not is_standard:
                return outputs
            # Runtimes differ on whether the function or the standard's op runs.
            self._findings.opaque_ops.add(node.op)
            return []
        branches = [self._subgraph(each, scope) for each in subgraphs(node.attributes.values())]
        if not node.domain and node.op in LAYER_OPS:
            return self._layer(node, used)
        if sounds_like_a_layer(node.op) and (node.domain, node.op) != ("", "MaxUnpool"):
            self._unreadable(node, "rfpad does not model the op {}.")
            return []
        if not is_standard:
            self._custom(node)
            return []
        self._findings.other_ops.add(unusual_use(node) or _full_op(node))
        if node.op == "If" and len(branches) == 2:
            return list(map(either, *branches))
        if branches:
            return [typed(value.dtype) for value in _loop_results(node, branches[0])]
        if not node.domain:
            outputs = [*infer(node), *[TensorFacts()] * len(node.proto.output)][
                : len(node.proto.output)
            ]
            zeros, least = zeros_added(node), least_sizes(node)
            return [
                each.with_sign(is_nonnegative(node, index))._replace(
                    zeros_added=zeros, least_sizes=least
                )
                for index, each in enumerate(outputs)
            ]
        return []

    def _layer(self, node: ResolvedNode, used: set[str]) -> list[TensorFacts]:
        if node.op == "ConvInteger":
            self._may_convolve_int8 |= any(node.input(i).dtype != TensorProto.UINT8 for i in (0, 1))
        is_norm = node.op.endswith("LpPool")
        op = node.op if is_norm else LAYER_OPS[node.op]
        try:
            layer, inputs = read_layer(node)
        except UnreadableError as error:
            self._findings.add_unreadable(node.name, op, str(error))
            return []
        pairs = zip(inputs.sizes, layer.windows, strict=False)
        is_short = any(size is not None and size < window.span for size, window in pairs)
        if is_norm and (pads(layer) or layer.ceil_mode or is_short):
            reason = "It is an LpPool whose windows leave the input, and rfpad has no such pool."
            self._findings.add_unreadable(node.name, op, reason)
        elif is_norm:
            self._findings.other_ops.add(node.op)
            self._findings.notes.append("Lp pools without padding are not listed.")
        elif pads(layer) and used.intersection(node.proto.output[1:]):
            reason = "It pads, and its indices are used. rfpad models the values of a max only."
            self._findings.add_unreadable(node.name, op, reason)
        else:
            self._findings.add(node.name, layer, inputs)
        return [layer_output(node, layer, inputs)]

    def _custom(self, node: ResolvedNode) -> None:
        if node.op in _WRAPPERS or not _WINDOW_ATTRIBUTES.isdisjoint(node.attributes):
            self._unreadable(node, "The op {} may be a conv or a pool, and rfpad cannot read it.")
        elif node.domain != contrib.DOMAIN or node.op not in contrib.HARMLESS_OPS:
            self._findings.opaque_ops.add(_full_op(node))
        else:
            self._findings.other_ops.add(_full_op(node))

    def _unreadable(self, node: ResolvedNode, reason: str) -> None:
        self._findings.add_unreadable(node.name, node.op, reason.format(quote(_full_op(node))))

    def _call(
        self, function: FunctionProto, node: ResolvedNode, caller: _GraphScope
    ) -> list[TensorFacts]:
        arguments = {**{each.name: each for each in function.attribute_proto}, **node.attributes}
        # A graph that is passed in is read once, here, with nothing known of the names it sees.
        for name, argument in list(arguments.items()):
            for graph in subgraphs([argument]):
                arguments.pop(name, None)
                self._subgraph(graph, caller._replace(values=ChainMap(), prefix=f"{node.name}/"))
        given = {name: node.given(index) for index, name in enumerate(function.input)}
        scope = _GraphScope(
            ChainMap({name: value or _LEFT_OUT for name, value in given.items()}),
            {**caller.opsets, **_versions(function.opset_import)},
            arguments,
            f"{node.name}/",
        )
        return self._body(function.node, scope, list(function.output))


_LEFT_OUT = TensorFacts()
"""Marks an optional input that a function's caller left out. It is compared with `is`."""


def _resolve(proto: NodeProto, index: int, scope: _GraphScope) -> ResolvedNode:
    # Protobuf hands out bytes for a name that is not UTF-8.
    op, domain = str(proto.op_type), str(domain_of(proto.domain))
    name = proto.name or next(iter(proto.output), "") or f"{op}_{index}"
    found = (scope.values.get(each, TensorFacts()) if each else _LEFT_OUT for each in proto.input)
    inputs = tuple(None if value is _LEFT_OUT else value for value in found)
    attributes: dict[str, AttributeProto] = {}
    opset = scope.opsets.get(domain, 1)
    node = ResolvedNode(f"{scope.prefix}{name}", proto, domain, op, opset, inputs, attributes)
    for attribute in proto.attribute:
        key, reference = str(attribute.name), attribute.ref_attr_name
        if key in attributes:
            raise node.error(quote(key), "is given twice. Keep one.")
        if not reference:
            attributes[key] = attribute
        elif scope.arguments is None:
            raise node.error(quote(key), "is a reference outside any function. Give its value.")
        elif reference in scope.arguments:
            attributes[key] = scope.arguments[reference]
    return node


def _versions(opsets: Iterable[Opset]) -> dict[str, int]:
    return {domain_of(each.domain): each.version for each in opsets}


def _full_op(node: ResolvedNode) -> str:
    return f"{node.domain}.{node.op}" if node.domain else node.op


def _loop_results(node: ResolvedNode, body_results: list[TensorFacts]) -> list[TensorFacts]:
    """Pick the results of a loop's body that have the dtypes of the loop's outputs."""
    return {"Loop": body_results[1:], "Scan": body_results}.get(node.op, [])


def _names_read(nodes: Iterable[NodeProto]) -> set[str]:
    names: set[str] = set()
    for node in nodes:
        names.update(node.input)
        for graph in subgraphs(node.attribute):
            names.update(_names_read(graph.node), (each.name for each in graph.output))
    return names
