"""The library's error and warning, and helpers that put users' text into messages."""

import json
from collections.abc import Iterable

__all__ = [
    "ConfigError",
    "DeprecatedVersionWarning",
    "UnsetWarning",
    "near_miss",
    "printable",
    "quote",
    "suggest",
]

_LONGEST_QUOTE = 80


class ConfigError(ValueError):
    """A version, flag or file that cannot be used. The message names the cause and the fix.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> try:
        ...     Demo.at(2, esp=0.1)
        ... except ConfigError as error:
        ...     print(error)
        unknown flag "esp". Did you mean "eps"?
    """


class UnsetWarning(UserWarning):
    """A flag was read while no behavior version was pinned. See `Setting`'s `warn_unset`.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> import warnings
        >>> setting = Setting(Demo, "DEMO_BEHAVIOR", warn_unset=True)
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     eps = setting.current().eps
        >>> caught[0].category is UnsetWarning
        True
    """


class DeprecatedVersionWarning(FutureWarning):
    """A behavior version was chosen that a later release will retire.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2], deprecated=[1]): ...
        >>> import warnings
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     behavior = Setting(Demo, "DEMO_BEHAVIOR").set(1)
        >>> print(caught[0].message)
        demo:1 is deprecated, and a later release will retire it. For the same results, choose ...
    """


def printable(text: str) -> str:
    """Escape control characters, so that a user's text cannot steer a terminal or break a line.

    Args:
        text: Any text, such as a file's name.

    Returns:
        The text, with an escape sequence for each character that cannot be printed.

    Example:
        >>> printable("a" + chr(27))
        'a\\\\x1b'
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quote(value: object) -> str:
    """Show a user's value in a message.

    Args:
        value: Any value from a config or an argument.

    Returns:
        The value as a config would spell it, on one line, and shortened if it is long.

    Example:
        >>> print(quote("same"), quote(True))
        "same" true
    """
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
    """Write the advice for an unknown name.

    Args:
        name: The name that the user gave.
        known: The valid names.

    Returns:
        A sentence that proposes the closest valid name, or else lists them all.

    Example:
        >>> suggest("strde", ["kernel", "stride"])
        'Did you mean "stride"?'
    """
    import difflib

    names = list(known)
    if close := difflib.get_close_matches(name[:_LONGEST_QUOTE].lower(), names, n=1):
        return f'Did you mean "{close[0]}"?'
    return f"Use one of: {', '.join(names)}." if names else "There is none to choose from."


def near_miss(name: object, known: Iterable[str]) -> str | None:
    """Find the known name that a name is a misspelling of.

    This is stricter than `suggest`, because it has to tell typos from the user's own keys.

    Args:
        name: A key from a config.
        known: The names to compare it with.

    Returns:
        The known name that it equals or misspells, or `None`.

    Example:
        >>> near_miss("rf_use_maks", ["rf_use_mask"]), near_miss("use_mask", ["rf_use_mask"])
        ('rf_use_mask', None)
    """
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
