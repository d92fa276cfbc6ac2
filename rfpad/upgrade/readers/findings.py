"""Collects the layers that the ONNX and MXNet readers find, and words their messages."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from behavior_versions.errors import quote
from rfpad.core.layer import Layer
from rfpad.core.source import FoundLayer, Inputs, Source, Unreadable
from rfpad.histories import Behavior

_ADVICE = "To find out, run the model before and after the change, and compare the outputs."
_MOST_OPS_NAMED = 5


class UnreadableError(Exception):
    """A layer is valid, but rfpad cannot describe it. The message is a whole sentence."""


def check_rank(layer: Layer) -> None:
    if layer.rank > 3:
        raise UnreadableError(f"It has {layer.rank} spatial axes, and rfpad models one to three.")


def sounds_like_a_layer(op: str) -> bool:
    """Whether an op's name says that it is a conv or a pool."""
    return re.search(r"conv(?!ert|ersion|ex)|pool", op, re.IGNORECASE) is not None


def some_of(ops: Collection[str]) -> str:
    """Name the first few of some ops, and count the others."""
    named = ", ".join(map(quote, sorted(ops)[:_MOST_OPS_NAMED]))
    return f"{named} and {more} more" if (more := len(ops) - _MOST_OPS_NAMED) > 0 else named


class FoundLayers:
    """The layers of a graph, each under a name of its own, and the ops that may hide more."""

    def __init__(self) -> None:
        self.opaque_ops: set[str] = set()
        self.other_ops: set[str] = set()
        self.notes: list[str] = []
        self._layers: dict[str, FoundLayer] = {}
        self._repeats: Counter[str] = Counter()

    def add(self, name: str, layer: Layer, inputs: Inputs, line: int | None = None) -> None:
        self._add(FoundLayer(name, layer.op, layer, inputs, line))

    def add_unreadable(self, name: str, op: str, reason: str, line: int | None = None) -> None:
        self._add(FoundLayer(name, op, Unreadable(f"{reason} {_ADVICE}"), line=line))

    def source(self, path: Path, origin: str, behavior: Behavior | None = None) -> Source:
        layers, notes = tuple(self._layers.values()), tuple(dict.fromkeys(self.notes))
        source = Source(str(path), layers, origin, behavior, notes=notes, doubts=self._doubts())
        return source._replace(other_ops=frozenset(self.other_ops - self.opaque_ops))

    def _add(self, found: FoundLayer) -> None:
        name = found.name
        while name in self._layers:
            self._repeats[found.name] += 1
            name = f"{found.name}#{self._repeats[found.name] + 1}"
        self._layers[name] = found._replace(name=name)

    def _doubts(self) -> tuple[str, ...]:
        if not self.opaque_ops:
            return ()
        named = some_of(self.opaque_ops)
        return (f"rfpad cannot see inside {named}, where a conv or a pool may hide. {_ADVICE}",)
