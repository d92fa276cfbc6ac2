"""The lines of a snapshot file. Each refers to earlier tensors and tables by their numbers."""

import base64
import math
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from pydantic import Field, NonNegativeInt

from rfpad.measure.frameworks.base import Array
from rfpad.measure.snapshots.axes import Order, grid_shape, natural_order
from rfpad.measure.snapshots.summary import Summary

_Numbers = dict[str, NonNegativeInt | None]
_Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_FloatType = Literal["<f4", "<f8"]
_FORMAT_1_SUMMARY: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(
    tuple[str, _Size, _FloatType, str, str, str, _Size]
)


class _Record(pydantic.BaseModel, extra="forbid", frozen=True):
    pass


class _SummaryFields(_Record, frozen=True):
    digest: str
    dtype: _FloatType = "<f4"
    sample: str = ""
    sketch: str = ""
    outliers: tuple[str, _Size] | None = None
    exact: str = ""
    compressed: dict[int, str] = {}


def _decode_grid(stored: Any) -> Array:
    return _decoded(stored, "<f4")


def _decoded(text: str, dtype: str) -> Array:
    return np.frombuffer(base64.b64decode(text, validate=True), dtype)


def _decode_summary(stored: Any) -> Summary:
    if isinstance(stored, list):
        digest, _, dtype, sample, sketch, *outliers = _FORMAT_1_SUMMARY.validate_python(stored)
        arrays = _decoded(sample, dtype), _decoded(sketch, dtype)
        summary = Summary(digest, *arrays, *outliers)._replace(is_clipped=True)
    else:
        fields = _SummaryFields.model_validate(stored)
        arrays = _decoded(fields.sample, fields.dtype), _decoded(fields.sketch, fields.dtype)
        summary = Summary(fields.digest, *arrays, *(fields.outliers or ()))._replace(
            exact=fields.exact,
            compressed={power: _decoded(text, "<f8") for power, text in fields.compressed.items()},
        )
    sketches = [summary.sketch, *summary.compressed.values()]
    if summary.sample.size < bool(summary.sketch.size) or not all(
        each.size == summary.sketch.size and np.isfinite(each).all() for each in sketches
    ):
        raise ValueError("a summary holds numbers that no tensor gives")
    return summary


_StoredSummary = Annotated[Summary, pydantic.PlainValidator(_decode_summary)]


class TensorRecord(_Record, frozen=True):
    record: Literal["tensor"] = "tensor"
    shape: tuple[Annotated[int, Field(ge=0, lt=2**48)], ...] = Field(max_length=64)
    dtype: str
    whole: _StoredSummary
    mask: str | None = None
    """A digest of which cells are real, if the tensor itself knows that some are padding."""
    real: _StoredSummary | None = None
    """The summary of those real cells."""
    by_argument: dict[str, tuple[str, _StoredSummary]] = {}
    """The same two for each argument that would make some cells padding, if it were a mask."""
    turned: tuple[tuple[Order, _StoredSummary], ...] = ()
    """The summary of a large tensor with its axes in other orders."""
    grid: Annotated[Array, pydantic.PlainValidator(_decode_grid)] | None = None
    """The grid of a large weight with several axes."""

    @pydantic.model_validator(mode="after")
    def _fits_its_shape(self) -> Self:
        if any(tuple(sorted(order)) != natural_order(self.shape) for order, _ in self.turned) or (
            self.grid is not None and self.grid.size != math.prod(grid_shape(self.shape))
        ):
            raise ValueError("a tensor's axes do not fit its shape")
        return self


class WeightsRecord(_Record, frozen=True):
    """The weights of a module as a call of it began."""

    record: Literal["weights"] = "weights"
    modules: dict[str, dict[str, NonNegativeInt]]
    """The tensor of each weight, by its module and its name."""


class CallRecord(_Record, frozen=True):
    """Calls stand in the order in which they returned, so the inner ones come first."""

    record: Literal["call"] = "call"
    name: str
    kind: str
    """The module's class."""
    outermost: NonNegativeInt
    """The number of the outermost call that this one is, or is part of."""
    depth: NonNegativeInt
    inputs: _Numbers
    outputs: _Numbers
    options: dict[str, str] = {}
    weights: NonNegativeInt | None = None
    is_brief: bool = False
    """Whether inner calls were left out to bound the file's size."""
    may_draw: bool = True
    """False if the call is known to have drawn no random numbers."""
    is_method: bool = False
    """Whether this is a method such as `generate`. The calls that it made stand before it."""
    method: NonNegativeInt | None = None
    """The `outermost` of the method that made this call."""
    framework: str = ""
    """The package of an outermost call's module. Format 1 does not have it."""
    behavior: str = ""
    """That of one of rfpad's own layers."""


class ValuesRecord(_Record, frozen=True):
    """A model's weights at the end, or a value that the program has handed over."""

    record: Literal["final weights", "kept"]
    name: str
    values: _Numbers
    order: NonNegativeInt = 0


class FileRecord(_Record, frozen=True):
    """A written file. An archive has several parts, and a plain file has one, named `""`."""

    record: Literal["file"] = "file"
    name: str
    argument: str | None = None
    """Which of the program's arguments leads to it, and the rest of its path."""
    digest: str
    texts: dict[str, str] = {}
    values: _Numbers = {}
    unread: dict[str, str] = {}
    """The digest of each part that could not be read."""


class PartRecord(_Record, frozen=True):
    """Another process's records follow. They count their tensors and tables from 0 again."""

    record: Literal["part"] = "part"


class RunRecord(_Record, frozen=True):
    record: Literal["run"] = "run"
    packages: dict[str, str]
    behaviors: list[str]
    doubts: list[str]
    is_threaded: bool
    """Whether several threads or processes called modules, so that their order means nothing."""
    further_calls: NonNegativeInt
    further_digest: str
    """Of the results for which the file had no room."""
    printed: str | None = None
    """None in format 1."""
    random: dict[str, str] = {}
    """For each generator of random numbers, what tells its seed from another."""
    wrote: dict[str, str] = {}
    """The name of each file that the run wrote anywhere, by the stamp that it left it with."""
    read: list[str] = []
    """The stamps of the files that the run read."""


AnyRecord = (
    TensorRecord | WeightsRecord | CallRecord | ValuesRecord | FileRecord | PartRecord | RunRecord
)
