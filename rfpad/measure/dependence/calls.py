"""Keeping what the modules of one model return during one run."""

import collections
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from rfpad.measure.capture import ModuleCall
from rfpad.measure.frameworks.base import CapturedTensor
from rfpad.measure.values import Values

CallKey = tuple[int, int]
"""A module's `id`, and how often it has returned before."""


@dataclass
class FinishedCall:
    name: str
    module: Any
    caller: ModuleCall | None
    has_mask: bool
    """Whether an input carried a Keras mask."""
    values: list[CapturedTensor]


class CallLog:
    """A listener of the capture that hands each finished call to a function."""

    def __init__(
        self,
        model: Any,
        on_call: Callable[[CallKey, FinishedCall], None],
        inputs_of: Collection[CallKey] = (),
    ) -> None:
        """With `inputs_of`, only those calls are handed on, with their inputs as their values."""
        self._model, self._on_call, self._inputs_of = model, on_call, inputs_of
        self._thread = threading.get_ident()
        self.counts = collections.Counter[int]()
        """How often each module has returned, by its `id`."""

    def enter(self, call: ModuleCall, inputs: Callable[[], Values]) -> None:
        if call.model is not self._model or threading.get_ident() != self._thread:
            return
        is_wanted = self._key(call) in self._inputs_of
        # Looking for masks means reading the inputs, which is needless in torch.
        given = _readable(inputs()) if is_wanted or call.framework.has_masks else []
        has_mask = any(each.mask is not None for each in given)
        kept = _copied(given) if is_wanted else []
        call.state = FinishedCall(call.name, call.module, call.parent, has_mask, kept)

    def leave(self, call: ModuleCall, outputs: Callable[[], Values] | None) -> None:
        if call.state is None or outputs is None:
            return
        key = self._key(call)
        self.counts[id(call.module)] += 1
        if not self._inputs_of:
            call.state.values = _copied(_readable(outputs()))
        if not self._inputs_of or key in self._inputs_of:
            self._on_call(key, call.state)

    def miss(self, reason: str) -> None:
        """The model's own call encloses everything, so its result covers what is not seen."""

    def _key(self, call: ModuleCall) -> CallKey:
        return id(call.module), self.counts[id(call.module)]


def _readable(values: Values) -> list[CapturedTensor]:
    # A plain number in a result is usually the padded size, which is meant to differ.
    return [each for each in values.values() if each and each.is_tensor]


def _copied(values: list[CapturedTensor]) -> list[CapturedTensor]:
    """The next layer may work in place."""
    return [each._replace(array=each.array.copy()) for each in values]
