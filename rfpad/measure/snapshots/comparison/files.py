"""Comparing the files that two runs wrote, and noticing a run that read the other's."""

import re

from behavior_versions.errors import printable
from rfpad.measure.snapshots.comparison.alignment import match
from rfpad.measure.snapshots.comparison.rules import (
    Findings,
    option_to_ignore,
    pattern_of_name,
)
from rfpad.measure.snapshots.comparison.tensors import (
    Source,
    capitalized,
    changes_in,
    compare_tensors,
)
from rfpad.measure.snapshots.comparison.text import compare_text
from rfpad.measure.snapshots.comparison.tolerance import Agreement, Tolerance
from rfpad.measure.snapshots.records import RunRecord
from rfpad.measure.snapshots.storage import Snapshot, WrittenFile


def doubts_about_caches(earlier: RunRecord, later: RunRecord) -> list[str]:
    names = sorted({earlier.wrote[stamp] for stamp in later.read if stamp in earlier.wrote})
    return [
        f"A run read {printable(name)}, which an earlier run wrote, so it may not have computed "
        "its own results. Let each run start afresh. If that file is only a download, try again."
        for name in names[:3]
    ]


def compare_files(found: Findings, tolerance: Tolerance, old: Snapshot, new: Snapshot) -> None:
    sides = [[f for f in side.files if not found.is_ignored(f.record.name)] for side in (old, new)]
    pairs = match(
        sides[0],
        sides[1],
        [
            lambda file: (file.record.name, file.record.argument),
            lambda file: file.record.argument,
            lambda file: file.record.name,
            lambda file: _shape_of(file.record.name),
        ],
    )
    paired = {id(file) for pair in pairs for file in pair}
    for run, side in zip(("old", "new"), sides, strict=True):
        for name in (file.record.name for file in side if id(file) not in paired):
            which = "one run of the old side" if found.is_learning else f"the {run} run"
            found.doubts[
                f"Only {which} wrote {printable(name)}. If it is a cache, let each run start "
                f"afresh. If it is no result, give {option_to_ignore(pattern_of_name(name))}."
            ] = None
    for index, (before, after) in enumerate(pairs):
        names = before.record.name, after.record.name
        is_by_argument = before.record.argument and before.record.argument == after.record.argument
        # A name with a date in it differs in every run, so it cannot be the key of what is learnt.
        key = f"{index}:{_shape_of(after.record.name)}"
        if (
            names[0] != names[1]
            and not is_by_argument
            and not _is_noise(found, key, "its name", names[1])
        ):
            found.doubts[
                f"The old run wrote {printable(names[0])}, and the new run {printable(names[1])}. "
                "Give the file the same name in both."
            ] = None
        found.compared["files"] += _compare_file(found, tolerance, key, before, after)


def _compare_file(
    found: Findings, tolerance: Tolerance, key: str, old: WrittenFile, new: WrittenFile
) -> bool:
    """Return whether anything of it was left to compare."""
    name = new.record.name
    if old.record.digest == new.record.digest:
        return True
    source, compared = Source(f"the file {printable(name)}", name), 0
    sides = [
        {path: t for path, t in file.values.items() if (key, path) not in found.noise.parts}
        for file in (old, new)
    ]
    gaps = compare_tensors(found, source, sides[0], sides[1], tolerance.gap_outside_models)
    gaps = [
        each
        for each in gaps
        if each.gap.agreement <= Agreement.ROUNDING or not _is_noise(found, key, each.path, name)
    ]
    found.changes += changes_in(source, "file", gaps)
    parts = [{**file.record.texts, **file.record.unread} for file in (old, new)]
    for part in {**parts[0], **parts[1]}:
        if found.is_ignored(part):
            continue
        if part in old.record.texts and part in new.record.texts:
            texts = old.record.texts[part], new.record.texts[part]
            title = source.title_of(part)
            compared += compare_text(found, title, "file", *texts, key=f"{key}/{part}")
        elif parts[0].get(part) == parts[1].get(part):
            compared += 1
        else:  # Even if it differs in every run: a time in it would hide a result beside it.
            found.doubts[
                f"{capitalized(source.title_of(part))} differs, but rfpad "
                "cannot read it. Write it as text, JSON, NumPy arrays or tensors, or give "
                f"{source.option_for(part)}."
            ] = None
    return bool(compared or gaps)


def _is_noise(found: Findings, key: str, part: str, name: str) -> bool:
    """Whether a part that differs also did between two runs of the old side."""
    if found.is_learning:
        found.noise.parts.add((key, part))
        found.noise.listed[printable(f"{part.strip()} of {name}".removeprefix(" of "))] = None
    return (key, part) in found.noise.parts


def _shape_of(name: str) -> str:
    return re.sub(r"\d+", "0", name)
