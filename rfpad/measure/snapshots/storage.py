"""The snapshot file: gzip around JSON lines, with arrays in base64. It holds no pickle.

The first line names the format, and the last is a `RunRecord`. Between them stand tensors, tables
of weights and calls, each before the first line that refers to it by its number.
"""

import base64
import gzip
import json
import os
import zlib
from dataclasses import dataclass, field
from typing import IO, Annotated, Any, Literal

import numpy as np
import pydantic
from pydantic import Field, NonNegativeInt

from behavior_versions import ConfigError
from behavior_versions.errors import printable
from rfpad.measure.snapshots.summary import Summary

FORMAT = 1
MAX_BYTES = 128 * 2**20
"""Of the lines after decompression. A recording stays well below this."""
MAX_LINES = 1_000_000

_MAGIC = b'{"rfpad_snapshot":'
_Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Record(pydantic.BaseModel, extra="forbid", frozen=True):
    pass


def _decode_summary(stored: Any) -> Summary:
    if isinstance(stored, Summary):
        return stored
    digest, norm, dtype, *arrays, outliers, size = _STORED_SUMMARY.validate_python(stored)
    sample, sketch = (
        np.frombuffer(base64.b64decode(each, validate=True), dtype) for each in arrays
    )
    if not (
        np.isfinite(sample).all() and np.isfinite(sketch).all() and sample.size >= bool(sketch.size)
    ):
        raise ValueError("a summary holds numbers that no tensor gives")
    return Summary(digest, norm, sample, sketch, outliers, size)


def _encode_summary(summary: Summary) -> list[Any]:
    dtype = f"<f{summary.sample.itemsize}"
    arrays = (
        base64.b64encode(a.astype(dtype).data).decode() for a in (summary.sample, summary.sketch)
    )
    return [summary.digest, summary.norm, dtype, *arrays, summary.outliers, summary.outlier_size]


_STORED_SUMMARY: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(
    tuple[str, _Size, Literal["<f4", "<f8"], str, str, str, _Size]
)
_StoredSummary = Annotated[
    Summary, pydantic.PlainValidator(_decode_summary), pydantic.PlainSerializer(_encode_summary)
]


class TensorRecord(_Record, frozen=True):
    record: Literal["tensor"] = "tensor"
    shape: tuple[Annotated[int, Field(ge=0, lt=2**48)], ...] = Field(max_length=16)
    dtype: str
    whole: _StoredSummary
    mask: str | None = None
    """A digest of which cells are real, if some are padding."""
    real: _StoredSummary | None = None
    """The summary of the real cells."""


class WeightsRecord(_Record, frozen=True):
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
    inputs: dict[str, NonNegativeInt | None]
    outputs: dict[str, NonNegativeInt | None]
    """The tensor at each path, or None for an object that could not be read."""
    options: dict[str, str] = {}
    weights: NonNegativeInt | None = None
    is_padded: bool = False
    is_brief: bool = False
    """Whether inner calls were left out to bound the file's size."""
    is_method: bool = False
    """Whether this is a method such as `generate`, of which only the result is known."""


class RunRecord(_Record, frozen=True):
    record: Literal["run"] = "run"
    packages: dict[str, str]
    behaviors: list[str]
    doubts: list[str]
    is_threaded: bool
    """Whether several threads called modules, so that the order of the calls means nothing."""
    further_calls: NonNegativeInt
    further_digest: str
    """Of the outputs of the outermost calls for which the file had no room."""


AnyRecord = TensorRecord | WeightsRecord | CallRecord | RunRecord
_LINE: pydantic.TypeAdapter[AnyRecord] = pydantic.TypeAdapter(
    Annotated[AnyRecord, Field(discriminator="record")]
)


class SnapshotWriter:
    """Writes records as they come, so that memory does not grow with the run."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._compressor = zlib.compressobj(level=1, wbits=31)  # gzip, with no name or date
        self.size = 0
        self._add(_MAGIC + b"%d}" % FORMAT)

    def write(self, record: AnyRecord) -> None:
        fields = {"record": record.record} | record.model_dump(exclude_defaults=True)
        self._add(json.dumps(fields, separators=(",", ":")).encode())
        if isinstance(record, RunRecord):
            self._file.write(self._compressor.flush())

    def _add(self, line: bytes) -> None:
        self.size += len(line) + 1
        self._file.write(self._compressor.compress(line + b"\n"))
        self._file.flush()  # A forked child would write the buffer's content a second time.


@dataclass
class Snapshot:
    """The content of a snapshot file."""

    run: RunRecord
    tensors: list[TensorRecord] = field(default_factory=list)
    weights: list[WeightsRecord] = field(default_factory=list)
    calls: list[CallRecord] = field(default_factory=list)


def read_snapshot(path: str | os.PathLike[str]) -> Snapshot:
    """Read a snapshot, or raise `ConfigError`."""
    name = printable(os.fsdecode(path))
    foreign = (
        f"{name}: this is no rfpad snapshot. Make one with `rfpad snapshot --output FILE SCRIPT`"
    )
    try:
        with open(path, "rb") as file:
            start = file.peek(64)
            if start.startswith(b"version https://git-lfs"):
                raise ConfigError(f"{name}: this is a Git LFS pointer. Run `git lfs pull`.")
            if not start.startswith(b"\x1f\x8b"):
                raise ConfigError(f"{foreign}.")
            with gzip.open(file) as lines:
                if not (header := lines.readline(100)).startswith(_MAGIC):
                    raise ConfigError(f"{foreign}.")
                if (version := json.loads(header)["rfpad_snapshot"]) != FORMAT:
                    if type(version) is not int:
                        raise ValueError("the format is no number")
                    raise ConfigError(
                        f"{name}: this snapshot has format {version}, and this release "
                        f"reads format {FORMAT}. Upgrade rfpad."
                    )
                return _read_records(lines, name)
    except ConfigError:
        raise
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError, RecursionError):
        raise ConfigError(
            f"{name}: this snapshot is damaged or cut short. Copy it again as a binary file, or "
            "take it again with `rfpad snapshot`."
        ) from None
    except OSError as error:
        raise ConfigError(
            f"{name}: cannot be read: {error.strerror}. Name a file that `rfpad snapshot` wrote."
        ) from None


def _read_records(lines: gzip.GzipFile, name: str) -> Snapshot:
    content = lines.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES or content.count(b"\n") > MAX_LINES:
        raise ConfigError(
            f"{name}: this file unpacks to more than {MAX_BYTES // 2**20} MiB or {MAX_LINES:,} "
            "lines, which is more than rfpad ever writes. Take the snapshot again."
        )
    *records, run = (_LINE.validate_python(json.loads(line)) for line in content.splitlines())
    if not isinstance(run, RunRecord):
        raise ValueError("the last record is missing")
    snapshot = Snapshot(run)
    for record in records:
        used: list[int | None] = []
        if isinstance(record, TensorRecord):
            snapshot.tensors.append(record)
        elif isinstance(record, WeightsRecord):
            used = [number for own in record.modules.values() for number in own.values()]
            snapshot.weights.append(record)
        elif isinstance(record, CallRecord) and (
            record.weights is None or record.weights < len(snapshot.weights)
        ):
            used = [*record.inputs.values(), *record.outputs.values()]
            snapshot.calls.append(record)
        else:
            raise ValueError("a record is out of place")
        if any(number is not None and number >= len(snapshot.tensors) for number in used):
            raise ValueError("a record refers to a tensor that is missing")
    return snapshot
