"""Which behavior is in force: a scope's, the process's, the environment's, or the oldest."""

import contextlib
import functools
import inspect
import operator
import os
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, ParamSpec, TypeVar

from behavior_versions.errors import ConfigError, UnsetWarning
from behavior_versions.flags import Version
from behavior_versions.reads import OWN_WATCHER, Reads, always_intercept, watch_reads
from behavior_versions.registry import Behavior

if TYPE_CHECKING:
    from behavior_versions.bisection import Bisection, Progress
    from behavior_versions.config import Config, Document
    from behavior_versions.migration import Migration

B = TypeVar("B", bound=Behavior)
P = ParamSpec("P")
R = TypeVar("R")

_settings: "weakref.WeakKeyDictionary[Setting[Any], None]" = weakref.WeakKeyDictionary()
_on_new_setting: list[Callable[["Setting[Any]"], object]] = []


class Choice(NamedTuple, Generic[B]):
    """A behavior, and whether someone named its version."""

    behavior: B
    pinned: bool


class _Frame(NamedTuple):
    choice: Choice[Any]
    outer: "_Frame | None"


class _Override(NamedTuple):
    choice: Choice[Any]
    replacing: Behavior | None


class Setting(Generic[B]):
    """A toolkit's current behavior.

    A scope wins over the process's behavior, and that wins over the environment variable. Where
    none is set, the registry's oldest version holds.

    Args:
        registry: The toolkit's `Behavior` subclass.
        variable: The environment variable that holds a behavior as text.
        parse: Reads a behavior from text, for toolkits with more than one history.
        warn_unset: Give an `UnsetWarning` when a flag is read while no version is pinned.
        table: The name of the toolkit's table in configs. By default it is the history's name.
        extra_keys: Other keys that the toolkit reads from that table.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> setting = Setting(Demo, "DEMO_BEHAVIOR")
        >>> setting.current().eps
        1e-05
        >>> with setting.scope(2):
        ...     setting.current().eps
        1e-06
    """

    def __init__(
        self,
        registry: type[B],
        variable: str,
        parse: Callable[[str], B] | None = None,
        *,
        warn_unset: bool = False,
        table: str | None = None,
        extra_keys: Collection[str] = (),
    ) -> None:
        self.registry = registry
        self.variable = variable
        self.warn_unset = warn_unset
        self.table = table or registry.history
        self.extra_keys = tuple(extra_keys)
        self._stored_variable = os.fsencode(variable) if os.supports_bytes_environ else variable
        self._has_one_history = parse is None
        self._parse = parse or registry.parse
        self._warned: set[tuple[str, str, int]] = set()
        if warn_unset:
            always_intercept(registry)
        self._default = self._with_flags(Choice(registry.at(registry.versions[0]), False), {})
        self._process: Choice[B] | None = None
        self._override: _Override | None = None
        self._frames: ContextVar[_Frame | None] = ContextVar(variable, default=None)
        # torch.compile refuses ContextVar.get(), but reads, and guards on, a property of it.
        self._innermost: Any = type("Innermost", (), {"frame": property(self._frames.get)})()
        # Compiled code cannot validate a value, so the variable is parsed ahead of time.
        self._parsed_variable = ("", self._default)
        if self._has_one_history:
            with contextlib.suppress(ConfigError):
                self._parsed_variable = (os.environ.get(variable, ""), self.fallback())
        _settings[self] = None
        for notify in tuple(_on_new_setting):
            notify(self)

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
        """Return the behavior in force, and whether its version was named anywhere."""
        frame = self._innermost.frame
        # A property passes its owner, which ContextVar.get takes as the default.
        if isinstance(frame, _Frame):
            return frame.choice
        if self._override is not None:
            return self._override.choice
        return self.fallback() if self._process is None else self._process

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

        Args:
            behavior: A version, a behavior, or its text.
            **flags: Values that win over the version's defaults.

        Raises:
            ConfigError: The version or a flag is unknown, or a value is invalid.
        """
        return self._set(self._with_flags(Choice(self.resolve(behavior), True), flags))

    def set_flags(self, /, **flags: object) -> B:
        """Replace the process's behavior with the fallback version and these flags."""
        return self._set(self._with_flags(self.fallback(), flags))

    def _set(self, choice: Choice[B]) -> B:
        self._process = choice
        return choice.behavior if self._override is None else self._override.choice.behavior

    def reset(self) -> None:
        """Forget the process's behavior."""
        self._process = None
        self._warned.clear()

    def scope(self, behavior: object = None, /, **flags: object) -> "Scope[B]":
        """Use another behavior in a `with` block or a decorated function, in one thread or task.

        Args:
            behavior: A version, a behavior, or its text. Without it, only the flags change.
            **flags: Values that win over the version's defaults.

        Raises:
            ConfigError: The version or a flag is unknown, or a value is invalid.
        """
        return Scope(self, behavior, flags)

    def configure(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any],
        *,
        table: str | None = None,
        extra_keys: Collection[str] = (),
    ) -> B:
        """Replace the behavior of the whole process from a config, and return it.

        Args:
            config: The path of a TOML, YAML or JSON file, or a mapping.
            table: The name of the toolkit's table, if it is not the setting's.
            extra_keys: Other keys that may stand in that table.

        Raises:
            ConfigError: The config is invalid. The message names the file, the line and the fix.
        """
        from behavior_versions.config import load

        found = self._read(load(config), table, extra_keys, lambda: self.fallback().behavior)
        return self.set(found.behavior) if found.pinned else self.set_flags(**found.pins)

    def read(
        self, document: "Document", *, table: str | None = None, extra_keys: Collection[str] = ()
    ) -> "Config[B]":
        """Read the version and the flags of a config, without changing the current behavior.

        Args:
            document: The config, from `behavior_versions.config.load`.
            table: The name of the toolkit's table, if it is not the setting's.
            extra_keys: Other keys that may stand in that table.

        Returns:
            What the config says. One without a version gets the oldest.

        Raises:
            ConfigError: The config is invalid.
        """
        return self._read(document, table, extra_keys, lambda: self._default.behavior)

    def _read(
        self,
        document: "Document",
        table: str | None,
        extra_keys: Collection[str],
        default: Callable[[], B],
    ) -> "Config[B]":
        from behavior_versions.config.settings import read_config

        return read_config(
            document,
            table=table or self.table,
            resolve=self.resolve,
            default=default,
            flags=self.registry.spellings(),
            extra_keys=(*self.extra_keys, *extra_keys),
        )

    @contextlib.contextmanager
    def record(self) -> Iterator[Reads]:
        """Record which of the toolkit's flags are read during a `with` block, in any thread.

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
        variable, for child processes. Afterwards the process's behavior is what it was before.

        Args:
            behavior: The behavior to force.
            replacing: Scopes that name this behavior's version get the forced one too. Other
                scopes keep their version.

        Yields:
            The forced behavior.
        """
        forced = self.resolve(behavior)
        replaced = None if replacing is None else self.resolve(replacing)
        before = self._override, self._process, self._frames.get(), os.environ.get(self.variable)
        self._override = _Override(Choice(forced, True), replaced)
        self._frames.set(None)
        os.environ[self.variable] = str(forced)
        try:
            yield forced
        finally:
            self._override, self._process, frame, text = before
            self._frames.set(frame)
            if text is None:
                os.environ.pop(self.variable, None)
            else:
                os.environ[self.variable] = text

    def bisect(
        self,
        run: Callable[[], object],
        new: object = None,
        *,
        old: object = None,
        progress: "Callable[[Progress], object] | None" = None,
    ) -> "Bisection":
        """Find the flags that change what a function returns, and the pins that keep it.

        The function is called under mixtures of the old and the new behavior, and its results are
        compared exactly. An exception under a mixture is a finding. Ctrl-C ends the search, and
        the result then has `interrupted` set and holds what was found so far.

        Args:
            run: Builds the model and runs it, with seeded random numbers. It returns numbers,
                arrays or text, or lists, tuples and dicts of them.
            new: The behavior to move to. By default it is the newest version, with the old pins.
            old: The behavior whose results are to be kept. By default it is the one that `run`
                sets, or else the current one.
            progress: It is called before each run.

        Returns:
            The `verdict`, the `flags` that move the results, and a minimal set of `pins`.

        Raises:
            ConfigError: `old` or `new` names no behavior of this toolkit.
            TypeError: `run` returns something that cannot be compared.
            Exception: Whatever `run` raises the first time, at the old behavior.

        Example:
            >>> class Demo(Behavior, history="demo", versions=[1, 2]):
            ...     gain: float = flag(since=2, old=1.0, new=1.5, why="It is louder.")
            ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
            >>> setting = Setting(Demo, "DEMO_BEHAVIOR")
            >>> result = setting.bisect(lambda: 3 * setting.current().gain, new=2)
            >>> result.flags, result.pins
            (['gain'], {'gain': 1.0})
        """
        from behavior_versions.bisection.function import bisect_function

        return bisect_function(self, run, old, new, progress)

    def migrate(
        self,
        path: str | os.PathLike[str],
        new: object = None,
        write: bool = False,
        *,
        accept: Version | Iterable[Version] = (),
    ) -> "Migration":
        """Raise a config's version, and pin every flag on the way so that no output changes.

        Args:
            path: A TOML, YAML or JSON config.
            new: The version to move to. By default it is the newest that pins can reach.
            write: Replace the file. Otherwise it is only read.
            accept: Versions with a change that has no config key, once you have dealt with it.

        Returns:
            The `new` behavior, the added `pins`, and a `diff`.

        Raises:
            ConfigError: The file cannot be migrated safely, or cannot be written.

        Example:
            >>> class Demo(Behavior, history="demo", versions=[1, 2]):
            ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
            >>> import pathlib, tempfile
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     _ = (path := pathlib.Path(folder, "a.toml")).write_text("behavior_version = 1")
            ...     Setting(Demo, "DEMO_BEHAVIOR").migrate(path).new
            <Behavior demo:2,eps=1e-05>
        """
        from behavior_versions.config import find_indirection, parse, read_text
        from behavior_versions.migration import ConfigFile, migrate

        def read(content: str) -> ConfigFile:
            found = find_indirection(self.read(parse(os.fspath(path), content)))
            doubts = (*found.doubts, *self.doubts_about(found.config))
            behavior, pinned, pins, document, keys, _ = found.config
            return ConfigFile(document, behavior, pins, read, keys, pinned, doubts, (*found.notes,))

        migration = migrate(read(read_text(path)), new, accept)
        return migration.write() if write else migration

    def doubts_about(self, config: "Config[Any]") -> list[str]:
        """List the reasons why a config may run at another version than it seems to have.

        That is the case if it names no version while the environment variable does.
        """
        if config.pinned or (running := self.fallback().behavior) == self._default.behavior:
            return []
        return [
            f"The file has no behavior_version, and {self.variable} runs it at {running} here. "
            "Write in the version that the model was trained with."
        ]

    def _with_flags(self, base: Choice[B], flags: Mapping[str, object]) -> Choice[B]:
        behavior = base.behavior.with_flags(**flags)
        if self.warn_unset and not base.pinned:
            given = {*behavior.pins, *(behavior.flag_named(each).name for each in flags)}
            if earlier := vars(base.behavior).get(OWN_WATCHER):
                given |= earlier.args[0]
            vars(behavior)[OWN_WATCHER] = functools.partial(self._warn, given)
        return Choice(behavior, base.pinned)

    def _warn(
        self, given: Collection[str], behavior: Behavior, name: str, frame: FrameType
    ) -> None:
        file, line = frame.f_code.co_filename, frame.f_lineno
        if name == "version" or (name, file, line) in self._warned:
            return
        each = behavior.flags[name]
        if name in given or each.part_of in given:
            return
        message = (
            f"{behavior.history}: the flag {name} is read, but no behavior version is set. It has "
            f"its value from version {behavior.version}, and changes in version {each.since}. Set "
            f"behavior_version in your config, or the variable {self.variable}: "
            f"{behavior.version} keeps a trained model's numbers, and {behavior.versions[-1]} is "
            "for a new model."
        )
        warnings.warn_explicit(message, UnsetWarning, file, line, frame.f_globals.get("__name__"))
        self._warned.add((name, file, line))


