"""Keywords that might keep the old results, and the user's source with them added."""

import ast
import collections
import io
import itertools
import json
import re
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from keyword import iskeyword
from typing import NamedTuple

from rfpad.measure.upgrades.differences import Difference, UserPair
from rfpad.measure.upgrades.tracing.records import EFFECT
from rfpad.measure.upgrades.tracing.rewriting import Site
from rfpad.measure.upgrades.walk import Location

_DTYPE_KEYWORDS = ("dtype", "torch_dtype")
_MOST_TRIES = 8
"""How many sets of pins are tried for one change. Each takes a run."""
_SWITCH = ("True", "False")
_HARMFUL = re.compile(
    "delet|remov|overwrit|force|trust|push|upload|download|unsafe|clean|clear|purge|save|write|dry"
)

_Option = tuple[str, str]
"""A keyword, with the text of its value."""


class Pin(NamedTuple):
    site: Site
    keyword: str
    value: str
    """Source code that is valid in the site's file."""

    def __str__(self) -> str:
        return f"{self.keyword}={double_quoted(self.value)}"


def candidates(location: Location, held: Sequence[Pin]) -> list[tuple[Pin, ...]]:
    """The sets of pins to try, from the likeliest."""
    calls = location.origin.call.traces.calls
    by_site = {call.site: call for call in reversed(calls) if call.site.is_call}
    taken = {(pin.site, pin.keyword) for pin in held}

    def pins_for(call: UserPair, options: Iterable[_Option]) -> tuple[Pin, ...]:
        # The same default has changed wherever else the user calls that function.
        twins = [other for other in by_site.values() if other.name == call.name]
        pins = {
            (other.site, keyword): Pin(other.site, keyword, spelt)
            for keyword, value in options
            for other in dict.fromkeys([call, *twins])
            if other is call or keyword in (default.root for default in other.defaults)
            if (spelt := _spell(value, other.site.file)) is not None
        }
        return tuple(pin for place, pin in pins.items() if place not in taken)

    ends = location.origin.call, location.user_call.call
    near = [call for call in dict.fromkeys(ends) if call.site.is_call]
    with_defaults = [(call, list(_options(call.defaults))) for call in by_site.values()]
    old_values = [*itertools.starmap(pins_for, _old_values(location, near))]
    # Another call may have set a global, or made a closure.
    others = [*itertools.starmap(pins_for, with_defaults)]
    # Two changes may meet in one call, as a default of its own and one of its object's do.
    together = tuple(dict.fromkeys(itertools.chain(*others)))
    guesses = [pins_for(call, [option]) for call in near for option in _guesses(call)]
    found = list(dict.fromkeys(filter(None, [*old_values, *others, together, *guesses])))
    is_cut = together in found[_MOST_TRIES:]
    return [*found[: _MOST_TRIES - 1], together] if is_cut else found[:_MOST_TRIES]


def _old_values(
    location: Location, near: Sequence[UserPair]
) -> Iterator[tuple[UserPair, list[_Option]]]:
    """Options with the values that the old side was seen to use."""
    known = set().union(*(call.names_read(with_children=True) for call in location.traced))

    def takes(call: UserPair, keyword: str) -> bool:
        is_free = keyword not in call.new["inputs"] and keyword not in _positional(call)
        takes_any = "**" in call.new["options"] and keyword in known
        return keyword in call.new["options"] or (takes_any and is_free)

    for call in near:
        yield call, list(_options(call.defaults))
        yield from ((call, [default]) for default in _options(call.defaults))
    for call in near:  # several options of one object may have changed
        options = _options(value for value in location.origin.values if value.facet != "dtype")
        if len(taken := {item for item in options if takes(call, item[0])}) > 1:
            yield call, sorted(taken)

    suspects = [*location.origin.values, *location.passed]
    for step in reversed(location.path):
        suspects += [*step.call.defaults, *step.values, *step.call.locals]
    for step in reversed(location.path):
        suspects += [*step.call.outputs, *step.call.state]
    # An old default such as "auto" may be gone, while an attribute holds what it stood for.
    changed = {default.root for call in near for default in call.defaults}
    resolved = [item for item in _options(location.user_call.call.outputs) if item[0] in changed]
    for keyword, value in dict.fromkeys([*resolved, *_options(suspects)]):
        for call in near:
            # An option that is None often stands for a constant, as `eps` for `DEFAULT_EPS`.
            named = [name for name in call.new["defaults"] if f"_{name.upper()}_" in f"_{keyword}_"]
            for name in [keyword] if takes(call, keyword) else named:
                yield call, [(name, value)]


def _guesses(call: UserPair) -> Iterator[_Option]:
    """Values for the options that are new. The script never ran with them, so they may do harm."""
    if any(path.startswith(f"{EFFECT}[") for path in call.new["outputs"]):
        return
    before, after = (
        {name: side["inputs"].get(name, "None") for name in side["defaults"]}
        for side in (call.old, call.new)
    )
    after = {name: value for name, value in after.items() if not _HARMFUL.search(name)}
    added = {name: value for name, value in after.items() if name not in before}
    for name, value in after.items():  # a switch that is new, or whose old default was "warn me"
        if value in _SWITCH and before.get(name) not in _SWITCH:
            yield name, repr(value == "False")
    for name, value in before.items():  # an option that has another name now
        if name not in call.new["defaults"] and value not in ("None", *added.values()):
            yield from ((keyword, value) for keyword in added)
    if functions := call.functions:  # a new choice, such as `method="legacy"`
        old, new = (function["texts"] for function in functions)
        texts = [repr(text) for text in new if text not in (*old, *_positional(call))]
        for name, value in added.items():
            yield from ((name, text) for text in texts if value[0] == "'" and text != value)


