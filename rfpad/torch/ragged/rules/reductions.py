"""Sums, means, extremes, norms and softmax, over real cells."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch import masked
from rfpad.torch.ragged.dispatch import combining
from rfpad.torch.ragged.dispatch.op import (
    REQUIRED,
    Op,
    axes_in,
    axis_in,
    constant,
    decline,
    needs_gradient,
)
from rfpad.torch.ragged.dispatch.registry import family, rule
from rfpad.torch.ragged.rules.common import (
    along,
    cleaned,
    features,
    filled,
    holds_batch,
    without,
)
from rfpad.torch.ragged.rules.elementwise import extreme_of_two
from rfpad.torch.ragged.values.shapes import (
    STACKED,
    has_padding,
    ragged_axes,
    real_cells,
    replaced,
)
from rfpad.torch.ragged.values.storage import Padded
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad_torch import internals

_NEUTRAL = {"sum": 0, "nansum": 0, "prod": 1, "any": 0, "all": 1, "count_nonzero": 0}
_HIGHEST_WINS = ("max", "amax", "argmax", "logsumexp")

Reduce = Callable[[Tensor, list[int], Tensor | None], Any]
"""Reduces these axes and keeps them with size 1. It gets the mask of their real cells."""


def _reduce(op: Op, dim: Any, keep: bool, reduce: Reduce) -> Any:
    x = op.x
    is_all = dim is None or (isinstance(dim, Sequence) and not dim) or not x.extents
    axes = list(range(len(x.extents))) if is_all else sorted(axes_in(x, dim))
    shape = tuple(1 if a in axes else e for a, e in enumerate(x.extents) if keep or a not in axes)
    where = x.batch_axis if keep else without(x.batch_axis, axes)
    if holds_batch(x, axes) or (x.batch_axis == STACKED and len(axes) == len(x.extents)):
        if not ragged_axes(shape):
            where, op.mixes_rows, kept = None, True, x.frozen()
            op.combine = (
                (lambda: _over_all_cells(op, kept, axes)) if ragged_axes(x.extents) else None
            )
        elif op.name != "mean":
            op.combine = combining.refusal(f"{op.name}() over the batch but not over time")
    mark = x.combine
    if isinstance(mark, combining.Scaled) and (op.name == "sum" or mark.by_size):
        op.keeps_scale = True
        if op.mixes_rows:
            op.combine = lambda: combining.combined(op.run_on(mark()))

    def compute() -> Any:
        tensor, offset, kind = along(x, axes)
        places = [axis + offset for axis in axes]
        if not axes:
            tensor, places = tensor[..., None], [1]
        is_padded = kind is Padded
        real = real_cells(x.extents, x.device, axes) if is_padded else None
        if is_padded and needs_gradient(x) and has_padding(shape):
            everywhere = real_cells(x.extents, x.device)
            assert everywhere is not None
            tensor = torch.where(everywhere, tensor, tensor.detach())
        tensor = tensor if real is None else tensor.expand(op.count, *tensor.shape[1:])
        result = reduce(tensor, places, real)

        def finished(y: Tensor) -> Any:
            y = y if keep and axes else y.squeeze(places)
            return kind(cleaned(op, y, shape) if is_padded and op.name != "sum" else y)

        if isinstance(result, Tensor):
            return finished(result)
        return type(result)([finished(each) for each in result])

    return op.give_any(shape, where, compute)


def _over_all_cells(op: Op, x: Sequences, axes: list[int]) -> Any:
    """The reduction of all sequences' real cells, laid end to end on the first of its axes."""
    if x.combine is not None and not isinstance(x.combine, combining.Scaled):
        x.combine()  # this raises if the model has mixed the sequences in an unknown way
    front = list(range(len(axes)))
    cells = torch.cat([row.movedim(axes, front).flatten(0, len(axes) - 1) for row in x.rows()])
    return op.run_on(cells[(slice(None), *[None] * (len(axes) - 1))].movedim(front, axes))


