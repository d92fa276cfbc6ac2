"""Sums, means, extremes and softmax over real cells. `real` is `None` if all cells are real.

A reduction keeps its axes, with size 1.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

import rfpad_torch
from rfpad.engine.backend import Backend
from rfpad.engine.moments import Moments, masked_moments

Reduction = Callable[..., Any]
"""Takes `x`, `real`, the axes, and then keywords. It returns a tensor or a tuple of tensors."""


def widened(x: Tensor) -> Tensor:
    """Half floats as float32, in which a sum neither overflows nor stalls."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def lowest(dtype: torch.dtype) -> float:
    """The value that never wins a maximum."""
    if dtype.is_floating_point or dtype.is_complex:
        return -math.inf
    return False if dtype == torch.bool else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> float:
    """The value that never wins a minimum."""
    if dtype.is_floating_point or dtype.is_complex:
        return math.inf
    return True if dtype == torch.bool else torch.iinfo(dtype).max


def _filled(x: Tensor, real: Tensor | None, value: float) -> Tensor:
    return x if real is None else torch.where(real, x, x.new_full((), value))


def _with_neutral(reduce: Callable[..., Any], neutral: Callable[[torch.dtype], float]) -> Reduction:
    """One of torch's reductions, which gets a value without effect in place of the padding."""

    def masked(x: Tensor, real: Tensor | None, axes: list[int], **options: object) -> Any:
        return reduce(_filled(x, real, neutral(x.dtype)), axes, keepdim=True, **options)

    return masked


def for_many_axes(reduce: Callable[..., Any]) -> Callable[..., Any]:
    """A reduction that takes one axis only, as one that takes a list of axes."""

    def merged(x: Tensor, axes: list[int], **options: object) -> Any:
        if len(axes) > 1:
            last = list(range(x.dim() - len(axes), x.dim()))
            flat = x.movedim(axes, last).flatten(last[0])
            x = flat[(..., *[None] * (len(axes) - 1))].movedim(last, axes)
        return reduce(x, axes[0], **options)

    return merged


total = _with_neutral(torch.sum, lambda dtype: 0)
nansum = _with_neutral(torch.nansum, lambda dtype: 0)
product = _with_neutral(for_many_axes(torch.prod), lambda dtype: 1)
any_true = _with_neutral(torch.any, lambda dtype: 0)
all_true = _with_neutral(torch.all, lambda dtype: 1)
maximum = _with_neutral(torch.amax, lowest)
minimum = _with_neutral(torch.amin, highest)
maximum_and_index = _with_neutral(for_many_axes(torch.max), lowest)
minimum_and_index = _with_neutral(for_many_axes(torch.min), highest)
argmax = _with_neutral(for_many_axes(torch.argmax), lowest)
argmin = _with_neutral(for_many_axes(torch.argmin), highest)
logsumexp = _with_neutral(torch.logsumexp, lowest)


def vector_norm(
    x: Tensor, real: Tensor | None, axes: list[int], order: float, dtype: torch.dtype | None
) -> Tensor:
    """The norm of an order that is not negative, for which zeros have no effect."""
    return cast(
        Tensor, torch.linalg.vector_norm(_filled(x, real, 0), order, axes, True, dtype=dtype)
    )


def count(x: Tensor, real: Tensor, axes: Sequence[int]) -> Tensor:
    """The number of real cells."""
    sizes = [x.shape[axis] if axis in axes else -1 for axis in range(x.dim())]
    return real.expand(sizes).sum(tuple(axes), keepdim=True)


def mean(
    x: Tensor, real: Tensor | None, axes: list[int], dtype: torch.dtype | None = None
) -> Tensor:
    """The mean, which is 0 where no cell is real."""
    if real is None:
        return x.mean(axes, keepdim=True, dtype=dtype)
    x = x.to(dtype or x.dtype)
    sums = widened(_filled(x, real, 0)).sum(axes, keepdim=True)
    return (sums / count(x, real, axes).clamp(min=1)).to(x.dtype)


def moments(x: Tensor, real: Tensor, axes: Sequence[int]) -> Moments:
    """`x` less its mean and with zeros for padding, that mean, and the biased variance."""
    return masked_moments(cast(Backend, rfpad_torch), x, real, axes)


def _spread(native: Callable[..., Any], *, root: bool, with_mean: bool) -> Reduction:
    """One of torch's variances, which takes the keyword `correction`."""

    def masked(x: Tensor, real: Tensor | None, axes: list[int], correction: float) -> Any:
        if real is None:
            return native(x, axes, correction=correction, keepdim=True)
        _, average, variance = moments(x, real, axes)
        cells = count(x, real, axes).to(variance.dtype)
        value = variance * (cells / (cells - correction).clamp(min=0)).where(cells > 0, 0)
        if root:
            # As in torch, the gradient at 0 is 0.
            value = torch.where(value == 0, 0, torch.where(value == 0, 1, value).sqrt())
        value = value.to(x.real.dtype if x.is_complex() else x.dtype)
        return (value, average.to(x.dtype)) if with_mean else value

    return masked


var = _spread(torch.var, root=False, with_mean=False)
std = _spread(torch.std, root=True, with_mean=False)
var_mean = _spread(torch.var_mean, root=False, with_mean=True)
std_mean = _spread(torch.std_mean, root=True, with_mean=True)


def softmax(
    x: Tensor, real: Tensor | None, axis: int, dtype: torch.dtype | None, log: bool
) -> Tensor:
    """The softmax of the real cells, with zeros for padding."""
    scores = x if real is None else torch.where(real, x, -math.inf)
    return _filled((torch.log_softmax if log else torch.softmax)(scores, axis, dtype), real, 0)
