"""Finds the line of the user's code and the name of the module that a call comes from."""

import collections
import itertools
import sys
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from rfpad import ops
from rfpad.advice import LIBRARIES
from rfpad.core.stack import Line, first_outside, frames_from, line_of, module_of, package_of

LIBRARY_PACKAGES = (*LIBRARIES, "returnn", "contextlib")
_MODULE_CLASSES = (("torch.nn", "Module"), ("returnn.frontend", "Module"))


class CallSite(NamedTuple):
    """The innermost line of the user's code that led to a call."""

    file: str
    line: int
    name: str
    """The module's path in its model, or the calling function; empty at a script's top level."""
    in_library: Line | None = None
    """The line that made the call, if that is in one of RETURNN's own models."""


def current_call_site() -> CallSite:
    """Describe the conv or pool call that is running in this thread."""
    # With this frame in the list, a reference cycle would keep the tensors alive.
    frames = list(frames_from(sys._getframe(1)))
    owners = list({id(owner): owner for owner in map(_owner, reversed(frames))}.values())
    layers, modules = (
        [owner for owner in owners if isinstance(owner, classes)]
        for classes in (_imported_classes([("keras", "Layer")]), _imported_classes(_MODULE_CLASSES))
    )
    file, line, function = _source_of(first_outside(frames[0], LIBRARY_PACKAGES))
    name = _keras_path(layers) or _module_path(modules) or function
    return CallSite(file, line, "" if name == "<module>" else name, _line_in_returnn(frames))


def has_own_behavior() -> bool:
    """Whether the op or torch layer that is running was given `behavior=`."""
    for frame in frames_from(sys._getframe(1)):
        if frame.f_code is ops.call.__code__:
            return frame.f_locals["behavior"] is not None
        if module_of(frame) == "rfpad.torch.layers.base":
            return bool(getattr(_owner(frame), "_behavior_given", False))
    return False


def shown_path(file: str, directory: str) -> str:
    """Shorten a path that lies in the directory where the audit began."""
    path = Path(file)
    return str(path.relative_to(directory)) if path.is_relative_to(directory) else file


def shown_line(file: str, line: int, directory: str) -> str:
    """Spell a line as `file:line`. A file of an installed package is named from that package on."""
    return f"{shown_path(file, directory).rpartition('site-packages/')[2]}:{line}"


def _line_in_returnn(frames: list[FrameType]) -> Line | None:
    for frame in frames:
        if package_of(frame) != "rfpad" and module_of(frame) != "returnn.frontend.conv":
            is_returnn = package_of(frame) == "returnn"
            return line_of(frame) if is_returnn else None
    return None


def _owner(frame: FrameType) -> Any:
    # Reading a frame's locals keeps their values alive, so only those of methods are read.
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None


def _imported_classes(classes: Iterable[tuple[str, str]]) -> tuple[type, ...]:
    found = (getattr(sys.modules.get(module), name, None) for module, name in classes)
    return tuple(each for each in found if isinstance(each, type))


def _source_of(frame: FrameType) -> tuple[str, int, str]:
    """Return a frame's file, line and function, undoing tf.function's rewriting."""
    code = frame.f_code
    if "__autograph_generated" in code.co_filename:
        for outer in frames_from(frame):
            if outer.f_code.co_name == "converted_call":
                lines = getattr(outer.f_locals.get("converted_f"), "ag_source_map", {})
                if source := lines.get((code.co_filename, frame.f_lineno)):
                    return source.loc.filename, source.loc.lineno, source.function_name
    return code.co_filename, frame.f_lineno, code.co_name


def _keras_path(layers: list[Any]) -> str:
    hidden = [getattr(layer, "_functional", None) for layer in layers]  # inside a Sequential
    return "/".join(layer.name for layer in layers if layer not in hidden)


def _module_path(modules: list[Any]) -> str:
    """Name the innermost module as a checkpoint would. The model itself gets its class's name."""
    if len(modules) == 1:
        return type(modules[0]).__name__
    path: tuple[str, ...] = ()
    for depth, inner in enumerate(modules[1:], 1):
        if steps := _attribute_path(modules[depth - 1], inner):
            path += steps
        else:  # its caller does not own it, so look from the model down
            path = _attribute_path(modules[0], inner) or (*path, type(inner).__name__)
    return ".".join(path)


def _attribute_path(root: Any, wanted: Any) -> tuple[str, ...]:
    """Return the attribute names that lead from `root` to `wanted`, or `()` if none do."""
    classes, visited = _imported_classes(_MODULE_CLASSES), {id(root)}
    pending: collections.deque[tuple[tuple[str, ...], Any]] = collections.deque([((), root)])
    while pending:
        path, module = pending.popleft()
        members = vars(module)
        for name, child in itertools.chain(members.get("_modules", {}).items(), members.items()):
            if child is wanted:
                return (*path, name)
            if isinstance(child, classes) and id(child) not in visited:
                visited.add(id(child))
                pending.append(((*path, name), child))
    return ()
