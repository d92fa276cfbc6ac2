"""Comparing two snapshots, and finding the module that is to blame."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from behavior_versions.errors import printable
from rfpad.measure.rounding import epsilon
from rfpad.measure.snapshots.alignment import (
    ModelRun,
    RecordedCall,
    Tensors,
    match_calls,
    match_runs,
    match_tensors,
    model_runs,
)
from rfpad.measure.snapshots.padding import is_mask
from rfpad.measure.snapshots.report import CompareReport, ModuleChange
from rfpad.measure.snapshots.storage import Snapshot, TensorRecord
from rfpad.measure.snapshots.tolerance import Agreement, Gap, Tolerance
from rfpad.measure.wording import title

_FAINT = 1e-2
"""A change this small can fade to the size of rounding on its way to the output."""
_FLOAT = re.compile(r"-?\d+(\.\d+|(\.\d+)?e[-+]\d+)")


class _Pair(NamedTuple):
    """One call in both runs."""

    old: RecordedCall
    new: RecordedCall
    inputs: Gap
    outputs: Gap
    options: dict[str, tuple[str, str]]
    """Those that differ."""

    @property
    def is_suspect(self) -> bool:
        return self.outputs.differs and not self.inputs.differs


class _Finding(NamedTuple):
    cause: str
    """`"input"`, `"weights"` or `"computation"`."""
    pair: _Pair
    run: list[_Pair]


def compare_snapshots(old: Snapshot, new: Snapshot, *, is_exact: bool = False) -> CompareReport:
    """With `is_exact`, a change in any bit of a model's real output cells counts, and no other."""
    return _Comparison(is_exact).report(old, new)


