"""Holds a function's results for a padded batch to the two rules.

Each sequence gets the values, lengths and gradients that it gets alone. All else is as in the stock
call on the padded batch, which alone says where a result has its rows.
"""

import math
from typing import NamedTuple

import torch

from rfpad.torch.ragged.errors import UnjoinableError
from rfpad.torch.ragged.values.padding import LAYOUTS, from_user
from tests.support.engines import DeclinedError, eager
from tests.survey.comparison import are_lengths, tensors

# Rounding in a narrow type carries over into the wider ones that are computed from it.
TOLERANCES = {torch.float32: 1e-3, torch.complex64: 1e-3, torch.float16: 3e-2, torch.bfloat16: 2e-1}


class Argument(NamedTuple):
    """A further argument, as each sequence gets it alone."""

    rows: list[torch.Tensor]
    fill: float | None = None
    """What its padding holds, if it has the input's ragged axes."""
    is_shared: bool = False

    def whole(self, axes, extra, side):
        if self.is_shared:
            return self.rows[0]
        if self.fill is None:
            return torch.cat(self.rows)
        return batch_of(self.rows, axes, extra, side, self.fill)


class _Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, **arguments):
        return self.function(x, **arguments)


def tensors_in(result):
    return list(tensors(result).values())


def batch_of(rows, axes, extra=0, side="right", fill=None):
    """The rows in one tensor, with `extra` more cells than the longest and NaN in the padding."""
    sizes = [max(row.shape[a] for row in rows) + extra * (a in axes) for a in range(rows[0].dim())]
    if fill is None:
        fill = math.nan if rows[0].is_floating_point() or rows[0].is_complex() else 99
    batch = torch.full((len(rows), *sizes[1:]), fill).to(rows[0].dtype)
    for place, row in enumerate(rows):
        _cropped(batch[place : place + 1], row.shape, side).copy_(row)
    return batch


def _cropped(y, shape, side):
    pairs = zip(shape, y.shape, strict=True)
    return y[tuple(slice(n) if side == "right" else slice(size - n, size) for n, size in pairs)]


class _Stock(NamedTuple):
    """A result of the stock call that is made of one part for each row."""

    shape: torch.Size
    axis: int | None
    """`None` if all rows share it."""


def _stock_results(function, x, arguments, shared):
    """For each result, its `_Stock`. It is `None` where the stock call mixes rows, or fails."""
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    def call(x, rows=slice(None)):
        own = {name: value if name in shared else value[rows] for name, value in arguments.items()}
        return [y.detach() for y in tensors_in(function(x[rows].clone(), **own))]

    def outcome(x):
        parts = zip(*(call(x, slice(row, row + 1)) for row in range(len(x))), strict=True)
        return [_stock_result(y, rows) for y, rows in zip(call(x), parts, strict=True)]

    # Sizes that come from the data differ between these inputs.
    inputs = [scale * (noise + 0.5) for scale in (3, -1, 0)]
    inputs = [full > 0 if x.dtype == torch.bool else full.to(x.dtype) for full in inputs]
    try:
        call(inputs[0], slice(2))  # A function that broadcasts its rows may need just so many.
        columns = zip(outcome(inputs[0]), outcome(inputs[1]), call(inputs[2]), strict=True)
        return [a if a and a == b and a.shape == flat.shape else None for a, b, flat in columns]
    except Exception:
        return None


def _stock_result(y, rows):
    def fits(parts):
        return all(
            part.shape == row.shape and part.dtype == row.dtype and _is_close(part, row)
            for part, row in zip(parts, rows, strict=True)
        )

    if not y.numel():
        return None
    if y.dim() and fits([y] * len(rows)):
        return _Stock(y.shape, None)
    axes = [a for a, size in enumerate(y.shape) if size % len(rows) == 0]
    if _is_constant(y):  # any way to cut it would fit
        axes = [axis for axis in axes if y.shape[axis] == len(rows)]
    return next((_Stock(y.shape, a) for a in axes if fits(y.chunk(len(rows), a))), None)


def _is_constant(y):
    return _is_close(y, y.flatten()[:1].expand(y.numel()).view(y.shape))


def _is_close(one, other):
    return torch.allclose(one, other, 1e-5, 1e-8, equal_nan=True)


