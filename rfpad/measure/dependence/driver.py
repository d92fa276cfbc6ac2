"""Running a batch and then each of its sequences alone, and comparing every module."""

import collections
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from behavior_versions.errors import printable
from rfpad.measure.capture import Capture
from rfpad.measure.dependence.batch import PaddedBatch
from rfpad.measure.dependence.calls import CallKey, CallLog, FinishedCall
from rfpad.measure.dependence.layouts import Fits, SequenceLocator, errors_by_row
from rfpad.measure.dependence.report import Cause, DependenceReport, LayerError
from rfpad.measure.rounding import epsilon, rounding

_MOST_AMPLIFIED = 100
"""How many times the usual rounding error a layer may be excused for."""
_NOISE_MARGIN = 8

_Calls = dict[CallKey, FinishedCall]
_Errors = dict[CallKey, list[LayerError]]
"""For each call, the error of each of its results that could be compared."""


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
        self._coarsest = 0.0
        """The machine epsilon of the coarsest float type in the batch's run."""
        self._unpaired: set[int] = set()
        """The modules whose calls cannot be paired, since a sequence alone has another number."""

    def report(self) -> DependenceReport:
        batched = self._record(None)
        dtypes = {value.dtype for call in batched.values() for value in call.values}
        self._coarsest = max(map(epsilon, dtypes), default=0.0)
        layers = self._by_layer(batched, self._compare(batched, self._batch.rows))
        if not layers:
            raise ValueError(
                "no module's result in the batch lines up with its result alone. Check that n "
                "belongs to the model's first input, and that the model returns a row for each "
                "sequence."
            )
        if self._tolerance is None:
            layers = self._excusing_amplified_rounding(layers)
        # A part that rfpad runs per sequence is checked by the result of the module around it.
        unlisted = self._unpaired if self._runner.is_exact else set()
        missing = (c for k, c in batched.items() if k not in layers and k[0] not in unlisted)
        skipped = tuple(dict.fromkeys(call.name for call in missing if call.values))
        first = _first_difference(layers)
        if first is None:
            return DependenceReport(tuple(layers.values()), skipped=skipped)
        cause, reason, fix = self._advise(batched, first, layers[first].sequence)
        return DependenceReport(tuple(layers.values()), cause, reason, fix, skipped)

    @property
    def _allowed(self) -> float:
        return rounding(self._coarsest) if self._tolerance is None else self._tolerance

    def _by_layer(self, batched: _Calls, errors: _Errors) -> dict[CallKey, LayerError]:
        layers = {key: _worst(errors[key]) for key in batched if key in errors}
        if layers and not list(layers.values())[-1].differs:
            for key in layers:  # The model's result agrees, so it does not use what differs.
                if self._runner.has_optional_results(batched[key].module):
                    layers[key] = errors[key][0]
        return layers

    def _excusing_amplified_rounding(
        self, layers: dict[CallKey, LayerError]
    ) -> dict[CallKey, LayerError]:
        """Some layers amplify rounding errors, as attention with huge scores does.

        So a small difference counts only if changing the input's last bit has much less effect.
        """
        first, most = _first_difference(layers), _MOST_AMPLIFIED * self._allowed
        last_bit = epsilon(self._runner.input_dtype)
        if first is None or layers[first].error > most or not last_bit:
            return layers
        row = layers[first].sequence
        noise = self._between(self._record(row), self._record(row, 1 + last_bit))
        allowed = {
            key: min(most, _NOISE_MARGIN * _worst(each).error) for key, each in noise.items()
        }
        return {
            key: layer._replace(differs=layer.differs and layer.error > allowed.get(key, 0))
            for key, layer in layers.items()
        }

    def _advise(self, batched: _Calls, first: CallKey, row: int) -> Advice:
        call, earlier = batched[first], list(batched.values())[: list(batched).index(first) + 1]
        inputs = self._compare(self._record(None, input_of=first), [row], input_of=first)
        caller = call.caller if _differs(inputs, first) else None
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
        self, batched: _Calls, rows: list[int], input_of: CallKey | None = None
    ) -> _Errors:
        """Compare the batch's calls with those of each of these rows alone."""
        fits: dict[CallKey, dict[int, dict[int, Fits]]] = collections.defaultdict(dict)
        for row in rows:
            for key, results in self._fits_of_row(batched, row, input_of).items():
                for index, own in enumerate(results):
                    if own:
                        fits[key].setdefault(index, {})[row] = own
        return {
            key: [self._error(batched[key], by_row) for _, by_row in sorted(results.items())]
            for key, results in fits.items()
            if key[0] not in self._unpaired
        }

    def _fits_of_row(
        self, batched: _Calls, row: int, input_of: CallKey | None
    ) -> dict[CallKey, list[Fits]]:
        """Run a row alone. Its results are compared as they come, and are not kept."""
        batch, found = self._batch, {}
        locator = SequenceLocator(row, batch.shape, batch.shape_alone(row), batch.side)

        def on_call(key: CallKey, call: FinishedCall) -> None:
            if key in batched:
                found[key] = list(self._fits(locator, batched[key], call))

        alone = self._run(row, on_call, input_of=input_of).counts
        together = collections.Counter(module for module, _ in batched)
        if input_of is None:
            self._unpaired.update(each for each in together if together[each] != alone[each])
        return found

    def _between(self, first: _Calls, second: _Calls) -> _Errors:
        """Compare two runs of the same sequence alone."""
        locator, errors = SequenceLocator(0, [1], [1]), {}
        for key in first.keys() & second.keys():
            if found := [each for each in self._fits(locator, first[key], second[key]) if each]:
                errors[key] = [self._error(first[key], {0: each}) for each in found]
        return errors

    def _fits(
        self, locator: SequenceLocator, batched: FinishedCall, alone: FinishedCall
    ) -> Iterator[Fits]:
        for together, single in zip(batched.values, alone.values, strict=False):
            yield locator.fits(together.array, single.array, self._allowed)

    def _error(self, call: FinishedCall, fits: dict[int, Fits]) -> LayerError:
        row, errors = max(errors_by_row(fits).items(), key=lambda item: item[1].max())
        error, kind = float(errors.max()), type(call.module).__name__
        return LayerError(
            call.name, kind, error, row, tuple(errors.tolist()), error > self._allowed
        )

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
        input_of: CallKey | None = None,
        warm: bool = False,
    ) -> CallLog:
        """Run from the state that the model was given in, or with `warm` from that after a run."""
        runner = self._runner
        log = CallLog(runner.model, on_call, input_of)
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


def _worst(errors: list[LayerError]) -> LayerError:
    return max(errors, key=lambda each: each.error)


def _differs(errors: _Errors, key: CallKey) -> bool:
    return any(each.differs for each in errors.get(key, ()))


def _first_difference(layers: dict[CallKey, LayerError]) -> CallKey | None:
    return next((key for key, layer in layers.items() if layer.differs), None)
