"""Basic operations on tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rfpad_torch import internals
from rfpad_torch.modes import is_certain, is_tracing

Counts = Sequence[int]
Pads = Sequence[tuple[int, int]]

CHANNELS_LAST = False


def as_tensor(value: Any, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    from_list = isinstance(value, (list, tuple))
    return torch.as_tensor(value, dtype=like.dtype if from_list else None, device=like.device)


def as_lengths(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value)


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Move a small tensor to a device. A plain `to` would wait for all earlier work on a GPU."""
    if is_tracing() or not x.is_cpu or device.type not in ("cuda", "meta"):
        return x.to(device)
    x = x.clone()  # its owner may write into it before the device has read it
    may_pin = device.type == "cuda" and not internals.is_transformed()
    return (x.pin_memory() if may_pin else x).to(device, non_blocking=True)


def as_index(value: Any, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return upload(value.to(torch.int64), like.device)
    if isinstance(value, list):
        return torch.tensor(value, dtype=torch.int64, device=like.device)
    return torch.full((), value, dtype=torch.int64, device=like.device)  # keeps a size symbolic


def to_list(x: Tensor) -> Any:
    if is_tracing() or x.is_meta:
        return None
    return internals.unwrapped_values(x)


def shape(x: Tensor) -> tuple[int, ...]:
    return tuple(x.shape)


def dtype(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def lowest(x: Tensor) -> float:
    return -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min


def excess(n: int) -> int:
    # A branch, not max(): traced code gets a guard, and no padding of symbolic width.
    if n > 0:
        return n
    return 0


def arange(n: int, like: Tensor) -> Tensor:
    return torch.arange(n, device=like.device)


def cast(x: Tensor, dtype: str) -> Tensor:
    wanted = getattr(torch, dtype)
    return x if x.dtype == wanted else x.to(wanted)


def clip(x: Tensor, low: Any, high: Any = None) -> Tensor:
    return x.clamp(low, high)


def reshape(x: Tensor, shape: Counts) -> Tensor:
    return x.reshape(shape)


def permute(x: Tensor, order: Counts) -> Tensor:
    return x.permute(*order)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat(list(parts), axis)


def where(condition: Tensor, x: Tensor, other: Any) -> Tensor:
    return torch.where(condition, x, other)


def round(x: Tensor) -> Tensor:
    return x.round()


def total(x: Tensor, axes: Counts) -> Tensor:
    return x.sum(list(axes), keepdim=True)


def pad(x: Tensor, pads: Pads, value: float) -> Tensor:
    widths = [cells for pair in reversed(pads) for cells in pair]
    if all(is_certain(cells == 0) for cells in widths):
        return x
    if is_certain(x.numel() == 0):
        first = x.ndim - len(pads)
        sizes = [size + sum(pair) for size, pair in zip(x.shape[first:], pads, strict=True)]
        if any(is_certain(size == 0) for size in sizes):  # torch 2.6 refuses to pad these
            return x.reshape(*x.shape[:first], *sizes)
    return functional.pad(x, widths, value=value)


def crop(x: Tensor, axis: int, start: int, size: int) -> Tensor:
    if start == 0 and is_certain(size == x.shape[axis]):
        return x
    # A copy, because users call .view() on results.
    return x.narrow(axis, start if size > 0 else 0, size).clone()


def take(x: Tensor, index: Tensor, axis: int) -> Tensor:
    if index.ndim == 1:
        return x.index_select(axis, index)
    taken = [index.shape[1] if each == axis else size for each, size in enumerate(x.shape)]
    flat = [size if each in (0, axis) else 1 for each, size in enumerate(taken)]
    return x.gather(axis, index.reshape(flat).expand(taken))
