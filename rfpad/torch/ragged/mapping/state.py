"""Finds what a function could carry from one call to the next, and notices when it changes."""

import array
import collections
import contextlib
import contextvars
import enum
import functools
import logging
import operator
import os
import queue
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rfpad.torch import libraries
from rfpad.torch.ragged import bytecode
from rfpad.torch.ragged.dispatch.loop import memory_of
from rfpad.torch.ragged.values.journal import SavedItems
from rfpad.torch.ragged.values.sizes import SIZE_TYPES
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad_torch import internals

VALUES = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
"""The types of what cannot change, and has no parts."""

_CONTAINERS = (dict, list, set, collections.deque)
_SKIPPED = (enum.Enum, logging.Logger, types.ModuleType)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_STORES = (array.array, bytearray, queue.SimpleQueue, threading.local, contextvars.ContextVar)
_HIDDEN = (Iterator, *_GENERATORS, *_STORES)
"""Their state is out of sight. An open file is an iterator too."""
_NEW_GENERATORS = {"default_rng", "SystemRandom", *(kind.__name__ for kind in _GENERATORS)}
_OUTSIDE = frozenset(
    """
    datetime http io logging os pathlib posix requests secrets shutil socket sqlite3 subprocess sys
    tempfile time tqdm urllib uuid
    """.split()  # noqa: SIM905
)
"""The packages through which a function reaches the world outside the process."""
_MOST_CONTAINERS = 100_000
_LARGEST_ARRAY = 4 << 20
_LIBRARIES = (libraries.STANDARD_LIBRARY, f"{Path(__file__).parents[3]}{os.sep}", "<frozen")
_UNSET = object()


class State:
    """The objects that can be reached from a value, and what they held at one time.

    The search follows items, attributes and closures, and the globals that the user's own code
    names. It stops at the objects in `known`.
    """

    def __init__(self, root: Any, known: "State | None" = None) -> None:
        self.objects: dict[int, Any] = {}
        self.tensors: list[Tensor] = []
        self.is_visible = True
        """Whether `has_changed` sees all the state that was found."""
        self._containers: list[SavedItems] = []
        self._empty: list[Any] = []
        self._variables: list[tuple[Callable[[], Any], Callable[[Any], Any], Any]] = []
        self._known, self._classes = known, list[type]()
        self._search([root])
        functions = self._functions()
        while self._classes and known is None:
            self._search(self._of_class(self._classes.pop()))
        self.is_visible &= not any(map(_needs_each_call, _in_use(functions, self._functions())))

    def _functions(self) -> list[types.FunctionType]:
        return [part for part in self.objects.values() if type(part) is types.FunctionType]

    def _search(self, pending: list[Any]) -> None:
        while pending and self.is_visible:
            value = pending.pop()
            if type(value) not in VALUES and id(value) not in self.objects:
                self.objects[id(value)] = value
                if self._known is None or id(value) not in self._known.objects:
                    pending += self._parts(value)
            self.is_visible &= len(self._containers) < _MOST_CONTAINERS

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, Tensor):
            self.tensors.append(value)
            return ()
        if kind in _CONTAINERS or kind is collections.OrderedDict:
            return self._items(value)
        if kind in SIZE_TYPES or issubclass(kind, _SKIPPED):
            return ()
        if issubclass(kind, type):
            self._classes.append(value)
            return ()
        if kind is types.FunctionType:
            return self._of_function(value)
        if kind in (types.MethodType, types.BuiltinMethodType):
            return value.__self__, getattr(value, "__func__", None)
        self.is_visible &= not issubclass(kind, _HIDDEN)
        parts = [kind, *self._attributes(value)]
        if issubclass(kind, _CONTAINERS):
            parts += self._items(value)
        elif issubclass(kind, tuple | frozenset):
            parts += value
        elif kind is slice:
            parts += value.start, value.stop, value.step
        elif kind is functools.partial:
            parts += value.func, value.args, value.keywords
        elif issubclass(kind, np.ndarray) and value.flags.writeable:
            if value.nbytes > _LARGEST_ARRAY:
                self.is_visible = False
            else:
                self._watch(value.tobytes, functools.partial(_refill_array, value, value.copy()))
        return parts

    def _items(self, container: Any) -> Iterable[Any]:
        if not container:
            self._empty.append(container)
            return ()
        self._containers.append(SavedItems(container))
        items = (*container, *container.values()) if isinstance(container, dict) else container
        return () if VALUES.issuperset(map(type, items)) else list(items)

    def _attributes(self, value: Any) -> list[Any]:
        kind: Any = type(value)
        slots = [self._attribute(value, name) for name in _slots(kind)]
        return [*slots, vars(value)] if kind.__dictoffset__ else slots

    def _of_class(self, kind: type) -> list[Any]:
        members = [*vars(kind).items()]
        functions = [function for _, member in members if (function := _function_in(member))]
        home = sys.modules.get(kind.__module__)
        if kind.__module__ != "__main__" and home and _is_library(getattr(home, "__file__", None)):
            return []
        parts = [self._attribute(kind, name) for name, member in members if _is_data(name, member)]
        return [*kind.__bases__, *parts, *functions]

    def _of_function(self, function: types.FunctionType) -> list[Any]:
        parts = [self._attribute(cell, "cell_contents") for cell in function.__closure__ or ()]
        if _is_library(function.__code__.co_filename):
            return parts
        names, code = function.__globals__, function.__code__
        for name in bytecode.read(code).globals:
            read = functools.partial(names.get, name, _UNSET)
            parts.append(self._watch(read, functools.partial(_set_item, names, name)))
            # As in `helpers.count += 1`.
            module = parts[-1]
            if type(module) is types.ModuleType and not _is_library(vars(module).get("__file__")):
                parts += [self._attribute(module, x) for x in code.co_names if x in vars(module)]
        return [*parts, function.__defaults__, function.__kwdefaults__, vars(function)]

    def _attribute(self, holder: Any, name: str) -> Any:
        def read() -> Any:
            with contextlib.suppress(AttributeError, ValueError):  # ValueError: an empty cell
                return getattr(holder, name)
            return _UNSET

        def write(value: Any) -> None:
            delattr(holder, name) if value is _UNSET else setattr(holder, name, value)

        return self._watch(read, write)

    def _watch(self, read: Callable[[], Any], write: Callable[[Any], Any]) -> Any:
        self._variables.append((read, write, value := read()))
        return value

    @functools.cached_property
    def _memory(self) -> set[int]:
        plain = [tensor for tensor in self.tensors if type(tensor) is not Sequences]
        return {memory_of(tensor) for tensor in plain if not nn.parameter.is_lazy(tensor)}

    def has_memory_in(self, memory: set[int]) -> bool:
        """Whether one of the tensors is in this memory."""
        return bool(memory) and not memory.isdisjoint(self._memory)

    @functools.cached_property
    def weight_cells(self) -> int:
        return count_weights(self.tensors)

    def versions(self) -> list[int]:
        """They grow with each write into a tensor. Under `inference_mode`, one may have none."""
        plain = [tensor for tensor in self.tensors if not nn.parameter.is_lazy(tensor)]
        return [internals.version_of(tensor) for tensor in plain if not tensor.is_inference()]

    def has_changed(self) -> bool:
        return (
            any(self._empty)
            or not all(map(_holds_the_same, self._containers))
            or not all(_is_same(read(), value) for read, _, value in self._variables)
        )

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for restore in self._containers:
            restore()
        for read, write, value in self._variables:
            if not _is_same(read(), value):
                write(value)


