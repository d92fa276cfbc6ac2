"""Reads `n`, and lists the axes of the model's input that it may belong to.

It is the one reader behind `lengths`, `attach`, `with_lengths` and both `batch_dependence`s.
"""

import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Axes = int | Sequence[int] | None


class LengthsError(ValueError):
    """A call that cannot give each sequence its result alone. No fallback is tried after it."""


class RaggedAxes(NamedTuple):
    """Some axes of the input, and a row with their lengths for each sequence."""

    axes: tuple[int, ...]
    lengths: NDArray[np.int64]

    def columns(self) -> list[tuple[int, ...]]:
        return [tuple(column) for column in self.lengths.T.tolist()]

    def real_cells(self, sizes: Sequence[int], *, left: bool) -> NDArray[np.bool_]:
        """The mask `[sequences, *sizes]`."""
        real = np.ones((len(self.lengths), *sizes), bool)
        for place, size in enumerate(sizes):
            cells = np.arange(size).reshape(-1, *[1] * (len(sizes) - place - 1))
            own = self.lengths[:, place].reshape(-1, *[1] * len(sizes))
            real &= cells >= size - own if left else cells < own
        return real


def read(n: Any) -> NDArray[Any]:
    """A copy of `n` on the host."""
    try:
        given = _on_host(n) if hasattr(n, "detach") else np.array(n)
        if given.dtype.kind not in "biuf":
            given = np.vectorize(operator.index, [np.int64])(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LengthsError(f"n is no tensor or list of whole numbers: {error}") from None
    is_mask = given.ndim > 1 and _is_binary(given)
    if not given.size or not (given.ndim in (1, 2) or is_mask):
        raise LengthsError(
            f"n has the shape {list(given.shape)}. Give [batch] for one ragged axis, [batch, k] "
            "for k of them, or a boolean mask."
        )
    if given.dtype.kind not in "iu" and not is_mask:
        raise LengthsError(
            "n does not hold whole numbers. Give each sequence's length in cells, not as a "
            "share, or give a boolean mask with the input's ragged axes."
        )
    if given.min() < 0:
        raise LengthsError(f"n holds the length {given.min()}. Use 0 or more.")
    return given


def _on_host(tensor: Any) -> NDArray[Any]:
    """The values of a torch tensor."""
    try:
        return np.array(tensor.detach().cpu().numpy())
    except (RuntimeError, TypeError):  # as under torch.func, or for bfloat16
        return np.array(tensor.tolist())


def _is_binary(given: NDArray[Any]) -> bool:
    return given.dtype == bool or bool(((given == 0) | (given == 1)).all())


def choices(
    given: NDArray[Any], input_shape: Sequence[int], axes: Axes, *, left: bool
) -> list[RaggedAxes]:
    """The ways in which `n` fits the input. Channels first comes before channels last."""
    shape = list(input_shape)
    if given.ndim == 1 or not _is_binary(given):
        return _choices_for_lengths(given, shape, axes)
    if given.dtype.kind not in "iu" or given.ndim > 2:
        return _choices_for_mask(given != 0, shape, axes, left=left)
    # A table of the integers 0 and 1 may be a mask, or the lengths of very short sequences.
    columns = given.shape[1]
    may_be_mask = columns > 3 or (columns > 1 and columns in shape[1:])
    try:
        as_lengths = _choices_for_lengths(given, shape, axes)
    except LengthsError:
        if not may_be_mask:
            raise
        return _choices_for_mask(given != 0, shape, axes, left=left)
    if axes is None and may_be_mask:
        raise LengthsError(
            f"n holds only the integers 0 and 1, so it may be a mask, or lengths on {columns} "
            "axes. Name its axes with axes=, or pass a mask as booleans."
        )
    return as_lengths


def side_of(
    given: NDArray[Any], input_shape: Sequence[int], axes: Axes
) -> Literal["left", "right"] | None:
    """The side of the padding, if `n` is a mask that shows it."""

    def fits(*, left: bool) -> bool:
        try:
            return bool(choices(given, input_shape, axes, left=left))
        except LengthsError:
            return False

    right, left = fits(left=False), fits(left=True)
    return None if right == left else "left" if left else "right"


def leading_axes(given: NDArray[Any], axes: Sequence[int]) -> Sequence[int]:
    """As many of the input's known ragged axes as `n` covers."""
    is_table = given.ndim == 2 and given.dtype.kind in "iu" and given.shape[1] <= len(axes)
    rank = given.shape[1] if is_table else max(given.ndim - 1, 1)
    return axes[:rank]


def on_known_axes(n: Any, input_shape: Sequence[int], axes: Sequence[int]) -> NDArray[np.int64]:
    """Lengths or a mask as `[batch, k]`, for the first k of the input's known ragged axes."""
    given = read(n)
    return choices(given, input_shape, leading_axes(given, axes), left=False)[0].lengths


def named_axes(axes: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """The user's `axes`, counted from the front of an input of this rank."""
    named = _named(axes)
    found = tuple(axis % rank for axis in named if -rank < axis < rank and axis)
    if not named or len(named) != len(set(found)):
        raise LengthsError(
            f"axes is {named}. Name each ragged axis once, from 1 to {rank - 1}: axis 0 is the "
            "batch."
        )
    return found


def _choices_for_lengths(given: NDArray[Any], shape: list[int], axes: Axes) -> list[RaggedAxes]:
    lengths = given.reshape(len(given), -1).astype(np.int64)
    options = _options(shape, len(lengths), lengths.shape[1], axes)
    longest = lengths.max(0)
    fitting = [option for option in options if (np.take(shape, option) >= longest).all()]
    if not fitting:
        raise LengthsError(
            f"n reaches {longest.tolist()}, which is more than the size of axes {list(options[0])} "
            f"of the model's first input, of shape {shape}. Correct n, or name its axes with axes=."
        )
    return [RaggedAxes(option, lengths) for option in fitting]


def _options(shape: list[int], count: int, rank: int, axes: Axes) -> list[tuple[int, ...]]:
    if len(shape) <= rank or shape[0] != count:
        raise LengthsError(
            f"n is for {count} sequences with {rank} ragged {'axis' if rank == 1 else 'axes'}, but "
            f"the model's first input has the shape {shape}. Its first axis must be the batch."
        )
    if axes is None:
        return [tuple(range(first, first + rank)) for first in (2, 1) if first + rank <= len(shape)]
    if len(_named(axes)) != rank:
        raise LengthsError(
            f"axes is {_named(axes)}. Name one axis for each of the {rank} columns of n, from 1 to "
            f"{len(shape) - 1}: axis 0 is the batch."
        )
    return [named_axes(axes, len(shape))]


def _named(axes: int | Sequence[int]) -> list[int]:
    return [operator.index(axis) for axis in (axes if isinstance(axes, Sequence) else [axes])]


def _choices_for_mask(
    mask: NDArray[np.bool_], shape: list[int], axes: Axes, *, left: bool
) -> list[RaggedAxes]:
    whole = list(mask.shape)
    if mask.ndim == len(shape) > 2:
        mask, axes = _without_other_axes(mask, axes)
    sizes = list(mask.shape[1:])
    options = _options(shape, len(mask), len(sizes), axes)
    options += [(len(shape) - 1,)] if axes is None and len(sizes) == 1 and len(shape) > 3 else []
    fitting = [option for option in options if [shape[axis] for axis in option] == sizes]
    if not fitting:
        raise LengthsError(
            f"the mask n has the shape {whole}, which does not fit the model's first input, of "
            f"shape {shape}. Give a mask with the input's own sizes, or name its axes with axes=."
        )
    if mask.size and not mask.any():
        raise LengthsError(
            "the mask n marks no cell as real. If True marks the padding, pass ~n, or give attach "
            "a function that returns it."
        )
    every = range(1, mask.ndim)
    columns = [np.sum(mask.any(tuple(a for a in every if a != axis)), 1) for axis in every]
    found = [RaggedAxes(option, np.stack(columns, 1)) for option in fitting]
    if np.array_equal(mask, found[0].real_cells(sizes, left=left)):
        return found
    if np.array_equal(mask, found[0].real_cells(sizes, left=not left)):
        raise LengthsError(
            f"the mask n has its padding {'last' if left else 'in front'}. Pass "
            f'side="{"right" if left else "left"}", or, if True marks the padding, pass ~n.'
        )
    raise LengthsError(
        "the mask n has holes. It must be True on each sequence's real cells, and these must be "
        'one block that starts at the first cell or, with side="left", ends at the last.'
    )


def _without_other_axes(mask: NDArray[np.bool_], axes: Axes) -> tuple[Any, list[int]]:
    """A mask that broadcasts against the input shows which axes are ragged."""
    every = range(1, mask.ndim)
    varying = [axis for axis in every if (mask != mask.take([0], axis)).any()]
    wide = [axis for axis in every if mask.shape[axis] > 1]
    if axes is None and len(wide) < len(every):
        axes = wide or [mask.ndim - 1]
    elif axes is None:
        axes = varying if 1 in varying else list(every[1:])
    kept = sorted(axis % mask.ndim for axis in _named(axes))
    if set(varying) - set(kept):
        raise LengthsError(f"the mask n marks padding on axes {varying}, but axes is {kept}.")
    return mask.any(tuple(axis for axis in every if axis not in kept)), kept
