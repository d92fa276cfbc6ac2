"""Finds the Python values that a trace may have read, so that a change of one is noticed.

The search starts at the model's attributes and at the globals of the code that ran. Of an object,
it follows only the attributes that this code names, so a step counter elsewhere is left alone.
"""

import contextlib
import functools
import gc
import math
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from rfpad.histories import Behavior

_LIBRARIES = {"torch", "numpy", "sympy", "rfpad", "rfpad_torch", "behavior_versions"}
_LIBRARIES |= sys.stdlib_module_names - {"__main__"}
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def is_setting(value: Any) -> bool:
    """Whether a value is a number, a name or a flag, which `==` can compare."""
    if type(value) is tuple:
        return all(map(is_setting, value))
    if type(value) is float:
        return not math.isnan(value)
    return value is None or type(value) in (bool, int, str) or isinstance(value, Behavior)


def _is_library(name: Any) -> bool:
    return str(name).partition(".")[0] in _LIBRARIES


class Watch:
    """What the values were when a model was traced."""

    def __init__(self) -> None:
        self._code: dict[CodeType, dict[str, Any]] = {}
        self._names: set[str] = set()
        self.items: list[tuple[Any, Any, Any, bool]] = []
        """A dict or a list, a key, its value, and whether to compare by `==` or by `is`."""
        self.attributes: list[tuple[Any, str, Any, bool]] = []
        self.sizes: list[tuple[Any, int]] = []
        self.absent: list[tuple[dict[str, Any], str]] = []
        self.contents: list[tuple[Any, Any]] = []

    @contextlib.contextmanager
    def noting_code(self) -> Iterator[None]:
        """Note the functions that run in this block."""

        def note(frame: FrameType, event: str, _: Any) -> None:
            if event == "call":
                self._code[frame.f_code] = frame.f_globals

        previous: Any = sys.getprofile()
        was_collecting = gc.isenabled()
        gc.disable()  # The callbacks and finalizers of a collection are no part of the model.
        sys.setprofile(note)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if was_collecting:
                gc.enable()
            if previous is not None and not callable(previous):
                previous.enable()  # cProfile

    def start(self, model: nn.Module) -> None:
        """Remember the values as they are now."""
        pending: list[Any] = []
        named_globals: dict[tuple[int, str], dict[str, Any]] = {}
        for code, names in self._code.items():
            if not _is_library(names.get("__name__")):
                self._names.update(code.co_names, (x for x in code.co_consts if type(x) is str))
                named_globals |= {(id(names), x): names for x in code.co_names if x in names}
        for (_, name), names in named_globals.items():
            pending.append(self._item(names, name))
        seen = {id(module): module for module in model.modules()}
        for module in model.modules():
            pending += self._class_settings(module)
            for name, value in vars(module).items():
                # The module that `with_lengths` returns looks at these by itself.
                if not (name in _OF_EVERY_MODULE or is_setting(value) or isinstance(value, Tensor)):
                    is_read = name in self._names or _is_library(type(module).__module__)
                    if is_read and not name.startswith("_flat_weight"):  # an RNN's own cache
                        pending.append(self._item(vars(module), name))
        while pending:
            value = pending.pop()
            if id(value) not in seen and not is_setting(value):
                seen[id(value)] = value
                pending += self._inside(value)
        self._code.clear()

    def _item(self, holder: Any, key: Any) -> Any:
        self.items.append((holder, key, holder[key], is_setting(holder[key])))
        return holder[key]

    def _attribute(self, holder: Any, name: str) -> Any:
        value = getattr(holder, name)
        self.attributes.append((holder, name, value, is_setting(value)))
        return value

    def _class_settings(self, value: Any) -> list[Any]:
        """Watch the defaults that an object takes from its class, and its slots."""
        found, own = [], {} if isinstance(value, type) else getattr(value, "__dict__", {})
        for kind in (value if isinstance(value, type) else type(value)).__mro__:
            if _is_library(kind.__module__):
                continue
            for name in (self._names & vars(kind).keys()) - own.keys():
                default = vars(kind)[name]
                if name.startswith("__"):
                    continue
                if is_setting(default) or type(default) in (dict, list):
                    found.append(self._attribute(kind, name))
                    self.absent.append((own, name))
                elif name in getattr(kind, "__slots__", ()) and hasattr(value, name):
                    found.append(self._attribute(value, name))
        return found

    def _inside(self, value: Any) -> list[Any]:
        """Watch what a value holds, and return that."""
        if isinstance(value, dict | list):
            self.sizes.append((value, len(value)))
            keys = list(value) if isinstance(value, dict) else range(len(value))
            return [self._item(value, key) for key in keys if is_setting(key)]
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, set | np.ndarray):
            self.contents.append((value, _content(value)))
            return []
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, FunctionType):
            if value.__code__ not in self._code or _is_library(value.__globals__.get("__name__")):
                return []
            found = []
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # The variable has no value yet.
                    found.append(self._attribute(cell, "cell_contents"))
            return found
        if isinstance(value, type):
            return self._class_settings(value)
        if isinstance(value, Tensor) or (
            isinstance(value, ModuleType) and _is_library(value.__name__)
        ):
            return []
        own = getattr(value, "__dict__", None)
        if not isinstance(own, dict):
            return self._class_settings(value)
        if not isinstance(value, ModuleType):
            self.sizes.append((own, len(own)))
        names = [name for name in own if name in self._names]
        return self._class_settings(value) + [self._item(own, name) for name in names]

    def holds(self) -> bool:
        """Whether nothing has changed."""
        try:
            return (
                all(len(holder) == size for holder, size in self.sizes)
                and not any(name in holder for holder, name in self.absent)
                and all(_is_same(holder[key], *old) for holder, key, *old in self.items)
                and all(_is_same(getattr(x, name), *old) for x, name, *old in self.attributes)
                and all(_content(value) == old for value, old in self.contents)
            )
        except (LookupError, AttributeError):
            return False


def _content(value: Any) -> Any:
    return value.tobytes() if isinstance(value, np.ndarray) else frozenset(value)


def _is_same(new: Any, old: Any, by_value: bool) -> bool:
    return (type(new) is type(old) and new == old) if by_value else new is old
