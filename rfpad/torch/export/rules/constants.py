"""Finds the results whose padded cells the model has just set, as `masked_fill` does."""

from collections.abc import Sequence
from typing import Any

import torch

from rfpad.torch.export.graph import Builder, Value
from rfpad.torch.export.provenance import Sources, is_mask
from rfpad.torch.export.rules.elementwise import cast, cellwise, combine, scalar
from rfpad.torch.export.rules.registry import RULES, find, name_of
from rfpad.torch.export.rules.shapes import expand

_MOVES = "alias clone contiguous detach to _to_copy type_as permute view reshape _unsafe_view"
_KEEP_CELLS = frozenset([*_MOVES.split(), "expand", "slice", "select"])


def padding_of(x: Value) -> Value | None:
    """The value whose cells, as the stock model computes them, are the padding of `x`."""
    return x if is_mask(x) else x.padding


def padding_after(b: Builder, y: Value, args: Sequence[Any], kwargs: Any) -> Value | None:
    """Do to the padding of its operands what the running op has just done to their real cells."""
    name = name_of(b.op)
    if not y.ragged() or is_mask(y):
        return None
    if name in _KEEP_CELLS and (padding := padding_of(args[0])) is not None:
        return find(RULES, b.op)(b, padding, *args[1:], **kwargs)  # type: ignore[no-any-return]
    if name == "where" and len(args) == 3:
        condition, *choices = args
        is_set = is_mask(condition) and any(map(_is_constant, choices))
        was_set = any(isinstance(x, Value) and padding_of(x) for x in choices)
        if is_set or (was_set and (is_mask(condition) or not condition.sources)):
            cells = [_padded_cells(b, x, y.dtype) for x in choices]
            where = torch.ops.aten.where.self
            return expand(b, combine(b, where, [condition, *cells], {}, y.dtype), y.shape)
    masks = [x for x in args if isinstance(x, Value) and is_mask(x)]
    if name == "mul" and masks:
        y.multiplied_by = masks[0]
    if name in ("add", "sub") and masks and y.dtype.is_floating_point and not kwargs:
        return expand(b, _after_sum(b, name, args, masks[0], y.dtype), y.shape)
    return None


def _after_sum(b: Builder, name: str, args: Sequence[Any], mask: Value, dtype: Any) -> Value:
    """A mask leaves a constant behind where it is huge, or where the other term was set to 0."""
    other = args[0] if mask is args[1] else args[1]
    sign, huge = -1 if name == "sub" and mask is args[1] else 1, 10 / torch.finfo(dtype).eps
    term = cellwise(cast(b, mask, dtype), lambda x: x * sign)
    padding = cellwise(term, lambda x: x.where(x < -huge, 0))
    if (factor := getattr(other, "multiplied_by", None)) is None:
        return padding
    is_zero = cellwise(factor, lambda x: x == 0, torch.bool)
    return combine(b, torch.ops.aten.where.self, [is_zero, term, padding], {}, dtype)


def _is_constant(x: Any) -> bool:
    return not isinstance(x, Value) or not x.sources & (Sources.INPUT | Sources.DRAWS)


def _padded_cells(b: Builder, x: Any, dtype: torch.dtype) -> Value:
    if not isinstance(x, Value):
        return scalar(b, x, dtype)
    return cast(b, (x if _is_constant(x) else padding_of(x)) or scalar(b, 0, dtype), dtype)
