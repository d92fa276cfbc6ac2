"""Comparing a port or an export with its original, where names, layers and layouts all differ."""

import functools

from behavior_versions.distance import epsilon
from rfpad.measure.snapshots.comparison.alignment import digests, match
from rfpad.measure.snapshots.comparison.calls import Blame, CallComparison, Pair
from rfpad.measure.snapshots.comparison.ports.flow import Side, find_twins, learn_layouts
from rfpad.measure.snapshots.comparison.ports.layers import floats, framework_of
from rfpad.measure.snapshots.comparison.ports.layouts import LayoutTolerance, cells, squeezed
from rfpad.measure.snapshots.comparison.ports.masks import with_mask_of
from rfpad.measure.snapshots.comparison.ports.reason import Fault
from rfpad.measure.snapshots.comparison.ports.search import Search
from rfpad.measure.snapshots.comparison.tensors import Source, compare_tensors
from rfpad.measure.snapshots.comparison.tolerance import Gap, RoundingErrors, changes_type, worst
from rfpad.measure.snapshots.records import TensorRecord
from rfpad.measure.snapshots.storage import ModelRun, RecordedCall, Snapshot, Tensors
from rfpad.measure.wording import title

__all__ = ["LayoutTolerance", "PortComparison", "is_port", "keeps_what_was_written"]

_SPLIT = (
    "One side calls its model in more steps than the other, as `predict` does with many rows. To "
    "learn the layer, call each model once on the same batch."
)
_PLAIN_ROUNDING = 16 * epsilon("float32")
_NUMBERS = frozenset({"eps", "epsilon", "negative_slope", "alpha"})


def is_port(old: Snapshot, new: Snapshot) -> bool:
    """Whether the models of two runs belong to different frameworks. Format 1 does not say."""
    before, after = (
        {framework_of(run.call.record.framework) for run in side.calls} for side in (old, new)
    )
    return bool(before and after and before != after and "" not in before | after)


def keeps_what_was_written(earlier: Snapshot, later: Snapshot) -> bool:
    """Whether a kept value could come from the other run's files.

    A port is bound to read such files, for its weights. What its models return is its own work.
    """
    written = {digest for file in earlier.files for digest in digests(file.values)}
    computed = {
        digest
        for run in later.calls
        for tensors in (run.call.inputs, run.call.outputs)
        for digest in digests(tensors)
    }
    return any(not (written - computed).isdisjoint(digests(kept.values)) for kept in later.kept)


