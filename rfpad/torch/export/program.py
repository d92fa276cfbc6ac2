"""Turns a model into a function of a padded batch and its lengths."""

import functools
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from behavior_versions.errors import printable
from rfpad.core.settings import SETTING
from rfpad.histories import Behavior
from rfpad.torch.export.graph import Graph, Value
from rfpad.torch.export.isolation import isolated
from rfpad.torch.export.refusal import NAME_THE_AXES, CannotFollowError, RefusedError, refused
from rfpad.torch.export.sizes.domain import Flags, Samples
from rfpad.torch.export.sizes.evaluation import ON_TENSORS, Evaluator
from rfpad.torch.export.sizes.formulas import Term, both, either, varies
from rfpad.torch.export.tensors import Traced
from rfpad.torch.export.tracing import Tracer
from rfpad.torch.export.watching import Watch, is_setting
from rfpad_torch import internals

Settings = tuple[tuple[str, Any], ...]

_MOST_TRACES = 8
_FAR = 4096
"""A branch that only longer inputs take, such as growing a table of positions, becomes a limit."""


@dataclass(frozen=True)
class Program:
    run: Callable[..., Any]
    """`(None, model, constants, x, n)` gives the leaves of the output, and their lengths."""
    constants: tuple[Tensor, ...]
    structure: Any
    check: Callable[..., Tensor]
    """`(None, n)`, with the padded sizes as the last row of `n`, gives `[conditions, rows]`."""
    conditions: tuple[str, ...]
    own_gradient: str
    is_repeatable: bool
    settings: tuple[Settings, ...]
    """Those of each module when it was traced."""
    behavior: Behavior
    """The one that rfpad's functions had by default."""
    watch: Watch


def settings_of(module: nn.Module) -> Settings:
    """The numbers, names and flags among a module's attributes, such as a dropout rate."""
    return tuple((name, value) for name, value in vars(module).items() if is_setting(value))


class _ModelError(Exception):
    """The model itself failed during a trace. The argument is the place."""

    def refusal(self, when: str) -> RefusedError:
        kind, text = type(self.__cause__).__name__, str(self.__cause__).strip().split("\n")[0]
        return refused(self.args[0], f"{when} it raises {kind}: {printable(text)}")


class _Trace:
    """One run of the model, at the lengths of one sample."""

    def __init__(
        self, model: nn.Module, like: Tensor, axes: Sequence[int], samples: Samples, hint: int
    ) -> None:
        self.tracer = Tracer(model, samples, hint, axes, like)
        self.domain, self.builder = self.tracer.domain, self.tracer.builder
        self._like, self._axes = like, axes

    def run(self, rows: int | None = None) -> None:
        """Trace one input of symbolic size, or a batch of so many rows just for its shapes."""
        b, domain, like = self.builder, self.domain, self._like
        shape: list[Term] = [rows or 1, *like.shape[1:]]
        for axis, size in zip(self._axes, domain.samples.lengths, strict=True):
            shape[axis] = domain.hint(size) if rows else domain.extent(size)
        value = Value(shape, like.dtype, **{"shared" if rows else "folded": b.x})
        meta = torch.empty([*map(domain.hint, shape)], dtype=like.dtype, device="meta")
        x = Traced(b.filled(value), meta, like.device, domain)
        try:
            with isolated(self.tracer):
                self.leaves, self.structure = internals.flatten(self.tracer.run(x))
        except RefusedError:
            raise
        except (CannotFollowError, Exception) as error:
            place = self.tracer.places(reversed([*traceback.walk_tb(error.__traceback__)]))
            if isinstance(error, CannotFollowError):
                raise refused(place, *error.args) from None
            raise _ModelError(place) from error

    def finish(self, batched: "_Trace") -> str:
        """Return the outputs as the model would for a batch. Give the source of the graph."""
        if batched.structure != self.structure:
            raise self._refuse_output("has another structure for a batch than for one input")
        pairs = [self._output(*each) for each in zip(self.leaves, batched.leaves, strict=True)]
        self.builder.finish(([y for y, _ in pairs], [n for _, n in pairs]))
        for step in self.builder.steps():
            if "unavailable" in step.meta:
                raise refused(*step.meta["unavailable"])
        return self.builder.source()

    def _output(self, leaf: Any, of_two: Any) -> tuple[Any, Any]:
        if leaf is None or (type(leaf) in (bool, int, float, str) and leaf == of_two):
            return leaf, None
        if not isinstance(leaf, Tensor):
            raise self._refuse_output(
                f"holds an object of type {type(leaf).__name__}, which has no row for each input",
                "Return tensors only. In transformers, set model.config.use_cache = False.",
            )
        b, value = self.builder, self.tracer.value(leaf)
        one, two = self._sizes_at_example(value), list(of_two.shape)
        if one == two and value.shared is not None:
            return value.shared, None
        value = b.filled(value)
        sizes = [b.lengths(value.shape[axis]) for axis in value.ragged()]
        lengths = (
            b.call(torch.stack, sizes, 1) if len(sizes) > 1 else sizes[0].clone() if sizes else None
        )
        for axis in range(len(two)):
            before, size, after = two[:axis], two[axis], two[axis + 1 :]
            if size == 2 and one == [*before, 1, *after] and value.shape[axis] == 1:
                return b.all_rows(value).squeeze(axis + 1).movedim(0, axis).contiguous(), lengths
            if size == 2 and one == [*before, *after]:  # as after squeeze()
                return b.all_rows(value).movedim(0, axis).contiguous(), lengths
        raise self._refuse_output(
            f"has a tensor of shape {one} for one input and {two} for two, so it has no row for "
            "each input",
            "Compute a loss, or a score across inputs, outside of the model.",
        )

    def _sizes_at_example(self, value: Value) -> list[int]:
        return [int(self.domain.samples(size)[0]) for size in value.shape]

    def _refuse_output(self, what: str, *advice: str) -> RefusedError:
        return refused(self.tracer.places(()), f"its output {what}", *advice)

    @property
    def path(self) -> Term:
        """The condition under which the model's Python code does what it did in this trace."""
        return functools.reduce(both, self.domain.answers, True)


