"""Repeats what a rule did, for a later op whose arguments are of the same kinds.

A deep model runs the same few ops in each layer, and a rule spends most of its time on shapes. So
a rule may hand over its work on plain tensors as a step, through `Op.by_step`. Steps last for one
call of the model, and never hold one of its tensors.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rfpad.torch.ragged.dispatch.op import Found, Op, Step
from rfpad.torch.ragged.dispatch.registry import Rule
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.roles import Role
from rfpad.torch.ragged.values.shapes import BatchAxis, Shape
from rfpad.torch.ragged.values.sizes import SIZE_TYPES
from rfpad.torch.ragged.values.storage import Padded
from rfpad.torch.ragged.values.tensor import Sequences

_CONSTANTS = frozenset({int, float, bool, str, type(None), torch.dtype})
_WEIGHTS = frozenset({Tensor, nn.Parameter})
_LISTS = frozenset({tuple, list, torch.Size})
_MOST_KINDS = 256


class _Known(NamedTuple):
    step: Step
    rule: Rule
    shape: Shape
    batch_axis: BatchAxis | None
    sizes: object
    """Kept alive, because the key holds their ids."""


def remember(op: Op, rule: Rule, found: Found) -> None:
    """Keep a rule's step, unless the op combines the sequences."""
    step, result = found.step, found.result
    if step is None or found.mixes_rows or found.combine or type(result) is not Sequences:
        return
    known = op.batch.steps.setdefault(op.func, {})
    key, _ = _kinds(op.batch, op.args, op.kwargs) or (None, None)
    if key is not None and len(known) < _MOST_KINDS:
        known[key] = _Known(step, rule, result.extents, result.batch_axis, op.sizes)


def repeated(
    batch: SequenceBatch, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Sequences | None:
    """The op's result by a step that is known, if there is one."""
    key, plain = _kinds(batch, args, kwargs) or (None, [])
    if (known := batch.steps[func].get(key)) is None:
        return None
    x: Sequences = args[0]
    padded = known.step(*plain, **kwargs)
    if padded is None:
        return x
    y = Sequences.make(batch, Padded(padded), known.shape, known.batch_axis)
    y.role, y.is_fresh = x.role, known.rule.is_fresh
    if known.rule.aliasing:
        y.share_memory(x, (func, args[1:], kwargs) if known.rule.aliasing == "always" else None)
    return y


def _kinds(
    batch: SequenceBatch, args: Any, kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], list[Any]] | None:
    """All that a rule can tell of the arguments, and the arguments with plain padded tensors.

    It is `None` for a tensor that needs more bookkeeping, such as a mask or a part of a loss.
    """
    key: list[Any] = [batch.has_gradients, *kwargs]
    plain, role = [*args], Role.FEATURES if batch.is_one_call else Role.PLAIN
    if not args or type(args[0]) is not Sequences:
        return None
    for place, x in enumerate(args):
        if type(x) is Sequences:
            held = x.held
            if type(held) is not Padded or x.batch is not batch or x.role is not role:
                return None
            if x.combine is not None or x.is_cellwise or x.writes_seen != x.aliases.writes:
                return None
            x.is_fresh, plain[place] = False, held.tensor
            key += Sequences, x.extents, x.batch_axis, x._dtype, x._device
        elif type(x) in _CONSTANTS:
            key.append(x)
        elif not _add_constants((x,), key):
            return None
    if kwargs and not _add_constants(kwargs.values(), key):
        return None
    return tuple(key), plain


def _add_constants(values: Iterable[Any], key: list[Any]) -> bool:
    for value in values:
        kind = type(value)
        if kind in _CONSTANTS:
            key.append(value)
        elif kind in _WEIGHTS:
            shape, dtype = value.shape, value.dtype
            if not dtype.is_floating_point or not shape or shape == (1,):
                return False  # it may be a mask, or stand for a number
            key += Tensor, shape, dtype
        elif kind in SIZE_TYPES:
            key += kind, id(value)
        elif kind in _LISTS:
            key += kind, len(value)
            if not _add_constants(value, key):
                return False
        else:
            return False
    return True
