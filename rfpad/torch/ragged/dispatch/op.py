"""One call of a torch function, as a rule sees it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import strategy
from rfpad.torch.ragged.errors import NoBatchedFormError
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.padding import lift
from rfpad.torch.ragged.values.shapes import BatchAxis, Shape, padded_sizes, shape_alone
from rfpad.torch.ragged.values.sizes import SIZE_TYPES, Size
from rfpad.torch.ragged.values.storage import Apart, Padded, Storage
from rfpad.torch.ragged.values.tensor import Sequences

Count = int | Size
"""A number of cells, which may differ between the sequences."""
Result = Tensor | tuple[Tensor, ...]
Step = Callable[..., Tensor | None]
"""Gets an op's arguments with `padded(may_share=True)` for each followed tensor, and returns the
padded result. `None` stands for the first argument itself."""


def decline() -> NoReturn:
    """Leave the op to the loop over sequences."""
    raise NoBatchedFormError


class Found(NamedTuple):
    """A result, and what its rule has found out. A rule with nothing to add returns the result."""

    result: Result
    mixes_rows: bool = False
    """Whether, on the whole batch, the op would carry values from one sequence to another."""
    combine: Callable[[], Any] | None = None
    """Computes the result over the real cells of the whole batch, if the rule knows how."""
    keeps_scale: bool = False
    """Whether the op only sums or averages cells, on the way to a loss."""
    scales_by_batch: bool = False
    """Whether the op computes with the batch size as a number, as in `x / len(x)`."""
    is_copy: bool = False
    """Whether the result has its own memory, although the function can return a view."""
    step: Step | None = None
    """What gives the result for any arguments of the same kinds. See `steps.py`."""


class Op:
    """A function and its arguments."""

    draws_once = False
    """Whether it draws random numbers that all sequences share."""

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
        self.followed: list[Sequences] = [x for x in tensors if type(x) is Sequences]

    @property
    def x(self) -> Sequences:
        """The tensor that the function works on."""
        x = self.args[0] if self.args else self.kwargs.get("input")
        if type(x) is Sequences:
            return x
        return lift(self.batch, x) if isinstance(x, Tensor) else decline()

    @property
    def uses_batch_size(self) -> bool:
        """Whether a size among the arguments is another number for the whole batch."""
        return any(size.together is not None for size in self.sizes)

    def lift(self, tensor: Any) -> Sequences:
        return lift(self.batch, tensor) if isinstance(tensor, Tensor) else decline()

    def require_constant(self, *arguments: Any) -> None:
        """Decline unless these arguments are the same for all sequences."""
        followed = self.followed
        if not self.sizes and len(followed) == 1 and self.args and self.args[0] is followed[0]:
            return  # only the first argument differs between them
        tensors: list[Any] = []
        sizes: list[Any] = []
        trees.collect_arguments(arguments, tensors, sizes)
        if Sequences in map(type, tensors) or not all(size.is_uniform for size in sizes):
            decline()

    def replace(self, old: Tensor, new: Sequences) -> None:
        self.args, self.kwargs = self.mapped(lambda value: new if value is old else value)
        self.tensors = [new if tensor is old else tensor for tensor in self.tensors]
        self.followed = [x for x in self.tensors if type(x) is Sequences]

    def mapped(self, change: Callable[[Any], Any]) -> tuple[Any, dict[str, Any]]:
        kwargs = trees.map_arguments(change, self.kwargs) if self.kwargs else {}
        return trees.map_arguments(change, self.args), kwargs

    def call(self, *args: Any, **kwargs: Any) -> Tensor:
        """Call a function that returns a tensor on other arguments."""
        return self.func(*args, **kwargs)  # type: ignore[no-any-return]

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
        return {id(x): [row.contiguous() for row in x.rows()] for x in self.followed}

    def row_runner(self, given: dict[int, Sequence[Tensor]] | None = None) -> Callable[[int], Any]:
        """A function that calls the op on one sequence."""
        rows = given or {id(x): x.rows() for x in self.followed}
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
        compute: Callable[[], Tensor | Storage],
        *,
        work: float = 0,
        alone: Callable[[int], Tensor] | None = None,
    ) -> Sequences:
        """The op's result, by `compute` on the padded batch or by a loop where that is faster.

        `work` is the number of multiplications for the padded batch. It is infinite
        where the batched form is only worth it on an accelerator. `alone` computes one
        sequence's result in place of the function itself.
        """
        if strategy.loop_is_faster(self.batch, self.followed, shape, work):
            rows = map(alone or self.row_runner(), range(self.count))
            return self.wrap(Apart(list(rows)), shape, batch_axis)
        return self.wrap(compute(), shape, batch_axis)

    def by_step(
        self,
        shape: Shape,
        batch_axis: BatchAxis | None,
        step: Callable[..., Tensor],
        *,
        work: float = 0,
        alone: Callable[[int], Tensor] | None = None,
    ) -> Found:
        """The same as `give`, by a `Step` that later ops repeat without their rule.

        The step may rely on shapes, types and constants. It must not refer to the `Op` or to a
        tensor among the arguments, because it is kept.
        """

        def compute() -> Tensor:
            args = [self.x, *self.args[1:]]
            padded = [x.padded(may_share=True) if type(x) is Sequences else x for x in args]
            return step(*padded, **{k: v for k, v in self.kwargs.items() if k != "input"})

        y = self.give(shape, batch_axis, compute, work=work, alone=alone)
        return Found(y, step=step if type(y.held) is Padded else None)

    def give_any(
        self, shape: Shape, batch_axis: BatchAxis | None, compute: Callable[[], Any]
    ) -> Result:
        """The same, for a function such as `max` that may return several tensors of one shape."""
        if strategy.loop_is_faster(self.batch, self.followed, shape, 0):
            rows = list(map(self.row_runner(), range(self.count)))
            is_one = isinstance(rows[0], Tensor)
            held = Apart(rows) if is_one else type(rows[0])([*map(Apart, zip(*rows, strict=True))])
        else:
            held = compute()
        if isinstance(held, Tensor | Storage):
            return self.wrap(held, shape, batch_axis)
        return type(held)([self.wrap(part, shape, batch_axis) for part in held])  # type: ignore[no-any-return]

    def wrap(self, held: Tensor | Storage, shape: Shape, batch_axis: BatchAxis | None) -> Sequences:
        """A result, after a check that it has the shape that the rule expects."""
        held = Padded(held) if isinstance(held, Tensor) else held
        if type(held) is Padded:
            found = held.tensor.shape
            if found[1:] != padded_sizes(shape) or found[0] not in (1, self.count):
                decline()
        elif type(held) is Apart and any(
            list(tensor.shape) != shape_alone(shape, row) for row, tensor in enumerate(held.tensors)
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


def numbers(spread: Sequence[Any], named: Any = None) -> list[Any]:
    """An argument such as a shape, which is one sequence or is spread over the last positions."""
    given = spread or [() if named is None else named]
    items = given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given
    return [item if type(item) is int else number(item) for item in items]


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
    found = [axis_in(x, axis) for axis in (axes if isinstance(axes, Sequence) else [axes])]
    return found if len(set(found)) == len(found) else decline()


def needs_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(
        tensor.needs_gradient if type(tensor) is Sequences else tensor.requires_grad
        for tensor in tensors
    )