def _rows_by_stock(y, lengths, stock, alone, side):
    """Each sequence's part of a result, from the place where the stock call has it."""
    count, axis = len(alone), stock.axis
    if y in LAYOUTS and LAYOUTS.get(y).is_packed and axis is not None:
        # The stock call has selected padded cells too, which no sequence has alone.
        return y.split([own.shape[axis] for own in alone], axis)
    if axis is None and y.dim() > len(stock.shape):
        # A tensor that is made from the length, such as a window, cannot be shared.
        longest = max(alone, key=torch.numel)
        assert _is_constant(longest) or not all(_is_start_of(longest, own, side) for own in alone)
        return [_cropped(row, own.shape, side) for row, own in zip(y, alone, strict=True)]
    # A size such as -length % 4 may be larger alone.
    needed = [
        max(own.shape[a] for own in alone) * (count if a == axis else 1) for a in range(y.dim())
    ]
    assert list(y.shape) == list(map(max, stock.shape, needed)), f"{y.shape} for {stock}"
    parts = [y] * count if axis is None else y.chunk(count, axis)
    is_merged = lengths is not None and lengths.tolist() == [1] * count  # it may be of length 1
    if axis is None or (all(own.shape[axis] == 1 for own in alone) and not is_merged):
        assert are_lengths(lengths, y, alone, axis), f"the lengths are {lengths}"
    return [_cropped(part, own.shape, side) for part, own in zip(parts, alone, strict=True)]


def _is_start_of(longest, own, side):
    fits = all(map(int.__le__, own.shape, longest.shape)) and side == "right"
    return fits and not own.requires_grad and _cropped(longest, own.shape, side).equal(own)


def _rows_by_layout(y, alone):
    """The same for a result of `lengths` whose rows the stock call would mix."""
    padded = from_user(y, layout := LAYOUTS.get(y))
    if padded.dim() == alone[0].dim() + 2:  # The batch has the axis that `squeeze` drops alone.
        padded = padded.squeeze(layout.batch_axis.axis + 1)
    return [_cropped(padded[i % len(padded)], own.shape, "right") for i, own in enumerate(alone)]


def _score(results):
    """A loss that weighs each cell differently."""
    parts = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]
    parts = [y.flatten() for y in parts if y.requires_grad]
    return sum((y * (torch.arange(len(y)) * 0.7 + 1).cos()).sum() for y in parts)


def _gradients(loss, tensors):
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    if not isinstance(loss, torch.Tensor) or not wanted:
        return [torch.zeros_like(tensor) for tensor in wanted]
    return torch.autograd.grad(loss, wanted, allow_unused=True, materialize_grads=True)


def run_settled(engine, model, x, n, axes, side, arguments, names, **options):
    """Run an engine. If it asks how to read an argument, answer, as a user would."""
    try:
        return engine(model, x, n, axes, side, arguments, **options)
    except ValueError as error:
        if "per_row=" not in str(error):
            raise
    per_row = [name for name in arguments if name not in names]
    return engine(model, x, n, axes, side, arguments, shared=names, per_row=per_row)


