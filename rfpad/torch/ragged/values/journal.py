"""Records what a module changes, so that it can run again from the same state."""

import collections
import contextlib
import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from rfpad.torch.ragged import trees
from rfpad_torch import internals

_Value = TypeVar("_Value")

MUTABLE = (list, dict, set, collections.deque, collections.OrderedDict, collections.defaultdict)
_MUTABLE = frozenset(MUTABLE)
_PLAIN_LAYERS = {kind for kind in vars(nn).values() if isinstance(kind, type)}
_TORCHS_OWN = frozenset(vars(nn.Module()))


class TensorMap(Generic[_Value]):
    """A dict whose keys are tensors. It does not keep them alive."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], _Value]] = {}

    def __setitem__(self, tensor: Tensor, value: _Value) -> None:
        key, entries = id(tensor), self._entries
        entries[key] = weakref.ref(tensor, lambda _: entries.pop(key, None)), value

    def __contains__(self, tensor: object) -> bool:
        return id(tensor) in self._entries

    def __bool__(self) -> bool:
        return bool(self._entries)

    def get(self, tensor: object) -> _Value | None:
        return self._entries.get(id(tensor), (None, None))[1]

    def pop(self, tensor: Tensor) -> _Value | None:
        return self._entries.pop(id(tensor), (None, None))[1]

    def tensors(self) -> list[Tensor]:
        found = [reference() for reference, _ in list(self._entries.values())]
        return [tensor for tensor in found if tensor is not None]

    def clear(self) -> None:
        self._entries.clear()


class SavedItems:
    """What a list, set or dict held at one time. A call puts the items back."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.items: Any = dict(target) if isinstance(target, dict) else list(target)

    def has_changed(self) -> bool:
        now, then = self.target, self.items
        if len(now) != len(then):
            return True
        if isinstance(then, dict):
            return any(then.get(key, self) is not value for key, value in list(now.items()))
        return any(one is not other for one, other in zip(now, then, strict=False))

    def __call__(self) -> None:
        if self.has_changed():
            refill(self.target, self.items)


def refill(target: Any, items: Any) -> None:
    if isinstance(target, dict):
        # It is never empty on the way, because another thread may be reading a module.
        for key in [stale for stale in target if stale not in items]:
            del target[key]
        target.update(items)
    else:
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(items)


class SavedValues:
    """What a plain tensor held at one time. A call puts the values back."""

    def __init__(self, target: Tensor) -> None:
        self.target, self.values = target, target.detach().clone()
        self._memory = target.data

    def __call__(self) -> None:
        with contextlib.suppress(NotImplementedError, RuntimeError):  # it has no plain storage
            is_plain = type(self.target) in (Tensor, nn.Parameter)
            if is_plain and internals.storage_id(self.target) != internals.storage_id(self._memory):
                self.target.data = self._memory  # as after `buffer.data = ...`
        if self.target.shape == self.values.shape:
            self.target.data.copy_(self.values)
        else:
            self.target.data = self.values.clone()


def container_of(value: Any) -> Any:
    """The list, set or dict through which a value could be changed, or `None`."""
    if trees.is_atom(value):
        return None
    return value if isinstance(value, MUTABLE) else getattr(value, "__dict__", None)


def mutable_parts(value: Any) -> list[Any]:
    """The lists, sets and dicts in an argument, and the attributes of its objects."""
    found = (container_of(part) for _, part in trees.walk(value))
    return [container for container in found if container is not None]


def containers_of(module: nn.Module, *, is_changing: bool) -> list[Any]:
    """A module's own lists, sets and dicts. If it is about to change, also those of torch."""
    attributes = vars(module)
    if is_changing:
        return [attributes, *(value for value in attributes.values() if type(value) in MUTABLE)]
    if type(module) in _PLAIN_LAYERS:
        return []
    own = map(attributes.__getitem__, attributes.keys() - _TORCHS_OWN)
    return [value for value in own if type(value) in _MUTABLE]


class Change(NamedTuple):
    undo: Callable[[], Any]
    born: int
    """When the changed object was made. Only modules that started later need the undo."""


class Journal:
    """The changes that the running modules may have to undo."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.clock = 1
        """Counts the modules that have started."""
        self.started = 1
        """When the innermost running module started."""
        self.made: TensorMap[int] = TensorMap()
        """When the model made each of its new plain tensors."""
        self.is_paused = False
        """Whether a lazy module is making its weights, which is never undone."""

    def add(self, undo: Callable[[], Any], born: int = 0) -> None:
        if born < self.started and not self.is_paused:
            self.changes.append(Change(undo, born))

    def save_tensor(self, tensor: Tensor) -> None:
        """Call before a write into a plain tensor, such as a running mean."""
        if not self.is_paused and not torch.nn.parameter.is_lazy(tensor):
            born = self.made.get(internals.base_of(tensor)) or 0
            if born < self.started:
                self.add(SavedValues(tensor), born)

    def undo_since(self, mark: int) -> None:
        while len(self.changes) > mark:
            self.changes.pop().undo()

    def forget_since(self, mark: int) -> None:
        """Drop what no running module needs. An undo keeps a tensor's old values alive."""
        if len(self.changes) > mark:
            self.changes[mark:] = [
                change for change in self.changes[mark:] if change.born < self.started
            ]
