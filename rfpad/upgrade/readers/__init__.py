"""Readers turn a file into a `Source`. Each is imported only when a file needs it."""

from pathlib import Path

from behavior_versions import ConfigError
from behavior_versions.errors import printable
from rfpad.core.source import Source

_CONFIGS = (".toml", ".yaml", ".yml", ".json")
_RETURNN = (".py", ".config")


def kind_of(path: Path) -> str:
    """Tell a file's kind: `"config"`, `"onnx"`, `"mxnet"` or `"returnn"`."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        from rfpad.upgrade.readers.mxnet import is_symbol_file
        from rfpad.upgrade.readers.returnn import is_json_config

        if is_symbol_file(path):
            return "mxnet"
        if is_json_config(path):
            return "returnn"
    if suffix in _CONFIGS or path.is_dir():
        return "config"
    if suffix in (".onnx", *_RETURNN):
        return "returnn" if suffix in _RETURNN else "onnx"
    raise ConfigError(
        f"{printable(str(path))}: rfpad does not read this type of file. Name one that ends in "
        f"{', '.join((*_CONFIGS, *_RETURNN))} or .onnx."
    )


def read(path: Path, history: str = "") -> Source:
    """Read a file of any kind. `history` chooses among the toolkits that a config may be for."""
    from importlib import import_module

    kind = kind_of(path)
    reader = import_module(f"rfpad.upgrade.readers.{kind}")
    source: Source = reader.read(path, history) if kind == "config" else reader.read(path)
    return source


def is_of_interest(path: Path) -> bool:
    """Whether a file that a directory search has found should be checked."""
    try:
        kind = kind_of(path)
    except ConfigError:
        return False
    if kind == "config":
        from rfpad.upgrade.readers.config import mentions_rfpad

        return mentions_rfpad(path)
    if kind == "returnn":
        from rfpad.upgrade.readers.returnn import looks_like_config

        return looks_like_config(path)
    return True
