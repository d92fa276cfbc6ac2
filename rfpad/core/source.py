"""What readers hand to the checker: the layers in sight, and all that is known of their inputs."""

from collections.abc import Mapping
from typing import NamedTuple

from rfpad.core.layer import Layer
from rfpad.histories import Behavior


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


class Source(NamedTuple):
    """A file or a recorded run."""

    path: str
    layers: tuple[FoundLayer, ...]
    origin: str
    """`"config"`, `"onnx"`, `"mxnet"`, `"returnn"` or `"run"`."""
    behavior: Behavior | None = None
    """The source's own behavior, if it names one."""
    pins: Mapping[str, bool] = {}
    """The flags that it sets, those at their default too: an upgrade keeps them."""
    notes: tuple[str, ...] = ()
    """What the report must mention, in whole sentences."""
    doubts: tuple[str, ...] = ()
    """Why no upgrade of this source can be called unchanged, and the way to find out."""
