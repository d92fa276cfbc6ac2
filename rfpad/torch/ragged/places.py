"""Finds the line of the model's own code that is running, or that has raised."""

import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

from rfpad.core.stack import columns_of, first_outside, frames_from, module_of, package_of
from rfpad.torch import libraries

Site = tuple[tuple[CodeType, tuple[int | None, ...]], ...]
"""The code and columns of each call in the running module's `forward`, the innermost first."""


def current_site() -> Site:
    """It is the same whether the module is followed, runs for one sequence, or is in a trial."""
    site = []
    for frame in frames_from(first_outside(sys._getframe(1), ("rfpad",))):
        if (package := package_of(frame)) == "rfpad":
            break
        if package != "torch" or frame.f_code.co_name == "forward":
            site.append((frame.f_code, columns_of(frame)))
    return tuple(site)


def is_in_checkpoint(start: Callable[..., Any]) -> bool:
    """Whether an activation checkpoint has begun since the innermost call of this function."""
    frames = frames_from(sys._getframe(1))
    inner = itertools.takewhile(lambda frame: frame.f_code is not start.__code__, frames)
    return "torch.utils.checkpoint" in map(module_of, inner)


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
        if not libraries.is_foundation(module_of(frame)):
            return f"{frame.f_code.co_filename}:{line}"
    return ""


def at(line: str) -> str:
    """The place for a message, if it is known."""
    return f" at {line}" if line else ""
