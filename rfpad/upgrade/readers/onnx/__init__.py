"""Read the convs and pools of an ONNX model. Importing this does not import `onnx`."""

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
