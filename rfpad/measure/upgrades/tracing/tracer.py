"""Recording each call that the user's rewritten code makes, with its inputs and its outputs."""

import collections
import contextlib
import inspect
import operator
import sys
import threading
import time
import types
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from rfpad.measure.upgrades.tracing import callees
from rfpad.measure.upgrades.tracing.effects import Effects, Start
from rfpad.measure.upgrades.tracing.inside import Functions, Profiler, is_generated, outputs
from rfpad.measure.upgrades.tracing.leaves import Reader
from rfpad.measure.upgrades.tracing.records import TraceRecord, UserCallRecord
from rfpad.measure.upgrades.tracing.rewriting import Site

_FIRST_CALLS = 3
"""At each site these are always recorded, and with the whole state of their objects."""
_MOST_VALUES_AT_FIRST, _MOST_VALUES_LATER = 20_000, 300
_MOST_CALLS_AT_A_SITE, _MOST_CALLS = 5_000, 50_000
_MOST_SECONDS = 30
_PLAIN_ITERABLES = (range, list, tuple, str, dict, set)
_NO_RESULT = ("logging.", "warnings.", "_warnings.", "tqdm.")

CallKey = tuple[str, int, int]
"""A site's file and node, and the call's `occurrence`."""


class _Open(NamedTuple):
    frame: int
    """The id of the calling frame, in which only one call can be open."""
    record: UserCallRecord | None
    roots: dict[str, Any]
    start: Start | None = None
    calls_before: int = 0
    profiler: Profiler | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Open] = []
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}
        self.is_reading = False
        """The tracer is reading a value, which may run the user's code too."""


