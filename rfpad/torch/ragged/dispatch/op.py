"""One call of a torch function, as a rule sees it."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import strategy
from rfpad.torch.ragged.errors import NoBatchedFormError
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.padding import lift
from rfpad.torch.ragged.values.shapes import BatchAxis, Shape, padded_sizes, shape_alone
from rfpad.torch.ragged.values.sizes import SIZE_TYPES, Size
from rfpad.torch.ragged.values.storage import Apart, Packed, Padded, Storage
from rfpad.torch.ragged.values.tensor import Sequences

REQUIRED: Any = object()
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def decline() -> NoReturn:
    """Leave the op to the loop over sequences."""
    raise NoBatchedFormError


class Op:
    """A function and its arguments."""

    name = ""
    """The function's name in the rule that covers it."""
    is_view = True
    """A rule for a function that may return a view sets this to `False` where it never does."""
    mixes_rows = False
    """Whether, on the whole batch, the op would carry values from one sequence to another."""
    is_arithmetic = False
    """Whether a size among its arguments is a number to compute with, and not a shape."""
    keeps_scale = False
    """Whether it only sums or averages cells, on the way to a loss."""
    draws_once = False
    """Whether it draws random numbers that all sequences share."""
    combine: Callable[[], Any] | None = None
    """Computes the result over the real cells of the whole batch, if the rule knows how."""

    def __init__(
        self,
        batch: SequenceBatch,
        func: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        sizes: list[Size],
    ) -> None:
        self.batch, self.count, self.func = batch, batch.count, func
        self.args, self.kwargs, self.tensors, self.sizes = args, kwargs, tensors, sizes
        self.followed: list[Sequences] = [each for each in tensors if type(each) is Sequences]

    @property
    def x(self) -> Sequences:
        """The tensor that the function works on."""
        x = self.args[0] if self.args else self.kwargs.get("input")
        if type(x) is Sequences:
            return x
        return lift(self.batch, x) if isinstance(x, Tensor) else decline()

    def lift(self, tensor: Any) -> Sequences:
        return lift(self.batch, tensor) if isinstance(tensor, Tensor) else decline()

    def parse(self, **defaults: Any) -> list[Any]:
        """The arguments after the first, in this order. The rule declines any other argument."""
        if len(self.args) - 1 > len(defaults):
            decline()
        defaults.update(zip(defaults, self.args[1:], strict=False))
        for name, value in self.kwargs.items():
            if name in defaults or (name := _NUMPY_NAMES.get(name, name)) in defaults:
                defaults[name] = value
            elif (name != "input" or self.args) and value is not None:
                decline()
        values = [*defaults.values()]
        return decline() if id(REQUIRED) in map(id, values) else values

    def numbers(self, name: str, start: int = 1) -> list[Any]:
        """An argument that is one sequence, or is spread over the last positions."""
        given = self.args[start:] or [self.kwargs.get(name, ())]
        items = given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given
        return [number(each) for each in items]

    def require_constant(self, *arguments: Any) -> None:
        """Decline unless these arguments are the same for all sequences."""
        followed = self.followed
        if not self.sizes and len(followed) == 1 and self.args and self.args[0] is followed[0]:
            return  # only the first argument differs between them
        tensors: list[Any] = []
        sizes: list[Any] = []
        trees.collect_arguments(arguments, tensors, sizes)
        if any(type(each) is Sequences for each in tensors) or not all(s.is_uniform for s in sizes):
            decline()

    def replace(self, old: Tensor, new: Sequences) -> None:
        self.args, self.kwargs = self.mapped(lambda each: new if each is old else each)
        self.tensors = [new if each is old else each for each in self.tensors]
        self.followed = [each for each in self.tensors if type(each) is Sequences]

    def mapped(self, change: Callable[[Any], Any]) -> tuple[Any, dict[str, Any]]:
        kwargs = trees.map_arguments(change, self.kwargs) if self.kwargs else {}
        return trees.map_arguments(change, self.args), kwargs

    def run_on(self, x: Tensor) -> Any:
        """Call the function on another first argument. The others must be constant."""
        if len(self.followed) > 1 or (self.followed and self.followed[0] is not self.x):
            decline()
        args, kwargs = self.mapped(constant) if self.sizes else (self.args, self.kwargs)
        if args:
            return self.func(x, *args[1:], **kwargs)
        return self.func(**{**kwargs, "input": x})

    def contiguous_rows(self) -> dict[int, Sequence[Tensor]]:
        """Each followed operand's tensors, by its id. They may be copies."""
        return {
            id(x): x.rows() if type(x.held) is Apart else [row.contiguous() for row in x.rows()]
            for x in self.followed
        }

    def row_runner(self, given: dict[int, Sequence[Tensor]] | None = None) -> Callable[[int], Any]:
        """A function that calls the op on one sequence."""
        rows = given or {id(each): each.rows() for each in self.followed}
        places = [place for place, arg in enumerate(self.args) if type(arg) is Sequences]
        is_flat = not self.sizes and len(places) == len(self.followed)

        def run(row: int) -> Any:
            if is_flat:  # as most calls are, so no containers need searching
                args = list(self.args)
                for place in places:
                    args[place] = rows[id(args[place])][row]
                return self.func(*args, **self.kwargs)

            def own(value: Any) -> Any:
                if type(value) is Sequences:
                    return rows[id(value)][row]
                return value.values[row] if type(value) in SIZE_TYPES else value

            args, kwargs = self.mapped(own)
            return self.func(*args, **kwargs)

        return run

    def give(
        self,
        shape: Shape,
        batch_axis: BatchAxis | None,
        compute: Callable[[], Any],
        *,
        work: float = 0,
        alone: Callable[[int], Any] | None = None,
    ) -> Any:
        """The op's result, by `compute` on the padded batch or by a loop where that is faster.

        `work` is the number of multiplications for the padded batch. It is infinite
        where the batched form is only worth it on an accelerator. `alone` computes one
        sequence's result in place of the function itself. A tuple of results shares one shape.
        """
        if strategy.loop_is_faster(self.batch, self.followed, shape, work):
            results = list(map(alone or self.row_runner(), range(self.count)))
            if isinstance(results[0], Tensor):
                return self.wrap(Apart(results), shape, batch_axis)
            columns = zip(*results, strict=True)
            return type(results[0])([self.wrap(Apart(each), shape, batch_axis) for each in columns])
        result = compute()
        if isinstance(result, (Tensor, Padded, Packed)):
            return self.wrap(result, shape, batch_axis)
        return type(result)([self.wrap(each, shape, batch_axis) for each in result])

    def wrap(self, held: Tensor | Storage, shape: Shape, batch_axis: BatchAxis | None) -> Sequences:
        """A result, after a check that it has the shape that the rule expects."""
        held = Padded(held) if isinstance(held, Tensor) else held
        if type(held) is Padded:
            found = held.tensor.shape
            if found[1:] != padded_sizes(shape) or found[0] not in (1, self.count):
                decline()
        elif type(held) is Apart and any(
            list(each.shape) != shape_alone(shape, row) for row, each in enumerate(held.tensors)
        ):
            decline()
        return Sequences.make(self.batch, held, shape, batch_axis)


