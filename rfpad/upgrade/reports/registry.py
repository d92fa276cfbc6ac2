"""What `rfpad versions` and `rfpad explain` say of a history, from its declarations."""

import json
import textwrap
from typing import Any

from behavior_versions import Behavior, Flag, Version
from behavior_versions.bisection import describe_flag
from behavior_versions.errors import printable
from rfpad.upgrade.reports.data import without_infinity

_WIDTH = 100


def flag_data(history: type[Behavior], flag: Flag) -> dict[str, Any]:
    return {"history": history.history, **without_infinity(describe_flag(history, flag))}


def _values(history: type[Behavior], flag: Flag) -> list[Any]:
    values = [history.to_json({flag.name: each})[flag.name] for each in (flag.old, flag.new)]
    return list(without_infinity(values))


def _unmodelled(history: type[Behavior]) -> tuple[Version, ...]:
    return getattr(history, "unmodelled", ())


def history_data(history: type[Behavior]) -> dict[str, Any]:
    versions = [
        {
            "version": version,
            "flags": [flag.name for flag in history.flags.values() if flag.since == version],
            "modelled": version not in _unmodelled(history),
        }
        for version in history.versions
    ]
    flags = [flag_data(history, flag) for flag in history.flags.values()]
    return {"history": history.history, "versions": versions, "flags": flags}


def history_text(history: type[Behavior]) -> str:
    first, last = history.versions[0], history.versions[-1]
    has_values = not all(flag.is_switch for flag in history.flags.values())
    start = "every flag has its old value" if has_values else "every flag is off"
    lines = [f"{history.history}: versions {first} to {last}", "", f"{first:<5} {start}"]
    for flag in history.flags.values():
        old, new = map(json.dumps, _values(history, flag))
        values = "" if flag.is_switch else f": {old} becomes {new}"
        keyless = " (it has no config key)" if flag.keep else ""
        lines += [f"{flag.since:<5} {flag.name}{values}{keyless}", _fill(flag.on, " " * 8)]
    if _unmodelled(history):
        known = [str(each) for each in history.versions if each not in _unmodelled(history)]
        lines += [
            "",
            f"Versions other than {', '.join(known)} may change what rfpad does not model.",
        ]
    return _joined(lines)


def flag_text(history: type[Behavior], flag: Flag) -> str:
    old, new = map(json.dumps, _values(history, flag))
    state = "on" if flag.is_switch else f"{old} becomes {new}"
    lines = [f"{flag.name}: {state} from {history.history}:{flag.since}"]
    lines += [f"Also spelt {alias}." for alias in flag.aliases]
    lines.append("")
    labels = ("Off:", "On:", "Why:") if flag.is_switch else ("Old:", "New:", "Why:")
    facts = zip(labels, (flag.off, flag.on, flag.why), strict=True)
    lines += [_fill(text, f"  {label:5}") for label, text in facts]
    if flag.keep:
        lines += ["", _fill(f"It has no config key. To keep the old result: {flag.keep}", "")]
    return _joined(lines)


def _joined(lines: list[str]) -> str:
    return "\n".join(map(printable, "\n".join(lines).split("\n")))


def _fill(text: str, lead: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead))
