"""Comparing printed or written text, line by line and word by word."""

import collections
import decimal
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from behavior_versions.distance import relative_change, tolerance, typical_size
from behavior_versions.errors import printable
from rfpad.measure.snapshots.comparison.rules import Change, Findings, Span, option_to_ignore
from rfpad.measure.snapshots.comparison.times import is_heading, timing_of
from rfpad.measure.snapshots.words import IGNORED, NUMBER, WORD, pattern_for, without_secrets

_MOST_PATTERNS = 12
_SHOWN_CHARACTERS = 70
_VERSION = "<version>"


class _Line(NamedTuple):
    number: int
    text: str
    counted: str
    """The text with what is ignored blanked out."""

    @property
    def words(self) -> list[re.Match[str]]:
        return list(WORD.finditer(self.counted))

    @property
    def shape(self) -> str:
        return re.sub(r"\s+", " ", NUMBER.sub("0", self.counted))


def compare_text(
    found: Findings,
    source: str,
    cause: str,
    old: str,
    new: str,
    *,
    key: str = "",
    is_ordered: bool = True,
) -> int:
    """Note the first line that changes, and those that might. Return how many were compared.

    `source` names the text in a report, and `key` in what is learnt about its noise.
    """
    before, after = _lines(found, old), _lines(found, new)
    if found.is_learning:
        _learn_extra_lines(found, source, key, before, after)
    if shapes := found.noise.line_shapes.get(key):
        before, after = ([x for x in side if x.shape not in shapes] for side in (before, after))
    texts = [[line.counted for line in side] for side in (before, after)]
    if not is_ordered and texts[0] != texts[1] and sorted(texts[0]) == sorted(texts[1]):
        found.doubts[
            f"The lines of {source} come in another order. Let one process and thread write them."
        ] = None
        return len(before)
    compared, unclear, first_unclear, heading = 0, list[str](), None, ""
    for index, (a, b) in enumerate(itertools.zip_longest(before, after)):
        if a is None or b is None:
            run, line = ("old", a) if b is None else ("new", b)
            how = f"is only in the {run} run: {_excerpt(line.text, 0)}"
            found.changes.append(Change(cause, f"line {line.number} of {source}", how))
            break
        if a.counted != b.counted:
            a, b = _without_versions(a, b, found.versions)
        if found.is_learning and a.counted != b.counted:
            _learn_words(found, source, (key, index), a, b)
        noisy = found.noise.words.get((key, index), set())
        compared += _has_result(a, noisy)
        if a.counted == b.counted:
            heading = a.text if is_heading(a.text) else heading
            continue
        if (patterns := _could_be_no_change(found, a, b, noisy, heading)) is None:
            found.changes.append(_change(cause, source, a, b, noisy))
            break
        if patterns:
            unclear += patterns
            first_unclear = first_unclear or (a, b, noisy)
    if first_unclear:
        _, result, how, _ = _change(cause, source, *first_unclear)
        found.doubts[
            f"L{result[1:]} {how}. That could be a time, a speed or rounding. If it is no result, "
            f"give {option_to_ignore(*list(dict.fromkeys(unclear))[:_MOST_PATTERNS])}."
        ] = None
    return compared


def _lines(found: Findings, text: str) -> list[_Line]:
    texts = text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
    lines = (_Line(number, x, found.rules.blanked(x)) for number, x in enumerate(texts, 1))
    return [x for x in lines if x.counted == x.text or x.counted.replace(IGNORED, "").strip()]