class Tracer:
    """Rewritten code calls the public methods from `begin` to `iterate`."""

    def __init__(
        self,
        packages: Collection[str],
        inside: Collection[CallKey],
        ignored: Iterable[str],
        stdout: str,
        *,
        is_worker: bool,
    ) -> None:
        self._packages, self._inside, self._is_worker = packages, inside, is_worker
        self._files: set[str] = set()
        self._reader, self._functions = Reader(ignored), Functions()
        self._effects = Effects(self._reader, stdout)
        self._sites: list[Site] = []
        self._calls: list[UserCallRecord] = []
        self._counts: collections.Counter[int] = collections.Counter()
        self._thread, self._seconds = _Thread(), 0.0

    def register(self, site: Site) -> int:
        self._files.add(site.file)
        self._sites.append(site)
        return len(self._sites) - 1

    def become_worker(self) -> None:
        """After a fork, forget the parent's calls."""
        sys.setprofile(None)
        self._is_worker, self._calls, self._thread = True, [], _Thread()
        self._counts.clear()

    def finish(self) -> TraceRecord:
        self._abandon(0)
        return TraceRecord(
            sites=list(self._sites),
            functions=self._functions.records,
            calls=list(self._calls),
            samples=self._reader.samples,
        )

    def begin(self, site: int, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._open(site, callee, args, kwargs)
        self._thread.args, self._thread.kwargs = args, kwargs
        return callee

    def args(self) -> tuple[Any, ...]:
        args, self._thread.args = self._thread.args, ()
        return args

    def kwargs(self) -> dict[str, Any]:
        kwargs, self._thread.kwargs = self._thread.kwargs, {}
        return kwargs

    def end(self, result: Any) -> Any:
        return self._close(result)

    def operate(self, site: int, name: str, left: Any, right: Any) -> Any:
        function = getattr(operator, f"__{name}__")
        owner = right if type(left).__module__ == "builtins" and name != "getitem" else left
        self._open(site, function, (left, right), {}, (owner, f"__{name}__"))
        return self._close(function(left, right))

    def attribute(self, site: int, owner: Any, name: str) -> Any:
        """Only a property and a package's constant count, since code stands behind them."""
        member = inspect.getattr_static(type(owner), name, None)
        if issubclass(type(owner), types.ModuleType):
            is_computed = owner.__name__.partition(".")[0] in self._packages
        else:
            is_computed = inspect.isdatadescriptor(member) and not isinstance(owner, type)
        if not is_computed:
            return getattr(owner, name)
        self._open(site, getattr(member, "fget", getattr), (), {}, (owner, name))
        return self._close(getattr(owner, name))

    def use(self, site: int, value: Any) -> Any:
        """Note a value that goes into something which cannot be traced, such as an f-string."""
        self._open(site, format, (value,), {})
        return self._close(value)

    def iterate(self, site: int, iterable: Any) -> Any:
        return iterable if type(iterable) in _PLAIN_ITERABLES else self._items(site, iterable)

    def _items(self, site: int, iterable: Any) -> Iterator[Any]:
        iterator, end = iter(iterable), object()
        while True:
            self._open(site, next, (), {}, (iterable, "__next__"))
            item = next(iterator, end)
            self._close(None if item is end else item)
            if item is end:
                return
            yield item

    def _open(
        self,
        site: int,
        callee: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        method: tuple[Any, str] | None = None,
    ) -> None:
        """Start a call. An operator comes with its object, and the name of its `method`."""
        thread, frame = self._thread, id(sys._getframe(2))
        opened = _Open(frame, None, {})
        if not thread.is_reading:
            occurrence = self._counts[site]
            self._counts[site] += 1
            place = self._sites[site][:2]
            if (*place, occurrence) in self._inside or self._has_room(occurrence):
                with self._reading():
                    opened = self._describe(frame, site, occurrence, callee, args, kwargs, method)
            is_target = opened.record and (*place, opened.record["occurrence"]) in self._inside
            if opened.record and is_target and sys.getprofile() is None:
                profiler = Profiler(
                    opened.record, self._packages, self._reader, self._effects, self._functions
                )
                opened = opened._replace(profiler=profiler)
        self._abandon(self._position(frame))
        thread.stack.append(opened)
        if opened.profiler:
            sys.setprofile(opened.profiler)

    def _close(self, result: Any) -> Any:
        stack = self._thread.stack
        position = self._position(id(sys._getframe(2)))
        if position < len(stack):
            self._abandon(position + 1)
            _, record, roots, start, calls_before, _ = self._pop()
            if record is not None:
                with self._reading():
                    most = _most_values(record["occurrence"])
                    record["outputs"] = outputs(self._reader, record["inputs"], roots, result, most)
                    record["outputs"] |= self._effects.since(start, roots) if start else {}
                record["nested"] = len(self._calls) - calls_before
                self._calls.append(record)
        return result

    def _position(self, frame: int) -> int:
        stack = self._thread.stack
        found = (index for index in reversed(range(len(stack))) if stack[index].frame == frame)
        return next(found, len(stack))

    def _abandon(self, position: int) -> None:
        """Close the calls from this position of the stack on, which an exception has ended."""
        while len(self._thread.stack) > position:
            if (record := self._pop().record) is not None:
                record["raised"] = True
                self._calls.append(record)

    def _pop(self) -> _Open:
        opened = self._thread.stack.pop()
        if opened.profiler:
            sys.setprofile(None)
            opened.profiler.finish()
        return opened

    def _has_room(self, occurrence: int) -> bool:
        is_small = len(self._calls) < _MOST_CALLS and self._seconds < _MOST_SECONDS
        return occurrence < (_MOST_CALLS_AT_A_SITE if is_small else _FIRST_CALLS)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """An object that cannot be described goes unrecorded. The script must not notice."""
        started, self._thread.is_reading = time.process_time(), True
        try:
            with contextlib.suppress(Exception):
                yield
        finally:
            self._thread.is_reading = False
            self._seconds += time.process_time() - started

    def _describe(
        self,
        frame: int,
        site: int,
        occurrence: int,
        callee: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        method: tuple[Any, str] | None,
    ) -> _Open:
        function = callees.function_of(callee)
        code = getattr(function, "__code__", None)
        code = code if isinstance(code, types.CodeType) else None
        owner = callees.owner_of(callee) if method is None else method[0]
        name = callees.name_of(callee) if method is None else _method_name(*method)
        is_error_output = owner is sys.stderr or kwargs.get("file") is sys.stderr
        is_quiet = is_error_output or name.startswith(_NO_RESULT)
        if is_quiet or (code and code.co_filename in self._files):
            return _Open(frame, None, {})  # the calls in the user's function report by themselves
        is_described = method is None and occurrence < _FIRST_CALLS
        signature = callees.signature_of(callee) if is_described or code else None
        parameters = {} if signature is None or method else signature.parameters
        positional = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        roots = {f"argument{index}": arg for index, arg in enumerate(args)} | kwargs
        roots = {key: value for key, value in roots.items() if not method or value is not owner}
        if owner is not None:
            roots = {"self": owner} | roots
        free = [
            parameter
            for parameter in parameters.values()
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            and parameter.name not in (*positional[: len(args)], *kwargs)
        ]
        defaults = {p.name: p.default for p in free if p.default is not p.empty}
        takes_any = not signature or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        inputs = self._reader.read(roots, _most_values(-1 if self._is_worker else occurrence))
        if self._is_worker:
            given = [text for path, text in inputs.items() if path.startswith("argument")]
            occurrence = -1 - zlib.crc32(repr(given).encode())
        for keyword, value in defaults.items():
            if (literal := self._reader.literal(value)) is not None:
                inputs[keyword] = literal
        record = UserCallRecord(
            site=site,
            occurrence=occurrence,
            nested=0,
            name=name,
            options=[*defaults, *["**"] * takes_any] if method is None else [],
            inputs=inputs,
            outputs={},
            defaults=list(defaults),
            function=code
            and self._functions.index(
                code,
                function.__module__,
                function.__qualname__ if is_generated(code) else code.co_qualname,
            ),
        )
        if callee is print or owner is sys.stdout:
            record["printed"] = self._reader.text(" ".join(map(str, args)))
        if "printed" in record or not self._sites[site].is_call:
            return _Open(frame, record, roots)
        start = self._effects.start(roots)
        inputs |= start.inputs
        return _Open(frame, record, roots, start, len(self._calls))


def _most_values(occurrence: int) -> int:
    return _MOST_VALUES_AT_FIRST if 0 <= occurrence < _FIRST_CALLS else _MOST_VALUES_LATER


def _method_name(owner: Any, method: str) -> str:
    if isinstance(owner, types.GeneratorType) and owner.gi_frame:
        return f"{owner.gi_frame.f_globals.get('__name__')}.{owner.__qualname__}"
    is_module = isinstance(owner, types.ModuleType)
    return f"{owner.__name__ if is_module else callees.name_of(type(owner))}.{method}"
