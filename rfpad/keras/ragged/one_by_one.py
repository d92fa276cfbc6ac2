"""Runs a layer on each sequence alone, and pads and joins the results."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from rfpad.engine.backend import unconverted
from rfpad.keras import masks, private
from rfpad.keras.layers.base import Versioned, named_layers
from rfpad.keras.masks import Tensor
from rfpad.keras.ragged import calls
from rfpad.keras.ragged.calls import LayerCall
from rfpad.keras.ragged.extents import Extent


class _Alone(NamedTuple):
    """The result of one sequence."""

    outputs: list[Tensor]
    declared: list[Extent | None]
    """The extents that the layer gave its outputs."""
    real: Tensor
    """The mask of the first ragged input, from its first real cell to its last."""
    starts: list[Tensor]
    """The padding in front of that input, on each of its ragged axes."""
    is_plain: Tensor
    """Whether no input has holes, or padding in front."""
    is_empty: Tensor


def run(call: LayerCall, reason: str) -> Any:
    """Give each sequence what the layer returns for it alone. `reason` says why that is needed."""
    problem = f"{call.place} must run on each sequence alone, because {reason}"
    _refuse_old_behaviors(call, problem)
    if private.compiles_with_xla():
        raise ValueError(f"{problem}. XLA cannot do that. Use jit_compile=False.")
    call = call.blanked()
    batch = masks.sizes_of(next(e for e in call.extents if e is not None).mask)[0]
    # One row with all its padding gives the sizes that the stock model's outputs have.
    with keras.StatelessScope(collect_losses=True) as scope:
        template = _row(call, 0, batch).run(calls.as_stock)
    _refuse_side_effects(call, scope, problem)
    padded = calls.output_tensors(template)
    if not all(y.shape.rank and y.shape[0] in (1, None) for y in padded):
        raise ValueError(
            f"{problem}, but one of its results has no batch axis, so they cannot be joined. "
            "Return one row for each sequence."
        )
    join = _join_eagerly if tf.executing_eagerly() else _join_in_graph
    results, found, valid = join(call, batch, padded, problem)
    valid = masks.require(
        valid,
        f"{problem}. It changes the length, so its mask may have no holes and no padding in "
        'front. Pad each sequence at its end only (padding="post").',
    )
    results = [masks.mark_invalid(y, valid) for y in results]
    return calls.with_output_extents(calls.replace_tensors(template, results), found)


def _refuse_old_behaviors(call: LayerCall, problem: str) -> None:
    for path, layer in named_layers(call.layer):
        if isinstance(layer, Versioned) and not layer._gives_results_alone:
            raise ValueError(
                f"{problem}. That would change the results of {path}, which reads the padded "
                f"batch under behavior {layer.behavior}. Convert the model to behavior 5."
            )


def _refuse_side_effects(call: LayerCall, scope: Any, problem: str) -> None:
    variables = getattr(call.layer, "variables", [])
    updated = [v for v in variables if id(v) in scope.state_mapping]
    updated = [v.path for v in updated if not private.is_random_state(v)]
    if updated or scope.losses:
        effect = f"updates {updated[0]}" if updated else "adds a loss"
        raise ValueError(
            f"{problem}. But it also {effect}, which needs the whole batch. Move the ops that mix "
            "cells into a layer of their own, such as a Lambda, or use a pooling layer."
        )


def _row(call: LayerCall, index: Any, batch: Any) -> LayerCall:
    """The call on one row of the batch, with its padding."""

    def pick(x: Tensor, *, is_ragged: bool) -> Tensor:
        if not x.shape.rank:
            return x
        rows = masks.sizes_of(x)[0]
        if is_ragged or not isinstance(rows, int):
            return tf.gather(x, [index if is_ragged else tf.minimum(index, rows - 1)])
        # A constant is shared by all rows.
        return tf.gather(x, [index]) if isinstance(batch, int) and rows == batch else x

    pairs = zip(call.tensors, call.extents, strict=True)
    tensors = [pick(x, is_ragged=extent is not None) for x, extent in pairs]
    found = [e and e._replace(mask=pick(e.mask, is_ragged=True)) for e in call.extents]
    return call.with_tensors(tensors).with_extents(found)


def _run_alone(row: LayerCall, problem: str) -> _Alone:
    tensors, found, fronts = list(row.tensors), list(row.extents), []
    is_plain, is_empty = tf.constant(True), tf.constant(False)
    for i, extent in enumerate(row.extents):
        if extent is None:
            continue
        spans = {axis: _span(extent.along(axis)[0]) for axis in extent.axes}
        tensors[i] = _crop(tensors[i], spans)
        mask = _crop(extent.mask, dict(enumerate(spans.values(), 1)))
        found[i], starts = extent._replace(mask=mask), [start for start, _ in spans.values()]
        fronts.append((mask, starts))
        is_plain &= tf.reduce_all(mask) & tf.equal(tf.add_n(starts), 0)
        is_empty |= ~tf.reduce_any(mask)
    alone = row.with_tensors(tensors).with_extents(found)
    with _explained(problem):
        outputs = alone.run(calls.as_stock)
    declared = calls.declared_extents(alone, outputs)
    return _Alone(calls.output_tensors(outputs), declared, *fronts[0], is_plain, is_empty)


@contextlib.contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"{problem}, but it fails at a sequence's own length. Let it take any length: pool "
            "instead of flattening, and read sizes with keras.ops.shape(x) rather than x.shape."
        ) from error


def _span(real: Tensor) -> tuple[Tensor, Tensor]:
    """From the first real cell to just past the last. An empty sequence keeps one cell."""
    cells = tf.range(tf.size(real))
    end = tf.reduce_max(tf.where(real, cells + 1, 1))
    return tf.reduce_min(tf.where(real, cells, end - 1)), end


def _crop(x: Tensor, spans: dict[int, tuple[Tensor, Tensor]]) -> Tensor:
    return x[tuple(slice(*spans.get(axis, (None,))) for axis in range(len(x.shape)))]


def _place(alone: _Alone, i: int, axes: tuple[int, ...], padded: Tensor) -> tuple[Tensor, ...]:
    """One output of a sequence, padded like `padded`; its mask; and whether it could be placed."""
    y, own = alone.outputs[i], alone.declared[i]
    if not axes:
        return y, tf.constant([True]), tf.constant([True])
    sizes = tf.gather(tf.shape(y), (0, *axes))
    real = tf.fill(sizes, ~alone.is_empty)
    starts, valid = [0] * len(axes), alone.is_plain | alone.is_empty
    if len(axes) == len(alone.starts):
        # Holes, and padding in front, stay where they are if the length does.
        real, same_sizes = _restrict(real, alone.real)
        starts = [tf.where(same_sizes, start, 0) for start in alone.starts]
        valid |= same_sizes
    if own is not None and own.axes == axes:
        real, _ = _restrict(real, own.mask)
    full = tf.shape(padded)
    ends = [full[axis] - sizes[1 + j] - starts[j] for j, axis in enumerate(axes)]
    widths = dict(zip(axes, zip(starts, ends, strict=True), strict=True))
    y = tf.pad(y, [widths.get(axis, (0, 0)) for axis in range(len(y.shape))])
    return y, tf.pad(real, [(0, 0), *widths.values()]), valid[None]


def _restrict(real: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """`real & mask` if their sizes are equal, or else `real`; and whether they are."""
    same_sizes = tf.reduce_all(tf.equal(tf.shape(real), tf.shape(mask)))
    return tf.cond(same_sizes, lambda: real & mask, lambda: real), same_sizes


_Joined = tuple[list[Tensor], list[Extent | None], Tensor]


def _join_eagerly(call: LayerCall, batch: int, padded: Sequence[Tensor], problem: str) -> _Joined:
    rows = [_run_alone(_row(call, index, batch), problem) for index in range(batch)]
    results, found, valid = [], [], tf.ones([batch], tf.bool)
    for i, full in enumerate(padded):
        if any(len(row.outputs[i].shape) != len(full.shape) for row in rows):
            raise ValueError(f"{problem}, but the rank of its result depends on the length.")
        sizes = zip(full.shape, *(row.outputs[i].shape for row in rows), strict=True)
        ragged = {axis for axis, size in enumerate(sizes) if len(set(size)) > 1}
        if 0 in ragged:
            raise ValueError(f"{problem}, but its result does not have the batch axis first.")
        declared = filter(None, (row.declared[i] for row in rows))
        axes = tuple(sorted(ragged.union(*(extent.axes for extent in declared))))
        placed = zip(*(_place(row, i, axes, full) for row in rows), strict=True)
        y, mask, could_place = (tf.concat(list(parts), 0) for parts in placed)
        results.append(y)
        found.append(Extent(mask, axes) if axes else None)
        valid &= could_place
    return results, found, valid


def _join_in_graph(call: LayerCall, batch: Any, padded: Sequence[Tensor], problem: str) -> _Joined:
    ragged: dict[int, tuple[int, ...]] = {}

    @unconverted
    def one(index: Tensor) -> list[tuple[Tensor, ...]]:
        # An outer trial would otherwise keep random state that belongs to the loop's body.
        with keras.StatelessScope() if calls.IS_TRIAL.get() else contextlib.nullcontext():
            alone = _run_alone(_row(call, index, batch), problem)
        placed = []
        for i, y in enumerate(alone.outputs):
            unknown = [axis for axis in range(1, len(y.shape)) if y.shape[axis] is None]
            ragged[i] = tuple(unknown)
            placed.append(
                tuple(tf.squeeze(part, 0) for part in _place(alone, i, ragged[i], padded[i]))
            )
        return placed

    signature = [(y.dtype, tf.bool, tf.bool) for y in padded]
    joined = tf.map_fn(one, tf.range(batch), fn_output_signature=signature, infer_shape=False)
    results, found, valid = [], [], tf.ones([batch], tf.bool)
    rows = batch if isinstance(batch, int) else None
    for i, (y, mask, could_place) in enumerate(joined):
        shape = [rows, *padded[i].shape[1:]]
        results.append(_with_shape(y, shape))
        mask = _with_shape(mask, [shape[axis] for axis in (0, *ragged[i])])
        found.append(Extent(mask, ragged[i]) if ragged[i] else None)
        valid &= _with_shape(could_place, [rows])
    return results, found, valid


def _with_shape(x: Tensor, shape: Sequence[int | None]) -> Tensor:
    """State the known sizes of a tensor with a reshape, since LiteRT has no `EnsureShape`."""
    running = tf.shape(x)
    return tf.reshape(x, [running[axis] if n is None else n for axis, n in enumerate(shape)])
