"""Finding the files that a run wrote under its working directory, or to a path in its arguments.

Native code, such as `torch.save`, opens files behind Python's back. So the folders are listed
before and after the run.
"""

import contextlib
import os
import zlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from rfpad.measure.snapshots.encoding import is_snapshot
from rfpad.measure.snapshots.files.accesses import stamp
from rfpad.runs import Watch
from rfpad.runs.process import RUNS_VARIABLE

MOST_FILES = 1_000_000

_OF_TOOLS = {
    *(".git", ".hg", ".svn", "__pycache__", "site-packages", "node_modules"),
    *(".hypothesis", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".ipynb_checkpoints"),
}


class Written(NamedTuple):
    path: Path
    name: str
    """Relative to the working directory, or starting with the argument that leads to it."""
    argument: str | None
    start: int
    """The size that the file had before the run appended to it."""


class FileSearch:
    """Create it just before the run."""

    def __init__(self, arguments: Sequence[str], left_out: Collection[str]) -> None:
        self._home, self._left_out = os.getcwd(), left_out
        words = [(index, word.rpartition("=")[2]) for index, word in enumerate(arguments)]
        words += [(index, word) for index, word in enumerate(arguments) if "=" in word]
        self._arguments = [
            (index, word, os.path.abspath(word))
            for index, word in words
            if word and word[0] != "-" and "\0" not in word and os.path.abspath(word) != os.sep
        ]
        self._roots = [self._home, *(path for _, _, path in self._arguments)]
        self._before = set(list_files(self._roots, left_out).values())
        self.is_complete = len(self._before) < MOST_FILES

    def written(self, watch: Watch) -> list[Written]:
        entered = [message.data for message in watch.messages("entered")]
        before = self._before.union(*(states for _, states in entered))
        folders = [self._home, *(folder for folder, _ in entered)]
        after = list_files([*self._roots, *folders], self._left_out)
        self.is_complete &= len(after) < MOST_FILES
        starts = {path: 0 for path, state in after.items() if state not in before}
        starts |= opened_and_written(watch)
        found = (self._named(path, start, folders) for path, start in sorted(starts.items()))
        streams = _standard_streams()
        return [
            file
            for file in found
            if file and file.path.is_file() and not is_snapshot(file.path)
            if ((status := file.path.stat()).st_dev, status.st_ino) not in streams
        ]

    def _named(self, path: str, start: int, folders: Sequence[str]) -> Written | None:
        # An argument may also be the start of a name, as `model` is of `model.pt`.
        leading = [each for each in self._arguments if path.startswith(each[2])]
        index, word, full = max(leading, key=lambda each: len(each[2]), default=(0, "", ""))
        argument = f"{index}:{path.removeprefix(full)}" if leading else None
        if folder := next((each for each in folders if Path(path).is_relative_to(each)), None):
            name = Path(os.path.relpath(path, folder)).as_posix()
            return Written(Path(path), name, argument, start)
        name = os.path.basename(word.rstrip(os.sep)) + path.removeprefix(full)
        return Written(Path(path), name, argument, start) if leading else None


def opened_and_written(watch: Watch) -> dict[str, int]:
    """The files that were seen to be written, anywhere, with where the run's own part starts."""
    starts: dict[str, int] = {}
    for path, start, before in (message.data for message in watch.messages("wrote")):
        if before is None or before != stamp(path):
            has_shrunk = start and os.path.isfile(path) and os.path.getsize(path) < start
            starts[path] = 0 if has_shrunk else min(start, starts.get(path, start))
    return starts


def list_files(roots: Iterable[str], left_out: Collection[str]) -> dict[str, int]:
    """For each file, a number that changes when it is written."""
    seen = {*left_out, *os.environ.get(RUNS_VARIABLE, "").split(os.pathsep)}
    states: dict[str, int] = {}
    pending = list(roots)
    while pending and len(states) < MOST_FILES:
        if (path := pending.pop()) in seen:
            continue
        seen.add(path)
        with contextlib.suppress(OSError):
            if os.path.isfile(path):
                states[path] = _state(path, os.stat(path))
                continue
            with os.scandir(path) as entries:
                for entry in entries:
                    if entry.is_file():
                        with contextlib.suppress(OSError):
                            states[entry.path] = _state(entry.path, entry.stat())
                    elif entry.is_dir() and entry.name not in _OF_TOOLS:
                        pending += _unless_seen(entry, seen)
    return states


def _unless_seen(folder: os.DirEntry[str], seen: set[str]) -> list[str]:
    """A link to a folder is followed once, unless it leads back up."""
    if not folder.is_symlink():
        return [folder.path]
    target = os.path.realpath(folder.path)
    is_above = Path(folder.path).parent.resolve().is_relative_to(target)
    if is_above or f"->{target}" in seen:
        return []
    seen.add(f"->{target}")
    return [folder.path]


def _state(path: str, status: os.stat_result) -> int:
    place = zlib.crc32(os.fsencode(path))  # The `hash` of a text differs between processes.
    return hash((place, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _standard_streams() -> set[tuple[int, int]]:
    """The files that a shell's `>` and `2>` write to."""
    found = set()
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            found.add(((status := os.fstat(descriptor)).st_dev, status.st_ino))
    return found