class _Comparison:
    def __init__(self, is_exact: bool) -> None:
        self._is_exact = is_exact
        self._tolerance = Tolerance(is_exact=is_exact)
        self._doubts: dict[str, None] = {}
        self._notes: dict[str, None] = {}
        self._weights: dict[str, None] = {}
        self._inputs: dict[str, None] = {}
        self._renamed: dict[str, str] = {}
        self._hidden: _Finding | None = None

    def report(self, old: Snapshot, new: Snapshot) -> CompareReport:
        old_runs, new_runs = model_runs(old), model_runs(new)
        is_ordered = not (old.run.is_threaded or new.run.is_threaded)
        matched = match_runs(old_runs, new_runs, is_ordered=is_ordered)
        self._doubt_coverage(old, new, (old_runs, new_runs), len(matched))
        runs = [self._compare_run(*each) for each in matched]
        findings = [finding for run in runs if (finding := self._find(run))]
        finding = findings[0] if findings else self._hidden
        largest = max(runs, key=lambda run: run[-1].outputs.error, default=[])
        shown = finding.run if finding else largest
        blamed = finding.pair if finding and finding.cause != "input" else None
        if finding and finding.run[-1].new.record.is_brief and finding.pair is finding.run[-1]:
            self._notes[
                "The run was too long to record the layers of this call. To learn the layer, "
                "take snapshots of a shorter run that has this call's input."
            ] = None
        versions = old.run.packages, new.run.packages
        return CompareReport(
            verdict="changes" if findings else "unknown" if self._doubts else "same",
            module=blamed.new.record.name if blamed else None,
            error=finding.pair.outputs.error
            if finding
            else shown[-1].outputs.error
            if shown
            else 0.0,
            cause=finding.cause if finding else None,
            kind=blamed.new.record.kind if blamed else None,
            call=finding.run[-1].new.record.outermost if finding else None,
            calls=len(matched) + min(old.run.further_calls, new.run.further_calls),
            options=blamed.options if blamed else {},
            packages={
                name: (version, versions[1][name])
                for name, version in versions[0].items()
                if versions[1].get(name, version) != version
            },
            behavior=_differing_behaviors(old.run.behaviors, new.run.behaviors),
            weights=tuple(self._weights),
            inputs=tuple(self._inputs),
            renamed=self._renamed,
            layers=tuple(
                ModuleChange(
                    p.new.record.name, p.new.record.kind, p.outputs.error, p.outputs.differs
                )
                for p in shown
            ),
            doubts=tuple(self._doubts),
            notes=tuple(self._notes),
        )

    def _doubt_coverage(
        self,
        old: Snapshot,
        new: Snapshot,
        runs: tuple[list[ModelRun], list[ModelRun]],
        matched: int,
    ) -> None:
        self._doubts.update(dict.fromkeys(old.run.doubts + new.run.doubts))
        counts = len(runs[0]), len(runs[1])
        if not all(counts):
            which = "The new run" if counts[0] else "The old run" if counts[1] else "Each run"
            self._doubts[
                f"{which} called no torch module, Keras layer, RETURNN module or ONNX Runtime "
                "session, so there is nothing to compare."
            ] = None
        elif matched < max(counts):
            self._doubts[
                f"The old run made {counts[0]} calls of a model and the new run {counts[1]}, of "
                f"which {matched} could be lined up. Run the same script in both environments."
            ] = None
        if old.run.further_digest != new.run.further_digest:
            self._doubts[
                "The runs were too long to record whole, and their ends are not equal bit for "
                "bit. Take snapshots of a shorter run."
            ] = None

    def _compare_run(self, old: ModelRun, new: ModelRun) -> list[_Pair]:
        """The calls that line up, in the order in which they returned. The last is the model's."""
        self._weights.update(dict.fromkeys(self._differing_weights(old.weights, new.weights)))
        for path, gap in self._input_gaps(old.call.inputs, new.call.inputs).items():
            if gap.differs:
                self._inputs[path] = None
        calls = [*match_calls(old.inner, new.inner), (old.call, new.call)]
        for before, after in calls:
            if before.record.name != after.record.name and after.weights:
                self._renamed.setdefault(before.record.name, after.record.name)
        return [self._compare_call(*each) for each in calls]

    def _compare_call(self, old: RecordedCall, new: RecordedCall) -> _Pair:
        inputs = _worst(self._input_gaps(old.inputs, new.inputs).values())
        paths = match_tensors(old.outputs, new.outputs)
        outputs = _worst(self._tolerance.gap(*both) for both in _output_tensors(old, new))
        options = {
            name: (value, new.record.options[name])
            for name, value in old.record.options.items()
            if new.record.options.get(name, value) != value
        }
        # Another epsilon can move a result by less than rounding may, and is a change all the same.
        is_reconfigured = any(
            not new.has_children or _FLOAT.fullmatch(a) for a, _ in options.values()
        )
        if is_reconfigured and outputs.error > 2 * inputs.error and not inputs.differs:
            outputs = outputs._replace(agreement=Agreement.DIFFERENT)
        if new.parent is None:
            self._doubt_outputs(old, {a for a, _ in paths}, "old")
            self._doubt_outputs(new, {b for _, b in paths}, "new")
        return _Pair(old, new, inputs, outputs, options)

    def _doubt_outputs(self, call: RecordedCall, matched: set[str], run: str) -> None:
        name = title(call.record.name, call.record.kind)
        if not call.outputs:
            self._doubts[f"In the {run} run, {name} returned nothing that can be compared."] = None
        for path, tensor in call.outputs.items():
            place = f'"{printable(path)}"' if path else "the result"
            if tensor is None:
                self._doubts[f"{place} of {name} cannot be read. Return tensors or arrays."] = None
            elif path not in matched and not _is_mask(path, tensor):
                self._doubts[f"Only the {run} run has {place} among the outputs of {name}."] = None

    def _input_gaps(self, old: Tensors, new: Tensors) -> dict[str, Gap]:
        """Compare the first inputs, and those of one name and sort. A mask may change its sort."""
        paths = [(path, path) for path in new if path in old]
        if old and new and (first := (next(iter(old)), next(iter(new))))[0] not in new:
            paths += [first] if first[1] not in old else []
        gaps = {}
        for before, after in paths:
            a, b = old[before], new[after]
            if a and b and (after == next(iter(new)) or _sort(a) == _sort(b)):
                gaps[after] = self._tolerance.gap(a, b)
        return gaps

    def _differing_weights(
        self, old: dict[str, TensorRecord], new: dict[str, TensorRecord]
    ) -> list[str]:
        """Those whose value is not found in the other run, under any name."""
        digests = [{each.whole.digest for each in side.values()} for side in (old, new)]
        changed = [
            name
            for name in new
            if name in old and self._tolerance.gap(old[name], new[name]).differs
        ]
        is_renaming = old.keys() != new.keys()
        return [
            *(
                name
                for name in changed
                if not (is_renaming and new[name].whole.digest in digests[0])
            ),
            *(name for name in new if name not in old and new[name].whole.digest not in digests[0]),
            *(name for name in old if name not in new and old[name].whole.digest not in digests[1]),
        ]

    def _find(self, run: list[_Pair]) -> _Finding | None:
        """What changes this outermost call's outputs, if anything does."""
        model = run[-1]
        suspects = [pair for pair in run if pair.is_suspect]
        if not model.outputs.differs:
            return self._find_inside(suspects, run)
        lasting = _lasting(suspects, run)
        if model.inputs.differs and not any(pair.options for pair in lasting):
            return _Finding("input", model, run)
        return self._blame(next((p for p in lasting if not self._only_moved(p)), lasting[-1]), run)

    def _find_inside(self, suspects: list[_Pair], run: list[_Pair]) -> _Finding | None:
        """Judge the modules that differ inside a model whose own outputs agree."""
        model = run[-1]
        name = title(model.new.record.name, model.new.record.kind)
        if model.outputs.differs_in_padding:
            self._notes[f"The outputs of {name} differ in padded cells only."] = None
        if model.outputs.agreement is Agreement.UNCLEAR:
            self._doubts[
                f"Rounding errors grow to {model.outputs.error:.1e} in {name}, and a change could "
                "hide in them. Take both snapshots in a finer float type."
            ] = None
        # Classes or tokens can stay the same while the scores behind them move.
        has_scores = any(each and epsilon(each.dtype) for each in model.new.outputs.values())
        for pair in [] if self._is_exact else suspects:
            suspect = title(pair.new.record.name, pair.new.record.kind)
            tensors = _output_tensors(pair.old, pair.new)
            if any(a.shape != b.shape for a, b in tensors) or self._only_moved(pair):
                continue  # The work is divided among the modules in another way.
            is_unmasked = any(a.mask is None or a.mask != b.mask for a, b in tensors)
            if has_scores and model.new.record.is_padded and is_unmasked and not pair.options:
                self._notes[
                    "Some modules differ where no mask shows their real cells, but the model's "
                    "outputs on real cells do not."
                ] = None
                continue
            is_faint = bool(pair.options) or pair.outputs.error < _FAINT
            if not has_scores or (is_faint and model.outputs.agreement > Agreement.IDENTICAL):
                return self._blame(pair, run)
            if self._hidden is None:
                self._hidden = self._blame(pair, run)
                self._doubts[
                    f"{suspect} returns other values, but they do not reach the model's outputs "
                    "in this run. They might with other inputs or weights."
                ] = None
        return None

    def _only_moved(self, pair: _Pair) -> bool:
        """Whether a step moved into or out of the module, as a scaling may from its caller.

        The module's result in one run is then a tensor that the other run also has, a step later.
        """
        tensors = _output_tensors(pair.old, pair.new)
        inputs = {id(each) for call in (pair.old, pair.new) for each in call.inputs.values()}
        return not pair.options and all(
            any(self._tolerance.has_match(each) and id(each) not in inputs for each in both)
            for both in tensors
            if self._tolerance.gap(*both).differs
        )

    def _blame(self, pair: _Pair, run: list[_Pair]) -> _Finding:
        has_other_weights = self._differing_weights(pair.old.weights, pair.new.weights)
        return _Finding("weights" if has_other_weights else "computation", pair, run)


