"""Walking the call stack, to find the line of the user's code that led to a call."""

import functools
import itertools
from collections.abc import Collection, Iterator
from types import CodeType, FrameType

Line = tuple[str, int]
"""A file's name and a line number."""


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and then its callers, from the innermost to the outermost."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def line_of(frame: FrameType) -> Line:
    """Return the file and the line that a frame is running."""
    return frame.f_code.co_filename, frame.f_lineno


def module_of(frame: FrameType) -> str:
    """Return the name of the module whose code a frame runs."""
    return str(frame.f_globals.get("__name__"))


def package_of(frame: FrameType) -> str:
    """Return the name of the top-level package whose code a frame runs."""
    return module_of(frame).partition(".")[0]


def self_of(frame: FrameType) -> object:
    """Return the object whose method a frame runs, or None if it runs no method."""
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None


def first_outside(frame: FrameType, packages: Collection[str]) -> FrameType:
    """Return the innermost frame outside these packages and modules, or else the outermost."""
    while frame.f_back is not None and (
        package_of(frame) in packages or module_of(frame) in packages
    ):
        frame = frame.f_back
    return frame


def columns_of(frame: FrameType) -> tuple[int | None, ...]:
    """Return where the call that a frame is making stands in the source: its lines and columns."""
    return _position(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=4096)
def _position(code: CodeType, offset: int) -> tuple[int | None, ...]:
    # The offset itself will not do, because Python moves it as code warms up.
    return next(itertools.islice(code.co_positions(), offset // 2, None), ())
