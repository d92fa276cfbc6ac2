"""A tensor in its backend's layout, with its lengths, and the masks that follow from them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rfpad.core.axes import Axis
from rfpad.core.plan import Plan
from rfpad.engine.backend import Backend, Tensor, backend_of
from rfpad.engine.validation import check_length_values, check_lengths, spatial_sizes

HostLengths = list[tuple[int, ...]]
"""For each sequence, its length on each ragged axis."""

_BAD_LENGTHS = "lengths has a value below 0 or above the size of its axis. Use 0 to that size."


class CheckedLengths(NamedTuple):
    """Lengths that fit their batch."""

    given: Tensor
    """The lengths in the shape and on the device that the caller chose."""
    rows: HostLengths | None
    """Their values. `None` in traced code, and for lengths on an accelerator."""

    def out_rows(self, plan: Plan) -> HostLengths | None:
        """Return the values of the output's lengths, if those of the input's are known."""
        if self.rows is None:
            return None
        pairs = zip(plan.axes, zip(*self.rows, strict=True), strict=False)
        return list(zip(*[map(_output_size(axis), column) for axis, column in pairs], strict=True))

    def columns(self, backend: Backend, x: Tensor, channels_last: bool) -> tuple[Tensor, ...]:
        """Return the lengths of each ragged axis, in a shape that broadcasts against `x`."""
        index, sizes = backend.as_index(self.given, x), spatial_sizes(backend, x, channels_last)
        shape = backend.shape(index)
        columns = [index] if len(shape) == 1 else [index[:, axis] for axis in range(shape[1])]
        if self.rows is None:
            columns = [_in_range(backend, column, sizes[i]) for i, column in enumerate(columns)]
        return tuple(backend.reshape(each, [-1] + [1] * (len(sizes) + 1)) for each in columns)


def _in_range(backend: Backend, lengths: Tensor, size: Any) -> Tensor:
    """Refuse lengths that the host has not seen. Where that is left to `guarded`, clamp them."""
    if backend.is_tracing():
        lengths = backend.checked_lengths(lengths, size, _BAD_LENGTHS)
    elif backend.is_checked_on_device(lengths):
        # The device checks the indices of a lookup itself, so the host need not wait for it.
        lengths = backend.take(backend.arange(size + 1, lengths), lengths, 0)
    return backend.clip(lengths, 0, size)


def guarded(y: Tensor, x: Tensor, lengths: Any, channels_last: bool) -> Tensor:
    """In a graph that may drop its assertions, make lengths that do not fit `x` show in `y`."""
    backend = backend_of(x)
    if not backend.is_tracing():
        return y
    return backend.guarded(y, lengths, spatial_sizes(backend, x, channels_last), _BAD_LENGTHS)


@functools.lru_cache(maxsize=256)
def _output_size(axis: Axis) -> Callable[[int], int]:
    return functools.lru_cache(maxsize=1024)(axis.output_size)


def read_lengths(backend: Backend, lengths: Any, x: Tensor, channels_last: bool) -> CheckedLengths:
    """Check lengths against `x`. Their values are not read in traced code, or from a device."""
    given, sizes = backend.as_lengths(lengths), spatial_sizes(backend, x, channels_last)
    check_lengths(backend, given, backend.shape(x)[0], len(sizes))
    rows = None if backend.is_checked_on_device(given) else backend.to_list(given)
    if rows is not None:
        rows = list(map(tuple, rows) if len(backend.shape(given)) == 2 else zip(rows))
        check_length_values(rows, sizes)
    return CheckedLengths(given, rows)


def positions(backend: Backend, like: Tensor, axis: int, count: Any) -> Tensor:
    """Return 0, 1, 2, ... along one axis, in a shape that broadcasts against `like`."""
    shape = [-1 if each == axis else 1 for each in range(len(backend.shape(like)))]
    return backend.reshape(backend.arange(count, like), shape)


def inside(backend: Backend, x: Tensor, limits: Sequence[Any], channels_last: bool) -> Tensor:
    """Return a mask of the cells before the limit of each spatial axis. A limit may be `None`."""
    first, shape, mask = 1 if channels_last else 2, backend.shape(x), None
    for axis, limit in enumerate(limits, first):
        if limit is not None:
            before = positions(backend, x, axis, shape[axis]) < limit
            mask = before if mask is None else mask & before
    return mask


class MaskedBatch(NamedTuple):
    """A tensor and its lengths, as the masked ops take them."""

    backend: Backend
    x: Tensor
    lengths: tuple[Tensor, ...] = ()
    """The lengths of each ragged axis. It is empty if the plan reads every cell."""

    @property
    def first_axis(self) -> int:
        """The index of the first spatial axis."""
        return 1 if self.backend.CHANNELS_LAST else 2

    @property
    def sizes(self) -> tuple[Any, ...]:
        return spatial_sizes(self.backend, self.x, self.backend.CHANNELS_LAST)

    def ends(self, own: bool) -> tuple[Any, ...]:
        """Return where each axis ends: at each sequence's `own` length, or else at its size."""
        return (*self.lengths, *self.sizes[len(self.lengths) :]) if own else self.sizes

    def fill(self, x: Tensor, limits: Sequence[Any], value: float) -> Tensor:
        """Replace the cells past the limits. A product with a mask would let NaN through."""
        mask = inside(self.backend, x, limits, self.backend.CHANNELS_LAST)
        return x if mask is None else self.backend.where(mask, x, value)


def widened(backend: Backend, x: Tensor) -> Tensor:
    """Cast half floats to float32, in which a sum does not overflow or lose small terms."""
    return backend.cast(x, "float32") if backend.dtype(x) in ("float16", "bfloat16") else x
