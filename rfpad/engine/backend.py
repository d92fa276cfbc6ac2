"""What the engine asks of a backend, and which backend a tensor belongs to."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
Tensor = Any
Counts = Sequence[int]
Pads = Sequence[tuple[Any, Any]]
Box = tuple[int, int, tuple[int, ...]]
"""A sequence's cells: its row, its start on the first spatial axis, and its lengths."""


class Cutter(Hashable, Protocol):
    """Moves boxes of cells in eager code. Boxes come in order, and each row holds one or more."""

    CALL_COST: float
    """Starting a kernel once more. Costs are rough nanoseconds on one core."""
    TAP_COST: float
    """Each cell that a pool's window reads."""
    BLANK_COST: float
    """Each cell of a tensor that is given to `blank`."""

    def move_cost(self, boxes: int, axes: int) -> float:
        """The part of moving boxes that does not grow with their size."""

    def rearrange(
        self,
        x: Tensor,
        sources: Sequence[Box],
        targets: Sequence[Box],
        extent: Counts,
        value: Any,
        through: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """A new tensor with each source at its target, and `value` elsewhere.

        `extent` is its number of rows, and the sizes of the ragged axes. On the way, each source
        may go `through` a function, as a batch of one.
        """

    def blank(self, y: Tensor, boxes: Sequence[Box]) -> Tensor:
        """Zeros outside the boxes. `y` may be overwritten."""

    def replace(self, x: Tensor, mask: Any, value: Any) -> Tensor:
        """`value` where a NumPy array is true."""

    def clear(self, y: Tensor, mask: Any) -> Tensor:
        """Zeros where a NumPy array is true. `y` may be overwritten."""

    def is_recorded(self, x: Tensor) -> bool:
        """Whether someone may ask for this tensor's gradient."""


class Backend(Protocol):
    """A package of plain functions, which know no version, flag or length.

    Kernels take tensors in the backend's own layout. Their `pads` are never negative, and leave
    room for at least one window. Sizes and pads may be symbolic while code is traced.
    """

    @property
    def CHANNELS_LAST(self) -> bool: ...

    def is_tracing(self) -> bool:
        """Whether a graph is being recorded, so that no value can be read."""

    def is_compiling(self) -> bool:
        """Whether the Python code itself is being compiled, so that it may have no side effects."""

    def is_recomputing(self) -> bool:
        """Whether this call is part of a backward pass."""

    def autocasts(self, x: Tensor) -> bool:
        """Whether the framework picks a conv's dtype, so that its inputs' dtypes may differ."""

    def conv_dtype(self, x: Tensor) -> str:
        """The dtype in which a conv of `x` runs: its own, or the one that autocast picks."""

    def cutter(self, x: Tensor) -> Cutter | None:
        """`None` unless `x` is a plain tensor in the host's memory."""

    def as_tensor(self, value: Any, like: Tensor) -> Tensor:
        """A list takes the dtype of `like`; an array keeps its own."""

    def as_lengths(self, value: Any) -> Tensor:
        """A tensor of whatever dtype the values have, on the device where they are."""

    def as_index(self, value: Any, like: Tensor) -> Tensor:
        """Integers in the dtype of `arange`, on the device of `like`."""

    def to_list(self, x: Tensor) -> Any:
        """The values, or `None` where there are none to read."""

    def shape(self, x: Tensor) -> tuple[Any, ...]: ...
    def dtype(self, x: Tensor) -> str: ...
    def lowest(self, x: Tensor) -> float: ...

    def excess(self, n: Any) -> Any:
        """`max(n, 0)` for a size; a plain 0 wherever the framework can tell."""

    def arange(self, n: Any, like: Tensor) -> Tensor: ...
    def cast(self, x: Tensor, dtype: str) -> Tensor: ...
    def clip(self, x: Tensor, low: Any, high: Any = None) -> Tensor: ...
    def reshape(self, x: Tensor, shape: Sequence[Any]) -> Tensor: ...
    def permute(self, x: Tensor, order: Counts) -> Tensor: ...
    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor: ...
    def where(self, condition: Tensor, x: Tensor, other: Any) -> Tensor: ...
    def round(self, x: Tensor) -> Tensor: ...

    def total(self, x: Tensor, axes: Counts) -> Tensor:
        """The sum over some axes, which stay."""

    def pad(self, x: Tensor, pads: Pads, value: float) -> Tensor:
        """Pad the spatial axes."""

    def crop(self, x: Tensor, axis: int, start: int, size: Any) -> Tensor: ...

    def take(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        """Pick cells of an axis, by an index `[cells]` or `[batch, cells]`."""

    def conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Counts,
        dilation: Counts,
        groups: int,
        pads: Pads,
    ) -> Tensor: ...

    def conv_transpose(
        self, x: Tensor, weight: Tensor, stride: Counts, dilation: Counts, groups: int
    ) -> Tensor:
        """The full result, uncropped."""

    def max_pool(
        self, x: Tensor, kernel: Counts, stride: Counts, dilation: Counts, pads: Pads
    ) -> Tensor:
        """Padding never wins."""

    def sum_pool(
        self, x: Tensor, kernel: Counts, stride: Counts, dilation: Counts, pads: Pads
    ) -> Tensor: ...

    def native_mean_pool(
        self, x: Tensor, kernel: Counts, stride: Counts, pads: Pads, count_padding: bool
    ) -> Tensor | None:
        """The mean in one kernel, or `None` where the framework has no such kernel."""

    def global_max(self, x: Tensor) -> Tensor:
        """The max over the spatial axes, which stay and are not empty."""


def unconverted(function: F) -> F:
    """Keep AutoGraph from rewriting a function and all that it calls: none of them needs it."""
    vars(function)["autograph_info__"] = None  # as do_not_convert does, with no TensorFlow import
    return function


def backend_of(x: Tensor) -> Backend:
    """Pick the backend by a tensor's type. A framework that is not imported yet made no tensor."""
    # Import statements, because torch.compile cannot trace importlib.
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
        import rfpad_torch

        return rfpad_torch
    if "numpy" in sys.modules and isinstance(x, sys.modules["numpy"].ndarray):
        import rfpad_numpy

        return rfpad_numpy
    if "tensorflow" in sys.modules and sys.modules["tensorflow"].is_tensor(x):
        import rfpad_tensorflow

        return rfpad_tensorflow
    raise TypeError(
        f"x is a {type(x).__name__}. Pass a NumPy array, a torch tensor or a TensorFlow tensor."
    )
