"""Finds the results whose padded cells the model has just set, as `masked_fill` does."""

from collections.abc import Sequence

import torch

from rfpad.torch.export.graph import Builder, Value
from rfpad.torch.export.provenance import Sources, is_mask
from rfpad.torch.export.rules.elementwise import Operand, Options, cast, cellwise, combine, scalar
from rfpad.torch.export.rules.registry import apply_rule, aten
from rfpad.torch.export.rules.shapes import expand

_KEEP_CELLS = {aten.alias, aten.clone, aten.contiguous, aten.detach, aten.to, aten._to_copy}
_KEEP_CELLS |= {aten.type_as, aten.permute, aten.view, aten.reshape, aten._unsafe_view}
_KEEP_CELLS |= {aten.expand, aten.slice, aten.select}
_SIGNS = {aten.add: 1, aten.sub: -1}


def padding_of(x: Value) -> Value | None:
    """The value whose cells, as the stock model computes them, are the padding of `x`."""
    return x if is_mask(x) else x.padding


def padding_after(b: Builder, y: Value, args: Sequence[Operand], kwargs: Options) -> Value | None:
    """Do to the padding of its operands what the running op has just done to their real cells."""
    op = b.op.overloadpacket
    if not y.ragged() or is_mask(y):
        return None
    if op in _KEEP_CELLS and (padding := padding_of(args[0])) is not None:
        return apply_rule(b, padding, *args[1:], **kwargs)  # type: ignore[no-any-return]
    if op is aten.where and len(args) == 3:
        condition, *choices = args
        is_set = is_mask(condition) and any(map(_is_constant, choices))
        was_set = any(isinstance(x, Value) and padding_of(x) for x in choices)
        if is_set or (was_set and (is_mask(condition) or not condition.sources)):
            cells = [_padded_cells(b, x, y.dtype) for x in choices]
            return expand(b, combine(b, aten.where.self, [condition, *cells], {}, y.dtype), y.shape)
    masks = [x for x in args if isinstance(x, Value) and is_mask(x)]
    if op is aten.mul and masks:
        y.multiplied_by = masks[0]
    if op in _SIGNS and masks and y.dtype.is_floating_point and not kwargs:
        return expand(b, _after_sum(b, _SIGNS[op], args, masks[0], y.dtype), y.shape)
    return None


def _after_sum(
    b: Builder, sign: int, args: Sequence[Operand], mask: Value, dtype: torch.dtype
) -> Value:
    """A mask leaves a constant behind where it is huge, or where the other term was set to 0."""
    other = args[0] if mask is args[1] else args[1]
    sign, huge = sign if mask is args[1] else 1, 10 / torch.finfo(dtype).eps
    term = cellwise(cast(b, mask, dtype), lambda x: x * sign)
    padding = cellwise(term, lambda x: x.where(x < -huge, 0))
    if (factor := getattr(other, "multiplied_by", None)) is None:
        return padding
    is_zero = cellwise(factor, lambda x: x == 0, torch.bool)
    return combine(b, aten.where.self, [is_zero, term, padding], {}, dtype)


def _is_constant(x: Operand) -> bool:
    return not isinstance(x, Value) or not x.sources & (Sources.INPUT | Sources.DRAWS)


def _padded_cells(b: Builder, x: Operand, dtype: torch.dtype) -> Value:
    if not isinstance(x, Value):
        return scalar(b, x, dtype)
    return cast(b, (x if _is_constant(x) else padding_of(x)) or scalar(b, 0, dtype), dtype)
