"""Lining up the calls of two traces, and finding the values in which a pair of them differs."""

import base64
import collections
import contextlib
import functools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from behavior_versions.distance import is_rounding
from rfpad.measure.upgrades.tracing.leaves import CONTAINER
from rfpad.measure.upgrades.tracing.records import (
    CallRecord,
    FunctionRecord,
    Leaves,
    TraceRecord,
    UserCallRecord,
)
from rfpad.measure.upgrades.tracing.rewriting import Site
from rfpad.measure.upgrades.tracing.tracer import CallKey

_ITEM = re.compile(r"\[[^\]]*\]")
_WEAK_FACETS = ("keys", "type", "code")
"""Releases add keys and rename classes all the time, so these count only if nothing else does."""
_UNNAMED = re.compile(r"return|argument\d+|args|self")


class Difference(NamedTuple):
    """One leaf of a value, with its text on each side."""

    path: str
    old: str
    new: str

    @property
    def facet(self) -> str:
        return _ITEM.sub("", self.path).partition(":")[2]

    @property
    def root(self) -> str:
        return re.split(r"[.\[:]", self.path)[0]

    @property
    def name(self) -> str:
        """The last attribute or key on its path."""
        steps = re.split(r"[.\[\]]", self.path.removesuffix(f":{self.facet}"))
        return next((step for step in reversed(steps) if step.isidentifier()), "")

    @property
    def is_state(self) -> bool:
        """It lies in an attribute, which a call that gets the object may never look at."""
        return "." in _ITEM.sub("", self.path)

    @property
    def is_array(self) -> bool:
        return self.old.startswith("#") or self.new.startswith("#")

    @property
    def is_numeric(self) -> bool:
        return self.is_array or self.facet == "dtype" or _number(self.old) is not None

    def is_same_value(self, other: "Difference") -> bool:
        """Many values go from False to True, so short ones must have the same name too."""
        names = {self.name, other.name}
        is_telling = max(len(self.old), len(self.new)) > 5 or any(map(_UNNAMED.fullmatch, names))
        return self[1:] == other[1:] and (is_telling or len(names) == 1)


class Traces:
    """The traces of both sides. Unless `is_exact`, rounding and renaming are no difference."""

    def __init__(self, old: TraceRecord, new: TraceRecord, *, is_exact: bool = False) -> None:
        self.old, self.new, self.is_exact = old, new, is_exact
        olds = dict(keyed_calls(old))
        self.by_key = {
            key: UserPair(self, olds[key], call, key)
            for key, call in keyed_calls(new)
            if key in olds
        }
        self.calls = list(self.by_key.values())

    def differences(self, old: Leaves, new: Leaves, paths: Iterable[str]) -> list[Difference]:
        found = (
            Difference(path, old[path], new[path])
            for path in paths
            if path in old and path in new and old[path] != new[path]
        )
        return [difference for difference in found if self.is_exact or self._counts(difference)]

    def _counts(self, difference: Difference) -> bool:
        if difference.facet == "keys" and not difference.is_state:
            old_keys, new_keys = (set(re.findall("'(.*?)'", text)) for text in difference[1:])
            return not old_keys <= new_keys and not new_keys <= old_keys  # one was renamed
        if CONTAINER in difference[1:]:
            return not difference.is_state and "None" not in difference[1:]
        if difference.facet in _WEAK_FACETS:
            return False
        old, new = _numbers(self.old, difference.old), _numbers(self.new, difference.new)
        shapes = {text.rpartition("#")[0] for text in difference[1:]}
        if old is None or new is None or len(shapes) > 1:
            return True
        # A Python float may well have come out of a float32 tensor.
        return not is_rounding(old, new, old.dtype.name if difference.is_array else "float32")


class Pair:
    """One call, as it went on each side."""

    def __init__(self, traces: Traces, old: CallRecord, new: CallRecord) -> None:
        self.traces, self.old, self.new = traces, old, new

    @functools.cached_property
    def inputs(self) -> list[Difference]:
        old, new = self.old["inputs"], self.new["inputs"]
        return self.traces.differences(old, new, new)

    @functools.cached_property
    def defaults(self) -> list[Difference]:
        """The arguments that differ because their default does."""
        names = set(self.old["defaults"]) & set(self.new["defaults"])
        return [difference for difference in self.inputs if difference.root in names]

    @property
    def data(self) -> list[Difference]:
        """What differs in the arrays, numbers and texts that the caller passed."""
        return [d for d in self.inputs if not d.is_state and d not in self.defaults]

    @property
    def state(self) -> list[Difference]:
        return [d for d in self.inputs if d.is_state and d not in self.defaults]

    @functools.cached_property
    def outputs(self) -> list[Difference]:
        """What differs in its result and in what it changed, but for state that it passed on."""
        old, new = (call["inputs"] | call["outputs"] for call in (self.old, self.new))
        found = self.traces.differences(old, new, self.new["outputs"] | self.old["outputs"])
        inherited = {(d.name, d.old, d.new) for d in self.state}
        return [d for d in found if not d.is_state or (d.name, d.old, d.new) not in inherited]

    @property
    def locals(self) -> list[Difference]:
        old, new = self.old.get("locals", {}), self.new.get("locals", {})
        return self.traces.differences(old, new, new)

    @property
    def functions(self) -> tuple[FunctionRecord, FunctionRecord] | None:
        old, new = self.old["function"], self.new["function"]
        if old is None or new is None:
            return None
        return self.traces.old["functions"][old], self.traces.new["functions"][new]

    @functools.cached_property
    def children(self) -> list["Pair"]:
        """The outermost calls in it of functions that it calls on both sides.

        A function that only one release has is looked through, so a refactoring does no harm.
        """
        old, new = (self.old, self.traces.old), (self.new, self.traces.new)
        shared = _keys_below(*old) & _keys_below(*new)
        olds = dict(_numbered(*old, shared))
        return [
            Pair(self.traces, olds[key], call)
            for key, call in _numbered(*new, shared)
            if key in olds
        ]

    def names_read(self, *, with_children: bool = False) -> set[str]:
        """The names in its own code, and in the code that it runs apart from its `children`."""
        return {
            name
            for side in self.functions_run(with_children=with_children)
            for function in side
            for name in (*function["names"], *function["parameters"] * with_children)
        }

    def functions_run(self, *, with_children: bool) -> list[list[FunctionRecord]]:
        """On each side, its own function and all that ran within it."""
        paired = {id(call) for pair in self.children for call in (pair.old, pair.new)}
        sides = []
        for root, trace in ((self.old, self.traces.old), (self.new, self.traces.new)):
            indices, calls = set(), [root]
            while calls:
                call = calls.pop()
                indices |= {call["function"], *call.get("helpers", ())}
                calls += [
                    c for c in call.get("children", ()) if with_children or id(c) not in paired
                ]
            sides.append([trace["functions"][index] for index in indices if index is not None])
        return sides


