"""Writing the records of one process as they come, so that memory does not grow with the run."""

import collections
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rfpad.measure.frameworks.base import Array, CapturedTensor
from rfpad.measure.snapshots.axes import grid_of, other_orders, turned
from rfpad.measure.snapshots.encoding import Numbers, encode_grid, encode_summary, line
from rfpad.measure.snapshots.summary import ACTIVATION_BUCKETS, WEIGHT_BUCKETS, Summary, summarize
from rfpad.measure.values import TEXT, Values

SUMMARIZED_BYTES = 64 * 2**20
"""Past this size of the records, a tensor is only kept as a digest."""
LISTED_BYTES = 96 * 2**20
"""Past this size, all further results go into one digest."""

_MOST_VALUES = 50_000
_REMEMBERED_TENSORS = 4096
_BUFFERED_BYTES = 2**18


class RecordWriter:
    def __init__(self, path: Path) -> None:
        self.size = 0
        self.further_calls, self.further_digest = 0, hashlib.sha256()
        self._path, self._buffer = path, bytearray()
        self._tensor_count = 0
        self._recent: collections.OrderedDict[object, int] = collections.OrderedDict()

    def write(self, record: str, **fields: Any) -> None:
        self._buffer += (text := line(record, **fields))
        # The file is made at once, to show that a process which gets killed had something to say.
        if not self.size or len(self._buffer) > _BUFFERED_BYTES:
            self.flush()
        self.size += len(text)

    def flush(self) -> None:
        if self._buffer:
            with self._path.open("ab") as file:
                file.write(self._buffer)
            self._buffer.clear()

    def has_room_for(self, values: Values) -> bool:
        names = sum(map(len, values))
        return len(values) <= _MOST_VALUES and self.size + 2 * names <= LISTED_BYTES

    def add_to_digest(self, values: Values) -> None:
        """Account for a result that the file has no room for."""
        for path, value in values.items():
            if value is not None:
                summary = summarize(value.array, ACTIVATION_BUCKETS, is_result=True)
                text = f"{path!a}{value.array.shape}{summary.digest}{summary.exact}"
                self.further_digest.update(text.encode())

    def results(
        self, values: Values, buckets: int = ACTIVATION_BUCKETS, *, is_sorted: bool = False
    ) -> Numbers:
        """Write the tensors of a result, and return their numbers."""
        if not self.has_room_for(values):
            self.add_to_digest(values)
            return {"": None} if None in values.values() else {}
        numbers: Numbers = {}
        for path, value in values.items():
            numbers[path] = value and self.tensor(
                value, buckets, is_result=True, is_sorted=is_sorted
            )
            numbers |= self.mask_beside(path, value)
        return numbers

    def mask_beside(self, path: str, value: CapturedTensor | None) -> Numbers:
        """A tensor's own mask is a value too, since it holds the lengths."""
        if value is None or value.mask is None:
            return {}
        return {f"{path}.mask": self.tensor(CapturedTensor(value.mask, "bool"), WEIGHT_BUCKETS)}

    def tensor(
        self,
        value: CapturedTensor,
        buckets: int,
        masks: Mapping[str, Array] | None = None,
        *,
        is_result: bool = False,
        is_sorted: bool = False,
        is_channels_last: bool = False,
    ) -> int:
        """Write a tensor's record, unless an equal one was written lately, and give its number.

        `is_sorted` and `is_channels_last` choose the `other_orders` that it is summarized in.
        """

        def summary_of(cells: Array) -> Summary:
            summary = summarize(cells, buckets, is_result=is_result)
            is_kept = value.dtype != TEXT and self.size <= SUMMARIZED_BYTES
            return summary if is_kept else Summary(summary.digest, exact=summary.exact)

        def real_part(mask: Array) -> dict[str, Any]:
            return encode_summary(summary_of(np.where(mask, value.array, 0)))

        masks, whole = masks or {}, summary_of(value.array)
        own = None if value.mask is None or value.mask.all() else value.mask
        digests = {name: _mask_digest(mask) for name, mask in masks.items()}
        shape, is_large = value.array.shape, bool(whole.sketch.size)
        orders = other_orders(
            shape, is_sorted=is_sorted and is_large, is_channels_last=is_channels_last and is_large
        )
        cells = shape, value.dtype, whole.digest, whole.exact, bool(whole.compressed)
        key = *cells, orders, None if own is None else _mask_digest(own), *digests.items()
        if key not in self._recent:
            fields: dict[str, Any] = {"whole": encode_summary(whole)}
            if own is not None:
                fields.update(mask=_mask_digest(own), real=real_part(own))
            if masks:
                fields["by_argument"] = {n: (digests[n], real_part(masks[n])) for n in masks}
            if orders:
                summaries = (encode_summary(summary_of(turned(value.array, o))) for o in orders)
                fields["turned"] = list(zip(orders, summaries, strict=True))
            if is_large and buckets == WEIGHT_BUCKETS and len(shape) > 1 and "float" in value.dtype:
                fields["grid"] = encode_grid(grid_of(value.array))
            self.write("tensor", shape=shape, dtype=value.dtype, **fields)
            self._recent[key] = self._tensor_count
            self._tensor_count += 1
            if len(self._recent) > _REMEMBERED_TENSORS:
                self._recent.popitem(last=False)
        self._recent.move_to_end(key)
        return self._recent[key]


def _mask_digest(mask: Array) -> str:
    return hashlib.sha256(repr(mask.shape).encode() + mask.tobytes()).hexdigest()[:12]
