"""Turns a model into a function of a padded batch and its lengths."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from behavior_versions.errors import printable
from rfpad.histories import Behavior
from rfpad.settings import SETTING
from rfpad.torch.export import calls, outputs
from rfpad.torch.export.arguments import Signature
from rfpad.torch.export.graph import Graph, Value
from rfpad.torch.export.isolation import isolated
from rfpad.torch.export.provenance import Sources
from rfpad.torch.export.refusal import NAME_THE_AXES, CannotFollowError, RefusedError, Site, refused
from rfpad.torch.export.sizes.domain import Flags, Samples
from rfpad.torch.export.sizes.evaluation import ON_TENSORS, Evaluator
from rfpad.torch.export.sizes.formulas import Term, both, either, varies
from rfpad.torch.export.tensors import Traced
from rfpad.torch.export.tracing import Tracer
from rfpad.torch.export.watching import Code, Watch
from rfpad_torch import internals

_MOST_TRACES = 8
_FAR = 4096
"""A branch that only longer inputs take, such as growing a table of positions, becomes a limit."""


@dataclass(frozen=True)
class Program:
    run: Callable[..., Any]
    """`(None, model, constants, tensors, n)` gives the leaves of the output, and their lengths."""
    constants: tuple[Tensor, ...]
    structure: Any
    check: Callable[..., Tensor]
    """`(None, n)`, with the padded sizes as the last row of `n`, gives `[conditions, rows]`."""
    conditions: tuple[str, ...]
    own_gradient: str
    is_repeatable: bool
    behavior: Behavior
    """The one that rfpad's functions had by default."""
    watch: Watch


class _ModelError(Exception):
    """The model itself failed during a trace. The argument is the place."""

    def refusal(self, when: str) -> RefusedError:
        kind, text = type(self.__cause__).__name__, str(self.__cause__).strip().split("\n")[0]
        error = refused(self.args[0], f"{when} it raises {kind}: {printable(text)}")
        error.is_misfit = self.is_rejection
        return error

    @property
    def is_rejection(self) -> bool:
        """Other errors may come from a symbolic size, and do not show that the model fails."""
        return isinstance(self.__cause__, ValueError | AssertionError | RuntimeError | IndexError)


class _Traces:
    """What all traces of one model share."""

    def __init__(self, model: nn.Module, signature: Signature) -> None:
        self.model, self.signature = model, signature
        self.samples = Samples([signature.arguments[0].shape[axis] for axis in signature.axes])
        self.code, self.watch = Code(), Watch(model)
        self.drawn_once: Collection[tuple[Site, int]] = ()
        self._batches: dict[int, _Trace] = {}

    def batch(self, rows: int) -> "_Trace":
        """The stock model's call on so many rows."""
        if rows not in self._batches:
            trace = _Trace(self, 0, rows)
            try:
                trace.run()
            except _ModelError as error:
                raise error.refusal(f"on a batch of {rows}") from error.__cause__
            self._batches[rows] = trace
        return self._batches[rows]

    def look_at_batches(self) -> None:
        """Find out what the model does for several rows, which a trace of one cannot show."""
        two = self.batch(2).calls
        if len(self.signature.arguments) > 1:
            self.batch(3)  # An argument may fit two rows by chance.
        if two.has_draws:
            self.drawn_once = calls.drawn_once(two, self.batch(3).calls)
        if any(module.training for module in self.model.modules()):
            one, three = self.batch(1), self.batch(3)
            if (site := calls.special_for_one_row(one.calls, two, three.calls)) is not None:
                raise refused(
                    one.tracer.places.of_site(site),
                    "in training it asks whether the batch has more than one row, and a trace "
                    "shows it one",
                    "Remove that test. If you do not train, call model.eval() first.",
                )