def _as_one_axis(x: Tensor, axes: list[int]) -> Tensor:
    """The cells of these axes on the first of them, for ops that reduce one axis only."""
    last = list(range(x.dim() - len(axes), x.dim()))
    flat = x.movedim(axes, last).flatten(last[0])
    return flat[(..., *[None] * (len(axes) - 1))].movedim(last, axes)


@rule("sum nansum prod any all count_nonzero max amax argmax logsumexp min amin argmin")
def with_neutral_padding(op: Op) -> Any:
    if len(op.tensors) == 2:  # `max` and `min` take a second operand, and the others an axis
        return extreme_of_two(op) if op.name in ("max", "min") else decline()
    dim, keep, dtype = op.parse(dim=None, keepdim=False, dtype=None)
    name, options = op.name, {} if dtype is None else {"dtype": dtype}
    if type(keep) is not bool:
        decline()  # count_nonzero(0, 1) takes two axes
    if name == "logsumexp" and not op.x.dtype.is_floating_point:
        decline()  # no value of its type adds nothing to the sum
    if name.startswith("arg") and dim is None and len(op.x.extents) != 1:
        decline()

    def reduce(x: Tensor, axes: list[int], real: Tensor | None) -> Any:
        if real is not None:
            value = _NEUTRAL.get(name, masked.extreme(x, lowest=name in _HIGHEST_WINS))
            x = torch.where(real, x, x.new_full((), value))
        if name == "count_nonzero":
            return (x != 0).sum(axes, keepdim=True)
        if name in ("max", "min") and dim is None:
            return getattr(x, f"a{name}")(axes, keepdim=True)
        if name in ("max", "min", "argmax", "argmin", "prod"):
            return getattr(_as_one_axis(x, axes), name)(axes[0], keepdim=True, **options)
        return getattr(x, name)(axes, keepdim=True, **options)

    return _reduce(op, dim, keep, reduce)


@rule("mean")
def mean(op: Op) -> Any:
    dim, keep, dtype = op.parse(dim=None, keepdim=False, dtype=None)
    result = dtype or op.x.dtype
    if not (result.is_floating_point or result.is_complex):
        decline()

    def reduce(x: Tensor, axes: list[int], real: Tensor | None) -> Any:
        if real is None:
            return x.mean(axes, keepdim=True, dtype=dtype)
        return masked.mean(x.to(result), real, axes).to(result)

    return _reduce(op, dim, keep, reduce)


@rule("var std torch.var_mean torch.std_mean")
def spread(op: Op) -> Any:
    dim, unbiased, keep, correction = op.parse(
        dim=None, unbiased=None, keepdim=False, correction=None
    )
    if op.x.dtype == torch.complex32:
        decline()  # torch cannot sum it
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = int(unbiased is None or unbiased) if correction is None else constant(correction)

    def reduce(x: Tensor, axes: list[int], real: Tensor | None) -> Any:
        if real is None:
            return getattr(torch, op.name)(x, axes, correction=correction, keepdim=True)
        average, value = masked.spread(x, real, axes, correction, root=op.name.startswith("std"))
        return (value, average) if op.name.endswith("mean") else value

    return _reduce(op, dim, keep, reduce)


@rule("norm linalg.norm linalg.vector_norm")
def norm(op: Op) -> Any:
    is_old = op.func in (torch.norm, Tensor.norm)
    names = {"p" if is_old else "ord": None, "dim": None, "keepdim": False, "dtype": None}
    order, dim, keep, dtype = op.parse(**names)
    count = len(op.x.extents) if dim is None else len(axes_in(op.x, dim))
    if op.func is torch.linalg.norm and count != 1 and order not in (None, "fro"):
        decline()  # a matrix norm
    order = 2 if order in (None, "fro") else constant(order)
    if isinstance(order, str):
        decline()

    def reduce(x: Tensor, axes: list[int], real: Tensor | None) -> Any:
        if real is not None:
            x = torch.where(real, x, 0) if order >= 0 else decline()
        return torch.linalg.vector_norm(x, order, axes, keepdim=True, dtype=dtype)

    return _reduce(op, dim, keep, reduce)


