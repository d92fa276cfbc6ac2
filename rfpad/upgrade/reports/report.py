"""What the checker found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from behavior_versions import Behavior
from rfpad.upgrade.prover.move import Move
from rfpad.upgrade.prover.proof import Extent

Verdict = Literal["changes", "unchanged", "unknown"]


@dataclass(frozen=True)
class LayerReport:
    """The verdict on one layer. It has an attribute for each key of the JSON report."""

    name: str
    op: str
    line: int | None
    file: str | None
    verdict: Verdict
    reason: str
    extent: Extent | None = None
    flags: list[str] = field(default_factory=list)
    """Each flag that changes the layer, as flags are turned on in version order."""
    pins: dict[str, Any] = field(default_factory=dict)
    """The flags that keep this layer's outputs."""
    batch_dependent: dict[str, bool | None] = field(
        default_factory=lambda: {"from": None, "to": None}
    )
    observed: Mapping[str, Any] = field(default_factory=dict)
    """What an audit measured."""
    conditions: tuple[str, ...] = ()
    """For a change, the parts of `reason`: when it happens, and then what that rests on."""
    caveats: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    move: Move | None = field(default=None, repr=False)
    advice: str | None = None
    """What keeps this layer's outputs in a toolkit that has no pins."""

    @property
    def witness(self) -> dict[str, Any] | None:
        """For a layer that changes: a call's `op` and `args`, and its outputs `from` and `to`."""
        if self.verdict != "changes" or self.move is None:
            return None
        from rfpad.upgrade.prover.witness import find_witness

        witness = find_witness(self.move)
        return witness.to_json() if witness else None


@dataclass(frozen=True)
class FlagReport:
    """An audit's verdict on one flag. It has an attribute for each key of the JSON report."""

    history: str
    name: str
    since: int | str
    verdict: Verdict
    effect: str
    """What the run showed, in a few words."""
    change: str
    """What the flag changes, in whole sentences."""
    places: tuple[str, ...] = ()
    """The lines that read it, as `file:line`, apart from conv and pool."""
    layers: tuple[str, ...] = ()
    """The conv and pool layers that it changes."""
    keep: str | None = None
    """The step that keeps the old result, if no pin can."""

    @property
    def doubt(self) -> str:
        """The sentences that stand for a flag that was read, among the report's doubts."""
        return (
            f"{self.name}, from version {self.since}, is read at {'; '.join(self.places)}. "
            f"{self.keep or 'Pin it, or measure it with `rfpad bisect`.'}"
        )


@dataclass(frozen=True)
class Report:
    """The verdicts on one file or run. Print it for the text report."""

    path: str
    old: Behavior | None
    new: Behavior | None
    layers: tuple[LayerReport, ...]
    pins: dict[str, Any] = field(default_factory=dict)
    """The flags to set, beside the new version, to keep every output."""
    kept_pins: dict[str, Any] = field(default_factory=dict)
    """The file's own pins, which the new behavior keeps."""
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    """Why the whole cannot be called unchanged, whatever its layers do."""
    origin: str = "config"
    unknown_flags: list[str] = field(default_factory=list)
    """The flags that differ, and that change something other than conv and pool."""
    flags: tuple[FlagReport, ...] = ()
    """For an audit, the verdict on each flag that differs."""

    @property
    def verdict(self) -> Verdict:
        verdicts = {layer.verdict for layer in self.layers}
        if "changes" in verdicts:
            return "changes"
        return "unknown" if self.doubts or "unknown" in verdicts else "unchanged"

    def pins_as_json(self, pins: Mapping[str, Any]) -> dict[str, Any]:
        """Convert the values of some pins to what a config file holds."""
        if self.new is None:
            return dict(pins)
        return {**pins, **self.new.to_json({n: pins[n] for n in pins if n in self.new.flags})}

    def __str__(self) -> str:
        from rfpad.upgrade.reports import render

        return render([self], "text")
