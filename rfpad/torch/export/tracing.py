"""Runs a model on one input of symbolic size, and hands each op to its rule."""

import copy
import itertools
import sys
import traceback
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rfpad.torch.export import rules
from rfpad.torch.export.calls import Calls
from rfpad.torch.export.functions import Functions
from rfpad.torch.export.graph import AtenOp, Builder, Value
from rfpad.torch.export.provenance import Sources, sources_of, values_read
from rfpad.torch.export.refusal import CannotFollowError, Places, Site
from rfpad.torch.export.sizes.domain import Domain, Samples
from rfpad.torch.export.sizes.formulas import SizeExpression, varies
from rfpad.torch.export.sizes.symbols import SYMBOLS
from rfpad.torch.export.tensors import LAYOUT_QUESTIONS, Traced, ViewOrigin
from rfpad_torch import internals

aten = torch.ops.aten
_FROM_DATA = "it turns a tensor's value into a Python value or a size, as `if x > 0` does"
_QUESTIONS = frozenset(["__get__", "__len__", "dim", "size"])


class Tracer(internals.DispatchMode):  # type: ignore[misc]
    """Sees each op before torch decomposes it. No op touches real data."""

    is_batch = False
    """Whether the model runs on a whole batch of fixed size, just to show its shapes and calls."""

    def __init__(
        self,
        model: nn.Module,
        samples: Samples,
        hint: int,
        axes: Sequence[int],
        device: torch.device,
    ) -> None:
        super().__init__()
        self.model, self.places = model, Places(model)
        self.domain = Domain(samples, hint, self.place)
        self.builder = Builder(self.domain, axes, device)
        self.constants: list[Tensor] = []
        self.is_repeatable = True
        """No op has drawn random numbers or changed a buffer."""
        self.own_gradient = ""
        """The place of a `torch.autograd.Function`, whose backward pass the graph lacks."""
        self.calls = Calls()
        self.drawn_once: Collection[tuple[Site, int]] = ()
        self._draws: list[tuple[Any, ...]] = []
        self.read: dict[int, tuple[Tensor, Traced]] = {}
        """The real tensors that the model has used, by id."""
        self._attributes: dict[tuple[str, ...], Any] = {(): self.builder.model}
        self._paths = {
            id(tensor): (*filter(None, prefix.split(".")), name)
            for prefix, module in model.named_modules()
            for name, tensor in internals.own_attributes(module).items()
            if isinstance(tensor, Tensor)
        }

    def run(self, arguments: Sequence[Traced]) -> Any:
        self.calls = Calls()
        with internals.ops_kept_whole(), Functions(self.note_own_gradient, self._noted), self:
            return self.model(*arguments)

    def _noted(self, call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        """Run a torch function that the model has called, and note the call."""
        if getattr(function, "__name__", "") in _QUESTIONS:
            return call(function, args, kwargs)
        site, self._draws = self.places.site(self._frames()), []
        self.builder.draws_once = (site, len(self.calls.by_site.get(site, ()))) in self.drawn_once
        result = call(function, args, kwargs)
        if result is None or any(isinstance(x, Tensor) for x in internals.flatten(result)[0]):
            self.calls.add(site, internals.flatten((args, kwargs))[0], self._draws)
        return result

    def _frames(self) -> Any:
        frames = traceback.walk_stack(sys._getframe())
        return itertools.takewhile(lambda pair: pair[0].f_code is not Tracer.run.__code__, frames)

    def place(self) -> str:
        return self.places(self._frames())

    def note_own_gradient(self) -> None:
        self.own_gradient = self.own_gradient or self.place()

    def traced(self, tensor: Tensor) -> Traced:
        """The stand-in for a tensor. The graph looks up the model's own tensors at each call."""
        if isinstance(tensor, Traced):
            if tensor.domain is not self.domain:
                raise CannotFollowError("it uses a tensor that an earlier call left in a cache")
            return tensor
        if id(tensor) not in self.read:
            if id(tensor) in self._paths:
                node = self._attribute(self._paths[id(tensor)])
            else:
                node = self.builder.constants[len(self.constants)]
                self.constants.append(tensor)
            meta = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
            )
            stand_in = Traced(
                Value(meta.shape, meta.dtype, shared=node), meta, tensor.device, self.domain
            )
            stand_in.stored_at = node
            if isinstance(tensor, nn.Parameter):
                stand_in.value.sources = Sources.WEIGHTS
            self.read[id(tensor)] = tensor, stand_in
        return self.read[id(tensor)][1]

    def _attribute(self, path: tuple[str, ...]) -> Any:
        if path not in self._attributes:
            self._attributes[path] = self.builder.call(
                getattr, self._attribute(path[:-1]), path[-1]
            )
        return self._attributes[path]

    def value(self, tensor: Tensor) -> Value:
        """What a tensor holds now. A view is taken again if its base was written to."""
        x = self.traced(tensor)
        if x.origin is not None and x.seen_writes != x.base.writes:
            results = self._follow(x.origin.op, x.origin.args, x.origin.kwargs)[0]
            x.value, x.seen_writes = results[x.origin.index], x.base.writes
        return x.value

    def __torch_dispatch__(self, op: AtenOp, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = internals.map_only(Tensor, self.traced, (args, kwargs or {}))
        if rules.name_of(op) in LAYOUT_QUESTIONS:
            return args[0].layout_answer(rules.name_of(op), *args[1:])
        if torch.Tag.data_dependent_output in op.tags or op is aten.is_nonzero.default:
            if args[0].known is None:
                raise CannotFollowError(_FROM_DATA)
            return args[0].known
        # In torch 2.6, a checkpoint saves its inputs with a function that makes no cells.
        is_placeholder = op is aten.empty.memory_format and str(args[0]) == "[0]"
        if internals.is_in_custom_function() and not is_placeholder:
            self.note_own_gradient()
        if internals.schema(op).is_mutable:
            return self._write(op, args, kwargs)
        return self._compute(op, args, kwargs)

    def _compute(self, op: AtenOp, args: Any, kwargs: Any) -> Any:
        args, kwargs = _with_defaults(op, args, kwargs)
        rewrite = rules.rewrite.find(op)
        if not (rewrite or rules.rule.find(op)):
            is_shared = self._is_shared(op, args, kwargs)
            # A view is split up even then, because a write through it must find its way back.
            rewrite = internals.decomposition(op) if op.is_view or not is_shared else None
            if rewrite is None and not is_shared:
                is_dynamic = torch.Tag.dynamic_output_shape in op.tags
                raise CannotFollowError(_FROM_DATA if is_dynamic else f"rfpad has no rule for {op}")
        if rewrite is not None:
            try:
                with self:
                    return rewrite(*args, **kwargs)
            except RuntimeError as error:
                if "aten::size" in str(error) or "symbolic" in str(error):  # torch needs numbers.
                    raise CannotFollowError(f"rfpad has no rule for {op}") from None
                raise
        values, example = self._follow(op, args, kwargs)
        metas, structure = internals.flatten(example)
        inputs = [leaf for leaf in internals.flatten((args, kwargs))[0] if isinstance(leaf, Traced)]
        device = self._device(op, args, kwargs, inputs)
        results = []
        for index, (value, meta) in enumerate(zip(values, metas, strict=True)):
            storage = None if op is aten.lift_fresh.default else meta.untyped_storage()
            sharing = (x for x in inputs if x.meta.untyped_storage() is storage)
            parent = next((x for x in sharing if x.device == device), None)
            if (
                parent is not None
                and meta is parent.meta
                and value.shape == self.value(parent).shape
            ):
                results.append(parent)
                continue
            value = value if torch.is_grad_enabled() else rules.detach(self.builder, value)
            view = None if parent is None else ViewOrigin(parent, op, args, kwargs, index)
            results.append(Traced(value, meta, device, self.domain, view))
        rules.note_known(op, args, results[0])
        return internals.unflatten(results, structure)

    def _device(self, op: AtenOp, args: Any, kwargs: Any, inputs: list[Traced]) -> torch.device:
        named = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.device)]
        devices = [
            tensor.device for tensor in sorted(inputs, key=lambda given: given.meta.dim() == 0)
        ]
        return (named + devices + [torch.device("cpu")])[0]

    def _is_shared(self, op: AtenOp, args: Any, kwargs: Any) -> bool:
        """Whether all inputs get the same result, so that the op needs no rule."""
        is_drawn_for_each_row = rules.draws(op, args, kwargs) and not self.builder.draws_once
        if (
            is_drawn_for_each_row and not self.is_batch
        ) or torch.Tag.dynamic_output_shape in op.tags:
            return False
        leaves = internals.flatten((args, kwargs))[0]
        return not any(
            self.value(leaf).shared is None
            if isinstance(leaf, Traced)
            else isinstance(leaf, SYMBOLS) and varies(leaf.node.term)
            for leaf in leaves
        )

    def _follow(self, op: AtenOp, args: Any, kwargs: Any) -> tuple[list[Value], Any]:
        """Add an op to the graph. Return its values, and its result with meta tensors."""
        b, is_shared = self.builder, self._is_shared(op, args, kwargs)
        given = internals.map_only(SYMBOLS, lambda size: size.node.term, (args, kwargs))
        example_args, example_kwargs = internals.map_only(
            (Traced, SizeExpression, torch.device), self._example, given
        )
        if any(
            argument.name == "device" and argument.kwarg_only
            for argument in internals.schema(op).arguments
        ):
            example_kwargs["device"] = torch.device("meta")
        example = (rules.example.find(op) or op)(*example_args, **example_kwargs)
        metas = internals.flatten(example)[0]
        if not all(isinstance(meta, Tensor) for meta in metas):
            raise CannotFollowError(f"rfpad has no rule for {op}")
        args, kwargs = internals.map_only(Traced, self.value, given)
        operands = [x for x in internals.flatten((args, kwargs))[0] if isinstance(x, Value)]
        if draws := rules.draws(op, args, kwargs):
            self._draws += [tuple(meta.shape) for meta in metas]
        is_repeatable = not (draws or rules.updates_statistics(op, args, kwargs))
        self.is_repeatable &= is_repeatable
        read = values_read(rules.name_of(op), operands)
        sources = [sources_of(m.dtype, read, is_repeatable=is_repeatable) for m in metas]
        if is_shared:
            if kwargs.get("generator") is not None:
                raise CannotFollowError("it draws from a generator of its own")
            args, kwargs = internals.map_only(Value, lambda x: x.shared, (args, kwargs))
            node = b.call(aten.clone if op is aten.lift_fresh.default else op, *args, **kwargs)
            nodes = [node] if isinstance(example, Tensor) else [node[i] for i in range(len(metas))]
            values = [Value(m.shape, m.dtype, shared=n) for m, n in zip(metas, nodes, strict=True)]
        else:
            b.op, b.example = op, example
            results = rules.apply_rule(b, *args, **kwargs)
            values = [results] if isinstance(results, Value) else list(results)
        for value, meta, found in zip(values, metas, sources, strict=True):
            self._check(op, value, meta)
            if not any(value is operand for operand in operands):
                value.sources = found
                value.padding = None if is_shared else rules.padding_after(b, value, args, kwargs)
        return values, example

    def _example(self, argument: Any) -> Any:
        if isinstance(argument, torch.device):
            return torch.device("meta")
        return argument.meta if isinstance(argument, Traced) else self.domain.hint(argument)

    def _check(self, op: AtenOp, value: Value, meta: Tensor) -> None:
        value.shape = tuple(self.domain.extent(size) for size in value.shape)
        found = tuple(map(self.domain.hint, value.shape)), value.dtype
        if found != (meta.shape, meta.dtype):
            raise CannotFollowError(f"rfpad's rule for {op} does not cover these arguments")
        known = self.builder.capacity.known
        for axis in value.ragged():
            # A compiler then sees that masks and tensors agree, with no need to compare formulas.
            if value.shape[axis] not in known:
                sizes = value.folded.shape if value.is_folded else value.rows.shape
                known[value.shape[axis]] = sizes[axis - value.rank]

    def _write(self, op: AtenOp, args: Any, kwargs: Any) -> Any:
        """Follow an op that works in place, as one that returns a new tensor."""
        pure, (args, kwargs) = rules.out_of_place(op), _with_defaults(op, args, kwargs)
        if (
            pure is None
            or args[0].meta.shape != (result := self._compute(pure, args, kwargs)).meta.shape
        ):
            raise CannotFollowError(f"rfpad has no rule for {op}, which works in place")
        x, b = args[0], self.builder
        is_hidden = not torch.is_grad_enabled()
        written = self.value(result)
        # torch lets the old gradient through an op that has no derivative, such as `logical_or_`.
        is_hidden |= written.dtype == torch.bool and x.dtype.is_floating_point
        value = rules.cast(b, written, x.dtype)
        while x.origin is not None:
            is_hidden |= x.origin.op is aten.detach.default
            view_args = internals.map_only(SYMBOLS, lambda size: size.node.term, x.origin.args[1:])
            value = rules.write_back(b, x.origin.op, self.value(x.origin.parent), value, view_args)
            x = x.origin.parent
        if value is not written:
            value = copy.copy(value)  # It may be the base's old value, which others still hold.
            value.sources = written.sources | x.value.sources
            value.padding = value.multiplied_by = None
        if x.stored_at is not None:
            if value.shared is None:
                raise CannotFollowError("it stores something from the input in a buffer or weight")
            b.keep(x.stored_at.detach().copy_(value.shared.detach()))
            self.is_repeatable = False
        elif is_hidden and not x.made_without_grad and op is not aten.detach_.default:
            self.note_own_gradient()
        if x.stored_at is None:
            x.value = value
        x.writes += 1
        args[0].known = None
        return args[0]


def _with_defaults(op: AtenOp, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """All positional arguments of an op. torch leaves out those that have their default."""
    rest = [arg for arg in internals.schema(op).arguments[len(args) :] if not arg.kwarg_only]
    kwargs = dict(kwargs)
    return (*args, *(kwargs.pop(arg.name, arg.default_value) for arg in rest)), kwargs