def build(model: nn.Module, like: Tensor, axes: Sequence[int]) -> Program:
    """Trace the model as it is now, for inputs with the sizes, type and device of `like`."""
    samples = Samples([like.shape[axis] for axis in axes])
    new_trace = functools.partial(_Trace, model, like, axes, samples)
    first, batched = new_trace(0), new_trace(0)
    watch = Watch()
    try:
        with watch.noting_code():
            first.run()
    except _ModelError as error:
        raise error.refusal("with a symbolic size") from error.__cause__
    try:
        batched.run(rows=2)
    except _ModelError as error:
        raise error.refusal("on a batch of two") from error.__cause__
    source = first.finish(batched)

    def retrace(sample: int) -> tuple[_Trace, bool | None]:
        """The trace at other lengths, and if the model does not fail, whether it is the same."""
        trace = new_trace(sample)
        try:
            trace.run()
            return trace, trace.finish(batched) == source and _same_constants(first, trace)
        except _ModelError as error:
            # Other errors may come from a symbolic size, and do not show that the model fails.
            is_rejection = isinstance(error.__cause__, ValueError | AssertionError | RuntimeError)
            return trace, None if is_rejection else False
        except RefusedError:
            return trace, False

    conditions = _explore(first, retrace)
    check, texts = _checks(first, conditions)
    tracer = first.tracer
    watch.start(model)
    return Program(
        first.builder.function(),
        tuple(tracer.constants),
        first.structure,
        check,
        texts,
        tracer.own_gradient,
        tracer.is_repeatable,
        tuple(map(settings_of, model.modules())),
        SETTING.current(),
        watch,
    )


def _same_constants(a: _Trace, b: _Trace) -> bool:
    pairs = zip(a.tracer.constants, b.tracer.constants, strict=True)
    return all(x is y or (x.dtype == y.dtype and torch.equal(x, y)) for x, y in pairs)


def _explore(
    first: _Trace, retrace: Callable[[int], tuple[_Trace, bool | None]]
) -> dict[Term, str]:
    """Trace the other side of each question about a size, and return what a call must meet.

    A question is harmless if the other side gives the same graph, or if the model raises there.
    """
    domain, samples = first.domain, first.domain.samples
    conditions: dict[Term, str] = dict(domain.requirements)
    covered: Term = first.path
    unexplored: Flags = domain.valid & ~samples(covered)
    # Many models treat an axis of one cell specially. That becomes a limit and not a refusal.
    is_edge = np.any([samples(size) <= 1 for size in domain.extents], axis=0)
    is_edge |= samples.points.max(1) > max(_FAR, *samples.points[0])
    distance = np.abs(samples.points - samples.points[0]).sum(1)
    for attempt in range(_MOST_TRACES + 1):
        if not unexplored.any():
            break
        candidates = np.flatnonzero(unexplored)
        sample = min(candidates.tolist(), key=lambda each: (is_edge[each], distance[each]))
        trace, is_same = retrace(sample) if attempt < _MOST_TRACES else (first, False)
        if is_same:
            extra = [each for each in trace.domain.requirements if each not in conditions]
            covered = either(covered, functools.reduce(both, extra, trace.path))
        elif is_same is not None and not is_edge[sample]:
            question = next(each for each in domain.answers if not samples(each)[sample])
            raise refused(
                domain.answers[question], f"it branches on a size, by asking if {question}"
            )
        unexplored = unexplored & ~samples(trace.path)
        unexplored[sample] = False
    if varies(covered):
        taken = domain.valid & samples(covered)
        limits = [each for each in domain.answers if not samples(each)[domain.valid & ~taken].all()]
        conditions[covered] = domain.answers[(limits or [*domain.answers])[0]]
        if (np.ptp(samples.points[taken], axis=0) == 0).any():
            reason = f"it takes only one size, by asking if {limits[0]}"
            raise refused(conditions[covered], reason, NAME_THE_AXES)
    return conditions


def _checks(trace: _Trace, conditions: dict[Term, str]) -> tuple[Any, tuple[str, ...]]:
    """The function that tests the conditions, and a text for each."""
    graph = Graph("n")
    [n], lengths = graph.arguments, trace.domain.samples.lengths
    values = Evaluator([n[:, column] for column in range(len(lengths))], ON_TENSORS)
    tests = {f"{each} >= 1": values(each) >= 1 for each in lengths}
    for size in trace.domain.extents:
        tests[f"{size} to be at most its value for the padded size"] = (
            values(size) <= values(size)[-1]
        )
    for condition, place in conditions.items():
        tests[f"{condition}, for {place}"] = values(condition)
    graph.finish(graph.call(torch.stack, list(tests.values())))
    return graph.function(), tuple(tests)
