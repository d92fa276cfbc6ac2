"""Small ONNX models, written in ONNX's text syntax."""

import onnx

from rfpad.upgrade.readers.onnx import read

POOL = "MaxPool<kernel_shape=[3], pads=[1, 1]>"


def header(opset=19, ir=10):
    domains = '"local": 1, "custom": 1, "com.microsoft": 1'
    return f'<ir_version: {ir}, opset_import: ["": {opset}, {domains}]>'


def function(signature, body):
    return f'<domain: "local", opset_import: ["": 19, "local": 1]> {signature} {{ {body} }}\n'


def model(body, inputs="float[1, 1, 8] x", *, weights="", functions="", opset=19, ir=10):
    """A model whose output is `y`."""
    graph = f"graph ({inputs}) => (y) {f'<{weights}>' if weights else ''} {{ {body} }}"
    return onnx.parser.parse_model(f"{header(opset, ir)} {graph} {functions}")


def save(folder, proto):
    path = folder / "model.onnx"
    path.write_bytes(proto.SerializeToString())
    return path


def source_of(folder, *args, **kwargs):
    return read(save(folder, model(*args, **kwargs)))
