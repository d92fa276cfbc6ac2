"""What `rfpad versions` and `rfpad explain` say of a history, from its declarations."""

import html
import json
import re
import textwrap
from typing import Any

from behavior_versions import Behavior, Flag, Version
from behavior_versions.bisection import describe_flag
from behavior_versions.config import Entry
from behavior_versions.errors import printable
from rfpad import histories
from rfpad.upgrade.reports.data import without_infinity

_WIDTH = 100


def flag_data(history: type[Behavior], flag: Flag) -> dict[str, Any]:
    return {"history": history.history, **without_infinity(describe_flag(history, flag))}


def history_data(history: type[Behavior]) -> dict[str, Any]:
    steps = _steps(history)
    versions = [
        {
            "version": version,
            "flags": [step.name for step in steps if step.since == version],
            "modelled": version not in _unmodelled(history),
            "deprecated": version in history.deprecated,
            "retired": version in history.retired,
        }
        for version in history.versions
    ]
    flags = [flag_data(history, flag) for flag in history.flags.values()]
    return {"history": history.history, "versions": versions, "flags": flags}


def history_text(history: type[Behavior]) -> str:
    first, last = history.versions[0], history.versions[-1]
    lines = [f"{history.history}: versions {first} to {last}", "", f"{first:<5} {_start(history)}"]
    for step in _steps(history):
        values = "" if step.is_switch else f": {_becomes(history, step)}"
        keyless = " (it has no config key)" if step.keep else ""
        lines += [f"{step.since:<5} {step.name}{values}{keyless}", _fill(step.on, " " * 8)]
    if remarks := _remarks(history):
        lines += ["", *remarks]
    return _joined(lines)


def history_markdown(history: type[Behavior]) -> str:
    """Write a page for a toolkit's manual, with a row for each change of a default."""
    first, last = history.versions[0], history.versions[-1]
    lead = f"Versions {first} to {last} exist. In version {first}, {_start(history)}."
    rows = [["Version", "Flag", "Before", "From then on", "Why", "To keep the old result"]]
    rows.append(["---"] * len(rows[0]))
    for step in _steps(history):
        name = _code(step.name) + "".join(f", also {_code(alias)}" for alias in step.aliases)
        if not step.is_switch:
            name += f": {_text(_becomes(history, step))}"
        facts = map(_text, (step.off, step.on, step.why))
        rows.append([_text(str(step.since)), name, *facts, _way_to_keep(history, step)])
    columns = len(rows[0]) - (not getattr(history, "has_pins", True))
    table = "\n".join(f"| {' | '.join(row[:columns])} |" for row in rows)
    lead = _text(" ".join([lead, *_remarks(history)]))
    return f"# Behavior versions of {_text(history.history)}\n\n{lead}\n\n{table}"


def flag_text(history: type[Behavior], flag: Flag) -> str:
    lines: list[str] = []
    for step in flag.steps:
        state = "on" if step.is_switch else _becomes(history, step)
        title = f"{flag.name}: {state} from {history.history}:{step.since}"
        lines += (
            ["", title] if lines else [title, *(f"Also spelt {name}." for name in flag.aliases)]
        )
        labels = ("Off:", "On:", "Why:") if step.is_switch else ("Old:", "New:", "Why:")
        facts = zip(labels, (step.off, step.on, step.why), strict=True)
        lines += ["", *(_fill(text, f"  {label:5}") for label, text in facts)]
        if step.keep:
            lines += ["", _fill(f"It has no config key. To keep the old result: {step.keep}", "")]
    return _joined(lines)


def _steps(history: type[Behavior]) -> list[Flag]:
    steps = (step for flag in history.flags.values() for step in flag.steps)
    return sorted(steps, key=lambda step: history.versions.index(step.since))


def _start(history: type[Behavior]) -> str:
    has_values = not all(flag.is_switch for flag in history.flags.values())
    return "every flag has its old value" if has_values else "every flag is off"


def _becomes(history: type[Behavior], step: Flag) -> str:
    data = flag_data(history, step)
    return f"{json.dumps(data['old'])} becomes {json.dumps(data['new'])}"


def _unmodelled(history: type[Behavior]) -> tuple[Version, ...]:
    return getattr(history, "unmodelled", ())


def _remarks(history: type[Behavior]) -> list[str]:
    remarks = []
    for status, versions in (("retired", history.retired), ("deprecated", history.deprecated)):
        if listed := ", ".join(map(str, versions)):
            subject = f"Versions {listed} are" if len(versions) > 1 else f"Version {listed} is"
            remarks.append(f"{subject} {status}.")
    if _unmodelled(history):
        known = ", ".join(str(v) for v in history.versions if v not in _unmodelled(history))
        remarks.append(f"Versions other than {known} may change what rfpad does not model.")
    return remarks


def _way_to_keep(history: type[Behavior], step: Flag) -> str:
    if step.keep:
        return _text(step.keep)
    if step.umbrella:
        parts = (name for name, flag in history.flags.items() if flag.part_of == step.name)
        return f"Pin its parts: {', '.join(map(_code, parts))}."
    pin = {step.name: step.old}
    lines = history.config_lines(pin) if issubclass(history, histories.Behavior) else None
    return _code(lines[0] if lines else Entry(*history.to_json(pin).popitem()).spelt("toml"))


def _text(words: str) -> str:
    """Keep a toolkit's words from being read as Markdown or HTML."""
    line = html.escape(printable(" ".join(words.split())), quote=False)
    return re.sub(r"[\\`*\[\]|]|\b_|_\b", r"\\\g<0>", line)


def _code(words: str) -> str:
    words = printable(words).replace("|", r"\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", words)), default=0))
    return f"{fence} {words} {fence}" if "`" in words else f"`{words}`"


def _joined(lines: list[str]) -> str:
    return "\n".join(map(printable, "\n".join(lines).split("\n")))


def _fill(text: str, lead: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead))
