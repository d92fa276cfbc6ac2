"""Records what a module changes, so that it can run again from the same state."""

import argparse
import collections
import contextlib
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from rfpad.torch import libraries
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
    """A module's own lists, sets and dicts, and the attributes of its plain objects.

    If it is about to change, also its own attributes and torch's containers.
    """
    if not is_changing and type(module) in _PLAIN_LAYERS:
        return []
    attributes = vars(module)
    names = list(attributes) if is_changing else attributes.keys() - _TORCHS_OWN
    found: list[Any] = [attributes] if is_changing else []
    for value in map(attributes.get, names):
        kind: type = type(value)
        if kind in _MUTABLE:
            found.append(value)
        elif _holds_models_state(kind):
            found.append(value if issubclass(kind, MUTABLE) else vars(value))
    return found


@functools.lru_cache(maxsize=1024)
def _holds_models_state(kind: type) -> bool:
    """A queue or torch's state of a sharded module must never be rewound.

    This goes by the type, because `isinstance` is slow on a config of transformers.
    """
    if trees.is_atomic(kind) or not (kind.__dictoffset__ or issubclass(kind, MUTABLE)):
        return False
    is_namespace = kind in (types.SimpleNamespace, argparse.Namespace)
    return is_namespace or not libraries.is_foundation(kind.__module__)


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