def _without_versions(
    old: _Line, new: _Line, versions: Mapping[str, tuple[str, str]]
) -> tuple[_Line, _Line]:
    for name, pair in versions.items():
        if "<text#" in old.counted + new.counted:
            pair = _as_found(pair[0], old.counted), _as_found(pair[1], new.counted)
        if pair[0] not in old.counted or pair[1] not in new.counted:
            continue
        # A version such as 2.0 could be a result, unless a word before it says what it is.
        is_number = any(map(NUMBER.fullmatch, pair))
        label = (
            rf"(?i:(?:{re.escape(name)}|version\w*|\bv)\W{{0,4}})" if is_number else r"(?<![\d.])"
        )
        old, new = (
            _Line(line.number, *(re.sub(pattern, rf"\1{_VERSION}", text) for text in line[1:]))
            for line, version in zip((old, new), pair, strict=True)
            for pattern in [rf"({label}){re.escape(version)}(?!\.?\d)"]
        )
    return old, new


def _as_found(version: str, line: str) -> str:
    """In a file, a version such as 2.1.0+cu121 is stored as a digest."""
    return stored if (stored := without_secrets(version)) in line else version


def _learn_extra_lines(
    found: Findings, source: str, key: str, old: list[_Line], new: list[_Line]
) -> None:
    if len(old) != len(new):
        # A line in which only a word differs is no extra line, so a rough outline is counted too.
        shapes, outlines = (
            _unequal_counts(map(key, old), map(key, new)) for key in (attrgetter("shape"), _outline)
        )
        shapes &= {line.shape for line in (*old, *new) if _outline(line) in outlines}
        found.noise.line_shapes[key] = shapes
        for line in {line.shape: line for line in (*new, *old) if line.shape in shapes}.values():
            found.noise.listed[f"lines like {_excerpt(line.text, 0)} in {source}"] = None


def _outline(line: _Line) -> str:
    words = line.shape.split()
    return f"{words[:1]} {len(words)}"


def _unequal_counts(old: Iterable[str], new: Iterable[str]) -> set[str]:
    counts = collections.Counter(old)
    counts.subtract(new)
    return {key for key, surplus in counts.items() if surplus}


def _learn_words(
    found: Findings, source: str, key: tuple[str, int], old: _Line, new: _Line
) -> None:
    before, after = ([word[0] for word in line.words] for line in (old, new))
    noisy: set[int] | Span
    if len(before) == len(after):
        noisy = {place for place, word in enumerate(before) if word != after[place]}
    else:
        first = _equal_start(before, after)
        noisy = Span(first, _equal_start(before[first:][::-1], after[first:][::-1]))
    found.noise.words[key] = noisy or Span(len(before), 0)
    skipped = _excerpt(" ".join(_noisy_words(old, noisy)), 0)
    found.noise.listed[f"{skipped} in line {old.number} of {source}"] = None


def _is_noisy(place: int, count: int, noisy: set[int] | Span) -> bool:
    return noisy.first <= place < count - noisy.last if isinstance(noisy, Span) else place in noisy


def _steady_words(line: _Line, noisy: set[int] | Span) -> list[re.Match[str]]:
    words = line.words
    return [word for place, word in enumerate(words) if not _is_noisy(place, len(words), noisy)]


def _noisy_words(line: _Line, noisy: set[int] | Span) -> list[str]:
    words = line.words
    return [word[0] for place, word in enumerate(words) if _is_noisy(place, len(words), noisy)]


def _has_result(line: _Line, noisy: set[int] | Span) -> bool:
    """The label of a skipped number is no result by itself."""
    if not noisy and line.counted == line.text:
        return bool(line.text.strip())
    return any(NUMBER.search(word[0]) for word in _steady_words(line, noisy))


def _could_be_no_change(
    found: Findings, old: _Line, new: _Line, noisy: set[int] | Span, heading: str
) -> list[str] | None:
    """Return patterns for the differences that are unclear, or `None` if one is a change."""
    before, after = _steady_words(old, noisy), _steady_words(new, noisy)
    if len(before) != len(after) or (isinstance(noisy, set) and _is_respaced(before, after)):
        return None
    pairs = [(a, b) for a, b in zip(before, after, strict=True) if a[0] != b[0]]
    is_cut = bool(noisy) or IGNORED in old.counted + new.counted
    if not pairs:
        return [] if is_cut else None  # Only the spaces differ.
    typical = typical_size([float(n) for n in NUMBER.findall(old.counted) if "." in n])
    patterns = []
    for a, b in pairs:
        timings = [
            timing_of(x.text, word, heading, found.rules) for x, word in [(old, a), (new, b)]
        ]
        if timing := timings[0] or timings[1]:
            patterns += (
                [] if all(each and each.is_ignored for each in timings) else [timing.pattern]
            )
        elif (a[0], b[0]) in found.versions.values() or (
            not found.rules.is_exact and _could_be_rounding(a[0], b[0], typical)
        ):
            patterns.append(_pattern_of_place(old.text, a))
        else:
            return None
    return patterns


