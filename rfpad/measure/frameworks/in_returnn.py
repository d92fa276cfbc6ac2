"""The modules and tensors of RETURNN's frontend."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import returnn.frontend as rf
from returnn.tensor import Dim, Tensor

from rfpad.measure.frameworks.base import Array, CapturedTensor, Framework, Interceptor, Weight


class Returnn(Framework):
    has_masks = True
    packages = ("returnn",)

    def install(self, interceptor: Interceptor, undo: ExitStack) -> None:
        def on_call(original: Any, module: Any, args: Any, kwargs: Any) -> Any:
            if "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling():
                return original(*args, **kwargs)
            return interceptor.intercept(
                self, module, lambda: original(*args, **kwargs), args, kwargs
            )

        # A module's code is its own `__call__`, so each subclass is wrapped, future ones too.
        def wrap(kind: type) -> None:
            if isinstance(method := vars(kind).get("__call__"), FunctionType | _HookedMethod):
                kind.__call__ = _HookedMethod(method, on_call)  # type: ignore[method-assign]
                undo.callback(setattr, kind, "__call__", method)

        for kind in dict.fromkeys(_subclasses(rf.Module)):
            wrap(kind)
        outer = vars(rf.Module).get("__init_subclass__")  # that of an enclosing capture

        def on_subclass(kind: Any, /, **kwargs: Any) -> None:
            parent = super(rf.Module, kind).__init_subclass__
            (outer.__get__(None, kind) if outer else parent)(**kwargs)
            wrap(kind)

        rf.Module.__init_subclass__ = classmethod(on_subclass)
        if outer:
            undo.callback(setattr, rf.Module, "__init_subclass__", outer)
        else:
            undo.callback(delattr, rf.Module, "__init_subclass__")

    def is_module(self, candidate: object) -> bool:
        return issubclass(type(candidate), rf.Module)

    def named_modules(self, model: Any) -> Iterable[tuple[str, Any]]:
        return list(model.named_modules())

    def weights(self, model: Any) -> Iterator[Weight]:
        for path, parameter in model.named_parameters():
            module, _, name = path.rpartition(".")
            yield Weight(module, name, parameter)

    def read(self, candidate: Any) -> CapturedTensor | None:
        if isinstance(candidate, Dim):
            if _sizes(candidate) is not None:
                return self.read(candidate.dyn_size_ext)
            return CapturedTensor(np.array(candidate.dimension or -1), "int64")
        if not isinstance(candidate, Tensor):
            return None
        raw, dims = _as_array(candidate.raw_tensor), candidate.dims
        # The order of a tensor's axes means nothing in RETURNN, and may follow from a flag.
        order = sorted(range(len(dims)), key=lambda axis: (raw.shape[axis], str(dims[axis].name)))
        array, dims = raw.transpose(order), [dims[axis] for axis in order]
        return CapturedTensor(array, candidate.dtype, _real_cells(dims, array.shape))


class _HookedMethod:
    """It still equals the original, because RETURNN's convs search their base classes for it."""

    def __init__(self, method: Any, hook: Callable[..., Any]) -> None:
        self._method = method

        @functools.wraps(method.__get__(None, object))
        def hooked(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return hook(method.__get__(module), module, args, kwargs)

        self._hooked = hooked

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self._method == other)

    def __hash__(self) -> int:
        return hash(self._method)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)

    def __get__(self, module: Any, kind: type | None = None) -> Any:
        return (
            self._method.__get__(None, kind) if module is None else MethodType(self._hooked, module)
        )


def _subclasses(kind: Any) -> Iterator[type]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)


def _as_array(raw: Any) -> Array:
    if hasattr(raw, "detach"):
        raw = raw.detach().cpu()
        raw = raw.float() if raw.is_floating_point() and raw.element_size() < 4 else raw
    if raw is None:
        raise ValueError("the tensor has no value")
    return np.asarray(raw)


def _sizes(dim: Any) -> Array | None:
    sizes = dim.dyn_size_ext
    return None if sizes is None or sizes.raw_tensor is None else _as_array(sizes.raw_tensor)


def _real_cells(dims: list[Any], shape: tuple[int, ...]) -> Array | None:
    mask = None
    for axis, dim in enumerate(dims):
        sizes = _sizes(dim)
        if sizes is None or not sizes.ndim or not all(d in dims for d in dim.dyn_size_ext.dims):
            continue
        places = [dims.index(each) for each in dim.dyn_size_ext.dims]
        spread = [size if place in places else 1 for place, size in enumerate(shape)]
        sizes = sizes.transpose(np.argsort(places)).reshape(spread)
        is_real = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1)) < sizes
        mask = is_real if mask is None else mask & is_real
    return mask


FRAMEWORK = Returnn()
