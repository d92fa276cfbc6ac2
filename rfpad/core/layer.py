"""An op and its arguments, in the one form that histories and the checker read."""

import operator
from typing import Any, NamedTuple

from behavior_versions.errors import quote, suggest

OPS = ("conv", "conv_transpose", "max_pool", "avg_pool", "global_max_pool", "global_avg_pool")
PADDING_NAMES = ("valid", "same", "same_upper", "same_lower", "same_static", "causal")
PADDING_MODES = ("zeros", "reflect", "replicate", "circular")

ARGUMENTS = {
    "conv": ("stride", "padding", "dilation", "groups", "padding_mode"),
    "conv_transpose": ("stride", "padding", "output_padding", "dilation", "groups"),
    "max_pool": ("kernel", "stride", "padding", "dilation", "ceil_mode"),
    "avg_pool": ("kernel", "stride", "padding", "dilation", "ceil_mode", "count_include_pad"),
    "global_max_pool": ("padding",),
    "global_avg_pool": ("padding",),
}
"""What each op takes beside its tensors. A conv's kernel comes from its weight."""

Padding = str | tuple[int, int]
"""One axis's padding: a name other than `"valid"`, or the cells before and after."""


class ArgumentError(ValueError):
    """An argument that no op accepts. Readers use `argument` to point at the key."""

    def __init__(self, argument: str, problem: str = "") -> None:
        # One message, because pickle and Keras rebuild an error from its first argument alone.
        super().__init__(f"{argument} {problem}".rstrip())
        self.argument, self.problem = argument, problem


class Window(NamedTuple):
    """The window of one axis."""

    kernel: int
    stride: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        """The number of cells from the first one that is read to the last."""
        return (self.kernel - 1) * self.dilation + 1


class OnnxNode(NamedTuple):
    """The facts about an ONNX node, beside its window, by which a runtime chooses its kernel."""

    opset: int
    sizes: tuple[int | None, ...]
    """The input's spatial sizes. `None` stands for a size that the file leaves open."""
    channels: int | None = None
    is_plain: bool | None = True
    """It takes float32 or float16 and asks for no indices. `None` if the type is not known."""
    is_blocked: bool = False
    """The runtime has moved it to a layout that keeps the channels in blocks."""
    zeros_added: int | None = None
    """For a pool after a `Pad` node, the most zeros that this adds to one end of an axis."""
    is_nonnegative: bool = False
    """Its input, with those zeros, is certain to have no cell below 0."""
    least_sizes: tuple[int, ...] = ()
    """After a `Pad` node, the least size that each spatial axis can have."""


class Layer(NamedTuple):
    """A conv or pool with its arguments spelt out for each axis. A history's `plan` gets one.

    A global pool has no windows.

    Example:
        >>> layer = Layer("max_pool", windows=(Window(kernel=3, stride=2),), padding=("same",))
        >>> layer.rank, layer.kernel, layer.stride
        (1, (3,), (2,))
    """

    op: str
    windows: tuple[Window, ...]
    padding: tuple[Padding, ...]
    ceil_mode: bool = False
    count_include_pad: bool | None = None
    padding_mode: str = "zeros"
    output_padding: tuple[int, ...] = ()
    groups: int = 1
    onnx: OnnxNode | None = None
    """Set for a layer that was read from an ONNX file."""

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.padding)

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(window.kernel for window in self.windows)

    @property
    def stride(self) -> tuple[int, ...]:
        return tuple(window.stride for window in self.windows)

    @property
    def dilation(self) -> tuple[int, ...]:
        return tuple(window.dilation for window in self.windows)

    def arguments(self) -> dict[str, Any]:
        """Return the keyword arguments with which the op runs this layer, as JSON values."""
        values = {name: getattr(self, name) for name in ARGUMENTS[self.op]}
        values["padding"] = _spell(self.padding)
        return {k: list(v) if isinstance(v, tuple) else v for k, v in values.items()}


