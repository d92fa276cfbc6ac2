"""The small tensors that ops need on their device, such as lengths. A call makes each one once.

Most lengths follow from the input's as `(a * n + b) // c`. The device computes those itself.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rfpad.torch.ragged.values.batch import THREAD
from rfpad_torch import internals
from rfpad_torch.arrays import upload

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MOST_TABLES = 512
_MOST_SOURCES = 4


def once_per_call(make: _Function) -> _Function:
    """Keep a function's results until the model's call ends. Its first argument is a device."""

    @functools.wraps(make)
    def lookup(device: torch.device, *args: Any) -> Any:
        batch = THREAD.batch
        # What is made under a transform, or under a mode that the model opens, stays in there.
        is_plain = batch is not None and batch.dispatch_modes == internals.count_dispatch_modes()
        if batch is None or not is_plain or internals.has_func_transform():
            return make(device, *args)
        is_cuda = device.type == "cuda" and torch.cuda.is_initialized()
        key = make, device, args, torch.cuda.current_stream(device) if is_cuda else None
        if (found := batch.tables.get(key)) is None:
            if len(batch.tables) > _MOST_TABLES:
                batch.tables.clear()
            with torch.inference_mode(False):  # autograd may have to save it later
                found = batch.tables[key] = make(device, *args)
        return found

    return lookup  # type: ignore[return-value]


def scalar_like(like: Tensor, value: Any) -> Tensor:
    """A number as a tensor. `torch.where` would start a kernel for it in each call."""
    return _scalar(like.device, like.dtype, value, repr(value))


@once_per_call
def _scalar(device: torch.device, dtype: torch.dtype, value: Any, spelling: str) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device)  # the spelling tells -0.0 from 0.0


def relation(known: NDArray[np.int64], wanted: NDArray[np.int64]) -> tuple[int, int, int] | None:
    """Numbers with which `wanted == (a * known + b) // c`, where `a` or `c` is 1, if any are."""
    low, high = known.argmin(), known.argmax()
    run, rise = int(known[high] - known[low]), int(wanted[high] - wanted[low])
    if len(set(offsets := (wanted - (a := rise // max(run, 1)) * known).tolist())) == 1:
        return a, offsets[0], 1
    if not 0 < rise < run:
        return None
    # Rounding down moves the rise by less than 1, which leaves few divisors to try.
    least, most = max(run // (rise + 1), 2), run // max(rise - 1, 1) + 1
    divisors = np.arange(least, min(most, least + 255) + 1)
    floors = divisors[:, None] * wanted - known
    fitting = np.flatnonzero(np.ptp(floors, axis=1) < divisors)
    return (1, int(floors[fitting[0]].max()), int(divisors[fitting[0]])) if len(fitting) else None


@once_per_call
def _sources(device: torch.device, count: int) -> list[tuple[NDArray[np.int64], Tensor]]:
    """The columns that have been uploaded, each with its values."""
    return []


@once_per_call
def _as_quotient(device: torch.device, values: tuple[int, ...]) -> tuple[Tensor, int, int]:
    """A column `n`, and the numbers with which the values are `(n + b) // c`."""
    sources, wanted = _sources(device, len(values)), np.array(values, np.int64)
    for known, n in sources[:_MOST_SOURCES]:
        if (found := relation(known, wanted)) is not None:
            return n if found[0] == 1 else n * found[0], found[1], found[2]
    sources.append((wanted, upload(torch.from_numpy(wanted[:, None]), device)))
    return sources[-1][1], 0, 1


@once_per_call
def _whole_numbers(device: torch.device, values: tuple[int, ...]) -> Tensor:
    n, b, c = _as_quotient(device, values)
    n = n + b if b else n
    return n if c == 1 else n // c


def column(values: Sequence[Any], rank: int, device: torch.device, dtype: Any = None) -> Tensor:
    """One number for each sequence, to broadcast against a padded batch of this rank alone."""
    if type(values[0]) is int and max(map(abs, values)) < 1 << 31:
        numbers = _whole_numbers(device, tuple(values)).to(dtype or torch.int64)
    else:
        numbers = upload(torch.tensor(values, dtype=dtype, device="cpu"), device)
    return numbers.view(-1, *[1] * rank)


@once_per_call
def cells_before(device: torch.device, lengths: tuple[int, ...], size: int) -> Tensor:
    """A mask `[sequences, size]` of the cells before each length."""
    n, b, c = _as_quotient(device, lengths)
    # Cell i is before (n + b) // c exactly if (i + 1) * c - b <= n.
    return torch.arange(c - b, c - b + size * c, c, device=device) <= n
