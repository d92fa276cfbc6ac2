"""The file that `--output` names, for the commands that run a script."""

import os
import shutil
import tempfile
from pathlib import Path

from behavior_versions import ConfigError
from behavior_versions.errors import printable


def writable(name: str, script: str) -> Path:
    """The file to write, as a path that holds wherever the script moves to."""
    path = Path(name).absolute()
    if path.is_dir():
        raise unwritable(name, "it is a directory")
    if path.exists() and path.samefile(script):
        raise unwritable(name, "it is the script")
    if path.exists() and not os.access(path, os.W_OK):
        raise unwritable(name, "it is read-only")
    if not _is_stream(path):
        try:
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
        except OSError as error:
            raise unwritable(name, error.strerror) from None
    return path


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, can only be added to."""
    is_descriptor = path.parent in (Path("/dev"), Path("/dev/fd"))
    return path.exists() and (is_descriptor or not path.is_file())


def unwritable(name: str, cause: str | None) -> ConfigError:
    return ConfigError(
        f"{printable(name)}: the report cannot be written there: {cause}. Name another --output."
    )


def write(path: Path, text: str) -> None:
    content = text.encode(errors="backslashreplace")
    if _is_stream(path):
        with path.open("ab") as stream:
            stream.write(content)
        return
    path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".rfpad-", dir=path.parent) as directory:
        draft = Path(directory, path.name)
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
