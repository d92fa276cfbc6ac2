"""What goes into a bisection, and what comes out."""

import dataclasses
import math
import textwrap
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from behavior_versions.config import Entry
from behavior_versions.errors import printable
from behavior_versions.flags import Version
from behavior_versions.registry import Behavior

WHOLE_RESULT = "the result"
_FAILURES_SHOWN = 3
_SKIPS_SHOWN = 5


class Outcome(NamedTuple):
    """The result of one run, as the `run` function of `bisect` returns it.

    Example:
        >>> Outcome(None, failure="raised ValueError: bad shape").reads is None
        True
    """

    output: Any
    """Anything that the comparison function takes."""
    failure: str | None = None
    """How the run failed, if it did, as in `"raised ValueError: ..."`."""
    reads: Collection[str] | None = None
    """The flags that the run read, if that is known. The search tries those first."""


class Difference(NamedTuple):
    """How the outputs of two runs differ, as the `compare` function of `bisect` returns it.

    Example:
        >>> Difference(0.12, "encoder.norm")
        Difference(moves=0.12, where='encoder.norm')
    """

    moves: float | None = None
    """The relative change, if it can be measured."""
    where: str | None = None
    """The first part that differs, such as a module's name."""


class Progress(NamedTuple):
    """The state of a bisection just before a run.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> setting = Setting(Demo, "DEMO_BEHAVIOR")
        >>> seen = []
        >>> result = setting.bisect(lambda: setting.current().eps, progress=seen.append)
        >>> seen[0]
        Progress(runs=0, behavior=<Behavior demo:1>, flags=[])
    """

    runs: int
    """How many runs have finished."""
    behavior: Behavior
    """The behavior of the next run."""
    flags: list[str]
    """The flags that are known so far to move the outputs."""


class Effect(NamedTuple):
    """What one flag does to the outputs.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> setting = Setting(Demo, "DEMO_BEHAVIOR")
        >>> effect = setting.bisect(lambda: setting.current().eps).effects["eps"]
        >>> effect.since, round(effect.moves, 2)
        (2, 0.9)
    """

    name: str
    since: Version
    moves: float | None = None
    """The relative change of the outputs, if it can be measured."""
    where: str | None = None
    together: bool = False
    """The flag matters only together with another one."""
    failure: str | None = None
    """How the run fails when the flag takes its new value."""


@dataclasses.dataclass(frozen=True)
class Bisection:
    """What a bisection found. Print it for a report.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     gain: float = flag(since=2, old=1.0, new=1.5, why="It is louder.")
        >>> setting = Setting(Demo, "DEMO_BEHAVIOR")
        >>> result = setting.bisect(lambda: setting.current().gain)
        >>> result.verdict, result.effects["gain"].moves, result.verified
        ('changes', 0.5, True)
    """

    old: Behavior
    new: Behavior
    verdict: Literal["same", "changes", "unknown"]
    effects: dict[str, Effect]
    """Each flag that moves the outputs, in version order."""
    pins: dict[str, Any]
    """The flags to set beside the new version. If `verified`, none of them can be left out."""
    steps: dict[str, str]
    """The flags that must be held back too but have no config key, each with what to do instead."""
    verified: bool
    """Whether a last run at the new version, with the pins and steps, gave the old outputs."""
    runs: int
    failures: list[tuple[Behavior, str]]
    """The behaviors under which the run failed, and how."""
    doubts: list[str]
    """What limits this result, in whole sentences."""
    interrupted: bool
    compared: str | None = None
    """For a script, how many results of each kind were compared."""
    skipped: list[str] = dataclasses.field(default_factory=list)
    """What was left out, because it is ignored or differs even between two old runs."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """Sentences on differences that do not count."""

    @property
    def flags(self) -> list[str]:
        """The names of the flags that move the outputs, in version order."""
        return list(self.effects)

    def to_json(self) -> dict[str, Any]:
        """Return the JSON report."""
        flags = [
            {
                "name": each.name,
                "since": each.since,
                "moves": each.moves if math.isfinite(each.moves or 0) else None,
                "module": each.where,
                "together": each.together,
                "failure": each.failure,
            }
            for each in self.effects.values()
        ]
        return {
            "format": 1,
            "from": str(self.old),
            "to": str(self.new),
            "verdict": self.verdict,
            "flags": flags,
            "pins": self.new.to_json(self.pins),
            "runs": self.runs,
            "steps": self.steps,
            "verified": self.verified,
            "interrupted": self.interrupted,
            "failures": [{"behavior": str(each), "failure": how} for each, how in self.failures],
            "doubts": self.doubts,
            "compared": self.compared,
            "skipped": self.skipped,
            "notes": self.notes,
        }

    def __str__(self) -> str:
        answer = {
            "same": "the outputs are the same",
            "changes": "the outputs change",
            "unknown": "unknown whether the outputs change",
        }[self.verdict]
        runs = f"{self.runs} run{'s' * (self.runs != 1)}"
        blocks = [[f"{answer} from {self.old} to {self.new} ({runs})"], self._table()]
        if self.pins:
            checked = "checked by a last run" if self.verified else "not checked by a last run"
            pins = self.new.to_json(self.pins).items()
            lines = [f"  {Entry(*pin).spelt('toml')}" for pin in pins]
            blocks.append([f"Pins that keep the old outputs ({checked}):", *lines])
        blocks += [_wrap(f"{name} has no config key. {step}") for name, step in self.steps.items()]
        for behavior, how in self.failures[:_FAILURES_SHOWN]:
            blocks.append(_wrap(f"At {behavior} the run {how}"))
        if (more := len(self.failures) - _FAILURES_SHOWN) > 0:
            blocks.append([f"It also failed under {more} other mixture{'s' * (more != 1)}."])
        if self.compared and self.verdict == "same":
            blocks.append(_wrap(f"Compared bit for bit: {self.compared}."))
        if self.skipped:
            more = len(self.skipped) - _SKIPS_SHOWN
            lines = [f"  {text}" for text in self.skipped[:_SKIPS_SHOWN]]
            blocks.append(["Skipped:", *lines, *[f"  and {more} more"] * (more > 0)])
        blocks += [_wrap(f"note: {text}") for text in (*self.doubts, *self.notes)]
        return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)

    def _table(self) -> list[str]:
        if not self.effects:
            return []
        width = max(map(len, ["flag", *self.effects]))
        rows = [("flag", "since", "effect")]
        rows += [(each.name, str(each.since), _in_words(each)) for each in self.effects.values()]
        return [f"  {name:{width}}  {since:5}  {effect}" for name, since, effect in rows]


def _in_words(effect: Effect) -> str:
    if effect.failure:
        words = "makes the run fail"
    elif effect.moves is None or not math.isfinite(effect.moves):
        words = "changes the outputs"
    else:
        words = f"moves the outputs by {effect.moves * 100:.3g}%"
    where = f", first in {effect.where}" if effect.where not in (None, "", WHOLE_RESULT) else ""
    return words + where + (", only together with another flag" if effect.together else "")


def _wrap(text: str) -> list[str]:
    # An option is to be copied, so it stays on one line.
    prose, start, options = text.partition(" --ignore")
    lines = textwrap.wrap(prose, 100, subsequent_indent="  ", break_long_words=False)
    return [*lines, f" {start}{options}"] if start else lines
