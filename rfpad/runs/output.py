"""Keeping what a program prints in a file, while the user still sees it.

A file, unlike a pipe, never makes the program wait, and keeps the order among its processes.
"""

import codecs
import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO


@contextlib.contextmanager
def echoed(path: Path, write: Callable[[bytes], object]) -> Iterator[None]:
    """Pass on whatever is appended to a file during the block."""
    is_over, owner = threading.Event(), os.getpid()

    def follow() -> None:
        with path.open("rb", buffering=0) as file, contextlib.suppress(OSError, ValueError):
            is_last = False
            while not is_last:
                is_last = is_over.wait(0.05)
                while chunk := file.read(2**16):
                    write(chunk)

    thread = threading.Thread(target=follow, name="rfpad echo", daemon=True)
    thread.start()
    try:
        yield
    finally:
        if os.getpid() == owner:
            is_over.set()
            thread.join()


def writer_to(stream: TextIO) -> Callable[[bytes], object]:
    if has_descriptor(stream, 1) or has_descriptor(stream, 2):
        stream.flush()
        return functools.partial(_write_all, stream.fileno())
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    return lambda chunk: stream.write(decode(chunk))


def has_descriptor(stream: TextIO, number: int) -> bool:
    try:
        return stream.fileno() == number
    except (AttributeError, OSError, ValueError):
        return False


@contextlib.contextmanager
def printing_to(folder: Path) -> Iterator[list[Path]]:
    """Copy this process's standard output into files. Their text, in order, is what it printed."""
    files = [folder / "sys.stdout", folder / "stdout"]
    with contextlib.ExitStack() as undo:
        of_python, of_process = (undo.enter_context(path.open("ab", 0)) for path in files)
        _flush()
        terminal = os.dup(1)
        undo.callback(os.close, terminal)
        undo.enter_context(echoed(files[1], functools.partial(_write_all, terminal)))
        os.dup2(of_process.fileno(), 1)
        undo.callback(os.dup2, terminal, 1)
        undo.callback(_flush)
        if sys.stdout is not None and not has_descriptor(sys.stdout, 1):  # a notebook, or pytest
            undo.enter_context(contextlib.redirect_stdout(_Copying(sys.stdout, of_python)))
        yield files


class _Copying:
    """A stream that also writes to a file, for as long as that is open."""

    def __init__(self, stream: Any, copy: Any) -> None:
        self._stream, self._copy = stream, copy

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stream, name)
        return _Copying(found, self._copy) if name == "buffer" else found

    def write(self, text: Any) -> int:
        if not self._copy.closed:
            self._copy.write(text.encode(errors="replace") if isinstance(text, str) else text)
        return int(self._stream.write(text) or 0)

    def writelines(self, lines: Any) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        self._stream.flush()


def _write_all(descriptor: int, chunk: bytes) -> None:
    while chunk:
        chunk = chunk[os.write(descriptor, chunk) :]


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.__stdout__)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    if sys.platform != "win32":
        ctypes.CDLL(None).fflush(None)  # what native code has printed
