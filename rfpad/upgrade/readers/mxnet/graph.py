"""Walk a symbol file's graph, and find the release that saved it."""

from pathlib import Path

from behavior_versions.config import Document, Table, TextError, parse_json
from behavior_versions.errors import quote
from rfpad.core.source import Source
from rfpad.histories.mxnet import MxnetBehavior
from rfpad.upgrade.readers.findings import FoundLayers, UnreadableError, sounds_like_a_layer
from rfpad.upgrade.readers.mxnet.harmless import is_harmless
from rfpad.upgrade.readers.mxnet.layers import LAYER_OPS, read_layer
from rfpad.upgrade.readers.mxnet.node import SymbolNode, field
from rfpad.upgrade.readers.mxnet.signs import is_nonnegative
from rfpad.upgrade.readers.windows import pool_keeps_sign


def source_of(document: Document) -> Source:
    try:
        root = parse_json(document.text)
    except TextError as error:
        raise document.error(error, error.offset) from None
    findings, graph = FoundLayers(), _object(document, root, "the file", 0)
    _walk(document, graph, findings)

    known = [str(version) for version in MxnetBehavior.versions]
    release = _release(document, graph)
    version = "{}.{}".format(*release) if release else ""
    doubts: tuple[str, ...] = ()
    if version not in known:
        is_newer = release is not None and release >= (1, 0)
        saved = f"was saved by MXNet {version}" if release else "names no MXNet version"
        version = known[-1 if is_newer else 0]
        findings.notes.append(
            f"The file {saved}. rfpad knows {known[0]} to {known[-1]}, and takes it for {version}."
        )
        if is_newer:
            doubts = ("Its release is newer than rfpad knows. Compare the outputs by running it.",)
    source = findings.source(Path(document.name), "mxnet", MxnetBehavior.at(version))
    return source._replace(doubts=source.doubts + doubts)


def _object(document: Document, value: object, what: str, start: int) -> Table:
    if not isinstance(value, Table):
        raise document.error(f"{what} is {quote(value)}. Use an object, as MXNet saves it.", start)
    return value


def _release(document: Document, graph: Table) -> tuple[int, int] | None:
    """Return the major and the minor version. The file spells 1.9.1 as 10901."""
    attributes = field(document, graph, "attrs", Table, Table())
    if "mxnet_version" not in attributes:
        return None
    match field(document, attributes, "mxnet_version", list):
        case [_, int(number)] if number >= 0 and not isinstance(number, bool):
            return divmod(number // 100, 100)
        case other:
            problem = f'"mxnet_version" is {quote(other)}. Use the form ["int", 10901].'
            raise document.error_at(attributes, "mxnet_version", problem)


def _walk(document: Document, graph: Table, findings: FoundLayers) -> None:
    """Collect a graph's layers. Nothing is assumed about the inputs of a subgraph."""
    tables = field(document, graph, "nodes", list)
    signed: list[tuple[str, bool]] = []
    matrices: set[int] = set()  # the nodes whose output has two axes
    for table, start in zip(tables, tables.starts, strict=True):
        node = SymbolNode(document, _object(document, table, "a node", start), start)
        inputs = []
        for index, output in node.inputs(nodes_before=len(signed)):
            op, nonnegative = signed[index]
            inputs.append(nonnegative and (output == 0 or op == "SliceChannel"))
            if node.op == "SoftmaxOutput" and len(inputs) == 1 and index not in matrices:
                findings.other_ops.add("SoftmaxOutput over more than two axes")  # changed in 1.7
        if node.op == "Flatten" or (
            node.op == "FullyConnected" and node.switch("flatten") is not False
        ):
            matrices.add(len(signed))
        for subgraph in node.subgraphs:
            _walk(document, _object(document, subgraph, "a subgraph", start), findings)
        signed.append((node.op, not node.subgraphs and _visit(node, inputs, findings)))


def _visit(node: SymbolNode, inputs: list[bool], findings: FoundLayers) -> bool:
    """Record what the node is, and say whether its output is nonnegative."""
    if node.op in LAYER_OPS:
        try:
            layer, given = read_layer(node, inputs[:1] == [True])
        except UnreadableError as error:
            findings.add_unreadable(node.name, node.op, str(error), node.line)
            return False
        findings.add(node.name, layer, given, node.line)
        is_pool = layer.op.endswith("pool")
        return is_pool and given.nonnegative and pool_keeps_sign(layer, given.sizes)
    if node.op == "null":  # a variable, which old releases gave the attributes of its layer
        return False
    op = f"Custom {node.text('op_type')}".strip() if node.op == "Custom" else node.op
    if sounds_like_a_layer(op) or node.has("kernel"):
        reason = f"rfpad does not model the op {quote(op)}."
        findings.add_unreadable(node.name, node.op, reason, node.line)
    elif not is_harmless(op):
        findings.opaque_ops.add(op)
    else:
        findings.other_ops.add(op)
    return is_nonnegative(node, inputs)
