"""Putting the place of a change into words."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from rfpad.measure.upgrades.differences import Difference, Pair, UserPair, shared_values
from rfpad.measure.upgrades.explanation import Change
from rfpad.measure.upgrades.pins import Pin, double_quoted
from rfpad.measure.upgrades.source import brief_diff, function_diff, has_same_code
from rfpad.measure.upgrades.tracing.records import EFFECT, FunctionRecord
from rfpad.measure.upgrades.walk import Location

_MOST_DETAILS = 3
_LONGEST_VALUE = 50
_RUNTIMES = ("onnxruntime",)
"""Their Python code only passes a call on. The comparison names the node instead."""


class Call(NamedTuple):
    name: str
    place: str


class Finding(NamedTuple):
    user_call: Call
    made_at: Call | None
    function: str | None
    diff: str | None
    brief_diff: list[str]
    """The diff for the text report. It is empty if a default says it all."""
    sentences: list[tuple[str, list[str]]]
    """Each place, with what is said about it."""
    pins: tuple[Pin, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "user_call": self.user_call._asdict(),
            "made_at": self.made_at and self.made_at._asdict(),
            "function": self.function,
            "diff": self.diff,
        }


def describe(change: Change) -> Finding:
    location = change.location
    user_call, origin = location.user_call.call, location.origin.call
    innermost, keywords = location.path[-1].call, {pin.keyword for pin in change.pins}
    defaults = [d for step in location.path for d in step.call.defaults if _is_readable(d)]
    if keywords:  # other defaults have changed too, but without an effect
        defaults = [default for default in defaults if default.root in keywords]
    else:
        defaults = [d for d in defaults if d in (*innermost.defaults, *origin.defaults)]
    whole = {default.root: default for default in sorted(defaults, key=lambda d: "[" not in d.path)}
    details = [_was(f"The default of {d.path.partition(':')[0]}", d) for d in whole.values()]
    details = details or _details(location, keywords)

    # `list(lib.frames(x))` is about the generator, and not about `list`.
    inner = [pair[1]["name"] for step in location.path[1:2] if (pair := step.call.functions)]
    source = Call(inner[0] if origin.is_pythons and inner else origin.name, place_of(origin))
    function, diff, shown = source.name, None, []
    if functions := (not details and _only_changed_function(innermost)) or innermost.functions:
        function, diff = functions[1]["name"], function_diff(*functions) or None
    if functions and not origin.newly_raises and origin.package not in _RUNTIMES:
        is_inner = functions[1]["key"].split(".")[-1] != source.name.split(".")[-1]
        if not defaults:
            telling = (*location.passed, *location.path[-1].values, *innermost.locals)
            names = {value.name for value in telling} - {"self", "return"}
            shown = brief_diff(*functions, keywords or names)
        if is_inner:
            is_guess = functions != innermost.functions or any(s.is_guess for s in location.path)
            details.append(f"The change {'probably ' * is_guess}starts in {function}.")
        if shown:
            details.append("That function has changed:" if is_inner else "Its code has changed:")
        elif not details[is_inner:] and not keywords:
            details.append("Its code is the same, so the cause may be compiled code or data.")
    details = list(dict.fromkeys(details))

    if user_call is origin:
        sentences = [(source.place, [f"{source.name} {_effect(location)}.", *details])]
        return Finding(source, None, function, diff, shown, sentences, change.pins)
    call = Call(user_call.name, place_of(user_call))
    cause = "its object" if shared_values(user_call.state, location.origin.values) else "its input"
    sentences = [
        (call.place, [f"{call.name} gives other values, because {cause} differs."]),
        (source.place, [f"{source.name} made it so.", *details]),
    ]
    return Finding(call, source, function, diff, shown, sentences, change.pins)


def _only_changed_function(call: Pair) -> tuple[FunctionRecord, FunctionRecord] | None:
    """Where no value leads further, all may be equal but the code of one function that ran."""
    old, new = ({f["name"]: f for f in side} for side in call.functions_run(with_children=True))
    pairs = [(old[name], new[name]) for name in old.keys() & new.keys()]
    changed = [p for p in pairs if p[0]["file"] != p[1]["file"] and not has_same_code(*p)]
    return changed[0] if len(changed) == 1 else None


def place_of(call: UserPair) -> str:
    return f"{shown_path(call.site.file)}:{call.site.line}"


def shown_path(file: str) -> str:
    return file.removeprefix(os.path.join(os.getcwd(), ""))


def _effect(location: Location) -> str:
    call, values = location.origin.call, location.origin.values
    if call.newly_raises:
        return "raises an error"
    if call.data:
        return "is given other values, whose source could not be traced"
    roots = {value.root for value in values}
    if roots == {EFFECT}:
        return "prints or writes something else for the same input"
    if roots and "return" not in roots:
        target = "its object" if "self" in roots else "its argument"
        return f"leaves {target} in another state, for the same input"
    return "returns other values for the same input"


def _details(location: Location, keywords: set[str]) -> list[str]:
    """What differs besides a default: attributes, the package's constants, or arguments."""
    innermost = location.path[-1]
    state = [value for value in location.origin.values if value.is_state]
    pinned = [value for value in state if value.name.strip("_") in keywords]
    dtypes = [value for value in location.origin.values if value.facet == "dtype"]
    details = [_was(f"The dtype of {_label(value)}", value) for value in dtypes[:1]]
    if not dtypes:
        for value in (pinned or state)[:_MOST_DETAILS]:
            subject = f"Its {_label(value)}"
            details.append(_was(subject, value) if _is_readable(value) else f"{subject} differs.")
    constants = [value for value in innermost.call.state if value.root == "global"]
    details += [_was(f"The constant {_label(v)}", v) for v in _readable(constants)]
    if not details:
        passed = _readable(v for v in location.passed if not keywords or v.name in keywords)
        details += [_was(f"The {_label(v)} that it passes on", v) for v in passed]
    if not details:
        named = _readable(v for v in innermost.values if v.name in keywords)
        details += [_was(f"The option {v.name}", v) for v in named]
    return details[:_MOST_DETAILS]


def _label(value: Difference) -> str:
    path = value.path.removesuffix(f":{value.facet}")
    if value.is_state:
        return path.partition(".")[2]
    return "its result" if value.root == "return" else value.name


def _is_readable(value: Difference) -> bool:
    return not value.is_array and value.facet in ("", "literal", "dtype", "code")


def _readable(values: Iterable[Difference]) -> list[Difference]:
    return [value for value in values if _is_readable(value)]


def _was(subject: str, value: Difference) -> str:
    old, new = (
        text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
        for text in map(double_quoted, value[1:])
    )
    return f"{subject} was {old}, and is {new}."
