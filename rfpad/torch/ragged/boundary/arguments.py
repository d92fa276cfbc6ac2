"""Finds the model's input, and the other arguments that may hold something for each sequence."""

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.boundary.options import Options
from rfpad.torch.ragged.errors import LengthsError


class Leaf(NamedTuple):
    """A tensor, an array or a list with an item per sequence, somewhere in the arguments."""

    name: str
    value: Any
    argument: str = ""
    """The argument that holds it. `name` is its key if that is a dict."""


@functools.lru_cache(maxsize=256)
def parameter_names(function: Any) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ()
    starred = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return tuple(parameter.name for parameter in parameters if parameter.kind not in starred)


def by_name(forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, in the order in which they are declared."""
    function = getattr(forward, "__func__", None)  # the cache must not keep a model alive
    names = parameter_names(function)[1:] if function else parameter_names.__wrapped__(forward)
    named = {names[i] if i < len(names) else f"argument {i}": arg for i, arg in enumerate(args)}
    return named | {name: kwargs[name] for name in (*names, *kwargs) if name in kwargs}


class Arguments:
    """The arguments of one call. The first tensor that is no mask is the input.

    `source` names the argument that the lengths come from, if one does.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
        count: int,
        source: str = "",
        options: Options = Options(),  # noqa: B008 (it is a tuple)
    ) -> None:
        self.args, self.kwargs, self.count, self.source = args, kwargs, count, source
        self._options, self.method = options, getattr(forward, "__name__", "forward")
        self.leaves: list[Leaf] = []
        self.named = by_name(forward, args, kwargs)
        for name, value in self.named.items():
            _refuse_cache(name, value)
            self._collect(name, name, value, ())
        tensors = [leaf for leaf in self.leaves if isinstance(leaf.value, Tensor)]
        if not tensors:
            raise LengthsError("the model was called with no tensor for n to belong to. Pass one.")
        inputs = [leaf for leaf in tensors if not leaf.name.endswith(("mask", source or "mask"))]
        inputs = [leaf for leaf in inputs if not self.is_shared(leaf)]
        self.input: Tensor = (inputs or tensors)[0].value

    def is_shared(self, leaf: Leaf) -> bool:
        """Whether the user has said so. A key in a dict wins over the dict's own name."""
        shared, per_row = self._options.shared, self._options.per_row
        return leaf.name in shared or (leaf.argument in shared and leaf.name not in per_row)

    def is_per_row(self, leaf: Leaf) -> bool:
        return not self.is_shared(leaf) and bool(
            {leaf.name, leaf.argument} & {*self._options.per_row}
        )

    def check_names(self, model: nn.Module) -> None:
        """A name in `shared` or `per_row` may be absent from this call, but not from the model."""
        known = {*self.named, *(leaf.name for leaf in self.leaves)}
        for name in {*self._options.shared, *self._options.per_row} - known:
            members = (member for kind in type(model).__mro__ for member in vars(kind).values())
            if any(name in parameter_names(method) for method in filter(callable, members)):
                continue
            is_open = any(isinstance(value, Mapping) for value in self.named.values())
            is_open |= inspect.getfullargspec(type(model).forward).varkw is not None
            if not is_open or difflib.get_close_matches(name, known, cutoff=0.85):
                raise LengthsError(
                    f"{type(model).__name__} has no argument {name!r}. In shared and per_row, "
                    f"name some of these: {', '.join(self.named)}."
                )

    def _collect(self, argument: str, name: str, value: Any, parents: tuple[int, ...]) -> None:
        if isinstance(value, Tensor | np.ndarray) or self._has_item_per_sequence(value):
            if not any(leaf.value is value for leaf in self.leaves):
                self.leaves.append(Leaf(name, value, argument))
        elif (parts := trees.branch(value)) is not None and id(value) not in parents:
            for key, child in zip(parts.keys, parts.children, strict=True):
                own = key if isinstance(key, str) else name
                self._collect(argument, own, child, (*parents, id(value)))

    def _has_item_per_sequence(self, value: Any) -> bool:
        if type(value) not in (list, tuple) or len(value) != self.count:
            return False
        tensors = trees.tensors_in(value)
        return not tensors or not all(tensor.shape[:1] == (self.count,) for tensor in tensors)

    def replaced(self, values: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        """The arguments, with these values for the leaves."""
        new = {id(leaf.value): value for leaf, value in zip(self.leaves, values, strict=True)}
        args = tuple(trees.replace_parts(arg, new) for arg in self.args)
        return args, {name: trees.replace_parts(arg, new) for name, arg in self.kwargs.items()}


def _refuse_cache(name: str, value: Any) -> None:
    is_cache = any(kind.__name__.endswith("Cache") for kind in type(value).__mro__)
    if value is not None and (is_cache or name in ("past_key_values", "cache_params")):
        raise LengthsError(
            f"{name} is a cache, and rfpad cannot tell which of its cells are padding. Call "
            "the model with use_cache=False and no cache."
        )
