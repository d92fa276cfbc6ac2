"""Compares everything that a function gives for a padded batch with each sequence alone."""

import math

import torch

from rfpad.torch import lengths, lengths_of
from rfpad.torch.ragged.values.padding import LAYOUTS, from_user
from rfpad.torch.ragged.values.shapes import ragged_axes, shape_alone
from tests.support.batches import Function

# Rounding in a narrow type carries over into the wider ones that are computed from it.
TOLERANCES = {torch.float32: 1e-3, torch.complex64: 1e-3, torch.float16: 3e-2, torch.bfloat16: 2e-1}


def tensors_in(result):
    if isinstance(result, tuple | list):
        return [each for item in result for each in tensors_in(item)]
    return [result] if isinstance(result, torch.Tensor) else []


def batch_of(rows, axes, extra=0, side="right"):
    """The rows in one tensor, with `extra` more cells than the longest and NaN in the padding."""
    sizes = [max(row.shape[a] for row in rows) + extra * (a in axes) for a in range(rows[0].dim())]
    fill = math.nan if rows[0].is_floating_point() or rows[0].is_complex() else 99
    batch = torch.full((len(rows), *sizes[1:]), fill).to(rows[0].dtype)
    for place, row in enumerate(rows):
        _cells(batch, place, row, side).copy_(row)
    return batch


def _cells(batch, place, row, side):
    pairs = zip(row.shape[1:], batch.shape[1:], strict=True)
    cuts = [slice(n) if side == "right" else slice(size - n, size) for n, size in pairs]
    return batch[(slice(place, place + 1), *cuts)]


def _rows_of(y, count):
    """Each sequence's part of a result, wherever the result has its batch axis."""
    layout = LAYOUTS.get(y)
    shapes = [shape_alone(layout.extents, row) for row in range(count)]
    if axes := ragged_axes(layout.extents):
        assert lengths_of(y).view(count, -1).tolist() == [[s[a] for a in axes] for s in shapes]
    padded = from_user(y, layout)
    return [padded[row % len(padded)][tuple(map(slice, s))] for row, s in enumerate(shapes)]


def _score(results):
    """A loss that weighs each cell differently."""
    parts = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]
    parts = [y.flatten() for y in parts if y.requires_grad]
    return sum((y * (torch.arange(len(y)) * 0.7 + 1).cos()).sum() for y in parts)


def _gradients(loss, tensors):
    wanted = [each for each in tensors if each.requires_grad]
    if not isinstance(loss, torch.Tensor) or not wanted:
        return [torch.zeros_like(each) for each in wanted]
    return torch.autograd.grad(loss, wanted, allow_unused=True, materialize_grads=True)


def compare_with_alone(function, rows, axes, weights=(), extra=0, side="right"):
    """Check values, shapes, dtypes, lengths and gradients. Return the scope's `one_by_one`."""
    is_smooth = rows[0].is_floating_point() or rows[0].is_complex()

    def forward(x):
        # One more ragged axis keeps a result from being taken for a loss over the whole batch.
        time = x.shape[axes[0]]
        return [y.unsqueeze(-1).expand(*y.shape, time) for y in tensors_in(function(x.clone()))]

    inputs = [row.clone().requires_grad_(is_smooth) for row in rows]
    expected = [forward(each) for each in inputs]
    try:
        wanted = _gradients(_score([y for own in expected for y in own]), [*inputs, *weights])
    except (RuntimeError, NotImplementedError):
        wanted = None  # torch has no gradient for it

    model, x = Function(forward), batch_of(rows, axes, extra, side).requires_grad_(is_smooth)
    n = [[row.shape[axis] for axis in axes] for row in rows]
    with lengths(model, n, axes, side) as scope:
        results = model(x)
    found = list(zip(*(_rows_of(y, len(rows)) for y in results), strict=True))
    limit = max(TOLERANCES.get(y.dtype, 1e-7) for y in (x, *results))
    options = {"rtol": limit, "atol": limit, "equal_nan": True}
    for row, (own, alone) in enumerate(zip(found, expected, strict=True)):
        torch.testing.assert_close(own, alone, **options, msg=lambda m, r=row: f"row {r}: {m}")
    if wanted is not None:
        slopes = list(_gradients(_score([y for own in found for y in own]), [x, *weights]))
        if is_smooth:
            whole = torch.zeros_like(x)
            for place, row in enumerate(rows):
                _cells(whole, place, row, side).copy_(wanted[place])
            wanted = [whole, *wanted[len(rows) :]]
        for slope, alone in zip(slopes, wanted, strict=True):
            # A gradient that is not finite alone has no value to keep.
            slope = torch.where(alone.isfinite(), slope, alone)
            torch.testing.assert_close(slope, alone, **options, msg=lambda m: f"gradient: {m}")
    return scope.one_by_one
