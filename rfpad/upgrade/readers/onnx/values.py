"""What is certain about a tensor of the graph."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, TypeProto, helper, numpy_helper

MAX_CONSTANT_CELLS = 4096
"""Larger tensors are weights: only their shape is read."""
UNKNOWN_SIZE = np.iinfo(np.int64).min + 2
"""Marks an unknown entry in a list of sizes. Slices use the two lower numbers, but not this one."""


def _dtypes(*prefixes: str) -> frozenset[int]:
    return frozenset(v for name, v in TensorProto.DataType.items() if name.startswith(prefixes))


FLOATS = _dtypes("FLOAT", "BFLOAT", "DOUBLE")
UNSIGNED = _dtypes("UINT", "BOOL")
_REAL = FLOATS | UNSIGNED | _dtypes("INT")

Shape = tuple[int | None, ...]


class TensorFacts(NamedTuple):
    """What is certain about a tensor. The default claims nothing, so it fits any tensor."""

    dtype: int = TensorProto.UNDEFINED
    shape: Shape | None = None
    nonnegative: bool = False
    constant: NDArray[Any] | None = None
    partial: NDArray[Any] | None = None
    """A list of sizes of which only some are known. The others are `UNKNOWN_SIZE`."""
    zeros_added: int | None = None
    """If it comes from a `Pad` node, the most zeros that this added to one end of an axis."""
    least_sizes: tuple[int, ...] = ()
    """If it comes from a `Pad` node, the least size of each axis."""

    def as_type(self) -> TypeProto:
        return helper.make_tensor_type_proto(self.dtype, self.shape)

    def with_sign(self, nonnegative: bool) -> "TensorFacts":
        return self._replace(nonnegative=nonnegative or self.nonnegative)


def typed(dtype: int, shape: Shape | None = None) -> TensorFacts:
    return TensorFacts(dtype, shape, nonnegative=dtype in UNSIGNED)


def from_type(declared: TypeProto) -> TensorFacts:
    """Read a declared type. A size that is a name, 0 or -1 stands for any size."""
    tensor = declared.tensor_type
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    return typed(tensor.elem_type, shape if tensor.HasField("shape") else None)


def from_array(array: NDArray[Any]) -> TensorFacts:
    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
    with np.errstate(invalid="ignore"):
        return TensorFacts(dtype, array.shape, bool((array >= 0).all()), array)


def from_sizes(array: NDArray[Any]) -> TensorFacts:
    if (array == UNKNOWN_SIZE).any():
        return TensorFacts(TensorProto.INT64, array.shape, partial=array)
    return from_array(array)


def from_tensor(tensor: TensorProto) -> TensorFacts:
    value = typed(tensor.data_type, tuple(size if size >= 0 else None for size in tensor.dims))
    is_inside = tensor.data_location != TensorProto.EXTERNAL
    if not (is_inside and tensor.data_type in _REAL and is_small(value)):
        return value
    try:
        return from_array(numpy_helper.to_array(tensor))
    except (ValueError, TypeError):  # stripped weights: the shape is there, and the data is not
        return value


def is_small(value: TensorFacts) -> bool:
    if value.shape is None or None in value.shape:
        return False
    return math.prod(size or 1 for size in value.shape) <= MAX_CONSTANT_CELLS


def most_zeros_added(values: Iterable[TensorFacts | None]) -> int | None:
    """Return the largest `zeros_added`, or None if no value comes from a `Pad` node."""
    return max((v.zeros_added for v in values if v and v.zeros_added is not None), default=None)


def either(first: TensorFacts, second: TensorFacts) -> TensorFacts:
    """Return what is certain about a tensor that may be either of these two."""
    shape = None
    if first.shape is not None and second.shape is not None:
        sizes = zip(first.shape, second.shape, strict=False)
        if len(first.shape) == len(second.shape):
            shape = tuple(one if one == other else None for one, other in sizes)
    dtype = first.dtype if first.dtype == second.dtype else TensorProto.UNDEFINED
    zeros = most_zeros_added([first, second])
    return TensorFacts(dtype, shape, first.nonnegative and second.nonnegative, zeros_added=zeros)
