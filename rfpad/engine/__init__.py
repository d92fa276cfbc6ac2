"""Runs a layer under a behavior: plans it, checks the tensors, and calls the backend."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from rfpad.core.layer import Layer
from rfpad.core.plan import NotModelledError, Plan
from rfpad.engine import strategies
from rfpad.engine.backend import Backend, Tensor, backend_of, unconverted
from rfpad.engine.batch import CheckedLengths, HostLengths, read_lengths
from rfpad.engine.dense import Kernel, bind_dense, run_dense
from rfpad.engine.padded import NO_HINTS, BoundPlan, TailHints
from rfpad.engine.validation import check_input, check_weights, spatial_sizes
from rfpad.histories import Behavior

__all__ = [
    "Call",
    "backend_of",
    "cached_plan",
    "compute",
    "interceptors",
    "observers",
    "run",
    "run_observed",
]


class Call(NamedTuple):
    """A finished call, as observers see it."""

    layer: Layer
    behavior: Behavior
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    lengths: Any
    channels_last: bool
    y: Tensor
    out_lengths: Tensor | None


observers: list[Callable[[Call], None]] = []
"""Each of these is told of every eager call."""

interceptors: list[Callable[..., tuple[Tensor, Tensor]]] = []
"""The last of these runs in place of `run_observed`. Layers then send every call to the engine."""

_dense_kernels: dict[Hashable, Kernel] = {}
"""The calls without lengths that have passed the checks, by their layer, behavior and shapes."""

_MOST_DENSE_KERNELS = 512


@unconverted
def run(
    *args: Any, channels_last: bool = False, hints: TailHints = NO_HINTS
) -> tuple[Tensor, Tensor]:
    """Run a call of an op or a layer. It takes the arguments of `compute`."""
    if interceptors:
        return interceptors[-1](*args, channels_last=channels_last)
    return run_observed(*args, channels_last=channels_last, hints=hints)


def run_observed(
    layer: Layer,
    behavior: Behavior,
    x: Tensor,
    weight: Tensor = None,
    bias: Tensor = None,
    lengths: Any = None,
    *,
    channels_last: bool = False,
    hints: TailHints = NO_HINTS,
) -> tuple[Tensor, Tensor]:
    """Run `compute`, and tell the observers."""
    result = compute(
        layer, behavior, x, weight, bias, lengths, channels_last=channels_last, hints=hints
    )
    if observers and not backend_of(x).is_compiling():
        for observer in observers:
            observer(Call(layer, behavior, x, weight, bias, lengths, channels_last, *result))
    return result


def compute(
    layer: Layer,
    behavior: Behavior,
    x: Tensor,
    weight: Tensor = None,
    bias: Tensor = None,
    lengths: Any = None,
    *,
    channels_last: bool = False,
    hints: TailHints = NO_HINTS,
) -> tuple[Tensor, Tensor]:
    """Return the output and its lengths, which are `None` if the input has none."""
    backend, key = backend_of(x), None
    is_native = channels_last == backend.CHANNELS_LAST
    if is_native and (signature := backend.signature(x, weight, bias, lengths)) is not None:
        key = layer, behavior, signature
        if lengths is None and (kernel := _dense_kernels.get(key)) is not None:
            return kernel(x, weight, bias), None
        small = strategies.small_calls.get(key)
        if small is not None and (result := small.run(x, weight, bias, lengths)) is not None:
            return result

    plan = behavior.plan(layer) if backend.is_compiling() else cached_plan(behavior, layer)
    x = backend.as_tensor(x, x)
    check_input(backend, layer, x, channels_last)
    if layer.op.startswith("conv"):
        weight = backend.as_tensor(weight, x)
        bias = None if bias is None else backend.as_tensor(bias, x)
        check_weights(backend, layer, x, weight, bias, channels_last)
    if plan.needs_real_cells:
        _refuse_empty_windows(plan, behavior, spatial_sizes(backend, x, channels_last))
    known = None if lengths is None else read_lengths(backend, lengths, x, channels_last)

    native_last, spatial = backend.CHANNELS_LAST, range(layer.rank)
    if channels_last != native_last:
        x = _move_channels(backend, x, last=native_last)
        if weight is not None:
            to_last, to_first = [*(i + 2 for i in spatial), 1, 0], [layer.rank + 1, layer.rank]
            weight = backend.permute(weight, to_last if native_last else [*to_first, *spatial])
            # Laid out afresh: torch's backward pass raises on some permuted views.
            weight = backend.reshape(backend.reshape(weight, [-1]), backend.shape(weight))
    out_rows = None if known is None else known.out_rows(plan)
    y = _run(backend, BoundPlan(plan, weight, bias, layer.groups, hints), x, known, out_rows, key)
    out_lengths = None if known is None else _out_lengths(backend, plan, x, known, out_rows)
    if channels_last != native_last:
        y = _move_channels(backend, y, last=channels_last)
    return y, out_lengths


@functools.lru_cache(maxsize=4096)
def cached_plan(behavior: Behavior, layer: Layer) -> Plan:
    """Return `behavior.plan(layer)`, worked out only once. It is for eager code."""
    return behavior.plan(layer)


def _run(
    backend: Backend,
    bound: BoundPlan,
    x: Tensor,
    lengths: CheckedLengths | None,
    out_rows: HostLengths | None,
    key: Hashable | None,
) -> Tensor:
    if (dtype := backend.dtype(x)) in ("uint16", "uint32"):  # frameworks lack kernels for these
        y = _run(backend, bound, backend.cast(x, "int64"), lengths, out_rows, None)
        return backend.cast(backend.clip(y, 0), dtype)
    if lengths is not None:
        return strategies.run_with_lengths(backend, bound, x, lengths, out_rows, key)
    if key is None or (host := backend.host_ops(x)) is None:
        return run_dense(backend, bound, x)
    if len(_dense_kernels) >= _MOST_DENSE_KERNELS:
        _dense_kernels.clear()
    kernel = _dense_kernels[key] = bind_dense(backend, host, bound, x)
    return kernel(x, bound.weight, bound.bias)


def _move_channels(backend: Backend, x: Tensor, *, last: bool) -> Tensor:
    axes = len(backend.shape(x))
    order = [0, *range(2, axes), 1] if last else [0, axes - 1, *range(1, axes - 1)]
    return backend.permute(x, order)


def _out_lengths(
    backend: Backend, plan: Plan, x: Tensor, lengths: CheckedLengths, out_rows: HostLengths | None
) -> Tensor:
    """Return the output's lengths, in the shape and on the device of the given ones."""
    given, shape = lengths.given, backend.shape(lengths.given)
    if out_rows is None:
        columns = lengths.columns(backend, x, backend.CHANNELS_LAST)
        out = backend.concat([plan.axes[i].output_size(n) for i, n in enumerate(columns)], 1)
        out = backend.reshape(backend.as_index(out, given), shape)
    elif len(shape) == 1:
        out = backend.as_index([length for (length,) in out_rows], given)
    else:
        out = backend.reshape(backend.as_index(out_rows, given), shape)
    dtype = backend.dtype(given)
    return backend.cast(out, dtype) if dtype in ("int32", "int64") else out


def _refuse_empty_windows(plan: Plan, behavior: Behavior, sizes: tuple[Any, ...]) -> None:
    for index, (axis, size) in enumerate(zip(plan.axes, sizes, strict=True)):
        if isinstance(size, int) and axis.has_empty_window(size):
            raise NotModelledError(
                f"on spatial axis {index}, of size {size}, a window holds no cell of the input, "
                f"and {behavior.history} returns nonsense for that. Use less padding, or no "
                "ceil_mode."
            )
