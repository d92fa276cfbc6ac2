"""What every history provides."""

from typing import Any, ClassVar, Self

import behavior_versions
from behavior_versions.flags import Version
from rfpad.core.layer import Layer
from rfpad.core.plan import Plan

HISTORIES: dict[str, type["Behavior"]] = {}


class Behavior(behavior_versions.Behavior):
    """A version and its flags. A subclass is a history: its registry, and its planner."""

    unmodelled: ClassVar[tuple[Version, ...]] = ()
    """Versions that may change numbers in ways that the history does not cover."""

    def __init_subclass__(cls, **registry: Any) -> None:
        super().__init_subclass__(**registry)
        if "history" not in registry:
            return
        known = HISTORIES.get(cls.history, cls)
        if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
            raise TypeError(f"{known.__module__} already defines the history {cls.history!r}")
        HISTORIES[cls.history] = cls

    @classmethod
    def known_version(cls, version: object) -> Version:
        """A patch release, such as 1.9.1, has the behavior of its minor release."""
        if isinstance(version, str) and version.count(".") == 2:
            minor, _, patch = version.strip().rpartition(".")
            version = minor if patch.isdigit() and minor in cls.versions else version
        return super().known_version(version)

    def plan(self, layer: Layer) -> Plan:
        """Say what this behavior computes for a layer, or raise `NotModelledError`."""
        raise NotImplementedError

    def imported(self, layer: Layer, origin: str) -> Layer:
        """The layer that the toolkit makes of one that it reads from a format, such as `"onnx"`."""
        return layer

    def unmodelled_on_way_to(self, other: Self) -> list[Version]:
        """The unmodelled versions that a move to `other` crosses, in either direction."""
        if other.versions != self.versions or other.unmodelled != self.unmodelled:
            return []
        low, high = sorted(self.versions.index(each.version) for each in (self, other))
        return [each for each in self.versions[low + 1 : high + 1] if each in self.unmodelled]
