"""What happens to a user who chooses a deprecated or a retired version."""

import contextlib
import os
import shlex
import sys
import sysconfig
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from behavior_versions.environment import variables_set
from behavior_versions.errors import ConfigError, DeprecatedVersionWarning, printable
from behavior_versions.flags import Version
from behavior_versions.registry import Behavior

ALLOW_RETIRED = "BEHAVIOR_VERSIONS_ALLOW_RETIRED"


def allowing_retired() -> contextlib.AbstractContextManager[None]:
    """Let a tool run a program at a retired or deprecated version, to measure a move away from it.

    Returns:
        A context manager. It holds in every thread, and in the processes that are started in it.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2], retired=[1]): ...
        >>> with allowing_retired():
        ...     Setting(Demo, "DEMO_BEHAVIOR").current()
        <Behavior demo:1>
    """
    return variables_set({ALLOW_RETIRED: "1"})


def is_old(behavior: Behavior) -> bool:
    """Whether a behavior's version is deprecated or retired."""
    listed = behavior.retired + behavior.deprecated
    return len(listed) > 0 and behavior.version in listed


def status_in_words(behavior: Behavior) -> str | None:
    """Say that a behavior's version is deprecated or retired, if it is."""
    name = f"{behavior.history}:{behavior.version}"
    if behavior.version in behavior.retired:
        return f"{name} is retired, and no longer runs"
    if behavior.version in behavior.deprecated:
        return f"{name} is deprecated, and a later release will retire it"
    return None


class VersionCheck:
    """Refuses a setting's retired versions, and warns once of each deprecated one.

    Args:
        variable: The setting's environment variable.
        frame: The code that makes the setting. `rfpad migrate` has to import its module.
    """

    def __init__(self, variable: str, frame: FrameType) -> None:
        # Past the constructor of a subclass, and past the call of `Setting[Mel]`.
        while frame.f_back and frame.f_code.co_name in ("__init__", "__call__"):
            frame = frame.f_back
        self._variable = variable
        self._module = str(frame.f_globals.get("__name__"))
        self._file = frame.f_globals.get("__file__")
        self.warned: set[tuple[str, Version]] = set()

    def __call__(
        self, behavior: Behavior, pinned: bool, place: str = "", config: str | None = None
    ) -> None:
        """Check a choice. `place` is where it was made, and `config` the path of its file."""
        if not is_old(behavior) or os.environ.get(ALLOW_RETIRED):
            return
        if (name := (behavior.history, behavior.version)) in self.warned:
            return
        lead = f"{printable(place)}: " if place else ""
        if not pinned:
            lead += "no behavior version is set, which means the oldest. "
        message = f"{lead}{status_in_words(behavior)}. {self._advice(behavior, pinned, config)}"
        if behavior.version in behavior.retired:
            raise ConfigError(message)
        _warn(message)
        self.warned.add(name)

    def of_fallback(self, parse: Callable[[str], Behavior]) -> Callable[[str, Version], None]:
        """Make the check of the variable's or the oldest version, which runs on every read."""

        def check(history: str, version: Version) -> None:
            if (history, version) not in self.warned:
                text = os.environ.get(self._variable, "").strip()
                self(parse(text or f"{history}:{version}"), bool(text), text and self._variable)

        # torch.compile cannot trace a warning. With this mark it calls the function instead.
        check._dynamo_marked_constant = True  # type: ignore[attr-defined]
        return check

    def _advice(self, behavior: Behavior, pinned: bool, config: str | None) -> str:
        path = "CONFIG" if config is None else os.path.join("." * config.startswith("-"), config)
        words = ["rfpad", "migrate", path, "--to", f"{behavior.history}:latest", "--write"]
        command = printable(shlex.join([*words, *self._import_option()]))
        if config is not None:
            return f"To move on with the same results, run `{command}`."
        newest = behavior.at(behavior.versions[-1])
        changed = [behavior.flag_between(name, newest) for name in behavior.differing(newest)]
        values = behavior.flag_values
        same = newest.with_flags(
            **{each.name: values[each.name] for each in changed if not each.keep}
        )
        steps = "".join(f" For {each.name}: {each.keep}" for each in changed if each.keep)
        how = f"choose {shlex.quote(str(same))} instead"
        if not pinned:
            how = f"set {self._variable}={shlex.quote(str(same))}; for a new model, choose {newest}"
        return f"For the same results, {how}.{steps} If you have a config, run `{command}`."

    def _import_option(self) -> list[str]:
        if self._module == "__main__" or self._file is None:
            return []
        file = Path(self._file).absolute()
        folder = file.parents[self._module.count(".") + (file.stem == "__init__")]
        is_found = str(folder) in (os.getcwd(), sysconfig.get_path("purelib"))
        return ["--import", self._module if is_found else str(folder / self._module)]


def _warn(message: str) -> None:
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).startswith("behavior_versions."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, DeprecatedVersionWarning, stacklevel=level)
