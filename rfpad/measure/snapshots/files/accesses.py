"""Noticing, inside a watched process, which files Python opens and which names it makes up."""

import contextlib
import hashlib
import os
import re
import stat
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from rfpad.core.hooks import hooked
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
_HDF5_FLAGS = {"r": os.O_RDONLY, "r+": os.O_RDWR, "a": os.O_RDWR}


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
    """Send what is read, written, made up or entered. Most native code opens files unseen."""
    written: set[tuple[str, int]] = set()
    as_found: dict[str, str | None] = {}
    """The files that were touched or added to, and so still hold what they held."""
    sought: set[tuple[str, bool]] = set()

    def data_path(name: Any) -> str | None:
        if not isinstance(name, str | bytes | os.PathLike):
            return None
        with contextlib.suppress(OSError):  # the working directory may be gone
            path = os.path.abspath(os.fsdecode(name))
            is_ours = path.startswith(own_folder)
            if not (is_ours or path.startswith(_NO_DATA) or _OF_LIBRARIES.search(path)):
                return path
        return None

    def on_touch(name: Any, *_: object) -> None:
        if (path := data_path(name)) and path not in as_found:
            as_found[path] = stamp(path)

    def on_remove(name: Any, _: Any) -> None:
        if path := data_path(name):
            as_found.pop(path, None)

    def on_write(name: Any, flags: int = os.O_TRUNC) -> None:
        if (path := data_path(name)) is None:
            return
        if flags & os.O_TRUNC:
            as_found.pop(path, None)
        else:
            on_touch(path)
        if (path, flags) not in written or not os.access(path, os.F_OK):
            written.add((path, flags))
            start = os.path.getsize(path) if flags & os.O_APPEND and stamp(path) else 0
            may_only_read = flags & os.O_RDWR and not flags & os.O_TRUNC
            process.send("wrote", [path, start, as_found.get(path) if may_only_read else None])

    def on_open(name: Any, _: Any, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_RDWR):
            on_write(name, flags)
        if not flags & (os.O_WRONLY | os.O_TRUNC):
            on_search(name, is_read=True)

    def on_search(name: Any, *, is_read: bool) -> None:
        path = data_path(name)
        if not path or (path, is_read) in sought or path.endswith(_CODE) or "-packages" in path:
            return
        if len(sought) >= _MOST_READS:  # Later reads are still sent, if more than once.
            sought.clear()
        sought.add((path, is_read))
        if (found := as_found.get(path) or stamp(path)) and is_read:
            process.send("read", found)
        else:
            process.send("looked for", [path, found])

    def on_exists(original: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        on_search(args[0] if args else kwargs.get("path"), is_read=False)
        return original(*args, **kwargs)

    def on_hdf5(original: FunctionType, name: Any, mode: str, /, *args: Any, **kwargs: Any) -> Any:
        on_open(name, None, _HDF5_FLAGS.get(mode, os.O_WRONLY | os.O_TRUNC))
        return original(name, mode, *args, **kwargs)

    def on_chdir(name: Any) -> None:
        # A library that enters a folder, as to build an extension, leaves it again.
        file = (caller := sys._getframe(2)).f_code.co_filename
        is_library = "-packages" in file or file.startswith(_NO_DATA)
        is_own = not is_library or module_of(caller) in ("__main__", "contextlib")
        if is_own and (path := data_path(name)):
            from rfpad.measure.snapshots.files.search import list_files

            process.send("entered", [path, list(list_files([path], ()).values())])

    def on_temporary(name: Any) -> None:
        process.send("temporary", os.path.basename(os.fsdecode(name)))

    own_folder = str(process.folder)
    hooks: dict[str, dict[str, Any]] = {
        "h5py._hl.files": {"make_fid": on_hdf5},
        "genericpath": {"exists": on_exists, "isfile": on_exists},
        "pathlib": {"Path.exists": on_exists, "Path.is_file": on_exists},
    }
    with (
        hooked(hooks, lambda _: None),
        listening(
            {
                "open": on_open,
                "sqlite3.connect": lambda name: on_open(name, None, os.O_RDWR),
                "os.utime": on_touch,
                "os.remove": on_remove,
                "os.rename": lambda _, target, *__: on_write(target),
                "os.chdir": on_chdir,
                "tempfile.mkdtemp": on_temporary,
                "tempfile.mkstemp": on_temporary,
            }
        ),
    ):
        yield
