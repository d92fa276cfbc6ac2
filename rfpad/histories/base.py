"""What every history provides."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import behavior_versions
from behavior_versions import Version
from behavior_versions.moves import named_history
from rfpad.core.layer import Layer
from rfpad.core.plan import Plan, Variant
from rfpad.core.source import Source

HISTORIES: dict[str, type["Behavior"]] = {}


class Behavior(behavior_versions.Behavior):
    """A version and the value of each flag.

    A subclass is a history: one toolkit's versions and flags, with a `plan` that says what each
    behavior computes for a conv or a pool.

    Example:
        >>> import rfpad
        >>> with rfpad.behavior(2, rf_use_mask=True) as behavior:
        ...     str(behavior), behavior.pool_ignore_pad
        ('rfpad:2,rf_use_mask=true', False)
    """

    unmodelled: ClassVar[tuple[Version, ...]] = ()
    """Versions that may change numbers in ways that the history does not cover."""
    has_complete_flags: ClassVar[bool] = True
    """False where the flags were found by measuring the layers that rfpad models. Then any
    release may have changed a layer that rfpad cannot read, even if no flag differs."""
    has_pins: ClassVar[bool] = True
    """False for a toolkit without switches. Its reports advise a release or an edit instead."""
    steady_ops: ClassVar[frozenset[str] | None] = None
    """For a toolkit whose releases may change any op, those beside conv and pool that are taken
    not to. A graph with another op is never called unchanged."""
    scope: ClassVar[str] = ""
    """A note on what the history covers, which each report shows."""

    def __init_subclass__(cls, **registry: Any) -> None:
        super().__init_subclass__(**registry)
        if registry.get("history") is None:
            return
        known = HISTORIES.get(cls.history.lower(), cls)
        if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
            raise TypeError(f"{known.__module__} already defines the history {cls.history!r}")
        HISTORIES[cls.history.lower()] = cls

    @classmethod
    def known_version(cls, version: object) -> Version:
        """A patch release, such as 1.9.1, has the behavior of its minor release."""
        if isinstance(version, str) and version.count(".") == 2:
            minor, _, patch = version.strip().rpartition(".")
            version = minor if patch.isdigit() and minor in cls.versions else version
        return super().known_version(version)

    @classmethod
    def config_lines(cls, pins: Mapping[str, Any]) -> list[str] | None:
        """Spell pins as this toolkit's configs do, if that is not as in TOML, YAML and JSON."""
        return None

    @classmethod
    def _from_field(cls, value: object) -> behavior_versions.Behavior:
        """A pydantic field of the type `rfpad.Behavior` takes a behavior of any history."""
        if cls is not Behavior or isinstance(value, cls):
            return super()._from_field(value)
        from rfpad.histories import history_named

        name = named_history(value) if isinstance(value, str) else ""
        return history_named(name or "rfpad")._from_field(value)

    def plan(self, layer: Layer) -> Plan:
        """Say what this behavior computes for a layer, or raise `NotModelledError`."""
        raise NotImplementedError

    def imported(self, layer: Layer, origin: str) -> Layer:
        """The layer that the toolkit makes of one that it reads from a format, such as `"onnx"`."""
        return layer

    def variants(
        self, layer: Layer, sizes: tuple[int | None, ...], origin: str
    ) -> Iterable[Variant]:
        """Each way in which the toolkit may run a layer. It is unchanged only if all are."""
        return [Variant(layer, sizes)]

    def refusal(self, layer: Layer) -> str | None:
        """Complete "It raises because ...", if the toolkit raises for this variant of a layer."""
        return None

    def doubt_on_way_to(
        self, other: Self, layer: Layer, sizes: tuple[int | None, ...]
    ) -> str | None:
        """Say why a layer may change between two releases in a way that no plan shows."""
        return None

    def doubts_about_file(self, source: Source) -> list[str]:
        """Say why this release may not run a file at all, and what to do, in whole sentences."""
        return []

    def edit_to_keep(self, other: Self, layer: Layer, sizes: tuple[int | None, ...]) -> str | None:
        """Describe an edit after which `other` computes what this behavior does for the layer."""
        return None

    def unmodelled_on_way_to(self, other: Self) -> list[Version]:
        """The unmodelled versions that a move to `other` crosses, in either direction."""
        if other.versions != self.versions or other.unmodelled != self.unmodelled:
            return []
        low, high = sorted(self.versions.index(each.version) for each in (self, other))
        return [each for each in self.versions[low + 1 : high + 1] if each in self.unmodelled]


def has_plan(registry: type[behavior_versions.Behavior]) -> bool:
    """Whether a registry says what its behaviors compute for a conv or a pool."""
    return issubclass(registry, Behavior) and registry.plan is not Behavior.plan
