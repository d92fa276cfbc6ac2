"""A choice of behavior, and keeping it in force in one thread or task."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from behavior_versions.registry import Behavior

B = TypeVar("B", bound=Behavior)
P = ParamSpec("P")
R = TypeVar("R")


class Choice(NamedTuple, Generic[B]):
    """A behavior, and whether someone named its version. `Setting.choice` returns one.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]): ...
        >>> Setting(Demo, "DEMO_BEHAVIOR").choice()
        Choice(behavior=<Behavior demo:1>, pinned=False)
    """

    behavior: B
    pinned: bool


class Frame(NamedTuple):
    """The choice of a scope that has been entered."""

    choice: Choice[Any]
    outer: "Frame | None"


class Scope(Generic[B]):
    """A context manager and decorator that changes the behavior for one thread or task.

    `Setting.scope` returns one. It may be entered more than once, and from several threads.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> setting = Setting(Demo, "DEMO_BEHAVIOR")
        >>> with setting.scope(2, eps=0.1) as behavior:
        ...     print(behavior)
        demo:2,eps=0.1
    """

    def __init__(self, frames: ContextVar[Frame | None], choose: Callable[[], Choice[B]]) -> None:
        self._frames, self._choose = frames, choose

    def __enter__(self) -> B:
        choice = self._choose()
        self._frames.set(Frame(choice, self._frames.get()))
        return choice.behavior

    def __exit__(self, *exception: object) -> None:
        if (frame := self._frames.get()) is not None:
            self._frames.set(frame.outer)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        if (
            inspect.isclass(function)
            or inspect.iscoroutinefunction(function)
            or inspect.isgeneratorfunction(function)
            or inspect.isasyncgenfunction(function)
        ):
            raise TypeError(
                f"a behavior scope decorates plain functions only: the code of {function!r} would "
                "run after the scope has ended. Use a with statement inside it."
            )

        @functools.wraps(function)
        def scoped(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return function(*args, **kwargs)

        return scoped
