"""Recording the tree of calls inside one call from the user's code, with `sys.setprofile`."""

import collections
import inspect
import time
from collections.abc import Collection
from types import CodeType, FrameType
from typing import Any, NamedTuple

from rfpad.measure.upgrades.tracing.callees import defaults_of
from rfpad.measure.upgrades.tracing.effects import Effects, Start
from rfpad.measure.upgrades.tracing.leaves import Reader
from rfpad.measure.upgrades.tracing.records import CallRecord, FunctionRecord, Leaves

_MOST_VALUES = 250
_MOST_CALLS_OF_A_FUNCTION = 100
_MOST_SECONDS = 30
"""After reading values for this long, only the first calls of each function are recorded."""
_PLUMBING = ("__getattr__", "__getattribute__", "__setattr__", "__hash__", "__eq__", "__repr__")


class Functions:
    """Numbers the functions of a trace."""

    def __init__(self) -> None:
        self.records: list[FunctionRecord] = []
        self._indices: dict[tuple[CodeType, str, str], int] = {}

    def index(self, code: CodeType, module: object, name: str) -> int:
        if (identity := (code, code.co_filename, name)) not in self._indices:
            self._indices[identity] = len(self.records)
            constants = [
                item
                for constant in code.co_consts
                for item in (constant if type(constant) is tuple else [constant])
            ]
            texts = [text for text in constants if type(text) is str and text.isidentifier()]
            self.records.append(
                FunctionRecord(
                    name=f"{module}.{name}",
                    key=name,
                    file=code.co_filename,
                    line=code.co_firstlineno,
                    parameters=list(_parameters(code)),
                    names=[*code.co_names, *texts],
                    texts=texts,
                )
            )
        return self._indices[identity]


def is_generated(code: CodeType) -> bool:
    """Such code, as a dataclass's `__init__`, does not know its own class."""
    return code.co_filename.startswith("<")


class _Open(NamedTuple):
    frame: FrameType | None
    record: CallRecord
    roots: dict[str, Any]
    helpers: set[int]
    start: Start | None = None


class Profiler:
    """The profile function for one call. It adds `children` and `helpers` to that call's record."""

    def __init__(
        self,
        record: CallRecord,
        packages: Collection[str],
        reader: Reader,
        effects: Effects,
        functions: Functions,
    ) -> None:
        self._packages, self._reader, self._functions = packages, reader, functions
        self._effects = effects
        record["children"] = []
        self._stack = [_Open(None, record, {}, set())]
        self._skipped: FrameType | None = None
        self._counts: collections.Counter[int] = collections.Counter()
        self._seconds = 0.0

    def __call__(self, frame: FrameType, event: str, result: Any) -> None:
        if self._skipped is not None:
            if frame is self._skipped and event == "return":
                self._skipped = None
        elif event == "call":
            self._enter(frame)
        elif event == "return" and frame is self._stack[-1].frame:
            self._leave(frame, result)

    def finish(self) -> None:
        self._stack[0].record["helpers"] = sorted(self._stack[0].helpers)

    def _enter(self, frame: FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code.co_name == "<module>" or module.startswith(("importlib.", __package__)):
            self._skipped = frame
            return
        name = code.co_qualname
        if is_generated(code) and "self" in code.co_varnames[:1]:
            name = f"{type(frame.f_locals.get('self')).__qualname__}.{code.co_name}"
        index = self._functions.index(code, module, name)
        most = _MOST_CALLS_OF_A_FUNCTION if self._seconds < _MOST_SECONDS else 2
        if (
            module.partition(".")[0] not in self._packages
            or self._counts[index] >= most
            or _is_plumbing(code)
        ):
            self._stack[-1].helpers.add(index)
            return
        self._counts[index] += 1
        started, variables = time.process_time(), frame.f_locals
        names = self._functions.records[index]["parameters"]
        roots = {name: variables[name] for name in names if name in variables}
        defaults = [
            name for name, value in defaults_of(frame).items() if roots.get(name, self) is value
        ]
        inputs = self._reader.read(roots, _MOST_VALUES)
        # How much of the arguments comes through *args and **kwargs is a matter of style.
        stars = tuple(f"{name}:" for name in names[code.co_argcount + code.co_kwonlyargcount :])
        inputs = {path: text for path, text in inputs.items() if not path.startswith(stars)}
        for name in frame.f_globals.keys() & code.co_names:
            if not name.startswith("__") and not callable(value := frame.f_globals[name]):
                inputs |= self._reader.read({f"global.{name}": value}, 20)
        record = CallRecord(
            inputs=inputs, outputs={}, defaults=defaults, function=index, children=[]
        )
        self._stack.append(_Open(frame, record, roots, set(), self._effects.start(roots)))
        self._seconds += time.process_time() - started

    def _leave(self, frame: FrameType, result: Any) -> None:
        started = time.process_time()
        _, record, roots, helpers, start = self._stack.pop()
        record["outputs"] = outputs(self._reader, record["inputs"], roots, result, _MOST_VALUES)
        record["outputs"] |= self._effects.since(start, roots) if start else {}
        record["helpers"] = sorted(helpers)
        literals = {name: self._reader.literal(value) for name, value in frame.f_locals.items()}
        record["locals"] = {name: text for name, text in literals.items() if text is not None}
        self._stack[-1].record["children"].append(record)
        self._seconds += time.process_time() - started


def outputs(
    reader: Reader, before: Leaves, roots: dict[str, Any], result: Any, most: int
) -> Leaves:
    """A call's result, and what it has changed in its inputs."""
    after = reader.read(roots, most)
    facets = tuple(f"{name}:" for name in roots)
    changed = {
        path: text
        for path, text in after.items()
        if before.get(path, text if path.startswith(facets) else None) != text
    }
    is_self = result is not None and result is roots.get("self")  # as `fit` and `eval` return it
    is_array = after.get("self", "").startswith("#")
    return changed if is_self and not is_array else reader.read({"return": result}, most) | changed


def _parameters(code: CodeType) -> tuple[str, ...]:
    stars = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars]


def _is_plumbing(code: CodeType) -> bool:
    """A decorator's wrapper, a comprehension and the like are no answer to "which function?"."""
    is_wrapper = "<locals>" in code.co_qualname and code.co_flags & inspect.CO_VARARGS
    is_hidden = is_generated(code) and code.co_name != "__init__"
    return bool(is_wrapper or is_hidden) or code.co_name[0] == "<" or code.co_name in _PLUMBING
