"""Which methods of a model get lengths, and the wrappers on its class that find their scope."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from rfpad.core import patches
from rfpad.torch import libraries
from rfpad.torch.ragged.methods.calling import Scope
from rfpad.torch.scopes import scope_of

_NAMES: weakref.WeakKeyDictionary[type, list[str]] = weakref.WeakKeyDictionary()


def methods_of(kind: type) -> list[str]:
    """The methods that a class adds to those of every module, except a framework's private ones."""
    if kind not in _NAMES:
        added = [name for name in dir(kind) if not hasattr(nn.Module, name)]
        _NAMES[kind] = [name for name in added if _is_covered(kind, name)]
    return _NAMES[kind]


def _is_covered(kind: type, name: str) -> bool:
    if name.endswith("__") or (name.startswith("_") and _is_from_framework(kind, name)):
        return False
    member = inspect.getattr_static(kind, name, None)
    return inspect.isfunction(member.func if type(member) is functools.partialmethod else member)


def _is_from_framework(kind: type, name: str) -> bool:
    owners = (base for base in kind.__mro__ if name in vars(base))
    # `bind` makes a class that has the model's own name, and wraps methods of all its bases.
    own = next((base for base in owners if "_unbound_class" not in vars(base)), kind)
    return libraries.is_from_framework(own)


def has_own_call(kind: type) -> bool:
    """Whether a class has a `__call__` that may compute, and does not only pass the call on."""
    return not _is_from_framework(kind, "__call__")


def methods_in_attributes(model: nn.Module) -> dict[str, Any]:
    """Such as `self.embed = functools.partial(self._encode, layers=2)`."""
    return {name: value for name, value in vars(model).items() if _runs_module(value)}


def _runs_module(value: Any) -> bool:
    if isinstance(value, functools.partial):
        parts = value.func, *value.args
        return _runs_module(value.func) or any(isinstance(part, nn.Module) for part in parts)
    return inspect.ismethod(value) and isinstance(value.__self__, nn.Module)


def attachment_of(model: nn.Module) -> Scope | None:
    scopes = (value for value in vars(model).values() if isinstance(value, Scope))
    return next((scope for scope in scopes if scope.model is model and not scope.is_removed), None)


@contextlib.contextmanager
def covered(model: nn.Module) -> Iterator[None]:
    """Let a model's methods look for a scope. Its class holds the wrappers, so no copy does."""
    kind = type(model)
    # Without submodules, nothing else would show that `forward` was called around the model.
    special = ["forward"] * (not list(model.children())) + ["__call__"] * has_own_call(kind)
    with contextlib.ExitStack() as undo:
        for name in methods_in_attributes(model):
            if not hasattr(kind, name) or type(vars(kind).get(name)) is _MethodInAttribute:
                undo.enter_context(patches.wrapped(kind, name, _descriptor_for(name), is_new=True))
        for name in (*methods_of(kind), *special):
            undo.enter_context(patches.wrapped(kind, name, _wrap_for(name)))
        yield


def cover_own_call(kind: type) -> None:
    """Python looks `__call__` up on the class, so an attachment cannot put it on its model."""
    if has_own_call(kind):
        patches.wrap_for_good(kind, "__call__", _wrap_for("__call__"))


@functools.cache
def _wrap_for(name: str) -> patches.Wrap:
    return functools.partial(_covering, name)


@functools.cache
def _descriptor_for(name: str) -> patches.Wrap:
    return lambda _: _MethodInAttribute(name)


class _MethodInAttribute:
    """Stands in the class for an attribute that a model holds itself."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, kind: Any = None) -> Any:
        if model is None:
            return self
        if self._name not in vars(model):
            raise AttributeError(self._name)
        method = vars(model)[self._name]
        if torch.compiler.is_compiling() or not _runs_module(method) or not scope_of(model):
            return method

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            if (scope := scope_of(model)) is None:
                return method(*args, **kwargs)
            return scope.call_method(self._name, method, args, kwargs)

        return call

    def __set__(self, model: Any, value: Any) -> None:
        vars(model)[self._name] = value

    def __delete__(self, model: Any) -> None:
        del vars(model)[self._name]


def _covering(name: str, function: Any) -> Any:
    if type(function) is functools.partialmethod:
        function = function.__get__(None, nn.Module)
    function = getattr(function, "uncovered", function)  # a base class may have a scope too

    @functools.wraps(function)
    def method(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        scope = None if torch.compiler.is_compiling() else scope_of(model)
        if scope is None and name == "__call__":
            scope = attachment_of(model)
        if scope is None:
            return function(model, *args, **kwargs)
        return scope.call_function(name, function, args, kwargs)

    vars(method)["uncovered"] = function
    return method
