"""Deciding which call, and which of its tensors, in one snapshot stands for which in the other."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from rfpad.measure.snapshots.records import TensorRecord
from rfpad.measure.snapshots.storage import ModelRun, RecordedCall, Snapshot, Tensors

T = TypeVar("T")


def outermost_runs(old: Snapshot, new: Snapshot) -> tuple[list[ModelRun], list[ModelRun]]:
    """The calls whose outputs are results. A method that returns nothing stands for its calls."""
    runs = [
        [step for run in side.calls for step in ([run] if _has_result(run) else run.steps)]
        for side in (old, new)
    ]
    if old.format == 1 < new.format:
        return _with_equal_methods(runs[0], runs[1])
    if new.format == 1 < old.format:
        return _with_equal_methods(runs[1], runs[0])[::-1]
    return runs[0], runs[1]


def _has_result(run: ModelRun) -> bool:
    return bool(run.call.outputs) or not run.call.record.is_method


def _with_equal_methods(
    flat: list[ModelRun], nested: list[ModelRun]
) -> tuple[list[ModelRun], list[ModelRun]]:
    """Format 1 has only some methods, and does not say which of the calls before them they made."""
    grouped: list[ModelRun] = []
    kept: list[ModelRun] = []
    methods = collections.deque(i for i, run in enumerate(flat) if run.call.record.is_method)
    start = 0
    for run in nested:
        if methods and flat[methods[0]].call.record.kind == run.call.record.kind:
            end = methods.popleft()
            grouped.append(dataclasses.replace(flat[end], steps=flat[start:end]))
            kept.append(run)
            start = end + 1
            continue
        plain = run.steps if run.call.record.is_method else [run]
        end = min(start + len(plain), methods[0] if methods else len(flat))
        grouped += flat[start:end]
        kept += plain
        start = end
    return grouped + flat[start:], kept


def match(
    old: Sequence[T], new: Sequence[T], keys: Sequence[Callable[[T], Hashable | None]]
) -> list[tuple[T, T]]:
    """Pair items whose first key is equal, in order; then the rest by the next key, and so on."""
    partners: dict[int, int] = {}
    for key in keys:
        waiting: dict[Hashable, collections.deque[int]] = collections.defaultdict(collections.deque)
        taken = set(partners.values())
        for index, item in enumerate(old):
            if index not in taken and (value := key(item)) is not None:
                waiting[value].append(index)
        for index, item in enumerate(new):
            if index not in partners and (queue := waiting.get(key(item))):
                partners[index] = queue.popleft()
    return [(old[partners[index]], new[index]) for index in sorted(partners)]


def match_runs(
    old: Sequence[ModelRun], new: Sequence[ModelRun], *, is_ordered: bool
) -> list[tuple[ModelRun, ModelRun]]:
    if is_ordered and len(old) == len(new):
        return [(a, b) for a, b in zip(old, new, strict=True) if _are_related(a.call, b.call)]
    # Where the order counts, two calls with equal inputs may not trade their outputs.
    keys: list[Callable[[ModelRun], Hashable]] = [
        lambda run: (
            None
            if is_ordered
            else (_title(run.call), digests(run.call.inputs), digests(run.call.outputs))
        ),
        lambda run: (_title(run.call), digests(run.call.inputs)),
        lambda run: (_title(run.call), _shapes(run.call.inputs)),
        lambda run: digests(run.call.inputs) or None,
    ]
    return match(old, new, keys)


def _are_related(old: RecordedCall, new: RecordedCall) -> bool:
    if old.record.is_method or new.record.is_method:
        return old.record.is_method == new.record.is_method
    return old.record.kind == new.record.kind or _shapes(old.inputs)[:1] == _shapes(new.inputs)[:1]


def match_calls(
    old: Sequence[RecordedCall], new: Sequence[RecordedCall]
) -> list[tuple[RecordedCall, RecordedCall]]:
    """Names come first, but weights and values find a module that was renamed or moved."""

    def weights(call: RecordedCall) -> Hashable:
        return tuple(sorted(digests(call.weights)))

    def first_input(call: RecordedCall) -> Hashable:
        return digests(call.inputs)[:1]

    keys: list[Callable[[RecordedCall], Hashable | None]] = [
        lambda call: (_title(call), weights(call), first_input(call), digests(call.outputs)),
        lambda call: (call.record.kind, weights(call), first_input(call), digests(call.outputs)),
        lambda call: (_title(call), weights(call), first_input(call)),
        lambda call: (call.record.kind, weights(call), first_input(call)),
        lambda call: (_title(call), weights(call)),
        lambda call: weights(call) or None,
        lambda call: (call.record.name, first_input(call)),
        _title,
        lambda call: (call.record.kind, _shapes(call.inputs)[:1], _shapes(call.outputs)[:1]),
        lambda call: (call.record.depth, bool(call.children), first_input(call)),
        lambda call: call.record.name,
    ]
    return match(old, new, keys)


def match_tensors(old: Tensors, new: Tensors, *, by_value: bool = True) -> list[tuple[str, str]]:
    """Pair the paths of two results, also where a tuple became a dict or a key was renamed."""
    keys: list[Callable[[tuple[str, TensorRecord | None]], Hashable | None]] = [
        lambda item: item[0],
        lambda item: item[1] and (item[1].shape, item[1].whole.digest) if by_value else None,
        lambda item: (
            item[1] and (item[1].shape, item[1].dtype) if item[1] and item[1].shape else None
        ),
    ]
    pairs = [(a[0], b[0]) for a, b in match(list(old.items()), list(new.items()), keys)]
    return pairs or list(zip(old, new, strict=False))[:1]


def _title(call: RecordedCall) -> Hashable:
    return call.record.name, call.record.kind


def digests(tensors: Tensors) -> tuple[str, ...]:
    return tuple(each.whole.digest for each in tensors.values() if each)


def _shapes(tensors: Tensors) -> tuple[tuple[int, ...], ...]:
    return tuple(each.shape for each in tensors.values() if each)
