"""Functions that make a tensor from sizes."""

from typing import Any

import torch
from torch import Tensor

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch.op import Op, constant, decline, number
from rfpad.torch.ragged.dispatch.registry import rule
from rfpad.torch.ragged.rules.common import batch_axis_among, extent_from, per_row
from rfpad.torch.ragged.values.device import column
from rfpad.torch.ragged.values.shapes import BatchAxis, sizes_of
from rfpad.torch.ragged.values.sizes import SIZE_TYPES, derive
from rfpad.torch.ragged.values.tensor import Sequences


@rule(
    "torch.zeros torch.ones torch.empty torch.full torch.rand torch.randn T.new_zeros T.new_ones "
    "T.new_empty T.new_full"
)
def filled_tensor(op: Op) -> Any:
    is_method = op.name.startswith("new")
    like = op.args[0].held.tensor if is_method and type(op.args[0]) is Sequences else None
    first = [like if like is not None else op.args[0]] if is_method else []
    rest, kwargs = list(op.args[len(first) :]), dict(op.kwargs)
    value = [constant(number(rest.pop()))] if op.name.endswith("full") and len(rest) == 2 else []
    given = rest or [kwargs.pop("size")]
    wanted = [number(each) for each in (given[0] if isinstance(given[0], list | tuple) else given)]
    op.require_constant(list(kwargs.values()))
    op.mixes_rows = bool(value) and getattr(op.args[-1], "together", None) is not None
    kwargs = trees.map_arguments(constant, kwargs)
    if op.mixes_rows:
        sizes = [getattr(each, "combined", each) for each in wanted]
        op.combine = lambda: op.func(*first, sizes, op.args[-1].combined, **kwargs)
    # Padding must be finite.
    func: Any = {"empty": torch.zeros, "new_empty": Tensor.new_zeros}.get(op.name, op.func)
    shape = tuple(map(extent_from, wanted))
    if is_method and not op.sizes and not any(type(each) in SIZE_TYPES for each in wanted):
        shared = func(*first, shape, *value, **kwargs)
        op.batch.journal.made[shared] = op.batch.journal.clock
        return shared
    rows = op.count if op.name.startswith("rand") and not op.draws_once else 1
    padded = func(*first, [rows, *sizes_of(shape)], *value, **kwargs)
    return op.wrap(padded, shape, batch_axis_among(wanted))


@rule("torch.arange")
def arange(op: Op) -> Any:
    kwargs = dict(op.kwargs)
    named = [kwargs.pop(name) for name in ("start", "end") if name in kwargs]
    bounds = [number(each) for each in (*op.args, *named)]
    start, end, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    step = constant(kwargs.pop("step", step))
    if not all(isinstance(each, int) for each in (start, end, step)):
        return _fractional_range(op, start, end, step, kwargs)
    if any(per_row((end - start) * step, op.count) < 0):
        decline()
    count = derive(lambda first, last: len(range(first, last, step)), start, end)
    extent = extent_from(count)
    op.mixes_rows = any(each.together is not None for each in op.sizes)
    like, starts = torch.arange(0, **kwargs), per_row(start, op.count)[:, 0].tolist()
    first, size = starts[0], sizes_of([extent])[0]
    cells = torch.arange(first, first + step * size, step, device=like.device)[None]
    if len(set(starts)) > 1:
        cells = cells + column([own - first for own in starts], 1, like.device)
    return op.wrap(cells.to(like), (extent,), batch_axis_among([count]))


def _fractional_range(op: Op, start: Any, end: Any, step: Any, kwargs: dict[str, Any]) -> Any:
    """Such as `arange(0.0, length)`, in which all sequences have the same first cells."""
    start = constant(start)
    if start % 1 or step % 1:
        decline()  # rounding could depend on the length
    count = derive(lambda last: len(torch.arange(start, last, step, device="meta")), end)
    extent = extent_from(count)
    size = sizes_of([extent])[0]
    cells = torch.arange(float(start), start + step * size, step, **kwargs)
    return op.wrap(cells[None], (extent,), None)


@rule("torch.tensor torch.as_tensor torch.asarray torch.scalar_tensor T.new_tensor")
def from_numbers(op: Op) -> Any:
    is_method = op.name == "new_tensor"
    data, *rest = op.args[is_method:]
    first = [op.x.held.tensor] if is_method else []
    op.require_constant(rest, list(op.kwargs.values()))
    if type(data) is Sequences:
        if op.name == "scalar_tensor":  # it takes one number, and no batch of them
            decline()
        held = data.current().map(lambda each: op.func(*first, each, *rest, **op.kwargs))
        if held.tensor is data.held.tensor:
            return data
        return Sequences.make(op.batch, held, data.extents, data.batch_axis)
    if len(op.tensors) > is_method and not isinstance(data, Tensor):
        decline()
    if not op.sizes:
        return op.func(*first, data, *rest, **op.kwargs)

    def of_row(row: int) -> Any:
        return trees.map_arguments(lambda n: n.values[row] if type(n) in SIZE_TYPES else n, data)

    rows = 1 if all(each.is_uniform for each in op.sizes) else op.count
    func: Any = torch.tensor if op.name == "scalar_tensor" else op.func
    padded = func(*first, list(map(of_row, range(rows))), *rest, **op.kwargs)
    if op.name == "scalar_tensor" and op.kwargs.get("dtype") is None:
        padded = padded.to(torch.get_default_dtype())
    op.mixes_rows = any(each.together is not None for each in op.sizes)
    if op.mixes_rows:
        whole = trees.map_arguments(lambda n: n.combined if type(n) in SIZE_TYPES else n, data)
        op.combine = lambda: op.func(*first, whole, *rest, **op.kwargs)
    has_row = padded.shape[1:2] == (1,) and not op.mixes_rows
    return op.wrap(padded, tuple(padded.shape[1:]), BatchAxis(0) if has_row else None)
