"""A test that released versions keep their numbers. This module imports NumPy."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from behavior_versions import distance
from behavior_versions.config import Document
from behavior_versions.errors import printable, quote
from behavior_versions.files import replace_file
from behavior_versions.registry import Behavior
from behavior_versions.setting import Setting

__all__ = ["assert_frozen"]

_FORMAT = 1
_PROBLEMS_SHOWN = 10

Records = dict[str, dict[str, Any]]
"""For each version: its `flags`, what its changed flags were `before` it, and its `result`. A
result that is exactly that of another version is stored as that version's name."""


def assert_frozen(
    setting: Setting[Any],
    run: Callable[[], object],
    path: str | os.PathLike[str],
    update: bool = False,
) -> None:
    """Check that every version still has the flags and the result that a file holds for it.

    `run` is called once at each version that is not retired. The flags of a retired version are
    still compared, because its users migrate with them.

    A flag that is renamed needs its old name as an alias. To redo a version that you have not
    released yet, restore the file from version control first.

    Args:
        setting: The toolkit's setting.
        run: Builds a small model and runs it, with seeded random numbers. It returns numbers,
            arrays, tensors or text, or lists, tuples, dicts and dataclasses of them. Numbers may
            differ by the rounding errors of their type, so return a float32 tensor as it is.
        path: A JSON file, to be committed with the tests.
        update: Add the versions that the file lacks. A version that it has is never rewritten.

    Raises:
        AssertionError: A version has changed, or is missing from the file or from the registry.
        ConfigError: The file is not one that this function wrote for this history.
        TypeError: `run` returns something that cannot be stored.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     gain: float = flag(since=2, old=1.0, new=1.5, why="It is louder.")
        >>> setting = Setting(Demo, "DEMO_BEHAVIOR")
        >>> assert_frozen(setting, lambda: 2 * setting.current().gain, "frozen.json", update=True)
        >>> assert_frozen(setting, lambda: 3 * setting.current().gain, "frozen.json")
        Traceback (most recent call last):
        AssertionError: frozen.json: ...
          demo:1: the result moves by 50%: 2.0 is now 3.0.
        ...
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    registry: type[Behavior] = setting.registry
    stored = _read(Path(path), registry.history)
    records = {name: dict(record) for name, record in stored.items()}
    problems = [
        f"{registry.history}:{name}: it is gone. Keep it in versions=, and list it in retired=."
        for name in stored
        if name not in map(str, registry.versions)
    ]
    for version in registry.versions:
        name, behavior = str(version), registry.at(version)
        found = list(_changed_flags(behavior, stored)) if name in stored else []
        record = records.setdefault(name, _flags_record(behavior))
        if version not in registry.retired:
            with setting.override(behavior):
                result = dict(_parts(run(), "the result"))
            if "result" in record:
                found += _changed_parts(_result_of(name, records), result)
            elif update:
                equal = (other for other in records if records[other].get("result") == result)
                record["result"] = next(equal, result)
            else:
                found.append("the file lacks it. Add it with update=True, and commit the file.")
        problems += [f"{behavior}: {problem}" for problem in found]
    if problems:
        lines = [
            f"{path}: these versions are not as the file holds them.",
            *problems[:_PROBLEMS_SHOWN],
        ]
        if len(problems) > _PROBLEMS_SHOWN:
            lines.append(f"And {len(problems) - _PROBLEMS_SHOWN} more.")
        advice = "A released version never changes. Put a change behind a flag of a new version."
        raise AssertionError("\n  ".join(map(printable, lines)) + f"\n{advice}")
    if update and records != stored:
        _write(Path(path), registry.history, records)


def _read(path: Path, history: str) -> Records:
    if not path.exists():
        return {}
    cause = "its content has another form"
    try:
        data = json.loads(path.read_bytes())
        records: Records = data["versions"]
        if data["format"] != _FORMAT:
            cause = f"it has format {quote(data['format'])}, and this release reads {_FORMAT}"
        elif data["history"] != history:
            cause = f"it is for {quote(data['history'])}"
        elif all(
            isinstance(record["flags"] | record["before"], dict)
            and isinstance(_result_of(name, records), dict)
            for name, record in records.items()
        ):
            return records
    except (OSError, ValueError) as error:
        cause = f"it cannot be read as JSON ({printable(str(error))})"
    except (LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise Document(str(path)).error(
        f"this is not a file that assert_frozen wrote for {history}: {cause}. Restore it from "
        "version control, or name another file."
    )


def _write(path: Path, history: str, records: Records) -> None:
    """Give each version a line, so that a diff shows that the others stayed."""
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(records[name])}" for name in records)
    head = f'"format": {_FORMAT}, "history": {json.dumps(history)}'
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, f'{{{head}, "versions": {{\n{lines}\n}}}}\n'.encode())


def _result_of(name: str, records: Records) -> Any:
    result = records[name].get("result", {})
    return records[result]["result"] if isinstance(result, str) else result


def _flags_record(behavior: Behavior) -> dict[str, Any]:
    steps = (step for declared in behavior.flags.values() for step in declared.steps)
    before = {step.name: step.old for step in steps if step.since == behavior.version}
    return {"flags": behavior.to_json(behavior.flag_values), "before": behavior.to_json(before)}


def _changed_flags(behavior: Behavior, stored: Records) -> Iterator[str]:
    """A flag that was declared after a version was stored must have its first value there."""
    later = behavior.versions[behavior.versions.index(behavior.version) + 1 :]
    held = [stored.get(str(version), {}).get("before", {}) for version in reversed(later)]
    held.append(stored[str(behavior.version)]["flags"])
    expected = behavior.to_json({name: declared.old for name, declared in behavior.flags.items()})
    spellings = behavior.spellings()
    for spelling, value in (entry for flags in held for entry in flags.items()):
        expected[behavior.flag_named(spelling).name if spelling in spellings else spelling] = value
    values = behavior.to_json(behavior.flag_values)
    for name, value in expected.items():
        if name not in values:
            yield f"the flag {name} is gone. If it has a new name, keep this one in aliases=."
        elif values[name] != value:
            yield f"{name} was {quote(value)}, and is now {quote(values[name])}."


def _parts(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Yield each array and each plain value in a result, as JSON can hold it."""
    if isinstance(value, Iterator):  # a generator must run under its behavior
        value = list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "__array__") or isinstance(value, float | complex) or _is_floats(value):
        yield place, _stored_array(value, place)
    elif isinstance(value, str | int | None):
        yield place, value
    elif not isinstance(value, Mapping | list | tuple):
        raise TypeError(
            f"{place} is a {type(value).__name__}, which cannot be stored. Return numbers, arrays "
            "or text, or lists, tuples and dicts of them."
        )
    elif not value:
        yield place, []
    else:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _parts(item, f"{place}[{key!r}]")


