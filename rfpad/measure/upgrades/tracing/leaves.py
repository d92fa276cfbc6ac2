"""Turning any value into a flat table of short texts, which two releases can be compared by.

A leaf's path says how to reach it: `x[0]` is an item, and `self.config.eps` an attribute. A facet
follows a colon, as in `x:dtype`. A scalar's text is its source code. An array's is `#` and a key.
"""

import base64
import collections
import enum
import functools
import itertools
import math
import re
import sys
import types
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rfpad.measure.upgrades.tracing.callees import name_of
from rfpad.measure.upgrades.tracing.records import Leaves

CONTAINER = "<an object>"
"""The text of a value whose members have leaves of their own."""

_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_CODE = (type, types.FunctionType, types.BuiltinFunctionType)
_COMPILED_FUNCTIONS = ("cython_function_or_method", "ufunc", "_ArrayFunctionDispatcher")
_LONGEST_TEXT = 300
_MOST_ITEMS = 200
_MOST_HASHED_CELLS = 1 << 20
_SAMPLED_CELLS = 256
_MOST_SAMPLES = 20_000
_ADDRESS = r"\b0x[0-9a-f]{6,}"


class Reader:
    """Reads values without changing them, and keeps a sample of each array that it has met."""

    def __init__(self, ignored: Iterable[str]) -> None:
        self.samples: dict[str, tuple[str, str]] = {}
        """For an array's key: the type of its sample, and the sample in base 64."""
        self._ignored = [re.compile(pattern) for pattern in (*ignored, _ADDRESS)]
        self._tensors: dict[int, tuple[weakref.ref[Any], object, str]] = {}

    def read(self, roots: Mapping[str, Any], most: int) -> Leaves:
        """Read about `most` values, the nearest first."""
        leaves: Leaves = {}
        queue, seen = collections.deque(roots.items()), {}
        while queue and (most := most - 1) >= 0:
            path, value = queue.popleft()
            if type(value) in _SCALARS:
                leaves[path] = self.text(value)
                continue
            try:
                if not self._read_leaf(path, value, leaves) and id(value) not in seen:
                    seen[id(value)] = value  # kept, so that no other value gets its id
                    queue.extend(itertools.islice(self._members(path, value, leaves), most))
            except Exception:  # such as a tensor without data; the script must not notice
                continue
        return leaves

    def text(self, value: object) -> str:
        if type(value) is str:
            for pattern in self._ignored:
                value = pattern.sub("", value)
        text = hex(value) if type(value) is int and value.bit_length() > 4096 else repr(value)
        if len(text) <= _LONGEST_TEXT:
            return text
        return f"{text[:_LONGEST_TEXT]}... ({zlib.crc32(text.encode(errors='replace')):08x})"

    def literal(self, value: object) -> str | None:
        """The text of a value that is simple enough to be a keyword's."""
        if type(value) in _SCALARS:
            return self.text(value)
        if isinstance(value, enum.Enum):
            is_scalar = isinstance(value, _SCALARS)  # another release may have the plain value
            return (
                self.literal(value.value) if is_scalar else f"{name_of(type(value))}.{value.name}"
            )
        if isinstance(value, np.generic):
            return self.literal(value.item())
        if isinstance(value, np.dtype):
            return f"numpy.{value.name}"
        kind = type(value)
        if kind.__module__ == "torch" and kind.__name__ == "dtype":
            return repr(value)
        if _is_code(kind):
            return name_of(value).removeprefix("builtins.")
        if isinstance(value, tuple | list) and kind in (tuple, list) and len(value) <= 8:
            return self.text(value) if all(type(item) in _SCALARS for item in value) else None
        if isinstance(value, dict) and kind is dict and len(value) <= 8:
            is_flat = all(type(item) in _SCALARS for pair in value.items() for item in pair)
            return self.text(value) if is_flat else None
        return None

    def _read_leaf(self, path: str, value: Any, leaves: Leaves) -> bool:
        kind = type(value)
        if _is_code(kind):  # by its own name alone, since releases move code around
            leaves[f"{path}:code"] = value.__name__
        elif kind not in (tuple, list, dict) and (literal := self.literal(value)) is not None:
            leaves[path] = literal
        elif (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
            leaves[path], leaves[f"{path}:dtype"] = self._tensor(value), repr(value.dtype)
        elif hasattr(kind, "__array__") or hasattr(kind, "__array_interface__"):
            if not _is_in_memory(value):
                return False
            array = np.asarray(value)
            leaves[path], leaves[f"{path}:dtype"] = self._array(array), f"numpy.{array.dtype.name}"
            if hasattr(kind, "columns"):
                leaves[f"{path}[columns]"] = self.text(list(value.columns))
        elif kind in (tuple, list) and len(value) > _MOST_ITEMS and type(value[0]) in _SCALARS:
            is_numeric = type(value[0]) in (int, float)
            leaves[path] = self._array(np.array(value, None if is_numeric else object))
        else:
            return False
        return True

    def _members(self, path: str, value: Any, leaves: Leaves) -> Iterator[tuple[str, Any]]:
        kind, leaves[path] = type(value), CONTAINER
        if issubclass(kind, Mapping):
            items = list(itertools.islice(value.items(), _MOST_ITEMS + 1))
            if len(items) > _MOST_ITEMS:  # such as a vocabulary, whose order may be random
                leaves[f"{path}:length"] = str(len(value))
            elif items:
                steps = {_step(key): item for key, item in items}
                leaves[f"{path}:keys"] = self.text(sorted(steps))
                yield from ((f"{path}[{step}]", item) for step, item in steps.items())
        elif issubclass(kind, tuple | list | collections.deque):
            leaves[f"{path}:length"] = str(len(value))
            if kind in (tuple, list) and (literal := self.literal(value)):
                leaves[f"{path}:literal"] = literal
            names = getattr(kind, "_fields", None) or range(_MOST_ITEMS)
            yield from ((f"{path}[{name}]", item) for name, item in zip(names, value, strict=False))
        elif issubclass(kind, set | frozenset):
            leaves[path] = self.text(sorted(self.literal(item) or "" for item in value))
        elif issubclass(kind, _SCALARS) or kind.__module__ in ("datetime", "decimal", "fractions"):
            leaves[path] = self.text(str(value))
        elif _is_open(kind):
            leaves[f"{path}:type"] = kind.__name__
            yield from ((f"{path}.{name}", item) for name, item in _attributes(value).items())

    def _tensor(self, tensor: Any) -> str:
        import torch

        from rfpad_torch import internals

        with internals.no_torch_function():
            is_counted = not tensor.is_inference()
            revision = is_counted and (internals.version_of(tensor), tensor.data_ptr())
            known = self._tensors.get(id(tensor))
            is_weight = revision and isinstance(tensor, torch.nn.Parameter)
            if known and known[0]() is tensor and known[1] == revision:
                return known[2]
            cells = tensor.detach().reshape(-1)
            if len(cells) > _MOST_HASHED_CELLS:
                cells = cells[torch.from_numpy(_spread(len(cells), _MOST_HASHED_CELLS >> 4))]
            is_narrow = cells.is_floating_point() and cells.element_size() < 4
            array = (cells.float() if is_narrow else cells).numpy(force=True)
            key = self._array(array, tuple(tensor.shape))
        if is_weight:  # a model is read at each call
            self._tensors[id(tensor)] = weakref.ref(tensor), revision, key
        return key

    def _array(self, array: Any, shape: tuple[int, ...] | None = None) -> str:
        shape = array.shape if shape is None else shape
        if array.size > _MOST_HASHED_CELLS:
            array = array.flat[_spread(array.size, _MOST_HASHED_CELLS >> 4)]
        cells = np.ascontiguousarray(array).reshape(-1)
        if cells.dtype.kind == "O":
            content: Any = repr([self.literal(cell) for cell in cells[:10_000]]).encode()
        else:
            content = cells.view(np.uint8)
        key = f"#{'x'.join(map(str, shape))}#{zlib.crc32(content):08x}"
        is_wanted = cells.dtype.kind in "fc" and len(self.samples) < _MOST_SAMPLES
        if is_wanted and key not in self.samples:
            sample = cells[_spread(len(cells), _SAMPLED_CELLS)]
            self.samples[key] = sample.dtype.str, base64.b64encode(sample.tobytes()).decode()
        return key


@functools.lru_cache(maxsize=256)
def _spread(size: int, count: int) -> Any:
    """Choose `count` of `size` cells: both ends, where padding shows, and some from all over."""
    if size <= count:
        return np.arange(size)
    end = count // 8
    golden = (math.sqrt(5) - 1) / 2  # a plain stride could meet the same column in every row
    inner = np.sort((np.arange(count - 2 * end) * golden % 1 * size).astype(np.int64))
    return np.concatenate([np.arange(end), inner, np.arange(size - end, size)])


def _is_code(kind: type) -> bool:
    return issubclass(kind, _CODE) or kind.__name__ in _COMPILED_FUNCTIONS


def _is_in_memory(value: Any) -> bool:
    """To read a lazy array, such as dask's or an HDF5 data set, would compute or load it."""
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return not packages & {"dask", "h5py", "zarr", "xarray", "netCDF4"}


def _is_open(kind: type) -> bool:
    """Whether an object's attributes are worth reading. Those of a logger or a file are not."""
    package = str(kind.__module__).partition(".")[0]
    is_namespace = kind.__name__ in ("SimpleNamespace", "Namespace", "partial")
    is_plumbing = package in sys.stdlib_module_names or package == "tqdm"
    is_compiled = package == "builtins" and kind.__flags__ & 1 << 9  # PyO3's default module
    return bool(is_namespace or is_compiled or not is_plumbing) and not issubclass(
        kind, types.ModuleType
    )


def _attributes(value: Any) -> dict[str, Any]:
    try:
        own = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        own = {}
    if (nn := sys.modules.get("torch.nn")) and issubclass(type(value), nn.Module):
        from rfpad_torch import internals

        readers = internals.own_parameters, internals.own_buffers, internals.own_children
        for table in (read(value) for read in readers):
            own = {name: item for name, item in own.items() if item is not table} | table
    kind: type = type(value)
    constants, fields = _class_members(kind)
    for name, field in fields.items():
        try:
            own[name] = field.__get__(value)
        except Exception:
            continue
    return own | {name: item for name, item in constants.items() if name not in own}


@functools.lru_cache(maxsize=4096)
def _class_members(kind: type) -> tuple[dict[str, Any], dict[str, Any]]:
    """A class's plain constants, and its slots and compiled fields."""
    members = {name: item for base in kind.__mro__[-2::-1] for name, item in vars(base).items()}
    members = {name: item for name, item in members.items() if not name.startswith("__")}
    descriptors = (types.MemberDescriptorType, types.GetSetDescriptorType)
    return (
        {name: item for name, item in members.items() if type(item) in (bool, int, float, str)},
        {name: item for name, item in members.items() if type(item) in descriptors},
    )


def _step(key: object) -> str:
    return re.sub(r"[\[\]]", "_", str(key)[:60]) if type(key) in _SCALARS else type(key).__name__
