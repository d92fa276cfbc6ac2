"""Comparing what a function returns: numbers, arrays, text, and containers of those."""

import copy
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from behavior_versions.bisection.result import WHOLE_RESULT, Difference
from behavior_versions.distance import relative_change

_LIST_INDICES = re.compile(r"(\[\d+\])+$")


class _Array(NamedTuple):
    dtype: str
    values: Any


def flatten(output: Any) -> dict[str, Any]:
    """Copy each part of an output, under its path. A later run may overwrite the original.

    Raises:
        TypeError: A part has no value that can be compared.
    """
    return dict(_parts(output, ""))


def _parts(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    items: list[tuple[str, Any]]
    if isinstance(value, Mapping):
        items = [(f"[{key!r}]", each) for key, each in value.items()]
    elif isinstance(value, list | tuple | Iterator):  # a generator must run under its behavior
        items = [(f"[{index}]", each) for index, each in enumerate(value)]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [(f".{each.name}", getattr(value, each.name)) for each in dataclasses.fields(value)]
    else:
        yield path, _copied(value, path)
        return
    if not items:
        yield path, ()
    for step, each in items:
        yield from _parts(each, path + step)


def _copied(value: Any, path: str) -> Any:
    if hasattr(value, "__array__"):
        dtype = str(getattr(value, "dtype", ""))
        if hasattr(value, "detach"):  # NumPy takes no tensor with a gradient, nor bfloat16
            value = value.detach().cpu()
            value = value.double() if value.is_floating_point() else value
        return _Array(dtype, np.asarray(value).copy())
    copied = copy.deepcopy(value)
    if copied is not value and copied != value:  # objects without __eq__ are never equal
        raise TypeError(
            f"{WHOLE_RESULT}{path} is a {type(value).__name__}, which cannot be compared. Return "
            "numbers, arrays or text, or lists, tuples and dicts of them."
        )
    return copied


def compare(old: Mapping[str, Any], new: Mapping[str, Any]) -> Difference | None:
    """Compare two flattened outputs exactly. NaN equals NaN.

    `moves` is the relative change of the first part that differs, or `None` if that has no size.
    """
    paths = [path for path in {**old, **new} if not _is_same(old, new, path)]
    if not paths:
        return None
    where = WHOLE_RESULT + paths[0]
    before, after = old.get(paths[0]), new.get(paths[0])
    if isinstance(before, str) and isinstance(after, str) and "\n" in before:
        pairs = zip([*before.split("\n"), None], [*after.split("\n"), None], strict=False)
        where = f"line {next(n for n, (a, b) in enumerate(pairs, 1) if a != b)} of {where}"
    # The plain numbers of a list count as one tensor, as they do in a script's results.
    holder = _LIST_INDICES.sub("", paths[0])
    cells = [
        [value for path, value in side.items() if _LIST_INDICES.sub("", path) == holder]
        for side in (old, new)
    ]
    if all(type(cell) in (int, float) for side in cells for cell in side):
        before, after = cells
    return Difference(_change(before, after), where)


def _is_same(old: Mapping[str, Any], new: Mapping[str, Any], path: str) -> bool:
    if path not in old or path not in new:
        return False
    before, after = old[path], new[path]
    if isinstance(before, _Array) and isinstance(after, _Array):
        a, b = before.values, after.values
        is_alike = before.dtype == after.dtype and a.shape == b.shape
        return is_alike and bool(((a == b) | ((a != a) & (b != b))).all())
    if isinstance(before, _Array) or isinstance(after, _Array):
        return False
    return bool(before == after or (before != before and after != after))


def _change(before: Any, after: Any) -> float | None:
    arrays = [each.values if isinstance(each, _Array) else each for each in (before, after)]
    if not all(_is_numeric(each) for each in arrays):
        return None
    return change if math.isfinite(change := relative_change(*arrays)) else None


def _is_numeric(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "biufc"
