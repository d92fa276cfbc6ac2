"""Deciding which call, and which of its tensors, in one snapshot stands for which in the other."""

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from rfpad.measure.snapshots.storage import CallRecord, Snapshot, TensorRecord

T = TypeVar("T")
Tensors = Mapping[str, TensorRecord | None]


@dataclass(eq=False)
class RecordedCall:
    """A call with its tensors looked up, and its place among the other calls."""

    record: CallRecord
    inputs: Tensors
    outputs: Tensors
    weights: dict[str, TensorRecord] = field(default_factory=dict)
    """Its own, and those of its submodules that were not called themselves."""
    parent: "RecordedCall | None" = None
    has_children: bool = False


@dataclass(eq=False)
class ModelRun:
    """An outermost call, and the calls inside it in the order in which they returned."""

    call: RecordedCall
    inner: list[RecordedCall]
    weights: dict[str, TensorRecord]


def model_runs(snapshot: Snapshot) -> list[ModelRun]:
    def look_up(numbers: Mapping[str, int | None]) -> Tensors:
        return {path: None if n is None else snapshot.tensors[n] for path, n in numbers.items()}

    runs: list[ModelRun] = []
    inner: dict[int, list[RecordedCall]] = collections.defaultdict(list)
    for record in snapshot.calls:
        call = RecordedCall(record, look_up(record.inputs), look_up(record.outputs))
        if record.depth:
            inner[record.outermost].append(call)
            continue
        run = ModelRun(call, inner.pop(record.outermost, []), {})
        _link(run)
        if record.weights is not None:
            _share_out_weights(run, snapshot.weights[record.weights].modules, snapshot.tensors)
        runs.append(run)
    return runs


def _link(run: ModelRun) -> None:
    latest = {0: run.call}
    for call in reversed(run.inner):
        call.parent = latest.get(call.record.depth - 1, run.call)
        call.parent.has_children = True
        latest[call.record.depth] = call


def _share_out_weights(
    run: ModelRun, modules: Mapping[str, Mapping[str, int]], tensors: Sequence[TensorRecord]
) -> None:
    owned: dict[str, dict[str, TensorRecord]] = {}
    for call in (*run.inner, run.call):
        call.weights = owned.setdefault(call.record.name, {})
    for module, numbers in modules.items():
        user = module
        while user and user not in owned:
            user = user[: max(user.rfind("."), user.rfind("/"), 0)]
        if user in owned:  # The others belong to parts of the model outside this call.
            for name, number in numbers.items():
                path = f"{module}.{name}".lstrip(".")
                owned[user][path] = run.weights[path] = tensors[number]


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
    keys: list[Callable[[ModelRun], Hashable]] = [
        lambda run: (_title(run.call), _digests(run.call.inputs), _digests(run.call.outputs)),
        lambda run: (_title(run.call), _digests(run.call.inputs)),
        lambda run: (_title(run.call), _shapes(run.call.inputs)),
        lambda run: _digests(run.call.inputs) or None,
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
        return tuple(sorted(_digests(call.weights)))

    def first_input(call: RecordedCall) -> Hashable:
        return _digests(call.inputs)[:1]

    keys: list[Callable[[RecordedCall], Hashable | None]] = [
        lambda call: (_title(call), weights(call), first_input(call), _digests(call.outputs)),
        lambda call: (call.record.kind, weights(call), first_input(call), _digests(call.outputs)),
        lambda call: (_title(call), weights(call), first_input(call)),
        lambda call: (call.record.kind, weights(call), first_input(call)),
        lambda call: (_title(call), weights(call)),
        lambda call: weights(call) or None,
        lambda call: (call.record.name, first_input(call)),
        _title,
        lambda call: (call.record.kind, _shapes(call.inputs)[:1], _shapes(call.outputs)[:1]),
        lambda call: (call.record.depth, call.has_children, first_input(call)),
        lambda call: call.record.name,
    ]
    return match(old, new, keys)


def match_tensors(old: Tensors, new: Tensors) -> list[tuple[str, str]]:
    """Pair the paths of two results, also where a tuple became a dict or a key was renamed."""
    keys: list[Callable[[tuple[str, TensorRecord | None]], Hashable | None]] = [
        lambda item: item[0],
        lambda item: item[1] and (item[1].shape, item[1].whole.digest),
        lambda item: (
            item[1] and (item[1].shape, item[1].dtype) if item[1] and item[1].shape else None
        ),
    ]
    pairs = [(a[0], b[0]) for a, b in match(list(old.items()), list(new.items()), keys)]
    return pairs or list(zip(old, new, strict=False))[:1]


def _title(call: RecordedCall) -> Hashable:
    return call.record.name, call.record.kind


def _digests(tensors: Tensors) -> tuple[str, ...]:
    return tuple(each.whole.digest for each in tensors.values() if each)


def _shapes(tensors: Tensors) -> tuple[tuple[int, ...], ...]:
    return tuple(each.shape for each in tensors.values() if each)
