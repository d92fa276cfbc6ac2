"""Wraps the methods and properties of a class, so that each runs under its module's behavior."""

import functools
import inspect
import types
from collections.abc import Callable, Generator
from typing import Any

import torch

from rfpad.torch.binding.kept import run_under

_LEFT_ALONE = frozenset(
    f"__{name}__"
    for name in """
        new init init_subclass class_getitem subclasshook torch_function
        del getattr getattribute setattr delattr dir eq hash repr
        getstate setstate reduce reduce_ex copy deepcopy
    """.split()  # noqa: SIM905
)
"""These run while a module is incomplete, for every attribute, or for the class alone."""
_METHOD_LIKE = (functools.partialmethod, functools.singledispatchmethod, type(functools.cache(id)))


def scoped_members(kind: type, names: set[str]) -> dict[str, Any]:
    """Wrap those of a class's named members that run code for an instance."""
    members: dict[str, Any] = {}
    for name in names - _LEFT_ALONE:
        member = inspect.getattr_static(kind, name)
        if isinstance(member, property) and member.fget is not None:
            members[name] = member.getter(_scoped(member.fget))
            if member.fset is not None:
                members[name] = members[name].setter(_scoped(member.fset))
        elif isinstance(member, functools.cached_property):
            members[name] = functools.cached_property(_scoped(member.func))
        elif isinstance(member, (staticmethod, classmethod)):
            if isinstance(member.__func__, types.FunctionType):
                members[name] = _ScopedOnInstance(kind, name, member)
        elif isinstance(member, (types.FunctionType, *_METHOD_LIKE)):
            members[name] = _scoped(member, _looked_up(kind, name, member))
    return members


class _ScopedOnInstance:
    """A static or class method. It runs under a module's behavior if it is called on one."""

    def __init__(self, kind: type, name: str, member: Any) -> None:
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(kind, name)(*args, **kwargs)

        self._member = member
        self._scoped = _scoped(member.__func__, call)
        self._scoped.__name__ = name  # a method is pickled by its name
        signature = inspect.signature(getattr(kind, name))
        first = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [first, *signature.parameters.values()]
        vars(self._scoped)["__signature__"] = signature.replace(parameters=parameters)

    def __get__(self, module: Any, kind: Any = None) -> Any:
        if module is None:
            return self._member.__get__(None, kind)
        if torch.compiler.is_dynamo_compiling():  # it cannot make a method
            return functools.partial(self._scoped, module)
        return types.MethodType(self._scoped, module)


def _looked_up(kind: type, name: str, member: Any) -> Callable[..., Any]:
    def call_function(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(kind, name)(self, *args, **kwargs)  # it may be patched later

    def call_descriptor(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return member.__get__(self, kind)(*args, **kwargs)

    return call_function if isinstance(member, types.FunctionType) else call_descriptor


def _scoped(declared: Any, call: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Wrap a function as it is declared in its class. `call` runs in its place."""
    function = call or declared

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return run_under(self._kept_behaviors(), lambda: function(self, *args, **kwargs))

    def generator(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (yield from _steps(self, method(self, *args, **kwargs)))

    async def coroutine(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await _steps(self, method(self, *args, **kwargs).__await__())

    async def async_generator(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        items, sent = method(self, *args, **kwargs), None
        try:
            while True:
                sent = yield await _steps(self, items.asend(sent))
        except StopAsyncIteration:
            return
        finally:
            await _steps(self, items.aclose())

    wrapper: Any = method
    if inspect.isgeneratorfunction(declared):
        wrapper = generator
    elif inspect.iscoroutinefunction(declared):
        wrapper = coroutine
    elif inspect.isasyncgenfunction(declared):
        wrapper = async_generator
    # torch.compile keeps few graphs for each code object, so no two methods may share one.
    wrapper.__code__ = wrapper.__code__.replace(co_name=getattr(declared, "__name__", "method"))
    return functools.update_wrapper(wrapper, declared)


@types.coroutine
def _steps(module: Any, inner: Any) -> Generator[Any, Any, Any]:
    """Run a generator under the module's behaviors, and its caller's code between steps outside."""
    resume, value = inner.send, None
    while True:
        try:
            item = run_under(module._kept_behaviors(), functools.partial(resume, value))
        except StopIteration as end:
            return end.value
        try:
            resume, value = inner.send, (yield item)
        except BaseException as error:
            resume, value = inner.throw, error
