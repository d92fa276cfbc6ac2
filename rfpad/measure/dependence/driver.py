"""Running a batch and then each of its sequences alone, and comparing every module."""

import collections
import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from behavior_versions import distance
from behavior_versions.errors import printable
from rfpad.measure.capture import Capture
from rfpad.measure.dependence.batch import PaddedBatch
from rfpad.measure.dependence.calls import CallKey, CallLog, FinishedCall
from rfpad.measure.dependence.layouts import Fits, SequenceLocator, errors_by_row
from rfpad.measure.dependence.report import Cause, DependenceReport, LayerError
from rfpad.measure.dependence.rounding import Errors, RoundingJudge, TensorError

_Calls = dict[CallKey, FinishedCall]


class Culprit(NamedTuple):
    """The module whose own code makes the first difference."""

    module: Any
    earlier: list[FinishedCall]
    """The calls of the batch's run, up to the first one that differs and with it."""


class Advice(NamedTuple):
    cause: Cause
    reason: str
    fix: str


class ModelRunner(Protocol):
    """One framework's way to run a model with its arguments."""

    model: Any
    package: str
    batch: PaddedBatch
    input_dtype: str
    is_exact: bool
    """Whether rfpad gives each sequence its result alone here, and may run parts per sequence."""

    def run(self, row: int | None, scale: float = 1.0) -> None:
        """Call the model on the batch, or on one row alone with its input multiplied by `scale`."""

    def state_kept(self) -> AbstractContextManager[object]:
        """Put the model's state and the random state back when the block ends."""

    def has_optional_results(self, module: Any) -> bool:
        """Whether the module returns more than its first result even if nobody uses that."""

    def advise(self, culprit: Culprit) -> Advice: ...


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance is {tolerance}. Use a number of 0 or more.")


def find_dependence(runner: ModelRunner, tolerance: float | None) -> DependenceReport:
    """Compare every module's result in the batch with its result for each sequence alone."""
    return _Driver(runner, tolerance).report()


