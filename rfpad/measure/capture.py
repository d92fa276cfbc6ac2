"""Watching every call of a module, in any framework, with no edit to the program."""

import contextlib
import functools
import importlib
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Protocol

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


class _Place(NamedTuple):
    """Where a module stands in the largest model that is known to hold it."""

    model: weakref.ref[Any]
    name: str
    model_size: int
    module: weakref.ref[Any]


class Capture:
    """Tells a listener of each module's calls, while `running()` is entered."""

    def __init__(self, listener: Listener, model: Any = None) -> None:
        """Take the model that gives the names. By default, each call's model is searched for."""
        self._listener, self._model = listener, model
        self._current: ContextVar[tuple[ModuleCall, dict[int, str]] | None] = ContextVar(
            "module call", default=None
        )
        self._places: dict[int, _Place] = {}
        self.frameworks: list[Framework] = []
        self.on_framework: Callable[[], object] = lambda: None
        """It is called when a framework has been imported."""
        self.aside: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        """It encloses the capture's own calls of a model's methods."""

    @contextlib.contextmanager
    def running(self, *packages: str) -> Iterator[None]:
        """Capture the modules of these packages, or of all, from when they are imported."""
        with contextlib.ExitStack() as undo:

            def install(package: ModuleType) -> None:
                framework = importlib.import_module(ADAPTERS[package.__name__]).FRAMEWORK
                self.frameworks.append(framework)
                framework.install(self, undo)
                self.on_framework()

            undo.enter_context(after_import(packages or list(ADAPTERS), install))
            yield

    @property
    def is_in_call(self) -> bool:
        return self._current.get() is not None

    def forget_calls(self) -> None:
        """In the child of a fork, the calls that were running belong to the parent."""
        self._current.set(None)

    def read(self, root: Any, *, is_shallow: bool = False) -> Values:
        return read_values(root, self.frameworks, is_shallow=is_shallow)

    def miss(self, reason: str) -> None:
        if not self.is_in_call:
            self._listener.miss(reason)

    def intercept(
        self, framework: Framework, module: Any, run: Callable[[], Any], args: Any, kwargs: Any
    ) -> Any:
        parent, names = self._current.get() or (None, {})
        if parent is not None and module is parent.module:
            return run()  # `super().__call__`
        if parent is not None and id(module) in names:
            model = parent.model
        else:
            with self.aside():
                model, name = self.place_of(framework, module, may_search=parent is None)
                is_other = parent is None and self._model is not None and model is not self._model
                inside = {} if is_other else dict(framework.named_modules(module))
            if is_other:
                return run()
            if parent is not None and model is not parent.model:
                if len(inside) == 1:
                    return run()  # a layer made on the spot counts as its caller's own code
                model, name = module, ""  # a model that its caller uses without owning it
            names = names | {id(inner): framework.path(name, own) for own, inner in inside.items()}

        is_inner = parent is not None

        def inputs() -> Values:
            keys = [*framework.argument_names(module), *map(str, range(len(args)))]
            return self.read(dict(zip(keys, args, strict=False)) | kwargs, is_shallow=is_inner)

        call = ModuleCall(framework, module, names.get(id(module), ""), model, parent)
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

    def place_of(
        self, framework: Framework, module: Any, *, may_search: bool = True
    ) -> tuple[Any, str]:
        """The largest model in reach of the calling code that holds a module, and its name there.

        Each model is walked once, however many of its modules are called directly.
        """
        if may_search and self._known_place(module) is None:
            candidates = _variables_in_reach(framework) if self._model is None else [self._model]
            for candidate in candidates:
                if self._known_place(candidate) is None:
                    self._learn_places(framework, candidate)
        return self._known_place(module) or (module, "")

    def _known_place(self, module: Any) -> tuple[Any, str] | None:
        place = self._places.get(id(module))
        model = None if place is None else place.model()
        return None if place is None or model is None else (model, place.name)

    def _learn_places(self, framework: Framework, model: Any) -> None:
        inside, places = list(framework.named_modules(model)), self._places
        for name, module in inside:
            key = id(module)
            if self._known_place(module) is None or places[key].model_size < len(inside):
                forget = weakref.ref(module, functools.partial(places.pop, key))
                places[key] = _Place(weakref.ref(model), name, len(inside), forget)


def _variables_in_reach(framework: Framework) -> list[Any]:
    scopes = {
        id(scope): scope
        for frame in frames_from(sys._getframe(1))  # This frame's own variables would form a cycle.
        for scope in (frame.f_locals, frame.f_globals)
    }
    variables = (value for scope in scopes.values() for value in list(scope.values()))
    return list({id(value): value for value in variables if framework.is_module(value)}.values())
