"""Walks the containers that hold the arguments and results of ops and modules."""

import copy
import enum
import logging
import types
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_ATOMS = (
    Tensor,
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    type,
    enum.Enum,
    nn.Module,
    types.ModuleType,
    torch.dtype,
    torch.device,
    logging.Logger,
)
_PLAIN = frozenset({int, float, bool, str, type(None)})


def map_arguments(change: Callable[[Any], Any], value: Any) -> Any:
    """Change each leaf in the arguments of a torch function."""
    kind = type(value)
    if kind is list:
        return [map_arguments(change, item) for item in value]
    if kind is dict:
        return {key: map_arguments(change, item) for key, item in value.items()}
    if kind is slice:
        return slice(change(value.start), change(value.stop), change(value.step))
    if issubclass(kind, tuple):
        return tuple([map_arguments(change, item) for item in value])
    return change(value)


def collect_arguments(values: Any, tensors: list[Any], symbols: list[Any]) -> None:
    """Add the tensors and the symbolic numbers in the arguments of a torch function."""
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            continue
        if issubclass(kind, Tensor):
            tensors.append(value)
        elif issubclass(kind, (list, tuple)):
            collect_arguments(value, tensors, symbols)
        elif kind is slice:
            collect_arguments((value.start, value.stop, value.step), tensors, symbols)
        elif issubclass(kind, (torch.SymInt, torch.SymFloat)):
            symbols.append(value)


class Branch(NamedTuple):
    """A container, taken apart."""

    keys: tuple[Any, ...]
    children: Sequence[Any]
    rebuild: Callable[[Sequence[Any]], Any]


def is_atom(value: Any) -> bool:
    """Whether a value has no parts that a module could change."""
    return isinstance(value, _ATOMS) or callable(value)


def is_atomic(kind: type) -> bool:
    """The same for all values of a type."""
    return issubclass(kind, (*_ATOMS, Callable))  # type: ignore[arg-type]


def branch(value: Any) -> Branch | None:
    """The parts of a list, tuple, dict or object with attributes. `None` for anything else."""
    if is_atom(value):
        return None
    if isinstance(value, list | tuple):
        make = getattr(type(value), "_make", type(value))
        return Branch(tuple(range(len(value))), value, lambda items: make(items))
    if isinstance(value, dict):
        keys, children, put = tuple(value), list(value.values()), type(value).__setitem__
    elif hasattr(value, "__dict__"):
        keys, children, put = tuple(vars(value)), list(vars(value).values()), _set_attribute
    elif slots := tuple(slot for slot in getattr(value, "__slots__", ()) if hasattr(value, slot)):
        keys, children, put = slots, [getattr(value, key) for key in slots], object.__setattr__
    else:
        return None

    def rebuild(items: Sequence[Any]) -> Any:
        result = copy.copy(value)
        for key, item in zip(keys, items, strict=True):
            put(result, key, item)
        return result

    return Branch(keys, children, rebuild)


def _set_attribute(target: Any, key: Any, value: Any) -> None:
    vars(target)[key] = value


def map_leaves(
    change: Callable[[Any], Any],
    value: Any,
    is_leaf: Callable[[Any], bool] | None = None,
    parents: tuple[int, ...] = (),
) -> Any:
    """Change each leaf. A container in which nothing changes stays the same object."""
    parts = None if is_leaf is not None and is_leaf(value) else branch(value)
    if parts is None:
        return change(value)
    if id(value) in parents:
        return value
    items = [map_leaves(change, child, is_leaf, (*parents, id(value))) for child in parts.children]
    is_same = all(new is old for new, old in zip(items, parts.children, strict=True))
    return value if is_same else parts.rebuild(items)


def replace_parts(value: Any, by_id: Mapping[int, Any]) -> Any:
    """Put other parts in the place of the leaves or containers that have these ids."""
    if not by_id:
        return value
    return map_leaves(lambda part: by_id.get(id(part), part), value, lambda part: id(part) in by_id)


def clone_tensors(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, value)


Path = tuple[Any, ...]
"""The keys that lead from a value to one of its parts."""


def walk(value: Any, path: Path = (), parents: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """A value and all of its parts, both containers and leaves."""
    if id(value) not in parents:
        yield path, value
        if (parts := branch(value)) is not None:
            for key, child in zip(parts.keys, parts.children, strict=True):
                yield from walk(child, (*path, key), (*parents, id(value)))


def items_of(container: Any) -> dict[Any, Any]:
    """The items of a dict by their keys, or those of another container by their indices."""
    return dict(container if isinstance(container, dict) else enumerate(container))


def leaves_in(value: Any) -> list[Any]:
    return [part for _, part in walk(value) if branch(part) is None]


def tensors_in(value: Any) -> list[Tensor]:
    return [part for _, part in walk(value) if isinstance(part, Tensor)]


class StructureError(Exception):
    """Values that should have one structure do not."""


def zip_leaves(
    join: Callable[[Path, Sequence[Any]], Any],
    values: Sequence[Any],
    stops: Container[Path] = (),
    path: Path = (),
    parents: tuple[int, ...] = (),
) -> Any:
    """Join the corresponding leaves of values with one structure. `stops` count as leaves."""
    first = values[0]
    found = [parts for parts in map(branch, values) if parts is not None]
    if not found or path in stops:
        return join(path, values)
    if id(first) in parents:
        return first
    if len(set(map(type, values))) > 1 or any(parts.keys != found[0].keys for parts in found):
        raise StructureError(f"a {type(first).__name__} has other items for each sequence")
    columns = zip(*(parts.children for parts in found), strict=True)
    items = [
        zip_leaves(join, column, stops, (*path, key), (*parents, id(first)))
        for key, column in zip(found[0].keys, columns, strict=True)
    ]
    is_same = all(new is old for new, old in zip(items, found[0].children, strict=True))
    return first if is_same else found[0].rebuild(items)
