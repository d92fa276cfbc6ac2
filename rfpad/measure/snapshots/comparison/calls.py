"""Comparing what the models returned, and finding the module in which a change starts."""

import functools
import math
import re
from typing import NamedTuple

from behavior_versions.distance import epsilon
from rfpad.measure.frameworks.base import concealed
from rfpad.measure.snapshots.comparison.alignment import (
    digests,
    match_calls,
    match_runs,
    match_tensors,
    outermost_runs,
)
from rfpad.measure.snapshots.comparison.rules import Findings
from rfpad.measure.snapshots.comparison.tensors import Source, compare_tensors
from rfpad.measure.snapshots.comparison.tolerance import (
    Agreement,
    Gap,
    RoundingErrors,
    Tolerance,
    changes_type,
    merged,
    worst,
)
from rfpad.measure.snapshots.records import TensorRecord
from rfpad.measure.snapshots.storage import ModelRun, RecordedCall, Snapshot, Tensors
from rfpad.measure.wording import title

_FLOAT = re.compile(r"-?\d+(\.\d+|(\.\d+)?e[-+]\d+)")


class Pair(NamedTuple):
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


class Blame(NamedTuple):
    cause: str
    """`"input"`, `"weights"`, `"dtype"` or `"computation"`."""
    pair: Pair
    run: list[Pair]
    """The calls in the order in which they returned. The last is the outermost."""
    dtype: tuple[str, str] | None = None
    explanation: tuple[str, ...] = ()


class CallComparison:
    """Only outermost calls decide the verdict. The others show where a change starts."""

    def __init__(self, found: Findings, tolerance: Tolerance) -> None:
        self._found, self._tolerance = found, tolerance
        self.blame: Blame | None = None
        """For the first call whose result differs."""
        self.call: int | None = None
        self.hidden: Blame | None = None
        """The first difference that reaches no call's result. It may reach another result."""
        self.largest: list[Pair] = []
        """The call that moved most."""
        self.weights: dict[str, None] = {}
        self.inputs: dict[str, None] = {}
        self.renamed: dict[str, str] = {}

    def compare(self, old: Snapshot, new: Snapshot) -> None:
        runs = outermost_runs(old, new)
        self._is_ordered = not (old.run.is_threaded or new.run.is_threaded)
        matched = self._match_runs(*runs)
        if len(matched) < max(map(len, runs)):
            self._found.doubts[
                f"The old run made {len(runs[0])} calls of a model and the new run "
                f"{len(runs[1])}, of which {len(matched)} could be lined up. Make the same calls "
                "in both runs."
            ] = None
        for index, (before, after) in enumerate(matched):
            record = after.call.record
            if self._found.is_ignored(record.kind):
                continue
            run, blame = self._compare_outermost(before, after)
            self._found.compared["calls"] += bool(after.call.outputs)
            if blame and self.blame is None:
                self.blame, self.call = blame, index
            if not self.largest or run[-1].outputs.error > self.largest[-1].outputs.error:
                self.largest = run

    def _match_runs(
        self, old: list[ModelRun], new: list[ModelRun]
    ) -> list[tuple[ModelRun, ModelRun]]:
        return match_runs(old, new, is_ordered=self._is_ordered)

    def _compare_outermost(self, old: ModelRun, new: ModelRun) -> tuple[list[Pair], Blame | None]:
        steps = [
            self._compare_run(*pair, {}, is_result=False)
            for pair in self._match_runs(old.steps, new.steps)
        ]
        inherited = merged(*(step[-1].outputs.rounding for step in steps))
        run = self._compare_run(old, new, inherited, is_result=True)
        result = run[-1]
        for path, gap in self._input_gaps(old.call.inputs, new.call.inputs, {}).items():
            if gap.differs:
                self.inputs[path] = None
        inside = [blame for step in steps if (blame := self._locate(step))]
        # A step whose input differs points at the method's own code, or at an earlier step.
        inside = [each for each in inside[:1] if each.cause != "input"]
        blame = self._locate(run)
        if inside and (blame is None or blame.cause != "input"):
            blame = inside[0]._replace(run=[*inside[0].run, result])
        # Another epsilon can move a result by less than rounding may, and is a change all the same.
        is_moved = result.outputs.agreement is not Agreement.IDENTICAL and result.outputs.error > 0
        if result.outputs.differs or (blame and blame.pair.options and is_moved):
            return run, blame
        self.hidden = self.hidden or blame
        return run, None

    def _compare_run(
        self, old: ModelRun, new: ModelRun, inherited: RoundingErrors, *, is_result: bool
    ) -> list[Pair]:
        """The calls that line up, in the order in which they returned. The last is the model's."""
        self.weights.update(dict.fromkeys(self._differing_weights(old.weights, new.weights)))
        given = self._input_gaps(old.call.inputs, new.call.inputs, self._tolerance.seen)
        so_far = worst(given.values()).rounding
        pairs: dict[RecordedCall, Pair] = {}
        for before, after in (*match_calls(old.inner, new.inner), (old.call, new.call)):
            if before.record.name != after.record.name and after.weights:
                self.renamed.setdefault(before.record.name, after.record.name)
            inputs = worst(self._input_gaps(before.inputs, after.inputs, so_far).values())
            children = (pairs[child].outputs.rounding for child in after.children if child in pairs)
            own = merged(inputs.rounding, inherited if after is new.call else {}, *children)
            outputs = self._output_gap(before, after, own, is_result and after is new.call)
            pairs[after] = _pair(before, after, inputs, outputs)
            so_far = merged(so_far, outputs.rounding)
        return list(pairs.values())

    def _output_gap(
        self, old: RecordedCall, new: RecordedCall, inherited: RoundingErrors, is_result: bool
    ) -> Gap:
        judge = functools.partial(self._tolerance.gap, inherited=inherited, is_result=is_result)
        if not is_result:
            return worst(judge(*both) for both in _output_tensors(old, new))
        source = Source(f"the result of {title(new.record.name, new.record.kind)}", new.record.kind)
        gaps = compare_tensors(self._found, source, old.outputs, new.outputs, judge)
        return worst(each.gap for each in gaps)

    def _input_gaps(self, old: Tensors, new: Tensors, inherited: RoundingErrors) -> dict[str, Gap]:
        """Compare the first inputs, and those of one name and sort. A mask may change its sort."""
        paths = [(path, path) for path in new if path in old]
        if old and new and (first := (next(iter(old)), next(iter(new))))[0] not in new:
            paths += [first] if first[1] not in old else []
        gaps = {}
        for before, after in paths:
            a, b = old[before], new[after]
            if a and b and (after == next(iter(new)) or _sort(a) == _sort(b)):
                gaps[after] = self._tolerance.gap(a, b, inherited)
        return gaps

    def _differing_weights(
        self, old: dict[str, TensorRecord], new: dict[str, TensorRecord]
    ) -> list[str]:
        """Those whose value is not found in the other run, under any name."""
        if digests(old) == digests(new):
            return []
        known = [set(digests(side)) for side in (old, new)]
        changed = [n for n in new if n in old and self._tolerance.gap(old[n], new[n]).differs]
        is_renaming = old.keys() != new.keys()
        return [
            *(name for name in changed if not (is_renaming and new[name].whole.digest in known[0])),
            *(name for name in new if name not in old and new[name].whole.digest not in known[0]),
            *(name for name in old if name not in new and old[name].whole.digest not in known[1]),
        ]

    def _locate(self, run: list[Pair]) -> Blame | None:
        """Where the values in an outermost call start to differ, if they do."""
        model, suspects = run[-1], [pair for pair in run if pair.is_suspect]
        if not model.outputs.differs:
            real = [pair for pair in suspects if math.isfinite(pair.outputs.error)]
            real = [pair for pair in real if not self._only_moved(pair)]
            first = next((pair for pair in real if pair.options), real[0] if real else None)
            return first and self._blame(first, run)
        lasting = _lasting(suspects, run)
        if model.inputs.differs and not any(pair.options for pair in lasting):
            return Blame("input", model, run)
        return self._blame(next((p for p in lasting if not self._only_moved(p)), lasting[-1]), run)

    def _only_moved(self, pair: Pair) -> bool:
        """Whether a step moved into or out of the module, as a scaling may from its caller.

        The module's result in one run is then a tensor that the other run also has, a step later.
        """
        inputs = {*digests(pair.old.inputs), *digests(pair.new.inputs)}
        return not pair.options and all(
            any(self._tolerance.has_match(t) and t.whole.digest not in inputs for t in both)
            for both in _output_tensors(pair.old, pair.new)
            if self._tolerance.gap(*both).differs
        )

    def _blame(self, pair: Pair, run: list[Pair]) -> Blame:
        for earlier in run[: run.index(pair) + 1]:
            for old, new in _output_tensors(earlier.old, earlier.new):
                if epsilon(old.dtype) and epsilon(new.dtype) and changes_type(old, new):
                    return Blame("dtype", earlier, run, (old.dtype, new.dtype))
        has_other_weights = self._differing_weights(pair.old.weights, pair.new.weights)
        return Blame("weights" if has_other_weights else "computation", pair, run)


