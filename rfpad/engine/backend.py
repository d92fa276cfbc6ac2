"""What the engine asks of a backend, and which backend a tensor belongs to."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
Tensor = Any
Counts = Sequence[int]
Pads = Sequence[tuple[Any, Any]]
Region = tuple[int, int, tuple[int, ...]]
"""The cells of one sequence: its row, its start on the first spatial axis, and its lengths."""


class HostOps(Hashable, Protocol):
    """Eager operations on tensors in the host's memory, which let a strategy skip padding.

    Regions come in the order of their cells, and each row of a tensor holds at least one. Costs
    are rough estimates in nanoseconds on one core.
    """

    CALL_COST: float
    """The cost of starting one more kernel."""
    WINDOW_CELL_COST: float
    """The cost of each cell that a pool's window reads."""
    ZERO_TAILS_COST: float
    """The cost of `zero_tails` for each cell of its tensor."""

    def move_cost(self, regions: int, axes: int) -> float:
        """Estimate the part of the cost of moving regions that does not grow with their size."""

    def copy_regions(
        self,
        x: Tensor,
        sources: Sequence[Region],
        targets: Sequence[Region],
        extent: Counts,
        value: Any,
        through: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Return a new tensor that holds each source region at its target, and `value` elsewhere.

        `extent` is the new tensor's number of rows, followed by the sizes of its ragged axes. If
        `through` is given, it is applied to each source as a batch of one.
        """

    def zero_tails(self, y: Tensor, regions: Sequence[Region]) -> Tensor:
        """Return `y` with zeros outside the regions. This may overwrite `y`."""

    def masked_fill(self, x: Tensor, mask: Tensor, value: Any) -> Tensor:
        """Return a copy of `x` with `value` where the mask is true."""

    def masked_zero(self, y: Tensor, mask: Tensor) -> Tensor:
        """Return `y` with zeros where the mask is true. This may overwrite `y`."""

    def needs_gradient(self, x: Tensor) -> bool:
        """Return whether the gradient of this tensor may be asked for."""

    def from_numpy(self, array: Any) -> Tensor: ...

    def as_table(self, array: Any) -> Any:
        """Convert a NumPy array to the form in which `look_up` is fastest."""

    def look_up(self, table: Any, index: Tensor) -> Tensor | None:
        """Return the rows of a table at these indices, or `None` if one is out of range."""

    def bind_conv(
        self, x: Tensor, weight: Tensor, stride: Counts, dilation: Counts, groups: int, pads: Pads
    ) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """Return `conv` as a function of `(x, weight, bias)`, for tensors shaped like these."""

    def bind_max_pool(
        self, x: Tensor, kernel: Counts, stride: Counts, dilation: Counts, pads: Pads
    ) -> Callable[[Tensor], Tensor]:
        """Return `max_pool` as a function of `x`, for tensors shaped like this one."""


class Backend(Protocol):
    """A package of plain functions that know nothing of versions, flags or lengths.

    Kernels take tensors in the backend's own layout. Their `pads` are never negative, and leave
    room for at least one window. Sizes and pads may be symbolic while code is traced.
    """

    @property
    def CHANNELS_LAST(self) -> bool: ...

    def is_tracing(self) -> bool:
        """Return whether a graph is being recorded, so that no value can be read."""

    def graph_escape(self) -> Callable[..., Any] | None:
        """Return None, unless a compiler that cannot trace the engine is tracing this code.

        Then return `escape`, so that `escape(function, *args)` runs outside the graph.
        """

    def is_compiling(self) -> bool:
        """Return whether the Python code is being compiled, so that it may have no side effects."""

    def checked_lengths(self, lengths: Tensor, size: Any, message: str) -> Tensor:
        """Return traced lengths. The graph raises here, or in `guarded`, if one does not fit."""

    def guarded(self, y: Tensor, lengths: Any, sizes: Sequence[Any], message: str) -> Tensor:
        """Return a traced result. If a length does not fit, the graph raises or makes it NaN."""

    def is_checked_on_device(self, lengths: Tensor) -> bool:
        """Return whether lengths are on an accelerator that itself refuses a bad index."""

    def autocasts(self, x: Tensor) -> bool:
        """Return whether the framework picks a conv's dtype, so that its inputs may differ."""

    def conv_dtype(self, x: Tensor) -> str:
        """Return the dtype in which a conv of `x` runs: its own, or the one that autocast picks."""

    def host_ops(self, x: Tensor) -> HostOps | None:
        """Return the operations for `x`, if it is a plain eager tensor in the host's memory."""

    def signature(self, x: Tensor, weight: Any, bias: Any, lengths: Any) -> Hashable | None:
        """Return the shapes and dtypes of a call's tensors, if `host_ops` can work on them."""

    def as_tensor(self, value: Any, like: Tensor) -> Tensor:
        """Convert a value. A list takes the dtype of `like`, and an array keeps its own."""

    def as_lengths(self, value: Any) -> Tensor:
        """Convert lengths, keeping their dtype and their device."""

    def as_index(self, value: Any, like: Tensor) -> Tensor:
        """Convert integers to the dtype of `arange`, on the device of `like`."""

    def to_list(self, x: Tensor) -> Any:
        """Return the values as nested lists, or `None` if the tensor holds none."""

    def shape(self, x: Tensor) -> tuple[Any, ...]: ...
    def dtype(self, x: Tensor) -> str: ...
    def lowest(self, x: Tensor) -> float: ...

    def excess(self, n: Any) -> Any:
        """Return `max(n, 0)` for a size, as a plain 0 if the framework can tell that it is."""

    def arange(self, n: Any, like: Tensor) -> Tensor: ...
    def cast(self, x: Tensor, dtype: str) -> Tensor: ...
    def clip(self, x: Tensor, low: Any, high: Any = None) -> Tensor: ...
    def reshape(self, x: Tensor, shape: Sequence[Any]) -> Tensor: ...
    def permute(self, x: Tensor, order: Counts) -> Tensor: ...
    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor: ...
    def where(self, condition: Tensor, x: Tensor, other: Any) -> Tensor: ...
    def round(self, x: Tensor) -> Tensor: ...

    def total(self, x: Tensor, axes: Counts) -> Tensor:
        """Sum over some axes, and keep them with size 1."""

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
        """Return the full result, with nothing cropped."""

    def max_pool(
        self, x: Tensor, kernel: Counts, stride: Counts, dilation: Counts, pads: Pads
    ) -> Tensor:
        """Take the maximum of each window, ignoring the padding."""

    def sum_pool(
        self, x: Tensor, kernel: Counts, stride: Counts, dilation: Counts, pads: Pads
    ) -> Tensor: ...

    def native_mean_pool(
        self, x: Tensor, kernel: Counts, stride: Counts, pads: Pads, count_padding: bool
    ) -> Tensor | None:
        """Take the means with one kernel, or return `None` if the framework has no such kernel."""

    def global_max(self, x: Tensor) -> Tensor:
        """Take the maximum over the spatial axes, which are not empty, and keep them."""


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
