"""From a Keras mask, `[batch, *leading spatial axes]`, to lengths and back."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from behavior_versions.errors import quote
from rfpad.engine.padded import NO_HINTS
from rfpad.keras import private
from rfpad_tensorflow import guards

Tensor = Any

_KNOWN = "_rfpad_lengths"
"""The attribute under which a mask remembers its lengths, so that it is checked only once."""

HINTS = contextvars.ContextVar("hints", default=NO_HINTS)
"""What the model around the running layer knows about the padding of its input and output."""

_POSTPONED: contextvars.ContextVar[tuple[Any, list[Tensor]] | None] = contextvars.ContextVar(
    "postponed", default=None
)
"""The graph of the running model, and the conditions that `mark_invalid` was given in it."""


class MaskLengths(NamedTuple):
    """The lengths that a mask stands for. Without a mask, the fields are `None`."""

    lengths: Tensor = None
    """`[batch, n]`, for the first n spatial axes."""
    valid: Tensor | None = None
    """In a graph, whether each sequence's real cells are a box that starts at the origin."""

    def guard(self, y: Tensor) -> Tensor:
        """Make NaN of each sequence whose mask is not valid."""
        return mark_invalid(y, self.valid)


def mark_invalid(y: Tensor, valid: Tensor | None) -> Tensor:
    """Make the sequences that are not valid show, because XLA and LiteRT drop assertions."""
    if valid is None:
        return y
    if (postponed := _POSTPONED.get()) is not None and postponed[0] is valid.graph:
        if not any(entry is valid for entry in postponed[1]):
            postponed[1].append(valid)
        return y
    return guards.marked(y, valid)


@contextlib.contextmanager
def postponing_marks() -> Iterator[list[Tensor]]:
    """Collect the conditions of `mark_invalid`, so that a model can apply them only once."""
    conditions: list[Tensor] = []
    token = _POSTPONED.set((tf.compat.v1.get_default_graph(), conditions))
    try:
        yield conditions
    finally:
        _POSTPONED.reset(token)


mark_output = guards.marked_output


def require(valid: Tensor, message: str) -> Tensor | None:
    """Raise unless a condition holds for each sequence. A graph also gets it back, to mark."""
    if tf.executing_eagerly():
        if not tf.reduce_all(valid):
            at_fault = quote(tf.where(~valid)[:, 0].numpy().tolist())
            raise ValueError(f"{message} Sequences at fault: {at_fault}")
        return None
    return guards.asserted(valid, message)


def mask_of(inputs: Tensor, mask: Tensor | None) -> Tensor | None:
    """The mask that says which cells of the inputs are real, if there is one."""
    if mask is None:
        # A subclass's `super().call(inputs)` leaves the argument out.
        mask = private.attached_mask(inputs)
    # TimeDistributed hands on one value for each sample, which says nothing of its cells.
    return None if mask is None or len(mask.shape) < 2 else mask


def read(name: str, inputs: Tensor, mask: Tensor | None, *, channels_last: bool) -> MaskLengths:
    """Check the mask of the inputs of the layer with this name, and give its lengths."""
    mask = mask_of(inputs, mask)
    if mask is None:
        return MaskLengths()
    rank = len(inputs.shape)
    axes = [0, *(range(1, rank - 1) if channels_last else range(2, rank))][: len(mask.shape)]
    misfit = (
        f"layer {quote(name)} got a mask of shape {mask.shape} for inputs of shape {inputs.shape} "
        f"with channels {'last' if channels_last else 'first'}. Give a mask with the batch axis "
        "and one or more leading spatial axes of the inputs, and no channel axis."
    )
    if not mask.shape.is_compatible_with([inputs.shape[axis] for axis in axes]):
        raise ValueError(misfit)
    known = checked_lengths(name, mask)
    is_checked = mask.shape.is_fully_defined() and inputs.shape.is_fully_defined()
    is_from_our_layer = HINTS.get().input_is_finite
    if tf.executing_eagerly() or is_checked or is_from_our_layer:
        return known
    fits = tf.reduce_all(tf.equal(tf.shape(mask), tf.gather(tf.shape(inputs), axes)))
    with tf.control_dependencies([tf.raw_ops.Assert(condition=fits, data=[misfit])]):
        return known._replace(lengths=tf.identity(known.lengths))


def checked_lengths(name: str, mask: Tensor) -> MaskLengths:
    """The lengths of a mask, which must have no holes and no padding in front."""
    if (known := known_lengths(mask)) is not None:
        return known
    real = tf.cast(mask, tf.bool)
    lengths = lengths_of(real)
    valid = require(
        each_sequence(tf.equal(real, from_lengths(lengths, sizes_of(real)[1:]))),
        f"layer {quote(name)} got a mask with holes, or with padding in front. Pad each sequence "
        'at its end only (padding="post"), and use a mask value that real cells never have.',
    )
    return remember(mask, MaskLengths(lengths, valid))


def known_lengths(mask: Tensor) -> MaskLengths | None:
    """The lengths of a mask that has been checked, or that was made from lengths."""
    return getattr(mask, _KNOWN, None)


def remember(mask: Tensor, known: MaskLengths) -> MaskLengths:
    """Note a mask's lengths on it, unless they belong to another graph than the mask."""
    graphs = [getattr(tensor, "graph", None) for tensor in (mask, known.lengths)]
    if isinstance(mask, tf.Tensor) and graphs[0] is graphs[1]:
        setattr(mask, _KNOWN, known)
    return known


def sizes_of(x: Tensor) -> list[Any]:
    """A tensor's sizes: integers where they are known, and scalar tensors elsewhere."""
    if x.shape.is_fully_defined():
        return list(x.shape)
    running = tf.shape(x)
    return [running[axis] if size is None else size for axis, size in enumerate(x.shape)]


def each_sequence(holds: Tensor) -> Tensor:
    """`[batch]`: whether a condition holds in all of a sequence's cells."""
    return tf.reduce_all(holds, axis=list(range(1, len(holds.shape))))


def along(mask: Tensor, axis: int) -> Tensor:
    """`[batch, size]`: which positions on one axis of a boolean mask hold a real cell."""
    others = [other for other in range(1, len(mask.shape)) if other != axis]
    return tf.reduce_any(mask, others) if others else mask


def lengths_of(mask: Tensor) -> Tensor:
    """`[batch, n]`: how many positions of each axis of a boolean mask hold a real cell."""
    if (known := known_lengths(mask)) is not None:
        return known.lengths
    real = [along(mask, axis) for axis in range(1, len(mask.shape))]
    return tf.stack([tf.reduce_sum(tf.cast(flags, tf.int32), axis=1) for flags in real], axis=1)


def from_lengths(lengths: Tensor, sizes: Sequence[Any]) -> Tensor:
    """The `[batch, *sizes]` mask of `[batch, n]` lengths."""
    return outer([tf.range(size) < lengths[:, i : i + 1] for i, size in enumerate(sizes)])


def outer(lines: Sequence[Tensor]) -> Tensor:
    """The `[batch, *sizes]` mask that is true where the `[batch, size]` mask of each axis is."""
    mask = lines[0]
    for count, line in enumerate(lines[1:], 1):
        for _ in range(count):
            line = tf.expand_dims(line, 1)
        mask = tf.expand_dims(mask, -1) & line
    return mask
