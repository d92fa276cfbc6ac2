"""What the checker found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from behavior_versions import Behavior
from rfpad.proof import Extent
from rfpad.upgrade.prover.move import Move

Verdict = Literal["changes", "unchanged", "unknown"]


@dataclass(frozen=True)
class LayerReport:
    """The verdict on one layer. It has an attribute for each key of the JSON report."""

    name: str
    op: str
    line: int | None
    file: str | None
    """The file that `line` refers to, if that is not the report's own."""
    verdict: Verdict
    reason: str
    """Why the layer has this verdict, in whole sentences."""
    extent: Extent | None = None
    """For a change: `"tail"` if only outputs past the output length change, or else `"values"`."""
    flags: list[str] = field(default_factory=list)
    """Each flag that changes the layer, as flags are turned on in version order."""
    pins: dict[str, Any] = field(default_factory=dict)
    """The flags that keep this layer's outputs. One pin can make another necessary."""
    batch_dependent: dict[str, bool | None] = field(
        default_factory=lambda: {"from": None, "to": None}
    )
    """Before and after the move, whether a sequence's result depends on the rest of its batch."""
    observed: Mapping[str, Any] = field(default_factory=dict)
    """What an audit measured.

    - `calls`: how often the layer was called. A call in `tf.function` counts once for each trace,
      and up to half of a killed process's calls may be missing.
    - `shapes`, `ran_at`: the first four input shapes, and the behavior that it ran at.
    - `called_at`: in one of RETURNN's own models, the line of RETURNN that calls it.
    - `moved`: how far this layer's output moved, for the real cells (`values`) and past the output
      length (`tail`). `max_abs` is the largest change of a cell, and `relative` is the norm of the
      change over that of the old output. `"inf"` means another shape, or a value that is not
      finite.
    - `measured_calls`: how many calls `moved` covers. If it is 0, `moved` is None.
    """
    conditions: tuple[str, ...] = ()
    """For a change, the parts of `reason` that say when it happens."""
    caveats: tuple[str, ...] = ()
    """For a change, the parts of `reason` that say what it assumes."""
    notes: tuple[str, ...] = ()
    """Anything else worth knowing about this layer, in whole sentences."""
    move: Move | None = field(default=None, repr=False)
    advice: str | None = None
    """What keeps this layer's outputs in a toolkit that has no pins."""

    @property
    def witness(self) -> dict[str, Any] | None:
        """For a layer that changes: a call's `op` and `args`, and its outputs `from` and `to`.

        `getattr(rfpad, op)(**args, behavior=...)` replays it. Where a release raises, its output is
        None, and `from_error` or `to_error` says why. The witness of an ONNX node has its `opset`.
        If the two sides read the node differently, merge `from_args` or `to_args` over `args`. Only
        ONNX Runtime itself can replay a mean over several axes that counts padding in 1.21 to 1.24.

        The input has the layer's own size, and is shortened by whole strides past 524,288 cells.
        There is no witness if the smallest would need 2^24 cells or 2^29 multiplications.
        """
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
    """Up to eight lines that read it, as `file:line`, apart from conv and pool."""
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
    """The verdicts on one file or run, as `rfpad.check` and `rfpad.audit` give them.

    Print it for the text report. In JSON, `old` and `new` are called `from` and `to`.
    """

    path: str
    """The file that was checked, or the script that was run."""
    old: Behavior | None
    """The behavior to move from, or `None` if the file does not show it."""
    new: Behavior | None
    """The behavior to move to."""
    layers: tuple[LayerReport, ...]
    """The verdict on each conv and pool."""
    pins: dict[str, Any] = field(default_factory=dict)
    """The flags to set, beside the new version, to keep every output."""
    kept_pins: dict[str, Any] = field(default_factory=dict)
    """The file's own pins, which the new behavior keeps."""
    notes: tuple[str, ...] = ()
    """Anything else worth knowing, in whole sentences."""
    doubts: tuple[str, ...] = ()
    """The reasons why the verdict cannot be `unchanged`, whatever the layers do."""
    origin: str = "config"
    """The kind of source: `"config"`, `"onnx"`, `"mxnet"`, `"returnn"` or `"run"`."""
    unknown_flags: list[str] = field(default_factory=list)
    """The flags that differ, and that change something other than conv and pool."""
    flags: tuple[FlagReport, ...] = ()
    """For an audit, the verdict on each flag that differs."""

    @property
    def verdict(self) -> Verdict:
        """`"changes"` if any layer changes, else `"unknown"` if in doubt, else `"unchanged"`."""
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
