"""Convs and pools: rfpad's, and torch's functional ones. Both run on the engine."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rfpad import engine
from rfpad.core import advice
from rfpad.core.layer import Layer, describe
from rfpad.core.plan import PastLength
from rfpad.core.settings import SETTING
from rfpad.histories import Behavior
from rfpad.torch.whole_model.call import Call
from rfpad.torch.whole_model.layout import (
    Batch,
    Layout,
    LengthsError,
    axis_of,
    dense,
    has_batch,
    has_lengths,
    is_padded,
    ragged_axis,
    real_counts,
    replaced,
    sequence_of_rows,
)
from rfpad.torch.whole_model.rules.alone import one_by_one
from rfpad.torch.whole_model.rules.registry import rule
from rfpad.torch.whole_model.sizes import varies

# With its arguments spelt out, torch's own function is this version's on a batch without padding.
_LIKE_TORCH = SETTING.resolve(5)

_WARNED: dict[Any, Any] = {}

_ARGUMENTS = {
    "conv": ("weight", "bias", "stride", "padding", "dilation", "groups"),
    "conv_transpose": (
        "weight",
        "bias",
        "stride",
        "padding",
        "output_padding",
        "groups",
        "dilation",
    ),
    "max_pool": ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"),
    "avg_pool": (
        "kernel_size",
        "stride",
        "padding",
        "ceil_mode",
        "count_include_pad",
        "divisor_override",
    ),
}


def spatial_layout(call: Call, x: Tensor, spatial: range, *, has_weights: bool) -> Layout:
    """The layout of the input of an op that slides along these axes."""
    channels = spatial[0] - 1 if spatial[-1] == x.dim() - 1 else x.dim() - 1
    if has_weights:
        call.require_features(x, channels)
    elif channels > 0:
        call.rule_out(x, [channels])
    return call.required_layout(x, spatial)


def _suits_engine(layout: Layout, spatial: range) -> bool:
    """Whether each row of the first axis has one length on each spatial axis."""
    return not has_batch(layout[1:]) and all(len(layout[axis]) <= 1 for axis in spatial)


def _on_real_cells(
    call: Call,
    x: Tensor,
    layout: Layout,
    spatial: range,
    layer: Layer,
    behavior: Behavior,
    run: Callable[[Tensor], tuple[Tensor, Any]],
) -> Tensor:
    call.refuse_recomputation()
    y, _ = run(_lengths(x, layout, spatial))
    call.give(_after(layout, spatial, layer, behavior, y), y)
    return y


def _lengths(x: Tensor, layout: Layout, spatial: range) -> Tensor:
    ragged = spatial[: max(i for i, axis in enumerate(spatial) if has_lengths([layout[axis]])) + 1]
    counts = [real_counts(layout[axis], x.shape[axis]) for axis in ragged]
    rows = sequence_of_rows(layout[0]) if has_batch(layout) else np.zeros(len(x), int)
    return torch.from_numpy(np.stack(np.broadcast_arrays(*counts), 1)[rows])


def _after(layout: Layout, spatial: range, layer: Layer, behavior: Behavior, y: Tensor) -> Layout:
    if not any(layout[axis] for axis in spatial):
        return layout
    for axis, planned in zip(spatial, engine.cached_plan(behavior, layer).axes, strict=True):
        if len(layout[axis]) == 1 and not has_batch([layout[axis]]) and layer.windows:
            lengths = planned.output_size(real_counts(layout[axis], 0))
            layout = replaced(layout, axis, ragged_axis(y.shape[axis], lengths))
        else:
            layout = replaced(layout, axis, ())
    return layout


@rule("rfpad_op", always=True)
def rfpad_op(call: Call) -> Any:
    layer, behavior, x, weight, bias, given = call.args
    first = 1 if call.kwargs.get("channels_last") else 2
    spatial = range(first, first + layer.rank)
    if given is not None:
        return _with_given_lengths(call, spatial)
    layout = spatial_layout(call, x, spatial, has_weights=weight is not None)
    along = [layout[axis] for axis in spatial]

    def run(lengths: Tensor) -> Any:
        return call.func(layer, behavior, x, weight, bias, lengths, **call.kwargs)

    if not is_padded(along):
        y, _ = engine.compute(*call.args, **call.kwargs)
        if engine.observers:  # an audit must see the lengths, though this batch fills them
            is_ragged = has_lengths(along) and _suits_engine(layout, spatial)
            with torch.no_grad():
                run(_lengths(x, layout, spatial)) if is_ragged else call.run()
        return call.give(_after(layout, spatial, layer, behavior, y), y), None
    if not _suits_engine(layout, spatial):
        raise LengthsError(
            "its input does not have the batch on the first axis and each ragged axis by itself. "
            "Apply it before the reshape or transpose that mixes them."
        )
    if engine.cached_plan(behavior, layer).past_length is PastLength.READ:
        filename, line = advice.call_site()
        message = (
            f'{call.tracker.place(call.name)} has the behavior "{behavior}", which reads past each '
            "sequence's length, so its result still depends on the batch. Use version 5: "
            "rfpad.torch.convert(model, behavior=5)."
        )
        warnings.warn_explicit(message, UserWarning, filename, line, registry=_WARNED)

    return _on_real_cells(call, x, layout, spatial, layer, behavior, run), None


def _with_given_lengths(call: Call, spatial: range) -> Any:
    """The model has passed lengths itself. They win, and are followed from here on."""
    y, lengths = call.run()
    layout = replaced(dense(y.dim()), 0, axis_of(Batch(len(y))))
    if call.args[0].windows and len(y):
        for axis, column in zip(spatial, lengths.reshape(len(y), -1).T.tolist(), strict=False):
            layout = replaced(layout, axis, ragged_axis(y.shape[axis], column))
    return call.give(layout, y), lengths


@rule("conv#d conv_transpose#d max_pool#d avg_pool#d", always=True)
def functional_op(call: Call) -> Any:
    x, op, rank = call.x, call.name[:-2], int(call.name[-2])
    if x.dim() not in (rank + 1, rank + 2) or (op.endswith("pool") and call.is_unseen(x)):
        return call.give(call.tracker.tag(x))  # torch's error, or a mask that the model shortens
    spatial = range(x.dim() - rank, x.dim())
    layout = spatial_layout(call, x, spatial, has_weights=op.startswith("conv"))
    given = {name: call.arg(index, name) for index, name in enumerate(_ARGUMENTS[op], 1)}
    weight, bias = given.pop("weight", None), given.pop("bias", None)
    is_odd = given.pop("return_indices", None) or given.pop("divisor_override", None)
    is_masked = is_padded([layout[axis] for axis in spatial])
    if any(map(varies, call.sizes)) or (
        is_masked
        and (is_odd or x.is_complex() or x.dim() == rank + 1 or not _suits_engine(layout, spatial))
    ):
        return one_by_one(call, layout)
    if not any(layout[axis] for axis in spatial):
        return call.give(layout)
    layer = _described(op, rank, weight, given)
    if not is_masked:
        y = call.run()
        return call.give(
            _after(layout, spatial, layer, _LIKE_TORCH, y[0] if is_odd and op == "max_pool" else y)
        )

    def run(lengths: Tensor) -> Any:
        return engine.compute(layer, _LIKE_TORCH, x, weight, bias, lengths)

    return _on_real_cells(call, x, layout, spatial, layer, _LIKE_TORCH, run)


def _described(op: str, rank: int, weight: Tensor | None, given: dict[str, Any]) -> Layer:
    own: dict[str, Any] = {"count_include_pad": True} if op == "avg_pool" else {}
    for name, value in given.items():
        # torch spreads a lone number in a list over all axes, and takes [] for no stride.
        if isinstance(value, list | tuple) and len(value) < 2:
            value = value[0] if value else None
        if value is not None:
            own[name] = "same_upper" if value == "same" else value
    kernel = own.pop("kernel_size") if weight is None else tuple(weight.shape[2:])
    return describe(op, rank, kernel=kernel, **own)
