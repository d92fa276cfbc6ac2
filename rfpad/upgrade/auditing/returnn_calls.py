"""Describes the conv and pool calls of RETURNN's frontend. This never imports RETURNN."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

from behavior_versions.errors import quote
from rfpad.core.layer import Layer, describe
from rfpad.core.source import Inputs, Unreadable
from rfpad.engine import backend_of
from rfpad.histories import Behavior, NotModelledError
from rfpad.histories.returnn.state import Configuration, current_configuration
from rfpad.upgrade.auditing.calls import (
    ActiveBehavior,
    CallSetup,
    CallTensors,
    Flags,
    ObservedCall,
    known_sizes,
)

MODULE = "returnn.frontend.conv"
FUNCTIONS = ("conv", "transposed_conv", "pool")

_BACKENDS = ("torch", "tf")
_OPS = {"conv": "conv", "transposed_conv": "conv_transpose"}
_ADVICE = "Run the model under both versions, and compare its outputs."

Arguments = Mapping[str, Any]
Dim = Any


def active_behavior_of(configuration: Configuration) -> ActiveBehavior:
    """Return the version and the pins that a RETURNN program has chosen."""
    return ActiveBehavior(configuration.behavior(), configuration.pins)


def op_of(function: str, given: Arguments) -> str:
    """Return rfpad's name for the op that one of RETURNN's functions runs."""
    return _OPS.get(function) or f"{given.get('mode')}_pool"


def read_returnn(function: str, given: Arguments, result: Any) -> ObservedCall:
    """Describe a finished call of `rf.conv`, `rf.transposed_conv` or `rf.pool`."""
    source, op = given["source"], op_of(function, given)
    backend = source._raw_backend.name
    active = active_behavior_of(current_configuration(backend))

    def unreadable(cause: str) -> ObservedCall:
        setup = CallSetup(op, Unreadable(f"{cause}. {_ADVICE}"), active)
        return ObservedCall(setup, shape=known_sizes(source.batch_shape))

    if backend not in _BACKENDS:
        return unreadable(f"rfpad has no history for RETURNN's backend {quote(backend)}")
    if function == "pool" and given["mode"] not in ("max", "avg"):
        return unreadable(f"rfpad does not model the mode {quote(given['mode'])}")
    dims = given["in_spatial_dims"]
    dims = list(dims) if isinstance(dims, Sequence) else [dims]
    order = sorted(range(len(dims)), key=lambda axis: not dims[axis].need_masking())
    spatial = [dims[axis] for axis in order]
    ragged = [dim for dim in spatial if dim.need_masking()]
    others = [dim for dim in source.dims if dim not in dims and dim != given.get("in_dim")]
    if any(dim not in others for dim in _batch_dims(ragged)):
        return unreadable("Its lengths vary along an axis that is not a batch axis")

    layer = _layer(op, given, order)
    if not _has_planned_sizes(layer, active, source, spatial, result, order):
        return unreadable(
            "Its output does not have the size that rfpad's model of RETURNN predicts"
        )
    return ObservedCall(
        CallSetup(
            op,
            layer,
            active,
            _overridden_flags(function, given),
            is_reordered=order != sorted(order),
        ),
        Inputs(
            known_sizes(None if dim in ragged else dim.dimension for dim in spatial), len(ragged)
        ),
        known_sizes(source.raw_tensor.shape),
        source.raw_tensor,
        lambda: _tensors(layer, given, spatial, others, order),
    )


def _layer(op: str, given: Arguments, order: list[int]) -> Layer:
    def per_axis(value: Any) -> list[Any]:
        return [value[axis] if isinstance(value, list | tuple) else value for axis in order]

    kernel = given.get("pool_size") or [dim.dimension for dim in given["filter_size"]]
    padding = per_axis(given["padding"])
    if any(removed := per_axis(given.get("remove_padding") or 0)):
        padding = [(0, cells) for cells in removed]
    return describe(
        op,
        len(order),
        kernel=per_axis(kernel),
        stride=per_axis(given["strides"] or (1 if op == "conv" else kernel)),
        padding=padding,
        dilation=per_axis(given.get("dilation_rate") or 1),
        output_padding=[cells or 0 for cells in per_axis(given.get("output_padding"))],
        groups=given.get("groups") or 1,
    )


def _overridden_flags(function: str, given: Arguments) -> Flags:
    fixed = []
    if given.get("use_mask") is not None:
        fixed.append((f"rf_use_mask_{function}", bool(given["use_mask"])))
    padding = given["padding"]
    if isinstance(padding, str) and padding != "same" == padding.lower():
        fixed.append(("rf_use_consistent_same_padding", False))  # RETURNN tests for "same"
    return tuple(fixed)


def _batch_dims(ragged: list[Dim]) -> list[Dim]:
    """The axes along which the lengths vary."""
    return [
        each for dim in ragged if dim.dyn_size_ext is not None for each in dim.dyn_size_ext.dims
    ]


def _raw_sizes(tensor: Any, dims: Sequence[Dim]) -> tuple[Any, ...]:
    shape = known_sizes(tensor.raw_tensor.shape)
    return tuple(shape[tensor.dims.index(dim)] for dim in dims)


def _has_planned_sizes(
    layer: Layer,
    active: ActiveBehavior,
    source: Any,
    spatial: list[Dim],
    result: Any,
    order: list[int],
) -> bool:
    """Check the output's size, since `out_spatial_dims` can override the other arguments."""
    try:
        axes = cast(Behavior, active.behavior).plan(layer).axes
    except NotModelledError:
        return True  # the checker says why
    y, out_dims = result
    sizes, made = _raw_sizes(source, spatial), _raw_sizes(y, [out_dims[axis] for axis in order])
    return all(
        None in (size, out) or axis.output_size(size) == out
        for axis, size, out in zip(axes, sizes, made, strict=True)
    )


def _tensors(
    layer: Layer, given: Arguments, spatial: list[Dim], others: list[Dim], order: list[int]
) -> CallTensors:
    import numpy as np  # A program may set its threads up before it first imports NumPy.

    source, ragged = given["source"], [dim for dim in spatial if dim.need_masking()]
    backend, weight, bias = backend_of(source.raw_tensor), None, None
    if layer.op.endswith("pool"):
        rows = [dim for dim in others if dim in _batch_dims(ragged)]
        channels = [dim for dim in others if dim not in rows]
    else:
        rows, channels, made = others, [given["in_dim"]], given["out_dim"]
        read = channels[0] // layer.groups if layer.groups > 1 else channels[0]
        first = [made, read] if layer.op == "conv" else [read, made]
        kernel = [given["filter_size"][axis] for axis in order]
        weight = given["filter"].copy_transpose(first + kernel).raw_tensor
        bias = None if given["bias"] is None else given["bias"].raw_tensor
    row_sizes = _raw_sizes(source, rows)
    shape = [math.prod(row_sizes), math.prod(_raw_sizes(source, channels))]
    x = source.copy_transpose(rows + channels + spatial).raw_tensor
    x = backend.reshape(x, [*shape, *_raw_sizes(source, spatial)])
    columns = [
        np.broadcast_to(backend_of(raw).to_list(raw), row_sizes).reshape(-1)
        for raw in (dim.get_size_tensor().copy_compatible_to_dims_raw(rows) for dim in ragged)
    ]
    return CallTensors(x, weight, bias, np.stack(columns, 1).tolist() if columns else None)
