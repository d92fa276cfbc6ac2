"""Finds out whether an argument's values can reach a model's result."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import writes
from rfpad.torch.ragged.dispatch.loop import memory_of
from rfpad.torch.ragged.dispatch.registry import name_of
from rfpad.torch.ragged.modes import OwnMode

_INTO_PYTHON = {"item", "tolist", "numpy", "array", "bool", "int", "float", "index", "contains"}
_READ_FIRST_ONLY = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


class _Flow(OwnMode):
    def __init__(self, source: Tensor) -> None:
        super().__init__()
        self.reached = {memory_of(source): source}
        """By their memory, the tensors that were computed from the source."""
        self.is_in_python = False

    def has_reached(self, value: Any) -> bool:
        return any(memory_of(tensor) in self.reached for tensor in trees.tensors_in(value))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        result = func(*args, **kwargs)
        is_factory = name.startswith("new_") or name.endswith("_like")
        read = args[:1] if name in _READ_FIRST_ONLY else (args, kwargs)
        if not is_factory and self.has_reached(read):
            made = trees.tensors_in(result) + writes.targets_of(func, args, kwargs)
            self.reached.update((memory_of(tensor), tensor) for tensor in made)
            self.is_in_python |= not made and name.strip("_") in _INTO_PYTHON
        return result


def reaches_result(source: Tensor, call: Callable[[], Any]) -> bool:
    """Whether the call computes a result from this tensor, or takes its values into Python."""
    flow = _Flow(source)
    with flow:
        result = call()
    return flow.is_in_python or flow.has_reached(result)
