"""The behavior that a bound module keeps, and how code is run under it."""

import functools
import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

import torch

from behavior_versions import Behavior, Choice, ConfigError, Setting, settings
from rfpad.core.recomputation import carry_into_backward_pass

KEY_PREFIX = "bound_behavior_"


class Kept:
    """One toolkit's behavior, as a model keeps it. It never changes, so copies share it."""

    def __init__(self, setting: Setting[Any], choice: Choice[Any]) -> None:
        self.setting, self.choice = setting, choice
        self.key = KEY_PREFIX + re.sub(r"\W", "_", setting.registry.history.lower())
        """The name of its record in a state dict."""
        self.text = str(choice.behavior)
        """Behaviors are compared by this, because an audit takes `==` for a read of the version."""
        carry_into_backward_pass(_BOUND_CALL)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self.setting.registry.history, self.setting.variable, self.text)


def restore(history: str, variable: str, text: str) -> Kept:
    """Find a pickled model's setting in this process. Pickles name this function."""
    for setting in reversed(settings()):
        if (setting.registry.history, setting.variable) == (history, variable):
            return Kept(setting, Choice(supported(parse(setting, text)), True))
    raise ConfigError(
        f'this model is bound to behavior "{text}", but the toolkit {history} is not imported. '
        "Import it before you load the model."
    )


def parse(setting: Setting[Any], text: str) -> Behavior:
    """Read a stored behavior, which may be at a retired version."""
    is_own_history = text.startswith(f"{setting.registry.history}:")
    behavior: Behavior = setting.registry.parse(text) if is_own_history else setting.resolve(text)
    return behavior


def supported(stored: Behavior, own: Behavior | None = None) -> Behavior:
    """Return a stored behavior or, if it is retired, a later version that is pinned to its flags.

    That version is the model's `own`, or else the newest.
    """
    # The text gives the version, so that an audit does not see it being read.
    if str(stored).partition(",")[0] not in (f"{stored.history}:{v}" for v in stored.retired):
        return stored
    later = own if type(own) is type(stored) else stored.at(stored.versions[-1])
    later = later.with_flags(**{name: getattr(stored, name) for name in later.differing(stored)})
    if later.differing(stored):
        raise ConfigError(
            f'behavior "{stored}" is retired, and no pins give its flags at version '
            f"{later.version}. Use a release of {stored.history} that still has it."
        )
    return later


class _Traced:
    def __init__(self, value: tuple[Kept, ...]) -> None:
        self.value = value


class _Running:
    """What the innermost bound call keeps. torch.compile follows it as it does a `Setting`."""

    def __init__(self) -> None:
        self._variable: ContextVar[tuple[Kept, ...]] = ContextVar("rfpad.torch.bind")
        self._holder: Any = type("Holder", (), {"value": property(self._variable.get)})()

    def choice(self) -> tuple[Kept, ...]:
        value = self._holder.value
        return value if isinstance(value, tuple) else ()

    def run(
        self, choice: tuple[Kept, ...], function: Callable[[], Any], *, is_traced: bool = False
    ) -> Any:
        if is_traced:
            before, self._holder = self._holder, _Traced(choice)
            try:
                return function()
            finally:
                self._holder = before
        token = self._variable.set(choice)
        try:
            return function()
        finally:
            self._variable.reset(token)


class _BoundCall:
    """All that a backward pass needs of the bound call around its forward pass, if there is one."""

    def choice(self) -> dict[Kept, Choice[Any]]:
        return {kept: kept.setting.choice() for kept in _RUNNING.choice()}

    def run(self, choice: dict[Kept, Choice[Any]], function: Callable[[], Any]) -> Any:
        for kept, in_force in choice.items():
            function = functools.partial(kept.setting.run, in_force, function)
        return _RUNNING.run(tuple(choice), function)


_RUNNING, _BOUND_CALL = _Running(), _BoundCall()


def run_under(behaviors: tuple[Kept, ...], function: Callable[[], Any]) -> Any:
    """Call a function under a module's behaviors.

    A call from the same model enters nothing, so a scope that the model's code has opened holds.
    """
    running = _RUNNING.choice()
    entered = [kept for kept in behaviors if not any(kept is other for other in running)]
    if not entered:
        return function()
    is_traced = torch.compiler.is_dynamo_compiling()
    for kept in entered:
        function = functools.partial(kept.setting.run, kept.choice, function, is_traced=is_traced)
    keys = [kept.key for kept in behaviors]
    outer = [kept for kept in running if kept.key not in keys]
    return _RUNNING.run((*outer, *behaviors), function, is_traced=is_traced)
