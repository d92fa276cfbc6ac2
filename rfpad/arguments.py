"""The types of the ops' arguments, for type checkers and editors."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypedDict, TypeVar

from rfpad.settings import BehaviorLike


class HasShape(Protocol):
    """A NumPy array, a torch tensor or a TensorFlow tensor."""

    @property
    def shape(self) -> Any: ...


T = TypeVar("T", bound=HasShape)
"""The type of an op's input, which is also that of its result."""

TensorLike = HasShape | Sequence[Any]
LengthsLike = HasShape | Sequence[int] | Sequence[Sequence[int]]
PerAxis = int | Sequence[int]
PaddingName = Literal["valid", "same", "same_upper", "same_lower", "same_static", "causal"]
PaddingLike = PaddingName | int | Sequence[PaddingName | int | Sequence[int]]
PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]


class CommonOptions(TypedDict, total=False):
    padding: PaddingLike
    channels_last: bool
    behavior: BehaviorLike | None


class _ConvOptions(CommonOptions, total=False):
    stride: PerAxis
    dilation: PerAxis
    groups: int


class ConvOptions(_ConvOptions, total=False):
    padding_mode: PaddingMode


class ConvTransposeOptions(_ConvOptions, total=False):
    output_padding: PerAxis


class MaxPoolOptions(CommonOptions, total=False):
    stride: PerAxis | None
    dilation: PerAxis
    ceil_mode: bool


class AvgPoolOptions(MaxPoolOptions, total=False):
    count_include_pad: bool | None
