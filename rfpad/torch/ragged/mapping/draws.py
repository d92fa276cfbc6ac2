"""Notices random draws, which a batch would share or make in another order than the loop."""

import random
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


class RandomState:
    """The state of the generators of Python, NumPy and torch."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = [device for device in devices if device.type not in ("cpu", "meta")]
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._first = self._latest = self._of_torch()

    def _of_torch(self) -> list[Tensor]:
        others = [torch.get_device_module(d).get_rng_state(d) for d in self._devices]
        return [torch.get_rng_state(), *others]

    def torch_has_drawn(self) -> bool:
        """Whether torch has drawn a number since the last time that this was asked."""
        before, self._latest = self._latest, self._of_torch()
        return not all(map(torch.equal, before, self._latest))

    def has_drawn(self) -> bool:
        is_same = all(map(np.array_equal, self._numpy, np.random.get_state()))
        return self.torch_has_drawn() or not is_same or random.getstate() != self._python

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._first[0])
        for device, state in zip(self._devices, self._first[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)
        self._latest = self._first
