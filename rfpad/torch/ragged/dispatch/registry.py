"""The table of rules. A rule computes a torch function for all sequences at once.

A rule gets the `Op`, and then the function's own arguments. If the first of those is annotated as
`Sequences`, a plain tensor in its place is lifted. A call that does not fit the rule's signature is
left to the loop.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypedDict, TypeVar, Unpack

import torch
from torch import Tensor

from rfpad.torch.ragged.dispatch.op import Op, decline
from rfpad.torch.ragged.values.tensor import Sequences

_Compute = TypeVar("_Compute", bound=Callable[..., object])
_NO_MEMBER = object()


class Traits(TypedDict, total=False):
    """What holds for every call of a rule."""

    aliasing: Literal["maybe", "always"]
    """The result shares the first argument's memory."""
    cellwise: bool
    """Each cell of the result comes from one place of each operand."""
    composite: bool
    """The rule is written with other followed ops, which have already recorded what they found."""
    fresh: bool
    """The result has storage of its own, so a residual may be added to it in place."""


class Rule:
    def __init__(self, compute: Callable[..., Any], member: object, traits: Traits) -> None:
        self.compute, self.aliasing = compute, traits.get("aliasing")
        self.is_cellwise, self.is_fresh = traits.get("cellwise", False), traits.get("fresh", False)
        self.is_composite = traits.get("composite")
        self._member = () if member is _NO_MEMBER else (member,)
        self._signature = inspect.signature(compute)
        own = [*self._signature.parameters.values()][1 + len(self._member) :]
        self._first, self._lifts = own[0].name, own[0].annotation is Sequences
        self._takes_any_name = own[-1].kind is inspect.Parameter.VAR_KEYWORD
        synonyms = {"axis": "dim", "keepdims": "keepdim", "input": self._first}
        self._names = synonyms | {parameter.name: parameter.name for parameter in own}

    def apply(self, op: Op) -> Any:
        args, kwargs = op.args, op.kwargs
        if kwargs:
            kwargs = {
                self._names.get(name, name): value
                for name, value in kwargs.items()
                if name in self._names or value is not None or self._takes_any_name
            }
            if not args and self._first in kwargs:
                args = (kwargs.pop(self._first),)
        if self._lifts and args and type(args[0]) is not Sequences:
            args = (op.lift(args[0]), *args[1:])
        try:
            return self.compute(op, *self._member, *args, **kwargs)
        except TypeError:
            try:
                self._signature.bind(op, *self._member, *args, **kwargs)
            except TypeError:
                decline()
            raise


RULES: dict[Any, Rule] = {}


def spellings(*functions: Any) -> Iterator[Any]:
    """The keys under which calls arrive. `torch.sum` also stands for the method `Tensor.sum`."""
    for function in functions:
        name = function.__name__
        has_method = getattr(torch, name, None) is function and hasattr(Tensor, name)
        for spelling in (function, getattr(Tensor, name)) if has_method else (function,):
            yield spelling if callable(spelling) else spelling.__get__  # a property


def rule(*functions: Any, **traits: Unpack[Traits]) -> Callable[[_Compute], _Compute]:
    """Declare the rule of these functions, which all take the same arguments."""
    return family(dict.fromkeys(functions, _NO_MEMBER), **traits)


def family(
    members: Mapping[Any, object], **traits: Unpack[Traits]
) -> Callable[[_Compute], _Compute]:
    """Declare one rule for functions that differ in a detail, which it gets after the `Op`.

    For example, `@family({F.conv1d: 1, F.conv2d: 2})` suits `def conv(op, rank, x, weight)`.
    """

    def register(compute: _Compute) -> _Compute:
        for function, member in members.items():
            RULES.update(dict.fromkeys(spellings(function), Rule(compute, member, traits)))
        return compute

    return register


def name_of(func: Any) -> str:
    """A function's name, for messages."""
    name = getattr(func, "__name__", type(func).__name__)
    return str(func.__self__.__name__ if name == "__get__" else name)
