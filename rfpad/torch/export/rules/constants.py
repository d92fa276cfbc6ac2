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
    if name == "add" and y.dtype.is_floating_point and not kwargs:
        for mask in (x for x in args if isinstance(x, Value) and is_mask(x)):
            # Only a mask of -inf, or of the lowest number, leaves a constant behind.
            huge = torch.finfo(y.dtype).min / 2
            lowest = cellwise(cast(b, mask, y.dtype), lambda x: x.where(x < huge, 0))  # noqa: B023
            return expand(b, lowest, y.shape)
    return None


def _is_constant(x: Any) -> bool:
    return not isinstance(x, Value) or not x.sources & (Sources.INPUT | Sources.DRAWS)


def _padded_cells(b: Builder, x: Any, dtype: torch.dtype) -> Value:
    if not isinstance(x, Value):
        return scalar(b, x, dtype)
    return cast(b, (x if _is_constant(x) else padding_of(x)) or scalar(b, 0, dtype), dtype)
