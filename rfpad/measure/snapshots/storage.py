"""The snapshot file: gzip around JSON lines, with arrays in base64. It holds no pickle.

The first line names the format, and the last is a `RunRecord`.
"""

import collections
import gzip
import json
import os
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import pydantic

from behavior_versions import ConfigError
from behavior_versions.errors import printable
from rfpad.measure.snapshots import format_1
from rfpad.measure.snapshots.encoding import MAGIC
from rfpad.measure.snapshots.records import (
    AnyRecord,
    CallRecord,
    FileRecord,
    PartRecord,
    RunRecord,
    TensorRecord,
    ValuesRecord,
    WeightsRecord,
)

FORMAT = 2
MAX_BYTES = 256 * 2**20
"""Of the lines after decompression. A recording stays below this."""
MAX_LINES = MAX_BYTES // 64
"""A recording's lines are longer than that."""

Tensors = Mapping[str, TensorRecord | None]

_LINE: pydantic.TypeAdapter[AnyRecord] = pydantic.TypeAdapter(
    Annotated[AnyRecord, pydantic.Field(discriminator="record")]
)


def packed(lines: Iterable[bytes]) -> bytes:
    """The content of the file that holds these lines."""
    # Most of it is base64 of floats, in which a search for repetitions only costs time.
    compressor = zlib.compressobj(1, wbits=31, memLevel=9, strategy=zlib.Z_HUFFMAN_ONLY)
    header = compressor.compress(MAGIC + b"%d}\n" % FORMAT)
    return b"".join([header, *map(compressor.compress, lines), compressor.flush()])


@dataclass(eq=False)
class RecordedCall:
    """A call with its tensors looked up, and its place among the other calls."""

    record: CallRecord
    inputs: Tensors
    outputs: Tensors
    weights: dict[str, TensorRecord] = field(default_factory=dict)
    """Its own, and those of its submodules that were not called themselves."""
    parent: "RecordedCall | None" = None
    children: "list[RecordedCall]" = field(default_factory=list)


@dataclass(eq=False)
class ModelRun:
    """An outermost call, and the calls inside it in the order in which they returned."""

    call: RecordedCall
    inner: list[RecordedCall]
    weights: dict[str, TensorRecord]
    steps: "list[ModelRun]" = field(default_factory=list)
    """For a method, the calls of modules that it made."""


class NamedValues(NamedTuple):
    name: str
    values: Tensors


class WrittenFile(NamedTuple):
    record: FileRecord
    values: Tensors


@dataclass
class Snapshot:
    """The content of a snapshot file."""

    format: int
    run: RunRecord
    calls: list[ModelRun] = field(default_factory=list)
    final_weights: list[NamedValues] = field(default_factory=list)
    kept: list[NamedValues] = field(default_factory=list)
    files: list[WrittenFile] = field(default_factory=list)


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
                if not (header := lines.readline(100)).startswith(MAGIC):
                    raise ConfigError(f"{foreign}.")
                if type(version := json.loads(header)["rfpad_snapshot"]) is not int or version < 1:
                    raise ValueError("the format is no number")
                if version > FORMAT:
                    raise ConfigError(
                        f"{name}: this snapshot has format {version}, and this release "
                        f"reads formats up to {FORMAT}. Upgrade rfpad."
                    )
                return _read_records(lines, name, version)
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


def _read_records(lines: gzip.GzipFile, name: str, version: int) -> Snapshot:
    content = lines.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES or content.count(b"\n") > MAX_LINES:
        raise ConfigError(
            f"{name}: this file unpacks to more than {MAX_BYTES // 2**20} MiB or {MAX_LINES:,} "
            "lines, which is more than rfpad ever writes. Take the snapshot again."
        )
    stored = [json.loads(text) for text in content.splitlines()]
    try:
        *records, run = map(_LINE.validate_python, format_1.migrated(stored, version))
        if not isinstance(run, RunRecord):
            raise ValueError("the last record is missing")
        snapshot = Snapshot(version, run)
        part = _Part(snapshot)
        for record in (*records, PartRecord()):
            if isinstance(record, PartRecord):
                part.close()
                part = _Part(snapshot)
            else:
                part.add(record)
    except (LookupError, TypeError, AttributeError):
        raise ValueError("a record refers to something that is missing") from None
    return snapshot


class _Part:
    """Reads the records of one process."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._tensors: list[TensorRecord] = []
        self._tables: list[WeightsRecord] = []
        self._with_weights: list[tuple[ModelRun, int]] = []
        self._inner: dict[int, list[RecordedCall]] = collections.defaultdict(list)
        self._steps: dict[int, list[ModelRun]] = collections.defaultdict(list)
        self._final_weights: dict[int, NamedValues] = {}

    def add(self, record: AnyRecord) -> None:
        if isinstance(record, TensorRecord):
            self._tensors.append(record)
        elif isinstance(record, WeightsRecord):
            self._tables.append(record)
        elif isinstance(record, CallRecord):
            self._add_call(record)
        elif isinstance(record, FileRecord):
            self._snapshot.files.append(WrittenFile(record, self._look_up(record.values)))
        elif not isinstance(record, ValuesRecord):
            raise ValueError("a record is out of place")
        elif record.record == "kept":
            self._snapshot.kept.append(NamedValues(record.name, self._look_up(record.values)))
        else:
            values = self._look_up(record.values)
            self._final_weights[record.order] = NamedValues(record.name, values)

    def close(self) -> None:
        for run, table in self._with_weights:
            self._share_out_weights(run, self._tables[table])
        self._snapshot.final_weights += [each for _, each in sorted(self._final_weights.items())]
        for steps in self._steps.values():  # Their method had not returned when the run ended.
            self._snapshot.calls += steps

    def _look_up(self, numbers: Mapping[str, int | None]) -> Tensors:
        return {path: None if n is None else self._tensors[n] for path, n in numbers.items()}

    def _add_call(self, record: CallRecord) -> None:
        call = RecordedCall(record, self._look_up(record.inputs), self._look_up(record.outputs))
        if record.depth:
            self._inner[record.outermost].append(call)
            return
        number = record.outermost
        run = ModelRun(call, self._inner.pop(number, []), {}, self._steps.pop(number, []))
        latest = {0: call}
        for child in reversed(run.inner):
            child.parent = latest.get(child.record.depth - 1, call)
            child.parent.children.append(child)
            latest[child.record.depth] = child
        if record.weights is not None:
            self._with_weights.append((run, record.weights))  # The table may come later.
        (self._snapshot.calls if record.method is None else self._steps[record.method]).append(run)

    def _share_out_weights(self, run: ModelRun, table: WeightsRecord) -> None:
        owned: dict[str, dict[str, TensorRecord]] = {}
        for call in (*run.inner, run.call):
            call.weights = owned.setdefault(call.record.name, {})
        for module, numbers in table.modules.items():
            user = module
            while user and user not in owned:
                user = user[: max(user.rfind("."), user.rfind("/"), 0)]
            if user in owned:  # The others belong to parts of the model outside this call.
                for name, number in numbers.items():
                    path = f"{module}.{name}".lstrip(".")
                    owned[user][path] = run.weights[path] = self._tensors[number]
