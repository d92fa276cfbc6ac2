"""The file that `--output` names, for the commands that run a script."""

from pathlib import Path

from behavior_versions import ConfigError
from behavior_versions.errors import printable
from behavior_versions.files import check_replaceable, replace_file


def writable(name: str, script: str) -> Path:
    """Check that the file can be written, and return a path that survives a change of directory."""
    path = Path(name).absolute()
    if path.exists() and path.samefile(script):
        raise unwritable(name, "it is the script")
    try:
        check_replaceable(path)
    except OSError as error:
        raise unwritable(name, error.strerror) from None
    return path


def unwritable(name: str, cause: str | None) -> ConfigError:
    return ConfigError(
        f"{printable(name)}: the report cannot be written there: {cause}. Name another --output."
    )


def write(path: Path, text: str) -> None:
    replace_file(path, text.encode(errors="backslashreplace"))
