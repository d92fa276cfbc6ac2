"""Finds modules whose code asks `type(size) is int` or `type(x) is Tensor`.

No followed value can answer that truly. Such a module runs once per sequence, on plain values.
"""

import functools
import types
import weakref
from typing import Any

from torch import nn

from rfpad.torch import libraries
from rfpad.torch.ragged import bytecode

_KNOWN: weakref.WeakKeyDictionary[nn.Module, dict[str, bool]] = weakref.WeakKeyDictionary()
_OF_TORCH = {
    vars(kind)["forward"]
    for kind in vars(nn).values()
    if "forward" in getattr(kind, "__dict__", ())
}
_METHODS = (types.MethodType, staticmethod, classmethod)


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
        pending += bytecode.closed_over(function)
        is_einops = libraries.package_of(function) == "einops"  # It works with either answer.
        if is_einops or libraries.is_foundation(function.__module__):
            continue
        names = bytecode.names_in(function.__code__)
        if "type" in names and bytecode.read(function.__code__).tests_exact_types:
            return True
        pending += _named(names, function, module)
    return False


def _named(names: frozenset[str], function: types.FunctionType, module: nn.Module) -> list[Any]:
    """What these names mean among the function's globals, in the module, and in Python modules."""
    spaces = [function.__globals__, vars(module), *map(vars, type(module).__mro__)]
    found = [space[name] for space in spaces for name in names if name in space]
    inner = [vars(value) for value in found if isinstance(value, types.ModuleType | type)]
    return found + [space[name] for space in inner for name in names if name in space]