def _is_floats(value: object) -> bool:
    return isinstance(value, list | tuple) and {type(item) for item in value} == {float}


def _stored_array(value: Any, place: str) -> dict[str, Any]:
    if hasattr(value, "detach"):  # NumPy takes no torch tensor with a gradient, nor bfloat16
        dtype, value = str(value.dtype).removeprefix("torch."), value.detach().cpu()
        array = np.asarray(value.float() if dtype == "bfloat16" else value)
    else:
        dtype = (array := np.asarray(value)).dtype.name
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], -1)
    if distance.epsilon(dtype):
        exact = array if array.dtype == np.float64 else array.astype(np.float32)
        # As text, a float32 has no needless digits, and JSON has no NaN.
        cells = [float(str(cell)) if np.isfinite(cell) else str(cell) for cell in exact.flat]
    elif array.dtype.kind in "biuU":
        cells = array.reshape(-1).tolist()
    else:
        raise TypeError(f"{place} is an array of {dtype}, which cannot be stored. Convert it.")
    return {"dtype": dtype, "shape": list(array.shape), "cells": cells}


def _changed_parts(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for place in {**old, **new}:
        before, after = old.get(place), new.get(place)
        if place not in old or place not in new:
            yield f"{place} is {'new' if place in new else 'gone'}."
        elif isinstance(before, dict) and isinstance(after, dict):
            yield from _changed_array(place, before, after)
        elif before != after or type(before) is not type(after):
            yield f"{place} was {quote(before)}, and is now {quote(after)}."


def _changed_array(place: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for fact in ("dtype", "shape"):
        if old[fact] != new[fact]:
            yield f"the {fact} of {place} was {old[fact]}, and is now {new[fact]}."
            return
    if old["cells"] == new["cells"]:
        return
    if not distance.epsilon(old["dtype"]):
        yield f"{place} was {quote(old['cells'])}, and is now {quote(new['cells'])}."
        return
    before, after = (np.array([float(cell) for cell in side["cells"]]) for side in (old, new))
    if not distance.is_rounding(before, after, old["dtype"]):
        errors = distance.cell_errors(before, after)  # a norm would be that of a masked cell
        worst, moves = int(errors.argmax()), 100 * errors.max()
        yield f"{place} moves by {moves:.3g}%: {before[worst]} is now {after[worst]}."
