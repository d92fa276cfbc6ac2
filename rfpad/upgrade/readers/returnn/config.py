"""Reads a RETURNN config's behavior, and works out which flags it can pin or rule out."""

import ast
from collections.abc import Iterator

from behavior_versions.config import VERSION_KEY, Document
from behavior_versions.errors import ConfigError, near_miss, quote
from rfpad.core.source import Source
from rfpad.histories import Behavior
from rfpad.histories.returnn.flags import CHECKS, RAISES_ONLY
from rfpad.histories.returnn.keys import (
    FALLBACK_KEYS,
    NESTED_FLAGS,
    TOP_LEVEL_KEYS,
    pin_line,
    step_for_nested_key,
)
from rfpad.histories.returnn.version_uses import names_a_key, version_uses
from rfpad.histories.returnn_tf import ReturnnTfBehavior
from rfpad.histories.returnn_torch import ReturnnTorchBehavior
from rfpad.upgrade.readers.returnn.detection import IGNORED_KEY, is_rfpad_script
from rfpad.upgrade.readers.returnn.namespace import Namespace
from rfpad.upgrade.readers.returnn.options import SUB_EPOCH_KEY, find_option
from rfpad.upgrade.readers.returnn.syntax import COMPUTED, Binding, Syntax, is_dict, items

_NET_DICT = "tensorflow-net-dict"
_HISTORIES = {
    "torch": ReturnnTorchBehavior,
    "tensorflow": ReturnnTfBehavior,
    _NET_DICT: ReturnnTfBehavior,
}
_FLAGS = ReturnnTorchBehavior.flags
_CONV_AND_POOL_KEYS = tuple(key for key in TOP_LEVEL_KEYS if _FLAGS[key].since in (23, 24))
_NET_DICT_FLAGS = tuple(
    name
    for name, each in _FLAGS.items()
    if each.keep and all(place.startswith("tf.") for place in CHECKS[int(each.since)])
)
_MOST_LINES_NAMED = 3


