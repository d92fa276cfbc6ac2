"""A migration that has been checked, and writing it."""

import dataclasses
import difflib
import re
from pathlib import Path
from typing import Any, Self

from behavior_versions.config import Document
from behavior_versions.errors import printable
from behavior_versions.files import replace_file
from behavior_versions.migration.file import Obstacle
from behavior_versions.registry import Behavior

_CONTEXT = 3


@dataclasses.dataclass(frozen=True)
class Migration:
    """A config's content before and after its version is raised.

    `Setting.migrate` and `rfpad.migrate` return one. Print it for a summary.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> setting = Setting(Demo, "DEMO_BEHAVIOR")
        >>> _ = Path("a.toml").write_text("behavior_version = 1")
        >>> print(setting.migrate("a.toml"))
        a.toml: would be at demo:2,eps=1e-05.
    """

    path: Path
    """The config."""
    old: Behavior
    """The file's behavior before the migration."""
    new: Behavior
    """The migrated file's behavior, with its pins."""
    pins: dict[str, Any]
    """The pins that are added."""
    notes: tuple[str, ...]
    """Anything else worth knowing, in whole sentences."""
    before: str
    """The file's content as it was read."""
    after: str
    """The file's migrated content."""
    obstacles: tuple[Obstacle, ...] = ()
    """The changes that keep the migration from reaching the newest version, oldest first."""
    written: bool = False
    """Whether the file has been replaced."""
    removed: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The pins that are taken out of the file."""

    @property
    def diff(self) -> str:
        """A unified diff of the file. It is empty if there is nothing to do."""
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

    def write(self) -> Self:
        """Replace the file in one step.

        Returns:
            This migration, with `written` set if there was anything to write.

        Raises:
            ConfigError: The file cannot be replaced. It is then left as it was.
        """
        if self.after == self.before:
            return self
        try:
            replace_file(self.path, self.after.encode(), expected=self.before.encode())
        except OSError as error:
            raise Document(str(self.path)).error(
                f"cannot be replaced, and is left as it was: {error.strerror or error}. Correct "
                "that and migrate again, or migrate without --write and apply the diff yourself."
            ) from None
        return dataclasses.replace(self, written=True)

    def __str__(self) -> str:
        if not self.diff:
            summary = f"{'not migrated' if self.obstacles else 'nothing to do'}: it is at"
        else:
            summary = "now at" if self.written else "would be at"
        lines = [f"{self.path}: {summary} {self.new}.", *(f"note: {note}" for note in self.notes)]
        return "\n".join(map(printable, lines))


def _common(first: list[str], second: list[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