@rule("median nanmedian nanmean")
def without_neutral_value(op: Op) -> Any:
    dim, keep = op.parse(dim=None, keepdim=False)

    def reduce(x: Tensor, axes: list[int], real: Tensor | None) -> Any:
        if real is not None or not x.numel():
            decline()
        if op.name == "nanmean":
            return x.nanmean(axes, keepdim=True)
        result = getattr(_as_one_axis(x, axes), op.name)(axes[0], keepdim=True)
        return result.values if dim is None else result

    return _reduce(op, dim, keep, reduce)


@rule("softmax log_softmax F.softmin special.softmax special.log_softmax")
def softmax(op: Op) -> Any:
    x = op.x
    if op.func in (functional.softmax, functional.log_softmax, functional.softmin):
        dim, _, dtype = op.parse(dim=REQUIRED, _stacklevel=3, dtype=None)
    else:
        dim, dtype = op.parse(dim=REQUIRED, dtype=None)
    axis = axis_in(x, dim)
    op.mixes_rows = holds_batch(x, [axis])

    def compute() -> Any:
        tensor, offset, kind = along(x, [axis])
        tensor = -tensor if op.name == "softmin" else tensor
        real = real_cells(x.extents, x.device) if kind is Padded else None
        is_log = op.name == "log_softmax"
        if real is not None and (has_padding([x.extents[axis]]) or not op.batch.keeps_padding):
            return masked.softmax(tensor, real, axis + 1, dtype, log=is_log)
        return kind((torch.log_softmax if is_log else torch.softmax)(tensor, axis + offset, dtype))

    return op.give(x.extents, x.batch_axis, compute)


@rule("cumsum cumprod cummax cummin logcumsumexp")
def running(op: Op) -> Any:
    x = op.x
    dim, dtype = op.parse(dim=REQUIRED, dtype=None)
    axis, options = axis_in(x, dim), {} if dtype is None else {"dtype": dtype}
    op.mixes_rows = holds_batch(x, [axis])

    def compute() -> Any:
        padded = x.padded(may_share=True)
        padded = padded if op.name == "cumsum" else filled(padded, x.extents, 1)
        return op.func(padded, axis + 1, **options)

    return op.give_any(x.extents, x.batch_axis, compute)


@rule("topk sort argsort")
def ranking(op: Op) -> Any:
    x = op.x
    if op.name == "topk":
        k, dim, largest, is_sorted = op.parse(k=REQUIRED, dim=-1, largest=True, sorted=True)
        options = {"k": constant(k), "largest": largest, "sorted": is_sorted}
    else:
        dim, descending, stable = op.parse(dim=-1, descending=False, stable=False)
        options = {"descending": descending, "stable": stable}
    axis = axis_in(x, dim)
    if has_padding([x.extents[axis]]):
        decline()
    op.mixes_rows = holds_batch(x, [axis])
    shape = replaced(x.extents, axis, options.get("k", x.extents[axis]))
    return op.give_any(shape, x.batch_axis, lambda: op.func(x.padded(), dim=axis + 1, **options))


@rule("F.glu")
def glu(op: Op) -> Any:
    x = op.x
    axis = axis_in(x, *op.parse(dim=-1))
    shape = replaced(x.extents, axis, features(op, x, axis) // 2)

    def compute() -> Any:
        tensor, offset, kind = along(x, [axis])
        return kind(op.func(tensor, axis + offset))

    return op.give(shape, x.batch_axis, compute)


@family({internals.IS_ALL_TRUE: Tensor.all, internals.IS_ANY_TRUE: Tensor.any}, composite=True)
def checked_truth(op: Op, reduce: Callable[[Tensor], Tensor], x: Sequences) -> Tensor:
    """torch's own Python code checks its arguments with these."""
    return reduce(x)


@rule("aminmax", composite=True)
def both_extremes(op: Op) -> Any:
    dim, keep = op.parse(dim=None, keepdim=False)
    axes = () if dim is None else dim
    return torch.return_types.aminmax((op.x.amin(axes, keep), op.x.amax(axes, keep)))
