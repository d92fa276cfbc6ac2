"""What a value was computed from. That decides what the padded cells of a result hold."""

import enum
import functools
import operator
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from rfpad.torch.export.graph import Value


class Sources(enum.Flag):
    """A value with none of these is made from sizes and constants."""

    INPUT = enum.auto()
    WEIGHTS = enum.auto()
    MASK = enum.auto()
    """A comparison of the input, as in `x == 0`, or an argument other than the input."""
    DRAWS = enum.auto()
    """An op that cannot run twice, because it draws numbers or updates statistics."""
    EARLIER_CALL = enum.auto()


NO_SOURCES = Sources(0)


def values_read(name: str, operands: list["Value"]) -> list["Value"]:
    """An op's operands, without those that only lend it their shape or type."""
    if name.startswith("new_") or name.endswith("_like") or name in ("zero", "fill", "copy"):
        return operands[1:]
    return operands[:1] if name.endswith("_as") or name == "to" else operands


def sources_of(dtype: torch.dtype, operands: list["Value"], *, is_repeatable: bool) -> Sources:
    """The sources of an op's result."""
    found = functools.reduce(operator.or_, (x.sources for x in operands), NO_SOURCES)
    found |= NO_SOURCES if is_repeatable else Sources.DRAWS
    if dtype != torch.bool:
        return found & ~Sources.MASK if found & (Sources.INPUT | Sources.WEIGHTS) else found
    if Sources.INPUT in found and Sources.WEIGHTS not in found:
        return found & ~Sources.INPUT | Sources.MASK
    return found


def is_mask(x: "Value") -> bool:
    if x.dtype == torch.bool:
        return Sources.MASK in x.sources and Sources.DRAWS not in x.sources
    return x.sources == Sources.MASK
