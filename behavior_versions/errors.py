"""The library's error and warning, and helpers that put users' text into messages."""

import json
from collections.abc import Iterable

__all__ = ["ConfigError", "UnsetWarning", "near_miss", "printable", "quote", "suggest"]

_LONGEST_QUOTE = 80


class ConfigError(ValueError):
    """A version, flag or file that cannot be used. The message names the cause and the fix."""


class UnsetWarning(UserWarning):
    """A flag was read while no behavior version was pinned. See `Setting`'s `warn_unset`."""


def printable(text: str) -> str:
    """Escape control characters, so that a user's text cannot steer a terminal or break a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quote(value: object) -> str:
    """Show a user's value in a message: as a config would spell it, and cut if it is long."""
    if isinstance(value, str | bool | None):
        text = json.dumps(value, ensure_ascii=False)
    else:
        # Only one level is shown: YAML aliases can make a small file an enormous value.
        import reprlib

        shallow = reprlib.Repr()
        shallow.maxlevel = 2
        text = shallow.repr(value)
    return printable(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")


def suggest(name: str, known: Iterable[str]) -> str:
    """Say which of the known names was meant, or list them all."""
    import difflib

    names = list(known)
    if close := difflib.get_close_matches(name[:_LONGEST_QUOTE].lower(), names, n=1):
        return f'Did you mean "{close[0]}"?'
    return f"Use one of: {', '.join(names)}." if names else "There is none to choose from."


def near_miss(name: object, known: Iterable[str]) -> str | None:
    """The known name that this one is, or is a slip for. `use_mask` is none for `rf_use_mask`."""
    if not isinstance(name, str) or len(name) > _LONGEST_QUOTE:
        return None
    name = name.rpartition(".")[2].strip().lower().replace("-", "_").replace(" ", "_")
    close = {each.lower(): each for each in known if abs(len(each) - len(name)) <= len(each) // 3}
    if not close:
        return None
    for each in close:
        if sorted(each.replace("_", "")) == sorted(name.replace("_", "")):
            return close[each]
    import difflib

    matches = difflib.get_close_matches(name, close, n=1, cutoff=0.85)
    return close[matches[0]] if matches else None
