"""Sliding windows: torch's pools, rfpad's own ops, and what they share with torch's convs."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rfpad import advice, engine
from rfpad.core.axes import Split
from rfpad.core.layer import Layer, describe
from rfpad.engine.padded import ignores_tails, neutral_value, reads_tails
from rfpad.histories import Behavior
from rfpad.settings import SETTING
from rfpad.torch.arithmetic.reductions import lowest
from rfpad.torch.ragged.dispatch import strategy
from rfpad.torch.ragged.dispatch.op import Found, Op, decline
from rfpad.torch.ragged.dispatch.registry import family, rule
from rfpad.torch.ragged.errors import LengthsError, NoBatchedFormError, Restart
from rfpad.torch.ragged.rules.common import constants, features, filled, hashable, note_layer
from rfpad.torch.ragged.values.batch import THREAD
from rfpad.torch.ragged.values.shapes import (
    BatchAxis,
    Extent,
    Ragged,
    Shape,
    has_padding,
    lengths_along,
    ragged,
    ragged_axes,
    size_of,
    sizes_of,
)
from rfpad.torch.ragged.values.tensor import Sequences

# With its arguments spelt out, torch's own function is this version's on a batch without padding.
LIKE_TORCH = SETTING.resolve(5)
_WARNED: dict[Any, Any] = {}
_TAP = 20
"""What one cell of a pool or of a depthwise conv costs, in multiplications of a dense conv."""

PerAxis = int | Sequence[int]


def rfpad_op(*args: Any, **kwargs: Any) -> Any:
    """Shows rfpad's ops and layers to the open scopes as one torch function."""
    is_followed = any(type(arg) is Sequences for arg in args[2:])
    if is_followed or (THREAD.run is not None and isinstance(args[2], Tensor)):
        return torch.overrides.handle_torch_function(rfpad_op, args[2:], *args, **kwargs)
    return engine.run_observed(*args, **kwargs)


class _Slide(NamedTuple):
    """What follows from a layer and the shape of its input."""

    shape: Shape
    channels: int
    work: int
    is_padded: bool
    neutral: float | None
    """With this value in the padding, the layer needs no lengths. -inf stands for the lowest."""
    reads_padding: bool


@functools.lru_cache(maxsize=1024)
def _slide(
    layer: Layer, behavior: Behavior, extents: Shape, spatial: range, weight: Any, count: int
) -> _Slide:
    """`weight` is the weight's shape, or `None` for a pool."""
    rank, plan, shape = len(extents), engine.cached_plan(behavior, layer), list(extents)
    channels = spatial[0] - 1 if spatial[-1] == rank - 1 else rank - 1
    is_last, is_transposed = channels == rank - 1, layer.op == "conv_transpose"
    if is_transposed:
        shape[channels] = weight[-2 if is_last else 1] * layer.groups
    elif weight is not None:
        shape[channels] = weight[-1 if is_last else 0]
    for axis, planned in zip(spatial, plan.axes, strict=True):
        shape[axis] = _output_extent(extents[axis], planned) if layer.windows else 1
    cells = count * math.prod(sizes_of(extents if is_transposed else shape))
    taps = math.prod(window.kernel for window in layer.windows)
    work = cells * max(_TAP * taps, 0 if weight is None else math.prod(weight[1:]))
    neutral = 0 if is_transposed else neutral_value(plan, -math.inf)
    follows_size = any(isinstance(getattr(axis, "before", 0), Split) for axis in plan.axes)
    if follows_size or not ignores_tails(plan) or 0 in sizes_of((*extents, *shape)):
        neutral = None
    reads = neutral is None or is_transposed or reads_tails(plan, layer.rank)
    is_padded = has_padding(extents[spatial[0] : spatial[-1] + 1])
    return _Slide(tuple(shape), channels, work, is_padded, neutral, reads)


