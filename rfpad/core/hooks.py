"""Hooks on another package's functions. They work however and whenever those are imported."""

import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, FunctionType, ModuleType
from typing import Any, cast

from rfpad.core.stack import frames_from

Hook = Callable[..., Any]
"""A hook gets the original function and the call's arguments, and returns the call's result."""


@contextlib.contextmanager
def hooked(
    hooks: Mapping[str, Mapping[str, Hook]], on_failure: Callable[[str], None]
) -> Iterator[None]:
    """Route calls of functions through hooks during a block. No module is imported for it.

    Args:
        hooks: For each module's name, the hook of each `"function"` or `"Class.method"` in it.
            A method's hook gets `self` or `cls` as the first of the call's arguments.
        on_failure: Called with the full name of a function that could not be hooked.
    """
    with contextlib.ExitStack() as undo:

        def install(module: ModuleType) -> None:
            for name, hook in hooks[module.__name__].items():
                try:
                    undo.enter_context(_rerouted(_function(module, name), hook))
                except (AttributeError, ValueError):  # this release of the package lacks it
                    on_failure(f"{module.__name__}.{name}")

        with after_import(hooks.keys(), install):
            yield


@contextlib.contextmanager
def after_import(names: Iterable[str], callback: Callable[[ModuleType], None]) -> Iterator[None]:
    """Call back with each of these modules: now if it is imported, or else once it has been."""
    names = set(names)
    finder = _AfterImport(names - sys.modules.keys(), callback)
    sys.meta_path.insert(0, finder)
    try:
        for name in names - finder.names:
            if sys.modules[name] is not None:
                callback(sys.modules[name])
        yield
    finally:
        finder.remove()


def caller_of_hooked() -> FrameType:
    """Return the frame that called the hooked function. Call this from within a hook."""
    # The trampoline runs with the globals of the hooked function, so only its code identifies it.
    pairs = itertools.pairwise(frames_from(sys._getframe(1)))
    return next(outer for inner, outer in pairs if inner.f_code is _TRAMPOLINE)


def is_compiling() -> bool:
    """Whether torch's compiler is tracing. It cannot trace a hook's own bookkeeping."""
    return "torch._dynamo" in sys.modules and bool(sys.modules["torch"].compiler.is_compiling())


def _function(module: ModuleType, name: str) -> FunctionType:
    found = operator.attrgetter(name)(module)
    found = getattr(found, "__func__", found)  # a class method wraps it
    # The code of a closure cannot be swapped, but that of the function which it decorates can.
    while getattr(found, "__closure__", None) and hasattr(found, "__wrapped__"):
        found = found.__wrapped__
    return cast(FunctionType, found)


def _trampoline(*args: Any, _rfpad_hook: Hook, **kwargs: Any) -> Any:
    return _rfpad_hook(*args, **kwargs)


_TRAMPOLINE = _trampoline.__code__


@contextlib.contextmanager
def _rerouted(function: FunctionType, hook: Hook) -> Iterator[None]:
    """Swap the function's code. A wrapper would miss the names that are already bound to it."""
    code, defaults = function.__code__, function.__kwdefaults__
    original = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__, original.__annotations__ = defaults, function.__annotations__
    route = functools.partial(hook, original)
    function.__kwdefaults__ = {**(defaults or {}), "_rfpad_hook": route}
    try:
        vars(function).setdefault("__wrapped__", original)  # inspect.signature follows it
        function.__code__ = _TRAMPOLINE
        yield
    finally:
        holder: Any = function
        # A hook that came later, and is still there, has this one as its original.
        while (later := (holder.__kwdefaults__ or {}).get("_rfpad_hook", route)) is not route:
            holder = later.args[-1]
        holder.__code__, holder.__kwdefaults__ = original.__code__, original.__kwdefaults__
        if vars(function).get("__wrapped__") is original:
            del vars(function)["__wrapped__"]


class _AfterImport:
    """An import finder that lets the others find a module, and calls back once it has run."""

    def __init__(self, names: set[str], callback: Callable[[ModuleType], None]) -> None:
        self.names, self._callback = names, callback

    def remove(self) -> None:
        if self in (sys.meta_path or ()):  # It is None while Python shuts down.
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.names:
            return None
        # Only the finders after this one are asked. An earlier one of this kind has asked us.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if self in sys.meta_path else []
        others = (finder for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, self._done)  # type: ignore[assignment]
        return spec

    def _done(self, module: ModuleType) -> None:
        if self in sys.meta_path:
            self._callback(module)


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, callback: Callable[[ModuleType], None]) -> None:
        self._spec, self._callback = spec, callback
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._callback(module)