class _Driver:
    def __init__(self, runner: ModelRunner, tolerance: float | None) -> None:
        self._runner, self._batch, self._tolerance = runner, runner.batch, tolerance
        self._unpaired: set[int] = set()
        """The modules whose calls cannot be paired, since a sequence alone has another number."""

    def report(self) -> DependenceReport:
        batched = self._record(None)
        if not (errors := self._compare(batched, self._batch.rows)):
            raise ValueError(
                "no module's result in the batch lines up with its result alone. Check that n "
                "belongs to the model's first input, and that the model returns a row for each "
                "sequence."
            )
        if self._tolerance is None:
            errors = self._excusing_rounding(batched, errors)
        layers = self._by_layer(batched, errors)
        # A part that rfpad runs per sequence is checked by the result of the module around it.
        unlisted = self._unpaired if self._runner.is_exact else set()
        missing = (c for k, c in batched.items() if k not in layers and k[0] not in unlisted)
        skipped = tuple(dict.fromkeys(call.name for call in missing if call.values))
        first = _first_difference(layers)
        if first is None:
            return DependenceReport(tuple(layers.values()), skipped=skipped)
        cause, reason, fix = self._advise(batched, first, layers)
        return DependenceReport(tuple(layers.values()), cause, reason, fix, skipped)

    def _allowed(self, dtype: str) -> float:
        return distance.tolerance(dtype) if self._tolerance is None else self._tolerance

    def _by_layer(self, batched: _Calls, errors: Errors) -> dict[CallKey, LayerError]:
        layers = {key: _worst(errors[key]) for key in batched if key in errors}
        if layers and not list(layers.values())[-1].differs:
            for key in layers:  # The model's result agrees, so it does not use what differs.
                if self._runner.has_optional_results(batched[key].module):
                    layers[key] = errors[key][0].layer
        return layers

    def _excusing_rounding(self, batched: _Calls, errors: Errors) -> Errors:
        """Run the model again only for the evidence that could excuse the first difference."""
        judge, last_bit = RoundingJudge(batched), distance.epsilon(self._runner.input_dtype)

        def excusable_difference() -> LayerError | None:
            layers = self._by_layer(batched, judge.judged(errors))
            first = _first_difference(layers)
            return layers[first] if first and layers[first].error <= judge.most else None

        if excusable_difference():
            keys = {key for key in errors if _differs(errors, key)}
            inputs = self._record(None, inputs_of=keys)
            judge.inputs = self._compare(inputs, self._batch.rows, inputs_of=keys)
        # Some layers amplify rounding errors, as attention with huge scores does.
        if last_bit and (layer := excusable_difference()):
            row = layer.sequence
            judge.noise = self._between(self._record(row), self._record(row, 1 + last_bit))
        return judge.judged(errors)

    def _advise(self, batched: _Calls, first: CallKey, layers: dict[CallKey, LayerError]) -> Advice:
        call, earlier = batched[first], list(batched.values())[: list(batched).index(first) + 1]
        row, given = layers[first].sequence, self._record(None, inputs_of=[first])
        for finished in given.values():
            del finished.values[1:]  # Further arguments, such as lengths, are meant to differ.
        inputs = self._compare(given, [row], inputs_of=[first]).get(first, [])
        before = itertools.takewhile(lambda layer: not layer.differs, layers.values())
        rounded = max((layer.error for layer in before), default=0.0)
        is_moved = any(layer.differs and layer.error > 2 * rounded for layer, _ in inputs)
        caller = call.caller if is_moved else None
        if _differs(self._between(self._record(row), self._record(row, warm=True)), first):
            advice = Advice(
                Cause.OTHER,
                "it draws random numbers or keeps state, so two runs of one sequence differ too.",
                "Switch the noise off, or reset the state before each call, and compare again.",
            )
        else:
            advice = self._runner.advise(Culprit((caller or call).module, earlier))
        if caller is None:
            return advice
        where = f"its input differs already, so look in {printable(caller.name) or 'the model'}"
        return advice._replace(reason=f"{where}: {advice.reason}")

    def _compare(
        self, batched: _Calls, rows: list[int], inputs_of: Collection[CallKey] = ()
    ) -> Errors:
        """Compare the batch's calls with those of each of these rows alone."""
        fits: dict[CallKey, dict[int, dict[int, Fits]]] = collections.defaultdict(dict)
        for row in rows:
            for key, results in self._fits_of_row(batched, row, inputs_of).items():
                for index, own in enumerate(results):
                    if own:
                        fits[key].setdefault(index, {})[row] = own
        return {
            key: [self._error(batched[key], *result) for result in sorted(results.items())]
            for key, results in fits.items()
            if key[0] not in self._unpaired
        }

    def _fits_of_row(
        self, batched: _Calls, row: int, inputs_of: Collection[CallKey]
    ) -> dict[CallKey, list[Fits]]:
        """Run a row alone. Its results are compared as they come, and are not kept."""
        batch, found = self._batch, {}
        locator = SequenceLocator(row, batch.shape, batch.shape_alone(row), batch.side)

        def on_call(key: CallKey, call: FinishedCall) -> None:
            if key in batched:
                found[key] = list(self._fits(locator, batched[key], call))

        alone = self._run(row, on_call, inputs_of=inputs_of).counts
        together = collections.Counter(module for module, _ in batched)
        if not inputs_of:
            self._unpaired.update(each for each in together if together[each] != alone[each])
        return found

    def _between(self, first: _Calls, second: _Calls) -> Errors:
        """Compare two runs of the same sequence alone."""
        locator, errors = SequenceLocator(0, [1], [1]), {}
        for key in first.keys() & second.keys():
            found = enumerate(self._fits(locator, first[key], second[key]))
            errors[key] = [
                self._error(first[key], index, {0: fits}) for index, fits in found if fits
            ]
        return errors

    def _fits(
        self, locator: SequenceLocator, batched: FinishedCall, alone: FinishedCall
    ) -> Iterator[Fits]:
        for together, single in zip(batched.values, alone.values, strict=False):
            yield locator.fits(together.array, single.array, self._allowed(single.dtype))

    def _error(self, call: FinishedCall, index: int, fits: dict[int, Fits]) -> TensorError:
        row, errors = max(errors_by_row(fits).items(), key=lambda item: item[1].max())
        error, kind = float(errors.max()), type(call.module).__name__
        dtype, by_position = call.values[index].dtype, tuple(errors.tolist())
        differs = error > self._allowed(dtype)
        return TensorError(LayerError(call.name, kind, error, row, by_position, differs), dtype)

    def _record(self, row: int | None, scale: float = 1.0, **options: Any) -> _Calls:
        calls: _Calls = {}
        self._run(row, calls.__setitem__, scale, **options)
        return calls

    def _run(
        self,
        row: int | None,
        on_call: Callable[[CallKey, FinishedCall], None],
        scale: float = 1.0,
        *,
        inputs_of: Collection[CallKey] = (),
        warm: bool = False,
    ) -> CallLog:
        """Run from the state that the model was given in, or with `warm` from that after a run."""
        runner = self._runner
        log = CallLog(runner.model, on_call, inputs_of)
        try:
            with runner.state_kept():
                if warm:
                    runner.run(row)
                with Capture(log, runner.model).running(runner.package):
                    runner.run(row, scale)
        except Exception as error:
            if row is not None:
                shape = list(self._batch.shape_alone(row))
                error.add_note(f"batch_dependence was running sequence {row} alone: {shape}")
            raise
        return log


def _worst(results: list[TensorError]) -> LayerError:
    return max((layer for layer, _ in results), key=lambda layer: (layer.differs, layer.error))


def _differs(errors: Errors, key: CallKey) -> bool:
    return any(layer.differs for layer, _ in errors.get(key, ()))


def _first_difference(layers: dict[CallKey, LayerError]) -> CallKey | None:
    return next((key for key, layer in layers.items() if layer.differs), None)
