"""Checks on a call's tensors, made here so that every backend raises the same errors."""

from typing import Any

from rfpad.core.layer import ArgumentError, Layer
from rfpad.engine.backend import Backend, Tensor

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")


def spatial_rank(backend: Backend, x: Tensor) -> int:
    """Return the number of spatial axes of `x`."""
    axes = len(backend.shape(x))
    if not 3 <= axes <= 5:
        raise ArgumentError(
            "x", f"has {axes} axes. Give it a batch axis, a channel axis and 1 to 3 spatial axes."
        )
    return axes - 2


def spatial_sizes(backend: Backend, x: Tensor, channels_last: bool) -> tuple[Any, ...]:
    shape = backend.shape(x)
    return shape[1:-1] if channels_last else shape[2:]


def ragged_rank(lengths_shape: tuple[Any, ...]) -> Any:
    """Return how many axes lengths of this shape, `[batch]` or `[batch, n]`, cover."""
    return lengths_shape[1] if len(lengths_shape) == 2 else 1


def kernel_of(backend: Backend, weight: Tensor, rank: int, channels_last: bool) -> tuple[int, ...]:
    """Return a conv's kernel size, from the shape of its weight."""
    shape = backend.shape(weight)
    if len(shape) != rank + 2:
        raise ArgumentError("weight", f"has {len(shape)} axes. Give it {rank + 2}, as x has.")
    return tuple(int(cells) for cells in (shape[:-2] if channels_last else shape[2:]))


def check_input(backend: Backend, layer: Layer, x: Tensor, channels_last: bool) -> None:
    if (rank := spatial_rank(backend, x)) != layer.rank:
        raise ArgumentError("x", f"has {rank} spatial axes. This layer takes {layer.rank}.")
    dtype = backend.dtype(x)
    if dtype not in FLOATS and not (dtype in INTEGERS and layer.op.endswith("max_pool")):
        raise TypeError(
            f"x is {dtype}, which {layer.op} does not take. Cast it to a float type, "
            "or use rfpad.quantized for int8 and uint8."
        )
    if _differs(backend.shape(x)[-1 if channels_last else 1], 0) is False:
        raise ArgumentError("x", "has no channels. Give it at least one.")


def check_weights(
    backend: Backend, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor, channels_last: bool
) -> None:
    shape, groups = backend.shape(weight), layer.groups
    if (kernel := kernel_of(backend, weight, layer.rank, channels_last)) != layer.kernel:
        raise ArgumentError("weight", f"has kernel {kernel}. This layer takes {layer.kernel}.")
    whole, per_group = (shape[-1], shape[-2]) if channels_last else shape[:2]
    if whole == 0 or per_group == 0 or whole % groups:
        raise ArgumentError(
            "weight",
            f"has shape {tuple(shape)}, whose channels do not make {groups} equal groups. "
            "Check groups and channels_last.",
        )
    inputs, outputs = per_group * groups, whole
    if layer.op == "conv_transpose":
        inputs, outputs = outputs, inputs
    if _differs(channels := backend.shape(x)[-1 if channels_last else 1], inputs):
        raise ArgumentError(
            "x",
            f"has {channels} channels, but the weight takes {inputs}. "
            "Check groups and channels_last.",
        )
    if bias is not None and tuple(backend.shape(bias)) != (outputs,):
        raise ArgumentError(
            "bias", f"has shape {tuple(backend.shape(bias))}. Give it shape ({outputs},)."
        )
    for name, tensor in (("weight", weight), ("bias", bias)):
        mixed = tensor is not None and backend.dtype(tensor) != backend.dtype(x)
        if mixed and not backend.autocasts(x):
            raise TypeError(
                f"{name} is {backend.dtype(tensor)}, but x is {backend.dtype(x)}. Cast one of them."
            )


def check_lengths(backend: Backend, lengths: Tensor, batch: Any, rank: int) -> None:
    shape = backend.shape(lengths)
    fits = len(shape) == 1 or (len(shape) == 2 and 1 <= shape[1] <= rank)
    if not fits or _differs(shape[0], batch):
        raise ArgumentError(
            "lengths",
            f"has shape {tuple(shape)}. Give it shape ({batch},), "
            f"or ({batch}, n) for the first n of {rank} spatial axes.",
        )
    # An empty list has no integer dtype.
    if backend.dtype(lengths) not in INTEGERS and _differs(batch, 0) is not False:
        raise TypeError("lengths holds something other than integers. Cast it to an integer type.")


def check_length_values(rows: list[tuple[int, ...]], sizes: tuple[Any, ...]) -> None:
    for index, row in enumerate(rows):
        for axis, length in enumerate(row):
            if not 0 <= length <= sizes[axis]:
                raise ArgumentError(
                    "lengths",
                    f"is {length} for sequence {index} on spatial axis {axis}. "
                    f"Use 0 to that axis's size, {sizes[axis]}.",
                )


def _differs(a: Any, b: Any) -> bool | None:
    """Compare two sizes. The result is `None` for a size that only the running graph knows."""
    return a != b if isinstance(a, int) and isinstance(b, int) else None
