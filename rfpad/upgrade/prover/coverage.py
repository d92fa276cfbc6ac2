"""Which flags the prover can judge.

The prover only compares plans. A flag that no plan reads changes something else, so two equal
plans say nothing about it. To find the flags that a history's plans read, this module runs the
planner on sample layers. A flag that it misses is only called unknown, never unchanged.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from behavior_versions import Behavior, Version
from behavior_versions.reads import watch_reads
from rfpad import histories
from rfpad.core.layer import ARGUMENTS, OPS, PADDING_NAMES, Layer, describe
from rfpad.core.source import Source
from rfpad.core.stack import frames_from, package_of

_ORIGINS = ("onnx", "mxnet", "config")


def covered_flags(history: type[Behavior]) -> frozenset[str]:
    """Return the flags that a history's planner reads, less those that other code reads too."""
    return _covered(history, _planner_reads(history))


def uncovered_flags(old: Behavior, new: Behavior, source: Source | None = None) -> list[str]:
    """List the flags that differ and that the prover cannot judge, in version order."""
    history, names = type(old), old.differing(new)
    if names:
        names = [name for name in names if name not in covered_flags(history)]
    if names and source is not None and source.layers:
        layers = (each.layer for each in source.layers if isinstance(each.layer, Layer))
        covered = _covered(history, _planner_reads(history, tuple(dict.fromkeys(layers))))
        names = [name for name in names if name not in covered]
    return names


def plans_may_differ(old: Behavior, new: Behavior) -> bool:
    """Whether two behaviors could plan a layer differently."""
    if type(old) is not type(new) or old.differing(new):
        return True
    return old.version != new.version and "version" in _planner_reads(type(old))


def unmodelled_versions(old: Behavior, new: Behavior) -> list[Version]:
    """List the versions on the way whose changes the history does not describe."""
    if isinstance(old, histories.Behavior) and isinstance(new, histories.Behavior):
        return old.unmodelled_on_way_to(new)
    return []


def _covered(history: type[Behavior], reads: frozenset[str]) -> frozenset[str]:
    return frozenset(n for n, each in history.flags.items() if n in reads and each.plan_only)


def _find_planner_reads(history: type, layers: Sequence[Layer] = ()) -> frozenset[str]:
    """Return the flags, and `"version"`, that a planner reads for these layers or the samples."""
    if not histories.has_plan(history):
        return frozenset()
    assert issubclass(history, histories.Behavior)
    if not history.has_complete_flags:  # its flags were found by measuring layers
        return frozenset(history.flags)
    ends = [history.at(history.versions[index]) for index in (0, -1)]
    probes, reads = list(ends), set[str]()

    def note(behavior: Behavior, name: str, frame: FrameType) -> None:
        is_new = name not in reads and any(behavior is each for each in probes)
        if is_new and (name == "version" or not _is_bulk_read(frame)):
            reads.add(name)
            # One flag may hide the read of another, so each is also tried with its other values.
            for end in ends:
                for value in _values_of(history, name):
                    if value != vars(end)[name]:
                        probes.append(type(end)(**vars(end) | {name: value}))

    with watch_reads(note):
        for probe in probes:  # it grows
            for layer in layers or _sample_layers():
                _run_planner(probe, layer)
            if probe is not probes[0] and reads >= set(history.flags):
                break
    return frozenset(reads)


# The annotation is for mypy, which does not take a class to be hashable.
_planner_reads: Callable[..., frozenset[str]] = functools.lru_cache(256)(_find_planner_reads)


def _values_of(history: type[Behavior], name: str) -> list[Any]:
    if name == "version":
        return [history.versions[0], history.versions[-1]]
    declared = history.flags[name]
    return [declared.old, *(step.new for step in declared.steps)]


def _is_bulk_read(reader: FrameType) -> bool:
    """Whether a planner takes all flags at once, which does not show that it models any of them."""
    between = itertools.takewhile(lambda each: each is not reader, frames_from(sys._getframe()))
    return any(
        package_of(each) == "dataclasses" or each.f_code.co_name in ("flag_values", "pins")
        for each in between
    )


def _run_planner(behavior: histories.Behavior, layer: Layer) -> None:
    # A planner refuses the layers that its toolkit lacks, and not always with NotModelledError.
    for origin in _ORIGINS:
        with contextlib.suppress(Exception):
            behavior.imported(layer, origin)
    with contextlib.suppress(Exception):
        behavior.plan(layer)


@functools.cache
def _sample_layers() -> list[Layer]:
    return list(dict.fromkeys(_samples()))


def _samples() -> Iterator[Layer]:
    options: list[dict[str, Any]] = [
        {},
        {"kernel": 4},
        {"stride": 1},
        {"dilation": 2},
        {"groups": 2},
        {"ceil_mode": True},
        {"count_include_pad": True},
        {"count_include_pad": False},
        {"padding_mode": "reflect"},
        {"output_padding": 1},
    ]
    for op, padding in itertools.product(OPS, (1, *PADDING_NAMES)):
        variants = [(1, each) for each in options if set(each) <= {"kernel", *ARGUMENTS[op]}]
        for rank, option in [*variants, (2, {}), (3, {})]:
            with contextlib.suppress(ValueError):  # not every op takes every padding
                yield describe(op, rank, **{"kernel": 3, "stride": 2, "padding": padding, **option})
