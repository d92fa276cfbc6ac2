"""Run a plan on every cell of a tensor: in eager code, most often by one prepared kernel call."""

import functools
from typing import NamedTuple, cast

from rfpad.core.axes import SlidingAxis
from rfpad.core.plan import Plan
from rfpad.engine.backend import Backend, Pads, Tensor
from rfpad.engine.batch import Batch
from rfpad.engine.validation import spatial_sizes
from rfpad.engine.whole import Job, run_whole


class _Slide(NamedTuple):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pads: Pads


def run_dense(backend: Backend, job: Job, x: Tensor) -> Tensor:
    sizes = spatial_sizes(backend, x, backend.CHANNELS_LAST)
    is_symbolic = backend.is_tracing() or type(sum(sizes)) is not int
    if is_symbolic or (slide := _slide(job.plan, sizes)) is None:
        return run_whole(job, Batch(backend, x))
    kernel, stride, dilation, pads = slide
    if job.weight is None:
        return backend.max_pool(x, kernel, stride, dilation, pads)
    return backend.conv(x, job.weight, job.bias, stride, dilation, job.groups, pads)


@functools.lru_cache(maxsize=256)
def _slide(plan: Plan, sizes: tuple[int, ...]) -> _Slide | None:
    """The arguments of the backend's conv or max pool, if that does all that the plan asks."""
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
    return _Slide(kernel, stride, dilation, tuple(pads))
