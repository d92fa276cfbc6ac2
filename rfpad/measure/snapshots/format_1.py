"""Reading the records of format 1 as those of today."""

import re
from typing import Any

from rfpad.measure.snapshots.encoding import ANY_ARGUMENT

_IN_CACHE = re.compile(r"(^|[.[])past_key_values\b")


def migrated(records: list[Any], version: int) -> list[Any]:
    """Format 1 stored guessed padding as if the tensor had known it, and some decoders' caches."""
    if version > 1:
        return records
    declared: set[int | None] = set()
    for record in records:
        if record["record"] == "call":
            record.pop("is_padded", None)
            for side in ("inputs", "outputs"):
                numbers = record[side]
                declared.update(numbers[path] for path in numbers if f"{path}.mask" in numbers)
                record[side] = {p: n for p, n in numbers.items() if not _IN_CACHE.search(p)}
    for number, tensor in enumerate(each for each in records if each["record"] == "tensor"):
        if tensor.get("real") and number not in declared:
            tensor["by_argument"] = {ANY_ARGUMENT: [tensor.pop("mask"), tensor.pop("real")]}
    return records
