"""Comparing one result that is made of tensors: a call's outputs, a kept value, or a file's."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from behavior_versions.errors import printable
from rfpad.measure.snapshots.comparison.alignment import digests, match, match_tensors
from rfpad.measure.snapshots.comparison.rules import (
    Change,
    Findings,
    option_to_ignore,
    pattern_of_name,
)
from rfpad.measure.snapshots.comparison.tolerance import Agreement, Gap, Tolerance
from rfpad.measure.snapshots.records import TensorRecord
from rfpad.measure.snapshots.storage import NamedValues, Snapshot, Tensors
from rfpad.measure.wording import moves

Judge = Callable[[TensorRecord, TensorRecord], Gap]


class Source(NamedTuple):
    """How a report speaks of a result, and how the user can ignore it."""

    title: str
    name: str

    def title_of(self, path: str) -> str:
        return f'"{printable(path)}" of {self.title}' if path else self.title

    def name_of(self, path: str) -> str:
        """A bare position is no name, since a pattern for it would match digits in text too."""
        if any(map(str.isalpha, path)):
            return path
        return f"{self.name}[{path}]" if path else self.name

    def option_for(self, path: str) -> str:
        return option_to_ignore(pattern_of_name(self.name_of(path)))


class TensorGap(NamedTuple):
    path: str
    gap: Gap
    old: TensorRecord
    new: TensorRecord


def compare_tensors(
    found: Findings,
    source: Source,
    old: Tensors,
    new: Tensors,
    judge: Judge,
    pairs: list[tuple[str, str]] | None = None,
) -> list[TensorGap]:
    """Judge the tensors that line up, and note a doubt for all that cannot be shown to agree."""
    old, new = (
        {p: t for p, t in side.items() if not found.is_ignored(source.name_of(p))}
        for side in (old, new)
    )
    if pairs is None:
        pairs = match_tensors(old, new, by_value=False)
        _doubt_unmatched(found, source, old, new, pairs)
    gaps = []
    for before, path in pairs:
        if before not in old or path not in new:
            continue
        title, a, b = source.title_of(path), old[before], new[path]
        if a is None or b is None:
            found.doubts[
                f"{capitalized(title)} cannot be read. Hand over tensors, arrays or text, or give "
                f"{source.option_for(path)}."
            ] = None
            continue
        gaps.append(TensorGap(path, gap := judge(a, b), a, b))
        if gap.differs_in_padding:
            found.notes[f"The values of {source.title} differ in padded cells only."] = None
        if name := gap.suggested_padding:
            found.doubts[
                f"{capitalized(title)} differs only in cells that the argument {name} may mark as "
                f"padding. If it does, give --padding {name!r}."
            ] = None
        elif gap.agreement is Agreement.UNCLEAR:
            found.doubts[
                f"{capitalized(title)} differs by more than rounding usually does, but it could "
                "be rounding. Run both sides in a finer float type, or with less data, or give "
                f"{source.option_for(path)}."
            ] = None
    return gaps


def _doubt_unmatched(
    found: Findings, source: Source, old: Tensors, new: Tensors, pairs: list[tuple[str, str]]
) -> None:
    for run, side, matched in (("old", old, dict(pairs)), ("new", new, {b for _, b in pairs})):
        for path in (path for path in side if path not in matched):
            found.doubts[
                f'Only the {run} run has "{printable(path)}" among the values of {source.title}. '
                f"If it does not matter, give {source.option_for(path)}."
            ] = None
    for before, after in pairs:
        # A tuple may become a dict. But a key, such as a label, can be the result itself.
        if before != after and _is_position(before) == _is_position(after):
            found.doubts[
                f'"{printable(before)}" of {source.title} seems to be "{printable(after)}" now. '
                "If the name does not matter, pick the value out in the program, and keep that."
            ] = None


def _is_position(path: str) -> bool:
    return bool(re.match(r"(\d+|)(\[|\.mask$|$)", path))


def changes_in(source: Source, cause: str, gaps: list[TensorGap]) -> Iterator[Change]:
    for path, gap, old, new in gaps:
        if gap.differs:
            is_retyped = old.dtype != new.dtype
            how = f"was {old.dtype}, and is {new.dtype}" if is_retyped else moves(gap.error)
            if old.dtype == new.dtype == "text":
                how = "is another text"
            yield Change(cause, source.title_of(path), how, gap.error)


def compare_kept(found: Findings, tolerance: Tolerance, old: Snapshot, new: Snapshot) -> None:
    sides = [[each for each in side.kept if not found.is_ignored(each.name)] for side in (old, new)]
    is_ordered = not (old.run.is_threaded or new.run.is_threaded)
    pairs = match(
        sides[0],
        sides[1],
        [lambda kept: None if is_ordered else (kept.name, digests(kept.values)), lambda k: k.name],
    )
    paired = {id(kept) for pair in pairs for kept in pair}
    for run, side in zip(("old", "new"), sides, strict=True):
        for name in (kept.name for kept in side if id(kept) not in paired):
            found.doubts[
                f'The {run} run kept "{printable(name)}" more often than the other. If it does '
                f"not matter, give {option_to_ignore(pattern_of_name(name))}."
            ] = None
    for before, after in pairs:
        source = Source(f'the kept value "{printable(after.name)}"', after.name)
        if change := _change_of_length(found, source, before.values, after.values):
            found.changes.append(change)
            found.compared["kept"] += 1
            continue
        judge = tolerance.gap_outside_models
        gaps = compare_tensors(found, source, before.values, after.values, judge)
        found.changes += changes_in(source, "kept", gaps)
        found.compared["kept"] += 1


def _change_of_length(found: Findings, source: Source, old: Tensors, new: Tensors) -> Change | None:
    """A list that has gained or lost an item, such as a word of a transcript, has changed."""
    if None in (*old.values(), *new.values()):
        return None
    pairs = match_tensors(old, new, by_value=False)
    for run, side, matched in (("old", old, dict(pairs)), ("new", new, {b for _, b in pairs})):
        for path in side:
            is_lone_item = path not in matched and re.search(r"^\d+(?!\w)|\[\d+\]", path)
            if is_lone_item and not found.is_ignored(source.name_of(path)):
                return Change("kept", source.title_of(path), f"is only in the {run} run")
    return None


def compare_final_weights(
    found: Findings, tolerance: Tolerance, old: Snapshot, new: Snapshot
) -> list[str]:
    """Compare each model's weights at the end, and return the names of those that differ."""
    sides = [old.final_weights, new.final_weights]
    is_ordered = not (old.run.is_threaded or new.run.is_threaded)
    if not is_ordered:  # Each worker has its copy of a model, if it happened to get a task.
        sides = [list({digests(model.values): model for model in side}.values()) for side in sides]
    if is_ordered and len(sides[0]) == len(sides[1]):
        pairs = list(zip(*sides, strict=True))
    else:
        pairs = match(sides[0], sides[1], [lambda m: digests(m.values), lambda m: m.name])
    paired = {id(model) for pair in pairs for model in pair}
    for run, side in zip(("old", "new"), sides, strict=True):
        for name in (model.name for model in side if id(model) not in paired):
            found.doubts[f"Only the {run} run has the weights of a {printable(name)}."] = None
    return [name for pair in pairs for name in _compare_model(found, tolerance, *pair)]


