"""The result of comparing two snapshots, as text, as JSON and as a plot."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from behavior_versions.errors import printable
from rfpad.measure.wording import figure_by_layer, moves, title

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_JSON_FORMAT = 1
_MOST_LISTED = 5
_RESULTS = {
    "calls": "call{s} of a model",
    "weights": "final weight{s}",
    "kept": "kept value{s}",
    "files": "written file{s}",
    "lines": "printed line{s}",
}
_PLOT_RANGE = (1e-9, 10.0)


class ModuleChange(NamedTuple):
    """How far one call of one module moved between two runs.

    Attributes:
        module: The module's name in its model. The model itself is `""`.
        kind: The module's class.
        error: The Euclidean norm of the change in its output, as a share of the old output's.
        differs: Whether the error is more than rounding.

    Example:
        >>> import torch
        >>> for name, slope in [("old", 0.25), ("new", 0.5)]:
        ...     with rfpad.snapshot(name):
        ...         y = torch.nn.LeakyReLU(slope)(-torch.ones(1))
        >>> rfpad.compare("old", "new").layers
        (ModuleChange(module='', kind='LeakyReLU', error=1.0, differs=True),)
    """

    module: str
    kind: str
    error: float
    differs: bool


@dataclasses.dataclass(frozen=True, repr=False)
class CompareReport:
    """What `rfpad.compare` found. Print it, or read its attributes.

    A change in the code between a module's children names that module. Keras layers go by their
    path, and ONNX nodes by their name in the file. Where several nodes stand for one layer, only
    the first and the last may be named. In JSON, an infinite `error` is null.

    Attributes:
        verdict: `"same"`, `"changes"` or `"unknown"`.
        module: The first module whose output differs although its inputs do not, named as in the
            new model's `named_modules()`. The model itself is `""`. It is None if there is none.
        old_module: Its partner in the old run. In a port it may have another name.
        old_kind: The class of `old_module`.
        is_port: Whether the models of the two runs belong to different frameworks.
        explanation: For a port, lines on why `module` differs and on what to write.
        error: The Euclidean norm of the change in that output, as a share of the old output's. It
            is infinite if the shape changed or a NaN appeared. Without a `module`, it is the change
            in `result`.
        cause: `"input"`, `"weights"`, `"dtype"` or `"computation"` if a model's result differs.
            Otherwise `"weights"`, `"kept"`, `"file"` or `"printed"`, or None if nothing differs.
        kind: The class of `module`.
        dtype: The old and the new type of that module's output, if that is the cause.
        result: The first result that differs, such as `"line 2 of the standard output"`.
        differences: How the first few results differ, other than those of the models' calls.
        call: Which call of a model showed the difference, counted from 0.
        calls: How many calls of a model were compared.
        compared: How many `calls`, final `weights`, `kept` values, `files` and `lines` were.
        skipped: What was left out, because it is ignored or differs even between two old runs.
        options: The old and the new value of each plain attribute of `module` that differs.
        packages: The old and the new version of each imported package that differs.
        behavior: The old and the new behavior, or None if they are equal.
        weights: The names of the weights that differ.
        inputs: The names of the model's arguments that differ.
        renamed: The new name of each module with weights that was found under another name.
        layers: Each module's error in that call, in the order in which the modules returned.
        doubts: Sentences on what could not be compared. With any, the verdict is not `"same"`.
        notes: Sentences on differences that do not count, such as those in padded cells.

    Example:
        >>> import torch
        >>> for name, slope in [("old", 0.25), ("new", 0.5)]:
        ...     with rfpad.snapshot(name):
        ...         y = torch.nn.LeakyReLU(slope)(-torch.ones(1))
        >>> print(rfpad.compare("old", "new"))
        changes: the model (LeakyReLU) moves by 100.0%
          Its negative_slope was 0.25, and is 0.5.
    """

    verdict: Literal["same", "changes", "unknown"]
    module: str | None
    old_module: str | None
    old_kind: str | None
    is_port: bool
    explanation: tuple[str, ...]
    error: float
    cause: str | None
    kind: str | None
    dtype: tuple[str, str] | None
    result: str | None
    differences: tuple[str, ...]
    call: int | None
    calls: int
    compared: Mapping[str, int]
    skipped: tuple[str, ...]
    options: Mapping[str, tuple[str, str]]
    packages: Mapping[str, tuple[str, str]]
    behavior: tuple[str, str] | None
    weights: tuple[str, ...]
    inputs: tuple[str, ...]
    renamed: Mapping[str, str]
    layers: tuple[ModuleChange, ...]
    doubts: tuple[str, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"{self.verdict}: {self._headline()}"]
        is_in_model = self.module is not None or self.cause == "input"
        if self.verdict == "changes" and self.call is not None:
            where = f", in call {self.call} (counted from 0)" if self.calls > 1 else ""
            if self.module != "" or self.cause == "input" or where:
                lines.append(f"  The model's output {moves(self.layers[-1].error)}{where}.")
            if (
                self.cause == "computation"
                and self.kind
                and len(self.layers) > 1
                and not (self.options or self.is_port)
            ):
                lines.append(
                    "  Its weights are the same, and so are the inputs that both runs pass."
                )
        if self.verdict == "changes":
            if self.is_port and self.old_module is not None:
                partner = title(self.old_module, self.old_kind or "")
                lines.insert(1, f"  Its partner on the old side is {partner}.")
            lines += [
                f"  Its {n} was {old}, and is {new}." for n, (old, new) in self.options.items()
            ]
            lines += [f"  {text}".rstrip() for text in self.explanation]
            lines += [f"  Also, {text}." for text in self.differences[not is_in_model :]]
        lines += [f"  {sentence}" for sentence in (*self.doubts, *self.notes)]
        if self.is_port and self.verdict == "same":
            lines.append("  Across frameworks, only returned and kept values are compared.")
        if self.skipped:
            lines.append(f"  Skipped: {_some(self.skipped)}.")
        differences = {
            "packages": _some((f"{name} {a} -> {b}" for name, (a, b) in self.packages.items()), 20),
            "behavior": " -> ".join(self.behavior or ()),
            "weights": _some(self.weights),
            "inputs": _some(self.inputs),
            "renamed": _some(f"{old} -> {new}" for old, new in self.renamed.items()),
        }
        if any(differences.values()):
            lines += ["", "What differs between the runs"]
            lines += [f"  {label:<10}{text}" for label, text in differences.items() if text]
        return "\n".join(map(printable, lines))

    __repr__ = __str__

    def _headline(self) -> str:
        if self.verdict == "unknown":
            return "the runs cannot be shown to be the same"
        if self.verdict == "same":
            rounding = f", but for rounding of {self.error:.1e}" if self.error else ""
            return f"all results are equal{rounding}: {count_of_results(self.compared)}"
        if self.cause == "input":
            return "the model's input differs, so look at the data and its preprocessing"
        if self.module is None:
            return self.differences[0]
        if self.dtype:
            old, new = self.dtype
            return f"the dtype of {title(self.module, self.kind or '')} was {old}, and is {new}"
        module = f"{title(self.module, self.kind or '')} {moves(self.error)}"
        return f"{module}, and its weights differ" if self.cause == "weights" else module

    def to_json(self) -> dict[str, Any]:
        """The report as plain data. An infinite error is None, since JSON has no infinity."""
        fields = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        layers = [layer._asdict() | {"error": _finite(layer.error)} for layer in self.layers]
        return {"format": _JSON_FORMAT, **fields, "error": _finite(self.error), "layers": layers}

    def plot(self) -> "Figure":
        """Draw each module's error, in the order in which the modules returned.

        Returns:
            A matplotlib figure. Keep it with its `savefig`.

        Raises:
            ImportError: If matplotlib is not installed.
        """
        names = [layer.module for layer in self.layers]
        figure, axes = figure_by_layer(names, str(self).splitlines()[0])
        low, high = _PLOT_RANGE
        errors = [min(max(layer.error, low), high) for layer in self.layers]
        colours = ["tab:red" if layer.differs else "tab:gray" for layer in self.layers]
        axes.barh(
            range(len(errors)), errors, height=1.0 if len(errors) > 60 else 0.8, color=colours
        )
        axes.set_xscale("log")
        axes.set_xlim(low, high)
        axes.set_xlabel("relative change of the output (red: a change; grey: rounding)")
        return figure


def count_of_results(counts: Mapping[str, int]) -> str:
    """Such as "2 calls of a model and 1 printed line"."""
    parts = [f"{n:,} {_RESULTS[kind].format(s='s' * (n != 1))}" for kind, n in counts.items() if n]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]])) or "no result"


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _some(names: Iterable[str], most: int = _MOST_LISTED) -> str:
    names = list(names)
    rest = f", and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
