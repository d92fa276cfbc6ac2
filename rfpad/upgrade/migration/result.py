"""A migration that has been checked, and writing it."""

import contextlib
import difflib
import os
import re
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path

from behavior_versions.document import Document
from behavior_versions.errors import printable
from rfpad.histories import Behavior
from rfpad.upgrade.checker.pins import Pin

_CONTEXT = 3


@dataclass(frozen=True)
class Migration:
    """A config's content before and after. Nothing is written until `write`."""

    path: Path
    old: Behavior
    new: Behavior
    """The migrated file's behavior, with its pins."""
    pins: dict[str, Pin]
    """The pins that are added."""
    notes: tuple[str, ...]
    before: str
    after: str

    @property
    def diff(self) -> str:
        """A unified diff; empty if there is nothing to do."""
        before, after = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (self.before, self.after))
        # difflib is quadratic on repeated lines, so it gets only those around the edit.
        head = max(0, _common(before, after) - _CONTEXT)
        before, after = before[head:], after[head:]
        tail = max(0, _common(before[_CONTEXT:][::-1], after[_CONTEXT:][::-1]) - _CONTEXT)
        before, after = before[: len(before) - tail], after[: len(after) - tail]
        name = printable(str(self.path))
        lines = []
        for line in difflib.unified_diff(before, after, name, name, n=_CONTEXT):
            if line.startswith("@@"):
                line = re.sub(r"(?<=[-+])\d+", lambda start: str(int(start[0]) + head), line)
            lines.append(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n")
        return "".join(lines)

    def write(self) -> None:
        """Replace the file in one step, or raise `ConfigError` and leave it whole."""
        if self.after == self.before:
            return
        try:
            self._replace(self.path.resolve(strict=True))
        except OSError as error:
            raise Document(str(self.path)).error(
                f"cannot be replaced, and is left as it was: {error.strerror or error}. "
                "Check the rights to it and its directory, and the free space."
            ) from None

    def _replace(self, target: Path) -> None:
        status = target.stat()
        descriptor, temporary = tempfile.mkstemp(prefix=".rfpad-", dir=target.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(self.after.encode())
                file.flush()
                os.fsync(file.fileno())
            if hasattr(os, "chown"):
                for owner in ((-1, status.st_gid), (status.st_uid, -1)):
                    with contextlib.suppress(OSError):  # not everyone may give a file away
                        os.chown(temporary, *owner)
            os.chmod(temporary, stat.S_IMODE(status.st_mode))
            if target.read_bytes() != self.before.encode():
                raise Document(str(self.path)).error(
                    "the file has changed since it was read, so nothing is written. Migrate again."
                )
            os.replace(temporary, target)
        finally:
            Path(temporary).unlink(missing_ok=True)


def _common(first: list[str], second: list[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
