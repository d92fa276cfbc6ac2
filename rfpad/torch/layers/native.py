"""When a plan is what torch's own kernel does anyway, a layer may call that kernel directly."""

from typing import NamedTuple

from rfpad.core.axes import Axis, SlidingAxis, TransposedAxis, sliding_axis
from rfpad.core.layer import Layer
from rfpad.core.plan import Plan
from rfpad.histories.stock import with_fixed_padding


class NativeCall(NamedTuple):
    """The arguments that make torch's kernel run a plan on a batch without lengths."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    shortest: tuple[int, ...]
    """The least size of each axis that the kernel gets right."""
    pad_first: tuple[int, ...] = ()
    """What `torch.nn.functional.pad` must add before the kernel runs."""
    output_padding: tuple[int, ...] = ()
    ceil_mode: bool = False
    count_include_pad: bool = False

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether an input of this shape, batched or not, is long enough."""
        axis = len(shape) - len(self.shortest)
        if axis != 2 and axis != 1:
            return False
        for least in self.shortest:
            if shape[axis] < least:
                return False
            axis += 1
        return True


def native_call(layer: Layer, plan: Plan) -> NativeCall | None:
    """Return the call with which torch's kernel runs this plan, or None if it cannot."""
    call = NativeCall(layer.kernel, layer.stride, layer.dilation, (), ())
    if layer.op == "conv_transpose":
        return _conv_transpose(call, plan)
    axes = [fixed for axis in plan.axes if (fixed := _fixed(axis)) is not None]
    if len(axes) != layer.rank:
        return None
    if layer.op == "conv":
        return _conv(call, plan, axes)
    return _pool(call, plan, axes)


def _fixed(axis: Axis) -> SlidingAxis | None:
    """Express the axis with padding that does not depend on the size, if that is possible."""
    axis = with_fixed_padding(axis)
    if not isinstance(axis, SlidingAxis) or not isinstance(axis.before, int):
        return None
    return axis if min(_pads(axis)) >= 0 else None


def _pads(axis: SlidingAxis) -> tuple[int, int]:
    return axis.front(1), axis.back(1)


def _shortest(axis: SlidingAxis) -> int:
    return max(1, -axis.slack)


def _conv(call: NativeCall, plan: Plan, axes: list[SlidingAxis]) -> NativeCall:
    # The padding is split as torch.nn splits it, so that the sums round in the same way.
    zeros = plan.padding_mode == "zeros"
    padding, shortest, pad_first = [], [], list[int]()
    for axis in axes:
        before, after = _pads(axis)
        even = min(before, after) if zeros else 0
        padding.append(even)
        pad_first = [before - even, after - even, *pad_first]
        # Mirrored or wrapped cells must all exist.
        source = {"reflect": max(before, after) + 1, "circular": max(before, after)}
        shortest.append(max(_shortest(axis), source.get(plan.padding_mode, 1)))
    return call._replace(
        padding=tuple(padding),
        shortest=tuple(shortest),
        pad_first=tuple(pad_first) if any(pad_first) else (),
    )


def _conv_transpose(call: NativeCall, plan: Plan) -> NativeCall | None:
    padding, shortest, output_padding = [], [], []
    for axis in plan.axes:
        if not isinstance(axis, TransposedAxis):
            return None
        window = axis.window
        added = axis.extra - (window.span - window.stride - 2 * axis.crop)
        if axis.crop < 0 or not 0 <= added < max(window.stride, window.dilation):
            return None
        padding.append(axis.crop)
        output_padding.append(added)
        shortest.append(max(1, -axis.extra // window.stride + 1))
    return call._replace(
        padding=tuple(padding), shortest=tuple(shortest), output_padding=tuple(output_padding)
    )


def _pool(call: NativeCall, plan: Plan, axes: list[SlidingAxis]) -> NativeCall | None:
    ceil_mode = any(axis.overhang for axis in axes)
    padding, shortest = [], []
    for axis in axes:
        window, cells = axis.window, axis.front(1)
        stock = sliding_axis(window, (cells, cells), ceil_mode=ceil_mode)
        if axis != stock or cells > window.kernel // 2:
            return None
        padding.append(cells)
        # Below its dilation a window may step over the input. The 3-D mean wants a whole kernel.
        whole = window.kernel if plan.op == "avg_pool" and len(axes) == 3 else 1
        shortest.append(max(_shortest(axis), window.dilation, whole))
    zeros = plan.zero_padding and any(padding)
    if zeros and plan.op == "max_pool":
        return None
    return call._replace(
        padding=tuple(padding),
        shortest=tuple(shortest),
        ceil_mode=ceil_mode,
        count_include_pad=zeros,
    )