class _Trace:
    """One run of the model: on one input at the lengths of a sample, or on a batch of rows."""

    def __init__(self, traces: _Traces, hint: int, rows: int | None = None) -> None:
        self._traces, self._signature, self._rows = traces, traces.signature, rows
        device = self._signature.devices[0]
        self.tracer = Tracer(traces.model, traces.samples, hint, self._signature.axes, device)
        self.tracer.is_batch, self.tracer.drawn_once = rows is not None, traces.drawn_once
        self.domain, self.builder = self.tracer.domain, self.tracer.builder
        self._nodes = [self.builder.tensors[i] for i in range(len(self._signature.arguments))]

    def _stand_in(self, index: int) -> Traced:
        b, domain, rows = self.builder, self.domain, self._rows
        argument, dtype = self._signature.arguments[index], self._signature.dtypes[index]
        shape: list[Term] = [
            size if rows or column is None else domain.extent(domain.samples.lengths[column])
            for size, column in zip(argument.shape, argument.columns, strict=True)
        ]
        shape = [rows or 1, *shape[1:]] if argument.is_per_row else shape
        node = self._nodes[index]
        if rows or not (argument.is_per_row or argument.is_cropped):
            value = Value(shape, dtype, shared=node)
        elif argument.is_per_row:
            value = b.filled(Value(shape, dtype, folded=node))
        else:
            value = b.filled(Value(shape, dtype, rows=node.unsqueeze(0)))
        value.sources = Sources.MASK if index or dtype == torch.bool else Sources.INPUT
        value.sources |= Sources.EARLIER_CALL if rows else value.sources
        meta = torch.empty([*map(domain.hint, shape)], dtype=dtype, device="meta")
        return Traced(value, meta, self._signature.devices[index], domain)

    def run(self) -> None:
        self._arguments = [*map(self._stand_in, range(len(self._signature.arguments)))]
        code = self._traces.code
        try:
            with isolated(self.tracer, self._traces.watch):
                with contextlib.nullcontext() if self._rows else code.noted():
                    output = self.tracer.run(self._arguments)
                self.leaves, self.structure = internals.flatten(output)
                self.calls = self.tracer.calls
                if self._rows == 2:
                    self._refuse_memory()
        except RefusedError:
            raise
        except (CannotFollowError, Exception) as error:
            place = self.tracer.places(reversed([*traceback.walk_tb(error.__traceback__)]))
            # An interrupted checkpoint of torch 2.6 keeps its hooks on until its frame is gone.
            traceback.clear_frames(error.__traceback__)
            if isinstance(error, CannotFollowError):
                raise refused(place, *error.args) from None
            raise _ModelError(place) from error

    def _refuse_memory(self) -> None:
        """Call the model again, to see whether that call depends on the first."""
        arguments = [*map(self._stand_in, range(len(self._arguments)))]
        for argument in arguments:
            argument.value.sources &= ~Sources.EARLIER_CALL
        leaves = internals.flatten(self.tracer.run(arguments))[0]
        values = [self.tracer.value(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        site = calls.changed_on_second_run(self.calls, self.tracer.calls)
        if site is not None or any(Sources.EARLIER_CALL in value.sources for value in values):
            raise refused(
                self.tracer.places.of_site(site or ()),
                "a call uses what the call before it left behind, which a graph would freeze",
                "Pass that state in as an argument, and return the new one.",
            )

    def finish(self) -> str:
        """Return the outputs as the model would for a batch. Give the source of the graph."""
        b, batch = self.builder, self._traces.batch(2)
        if batch.structure != self.structure:
            raise self._refuse_output("has another structure for a batch than for one input")
        pairs = [self._output(index) for index in range(len(self.leaves))]
        self._check_fill()
        for index, argument in enumerate(self._signature.arguments):
            if self._arguments[index].writes:
                self._write(index, argument.name, argument.is_per_row)
        b.finish(([y for y, _ in pairs], [n for _, n in pairs]))
        for step in b.steps():
            if "unavailable" in step.meta:
                raise refused(*step.meta["unavailable"])
        return b.source()

    def _write(self, index: int, name: str, is_per_row: bool) -> None:
        b, value = self.builder, self._arguments[index].value
        if is_per_row:
            outputs.write_back(b, self._nodes[index], value)
        elif value.shared is not None:
            b.write_last(self._nodes[index], value.shared)
        else:
            reason = f"it writes something of one input into {name}, which all inputs share"
            raise refused(self.tracer.places(()), reason)

    def _check_fill(self) -> None:
        fill, tensors = self._signature.fill, (x for x in self.leaves if isinstance(x, Tensor))
        ragged = [value for value in map(self.tracer.value, tensors) if value.ragged()]
        if ragged and isinstance(fill, list) and not any(outputs.takes(fill, x) for x in ragged):
            raise ValueError(
                f"fill has {len(fill)} numbers, but no ragged result has an axis of that size."
            )

    def _output(self, index: int) -> tuple[Any, Any]:
        leaf, of_two = self.leaves[index], self._traces.batch(2).leaves[index]
        if leaf is None or (type(leaf) in (bool, int, float, str) and leaf == of_two):
            return leaf, None
        if not isinstance(leaf, Tensor):
            raise self._refuse_output(
                f"holds an object of type {type(leaf).__name__}, which has no row for each input",
                "Return tensors only. In transformers, set model.config.use_cache = False.",
            )
        b, value = self.builder, self.tracer.value(leaf)
        one, two = [int(self.domain.samples(size)[0]) for size in value.shape], list(of_two.shape)
        if one == two and value.shared is not None:
            return value.shared, None
        axes = outputs.batch_axes(one, two)
        if len(axes) > 1:  # Another axis has two cells too.
            axes = [a for a in axes if self._traces.batch(3).leaves[index].shape[a] == 3]
        if not axes or (value.rank == len(two) and value.shape[axes[0]] != 1):
            raise self._refuse_output(
                f"has a tensor of shape {one} for one input and {two} for two, so it has no row "
                "for each input",
                "Compute a loss, or a score across inputs, outside of the model.",
            )
        padded = outputs.with_padding(b, value, self._signature.fill)
        return outputs.with_batch_on(b, padded, axes[0], of_two), outputs.lengths_of(b, value)

    def _refuse_output(self, what: str, *advice: str) -> RefusedError:
        return refused(self.tracer.places(()), f"its output {what}", *advice)

    @property
    def path(self) -> Term:
        """The condition under which the model's Python code does what it did in this trace."""
        return functools.reduce(both, self.domain.answers, True)


def build(model: nn.Module, signature: Signature) -> Program:
    """Trace the model as it is now."""
    traces, problem = _Traces(model, signature), None
    try:
        traces.look_at_batches()
    except RefusedError as error:
        problem = error  # The trace with symbols may name its cause better.
    first = _Trace(traces, 0)
    try:
        first.run()
    except _ModelError as error:
        raise error.refusal("with a symbolic size") from error.__cause__
    except RefusedError as error:
        error.is_misfit |= problem is not None and problem.is_misfit
        raise
    if problem is not None:
        raise problem
    if traces.code.opens_file:
        raise refused(
            first.tracer.places(()),
            f"it opens a file at {traces.code.opens_file}, whose content a graph would freeze",
            "Read the file before you call with_lengths, and keep its content in the model.",
        )
    source = first.finish()

    def retrace(sample: int) -> tuple[_Trace, bool | None]:
        """The trace at other lengths, and if the model does not fail, whether it is the same."""
        trace = _Trace(traces, sample)
        try:
            trace.run()
            return trace, trace.finish() == source and _same_constants(first, trace)
        except _ModelError as error:
            return trace, None if error.is_rejection else False
        except RefusedError:
            return trace, False

    conditions = _explore(first, retrace)
    check, texts = _checks(first, conditions)
    tracer = first.tracer
    return Program(
        first.builder.function(),
        tuple(tracer.constants),
        first.structure,
        check,
        texts,
        tracer.own_gradient,
        tracer.is_repeatable,
        SETTING.current(),
        Watch(model, traces.code, tracer.constants),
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
    unexplored: Flags = domain.elsewhere.copy()
    # Many models treat an axis of one cell specially. That becomes a limit and not a refusal.
    is_edge = np.any([samples(size) <= 1 for size in domain.extents], axis=0)
    is_edge |= samples.points.max(1) > max(_FAR, *samples.points[0])
    distance = np.abs(samples.points - samples.points[0]).sum(1)
    for attempt in range(_MOST_TRACES + 1):
        if not unexplored.any():
            break
        candidates = np.flatnonzero(unexplored)
        sample = min(candidates.tolist(), key=lambda point: (is_edge[point], distance[point]))
        trace, is_same = retrace(sample) if attempt < _MOST_TRACES else (first, False)
        if is_same:
            extra = [
                condition for condition in trace.domain.requirements if condition not in conditions
            ]
            covered = either(covered, functools.reduce(both, extra, trace.path))
        elif is_same is not None and not is_edge[sample]:
            question = next(answer for answer in domain.answers if not samples(answer)[sample])
            raise refused(
                domain.answers[question], f"it branches on a size, by asking if {question}"
            )
        unexplored = unexplored & (trace.domain.elsewhere if trace is not first else True)
        unexplored[sample] = False
    if varies(covered):
        taken = domain.valid & samples(covered)
        limits = [
            answer for answer in domain.answers if not samples(answer)[domain.valid & ~taken].all()
        ]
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
    tests = {f"{length} >= 1": values(length) >= 1 for length in lengths}
    for size in trace.domain.extents:
        tests[f"{size} to be at most its value for the padded size"] = (
            values(size) <= values(size)[-1]
        )
    for condition, place in conditions.items():
        tests[f"{condition}, for {place}"] = values(condition)
    graph.finish(graph.call(torch.stack, list(tests.values())))
    return graph.function(), tuple(tests)
