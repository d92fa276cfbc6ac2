"""Notices a change of any Python value that a trace may have read.

All that can be reached from the model's attributes and classes is watched. So are the closures,
defaults and globals of the functions that ran, which is all that the other functions could hide.
"""

import contextlib
import contextvars
import functools
import gc
import itertools
import logging
import operator
import os
import pickle
import random
import sys
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from behavior_versions import ConfigError, Setting
from behavior_versions.errors import printable
from rfpad.core.stack import package_of
from rfpad.histories import Behavior
from rfpad.torch.export.tensors import Traced
from rfpad.torch.libraries import is_foundation
from rfpad_torch import internals

_READ_THEIR_OWN_FILES = ("importlib", "linecache", "logging", "rfpad")
_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_kind = operator.attrgetter("shape", "dtype", "device")
_OF_PYTHON = ("_abc_impl", "__annotations__", "__dataclass_fields__", "__dataclass_params__")
_END = ("the end of a holder",)


class Opaque:
    """The base of objects whose content no model reads."""


_NOT_FOLLOWED = (Opaque, Behavior, logging.Logger, CodeType, FrameType, GeneratorType)


class Code:
    """The functions that have run in a model's traces."""

    def __init__(self) -> None:
        self.ran: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = {}
        """The code and the globals of each function, by their ids."""
        self.opens_file = ""
        """The line at which the model has opened a file."""
        self._imports = 0

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Note the functions that run in this block, in this thread."""
        previous: Any = sys.getprofile()
        was_collecting = gc.isenabled()
        gc.disable()  # The callbacks and finalizers of a collection are no part of the model.
        sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if was_collecting:
                gc.enable()
            if previous is not None and not callable(previous):
                previous.enable()  # cProfile

    def _note(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            self._imports += frame.f_code.co_name == "<module>"
            if not self._imports:
                code, names = frame.f_code, frame.f_globals
                self.ran[id(code), id(names)] = code, names
        elif event == "return" and self._imports:
            self._imports -= frame.f_code.co_name == "<module>"
        elif event == "c_call" and function is open and not self._imports:
            for caller, line in traceback.walk_stack(frame):
                package = package_of(caller)
                if package in _READ_THEIR_OWN_FILES:
                    break
                if not is_foundation(package):
                    self.opens_file = printable(f"{caller.f_code.co_filename}:{line}")
                    break


class Watch:
    """What the values were when this was made."""

    def __init__(
        self, model: nn.Module, code: Code | None = None, held: Iterable[Tensor] = ()
    ) -> None:
        """`held` are the tensors that a graph holds itself. It looks others up at each call."""
        self._ran = code.ran if code else {}
        self._held = set(map(id, held))
        self._dicts: list[dict[Any, Any]] = []
        self._empty: list[Any] = []
        self._holders: list[Any] = []
        self._named: list[tuple[dict[str, Any], str]] = []
        self._tensors: list[Tensor] = []
        self._readers: list[Callable[[], Any]] = []
        """Each gives content that is no Python object, such as the bytes of an array."""
        pending = [model, *internals.global_forward_hooks(), *self._globals()]
        self._seen: dict[int, Any] = {}
        while pending:
            value = pending.pop()
            if type(value) not in _PLAIN and id(value) not in self._seen:
                self._seen[id(value)] = value
                pending += self._follow(value)
        del self._ran, self._seen
        self._values, self._contents = self._read_values(), self._read_contents()

    def _globals(self) -> list[Any]:
        own = [
            (code, at) for code, at in self._ran.values() if not is_foundation(at.get("__name__"))
        ]
        self._names = {name for code, _ in own for name in (*code.co_names, *code.co_consts)}
        named = {(id(at), name): at for code, at in own for name in code.co_names}
        self._named += [(at, name) for (_, name), at in named.items()]
        found = [at.get(name) for at, name in self._named]
        return [*found, os.environ] if self._names & {"environ", "getenv"} else found

    def _follow(self, value: Any) -> list[Any]:
        """Watch what a value holds, and return that."""
        kind = type(value)
        if issubclass(kind, _NOT_FOLLOWED) or kind is BuiltinFunctionType:
            owner = getattr(value, "__self__", None) if kind is BuiltinFunctionType else None
            return [] if isinstance(owner, ModuleType) else [owner]
        if issubclass(kind, Tensor):
            if not (nn.parameter.is_lazy(value) or value.is_nested):  # These have no shape.
                self._tensors.append(value)
            return self._follow_names(vars(value))
        if issubclass(kind, ModuleType):
            found = self._follow_names(vars(value))
            if is_foundation(vars(value).get("__name__")):  # Its functions may be patched.
                return [part for part in found if type(part) is ModuleType]
            return found
        if issubclass(kind, type):
            is_layer = issubclass(value, nn.Module) and value is not nn.Module
            if is_foundation(value.__module__) and not is_layer:
                return []
            self._dicts.append(namespace := gc.get_referents(vars(value))[0])
            return [
                *value.__bases__,
                *(x for name, x in namespace.items() if name not in _OF_PYTHON),
            ]
        if kind is FunctionType:
            return self._follow_function(value)
        if kind in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError, AttributeError):
                return [value.__repr__.__self__]
        if issubclass(kind, weakref.ref):
            return [value()]
        if kind is contextvars.ContextVar:
            self._readers.append(lambda: _identity(value.get(None)))
            return [value.get(None)]
        if issubclass(kind, Setting):  # Each of its scopes is a new object.
            self._readers.append(functools.partial(_choice, value))
            return []
        if internals.is_machinery(kind):
            return []
        if kind is functools._lru_cache_wrapper:  # Other callers fill its cache too.
            return [getattr(value, "__wrapped__", None)]
        if issubclass(kind, _GENERATORS) and kind is not random.SystemRandom:
            self._readers.append(functools.partial(pickle.dumps, value))
            return []
        return self._follow_data(value)

    def _follow_names(self, namespace: dict[str, Any]) -> list[Any]:
        """Watch only those entries that the model's code names."""
        names = [name for name in namespace if name in self._names]
        self._named += [(namespace, name) for name in names]
        return [namespace[name] for name in names]

    def _follow_function(self, function: Any) -> list[Any]:
        has_run = (id(function.__code__), id(function.__globals__)) in self._ran
        if not has_run or is_foundation(function.__globals__.get("__name__")):
            return []
        self._readers.append(lambda: (function.__code__, _identity(function.__defaults__)))
        return [
            function.__closure__,
            function.__defaults__,
            function.__kwdefaults__,
            vars(function),
        ]

    def _follow_data(self, value: Any) -> list[Any]:
        kind, found = type(value), []
        if kind in (dict, OrderedDict, list, set) and not value:  # as most tables of hooks are
            self._empty.append(value)
            return []
        with contextlib.suppress(AttributeError):
            found.append(object.__getattribute__(value, "__dict__"))
        if issubclass(kind, nn.Module):
            self._seen |= {id(cache): cache for cache in internals.weight_caches(value)}
        if issubclass(kind, np.ndarray):
            self._readers.append(lambda: (value.shape, value.dtype, value.tobytes()))
            return [*found, *value.flat] if value.dtype == object else found
        with contextlib.suppress(TypeError, ValueError), memoryview(value) as memory:
            if not memory.readonly:
                self._readers.append(functools.partial(bytes, value))
        if issubclass(kind, dict):
            self._dicts.append(value)
        if kind not in (dict, tuple, frozenset):
            self._holders += value, _END
        return found + gc.get_referents(value)

    def _read_values(self) -> list[Any]:
        # Each call runs this, so the loops are those of C.
        return [
            *itertools.chain.from_iterable(map(dict.values, self._dicts)),
            *itertools.starmap(dict.get, self._named),
            *itertools.chain.from_iterable(map(dict.keys, self._dicts)),
            *gc.get_referents(*self._holders),
        ]

    def _read_contents(self) -> tuple[Any, ...]:
        with internals.no_torch_function():
            kinds: list[Any] = [*map(_kind, self._tensors)]
            if "requires_grad" in self._names:
                kinds += [tensor.requires_grad for tensor in self._tensors]
        return [*map(dict.__len__, self._dicts)], kinds, [read() for read in self._readers]

    def holds(self) -> bool:
        """Whether nothing has changed, except the values in tensors."""
        if any(self._empty) or self._read_contents() != self._contents:
            return False
        if len(values := self._read_values()) != len(self._values):
            return False
        if all(map(operator.is_, values, self._values)):
            return True
        successors: dict[int, Any] = {}
        for old, new in zip(self._values, values, strict=True):
            if issubclass(type(old), Tensor):
                # Another tensor may take the place of a weight, if it does so everywhere.
                if successors.setdefault(id(old), new) is not new:
                    return False
                is_real = isinstance(new, Tensor) and type(new) is not Traced
                may_go = is_real and id(old) not in self._held
                if old is not new and not (may_go and _kind(old) == _kind(new)):
                    return False
            elif old is not new and _identity(old) != _identity(new):
                return False
        return True

    def numbers(self) -> dict[Any, Any]:
        """The numbers in the model's containers and objects as they are now, by their place."""
        found: dict[Any, Any] = dict(enumerate(read() for read in self._readers))
        for holder in self._dicts:
            found |= {(id(holder), k): x for k, x in dict.items(holder) if type(x) in (int, float)}
        for holder in (x for x in self._holders if not issubclass(type(x), dict | set)):
            cells = gc.get_referents(holder)
            if all(type(cell) in (int, float, type) for cell in cells):
                found[id(holder), len(cells)] = cells
        return found


def _choice(setting: Setting[Any]) -> Any:
    with contextlib.suppress(ConfigError):
        return setting.choice()


def _identity(value: Any) -> Any:
    """What is equal for two values that no code tells apart."""
    if type(value) is tuple:
        return tuple(map(_identity, value))
    if type(value) in _PLAIN or issubclass(type(value), Behavior):
        return type(value), repr(value)
    return _Same(value)


class _Same:
    """Compares by identity, and keeps the object alive so that no other takes its id."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value