def sliding(
    op: Op,
    x: Sequences,
    layer: Layer,
    behavior: Behavior,
    spatial: range,
    weight: Tensor | None,
    run: Callable[[Tensor, Tensor | None], Tensor],
    alone: Callable[[int], Tensor] | None = None,
    *,
    needs_lengths: bool = False,
    kernel: Callable[..., Tensor] | None = None,
) -> Found:
    """`run` computes `[rows, ...]` from the input's rows and their lengths.

    `kernel` does what `run` does without lengths, from the op's own arguments. It becomes a step.
    """
    weights = None if weight is None else weight.shape
    extents, is_rfpads = x.extents, op.func is rfpad_op
    shape, channels, work, is_padded, neutral, reads_padding = _slide(
        layer, behavior, extents, spatial, weights, op.count
    )
    (note_layer if weight is None else features)(op, x, channels)
    is_audited = bool(engine.observers) and is_rfpads  # it must see one call, with lengths
    if needs_lengths or is_audited or not strategy.masking_is_faster(op.batch, x, work):
        neutral = None
    # A weight's gradient multiplies every cell by something, and 0 times infinity is NaN.
    is_read = reads_padding or (weight is not None and op.batch.has_gradients)
    is_stacked = len(shape) > layer.rank + 1

    def masked(function: Callable[..., Tensor], padded: Tensor, *args: Any, **named: Any) -> Tensor:
        if neutral is not None and is_padded and is_read:
            padded = filled(padded, extents, lowest(padded.dtype) if neutral else 0, spatial)
        y = function(padded.flatten(0, 1) if is_stacked else padded, *args, **named)
        y = y.view(*padded.shape[:2], *y.shape[1:]) if is_stacked else y
        return filled(y, shape, 0, spatial) if neutral and is_read else y

    def compute() -> Tensor:
        lengths = None
        if neutral is None and (is_padded or is_rfpads):
            lengths = _lengths(extents, spatial, op.count, size_of(extents[0]) if is_stacked else 1)
        return masked(run, x.padded(), lengths)

    if is_audited or needs_lengths:
        return Found(op.wrap(compute(), shape, x.batch_axis))
    if kernel is not None and neutral is not None and not op.sizes and not op.kwargs:
        step = functools.partial(masked, kernel)
        return op.by_step(shape, x.batch_axis, step, work=work, alone=alone)
    return Found(op.give(shape, x.batch_axis, compute, work=work, alone=alone))


def _output_extent(extent: Extent, planned: Any) -> Extent:
    if not isinstance(extent, Ragged):
        return int(planned.output_size(extent))
    return ragged(map(planned.output_size, extent.lengths), planned.output_size(extent.size))


def _lengths(shape: Shape, spatial: range, count: int, rows: int) -> Tensor | None:
    """The lengths in the engine's form, up to the last spatial axis that is ragged."""
    last = max(ragged_axes(shape[: spatial[-1] + 1]), default=-1)
    columns = [lengths_along(shape[axis], count) for axis in spatial if axis <= last]
    if not columns:
        return None
    lengths = torch.tensor(list(zip(*columns, strict=True)), device="cpu")
    return lengths if rows == 1 else lengths.repeat_interleave(rows, 0)


