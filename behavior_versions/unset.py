"""Warning a user who reads a flag without having chosen a version."""

import functools
import warnings
from collections.abc import Collection, Iterable
from types import FrameType

from behavior_versions.errors import UnsetWarning
from behavior_versions.reads import OWN_WATCHER
from behavior_versions.registry import Behavior


class UnsetWarner:
    """Gives an `UnsetWarning` once for each flag and each line that reads it."""

    def __init__(self, key: str, variable: str) -> None:
        self._key, self._variable = key, variable
        self.warned: set[tuple[str, str, int]] = set()

    def watch(self, behavior: Behavior, base: Behavior, spellings: Iterable[str]) -> None:
        """Warn of the reads of a behavior, except for the flags given to it or to its base."""
        given = {*behavior.pins, *(behavior.flag_named(each).name for each in spellings)}
        if earlier := vars(base).get(OWN_WATCHER):
            given |= earlier.args[0]
        vars(behavior)[OWN_WATCHER] = functools.partial(self._warn, given)

    def _warn(
        self, given: Collection[str], behavior: Behavior, name: str, frame: FrameType
    ) -> None:
        file, line = frame.f_code.co_filename, frame.f_lineno
        if name == "version" or (name, file, line) in self.warned:
            return
        declared = behavior.flags[name]
        if name in given or declared.part_of in given:
            return
        versions = " and ".join(str(step.since) for step in declared.steps)
        message = (
            f"{behavior.history}: the flag {name} is read, but no behavior version is set. It has "
            f"its value from version {behavior.version}, and changes in version {versions}. Set "
            f"{self._key} in your config, or the variable {self._variable}: "
            f"{behavior.version} keeps a trained model's numbers, and {behavior.versions[-1]} is "
            "for a new model."
        )
        warnings.warn_explicit(message, UnsetWarning, file, line, frame.f_globals.get("__name__"))
        self.warned.add((name, file, line))
