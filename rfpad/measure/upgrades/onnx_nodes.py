"""Naming the ONNX node that an upgrade of ONNX Runtime changes, with the proof of `check`."""

import ast
import contextlib

from behavior_versions import ConfigError
from rfpad.measure.upgrades.differences import UserPair
from rfpad.upgrade.checker import check

_PACKAGES = ("onnxruntime", "onnxruntime-gpu")


def changed_nodes(call: UserPair, versions: dict[str, tuple[str, str]]) -> list[tuple[str, str]]:
    """The name and the op of each node that is proved to change, if a session made this call."""
    file = call.new["inputs"].get("self._model_path", "None")
    for old, new in (versions[name] for name in _PACKAGES if name in versions):
        with contextlib.suppress(ConfigError, ImportError, SyntaxError, TypeError):
            report = check(ast.literal_eval(file), f"onnxruntime:{old}", f"onnxruntime:{new}")
            return [(layer.name, layer.op) for layer in report.layers if layer.verdict == "changes"]
    return []
