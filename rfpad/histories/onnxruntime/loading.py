"""Which files a release of ONNX Runtime refuses to load.

The limits were found by loading one-node models in the first and the last patch of each release.
"""

from collections.abc import Mapping

from rfpad.core.source import OnnxFile

# Each table maps a release to the newest version that it, and the releases up to the next, take.
_IR_VERSIONS = {16: 9, 18: 10, 23: 11, 24: 13, 32: 14}
_STANDARD = {16: 19, 17: 20, 18: 21, 21: 22, 23: 23, 24: 25, 25: 26, 32: 28}
_OPSETS = {
    "": _STANDARD,
    "com.ms.internal.nhwc": _STANDARD,
    "ai.onnx.ml": {16: 3, 17: 4, 18: 5},
    "ai.onnx.preview": {28: 1},
    "ai.onnx.preview.training": {16: 1},
    "ai.onnx.training": {16: 1},
    "com.microsoft": {16: 1},
    "com.microsoft.nchwc": {16: 1},
}
_OLDEST_OPSET = 7
_SIGNED_CONV_INTEGER = 24


def refusal(release: str, file: OnnxFile) -> str | None:
    """Complete "It cannot be relied on to load this model, because ...", if that is so."""
    minor = int(release.partition(".")[2])
    for domain, opset in file.opsets:
        if (newest := _at(minor, _OPSETS.get(domain, {}))) is not None and opset > newest:
            of_domain = f" of {domain}" if domain else ""
            return f"the model has opset {opset}{of_domain}, and it takes at most {newest}"
        if not domain and opset < _OLDEST_OPSET:
            return f"the model has opset {opset}, and it has all ops only from {_OLDEST_OPSET} on"
    if (newest := _at(minor, _IR_VERSIONS)) is not None and file.ir_version > newest:
        return f"the model has IR version {file.ir_version}, and it takes at most {newest}"
    if file.may_convolve_int8 and minor < _SIGNED_CONV_INTEGER:
        return "it runs ConvInteger only on uint8"
    return None


def _at(minor: int, newest: Mapping[int, int]) -> int | None:
    return max((limit for since, limit in newest.items() if since <= minor), default=None)
