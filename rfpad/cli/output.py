"""The file that `--output` names, for the commands that run a script."""

import os
import re
from pathlib import Path

from behavior_versions import ConfigError
from behavior_versions.errors import printable
from behavior_versions.files import check_replaceable, replace_file
from rfpad.cli.terminal import show_report


def writable(name: str, script: str, *arguments: str) -> Path:
    """Check that the file can be written, and return a path that survives a change of directory."""
    path = Path(name).absolute()
    if _is_named_by(path, script):
        raise unwritable(name, "it is the script")
    # An argument may hold a path among other text, as in --init=model.pt or data=a.wav,b.wav.
    words = [
        word
        for argument in arguments
        for word in (argument, argument.partition("=")[2], *re.split("[=,:@]", argument))
    ]
    words += [argument[2:] for argument in arguments if argument.startswith("-")]
    is_device = path.parts[1:2] == ("dev",) and not path.is_relative_to("/dev/shm")
    if not is_device and any(_is_named_by(path, word) for word in words if word):
        raise unwritable(name, "the script takes that file as an argument")
    try:
        check_replaceable(path)
    except OSError as error:
        raise unwritable(name, error.strerror) from None
    return path


def _is_named_by(path: Path, word: str) -> bool:
    """Whether a word names the file, which the script may be yet to write."""
    word = os.path.expanduser(word)
    try:
        return path.samefile(word)
    except OSError:
        return os.path.realpath(path) == os.path.realpath(word)


def unwritable(name: str, cause: str | None) -> ConfigError:
    return ConfigError(
        f"{printable(name)}: the report cannot be written there: {cause}. Name another --output."
    )


def write(path: Path, text: str) -> None:
    replace_file(path, text.encode(errors="backslashreplace"))


def deliver(report: str, path: Path | None, name: str, *, is_json: bool) -> None:
    """Write a search's report to the file that `--output` names, or else show it."""
    if path is None:
        print(report) if is_json else show_report(report)
        return
    try:
        write(path, report + "\n")
    except OSError as error:
        print(report)  # The search may have taken hours.
        raise unwritable(name, error.strerror) from None
