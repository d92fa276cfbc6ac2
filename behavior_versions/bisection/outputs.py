"""Comparing what a function returns: numbers, arrays, text, and containers of those."""

import copy
import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from behavior_versions.bisection.result import WHOLE_RESULT, Difference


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

    `moves` is the largest change of a number, relative to the largest old number. It is `None` if
    anything but finite numbers differs.
    """
    paths = [path for path in {**old, **new} if not _is_same(old, new, path)]
    if not paths:
        return None
    where = WHOLE_RESULT + paths[0]
    before, after = old.get(paths[0]), new.get(paths[0])
    if isinstance(before, str) and isinstance(after, str) and "\n" in before:
        pairs = zip([*before.split("\n"), None], [*after.split("\n"), None], strict=False)
        where = f"line {next(n for n, (a, b) in enumerate(pairs, 1) if a != b)} of {where}"
    changes = [_change(old.get(path), new.get(path)) for path in paths]
    if not all(map(math.isfinite, changes)):
        return Difference(None, where)
    scale = max(map(_magnitude, old.values())) or max(map(_magnitude, new.values())) or 1
    return Difference(max(changes) / scale, where)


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


def _numbers(value: Any) -> Any:
    array = np.asarray(value.values if isinstance(value, _Array) else value)
    return array.astype(complex if array.dtype.kind == "c" else float)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, _Array):
        return value.values.dtype.kind in "biufc"
    return isinstance(value, numbers.Complex) and not abs(value) > 1e308  # type: ignore[operator]


def _change(before: Any, after: Any) -> float:
    if not (_is_numeric(before) and _is_numeric(after)):
        return math.nan
    a, b = _numbers(before), _numbers(after)
    if a.shape != b.shape:
        return math.nan
    moved = (a != b) & ((a == a) | (b == b))
    with np.errstate(all="ignore"):
        return float(abs(a[moved] - b[moved]).max(initial=0))


def _magnitude(value: Any) -> float:
    if not _is_numeric(value):
        return 0
    sizes = abs(_numbers(value)).reshape(-1)
    return float(sizes[sizes < math.inf].max(initial=0))