def _positional(call: UserPair) -> list[str]:
    functions = call.functions
    return [] if functions is None else functions[1]["parameters"]


def _options(differences: Iterable[Difference]) -> Iterator[_Option]:
    """Each difference as a keyword with its old value, if it can be read as one."""
    for difference in differences:
        if difference.facet == "dtype":
            yield from ((keyword, difference.old) for keyword in _DTYPE_KEYWORDS)
        elif re.search(r"\[\d+\]$", difference.path):
            continue  # the whole list has a literal
        elif difference.facet in ("", "literal") and not difference.is_array:
            name = difference.name.strip("_")
            if name.isidentifier() and not iskeyword(name):
                yield name, difference.old


def _spell(value: str, file: str) -> str | None:
    """Write a value with the names that a file imports, as in `np.float32`."""
    try:
        ast.literal_eval(value)
    except (ValueError, SyntaxError):
        pass
    else:
        return value
    if value in ("inf", "-inf", "nan"):
        return f"float({value!r})"
    if not re.fullmatch(r"[\w.]+", value):
        return None
    package, _, rest = value.partition(".")
    if not rest:
        return value  # a built-in name, such as `float`
    for name, imported in _imports(file):
        if f"{value}.".startswith(f"{imported}."):
            return name + value.removeprefix(imported)
    # Most functions take a dtype's name too.
    is_dtype = package in ("numpy", "torch") and re.match(r"b?float|u?int|complex|bool", rest)
    return repr(rest) if is_dtype else None


def _imports(file: str) -> Iterator[tuple[str, str]]:
    """Each name that a file imports at its top level, with what it stands for."""
    for node in ast.parse(_read(file)).body:
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (package, package)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ((a.asname or a.name, f"{node.module}.{a.name}") for a in node.names)


def pinned_sources(pins: Iterable[Pin]) -> dict[str, str]:
    """The text of each file that has a pin, with the pins in it. It has as many lines as before."""
    by_call = collections.defaultdict(list)
    for pin in pins:
        by_call[pin.site.file, pin.site.node].append(pin)
    sources = {}
    for file in dict.fromkeys(file for file, _ in by_call):
        text = _read(file)
        nodes, lines = list(ast.walk(ast.parse(text))), text.encode().split(b"\n")
        quoted = {  # what stands in an f"...", where a pin cannot use double quotes
            inner
            for node in nodes
            if isinstance(node, ast.JoinedStr)
            and (ast.get_source_segment(text, node) or "").endswith('"')
            for inner in ast.walk(node)
        }
        edits = []
        for (other, index), added in by_call.items():
            if other == file and isinstance(call := nodes[index], ast.Call):
                is_quoted = call in quoted
                keywords = [f"{p.keyword}={p.value}" if is_quoted else str(p) for p in added]
                edits += _insertions(call, text, ", ".join(keywords))
        for line, column, addition in sorted(edits, reverse=True):
            old = lines[line - 1]
            lines[line - 1] = old[:column] + addition.encode() + old[column:]
        sources[file] = b"\n".join(lines).decode()
    return sources


def changed_lines(pins: Iterable[Pin]) -> Iterator[tuple[str, int, str, str]]:
    """The file, the number, and the old and the new text of each line that the pins change."""
    for file, text in pinned_sources(pins).items():
        pairs = zip(_read(file).split("\n"), text.split("\n"), strict=True)
        yield from ((file, n, old, new) for n, (old, new) in enumerate(pairs, 1) if old != new)


def _insertions(call: ast.Call, text: str, keywords: str) -> list[tuple[int, int, str]]:
    """Where to insert what, as lines and UTF-8 columns. The keywords follow the last argument."""
    segment = ast.get_source_segment(text, call) or ""
    # In brackets of its own, a call that spans lines is one statement.
    tokens = tokenize.generate_tokens(io.StringIO(f"({segment})").readline)
    *_, last, _, _ = (t for t in tokens if t.string.strip() and t.type != tokenize.COMMENT)
    row, column = last.end
    before = f"({segment})".split("\n")[row - 1][:column]
    column = len(before.encode()) + (call.col_offset - 1 if row == 1 else 0)
    addition = {"(": keywords, ",": f" {keywords},"}.get(last.string, f", {keywords}")
    first = call.args[0] if call.args else None
    if isinstance(first, ast.GeneratorExp) and first.end_col_offset == call.end_col_offset:
        opening = first.lineno, first.col_offset, "("  # it shares the call's brackets
        return [opening, (call.lineno + row - 1, column, f"){addition}")]
    return [(call.lineno + row - 1, column, addition)]


def double_quoted(value: str) -> str:
    return json.dumps(value[1:-1]) if re.fullmatch(r"'[ -&(-\[\]-~]*'", value) else value


def _read(file: str) -> str:
    with tokenize.open(file) as stream:
        return stream.read()