def _pair(old: RecordedCall, new: RecordedCall, inputs: Gap, outputs: Gap) -> Pair:
    options = {
        name: (before, after)
        for name, before in old.record.options.items()
        if (after := new.record.options.get(name, before)) != before
        if concealed(before) != after and concealed(after) != before  # Format 1 conceals no text.
    }
    is_leaf = not new.children and not new.record.is_method
    is_reconfigured = any(is_leaf or _FLOAT.fullmatch(before) for before, _ in options.values())
    if is_reconfigured and outputs.error > 2 * inputs.error and not inputs.differs:
        outputs = outputs._replace(agreement=Agreement.DIFFERENT)
    return Pair(old, new, inputs, outputs, options)


def _lasting(suspects: list[Pair], run: list[Pair]) -> list[Pair]:
    """The suspects whose difference is not undone by a module that holds them or follows them."""
    agreeing = [pair for pair in run if not pair.outputs.differs]
    settled = {pair.new for pair in agreeing}
    absorbed = {digest for pair in agreeing for digest in digests(pair.new.inputs)}
    absorbed -= {each for pair in run if pair.outputs.differs for each in digests(pair.new.inputs)}

    def is_undone(call: RecordedCall) -> bool:
        holder = call.parent
        while holder is not None and holder not in settled:
            holder = holder.parent
        is_absorbed = call.parent is not None and absorbed.issuperset(digests(call.outputs))
        return holder is not None or is_absorbed

    return [pair for pair in suspects if not is_undone(pair.new)]


def _sort(tensor: TensorRecord) -> tuple[int, bool]:
    return len(tensor.shape), bool(epsilon(tensor.dtype))


def _output_tensors(
    old: RecordedCall, new: RecordedCall
) -> list[tuple[TensorRecord, TensorRecord]]:
    tensors = [(old.outputs[a], new.outputs[b]) for a, b in match_tensors(old.outputs, new.outputs)]
    return [(a, b) for a, b in tensors if a and b]