def _lasting(suspects: list[_Pair], run: list[_Pair]) -> list[_Pair]:
    """The suspects whose difference is not undone by a module that holds them or follows them."""
    agreeing = [pair for pair in run if not pair.outputs.differs]
    settled = {pair.new for pair in agreeing}
    absorbed = {id(each) for pair in agreeing for each in pair.new.inputs.values()}
    passed_on = {
        id(each) for pair in run if pair.outputs.differs for each in pair.new.inputs.values()
    }

    def is_undone(call: RecordedCall) -> bool:
        outputs = {id(each) for each in call.outputs.values()}
        holder = call.parent
        while holder is not None and holder not in settled:
            holder = holder.parent
        is_absorbed = call.parent is not None and outputs <= absorbed - passed_on
        return holder is not None or is_absorbed

    return [pair for pair in suspects if not is_undone(pair.new)]


def _worst(gaps: Iterable[Gap]) -> Gap:
    gaps = list(gaps)
    in_padding = any(gap.differs_in_padding for gap in gaps)
    return max(gaps, default=Gap())._replace(differs_in_padding=in_padding)


def _sort(tensor: TensorRecord) -> tuple[int, bool]:
    return len(tensor.shape), bool(epsilon(tensor.dtype))


def _is_mask(path: str, tensor: TensorRecord) -> bool:
    """A release may add the mask of an output to the result."""
    return is_mask(path) and not epsilon(tensor.dtype)


def _output_tensors(
    old: RecordedCall, new: RecordedCall
) -> list[tuple[TensorRecord, TensorRecord]]:
    tensors = [(old.outputs[a], new.outputs[b]) for a, b in match_tensors(old.outputs, new.outputs)]
    return [(a, b) for a, b in tensors if a and b]


def _differing_behaviors(old: list[str], new: list[str]) -> tuple[str, str] | None:
    shared = {each.partition(":")[0] for each in old} & {each.partition(":")[0] for each in new}
    sides = [
        " and ".join(each for each in own if each not in other and each.partition(":")[0] in shared)
        for own, other in ((old, new), (new, old))
    ]
    return (sides[0], sides[1]) if any(sides) else None