def _compare_model(
    found: Findings, tolerance: Tolerance, old: NamedValues, new: NamedValues
) -> list[str]:
    source = Source(f"the final weights of {printable(new.name)}", new.name)
    if found.is_ignored(new.name):
        return []
    if digests(old.values) == digests(new.values) and len(old.values) == len(new.values):
        pairs = list(zip(old.values, new.values, strict=True))  # under whatever names
    else:
        pairs = match_tensors(old.values, new.values)
    sides = ("old", old, new, dict(pairs)), ("new", new, old, {b for _, b in pairs})
    for run, own, other, matched in sides:
        known = set(digests(other.values))  # A tied weight may gain or lose a name.
        for name, tensor in own.values.items():
            is_lone = name not in matched and not (tensor and tensor.whole.digest in known)
            if is_lone and not found.is_ignored(name):
                found.doubts[
                    f'Only the {run} run has "{printable(name)}" among {source.title}. If it does '
                    f"not matter, give {option_to_ignore(pattern_of_name(name))}."
                ] = None
    judge = tolerance.gap_outside_models
    gaps = compare_tensors(found, source, old.values, new.values, judge, pairs)
    found.changes += changes_in(source, "weights", gaps)
    found.compared["weights"] += len(gaps)
    return [each.path for each in gaps if each.gap.differs]


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:] if text.startswith(("the ", "line ")) else text
