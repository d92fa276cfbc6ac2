"""Read the convs and pools of an ONNX model. Importing this does not import `onnx`.

Absent attributes take ONNX's defaults, and no layer has lengths. A layer has its node's name, or
else its first output's. Inside a function it is `call/node`, and a name that repeats gets `#2`.
From IR version 4 on, an initializer that is also an input can be overridden, so its value is not
used. Nor is that of a tensor with more than 4,096 cells.
"""

import importlib.util
from pathlib import Path

from behavior_versions.errors import ConfigError, printable
from rfpad.core.source import Source

__all__ = ["read"]


def read(path: Path) -> Source:
    """Read the layers of a binary ONNX file. External weights are never opened."""
    try:
        if importlib.util.find_spec("onnx") is None:
            raise ConfigError('reading ONNX needs the onnx package. Run: pip install "rfpad[onnx]"')
        from rfpad.upgrade.readers.onnx.model import load
        from rfpad.upgrade.readers.onnx.walk import GraphWalker

        return GraphWalker(load(path)).source(path)
    except ConfigError as error:
        raise ConfigError(printable(f"{path}: {error}")) from None