class ReturnnConfig:
    """A parsed config, or a Sisyphus recipe, which sets `model_def.behavior_version` instead."""

    def __init__(self, document: Document) -> None:
        if is_rfpad_script(document.text):
            raise document.error(
                "this is a program that uses rfpad, and not a RETURNN config. To see what an "
                "upgrade changes in it, run it with `rfpad audit`."
            )
        self.document, self.syntax = document, Syntax(document)
        self.namespace = Namespace(self.syntax)
        in_recipe = [] if self.namespace.lines(VERSION_KEY) else self._in_recipe(VERSION_KEY)
        self.is_recipe = bool(in_recipe)
        self.versions = in_recipe or self.namespace.plain.get(VERSION_KEY, [])
        """The places where the version is written."""

    def source(self) -> Source:
        """Describe the config for the checker and the migration."""
        backend = self._value("backend") or _NET_DICT
        source = Source(self.document.name, (), "returnn", notes=tuple(self._notes(backend)))
        if backend is not COMPUTED and backend not in _HISTORIES:
            doubt = (
                f'rfpad has no history for the backend {quote(backend)}, only for "torch" and '
                '"tensorflow". If that is no typo, measure the upgrade with `rfpad bisect`.'
            )
            return source._replace(doubts=(doubt,))
        if unclear := list(dict.fromkeys(self._unclear()))[:_MOST_LINES_NAMED]:
            doubt = (
                f"The config's behavior cannot be told without running it: {'; '.join(unclear)}. "
                f"Assign {VERSION_KEY}, the backend and each pin once, as plain values at the top "
                "level, or run `rfpad audit` on a script that uses the config."
            )
            return source._replace(doubts=(doubt,))

        behavior = self._at_version(_HISTORIES[str(backend)])
        pins: dict[str, bool] = {}
        unpinnable: dict[str, str] = {}
        ruled_out = {RAISES_ONLY, *(_NET_DICT_FLAGS if backend == "torch" else ())}
        if self.is_recipe:
            unpinnable = {
                name: _advice_for_recipe(name) for name in (*TOP_LEVEL_KEYS, *NESTED_FLAGS)
            }
        else:
            self._read_top_level_flags(pins, unpinnable)
            self._read_nested_flags(pins, unpinnable, ruled_out)
        return source._replace(
            behavior=behavior.with_flags(**pins),
            pins=pins,
            ruled_out=ruled_out,
            unpinnable=unpinnable,
            doubts=tuple(self._values_from_version()),
        )

    def _in_recipe(self, key: str) -> list[Binding]:
        """Find each `anything.key = value`, and each dict item with this key."""
        found = []
        for node in self.syntax.parents:
            match node:
                case ast.Assign(targets=[ast.Attribute(attr=name)]) if name == key:
                    found.append(Binding(key, node.value, node, self.syntax.module))
                case _ if is_dict(node) and not self.syntax.is_json:
                    found += [each for each in items(node) if each.name == key]
        # `behavior_version=model_def.behavior_version` only passes the value on.
        return [each for each in found if getattr(each.value, "attr", None) != key]

    def _value(self, key: str) -> object:
        """Return a key's value, `None` if it is not set, or `COMPUTED`."""
        if self.is_recipe and not self.namespace.lines(key):
            values = {self.syntax.constant(each.value) for each in self._in_recipe(key)} or {None}
            return values.pop() if len(values) == 1 else COMPUTED
        if not self.namespace.lines(key):
            return None
        binding = self.namespace.only(key)
        return COMPUTED if binding is None else self.syntax.constant(binding.value)

    def _unclear(self) -> Iterator[str]:
        keys = [VERSION_KEY, "backend", *(() if self.is_recipe else _CONV_AND_POOL_KEYS)]
        for key in (key for key in keys if self._value(key) is COMPUTED):
            lines = self.namespace.lines(key) or [
                each.start.lineno for each in self._in_recipe(key)
            ]
            is_twice = len(lines) > 1 and (self.is_recipe or key in self.namespace.plain)
            how = "assigned twice" if is_twice else "computed or set conditionally"
            where = f"lines {min(lines)} and {max(lines)}" if is_twice else f"line {lines[-1]}"
            yield f"{key} is {how} ({where})"
        for line in () if self.is_recipe else sorted(self.namespace.writes_of_any_key):
            yield f"line {line} can change any key, so {VERSION_KEY} may be assigned twice"
        if self._value(VERSION_KEY) is None and not self.namespace.writes_of_any_key:
            yield f"{VERSION_KEY} is unset, so RETURNN is at 0 (16 with its frontend)"
        elif self._value(VERSION_KEY) is None and self.is_recipe:
            yield f"{VERSION_KEY} is None"

    def _error(self, binding: Binding, problem: str) -> ConfigError:
        return self.document.error(problem, self.syntax.start(binding.start))

    def _at_version(self, history: type[Behavior]) -> Behavior:
        version = self._value(VERSION_KEY)
        try:
            if isinstance(version, str):
                raise ConfigError(f"{quote(version)} is text. RETURNN takes a whole number.")
            return history.at(version)
        except ConfigError as error:
            raise self._error(self.versions[0], f"{VERSION_KEY}: {error}") from None

    def _read_top_level_flags(self, pins: dict[str, bool], unpinnable: dict[str, str]) -> None:
        lookups = self._lookups()
        for flag in TOP_LEVEL_KEYS:
            key = flag if self._value(flag) is not None else FALLBACK_KEYS.get(flag, flag)
            value = self._value(key)
            if isinstance(value, bool):
                pins[flag] = value
            elif value is not None and flag in _CONV_AND_POOL_KEYS:
                problem = f"{key} is {quote(value)}. Write True or False."
                raise self._error(self.namespace.plain[key][0], problem)
            elif value is not None:
                line = self.namespace.lines(key)[-1]
                unpinnable[flag] = f"Make sure that {key} (line {line}) is always True or False."
            elif flag in lookups:
                unpinnable[flag] = (
                    f"Add {pin_line(flag, _FLAGS[flag].old)} yourself, and make sure that line "
                    f"{lookups[flag]}, which reads that key, still does what it does today."
                )

    def _lookups(self) -> dict[object, int]:
        """Map each string and variable that could read a key to its line."""
        found: dict[object, int] = {}
        for node, parent in self.syntax.parents.items():
            if isinstance(node, ast.Constant) and not names_a_key(node, parent):
                found[node.value] = node.lineno
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                found[node.id] = node.lineno
        return {} if self.syntax.is_json else found

    def _read_nested_flags(
        self, pins: dict[str, bool], unpinnable: dict[str, str], ruled_out: set[str]
    ) -> None:
        for flag in NESTED_FLAGS:
            option = find_option(flag, self.syntax, self.namespace)
            if option.obstacle:
                step = step_for_nested_key(flag)
                unpinnable[flag] = f"rfpad cannot pin it, because {option.obstacle}. {step}"
            elif option.pin is not None:
                pins[flag] = option.pin
            elif not option.dicts:
                ruled_out.add(flag)

    def _values_from_version(self) -> Iterator[str]:
        if self.syntax.is_json:
            return
        lines = {*(() if self.is_recipe else self.namespace.reads_of_any_key)}
        for use in version_uses(self.syntax.module, [VERSION_KEY]):
            parent = self.syntax.parents[use.node]
            holder = self.syntax.parents[parent] if isinstance(parent, ast.keyword) else parent
            is_passed_on = any(each[:2] == (VERSION_KEY, use.node) for each in items(holder))
            if not use.is_harmless and not (self.is_recipe and is_passed_on):
                lines.add(use.node.lineno)
        if lines:
            listed = ", ".join(map(str, sorted(lines)[:_MOST_LINES_NAMED]))
            yield (
                f"The config may compute a value from {VERSION_KEY} (line {listed}). That value "
                "would change with the version, and no pin keeps it. Replace it with the value "
                "that it has today."
            )

    def _notes(self, backend: object) -> Iterator[str]:
        yield (
            "A RETURNN config does not show its model or the code that it imports. To see which "
            "changes affect them, run `rfpad audit` on a script that runs the model."
        )
        if self.is_recipe:
            yield (
                f"The version is read from line {self.versions[0].start.lineno}, as in a Sisyphus "
                "recipe. Its pins are not read: check the config that the recipe writes as well."
            )
        if isinstance(version := self._value(VERSION_KEY), int) and version < 22:
            yield f"Version 22 needs no pin, but check your code. {_FLAGS[RAISES_ONLY].keep}"
        if backend == _NET_DICT:
            yield (
                'Without backend = "torch" or "tensorflow", the config is taken to be a TensorFlow '
                "net-dict one. Versions 23 and 24 change no net-dict layer."
            )
        if isinstance(version, int) and version < int(_FLAGS["sharding_fix"].since):
            yield from self._notes_on_sub_epoch_datasets()
        if self.namespace.lines(IGNORED_KEY):
            yield f"RETURNN ignores {IGNORED_KEY}. It reads only rf_use_consistent_same_padding."
        if self._value("rf_use_mask") is False:
            yield (
                "rf_use_mask = False also stops rf.BatchNorm from masking, which changes training. "
                "To keep old outputs, pin single functions instead, as in rf_use_mask_conv = False."
            )
        known = (VERSION_KEY, *TOP_LEVEL_KEYS)
        spelt_right = (*known, IGNORED_KEY, *FALLBACK_KEYS.values())
        for name, (binding, *_) in self.namespace.plain.items():
            line = binding.start.lineno
            if name in NESTED_FLAGS:
                step = step_for_nested_key(name)
                yield f"RETURNN ignores {name} at the top level (line {line}). {step}"
            elif name not in spelt_right and (meant := near_miss(name, known)):
                yield f'RETURNN ignores {name} (line {line}). Did you mean "{meant}"?'

    def _notes_on_sub_epoch_datasets(self) -> Iterator[str]:
        if SUB_EPOCH_KEY in (each.name for node in self.syntax.parents for each in items(node)):
            yield (
                f"rfpad does not follow {SUB_EPOCH_KEY} into other files. If it returns another "
                'DistributeFilesDataset, give that one "sharding_fix": False too.'
            )


def _advice_for_recipe(flag: str) -> str:
    if flag in NESTED_FLAGS:
        return step_for_nested_key(flag)
    return f"Set the key to {_FLAGS[flag].old} in each config that the recipe makes."
