"""Finds the model's input, and the other arguments that may hold something for each sequence."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.errors import LengthsError


class Leaf(NamedTuple):
    name: str
    value: Any


@functools.lru_cache(maxsize=256)
def _parameter_names(function: Any) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))


def by_name(forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, in the order in which they are declared."""
    function = getattr(forward, "__func__", None)  # the cache must not keep a model alive
    names = _parameter_names(function)[1:] if function else _parameter_names.__wrapped__(forward)
    named = {names[i] if i < len(names) else f"argument {i}": each for i, each in enumerate(args)}
    return named | {name: kwargs[name] for name in (*names, *kwargs) if name in kwargs}


class Arguments:
    """The arguments of one call. The first tensor that is no mask is the input.

    `source` names the argument that the lengths come from, if one does.
    """

    def __init__(
        self, forward: Callable[..., Any], args: Any, kwargs: Any, count: int, source: str
    ) -> None:
        self.args, self.kwargs, self.count, self.source = args, kwargs, count, source
        self.leaves: list[Leaf] = []
        for name, value in by_name(forward, args, kwargs).items():
            _refuse_cache(name, value)
            self._collect(name, value, ())
        tensors = [each for each in self.leaves if isinstance(each.value, Tensor)]
        if not tensors:
            raise LengthsError("the model was called with no tensor for n to belong to. Pass one.")
        inputs = [each for each in tensors if not each.name.endswith(("mask", source or "mask"))]
        self.input: Tensor = (inputs or tensors)[0].value

    def _collect(self, name: str, value: Any, parents: tuple[int, ...]) -> None:
        if isinstance(value, Tensor | np.ndarray) or self._has_item_for_each(value):
            if not any(each.value is value for each in self.leaves):
                self.leaves.append(Leaf(name, value))
        elif (parts := trees.branch(value)) is not None and id(value) not in parents:
            for key, child in zip(parts.keys, parts.children, strict=True):
                self._collect(key if isinstance(key, str) else name, child, (*parents, id(value)))

    def _has_item_for_each(self, value: Any) -> bool:
        if type(value) not in (list, tuple) or len(value) != self.count:
            return False
        tensors = trees.tensors_in(value)
        return not tensors or not all(each.shape[:1] == (self.count,) for each in tensors)

    def replaced(self, values: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        """The arguments, with these values for the leaves."""
        new = {id(leaf.value): value for leaf, value in zip(self.leaves, values, strict=True)}

        def change(value: Any) -> Any:
            return trees.map_leaves(lambda e: new.get(id(e), e), value, lambda e: id(e) in new)

        return tuple(map(change, self.args)), {k: change(each) for k, each in self.kwargs.items()}


def _refuse_cache(name: str, value: Any) -> None:
    is_cache = any(kind.__name__.endswith("Cache") for kind in type(value).__mro__)
    if value is not None and (is_cache or name in ("past_key_values", "cache_params")):
        raise LengthsError(
            f"{name} is a cache, and rfpad cannot tell which of its cells are padding. For "
            "generate, attach the encoder and not the whole model, as in "
            'rfpad.torch.attach(model.get_encoder(), "attention_mask"). A model with no '
            "encoder works with use_cache=False."
        )
