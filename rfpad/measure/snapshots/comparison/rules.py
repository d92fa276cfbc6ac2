"""What the user has declared about a comparison, and what it has found."""

import collections
import fnmatch
import math
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from behavior_versions import ConfigError
from behavior_versions.errors import quote
from rfpad.measure.snapshots.words import IGNORED

Names = str | Iterable[str]


class Rules:
    def __init__(self, ignore: Names = (), padding: Names = (), *, is_exact: bool = False) -> None:
        """With `is_exact`, nothing is put down to rounding. A bad pattern raises `ConfigError`."""
        self.is_exact = is_exact
        self.padding = [padding] if isinstance(padding, str) else list(padding)
        self._globs = [ignore] if isinstance(ignore, str) else list(ignore)
        self._patterns = [pattern for text in self._globs if (pattern := _compiled(text))]

    def ignores(self, name: str) -> bool:
        """Whether a pattern is the whole name of a file, one of its folders, or another result."""
        if not self._globs or not name:
            return False
        path = PurePosixPath(name)
        names = {name, path.name, *map(str, path.parents[:-1])}
        is_glob = any(fnmatch.filter(names, glob.rstrip("/")) for glob in self._globs)
        return is_glob or any(
            any(map(pattern.fullmatch, names))
            or (pattern.pattern.endswith("$") and pattern.search(name))
            for pattern in self._patterns
        )

    def matches(self, line: str) -> list[re.Match[str]]:
        return [match for pattern in self._patterns for match in pattern.finditer(line)]

    def blanked(self, line: str) -> str:
        """The line with each ignored character replaced, so that the others keep their places."""
        blanked = line
        for start, end in (match.span() for match in self.matches(line)):
            blanked = blanked[:start] + IGNORED * (end - start) + blanked[end:]
        return blanked


def _compiled(text: str) -> re.Pattern[str] | None:
    try:
        return re.compile(text)
    except re.error as error:
        if text.startswith(("*", "?")):  # It can only be meant for names, as `*.log` is.
            return None
        raise ConfigError(
            f"the pattern to ignore, {quote(text)}, is no regular expression: {error}. Put a "
            "backslash before each character such as ( or [ that stands for itself."
        ) from None


def option_to_ignore(*patterns: str) -> str:
    words = (
        f"--ignore{'=' if pattern.startswith('-') else ' '}{shlex.quote(pattern)}"
        for pattern in dict.fromkeys(patterns)
    )
    return " ".join(words)


def pattern_of_name(name: str) -> str:
    return name if re.fullmatch(r"[\w./-]+", name) else re.escape(name)


class Change(NamedTuple):
    """A result that differs."""

    cause: str
    """What kind of result it is: `"weights"`, `"kept"`, `"file"` or `"printed"`."""
    result: str
    """Its name, such as `line 3 of the standard output`."""
    how: str
    """The rest of a sentence that starts with its name."""
    error: float = math.inf


class Span(NamedTuple):
    """All words of a line but some at its start and its end."""

    first: int
    last: int


@dataclass
class Noise:
    """What differs between two runs of the old side, by the name of a text or a file."""

    words: dict[tuple[str, int], set[int] | Span] = field(default_factory=dict)
    line_shapes: dict[str, set[str]] = field(default_factory=dict)
    """The kinds of line that one run has more of than the other."""
    parts: set[tuple[str, str]] = field(default_factory=set)
    listed: dict[str, None] = field(default_factory=dict)


@dataclass
class Findings:
    rules: Rules
    noise: Noise
    versions: Mapping[str, tuple[str, str]]
    is_learning: bool
    """Whether both runs are of the old side, so that text which differs is noise."""
    changes: list[Change] = field(default_factory=list)
    doubts: dict[str, None] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    compared: collections.Counter[str] = field(default_factory=collections.Counter)

    def is_ignored(self, *names: str) -> bool:
        if name := next(filter(self.rules.ignores, names), None):
            self.noise.listed[f"{name} (ignored)"] = None
        return name is not None
