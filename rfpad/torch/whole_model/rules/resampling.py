"""Ops whose windows follow from the size: adaptive pools, interpolation, pads and transforms."""

from typing import Any

from torch.nn import functional

from rfpad.core.axes import at_least_zero, sliding_axis
from rfpad.core.layer import describe
from rfpad.torch.whole_model.call import Call, tensors_in
from rfpad.torch.whole_model.layout import (
    Layout,
    Part,
    Plain,
    Ragged,
    UntoldError,
    axis_of,
    has_batch,
    is_padded,
    ragged_axis,
    real_counts,
    replaced,
)
from rfpad.torch.whole_model.rules.alone import one_by_one
from rfpad.torch.whole_model.rules.reductions import masked_mean
from rfpad.torch.whole_model.rules.registry import rule
from rfpad.torch.whole_model.rules.windows import spatial_layout
from rfpad.torch.whole_model.sizes import varies


def _along_last(call: Call, layout: Layout, count: int, *, keeps_lengths: bool = True) -> Any:
    """An op on the last axes, which leaves the others alone."""
    kept = layout[: len(layout) - count]
    if has_batch(layout[len(kept) :]):
        raise UntoldError
    if is_padded(layout[len(kept) :]) or any(map(varies, call.sizes)):
        return one_by_one(call, layout, keeps_lengths=keeps_lengths)
    shape = tensors_in(call.run())[0].shape
    result = [*kept, *[()] * (len(shape) - len(kept))]
    for axis in range(-count, 0) if keeps_lengths else ():
        match layout[axis]:
            case (Ragged(lengths=lengths),):  # it stays ragged, though this batch fills it
                result[axis] = ragged_axis(shape[axis], [shape[axis]] * len(lengths))
    return call.give(tuple(result))


@rule(
    "adaptive_avg_pool#d adaptive_max_pool#d adaptive_max_pool#d_with_indices "
    "max_pool#d_with_indices lp_pool#d",
    always=True,
)
def pool(call: Call) -> Any:
    x, rank = call.x, int(call.name.partition("pool")[2][0])
    spatial = range(x.dim() - rank, x.dim())
    layout = spatial_layout(call, x, spatial, has_weights=False)
    is_adaptive = call.name.startswith("adaptive")
    if call.name.startswith("adaptive_avg") and set(call.numbers(1, "output_size")) == {1}:
        real = call.real(x, layout, spatial)
        if real is not None and not has_batch(layout[-rank:]):
            y = masked_mean(x, real, spatial).to(x.dtype)
            return call.give((*layout[:-rank], *[()] * rank), y)
    return _along_last(call, layout, rank, keeps_lengths=not is_adaptive)


@rule("interpolate", always=True)
def interpolate(call: Call) -> Any:
    x = call.x
    if call.is_unseen(x):
        raise UntoldError  # a mask that the model resizes
    layout = spatial_layout(call, x, range(2, x.dim()), has_weights=False)
    if call.sizes and not isinstance(call.tracker.tag(x), tuple):
        raise UntoldError  # a table of positions
    has_size = call.arg(1, "size") is not None
    if has_size and not call.sizes:
        call.refuse_flattened_size()
    return _along_last(call, layout, x.dim() - 2, keeps_lengths=not has_size)


@rule("pixel_shuffle pixel_unshuffle unfold", always=True)
def patches(call: Call) -> Any:
    if call.is_unseen(call.x):
        raise UntoldError
    x = call.x
    if call.name != "unfold":
        call.require_features(x, -3)
        return _along_last(call, call.required_layout(x, [-2, -1]), 3)
    if call.func is functional.unfold:
        return _image_patches(call)  # the function of this name; the method follows
    axis = call.axis(1, "dimension")
    layout = call.required_layout(x, [axis])
    if len(layout[axis]) > 1 or has_batch([layout[axis]]) or any(map(varies, call.sizes)):
        raise UntoldError
    if layout[axis]:
        room = real_counts(layout[axis], 0) - call.arg(2, "size")
        lengths = at_least_zero(room // call.arg(3, "step") + 1)
        layout = replaced(layout, axis, ragged_axis(call.run().shape[axis], lengths))
    return call.give((*layout, ()))


def _image_patches(call: Call) -> Any:
    x = call.x
    layout = spatial_layout(call, x, range(x.dim() - 2, x.dim()), has_weights=True)
    if has_batch(layout[-2:]) or max(map(len, layout[-2:])) > 1 or any(map(varies, call.sizes)):
        raise UntoldError
    names = ("kernel_size", "dilation", "padding", "stride")
    kernel, dilation, padding, stride = (call.arg(i, name) for i, name in enumerate(names, 1))
    layer = describe("conv", 2, kernel=kernel, stride=stride, padding=padding, dilation=dilation)
    merged: list[Part] = []
    planned = map(sliding_axis, layer.windows, layer.padding)
    for axis, size, windows in zip(layout[-2:], x.shape[-2:], planned, strict=True):
        output_size = windows.output_size
        cells = output_size(size)
        merged += (
            ragged_axis(cells, output_size(real_counts(axis, size))) if axis else [Plain(cells)]
        )
    y = call.run_on(call.filled(x, layout, range(x.dim() - 2, x.dim()), 0))
    return call.give((*layout[:-2], axis_of(*merged)), y)


@rule("stft")
def stft(call: Call) -> Any:
    return _along_last(call, call.layout(call.x), 1)


@rule("diff")
def difference(call: Call) -> Any:
    layout, axis = call.layout(call.x), call.axis(2, default=-1)
    if len(call.tensors) > 1 or len(layout[axis]) > 1 or has_batch([layout[axis]]):
        raise UntoldError
    if layout[axis]:
        lengths = at_least_zero(real_counts(layout[axis], 0) - call.arg(1, "n", 1))
        layout = replaced(layout, axis, ragged_axis(call.run().shape[axis], lengths))
    return call.give(layout)


@rule("fft_fft fft_ifft fft_rfft fft_irfft")
def fourier(call: Call) -> Any:
    layout, axis = call.layout(call.x), call.axis(2, default=-1)
    if layout[axis]:
        raise UntoldError
    return call.give(layout)


@rule("pad constant_pad_nd")
def pad(call: Call) -> Any:
    x, cells = call.x, list(call.arg(1, "pad"))
    has_mode = call.name == "pad"
    pairs = {x.dim() - 1 - i: cells[2 * i : 2 * i + 2] for i in range(len(cells) // 2)}
    hints = call.undecided(x, [axis for axis, pair in pairs.items() if any(pair)])
    if len(hints) == 1:  # models pad time, and hardly ever features
        hints[0].choice.lean_to(hints[0].axis)
    layout = call.layout(x)
    touched = [axis for axis, pair in pairs.items() if layout[axis] and any(pair)]
    if any(len(layout[axis]) > 1 or has_batch([layout[axis]]) for axis in touched):
        raise UntoldError
    is_constant = not has_mode or call.arg(2, "mode", "constant") == "constant"
    if any(map(varies, call.sizes)) or (
        not is_constant and is_padded([layout[i] for i in touched])
    ):
        return one_by_one(call, layout)
    if is_padded([layout[axis] for axis in touched]):
        call.refuse_flattened_size()
    value = call.arg(3 if has_mode else 2, "value") or 0
    y = call.run_on(call.filled(x, layout, [axis for axis in touched if pairs[axis][1] > 0], value))
    for axis in touched:
        lengths = at_least_zero(real_counts(layout[axis], 0) + sum(pairs[axis]))
        layout = replaced(layout, axis, ragged_axis(y.shape[axis], lengths))
    return call.give(layout, y)
