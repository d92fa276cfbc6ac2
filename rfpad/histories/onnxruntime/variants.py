"""The ways in which ONNX Runtime may run a node, where the file leaves its type or size open."""

import itertools
import math
from collections.abc import Iterator, Sequence

from rfpad.core.layer import Layer, OnnxNode, Padding, Window
from rfpad.core.plan import Variant
from rfpad.histories.onnxruntime.windows import NEW_MEAN_OPSET

Sizes = tuple[int | None, ...]

_SMALLEST_BLOCK = 8
_MOST_SIZES = 512
_OLD_OPSET = NEW_MEAN_OPSET - 1


def variants(layer: Layer, sizes: Sizes) -> Iterator[Variant]:
    """Yield the layer once for each kernel that may run it, and each size that may matter."""
    for node, about_kernel in kernels(layer, sizes):
        for each in _telling_sizes(layer, node):
            shape = " x ".join("any" if size is None else str(size) for size in each)
            about_size = "" if each == sizes else f"An input of size {shape} shows it."
            caveat = f"{about_kernel} {about_size}".strip()
            yield Variant(layer._replace(onnx=node._replace(sizes=each)), each, caveat)


def kernels(layer: Layer, sizes: Sizes) -> Iterator[tuple[OnnxNode, str]]:
    """Yield each way in which the runtime may see the node, with a sentence on when it does."""
    node = (layer.onnx or OnnxNode(NEW_MEAN_OPSET, sizes, is_plain=None))._replace(sizes=sizes)
    if not layer.op.endswith("pool") or not layer.windows:
        yield node, ""
        return
    is_typed = node.is_plain is not None or layer.op == "avg_pool"
    plain = node._replace(is_plain=node.is_plain is not False)
    yield plain, "" if is_typed else "This assumes that its input is float32."
    if layer.onnx is None:
        yield plain._replace(opset=_OLD_OPSET), f"This assumes an opset below {NEW_MEAN_OPSET}."
    if not is_typed:
        yield node._replace(is_plain=False), "This assumes that its input is not float32."
    if plain.is_plain and layer.rank == 2 and (node.channels or 0) % _SMALLEST_BLOCK == 0:
        when = (
            "This happens on x86 with the default graph optimizations, if the number of channels "
            "is a multiple of 8 (16 with AVX-512)."
        )
        yield plain._replace(is_blocked=True), when


def is_tried_size_by_size(layer: Layer) -> bool:
    """Whether a layer's windows depend on its size in a way that no single plan describes."""
    is_named = any(isinstance(padding, str) for padding in layer.padding)
    mixes_axes = bool(layer.count_include_pad) and layer.rank > 1
    is_irregular = mixes_axes or any(map(_is_irregular, layer.windows))
    return layer.op.endswith("pool") and is_named and is_irregular


def _telling_sizes(layer: Layer, node: OnnxNode) -> Iterator[Sizes]:
    """Yield sizes that stand for all which the input can have. The usual ones come first."""
    if not layer.op.endswith("pool") or not layer.windows:
        yield node.sizes
        return
    least = node.least_sizes or (1,) * layer.rank
    pick = _each_remainder if is_tried_size_by_size(layer) else _any_or_short
    choices = [
        pick(window, padding, shortest) if size is None else [size]
        for window, padding, size, shortest in zip(
            layer.windows, layer.padding, node.sizes, least, strict=True
        )
    ]
    yield from itertools.islice(itertools.product(*choices), _MOST_SIZES)
    if math.prod(map(len, choices)) > _MOST_SIZES:
        yield node.sizes  # the history doubts this variant


def _each_remainder(window: Window, padding: Padding, least: int) -> Sequence[int | None]:
    """List one size for each remainder by the stride, and those that a dilated window exceeds."""
    first = max(window.span, least)
    short = range(least, first) if window.dilation > 1 else ()
    return [*range(first, first + window.stride), *short]


def _any_or_short(window: Window, padding: Padding, least: int) -> Sequence[int | None]:
    """List the open size, and the ends of the ranges of sizes that the window exceeds."""
    if isinstance(padding, str):
        return [None]
    filling = window.span - sum(padding)
    short = dict.fromkeys([filling - 1, filling - window.stride, least])
    return [None, *(size for size in short if least <= size < filling)]


def _is_irregular(window: Window) -> bool:
    return window.stride > window.kernel or window.span > window.kernel
