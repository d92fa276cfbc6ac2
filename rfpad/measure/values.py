"""Finding the tensors, numbers and texts in whatever a module takes or returns."""

import enum
import functools
import itertools
import math
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rfpad.measure.frameworks.base import CapturedTensor, Framework

Values = dict[str, CapturedTensor | None]
"""By path, such as `hidden_states[3]`. None stands for an object that could not be read."""

TEXT = "text"
"""The `dtype` of a string, whose array holds its bytes."""

_MAX_DEPTH = 32
_MAX_VALUES = 1_000_000
_LONG_LIST = 1000
_CODE = (type, types.FunctionType, types.MethodType, types.ModuleType, types.BuiltinFunctionType)
_CACHE_NAMES = ("past_key_values", "cache_params", "cache")


def read_values(
    root: Any, frameworks: Iterable[Framework], *, is_shallow: bool = False, is_strict: bool = False
) -> Values:
    """Every value in a nest of tuples, lists, mappings and objects, in order.

    A shallow reading takes an object's own tensors but does not look further into it. A strict one
    also takes the class of an item, and an item that is `None` or empty, for a value.
    """
    frameworks = tuple(frameworks)
    values: Values = {}
    enclosing: set[int] = set()
    visits = itertools.count()

    def visit(path: str, node: Any, is_attribute: bool) -> None:
        is_gap = node is None or (isinstance(node, list | tuple | dict) and not node)
        if is_strict and is_gap and path and not is_attribute:
            node = "None" if node is None else "an empty container"
        if node is None or id(node) in enclosing or (is_attribute and isinstance(node, _CODE)):
            return
        if next(visits) > _MAX_VALUES:
            raise _TooManyValuesError
        try:
            if (value := _read_leaf(node, frameworks)) is not None:
                values[path] = value
                return
            if (is_shallow and is_attribute) or any(each.is_module(node) for each in frameworks):
                return
            members = _members(node, is_shallow) if len(enclosing) < _MAX_DEPTH else None
        except Exception:  # a tensor with no data, as on the meta device or under vmap
            members = None
        if members is None:
            values[path] = None
            return
        enclosing.add(id(node))
        is_object = not isinstance(node, Mapping | list | tuple)
        if is_strict and is_object and not is_attribute:
            members.append(("__class__", type(node).__name__))
        for key, member in members:
            if not _is_cache(node, key, member):
                step = f".{key}" if is_object else f"[{key}]" if path else str(key)
                # The keys 1 and "1" are written alike.
                step += "'" * (path + step in values)
                visit(path + step, member, is_attribute or is_object)
        enclosing.remove(id(node))

    try:
        if not _is_cache(None, None, root):
            visit("", root, False)
    except _TooManyValuesError:
        return {"": None}
    return values


class _TooManyValuesError(Exception):
    pass


def _read_leaf(node: Any, frameworks: tuple[Framework, ...]) -> CapturedTensor | None:
    for framework in frameworks:
        if (value := framework.read(node)) is not None:
            return _with_plain_cells(value)
    is_array = isinstance(node, np.ndarray)
    if isinstance(node, enum.Enum):
        node = node.name
    if isinstance(node, set | frozenset) and {*map(type, node)} <= {int, float, str, bytes}:
        node = repr(sorted(map(repr, node)))
    if isinstance(node, list | tuple) and node:
        kinds = set(map(type, node))
        # As a float, a large id could move by 1 and pass for rounding.
        if kinds in ({int}, {float}) or (kinds == {int, float} and _has_small_cells(node)):
            node = np.array(node)
        elif kinds == {str} and len(node) > _LONG_LIST:
            node = np.array(node, object)
    if getattr(type(node), "__array_interface__", None) and not isinstance(node, np.generic):
        has_palette = getattr(node, "mode", None) in ("P", "PA")  # as an image of PIL may
        node = node if is_array else np.asarray(node.convert("RGBA") if has_palette else node)
    if isinstance(node, np.ma.MaskedArray):
        return None  # Its members are its cells and its mask.
    if isinstance(node, np.ndarray | np.generic | int | float | complex):
        array = np.asarray(node)
        return _with_plain_cells(CapturedTensor(array, array.dtype.name, is_tensor=is_array))
    if isinstance(node, str | bytes):
        return _with_plain_cells(CapturedTensor(np.array([node], object), TEXT))
    return None


def _has_small_cells(numbers: Iterable[float]) -> bool:
    return not any(100 < abs(number) < math.inf for number in numbers)


def _with_plain_cells(value: CapturedTensor) -> CapturedTensor | None:
    if value.array.dtype.kind in "biufc":
        return value
    if "float" in value.dtype:  # bfloat16 and its kin
        return value._replace(array=value.array.astype(np.float32))
    if value.array.dtype.kind in "mM":  # A date or a duration as text has its unit.
        value = value._replace(array=value.array.astype(str))
    cells = value.array.ravel().tolist()
    if not all(isinstance(cell, str | bytes | int) for cell in cells):
        return None
    text = ascii(value.array.tolist() if value.array.ndim > 1 else cells)
    return CapturedTensor(np.frombuffer(text.encode(), np.uint8), TEXT, is_tensor=False)


def _is_cache(holder: Any, key: Any, node: Any) -> bool:
    """Releases lay a decoder's cache out anew. What it holds shows in the calls that use it."""
    is_named_so = isinstance(key, str) and key in _CACHE_NAMES
    holders_kind: type = type(holder)
    if is_named_so and _classes_of_transformers(holders_kind):
        return True
    nodes_kind: type = type(node)
    kinds = nodes_kind.__mro__ if is_named_so else _classes_of_transformers(nodes_kind)
    return bool(kinds) and any(kind.__name__.endswith("Cache") for kind in kinds)


@functools.lru_cache(maxsize=256)
def _classes_of_transformers(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base.__module__.startswith("transformers.")]


def _members(node: Any, is_shallow: bool) -> list[tuple[Any, Any]] | None:
    if isinstance(node, _CODE) or type(node) is object:
        return None
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, list | tuple):
        return list(enumerate(node))
    if is_shallow:
        return list(getattr(node, "__dict__", {}).items())
    if isinstance(node, np.ma.MaskedArray):
        return [("data", node.data), ("mask", np.ma.getmaskarray(node))]
    if isinstance(node, np.ndarray | np.generic):
        return [("cells", node.tolist())]
    if type(node).__module__.startswith("pandas"):
        # `to_dict` would lose the order of the rows, and those whose labels repeat.
        columns = node.items() if node.ndim > 1 else [("cells", node)]
        return [("index", node.index.tolist()), *((name, x.tolist()) for name, x in columns)]
    # What pickle would store is all of an object's state, also that of a path or a deque.
    reduced = node.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [("name", reduced)]
    _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):  # with slots
        state = {**(state[0] or {}), **state[1]}
    members = list(state.items()) if isinstance(state, dict) else [("state", state)]
    return [*members, ("arguments", arguments), ("items", list(items or ())), *(pairs or ())]
