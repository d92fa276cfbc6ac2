"""Which behavior is in force: a scope's, the process's, the environment's, or the oldest."""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import FrameType
from typing import Any, Generic, NamedTuple, TypeVar

from behavior_versions import workers
from behavior_versions.environment import variables_set
from behavior_versions.errors import ConfigError
from behavior_versions.lifecycle import VersionCheck, allowing_retired, is_old
from behavior_versions.reads import Reads, always_intercept, watch_reads
from behavior_versions.registry import Behavior
from behavior_versions.scope import Choice, Frame, Scope
from behavior_versions.unset import UnsetWarner

B = TypeVar("B", bound=Behavior)
R = TypeVar("R")


class _Override(NamedTuple):
    choice: Choice[Any]
    replacing: Behavior | None


class _Traced:
    def __init__(self, frame: Frame) -> None:
        self.frame = frame


class Selector(Generic[B]):
    """The part of `Setting` that holds the current behavior. It knows nothing of files or tools."""

    def __init__(
        self,
        registry: type[B],
        variable: str,
        parse: Callable[[str], B] | None,
        check: VersionCheck,
        warner: UnsetWarner | None,
    ) -> None:
        self.registry = registry
        self.variable = variable
        self._check, self._warner = check, warner
        self._stored_variable = os.fsencode(variable) if os.supports_bytes_environ else variable
        self._has_one_history = parse is None
        self._parse = parse or registry.parse
        self._check_fallback = check.of_fallback(self._parse)
        if warner is not None:
            always_intercept(registry)
        self._default = self._with_flags(Choice(registry.at(registry.versions[0]), False), {})
        self._process: Choice[B] | None = None
        self._inherited: workers.Inherited | None = None
        """The parent process's choice, for as long as this process has made none."""
        self._override: _Override | None = None
        self._frames: ContextVar[Frame | None] = ContextVar(variable, default=None)
        # torch.compile refuses ContextVar.get(), but reads, and guards on, a property of it.
        self._innermost: Any = type("Innermost", (), {"frame": property(self._frames.get)})()
        # Compiled code cannot validate a value, so the variable is parsed ahead of time.
        self._parsed_variable = ("", self._default)
        if self._has_one_history:
            with contextlib.suppress(ConfigError):
                self._parsed_variable = (os.environ.get(variable, ""), self.fallback())
        workers.join(self)

    def resolve(self, behavior: object) -> B:
        """Return the behavior that a version, a text or a behavior itself stands for.

        Raises:
            ConfigError: It names no behavior of this toolkit.
        """
        if isinstance(behavior, Behavior):
            if self._has_one_history and not isinstance(behavior, self.registry):
                raise ConfigError(f"{behavior} is no behavior of {self.registry.history}.")
            return behavior  # type: ignore[return-value]
        if type(behavior) is int:  # torch.compile may have made it a symbol; this fixes its value
            behavior = operator.index(behavior)
        return self._parse(behavior) if isinstance(behavior, str) else self.registry.at(behavior)

    def choice(self) -> Choice[B]:
        """Return the behavior in force, and whether its version was named anywhere.

        Raises:
            ConfigError: The environment variable is invalid, or the version is retired.
        """
        frame = self._innermost.frame
        # A property passes its owner, which ContextVar.get takes as the default.
        if isinstance(frame, Frame):
            return frame.choice
        if self._override is not None:
            return self._override.choice
        if self._process is not None:
            return self._process
        if self._inherited is not None:
            return self._adopt(self._inherited)
        choice = self.fallback()
        if is_old(choice.behavior):
            self._check_fallback(choice.behavior.history, choice.behavior.version)
        return choice

    def current(self) -> B:
        """Return the behavior in force."""
        return self.choice().behavior

    def fallback(self) -> Choice[B]:
        """Return the behavior for a program that sets no version.

        It is the environment variable's, or else the oldest version.
        """
        # torch.compile notices a variable that is set later only by a look at environ's own dict.
        if self._stored_variable not in getattr(os.environ, "_data", (self._stored_variable,)):
            return self._default
        text = os.environ.get(self.variable, "")
        if not text.strip():
            return self._default
        if text == self._parsed_variable[0]:
            return self._parsed_variable[1]
        try:
            return Choice(self._parse(text), pinned=True)
        except ConfigError as error:
            raise ConfigError(f"{self.variable}: {error}") from None

    def set(self, behavior: object, /, **flags: object) -> B:
        """Replace the behavior of the whole process, and return it.

        Processes that are started afterwards, such as a data loader's workers, get it too.

        The choice travels in the variable `BEHAVIOR_VERSIONS_INHERITED`. A running forkserver would
        not see that, so the first `Setting` also wraps the `start` of `multiprocessing`'s
        processes. Workers that are running already keep their behavior, and one that a pool adds
        later gets the scope of the pool's first worker.

        Args:
            behavior: A version, a behavior, or its text.
            **flags: Values that win over the version's defaults.

        Raises:
            ConfigError: The version is unknown or retired, or a flag or its value is invalid.
        """
        return self._set(self._with_flags(Choice(self.resolve(behavior), True), flags))

    def set_flags(self, /, **flags: object) -> B:
        """Replace the process's behavior with the fallback version and these flags."""
        return self._set(self._with_flags(self.fallback(), flags))

    def _set(self, choice: Choice[B], config: str | None = None) -> B:
        self._check(choice.behavior, choice.pinned, config or "", config)
        self._process, self._inherited = choice, None
        self._hand_down()
        return choice.behavior if self._override is None else self._override.choice.behavior

    def reset(self) -> None:
        """Forget the process's behavior."""
        self._process = self._inherited = None
        self._hand_down()
        self._check.warned.clear()
        if self._warner is not None:
            self._warner.warned.clear()

    def scope(self, behavior: object = None, /, **flags: object) -> Scope[B]:
        """Use another behavior in a `with` block or a decorated function, in one thread or task.

        Args:
            behavior: A version, a behavior, or its text. Without it, only the flags change.
            **flags: Values that win over the version's defaults.

        Raises:
            ConfigError: The version is unknown or retired, or a flag or its value is invalid.
        """
        base = None if behavior is None else self.resolve(behavior)
        choice = self._for_scope(base, flags)  # a wrong flag fails where it is written
        self._check(choice.behavior, choice.pinned)
        return Scope(self._frames, functools.partial(self._for_scope, base, flags))

    def _for_scope(self, base: B | None, flags: Mapping[str, object]) -> Choice[B]:
        if base is None:
            return self._with_flags(self.choice(), flags)
        if self._override is not None:
            forced, replaced = self._override
            if type(replaced) is type(base) and replaced.version == base.version:
                pins = base.pins | base.known_flags(flags.items())
                # A pin that the replaced behavior has too is the forced behavior's to decide.
                own = {n: v for n, v in pins.items() if (n, v) not in replaced.pins.items()}
                return self._with_flags(forced, own)
        return self._with_flags(Choice(base, True), flags)

    def run(self, choice: Choice[B], function: Callable[[], R], *, is_traced: bool = False) -> R:
        """Call a function under an earlier result of `choice`, exactly as it was.

        Args:
            choice: The behavior, and whether its version was named.
            function: It takes no arguments.
            is_traced: Pass this while `torch.compile` traces the call.
        """
        if is_traced:  # it cannot set a ContextVar, but follows an attribute that is put back
            before, self._innermost = self._innermost, _Traced(Frame(choice, None))
            try:
                return function()
            finally:
                self._innermost = before
        token = self._frames.set(Frame(choice, None))
        try:
            return function()
        finally:
            self._frames.reset(token)

    @contextlib.contextmanager
    def record(self) -> Iterator[Reads]:
        """Record which of the toolkit's flags are read during a `with` block, in any thread.

        The result's `version` lists the lines that read the version itself, or compare two
        behaviors. While nothing records and `warn_unset` is off, a flag is a plain attribute.

        Yields:
            A dict that fills as the block runs. It maps each flag's name to the places that read
            it, as `"file:line"`.

        Example:
            >>> class Demo(Behavior, history="demo", versions=[1, 2]):
            ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
            >>> setting = Setting(Demo, "DEMO_BEHAVIOR")
            >>> with setting.record() as reads:
            ...     eps = setting.current().eps
            >>> list(reads)
            ['eps']
        """
        reads = Reads()

        def note(behavior: Behavior, name: str, frame: FrameType) -> None:
            if isinstance(behavior, self.registry | type(self.current())):
                reads.add(name, frame)

        with watch_reads(note):
            yield reads

    @contextlib.contextmanager
    def override(self, behavior: object, *, replacing: object = None) -> Iterator[B]:
        """Run a program at another behavior than the one that it chooses itself.

        In every thread, this wins over `set` and `configure`. It also sets the environment
        variable, for child processes, and allows retired versions. Afterwards the process's
        behavior is what it was before.

        Args:
            behavior: The behavior to force.
            replacing: Scopes that name this behavior's version get the forced one too. Other
                scopes keep their version.

        Yields:
            The forced behavior.
        """
        forced = self.resolve(behavior)
        replaced = None if replacing is None else self.resolve(replacing)
        before = self._override, self._process, self._inherited, self._frames.get()
        self._override = _Override(Choice(forced, True), replaced)
        self._frames.set(None)
        self._hand_down()
        try:
            with variables_set({self.variable: str(forced)}), allowing_retired():
                yield forced
        finally:
            self._override, self._process, self._inherited, frame = before
            self._frames.set(frame)
            self._hand_down()

    def _with_flags(self, base: Choice[B], flags: Mapping[str, object]) -> Choice[B]:
        behavior = base.behavior.with_flags(**flags)
        if self._warner is not None and not base.pinned:
            self._warner.watch(behavior, base.behavior, flags)
        return Choice(behavior, base.pinned)

    def _hand_down(self) -> None:
        """An override reaches other processes through the setting's own variable."""
        choice = self._inherited if self._process is None else self._as_text(self._process)
        workers.hand_down(self.variable, None if self._override else choice)

    def _for_children(self) -> workers.Inherited | None:
        """A worker gets the scope that it is started in, as a forked one does."""
        innermost = self._frames.get() or self._override
        choice = self._process if innermost is None else innermost.choice
        return self._inherited if choice is None else self._as_text(choice)

    def _as_text(self, choice: Choice[B]) -> workers.Inherited:
        return workers.Inherited(str(choice.behavior), choice.pinned, os.environ.get(self.variable))

    def _inherit(self, choice: workers.Inherited | None) -> None:
        if choice is None and self._inherited is None:
            return
        self._inherited, self._process = choice, None
        # Compiled code cannot validate a value. But another history may not be defined yet.
        if choice is not None and self._has_one_history:
            with contextlib.suppress(ConfigError):
                self._adopt(choice)

    def _adopt(self, inherited: workers.Inherited) -> Choice[B]:
        try:
            behavior = self._parse(inherited.behavior)
        except ConfigError as error:
            raise ConfigError(f"the behavior that the parent process has set: {error}") from None
        if behavior.retired and behavior.version in behavior.retired:  # the parent has warned
            self._check(behavior, inherited.pinned, "the parent process")
        self._process = self._with_flags(Choice(behavior, inherited.pinned), {})
        return self._process
