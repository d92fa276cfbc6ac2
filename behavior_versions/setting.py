"""A toolkit's setting: its current behavior, its place in configs, and the tools that use both."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from behavior_versions.flags import VERSION_KEY, Version
from behavior_versions.lifecycle import VersionCheck, allowing_retired
from behavior_versions.registry import Behavior
from behavior_versions.scope import Choice
from behavior_versions.selector import Selector
from behavior_versions.unset import UnsetWarner

if TYPE_CHECKING:
    from behavior_versions.bisection import Bisection, Progress
    from behavior_versions.config import Config, Document
    from behavior_versions.migration import Migration

B = TypeVar("B", bound=Behavior)

_settings: "weakref.WeakKeyDictionary[Setting[Any], None]" = weakref.WeakKeyDictionary()
_on_new_setting: list[Callable[["Setting[Any]"], object]] = []


class Setting(Selector[B]):
    """A toolkit's current behavior.

    A scope wins over the process's behavior, and that wins over the environment variable. Where
    none is set, the registry's oldest version holds.

    Args:
        registry: The toolkit's `Behavior` subclass.
        variable: The environment variable that holds a behavior as text.
        parse: Reads a behavior from text, for toolkits with more than one history.
        warn_unset: Give an `UnsetWarning` when a flag is read while no version is pinned.
        key: The key that holds the version in configs.
        table: The name of the toolkit's table in configs, with dots for a nested one, as in
            `"model.options"`. By default it is the history's name.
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
        key: str = VERSION_KEY,
        table: str | None = None,
        extra_keys: Collection[str] = (),
    ) -> None:
        check = VersionCheck(variable, sys._getframe(1))
        warner = UnsetWarner(key, variable) if warn_unset else None
        self.warn_unset = warn_unset
        self.key = key
        self.table = table or registry.history
        self.extra_keys = tuple(extra_keys)
        super().__init__(registry, variable, parse, check, warner)
        _settings[self] = None
        for notify in tuple(_on_new_setting):
            notify(self)

    def configure(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any],
        *,
        table: str | None = None,
        extra_keys: Collection[str] = (),
    ) -> B:
        """Replace the behavior of the whole process from a config, and return it.

        Processes that are started afterwards, such as a data loader's workers, get it too.

        If the config has this toolkit's version, another table with its own version is taken to
        belong to another toolkit.

        Args:
            config: The path of a TOML, YAML or JSON file, or a mapping.
            table: The name of the toolkit's table, if it is not the setting's.
            extra_keys: Other keys that may stand in that table.

        Raises:
            ConfigError: The config is invalid, or its version is retired. The message names the
                file and the fix.
        """
        from behavior_versions.config import load

        found = self._read(load(config), table, extra_keys, lambda: self.fallback().behavior)
        base = Choice(found.behavior, True) if found.pinned else self.fallback()
        # With the version from the environment, a migration of the file would not help.
        is_in_file = not isinstance(config, Mapping) and (found.pinned or not base.pinned)
        # Nor would it find a table that only this call names.
        path = found.document.name if is_in_file and table in (None, self.table) else None
        return self._set(self._with_flags(base, found.pins), path)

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
            key=self.key,
        )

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

        A mixture holds in all threads and child processes, and wins over `set`, `configure` and
        scopes that name the old version. The verdict is `unknown` if two runs at the old behavior
        differ, or if no mixture reached the model. Finding two flags among 40 takes at most 25
        runs.

        Args:
            run: Builds the model and runs it, with seeded random numbers. It returns numbers,
                arrays or text, or lists, tuples and dicts of them.
            new: The behavior to move to. By default it is the newest version, with the pins of
                the behavior that `run` sets, or else of the current one.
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

        with allowing_retired():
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
            behavior, pinned, pins, document, keys, _, key = found.config
            notes = tuple(found.notes)
            return ConfigFile(document, behavior, pins, read, keys, pinned, doubts, notes, key)

        migration = migrate(read(read_text(path)), new, accept)
        return migration.write() if write else migration

    def doubts_about(self, config: "Config[Any]") -> list[str]:
        """List the reasons why a config may run at another version than it seems to have.

        That is the case if it names no version while the environment variable does.
        """
        if config.pinned or (running := self.fallback().behavior) == self._default.behavior:
            return []
        return [
            f"The file has no {self.key}, and {self.variable} runs it at {running} here. "
            "Write in the version that the model was trained with."
        ]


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
