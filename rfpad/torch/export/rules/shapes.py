"""Ops that rearrange axes."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rfpad.torch.export.graph import Builder, Node, Shape, Value
from rfpad.torch.export.rules.elementwise import with_rank
from rfpad.torch.export.rules.registry import aten, rewrite, rule
from rfpad.torch.export.sizes.formulas import Term, at_least, equal, varies


@rule(aten.permute)
def permute(b: Builder, x: Value, order: Sequence[int]) -> Value:
    """Reorder the axes behind the batch."""
    order = [x.axis(place) for place in order]
    shape = [x.shape[place] for place in order]
    if x.is_folded and order[0] == 0:
        return Value(shape, x.dtype, folded=x.folded.permute(order))
    return Value(shape, x.dtype, rows=x.rows.permute([0, *(place + 1 for place in order)]))


@rewrite(aten.transpose.int)
def _transpose(x: Tensor, a: int, b: int) -> Tensor:
    """Permute two axes."""
    order = list(range(x.dim()))
    if order:
        order[a], order[b] = order[b], order[a]
    return x.permute(order)


@rewrite(aten.t)
def _t(x: Tensor) -> Tensor:
    """Transpose a matrix."""
    return x.transpose(0, -1)


@rule(aten.expand)
def expand(b: Builder, x: Value, sizes: Sequence[Term], **kwargs: object) -> Value:
    """Grow the axes of size 1 to their padded sizes."""
    x = with_rank(x, len(sizes))
    pairs = [(old, old if new == -1 else new) for old, new in zip(x.shape, sizes, strict=True)]
    shape = [new if old == 1 else b.domain.same(old, new) for old, new in pairs]
    grown = [b.capacity(new) if old == 1 else -1 for old, new in pairs]
    return Value(shape, x.dtype, rows=x.rows.expand([-1, *grown]))


@rewrite(aten.repeat)
def _repeat(x: Tensor, times: Sequence[int]) -> Tensor:
    """Tile one axis at a time."""
    x = x[(None,) * (len(times) - x.dim())]
    for axis, count in enumerate(times):
        if not isinstance(count, int) or count != 1:
            x = _tiled(x, axis, axis, count)
    return x.clone(memory_format=torch.contiguous_format)


@rewrite(aten.repeat_interleave.self_int)
def _repeat_interleave(x: Tensor, count: int, axis: int | None, **kwargs: object) -> Tensor:
    """Tile each cell in its place."""
    x, axis = (x.flatten(), 0) if axis is None else (x, axis % x.dim())
    return _tiled(x, axis, axis + 1, count).clone(memory_format=torch.contiguous_format)


def _tiled(x: Tensor, axis: int, new_axis: int, count: int) -> Tensor:
    sizes = [count if place == new_axis else -1 for place in range(x.dim() + 1)]
    return x.unsqueeze(new_axis).expand(sizes).flatten(axis, axis + 1)


@rewrite(aten.unsqueeze)
def _unsqueeze(x: Tensor, axis: int) -> Tensor:
    """Reshape with one more axis."""
    axis %= x.dim() + 1
    return x.view((*x.shape[:axis], 1, *x.shape[axis:]))


@rewrite(aten.squeeze)
def _squeeze(x: Tensor, axes: int | Sequence[int] | None = None) -> Tensor:
    """Reshape without the chosen axes of size 1."""
    axes = range(x.dim()) if axes is None else [axes] if isinstance(axes, int) else axes
    chosen = {place % max(x.dim(), 1) for place in axes}
    return x.view([size for axis, size in enumerate(x.shape) if axis not in chosen or size != 1])


@rewrite(aten.flatten.using_ints)
def _flatten(x: Tensor, first: int, last: int) -> Tensor:
    """Reshape to the product of the sizes."""
    first, last = first % max(x.dim(), 1), last % max(x.dim(), 1) + 1
    return x.reshape((*x.shape[:first], math.prod(x.shape[first:last]), *x.shape[last:]))


@rewrite(aten.unflatten.int)
def _unflatten(x: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
    """Reshape with the given sizes in place of one."""
    axis %= x.dim()
    return x.view((*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


@rewrite(aten.pixel_shuffle)
def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    """Move channels into the height and width."""
    *front, _, height, width = x.shape
    x = x.reshape((-1, factor, factor, height, width)).permute(0, 3, 1, 4, 2)
    return x.reshape((*front, -1, height * factor, width * factor)).clone(
        memory_format=torch.contiguous_format
    )


@rewrite(aten.pixel_unshuffle)
def _pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    """Move parts of the height and width into the channels."""
    *front, channels, height, width = x.shape
    height, width = height // factor, width // factor
    x = x.reshape((math.prod(front) * channels, height, factor, width, factor))
    return (
        x.permute(0, 2, 4, 1, 3)
        .reshape((*front, -1, height, width))
        .clone(memory_format=torch.contiguous_format)
    )


@rule(aten.view.default, aten.reshape, aten._unsafe_view)
def reshape(b: Builder, x: Value, sizes: Sequence[Term]) -> Value:
    """Reshape the padded batch, and move cells where padding would lie between them."""
    total, known = math.prod(x.shape), math.prod(size for size in sizes if size != -1)
    shape = tuple(b.domain.extent(total // known if size == -1 else size) for size in sizes)
    b.domain.same(total, math.prod(shape))
    if shape == x.shape and x.is_folded:
        return Value(shape, x.dtype, folded=x.folded)
    groups = _groups(b, x.shape, shape)
    if all(_is_packed(old) and _is_packed(new) for old, new in groups):
        source = x.folded if x.is_folded else x.rows
        if shape[:1] == (1,):
            return Value(shape, x.dtype, folded=_viewed(b, source, shape[1:]))
        return Value(shape, x.dtype, rows=_viewed(b, source, shape))
    # Padding lies between the real cells, as when an image is flattened, so the cells must move.
    rows = x.rows.reshape([x.rows.shape[0], *(math.prod(b.capacities(old)) for old, _ in groups)])
    flat = Value([math.prod(old) for old, _ in groups], x.dtype, rows=rows)
    for axis, (old, new) in enumerate(groups):
        if not (_is_packed(old) and _is_packed(new)):
            flat = b.take(flat, axis, _sources(b, old, new), flat.shape[axis])
    return Value(shape, x.dtype, rows=_viewed(b, flat.rows, shape))


def _viewed(b: Builder, node: Node, shape: Shape) -> Node:
    return node.reshape([node.shape[0], *b.capacities(shape)])


def _is_packed(sizes: Shape) -> bool:
    """Whether these axes have all their real cells in front when they are read as one axis."""
    return not any(map(varies, [size for size in sizes if size != 1][1:]))


def _groups(b: Builder, old: Shape, new: Shape) -> list[tuple[Shape, Shape]]:
    """Split a reshape into the smallest runs of axes that hold the same cells."""
    old, new = (tuple(size for size in shape if size != 1) for shape in (old, new))
    cuts = [(0, 0)]
    for i, j in itertools.product(range(1, len(old)), range(1, len(new))):
        is_later = i > cuts[-1][0] and j > cuts[-1][1]
        if is_later and b.domain.always(equal(math.prod(old[:i]), math.prod(new[:j]))):
            cuts.append((i, j))
    cuts.append((len(old), len(new)))
    return [(old[i:k], new[j:m]) for (i, j), (k, m) in itertools.pairwise(cuts)]


def _sources(b: Builder, old: Shape, new: Shape) -> Node:
    """For each cell of the padded new axes, its place among the padded old axes."""
    place: Node = 0  # among the real cells
    for axis, size in enumerate(new):
        place = place * b.per_row(size, len(new)) + b.along(b.positions(size), axis, len(new))
    place, source, step = place.flatten(1), 0, 1
    for size in reversed(old[1:]):
        length = b.per_row(
            size if b.domain.always(at_least(size, 1)) else b.domain.maximum(size, 1)
        )
        outer = b.call(torch.floor_divide, place, length)
        source, place, step = (
            source + (place - outer * length) * step,
            outer,
            step * b.capacity(size),
        )
    return source + place * step