class PortComparison(CallComparison):
    """Lines layers up by their values. The verdict rests on the models' results, as ever."""

    _tolerance: LayoutTolerance

    def _match_runs(
        self, old: list[ModelRun], new: list[ModelRun]
    ) -> list[tuple[ModelRun, ModelRun]]:
        if len(old) == len(new):
            return list(zip(old, new, strict=True))
        return match(old, new, [_sizes])

    def _compare_outermost(self, old: ModelRun, new: ModelRun) -> tuple[list[Pair], Blame | None]:
        sides = Side(old), Side(new)
        learn_layouts(*sides, self._tolerance)
        rounding = find_twins(*sides, self._tolerance)
        model = Pair(old.call, new.call, Gap(), self._result_gap(old.call, new.call, rounding), {})
        search = Search(*sides, self._tolerance, rounding)
        pairs = search.agreeing_pairs()
        fault = search.small_fault(pairs)
        if model.outputs.differs and self.blame is not None:
            fault = None  # Only the first call that differs is reported.
        elif model.outputs.differs:
            fault = self._first_fault(sides, search, model, fault)
            pairs += search.differing_pairs()
        # Another epsilon can move a result by less than rounding may. It is a change even so.
        elif fault and not _shows_in_result(fault, model):
            self._note_harmless(fault)
            fault = None
        by_call = {pair.new: pair for pair in (*pairs, *([fault.pair] if fault else []))}
        run = [by_call[call] for call in sides[1].calls if call in by_call and call is not new.call]
        run.append(model)
        if fault is None:
            return run, Blame("computation", model, run) if model.outputs.differs else None
        if retyped := _retyped(model):
            return run, Blame("dtype", model, run, retyped)
        self.weights.update(dict.fromkeys(fault.weights))
        cause = "input" if fault.is_in_input else "weights" if fault.weights else "computation"
        return run, Blame(cause, fault.pair, run, explanation=tuple(fault.sentences))

    def _note_harmless(self, fault: Fault) -> None:
        record = fault.pair.new.record
        for name, (old, new) in fault.pair.options.items():
            self._found.notes[
                f"The {name} of {title(record.name, record.kind)} was {old}, and is {new}. That "
                "hardly moves the result in this run, but it might with other inputs."
            ] = None

    def _first_fault(
        self, sides: tuple[Side, Side], search: Search, model: Pair, small: Fault | None
    ) -> Fault:
        if small and small.is_explained:
            return small
        fault = search.fault(model)
        if not fault.is_explained and sides[0].steps != sides[1].steps:
            return Fault(model, [_SPLIT])
        # Only one side may hold the preprocessing, so an input counts if the layers tell nothing.
        has_start = any(
            map(sides[1].is_landmark, (t for t in sides[1].tensors() if epsilon(t.dtype)))
        )
        if not (fault.is_explained and has_start) and (
            inputs := _differing_inputs(*sides, has_start)
        ):
            self.inputs.update(dict.fromkeys(inputs))
            return Fault(model, [], is_in_input=True)
        if (
            small
            and not fault.is_explained
            and fault.pair.outputs.error < 100 * small.pair.outputs.error
        ):
            return small
        return fault

    def _result_gap(self, old: RecordedCall, new: RecordedCall, rounding: RoundingErrors) -> Gap:
        source = Source(f"the result of {title(new.record.name, new.record.kind)}", new.record.kind)
        before, after = (self._results(*both) for both in ((old, new), (new, old)))
        paths = dict(_paired(before, after))
        before = {paths.get(path, path + "'" * (path in after)): t for path, t in before.items()}
        masks = {
            id(tensor): call.outputs.get(f"{path}.mask")
            for call in (old, new)
            for path, tensor in call.outputs.items()
        }
        judge = functools.partial(self._gap_of_real_cells, masks, rounding)
        gaps = compare_tensors(self._found, source, before, after, judge)
        for path, gap, a, b in gaps:
            if not gap.differs and squeezed(a) != squeezed(b):
                self._found.notes[
                    f"The axes of {source.title_of(path)} were lined up: its shape was "
                    f"{list(a.shape)}, and is {list(b.shape)}."
                ] = None
        return worst(each.gap for each in gaps)

    def _gap_of_real_cells(
        self,
        masks: dict[int, TensorRecord | None],
        rounding: RoundingErrors,
        old: TensorRecord,
        new: TensorRecord,
    ) -> Gap:
        judge = functools.partial(self._tolerance.gap, inherited=rounding, is_result=True)
        gap = judge(old, new)
        if not gap.differs or bool(old.real) == bool(new.real):
            return gap
        if old.real:
            real = judge(old, with_mask_of(old, masks[id(old)], new))
        else:
            real = judge(with_mask_of(new, masks[id(new)], old), new)
        if real.differs:
            self._found.notes[
                "Only one side's result has a mask. If just the padded cells differ, set them to 0 "
                "on the other side."
            ] = None
        return gap if real.differs else real

    def _results(self, call: RecordedCall, other: RecordedCall) -> Tensors:
        """A mask that travels with a tensor is no result if the other framework has none."""
        has_masks = any(path.endswith(".mask") for path in other.outputs)
        return {
            path: tensor
            for path, tensor in call.outputs.items()
            if not self._found.is_ignored(path)
            if has_masks or not (path.endswith(".mask") and path[:-5] in call.outputs)
        }


def _shows_in_result(fault: Fault, model: Pair) -> bool:
    """A large error that leaves just rounding in the result was undone, as a crop undoes a pad.

    Nothing undoes another epsilon or slope. Later layers only damp it.
    """
    is_lasting = fault.pair.outputs.error < 0.01 or not _NUMBERS.isdisjoint(fault.pair.options)
    return bool(fault.pair.options) and is_lasting and model.outputs.error > _PLAIN_ROUNDING


def _paired(old: Tensors, new: Tensors) -> list[tuple[str, str]]:
    """By name, by shape or in order. Values are not asked, since two results may be swapped."""

    def name(path: str) -> str | None:
        return path.removeprefix(".") if path.strip("[]0123456789") else None

    is_even = len(old) == len(new)
    if is_even and not any(map(name, (*old, *new))):
        return list(zip(old, new, strict=True))
    pairs = match(
        list(old.items()),
        list(new.items()),
        [
            lambda item: name(item[0]),
            lambda item: item[1] and tuple(sorted(squeezed(item[1]))),
            lambda _: is_even or None,
        ],
    )
    return [(before[0], after[0]) for before, after in pairs]


def _differing_inputs(old: Side, new: Side, has_start: bool) -> list[str]:
    """The arguments that both models take, with values that the other run has nowhere."""
    olds, news = (
        [
            (name, tensor)
            for name, tensor in side.model.inputs.items()
            if tensor and tensor.shape and not side.is_shared(tensor)
            if epsilon(tensor.dtype) or not has_start  # Masks follow other conventions.
        ]
        for side in (old, new)
    )
    pairs = match(olds, news, [lambda item: cells(item[1]), lambda _: not has_start or None])
    return [after[0] for _, after in pairs]


def _retyped(model: Pair) -> tuple[str, str] | None:
    pairs = zip(floats(model.old.outputs), floats(model.new.outputs), strict=False)
    return next(((old.dtype, new.dtype) for old, new in pairs if changes_type(old, new)), None)


def _sizes(run: ModelRun) -> tuple[int, ...]:
    tensors = (next(iter(side.values()), None) for side in (run.call.inputs, run.call.outputs))
    return tuple(cells(tensor) for tensor in tensors if tensor)
