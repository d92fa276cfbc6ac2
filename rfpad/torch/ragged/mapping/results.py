"""Gives each input its own copy of what a function has returned for a batch."""

import collections
import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rfpad.torch.ragged.mapping.state import State
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.sizes import SIZE_TYPES
from rfpad.torch.ragged.values.tensor import Sequences

_COPIED = (tuple, list, dict, set, frozenset, collections.deque, slice, range, np.generic, type)


class Result:
    """What a function or a module has returned. Its parts in `state` were there before the call."""

    def __init__(self, value: Any, batch: SequenceBatch, state: State) -> None:
        self._value, self._batch, self._state = value, batch, state
        parts = State(value, state)
        self._shared = {key: part for key, part in parts.objects.items() if key in state.objects}
        self._own = [part for key, part in parts.objects.items() if key not in state.objects]
        self.followed = [part for part in self._own if type(part) is Sequences]
        is_clean = all(_can_be_copied(part) and part not in batch.escaped for part in self._own)
        self.is_known = parts.is_visible and is_clean
        """Whether it has no part, such as a closure, that could hide a tensor of the batch."""

    def is_apart_from(self, arguments: State) -> bool:
        """Whether no later write into it could reach these arguments."""
        aliases = {tensor.aliases for tensor in arguments.tensors if type(tensor) is Sequences}
        mutable = [part for part in self._own if type(part) not in (tuple, *SIZE_TYPES)]
        is_given = any(id(x) in arguments.objects and not isinstance(x, type) for x in mutable)
        return not is_given and aliases.isdisjoint(tensor.aliases for tensor in self.followed)

    def frozen(self) -> "Result":
        """A copy that later writes do not reach."""
        copies: dict[int, Any] = {id(part): part.frozen() for part in self.followed}
        copies |= {id(part): part for part in self._own if type(part) in SIZE_TYPES}
        copies |= {id(part): part.clone() for part in self._own if type(part) is Tensor}
        return Result(copy.deepcopy(self._value, self._shared | copies), self._batch, self._state)

    @torch.enable_grad()
    def per_input(self, given: dict[int, Sequence[Tensor]]) -> list[Any] | None:
        """Each input's own copy. `given` has the tensors that the followed inputs stand for."""
        if not self.is_known:
            return None
        columns: dict[int, Sequence[Any]] = {}
        for part in self._own:
            if type(part) in SIZE_TYPES:
                columns[id(part)] = part.values
            elif id(part) in given:
                columns[id(part)] = given[id(part)]
            elif isinstance(part, Tensor):
                rows = part.rows() if type(part) is Sequences else [part] * self._batch.count
                # A view would keep the whole batch alive, and be saved with it.
                plain = torch.contiguous_format
                columns[id(part)] = [row.clone(memory_format=plain) for row in rows]
        if id(self._value) in columns:
            return list(columns[id(self._value)])
        return [
            copy.deepcopy(
                self._value, self._shared | {key: own[row] for key, own in columns.items()}
            )
            for row in range(self._batch.count)
        ]


def _can_be_copied(part: Any) -> bool:
    kind: Any = type(part)
    if kind in (Sequences, Tensor, *SIZE_TYPES) or issubclass(kind, _COPIED):
        return True
    if kind is np.ndarray:
        return not part.dtype.hasobject
    return not callable(part) and kind.__new__ is object.__new__