class UserPair(Pair):
    """A call or an operator in the user's code."""

    old: UserCallRecord
    new: UserCallRecord

    def __init__(
        self, traces: Traces, old: UserCallRecord, new: UserCallRecord, key: CallKey
    ) -> None:
        super().__init__(traces, old, new)
        self.key, self.name = key, new["name"]
        self.site = Site(*traces.new["sites"][new["site"]])
        self.package = self.name.partition(".")[0]
        self.is_pythons = self.package in sys.stdlib_module_names
        self.newly_raises = "raised" in new and "raised" not in old


def merged(main: TraceRecord, workers: Sequence[TraceRecord]) -> TraceRecord:
    """One trace of all processes. The workers' calls come first, as their results do."""
    whole = TraceRecord(sites=[], functions=[], calls=[], samples={})
    for trace in (*workers, main):
        offset = len(whole["functions"])
        calls: list[CallRecord] = list(trace["calls"])
        while calls:
            call = calls.pop()
            call["function"] = None if call["function"] is None else call["function"] + offset
            call["helpers"] = [index + offset for index in call.get("helpers", ())]
            calls += call.get("children", ())
        for user_call in trace["calls"]:
            user_call["site"] += len(whole["sites"])
        whole["sites"] += trace["sites"]
        whole["functions"] += trace["functions"]
        whole["calls"] += trace["calls"]
        whole["samples"] |= trace["samples"]
    return whole


def keyed_calls(trace: TraceRecord) -> Iterator[tuple[CallKey, UserCallRecord]]:
    for call in trace["calls"]:
        file, node = trace["sites"][call["site"]][:2]
        yield (file, node, call["occurrence"]), call


def remove_noise(trace: TraceRecord, again: TraceRecord) -> None:
    """Drop the values of a trace that are different in a second trace of the same side."""
    pairs: list[Pair] = list(Traces(trace, again).calls)
    while pairs:
        pair = pairs.pop()
        pairs += pair.children
        noisy = pair.inputs, pair.outputs, pair.locals
        for difference in (*noisy[0], *noisy[1]):
            pair.old["inputs"].pop(difference.path, None)
        for difference in noisy[1]:
            pair.old["outputs"].pop(difference.path, None)
        for difference in noisy[2]:
            del pair.old["locals"][difference.path]


def _key(call: CallRecord, trace: TraceRecord) -> str:
    return "" if call["function"] is None else trace["functions"][call["function"]]["key"]


def _keys_below(call: CallRecord, trace: TraceRecord) -> set[str]:
    keys, calls = set(), list(call.get("children", ()))
    while calls:
        keys.add(_key(child := calls.pop(), trace))
        calls += child["children"]
    return keys


def _numbered(
    call: CallRecord, trace: TraceRecord, keys: set[str]
) -> Iterator[tuple[tuple[str, int], CallRecord]]:
    counts: collections.Counter[str] = collections.Counter()
    calls: list[CallRecord] = call.get("children", [])[::-1]
    while calls:
        if (key := _key(child := calls.pop(), trace)) in keys:
            yield (key, counts[key]), child
            counts[key] += 1
        else:
            calls += child["children"][::-1]


def _number(text: str) -> float | None:
    with contextlib.suppress(ValueError):
        return float(text)
    return None


def _numbers(trace: TraceRecord, text: str) -> Any:
    """The floats behind a leaf's text, or None if it is nothing that rounding could move."""
    if text in trace["samples"]:
        dtype, content = trace["samples"][text]
        return np.frombuffer(base64.b64decode(content), dtype)
    number = None if text.lstrip("-").isdigit() else _number(text)
    return None if number is None else np.array([number])


def shared_values(some: Sequence[Difference], others: Sequence[Difference]) -> list[Difference]:
    """Those of `some` that are among the `others`, under whatever path."""
    by_value = collections.defaultdict(list)
    for other in others:
        by_value[other[1:]].append(other)
    return [one for one in some if any(map(one.is_same_value, by_value.get(one[1:], ())))]
