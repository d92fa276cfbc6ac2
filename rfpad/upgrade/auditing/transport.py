"""Carrying behaviors and records out of a run, to a process that may lack their toolkit."""

import base64
import contextlib
import importlib
import io
import json
import pickle
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from behavior_versions import Behavior, ConfigError, registries
from behavior_versions.bisection import describe, stand_in
from behavior_versions.reads import watch_registries
from rfpad.histories import has_plan, installed_names, registry_named
from rfpad.runs import Process, Watch
from rfpad.upgrade.auditing.calls import ActiveBehavior
from rfpad.upgrade.auditing.recorder import LayerRecord

Reference = tuple[str, str]
"""The key of a behavior's registry, and the behavior's text."""


class Packer:
    """The side in the audited process."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._references: dict[int, tuple[weakref.ref[Behavior], Reference]] = {}

    @contextlib.contextmanager
    def announcing_registries(self) -> Iterator[None]:
        """Describe each toolkit's registry as it is defined, when that is still sure to work."""

        def announce(registry: type[Behavior]) -> None:
            if not _is_built_in(registry):
                origin = [registry.__module__, sys.path] if has_plan(registry) else None
                self._process.send("registry", [_key(registry), describe(registry), origin])

        with watch_registries(announce):
            yield

    def reference(self, behavior: Behavior) -> Reference:
        # A hot loop may read a flag, and spelling a behavior is slow. Not all of them have a hash.
        number = id(behavior)
        known = self._references.get(number)
        if known is None or known[0]() is not behavior:
            alive = weakref.ref(behavior, lambda _: self._references.pop(number, None))
            known = self._references[number] = alive, (_key(type(behavior)), str(behavior))
        return known[1]

    def send_record(self, record: LayerRecord) -> None:
        file = io.BytesIO()
        _Pickler(file, self).dump(record)
        self._process.send("record", [id(record), base64.b64encode(file.getvalue()).decode()])


class Unpacker:
    """The side that judges. A registry that is not at hand is replaced by a stand-in."""

    def __init__(self, watch: Watch) -> None:
        self._registries = {_key(own): own for own in registries() if _is_built_in(own)}
        for message in watch.messages("registry"):
            key, description, origin = message.data
            self._registries[key] = _registry(key, description, origin)

    def behavior(self, reference: Sequence[str]) -> Behavior:
        key, text = reference
        return self._registries[key].parse(text)

    def record(self, packed: str) -> LayerRecord:
        record: LayerRecord = _Unpickler(io.BytesIO(base64.b64decode(packed)), self).load()
        return record


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, packer: Packer) -> None:
        super().__init__(file)
        self._packer = packer

    def persistent_id(self, value: object) -> object:
        if isinstance(value, ActiveBehavior):
            return self._packer.reference(value.behavior), value.behavior.to_json(dict(value.pins))
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, unpacker: Unpacker) -> None:
        super().__init__(file)
        self._unpacker = unpacker

    def persistent_load(self, identity: Any) -> ActiveBehavior:
        behavior = self._unpacker.behavior(identity[0])
        return ActiveBehavior(behavior, tuple(behavior.known_flags(identity[1].items()).items()))


def _is_built_in(registry: type[Behavior]) -> bool:
    return registry.__module__.startswith("rfpad.histories.")


def _key(registry: type[Behavior]) -> str:
    """A program may define a history twice, so the name alone is not enough."""
    return registry.history if _is_built_in(registry) else f"{registry.history} {id(registry)}"


def _registry(key: str, description: dict[str, Any], origin: Any) -> type[Behavior]:
    if found := next((known for known in registries() if _key(known) == key), None):
        return found
    name = description["history"].lower()
    if name in installed_names():
        with contextlib.suppress(ConfigError):
            registry_named(name)
    elif origin is not None:  # The prover needs the plan, which no description holds.
        _import(*origin)
    for known in reversed(registries()):
        if known.history.lower() == name and json.loads(json.dumps(describe(known))) == description:
            return known
    return stand_in(description)


def _import(module: str, path: list[str]) -> None:
    if module not in ("__main__", "__mp_main__"):
        ours, sys.path = sys.path, [*path, *sys.path]
        try:
            with contextlib.suppress(Exception, SystemExit):  # `gather` reports the missing plan
                importlib.import_module(module)
        finally:
            sys.path = ours