def count_weights(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors if type(tensor) is nn.Parameter)


def _holds_the_same(saved: SavedItems) -> bool:
    now, then = saved.target, saved.items
    if len(now) != len(then):
        return False
    if isinstance(then, dict):
        if list(now) != list(then):
            return False
        now, then = now.values(), then.values()
    return all(map(operator.is_, now, then)) or all(map(_is_same, now, then))


def _is_same(new: Any, old: Any) -> bool:
    """A weight that is computed anew for each call, as by `weight_norm`, is no change."""
    if new is old or type(new) is not type(old):
        return new is old
    if type(new) is not Tensor:
        return type(new) in VALUES and bool(new == old)
    kinds = {(tensor.dtype, tensor.device, tensor.layout) for tensor in (new, old)}
    return len(kinds) == 1 and new.layout == torch.strided and not new.is_meta and new.equal(old)


def _is_library(file: str | None) -> bool:
    """A library's globals hold its caches and its settings, not the user's results."""
    return file is None or file.startswith(_LIBRARIES) or f"-packages{os.sep}" in file


def _is_data(name: str, member: Any) -> bool:
    return not name.startswith("__") and not hasattr(type(member), "__get__")


def _function_in(member: Any) -> types.FunctionType | None:
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    elif isinstance(member, property):
        member = member.fget
    return member if type(member) is types.FunctionType else None


def _in_use(
    called: list[types.FunctionType], others: list[types.FunctionType]
) -> set[types.FunctionType]:
    """Add the methods that a call can get to. Most methods of a class have no part in it."""
    by_name = collections.defaultdict(list)
    for function in others:
        by_name[function.__name__].append(function)
    found, pending = set(), [*called, *by_name.pop("forward", ()), *by_name.pop("__call__", ())]
    while pending:
        found.add(function := pending.pop())
        for name in bytecode.names_in(function.__code__):
            pending += by_name.pop(name, ())
    return found


def _needs_each_call(function: types.FunctionType) -> bool:
    """Whether a function of the user's does something that one call for a batch cannot do."""
    if _is_library(function.__code__.co_filename):
        return False
    code, names = bytecode.read(function.__code__), bytecode.names_in(function.__code__)
    packages = {
        part.__name__.partition(".")[0]
        if type(part) is types.ModuleType
        else libraries.package_of(part)
        for part in (*map(function.__globals__.get, code.globals), *bytecode.closed_over(function))
    }
    return (
        not _OUTSIDE.isdisjoint(packages | code.imports)
        or not {"print", "open", "id"}.isdisjoint(code.globals)
        or not _NEW_GENERATORS.isdisjoint(names)
        or code.tests_exact_types
        # In a batch, it would handle one input's error for all of them.
        or code.catches_errors
        or "suppress" in names
    )


@functools.lru_cache(maxsize=1024)
def _slots(kind: Any) -> list[str]:
    bases = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [x for base in bases for x in base if type(base[x]) is types.MemberDescriptorType]


def _set_item(names: dict[str, Any], name: str, value: Any) -> None:
    names.pop(name) if value is _UNSET else names.update({name: value})


def _refill_array(target: Any, values: Any, _: bytes) -> None:
    target[...] = values