def follow(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a torch function as the model would. Rules use it to build on each other."""
    return Sequences.dispatch(func, args, kwargs)


def number(value: Any) -> Any:
    """An argument that stands for a number, as a Python number or a `Size`."""
    if type(value) in (int, *SIZE_TYPES) or value is None:
        return value
    if isinstance(value, Tensor):
        return follow(Tensor.item, value) if value.numel() == 1 else decline()
    return value.item() if hasattr(value, "item") else value


def constant(value: Any) -> Any:
    """A `Size` as the number that all sequences share. Anything else is returned as it is."""
    if type(value) not in SIZE_TYPES:
        return value
    if not value.is_uniform:
        decline()
    value.batch.has_answered_unpadded |= value.padded not in (None, value.values[0])
    return value.values[0]


def axis_in(x: Sequences, axis: Any, extra: int = 0) -> int:
    """An axis, counted from the front."""
    rank, axis = len(x.extents) + extra, constant(axis)
    return axis % rank if type(axis) is int and -rank <= axis < rank else decline()


def axes_in(x: Sequences, axes: Any) -> list[int]:
    found = [axis_in(x, each) for each in (axes if isinstance(axes, Sequence) else [axes])]
    return found if len(set(found)) == len(found) else decline()


def needs_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(
        each.needs_gradient if type(each) is Sequences else each.requires_grad for each in tensors
    )
