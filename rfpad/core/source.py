"""What readers hand to the checker: the layers in sight, and all that is known of their inputs."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from behavior_versions import Behavior, Flag
from rfpad.core.layer import Layer


class Inputs(NamedTuple):
    """The inputs that a layer can get."""

    sizes: tuple[int | None, ...]
    """Each spatial axis's size; `None` is any size."""
    ragged: int = 0
    """How many of the first axes may have lengths."""
    nonnegative: bool = False
    """It is certain that no cell is below 0."""
    unsaid: frozenset[str] = frozenset()
    """What a config could state and does not: `size`, `nonnegative`, whether it has `lengths`, and
    how many axes are `ragged`."""


class Unreadable(NamedTuple):
    """A layer that a reader saw and could not understand."""

    reason: str
    """Why not, and the way to find out, in whole sentences."""


class FoundLayer(NamedTuple):
    """One conv or pool of a source."""

    name: str
    op: str
    layer: Layer | Unreadable
    inputs: Inputs = Inputs(())
    line: int | None = None
    file: str | None = None
    """Where `line` is, if that is not the source itself."""


class OnnxFile(NamedTuple):
    """The facts about an ONNX file by which a runtime decides whether it can load it."""

    ir_version: int
    opsets: tuple[tuple[str, int], ...]
    """Each domain that the model or one of its functions imports, with its version."""
    may_convolve_int8: bool
    """A `ConvInteger` node has an input that is not known to be uint8."""


class Source(NamedTuple):
    """A file or a recorded run."""

    path: str
    layers: tuple[FoundLayer, ...]
    origin: str
    """`"config"`, `"onnx"`, `"mxnet"`, `"returnn"` or `"run"`."""
    behavior: Behavior | None = None
    """The source's own behavior, if it names one."""
    pins: Mapping[str, Any] = {}
    """The flags that it sets, those at their default too: an upgrade keeps them."""
    notes: tuple[str, ...] = ()
    """What the report must mention, in whole sentences."""
    doubts: tuple[str, ...] = ()
    """Why no upgrade of this source can be called unchanged, and the way to find out."""
    ruled_out: Collection[str] = ()
    """The flags that cannot matter to this source. They need no proof and no pin."""
    unpinnable: Mapping[str, str] = {}
    """The flags that this file has no place for, each with the step that keeps the old result."""
    pinnable: Collection[str] = ()
    """The flags that this file can pin although their declaration has a `keep`."""
    other_histories: tuple[str, ...] = ()
    """The other toolkits whose settings the file holds too."""
    owners: tuple[type[Behavior], ...] = ()
    """For a config, the toolkit that it is for. There are several if it does not say."""
    other_ops: frozenset[str] = frozenset()
    """The ops of a graph that are neither its layers nor among its doubts."""
    onnx: OnnxFile | None = None

    def notes_on_other_histories(self) -> list[str]:
        """Tell the user how to reach the settings of the other toolkits."""
        return [
            f"The file also has settings of {name}. For those, give --to {name}:latest."
            for name in self.other_histories
        ]

    def step_for(self, flag: Flag) -> str | None:
        """Return what keeps a flag's old result, if no pin in this source can."""
        return self.unpinnable.get(flag.name) or (None if flag.name in self.pinnable else flag.keep)
