"""In-place ops. Each is computed out of place, and then replaces what its tensor holds.

So the result never depends on how the sequences are stored, and a write is easy to undo.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import statistics
from rfpad.torch.ragged.dispatch.combining import refusal
from rfpad.torch.ragged.dispatch.op import follow
from rfpad.torch.ragged.dispatch.registry import name_of
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.padding import lift
from rfpad.torch.ragged.values.roles import Role
from rfpad.torch.ragged.values.shapes import STACKED, BatchAxis, resized, same_lengths, sizes_of
from rfpad.torch.ragged.values.storage import Apart, Padded, Storage
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad_torch import internals

_OPERATORS = [
    "add",
    "sub",
    "mul",
    "div",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]
_AUGMENTED = {f"__i{name}__": f"__{name}__" for name in _OPERATORS}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_OVERWRITES = ("detach_", "zero_", "fill_", "copy_", "__setitem__")
_RELAYOUTS = (
    "transpose_",
    "t_",
    "swapaxes_",
    "swapdims_",
    "as_strided_",
    "set_",
    "resize_",
    "resize_as_",
)
_NO_WRITES = ("requires_grad_", "share_memory_")


@functools.lru_cache(maxsize=4096)
def _written_places(func: Any) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that a function always writes into."""
    if func == _SET_DATA:
        return ((0, "self"),)
    if isinstance(func, internals.OpOverloadPacket):
        func = getattr(func, func.overloads()[0])
    if isinstance(func, internals.OpOverload):
        arguments = enumerate(internals.schema(func).arguments)
        return tuple((i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write)
    name = name_of(func)
    is_method = name.endswith("_") and not name.endswith("__") and name not in _NO_WRITES
    return ((0, "tensor"),) if is_method or name in (*_AUGMENTED, "__setitem__") else ()


def targets_of(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call writes into."""
    places = _written_places(func)
    if not places and not kwargs:
        return []
    found = [args[i] if i < len(args) else kwargs.get(name) for i, name in places]
    found += [args[0] if kwargs.get("inplace") and args else None, kwargs.get("out")]
    flat = [t for given in found for t in (given if isinstance(given, list | tuple) else [given])]
    return [item for item in flat if isinstance(item, Tensor)]


def assign(x: Tensor, index: Any, value: Any) -> Tensor:
    """`x[index] = value`, out of place."""
    y = x.clone()
    y[index] = value
    return y


def copy(x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    """`x.copy_(source)`, out of place."""
    return x.clone().copy_(source)


@functools.lru_cache(maxsize=4096)
def out_of_place(func: Any) -> Callable[..., Any]:
    name = name_of(func)
    if func is Tensor.__ipow__:  # it has the name of `pow_`, which it wraps
        return Tensor.pow
    special = {"__setitem__": assign, "copy_": copy, "zero_": torch.zeros_like, "fill_": torch.fill}
    for space in (Tensor, torch, functional):
        if getattr(space, name, None) == func:
            twin = special.get(name) or getattr(space, _AUGMENTED.get(name, name[:-1]), None)
            if callable(twin):
                return twin  # type: ignore[no-any-return]

    def on_copy(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x = x.clone()
        func(x, *args, **kwargs)
        return x

    on_copy.__name__ = name.rstrip("_")  # or it would count as a write itself
    return on_copy


def run_in_place(
    batch: SequenceBatch, func: Any, args: Any, kwargs: dict[str, Any], targets: list[Tensor]
) -> Any:
    target, name = targets[0], name_of(func)
    is_first = bool(args) and target is args[0] and "out" not in kwargs
    if len(targets) > 1 or func == _SET_DATA or not (is_first or target is kwargs.get("out")):
        batch.diverge(f"it calls {name}(), which writes into its arguments")
    if type(target) is not Sequences:
        operands = [e for e in trees.tensors_in((args, kwargs)) if type(e) is Sequences]
        is_statistic = bool(operands) and all(e.combine and not e.needs_gradient for e in operands)
        if is_first and is_statistic and target not in batch.journal.made:
            target = statistics.shadow(batch, target)
            args = (target, *args[1:])
        else:
            _adopt(batch, target)
    assert isinstance(target, Sequences)
    if func is Tensor.add_ and len(args) == 2 and not kwargs and _added(target, args[1]):
        return target
    if not is_first:
        result = follow(func, *args, **{k: v for k, v in kwargs.items() if k != "out"})
    elif kwargs.get("inplace"):
        result = follow(func, *args, **{**kwargs, "inplace": False})
    else:
        result = follow(out_of_place(func), *args, **kwargs)
    if name != "detach_" and target.needs_gradient and not torch.is_grad_enabled():
        batch.diverge(f"it hides the write of {name}() from autograd")
    if type(result) is not Sequences or name in _RELAYOUTS:
        batch.diverge(f"it changes a tensor in place with {name}()")
    if target.needs_gradient and not result.needs_gradient and name not in _OVERWRITES:
        # torch lets the old gradient through an op that has no derivative, such as `logical_or_`.
        batch.diverge(f"it hides the write of {name}() from autograd")
    write(target, result)
    return None if name == "__setitem__" else target


def _added(target: Sequences, other: Any) -> bool:
    """Add a residual connection without a copy, if nothing can see the target's old values."""
    batch = target.batch
    is_unseen = target.is_fresh and target.aliases.born >= batch.journal.started
    if not is_unseen or batch.has_gradients or type(other) is not Sequences or other is target:
        return False
    kinds = [
        (e.extents, e.batch_axis, e.dtype, e.combine, type(e.current())) for e in (target, other)
    ]
    own, given = (
        e.held.tensors if type(e.held) is Apart else [e.held.tensor] for e in (target, other)
    )
    if kinds[0] != kinds[1] or target.combine is not None or own[0].shape != given[0].shape:
        return False
    if other.role is Role.MASK:
        return False
    for tensor, residual in zip(own, given, strict=True):
        tensor.add_(residual)
    return True


def _adopt(batch: SequenceBatch, tensor: Tensor) -> None:
    """Turn a tensor that the model has just made, such as `zeros(3)`, into one per sequence."""
    reason = "it writes values of a sequence into a tensor that all sequences share"
    is_own = (
        batch.journal.made.pop(tensor) is not None
        and type(tensor) is Tensor
        and internals.base_of(tensor) is tensor
    )
    if not is_own or internals.shares_storage(tensor):
        batch.diverge(reason)
    other = lift(batch, tensor.clone())
    other.aliases.born = 0  # any module that is running may have to undo the write
    try:
        torch.utils.swap_tensors(tensor, other)
    except RuntimeError:
        batch.diverge(reason)


def write(target: Sequences, value: Sequences) -> None:
    """Give a tensor new values, and pass them on to the tensors that it is a view of."""
    batch, aliases = target.batch, target.aliases
    if aliases.born < 0:
        batch.diverge("it writes in place into a tensor that may be a view of a shared one")
    extents = target.extents, value.extents
    if len(extents[0]) != len(extents[1]) or not all(map(same_lengths, *extents)):
        batch.diverge("it changes the shape of a tensor in place")
    if not torch.can_cast(value.dtype, target.dtype):
        batch.diverge(f"it writes {value.dtype} into a tensor of {target.dtype}")
    updates = [(target, value)]
    while (view := updates[-1][0].view_of) is not None:
        updates.append((view.parent, scatter(view.parent, view.make, updates[-1][1])))
    saved = [(tensor, dict(vars(tensor))) for tensor, _ in updates]
    stored = [_storage_for(tensor, new) for tensor, new in updates]
    writes = aliases.writes

    def undo() -> None:
        aliases.writes = writes
        for tensor, state in saved:
            vars(tensor).clear()
            vars(tensor).update(state)

    batch.journal.add(undo, aliases.born)
    aliases.writes += 1
    for (tensor, new), held in zip(updates, stored, strict=True):
        tensor.held, tensor.writes_seen, tensor._sizes = held, aliases.writes, None
        tensor.batch_axis = new.batch_axis or tensor.batch_axis
        tensor.combine, tensor.is_cellwise, tensor.role = new.combine, new.is_cellwise, value.role


def _storage_for(target: Sequences, value: Sequences) -> Storage:
    held = value.current()
    if value.extents != target.extents:
        padded = value.padded(may_share=True)
        for axis, size in enumerate(sizes_of(target.extents)):
            padded = resized(padded, axis, size)
        held = Padded(padded)
    return held if value.dtype == target.dtype else held.map(lambda tensor: tensor.to(target.dtype))


def scatter(x: Sequences, select: Callable[[Sequences], Sequences], value: Any) -> Sequences:
    """`x`, with `value` in the cells that `select` picks."""
    batch, padded = x.batch, x.padded()
    cells = torch.arange(math.prod(padded.shape), device=x.device).view(padded.shape)
    chosen = select(Sequences.make(batch, Padded(cells), x.extents, x.batch_axis))
    source = follow(copy, follow(torch.zeros_like, chosen, dtype=x.dtype), value)
    flat = padded.flatten().index_put((chosen.packed().flatten(),), source.packed().flatten())
    where = x.batch_axis
    if where is None and getattr(value, "batch_axis", None) is not None:
        where = BatchAxis(0) if x.extents[:1] == (1,) else STACKED
    result = Sequences.make(batch, Padded(flat.view(padded.shape)), x.extents, where)
    if x.combine is not None or getattr(value, "combine", None) is not None:
        result.combine = refusal("a write into a view")
    return result
