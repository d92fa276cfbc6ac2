"""Functions that make a tensor from sizes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch.op import (
    Count,
    Found,
    Op,
    constant,
    decline,
    number,
    numbers,
)
from rfpad.torch.ragged.dispatch.registry import family, rule
from rfpad.torch.ragged.rules.common import batch_axis_among, extent_from, per_row
from rfpad.torch.ragged.values.device import column
from rfpad.torch.ragged.values.shapes import BatchAxis, sizes_of
from rfpad.torch.ragged.values.sizes import SIZE_TYPES, derive
from rfpad.torch.ragged.values.tensor import Sequences

_Make = Callable[..., Tensor]


# Padding must be finite, so an empty tensor holds zeros.
@family({torch.zeros: torch.zeros, torch.ones: torch.ones, torch.empty: torch.zeros})
def constants(op: Op, make: _Make, *sizes: Count, size: object = None, **options: object) -> Tensor:
    """One padded tensor serves all sequences."""
    return _of_sizes(op, make, numbers(sizes, size), options)


@rule(torch.rand, torch.randn)
def draws(op: Op, *sizes: Count, size: object = None, **options: object) -> Tensor:
    """Draw for each sequence, unless the stock model draws once for the batch."""
    return _of_sizes(op, op.func, numbers(sizes, size), options, 1 if op.draws_once else op.count)


@family({Tensor.new_empty: Tensor.new_zeros})
@family({Tensor.new_zeros: Tensor.new_zeros, Tensor.new_ones: Tensor.new_ones})
def new_constants(
    op: Op, make: _Make, like: Tensor, *sizes: Count, size: object = None, **options: object
) -> Tensor:
    """As `constants`, with the type and device of a tensor."""
    return _of_sizes(op, functools.partial(make, _stored(like)), numbers(sizes, size), options)


@rule(torch.full)
def full(op: Op, size: Sequence[Count], fill_value: Any, **options: object) -> Found:
    """The value may be the batch size, which is another number for the whole batch."""
    return _full(op, torch.full, numbers([size]), fill_value, options)


@rule(Tensor.new_full)
def new_full(
    op: Op, like: Tensor, size: Sequence[Count], fill_value: Any, **options: object
) -> Found:
    """As `full`, with the type and device of a tensor."""
    return _full(op, _stored(like).new_full, numbers([size]), fill_value, options)


def _stored(tensor: Tensor) -> Tensor:
    return tensor.held.tensor if type(tensor) is Sequences else tensor


def _full(op: Op, make: _Make, sizes: list[Count], value: Any, options: dict[str, object]) -> Found:
    make_own = functools.partial(make, fill_value=constant(number(value)))
    y = _of_sizes(op, make_own, sizes, options)
    if getattr(value, "together", None) is None:
        return Found(y)
    whole, options = (
        [getattr(n, "combined", n) for n in sizes],
        trees.map_arguments(constant, options),
    )
    return Found(y, mixes_rows=True, combine=lambda: make(whole, value.combined, **options))


def _of_sizes(
    op: Op, make: _Make, sizes: list[Count], options: dict[str, object], rows: int = 1
) -> Tensor:
    op.require_constant(list(options.values()))
    options, shape = trees.map_arguments(constant, options), tuple(map(extent_from, sizes))
    if not op.sizes and not any(type(size) in SIZE_TYPES for size in sizes):
        shared = make(shape, **options)
        op.batch.journal.made[shared] = op.batch.journal.clock
        return shared
    return op.wrap(make([rows, *sizes_of(shape)], **options), shape, batch_axis_among(sizes))


@rule(torch.arange)
def arange(op: Op, *given: Count, **options: Any) -> Found | Sequences:
    """One range serves all sequences, shifted to each one's start."""
    named = [options.pop(name) for name in ("start", "end") if name in options]
    bounds = [number(bound) for bound in (*given, *named)]
    start, end, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    step = constant(options.pop("step", step))
    if not all(isinstance(bound, int) for bound in (start, end, step)):
        return _fractional_range(op, start, end, step, options)
    if any(per_row((end - start) * step, op.count) < 0):
        decline()
    count = derive(lambda first, last: len(range(first, last, step)), start, end)
    extent = extent_from(count)
    like, starts = torch.arange(0, **options), per_row(start, op.count)[:, 0].tolist()
    first, size = starts[0], sizes_of([extent])[0]
    cells = torch.arange(first, first + step * size, step, device=like.device)[None]
    if len(set(starts)) > 1:
        cells = cells + column([own - first for own in starts], 1, like.device)
    y = op.wrap(cells.to(like), (extent,), batch_axis_among([count]))
    return Found(y, mixes_rows=op.uses_batch_size)


def _fractional_range(op: Op, start: Any, end: Any, step: Any, kwargs: dict[str, Any]) -> Sequences:
    """Such as `arange(0.0, length)`, in which all sequences have the same first cells."""
    start = constant(start)
    if start % 1 or step % 1:
        decline()  # rounding could depend on the length
    count = derive(lambda last: len(torch.arange(start, last, step, device="meta")), end)
    extent = extent_from(count)
    size = sizes_of([extent])[0]
    cells = torch.arange(float(start), start + step * size, step, **kwargs)
    return op.wrap(cells[None], (extent,), None)


@rule(torch.tensor, torch.as_tensor, torch.asarray)
def from_numbers(op: Op, data: object, *args: object, **options: object) -> Found | Tensor:
    """Each sequence gets its own values of the sizes in `data`."""
    return _from_data(op, op.func, data, args, options)


@rule(Tensor.new_tensor)
def new_tensor(op: Op, like: Tensor, data: object, **options: object) -> Found | Tensor:
    """As `from_numbers`, with the type and device of a tensor."""
    return _from_data(op, _stored(like).new_tensor, data, (), options)


@rule(torch.scalar_tensor)
def scalar_tensor(op: Op, s: object, dtype: object = None, **options: object) -> Found | Tensor:
    """As `from_numbers`, but even an integer gets the default type of floats."""
    if isinstance(s, Tensor):
        decline()
    return _from_data(
        op, torch.tensor, s, (), options | {"dtype": dtype or torch.get_default_dtype()}
    )


def _from_data(
    op: Op, func: _Make, data: object, args: tuple[object, ...], options: dict[str, object]
) -> Found | Tensor:
    op.require_constant(args, list(options.values()))

    def make(values: object) -> Tensor:
        return func(values, *args, **options)

    if type(data) is Sequences:
        held = data.current().map(make)
        if held.tensor is data.held.tensor:
            return data
        return Sequences.make(op.batch, held, data.extents, data.batch_axis)
    if op.tensors and isinstance(data, list | tuple) and trees.tensors_in(data):
        decline()
    if not op.sizes:
        return make(data)

    def of_row(row: int) -> Any:
        return trees.map_arguments(lambda n: n.values[row] if type(n) in SIZE_TYPES else n, data)

    rows = 1 if all(size.is_uniform for size in op.sizes) else op.count
    padded = make(list(map(of_row, range(rows))))
    shape = tuple(padded.shape[1:])
    if not op.uses_batch_size:
        return op.wrap(padded, shape, BatchAxis(0) if shape[:1] == (1,) else None)
    whole = trees.map_arguments(lambda n: n.combined if type(n) in SIZE_TYPES else n, data)
    return Found(op.wrap(padded, shape, None), mixes_rows=True, combine=lambda: make(whole))
