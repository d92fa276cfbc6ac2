"""Keywords that might keep the old results, and the user's source with them added."""

import ast
import collections
import io
import json
import re
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rfpad.measure.upgrades.differences import Difference, UserPair
from rfpad.measure.upgrades.tracing.rewriting import Site
from rfpad.measure.upgrades.walk import Location

_DTYPE_KEYWORDS = ("dtype", "torch_dtype")


class Pin(NamedTuple):
    site: Site
    keyword: str
    value: str
    """Source code that is valid in the site's file."""

    def __str__(self) -> str:
        return f"{self.keyword}={double_quoted(self.value)}"


def candidates(location: Location, held: Sequence[Pin]) -> list[tuple[Pin, ...]]:
    """The sets of pins to try, from the likeliest."""
    origin, user_call = location.origin.call, location.user_call.call
    calls = origin.traces.calls
    by_site = {call.site: call for call in reversed(calls) if call.site.is_call}
    groups: list[tuple[Pin, ...]] = []

    def add(call: UserPair, options: Iterable[tuple[str, str]]) -> None:
        # The same default has changed wherever else the user calls that function.
        twins = [other for other in by_site.values() if other.name == call.name]
        pins = [
            Pin(other.site, keyword, spelt)
            for keyword, value in options
            for other in dict.fromkeys([call, *twins])
            if other is call or keyword in (default.root for default in other.defaults)
            if (spelt := _spell(value, other.site.file)) is not None
        ]
        taken = {(pin.site, pin.keyword) for pin in held}
        pins = [pin for pin in pins if (pin.site, pin.keyword) not in taken]
        if group := tuple({(pin.site, pin.keyword): pin for pin in pins}.values()):
            groups.append(group)

    near = [call for call in dict.fromkeys([origin, user_call]) if call.site.is_call]
    suspects = [*location.origin.values, *location.passed]
    for step in reversed(location.path):
        suspects += [*step.call.defaults, *step.values, *step.call.locals]
    for step in reversed(location.path):
        suspects += [*step.call.outputs, *step.call.state]
    # An old default such as "auto" may be gone, while an attribute holds what it stood for.
    changed = {default.root for call in near for default in call.defaults}
    resolved = [option for option in _options(user_call.outputs) if option[0] in changed]
    options = dict.fromkeys([*resolved, *_options(suspects)])
    known = set().union(*(call.names_read(with_children=True) for call in location.traced))

    for call in near:
        add(call, _options(call.defaults))
        for default in _options(call.defaults):
            add(call, [default])
    for keyword, value in options:
        for call in near:
            takes_any = "**" in call.new["options"] and keyword in known
            is_free = keyword not in call.new["inputs"] and keyword not in _positional(call)
            if keyword in call.new["options"] or (takes_any and is_free):
                add(call, [(keyword, value)])
    for call in near:  # a switch that is new, or whose old default only stood for "warn me"
        for keyword in call.new["defaults"]:
            value, before = call.new["inputs"].get(keyword), call.old["inputs"].get(keyword)
            if value in ("True", "False") and before not in ("True", "False"):
                add(call, [(keyword, repr(value == "False"))])
    for call in near:  # an option that has another name now
        before, after = call.old["defaults"], call.new["defaults"]
        gone = [call.old["inputs"].get(name, "None") for name in before if name not in after]
        for keyword in (name for name in after if name not in before):
            for value in filter("None".__ne__, gone):
                add(call, [(keyword, value)])
    for call in by_site.values():  # such as one that sets a global, or makes a generator
        add(call, _options(call.defaults))
    return list(dict.fromkeys(groups))


def _positional(call: UserPair) -> list[str]:
    functions = call.functions
    return [] if functions is None else functions[1]["parameters"]


def _options(differences: Iterable[Difference]) -> Iterator[tuple[str, str]]:
    """Each difference as a keyword with its old value, if it can be read as one."""
    for difference in differences:
        if difference.facet == "dtype":
            yield from ((keyword, difference.old) for keyword in _DTYPE_KEYWORDS)
        elif re.search(r"\[\d+\]$", difference.path):
            continue  # the whole list has a literal
        elif difference.facet in ("", "literal") and not difference.is_array:
            yield difference.name.strip("_"), difference.old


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
    for node in ast.parse(_read(file)).body:
        for alias in node.names if isinstance(node, ast.Import) else ():
            if alias.name == package or (not alias.asname and alias.name.startswith(f"{package}.")):
                return f"{alias.asname or package}.{rest}"
    # Most functions take a dtype's name too.
    is_dtype = package in ("numpy", "torch") and re.match(r"b?float|u?int|complex|bool", rest)
    return repr(rest) if is_dtype else None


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