def compare_with_alone(
    function, rows, axes, weights=(), extra=0, side="right", arguments=None, engine=eager
):
    """Check values, shapes, dtypes, lengths, writes and gradients. Return `one_by_one`."""
    arguments, is_smooth = arguments or {}, rows[0].is_floating_point() or rows[0].is_complex()
    x = batch_of(rows, axes, extra, side).requires_grad_(is_smooth)
    given = {name: argument.whole(axes, extra, side) for name, argument in arguments.items()}
    shared = [name for name, argument in arguments.items() if argument.is_shared]
    stocks = _stock_results(function, x, given, shared)
    first = function(rows[0].clone(), **{name: a.rows[0] for name, a in arguments.items()})
    ranks = [y.dim() for y in tensors_in(first)]
    stocks = stocks if stocks and len(stocks) == len(ranks) else [None] * len(ranks)
    stocks = [
        s if s and len(s.shape) == rank else None for s, rank in zip(stocks, ranks, strict=True)
    ]
    if not all(stocks):
        # Where rows are mixed, a value may only seem shared, and an argument may go with no row.
        stocks = [stock if stock and stock.axis is not None else None for stock in stocks]
    per_row = [name for name in arguments if name not in shared]
    options = {} if all(stocks) else {"shared": shared, "per_row": per_row}
    if not all(stocks) and any(len(rows) in given[name].shape[1:] for name in per_row):
        raise DeclinedError("the stock call may have the batch on another axis of an argument")

    def forward(x, **arguments):
        time, results = x.shape[axes[0]], tensors_in(function(x, **arguments))
        # One more ragged axis keeps a result from being taken for a loss over the whole batch.
        return [
            y if stock else y.unsqueeze(-1).expand(*y.shape, time)
            for y, stock in zip(results, stocks, strict=True)
            if stock or engine is eager
        ]

    inputs = [row.clone().requires_grad_(is_smooth) for row in rows]
    written = [row.clone() for row in inputs]
    expected = [
        forward(row, **{name: argument.rows[place] for name, argument in arguments.items()})
        for place, row in enumerate(written)
    ]
    try:
        wanted = _gradients(_score([y for own in expected for y in own]), [*inputs, *weights])
    except (RuntimeError, NotImplementedError):
        wanted = None  # torch has no gradient for it

    n, own = [[row.shape[axis] for axis in axes] for row in rows], x.clone()
    model = _Model(lambda x, **arguments: dict(enumerate(forward(x, **arguments)))).eval()
    model.layers = function if isinstance(function, torch.nn.Module) else None
    known = [stock for stock in stocks if stock or engine is eager]
    try:
        ran = run_settled(engine, model, own, n, axes, side, given, shared, **options)
    except UnjoinableError as error:
        once = [i for i, stock in enumerate(known) if stock and stock.axis is None]
        if all(row[i].equal(expected[0][i]) for row in expected for i in once):
            raise
        raise DeclinedError("a value of each sequence could be taken for a loss") from error
    columns = zip(ran.results, ran.lengths, known, zip(*expected, strict=True), strict=True)
    found = [
        _rows_by_stock(y, lengths, stock, alone, side) if stock else _rows_by_layout(y, alone)
        for y, lengths, stock, alone in columns
    ]
    limit = max(TOLERANCES.get(y.dtype, 1e-7) for y in (x, *ran.results))
    options = {"rtol": limit, "atol": limit, "equal_nan": True}
    for row, alone in enumerate(expected):
        ours = [
            *(parts[row] for parts in found),
            _cropped(own[row : row + 1], rows[row].shape, side),
        ]
        torch.testing.assert_close(
            ours, [*alone, written[row]], **options, msg=lambda m, r=row: f"row {r}: {m}"
        )
    # Such a slope comes from a singular matrix, and is nothing but rounding error.
    if wanted is not None and not any((w.abs().nan_to_num(0, 0) > 1e15).any() for w in wanted):
        loss = _score([parts[row] for row in range(len(rows)) for parts in found])
        slopes = list(_gradients(loss, [x, *weights]))
        if is_smooth:
            wanted = [batch_of(wanted[: len(rows)], axes, extra, side, 0.0), *wanted[len(rows) :]]
            # torch's own gradient at a NaN depends on whether its kernel is vectorized there.
            wanted[0] = wanted[0].masked_fill(
                batch_of(rows, axes, extra, side, 0.0).isnan(), math.nan
            )
        for slope, alone in zip(slopes, wanted, strict=True):
            # A gradient that is not finite alone has no value to keep.
            slope = torch.where(alone.isfinite(), slope, alone)
            torch.testing.assert_close(slope, alone, **options, msg=lambda m: f"gradient: {m}")
    if all(stocks):
        _compare_padding(ran.results, found, lambda: forward(x.detach().clone(), **given))
    return ran.one_by_one


def _compare_padding(results, parts, stock_call):
    """A padded cell holds 0, or what the stock call has there."""
    try:
        stock = stock_call()
    except Exception:
        return  # the function cannot take this padding
    for y, own, theirs in zip(results, parts, stock, strict=True):
        if y.is_contiguous() and theirs.shape == y.shape:
            rest = y.detach().clone()
            for part in own:
                start = part.storage_offset() - y.storage_offset()
                rest.as_strided(part.shape, part.stride(), start).zero_()
            assert ((rest == 0) | rest.isclose(theirs, equal_nan=True)).all(), (
                f"the padding holds {rest}"
            )


def compare_draws(program, extra=0, side="right", engine=eager):
    """Rows get different random numbers exactly where they do in the stock call."""
    rows, axes, arguments = program.rows, program.axes, program.used_arguments
    given = {name: argument.whole(axes, extra, side) for name, argument in arguments.items()}
    shared = [name for name, argument in arguments.items() if argument.is_shared]
    x, n = batch_of(rows, axes, extra, side), [[row.shape[axis] for axis in axes] for row in rows]
    try:
        stock = program.drawing(x.nan_to_num(0, 0, 0), **given)
        for count in 1, 2:
            own = {k: v if k in shared else v[:count] for k, v in given.items()}
            program.drawing(x[:count].nan_to_num(0, 0, 0), **own)
    except Exception:
        return  # there is no stock call to look like
    ran = run_settled(engine, _Model(program.drawing).eval(), x, n, axes, side, given, shared)
    assert (ran.output.shape, len(ran.output.unique())) == (stock.shape, len(stock.unique()))