def _is_respaced(old: list[re.Match[str]], new: list[re.Match[str]]) -> bool:
    """Whether the spaces between two neighbors differ, other than those that align numbers."""
    for pairs in zip(itertools.pairwise(old), itertools.pairwise(new), strict=True):
        gaps = [left.string[left.end() : right.start()] for left, right in pairs]
        is_aligned = any(re.search(r"[\d|]", word[0]) for word in pairs[0])
        if gaps[0] != gaps[1] and not "".join(gaps).strip() and not is_aligned:
            return True
    return False


def _could_be_rounding(old: str, new: str, typical: float) -> bool:
    if NUMBER.sub("0", old) != NUMBER.sub("0", new):
        return False
    for texts in zip(NUMBER.findall(old), NUMBER.findall(new), strict=True):
        a, b = map(float, texts)
        if a == b:
            continue
        if all(text.lstrip("+-").rstrip(".").isdigit() for text in texts) or not math.isfinite(
            a + b
        ):
            return False
        # The last printed digit may flip, if there are enough digits before it.
        size = max(abs(a), typical)
        digit = 10.0 ** max(min(int(decimal.Decimal(t).as_tuple().exponent) for t in texts), -300)
        if abs(a - b) > tolerance("float32") * size + (1.01 * digit if digit < 2e-3 * size else 0):
            return False
    return True


def _pattern_of_place(line: str, word: re.Match[str]) -> str:
    """A pattern for a word with its label. Without a label, it is for the line up to the word."""
    label = re.search(r"[^\W\d]+[^\w.+-]*$", line[max(0, word.start() - 40) : word.start()])
    start = label[0] if label else line[: word.start()]
    return "^" * (not label) + pattern_for(start) + r"[^\s,)\]}]+"


def _change(cause: str, source: str, old: _Line, new: _Line, noisy: set[int] | Span) -> Change:
    words = [_steady_words(line, noisy) for line in (old, new)]
    differing = ((a, b) for a, b in zip(*words, strict=False) if a[0] != b[0])
    places = [word.start() for word in next(differing, ())]
    places = places or [_equal_start(old.text, new.text)] * 2
    how = f"was {_excerpt(old.text, places[0])}, and is {_excerpt(new.text, places[1])}"
    error = _moves([" ".join(word[0] for word in side) for side in words])
    return Change(cause, f"line {new.number} of {source}", how, error)


def _moves(texts: Sequence[str]) -> float:
    if NUMBER.sub("0", texts[0]) != NUMBER.sub("0", texts[1]):
        return math.inf
    pairs = list(zip(*map(NUMBER.findall, texts), strict=True))
    if any(a != b and "." in a + b for a, b in pairs):  # Whole numbers beside these are counters.
        pairs = [(a, b) for a, b in pairs if a != b or "." in a]
    before, after = ([float(pair[side]) for pair in pairs] for side in (0, 1))
    return relative_change(before, after) or math.inf


def _excerpt(line: str, place: int) -> str:
    start = 0 if place < _SHOWN_CHARACTERS - 20 else place - _SHOWN_CHARACTERS // 2
    end = start + _SHOWN_CHARACTERS
    return f'"{"..." * bool(start)}{printable(line[start:end])}{"..." * (end < len(line))}"'


def _equal_start(old: Sequence[str], new: Sequence[str]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, old, new)))
