"""Gives the sequences' runs the same numbers where the stock model draws once for the batch."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from rfpad.torch.ragged.dispatch.draws import Generator
from rfpad.torch.ragged.places import Site, current_site

Tape = dict[tuple[Site, int], Any]
"""The state of the generator before each draw, by its site and its number there."""


class Draws:
    """The random draws of one run."""

    def __init__(
        self, tape: Tape | None = None, is_shared: Callable[[Site], bool] = lambda site: False
    ) -> None:
        self._tape, self._is_shared = {} if tape is None else tape, is_shared
        self._counts: collections.Counter[Site] = collections.Counter()
        self.own: Tape = {}
        """What another run needs to draw the same as this one."""
        self.amounts: collections.Counter[Site] = collections.Counter()
        """How many numbers the run has drawn at each site."""

    def make(self, source: Generator, draw: Callable[[], Any], args: Sequence[Any]) -> Any:
        site = current_site()
        key, is_shared, state = (
            (site, self._counts[site]),
            self._is_shared(site),
            source.get_state(),
        )
        self._counts[site] += 1
        self.own[key] = self._tape.setdefault(key, state) if is_shared else state
        if self.own[key] is state:
            result = draw()
        else:
            source.set_state(self.own[key])
            try:
                result = draw()
            finally:
                source.set_state(state)
        self.amounts[site] += _amount(args[0] if result is None and args else result)
        return result


def _amount(drawn: Any) -> int:
    if isinstance(drawn, Tensor):
        return drawn.numel()
    if isinstance(drawn, np.ndarray):
        return drawn.size
    return len(drawn) if isinstance(drawn, list) else 1
