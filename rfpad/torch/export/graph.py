"""Builds the graph that runs a whole padded batch, from ops that were seen on one input."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from rfpad.torch.arithmetic import slicing
from rfpad.torch.export.provenance import NO_SOURCES
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.sizes.domain import Domain
from rfpad.torch.export.sizes.evaluation import ON_TENSORS, Evaluator, on_numbers
from rfpad.torch.export.sizes.formulas import Term, kind_of, varies
from rfpad_torch.modes import widest_float

Node = Any
"""A tensor or a number in the graph: an `fx.Proxy`, or a constant."""
Shape = tuple[Term, ...]
AtenOp = Any
"""An op such as `aten.sum.dim_IntList`, or all overloads of one, such as `aten.sum`."""


def device_of_lengths(device: torch.device) -> torch.device:
    """A size such as `int(n * 0.3)` needs float64. The host steps in where a device lacks that."""
    return device if widest_float(device) == torch.float64 else torch.device("cpu")


class Graph:
    """A function that is being written. Using a node as a tensor adds a step to it."""

    def __init__(self, *arguments: str) -> None:
        self._graph = fx.Graph()
        self._tracer = fx.proxy.GraphAppendingTracer(self._graph)
        self._effects: set[fx.Node] = set()
        self.arguments: list[Node] = [
            fx.Proxy(self._graph.placeholder(a), self._tracer) for a in arguments
        ]

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        return self._tracer.create_proxy("call_function", function, args, kwargs)

    def keep(self, node: Node) -> Node:
        """Keep a step even if nothing uses its result, because it changes a buffer."""
        self._effects.add(node.node)
        return node

    def finish(self, result: Any) -> None:
        self._graph.output(self._tracer.create_arg(result))
        self._graph.eliminate_dead_code(
            lambda node: node.op in ("placeholder", "output") or node in self._effects
        )

    def steps(self) -> list[fx.Node]:
        return list(self._graph.nodes)

    def source(self) -> str:
        return self._graph.python_code("self").src

    def function(self) -> Callable[..., Any]:
        """The plain Python function. Its first argument is unused."""
        return type(fx.GraphModule(torch.nn.Module(), self._graph)).forward


class Value:
    """A tensor that the model computes for one input, as the graph holds it for all inputs.

    `shape` is its shape for one input. Each ragged axis has its real cells in front, and is padded
    to the size that it has for the padded batch. The padding is finite, and otherwise arbitrary.
    """

    def __init__(
        self,
        shape: Sequence[Term],
        dtype: torch.dtype,
        *,
        rows: Node = None,
        folded: Node = None,
        shared: Node = None,
    ) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype = dtype
        self.shared = shared
        """The tensor itself, if all inputs have the same one, as with a weight. Otherwise None."""
        self._rows, self._folded = rows, folded
        self.is_folded = folded is not None
        self.fills: dict[tuple[Any, ...], Value] = {}
        """The variants of this value that have their padding filled."""
        self.sources = NO_SOURCES
        self.padding: Value | None = None
        """If the model has just set the padded cells with a mask, the value that has them."""
        self.multiplied_by: Value | None = None
        """The mask that the model has just multiplied it with."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def rows(self) -> Node:
        """The tensor with one more axis in front: the batch, or 1 if it broadcasts."""
        if self._rows is None:
            self._rows = (
                self.shared.unsqueeze(0) if self._folded is None else self._folded.unsqueeze(1)
            )
        return self._rows

    @property
    def folded(self) -> Node:
        """`rows` without the value's own first axis, which has size 1. Kernels take this form."""
        assert self.shape[0] == 1
        if self._folded is None:
            self._folded = self.rows.squeeze(1) if self.shared is None else self.shared
        return self._folded

    def ragged(self, axes: Iterable[int] | None = None) -> tuple[int, ...]:
        """Those of the axes, or of all axes, whose size differs between the inputs."""
        return tuple(
            a for a in (range(self.rank) if axes is None else axes) if varies(self.shape[a])
        )

    def resized(self, axis: int, size: Term) -> Shape:
        """The shape with another size on one axis."""
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def axis(self, axis: int) -> int:
        return axis % max(self.rank, 1)


