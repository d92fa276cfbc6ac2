"""The file that a snapshot goes to."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from behavior_versions import ConfigError
from behavior_versions.errors import printable
from behavior_versions.files import check_replaceable, replace_file
from rfpad.measure.snapshots.encoding import is_snapshot


class Target:
    """Creating it raises `ConfigError` if the file cannot be written, before a long run."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name = printable(os.fsdecode(path))
        self._path = Path(path).absolute()  # The program may change its directory.
        with self._explained():
            self._check()

    def write(self, snapshot: Path) -> None:
        with self._explained():
            self._check()  # The program itself may have written there.
            replace_file(self._path, snapshot.read_bytes())

    def _check(self) -> None:
        check_replaceable(self._path)
        if self._path.is_file() and self._path.stat().st_size and not is_snapshot(self._path):
            raise OSError(errno.EEXIST, "a file that is no snapshot would be lost")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(
                f"{self._name}: the snapshot cannot be written there: {error.strerror}. Name "
                "another file."
            ) from None
