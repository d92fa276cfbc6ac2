"""What a recording process needs of the snapshot format. `storage.py` has the rest.

This imports no pydantic, since the program that is recorded may run with any release of it.
"""

import base64
import json
import zlib
from pathlib import Path
from typing import Any

from rfpad.measure.frameworks.base import Array
from rfpad.measure.snapshots.summary import Summary

Numbers = dict[str, int | None]
"""The tensor at each path, or None for an object that could not be read."""

ANY_ARGUMENT = "*"
"""Stands for the masks and lengths of a call, where it does not matter which of them it was."""

MAGIC = b'{"rfpad_snapshot":'
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def is_snapshot(path: Path) -> bool:
    """Whether a file starts as a snapshot does, be it whole or not."""
    try:
        with path.open("rb") as file:
            start = file.read(4096)
        return zlib.decompressobj(wbits=31).decompress(start, len(MAGIC)) == MAGIC
    except (OSError, zlib.error):
        return False


def line(record: str, **fields: Any) -> bytes:
    return _ENCODER.encode({"record": record, **fields}).encode() + b"\n"


def encode_summary(summary: Summary) -> dict[str, Any]:
    fields: dict[str, Any] = {"digest": summary.digest}
    if summary.sample.itemsize == 8:
        fields["dtype"] = "<f8"
    for name, array in (("sample", summary.sample), ("sketch", summary.sketch)):
        if array.size:
            fields[name] = _encoded(array)
    if summary.compressed:
        fields["outliers"] = summary.outliers, summary.outlier_size
        fields["compressed"] = {power: _encoded(each) for power, each in summary.compressed.items()}
    if summary.exact:
        fields["exact"] = summary.exact
    return fields


def encode_grid(grid: Array) -> str:
    return _encoded(grid.astype("<f4", copy=False))


def _encoded(array: Array) -> str:
    return base64.b64encode(array.astype(f"<f{array.itemsize}", copy=False).data).decode()