class Builder(Graph):
    """The graph of a model, with what rules need to mask and to move cells."""

    op: AtenOp
    """The op whose rule is running."""
    example: Any
    """Its result at the traced lengths, with meta tensors."""
    draws_once = False
    """Whether the stock model makes the running op's random draws once for its whole batch."""

    def __init__(self, domain: Domain, axes: Sequence[int], device: torch.device) -> None:
        super().__init__("model", "constants", "tensors", "n")
        self.domain, self.device = domain, device
        self.model, self.constants, self.tensors, n = self.arguments
        self.x = self.tensors[0]
        self.batch = self.x.shape[0]
        self.capacity = Evaluator([self.x.shape[axis] for axis in axes], on_numbers(self.call))
        """Gives a size's value for the padded batch."""
        self._lengths = Evaluator([n[:, column] for column in range(len(axes))], ON_TENSORS)
        self._masks: dict[tuple[Term, ...], Node] = {}
        sizes = [self.call(torch.full_like, n[:, 0], self.x.shape[axis]) for axis in axes]
        self._without_padding = {n.node: self.call(torch.stack, sizes, 1).node}
        self._last_writes: list[tuple[Node, Node]] = []

    def on_padded_batch(self, tensor: Node) -> Node:
        """Compute a tensor again as the stock model does, with every cell taken for real."""
        again, ancestors, pending = self._without_padding, set(), [tensor.node]
        while pending:
            # A size is the same either way, so the tensor that it is read from is not needed.
            if (step := pending.pop()) not in ancestors and step.args[1:] != ("shape",):
                ancestors.add(step)
                pending += step.all_input_nodes
        for step in self.steps():
            is_new = step in ancestors and step not in again
            if is_new and any(operand in again for operand in step.all_input_nodes):
                again[step] = self._graph.node_copy(step, lambda old: again.get(old, old))
        return fx.Proxy(again.get(tensor.node, tensor.node), self._tracer).detach()

    def write_last(self, target: Node, value: Node) -> None:
        """Write into one of the caller's tensors at the end. All other steps get a copy of it."""
        self._last_writes.append((target, value))

    def finish(self, result: Any) -> None:
        copies = []
        for target, value in self._last_writes:
            copies.append((target.node, self.keep(target.copy_(value)).node))
        super().finish(result)
        for target, write in copies:
            readers = [step for step in target.users if step is not write]
            with self._graph.inserting_after(target):
                before = self._graph.call_method("clone", (target,))
            for step in readers:
                step.replace_input_with(target, before)

    @property
    def dtype(self) -> torch.dtype:
        """That of the running op's first result."""
        first = self.example if isinstance(self.example, torch.Tensor) else self.example[0]
        return first.dtype

    def capacities(self, shape: Sequence[Term]) -> list[Node]:
        return [self.capacity(size) for size in shape]

    def lengths(self, term: Term) -> Node:
        """A size's value for each row, as a tensor of shape `[batch]`."""
        values = self._lengths(term)
        if not varies(term) or device_of_lengths(self.device) == self.device:
            return values
        return (values.float() if kind_of(term) is float else values).to(self.device)

    def per_row(self, term: Term, rank: int = 1) -> Node:
        """A number for each row, shaped to broadcast against the rows of a value of this rank."""
        return self.lengths(term).reshape(-1, *[1] * rank) if varies(term) else term

    def positions(self, size: Term) -> Node:
        """0, 1, 2 and so on for each cell of a padded axis, in the shape `[1, cells]`."""
        return self.call(torch.arange, self.capacity(size), device=self.device).unsqueeze(0)

    def along(self, table: Node, axis: int, rank: int) -> Node:
        """Shape `[batch, cells]` to broadcast against the rows of a value of this rank."""
        return self.call(slicing.along, table, axis + 1, rank + 1)

    def real(self, x: Value, axes: Iterable[int] | None = None) -> Node:
        """A mask for `x.rows` of the real cells on these axes, or None if none is ragged."""
        if not (ragged := x.ragged(axes)):
            return None
        key = tuple(size if axis in ragged else 1 for axis, size in enumerate(x.shape))
        if key not in self._masks:
            *others, last = ragged
            table = self.positions(x.shape[last]) < self.per_row(x.shape[last])
            mask = self.along(table, last, x.rank)
            self._masks[key] = self.real(x, others) & mask if others else mask
        return self._masks[key]

    def filled(self, x: Value, fill: float = 0, axes: Iterable[int] | None = None) -> Value:
        """`x` with a number in the padding of these axes. No gradient flows into that padding."""
        if not (ragged := x.ragged(axes)):
            return x
        fill = bool(fill) if x.dtype == torch.bool else fill
        if (key := (fill, ragged)) not in x.fills:
            real = self.real(x, ragged)
            if x.is_folded:
                folded = self.call(torch.where, real.squeeze(1), x.folded, fill)
                y = Value(x.shape, x.dtype, folded=folded)
            else:
                y = Value(x.shape, x.dtype, rows=self.call(torch.where, real, x.rows, fill))
            x.fills[key] = y.fills[key] = y
        return x.fills[key]

    def all_rows(self, x: Value) -> Node:
        """`x.rows` with a row for each input."""
        return x.rows.expand(self.batch, *[-1] * x.rank)

    def take(self, x: Value, axis: int, index: Node, size: Term) -> Value:
        """Pick the cells `[batch or 1, size]` of an axis. One outside of it is moved inside."""
        rows = self.all_rows(x)
        inside = index.clamp(min=0).clamp(max=rows.shape[axis + 1] - 1)
        return Value(
            x.resized(axis, size), x.dtype, rows=self.call(slicing.take, rows, axis + 1, inside)
        )

    def like(self, x: Value, rows: Node) -> Value:
        """The running op's result, with the shape of `x` and in the form that `x` has."""
        rows = rows.to(self.dtype)
        if x.is_folded:
            return Value(x.shape, self.dtype, folded=rows.squeeze(1))
        return Value(x.shape, self.dtype, rows=rows)

    def on_batch(self, x: Value, shape: Shape, compute: Callable[[Node], Node]) -> Value:
        """Run a kernel that takes the first axis of `x` for the batch."""
        if x.shape[0] == 1:
            return Value(shape, self.dtype, folded=compute(x.folded))
        y = compute(x.rows.flatten(0, 1))
        return Value(shape, self.dtype, rows=y.unflatten(0, (-1, self.capacity(shape[0]))))

    def on_last_axes(
        self, x: Value, first: int, shape: Shape, compute: Callable[[Node], Node]
    ) -> Value:
        """Run a kernel that works on the axes from `first` on, and takes any others in front."""
        if first and x.shape[0] == 1:
            return Value(shape, self.dtype, folded=compute(x.folded))
        return Value(shape, self.dtype, rows=compute(x.rows))

    def weight(self, x: Value | None) -> Node:
        if x is not None and x.shared is None:
            raise CannotFollowError(f"it gives {self.op} a weight that depends on the input")
        return None if x is None else x.shared

    def unavailable(self, shape: Shape, dtype: torch.dtype, reason: str) -> Value:
        """A result that the graph cannot compute. The model is refused only if it uses that."""
        node = self.call(operator.pos, self.x)
        node.node.meta["unavailable"] = self.domain.place(), reason
        return Value(shape, dtype, rows=node)
