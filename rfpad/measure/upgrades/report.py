"""The report of `rfpad upgrade`, as text and as JSON."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from behavior_versions.errors import printable
from rfpad.measure.snapshots.report import CompareReport
from rfpad.measure.upgrades.findings import Finding, shown_path
from rfpad.measure.upgrades.first import FirstRelease
from rfpad.measure.upgrades.pins import Pin, changed_lines

_MOST_ERROR_LINES = 6
_MOST_IN_HEADLINE = 3
_MOST_LISTED = 8


@dataclasses.dataclass
class UpgradeReport:
    script: str
    comparison: CompareReport
    releases: dict[str, tuple[str | None, str | None]]
    """The version of each package that differs, on each side. None stands for its absence."""
    main: list[str]
    """Those of the packages that the report is about: the ones asked for, or the ones to blame."""
    failure: str | None = None
    """How the script fails on the new side. It ends the sentence "The script ..."."""
    error_output: list[str] = dataclasses.field(default_factory=list)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    pins: list[Pin] = dataclasses.field(default_factory=list)
    """They are verified."""
    pins_need: list[str] = dataclasses.field(default_factory=list)
    """The packages that the pins need, and that only the old side has."""
    firsts: list[FirstRelease] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    runs: int = 0
    is_interrupted: bool = False

    @property
    def verdict(self) -> str:
        return self.comparison.verdict

    def to_json(self) -> dict[str, Any]:
        comparison = self.comparison.to_json()
        nowhere = dict.fromkeys(["user_call", "made_at", "function", "diff"])
        firsts = [f"{first.package}=={first.version}" for first in self.firsts]
        return {
            **comparison,
            "notes": [*comparison["notes"], *self.notes],
            "from": {name: old for name, (old, _) in self.releases.items() if old},
            "to": {name: new for name, (_, new) in self.releases.items() if new},
            "runs": self.runs,
            "failure": self.failure,
            **(self.findings[0].to_json() if self.findings else nowhere),
            "changes": [
                finding.to_json() | {"pins": [*map(_pin_to_json, finding.pins)]}
                for finding in self.findings
            ],
            "pins": [*map(_pin_to_json, self.pins)],
            "verified": bool(self.pins),
            "pins_need": self.pins_need,
            "stay_on": self._stay_on() if self.verdict == "changes" and not self.pins else [],
            "first": next(iter(firsts), None),
            "firsts": [first._asdict() for first in self.firsts],
        }

    def __str__(self) -> str:
        paragraphs = [
            [f"{self.script}: {self._headline()}"],
            self._results(),
            *(_finding(finding, is_alone=len(self.findings) == 1) for finding in self.findings),
            [line for first in self.firsts for line in _first(first)],
            list(self._advice()),
            [*self._other_packages(), *self.notes],
        ]
        return "\n\n".join("\n".join(map(_printable, lines)) for lines in paragraphs if lines)

    def _headline(self) -> str:
        moves = [_move(name, *self.releases[name]) for name in self.main[:_MOST_IN_HEADLINE]]
        move = ", and ".join(moves) or "on both sides, which have the same releases"
        if self.failure:
            return f"the script fails after the upgrade {move}"
        return {
            "same": f"the results stay the same {move}",
            "changes": f"the results change {move}",
            "unknown": f"it is unknown whether the results change {move}",
        }[self.verdict]

    def _results(self) -> list[str]:
        if self.failure:
            lines = self.error_output[-_MOST_ERROR_LINES:]
            return [f"  It {self.failure.rstrip('.')}.", *(f"  | {line}" for line in lines)]
        text = str(self.comparison).partition("\n\n")[0]
        headline, *rest = text.removeprefix(f"{self.verdict}: ").split("\n")
        if self.findings and self.comparison.cause == "input":
            headline = "the model's input differs"  # the findings say why
        if self.findings or self.pins:  # two runs of the old side agree, so this lead is false
            rest = [line for line in rest if "set a seed" not in line]
        if not (self.comparison.module and headline.startswith(self.comparison.module)):
            headline = headline[:1].upper() + headline[1:]  # a module's name stays as it is
        return [f"  {headline}.", *rest]

    def _advice(self) -> Iterator[str]:
        if self.verdict != "changes" or (self.is_interrupted and not self.pins):
            return
        if not self.pins:
            stay = " and ".join(self._stay_on()) or "today's releases"
            yield f"No keywords were found that keep today's results. To keep them, stay on {stay}."
            return
        yield "To keep today's results (checked by a last run):"
        lines = list(changed_lines(self.pins))
        if all(_printable(new) == new for *_, new in lines):
            for file, number, old, new in lines:
                if len(lines) > 1:
                    yield f"  {shown_path(file)}:{number}"
                yield from (f"  -{old.strip()}", f"  +{new.strip()}")
        else:  # a line with escapes in it could not be pasted
            yield from (f"  Add {pin} to the call at {_place(pin)}." for pin in self.pins)
        if self.pins_need:
            yield f"Keep {', '.join(self.pins_need)} installed: the upgrade no longer brings it."

    def _stay_on(self) -> list[str]:
        if self.firsts:
            return [f"{first.package}=={first.last_same}" for first in self.firsts]
        return [f"{name}=={old}" for name in self.main if (old := self.releases[name][0])]

    def _other_packages(self) -> list[str]:
        others = [
            f"{name} {old} -> {new}"
            for name, (old, new) in self.releases.items()
            if old and new and name not in self.main[:_MOST_IN_HEADLINE]
        ]
        rest = f", and {len(others) - _MOST_LISTED} more" * (len(others) > _MOST_LISTED)
        return [f"Also moved: {', '.join(others[:_MOST_LISTED])}{rest}."] if others else []


def _printable(line: str) -> str:
    return "\t".join(map(printable, line.split("\t")))


def _move(name: str, old: str | None, new: str | None) -> str:
    return (
        f"from {name} {old} to {new}"
        if old and new
        else f"with {name} {new}"
        if new
        else f"without {name}"
    )


def _finding(finding: Finding, *, is_alone: bool) -> list[str]:
    width = max(len(place) for place, _ in finding.sentences)
    lines = [
        f"  {'' if index else place:<{width}}  {sentence}"
        for place, sentences in finding.sentences
        for index, sentence in enumerate(sentences)
    ]
    if finding.brief_diff and (is_alone or not finding.pins):  # the report has to fit on a screen
        lines += ["", *(f"    {line}" for line in finding.brief_diff)]
    return lines


def _first(first: FirstRelease) -> Iterator[str]:
    yield (
        f"The first release that changes them is {first.package} {first.version}. "
        f"{first.last_same} keeps them."
    )
    if first.skipped:
        yield f"  Skipped: {', '.join(f'{v} ({why})' for v, why in first.skipped.items())}."
    if first.untried:
        yield f"  So the change may have come in {' or '.join(first.untried)} already."


def _place(pin: Pin) -> str:
    return f"{shown_path(pin.site.file)}:{pin.site.line}"


def _pin_to_json(pin: Pin) -> dict[str, str]:
    return {"place": _place(pin), "keyword": pin.keyword, "value": pin.value}
