"""What a call prints, and what it writes to the files among its arguments."""

import contextlib
import io
import os
import stat
import zlib
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from rfpad.measure.upgrades.tracing.leaves import Reader
from rfpad.measure.upgrades.tracing.records import EFFECT, Leaves

_MOST_BYTES = 1 << 20
_MOST_LINES = 50
_LONGEST_PATH = 300
_STREAMS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class Start(NamedTuple):
    """How things stood when a call began."""

    printed: int
    stamps: dict[str, tuple[int, int] | None]
    inputs: Leaves
    """The content of those of its files that an earlier call of this run wrote."""


class Effects:
    """`stdout` is the file that the standard output goes to."""

    def __init__(self, reader: Reader, stdout: str) -> None:
        self._reader, self._stdout = reader, stdout
        self._written: dict[str, str] = {}

    def start(self, roots: Mapping[str, Any]) -> Start:
        files = dict(_files(roots))
        stamps = {name: _stamp(file) for name, file in files.items()}
        known = {f"{n}[content]": self._written[f] for n, f in files.items() if f in self._written}
        return Start(os.path.getsize(self._stdout), stamps, known)

    def since(self, start: Start, roots: Mapping[str, Any]) -> Leaves:
        leaves = {}
        if os.path.getsize(self._stdout) > start.printed:
            lines = _read(self._stdout, start.printed).decode(errors="replace").splitlines()
            for number, line in enumerate(lines[-_MOST_LINES:]):
                leaves[f"{EFFECT}[{number}]"] = self._reader.text(line)
        for name, file in _files(roots):
            if (stamp := _stamp(file)) and stamp != start.stamps.get(name, stamp):
                with contextlib.suppress(OSError):
                    digest = f"#{stamp[1]}#{zlib.crc32(_read(file, 0)):08x}"
                    leaves[f"{EFFECT}[{name}]"] = self._written[file] = digest
        return leaves


def _files(roots: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The arguments that may name a file, each with its absolute path."""
    for name, value in roots.items():
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if type(value) in _STREAMS and type(value.name) is str and value.writable():
                value.flush()
                yield name, os.path.abspath(value.name)
            elif issubclass(type(value), str | PurePath) and len(str(value)) <= _LONGEST_PATH:
                yield name, os.path.abspath(str(value))


def _stamp(file: str) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    return (status.st_mtime_ns, status.st_size) if stat.S_ISREG(status.st_mode) else None


def _read(file: str, offset: int) -> bytes:
    with open(file, "rb") as stream:
        stream.seek(offset)
        return stream.read(_MOST_BYTES)
