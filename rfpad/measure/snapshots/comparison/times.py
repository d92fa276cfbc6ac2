"""Which words of a text could be a time, a speed or the like, and what labels them.

Looking like a time only makes a difference unclear. It takes the user's pattern to excuse one.
"""

import re
from typing import NamedTuple

from rfpad.measure.snapshots.comparison.rules import Rules
from rfpad.measure.snapshots.words import WORD, pattern_for

_UNIT = (
    r"(?:[nuµm]?s|secs?|seconds?|mins?|minutes?|h|hours?|fps|[kMGT]i?B"
    r"|\w*/(?:s|sec|second|min)|(?:[nuµm]?s|secs?|seconds?)/\w+)"
)
_AFTER = re.compile(rf"\s*({_UNIT}(?![\w/'-]|\s*[=:])|(?:[a-z]+ )?(?:time|elapsed)(?=[,)]|$))")
_VARYING = re.compile(
    rf"\d{_UNIT}\b|\d:\d\d|0x[\da-f]{{6}}"
    r"|(?<![\d.])20\d\d[-/]?[01]\d[-/]?[0-3]\d|^1[5-9]\d{8}(\.\d+|\d{3,9})?\W?$"
    r"|^(Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)$"
)
_LABEL = re.compile(
    r"time|elapsed|took|duration|speed|throughput|latency|second|per_sec|memory"
    r"|(?<![a-z])(eta|fps|rtf|date|pid|mem|rss|m?s|secs?)(?![a-z])",
    re.IGNORECASE,
)
_FILLER = re.compile(r"(?i)(is|was|of|in|about|taken|spent|used|usage|total|per|step|epoch)\W*")
"""Words that may stand between a label and its time. `time domain loss` labels no time."""
_VALUE = re.compile(r"(?<!\w)\d")
_NUMBERS = re.compile(r"[-+\d.e,\s]*")
_LABEL_WORDS = 3
_LONGEST_LIST = 4000

_Word = re.Match[str]


class Timing(NamedTuple):
    pattern: str
    """To give to `--ignore`."""
    is_ignored: bool
    """Whether a pattern matches its label, its unit or the heading of its column."""


def is_heading(line: str) -> bool:
    """Whether a line could be the head of a table that has a column of times."""
    return not _VALUE.search(line) and bool(_LABEL.search(line))


def timing_of(line: str, word: _Word, heading: str, rules: Rules) -> Timing | None:
    """Return `None` unless the word could be a time. `heading` is the latest such line."""
    has_form = bool(_VARYING.search(word[0]))
    if not any(map(str.isdigit, word[0])):
        return Timing(pattern_for(word[0]), False) if has_form else None
    if (column := _column(line, word, heading)) and _LABEL.search(column[0]):
        return Timing(_pattern_of_label(column[0].strip(" \"'")), _is_ignored(column, rules))
    labels = _labels(line, word.start())
    units = list(filter(None, [_AFTER.match(line, word.end())]))
    is_ignored = bool(has_form or units) and any(_is_ignored(x, rules) for x in labels + units)
    pattern = None
    for count, label in enumerate(labels):
        if _LABEL.search(label[0]):
            pattern = pattern or _pattern_of_label(line[label.start() : labels[0].end()])
            between = (x for x in labels[:count] if not _FILLER.fullmatch(x[0]))
            is_next = all(_LABEL.search(x[0]) or _is_ignored(x, rules) for x in between)
            is_ignored |= is_next and _is_ignored(label, rules)
    if pattern is None and (units or has_form):
        pattern = rf"\S+{_escaped(units[0][0])}\b" if units else pattern_for(word[0])
    return None if pattern is None else Timing(pattern, is_ignored)


def _pattern_of_label(label: str) -> str:
    """A label such as `s` must not match inside other words."""
    return rf"\b{label}\b" if len(label) < 3 and label.isalpha() else _escaped(label)


def _escaped(text: str) -> str:
    return re.escape(text).replace("\\ ", " ")


def _is_ignored(label: _Word, rules: Rules) -> bool:
    """A match with a value in it, such as the stamp that starts a log's line, is no mere label."""
    return any(
        match.start() < label.end() and match.end() > label.start()
        for match in rules.matches(label.string)
        if not _VALUE.search(match[0])
    )


def _labels(line: str, place: int) -> list[_Word]:
    """The last few words before a value or its list, nearest first, back to the previous value."""
    bracket = line.rfind("[", max(0, place - _LONGEST_LIST), place)
    if bracket >= 0 and _NUMBERS.fullmatch(line, bracket + 1, place):
        place = bracket
    labels: list[_Word] = []
    for word in reversed(_real_words(line, max(0, place - 80), place)[-_LABEL_WORDS:]):
        if re.match(r"\W*\d", word[0]):
            has_unit = len(labels) > 1 and _AFTER.match(line, word.end())
            return labels[:-1] if has_unit else labels
        labels.append(word)
    return labels


def _column(line: str, word: _Word, heading: str) -> _Word | None:
    """The heading of a word that is a cell of a table's row."""
    if not heading or len(line) > _LONGEST_LIST:
        return None
    mark = next((re.escape(mark) for mark in "\t|;," if mark in heading), None)
    cell = re.compile(rf"(?:^|(?<={mark}))[^{mark}]*" if mark else r"\S+")
    names, cells = list(cell.finditer(heading)), list(cell.finditer(line))
    is_row = mark or 2 * sum(bool(_VALUE.search(each[0])) for each in cells) > len(cells)
    if is_row and len(names) == len(cells):
        for name, each in zip(names, cells, strict=True):
            if each.start() <= word.start() < each.end() and each[0].strip(" \"'") == word[0]:
                return name
    return None


def _real_words(line: str, start: int, end: int) -> list[_Word]:
    return [word for word in WORD.finditer(line, start, end) if any(map(str.isalnum, word[0]))]
