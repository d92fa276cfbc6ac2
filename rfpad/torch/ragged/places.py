"""Finds the line of the model's own code that is running, or that has raised."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

Site = tuple[tuple[CodeType, int], ...]
"""The code and line of each frame in the running module's `forward`, the innermost first."""


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def current_site() -> Site:
    """It is the same whether the module is followed, runs for one sequence, or is in a trial."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _package(frame) == "rfpad":
        frame = frame.f_back
    site = []
    while frame is not None and _package(frame) != "rfpad":
        if _package(frame) != "torch" or frame.f_code.co_name == "forward":
            site.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return tuple(site)


def current_line() -> str:
    """Such as `"model.py:12"`."""
    return _first_line(traceback.walk_stack(sys._getframe()))


def line_of_error(error: BaseException) -> str:
    return _first_line(reversed(list(traceback.walk_tb(error.__traceback__))))


def line_of_function(function: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""


def _first_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    for frame, line in frames:
        if _package(frame) not in ("rfpad", "rfpad_torch", "torch", "numpy", "contextlib"):
            return f"{frame.f_code.co_filename}:{line}"
    return ""


def at(line: str) -> str:
    """The place for a message, if it is known."""
    return f" at {line}" if line else ""
