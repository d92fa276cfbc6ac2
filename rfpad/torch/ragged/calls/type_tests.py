"""Finds modules whose code asks `type(size) is int` or `type(x) is Tensor`.

No followed value can answer that truly. Such a module runs once per sequence, on plain values.
"""

import dis
import functools
import itertools
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

_KNOWN: weakref.WeakKeyDictionary[nn.Module, dict[str, bool]] = weakref.WeakKeyDictionary()
_TRUSTED = {"torch", "numpy", "rfpad", "einops", *sys.stdlib_module_names}
_OF_TORCH = {
    vars(kind)["forward"]
    for kind in vars(nn).values()
    if "forward" in getattr(kind, "__dict__", ())
}
_REACH = 12
"""How many instructions may lie between the name `type` and the type that it is compared with."""


def tests_exact_types(module: nn.Module, forward: Any) -> bool:
    """Whether `forward` does, or any function that it names."""
    while isinstance(forward, functools.partial) and forward.args:  # rfpad's own wrappers
        forward = forward.args[0] if callable(forward.args[0]) else forward.func
    if getattr(forward, "__func__", None) in _OF_TORCH:
        return False
    known, name = _KNOWN.setdefault(module, {}), getattr(forward, "__name__", "forward")
    if name not in known:
        known[name] = _search(module, [getattr(type(module), name, None), forward])
    return known[name]


def is_in(code: types.CodeType) -> bool:
    """Whether this very code does."""
    return _read(code)[0]


def _search(module: nn.Module, pending: list[Any]) -> bool:
    seen: set[types.FunctionType] = set()
    while pending:
        function = pending.pop()
        if isinstance(function, functools.partial):
            pending += function.func, *function.args
        function = function.__func__ if isinstance(function, _METHODS) else function
        if not isinstance(function, types.FunctionType) or function in seen:
            continue
        seen.add(function)
        pending += closed_over(function)
        if str(function.__module__).partition(".")[0] not in _TRUSTED:
            is_testing, names = _read(function.__code__)
            if is_testing:
                return True
            pending += _named(names, function, module)
    return False


_METHODS = (types.MethodType, staticmethod, classmethod)


def closed_over(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue


def _named(names: frozenset[str], function: types.FunctionType, module: nn.Module) -> list[Any]:
    """What these names mean among the function's globals, in the module, and in Python modules."""
    spaces = [function.__globals__, vars(module), *map(vars, type(module).__mro__)]
    found = [space[name] for space in spaces for name in names if name in space]
    inner = [vars(value) for value in found if isinstance(value, types.ModuleType | type)]
    return found + [space[name] for space in inner for name in names if name in space]


@functools.lru_cache(maxsize=4096)
def _read(code: types.CodeType) -> tuple[bool, frozenset[str]]:
    """Whether the code compares a type with `int`, `float` or `Tensor`, and its names."""
    inner = [_read(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    names = frozenset(code.co_names).union(*(names for _, names in inner))
    is_testing = any(found for found, _ in inner)
    if "type" in code.co_names and {"int", "float", "Tensor"} & names:
        steps = list(enumerate(dis.get_instructions(code)))
        loads = [(place, step.argval) for place, step in steps if step.opname == "LOAD_GLOBAL"]
        calls = [place for place, name in loads if name == "type"]
        kinds = [place for place, name in loads if name in ("int", "float")]
        kinds += [
            place
            for (place, step), (_, after) in itertools.pairwise(steps)
            if step.argval == "Tensor" and after.opname in ("IS_OP", "COMPARE_OP")
        ]
        is_testing |= any(0 < kind - call <= _REACH for call in calls for kind in kinds)
    return is_testing, names