@family({functional.max_pool1d: 1, functional.max_pool2d: 2, functional.max_pool3d: 3})
@family({torch.max_pool1d: 1, torch.max_pool2d: 2, torch.max_pool3d: 3})
def max_pool(
    op: Op,
    rank: int,
    x: Sequences,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Found:
    """Padding never wins."""
    if return_indices:
        decline()
    layer = described(
        op,
        "max_pool",
        rank,
        kernel=kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
    )
    return _pool(op, x, layer)


@family({functional.avg_pool1d: 1, functional.avg_pool2d: 2, functional.avg_pool3d: 3})
def avg_pool(
    op: Op,
    rank: int,
    x: Sequences,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Found:
    """A window counts the cells that it would count in its sequence alone."""
    if divisor_override or not x.dtype.is_floating_point:
        decline()
    layer = described(
        op,
        "avg_pool",
        rank,
        kernel=kernel_size,
        stride=stride,
        padding=padding,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
    )
    return _pool(op, x, layer)


def _pool(op: Op, x: Sequences, layer: Layer) -> Found:
    spatial = spatial_axes(x, layer.rank)

    def run(rows: Tensor, lengths: Tensor | None) -> Tensor:
        # The engine knows where torch's pools would let padding in.
        if lengths is None and not has_padding(x.extents[spatial[0] :]):
            return op.run_on(rows)  # type: ignore[no-any-return]
        return engine.compute(layer, LIKE_TORCH, rows, None, None, lengths)[0]  # type: ignore[no-any-return]

    return sliding(op, x, layer, LIKE_TORCH, spatial, None, run)


def spatial_axes(x: Sequences, rank: int) -> range:
    """The last axes of an input that has channels, and may have a batch axis."""
    count = len(x.extents)
    return range(count - rank, count) if count - rank in (1, 2) else decline()


def described(op: Op, kind: str, rank: int, **options: object) -> Layer:
    """The layer that torch's arguments describe. They must be the same for all sequences."""
    values = [*options.values()]
    op.require_constant(values)
    return _described(
        kind, rank, tuple(options), hashable(map(constants, values) if op.sizes else values)
    )


@functools.lru_cache(maxsize=1024)
def _described(kind: str, rank: int, names: tuple[str, ...], values: tuple[Any, ...]) -> Layer:
    options: dict[str, Any] = {}
    for name, value in zip(names, values, strict=True):
        # torch spreads a lone number in a list over all axes, and takes [] for no stride.
        if isinstance(value, tuple) and len(value) < 2:
            value = value[0] if value else None
        if value is not None:
            options[name] = "same_upper" if isinstance(value, str) and value == "same" else value
    return describe(kind, rank, **options)


@rule(rfpad_op)
def own_op(
    op: Op,
    layer: Layer,
    behavior: Behavior,
    tensor: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    given: object,
    channels_last: bool = False,
) -> tuple[Sequences, Sequences | None]:
    """Give one of rfpad's ops the lengths. An old behavior must also see the padding as it is."""
    x, first = op.lift(tensor), 1 if channels_last else 2
    spatial = range(first, first + layer.rank)
    is_old = engine.cached_plan(behavior, layer).depends_on_padding
    if not is_old or not has_padding(x.extents[first : first + layer.rank]):
        return _on_engine(op, x, spatial)
    _keep_old_behavior(op, layer, behavior, is_masked=given is not None)
    try:
        return _on_engine(op, x, spatial)
    except NoBatchedFormError:
        raise refusal_of_old_layer(behavior) from None


def _on_engine(op: Op, x: Sequences, spatial: range) -> tuple[Sequences, Sequences | None]:
    layer, behavior, _, weight, bias, given = op.args
    op.require_constant(weight, bias)
    if given is not None:
        return _with_given_lengths(op, x, spatial)

    def run(padded: Tensor, lengths: Tensor | None) -> Tensor:
        return engine.run_observed(layer, behavior, padded, weight, bias, lengths, **op.kwargs)[0]  # type: ignore[no-any-return]

    rows: list[Tensor] = []

    def alone(row: int) -> Tensor:
        rows.extend(() if rows else x.rows())
        return run(rows[row], None)

    y: Any = sliding(op, x, layer, behavior, spatial, weight, run, alone).result
    return y, None


def _keep_old_behavior(op: Op, layer: Layer, behavior: Behavior, *, is_masked: bool) -> None:
    if not op.batch.keeps_padding:
        raise Restart
    if op.batch.left:
        raise LengthsError(
            f'a layer with the behavior "{behavior}" reads the padding after each sequence, so '
            'it cannot keep its numbers with side="left". Pad on the right, or use version 5: '
            "rfpad.torch.convert(model, behavior=5)."
        )
    op.batch.ran_old_layer = True
    if not is_masked:
        message = (
            f'{op.batch.place()} has the behavior "{behavior}", which reads past each sequence\'s '
            "length or pads by the batch's size, so its result still depends on the batch. Use "
            "version 5: rfpad.torch.convert(model, behavior=5)."
        )
        warnings.warn_explicit(message, UserWarning, *advice.call_site(), registry=_WARNED)


def refusal_of_old_layer(behavior: Behavior, why: str = "") -> LengthsError:
    return LengthsError(
        f'a layer with the behavior "{behavior}" would have to run once per sequence{why}. That '
        "would change its pinned numbers, which come from the padded batch. Run the model "
        "outside lengths, or use version 5: rfpad.torch.convert(model, behavior=5)."
    )


def _with_given_lengths(op: Op, x: Sequences, spatial: range) -> tuple[Sequences, Sequences | None]:
    """The model has passed lengths itself."""
    layer, behavior, _, weight, bias, given = op.args
    if isinstance(given, list | tuple) and op.sizes:
        given = Sequences.dispatch(torch.tensor, (given,), {})
    is_per_row = type(given) is Sequences
    lengths = given.padded().flatten(0, 1) if is_per_row else torch.as_tensor(given)
    rows = size_of(x.extents[0])
    is_whole_batch = not is_per_row and len(lengths) == op.count * rows > rows
    if not is_per_row and not is_whole_batch:
        lengths = torch.cat([lengths] * op.count)
    found: list[Tensor] = []

    def run(padded: Tensor, own: Tensor | None) -> Tensor:
        columns = lengths.reshape(len(lengths), -1)
        if own is not None and own.shape[1] > columns.shape[1]:
            columns = torch.cat([columns, own[:, columns.shape[1] :].to(columns)], 1)
        y, out = engine.run_observed(layer, behavior, padded, weight, bias, columns, **op.kwargs)
        found.append(out[:, 0] if lengths.dim() == 1 else out[:, : lengths.shape[1]])
        return y  # type: ignore[no-any-return]

    if is_whole_batch and rows == 1:
        # Lengths for the whole batch mean nothing to a sequence alone, so they become its own.
        shape = list(x.extents)
        for axis, own in zip(spatial, lengths.reshape(op.count, -1).T.tolist(), strict=False):
            shape[axis] = ragged(own, size_of(shape[axis]))
        x = op.wrap(x.padded(), tuple(shape), x.batch_axis)
    y: Any = sliding(op, x, layer, behavior, spatial, weight, run, needs_lengths=True).result
    out = found[0].unflatten(0, (op.count, rows))
    return y, op.wrap(out, tuple(out.shape[1:]), BatchAxis(0))
