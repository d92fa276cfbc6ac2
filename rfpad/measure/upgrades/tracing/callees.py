"""What the tracer notes of something that is called: its name, its package and its defaults."""

import contextlib
import functools
import inspect
import sys
import types
from typing import Any

_CLOSURE_DEPTH = 6


def owner_of(callee: Any) -> Any:
    """The object whose state a call can use and change, or None for a plain function or class."""
    if isinstance(callee, type | types.FunctionType):
        return None
    owner = callee.__self__ if inspect.isroutine(callee) and hasattr(callee, "__self__") else callee
    return None if isinstance(owner, type | types.ModuleType) or inspect.isroutine(owner) else owner


def function_of(callee: Any) -> Any:
    """The function that a call leads to, without its decorators."""
    while isinstance(callee, functools.partial):
        callee = callee.func
    if isinstance(callee, type):
        callee = callee.__init__  # type: ignore[misc]
    elif not inspect.isroutine(callee) and not has_own_name(callee):
        callee = type(callee).__call__
    with contextlib.suppress(Exception):
        callee = inspect.unwrap(callee)
    return getattr(callee, "__func__", callee)


def has_own_name(callee: Any) -> bool:
    """A ufunc has a name, although it is an object. A model has only its class's."""
    return inspect.getattr_static(callee, "__name__", None) is not None


def name_of(callee: Any) -> str:
    """The name by which a user knows it, such as `librosa.resample` or `sklearn.svm.SVC.fit`."""
    if isinstance(callee, functools.partial):
        return name_of(callee.func)
    owner = getattr(callee, "__self__", None) if inspect.isroutine(callee) else None
    if owner is not None and not isinstance(owner, types.ModuleType):
        return f"{name_of(owner if isinstance(owner, type) else type(owner))}.{callee.__name__}"
    if not has_own_name(callee):
        return f"{name_of(type(callee))}.__call__"
    module = getattr(callee, "__module__", None) or type(callee).__module__
    name = getattr(callee, "__qualname__", callee.__name__)
    parts = str(module).split(".")
    for count in range(1, len(parts)):
        parent = sys.modules.get(".".join(parts[:count]))
        if parent is not None and vars(parent).get(name) is callee:
            return ".".join([*parts[:count], name])
    return f"{module}.{name}"


def signature_of(callee: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(callee)
    except Exception:  # as for many compiled functions
        return None


def defaults_of(frame: types.FrameType) -> dict[str, Any]:
    """The default values of the function that a frame runs, if it can be found by its name."""
    first, *rest = frame.f_code.co_qualname.split(".")
    found = frame.f_globals.get(first)
    for name in rest:
        found = vars(found).get(name) if isinstance(found, type) else None
    function = _holding(found, frame.f_code, _CLOSURE_DEPTH)
    if function is None:
        return {}
    names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
    positional = zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False)
    return dict(positional) | (function.__kwdefaults__ or {})


def _holding(wrapper: Any, code: types.CodeType, depth: int) -> types.FunctionType | None:
    """Find the function with this code inside decorators."""
    if isinstance(wrapper, types.FunctionType) and wrapper.__code__ is code:
        return wrapper
    inner = []
    if depth and (callable(wrapper) or isinstance(wrapper, classmethod | property)):
        with contextlib.suppress(Exception):
            inner += [getattr(wrapper, name, None) for name in ("__wrapped__", "fget")]
            inner += [cell.cell_contents for cell in getattr(wrapper, "__closure__", None) or ()]
    return next(filter(None, (_holding(item, code, depth - 1) for item in inner)), None)
