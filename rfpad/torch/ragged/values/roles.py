"""Tells which results are masks, or were just masked. Those keep the stock model's padding."""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Role(enum.Enum):
    PLAIN = enum.auto()
    """It comes from the arguments or from sizes, through no layer."""
    FEATURES = enum.auto()
    """It has been through a layer."""
    MASK = enum.auto()
    MASKED = enum.auto()
    """The last op may have set its padded cells to a constant other than 0."""


_KEEPS_CELLS = frozenset(
    """
    transpose swapaxes swapdims permute movedim moveaxis t T mT squeeze unsqueeze flatten ravel
    unflatten view reshape view_as reshape_as expand expand_as broadcast_to repeat tile contiguous
    repeat_interleave clone detach data to type type_as float double half bfloat16 long int cpu cuda
    getitem select narrow index_select split chunk unbind pad
    """.split()  # noqa: SIM905
)
_FILLS = frozenset({"masked_fill", "where", "setitem", "assign", "index_put"})
_SUMS = frozenset({"add", "radd", "iadd", "sub", "rsub", "isub"})


def role_after(
    name: str, args: Sequence[Any], operands: Sequence[tuple[Tensor, Role]], result: Tensor
) -> Role:
    """The role of an op's result. `operands` has each tensor among its arguments, with its role."""
    name, is_bool = name.strip("_"), result.dtype is torch.bool
    if name.startswith("new_") or name.endswith("_like"):
        operands = ()
    roles = [role for _, role in operands]
    if name in _KEEPS_CELLS and roles and not is_bool:
        return Role.FEATURES if isinstance(operands[0][0], nn.Parameter) else roles[0]
    if "dropout" in name:
        return Role.FEATURES
    if name == "pad_packed_sequence" and len(args) > 3 and args[3]:
        return Role.MASKED
    is_computed = Role.FEATURES in roles or Role.MASKED in roles
    is_computed = is_computed or any(isinstance(tensor, nn.Parameter) for tensor, _ in operands)
    if is_bool:
        return Role.FEATURES if is_computed and Role.MASK not in roles else Role.MASK
    if Role.MASK in roles:
        others = [role for tensor, role in operands if role is not Role.MASK and tensor.dim()]
        if not others and not is_computed:
            return Role.MASK
        is_zero = any(type(arg) in (int, float) and arg == 0 for arg in args[1:])
        is_filled = name in _FILLS and (not is_zero or Role.MASKED in roles)
        is_biased = name in _SUMS and result.dtype.is_floating_point
        if is_filled or is_biased:
            return Role.MASKED
    if name in _SUMS and Role.MASKED in roles and len(roles) > 1:
        return Role.MASKED  # such as scores plus a bias that holds -inf on the padding
    if name in ("cat", "concat", "stack") and set(roles) == {Role.MASKED}:
        return Role.MASKED
    return Role.FEATURES if is_computed else Role.PLAIN
