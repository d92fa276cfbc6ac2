"""Load a model, and refuse one that is broken or past a limit."""

import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from behavior_versions.errors import ConfigError, quote

MAX_BYTES = 2**31 - 1
"""Protobuf's own limit. Larger models keep their weights in other files."""
MAX_NODES = 250_000
"""A function's nodes count once for each call."""
MAX_DEPTH = 64
"""How deeply subgraphs and function calls may be nested."""

FunctionKey = tuple[str, str, str]


def load(path: Path) -> ModelProto:
    """Parse the file, and nothing that it points to."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ConfigError("is not a regular file. Give the path of an .onnx file.")
        if status.st_size > MAX_BYTES:
            raise ConfigError("is past the limit of 2 GiB. Save its weights as external data.")
        if not status.st_size:
            raise ConfigError("is empty. Export or copy the model again.")
        model: ModelProto = ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}. Check the path.") from None
    except DecodeError:
        model = ModelProto()
    # Opsets follow the graph in the file, so a cut between the two shows here.
    if not model.HasField("graph") or not (model.opset_import or model.ir_version in (1, 2)):
        raise ConfigError(
            "is not a whole ONNX model: it is cut short, nested too deeply or in another format "
            "(a Git LFS pointer, say). Export or copy the model again, in ONNX's binary format."
        )
    _NodeCounter(model).measure(model.graph.node, depth=0)
    return model


def domain_of(name: str) -> str:
    """Return a domain's name. The standard one is "", and may also be spelt "ai.onnx"."""
    return "" if name == "ai.onnx" else name


def functions_of(model: ModelProto) -> dict[FunctionKey, FunctionProto]:
    functions: dict[FunctionKey, FunctionProto] = {}
    for function in model.functions:
        key = domain_of(function.domain), function.name, function.overload
        if functions.setdefault(key, function) != function:
            raise ConfigError(f"defines the function {quote(function.name)} twice. Keep one.")
    return functions


def called_by(node: NodeProto) -> FunctionKey:
    return domain_of(node.domain), node.op_type, node.overload


def subgraphs(attributes: Iterable[AttributeProto]) -> Iterator[GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


class _NodeCounter:
    """Counts the nodes that a walk would visit. Nested calls can make that number huge."""

    def __init__(self, model: ModelProto) -> None:
        self._functions = functions_of(model)
        self._counts: dict[tuple[FunctionKey, int], int] = {}

    def measure(self, nodes: Iterable[NodeProto], depth: int) -> int:
        if depth > MAX_DEPTH:
            raise ConfigError(
                f"nests functions and subgraphs past the limit of {MAX_DEPTH} levels. "
                "Look for a function that calls itself, or inline some."
            )
        count = 0
        for node in nodes:
            count += 1 + self._inside(node.attribute, depth) + self._call(called_by(node), depth)
            if count > MAX_NODES:
                raise ConfigError(
                    f"is past the limit of {MAX_NODES} nodes, with functions counted at each "
                    "call. Check the model in parts."
                )
        return count

    def _inside(self, attributes: Iterable[AttributeProto], depth: int) -> int:
        return sum(self.measure(graph.node, depth + 1) for graph in subgraphs(attributes))

    def _call(self, key: FunctionKey, depth: int) -> int:
        if key not in self._functions:
            return 0
        if (key, depth) not in self._counts:
            function = self._functions[key]
            defaults = self._inside(function.attribute_proto, depth)
            self._counts[key, depth] = defaults + self.measure(function.node, depth + 1)
        return self._counts[key, depth]
