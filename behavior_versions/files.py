"""Replacing a file in one step, so that it is never left half written."""

import contextlib
import errno
import os
import secrets
import signal
import stat
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

__all__ = ["check_replaceable", "replace_file"]


def check_replaceable(path: str | os.PathLike[str]) -> None:
    """Find out before a long job whether `replace_file` would refuse a path.

    Args:
        path: The file, which need not exist.

    Raises:
        OSError: It cannot be written. `strerror` says why.

    Example:
        >>> check_replaceable(".")
        Traceback (most recent call last):
        IsADirectoryError: [Errno 21] it is a directory
    """
    path = Path(path).absolute()
    if path.is_dir():
        raise OSError(errno.EISDIR, "it is a directory")
    if path.exists():
        status = path.stat()
        # The superuser may write to any file, but a file without write bits is meant to stay.
        if not os.access(path, os.W_OK) or not status.st_mode & 0o222:
            raise OSError(errno.EACCES, "it is read-only")
        if _is_stream(path):
            return
        if status.st_nlink > 1:
            raise OSError(errno.EMLINK, "it has other hard links, which would keep the old content")
    tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()


def replace_file(
    path: str | os.PathLike[str], content: bytes, expected: bytes | None = None
) -> None:
    """Create or replace a file atomically.

    The file keeps its mode, its owner and, on Linux, its extended attributes and ACL. A symbolic
    link stays a link. A pipe or a device, such as `/dev/stdout`, is appended to.

    Args:
        path: The file.
        content: Its new content.
        expected: If given, the file is only replaced while it still holds these bytes.

    Raises:
        OSError: The file is read-only, has other hard links, no longer holds `expected`, or cannot
            be written. It is then left as it was, and `strerror` says why.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     replace_file(f"{folder}/note.txt", b"new")
        ...     pathlib.Path(folder, "note.txt").read_bytes()
        b'new'
    """
    path = Path(path).absolute()
    if _is_stream(path):
        with path.open("ab") as stream:
            stream.write(content)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".draft-{secrets.token_hex(8)}")
    with _termination_postponed():
        check_replaceable(path)
        status = target.stat() if target.exists() else None
        mode = 0o600 if status else 0o666
        try:
            with open(draft, "xb", opener=lambda name, how: os.open(name, how, mode)) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if status:
                _copy_rights(target, status, draft)
            if expected is not None and target.read_bytes() != expected:
                raise OSError(errno.ESTALE, "it has changed since it was read")
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    is_descriptor = path.parent in (Path("/dev"), Path("/dev/fd"))
    return path.exists() and not path.is_dir() and (is_descriptor or not path.is_file())


def _copy_rights(target: Path, status: os.stat_result, draft: Path) -> None:
    if hasattr(os, "chown"):
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):  # not everyone may give a file away
                os.chown(draft, *owner)
    wanted, inherited = _attributes(target), _attributes(draft)
    for name in inherited.keys() - wanted.keys():  # such as the directory's default ACL
        os.removexattr(draft, name)
    # The ACL, in "system.", comes after "user.": it may take away the right to write those.
    for name in sorted(wanted, reverse=True):
        if wanted[name] != inherited.get(name):
            os.setxattr(draft, name, wanted[name])
    os.chmod(draft, stat.S_IMODE(status.st_mode))


def _attributes(path: Path) -> dict[str, bytes]:
    """Read a file's extended attributes, but for those that the kernel ties to its content."""
    try:
        names = os.listxattr(path) if hasattr(os, "listxattr") else []
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}
    of_content = ("security.ima", "security.evm", "security.capability")
    return {name: os.getxattr(path, name) for name in names if name not in of_content}


@contextlib.contextmanager
def _termination_postponed() -> Iterator[None]:
    """Hold back the signals that would end the process with no chance to remove the draft."""
    names = ("SIGTERM", "SIGHUP", "SIGQUIT")
    known = [getattr(signal, name) for name in names if hasattr(signal, name)]
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [each for each in known if is_main and signal.getsignal(each) is signal.SIG_DFL]
    received: list[int] = []
    for each in fatal:
        signal.signal(each, lambda number, _: received.append(number))
    try:
        yield
    finally:
        for each in fatal:
            signal.signal(each, signal.SIG_DFL)
        for number in received:
            signal.raise_signal(number)
