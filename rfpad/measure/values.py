"""Finding the tensors, numbers and texts in whatever a module takes or returns."""

import enum
import numbers
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rfpad.measure.frameworks.base import CapturedTensor, Framework

Values = dict[str, CapturedTensor | None]
"""By path, such as `hidden_states[3]`. None stands for an object that could not be read."""

TEXT = "text"
"""The `dtype` of a string, whose array holds its bytes."""

_MAX_DEPTH = 8
_NOT_DATA = (
    type,
    types.FunctionType,
    types.MethodType,
    types.ModuleType,
    types.BuiltinFunctionType,
)


def read_values(root: Any, frameworks: Iterable[Framework], *, is_shallow: bool = False) -> Values:
    """Every value in a nest of tuples, lists, mappings and objects, in order.

    A shallow reading takes an object's own tensors but does not look further into it.
    """
    frameworks = tuple(frameworks)
    values: Values = {}
    enclosing: set[int] = set()

    def visit(path: str, node: Any, is_attribute: bool) -> None:
        if node is None or isinstance(node, _NOT_DATA) or id(node) in enclosing:
            return
        if _is_cache(node):
            return
        try:
            value = _read_leaf(node, frameworks)
        except Exception:  # a tensor with no data, as on the meta device or under vmap
            values[path] = None
            return
        if value is not None:
            values[path] = value
        elif (is_shallow and is_attribute) or any(each.is_module(node) for each in frameworks):
            return
        elif len(enclosing) < _MAX_DEPTH and (members := _members(node)) is not None:
            enclosing.add(id(node))
            is_object = not isinstance(node, Mapping | list | tuple)
            for key, member in members:
                step = f".{key}" if is_object else f"[{key}]" if path else str(key)
                visit(path + step, member, is_attribute or is_object)
            enclosing.remove(id(node))
        elif not is_attribute:  # Objects also hold things such as a device or a lock.
            values[path] = None

    visit("", root, False)
    return values


def _read_leaf(node: Any, frameworks: tuple[Framework, ...]) -> CapturedTensor | None:
    is_array = isinstance(node, np.ndarray)
    if isinstance(node, enum.Enum):
        node = node.name
    if isinstance(node, list | tuple) and node and all(type(n) in (int, float) for n in node):
        node = np.array(node)
    if isinstance(node, np.ndarray | np.generic | numbers.Number):
        array = np.asarray(node)
        value: CapturedTensor | None = CapturedTensor(array, array.dtype.name, is_tensor=is_array)
    elif isinstance(node, str | bytes):
        value = CapturedTensor(np.array([node], object), TEXT)
    else:
        value = next(filter(None, (framework.read(node) for framework in frameworks)), None)
    if value is None or value.array.dtype.kind in "biufc":
        return value
    if "float" in value.dtype:  # bfloat16 and its kin
        return value._replace(array=value.array.astype(np.float32))
    cells = value.array.ravel().tolist()
    if not all(isinstance(cell, str | bytes | int) for cell in cells):
        raise TypeError("an array of objects")
    return CapturedTensor(np.frombuffer(ascii(cells).encode(), np.uint8), TEXT, is_tensor=False)


def _is_cache(node: Any) -> bool:
    """Releases lay a decoder's cache out anew. What it holds shows in the calls that use it."""
    is_object = not isinstance(node, Mapping | list | tuple)
    return is_object and any(kind.__name__.endswith("Cache") for kind in type(node).__mro__)


def _members(node: Any) -> Iterator[tuple[Any, Any]] | None:
    if isinstance(node, Mapping):
        return iter(list(node.items()))
    if isinstance(node, list | tuple):
        return enumerate(node)
    names = [*getattr(node, "__dict__", ()), *getattr(type(node), "__slots__", ())]
    return ((name, getattr(node, name, None)) for name in names) if names else None
