"""Watching every call of a module, in any framework, with no edit to the program."""

import contextlib
import importlib
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

from rfpad.core.hooks import after_import
from rfpad.core.stack import frames_from
from rfpad.measure.frameworks import ADAPTERS
from rfpad.measure.frameworks.base import Framework
from rfpad.measure.values import Values, read_values


@dataclass(eq=False)
class ModuleCall:
    """One call of one module. An outermost call is one that no other call encloses."""

    framework: Framework
    module: Any
    name: str
    """As in its model's `named_modules()`."""
    model: Any
    parent: "ModuleCall | None"
    state: Any = None
    """Whatever the listener wants to keep until the call returns."""


class Listener(Protocol):
    """Reading values takes time, so a listener gets functions that do it on demand."""

    def enter(self, call: ModuleCall, inputs: Callable[[], Values]) -> None:
        """A module is about to run."""

    def leave(self, call: ModuleCall, outputs: Callable[[], Values] | None) -> None:
        """The module has returned, or it has raised and has no outputs."""

    def miss(self, reason: str) -> None:
        """Modules may have run that the capture could not see."""


class Capture:
    """Tells a listener of each module's calls, while `running()` is entered."""

    def __init__(self, listener: Listener, model: Any = None) -> None:
        """Take the model that gives the names. By default, each call's model is searched for."""
        self._listener, self._model, self._process = listener, model, os.getpid()
        self._current: ContextVar[tuple[ModuleCall, dict[int, str]] | None] = ContextVar(
            "module call", default=None
        )
        self._models: dict[int, tuple[weakref.ref[Any], weakref.ref[Any]]] = {}
        self.frameworks: list[Framework] = []

    @contextlib.contextmanager
    def running(self, *packages: str) -> Iterator[None]:
        """Capture the modules of these packages, or of all, from when they are imported."""
        with contextlib.ExitStack() as undo:

            def install(package: ModuleType) -> None:
                framework = importlib.import_module(ADAPTERS[package.__name__]).FRAMEWORK
                self.frameworks.append(framework)
                framework.install(self, undo)

            undo.enter_context(after_import(packages or list(ADAPTERS), install))
            yield

    def read(self, root: Any, *, is_shallow: bool = False) -> Values:
        return read_values(root, self.frameworks, is_shallow=is_shallow)

    def miss(self, reason: str) -> None:
        if self._current.get() is None:
            self._listener.miss(reason)

    def intercept(
        self, framework: Framework, module: Any, run: Callable[[], Any], args: Any, kwargs: Any
    ) -> Any:
        if os.getpid() != self._process:
            if not _is_loading_data():
                self.miss(IN_ANOTHER_PROCESS)
            return run()
        parent, names = self._current.get() or (None, {})
        if parent is None:
            model = self._model_of(framework, module)
        elif id(module) in names and module is not parent.module:
            model = parent.model
        elif module is not parent.module and len(list(framework.named_modules(module))) > 1:
            model = module  # a model that its caller uses without owning it
        else:
            return run()  # `super().__call__`, or a layer made on the spot: the caller's own code
        if parent is None or model is not parent.model:
            names = names | {id(each): name for name, each in framework.named_modules(model)}
        if id(module) not in names:
            return run()

        is_inner = parent is not None

        def inputs() -> Values:
            keys = [*framework.argument_names(module), *map(str, range(len(args)))]
            return self.read(dict(zip(keys, args, strict=False)) | kwargs, is_shallow=is_inner)

        call = ModuleCall(framework, module, names[id(module)], model, parent)
        self._listener.enter(call, inputs)
        token = self._current.set((call, names))
        try:
            result = run()
        except BaseException:
            self._listener.leave(call, None)
            raise
        finally:
            self._current.reset(token)
        self._listener.leave(call, lambda: self.read(result, is_shallow=is_inner))
        return result

    def _model_of(self, framework: Framework, module: Any) -> Any:
        """The largest model in reach of the calling code that holds this module."""
        if self._model is not None:
            return self._model
        key = id(module)
        known = self._models[key][1]() if key in self._models else None
        if known is not None and any(each is module for _, each in framework.named_modules(known)):
            return known
        model, size = module, 0
        for candidate in _variables_in_reach(framework):
            inside = {id(each) for _, each in framework.named_modules(candidate)}
            if key in inside and len(inside) > size:
                model, size = candidate, len(inside)
        forget = weakref.ref(module, lambda _: self._models.pop(key, None))
        self._models[key] = forget, weakref.ref(model)
        return model


IN_ANOTHER_PROCESS = (
    "The program started another Python process, whose modules cannot be seen. Run the model in "
    "one process."
)


def _variables_in_reach(framework: Framework) -> list[Any]:
    scopes = {
        id(s): s
        for frame in frames_from(sys._getframe())
        for s in (frame.f_locals, frame.f_globals)
    }
    variables = (each for scope in scopes.values() for each in list(scope.values()))
    return list({id(each): each for each in variables if framework.is_module(each)}.values())


def _is_loading_data() -> bool:
    """What a data loader's worker computes is seen later, as the model's input."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None
