"""Chooses the batches. The choice follows from shapes, never from timings, so runs repeat."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import loop, strategy, writes
from rfpad.torch.ragged.mapping.batched import is_plain, mixes_rows
from rfpad.torch.ragged.mapping.state import VALUES
from rfpad.torch.ragged.modes import OwnMode

LARGEST_BATCH = 1024
TENSOR_BYTES = 32 << 20
"""The most that one tensor of a batch may take. A larger batch is no faster on a CPU."""
ACCELERATOR_TENSOR_BYTES = 256 << 20

# Rough costs on one CPU core, in the units of `strategy`.
START = 3e5
"""Calling one op from Python."""
FOLLOW = 1e7
"""Following one op on a batch."""
UNNOTICED = 50 * FOLLOW
"""So little time that it is not worth a plain loop."""
LEAST_GAIN = 0.25
"""The share of a call's time that a batch must promise to save."""

_WINDOWS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
_PRODUCTS = {"linear", "addmm", "matmul", "__matmul__", "mm", "multi_head_attention_forward"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_AUTOGRAD = {"backward", "grad", "register_hook", "retain_grad"}


class Profile(OwnMode):
    """Measures one plain call of the function."""

    def __init__(self) -> None:
        super().__init__()
        self.ops = 0
        self.shared_work = 0.0
        """What a batch does once for all inputs: starting small ops, and reading weights."""
        self.own_work = 0.0
        self.largest_bytes = 0
        self.devices: set[torch.device] = set()
        self.written: set[int] = set()
        """The memory of each tensor that the call has written into."""
        self.needs_loop = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        self.needs_loop |= name in _AUTOGRAD or mixes_rows(func, args, kwargs)
        self.written.update(map(loop.memory_of, writes.targets_of(func, args, kwargs)))
        y = result[0] if type(result) is tuple and result else result
        if is_plain(y) and not (args and isinstance(args[0], nn.Parameter)):
            self._count(name, args, y)
        return result

    def _count(self, name: str, args: Any, y: Tensor) -> None:
        self.ops += 1
        self.devices.add(y.device)
        self.largest_bytes = max(self.largest_bytes, y.nbytes)
        self.shared_work += START * (y.numel() < strategy.LARGE_ROW)
        self.own_work += strategy.COPY * y.numel()
        if not y.numel() or not y.dim():
            return
        if name in _WINDOWS and len(args) > 1:
            cells, positions = args[1].numel(), y.numel() // y.shape[1 - args[1].dim()]
        elif name in _PRODUCTS or name in _RECURRENT:
            weights: list[Tensor] = []
            trees.collect_arguments(args[1:], weights, [])
            cells = sum(weight.numel() for weight in weights if weight.dim() == 2)
            positions = y.numel() // y.shape[-1]
        else:
            return
        # A recurrent layer reads its weights at each step.
        reads = positions if name in _RECURRENT else positions < strategy.SHORT_ROW
        self.shared_work += strategy.COPY * cells * reads
        self.own_work += cells * positions


class _Input:
    """The tensors of one call. Calls of one kind differ only in their sizes and values."""

    def __init__(self, place: int, call: tuple[Any, ...]) -> None:
        self.place = place
        self.shapes: list[Sequence[int]] = []
        self.kind = tuple([self._kind_of(value, ()) for value in call])
        self.cells = _cells(self.shapes)

    def _kind_of(self, value: Any, parents: tuple[int, ...]) -> Any:
        if is_plain(value) and not vars(value):
            self.shapes.append(value.shape)
            return value.dim(), value.dtype, value.device, value.requires_grad
        if type(value) in VALUES:
            return type(value), repr(value)
        parts = trees.branch(value) if _is_open(value) and id(value) not in parents else None
        if parts is None:
            return id(value)
        inside = [self._kind_of(child, (*parents, id(value))) for child in parts.children]
        return type(value), parts.keys, *inside


def _is_open(value: Any) -> bool:
    """Whether a container holds nothing but the parts that `trees` finds."""
    kind: Any = type(value)
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, dict):
        return set(map(id, attributes.values())) <= {id(None), *map(id, value.values())}
    if isinstance(value, list | tuple):
        return not attributes
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return kind.__new__ is object.__new__ and not has_slots


def _cells(shapes: Sequence[Sequence[int]]) -> int:
    return sum(map(math.prod, shapes))


class Planner:
    """Groups the calls from `start` on by kind and size. `profile` has measured the first call."""

    def __init__(
        self, profile: Profile, calls: Sequence[tuple[Any, ...]], start: int, most: int
    ) -> None:
        self._profile, self._most = profile, most
        self._first_cells = max(_Input(0, calls[0]).cells, 1)
        self._measured = self._first_cells, profile.largest_bytes
        self._is_cpu = all(device.type == "cpu" for device in profile.devices)
        self._room = TENSOR_BYTES if self._is_cpu else ACCELERATOR_TENSOR_BYTES
        kinds = collections.defaultdict(list)
        for place in () if profile.needs_loop else range(start, len(calls)):
            call = _Input(place, calls[place])
            if call.shapes and all(map(all, call.shapes)) and self._gains(call):
                kinds[call.kind].append(call)
        # Each queue has its smallest call last.
        self._queues = [
            sorted(group, key=lambda call: call.cells)[::-1]
            for group in kinds.values()
            if self._pays(len(group))
        ]
        self.has_batches = bool(self._queues)
        self._last: list[_Input] = []
        self._last_cells = 0

    def _gains(self, call: _Input) -> bool:
        # A single input uses several threads less well than a batch does.
        speed = math.sqrt(torch.get_num_threads())
        own = self._profile.own_work * call.cells / self._first_cells / speed
        shared = self._profile.shared_work
        return not self._is_cpu or shared >= LEAST_GAIN * (shared + own)

    def _pays(self, count: int) -> bool:
        """Whether a batch of this size saves more than it costs to follow."""
        saved = (min(count, self._most) - 1) * self._profile.shared_work
        return count > 1 and saved + UNNOTICED > self._profile.ops * FOLLOW

    def batches(self) -> Iterator[list[int]]:
        """The places of the calls of each batch, from small inputs to large ones."""
        while self._queues:
            self._last = self._take(self._queues[-1])
            if self._pays(len(self._last)):
                yield sorted(call.place for call in self._last)
            if not self._queues[-1]:
                self._queues.pop()

    def _take(self, queue: list[_Input]) -> list[_Input]:
        taken = [queue.pop()]
        padded, real = taken[0].shapes, taken[0].cells
        while queue and len(taken) < self._most:
            call, count = queue[-1], len(taken) + 1
            pairs = zip(padded, call.shapes, strict=True)
            wider: list[Sequence[int]] = [list(map(max, *pair)) for pair in pairs]
            cells, real = _cells(wider), real + call.cells
            is_wasteful = count * cells > 3 * real and self._pays(len(taken))
            if is_wasteful or count * self._bytes(cells) > self._room:
                break
            taken.append(queue.pop())
            padded = wider
        self._last_cells = _cells(padded)
        return taken

    def _bytes(self, cells: int) -> float:
        """The largest tensor of one call. Attention grows with the square of the input."""
        known_cells, known_bytes = self._measured
        growth = cells / known_cells
        return known_bytes * max(growth, growth**2)

    def learn(self, largest_bytes: int) -> None:
        """Note the largest tensor that one call of the last batch had."""
        self._measured = self._last_cells, largest_bytes

    def split_last_batch(self) -> None:
        """Its calls did not fit in memory. They run again, in batches of half the size."""
        self._most = max(len(self._last) // 2, 1)
        self._queues[-1] += self._last[::-1]
