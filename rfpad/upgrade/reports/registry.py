"""What `rfpad versions` and `rfpad explain` say of a history, from its declarations."""

import textwrap
from typing import Any

from behavior_versions import Flag
from rfpad.histories import Behavior

_WIDTH = 100


def flag_data(history: type[Behavior], flag: Flag) -> dict[str, Any]:
    return {"history": history.history, **flag._asdict()}


def history_data(history: type[Behavior]) -> dict[str, Any]:
    versions = [
        {
            "version": version,
            "flags": [flag.name for flag in history.flags.values() if flag.since == version],
            "modelled": version not in history.unmodelled,
        }
        for version in history.versions
    ]
    flags = [flag_data(history, flag) for flag in history.flags.values()]
    return {"history": history.history, "versions": versions, "flags": flags}


def history_text(history: type[Behavior]) -> str:
    first, last = history.versions[0], history.versions[-1]
    lines = [f"{history.history}: versions {first} to {last}", "", f"{first:<5} every flag is off"]
    for flag in history.flags.values():
        lines += [f"{flag.since:<5} {flag.name}", _fill(flag.on, " " * 8)]
    if history.unmodelled:
        known = [str(each) for each in history.versions if each not in history.unmodelled]
        lines += [
            "",
            f"Versions other than {', '.join(known)} may change what rfpad does not model.",
        ]
    return "\n".join(lines)


def flag_text(history: type[Behavior], flag: Flag) -> str:
    lines = [f"{flag.name}: on from {history.history}:{flag.since}"]
    lines += [f"Also spelt {alias}." for alias in flag.aliases]
    lines.append("")
    facts = {"Off:": flag.off, "On:": flag.on, "Why:": flag.why}
    lines += [_fill(text, f"  {label:5}") for label, text in facts.items()]
    return "\n".join(lines)


def _fill(text: str, lead: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead))