def settings() -> list[Setting[Any]]:
    """List the settings that exist in this process, oldest first.

    Returns:
        Every `Setting` that is still in use.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1]): ...
        >>> setting = Setting(Demo, "DEMO_BEHAVIOR")
        >>> settings()[-1] is setting
        True
    """
    return list(_settings)


@contextlib.contextmanager
def watch_settings(watcher: Callable[[Setting[Any]], object]) -> Iterator[None]:
    """Call a function with each existing setting, and each that is created in a `with` block.

    Args:
        watcher: It gets a new setting before the program that creates it does.

    Returns:
        A context manager. The watching ends with its block.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1]): ...
        >>> found = []
        >>> with watch_settings(found.append):
        ...     setting = Setting(Demo, "DEMO_BEHAVIOR")
        >>> found[-1] is setting
        True
    """
    for each in settings():
        watcher(each)
    _on_new_setting.append(watcher)
    try:
        yield
    finally:
        _on_new_setting.remove(watcher)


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

    def __init__(self, setting: Setting[B], behavior: object, flags: Mapping[str, object]) -> None:
        self._setting = setting
        self._flags = flags
        self._base = None if behavior is None else setting.resolve(behavior)
        self._choose()  # a wrong flag fails where it is written

    def _choose(self) -> Choice[B]:
        setting, base = self._setting, self._base
        if base is None:
            return setting._with_flags(setting.choice(), self._flags)
        if setting._override is not None:
            forced, replaced = setting._override
            if type(replaced) is type(base) and replaced.version == base.version:
                pins = base.pins | base.known_flags(self._flags.items())
                # A pin that the replaced behavior has too is the forced behavior's to decide.
                own = {n: v for n, v in pins.items() if (n, v) not in replaced.pins.items()}
                return setting._with_flags(forced, own)
        return setting._with_flags(Choice(base, True), self._flags)

    def __enter__(self) -> B:
        choice, frames = self._choose(), self._setting._frames
        frames.set(_Frame(choice, frames.get()))
        return choice.behavior

    def __exit__(self, *exception: object) -> None:
        frames = self._setting._frames
        if (frame := frames.get()) is not None:
            frames.set(frame.outer)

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
