"""Runs a plan on every cell of a tensor. In eager code, that mostly takes one kernel call."""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

from rfpad.core.axes import SlidingAxis
from rfpad.core.plan import Plan
from rfpad.engine.backend import Backend, HostOps, Pads, Tensor
from rfpad.engine.batch import MaskedBatch
from rfpad.engine.padded import BoundPlan, run_padded
from rfpad.engine.sliding import is_plain_mean
from rfpad.engine.validation import spatial_sizes

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A plan as a function of `(x, weight, bias)`."""


class KernelArguments(NamedTuple):
    """The arguments of a backend's conv or pool."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pads: Pads


def run_dense(backend: Backend, bound: BoundPlan, x: Tensor) -> Tensor:
    """Run a plan on a tensor that has no lengths."""
    sizes = spatial_sizes(backend, x, backend.CHANNELS_LAST)
    is_symbolic = backend.is_tracing() or type(sum(sizes)) is not int
    arguments = None if is_symbolic else kernel_arguments(bound.plan, sizes)
    return _run(backend, bound, x, arguments)


def bind_dense(backend: Backend, host: HostOps, bound: BoundPlan, x: Tensor) -> Kernel:
    """Return `run_dense` for eager tensors with these shapes and dtypes. It keeps none of them."""
    plan, groups, shape = bound.plan, bound.groups, backend.shape(x)
    arguments = kernel_arguments(plan, spatial_sizes(backend, x, backend.CHANNELS_LAST))
    if arguments is not None and 0 not in shape:
        _, stride, dilation, pads = arguments
        if plan.op == "conv":
            return host.bind_conv(x, bound.weight, stride, dilation, groups, pads)
        if plan.op == "max_pool":
            pool = host.bind_max_pool(x, *arguments)
            return lambda x, weight, bias: pool(x)
    return lambda x, weight, bias: _run(
        backend, BoundPlan(plan, weight, bias, groups), x, arguments
    )


def _run(
    backend: Backend, bound: BoundPlan, x: Tensor, arguments: KernelArguments | None
) -> Tensor:
    plan, y = bound.plan, None
    if arguments is not None:
        kernel, stride, dilation, pads = arguments
        if plan.op == "conv":
            y = backend.conv(x, bound.weight, bound.bias, stride, dilation, bound.groups, pads)
        elif plan.op == "max_pool":
            y = backend.max_pool(x, kernel, stride, dilation, pads)
        elif backend.dtype(x) in ("float32", "float64"):  # half floats are summed in float32
            y = backend.native_mean_pool(x, kernel, stride, pads, plan.zero_padding)
    return run_padded(bound, MaskedBatch(backend, x)) if y is None else y


@functools.lru_cache(maxsize=256)
def kernel_arguments(plan: Plan, sizes: tuple[int, ...]) -> KernelArguments | None:
    """Return the arguments with which one kernel call runs the plan, if there are any."""
    is_plain_conv = plan.op == "conv" and plan.padding_mode == "zeros"
    is_plain_max = plan.op == "max_pool" and not plan.zero_padding
    is_mean = plan.op == "avg_pool" and is_plain_mean(plan, has_lengths=False)
    if not (is_plain_conv or is_plain_max or is_mean):
        return None
    axes, pads = cast("tuple[SlidingAxis, ...]", plan.axes), []
    for axis, size in zip(axes, sizes, strict=True):
        front = axis.front(size)
        pads.append((front, axis.slack + axis.window.span - front))
        if min(pads[-1]) < 0 or not axis.output_size(size):
            return None
    kernel, stride, dilation = zip(*(axis.window for axis in axes), strict=True)
    return KernelArguments(kernel, stride, dilation, tuple(pads))