def describe(
    op: str,
    rank: int,
    *,
    kernel: Any = None,
    stride: Any = None,
    padding: Any = "valid",
    dilation: Any = 1,
    ceil_mode: Any = False,
    count_include_pad: Any = None,
    padding_mode: Any = "zeros",
    output_padding: Any = 0,
    groups: Any = 1,
) -> Layer:
    """Validate an op's arguments as users write them, and spell them out for `rank` axes."""
    if op not in OPS:
        raise ArgumentError("op", f"{quote(op)} is unknown. {suggest(str(op), OPS)}")
    pads = tuple(_padding(each) for each in _per_axis("padding", padding, rank))
    named = any(isinstance(each, str) for each in pads)
    if op.startswith("global"):
        if named:
            raise ArgumentError("padding", f"of a global pool is {quote(padding)}. Use numbers.")
        return Layer(op, (), pads)

    kernels = _counts("kernel", kernel, rank)
    if stride is None:
        stride = kernels if op.endswith("pool") else 1
    strides, dilations = _counts("stride", stride, rank), _counts("dilation", dilation, rank)
    windows = tuple(Window(*each) for each in zip(kernels, strides, dilations, strict=True))
    if op.endswith("pool"):
        if count_include_pad is not None:
            count_include_pad = _switch("count_include_pad", count_include_pad)
        return Layer(op, windows, pads, _switch("ceil_mode", ceil_mode), count_include_pad)

    groups = _count("groups", groups)
    if op == "conv":
        mode = _name("padding_mode", padding_mode, PADDING_MODES)
        return Layer(op, windows, pads, padding_mode=mode, groups=groups)
    extra = _counts("output_padding", output_padding, rank, least=0)
    for cells, pad in zip(extra, pads, strict=True):
        if cells and isinstance(pad, str):
            raise ArgumentError(
                "output_padding",
                f'is {cells}, but padding "{pad}" already fixes the output\'s size. '
                "Leave it at 0, or give the padding in numbers.",
            )
    return Layer(op, windows, pads, output_padding=extra, groups=groups)


def _per_axis(argument: str, value: Any, rank: int) -> tuple[Any, ...]:
    if not isinstance(value, (int, str, list, tuple)) and getattr(value, "ndim", 0) > 0:
        value = value.tolist()
    if not isinstance(value, (list, tuple)):
        return (value,) * rank
    if len(value) != rank:
        hint = " One uneven axis is written [(before, after)]." if argument == "padding" else ""
        raise ArgumentError(
            argument,
            f"has {len(value)} values for {rank} spatial {'axis' if rank == 1 else 'axes'}. "
            f"Give one for all axes, or one for each.{hint}",
        )
    return tuple(value)


def _counts(argument: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    return tuple(_count(argument, each, least) for each in _per_axis(argument, value, rank))


def _count(argument: str, value: Any, least: int = 1) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least:
        raise ArgumentError(argument, f"is {quote(value)}. Use a whole number of {least} or more.")
    return number


def _switch(argument: str, value: Any) -> bool:
    if value not in (False, True):
        raise ArgumentError(argument, f"is {quote(value)}. Use true or false.")
    return bool(value)


def _name(argument: str, value: Any, known: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value.lower() not in known:
        raise ArgumentError(argument, f"{quote(value)} is unknown. {suggest(quote(value), known)}")
    return value.lower()


def _padding(value: Any) -> Padding:
    if isinstance(value, str):
        name = _name("padding", value, PADDING_NAMES)
        return (0, 0) if name == "valid" else name
    pair = value if isinstance(value, (list, tuple)) else (value, value)
    if len(pair) != 2:
        raise ArgumentError("padding", f"of one axis is {quote(value)}. Use (before, after).")
    return _count("padding", pair[0], least=0), _count("padding", pair[1], least=0)


def _spell(padding: tuple[Padding, ...]) -> Any:
    if len(set(padding)) == 1 and isinstance(padding[0], str):
        return padding[0]
    if set(padding) == {(0, 0)}:
        return "valid"
    return [p if isinstance(p, str) else p[0] if p[0] == p[1] else list(p) for p in padding]
