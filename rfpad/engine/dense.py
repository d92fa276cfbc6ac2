"""Runs a plan on every cell of a tensor. In eager code, that mostly takes one kernel call."""

import functools
from typing import NamedTuple, cast

from rfpad.core.axes import SlidingAxis
from rfpad.core.plan import Plan
from rfpad.engine.backend import Backend, Pads, Tensor
from rfpad.engine.batch import MaskedBatch
from rfpad.engine.padded import BoundPlan, run_padded
from rfpad.engine.validation import spatial_sizes


class KernelArguments(NamedTuple):
    """The arguments of a backend's `conv` or `max_pool`."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pads: Pads


def run_dense(backend: Backend, bound: BoundPlan, x: Tensor) -> Tensor:
    """Run a plan on a tensor that has no lengths."""
    sizes = spatial_sizes(backend, x, backend.CHANNELS_LAST)
    is_symbolic = backend.is_tracing() or type(sum(sizes)) is not int
    if is_symbolic or (arguments := kernel_arguments(bound.plan, sizes)) is None:
        return run_padded(bound, MaskedBatch(backend, x))
    kernel, stride, dilation, pads = arguments
    if bound.weight is None:
        return backend.max_pool(x, kernel, stride, dilation, pads)
    return backend.conv(x, bound.weight, bound.bias, stride, dilation, bound.groups, pads)


@functools.lru_cache(maxsize=256)
def kernel_arguments(plan: Plan, sizes: tuple[int, ...]) -> KernelArguments | None:
    """Return the arguments with which one kernel call runs the plan, if there are any."""
    is_plain_conv = plan.op == "conv" and plan.padding_mode == "zeros"
    if not (is_plain_conv or (plan.op == "max_pool" and not plan.zero_padding)):
        return None
    axes, pads = cast("tuple[SlidingAxis, ...]", plan.axes), []
    for axis, size in zip(axes, sizes, strict=True):
        front = axis.front(size)
        pads.append((front, axis.slack + axis.window.span - front))
        if min(pads[-1]) < 0 or not axis.output_size(size):
            return None
    kernel, stride, dilation = zip(*(axis.window for axis in axes), strict=True)
    return KernelArguments(kernel, stride, dilation, tuple(pads))
