"""What a migration needs to know of a file."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from behavior_versions.config import VERSION_KEY, Document, Entry
from behavior_versions.config.splice import same_otherwise, splice, without_flag
from behavior_versions.errors import ConfigError
from behavior_versions.flags import Version
from behavior_versions.registry import Behavior


class Pin(NamedTuple):
    """A flag's old value, and why it has to stay.

    Example:
        >>> Pin(False, layers=("pool1",), proved=True).value
        False
    """

    value: Any
    layers: tuple[str, ...] = ()
    """The parts of the model that need it, if they are known."""
    proved: bool = False
    """An output is known to change without it. Otherwise it only might."""


class Obstacle(NamedTuple):
    """A change that can be neither pinned nor ruled out, so a migration stops before it.

    Example:
        >>> Obstacle(20, None, "Attention has a new default. Pass scale=1 to keep it.").version
        20
    """

    version: Version
    flag: str | None
    advice: str
    """What changes, and the step that keeps the old result, in whole sentences."""


@dataclasses.dataclass(frozen=True)
class ConfigFile:
    """A config that has been read. Subclasses may override any of its methods.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> setting = Setting(Demo, "DEMO_BEHAVIOR")
        >>> from behavior_versions.config import parse
        >>> def read(content):
        ...     config = setting.read(parse("a.toml", content))
        ...     return ConfigFile(config.document, config.behavior, config.pins, read)
        >>> read("behavior_version = 1").needed_pins(Demo.at(1), Demo.at(2))
        {'eps': Pin(value=1e-05, layers=(), proved=False)}
    """

    document: Document
    behavior: Behavior
    pins: Mapping[str, Any]
    """Every flag that the file sets, including those at their default."""
    reread: Callable[[str], "ConfigFile"]
    """Reads another content as if this file held it."""
    keys: tuple[str, ...] = ()
    """The path to the toolkit's table. It is empty for the top level."""
    pinned: bool = True
    """Whether the file names its version."""
    doubts: tuple[str, ...] = ()
    """The reasons, if any, why no edit of the version can be trusted."""
    notes: tuple[str, ...] = ()
    key: str = VERSION_KEY
    """The key that holds the version."""

    def obstacles(self, new: Behavior) -> list[Obstacle]:
        """List the changes on the way to `new` that no key of this file can hold back."""
        old = self.behavior
        steps = (step for name in old.differing(new) for step in old.steps_between(name, new))
        return [Obstacle(step.since, step.name, step.keep) for step in steps if step.keep]

    def needed_pins(self, old: Behavior, new: Behavior) -> dict[str, Pin]:
        """Return the pins without which `new` might give other outputs than `old`."""
        return {name: Pin(old.flag_values[name]) for name in old.differing(new)}

    def keeps_outputs(self, old: Behavior, new: Behavior) -> bool:
        """Whether `new` is known to give the outputs of `old`."""
        return not self.needed_pins(old, new)

    def rewritten(self, new: Behavior, entries: Sequence[Entry]) -> str:
        """Return the file's content with the new version and these keys, and no other change.

        Raises:
            ConfigError: That cannot be done.
        """
        content = splice(
            self.document,
            self.keys,
            self.key,
            self.behavior,
            new,
            entries,
            names_history=self.must_name_history(),
        )
        return self._checked(content, [entry.key for entry in entries])

    def must_name_history(self) -> bool:
        """Whether a bare version in this file could be taken for another toolkit's."""
        return not self.keys and self.key == VERSION_KEY

    def without_pin(self, name: str) -> str:
        """Return the file's content without one of its pins, and with no other change.

        Raises:
            ConfigError: That cannot be done.
        """
        spellings = [name, *self.behavior.flags[name].aliases]
        return self._checked(without_flag(self.document, self.keys, self.key, spellings), spellings)

    def _checked(self, content: str, edited: Sequence[str]) -> str:
        after = self.reread(content).document
        if not same_otherwise(self.document, after, self.keys, [self.key, *edited]):
            raise ConfigError("another value would change too")
        return content
