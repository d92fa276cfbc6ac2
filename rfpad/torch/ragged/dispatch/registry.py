"""The table of rules. Its keys are the functions themselves, never their names."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch.ragged.dispatch.op import Op

Compute = Callable[[Op], Any]

_NAMESPACES: dict[str, Any] = {
    "T": Tensor,
    "F": functional,
    "torch": torch,
    "linalg": torch.linalg,
    "special": torch.special,
    "fft": torch.fft,
}


class Rule(NamedTuple):
    compute: Compute
    name: str
    aliasing: str
    """Whether the result shares the first argument's memory: "never", "maybe" or "always"."""
    is_cellwise: bool
    """Whether each cell of the result comes from one place of each operand."""
    is_composite: bool
    """Whether it is written with other followed ops, which have already recorded all that."""


RULES: dict[Any, Rule] = {}
UNKNOWN_NAMES: list[str] = []
"""The names that this release of torch lacks. A test finds typos by them."""


def functions(names: str) -> Iterator[tuple[str, Any]]:
    """`"relu"` names the method and both functions, `"F.relu"` one. `#` stands for 1, 2 and 3."""
    for pattern in names.split():
        for spelt in dict.fromkeys(pattern.replace("#", rank) for rank in "123"):
            prefix, _, name = spelt.rpartition(".")
            spaces = [prefix] if prefix else ["T", "torch", "F"]
            found = [func for space in spaces if (func := _function(space, name)) is not None]
            if not found:
                UNKNOWN_NAMES.append(spelt)
            yield from ((name, func) for func in found)


def _function(space: str, name: str) -> Any:
    found: Any = getattr(_NAMESPACES[space], name, None)
    if callable(found):
        return found
    return getattr(found, "__get__", None) if space == "T" else None  # a property


def rule(
    names: str, *, aliasing: str = "never", cellwise: bool = False, composite: bool = False
) -> Callable[[Compute], Compute]:
    def register(compute: Compute) -> Compute:
        for name, func in functions(names):
            RULES[func] = Rule(compute, name, aliasing, cellwise, composite)
        return compute

    return register


def name_of(func: Any) -> str:
    """A function's name, for messages."""
    name = getattr(func, "__name__", type(func).__name__)
    return str(func.__self__.__name__ if name == "__get__" else name)
