"""What a trace holds. It is plain data, so that it can pass from the script's process as JSON."""

from typing import NotRequired, TypedDict

Leaves = dict[str, str]
"""A value as a flat table: see `leaves.py`."""

EFFECT = "effect"
"""The root of the outputs that a call printed or wrote to a file."""


class FunctionRecord(TypedDict):
    name: str
    """With its module."""
    key: str
    """Without its module, which may differ between releases."""
    file: str
    line: int
    parameters: list[str]
    names: list[str]
    """The names and short texts in its code, among which are the attributes that it reads."""
    texts: list[str]
    """Just the short texts, among which are the values that its options take."""


class CallRecord(TypedDict):
    inputs: Leaves
    """The arguments by name, and `self`. Inside a package also `global`, for its constants."""
    outputs: Leaves
    """What it returned, as `return`, and those of its inputs that it changed."""
    defaults: list[str]
    """The arguments that were left to their defaults."""
    function: int | None
    """An index into the trace's functions, or None for compiled code."""
    children: NotRequired[list["CallRecord"]]
    """The calls of upgraded packages that it made, if it was traced inside."""
    helpers: NotRequired[list[int]]
    """The other functions that ran in it, such as those of packages that stay."""
    locals: NotRequired[Leaves]
    """Its plain local variables when it returned."""


class UserCallRecord(CallRecord):
    site: int
    occurrence: int
    """How often the site had run before. Workers share their jobs out by chance, so there it is
    a negative number that stands for the arguments."""
    nested: int
    """How many of the user's calls ran within it, as those of a callback do."""
    name: str
    options: list[str]
    """The keywords that could be added to the call. `**` stands for any."""
    printed: NotRequired[str]
    raised: NotRequired[bool]


class TraceRecord(TypedDict):
    sites: list[tuple[str, int, int, bool, bool]]
    functions: list[FunctionRecord]
    calls: list[UserCallRecord]
    """In the order in which they ended."""
    samples: dict[str, tuple[str, str]]
