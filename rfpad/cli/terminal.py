"""Printing, with colour and progress where a person is watching."""

import contextlib
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

from behavior_versions.errors import printable

T = TypeVar("T")

_ERROR_LINES = 20
_COLOURS = {
    r"(?m)^\S.*?(?=: )": "bold",
    r"(?m)^  changes\b": "bold red",
    r"(?m)^ *unknown\b": "bold yellow",
    r"(?m)^ *unchanged\b": "green",
    r"(?m)^ *To keep.*": "cyan",
}


def show_report(text: str) -> None:
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        print(text)
        return
    from rich.console import Console
    from rich.text import Text

    styled = Text(text)  # never parsed as markup: it holds the user's names
    for pattern, style in _COLOURS.items():
        styled.highlight_regex(pattern, style)
    Console(soft_wrap=True).print(styled)


def show_error(message: object) -> None:
    """Print to standard error. If that is full or closed, the exit status still has to be right."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(printable(str(message)), file=sys.stderr)


def show_last_lines(lines: Sequence[str]) -> None:
    """Print the end of what a failed program has said."""
    for line in lines[-_ERROR_LINES:]:
        show_error(f"  {line}")


def drop_unwritable_output() -> None:
    """Discard what cannot be written. Python would try again at exit, and change the status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with contextlib.suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        except ValueError:  # it is closed
            pass


def with_progress(items: Sequence[T], description: str) -> Iterable[T]:
    if len(items) < 2 or not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, description, console=Console(stderr=True), transient=True)
