"""Noticing, inside a watched process, which files Python opens and which names it makes up."""

import contextlib
import hashlib
import os
import re
import stat
import sys
from collections.abc import Iterator
from typing import Any

from rfpad.core.stack import module_of
from rfpad.runs import Process
from rfpad.runs.events import listening

_NO_DATA = ("/proc/", "/sys/", "/dev/", os.path.join(sys.base_prefix, "lib", "python"))
_OF_LIBRARIES = re.compile(
    r"[/\\](__pycache__|\.locks|(models|datasets)--[^/\\]+|torch.hub)[/\\]"
    r"|[/\\]hub[/\\]version\w*\.txt$"
)
"""Compiled code, and the downloads of Hugging Face and torch. No run computes these."""
_CODE = (".py", ".pyc", ".so")
_MOST_READS = 200_000


def stamp(path: str) -> str | None:
    """What tells a regular file as it is now from any other, with no look at its content."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode) or not status.st_size:
        return None
    facts = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


@contextlib.contextmanager
def watching_files(process: Process) -> Iterator[None]:
    """Send what is read, written, made up or entered. Native code opens its files unseen."""
    written: set[str] = set()
    read: set[str] = set()

    def data_path(name: Any) -> str | None:
        if not isinstance(name, str | bytes | os.PathLike):
            return None
        with contextlib.suppress(OSError):  # the working directory may be gone
            path = os.path.abspath(os.fsdecode(name))
            is_ours = path.startswith(own_folder)
            if not (is_ours or path.startswith(_NO_DATA) or _OF_LIBRARIES.search(path)):
                return path
        return None

    def on_write(name: Any, is_appended: bool = False) -> None:
        if (path := data_path(name)) and path not in written:
            written.add(path)
            start = os.path.getsize(path) if is_appended and os.path.isfile(path) else 0
            process.send("wrote", [path, start])

    def on_open(name: Any, _: Any, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_RDWR):
            on_write(name, bool(flags & os.O_APPEND))
        if flags & (os.O_WRONLY | os.O_TRUNC) or str(name).endswith(_CODE):
            return
        if (path := data_path(name)) and path not in read and "-packages" not in path:
            if len(read) >= _MOST_READS:  # Later reads are still sent, if more than once.
                read.clear()
            read.add(path)
            if found := stamp(path):
                process.send("read", found)

    def on_chdir(name: Any) -> None:
        # A library that enters a folder, as to build an extension, leaves it again.
        if module_of(sys._getframe(2)) in ("__main__", "contextlib") and (path := data_path(name)):
            from rfpad.measure.snapshots.files.search import list_files

            process.send("entered", [path, list(list_files([path], ()).values())])

    def on_temporary(name: Any) -> None:
        process.send("temporary", os.path.basename(os.fsdecode(name)))

    own_folder = str(process.folder)
    with listening(
        {
            "open": on_open,
            "os.rename": lambda _, target, *__: on_write(target),
            "os.chdir": on_chdir,
            "tempfile.mkdtemp": on_temporary,
            "tempfile.mkstemp": on_temporary,
        }
    ):
        yield
